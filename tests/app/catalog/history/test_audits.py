"""An audit stays a uniform, held-out sample after reverts."""

import pytest

from zerobit_service.contract.request import Permission
from zerobit_service.errors import Forbidden
from zerobit_service.runtime.actor import use_actor

IDS = list(map(str, range(200)))


@pytest.fixture
def filled(local, data):
    local.upsert(IDS, data.features[:200] + 0.3 * data.features[::-3])  # none is a training row
    return local


def draw_ids(catalog, size):
    return [item["id"] for item in catalog.audit(size, seed=1)["items"]]


def confirm_true_classes(catalog, data, ids):
    updates = [{"id": item_id, "class": data.class_names[data.labels[int(item_id)]]} for item_id in ids]
    return catalog.confirm(updates)["events"][0]


def revert_last_event(catalog):
    return catalog.revert(catalog.history(1)["events"][0]["id"])


def test_items_that_were_deleted_during_draw_join_audit_when_restored(filled, data):
    filled.delete_items(IDS[::2])
    deletion_id = filled.history()["events"][0]["id"]
    audited_ids = draw_ids(filled, 30)
    confirm_true_classes(filled, data, audited_ids)
    filled.revert(deletion_id)
    with use_actor("ann", Permission.LABEL):
        pending_ids = draw_ids(filled, 200)
    assert filled.quality()["audit"]["pending"] == len(pending_ids) > 15
    filled.discard_audit()
    with use_actor("ann", Permission.LABEL), pytest.raises(Forbidden, match="draw an audit"):
        filled.audit()
    assert set(draw_ids(filled, 30 + len(pending_ids))) == {*audited_ids, *pending_ids}


def test_reverted_deletion_does_not_hide_later_selective_deletions(filled, data):
    audited_ids = draw_ids(filled, 40)
    confirm_true_classes(filled, data, audited_ids)
    expected = filled.quality()
    filled.delete_items(IDS)
    revert_last_event(filled)
    assert filled.quality() == expected
    filled.delete_items(audited_ids[:10])
    assert any("deleted than chance" in note for note in filled.quality()["notes"])


def test_draw_refits_classifier_that_has_learnt_reverted_labels(filled, data):
    event_id = confirm_true_classes(filled, data, IDS)
    version = filled.learn()["version"]
    filled.revert(event_id)
    draw_ids(filled, 20)
    assert filled.info()["learnt"]["version"] == version + 1


@pytest.mark.parametrize("restored", ["class", "item"])
def test_audited_item_that_revert_makes_example_counts_as_skipped(filled, data, restored):
    item_id = draw_ids(filled, 1)[0]
    features = filled.get_item(item_id, features=True)["features"]
    if restored == "class":
        filled.discard_audit()
        filled.put_class("x", examples=[features])
        filled.delete_class("x")
        assert draw_ids(filled, 1) == [item_id]
        revert_last_event(filled)
    else:
        filled.delete_item(item_id)
        filled.put_class("x", examples=[features])
        filled.revert(filled.history(item=item_id)["events"][0]["id"])
    assert any("were trained on" in note for note in filled.quality()["notes"])
