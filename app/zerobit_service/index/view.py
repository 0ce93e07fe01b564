"""The immutable view of the index that a request reads. It merges the results of its segments or shards."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from zerobit_service.contract import limits
from zerobit_service.contract.filters import FilterNode
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.query_types import (
    ClassMatches,
    ClassQuery,
    IndexedRecords,
    NeighborCandidates,
    NeighborQuery,
    Searcher,
)
from zerobit_service.index.segments.rows import RecordFields, make_response_too_large_error


class IndexView:
    """All items at one version: a `Searcher` (see it for the methods) over searchers whose keys are disjoint."""

    def __init__(self, searchers: Sequence[Searcher], item_count: int, predictor: ClassPredictor) -> None:
        """`searchers` should be in descending order of size."""
        self.searchers: Sequence[Any] = searchers  # `ShardedView` stores Ray actor handles
        self.item_count = item_count
        self.predictor = predictor

    def _call_searchers[Result](self, method: Callable[..., Result], *args: Any) -> Iterable[Result]:
        """Call each searcher's implementation of `method`, which is a method of the `Searcher` protocol."""
        return (getattr(searcher, method.__name__)(*args) for searcher in self.searchers)

    def _collect_candidates(self, query: NeighborQuery) -> list[NeighborCandidates]:
        """Search the largest segment first, and use its k-th distance as the radius for the others."""
        results = [searcher.search_by_distance(query) for searcher in self.searchers[:1]]
        if len(self.searchers) > 1:
            max_kth_rank = int(results[0].ranks[:, query.k - 1].max())
            if max_kth_rank != EMPTY_RESULT:
                query = query._replace(radius=max_kth_rank >> RANK_DISTANCE_SHIFT)
        return results + [searcher.search_by_distance(query) for searcher in self.searchers[1:]]

    def search_by_distance(self, query: NeighborQuery) -> NeighborCandidates:
        results = self._collect_candidates(query)
        if len(results) == 1:
            return results[0]
        if not results:
            shape = len(query.code_words), query.capacity
            return NeighborCandidates(np.full(shape, EMPTY_RESULT), np.zeros(shape, np.float32))
        ranks, scores = (np.concatenate(column, axis=1) for column in zip(*results, strict=True))
        top_indices = np.arange(len(ranks))[:, None], ranks.argsort(axis=1, kind="stable")[:, : query.capacity]
        return NeighborCandidates(ranks[top_indices], scores[top_indices])

    def search_by_score(self, query: NeighborQuery) -> NeighborCandidates:
        results = list(self._call_searchers(Searcher.search_by_score, query))
        if len(results) == 1:
            return results[0]
        if not results:
            shape = len(query.code_words), query.k
            return NeighborCandidates(np.full(shape, EMPTY_RESULT), np.full(shape, -np.inf, np.float32))
        ranks, scores = (np.concatenate(column, axis=1) for column in zip(*results, strict=True))
        top_indices = np.arange(len(ranks))[:, None], np.lexsort((ranks & RANK_KEY_MASK, -scores))[:, : query.k]
        return NeighborCandidates(ranks[top_indices], scores[top_indices])

    def score_keys(self, query: NeighborQuery, keys: np.ndarray) -> NeighborCandidates:
        results = [(keys[:0], np.empty(0, np.float32)), *self._call_searchers(Searcher.score_keys, query, keys)]
        return NeighborCandidates(*map(np.concatenate, zip(*results, strict=True)))

    def search_by_class(self, query: ClassQuery) -> ClassMatches:
        results = list(self._call_searchers(Searcher.search_by_class, query))
        if len(results) == 1:
            return results[0]
        if not results:
            return ClassMatches(*(np.empty(0, dtype) for dtype in (int, bool, np.float32, np.int16)))
        matches = ClassMatches(*map(np.concatenate, zip(*results, strict=True)))
        top_indices = np.lexsort((matches.keys, -matches.log_odds, ~matches.is_confirmed))[: query.k]
        return ClassMatches(*(column[top_indices] for column in matches))

    def get_records(
        self, keys: np.ndarray, max_bytes: int = limits.MAX_RESPONSE_BYTES, include_predictions: bool = True
    ) -> IndexedRecords:
        results = []
        size_bytes = 0
        for records in self._call_searchers(Searcher.get_records, keys, max_bytes, include_predictions):
            if len(records.found_indices) == len(keys):
                return records
            if len(records.found_indices):
                results.append(records)
            size_bytes += records.fields.size_bytes
            if size_bytes > max_bytes:
                raise make_response_too_large_error()
        if len(results) == 1:
            return results[0]
        if not results:
            return IndexedRecords(keys[:0], RecordFields([], [], [], [], [], 0), [])
        index_chunks, field_chunks, prediction_chunks = zip(*results, strict=True)
        found_indices = np.concatenate(index_chunks)
        order = found_indices.argsort()
        reorder_items = itemgetter(*order.tolist())

        def merge_column(chunks: Iterable[list[Any]]) -> list[Any]:
            return list(reorder_items([*chain(*chunks)]))

        ids, classes, metadata, versions, extras = map(merge_column, list(zip(*field_chunks, strict=True))[:-1])
        fields = RecordFields(ids, classes, metadata, versions, extras, size_bytes)
        return IndexedRecords(found_indices[order], fields, merge_column(prediction_chunks))

    def locate_ids(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        results = [(keys[:0], np.empty(0, object))]
        for found_indices, ids in self._call_searchers(Searcher.locate_ids, keys):
            if len(found_indices) == len(keys):
                return found_indices, ids
            results.append((found_indices, ids))
        index_chunks, id_chunks = zip(*results, strict=True)
        return np.concatenate(index_chunks), np.concatenate(id_chunks)

    def get_ids(self, keys: np.ndarray) -> list[str]:
        """Return the ids of the int64 `keys` that are present."""
        found_indices, ids = self.locate_ids(keys)
        return ids[found_indices.argsort()].tolist()

    def select_items(
        self, where: FilterNode | None, after: int = -1, limit: int = RANK_KEY_MASK
    ) -> tuple[np.ndarray, np.ndarray]:
        results = [
            result for result in self._call_searchers(Searcher.select_items, where, after, limit) if len(result[0])
        ]
        if not results:
            return np.empty(0, np.int64), np.empty((0, 1), np.int64)
        keys, code_words = (np.concatenate(column) for column in zip(*results, strict=True))
        order = keys.argsort(kind="stable")[:limit]
        return keys[order], code_words[order]

    def count_items_by_class(self) -> np.ndarray:
        zero_counts = np.zeros((3, len(self.predictor.classes)), np.int64)
        return sum(self._call_searchers(Searcher.count_items_by_class), zero_counts)
