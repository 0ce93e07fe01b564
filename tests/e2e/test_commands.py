"""The train, evaluate, encode and classify commands, run as subprocesses on files."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest

import zerobit
from tests.support.processes import run_cli
from tests.support.synthetic import make_synthetic_dataset
from zerobit.data.readers import save_dataset

SYNTHETIC_DATASET = make_synthetic_dataset()
DATASET = dataclasses.replace(SYNTHETIC_DATASET, class_names=("=1+1", *SYNTHETIC_DATASET.class_names[1:]))
TRAIN_FLAGS = "--method gaussian --bits 32 --source synthetic --unlabelled features.npy --set shrinkage=0.5"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("commands")
    save_dataset(DATASET, directory / "data.npz")
    np.save(directory / "features.npy", DATASET.features)
    (directory / "train.log").write_text(
        run_cli("train", "data.npz", "--out", "model.zb", *TRAIN_FLAGS.split(), cwd=directory).stdout
    )
    return directory


@pytest.fixture(scope="module")
def model(directory):
    return zerobit.Model.load(directory / "model.zb")


def test_train_applies_flags_and_prints_expected_accuracy(directory, model):
    options = {"method": "gaussian", "bits": 32, "settings": {"shrinkage": 0.5}}
    library_model = zerobit.train(
        dataclasses.replace(DATASET, source={"name": "synthetic"}), unlabelled=DATASET.features, **options
    )
    np.testing.assert_array_equal(model.encode(DATASET.features), library_model.encode(DATASET.features))
    assert (model.source, model.settings) == (library_model.source, library_model.settings)
    last_line = (directory / "train.log").read_text().splitlines()[-1]
    assert last_line.startswith(f"Expect about {model.expected['zsl']:.0f}% accuracy on new classes")


def test_train_digest_is_independent_of_data_path(directory, model, tmp_path):
    shutil.copy(directory / "data.npz", tmp_path / "copy.npz")
    run_cli("train", tmp_path / "copy.npz", "--out", tmp_path / "model.zb", *TRAIN_FLAGS.split(), cwd=directory)
    copy_model = zerobit.Model.load(tmp_path / "model.zb")
    assert (copy_model.digest, copy_model.provenance.files["data"].path) == (model.digest, str(tmp_path / "copy.npz"))


def test_evaluate_json_matches_library(directory, model):
    stdout = run_cli("evaluate", "model.zb", "data.npz", "--json", cwd=directory).stdout
    assert json.loads(stdout) == pytest.approx(zerobit.evaluate(model, DATASET).figures)


def test_evaluate_uses_all_rows_without_split(directory, model):
    (directory / "labels.txt").write_text("\n".join(DATASET.class_names[label].upper() for label in DATASET.labels))
    stdout = run_cli("evaluate", "model.zb", "features.npy", "--labels", "labels.txt", "--json", cwd=directory).stdout
    test_only_dataset = dataclasses.replace(
        DATASET, split=np.where(DATASET.split == "train", "test_seen", DATASET.split)
    )
    assert json.loads(stdout) == pytest.approx(zerobit.evaluate(model, test_only_dataset).figures)


def test_encode_writes_codes_and_ids(directory, model):
    run_cli("encode", "model.zb", "features.npy", "--out", "codes.npy", "--ids-out", "ids.txt", cwd=directory)
    np.testing.assert_array_equal(np.load(directory / "codes.npy"), model.encode(DATASET.features), strict=True)
    assert (directory / "ids.txt").read_text().split() == [str(row) for row in range(len(DATASET.labels))]


def test_classify_preserves_order_and_escapes_formulas(directory):
    np.savez(directory / "named.npz", features=DATASET.features[[45, 0, 25]], ids=["b", "@SUM(A1)", "a,\n"])
    run_cli("classify", "model.zb", "named.npz", "--out", "result.csv", cwd=directory)
    with (directory / "result.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "class", "probability", "novelty"]
    assert [row[:2] for row in rows] == [["b", "class02"], ["'@SUM(A1)", "'=1+1"], ["a,\n", "class01"]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("classify model.zb late-nan.npy --out existing", "late-nan.npy[4999][0] is NaN"),
        ("encode model.zb features.npy --out features.npy", "also an input"),
        ("train features.npy --attributes none.csv --out existing", "none.csv does not exist"),
        ("train data.npz --out existing --set shrinkage", "KEY=VALUE"),
    ],
)
def test_failure_prints_no_traceback_and_changes_no_file(directory, command, message):
    features = np.ones((5000, 48))
    features[-1, 0] = np.nan
    np.save(directory / "late-nan.npy", features)
    (directory / "existing").write_text("existing output")
    contents_before = {path: path.read_bytes() for path in directory.iterdir()}
    result = run_cli(*command.split(), cwd=directory, check=False)
    assert result.returncode == 1
    assert message in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr
    assert {path: path.read_bytes() for path in directory.iterdir()} == contents_before
