"""The model file: compatibility, integrity checks and provenance."""

import dataclasses
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from tests.support.paths import MODEL_FIXTURES
from zerobit import Model, UnreadableFile
from zerobit.model import artifact, networks
from zerobit.model import model as model_module
from zerobit.model.provenance import FileRecord, Provenance
from zerobit.model.sketches import hash_texts
from zerobit.model.stored_names import STORED_PARTS
from zerobit.training import refit_hash

parametrize_model_fixtures = pytest.mark.parametrize(
    "path", sorted(MODEL_FIXTURES.glob("*.zb")), ids=lambda path: path.name
)


@parametrize_model_fixtures
def test_fixture_model_reproduces_recorded_outputs(path):
    """Never regenerate these fixtures: they represent the files that users have."""
    model = Model.load(path)
    recorded = json.loads(path.with_suffix(".json").read_text())
    embeddings = model.embed(recorded["features"])
    assert model.digest == Model.from_bytes(model.to_bytes()).digest == recorded["digest"]
    assert [code.tobytes().hex() for code in model.codes(embeddings)] == recorded["codes"]
    predictions = model.classify(embeddings, model.builtin_classes(), k=2)
    assert predictions.indices.tolist() == recorded["classes"]
    np.testing.assert_allclose(predictions.probabilities, recorded["probabilities"], atol=1e-3)
    np.testing.assert_allclose(model.compact(embeddings), recorded["compact"], atol=1)
    if "accepted" in recorded:
        assert model.training_text_hashes == hash_texts(["a text"])
        assert model.predict_accepted(embeddings).tolist() == recorded["accepted"]
        assert (
            model.training_sketches.contains_rows(np.array(recorded["features"])).tolist()
            == recorded["is_training_row"]
        )


@parametrize_model_fixtures
@pytest.mark.parametrize("class_name", ["Model", "Calibration", "EmbeddingSpace"])
def test_new_dataclass_field_keeps_file_bytes_and_digest(path, class_name, monkeypatch):
    bases = (getattr(model_module, class_name),)
    extended_type = dataclasses.make_dataclass(class_name, [("added", int, 7)], bases=bases, frozen=True, eq=False)
    extended_type.__module__ = model_module.__name__
    monkeypatch.setattr(model_module, class_name, extended_type)
    model = model_module.Model.load(path)
    assert {"Model": model, "Calibration": model.calibration, "EmbeddingSpace": model.space}[class_name].added == 7
    for copy in (model, pickle.loads(pickle.dumps(model))):
        assert copy.to_bytes() == path.read_bytes()
        assert copy.digest == json.loads(path.with_suffix(".json").read_text())["digest"]


@parametrize_model_fixtures
def test_modified_copy_has_new_digest(path):
    model = Model.load(path)
    features = np.random.default_rng(0).normal(size=(30, model.dims))
    for modified in (dataclasses.replace(model, description_weight=99.0), refit_hash(model, features)):
        loaded = Model.from_bytes(modified.to_bytes())
        assert loaded.digest == modified.digest != model.digest
        assert (loaded.description_weight, loaded.calibration) == (modified.description_weight, model.calibration)
        np.testing.assert_array_equal(loaded.encode(features), modified.encode(features))


def test_stored_fields_match_current_format_fixture():
    def get_stored_fields(model):
        parts = model._artifact.tree, *model._artifact.tree["fields"].values()
        return {part["part"]: set(part["fields"]) for part in parts if isinstance(part, dict) and "part" in part}

    fixture = Model.load(MODEL_FIXTURES / f"format{artifact.FORMAT_VERSION}-classifier.zb")
    assert get_stored_fields(dataclasses.replace(fixture)) == get_stored_fields(fixture)  # a copy is packed again


def test_every_field_has_a_stored_name():
    classes = vars(model_module) | vars(networks)
    for class_name, part in STORED_PARTS.items():
        assert {field.name for field in dataclasses.fields(classes[class_name])} - {"provenance"} == {*part.field_names}


def test_truncation_and_bit_flips_are_detected(planted_model):
    content = planted_model.to_bytes()
    for offset in range(0, len(content), len(content) // 150):
        for damaged in (content[:offset], content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]):
            with pytest.raises(UnreadableFile):
                Model.from_bytes(damaged)


def record_data_path(model, path):
    return model.replace_provenance(Provenance(files={"data": FileRecord(str(path), "0" * 64)}))


@parametrize_model_fixtures
def test_provenance_is_saved_without_changing_the_digest(path, tmp_path):
    model = record_data_path(Model.load(path), tmp_path / "data.csv")
    model.save(tmp_path / "model.zb")
    for copy in (Model.load(tmp_path / "model.zb"), pickle.loads(pickle.dumps(model))):
        assert (copy.digest, copy.provenance) == (Model.load(path).digest, model.provenance)


@pytest.mark.parametrize(
    ("model_directory", "expected"),
    [("alice/work", "./data.csv"), ("alice/work/out", "./../data.csv"), ("", "~/work/data.csv")],
)
def test_saved_model_has_no_absolute_path_or_user_name(planted_model, tmp_path, monkeypatch, model_directory, expected):
    monkeypatch.setenv("HOME", str(tmp_path / "alice"))
    (tmp_path / "alice/work/out").mkdir(parents=True)
    model = record_data_path(planted_model, tmp_path / "alice/work/data.csv")
    path = tmp_path / model_directory / "model.zb"
    model.save(path)
    assert Model.from_bytes(path.read_bytes()).provenance.files["data"].path == expected
    assert Model.load(path).provenance == model.provenance


@pytest.mark.parametrize("replacement", [(b"data.csv", b"date.csv"), (b'provenance\\"', b'provenancf\\"')])
def test_damaged_provenance_is_detected(planted_model, replacement):
    with pytest.raises(UnreadableFile, match="damaged"):
        Model.from_bytes(record_data_path(planted_model, "data.csv").to_bytes().replace(*replacement))


def test_newer_format_is_rejected(planted_model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(artifact, "FORMAT_VERSION", artifact.FORMAT_VERSION + 1)
        content = dataclasses.replace(planted_model).to_bytes()
    with pytest.raises(UnreadableFile, match="Upgrade zerobit"):
        Model.from_bytes(content)


def test_missing_file_error_names_the_path(tmp_path):
    with pytest.raises(UnreadableFile, match=r"absent\.zb"):
        Model.load(tmp_path / "absent.zb")


def test_model_is_immutable(planted_model):
    with pytest.raises(dataclasses.FrozenInstanceError):
        planted_model.bits = 32
    with pytest.raises(ValueError, match="read-only"):
        planted_model.space.seen_prototypes[0] = 0
    with pytest.raises(TypeError):
        planted_model.settings["seed"] = 1


def test_inference_imports_no_training_library():
    script = f"""
import sys, zerobit
model = zerobit.Model.load({str(MODEL_FIXTURES / "format1-vcb.zb")!r})
model.classify(model.from_codes(model.encode([1.0] * model.dims)), model.builtin_classes())
print(sorted({{"torch", "scipy", "faiss", "numba"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
