"""Listing and reverting events, erasure and retention."""

import time
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.synthetic import JPEG_BYTES
from zerobit import InvalidInput
from zerobit_service import Catalog
from zerobit_service.catalog.facade import get_engine
from zerobit_service.catalog.idempotency import IdempotencyKey
from zerobit_service.contract.history import Revert
from zerobit_service.contract.request import Permission
from zerobit_service.errors import Conflict, Forbidden, NotFound, SwapBlocked
from zerobit_service.runtime.actor import use_actor, use_automatic_actor
from zerobit_service.store import event_recorder, history_tables, writer

IDS = list("abcdef")


def store_items(catalog, data):
    catalog.upsert(IDS, data.features[:120:20], thumbnails=[JPEG_BYTES] * 6, metadata=[{"n": n} for n in range(6)])


def get_last_event_id(catalog):
    return catalog.history(1)["events"][0]["id"]


def confirm(catalog, **classes):
    return catalog.confirm([{"id": item_id, "class": name} for item_id, name in classes.items()])["events"][0]


def get_labels(catalog):
    return {item["id"]: item["class"] for item in catalog.list_items()["items"] if item["class"]}


def read_state(catalog):
    """Return what a revert must restore. Predictions depend on the order of labels, which it does not."""
    items = [catalog.get_item(item["id"], features=True) for item in catalog.list_items()["items"]]
    listing = catalog.list_classes(deleted=True)
    classes = [catalog.get_class(entry["name"]) for entry in listing["classes"]]
    return (
        [item | {"version": None, "predicted": None} for item in items],
        [entry | {"version": None, "nearest": None, "predicted_from": None} for entry in classes],
        listing["deleted"],
        catalog.get_policy()["precision"],
        catalog.info()["digest"],
    )


def test_events_are_listed_by_item_and_class_in_pages(catalog, data):
    store_items(catalog, data)
    assert catalog.history() == {"events": [], "next_cursor": None}
    first_id = confirm(catalog, a="class00", b="class01")
    catalog.confirm([{"id": "a", "none": True, "not": "class02"}])
    assert catalog.confirm([{"id": "b", "class": "class01"}])["events"] == []
    for _ in range(2):
        catalog.put_class("x", like="class00")
        catalog.set_policy(0.9)
    catalog.upsert(["b"], data.features[:1], reset=True)
    catalog.delete_item("a")

    events = catalog.history()["events"]
    operations = ["delete_item", "upsert", "set_policy", "put_class", "confirm", "confirm"]
    assert [event["operation"] for event in events] == operations
    assert (events[2]["policy"], events[3]["classes"]) == ({"before": None, "after": 0.9}, ["x"])
    assert (events[-1]["id"], events[-1]["labeled"], events[-1]["actor"]) == (first_id, 2, None)
    assert events[-1]["time"] == pytest.approx(time.time(), abs=600)
    page = catalog.history(2, item="a")
    last_page = catalog.history(2, item="a", cursor=page["next_cursor"])
    none_labels = {"class": None, "none": True, "not": ["class02"]}
    assert [event["items"] for event in page["events"] + last_page["events"]] == [
        [{"id": "a", "before": none_labels, "after": None}],
        [{"id": "a", "before": {"class": "class00", "not": []}, "after": none_labels}],
        [{"id": "a", "before": {"class": None, "not": []}, "after": {"class": "class00", "not": []}}],
    ]
    assert last_page["next_cursor"] is None
    for options, indices in [
        ({"class_name": "class01"}, [1, 5]),
        ({"class_name": "x"}, [3]),
        ({"class_name": "class02", "item": "a"}, [0, 4]),
        ({"item": "absent"}, []),
    ]:
        assert [event["id"] for event in catalog.history(**options)["events"]] == [events[i]["id"] for i in indices]


def test_revert_leaves_later_changes_alone_and_names_their_actor(local, data):
    store_items(local, data)
    with use_actor("ann"):
        bulk_id = confirm(local, a="class00", b="class00", c="class00", d="class00")
    with use_actor("bob"):
        other_id = confirm(local, b="class01", c="class01")
        confirm(local, c="class00")  # the same value as Ann's, but Bob's decision
    local.delete_item("d")
    with use_actor("cy"):
        response = local.revert(bulk_id)
    assert get_labels(local) == {"b": "class01", "c": "class00"}
    assert [(skip["item"], skip["actor"]) for skip in response["skipped"]] == [("b", "bob"), ("c", "bob"), ("d", None)]
    events = local.history()["events"]
    assert (events[0]["id"], events[0]["actor"], events[0]["reverts"]) == (response["event"], "cy", bulk_id)
    assert (events[-1]["actor"], events[-1]["reverted_by"]) == ("ann", response["event"])
    repeated = local.revert(bulk_id)
    assert repeated["event"] is None
    assert ["already reverted" in skip["reason"] for skip in repeated["skipped"]] == [True, False, False, False]
    local.revert(other_id)
    assert local.revert(bulk_id)["reverted"] == 1
    assert get_labels(local) == {"c": "class00"}


def apply_random_write(catalog, rng, data, models):
    name, other_name = rng.choice(["class00", "class01", "class02", "x", "y"], 2, replace=False).tolist()
    ids, flag = rng.choice(IDS, rng.integers(1, 4), replace=False).tolist(), bool(rng.integers(2))
    writes = [
        lambda: catalog.confirm([{"id": item_id, "class": name} for item_id in ids]),
        lambda: catalog.confirm([{"id": item_id, "class": name, "not": other_name} for item_id in ids]),
        lambda: catalog.confirm([{"id": item_id, "not": name} for item_id in ids]),
        lambda: catalog.put_class(name, data.attributes[rng.integers(30)], replace=flag, keep_labels=not flag),
        lambda: catalog.put_class(name, examples=data.features[200 + rng.integers(300, size=2)], replace=True),
        lambda: catalog.delete_class(name, keep=flag),
        lambda: (catalog.restore_class if flag else catalog.reset_class)(name),
        lambda: catalog.rename_class(name, other_name, replace=True),
        lambda: catalog.merge_class(name, other_name),
        lambda: catalog.set_policy(rng.uniform(0.5, 0.9)) if flag else catalog.delete_items(ids[:1]),
        lambda: flag and catalog.swap_model(models[catalog.info()["digest"] == models[0].digest]),
    ]
    with suppress(Conflict, NotFound, InvalidInput):
        writes[rng.integers(len(writes))]()


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"], indirect=True)
def test_reverting_random_events_in_reverse_order_restores_each_state(catalog, data, model, next_model):
    """Each revert is then reverted too, which must replay the states."""
    store_items(catalog, data)
    rng = np.random.default_rng(9)
    states = {None: read_state(catalog)}  # after each event, by its id
    while len(states) < 25:
        apply_random_write(catalog, rng, data, (model, next_model))
        if (events := catalog.history(1)["events"]) and events[0]["id"] not in states:
            states[events[0]["id"]] = read_state(catalog)
    event_ids, expected_states = list(states)[1:], list(states.values())
    for _ in range(2):
        expected_states.reverse()
        revert_ids = []
        for event_id, expected in zip(reversed(event_ids), expected_states[1:], strict=True):
            response = catalog.revert(event_id)
            assert response["skipped"] == []
            assert read_state(catalog) == expected
            revert_ids.append(response["event"])
        event_ids = revert_ids


def test_revert_follows_later_renames_and_merges(local, data):
    store_items(local, data)
    confirm(local, a="class00", b="class01", c="class00", d="class03")
    event_id = confirm(local, a="class01", b="class00", d="class04")
    local.delete_item("c")
    deletion_id = get_last_event_id(local)
    local.rename_class("class00", "zebra")
    local.merge_class("class01", "class02")
    local.delete_class("class03")
    assert [skip["item"] for skip in local.revert(event_id)["skipped"]] == ["d"]
    local.revert(deletion_id)
    assert get_labels(local) == {"a": "zebra", "b": "class02", "c": "zebra", "d": "class04"}
    assert local.thumbnail("c") == JPEG_BYTES


def test_class_reverts_keep_later_labels_and_registrations(local, data):
    store_items(local, data)
    local.put_class("x", like="class00")
    creation_id = get_last_event_id(local)
    confirm(local, a="x", b="x")
    assert "labelled with the class later" in local.revert(creation_id)["skipped"][0]["reason"]
    local.rename_class("x", "y")
    rename_id = get_last_event_id(local)
    confirm(local, c="y")
    local.revert(rename_id)
    assert get_labels(local) == dict.fromkeys("abc", "x")

    local.merge_class("x", "class01")
    merge_id = get_last_event_id(local)
    confirm(local, b="class02", d="class01")
    local.put_class("class01", examples=data.features[20:22])
    skipped = local.revert(merge_id)["skipped"]
    assert [skip.get("class") or skip["item"] for skip in skipped] == ["class01", "b"]
    assert get_labels(local) == {"a": "x", "b": "class02", "c": "x", "d": "class01"}
    assert local.get_class("class01")["examples"] == 2


def test_reverting_merge_or_swap_restores_learnt_predictions(local, data, next_model):
    local.upsert(list(map(str, range(200))), data.features[:200])
    local.put_class("x", data.attributes[-1])
    local.confirm([{"id": str(row), "class": data.class_names[data.labels[row]]} for row in range(0, 200, 5)])
    local.learn()
    expected = local.classify_batch(data.features[:50])
    for change in (lambda: local.merge_class("class00", "class01"), lambda: local.swap_model(next_model)):
        change()
        assert local.classify_batch(data.features[:50]) != expected
        local.revert(get_last_event_id(local))
        assert local.classify_batch(data.features[:50]) == expected


def test_reverting_swap_restores_dropped_items_once(catalog, data, model, next_model):
    store_items(catalog, data)
    catalog.upsert(["bare"], codes=model.encode(data.features[:1]), classes=["class00"])
    expected = read_state(catalog)
    catalog.swap_model(next_model, drop=True)
    (event,) = catalog.history(1)["events"]
    assert (event["model"], event["deleted"]) == ({"before": model.digest, "after": next_model.digest}, 1)
    catalog.upsert(["late"], codes=next_model.encode(data.features[:1]), model=next_model.digest)
    with pytest.raises(SwapBlocked, match="late"):
        catalog.revert(event["id"])
    assert catalog.revert(event["id"], drop=True)["reverted"] == 2
    assert read_state(catalog) == expected
    assert catalog.search(item="bare", k=1, filter={"$class": "class00"})["hits"][0]["id"] == "bare"
    assert "already reverted" in catalog.revert(event["id"])["skipped"][0]["reason"]


def test_retried_revert_of_swap_returns_first_response(local, next_model):
    with use_automatic_actor("automatic_refit"):
        local.swap_model(next_model)
    (event,) = local.history()["events"]
    assert (event["automatic"], event["operation"]) == (True, "automatic_refit")
    request, key = Revert(event["id"]).validate_options(), IdempotencyKey("key", "fingerprint")
    responses = [get_engine(local).execute_request(request, key) for _ in range(2)]
    assert responses[0] == responses[1]
    assert (responses[0]["event"], local.history()["events"][0]["automatic"]) == (get_last_event_id(local), False)


def test_earlier_events_are_converted_for_current_model(local, data, model, next_model, monkeypatch):
    monkeypatch.setattr(event_recorder, "RETENTION", replace(history_tables.RETENTION, model_count=1))
    store_items(local, data)
    local.upsert(["bare"], codes=model.encode(data.features[:1]))
    local.put_classes([{"name": name, "like": "class00"} for name in "xy"] + [{"name": "z", "items": ["b"]}])
    fractions, event_ids = local.get_class("x")["fractions"], {}
    for name in "xyz":
        local.delete_class(name)
        event_ids[name] = get_last_event_id(local)
    local.delete_items(["a", "bare"])
    deletion_id = get_last_event_id(local)
    local.swap_model(next_model)
    swap_id = get_last_event_id(local)
    assert [skip["item"] for skip in local.revert(deletion_id)["skipped"]] == ["bare"]
    assert local.get_item("a")["code"] == next_model.encode(data.features[0]).tobytes().hex()
    local.revert(event_ids["x"])
    assert local.get_class("x")["fractions"] == pytest.approx(fractions, abs=1e-5)

    local.swap_model(replace(next_model, settings={**next_model.settings, "seed": 1}))  # `model` is no longer kept
    last_swap_id = get_last_event_id(local)
    assert "no longer keeps" in local.revert(event_ids["y"])["skipped"][0]["reason"]
    local.revert(event_ids["z"])
    assert local.get_class("z")["examples"] == 1
    assert local.revert(swap_id)["skipped"][0]["event"] == last_swap_id
    local.revert(last_swap_id)
    assert "replaced models are kept" in local.revert(swap_id)["skipped"][0]["reason"]


def test_labeller_reverts_only_label_events(local, data):
    store_items(local, data)
    label_id = confirm(local, a="class00")
    for write in (
        lambda: local.delete_item("b"),
        lambda: local.merge_class("class00", "class01"),
        lambda: local.set_policy(0.9),
    ):
        write()
        with use_actor("ann", Permission.LABEL), pytest.raises(Forbidden, match="more than labels"):
            local.revert(get_last_event_id(local))
    with use_actor("ann", Permission.LABEL):
        assert local.revert(label_id)["reverted"] == 1
        local.update_item("a", {"class": "class02"})
        with pytest.raises(Forbidden, match="metadata"):
            local.update_item("a", {"metadata": {}})


@pytest.mark.parametrize("catalog", ["sqlite", "postgres"], indirect=True)
def test_backup_keeps_history_but_not_deleted_items(catalog, data, next_model, tmp_path, postgres):
    catalog.upsert(["SECRET-id", "b"], data.features[:2], metadata=[{"note": "SECRET"}, {}], classes=["class00"] * 2)
    catalog.swap_model(next_model)
    catalog.delete_item("SECRET-id")
    catalog.backup(tmp_path / "catalog.backup")
    assert b"SECRET" not in (tmp_path / "catalog.backup").read_bytes()
    events, database_url = catalog.history()["events"], postgres.create_database()
    Catalog.restore(tmp_path / "catalog.backup", database_url=database_url)
    with Catalog.open(database_url=database_url) as restored:
        assert [event | {"items": None} for event in restored.history()["events"]] == [
            event | {"items": None} for event in events
        ]
        responses = [restored.revert(event["id"]) for event in events]
        assert [(response["reverted"], response["erased"]) for response in responses] == [(0, 1), (1, 0), (1, 1)]
    assert catalog.revert(events[0]["id"])["reverted"] == 1


@pytest.mark.parametrize("method", ["erase", "erase_later", "compact"])
def test_erasure_removes_item_from_history(local, data, tmp_path, method):
    local.upsert(["SECRET-id", "b"], data.features[:2], metadata=[{"note": "SECRET"}, {}], classes=["class00"] * 2)
    local.put_class("x", items=["SECRET-id", "b"])
    local.put_class("x", like="class00")
    replacement_id = get_last_event_id(local)
    local.delete_item("SECRET-id", erase=method == "erase")
    deletion_id = get_last_event_id(local)
    if method == "erase_later":
        local.delete_items(["SECRET-id"], erase=True)
    elif method == "compact":
        local.compact()
    assert "SECRET" not in str(local.history())
    assert local.revert(deletion_id) == {"event": None, "reverted": 0, "skipped": [], "skipped_count": 0, "erased": 1}
    local.revert(replacement_id)
    assert local.get_class("x")["examples"] == 1
    local.compact()
    contents = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"SECRET" in content or data.features[0].tobytes() in content for content in contents)


def test_events_and_deleted_items_expire(local, data, monkeypatch):
    def write_after_days(days):
        clock = SimpleNamespace(time=lambda: time.time() + days * history_tables.SECONDS_PER_DAY)
        for module in (history_tables, event_recorder):
            monkeypatch.setattr(module, "time", clock)
        local.set_policy(days / 1_000)

    monkeypatch.setattr(writer, "CHANGE_LOG", replace(writer.CHANGE_LOG, truncation_interval=1))
    store_items(local, data)
    local.delete_item("a")
    deletion_id = get_last_event_id(local)
    write_after_days(29)
    assert len(local.history(item="a")["events"]) == 1
    write_after_days(31)
    assert local.revert(deletion_id)["erased"] == 1
    write_after_days(366)
    with pytest.raises(NotFound, match="365 days"):
        local.revert(deletion_id)
    assert len(local.history()["events"]) == 3
    last_id = get_last_event_id(local)
    local.compact(erase_history=True)
    assert local.history()["events"] == []
    assert confirm(local, b="class00") > last_id
