"""Keeps deleted items until they are restored or erased. `migrations` documents the columns."""

from collections.abc import Sequence
from itertools import batched
from typing import NamedTuple

import orjson

from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.history_tables import MAX_ID, HistoryTables
from zerobit_service.store.rows import Annotation

ERASURE_BATCH_SIZE = 4_096  # keys per statement; bounds the memory of their features


class DeletedItem(NamedTuple):
    key: int
    event_id: int  # of the deletion
    id: str
    labels: Annotation
    metadata: str  # JSON
    code_only: int
    slot: bytes  # the code and the quantized embedding, from the model at the time of the deletion
    text: str | None
    features: bytes | None
    thumbnail: bytes | None


def split_into_erasure_batches(keys: Sequence[int]) -> list[list[int]]:
    return list(map(list, batched(keys, ERASURE_BATCH_SIZE, strict=False)))


class DeletedItems:
    """Works within the transaction of `connection`."""

    def __init__(self, connection: DatabaseConnection) -> None:
        self._connection = connection

    def copy_items(self, keys: list[int], slot_column: str, event_id: int) -> None:
        """Copy the stored items `keys`, which the event is about to delete."""
        self._connection.execute(
            f"INSERT INTO deleted_items SELECT items.key, {event_id}, id, class, rejected, metadata, code_only, "
            f"{slot_column}, text, features.content, thumbnails.content FROM items "
            "LEFT JOIN features ON features.key = items.key LEFT JOIN thumbnails ON thumbnails.key = items.key "
            "WHERE items.key IN ?",
            keys,
        )

    def read_items(self, keys: Sequence[int]) -> list[DeletedItem]:
        rows = self._connection.execute("SELECT * FROM deleted_items WHERE key IN ? ORDER BY key", list(keys))
        return [
            DeletedItem(key, event_id, id, Annotation(confirmed, tuple(orjson.loads(rejected_json or "[]"))), *rest)
            for key, event_id, id, confirmed, rejected_json, *rest in rows
        ]

    def find_keys(self, ids: Sequence[str]) -> list[int]:
        """An id has several keys if it was stored and deleted repeatedly."""
        return [key for (key,) in self._connection.execute("SELECT key FROM deleted_items WHERE id IN ?", list(ids))]

    def list_keys(self, stop_event_id: int = MAX_ID) -> list[int]:
        """Return the keys of the items that were deleted before the event `stop_event_id`."""
        query = "SELECT key FROM deleted_items WHERE event < ?"
        return [key for (key,) in self._connection.execute(query, stop_event_id)]

    def delete_rows(self, keys: list[int]) -> None:
        self._connection.execute("DELETE FROM deleted_items WHERE key IN ?", keys)

    def erase_items(self, keys: Sequence[int]) -> None:
        """Remove the deleted items `keys`, and all that the history has of them."""
        key_batches = split_into_erasure_batches(keys)
        feature_query = "SELECT features FROM deleted_items WHERE key IN ? AND features IS NOT NULL"
        HistoryTables(self._connection).erase_items(key_batches, feature_query)
        for batch in key_batches:
            self.delete_rows(batch)
