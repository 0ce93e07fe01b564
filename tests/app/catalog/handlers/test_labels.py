"""Labels survive upserts, imports and exports, and stay consistent when their class is deleted."""

import csv
import json

import numpy as np
import pytest

from tests.support.versions import omit_versions
from zerobit import InvalidInput
from zerobit_service import Catalog
from zerobit_service.errors import Conflict, NotFound
from zerobit_service.store import reader

ITEM_COUNT = 600
IDS = [f"row{row}" for row in range(ITEM_COUNT)]
UNSEEN_IDS = IDS[580:]  # the items of class 29, which the model lacks


@pytest.fixture
def populated_catalog(catalog, data):
    catalog.upsert(IDS, data.features, metadata=[{"even": row % 2 == 0} for row in range(ITEM_COUNT)])
    return catalog


def get_labels(catalog, item_id):
    item = catalog.get_item(item_id)
    return item["class"], item.get("not", [])


def add_labeled_class(catalog, data, name="old"):
    catalog.put_class(name, examples=data.features[580:585])
    catalog.confirm([{"id": "row590", "class": name}, {"id": "row0", "not": name}, {"id": "row0", "not": "class01"}])


def test_upsert_keeps_existing_labels(populated_catalog, data):
    populated_catalog.confirm(
        [{"id": item_id, "class": "class00", "not": ["class01", "class02"]} for item_id in IDS[:3]]
    )
    populated_catalog.upsert(IDS[:2], data.features[:2], classes=[None, "class01"])
    populated_catalog.upsert(IDS[2:3], data.features[2:3], reset=True)
    expected = [("class00", ["class01", "class02"]), ("class01", ["class02"]), (None, [])]
    assert [get_labels(populated_catalog, item_id) for item_id in IDS[:3]] == expected
    assert populated_catalog.get_item("row0")["metadata"] == {}


@pytest.mark.parametrize("write_path", ["upsert", "import", "new catalog", "new items"])
def test_class_adapts_to_its_most_recent_labels(local, model, data, tmp_path, monkeypatch, write_path):
    def search_unlabeled_ids(catalog):
        return {hit["id"] for hit in catalog.search(class_name="new", k=23, filter={"$class": None})["hits"][:10]}

    monkeypatch.setattr(reader, "MAX_ONLINE_LABELS", 8)
    local.put_class("new", data.attributes[27])
    local.upsert(IDS[:580], data.features[:580])
    local.confirm([{"id": item_id, "class": "new"} for item_id in IDS[560:568]])
    local.upsert(IDS[588:], data.features[588:])
    local.upsert(IDS[580:588], data.features[580:588], classes=["new"] * 8 if write_path == "new items" else None)
    local.confirm([{"id": item_id, "class": "new"} for item_id in IDS[580:588]])
    expected = local.get_class("new")["nearest"]
    assert search_unlabeled_ids(local) <= set(UNSEEN_IDS)

    local.export(tmp_path / "items.parquet")
    if write_path == "upsert":
        local.upsert(IDS[580:588], data.features[580:588])
        local.upsert(IDS[560:568], data.features[560:568], classes=["new"] * 8)
    elif write_path == "import":
        local.import_file(tmp_path / "items.parquet")
    with Catalog.open(tmp_path / "copy", model) as new_catalog:
        new_catalog.put_class("new", data.attributes[27])
        new_catalog.import_file(tmp_path / "items.parquet")
        assert (new_catalog if write_path == "new catalog" else local).get_class("new")["nearest"] == expected


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("operation", ["rename", "register", "bulk"])
def test_reusing_deleted_class_name_requires_replace(populated_catalog, data, keep, operation):
    add_labeled_class(populated_catalog, data)
    populated_catalog.put_class("other", data.attributes[28])
    populated_catalog.confirm([{"id": "row570", "class": "other"}])
    populated_catalog.delete_class("old", keep=keep)
    reuse_name = {
        "rename": lambda **options: populated_catalog.rename_class("other", "old", **options),
        "register": lambda **options: populated_catalog.put_class("old", data.attributes[27], **options),
        "bulk": lambda **options: populated_catalog.put_classes([{"name": "old", "like": "other", **options}]),
    }[operation]
    with pytest.raises(Conflict, match="labels on 2 items"):
        reuse_name()
    assert populated_catalog.list_classes(True)["deleted"] == ["old"] * keep
    assert get_labels(populated_catalog, "row590") == ("old", [])

    reuse_name(replace=True)
    assert [get_labels(populated_catalog, item_id) for item_id in ("row590", "row0")] == [
        (None, []),
        (None, ["class01"]),
    ]
    assert get_labels(populated_catalog, "row570")[0] == ("old" if operation == "rename" else "other")
    assert populated_catalog.get_class("old")["examples"] == 0


def test_keep_labels_registers_a_deleted_class_again_with_its_labels(populated_catalog, data):
    add_labeled_class(populated_catalog, data)
    populated_catalog.delete_class("old")
    populated_catalog.put_class("old", data.attributes[29], keep_labels=True)
    assert populated_catalog.search(class_name="old")["hits"][0]["id"] == "row590"
    assert get_labels(populated_catalog, "row0") == (None, ["class01", "old"])


def test_earlier_export_does_not_revert_a_renamed_confirmation(populated_catalog, data, tmp_path):
    add_labeled_class(populated_catalog, data)
    populated_catalog.export(tmp_path / "items.parquet")
    populated_catalog.rename_class("old", "new")
    populated_catalog.import_file(tmp_path / "items.parquet")
    assert get_labels(populated_catalog, "row590") == ("new", [])


def test_delete_items_rejects_an_empty_exclusion_list(populated_catalog):
    with pytest.raises(InvalidInput, match="matches every item"):
        populated_catalog.delete_items(filter={"$class": {"$nin": []}})
    assert populated_catalog.delete_items(filter={"$class": {"$in": []}}) == {"deleted": 0}


def test_deleted_class_name_is_reusable_without_labels_or_kept_registration(populated_catalog, data):
    populated_catalog.put_class("100%_a", data.attributes[29])
    populated_catalog.put_class("100xxa", data.attributes[28])
    populated_catalog.confirm([{"id": "row0", "not": "100xxa"}])
    populated_catalog.delete_class("100%_a")
    expected = populated_catalog.put_class("100%_a", data.attributes[27])
    populated_catalog.delete_class("100%_a", keep=True)
    with pytest.raises(Conflict, match="a kept registration"):
        populated_catalog.put_class("100%_a", data.attributes[26])
    assert omit_versions(populated_catalog.restore_class("100%_a")) == omit_versions(expected)


def test_search_and_review_treat_items_of_deleted_class_as_unlabeled(populated_catalog, data):
    populated_catalog.put_class("new", data.attributes[29])
    expected = populated_catalog.search(class_name="new", k=25, filter={"even": True})["hits"]
    populated_catalog.put_class("mistake", data.attributes[28])
    populated_catalog.confirm([{"id": item_id, "class": "mistake"} for item_id in UNSEEN_IDS[::3]])
    populated_catalog.delete_class("mistake", keep=True)
    hits = populated_catalog.search(class_name="new", k=25, filter={"even": True})["hits"]
    assert [hit["id"] for hit in hits] == [hit["id"] for hit in expected]
    assert len(populated_catalog.search(class_name="class00", k=1_000)["hits"]) == ITEM_COUNT
    assert populated_catalog.review(filter={"$class": "mistake"})["items"]

    populated_catalog.restore_class("mistake")
    assert len(populated_catalog.search(class_name="new", k=1_000)["hits"]) == ITEM_COUNT - len(UNSEEN_IDS[::3])


@pytest.mark.parametrize("keep", [False, True])
def test_undo_restores_labels_of_a_deleted_class(populated_catalog, data, keep):
    add_labeled_class(populated_catalog, data)
    undo = populated_catalog.confirm(
        [{"id": item_id, "class": "class02", "not": None} for item_id in ("row590", "row0", "row1")]
    )["undo"]
    populated_catalog.delete_class("old", keep=keep)
    for entry in ({"class": "old"}, {"class": "typo", "not": []}):
        with pytest.raises(NotFound):
            populated_catalog.confirm([{"id": "row1", **entry}])
    populated_catalog.confirm(undo)
    expected = [("old", []), (None, ["class01", "old"]), (None, [])]
    assert [get_labels(populated_catalog, item_id) for item_id in ("row590", "row0", "row1")] == expected


def test_csv_and_jsonl_exports_include_rejected_classes(populated_catalog, data, tmp_path):
    add_labeled_class(populated_catalog, data, '=a,"b"')
    for name in ("items.csv", "items.jsonl"):
        populated_catalog.export(tmp_path / name)
    with (tmp_path / "items.csv").open() as csv_file, (tmp_path / "items.jsonl").open() as jsonl_file:
        csv_rejections = [json.loads(row["not"] or "[]") for row in csv.DictReader(csv_file)]
        jsonl_rejections = [json.loads(line)["not"] or [] for line in jsonl_file]
    assert csv_rejections == jsonl_rejections == [['=a,"b"', "class01"]] + [[]] * (ITEM_COUNT - 1)


@pytest.mark.parametrize(
    ("item_filter", "error_type", "pattern"),
    [
        ({"$predicted": {"$ne": "typo"}}, NotFound, "no class named 'typo'"),
        ({"$not": {"$class": {"$in": ["class00", "Class01"]}}}, NotFound, "no class named 'Class01'"),
        ({"$or": [{"even": True}, {"$class": {"$nin": [7]}}]}, NotFound, "no class named '7'"),
        ({"$predicted": {"$ne": True}}, InvalidInput, "class name in .predicted as text"),
    ],
)
def test_filter_with_unknown_class_raises(populated_catalog, data, item_filter, error_type, pattern):
    for operation in (
        populated_catalog.delete_items,
        populated_catalog.list_items,
        populated_catalog.duplicates,
        populated_catalog.review,
        populated_catalog.discover,
        lambda filter: populated_catalog.search(data.features[0], filter=filter),
        lambda filter: populated_catalog.search_batch(data.features[:2], filter=filter),
    ):
        with pytest.raises(error_type, match=pattern):
            operation(filter=item_filter)
    assert populated_catalog.info()["items"] == ITEM_COUNT


def test_delete_items_rejects_filter_with_misspelled_field(populated_catalog):
    for item_filter in (
        {"evn": {"$ne": True}},
        {"$not": {"evn": {"$gt": 0}}},
        {"evn": {"$exists": False}},
        {"evn": None},
    ):
        with pytest.raises(InvalidInput, match="No item has the metadata field 'evn'"):
            populated_catalog.delete_items(filter=item_filter)
    assert populated_catalog.delete_items(filter={"evn": True}) == {"deleted": 0}
    assert populated_catalog.delete_items(filter={"even": {"$ne": True}}) == {"deleted": ITEM_COUNT // 2}
    assert np.all([item["metadata"]["even"] for item in populated_catalog.list_items()["items"]])
