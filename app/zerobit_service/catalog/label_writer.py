"""Validates label updates, which confirm or reject an item's class, and writes them to the database."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from zerobit.errors import InvalidInput
from zerobit_service.catalog.classes.deleted_classes import list_deleted_classes
from zerobit_service.catalog.queries.formatting import format_labels
from zerobit_service.catalog.queries.query_resolver import make_item_not_found_error
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.catalog.versions import check_item_versions
from zerobit_service.contract import limits
from zerobit_service.contract.label_sets import (
    LabelSet,
    as_label_set,
    make_label_type_error,
    parse_label_set,
)
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.errors import Conflict
from zerobit_service.store.rows import NO_LABELS, Annotation
from zerobit_service.store.writer import CatalogWriter


class LabelChange(NamedTuple):
    old: Annotation
    new: Annotation
    version: int  # of the item afterwards


def apply_label_updates(
    writer: CatalogWriter, snapshot: CatalogSnapshot, updates: Sequence[Mapping[str, Any]]
) -> dict[str, LabelChange]:
    """Apply `updates` in order, and return the change of each item by id. Preconditions refer to the stored state.

    An update in the form of an `undo` entry restores an earlier annotation, so it may name a class deleted since.
    """
    check_item_versions(writer, ((update["id"], update.get("if_version")) for update in updates))
    items = writer.read_items_by_id([update["id"] for update in updates], snapshot.model.bits)
    old_annotations = dict(zip(items.ids, map(Annotation, items.classes, items.rejected, strict=True), strict=True))
    new_annotations = dict(old_annotations)
    read_deleted_classes = cache(lambda: list_deleted_classes(writer.read_classes()))
    multi_label = snapshot.model.multi_label
    update_annotation = partial(_update_label_set, snapshot.registry.generation) if multi_label else _update_annotation
    for update in updates:
        item_id = update["id"]
        if item_id not in new_annotations:
            raise make_item_not_found_error(item_id)
        if update.get("class" if multi_label else "classes") is not None:
            raise make_label_type_error(multi_label)
        annotation = new_annotations[item_id] = update_annotation(new_annotations[item_id], update)
        if "if_labels" in update:
            allowed = update_annotation(NO_LABELS, update["if_labels"]), annotation  # a repeated undo changes nothing
            if format_labels(old_annotations[item_id]) not in map(format_labels, allowed):
                raise Conflict(f"The labels of {item_id!r:.100} have changed since, so nothing was written.")
        is_undo = "class" in update and isinstance(update.get("not"), list)
        for name in annotation.get_class_names() - old_annotations[item_id].get_class_names():
            if name not in snapshot.registry.entries and not (is_undo and name in read_deleted_classes()):
                snapshot.registry.check_class_exists(name)
        if len(annotation.rejected) > limits.MAX_REJECTED_CLASSES:
            raise InvalidInput(
                f"An item may be rejected from {limits.MAX_REJECTED_CLASSES} classes. Confirm {item_id!r:.60} instead."
            )
    writer.put_annotations(
        {
            key: new_annotations[item_id]
            for key, item_id in zip(items.keys, items.ids, strict=True)
            if new_annotations[item_id] != old_annotations[item_id]
        }
    )
    return {
        item_id: LabelChange(old, new := new_annotations[item_id], version if old == new else writer.recorder.event_id)
        for (item_id, old), version in zip(old_annotations.items(), items.versions, strict=True)
    }


def _update_annotation(annotation: Annotation, update: Mapping[str, Any]) -> Annotation:
    """Return `annotation` with `update` applied. Where they conflict, `update` takes precedence."""
    confirmed = update.get("class", annotation.confirmed)
    if update.get("none"):
        confirmed = NO_CLASS_NAME
    elif "none" in update and confirmed == NO_CLASS_NAME:
        confirmed = None
    rejected = _update_rejections(annotation, update)
    if "class" in update:
        rejected.discard(confirmed)
    return Annotation(None if confirmed in rejected else confirmed, tuple(sorted(rejected)))


def _update_label_set(generation: int, annotation: Annotation, update: Mapping[str, Any]) -> Annotation:
    """Like `_update_annotation`, in a multi-label catalog whose current classes have at most `generation`."""
    label_set, rejected = parse_label_set(annotation.confirmed), _update_rejections(annotation, update)
    if update.get("classes") is not None or update.get("none"):
        label_set = as_label_set(update.get("classes") or ())._replace(generation=generation)
        rejected.difference_update(label_set.names)
    elif update.keys() & {"class", "classes"} or ("none" in update and label_set and not label_set.names):
        label_set = None
    elif label_set:
        label_set = LabelSet.from_names(set(label_set.names) - rejected, label_set.generation)
    return Annotation(label_set.serialize() if label_set else None, tuple(sorted(rejected)))


def _update_rejections(annotation: Annotation, update: Mapping[str, Any]) -> set[str]:
    """A string under "not" adds one rejected class; a list or None replaces them all."""
    rejection = update.get("not", annotation.rejected)
    return {*annotation.rejected, rejection} if isinstance(rejection, str) else set(rejection or ())
