"""Runs the shell commands in docs/tutorial.md."""

import csv
import json
import re
from contextlib import closing

from tests.support.paths import DOCS
from tests.support.processes import ServerProcess
from tests.support.shell import run_shell
from zerobit_service import Client

TUTORIAL_PATH = DOCS / "tutorial.md"


def test_tutorial_commands_produce_documented_results(tmp_path):
    commands = "".join(re.findall(r"```sh\n(.*?)```", TUTORIAL_PATH.read_text(), re.DOTALL))
    setup_commands, request_commands = commands.split("zerobit serve catalog --port 8000\n")
    assert "accuracy on new classes" in run_shell(setup_commands, tmp_path)
    sample_directory = tmp_path / "sample"
    assert "Confusion matrix" in (sample_directory / "report.html").read_text()
    with (sample_directory / "classes-found.csv").open() as file:
        assert [row["id"] for row in csv.DictReader(file)] == sorted(
            path.name for path in sample_directory.glob("collection/*")
        )

    with ServerProcess(sample_directory / "catalog") as server:
        output = run_shell(request_commands.replace("http://127.0.0.1:8000", server.url), sample_directory)
        with closing(Client(server.url)) as client:
            image_search = client.search(image=(sample_directory / "query.jpg").read_bytes(), k=2)
    registered_class, classification, class_search = json.loads(f"[{output.replace('}{', '},{')}]")
    assert registered_class["seen"] is False
    assert classification["predictions"][0]["class"] == "twin-stars"
    assert len(class_search["hits"]) == 2
    assert {hit["id"] for hit in class_search["hits"]} == {hit["id"] for hit in image_search["hits"]}
