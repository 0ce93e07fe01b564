"""Reads and expires a catalog's history, an undo log of events. `migrations` documents the columns."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import orjson
import xxhash

from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.rows import NO_LABELS, Annotation


@dataclass(frozen=True)
class RetentionConfig:
    """How long changes can be reverted. The values are documented in docs/history.md."""

    event_days: float = 365
    deleted_item_days: float = 30
    model_count: int = 5  # replaced models


RETENTION = RetentionConfig()
CHANGE_BATCH_SIZE = 20_000  # rows per query; bounds memory
SECONDS_PER_DAY = 24 * 3_600
MAX_ID = 2**63 - 1


class ChangeKind(IntEnum):
    """What a `Change` holds. The values are stored."""

    LABELS = 0  # of the item `key`. Both values are from `serialize_labels`
    DELETION = 1  # of the item `key`. `old_value` is its labels
    RESTORATION = 2  # of the item `key`. `new_value` is its labels
    CLASS = 3  # the old row of the class `name`, with its examples in `content`; `old_value` is null without a row
    RENAME = 4  # of the class `name` to `new_value`
    MERGE = 5  # of the class `name` into `new_value`, or, in a revert, out of `old_value`
    POLICY = 6  # the precisions, as JSON
    MODEL = 7  # the digests. `content` is a JSON array of `ModelTransition`
    CLASS_REFERENCE = 8  # the event affected labels of the class `name`. It only serves listing by class


class Change(NamedTuple):
    """A row of `event_changes`."""

    event_id: int
    kind: int
    key: int  # None unless `kind` has an item
    name: str  # None unless `kind` has a class
    old_value: str | None
    new_value: str | None
    content: bytes | None


class StoredEvent(NamedTuple):
    """A row of `events`."""

    id: int
    time: float
    actor: str | None
    is_automatic: bool
    operation: str
    reverted_id: int | None  # of the event that this one reverts
    model_digest: str  # before the event
    change_start: int  # its changes have the ids in `[change_start, change_stop)`
    change_stop: int
    summary: dict[str, Any]


class ModelTransition(NamedTuple):
    """What a model swap kept."""

    has_same_features: bool = True
    has_same_embedding: bool = True
    has_discarded_fits: bool = False


EVENT_COLUMNS = "id, created, actor, automatic, operation, reverts, digest, change_start, change_stop, summary"
CHANGE_COLUMNS = "event, kind, key, name, old_value, new_value, content"


@lru_cache(4_096)
def serialize_labels(labels: Annotation) -> str | None:
    """Return a JSON array of the confirmed class and then the rejected ones, or None for an unlabelled item."""
    return None if labels == NO_LABELS else orjson.dumps([labels[0], *labels[1]]).decode()


@lru_cache(4_096)
def parse_labels(value: str | None) -> Annotation:
    confirmed, *rejected = orjson.loads(value or "[null]")
    return Annotation(confirmed, tuple(rejected))


def parse_transition(change: Change) -> ModelTransition:
    return ModelTransition(*orjson.loads(change.content or b"[]"))


class HistoryTables:
    """Works within the transaction of `connection`."""

    def __init__(self, connection: DatabaseConnection) -> None:
        self._connection = connection

    def _select_events(self, clauses: str, *values: Any) -> list[StoredEvent]:
        rows = self._connection.execute(f"SELECT {EVENT_COLUMNS} FROM events {clauses}", *values)
        return [
            event._replace(is_automatic=bool(event.is_automatic), summary=orjson.loads(row[-1]))
            for event, row in zip(map(StoredEvent._make, rows), rows, strict=True)
        ]

    def _select_changes(self, clauses: str, *values: Any) -> list[Change]:
        rows = self._connection.execute(f"SELECT {CHANGE_COLUMNS} FROM event_changes {clauses}", *values)
        return list(map(Change._make, rows))

    def read_events(self, ids: Iterable[int]) -> dict[int, StoredEvent]:
        return {event.id: event for event in self._select_events("WHERE id IN ?", list(ids))}

    def list_events(
        self, stop_id: int, limit: int, keys: Sequence[int] | None = None, class_name: str | None = None
    ) -> list[StoredEvent]:
        """Return the last `limit` events before `stop_id` that affected one of `keys` and `class_name`, if given."""
        values: list[Any]
        if keys is not None:
            source, values = "event_changes AS outer_changes WHERE key IN ? AND event < ?", [list(keys), stop_id]
            if class_name is not None:
                source += " AND EXISTS (SELECT 1 FROM event_changes WHERE name = ? AND event = outer_changes.event)"
                values.append(class_name)
        elif class_name is not None:
            source, values = "event_changes WHERE name = ? AND event < ?", [class_name, stop_id]
        else:
            return self._select_events(f"WHERE id < ? ORDER BY id DESC LIMIT {limit}", stop_id)
        id_query = f"SELECT DISTINCT event FROM {source} ORDER BY event DESC LIMIT {limit}"
        return self._select_events(f"WHERE id IN ({id_query}) ORDER BY id DESC", *values)

    def find_reverts(self, ids: Iterable[int]) -> dict[int, int]:
        """Return the id of the latest revert of each event among `ids` that has one."""
        query = "SELECT reverts, max(id) FROM events WHERE reverts IS NOT NULL AND reverts IN ? GROUP BY reverts"
        return dict(self._connection.execute(query, list(ids)))

    def list_first_item_changes(self, event: StoredEvent, limit: int) -> list[Change]:
        clauses = f"WHERE id >= ? AND id < ? AND kind <= {ChangeKind.RESTORATION} ORDER BY id LIMIT {limit}"
        return self._select_changes(clauses, event.change_start, event.change_stop)

    def iter_item_change_batches(self, event: StoredEvent) -> Iterator[list[Change]]:
        """Yield the event's changes to items, the last batch first. Each batch is in the order of the changes."""
        clauses = f"WHERE id >= ? AND id < ? AND kind <= {ChangeKind.RESTORATION} ORDER BY id"
        for start in reversed(range(event.change_start, event.change_stop, CHANGE_BATCH_SIZE)):
            raise_if_cancelled()
            if changes := self._select_changes(clauses, start, min(start + CHANGE_BATCH_SIZE, event.change_stop)):
                yield changes

    def read_item_changes(self, keys: Sequence[int], event_ids: range = range(MAX_ID)) -> list[Change]:
        """Return the changes to the items `keys` by the events `event_ids`, oldest first."""
        clauses = "WHERE key IN ? AND event >= ? AND event < ? ORDER BY id"
        return self._select_changes(clauses, list(keys), event_ids.start, event_ids.stop)

    def read_catalog_changes(self, kinds: Iterable[ChangeKind], event_ids: range) -> list[Change]:
        """Return the changes of `kinds`, which are not those of items, by the events `event_ids`, oldest first."""
        clauses = "WHERE key IS NULL AND kind IN ? AND event >= ? AND event < ? ORDER BY id"
        return self._select_changes(clauses, list(map(int, kinds)), event_ids.start, event_ids.stop)

    def list_class_event_ids(self, name: str, event_ids: range) -> list[int]:
        """Return those of `event_ids` that changed the row of the class `name`, ascending."""
        query = f"SELECT DISTINCT event FROM event_changes WHERE name = ? AND kind = {ChangeKind.CLASS}"
        rows = self._connection.execute(f"{query} AND event >= ? AND event < ?", name, event_ids.start, event_ids.stop)
        return sorted(event_id for (event_id,) in rows)

    def read_previous_model_bytes(self, digest: str) -> bytes | None:
        rows = self._connection.execute("SELECT content FROM previous_models WHERE digest = ?", digest)
        return rows[0][0] if rows else None

    def find_retention_boundary(self, days: float) -> int:
        """Return the id of the oldest event of the last `days` days, or MAX_ID."""
        query = "SELECT id FROM events WHERE created >= ? ORDER BY created LIMIT 1"
        rows = self._connection.execute(query, time.time() - days * SECONDS_PER_DAY)
        return rows[0][0] if rows else MAX_ID

    def delete_events(self, stop_id: int) -> None:
        """Delete the events before `stop_id`, with their changes and the models that they replaced."""
        for event in self._select_events("WHERE id < ? ORDER BY id DESC LIMIT 1", stop_id):
            self._connection.execute("DELETE FROM event_changes WHERE id < ?", event.change_stop)
            self._connection.execute("DELETE FROM previous_models WHERE event < ?", stop_id)
            self._connection.execute("DELETE FROM events WHERE id < ?", stop_id)

    def erase_items(self, key_batches: Sequence[list[int]], feature_query: str) -> None:
        """Delete the items' changes, and remove their features from the examples of earlier class rows.

        `feature_query` selects the feature vectors of a batch of keys.
        """
        for keys in key_batches:
            raise_if_cancelled()
            self._connection.execute("DELETE FROM event_changes WHERE key IN ?", keys)
        condition = f"key IS NULL AND kind = {ChangeKind.CLASS} AND content IS NOT NULL"
        change_ids = self._connection.execute(f"SELECT id FROM event_changes WHERE {condition}") if key_batches else []
        hashes_by_size: dict[int, set[int]] = {}  # by bytes per vector, which a model swap can change
        for keys in key_batches if change_ids else ():
            for (vector,) in self._connection.execute(feature_query, keys):
                hashes_by_size.setdefault(len(vector), set()).add(xxhash.xxh3_64_intdigest(vector))
        for size, hashes in hashes_by_size.items():
            for (change_id,) in change_ids:
                examples = self._connection.execute("SELECT content FROM event_changes WHERE id = ?", change_id)[0][0]
                vectors = (examples[start : start + size] for start in range(0, len(examples), size))
                kept = b"".join(vector for vector in vectors if xxhash.xxh3_64_intdigest(vector) not in hashes)
                if kept != examples:
                    self._connection.execute("UPDATE event_changes SET content = ? WHERE id = ?", kept, change_id)
