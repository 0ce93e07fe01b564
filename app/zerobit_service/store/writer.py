"""Modifies a catalog's tables and logs the changes, in SQL that runs on both SQLite and PostgreSQL."""

import time
import uuid
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from zerobit_service.contract.label_sets import list_confirmed_names
from zerobit_service.contract.values import make_duplicate_id_error
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.deleted_items import DeletedItem, split_into_erasure_batches
from zerobit_service.store.event_recorder import EventRecorder
from zerobit_service.store.history_tables import MAX_ID, RETENTION, ChangeKind, ModelTransition
from zerobit_service.store.reader import CatalogReader, ItemKeys
from zerobit_service.store.rows import (
    NO_LABELS,
    VERSION_COLUMNS,
    Annotation,
    CatalogVersion,
    ClassFit,
    EncodedItems,
    StoredClass,
    StoredResponse,
    split_rows,
)
from zerobit_service.store.text_index import TextIndexMerger


@dataclass(frozen=True)
class ChangeLogConfig:
    """The size of the change log that replicas replay. The values bound storage; they are not tuned."""

    max_entries: int = 100_000  # one per write; a reader that is further behind rebuilds its index from the items
    max_keys_per_entry: int = 10_000_000  # more would approach the database's limit on the size of a value
    truncation_interval: int = 1_000  # writes between truncations to `max_entries`
    entries_after_compaction: int = 100  # that `delete_stale_data` keeps


CHANGE_LOG = ChangeLogConfig()
IDEMPOTENCY_KEY_TTL_SECONDS = 24 * 3_600  # documented; a key also expires after CHANGE_LOG.max_entries writes
CLASS_CHANGE_WEIGHT = 10**8  # item changes that a class or label change counts as, so that it always triggers learning
DELETE_BATCH_SIZE = 50_000  # keys per statement; bounds memory and the time between cancellation checks

_UPDATE_LABELS_SQL = "UPDATE items SET class = ?, rejected = ?, stated = ?, version = ? WHERE key = ?"
_ITEM_COLUMNS = "key, id, class, rejected, stated, metadata, code_only, {slot}, text, version"


def _serialize_rejected(names: tuple[str, ...]) -> str | None:
    return orjson.dumps(names).decode() if names else None


def _serialize_labels(labels: Annotation, label_order: int) -> tuple[str | None, str | None, int]:
    """Return the values of the columns `class`, `rejected` and `stated`."""
    return labels.confirmed, _serialize_rejected(labels.rejected), 0 if labels == NO_LABELS else label_order


def serialize_slots(encoded: EncodedItems) -> list[bytes]:
    """Return each item's slot value: its code followed by its quantized embedding."""
    return split_rows(np.hstack([encoded.codes, encoded.quantized.view(np.uint8)]))


class CatalogWriter(CatalogReader):
    """Writes within one transaction, and tracks the changed items and classes for `log_changes`.

    `recorder` collects the changes for the history. Pass that of an earlier writer of the transaction to continue it.
    """

    def __init__(self, connection: DatabaseConnection, recorder: EventRecorder | None = None) -> None:
        super().__init__(connection)
        self.recorder = recorder or EventRecorder(connection, self.catalog_version)
        self._model_transition = ModelTransition()
        self._text_index_merger = TextIndexMerger(connection, self.catalog_version.next_key)
        self._pending_version = self.catalog_version
        self._changed_key_arrays: list[np.ndarray] = []
        self._changed_class_names: set[str] = set()  # whose description, fit or labelled items changed
        self._has_class_edit = False  # a user changed a class, a label or the model
        self._replaced_key_mask = np.zeros(0, bool)  # by key; allocated on first use

    def put_items(
        self,
        ids: Sequence[str],
        existing_keys: dict[str, int],
        classes: Sequence[str | None],
        rejected: Sequence[tuple[str, ...]],
        metadata: Sequence[str],
        encoded: EncodedItems,
        texts: Sequence[str | None],
        *,
        label_ranks: Sequence[int | None] | None = None,
        kept_feature_keys: Collection[int] = (),
        kept_thumbnail_keys: Collection[int] = (),
    ) -> Sequence[int]:
        """Insert or replace items, and return their keys. `existing_keys` is `read_keys_by_id(ids)`.

        A replaced item keeps its key. It loses its features and its thumbnail, unless the key is in `kept_feature_keys`
        or `kept_thumbnail_keys`. Unchanged labels keep their label order; the others become the most recent, ordered
        by `label_ranks` if given.
        """
        keys = self._allocate_keys(ids, existing_keys)
        previous_labels = self._mark_label_classes_changed(list(existing_keys.values())) if existing_keys else {}
        label_orders = [0] * len(ids)
        if any(classes) or any(rejected):
            self._changed_class_names.update(*map(list_confirmed_names, set(classes)), *set(rejected))
            for row, (key, *labels) in enumerate(zip(keys, classes, rejected, strict=True)):
                if key in previous_labels and previous_labels[key][0] == tuple(labels):
                    label_orders[row] = previous_labels[key][1]
                elif any(labels):
                    rank = label_ranks[row] if label_ranks else None
                    label_orders[row] = self._next_label_order + (rank or 0)
        if previous_labels or any(label_orders):
            new_labels = map(Annotation, classes, rejected, strict=True)
            self._record_labels(previous_labels, zip(keys, new_labels, strict=True))
        if existing_keys:
            self._check_duplicate_ids(existing_keys)
            replaced_keys = list(existing_keys.values())
            self._changed_key_arrays.append(np.array(replaced_keys, "<i8"))
            self._text_index_merger.prepare_deletion(len(replaced_keys))
            self._delete_rows("items", replaced_keys)
            self._delete_rows("features", [key for key in replaced_keys if key not in kept_feature_keys])
            self._delete_rows("thumbnails", [key for key in replaced_keys if key not in kept_thumbnail_keys])
        rejected_jsons = [_serialize_rejected(names) for names in rejected] if any(rejected) else [None] * len(ids)
        code_only_flags = encoded.code_only.astype(int).tolist()
        slots = serialize_slots(encoded)
        versions = [self.recorder.event_id] * len(ids)
        columns = keys, ids, classes, rejected_jsons, label_orders, metadata, code_only_flags, slots, texts, versions
        self._insert_items(zip(*columns, strict=True))
        return keys

    def _insert_items(self, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.insert_rows("items", _ITEM_COLUMNS.format(slot=self._active_slot_column), rows)

    def _record_labels(
        self, old_labels: dict[int, tuple[Annotation, int]], new_labels: Iterable[tuple[int, Annotation]]
    ) -> None:
        """`old_labels` is from `read_labels`, and `new_labels` pairs keys with annotations."""
        self.recorder.record_labels(
            (key, old_labels[key][0] if key in old_labels else NO_LABELS, labels) for key, labels in new_labels
        )

    def _allocate_keys(self, ids: Sequence[str], existing_keys: dict[str, int]) -> Sequence[int]:
        """Return a key for each id: the one in `existing_keys`, or else the next unused one."""
        first_key = self._pending_version.next_key
        new_keys = range(first_key, first_key + len(ids) - len(existing_keys))
        self._pending_version = self._pending_version._replace(next_key=new_keys.stop)
        if not existing_keys:
            return new_keys
        unused_keys = iter(new_keys)
        return [existing_keys[id] if id in existing_keys else next(unused_keys) for id in ids]

    @cached_property
    def _next_label_order(self) -> int:
        return 1 + self.read_latest_label_order()

    def _mark_label_classes_changed(self, keys: list[int]) -> dict[int, tuple[Annotation, int]]:
        """Mark the classes in the stored labels of `keys` as changed, and return `read_labels(keys)`."""
        labels = self.read_labels(keys)
        annotations = {annotation for annotation, _ in labels.values()}
        self._changed_class_names.update(*(annotation.get_class_names() for annotation in annotations))
        return labels

    def mark_labels_changed(self, keys: list[int]) -> None:
        """Record that the labels of `keys` have entered or left the audit, so that the classifier is out of date."""
        self._has_class_edit |= bool(self._mark_label_classes_changed(keys))

    def _check_duplicate_ids(self, existing_keys: dict[str, int]) -> None:
        """Raise InvalidInput for an id that an earlier batch of this transaction inserted or replaced."""
        if not len(self._replaced_key_mask):
            self._replaced_key_mask = np.zeros(self.catalog_version.next_key, bool)
        for id, key in existing_keys.items():
            if key >= self.catalog_version.next_key or self._replaced_key_mask[key]:
                raise make_duplicate_id_error(id)
            self._replaced_key_mask[key] = True

    def add_features(self, keys: Sequence[int], features: np.ndarray, table: str = "features") -> None:
        """Insert `features`, of shape `(len(keys), dims)`, as float32."""
        contents = split_rows(features.astype("<f4", copy=False))
        self._connection.insert_rows(table, "key, content", zip(keys, contents, strict=True))

    def add_thumbnails(self, thumbnails: dict[int, bytes]) -> None:
        self._connection.insert_rows("thumbnails", "key, content", thumbnails.items())

    def put_metadata(self, key: int, metadata: str) -> None:
        statement = "UPDATE items SET metadata = ?, version = ? WHERE key = ?"
        self._connection.execute(statement, metadata, self.recorder.event_id, key)
        self._changed_key_arrays.append(np.array([key], "<i8"))

    def put_annotations(self, annotations: dict[int, Annotation]) -> None:
        """Replace the labels of items, by key, and make them the most recent."""
        if not annotations:
            return
        self._record_labels(self._mark_label_classes_changed(list(annotations)), annotations.items())
        self._changed_class_names.update(*(annotation.get_class_names() for annotation in annotations.values()))
        label_order, version = self._next_label_order, self.recorder.event_id
        rows = ((*_serialize_labels(labels, label_order), version, key) for key, labels in annotations.items())
        self._connection.execute_many(_UPDATE_LABELS_SQL, rows)
        self._changed_key_arrays.append(np.array(list(annotations), "<i8"))
        self._has_class_edit = True

    def delete_items(self, keys: ItemKeys, erase: bool = False) -> None:
        """Move the items to `deleted_items`. With `erase`, remove them from the history instead."""
        if erase:
            key_batches = split_into_erasure_batches(np.asarray(keys).tolist())
            self.history.erase_items(key_batches, "SELECT content FROM features WHERE key IN ?")
            self.recorder.record_erasure(len(keys))
        self._text_index_merger.prepare_deletion(len(keys))
        for start in range(0, len(keys), DELETE_BATCH_SIZE):
            raise_if_cancelled()
            key_array = np.array(keys[start : start + DELETE_BATCH_SIZE], "<i8")
            self._changed_key_arrays.append(key_array)
            self.audit.record_deletions(key_array)
            batch_keys = key_array.tolist()
            labels = self._mark_label_classes_changed(batch_keys)
            if not erase:
                self.deleted_items.copy_items(batch_keys, self._active_slot_column, self.recorder.event_id)
                changes = ((key, labels[key][0] if key in labels else NO_LABELS, NO_LABELS) for key in batch_keys)
                self.recorder.record_items(ChangeKind.DELETION, changes)
            for table in ("items", "features", "new_features", "thumbnails"):
                self._delete_rows(table, batch_keys)

    def erase_deleted_items(self, ids: Sequence[str]) -> int:
        """Erase the items with these `ids` that were deleted earlier, and return their number."""
        keys = self.deleted_items.find_keys(ids)
        self.deleted_items.erase_items(keys)
        self.recorder.record_erasure(len(keys))
        return len(keys)

    def restore_items(self, items: Sequence[DeletedItem]) -> None:
        """Store `items` again under their keys. Their ids must be unused, and their slots from the current model."""
        keys, labels = [item.key for item in items], {item.labels for item in items}
        label_order, version = self._next_label_order, self.recorder.event_id
        self._insert_items(
            (key, id, *_serialize_labels(item_labels, label_order), metadata, code_only, slot, text, version)
            for key, _, id, item_labels, metadata, code_only, slot, text, _, _ in items
        )
        features = ((item.key, item.features) for item in items if item.features)
        self._connection.insert_rows("features", "key, content", features)
        self.add_thumbnails({item.key: item.thumbnail for item in items if item.thumbnail})
        self.deleted_items.delete_rows(keys)
        self.recorder.record_items(ChangeKind.RESTORATION, ((item.key, NO_LABELS, item.labels) for item in items))
        self.audit.record_deletions(np.array(keys, np.int64), sign=-1)
        self._changed_key_arrays.append(np.array(keys, "<i8"))
        self._changed_class_names.update(*(annotation.get_class_names() for annotation in labels))
        self._has_class_edit |= bool(labels - {NO_LABELS})

    def _delete_rows(self, table: str, keys: list[int]) -> None:
        self._connection.execute(f"DELETE FROM {table} WHERE key IN ?", keys)

    def put_classes(self, classes: Sequence[StoredClass]) -> None:
        self.delete_class_rows([stored_class.name for stored_class in classes])
        rows = (
            (
                name,
                None if description is None else description.to_json(),
                None if examples is None else examples.astype("<f4").tobytes(),
            )
            for name, description, examples in classes
        )
        self._connection.insert_rows("classes", "name, description, examples", rows)

    def delete_class_rows(self, names: list[str]) -> None:
        """Delete the rows of the classes `names`. A class of the model reverts to the model's definition."""
        self.recorder.capture_classes(names)
        self._connection.execute("DELETE FROM classes WHERE name IN ?", names)
        self._changed_class_names.update(names)
        self._has_class_edit = True

    def read_class_versions(self, names: list[str] | None = None) -> dict[str, int]:
        self.recorder.flush_classes()
        return super().read_class_versions(names)

    def replace_labels(self, old_name: str, new_name: str | None) -> None:
        """Change every positive and negative label `old_name` to `new_name`, or remove it if that is None."""
        keys = self.find_labeled_keys(old_name)
        old_labels, version = self.read_labels(keys), self.recorder.event_id
        new_labels = {key: labels.replace_name(old_name, new_name) for key, (labels, _) in old_labels.items()}
        self._record_labels(old_labels, new_labels.items())
        rows = ((*_serialize_labels(labels, old_labels[key][1]), version, key) for key, labels in new_labels.items())
        self._connection.execute_many(_UPDATE_LABELS_SQL, rows)
        self._changed_key_arrays.append(np.array(keys, "<i8"))
        self._changed_class_names.add(old_name)

    def merge_labels(self, source_name: str, target_name: str) -> None:
        self.replace_labels(source_name, target_name)
        self.recorder.record_name_change(ChangeKind.MERGE, source_name, None, target_name)

    def put_precision(self, precision: float | None) -> None:
        """Set the policy, or remove it if `precision` is None."""
        self.recorder.record_policy(self.audit.read_precision(), precision)
        self.audit.put_precision(precision)

    def rename_class(self, old_name: str, new_name: str) -> None:
        """Rename a class in the labels and the fits. No item may already have the label `new_name`."""
        self.replace_labels(old_name, new_name)
        self.recorder.record_name_change(ChangeKind.RENAME, old_name, None, new_name)
        self.delete_class_fits([new_name])
        self._connection.execute("UPDATE lessons SET name = ? WHERE name = ?", new_name, old_name)

    def replace_class_fits(
        self, fits: dict[str, ClassFit], source_version: CatalogVersion, labeled_keys: ItemKeys = ()
    ) -> CatalogVersion:
        """Replace all fits by `fits`, which were learned at `source_version` from the labels of `labeled_keys`.

        Returns the pending version, with its new learning counters.
        """
        self.delete_class_fits()
        rows = (
            (
                name,
                update.astype("<f4").tobytes(),
                None if components is None else components.astype("<f4").tobytes(),
                *rest,
            )
            for name, (update, components, *rest) in fits.items()
        )
        self._connection.insert_rows("lessons", "name, content, components, novelty_bias, logit_scale, stated", rows)
        self._changed_class_names.update(fits)
        self.audit.record_fit(np.asarray(labeled_keys, np.int64))
        self._pending_version = self._pending_version._replace(
            learning_version=self.catalog_version.learning_version + 1, learned_change_count=source_version.change_count
        )
        return self._pending_version

    def delete_class_fits(self, names: list[str] | None = None) -> None:
        """Delete the fits of the classes `names` (default: all)."""
        if names is None:
            names = [name for (name,) in self._connection.execute("SELECT name FROM lessons")]
            self._model_transition = self._model_transition._replace(
                has_same_embedding=False, has_discarded_fits=bool(names)
            )
        self._connection.execute("DELETE FROM lessons WHERE name IN ?", names)
        self._changed_class_names.update(names)

    def set_swap_owner(self, owner: str | None) -> None:
        """Record which model swap may write the spare slots, and discard the features that an earlier one staged."""
        self._connection.execute("UPDATE head SET swap = ?", owner)
        self._connection.execute("DELETE FROM new_features")

    def put_new_features(self, keys: Sequence[int], features: np.ndarray) -> None:
        """Stage `features`, of shape `(len(keys), dims)`, from the next model's backbone for `switch_features`."""
        self._delete_rows("new_features", list(keys))
        self.add_features(keys, features, "new_features")

    def switch_features(self) -> None:
        """Replace all stored features by the staged ones."""
        self._model_transition = self._model_transition._replace(has_same_features=False)
        self._connection.execute("DELETE FROM features")
        self._connection.execute("INSERT INTO features SELECT * FROM new_features WHERE key IN (SELECT key FROM items)")

    def fill_spare_slots(self, keys: Sequence[int], encoded: EncodedItems) -> None:
        rows = zip(serialize_slots(encoded), keys, strict=True)
        self._connection.execute_many(f"UPDATE items SET {self._spare_slot_column} = ? WHERE key = ?", rows)

    def delete_stale_data(self, erase_history: bool = False) -> None:
        """Erase the deleted items, clear the spare slots and the staged features, and truncate the change log."""
        self.deleted_items.erase_items(self.deleted_items.list_keys())
        if erase_history:
            self.history.delete_events(MAX_ID)
        column = self._spare_slot_column
        self._connection.execute(f"UPDATE items SET {column} = NULL WHERE {column} IS NOT NULL")
        self.set_swap_owner(None)
        self._truncate_change_log(self.catalog_version.number - CHANGE_LOG.entries_after_compaction)

    def switch_model(self, digest: str, model_bytes: bytes) -> None:
        """Store a new model and increment the model generation, which makes the spare slots the active ones."""
        if digest != self.catalog_version.model_digest:
            self.recorder.record_model(digest, self._model_transition)
        self._connection.execute("UPDATE model SET digest = ?, content = ?", digest, model_bytes)
        self.set_swap_owner(None)
        self._pending_version = self._pending_version._replace(
            model_generation=self.catalog_version.model_generation + 1, model_digest=digest
        )
        self._has_class_edit = True

    def put_response(self, idempotency_key: str, response: StoredResponse) -> bool:
        """Store `response`. Returns False, and stores nothing, if `idempotency_key` already has one."""
        statement = "INSERT INTO idempotency_keys VALUES (?, ?, ?, ?, ?) ON CONFLICT (key) DO NOTHING RETURNING key"
        row = idempotency_key, *response, self.catalog_version.number, int(time.time())
        return bool(self._connection.execute(statement, *row))

    def log_changes(self) -> CatalogVersion:
        """Log this transaction's changes, if it made any, as the next version. Returns the resulting version."""
        old_version = self.catalog_version
        self.recorder.save_event()
        if self.audit.has_changed:
            self._pending_version = self._pending_version._replace(audit_version=old_version.audit_version + 1)
        has_changes = self._changed_key_arrays or self._changed_class_names or self.recorder.has_changes
        if self._pending_version == old_version and not has_changes:
            return old_version
        changed_key_count = sum(map(len, self._changed_key_arrays))
        inserted_count = self._pending_version.next_key - old_version.next_key
        self._text_index_merger.merge_if_due(inserted_count)
        change_count = changed_key_count + inserted_count + (CLASS_CHANGE_WEIGHT if self._has_class_edit else 0)
        new_version = self._pending_version._replace(
            number=old_version.number + 1,
            version_id=uuid.uuid4().hex,
            change_count=old_version.change_count + change_count,
        )
        assignments = ", ".join(f"{column} = ?" for column in VERSION_COLUMNS)
        self._connection.execute(f"UPDATE head SET {assignments}", *new_version)
        key_bytes = None
        if changed_key_count <= CHANGE_LOG.max_keys_per_entry:
            key_bytes = b"".join(keys.tobytes() for keys in self._changed_key_arrays)
        self._connection.execute(
            "INSERT INTO changes VALUES (?, ?, ?, ?)",
            new_version.number,
            new_version.version_id,
            key_bytes,
            orjson.dumps(sorted(self._changed_class_names)).decode(),
        )
        if new_version.number % CHANGE_LOG.truncation_interval == 0:
            self._truncate_change_log(new_version.number - CHANGE_LOG.max_entries)
        return new_version

    def _truncate_change_log(self, first_kept_version: int) -> None:
        """Delete the log entries before `first_kept_version`, and the expired idempotency keys and history."""
        history = self.history
        expired_keys = self.deleted_items.list_keys(history.find_retention_boundary(RETENTION.deleted_item_days))
        self.deleted_items.erase_items(expired_keys)
        history.delete_events(history.find_retention_boundary(RETENTION.event_days))
        self._connection.execute("DELETE FROM changes WHERE version < ?", first_kept_version)
        self._connection.execute(
            "DELETE FROM idempotency_keys WHERE version < ? OR created < ?",
            self.catalog_version.number - CHANGE_LOG.max_entries,
            int(time.time()) - IDEMPOTENCY_KEY_TTL_SECONDS,
        )
