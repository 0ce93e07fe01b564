"""Versions, guarded undos and review leases."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from zerobit_service import Catalog
from zerobit_service.catalog import review_queue
from zerobit_service.contract.request import Permission
from zerobit_service.errors import Conflict
from zerobit_service.runtime.actor import use_actor
from zerobit_service.store import leases


def list_review_ids(catalog, reviewer, limit=10):
    return [item["id"] for item in catalog.review(limit, reviewer=reviewer)["items"]]


def test_stale_version_is_conflict_and_writes_nothing(catalog, data):
    catalog.upsert(["a", "b"], data.features[:2], if_versions=[0, None])
    item_version, class_version = catalog.get_item("a")["version"], catalog.get_class("class00")["version"]
    response = catalog.confirm([{"id": "a", "class": "class00", "if_version": item_version}])
    new_class_version = catalog.put_class("class00", like="class01", if_version=class_version)["version"]
    items, classes = catalog.list_items(), catalog.list_classes()
    assert items["items"][0]["version"] == response["versions"][0] > item_version
    assert catalog.search(item="a", k=1)["hits"][0]["version"] == response["versions"][0]
    assert classes["classes"][0]["version"] == new_class_version > class_version
    stale_item, stale_class = {"if_version": item_version}, {"if_version": class_version}
    for write in (
        lambda: catalog.confirm([{"id": "b", "none": True}, {"id": "a", "none": True, **stale_item}]),
        lambda: catalog.update_item("a", {"metadata": {"n": 1}, **stale_item}),
        lambda: catalog.upsert(["c", "a"], data.features[:2], if_versions=[0, item_version]),
        lambda: catalog.delete_item("a", **stale_item),
        lambda: catalog.put_class("class01", like="class02", if_version=0),
        lambda: catalog.put_classes(
            [{"name": name, "like": "class02", **stale_class} for name in ("class01", "class00")]
        ),
        lambda: catalog.delete_class("class00", **stale_class),
        lambda: catalog.reset_class("class00", **stale_class),
        lambda: catalog.rename_class("class00", "x", **stale_class),
        lambda: catalog.merge_class("class00", "class01", **stale_class),
    ):
        with pytest.raises(Conflict, match="if_version"):
            write()
    assert (catalog.list_items(), catalog.list_classes()) == (items, classes)
    assert catalog.put_class("x", like="class01", if_version=0) == catalog.put_class("x", like="class01")
    assert catalog.reset_class("class00")["version"] > new_class_version


def test_undo_does_not_erase_later_decision(local, data):
    local.upsert(["a"], data.features[:1])
    first_undo, second_undo = (local.confirm([{"id": "a", "class": name}])["undo"] for name in ("class00", "class01"))
    with pytest.raises(Conflict, match="have changed"):
        local.confirm(first_undo)
    for undo, expected in ((second_undo, "class00"), (first_undo, None), (first_undo, None)):
        local.confirm(undo)
        assert local.get_item("a")["class"] == expected


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_concurrent_reviewers_get_different_items(backend, request, tmp_path, data, model, monkeypatch):
    monkeypatch.setattr(review_queue, "RANKING_FACTOR", 2)  # so that simultaneous reviews exhaust a ranking
    with ExitStack() as exit_stack:
        url = request.getfixturevalue("postgres").create_database() if backend == "postgres" else None
        first = exit_stack.enter_context(Catalog.open(tmp_path, model, database_url=url))
        second = exit_stack.enter_context(Catalog.open(database_url=url)) if url else first
        first.upsert(list(map(str, range(200))), data.features[::3])
        unleased_ids = list_review_ids(first, None)
        with ThreadPoolExecutor(4) as pool:
            queues = list(pool.map(list_review_ids, [first, second] * 2, "abcd"))
        assert len({item_id for queue in queues for item_id in queue}) == 40
        assert list_review_ids(second, "a") == queues[0]

        first.confirm([{"id": item_id, "class": "class00"} for item_id in queues[0] + queues[1][:4]])
        new_queue = list_review_ids(first, "b")
        assert len(new_queue) == 10
        assert set(new_queue) & set().union(*queues) == set(queues[1][4:])
        with use_actor("ann"):
            assert not set(list_review_ids(first, "c")) & set(queues[2])
        with use_actor("viewer", Permission.READ):
            assert len(list_review_ids(second, None, 200)) == 186
        assert len(list_review_ids(second, None, 200)) == 186 - 40

        monkeypatch.setattr(leases, "LEASE_SECONDS", -1)
        list_review_ids(first, "d")  # renews them into the past
        assert set(queues[3]) <= set(list_review_ids(second, "e", 200))
        assert set(unleased_ids) <= set().union(*queues)
