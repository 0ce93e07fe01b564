"""Reverts an event's changes to items: their labels, deletions and restorations."""

from collections.abc import Callable
from functools import cache
from itertools import batched

import numpy as np

from zerobit_service.catalog.auditing.drawing import audit_restored_items
from zerobit_service.catalog.encoder_service import can_embed_input
from zerobit_service.catalog.history.later_changes import LaterChanges
from zerobit_service.catalog.history.revert_context import RevertContext
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.store.deleted_items import DeletedItem
from zerobit_service.store.event_recorder import COUNT_FIELD_BY_KIND
from zerobit_service.store.history_tables import Change, ChangeKind, StoredEvent, parse_labels
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import NO_LABELS, Annotation, join_rows, split_rows
from zerobit_service.store.writer import serialize_slots

RESTORATION_BATCH_SIZE = 512  # bounds the memory of their features and thumbnails


class ItemReverter:
    """Call it after the classes have been reverted. `undo_rename` applies the revert's own rename to labels."""

    def __init__(
        self, context: RevertContext, keep_features: bool, undo_rename: Callable[[Annotation], Annotation] | None
    ) -> None:
        self._context = context
        self._writer = context.writer
        self._keep_features = keep_features
        self._undo_rename = undo_rename
        self._causes_by_key: dict[int, StoredEvent | str] = {}  # of the skipped items of the current batch
        self._get_missing_class = cache(self._find_missing_class)

    def revert_items(self) -> None:
        context, summary = self._context, self._context.event.summary
        recorded_count = sum(summary.get(field, 0) for field in COUNT_FIELD_BY_KIND.values())
        found_count = 0
        for changes in self._writer.history.iter_item_change_batches(context.event):
            report_progress("Reverting", found_count / recorded_count)
            found_count += len(changes)
            self._causes_by_key = dict(context.later_changes.find_item_events([change.key for change in changes]))
            changes_by_kind: dict[int, list[Change]] = {kind: [] for kind in COUNT_FIELD_BY_KIND}
            for change in changes:
                if change.key not in self._causes_by_key:
                    changes_by_kind[change.kind].append(change)
            self._revert_labels(changes_by_kind[ChangeKind.LABELS])
            self._delete_items([change.key for change in changes_by_kind[ChangeKind.RESTORATION]])
            for batch in batched(changes_by_kind[ChangeKind.DELETION], RESTORATION_BATCH_SIZE, strict=False):
                self._restore_items(self._writer.deleted_items.read_items([change.key for change in batch]))
            if self._undo_rename is None:  # the rename has moved the labels of later events too
                context.report_skipped_items(self._causes_by_key)
        context.response["erased"] = recorded_count - found_count + summary.get("erased", 0)

    def _find_missing_class(self, labels: Annotation) -> str | None:
        """Return a class of `labels` that has been removed since the event, or that this revert could not restore."""
        context = self._context
        for name in sorted(labels.get_class_names() - context.registry.entries.keys()):
            if name in context.skipped_class_names or context.later_changes.find_class_event(name):
                return name
        return None

    def _revert_labels(self, changes: list[Change]) -> None:
        rename_labels = self._context.later_changes.rename_labels
        old_values = {change.key: change.old_value for change in reversed(changes)}  # an event may change an item twice
        new_values = {change.key: change.new_value for change in changes}
        stored_labels, annotations = self._writer.read_labels(list(new_values)), {}
        for key, new_value in new_values.items():
            labels = stored_labels[key][0] if key in stored_labels else NO_LABELS
            old_labels, new_labels = parse_labels(old_values[key]), parse_labels(new_value)
            if self._undo_rename:
                new_labels = self._undo_rename(new_labels)
            else:
                old_labels, new_labels = rename_labels(old_labels), rename_labels(new_labels)
            if labels == old_labels:
                continue
            if labels != new_labels:
                self._causes_by_key[key] = "A later rename or merge of classes has changed the item's labels."
            elif name := self._get_missing_class(old_labels):
                self._causes_by_key[key] = f"Its earlier label {name!r:.100} is no longer a class. Restore that first."
            else:
                annotations[key] = old_labels
        self._writer.put_annotations(annotations)
        self._context.response["reverted"] += len(annotations)

    def _delete_items(self, keys: list[int]) -> None:
        """Delete the items that the event restored, unless a write that is no event has replaced them since."""
        writer = self._writer
        versions = writer.read_versions(keys)
        event_versions = {(change.key, change.event_id) for change in writer.history.read_item_changes(keys)}
        unchanged_keys = []
        for key, version in versions.items():
            if (key, version) in event_versions:
                unchanged_keys.append(key)
            else:
                self._causes_by_key[key] = "The item's content or metadata was changed later."
        writer.delete_items(unchanged_keys)
        self._context.response["reverted"] += len(unchanged_keys)

    def _restore_items(self, deleted_items: list[DeletedItem]) -> None:
        context, writer = self._context, self._writer
        used_ids = writer.read_keys_by_id([item.id for item in deleted_items])
        items_by_event: dict[int, list[DeletedItem]] = {}
        for item in deleted_items:
            if item.id in used_ids:
                self._causes_by_key[item.key] = "Another item has been stored under this id."
            else:
                items_by_event.setdefault(item.event_id, []).append(item)
        # The deletion is a later event than the reverted one if the items were restored and deleted again.
        for deletion in writer.history.read_events(items_by_event).values():
            later_changes = LaterChanges(writer.history, deletion, writer.recorder.event_id)
            items = [
                item._replace(labels=later_changes.rename_labels(item.labels)) for item in items_by_event[deletion.id]
            ]
            has_model_changed = deletion.model_digest != context.snapshot.model.digest
            if has_model_changed:
                items = self._reencode_items(items, later_changes.has_same_features)
            if items:
                writer.restore_items(items)
                keys = np.array([item.key for item in items], np.int64)
                audit_restored_items(writer, context.snapshot, keys, has_model_changed)
                context.response["reverted"] += len(items)

    def _reencode_items(self, items: list[DeletedItem], has_same_features: bool) -> list[DeletedItem]:
        """Return the `items` that the current model can encode, from their features or else their texts."""
        model = self._context.snapshot.model
        vectors = {item.key: item.features for item in items if item.features and has_same_features}
        kept_keys = set(vectors)
        texts = {item.key: item.text for item in items if item.text and item.key not in vectors}
        if texts and can_embed_input(model, "text"):
            features, _ = self._context.encoder_service.embed_inputs(model, "text", list(texts.values()))
            vectors |= zip(texts, split_rows(features.astype("<f4")), strict=True)
            kept_keys.update(texts if self._keep_features else ())
        for item in items:
            if item.key not in vectors:
                self._causes_by_key[item.key] = "The item has no features or text that the current model can encode."
        if not vectors:
            return []
        encoded = ItemBatch.from_features(join_rows(list(vectors.values()), "<f4")).encode(model)
        slots = dict(zip(vectors, serialize_slots(encoded), strict=True))
        return [
            item._replace(
                slot=slots[item.key], code_only=0, features=vectors[item.key] if item.key in kept_keys else None
            )
            for item in items
            if item.key in vectors
        ]
