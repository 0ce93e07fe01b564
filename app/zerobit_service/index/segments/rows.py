"""A segment's items in columnar form, with no Python object per item, and the kernels that select rows from it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

import numpy as np
import orjson
import xxhash

from zerobit.model.quantized_scorer import QuantizedScorer
from zerobit_service.contract import limits
from zerobit_service.contract.label_sets import format_confirmation
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.errors import TooLarge
from zerobit_service.index.arrays import as_code_words, as_read_only_view
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_KEY_MASK
from zerobit_service.index.kernels.jit import jit_kernel
from zerobit_service.index.kernels.simd import prefetch

MERGE_CHUNK_SIZE = 1 << 16  # rows of each segment that a merge copies at a time; bounds memory
ID_BATCH_SIZE = 1_024  # records that are parsed at a time for their ids; bounds memory
NO_SIZE_LIMIT = np.iinfo(np.int64).max
ID_START_OFFSET = len('"')  # a record starts with its id as a JSON string
QUOTE, BACKSLASH = ord('"'), ord("\\")


def hash_class_name(name: str | None) -> int:
    """Return the value of `SegmentRows.class_hashes` for a class: an odd 63-bit hash, or 0 for None."""
    return 0 if name is None else xxhash.xxh3_64_intdigest(name.encode(errors="surrogatepass")) >> 1 | 1


class RecordFields(NamedTuple):
    """The decoded records of some items, as columns."""

    ids: list[str]
    confirmed_classes: list[str | None]  # a serialised `LabelSet` is replaced in responses by `extras`
    metadata: list[dict[str, Any]]
    versions: list[int]
    extras: list[Any]  # 0, or a dict of further response fields: "class", "classes", "none", "not" and "text"
    size_bytes: int  # of the records' JSON


class SegmentRows(NamedTuple):
    """Read-only columns, sorted by key. Keys increase in order of insertion. The field names are saved file names."""

    keys: np.ndarray  # int64 (rows,)
    code_words: np.ndarray  # int64 (rows, words)
    quantized: Any  # int8 (rows, dims), for search and predictions; an `IVFIndex` in `Segment.rows`
    scales: np.ndarray  # float32 (rows,): each row's factor in its logits
    code_only: np.ndarray  # bool (rows,): the quantized embedding is estimated from the code
    class_hashes: np.ndarray  # int64 (rows,): `hash_class_name` of the confirmed class
    has_rejected: np.ndarray  # bool (rows,): the record lists rejected classes
    record_offsets: np.ndarray  # int64 (rows + 1,): byte offsets into `record_json`
    record_json: np.ndarray  # uint8: each item's `RecordFields` as JSON, each followed by a comma

    @classmethod
    def build(
        cls,
        keys: Sequence[int],
        ids: Sequence[str],
        classes: Sequence[str | None],
        rejected: Sequence[tuple[str, ...]],
        metadata: Sequence[str],
        encoded: tuple[np.ndarray, np.ndarray, np.ndarray],
        scorer: QuantizedScorer,
        texts: Sequence[str | None] = (),
        versions: Sequence[int] = (),
    ) -> SegmentRows:
        """`metadata` is JSON. `encoded` has uint8 `(rows, bytes)` codes, `quantized` and `code_only`."""
        codes, quantized, code_only = encoded
        has_rejected = np.fromiter(map(bool, rejected), bool, len(rejected))
        extras = [b"0"] * len(ids)
        extra_rows: Iterable[int] = range(len(ids))
        if not scorer.multi_label:
            no_class_rows = (
                [row for row, name in enumerate(classes) if name == NO_CLASS_NAME] if NO_CLASS_NAME in classes else []
            )
            extra_rows = {*np.flatnonzero(has_rejected).tolist(), *compress(range(len(texts)), texts), *no_class_rows}
        for row in extra_rows:
            extra_fields = {
                "none": classes[row] == NO_CLASS_NAME,
                "not": rejected[row],
                "text": texts[row] if texts else None,
            }
            label_fields = format_confirmation(classes[row], True) if scorer.multi_label else {}
            extras[row] = orjson.dumps(label_fields | {name: value for name, value in extra_fields.items() if value})
        json_by_class = {name: orjson.dumps(None if name == NO_CLASS_NAME else name) for name in set(classes)}
        json_columns = (
            map(orjson.dumps, ids),
            map(json_by_class.__getitem__, classes),
            map(str.encode, metadata),
            versions or [0] * len(ids),
            extras,
        )
        records = list(map(b"%b,%b,%b,%d,%b,".__mod__, zip(*json_columns, strict=True)))
        hash_by_class = {name: hash_class_name(name) for name in json_by_class}
        columns = (
            np.array(keys, np.int64),
            as_code_words(codes),
            np.ascontiguousarray(quantized),
            scorer.compute_scales(quantized, code_only),
            code_only,
            np.fromiter(map(hash_by_class.__getitem__, classes), np.int64, len(classes)),
            has_rejected,
            np.cumsum([0, *map(len, records)], dtype=np.int64),
            np.frombuffer(b"".join(records), np.uint8),
        )
        return cls(*map(as_read_only_view, columns))

    def take_rows(self, rows: np.ndarray) -> SegmentRows:
        """Return a copy of the rows at `(n,)` indices."""
        record_offsets = np.concatenate([[0], np.cumsum(self.record_offsets[rows + 1] - self.record_offsets[rows])])
        record_json = _gather_records(self.record_offsets, self.record_json, rows, NO_SIZE_LIMIT)
        fixed_width_columns = (column[rows] for column in self[:-2])
        return SegmentRows(*map(as_read_only_view, (*fixed_width_columns, record_offsets, record_json)))

    def decode_records(self, rows: np.ndarray, max_bytes: int = NO_SIZE_LIMIT) -> RecordFields:
        """Parse the records of `(n,)` `rows`. Raises `TooLarge` if their JSON exceeds `max_bytes`."""
        record_json = _gather_records(self.record_offsets, self.record_json, rows, max_bytes)
        if len(rows) and not len(record_json):
            raise make_response_too_large_error()
        values = orjson.loads(b"[%b]" % record_json.data[:-1])
        return RecordFields(values[::5], values[1::5], values[2::5], values[3::5], values[4::5], len(record_json))

    def decode_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the ids of `(n,)` `rows` as an object array."""
        batches = (rows[start : start + ID_BATCH_SIZE] for start in range(0, len(rows), ID_BATCH_SIZE))
        return np.fromiter(chain.from_iterable(self.decode_records(batch).ids for batch in batches), object, len(rows))

    def group_confirmed_rows(self) -> dict[int, np.ndarray]:
        """Return the rows with each confirmed class or label set, by its hash."""
        rows = np.flatnonzero(self.class_hashes)
        rows = rows[self.class_hashes[rows].argsort(kind="stable")]
        class_hashes, starts = np.unique(self.class_hashes[rows], return_index=True)
        return dict(zip(class_hashes.tolist(), np.split(rows, starts[1:]), strict=False))

    def match_id_substring(self, substring: str) -> np.ndarray:
        """Return bool `(rows,)`, true where the id contains `substring`, ignoring the case of ASCII letters."""
        pattern = np.frombuffer(orjson.dumps(substring)[1:-1].lower(), np.uint8)
        return _match_ids(self.record_offsets, self.record_json, pattern)


def make_response_too_large_error() -> TooLarge:
    return TooLarge(
        f"The response would contain over {limits.MAX_RESPONSE_BYTES >> 20} MiB of metadata and text. "
        "Ask for fewer items."
    )


def concatenate_rows(batches: Sequence[SegmentRows]) -> SegmentRows:
    """Concatenate `batches`, and sort the result by key."""
    *fixed_width_columns, _, record_json = (np.concatenate(column) for column in zip(*batches, strict=True))
    record_offsets = np.cumsum(np.concatenate([[0], *(np.diff(batch.record_offsets) for batch in batches)]))
    rows = SegmentRows(*map(as_read_only_view, (*fixed_width_columns, record_offsets, record_json)))
    is_sorted = (rows.keys[1:] > rows.keys[:-1]).all()
    return rows if is_sorted else rows.take_rows(np.argsort(rows.keys, kind="stable"))


def merge_rows_by_key(sources: Sequence[tuple[SegmentRows, np.ndarray]]) -> Iterator[SegmentRows]:
    """Yield the live rows of `(rows, bool is_live)` pairs in key order, in chunks of bounded size."""
    boundary_keys = np.unique(np.concatenate([rows.keys[::MERGE_CHUNK_SIZE] for rows, _ in sources]))
    offsets_by_source = [[*np.searchsorted(rows.keys, boundary_keys), len(rows.keys)] for rows, _ in sources]
    for i in range(len(boundary_keys)):
        selections = [
            (rows, offsets[i] + np.flatnonzero(is_live[offsets[i] : offsets[i + 1]]))
            for (rows, is_live), offsets in zip(sources, offsets_by_source, strict=True)
        ]
        if chunks := [rows.take_rows(indices) for rows, indices in selections if len(indices)]:
            yield concatenate_rows(chunks) if len(chunks) > 1 else chunks[0]


@jit_kernel
def _gather_records(
    record_offsets: np.ndarray, record_json: np.ndarray, rows: np.ndarray, max_bytes: int
) -> np.ndarray:
    """Return the concatenated uint8 records of `(n,)` `rows`, or an empty array if they exceed `max_bytes`."""
    size_bytes = 0
    for row in rows:
        size_bytes += record_offsets[row + 1] - record_offsets[row]
        prefetch(record_json, record_offsets[row])
    if size_bytes > max_bytes:
        return np.empty(0, np.uint8)
    gathered_json = np.empty(size_bytes, np.uint8)
    offset = 0
    for row in rows:
        record = record_json[record_offsets[row] : record_offsets[row + 1]]
        target = gathered_json[offset:]
        for i in range(len(record)):
            target[i] = record[i]
        offset += len(record)
    return gathered_json


@jit_kernel
def _match_ids(record_offsets: np.ndarray, record_json: np.ndarray, pattern: np.ndarray) -> np.ndarray:
    """Return bool `(rows,)`, true where the id, with ASCII letters lower-cased, contains uint8 `pattern`.

    Both are JSON-escaped, so a match cannot start after a backslash or extend past the closing quote.
    """
    is_match = np.zeros(len(record_offsets) - 1, np.bool_)
    for row in range(len(is_match)):
        offset = record_offsets[row] + ID_START_OFFSET
        while record_json[offset] != QUOTE and not is_match[row]:
            i = 0
            while (
                i < len(pattern) and record_json[offset + i] + 32 * (65 <= record_json[offset + i] <= 90) == pattern[i]
            ):
                i += 1
            is_match[row] = i == len(pattern)
            offset += 1 + (record_json[offset] == BACKSLASH)
    return is_match


@jit_kernel
def locate_live_keys(
    keys: np.ndarray, live_bitmap: np.ndarray, requested_keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Binary-search sorted `(rows,)` `keys` for `(n,)` `requested_keys`. An empty `live_bitmap` means all rows.

    Returns the int64 indices into `requested_keys` of those that are present and live, and their rows.
    """
    request_indices = np.empty(len(requested_keys), np.int64)
    rows = np.empty(len(requested_keys), np.int64)
    match_count = 0
    for i, key in enumerate(requested_keys):
        # Keys increase by at least one per row, so these bounds leave a single candidate if the keys have no gaps.
        low = max(len(keys) - 1 - (keys[-1] - key), 0)
        high = min(key - keys[0], len(keys) - 1)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
        if low == high and keys[low] == key and (not len(live_bitmap) or live_bitmap[low >> 6] >> (low & 63) & 1):
            request_indices[match_count] = i
            rows[match_count] = low
            match_count += 1
    return request_indices[:match_count], rows[:match_count]


@jit_kernel
def convert_row_ranks_to_key_ranks(ranks: np.ndarray, keys: np.ndarray) -> None:
    """Replace the row index in each of contiguous int64 `(queries, k)` `ranks` with that row's element of `keys`."""
    flat_ranks = ranks.ravel()
    for i, rank in enumerate(flat_ranks):
        prefetch(keys, flat_ranks[min(i + 16, len(flat_ranks) - 1)] & RANK_KEY_MASK)
        if rank != EMPTY_RESULT:
            flat_ranks[i] += keys[rank & RANK_KEY_MASK] - (rank & RANK_KEY_MASK)
