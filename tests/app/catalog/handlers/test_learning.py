"""Prototype updates, adaptation to labels, background learning, review and cluster discovery."""

import dataclasses
import json
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

from tests.support.processes import ServerProcess, run_cli, wait_until
from tests.support.synthetic import make_synthetic_dataset
from tests.support.versions import omit_versions
from zerobit import Model
from zerobit.classifier import discovery
from zerobit.classifier.similarity import downweight_by_novelty
from zerobit.data.readers import save_dataset
from zerobit.model.calibration import softmax
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog, Client
from zerobit_service.catalog import learning_scheduler
from zerobit_service.catalog.handlers import learning
from zerobit_service.catalog.learning_scheduler import LearningScheduleConfig, LearningScheduler
from zerobit_service.catalog.queries import sampling
from zerobit_service.errors import Cancelled, Unavailable

UNSEEN_CLASS_INDICES = range(24, 30)
POLL_FOR_CHANGES = LearningScheduler._poll_for_changes  # saved before the autouse fixture disables it


def set_worker_threshold(monkeypatch, row_count):
    monkeypatch.setattr(learning, "LEARNING_EXECUTION", learning.LearningExecutionConfig(min_rows_for_worker=row_count))


def populate_catalog(catalog, data):
    """Store the even rows, and register the unseen classes with noisy attributes."""
    catalog.upsert(list(map(str, range(0, 600, 2))), data.features[::2])
    noise = 0.2 * np.random.default_rng(1).standard_normal(data.attributes.shape)
    catalog.put_classes(
        [
            {"name": data.class_names[index], "attributes": data.attributes[index] + noise[index]}
            for index in UNSEEN_CLASS_INDICES
        ]
    )


def get_class_probability(response, class_name):
    return {prediction["class"]: prediction["probability"] for prediction in response["predictions"]}[class_name]


def compute_true_class_probability(catalog, data):
    """Return the mean probability of the true class over the unseen classes' rows that are not stored."""
    results = catalog.classify_batch(data.features[481::2], 30)["results"]
    true_names = [data.class_names[label] for label in data.labels[481::2]]
    return np.mean([get_class_probability(result, name) for result, name in zip(results, true_names, strict=True)])


def collect_responses(catalog, data):
    queries = data.features[::40]
    searches = catalog.search_batch(queries), catalog.search(class_name="class29")
    return omit_versions((catalog.list_items(600), catalog.classify_batch(queries), *searches))


def test_learning_improves_predictions_keeps_attributes_and_codes_and_is_discardable(catalog, data):
    populate_catalog(catalog, data)
    initial_responses = collect_responses(catalog, data)
    initial_probability = compute_true_class_probability(catalog, data)
    initial_details = catalog.get_class("class29")
    assert not catalog.info()["learnt"]["up_to_date"]
    status = catalog.learn()
    assert (status["version"], status["up_to_date"], status) == (1, True, catalog.info()["learnt"])
    assert compute_true_class_probability(catalog, data) > initial_probability + 0.05
    assert catalog.get_class("class29")["attributes"] == initial_details["attributes"]
    assert catalog.get_class("class29")["predicted_from"] == ["attributes", "items"]
    assert [item["code"] for item in catalog.list_items(600)["items"]] == [
        item["code"] for item in initial_responses[0]["items"]
    ]
    assert catalog.discard_learning() == {"version": 2, "classes": 0, "up_to_date": True}
    assert collect_responses(catalog, data) == initial_responses


@pytest.mark.parametrize("use_worker", [False, True])
def test_prototype_updates_match_on_replica_and_after_restore(postgres, tmp_path, data, model, use_worker, monkeypatch):
    set_worker_threshold(monkeypatch, 0 if use_worker else 10**9)
    url = postgres.create_database()
    with Catalog.open(model=model, database_url=url) as primary, Catalog.open(database_url=url) as replica:
        populate_catalog(primary, data)
        replica.list_classes()
        primary.confirm([{"id": "598", "class": "class29"}, {"id": "580", "not": "class29"}])
        assert primary.learn()["classes"] >= 6
        primary.confirm([{"id": "0", "class": "class01"}])
        expected = collect_responses(primary, data)
        assert collect_responses(replica, data) == expected
        primary.backup(tmp_path / "backup")
    Catalog.restore(tmp_path / "backup", tmp_path / "copy")
    with Catalog.open(tmp_path / "copy") as restored_catalog:
        assert collect_responses(restored_catalog, data) == expected


def test_prototype_update_is_discarded_when_description_or_embedding_changes(local, data, next_model):
    populate_catalog(local, data)
    adapted_class_count = local.learn()["classes"]
    response = local.put_class("class29", data.attributes[29])
    assert (response["predicted_from"], local.info()["learnt"]["classes"]) == (["attributes"], adapted_class_count - 1)
    initial_responses = local.classify_batch(data.features[::20])
    local.refit_hash()
    assert local.classify_batch(data.features[::20]) == initial_responses
    local.swap_model(next_model)
    assert local.info()["learnt"] == {"version": 1, "classes": 0, "up_to_date": False}


def test_class_changed_during_learning_gets_no_prototype_update(local, data):
    populate_catalog(local, data)
    changes = iter([lambda: local.put_class("class29", data.attributes[3])])
    status = local.learn(progress=lambda stage, _: stage == "Predicting" and next(changes)())
    assert (local.get_class("class29")["predicted_from"], status["up_to_date"]) == (["attributes"], False)


def test_cancelled_learning_in_worker_changes_nothing(local, data, monkeypatch):
    set_worker_threshold(monkeypatch, 0)
    populate_catalog(local, data)

    def cancel_learning_job(stage, fraction):
        if fraction:
            threading.Thread(target=local.cancel_job, args=(local.list_jobs()["jobs"][0]["id"],)).start()
            threading.Event().wait(0.1)

    with pytest.raises(Cancelled):
        local.learn(progress=cancel_learning_job)
    assert local.info()["learnt"]["version"] == 0


def test_scheduler_learns_after_changes_unless_disabled(tmp_path, data, model, monkeypatch):
    monkeypatch.setattr(LearningScheduler, "_poll_for_changes", POLL_FOR_CHANGES)
    monkeypatch.setattr(
        learning_scheduler, "LEARNING_SCHEDULE", LearningScheduleConfig(debounce_seconds=0.1, cooldown_factor=0)
    )
    with (
        Catalog.open(tmp_path / "enabled", model) as scheduled_catalog,
        Catalog.open(tmp_path / "disabled", model, learn=False) as manual_catalog,
    ):
        for catalog in (manual_catalog, scheduled_catalog):
            populate_catalog(catalog, data)
        version = wait_until(lambda: (status := scheduled_catalog.info()["learnt"])["up_to_date"] and status["version"])
        scheduled_catalog.upsert(["one more"], data.features[:1])
        threading.Event().wait(0.5)
        assert scheduled_catalog.info()["learnt"]["version"] == version
        scheduled_catalog.delete_class("class03")
        wait_until(lambda: scheduled_catalog.info()["learnt"]["version"] > version)
        assert manual_catalog.info()["learnt"]["version"] == 0


def test_worker_process_does_not_rerun_main_script(tmp_path, model_file, data):
    np.save(tmp_path / "items.npy", np.tile(data.features, (6, 1)))
    (tmp_path / "script.py").write_text(
        "from zerobit_service import Catalog\nprint('started')\n"
        f"with Catalog.open('catalog', {str(model_file)!r}) as catalog:\n"
        "    catalog.import_file('items.npy')\n    print(catalog.learn()['version'])"
    )
    assert subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True).split() == ["started", "1"]


def test_item_search_blends_class_probabilities_after_learning(local, data, model):
    local.upsert(list(map(str, range(480))), data.features[:480])
    local.learn()
    classes = local._engine._synchronizer.snapshot.registry.adapted_classes
    embeddings = model.embed(data.features[:480])
    quantized = model.compact(embeddings)
    item_probabilities = softmax(model.scorer.compute_logits(quantized, classes))
    query_probabilities = softmax(
        model.calibration.compute_logits(model.space.compute_scores(embeddings[:3], classes), classes)
    )
    query_probabilities = downweight_by_novelty(
        query_probabilities, np.array([local.classify(row)["novelty"] for row in data.features[:3]])
    )
    cosines = model.rerank_query(embeddings[:3]) @ l2_normalize(quantized.astype(np.float32)).T
    agreements = np.sqrt(query_probabilities[:, item_probabilities.argmax(axis=1)] * item_probabilities.max(axis=1))
    expected = 0.7 * cosines + 0.3 * agreements
    for scores, result in zip(expected, local.search_batch(data.features[:3], 480)["results"], strict=True):
        assert [hit["score"] for hit in result["hits"]] == pytest.approx(np.sort(scores)[::-1], abs=1e-3)


@pytest.mark.parametrize("name", ["class29", "class03"])
def test_confirmation_changes_predictions_immediately_and_is_undoable(catalog, data, name):
    def compute_probability():
        return get_class_probability(catalog.classify(data.features[561], classes=[name, "class28"]), name)

    populate_catalog(catalog, data)
    initial_responses = collect_responses(catalog, data)
    initial_probability = compute_probability()
    response = catalog.confirm([{"id": str(row), "class": name} for row in range(560, 570, 2)])
    assert compute_probability() > 2 * initial_probability
    assert catalog.get_item("560")["class"] == name
    catalog.confirm(response["undo"])
    assert collect_responses(catalog, data) == initial_responses
    catalog.update_item("560", {"class": name})
    assert collect_responses(catalog, data)[1] != initial_responses[1]
    catalog.delete_item("560")
    assert collect_responses(catalog, data)[1] == initial_responses[1]


def test_rejected_class_is_never_predicted_for_item(catalog, data, tmp_path):
    populate_catalog(catalog, data)
    initial_responses = collect_responses(catalog, data)
    catalog.confirm([{"id": "60", "class": "class03"}])
    response = catalog.confirm([{"id": "60", "not": "class03"}, {"id": "60", "not": "class04"}])
    item = catalog.get_item("60")
    assert (item["class"], item["not"]) == (None, ["class03", "class04"])
    assert catalog.classify(item="60")["predictions"][0]["class"] == item["predicted"]["class"] != "class03"
    assert {**catalog.list_items(1, "29")["items"][0], "model": item["model"]} == item
    for query in ({"class_name": "class03"}, {"attributes": data.attributes[3], "class_name": "class03"}):
        assert {hit["id"] for hit in catalog.search(k=600, **query)["hits"]} == set(map(str, range(0, 600, 2))) - {"60"}
    catalog.export(tmp_path / "items.parquet")
    catalog.import_file(tmp_path / "items.parquet", reset=True)
    assert omit_versions(catalog.get_item("60")) == omit_versions(item)
    catalog.confirm(response["undo"])
    assert (catalog.get_item("60")["class"], "not" in catalog.get_item("60")) == ("class03", False)
    catalog.confirm([{"id": "60", "class": None}])
    assert collect_responses(catalog, data) == initial_responses


def test_class_with_many_confirmed_items_is_identical_after_reopening(tmp_path, data, model):
    features = np.tile(data.features[60:80], (20, 1)) + np.random.default_rng(0).standard_normal((400, 48), np.float32)
    with Catalog.open(tmp_path, model) as catalog:
        for start in range(0, 400, 100):
            catalog.upsert(
                list(map(str, range(start, start + 100))), features[start : start + 100], classes=["class03"] * 100
            )
        catalog.upsert(["late"], data.features[-1:])
        initial_responses = catalog.classify_batch(data.features[::20])
        catalog.confirm([{"id": "late", "class": "class03"}])
        assert (expected := catalog.classify_batch(data.features[::20])) != initial_responses
    with Catalog.open(tmp_path) as catalog:
        assert catalog.classify_batch(data.features[::20]) == expected


def test_acknowledged_confirmations_survive_server_kill(tmp_path, model, data):
    with Catalog.open(tmp_path, model) as catalog:
        populate_catalog(catalog, data)
    with ServerProcess(tmp_path) as server, Client(server.url, retries=0) as client:

        def learn_until_unavailable():
            with suppress(Unavailable):
                while True:
                    client.learn()

        learner_thread = threading.Thread(target=learn_until_unavailable)
        learner_thread.start()
        for row in range(0, 60, 2):
            client.confirm([{"id": str(row), "class": "class00"}, {"id": str(row + 100), "not": "class01"}])
        server.kill()
        learner_thread.join()
    with Catalog.open(tmp_path) as catalog:
        items = catalog.list_items(600)["items"]
        assert (sum(item["class"] == "class00" for item in items), sum("not" in item for item in items)) == (30, 30)


def test_review_lists_uncertain_unconfirmed_items(catalog, data):
    populate_catalog(catalog, data)
    review_items = catalog.review(10)["items"]
    all_probabilities = [item["predicted"]["probability"] for item in catalog.list_items(600)["items"]]
    assert np.mean([item["predicted"]["probability"] for item in review_items]) < np.mean(all_probabilities) - 0.05
    catalog.confirm([{"id": item["id"], "class": data.class_names[int(item["id"]) // 20]} for item in review_items])
    assert not {item["id"] for item in review_items} & {item["id"] for item in catalog.review(300)["items"]}
    assert 0 < len(catalog.review(300, class_name="class29")["items"]) < 60


def test_discovered_cluster_can_be_registered_as_class(catalog, data):
    catalog.upsert(list(map(str, range(600))), data.features)
    clusters = catalog.discover()["groups"]
    labels_by_cluster = [data.labels[list(map(int, cluster["ids"]))] for cluster in clusters]
    discovered_labels = {labels[0] for labels in labels_by_cluster if np.mean(labels == labels[0]) > 0.8}
    assert (len(discovered_labels & set(UNSEEN_CLASS_INDICES)) >= 4, len(clusters) <= 8) == (True, True)
    cluster, label = clusters[0], labels_by_cluster[0][0]
    assert cluster["size"] == len(cluster["ids"])
    catalog.put_class("discovered", cluster["attributes"], items=cluster["ids"])
    assert {data.labels[int(hit["id"])] for hit in catalog.search(class_name="discovered")["hits"]} == {label}
    assert label not in [data.labels[int(other_cluster["ids"][0])] for other_cluster in catalog.discover()["groups"]]


def test_sample_is_stable_and_learning_reads_labels_outside_it(local, data, monkeypatch):
    monkeypatch.setattr(sampling, "get_sample_size", lambda class_count: 100)
    samples = []
    monkeypatch.setattr(
        discovery, "discover_clusters", lambda model, classes, sample, limit: samples.append(sample) or []
    )
    local.upsert(list(map(str, range(600))), data.features)
    local.discover()
    local.confirm([{"id": str(row), "class": data.class_names[row // 20]} for row in range(0, 480, 12)])
    local.discover()
    assert len(samples[0].quantized) == 100
    assert np.array_equal(samples[0].quantized, samples[1].quantized)
    assert np.count_nonzero(samples[1].labels >= 0) < 20
    local.learn()
    assert Model.from_bytes(local.classifier_file()).builtin_classes().has_components.all()


def test_cli_learns_reviews_and_discovers(tmp_path):
    data = make_synthetic_dataset(noise=1.2, rows_per_class=40)
    unseen_rows = np.flatnonzero(data.split == "test_unseen")
    # Half of the unseen classes' rows are withheld from the dataset and stored in the catalog.
    dataset_rows = np.setdiff1d(np.arange(len(data.labels)), unseen_rows[::4])
    dataset_rows = np.setdiff1d(dataset_rows, unseen_rows[1::4])
    save_dataset(
        dataclasses.replace(
            data, features=data.features[dataset_rows], labels=data.labels[dataset_rows], split=data.split[dataset_rows]
        ),
        tmp_path / "data.npz",
    )
    run_cli("train", tmp_path / "data.npz", "--out", tmp_path / "model.zb", "--method", "gaussian", "--hash", "itq")
    stored_rows = np.r_[unseen_rows[::4], unseen_rows[1::4]]
    directory = tmp_path / "catalog"
    with Catalog.open(directory, tmp_path / "model.zb") as catalog:
        catalog.upsert(list(map(str, stored_rows)), data.features[stored_rows])
    assert "Fitted" in run_cli("learn", directory).stdout
    assert len(run_cli("review", directory, "--limit", 5).stdout.splitlines()) == 5
    assert "groups" in json.loads(run_cli("discover", directory, "--json").stdout)
