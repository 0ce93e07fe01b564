"""Tests the item, class and search operations. The `catalog` fixture covers SQLite, PostgreSQL and HTTP."""

import tracemalloc
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from tests.support import reference
from tests.support.versions import omit_versions
from zerobit import InvalidInput
from zerobit_service.contract import limits
from zerobit_service.errors import ModelMismatch, NotFound, TooLarge
from zerobit_service.index.filters import evaluator

SPECIAL_NAMES = ["a/b", "a+b c", "斑马", "..", ".", "50%2F", "?x=1#y", "'; DROP TABLE items; --", " padded ", "/"]


def populate_catalog(catalog, data):
    ids = [f"row{row}" for row in range(len(data.labels))]
    catalog.upsert(ids, data.features, metadata=[{"label": int(label)} for label in data.labels])
    return ids


def get_hit_ids(response):
    return [hit["id"] for hit in response["hits"]]


def test_registered_class_is_immediately_predicted_and_searchable(catalog, data):
    populate_catalog(catalog, data)
    label = len(data.class_names) - 1
    features = data.features[data.labels == label]
    with pytest.raises(InvalidInput, match="No class is left"):
        catalog.classify(features[0], among="unseen")
    response = catalog.put_class("new", data.attributes[label])
    assert (response["seen"], response["origin"], len(response["nearest"])) == (False, "user", 5)
    predicted_classes = [result["predictions"][0]["class"] for result in catalog.classify_batch(features)["results"]]
    assert predicted_classes.count("new") >= 15
    name_response = catalog.search(class_name="new")
    assert sum(hit["metadata"]["label"] == label for hit in name_response["hits"]) >= 8
    assert get_hit_ids(catalog.search(attributes=100 * data.attributes[label], class_name="new")) == get_hit_ids(
        name_response
    )
    catalog.delete_class("new")
    assert "new" not in [entry["class"] for entry in catalog.classify(features[0], k=100)["predictions"]]


def test_search_without_reranking_returns_exact_hamming_top_k(catalog, data, model):
    ids = populate_catalog(catalog, data)
    codes = model.encode(data.features)
    for options in ({"k": 25}, {"k": 1000, "max_distance": 12}):
        neighbors = reference.find_nearest_codes(codes, codes[7], options["k"], options.get("max_distance"))
        expected = [(ids[row], distance, None) for distance, row in neighbors]
        for response in (
            catalog.search(data.features[7], rerank=False, **options),
            catalog.search(item="row7", rerank=False, **options),
            catalog.search(code=codes[7], **options),
            catalog.search_batch(data.features[6:8], rerank=False, **options)["results"][1],
            catalog.search_batch(codes=codes[6:8], **options)["results"][1],
        ):
            assert [(hit["id"], hit["distance"], hit["score"]) for hit in response["hits"]] == expected


def test_reranking_orders_shortlist_by_real_valued_score(catalog, data, model):
    ids = populate_catalog(catalog, data)
    embeddings = model.embed(data.features)
    quantized = model.compact(embeddings).astype(float)
    scores = quantized @ model.rerank_query(embeddings[:1])[0] / np.linalg.norm(quantized, axis=1)
    neighbors = reference.find_nearest_codes(model.codes(embeddings), model.codes(embeddings[:1])[0], 40)
    shortlist = [row for _, row in neighbors]
    expected = sorted(shortlist, key=lambda row: -scores[row])[:10]
    hits = catalog.search(data.features[0], shortlist=40)["hits"]
    assert [hit["id"] for hit in hits] == [ids[row] for row in expected]
    assert [hit["score"] for hit in hits] == pytest.approx(scores[expected], abs=1e-4)


def test_tie_order_is_kept_by_upsert_and_reset_by_reinsertion(catalog):
    catalog.upsert(list("abc"), codes=["00" * 8] * 3)
    catalog.upsert(["a"], codes=["00" * 8], metadata=[{"again": True}])
    catalog.delete_item("b")
    catalog.upsert(["b"], codes=["00" * 8])
    assert get_hit_ids(catalog.search(code="00" * 8)) == list("acb")
    assert [hit["score"] for hit in catalog.search(item="a")["hits"]] == [None] * 3


def test_empty_catalog_returns_empty_results(catalog, data):
    assert catalog.search(data.features[0]) == {"hits": []}
    assert catalog.search_batch(data.features[:2], filter={"a": 1}) == {"results": [{"hits": []}] * 2}
    assert catalog.list_items()["items"] == []
    assert catalog.duplicates(2) == {"groups": [], "total": 0}
    assert catalog.delete_items(filter={"a": 1}) == {"deleted": 0}


def test_ids_and_class_names_accept_special_characters(catalog, data):
    catalog.put_classes([{"name": name, "attributes": data.attributes[0]} for name in SPECIAL_NAMES])
    catalog.upsert(SPECIAL_NAMES, data.features[: len(SPECIAL_NAMES)], classes=SPECIAL_NAMES)
    for name in SPECIAL_NAMES:
        assert catalog.get_class(name)["name"] == catalog.get_item(name)["id"] == name
        assert get_hit_ids(catalog.search(data.features[0], filter={"$class": name})) == [name]
        assert catalog.delete_item(name) == catalog.delete_class(name) == {"deleted": 1}


def test_pagination_returns_each_item_once_despite_writes(catalog, data):
    ids = populate_catalog(catalog, data)
    listed_ids = []
    cursor = None
    while True:
        page = catalog.list_items(70, cursor, filter={"label": {"$gte": 3}})
        listed_ids += [item["id"] for item in page["items"]]
        catalog.delete_item(listed_ids[-1])
        catalog.compact()
        cursor = page["next_cursor"]
        if not cursor:
            break
    assert listed_ids == [item_id for item_id, label in zip(ids, data.labels, strict=True) if label >= 3]


def test_search_batch_accepts_large_filter(catalog, data):
    populate_catalog(catalog, data)
    results = catalog.search_batch(data.features[:2], filter={"label": {"$in": list(range(29, 2_000))}})["results"]
    assert [{hit["metadata"]["label"] for hit in result["hits"]} for result in results] == [{29}, {29}]


def test_filters_match_nested_fields_and_lists(catalog, data):
    metadata = [
        {"camera": {"make": "x"}},
        {"camera.make": "x"},
        {"camera": [{"make": "y"}, {"make": "x"}]},
        {"camera": "x"},
    ]
    catalog.upsert(list("abcd"), data.features[:4], metadata=metadata)
    assert sorted(get_hit_ids(catalog.search(data.features[0], filter={"camera.make": "x"}))) == list("abc")


def test_update_item_class_keeps_other_fields(catalog, data):
    catalog.upsert(["a"], data.features[:1], metadata=[{"x": 1}])
    before = catalog.get_item("a", features=True)
    catalog.update_item("a", {"class": "class01"})
    assert omit_versions(catalog.get_item("a", features=True)) == omit_versions({**before, "class": "class01"})
    assert before["features"] == data.features[0].tolist()
    assert get_hit_ids(catalog.search(item="a", filter={"$class": "class01"})) == ["a"]


def test_classify_restricts_classes_and_explains_prediction(catalog, data, model):
    response = catalog.classify(data.features[0], classes=["class00", "class05"], explain=True)
    assert [entry["class"] for entry in response["predictions"]] == ["class00", "class05"]
    assert sum(entry["probability"] for entry in response["predictions"]) == pytest.approx(1)
    assert response["explanation"][0]["attribute"] in model.attribute_names
    assert catalog.classify(code=catalog.encode(data.features[0])["code"])["predictions"][0]["class"] == "class00"


def test_put_class_accepts_template_class_or_examples(catalog, data):
    template_class = catalog.get_class("class03")
    derived_class = catalog.put_class("derived_class", {"attribute00": True}, like="class03")
    assert derived_class["fractions"] == pytest.approx([1, *template_class["fractions"][1:]])
    assert derived_class["nearest"][0]["class"] == "class03"
    catalog.delete_class("class03")
    assert catalog.get_class("derived_class")["attributes"] == derived_class["attributes"]
    assert catalog.put_class("from_examples", examples=data.features[-5:])["examples"] == 5
    assert catalog.classify(data.features[-6])["predictions"][0]["class"] == "from_examples"


def test_put_class_on_seen_class_keeps_trained_prototype(catalog, data):
    before = catalog.classify(data.features[0])
    response = catalog.put_class("class00", {"attribute01": 0.5})
    assert (response["seen"], response["origin"], response["fractions"][1]) == (True, "user", pytest.approx(0.5))
    assert catalog.classify(data.features[0]) == before


def test_duplicates_groups_codes_within_distance(catalog):
    catalog.upsert(list("abcde"), codes=[f"{value:016x}" for value in (0, 0xFF00, 1, 3, 0xFF00)])
    assert catalog.duplicates() == {"groups": [{"size": 2, "ids": ["b", "e"]}], "total": 1}
    assert [group["ids"] for group in catalog.duplicates(1)["groups"]] == [["a", "c", "d"], ["b", "e"]]


def test_batches_can_exceed_request_row_limit(catalog, data, model):
    features = np.tile(data.features, (18, 1))
    assert len(features) > limits.MAX_BATCH_ROWS
    assert catalog.upsert(list(map(str, range(len(features)))), features) == {"upserted": len(features)}
    assert len(catalog.encode_batch(features)["results"]) == catalog.info()["items"] == len(features)


def test_invalid_input_raises_specific_error_and_changes_nothing(catalog, data):
    row = data.features[0]
    short_row = np.ones(5)
    nan_row = np.where(np.arange(len(row)) == 3, np.nan, row)
    nested_filter = {"a": 1}
    for _ in range(40):
        nested_filter = {"$not": nested_filter}
    catalog.upsert(["kept"], [row])
    before = catalog.list_items(), catalog.list_classes()
    for error_type, pattern, call in [
        (InvalidInput, "Expected 48 values.*got 5", lambda: catalog.search(short_row)),
        (InvalidInput, r"\[3\] is NaN", lambda: catalog.classify(nan_row)),
        (InvalidInput, "NaN", lambda: catalog.upsert(["a", "b"], [row, nan_row])),
        (InvalidInput, "Item 1 .*got 5", lambda: catalog.upsert(["a", "b"], [row, short_row])),
        (InvalidInput, "twice", lambda: catalog.upsert(["a", "a"], [row, row])),
        (InvalidInput, "control characters", lambda: catalog.upsert(["a\0"], [row])),
        (InvalidInput, "one entry for each", lambda: catalog.upsert(["a", "b"], [row])),
        (InvalidInput, "limit is 65536", lambda: catalog.upsert(["a"], [row], metadata=[{"x": "y" * 70_000}])),
        (InvalidInput, "nests", lambda: catalog.upsert(["a"], [row], metadata=[nested_filter])),
        (InvalidInput, "16 hex digits", lambda: catalog.upsert(["a"], codes=["abc"])),
        (InvalidInput, "exactly one", lambda: catalog.search(row, item="kept")),
        (InvalidInput, "k", lambda: catalog.search(row, k=0)),
        (InvalidInput, "nest 16", lambda: catalog.search(row, filter=nested_filter)),
        (InvalidInput, r"\$in", lambda: catalog.search(row, filter={"a": [1, 2]})),
        (InvalidInput, "at least one condition", lambda: catalog.delete_items(filter={})),
        (InvalidInput, "at least one", lambda: catalog.delete_items(filter={"$and": []})),
        (InvalidInput, "next_cursor", lambda: catalog.list_items(cursor="x")),
        (InvalidInput, "Did you mean 'attribute0", lambda: catalog.put_class("x", {"atribute01": 1})),
        (InvalidInput, "from 0 to 1", lambda: catalog.put_class("x", {"attribute01": 50})),
        (InvalidInput, "Class 'y'", lambda: catalog.put_classes([{"name": "x", "like": "class00"}, {"name": "y"}])),
        (InvalidInput, "not trained on images", lambda: catalog.search(image=b"x")),
        (NotFound, "no class named 'x'", lambda: catalog.upsert(["a"], [row], classes=["x"])),
        (NotFound, "no class named 'x'", lambda: catalog.search(class_name="x")),
        (NotFound, "no item", lambda: catalog.classify(item="x")),
        (NotFound, "no item", lambda: catalog.delete_item("x")),
        (NotFound, "no thumbnail", lambda: catalog.thumbnail("kept")),
        (ModelMismatch, "from model other", lambda: catalog.upsert(["a"], codes=["00" * 8], model="other")),
    ]:
        with pytest.raises(error_type, match=pattern):
            call()
    assert (catalog.list_items(), catalog.list_classes()) == before


def test_pandas_inputs_are_read_by_position_not_index_label(catalog, data):
    rows = data.features[:48]  # square, so that a transposed DataFrame would have a valid shape
    ids = [f"row{row}" for row in range(48)]
    frame = pd.DataFrame(
        {"id": ids, "features": list(rows), "metadata": [{"row": item_id} for item_id in ids], "label": "class00"}
    )
    shuffled = frame.sample(frac=1, random_state=0)
    for features in (shuffled.features, pd.DataFrame(np.stack(shuffled.features), index=shuffled.index)):
        catalog.upsert(shuffled.id, features, metadata=shuffled.metadata, classes=shuffled.label)
        stored_items = [catalog.get_item(item_id, features=True) for item_id in ids]
        expected = list(zip(rows.tolist(), ids, strict=True))
        assert [(item["features"], item["metadata"]["row"]) for item in stored_items] == expected
        assert catalog.classify_batch(features) == catalog.classify_batch(np.stack(shuffled.features))
    assert catalog.delete_items(shuffled.id[:5]) == {"deleted": 5}


def test_attribute_list_with_missing_values_is_scale_invariant(catalog, data):
    for missing_count in (2, 3, 4, 7):
        values = np.where(np.arange(12) < missing_count, np.nan, data.attributes[-1])
        small_scale_values, large_scale_values = (
            catalog.put_class("new", scale * values)["attributes"][missing_count:] for scale in (0.01, 100)
        )
        assert small_scale_values == pytest.approx(large_scale_values, rel=1e-4)
    with pytest.raises(InvalidInput, match="too few to tell its scale"):
        catalog.put_class("new", [1, 0.5] + [None] * 10)


def test_reset_class_restores_model_description(catalog, data):
    original_class = catalog.get_class("class00")
    before = catalog.classify(data.features[0])
    response = catalog.put_class("class00", {"attribute01": 0.5})
    assert (response["predicted_from"], "do not change" in response["note"]) == (["training"], True)
    assert catalog.put_classes([{"name": "class01", "like": "class02"}])["already_trained"] == ["class01"]
    assert omit_versions((catalog.reset_class("class00"), catalog.classify(data.features[0]))) == omit_versions(
        (original_class, before)
    )
    catalog.put_class("class00", {"attribute01": 0.5})
    assert catalog.delete_class("class00") == {"deleted": 1}
    assert catalog.classify(data.features[0])["predictions"][0]["class"] != "class00"
    assert omit_versions(catalog.reset_class("class00")) == omit_versions(original_class)
    assert catalog.classify(data.features[0]) == before
    response = catalog.put_class("new", like="class00", examples=data.features[:1])
    assert response["predicted_from"] == ["attributes", "examples"]
    with pytest.raises(NotFound, match="to go back to"):
        catalog.reset_class("new")


def test_search_finds_new_items_among_many_with_the_same_code(catalog, data, model):
    near_duplicates = data.features[0] + 0.02 * np.random.default_rng(0).standard_normal((5_000, 48), np.float32)
    near_duplicates[-2] = near_duplicates[0]
    catalog.upsert(list(map(str, range(5_000))), near_duplicates)
    assert np.unique(model.encode(near_duplicates), axis=0, return_counts=True)[1].max() > 1_500
    newest_ids = list(map(str, range(4_950, 5_000)))
    assert [result["hits"][0]["id"] for result in catalog.search_batch(items=newest_ids, k=3)["results"]] == newest_ids
    embeddings = model.embed(near_duplicates)
    quantized = model.compact(embeddings).astype(float)
    scores = quantized @ model.rerank_query(embeddings[-1:])[0] / np.linalg.norm(quantized, axis=1)
    hits = catalog.search(near_duplicates[-1])["hits"]
    assert [hit["score"] for hit in hits] == pytest.approx(np.sort(scores)[::-1][:10], abs=5e-6)
    assert catalog.search(item="4999", filter={"absent": 1}) == {"hits": []}


def test_response_size_limit_applies_to_whole_batch(catalog, data, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RESPONSE_BYTES", 400_000)
    catalog.upsert(["a"], data.features[:1], metadata=[{"text": "x" * 1_000}])
    assert len(catalog.search_batch(data.features[:300])["results"]) == 300
    with pytest.raises(TooLarge, match="metadata"):
        catalog.search_batch(data.features)


def test_filter_cache_reuses_columns_and_bounds_memory(local, data, monkeypatch):
    build_column = Mock(wraps=evaluator._build_metadata_column)
    monkeypatch.setattr(evaluator, "_build_metadata_column", build_column)
    monkeypatch.setattr(evaluator, "FILTER_CACHE", evaluator.FilterCacheConfig(base_bytes=1 << 20))
    metadata = [{f"f{index}": row for index in range(40)} for row in range(600)]
    local.upsert(list(map(str, range(600))), data.features, metadata=metadata)
    for row in range(120):
        assert get_hit_ids(local.search(data.features[0], filter={f"f{row % 40}": row})) == [str(row)]
    assert build_column.call_count == 40
    tracemalloc.start()
    for row in range(20):
        local.search(data.features[0], filter={"f0": {"$in": [f"{row} {index}" * 50 for index in range(2_000)]}})
    retained_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert retained_bytes < 2 << 20  # the filters themselves take 15 MB
