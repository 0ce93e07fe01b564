"""Banking77 questions with the default backbone: training on raw text, and serving."""

import csv
import re
import shutil

import httpx
import pytest

from tests.support.paths import ROOT
from tests.support.processes import ServerProcess, run_cli
from tests.support.shell import run_shell
from zerobit_service import Client


@pytest.fixture(scope="module")
def questions(data_dir):
    pytest.importorskip("sentence_transformers")
    with (data_dir / "banking77.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    class_names = sorted({row["class"] for row in rows})[::5]
    return [row for row in rows if row["class"] in class_names][::2]


def write_csv(path, rows, columns):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([columns, *([row[column] for column in columns] for row in rows)])


def test_class_registered_by_name_is_classified_and_retrieved(questions, tmp_path):
    write_csv(tmp_path / "train.csv", [row for row in questions if row["split"] == "train"], ["text", "class"])
    stdout = run_cli("train", tmp_path / "train.csv", "--out", tmp_path / "model.zb").stdout
    assert "and their names or descriptions" in stdout
    assert "accuracy on new classes" in stdout
    unseen_rows = [row for row in questions if row["split"] == "test_unseen"]
    with ServerProcess(tmp_path / "catalog", "--model", tmp_path / "model.zb") as server, Client(server.url) as client:
        for name in {row["class"] for row in unseen_rows}:
            httpx.put(f"{server.url}/v1/classes/{name}", json={"text": name}, timeout=120).raise_for_status()
        results = client.classify_batch(texts=[row["text"] for row in unseen_rows], k=1)["results"]
        is_correct = [
            result["predictions"][0]["class"] == row["class"] for result, row in zip(results, unseen_rows, strict=True)
        ]
        assert sum(is_correct) > 0.9 * len(unseen_rows) > 50

        client.upsert(list(map(str, range(len(questions)))), texts=[row["text"] for row in questions])
        expected_texts = {row["text"] for row in unseen_rows if row["class"] == unseen_rows[0]["class"]}
        hits = client.search(class_name=unseen_rows[0]["class"], k=10)["hits"]
        assert [hit["text"] in expected_texts for hit in hits] == [True] * 10


def test_readme_commands_classify_texts_from_class_names(questions, tmp_path):
    write_csv(tmp_path / "tickets.csv", questions, ["text"])
    (tmp_path / "names.txt").write_text("\n".join({row["class"] for row in questions}))
    readme = (ROOT / "README.md").read_text()
    commands = re.search(r"```sh\n(zerobit train tickets.*?)```", readme, re.DOTALL)[1]
    assert commands in (ROOT / "docs" / "start.md").read_text()
    output = run_shell(commands, tmp_path).splitlines()
    assert "fitted to a collection" in output[0]
    assert "machine" in next(line for line in output if "\t" in line and line[0].isdigit()).lower()
    run_shell("zerobit classify model.zb tickets.csv --out sorted.csv", tmp_path)
    with (tmp_path / "sorted.csv").open(newline="") as file:
        predicted_names = [row["class"] for row in csv.DictReader(file)]
    assert sum(name == row["class"] for name, row in zip(predicted_names, questions, strict=True)) > 0.88 * len(
        predicted_names
    )

    commands = re.search(r"```sh\n(zerobit confirm catalog.*?)```", readme, re.DOTALL)[1]
    labeled_rows = [{"id": index, "class": row["class"]} for index, row in enumerate(questions)]
    write_csv(tmp_path / "labels.csv", labeled_rows[::3], ["id", "class"])
    write_csv(tmp_path / "truth.csv", labeled_rows, ["id", "class"])
    shutil.copy(tmp_path / "tickets.csv", tmp_path / "new.csv")
    output = run_shell(commands.replace("confirm catalog audit.csv", "confirm catalog truth.csv"), tmp_path)
    assert "Measured on 300 labels" in output
    with (tmp_path / "routed.csv").open(newline="") as file:
        accepted_rows = [row for row in csv.DictReader(file) if row["accepted"] == "True"]
    correct_count = sum(row["class"] == questions[int(row["id"])]["class"] for row in accepted_rows)
    assert correct_count >= 0.93 * len(accepted_rows)
