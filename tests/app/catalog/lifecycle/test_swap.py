"""Model swaps: re-encoding, migration of classes, blockers and concurrent writes."""

import dataclasses
from unittest.mock import ANY

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit_service import Catalog
from zerobit_service.catalog.lifecycle import swap
from zerobit_service.errors import Conflict, ModelMismatch, SwapBlocked
from zerobit_service.store.item_batch import ItemBatch


def train_model_variant(data, **changes):
    return zerobit.train(dataclasses.replace(data, **changes), "gaussian", hash="itq")


def get_codes_by_id(catalog):
    return {item["id"]: item["code"] for item in catalog.list_items(10_000)["items"]}


def test_swap_reencodes_items_and_keeps_labels_metadata_and_classes(catalog, data, model, next_model):
    catalog.upsert(["a", "b"], data.features[:2], metadata=[{"x": 1}, None], classes=["class00", None])
    catalog.put_class("class29", data.attributes[29], examples=data.features[-2:])
    zebra_details = catalog.put_class("zebra", {"attribute00": True}, like="class03")
    catalog.delete_class("class07")
    version = catalog.get_item("a")["version"]
    report = catalog.swap_model(next_model)
    assert (report["now_seen"], report["still_deleted"], report["classes_gone"]) == (["class29"], ["class07"], [])
    code = next_model.encode(data.features[0]).tobytes().hex()
    assert catalog.get_item("a") == {
        "id": "a",
        "predicted": {"class": "class00", "probability": ANY, "novelty": ANY},
        "class": "class00",
        "metadata": {"x": 1},
        "code": code,
        "model": next_model.digest,
        "version": version,
    }
    assert catalog.get_class("class29")["examples"] == 2
    assert catalog.get_class("zebra")["fractions"] == pytest.approx(zebra_details["fractions"], abs=1e-5)
    for digest in (None, model.digest):
        with pytest.raises(ModelMismatch):
            catalog.search(code=code, model=digest)
    assert catalog.search(code=code, model=next_model.digest)["hits"][0]["id"] == "a"
    assert catalog.swap_model(model)["classes_gone"] == [f"class{index}" for index in range(24, 29)]


def test_swap_lists_all_blockers_and_options_override_them(catalog, data, model):
    catalog.upsert(["full", "code_only"], [data.features[0], None], codes=[None, "00" * 8])
    catalog.put_class("by_list", data.attributes[29])
    catalog.put_class("by_name", {"attribute01": 1})
    catalog.put_class("lost", {"attribute00": 1})
    expected_codes = get_codes_by_id(catalog)
    renamed_column_model = train_model_variant(data, attribute_names=("other", *data.attribute_names[1:]))
    with pytest.raises(SwapBlocked, match=r"\(1\) 1 items have a code but no.*'code_only'.*\(2\).*'by_list', 'lost'\."):
        catalog.swap_model(renamed_column_model)
    assert (catalog.info()["digest"], get_codes_by_id(catalog)) == (model.digest, expected_codes)
    report = catalog.swap_model(renamed_column_model, map_attributes=True, drop=True)
    assert report["dropped_items"] == 1
    assert report["dropped_descriptions"]["lost"]["attributes"] == {"attribute00": 1}
    assert catalog.get_class("by_list")["attributes"][0] is None
    assert catalog.get_class("by_name")["fractions"][1] == pytest.approx(1)
    assert list(get_codes_by_id(catalog)) == ["full"]


def test_swap_maps_reordered_attribute_columns_by_name(local, data):
    old_attributes = local.put_class("by_list", data.attributes[29])["attributes"]
    local.swap_model(
        train_model_variant(data, attributes=data.attributes[:, ::-1], attribute_names=data.attribute_names[::-1])
    )
    assert local.get_class("by_list")["attributes"] == pytest.approx(old_attributes[::-1], rel=1e-4)


def test_swap_rejects_different_feature_source_of_equal_width(local, data):
    local.upsert(["a"], data.features[:1])
    local.put_class("with_examples", {"attribute01": 1}, examples=data.features[:2])
    other_source_model = train_model_variant(make_synthetic_dataset(seed=9))
    with pytest.raises(SwapBlocked, match="another feature source"):
        local.swap_model(other_source_model)
    assert local.swap_model(other_source_model, same_features=True)["items"] == 1
    report = local.swap_model(train_model_variant(make_synthetic_dataset(dims=20)), drop=True)
    assert (report["items"], report["dropped_items"], report["dropped_examples"]) == (0, 1, ["with_examples"])
    assert local.get_class("with_examples")["examples"] == 0


def test_swap_includes_concurrent_writes(local, data, model, next_model, monkeypatch):
    monkeypatch.setattr(swap, "REENCODING", swap.ReencodingConfig(batch_size=50))
    rows_by_id = {str(row): row for row in range(300)}
    local.upsert(list(rows_by_id), data.features[:300])
    call_indices = iter(range(20))

    def write_during_swap(stage, fraction):
        if (call_index := next(call_indices, None)) is not None and call_index < 6:
            assert local.encode(data.features[0])["model"] == model.digest
            changed_rows_by_id = {
                str(call_index): 400 + call_index,
                str(299 - call_index): 450 + call_index,
                f"new{call_index}": 500 + call_index,
            }
            local.upsert(list(changed_rows_by_id), data.features[list(changed_rows_by_id.values())])
            local.delete_item(str(100 + call_index))
            rows_by_id.update(changed_rows_by_id)
            del rows_by_id[str(100 + call_index)]
            with pytest.raises(Conflict):
                local.compact()

    local.swap_model(next_model, progress=write_during_swap)
    expected_codes = next_model.encode(data.features)
    assert get_codes_by_id(local) == {
        item_id: expected_codes[row].tobytes().hex() for item_id, row in rows_by_id.items()
    }


def test_blocker_written_during_swap_aborts_it(local, data, model, next_model):
    local.upsert(["a"], data.features[:1])
    with pytest.raises(SwapBlocked, match="'late'"):
        local.swap_model(next_model, progress=lambda *_: local.upsert(["late"], codes=["00" * 8]))
    assert (local.info()["digest"], list(get_codes_by_id(local))) == (model.digest, ["a", "late"])


def test_item_replaced_by_code_during_swap_is_dropped_from_database_and_index(local, data, next_model, monkeypatch):
    local.upsert(["a", "b"], data.features[:2])
    original_encode = ItemBatch.encode

    def replace_item_and_encode(items, model):
        if model is next_model:  # the features of "a" have been read, and its new code is not yet stored
            monkeypatch.undo()
            local.upsert(["a"], codes=["00" * 8])
        return original_encode(items, model)

    monkeypatch.setattr(ItemBatch, "encode", replace_item_and_encode)
    report = local.swap_model(next_model, drop=True)
    assert (report["items"], report["dropped_items"], list(get_codes_by_id(local))) == (1, 1, ["b"])
    local.upsert(["a"], data.features[:1])
    assert sorted(hit["id"] for hit in local.search(data.features[0])["hits"]) == ["a", "b"]


def test_items_without_features_are_reranked_but_block_swap(tmp_path, data, model, next_model):
    with Catalog.open(tmp_path, model, keep_features=False) as catalog:
        catalog.upsert(["a"], data.features[:1])
        assert catalog.search(item="a")["hits"][0]["score"] == pytest.approx(1, abs=1e-3)
        with pytest.raises(SwapBlocked, match="no stored features"):
            catalog.swap_model(next_model)


def test_refit_hash_keeps_embedding_and_reencodes_items(catalog, data, model):
    catalog.upsert(list(map(str, range(120))), data.features[-120:])
    report = catalog.refit_hash()
    refitted_model = catalog.model
    assert report["model"] == refitted_model.digest != model.digest
    assert np.array_equal(refitted_model.embed(data.features), model.embed(data.features))
    assert get_codes_by_id(catalog)["119"] == refitted_model.encode(data.features[-1]).tobytes().hex()
