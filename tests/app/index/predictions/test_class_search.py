"""Search by class, and the predictions of stored items."""

import csv
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.support.log_odds import compute_log_odds
from zerobit.model.classes import Classes
from zerobit_service import Catalog
from zerobit_service.catalog.handlers import transfers
from zerobit_service.index.predictions import class_search, saved_predictions, segment_predictions, softmax_kernels
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.segments import builder


def populate_catalog(catalog, data):
    catalog.upsert([f"{label}/{row}" for row, label in enumerate(data.labels)], data.features)


def get_hit_labels(response):
    return [int(hit["id"].split("/")[0]) for hit in response["hits"]]


def list_all_items(catalog, **options):
    return catalog.list_items(10_000, **options)["items"]


def test_hits_are_ranked_by_log_odds_after_class_changes(local, data, model, monkeypatch):
    """Compares the cached top rows and the incremental softmax updates with a plain softmax."""
    for module in (segment_predictions, class_search):
        monkeypatch.setattr(module, "TOP_ROWS", segment_predictions.TopRowsConfig(rows_per_class=24))
    rng = np.random.default_rng(0)
    features = np.tile(data.features, (8, 1)) + rng.standard_normal((4_800, 48), np.float32)
    local.upsert(list(map(str, range(4_800))), features, metadata=[{"odd": row % 2} for row in range(4_800)])
    quantized = model.compact(model.embed(features))
    is_live = np.ones(4_800, bool)
    classes = model.builtin_classes()
    scorer = model.scorer
    for step in range(40):
        name = f"new{rng.integers(4)}"
        deleted_name = str(rng.choice(classes.names))
        if step % 2:
            local.delete_class(deleted_name)
            classes = classes.select(np.array(classes.names) != deleted_name)
        else:
            attributes = data.attributes[rng.integers(20, 30)] + 0.2 * rng.random(12)
            local.put_class(name, attributes)
            classes = model.add_class(classes, name, model.describe(attributes))
        logits = scorer.compute_logits(quantized, classes).astype(float)
        for class_index, target_name in enumerate(classes.names):
            log_odds = compute_log_odds(logits, class_index)
            is_filtered = class_index % 3 == 0
            hits = local.search(class_name=target_name, k=5, filter={"odd": 1} if is_filtered else None)["hits"]
            is_allowed = is_live & (np.arange(4_800) % 2 >= is_filtered)
            assert log_odds[[int(hit["id"]) for hit in hits]] == pytest.approx(
                np.sort(log_odds[is_allowed])[:-6:-1], abs=1e-3
            )
            assert hits[0]["score"] == pytest.approx(1 / (1 + np.exp(-log_odds[is_allowed].max())), abs=1e-4)
        local.delete_items([hit["id"] for hit in hits])
        is_live[[int(hit["id"]) for hit in hits]] = False


def test_registered_class_search_reads_only_cached_top_rows(local, data, monkeypatch):
    noise = np.random.default_rng(0).standard_normal((12_000, 48), np.float32)
    local.upsert(list(map(str, range(12_000))), np.tile(data.features, (20, 1)) + noise / 2)
    local.list_classes()
    local.put_class("new", data.attributes[-1])
    scan_spy = Mock(wraps=class_search._scan_segment)
    monkeypatch.setattr(class_search, "_scan_segment", scan_spy)
    for name in ("new", *data.class_names[:24]) * 2:
        assert len(local.search(class_name=name)["hits"]) == 10
    assert scan_spy.call_count <= 4  # once for each class whose top rows lost log-odds to the new class


def test_incremental_predictions_match_predictions_after_restart(tmp_path, data, model):
    def collect_responses(catalog):
        return list_all_items(catalog), catalog.list_classes(), catalog.search(class_name="class05", k=100)

    with Catalog.open(tmp_path, model) as catalog:
        populate_catalog(catalog, data)
        for label in range(24, 30):
            collect_responses(catalog)
            catalog.put_class(f"new{label % 4}", data.attributes[label])
            catalog.delete_class(f"class{label - 10}")
        expected = collect_responses(catalog)
    with Catalog.open(tmp_path) as catalog:
        assert collect_responses(catalog) == expected


def test_draft_replaces_only_the_named_class(catalog, data):
    populate_catalog(catalog, data)
    draft_response = catalog.search(attributes=data.attributes[29], k=20)
    assert ("replaces" in draft_response, get_hit_labels(draft_response).count(29) >= 18) == (False, True)
    catalog.put_class("new", data.attributes[29], examples=data.features[-10:])
    for query, replaced_name in [
        ({"like": "new"}, "new"),
        ({"like": "new", "attributes": {"attribute03": 0.5}, "class_name": "new"}, "new"),
        ({"attributes": data.attributes[29], "class_name": "new"}, "new"),
        ({"attributes": data.attributes[3], "class_name": "class03"}, "class03"),
        ({"like": "class03"}, "class03"),
    ]:
        response = catalog.search(k=20, **query)
        assert response["replaces"] == replaced_name
        assert get_hit_labels(response).count(29 if replaced_name == "new" else 3) >= 18
        assert response["hits"][0]["score"] > 0.9
    assert (
        catalog.search(attributes=data.attributes[29], class_name="new", k=20)["hits"][0]["score"]
        == draft_response["hits"][0]["score"]
    )
    assert "replaces" not in catalog.search(attributes=data.attributes[29], class_name="another")
    assert "replaces" not in catalog.search(attributes=data.attributes[3])
    assert "replaces" not in catalog.search(like="class03", attributes={"attribute03": 0})


def test_class_search_works_with_zero_or_one_registered_class(catalog, data):
    populate_catalog(catalog, data)
    for class_entry in catalog.list_classes()["classes"]:
        catalog.delete_class(class_entry["name"])
    assert catalog.get_item("0/0")["predicted"] is None
    assert list_all_items(catalog, filter={"$probability": {"$gte": 0}}) == []
    assert len(list_all_items(catalog, filter={"$predicted": None})) == 600
    assert get_hit_labels(catalog.search(attributes=data.attributes[29])) == [29] * 10
    catalog.put_class("lone", data.attributes[29])
    hits = catalog.search(class_name="lone", k=600)["hits"]
    assert get_hit_labels({"hits": hits[:10]}) == [29] * 10
    assert hits[0]["score"] > 0.9 > 0.1 > hits[300]["score"]


def test_code_only_items_are_searched_and_predicted(catalog, data, model):
    codes = model.encode(data.features)
    catalog.upsert([f"{label}/{row}" for row, label in enumerate(data.labels)], codes=codes)
    catalog.put_class("new", data.attributes[29])
    assert get_hit_labels(catalog.search(class_name="new")).count(29) >= 9
    stored_predictions = [item["predicted"] for item in list_all_items(catalog)]
    classifications = [result["predictions"][0] for result in catalog.classify_batch(codes=codes)["results"]]
    assert (
        np.mean(
            [
                stored_prediction["class"] == classification["class"]
                for stored_prediction, classification in zip(stored_predictions, classifications, strict=True)
            ]
        )
        > 0.97
    )
    assert (
        np.mean(
            [
                abs(stored_prediction["probability"] - classification["probability"])
                for stored_prediction, classification in zip(stored_predictions, classifications, strict=True)
            ]
        )
        < 0.03
    )


@pytest.mark.parametrize("name", ["similar to class03", "new"])
def test_preview_matches_search_after_saving(catalog, data, name):
    populate_catalog(catalog, data)
    catalog.put_class("new", data.attributes[28])
    catalog.confirm([{"id": f"29/{row}", "class": "new"} for row in range(580, 585)])
    attributes = data.attributes[29 if name == "new" else 3]
    preview_hits = catalog.preview({"name": name, "attributes": attributes}, 30)["hits"]
    catalog.put_class(name, attributes)
    saved_hits = catalog.search(class_name=name, k=30)["hits"]
    assert [hit["id"] for hit in preview_hits] == [hit["id"] for hit in saved_hits]
    assert [hit["score"] for hit in preview_hits] == pytest.approx([hit["score"] for hit in saved_hits], abs=1e-4)


def test_confirmed_items_rank_first_in_their_class_and_are_excluded_from_others(catalog, data):
    populate_catalog(catalog, data)
    best_id = catalog.search(class_name="class03")["hits"][0]["id"]
    catalog.update_item(best_id, {"class": "class04"})
    catalog.update_item("9/190", {"class": "class03"})
    for query in ({"class_name": "class03"}, {"attributes": data.attributes[3], "class_name": "class03"}):
        hits = catalog.search(k=600, **query)["hits"]
        assert (hits[0]["id"], hits[0]["score"], len(hits)) == ("9/190", 1, 599)
        assert best_id not in [hit["id"] for hit in hits]
        assert [hit["score"] for hit in hits] == sorted((hit["score"] for hit in hits), reverse=True)
    assert len(catalog.search(attributes=data.attributes[29], k=600)["hits"]) == 598


def test_class_search_reports_hamming_distances_to_class_code(catalog, data, model):
    populate_catalog(catalog, data)
    code = model.codes(model.builtin_classes().prototypes[3:4])[0]
    hamming_response = catalog.search(code=code, k=600, max_distance=20)
    assert catalog.search(class_name="class03", k=600, max_distance=20, rerank=False) == hamming_response
    class_response = catalog.search(class_name="class03", k=600, max_distance=20)
    assert {(hit["id"], hit["distance"]) for hit in class_response["hits"]} == {
        (hit["id"], hit["distance"]) for hit in hamming_response["hits"]
    }


def test_predictions_are_returned_filtered_counted_and_exported(catalog, data, next_model, tmp_path):
    populate_catalog(catalog, data)
    catalog.update_item("0/0", {"class": "class01"})
    for apply_change in (
        lambda: catalog.put_class("new", data.attributes[29]),
        lambda: catalog.delete_class("class02"),
        lambda: catalog.swap_model(next_model),
    ):
        apply_change()
        stored_predictions = {item["id"]: item["predicted"] for item in list_all_items(catalog)}
        classifications = catalog.classify_batch(items=list(stored_predictions), k=1)["results"]
        assert [result["predictions"][0]["class"] for result in classifications] == [
            prediction["class"] for prediction in stored_predictions.values()
        ]
        classifications = catalog.classify_batch(data.features, 1)["results"]
        pairs = list(zip(stored_predictions.values(), classifications, strict=True))
        assert (
            np.mean(
                [
                    stored_prediction["class"] == classification["predictions"][0]["class"]
                    for stored_prediction, classification in pairs
                ]
            )
            > 0.97
        )
        assert (
            np.mean(
                [
                    abs(stored_prediction["novelty"] - classification["novelty"])
                    for stored_prediction, classification in pairs
                ]
            )
            < 0.06
        )
        assert all(
            hit["predicted"] == stored_predictions[hit["id"]] for hit in catalog.search(data.features[-1])["hits"]
        )
        bound = stored_predictions["29/599"]["probability"]
        for where, predicate in [
            ({"$predicted": {"$in": ["new", "class05"]}}, lambda prediction: prediction["class"] in ("new", "class05")),
            ({"$probability": {"$lte": bound}}, lambda prediction, bound=bound: prediction["probability"] <= bound),
            ({"$not": {"$novelty": {"$gt": 0.05}}}, lambda prediction: prediction["novelty"] <= 0.05),
        ]:
            assert [item["id"] for item in list_all_items(catalog, filter=where)] == [
                item_id for item_id in stored_predictions if predicate(stored_predictions[item_id])
            ]
        for class_entry in catalog.list_classes()["classes"]:
            assert class_entry["predicted"] == sum(
                prediction["class"] == class_entry["name"] for prediction in stored_predictions.values()
            )
            assert class_entry["confirmed"] == (class_entry["name"] == "class01")
    expected = [(item_id, *prediction.values()) for item_id, prediction in stored_predictions.items()]
    catalog.export(tmp_path / "items.parquet")
    table = pq.read_table(tmp_path / "items.parquet", columns=["id", "predicted", "probability", "novelty"])
    assert [tuple(row.values()) for row in table.to_pylist()] == expected
    catalog.export(tmp_path / "items.csv")
    with (tmp_path / "items.csv").open() as file:
        assert [
            (row["id"], row["predicted"], float(row["probability"]), float(row["novelty"]))
            for row in csv.DictReader(file)
        ] == expected
    assert catalog.delete_items(filter={"$predicted": "class00"}) == {"deleted": 20}


def test_batch_accepts_items_stored_as_features_embeddings_or_codes(tmp_path, data, model):
    with Catalog.open(tmp_path, model, keep_features=False) as catalog:
        catalog.upsert(["compact", "code"], [data.features[20], None], codes=[None, model.encode(data.features[40])[0]])
    with Catalog.open(tmp_path) as catalog:
        catalog.upsert(["features"], data.features[:1])
        ids = ["code", "features", "compact", "code"]
        results = catalog.classify_batch(items=ids)["results"]
        assert [result["predictions"][0]["class"] for result in results] == ["class02", "class00", "class01", "class02"]
        assert [result["hits"][0]["id"] for result in catalog.search_batch(items=ids)["results"]] == ids


def test_prediction_memory_is_linear_in_items_plus_classes(model):
    row_count, class_count = 20_000, 5_000
    rng = np.random.default_rng(0)
    quantized = rng.integers(-127, 128, (row_count, model.compact_size), np.int8)
    prototypes = rng.standard_normal((class_count, model.width), np.float32)
    predictor = ClassPredictor(
        model.scorer,
        Classes(tuple(map(str, range(class_count))), prototypes, np.zeros(class_count, bool)),
        0,
    )
    logit_inputs = segment_predictions.LogitInputs(
        quantized, np.full(row_count, 0.01, np.float32), np.zeros(row_count, bool)
    )
    row_indices = np.arange(row_count, dtype=np.int32)
    segment_predictions.SegmentPredictions.build(
        segment_predictions.SlotOrderedItems(logit_inputs, row_indices[:5_000], row_indices[:5_000], row_indices >= 0),
        predictor,
    )
    tracemalloc.start()
    segment_predictions.SegmentPredictions.build(
        segment_predictions.SlotOrderedItems(logit_inputs, row_indices, row_indices, row_indices >= 0), predictor
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 16 << 20  # one byte per (row, class) pair would be 95 MiB


def test_restart_and_export_reuse_saved_predictions_of_the_same_classes(tmp_path, data, model, monkeypatch):
    def collect_responses(catalog):
        catalog.export(path := tmp_path / "items.csv")
        return catalog.list_classes(), list_all_items(catalog), catalog.search(class_name="class05"), path.read_text()

    monkeypatch.setattr(builder, "MIN_LARGE_SEGMENT_ROWS", 100)
    monkeypatch.setattr(saved_predictions, "MIN_SAVED_LOGIT_COUNT", 0)
    with Catalog.open(tmp_path / "catalog", model) as catalog:
        populate_catalog(catalog, data)
        catalog.list_classes()
        catalog.put_class("new", data.attributes[25])
        expected = collect_responses(catalog)
    monkeypatch.setattr(transfers, "MIN_INDEXED_EXPORT_CLASSES", 0)
    monkeypatch.setattr(transfers, "predict_unindexed_items", None)
    build = Mock(wraps=segment_predictions.SegmentPredictions.build)
    monkeypatch.setattr(segment_predictions.SegmentPredictions, "build", build)
    (path,) = tmp_path.rglob("predictions.npz")
    for build_count in (0, 1):
        with Catalog.open(tmp_path / "catalog") as catalog:
            assert collect_responses(catalog) == expected
        assert sum(len(call.args[0].slots) == len(data.labels) for call in build.call_args_list) == build_count
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    with Catalog.open(tmp_path / "catalog") as catalog:
        catalog.list_classes()
    with Catalog.open(tmp_path / "catalog") as catalog:
        catalog.delete_class("class05")
        catalog.list_classes()
        assert "class05" not in {item["predicted"]["class"] for item in list_all_items(catalog)}


@pytest.mark.parametrize(("row_count", "class_count", "dims"), [(100, 30, 128), (70, 30, 6), (70, 30, 7), (70, 3, 128)])
def test_logit_and_softmax_kernels_match_numpy(row_count, class_count, dims):
    """The sizes cover tiles, partial tiles and the path without tiles. The first two classes tie."""
    rng = np.random.default_rng(0)
    quantized = rng.integers(-127, 128, (row_count, dims), np.int8)
    weights = rng.integers(-30_000, 30_000, (class_count, dims), np.int16)
    weights[1] = weights[0]
    inputs = segment_predictions.LogitInputs(quantized, np.ones(row_count, np.float32), np.zeros(row_count, bool))
    gains, biases = np.full(class_count, 1e-6, np.float32), np.zeros((class_count, 2), np.float32)
    logits = softmax_kernels.compute_logits(*inputs.take_rows(slice(None))[:3], weights, gains, biases)
    np.testing.assert_allclose(logits, 1e-6 * weights.astype(float) @ quantized.T / np.log(2), atol=1e-4)
    state = segment_predictions.SoftmaxState.create_empty(row_count)
    for class_indices in (np.arange(1, class_count, 2, np.int32), np.arange(0, class_count, 2, np.int32)):
        softmax_kernels.add_classes(logits[class_indices], class_indices, *state)
    assert np.array_equal(state.argmax, logits.argmax(axis=0))
    expected = 1 / np.exp2(logits - logits.max(axis=0)).sum(axis=0)
    np.testing.assert_allclose(softmax_kernels.compute_max_probabilities(*state[1:]), expected, rtol=1e-4)
