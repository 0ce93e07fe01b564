"""Tests zero-shot classification, retrieval and learning on real datasets, mostly of bird species."""

import httpx
import numpy as np
import pytest

import zerobit
from benchmarks.collection import CollectionTrial
from tests.support.processes import ServerProcess, run_cli
from tests.support.real_models import load_and_train, mark_extended
from zerobit_service import Catalog, Client


def test_unseen_birds_are_registered_classified_and_retrieved(data_dir, tmp_path):
    dataset = zerobit.load_dataset(data_dir / "cub-resnet.npz")
    run_cli("train", data_dir / "cub-resnet.npz", "--method", "vsar", "--out", tmp_path / "model.zb")
    rows = dataset.get_labeled_rows("test_unseen")
    unseen_labels = np.flatnonzero(~dataset.seen)
    features = dataset.features[rows]
    names = [f"new/{dataset.class_names[label]}" for label in dataset.labels[rows]]

    with ServerProcess(tmp_path / "catalog", "--model", tmp_path / "model.zb") as server, Client(server.url) as client:
        for label in unseen_labels:
            client.delete_class(dataset.class_names[label])
            body = {"attributes": dataset.attributes[label].tolist()}
            httpx.put(f"{server.url}/v1/classes/new/{dataset.class_names[label]}", json=body).raise_for_status()
        results = client.classify_batch(features, 1, among="unseen")["results"]
        is_correct = [result["predictions"][0]["class"] == name for result, name in zip(results, names, strict=True)]
        assert np.mean(is_correct) > 0.45
        client.upsert(list(map(str, rows)), features, metadata=[{"bird": name} for name in names])

    with ServerProcess(tmp_path / "catalog") as server, Client(server.url) as client:
        results = client.search_batch(features[::3], 11, rerank=False)["results"]
        item_search_relevance = [
            hit["metadata"]["bird"] == name
            for result, name in zip(results, names[::3], strict=True)
            for hit in result["hits"][1:]
        ]
        class_search_relevance = [
            hit["metadata"]["bird"] == name for name in set(names) for hit in client.search(class_name=name)["hits"]
        ]
        assert min(np.mean(item_search_relevance), np.mean(class_search_relevance)) > 0.3  # chance is 0.02


@pytest.mark.parametrize("name", ["cub-resnet", "cub100-dinov2", mark_extended("awa1-handcrafted")])
def test_default_shortlist_precision_is_within_one_point_of_full_reranking(name, data_dir, tmp_path):
    model, dataset = load_and_train(data_dir / f"{name}.npz")
    stored_rows = np.flatnonzero(dataset.split != "train")
    query_rows = dataset.get_labeled_rows("test_unseen")[::3]
    with Catalog.open(tmp_path, model) as catalog:
        catalog.upsert(list(map(str, stored_rows)), dataset.features[stored_rows])
        results = catalog.search_batch(dataset.features[query_rows], 11)["results"]
    hit_rows = [
        [int(hit["id"]) for hit in result["hits"] if hit["id"] != str(row)][:10]
        for result, row in zip(results, query_rows, strict=True)
    ]
    precision = 100 * np.mean(dataset.labels[hit_rows] == dataset.labels[query_rows, None])
    assert precision > zerobit.evaluate(model, dataset).figures["precision_at_10"] - 1


def test_class_search_learning_and_discovery_meet_accuracy_thresholds(data_dir):
    model, dataset = load_and_train(data_dir / "cub100-dinov2.npz")
    trial = CollectionTrial(dataset, model, 0)
    initial_metrics = dict(trial.measure_before_learning())
    learning_metrics = dict(trial.measure_learning())
    assert initial_metrics["Class mAP"] > 93
    assert initial_metrics["Draft mAP"] > 82
    assert learning_metrics["H"][1] > 93
    assert learning_metrics["Class mAP"][1] > 97.5
    assert learning_metrics["Item mAP"][1] > 93.5
    assert dict(trial.measure_discovery())["Discovery F1"] > 88
