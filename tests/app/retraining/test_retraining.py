"""Retraining: which data and settings it uses, and when it swaps the model."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import httpx
import numpy as np
import pytest

import zerobit
from tests.support.processes import run_cli
from tests.support.synthetic import make_synthetic_dataset, make_text_embedding_dataset
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput, Model
from zerobit.data.digests import compute_path_digest
from zerobit.data.readers import save_dataset
from zerobit.model.provenance import FileRecord
from zerobit_service import Catalog
from zerobit_service.errors import Conflict
from zerobit_service.retraining.class_renames import apply_renames, get_catalog_renames
from zerobit_service.retraining.training_data import compute_file_records, load_previous_training_data
from zerobit_service.retraining.training_files import TrainingFiles

TRAIN_FLAGS = "--method", "gaussian", "--hash", "itq"


def confirm_rows(catalog, data, rows, labels=None):
    labels = data.labels[rows] if labels is None else labels
    catalog.upsert(rows, data.features[rows], classes=[data.class_names[label] for label in labels])


def confirm_unseen_classes(catalog, data):
    catalog.put_classes([{"name": data.class_names[i], "attributes": data.attributes[i]} for i in range(24, 30)])
    confirm_rows(catalog, data, data.get_labeled_rows("test_unseen"))


def record_files(model, *paths):
    return model.replace_provenance(replace(model.provenance, files=compute_file_records(TrainingFiles(*paths))))


def write_tables(directory, data):
    """Write the seen classes as items.csv, whose label column must be named by an option, and classes.csv."""
    directory.mkdir(exist_ok=True)
    item_rows = [["species", *(f"f{index}" for index in range(data.features.shape[1]))]]
    item_rows += [[data.class_names[data.labels[row]], *data.features[row]] for row in data.get_labeled_rows("train")]
    class_rows = [["class", *data.attribute_names]] + [[data.class_names[i], *data.attributes[i]] for i in range(24)]
    for name, rows in (("items.csv", item_rows), ("classes.csv", class_rows)):
        (directory / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))


def test_equally_accurate_model_is_swapped_in_only_with_force(catalog, data, model):
    confirm_unseen_classes(catalog, data)
    result = catalog.retrain(data)
    assert result["new_accuracy"] == result["old_accuracy"] == 100
    assert result["difference"]["low"] < 0 == result["difference"]["estimate"] < result["difference"]["high"]
    assert (result["swap"], catalog.info()["digest"]) == (None, model.digest)
    result = catalog.retrain(data, force=True)
    assert result["swap"]["now_seen"] == list(data.class_names[24:])
    assert catalog.info()["digest"] == result["swap"]["model"] != model.digest
    assert result["trained_rows"] + result["tested_rows"] == len(data.labels)


def test_more_accurate_model_is_swapped_in(tmp_path, data):
    """The old model was trained with each class's rows under the next class's name."""
    mislabeled_data = replace(data, labels=np.where(data.labels < 24, (data.labels + 1) % 24, data.labels))
    with Catalog.open(tmp_path, zerobit.train(mislabeled_data, "gaussian", hash="itq")) as catalog:
        confirm_rows(catalog, data, data.get_labeled_rows("test_unseen"))
        result = catalog.retrain(data)
        assert result["new_accuracy"] > result["old_accuracy"] + 50
        assert catalog.classify(data.features[0])["predictions"][0]["class"] == "class00"


def test_less_accurate_model_is_discarded(local, data, model):
    """Two in three rows of the supplied training data have the wrong class, and the test rows keep the right one."""
    is_changed = (data.split == "train") & (np.arange(len(data.labels)) % 3 > 0)
    confirm_rows(local, data, data.get_labeled_rows("test_seen")[:10])
    result = local.retrain(replace(data, labels=np.where(is_changed, (data.labels + 1) % 24, data.labels)))
    assert result["new_accuracy"] < result["old_accuracy"] - 10
    assert (result["swap"], local.info()["digest"]) == (None, model.digest)


def test_previous_training_rows_are_never_test_rows(local, data):
    confirm_rows(local, data, data.get_labeled_rows("train"))
    result = local.retrain(data)
    assert (result["trained_rows"], result["tested_rows"]) == (384, 216)


def test_each_project_retrains_on_its_own_data(tmp_path):
    datasets = {}
    for seed, project in enumerate(("first", "second")):
        data = make_text_embedding_dataset(seed, class_count=8, unseen_count=0)
        datasets[project] = data = replace(data, class_names=tuple(f"{project}{index}" for index in range(8)))
        save_dataset(replace(data, labels=None, split=None), tmp_path / f"{project}.npz")
        run_cli("train", f"{project}.npz", "--out", f"{project}.zb", "--hash", "itq", cwd=tmp_path)
    with Catalog.open(tmp_path / "catalog", tmp_path / "first.zb") as catalog:
        confirm_rows(catalog, datasets["first"], np.arange(160))
    assert f"with {tmp_path / 'first.npz'}." in run_cli("retrain", tmp_path / "catalog", "--force").stdout
    with Catalog.open(tmp_path / "catalog") as catalog:
        assert (catalog.model.class_names, catalog.model.seen.all()) == (datasets["first"].class_names, True)


def test_provenance_survives_move_refit_backup_and_renames(tmp_path, data):
    write_tables(tmp_path / "project", data)
    flags = "--attributes classes.csv --label-column species --set shrinkage=0.123 --device cpu --out model.zb"
    run_cli("train", "items.csv", *flags.split(), *TRAIN_FLAGS, cwd=tmp_path / "project")
    project = (tmp_path / "project").rename(tmp_path / "moved")
    with Catalog.open(tmp_path / "original", project / "model.zb") as catalog:
        confirm_unseen_classes(catalog, data)
        catalog.rename_class("class00", "first")
        catalog.refit_hash()
        catalog.backup(tmp_path / "catalog.backup")
    Catalog.restore(tmp_path / "catalog.backup", tmp_path / "restored")
    with Catalog.open(tmp_path / "restored") as catalog, serve_in_thread(catalog) as url:
        assert "Swapped in" in run_cli("retrain", "--url", url, "--force").stdout
        catalog.rename_class("first", "second")
        result = httpx.post(f"{url}/v1/retrain", json={"force": True}, timeout=300).json()
        assert (result["data"], result["notes"]) == (str(project / "items.csv"), [])
        model = catalog.model
        assert sorted(model.class_names) == [*data.class_names[1:], "second"]
        assert (model.settings["shrinkage"], model.provenance.device) == (0.123, "cpu")
        assert catalog.classify(data.features[0])["predictions"][0]["class"] == "second"

        # Without a class table, the model's is used, with the class names that the file has.
        shutil.move(project / "items.csv", tmp_path)
        stderr = run_cli("retrain", "--url", url, check=False).stderr
        assert f"{project / 'items.csv'} is missing or has changed" in stderr
        assert "`zerobit retrain` with --data" in stderr
        moved_result = run_cli("retrain", "--url", url, "--data", tmp_path / "items.csv")
        assert f"Trained on {result['trained_rows']} rows" in moved_result.stdout
        assert "differs" not in moved_result.stderr


@pytest.mark.parametrize("first_class_name", ["class00", "first"])
def test_data_with_old_or_new_class_name_is_usable_after_rename(local, data, tmp_path, first_class_name):
    confirm_unseen_classes(local, data)
    local.rename_class("class00", "first")
    supplied_data = replace(data, class_names=(first_class_name, *data.class_names[1:]))
    first_result = local.retrain(supplied_data, force=True)
    assert "first" in local.model.class_names
    assert local.retrain(supplied_data)["trained_rows"] == first_result["trained_rows"]
    local.export(tmp_path / "joined.npz", base=supplied_data)
    assert sorted(zerobit.load_dataset(tmp_path / "joined.npz").class_names) == [*data.class_names[1:], "first"]


def test_chained_renames_keep_class_names_distinct():
    renames = get_catalog_renames([{"name": "b", "renames": "a"}, {"name": "c", "renames": "b"}, {"name": "d"}])
    assert apply_renames("abcd", renames) == tuple("bcad")


def test_rename_during_training_raises_conflict(local, data, model):
    confirm_unseen_classes(local, data)
    pending_renames = [lambda: local.rename_class("class29", "last")]
    with pytest.raises(Conflict, match="'class29' was renamed"):
        local.retrain(data, force=True, progress=lambda stage, fraction: pending_renames and pending_renames.pop()())
    assert local.info()["digest"] == model.digest


def test_retraining_fails_if_undescribed_classes_would_lose_their_rows(tmp_path):
    data = replace(make_synthetic_dataset(class_count=8, unseen_count=0), attributes=None, attribute_names=())
    with Catalog.open(tmp_path, zerobit.train(data, hash="itq")) as catalog:
        confirm_rows(catalog, data, np.arange(120))
        with pytest.raises(InvalidInput, match=r"'class06'.*'class07'.*records no training files"):
            catalog.retrain()


def test_changed_data_is_reported_and_not_used(tmp_path, data, model):
    save_dataset(data, path := tmp_path / "data.npz")
    with Catalog.open(tmp_path / "catalog", record_files(model, path)) as catalog:
        save_dataset(make_synthetic_dataset(seed=1), path)
        confirm_rows(catalog, data, np.arange(480))
        result = catalog.retrain()
    assert (result["data"], result["trained_rows"] + result["tested_rows"]) == (None, 480)
    assert result["notes"] == [
        f"{path} is missing or has changed since training, so the earlier training data was not used. "
        "Restore it, or run `zerobit retrain` with the 'data' option."
    ]


def test_supplied_data_replaces_recorded_files_and_difference_is_reported(tmp_path, data, next_model):
    save_dataset(data, tmp_path / "data.npz")
    save_dataset(other_data := make_synthetic_dataset(seed=1), tmp_path / "other.npz")
    model = record_files(next_model, tmp_path / "data.npz")
    assert load_previous_training_data(model, data, None)[1:3] == (model.provenance, None)
    for supplied_data, paths in (
        (other_data, []),
        (TrainingFiles(tmp_path / "other.npz"), [str(tmp_path / "other.npz")]),
    ):
        previous_data = load_previous_training_data(model, supplied_data, None)
        assert f"differs from the data that the model was trained on ({tmp_path / 'data.npz'})" in previous_data.note
        assert [record.path for record in previous_data.provenance.files.values()] == paths


@pytest.mark.parametrize("file_state", ["other content", "missing file", "pipe", "unparsable content"])
def test_server_reveals_nothing_about_file_named_by_uploaded_model(tmp_path, local, data, next_model, file_state):
    path = tmp_path / "private.csv"
    digest = "0" * 64
    cause = "is missing or has changed"
    if file_state == "pipe":
        os.mkfifo(path)
    elif file_state != "missing file":
        path.write_text("class,f0\nconfidential,confidential\n")
    if file_state == "unparsable content":
        digest = compute_path_digest(path)
        cause = "cannot be read"
    provenance = replace(next_model.provenance, files={"data": FileRecord(str(path), digest)})
    confirm_rows(local, data, np.arange(40))
    with serve_in_thread(local) as url:
        httpx.put(f"{url}/v1/model", content=next_model.replace_provenance(provenance).to_bytes(), timeout=60)
        response = httpx.post(f"{url}/v1/retrain", timeout=120)
    assert response.is_client_error
    assert f"{path} {cause}" in response.text
    assert "confidential" not in response.text


def test_downloaded_model_contains_no_file_paths(tmp_path, data, model):
    save_dataset(data, tmp_path / "data.npz")
    with Catalog.open(tmp_path / "catalog", record_files(model, tmp_path / "data.npz")) as catalog:
        with serve_in_thread(catalog) as url:
            content = httpx.get(f"{url}/v1/model/file").content
        assert b"data.npz" in catalog.model.to_bytes()
    assert (b"data.npz" in content, Model.from_bytes(content).digest) == (False, model.digest)


def test_unavailable_device_falls_back_to_default(tmp_path, data, model):
    with Catalog.open(tmp_path, model.replace_provenance(replace(model.provenance, device="cuda:99"))) as catalog:
        confirm_unseen_classes(catalog, data)
        assert "'cuda:99' is unavailable" in catalog.retrain(data)["notes"][-1]
        assert catalog.model.provenance.device == "cuda:99"
    with Catalog.open(tmp_path, device="cpu") as catalog:
        assert not any("cuda:99" in note for note in catalog.retrain(data)["notes"])


def test_directory_digest_covers_only_names_and_content_of_data_files(tmp_path):
    original = tmp_path / "original" / "cat"
    original.mkdir(parents=True)
    (original / "0.jpg").write_bytes(b"first")
    expected = compute_path_digest(original.parent)
    copy = Path(shutil.copytree(original.parent, tmp_path / "copy"))
    (copy / "model.zb").touch()
    assert compute_path_digest(copy) == expected
    (copy / "cat").rename(copy / "dog")
    (original / "0.jpg").write_bytes(b"other")
    assert len({expected, compute_path_digest(copy), compute_path_digest(original.parent)}) == 3


def test_invalid_input_errors_name_the_cause(local, data):
    with pytest.raises(InvalidInput, match="Confirm some first"):
        local.retrain()
    confirm_rows(local, data, np.arange(40))
    with pytest.raises(InvalidInput, match="must have the model's feature length"):
        local.retrain(make_synthetic_dataset(dims=20))
    with pytest.raises(InvalidInput, match="records no training files for these options"):
        local.retrain(TrainingFiles(labels=Path("labels.txt")))
