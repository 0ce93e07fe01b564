"""The `zerobit demo` command and the curl commands that it prints."""

import itertools
import json
import os
import signal
import subprocess

from tests.support.processes import ZEROBIT_COMMAND
from tests.support.shell import run_shell
from zerobit_service.demo.sample import UNSEEN_CLASS


def test_printed_commands_register_and_find_unseen_class(tmp_path):
    environment = {**os.environ, "TMPDIR": str(tmp_path), "HF_HUB_OFFLINE": "1", "ZEROBIT_API_KEY": "ignored"}
    with subprocess.Popen(
        [*ZEROBIT_COMMAND, "demo", "--port", "0"], stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            lines = [line.strip() for line in itertools.takewhile(lambda line: "Ctrl-C" not in line, process.stdout)]
            responses = [json.loads(run_shell(line, tmp_path)) for line in lines if line.startswith("curl ")]
            process.send_signal(signal.SIGINT)
            process.wait(60)
        finally:
            process.kill()
    classification_before, registered_class, classification_after, search_response = responses
    assert any(line.endswith("/#describe") for line in lines)
    assert classification_before["predictions"][0]["class"] != UNSEEN_CLASS.name
    assert registered_class["seen"] is False
    assert classification_after["predictions"][0]["class"] == UNSEEN_CLASS.name
    assert {hit["metadata"]["drawn as"] for hit in search_response["hits"]} == {UNSEEN_CLASS.name}
    assert list(tmp_path.glob("zerobit-demo-*")) == []
