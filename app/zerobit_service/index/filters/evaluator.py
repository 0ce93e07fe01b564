"""Evaluates filters over one segment. A metadata field is parsed into a dictionary-encoded column on first use."""

import operator
import threading
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, reduce
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cachetools import LRUCache

from zerobit_service.contract.filters import (
    ACCEPTED_FIELD,
    CLASS_FIELD,
    CLASS_NAME_FIELDS,
    ID_FIELD,
    LABEL_FIELD,
    NO_CLASS_FIELD,
    NOVELTY_FIELD,
    PREDICTED_CLASS_FIELD,
    PREDICTION_FILTER_FIELDS,
    FilterNode,
    encode_filter_token,
    parse_timestamp_microseconds,
)
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.index.filters.column_cache import MAX_CACHED_FIELDS, ColumnDiskCache
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.predictions.segment_predictions import SegmentPredictions, iterate_row_chunks
from zerobit_service.index.row_mask import RowMask
from zerobit_service.index.segments.label_sets import LabelSetColumns
from zerobit_service.index.segments.rows import SegmentRows, hash_class_name
from zerobit_service.runtime.cancellation import raise_if_cancelled

PARSE_BATCH_SIZE = 2_048  # records parsed at a time, which bounds both memory and how long the GIL is held
COMPARISON_OPERATORS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}


@dataclass(frozen=True)
class FilterCacheConfig:
    """The size of a segment's in-memory cache of metadata columns. The values bound memory; not tuned."""

    base_bytes: int = 64 << 20  # independent of the row count; cached masks get another sixteenth of it
    per_row_bytes: int = 640  # about 18 fields whose values are all distinct, or 80 with few distinct values


FILTER_CACHE = FilterCacheConfig()


class MetadataColumn(NamedTuple):
    """One field, dictionary-encoded. A row has one entry for a scalar, and one per element for a list."""

    row_indices: np.ndarray  # int32 (entries,)
    value_indices: np.ndarray  # int32 (entries,): indices into the arrays below
    value_digests: np.ndarray  # S16 (distinct values,): the sorted digests of the values' filter tokens
    is_time: np.ndarray  # bool (distinct values,): the value is an ISO date or time
    numbers: np.ndarray  # float64 (distinct values,): the number, or the time in microseconds; otherwise NaN
    remainders: np.ndarray  # int16 (distinct values,): the float64 rounding error of a large integer


def _compute_digest(text: str) -> bytes:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=16).digest()


def _split_number(value: Any) -> tuple[float, int]:
    """Return the nearest float and its rounding error, so that large integers (nanosecond times) compare exactly."""
    if type(value) is int:
        return float(value), value - int(float(value))
    return (value if type(value) is float else np.nan), 0


def _extract_scalars(node: Any, field: str) -> list[Any]:
    """Return the scalars at `field` in a JSON `node`. A missing field is null; a dotted key overrides a path."""
    if type(node) is list:
        return [scalar for element in node for scalar in _extract_scalars(element, field)]
    if type(node) is not dict:
        return [None]
    if field not in node:
        first_key, separator, remaining_path = field.partition(".")
        return _extract_scalars(node.get(first_key), remaining_path) if separator else [None]
    value = node[field]
    return [element for element in (value if type(value) is list else [value]) if type(element) not in (list, dict)]


def _build_metadata_column(rows: SegmentRows, field: str) -> MetadataColumn:
    row_indices, value_indices = array("i"), array("i")
    digests = bytearray()
    numeric_triples = array("d")  # per value: is_time, number, remainder
    for start in range(0, len(rows.keys), PARSE_BATCH_SIZE):
        index_by_token: dict[str, int] = {}  # per batch, to bound memory; np.unique merges the batches' values
        records = rows.decode_records(np.arange(start, min(start + PARSE_BATCH_SIZE, len(rows.keys))))
        raise_if_cancelled()
        for row, metadata in enumerate(records.metadata, start):
            for value in _extract_scalars(metadata, field):
                if (token := encode_filter_token(value)) not in index_by_token:
                    index_by_token[token] = len(numeric_triples) // 3
                    timestamp = parse_timestamp_microseconds(value)
                    digests += _compute_digest(token)
                    number = value if timestamp is None else timestamp
                    numeric_triples.extend((timestamp is not None, *_split_number(number)))
                row_indices.append(row)
                value_indices.append(index_by_token[token])
    distinct_digests, first_indices, distinct_indices = np.unique(
        np.frombuffer(digests, "S16"), return_index=True, return_inverse=True
    )
    is_time, numbers, remainders = np.frombuffer(numeric_triples).reshape(-1, 3)[first_indices].T.copy()
    return MetadataColumn(
        np.asarray(row_indices),
        distinct_indices.astype(np.int32)[value_indices],
        distinct_digests,
        is_time.astype(bool),
        numbers.copy(),
        remainders.astype(np.int16),
    )


def _match_distinct_values(column: MetadataColumn, where: FilterNode) -> np.ndarray:
    """Return bool `(distinct values,)`, true for the values that satisfy the condition `where`."""
    if where.operator == "$exists":
        return ~_match_distinct_values(column, FilterNode("$in", (encode_filter_token(None),)))
    if where.operator == "$in":
        operand_digests = np.array([_compute_digest(token) for token in where.operands], "S16")
        starts = np.searchsorted(column.value_digests, operand_digests, "left")
        stops = np.searchsorted(column.value_digests, operand_digests, "right")
        is_match = np.zeros(len(column.value_digests), bool)
        is_match[starts[starts < stops]] = True
        return is_match
    is_match = column.is_time == (where.operator == "$during")
    for operator_name, bound in where.operands:
        number, remainder = _split_number(bound)
        compare = COMPARISON_OPERATORS[operator_name]
        is_match &= np.where(
            column.numbers == number, compare(column.remainders, remainder), compare(column.numbers, number)
        )
    return is_match


def _match_flags(where: FilterNode, flags: np.ndarray) -> np.ndarray:
    return np.isin(flags, [value for value in (False, True) if encode_filter_token(value) in where.operands])


def _match_predictions(where: FilterNode, predictor: ClassPredictor, predictions: SegmentPredictions) -> np.ndarray:
    """Return bool `(slots,)` for a condition on the predicted class, its probability, novelty or acceptance."""
    softmax_state, class_names = predictions.softmax_state, predictor.classes.names
    if where.field in (PREDICTED_CLASS_FIELD, LABEL_FIELD):
        tokens = set(where.operands)
        indexed_names = enumerate((None, *class_names), -1)
        return np.isin(softmax_state.argmax, [i for i, name in indexed_names if encode_filter_token(name) in tokens])
    is_match = np.full(len(softmax_state.argmax), bool(class_names))
    for chunk in iterate_row_chunks(len(is_match) if class_names else 0, 1):
        inputs = predictions.items.logit_inputs.take_rows(chunk)
        values = predictor.compute_probability_and_novelty(
            *softmax_state.take_rows(chunk), inputs.code_only, inputs.compute_no_class_logits(predictor)
        )
        if where.field == ACCEPTED_FIELD:
            scores = predictor.compute_acceptance_scores(values, inputs.code_only, inputs.has_rejected)
            is_match[chunk] = predictor.policy is not None and predictor.policy.accept_scores(scores)
            continue
        for operator_name, bound in where.operands:
            is_match[chunk] &= COMPARISON_OPERATORS[operator_name](
                values[int(where.field == NOVELTY_FIELD)], float(bound)
            )
    return _match_flags(where, is_match) if where.field == ACCEPTED_FIELD else is_match


def _list_operand_names(where: FilterNode) -> list[str | None]:
    """Return the null and string operands of a condition on a class. No other can match."""
    name_by_token = {encode_filter_token(None): None} | {
        token: token[1:] for token in where.operands if str(token).startswith('"')
    }
    return [name_by_token[token] for token in where.operands if token in name_by_token]


def _match_confirmed_classes(where: FilterNode, class_hashes: np.ndarray) -> np.ndarray:
    """Return bool `(rows,)` for a condition on the confirmed class."""
    operand_hashes = list(map(hash_class_name, _list_operand_names(where)))
    if 0 in operand_hashes:  # the `class` of an item that is confirmed as of no class is null
        operand_hashes.append(hash_class_name(NO_CLASS_NAME))
    return np.isin(class_hashes, operand_hashes)


class FilterEvaluator:
    """Computes the rows that match a filter. Rows are immutable, so columns and masks are kept in LRU caches."""

    def __init__(self, rows: SegmentRows, cache_directory: Path | None = None) -> None:
        """Columns are also cached in `cache_directory`, where they survive a restart."""
        row_count = len(rows.keys)
        self._rows = rows
        self.label_sets = LabelSetColumns(rows)
        self._disk_cache = cache_directory and ColumnDiskCache(cache_directory)
        self._recent_fields = LRUCache[str, None](MAX_CACHED_FIELDS)
        self._column_cache = LRUCache[str, MetadataColumn](
            FILTER_CACHE.base_bytes + FILTER_CACHE.per_row_bytes * row_count,
            lambda column: 1024 + sum(values.nbytes for values in column),
        )
        self._mask_cache = LRUCache[Any, RowMask](
            FILTER_CACHE.base_bytes // 16 + 8 * row_count, lambda mask: 512 + mask.bitmap.nbytes
        )
        self._column_lock = threading.Lock()
        self._cache_lock = threading.Lock()  # guards `_mask_cache` and `_recent_fields`

    def compute_mask(
        self, where: FilterNode, predictor: ClassPredictor, get_predictions: Callable[[], SegmentPredictions]
    ) -> RowMask:
        """Return the rows that match `where`. `get_predictions` is called only if the filter has a prediction field."""
        # The key is a digest because a filter can be far larger than its mask.
        cache_key = _compute_digest(repr(where)), where.has_prediction_field() and (predictor.digest, predictor.policy)
        with self._cache_lock:
            mask = self._mask_cache.get(cache_key)
        if mask is None:
            mask = RowMask.from_bools(self._evaluate_node(where, predictor, cache(get_predictions)))
            with self._cache_lock:
                self._mask_cache[cache_key] = mask
        return mask

    def get_recent_fields(self) -> set[str]:
        """Return the metadata fields that filters have used recently, including those in the disk cache."""
        with self._cache_lock:
            return {*self._recent_fields, *(self._disk_cache.list_fields() if self._disk_cache else ())}

    def preload_columns(self, fields: Iterable[str]) -> None:
        for field in fields:
            self._get_column(field)

    def _load_or_build_column(self, field: str) -> MetadataColumn:
        if self._disk_cache and (arrays := self._disk_cache.load_column(field)):
            return MetadataColumn(*arrays)
        column = _build_metadata_column(self._rows, field)
        if self._disk_cache:
            self._disk_cache.save_column(field, column)
        return column

    def _get_column(self, field: str) -> MetadataColumn:
        cache_key = _compute_digest(field).hex()
        with self._cache_lock:
            self._recent_fields[field] = None
        with self._column_lock:  # concurrent requests build a column only once
            if (column := self._column_cache.get(cache_key)) is None:
                column = self._load_or_build_column(field)
                with suppress(ValueError):  # the column is larger than the whole cache
                    self._column_cache[cache_key] = column
            return column

    def _match_label_sets(self, where: FilterNode, get_predictions: Callable[[], SegmentPredictions]) -> np.ndarray:
        """A condition holds if any of the item's classes satisfies it, as for a list in the metadata."""
        if where.field == NO_CLASS_FIELD:
            return _match_flags(where, self.label_sets.match_empty())
        is_match = np.zeros(len(self._rows.keys), bool)
        for name in _list_operand_names(where):
            if where.field == CLASS_FIELD:
                is_match |= self.label_sets.match_confirmed(name)
            else:
                is_match |= self.label_sets.match_prediction_field(str(where.field), name, get_predictions())
        return is_match

    def _evaluate_node(
        self, where: FilterNode, predictor: ClassPredictor, get_predictions: Callable[[], SegmentPredictions]
    ) -> np.ndarray:
        """Return bool `(rows,)`, true for the rows that match `where`."""
        if where.field is None:
            operand_results = (self._evaluate_node(operand, predictor, get_predictions) for operand in where.operands)
            if where.operator == "$not":
                return ~next(operand_results)
            return reduce(operator.and_ if where.operator == "$and" else operator.or_, operand_results)
        if predictor.scorer.multi_label and where.field in (*CLASS_NAME_FIELDS, NO_CLASS_FIELD):
            return self._match_label_sets(where, get_predictions)
        if where.field in PREDICTION_FILTER_FIELDS:
            predictions = get_predictions()
            is_match = np.zeros(len(self._rows.keys), bool)
            is_match[predictions.items.row_indices[_match_predictions(where, predictor, predictions)]] = True
            if where.field == LABEL_FIELD:  # a confirmation of a deleted class does not count
                rows = np.flatnonzero(self._rows.class_hashes)
                rows = rows[np.isin(self._rows.class_hashes[rows], list(predictor.class_hashes))]
                is_match[rows] = _match_confirmed_classes(where, self._rows.class_hashes[rows])
            return is_match
        if where.field == NO_CLASS_FIELD:
            return _match_flags(where, self._rows.class_hashes == hash_class_name(NO_CLASS_NAME))
        if where.field == ID_FIELD:
            return self._rows.match_id_substring(where.operands[0])
        if where.field == CLASS_FIELD:
            return _match_confirmed_classes(where, self._rows.class_hashes)
        column = self._get_column(where.field)
        is_match = np.full(len(self._rows.keys), where.operator == "$exists")
        if where.operator == "$exists":  # an object or an empty list exists, but has no entry
            is_match[column.row_indices] = False
        is_match[column.row_indices[_match_distinct_values(column, where)[column.value_indices]]] = True
        return is_match
