"""Records the changes of one write transaction as one event of the history."""

import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import Any

import orjson

from zerobit_service.runtime.actor import get_actor_context
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.history_tables import (
    EVENT_COLUMNS,
    RETENTION,
    ChangeKind,
    ModelTransition,
    parse_labels,
    serialize_labels,
)
from zerobit_service.store.rows import INITIAL_VERSION, Annotation, CatalogVersion

MAX_SUMMARY_CLASSES = 100  # names in an event's summary
COUNT_FIELD_BY_KIND = {
    ChangeKind.LABELS: "labeled",
    ChangeKind.DELETION: "deleted",
    ChangeKind.RESTORATION: "restored",
}


class EventRecorder:
    """`event_id` is also the new version of each item and class that the transaction writes.

    A revert sets `reverted_id`.
    """

    def __init__(self, connection: DatabaseConnection, version: CatalogVersion) -> None:
        self.event_id = INITIAL_VERSION + version.number + 1
        self.reverted_id: int | None = None
        self._connection = connection
        self._model_digest = version.model_digest
        self._change_count = 0
        self._item_counts = Counter[str]()  # by the field of the summary
        self._details: dict[str, Any] = {}  # the summary's other fields
        self._changed_class_names: set[str] = set()
        self._indexed_class_names: set[str] = set()  # that have a row in this event
        self._captured_class_rows: dict[str, tuple[str | None, bytes | None]] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._change_count or self._item_counts.total())

    @cached_property
    def _change_start(self) -> int:
        rows = self._connection.execute("SELECT change_stop FROM events ORDER BY id DESC LIMIT 1")
        return rows[0][0] if rows else 0

    def _insert_changes(self, kind: ChangeKind, columns: str, rows: Sequence[Sequence[Any]]) -> None:
        if not rows:
            return
        change_ids, event_id, kind_value = count(self._change_start + self._change_count), self.event_id, int(kind)
        full_rows = ((next(change_ids), event_id, kind_value, *row) for row in rows)
        self._connection.insert_rows("event_changes", f"id, event, kind, {columns}", full_rows)
        self._change_count += len(rows)
        if kind in COUNT_FIELD_BY_KIND:
            self._item_counts[COUNT_FIELD_BY_KIND[kind]] += len(rows)

    def record_labels(self, changes: Iterable[tuple[int, Annotation, Annotation]]) -> None:
        """`changes` has each item's key, old labels and new labels. Those that are equal are ignored."""
        self.record_items(ChangeKind.LABELS, (change for change in changes if change[1] != change[2]))

    def record_items(self, kind: ChangeKind, changes: Iterable[tuple[int, Annotation, Annotation]]) -> None:
        """`changes` is as for `record_labels`. An item has NO_LABELS while it is deleted."""
        rows = [(key, serialize_labels(old), serialize_labels(new)) for key, old, new in changes]
        self._insert_changes(kind, "key, old_value, new_value", rows)
        values = {row[1] for row in rows} | {row[2] for row in rows}
        names = {name for value in values for name in parse_labels(value).get_class_names()}
        self._insert_changes(ChangeKind.CLASS_REFERENCE, "name", list(zip(sorted(names - self._indexed_class_names))))
        self._indexed_class_names |= names

    def record_erasure(self, item_count: int) -> None:
        self._item_counts["erased"] += item_count

    def record_name_change(self, kind: ChangeKind, name: str, old_target: str | None, new_target: str | None) -> None:
        """Record that the class `name` was renamed to or merged into `new_target`, or split from `old_target`."""
        self._insert_changes(kind, "name, old_value, new_value", [(name, old_target, new_target)])
        if new_target is not None:
            self._details["renamed" if kind == ChangeKind.RENAME else "merged"] = {"before": name, "after": new_target}

    def record_policy(self, old_precision: float | None, new_precision: float | None) -> None:
        if old_precision != new_precision:
            row = [orjson.dumps(precision).decode() for precision in (old_precision, new_precision)]
            self._insert_changes(ChangeKind.POLICY, "old_value, new_value", [row])
            self._details["policy"] = {"before": old_precision, "after": new_precision}

    def record_model(self, new_digest: str, transition: ModelTransition) -> None:
        """Keep the stored model, which is about to be replaced, and drop those beyond the retention."""
        row = self._model_digest, new_digest, orjson.dumps(tuple(transition))
        self._insert_changes(ChangeKind.MODEL, "old_value, new_value, content", [row])
        self._details["model"] = {"before": self._model_digest, "after": new_digest}
        execute = self._connection.execute
        execute("DELETE FROM previous_models WHERE digest IN ?", [self._model_digest, new_digest])
        execute(f"INSERT INTO previous_models SELECT digest, {self.event_id}, content FROM model")
        latest_events = f"SELECT event FROM previous_models ORDER BY event DESC LIMIT {RETENTION.model_count}"
        execute(f"DELETE FROM previous_models WHERE event NOT IN ({latest_events})")

    def _read_class_rows(self, names: Collection[str]) -> dict[str, tuple[str | None, bytes | None]]:
        """Return each class's description, which is "null" for a tombstone and None without a row, and examples."""
        query = "SELECT name, coalesce(description, 'null'), examples FROM classes WHERE name IN ?"
        rows = self._connection.execute(query, list(names)) if names else []
        return dict.fromkeys(names, (None, None)) | {name: (value, examples) for name, value, examples in rows}

    def capture_classes(self, names: Iterable[str]) -> None:
        """Remember the rows of the classes `names`, which are about to be written."""
        self._captured_class_rows |= self._read_class_rows(set(names) - self._captured_class_rows.keys())

    def flush_classes(self) -> None:
        """Record the captured classes whose rows have changed, and give them the new version."""
        old_rows, self._captured_class_rows = self._captured_class_rows, {}
        if names := sorted(name for name, row in self._read_class_rows(old_rows).items() if row != old_rows[name]):
            self._insert_changes(ChangeKind.CLASS, "name, old_value, content", [(n, *old_rows[n]) for n in names])
            self._connection.execute("DELETE FROM class_versions WHERE name IN ?", names)
            self._connection.insert_rows("class_versions", "name, version", ((name, self.event_id) for name in names))
            self._changed_class_names.update(names)
            self._indexed_class_names.update(names)

    def resolve_event_id(self) -> int | None:
        """Return `event_id`, or None if the transaction has so far changed nothing that the history records."""
        self.flush_classes()
        return self.event_id if self.has_changes else None

    def save_event(self) -> None:
        """Store the event, if there were changes. A later call in the same transaction updates it."""
        if self.resolve_event_id() is None:
            return
        summary = {**+self._item_counts, **self._details}
        if self._changed_class_names:
            summary["classes"] = sorted(self._changed_class_names)[:MAX_SUMMARY_CLASSES]
        actor = get_actor_context()
        self._connection.execute(
            f"INSERT INTO events ({EVENT_COLUMNS}) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET reverts = excluded.reverts, change_stop = excluded.change_stop, summary = excluded.summary",
            self.event_id,
            time.time(),
            actor.name,
            int(actor.is_automatic),
            actor.operation or "unknown",
            self.reverted_id,
            self._model_digest,
            self._change_start,
            self._change_start + self._change_count,
            orjson.dumps(summary).decode(),
        )
