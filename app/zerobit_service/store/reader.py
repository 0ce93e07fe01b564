"""Queries a catalog's tables, in SQL that runs on both SQLite and PostgreSQL. `migrations` documents the columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np
import orjson

from zerobit.classifier.prototypes import MAX_ONLINE_LABELS
from zerobit_service.contract.label_sets import list_confirmed_names
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.store.audit_tables import NOT_AUDITED_SQL, AuditTables
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.deleted_items import DeletedItems
from zerobit_service.store.history_tables import HistoryTables
from zerobit_service.store.rows import (
    VERSION_COLUMNS,
    Annotation,
    CatalogVersion,
    ChangeSet,
    ClassDescription,
    ClassFeedback,
    ClassFit,
    EncodedItems,
    ReencodingSources,
    StoredClass,
    StoredFeatures,
    StoredItems,
    StoredResponse,
    hash_text,
    join_rows,
    split_by_byte_size,
)

READ_BATCH_SIZE = 4_096  # rows per query, so that a batch holds the GIL for only a few milliseconds
# Only this many of the most recently labelled items with a negative label correct classes before a fit.
# Bounds the work; not tuned.
MAX_REJECTED_ITEMS = 5_000

ItemKeys = Sequence[int] | np.ndarray


class CatalogReader:
    """Reads a catalog within the transaction of `connection`.

    An item has two slot columns for its code and quantized embedding. The parity of the model generation selects the
    active one, and a model swap fills the spare one.
    """

    def __init__(self, connection: DatabaseConnection) -> None:
        self._connection = connection
        self.audit = AuditTables(connection)
        self.history = HistoryTables(connection)
        self.deleted_items = DeletedItems(connection)
        self.catalog_version = CatalogVersion(*connection.execute(f"SELECT {', '.join(VERSION_COLUMNS)} FROM head")[0])
        generation = self.catalog_version.model_generation
        self._active_slot_column = f"slot_{generation % 2}"
        self._spare_slot_column = f"slot_{(generation + 1) % 2}"

    def read_model_bytes(self) -> bytes:
        return self._connection.execute("SELECT content FROM model")[0][0]

    def read_swap_owner(self) -> str | None:
        """Return the token of the model swap that may write the spare slots, if any."""
        return self._connection.execute("SELECT swap FROM head")[0][0]

    def read_classes(self, names: list[str] | None = None) -> list[StoredClass]:
        """Return the stored classes among `names` (default: all), sorted by name."""
        query = "SELECT name, description, examples FROM classes"
        if names is None:
            rows = self._connection.execute(query)
        else:
            rows = self._connection.execute(f"{query} WHERE name IN ?", names)
        return [
            StoredClass(
                name,
                None if description is None else ClassDescription.from_json(description),
                np.frombuffer(examples, "<f4") if examples else None,
            )
            for name, description, examples in sorted(rows)
        ]

    def read_class(self, name: str, default_description: ClassDescription | None = None) -> StoredClass:
        """Return the stored class `name`, or one with `default_description` if it has no row."""
        return next(iter(self.read_classes([name])), StoredClass(name, default_description))

    def read_class_versions(self, names: list[str] | None = None) -> dict[str, int]:
        """Return the versions of those of the classes `names` (default: all) that have ever changed."""
        query = "SELECT name, version FROM class_versions"
        if names is None:
            return dict(self._connection.execute(query))
        return dict(self._connection.execute(f"{query} WHERE name IN ?", names))

    def read_changes(self, since: CatalogVersion) -> ChangeSet | None:
        """Return the changes after `since`, or None if the change log cannot be replayed from that version."""
        entries = self._connection.execute(
            "SELECT stamp, keys, classes FROM changes WHERE version >= ? ORDER BY version", since.number
        )
        if (
            not entries
            or entries[0][0] != since.version_id
            or since.model_generation != self.catalog_version.model_generation
        ):
            return None
        new_entries = entries[1:]
        if any(key_bytes is None for _, key_bytes, _ in new_entries):  # a write changed too many items to log
            return None
        keys = np.frombuffer(b"".join(key_bytes for _, key_bytes, _ in new_entries), "<i8")
        class_names = {name for _, _, names_json in new_entries for name in orjson.loads(names_json)}
        return ChangeSet(np.unique(keys[keys < since.next_key]), sorted(class_names))

    def iter_item_batches(
        self,
        bits: int,
        *,
        keys: ItemKeys = (),
        start: int = 0,
        stop: int | None = None,
        swap_sources: ReencodingSources | None = None,
        shard: tuple[int, int] = (0, 1),
    ) -> Iterator[StoredItems]:
        """Yield the items with the sorted `keys`, then those with keys in `[start, stop)`.

        `shard` is `(index, count)`, and selects the keys with `key % count == index`. With `swap_sources`, the spare
        slot is read, for the items that have one of those sources.
        """
        shard_index, shard_count = shard
        query = f"{self._build_item_query(swap_sources)} AND key % {shard_count} = {shard_index}"
        stop = self.catalog_version.next_key if stop is None else stop
        for batch_start in range(0, len(keys), READ_BATCH_SIZE):
            raise_if_cancelled()
            batch_keys = np.asarray(keys[batch_start : batch_start + READ_BATCH_SIZE]).tolist()
            if rows := self._connection.execute(f"{query} AND key IN ? ORDER BY key", batch_keys):
                yield _parse_item_rows(rows, bits)
        range_query = f"{query} AND key >= ? AND key < ? ORDER BY key LIMIT {READ_BATCH_SIZE}"
        while start < stop and (rows := self._connection.execute(range_query, start, stop)):
            raise_if_cancelled()
            yield _parse_item_rows(rows, bits)
            start = rows[-1][0] + 1

    def read_items_by_id(self, ids: Sequence[str], bits: int) -> StoredItems:
        """Return the items with these `ids`, in key order. Unknown ids are ignored."""
        rows = self._connection.execute(f"{self._build_item_query()} AND id IN ? ORDER BY key", list(ids))
        return _parse_item_rows(rows, bits)

    def _build_item_query(self, swap_sources: ReencodingSources | None = None) -> str:
        slot_column = self._spare_slot_column if swap_sources else self._active_slot_column
        columns = f"key, id, class, rejected, metadata, code_only, {slot_column}, text, version"
        query = f"SELECT {columns} FROM items WHERE {slot_column} IS NOT NULL"
        # A code-only item can replace one whose features a swap has already read. Its spare slot is then stale.
        return f"{query} AND {_build_source_condition(swap_sources)}" if swap_sources else query

    def read_class_fits(self, names: list[str] | None = None) -> dict[str, ClassFit]:
        """Return the stored fits of the classes `names` (default: all), by name."""
        query = "SELECT name, content, components, novelty_bias, logit_scale, stated FROM lessons"
        if names is None:
            rows = self._connection.execute(query)
        else:
            rows = self._connection.execute(f"{query} WHERE name IN ?", names)
        return {
            name: ClassFit(
                np.frombuffer(update, "<f4"), np.frombuffer(components, "<f4") if components else None, *rest
            )
            for name, update, components, *rest in rows
        }

    def read_class_feedback(
        self,
        bits: int,
        fits: dict[str, ClassFit],
        names: list[str] | None = None,
        swap_sources: ReencodingSources | None = None,
    ) -> ClassFeedback:
        """Return `fits` with the labels of the classes `names` (default: all) that are more recent than their fits.

        A class gets at most MAX_ONLINE_LABELS confirmed items, and as many rejected ones: the most recently labelled,
        and within one write those with the lowest keys. Audited items are left out.
        """
        fitted_orders = defaultdict(lambda: -1, {name: fit.label_order for name, fit in fits.items()})
        confirmed_by_key = self._read_unfitted_confirmations(names, fitted_orders)
        rejected_by_key = self._read_unfitted_rejections(names, fitted_orders)
        keys = sorted(confirmed_by_key.keys() | rejected_by_key.keys())
        batches = [
            items._replace(
                classes=[confirmed_by_key.get(key) for key in items.keys],
                rejected=[rejected_by_key.get(key, ()) for key in items.keys],
            )
            for items in self.iter_item_batches(bits, keys=keys, stop=0, swap_sources=swap_sources)
        ]
        return ClassFeedback(fits, batches)

    def _read_unfitted_confirmations(self, names: list[str] | None, fitted_orders: dict[str, int]) -> dict[int, str]:
        if names is None:
            rows = self._connection.execute("SELECT DISTINCT class FROM items WHERE class IS NOT NULL")
            names = [name for (name,) in rows]
        query = (
            f"SELECT key FROM items WHERE class = ? AND stated > ? AND {NOT_AUDITED_SQL} "
            f"ORDER BY stated DESC, key LIMIT {MAX_ONLINE_LABELS}"
        )
        return {key: name for name in names for (key,) in self._connection.execute(query, name, fitted_orders[name])}

    def _read_unfitted_rejections(
        self, names: list[str] | None, fitted_orders: dict[str, int]
    ) -> dict[int, tuple[str, ...]]:
        requested_names = None if names is None else set(names)
        query = f"SELECT key, rejected, stated FROM items WHERE rejected IS NOT NULL AND {NOT_AUDITED_SQL}"
        query += f" ORDER BY stated DESC, key LIMIT {MAX_REJECTED_ITEMS}"
        counts, names_by_key = Counter[str](), defaultdict[int, tuple[str, ...]](tuple)
        for key, rejected_json, label_order in self._connection.execute(query):
            for name in orjson.loads(rejected_json):
                is_requested = requested_names is None or name in requested_names
                if is_requested and label_order > fitted_orders[name] and counts[name] < MAX_ONLINE_LABELS:
                    counts[name] += 1
                    names_by_key[key] += (name,)
        return names_by_key

    def list_labeled_keys(self) -> np.ndarray:
        """Return the sorted int64 keys of the items outside the audit that have a positive or a negative label."""
        query = f"SELECT key FROM items WHERE {{}} IS NOT NULL AND {NOT_AUDITED_SQL}"
        keys = [key for column in ("class", "rejected") for (key,) in self._connection.execute(query.format(column))]
        return np.unique(np.array(keys, np.int64))

    def list_recently_labeled_keys(self, limit: int) -> list[int]:
        """Return the keys of up to `limit` labelled items, most recently labelled first."""
        query = f"SELECT key FROM items WHERE stated > 0 ORDER BY stated DESC, key LIMIT {limit}"
        return [key for (key,) in self._connection.execute(query)]

    def read_latest_label_order(self) -> int:
        """Return the highest label order so far. A fit remembers it, even if that label has been removed since."""
        queries = "SELECT max(stated) FROM items WHERE stated > 0", "SELECT max(stated) FROM lessons"
        return max(0, *(self._connection.execute(query)[0][0] or 0 for query in queries))

    def read_labels(self, keys: ItemKeys) -> dict[int, tuple[Annotation, int]]:
        """Return the annotation and the label order of each labelled item among `keys`, by key."""
        rows = self._connection.execute(
            "SELECT key, class, rejected, stated FROM items WHERE key IN ? AND coalesce(class, rejected) IS NOT NULL",
            np.asarray(keys, np.int64).tolist(),
        )
        return {
            key: (Annotation(confirmed, tuple(orjson.loads(rejected_json or "[]"))), label_order)
            for key, confirmed, rejected_json, label_order in rows
        }

    def list_label_orders(self) -> list[int]:
        """Return the distinct positive values of the label order, ascending."""
        query = "SELECT DISTINCT stated FROM items WHERE stated > 0 ORDER BY stated"
        return [label_order for (label_order,) in self._connection.execute(query)]

    def find_labeled_keys(self, name: str) -> list[int]:
        """Return the keys of the items that have the class `name` as a positive or a negative label."""
        # LIKE only narrows down the candidates: it matches substrings, and in SQLite ignores case.
        query = "SELECT key, {0} FROM items WHERE {0} IS NOT NULL AND {0} LIKE ? ESCAPE '!'"
        confirmations = self._connection.execute(query.format("class"), _build_substring_pattern(name))
        rejections = self._connection.execute(
            query.format("rejected"), _build_substring_pattern(orjson.dumps(name).decode())
        )
        confirmed_keys = [key for key, value in confirmations if name in list_confirmed_names(value)]
        return confirmed_keys + [key for key, rejected_json in rejections if name in orjson.loads(rejected_json)]

    def read_example_texts(self, description: ClassDescription) -> list[str]:
        """Return the texts of a class's examples, except those whose item was deleted or now has another text."""
        references = description.example_items or ()
        texts = self.read_texts([key for key, _ in references])
        item_texts = [
            texts[key] for key, text_hash in references if key in texts and hash_text(texts[key]) == text_hash
        ]
        return [*(description.example_texts or ()), *item_texts]

    def read_features(self, keys: ItemKeys) -> StoredFeatures:
        """Return the features of the items among `keys` that have any, in key order."""
        rows = self._read_blobs("features", keys)
        return StoredFeatures([key for key, _ in rows], join_rows([content for _, content in rows], "<f4"))

    def read_texts(self, keys: ItemKeys) -> dict[int, str]:
        query = "SELECT key, text FROM items WHERE key IN ? AND text IS NOT NULL ORDER BY key"
        return dict(self._connection.execute(query, np.asarray(keys, np.int64).tolist()))

    def read_thumbnails(self, keys: ItemKeys) -> dict[int, bytes]:
        return dict(self._read_blobs("thumbnails", keys))

    def _read_blobs(self, table: str, keys: ItemKeys) -> list[tuple[int, bytes]]:
        query = f"SELECT key, content FROM {table} WHERE key IN ? ORDER BY key"
        return self._connection.execute(query, np.asarray(keys, np.int64).tolist())

    def split_items_by_size(self, items: StoredItems, dims: int) -> Iterator[StoredItems]:
        """Split `items` into batches whose float32 features and thumbnails total about MAX_BATCH_BYTES at most."""
        query = "SELECT key, length(content) FROM thumbnails WHERE key >= ? AND key <= ?"
        thumbnail_sizes = dict(self._connection.execute(query, items.keys[0], items.keys[-1]))
        row_sizes = [4 * dims + thumbnail_sizes.get(key, 0) for key in items.keys]
        return map(items.slice_rows, split_by_byte_size(row_sizes))

    def read_keys_by_id(self, ids: Sequence[str]) -> dict[str, int]:
        return dict(self._connection.execute("SELECT id, key FROM items WHERE id IN ?", list(ids)))

    def read_versions_by_id(self, ids: Sequence[str]) -> dict[str, int]:
        return dict(self._connection.execute("SELECT id, version FROM items WHERE id IN ?", list(ids)))

    def read_versions(self, keys: Sequence[int]) -> dict[int, int]:
        return dict(self._connection.execute("SELECT key, version FROM items WHERE key IN ?", list(keys)))

    def read_ids(self, keys: Sequence[int]) -> dict[int, str]:
        """Return the ids of the stored or deleted items among `keys`."""
        query = "SELECT key, id FROM items WHERE key IN ? UNION ALL SELECT key, id FROM deleted_items WHERE key IN ?"
        return dict(self._connection.execute(query, list(keys), list(keys)))

    def read_confirmed_classes(self) -> dict[int, str]:
        """Return the confirmed class of every item that has one, by key."""
        return dict(self._connection.execute("SELECT key, class FROM items WHERE class IS NOT NULL ORDER BY key"))

    def find_keys_without_sources(self, sources: ReencodingSources) -> list[int]:
        """Return the keys of the items that cannot be re-encoded from `sources`."""
        query = f"SELECT key FROM items WHERE NOT {_build_source_condition(sources)} ORDER BY key"
        return [key for (key,) in self._connection.execute(query)]

    def has_orphans(self) -> bool:
        """Return whether any row of features or thumbnails references no item."""
        query = "SELECT key FROM {} WHERE key NOT IN (SELECT key FROM items) LIMIT 1"
        return any(self._connection.execute(query.format(table)) for table in ("features", "thumbnails"))

    def count_items(self, start: int = 0, stop: int = 2**63 - 1) -> int:
        """Return the number of items with keys in `[start, stop)`."""
        return self._connection.execute("SELECT count(*) FROM items WHERE key >= ? AND key < ?", start, stop)[0][0]

    def list_latest_keys(self, start: int, limit: int) -> list[int]:
        """Return the `limit` highest keys from `start` on, in ascending order."""
        rows = self._connection.execute(f"SELECT key FROM items WHERE key >= ? ORDER BY key DESC LIMIT {limit}", start)
        return [key for (key,) in reversed(rows)]


def find_response(connection: DatabaseConnection, idempotency_key: str) -> StoredResponse | None:
    rows = connection.execute("SELECT fingerprint, response FROM idempotency_keys WHERE key = ?", idempotency_key)
    return StoredResponse(*rows[0]) if rows else None


def _build_substring_pattern(text: str) -> str:
    """Return the pattern for `LIKE ? ESCAPE '!'` that matches the values that contain `text`."""
    return f"%{re.sub(r'[!%_]', r'!\g<0>', text)}%"


def _build_source_condition(sources: ReencodingSources) -> str:
    """Return an SQL condition on `items` that holds where an item has one of `sources`."""
    conditions = "EXISTS (SELECT 1 FROM features WHERE features.key = items.key)", "text IS NOT NULL"
    return f"({' OR '.join(compress(conditions, sources)) or '0 = 1'})"


def _parse_item_rows(rows: list[Any], bits: int) -> StoredItems:
    """Transpose the rows of an item query into columns, and split each slot into its code and its embedding."""
    columns = zip(*rows, strict=True) if rows else ((),) * 9
    keys, ids, classes, rejected_jsons, metadata, is_code_only, slots, texts, versions = columns
    rejected: list[tuple[str, ...]]
    if any(rejected_jsons):
        rejected = [tuple(orjson.loads(names_json)) if names_json else () for names_json in rejected_jsons]
    else:
        rejected = [()] * len(keys)
    slot_matrix = join_rows(slots, np.uint8)
    codes = slot_matrix[:, : bits // 8]
    quantized = slot_matrix[:, bits // 8 :].view(np.int8)
    encoded = EncodedItems(codes, quantized, np.array(is_code_only, bool))
    return StoredItems(keys, ids, classes, rejected, metadata, encoded, texts, versions)
