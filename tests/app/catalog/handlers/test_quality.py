"""Audits, the quality report, the policy and drift in a catalog, on synthetic data."""

import csv
from dataclasses import replace

import httpx
import numpy as np
import pyarrow.parquet as pq
import pytest

import zerobit
from tests.support.processes import run_cli
from tests.support.synthetic import make_multimodal_dataset
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput, Model
from zerobit_service import Catalog

STORED_COUNT = 1_200
LABEL_COUNT = 200


@pytest.fixture(scope="module")
def data():
    """class3 is not registered, so its rows are of no class."""
    return make_multimodal_dataset(row_count=2_400, noise=0.95)


def train_model(data, label_count=0):
    labels = np.where(
        (np.arange(STORED_COUNT) < label_count) & (data.labels[:STORED_COUNT] < 3), data.labels[:STORED_COUNT], -1
    )
    dataset = zerobit.Dataset(data.features[:STORED_COUNT], labels, data.class_names[:3], words=data.words[:3])
    return zerobit.train(dataset, hash="itq")


@pytest.fixture(scope="module")
def model(data):
    return train_model(data)


def get_true_name(data, item_id):
    return None if (label := data.labels[int(item_id)]) == 3 else f"class{label}"


def confirm_ids(catalog, data, ids):
    catalog.confirm([{"id": i, "class": get_true_name(data, i), "none": not get_true_name(data, i)} for i in ids])


def store_rows(catalog, data, start, stop):
    catalog.upsert(list(map(str, range(start, stop))), data.features[start:stop])


def populate_catalog(catalog, data):
    store_rows(catalog, data, 0, STORED_COUNT)
    confirm_ids(catalog, data, map(str, range(LABEL_COUNT)))
    catalog.learn()


def draw_ids(catalog, size=300, seed=0):
    return [item["id"] for item in catalog.audit(size, seed=seed)["items"]]


def complete_audit(catalog, data, size=300):
    confirm_ids(catalog, data, ids := draw_ids(catalog, size))
    return ids


def list_predictions(catalog):
    return {item["id"]: item["predicted"] for item in catalog.list_items(10_000)["items"]}


def list_error_ids(catalog, data, ids):
    predictions = list_predictions(catalog)
    return [i for i in ids if get_true_name(data, i) not in (None, predictions[i]["class"])]


@pytest.fixture
def populated(local, data):
    populate_catalog(local, data)
    return local


def test_report_measures_the_served_predictions_of_the_audited_items(catalog, data):
    populate_catalog(catalog, data)
    assert catalog.quality()["accuracy"] is None
    ids = draw_ids(catalog)
    assert (len(set(ids)), catalog.quality()["accuracy"]) == (300, None)
    confirm_ids(catalog, data, ids)
    report, member_count = catalog.quality(), sum(get_true_name(data, i) is not None for i in ids)
    assert report["accuracy"]["sample_size"] == member_count
    expected_accuracy = 1 - len(list_error_ids(catalog, data, ids)) / member_count
    assert report["accuracy"]["estimate"] == pytest.approx(expected_accuracy, abs=1e-4)
    assert report["no_class"]["estimate"] == pytest.approx(1 - member_count / 300, abs=1e-4)
    for label, entry in enumerate(report["classes"]):
        assert entry["count"]["low"] < np.sum(data.labels[:STORED_COUNT] == label) < entry["count"]["high"]
    assert "300 labels" in report["measured_on"]
    assert report["notes"] == []


def test_audit_labels_have_no_effect_on_predictions_until_discarded(populated, data):
    ids = draw_ids(populated)
    assert sum(int(item_id) < LABEL_COUNT for item_id in ids) > 20
    expected = list_predictions(populated)
    populated.confirm([{"id": item_id, "class": "class0"} for item_id in ids])
    assert list_predictions(populated) == expected
    populated.learn()
    assert list_predictions(populated) == expected
    assert not {item["id"] for item in populated.review(1_000)["items"] + populated.label_issues()["items"]} & {*ids}
    assert populated.discard_audit() == {"released": 300}
    assert (populated.quality()["accuracy"], populated.info()["learnt"]["up_to_date"]) == (None, False)
    populated.learn()
    assert list_predictions(populated) != expected


def test_fitted_labels_do_not_count_if_learning_fails_after_the_draw(populated, data, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("zerobit.classifier.fitting.fit_classifier", lambda *args, **options: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            draw_ids(populated, 1_200)
    confirm_ids(populated, data, map(str, range(STORED_COUNT)))
    assert populated.quality()["audit"]["skipped"] == pytest.approx(LABEL_COUNT, abs=5)
    populated.learn()
    assert populated.quality()["audit"]["counted"] == STORED_COUNT


def test_partial_audit_counts_its_prefix_and_is_resumed(populated, data):
    ids = draw_ids(populated)
    confirm_ids(populated, data, [*ids[:100], ids[-1]])
    summary = populated.quality()["audit"]
    assert (100 <= summary["counted"] < 105, summary["skipped"]) == (True, 0)
    pending_ids = [item_id for item_id in ids[100:-1] if int(item_id) >= LABEL_COUNT]
    next_ids = draw_ids(populated)
    assert next_ids[: len(pending_ids)] == pending_ids
    confirm_ids(populated, data, next_ids)
    assert populated.quality()["audit"]["counted"] == len({*ids, *next_ids})


@pytest.mark.parametrize("action", ["skip", "delete", "use as examples"])
def test_removing_the_errors_from_the_audit_does_not_inflate_the_lower_bound(populated, data, action):
    ids = complete_audit(populated, data, 600)
    honest_accuracy, error_ids = populated.quality()["accuracy"], list_error_ids(populated, data, ids)
    assert len(error_ids) > 10
    if action == "skip":
        populated.confirm([{"id": item_id, "class": None} for item_id in error_ids])
    elif action == "delete":
        populated.delete_items(error_ids)
        honest_accuracy["low"] = honest_accuracy["estimate"]  # chance explains some, as half of the items are audited
    else:
        populated.put_class("mistakes", items=error_ids)
    report = populated.quality()
    assert report["accuracy"]["low"] <= honest_accuracy["low"] + 0.01
    assert report["audit"]["skipped"] > 0
    assert report["notes"]


def test_random_deletions_shrink_the_sample_without_penalty(populated, data):
    ids = complete_audit(populated, data)
    populated.delete_items(list(map(str, range(0, STORED_COUNT, 2))))
    summary = populated.quality()["audit"]
    assert (summary["counted"], summary["skipped"]) == (sum(int(i) % 2 for i in ids), 0)
    assert summary["population"] == STORED_COUNT / 2


def test_extended_audit_is_uniform_over_old_and_new_items(populated, data):
    complete_audit(populated, data)
    expected_accuracy = populated.quality()["accuracy"]
    store_rows(populated, data, STORED_COUNT, 2 * STORED_COUNT)
    report = populated.quality()
    assert (report["accuracy"], report["drift"]["drifted"]) == (expected_accuracy, False)
    assert "1,200 items were stored after the draw" in report["notes"][0]
    new_ids = draw_ids(populated, 200)
    assert min(map(int, new_ids)) >= STORED_COUNT
    confirm_ids(populated, data, new_ids[:50])
    assert populated.quality()["accuracy"] == expected_accuracy
    confirm_ids(populated, data, new_ids)
    summary = populated.quality()["audit"]
    assert (summary["population"], summary["skipped"]) == (2 * STORED_COUNT, 0)
    assert summary["counted"] == pytest.approx(400, abs=45)
    complete_audit(populated, data, 1)
    assert populated.quality()["audit"]["size"] < 501  # the surplus of old items has returned to training


@pytest.mark.parametrize("has_sketches", [True, False])
def test_training_rows_and_examples_are_not_drawn(tmp_path, data, has_sketches):
    model = train_model(data, 600)
    with Catalog.open(tmp_path, model if has_sketches else replace(model, training_sketches=None)) as catalog:
        store_rows(catalog, data, 0, STORED_COUNT)
        if not has_sketches:
            confirm_ids(catalog, data, [str(row) for row in range(600) if data.labels[row] < 3])
        catalog.put_class("extra", examples=data.features[1_100:1_200])
        rows = sorted(map(int, complete_audit(catalog, data, 2_000)))
        assert rows == [row for row in range(1_100) if row >= 600 or data.labels[row] == 3]
        assert catalog.quality()["audit"]["population"] == len(rows)


def test_swap_to_a_model_trained_on_the_audit_voids_it(populated, data):
    complete_audit(populated, data)
    assert populated.set_policy(0.8)["certified"]
    populated.refit_hash()
    assert populated.get_policy()["certified"]
    populated.swap_model(train_model(data, STORED_COUNT), same_features=True)
    assert not any(prediction["accepted"] for prediction in list_predictions(populated).values())
    assert "Discard the audit" in " ".join(populated.quality()["notes"])


def test_empty_catalog_cannot_be_audited(local):
    with pytest.raises(InvalidInput, match="the catalog is empty"):
        local.audit()


def test_policy_accepts_nothing_without_evidence(populated, data):
    assert "accepted" not in populated.classify(data.features[0])
    status = populated.set_policy(0.95)
    assert (status["certified"], status["missing_labels"]) == (False, 45)
    assert populated.classify(data.features[0])["accepted"] is False
    assert populated.list_items(filter={"$accepted": True})["items"] == []
    populated.delete_policy()
    assert "accepted" not in populated.get_item("0")["predicted"]


def test_acceptance_agrees_across_interfaces(catalog, data, tmp_path):
    populate_catalog(catalog, data)
    complete_audit(catalog, data)
    for precision in (0.7, 0.9):  # the second must not reuse the first's filter mask
        assert catalog.set_policy(precision)["certified"]
        flags = {item_id: prediction["accepted"] for item_id, prediction in list_predictions(catalog).items()}
        for value in (True, False):
            items = catalog.list_items(10_000, filter={"$accepted": value})["items"]
            assert [item["id"] for item in items] == [item_id for item_id in flags if flags[item_id] is value]
    expected = list(flags.values())
    assert 0.2 < np.mean(expected) < 0.9
    assert catalog.get_item("7")["predicted"]["accepted"] == expected[7]
    for queries in ({"items": list(flags)}, {"features": data.features[:STORED_COUNT]}):
        actual = [result["accepted"] for result in catalog.classify_batch(k=1, **queries)["results"]]
        assert np.count_nonzero(np.not_equal(actual, expected)) <= 1  # the item at the threshold may round differently
    catalog.export(tmp_path / "items.parquet")
    assert pq.read_table(tmp_path / "items.parquet")["accepted"].to_pylist() == expected
    catalog.import_file(tmp_path / "items.parquet")
    assert catalog.get_policy()["certified"]
    exported = Model.from_bytes(catalog.classifier_file())
    indices = exported.predict_accepted(exported.embed(data.features[STORED_COUNT:]))
    assert np.mean(indices[indices >= 0] == data.labels[STORED_COUNT:][indices >= 0]) > 0.9


def test_predictions_that_no_audit_covers_are_not_accepted(populated, data):
    complete_audit(populated, data)
    populated.set_policy(0.8)
    item = populated.list_items(1, filter={"$accepted": True, "$predicted": "class0", "$class": None})["items"][0]
    features = data.features[int(item["id"])]
    assert populated.classify(features, classes=["class0"])["accepted"]
    assert not populated.classify(features, classes=["class1"])["accepted"]
    assert not populated.classify(code=item["code"])["accepted"]
    populated.confirm([{"id": item["id"], "not": "class0"}])
    populated.upsert(["code"], codes=[item["code"]])
    for item_id in (item["id"], "code"):
        assert not populated.classify(item=item_id)["accepted"]
        assert not list_predictions(populated)[item_id]["accepted"]
        assert item_id not in [
            entry["id"] for entry in populated.list_items(10_000, filter={"$accepted": True})["items"]
        ]


def test_policy_is_certified_again_after_each_change_and_on_every_replica(postgres, tmp_path, data, model):
    url = postgres.create_database()
    with (
        Catalog.open(tmp_path / "first", model, database_url=url) as catalog,
        Catalog.open(tmp_path / "second", database_url=url) as replica,
    ):
        populate_catalog(catalog, data)
        complete_audit(catalog, data)
        status = catalog.set_policy(0.9)
        catalog.rename_class("class1", "renamed")
        assert replica.get_policy() == status
        catalog.put_class("copy", examples=data.features[STORED_COUNT:][data.labels[STORED_COUNT:] == 2])
        catalog.delete_class("class2")  # its items are now of no class, and are predicted as the copy
        assert replica.get_policy()["threshold"] != status["threshold"]
        assert list_predictions(replica) == list_predictions(catalog)
        catalog.backup(tmp_path / "catalog.backup")
        expected = catalog.quality()
    Catalog.restore(tmp_path / "catalog.backup", tmp_path / "restored")
    with Catalog.open(tmp_path / "restored") as restored:
        assert restored.quality() == expected


def test_drift_is_reported_for_queries_and_items_and_in_metrics(populated, data):
    complete_audit(populated, data)
    populated.set_policy(0.9)
    assert populated.quality()["drift"]["drifted"] is None
    populated.classify_batch(data.features[STORED_COUNT:])
    assert populated.quality()["drift"]["drifted"] is False
    other_features = data.features[STORED_COUNT:][data.labels[STORED_COUNT:] == 3]
    populated.classify_batch(np.tile(other_features, (3, 1)))
    drift = populated.quality()["drift"]
    assert (drift["drifted"], drift["items"]) == (True, None)
    assert drift["queries"]["accepted"] < drift["audit"]["accepted"] / 2
    populated.upsert([f"other{row}" for row in range(len(other_features))], other_features)
    assert "novelty" in populated.quality()["drift"]["items"]["shifted"]
    with serve_in_thread(populated) as url:
        lines = httpx.get(f"{url}/metrics").text.splitlines()
    assert 'zerobit_drift{source="queries"} 1.0' in lines
    assert f'zerobit_traffic_accepted_ratio{{source="audit"}} {drift["audit"]["accepted"]}' in lines
    assert "zerobit_policy_certified 1.0" in lines


def test_retraining_is_judged_by_the_audit_and_leaves_it_valid(tmp_path, data, model):
    with Catalog.open(tmp_path, model) as catalog:
        store_rows(catalog, data, 0, STORED_COUNT)
        complete_audit(catalog, data)
        catalog.learn()
        confirm_ids(catalog, data, map(str, range(600)))
        old_accuracy = catalog.quality()["accuracy"]
        labels = np.where(data.labels[:600] < 3, data.labels[:600], -1)  # it has the audited items' labels too
        previous_data = zerobit.Dataset(data.features[:600], labels, data.class_names[:3], words=data.words[:3])
        result, report = catalog.retrain(previous_data), catalog.quality()
    assert (result["tested_rows"], result["difference"]["low"] > 0) == (old_accuracy["sample_size"], True)
    assert result["old_accuracy"] == pytest.approx(100 * old_accuracy["estimate"], abs=0.01)
    assert result["new_accuracy"] == pytest.approx(100 * report["accuracy"]["estimate"], abs=3)
    assert (result["swap"] is not None, report["audit"]["counted"]) == (True, 300)


def test_commands_audit_confirm_and_route(tmp_path, data, model):
    directory, sheet_path = tmp_path / "catalog", tmp_path / "audit.csv"
    with Catalog.open(directory, model) as catalog:
        populate_catalog(catalog, data)
    run_cli("audit", directory, "--out", sheet_path, "--seed", 0)
    assert "may hold labels" in run_cli("audit", directory, "--out", sheet_path, check=False).stderr
    rows = list(csv.DictReader(sheet_path.read_text().splitlines()))
    assert [bool(row["class"]) for row in rows] == [int(row["id"]) < LABEL_COUNT for row in rows]
    sheet_path.write_text(
        "ID;Class\n" + "".join(f"{row['id']};{get_true_name(data, row['id'])}\n".upper() for row in rows)
    )
    assert "Confirmed 300 items" in run_cli("confirm", directory, sheet_path).stdout
    assert "is certified" in run_cli("policy", directory, "--precision", 0.9).stdout
    assert "Accuracy: " in run_cli("quality", directory).stdout
    run_cli("export", directory, tmp_path / "live.zb")
    np.save(tmp_path / "new.npy", data.features[STORED_COUNT:])
    run_cli("classify", tmp_path / "live.zb", tmp_path / "new.npy", "--out", tmp_path / "routed.parquet")
    routed = pq.read_table(tmp_path / "routed.parquet").to_pydict()
    with Catalog.open(directory) as catalog:
        results = catalog.classify_batch(data.features[STORED_COUNT:], 1)["results"]
    assert routed["accepted"] == [result["accepted"] for result in results]
    assert routed["novelty"] == pytest.approx([result["novelty"] for result in results], abs=2e-4)
