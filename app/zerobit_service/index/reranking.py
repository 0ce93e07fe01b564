"""Nearest-neighbour search of a view: by Hamming distance, by score, or by score within a Hamming shortlist."""

from dataclasses import dataclass

import numpy as np

from zerobit_service.contract.filters import FilterNode
from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_KEY_MASK
from zerobit_service.index.ivf.ivf_build import quantize_queries
from zerobit_service.index.kernels import heap
from zerobit_service.index.kernels.jit import jit_kernel
from zerobit_service.index.query_types import NO_RERANKING, NeighborCandidates, NeighborQuery
from zerobit_service.index.view import IndexView
from zerobit_service.runtime.cancellation import raise_if_cancelled


@dataclass(frozen=True)
class RerankingConfig:
    """The size of the Hamming shortlist. `min_default_size` was measured; the others are heuristics."""

    min_default_size: int = 400  # with 200, precision at 10 was more than a point lower on weak features
    default_size_per_result: int = 4  # the default size grows with k by this factor
    max_default_size: int = 10_000  # limits that growth
    tie_capacity_factor: int = 3  # the initial capacity over the size, to include ties with the last distance
    capacity_growth_factor: int = 16  # multiplies the capacity of a query whose ties did not fit
    max_batch_ranks: int = 1 << 20  # queries times capacity in one search; bounds memory


RERANKING = RerankingConfig()


def find_neighbors_by_distance(
    view: IndexView, codes: np.ndarray, k: int, radius: int | None, where: FilterNode | None
) -> np.ndarray:
    """Return int64 `(queries, k)` ranks (see `top_k`) for uint8 `(queries, bytes)` `codes`.

    `k` is clipped to the number of items. Ties are in order of insertion.
    """
    k = max(min(k, view.item_count), 1)
    return view.search_by_distance(NeighborQuery(as_code_words(codes), NO_RERANKING, k, k, radius, where)).ranks


def find_neighbors_by_score(
    view: IndexView,
    codes: np.ndarray,
    rerank_queries: np.ndarray,
    class_probabilities: np.ndarray | None,
    k: int,
    radius: int | None,
    where: FilterNode | None,
    shortlist: int | None,
) -> NeighborCandidates:
    """Return the `k` items with the highest scores for unit-length float `(queries, dims)` `rerank_queries`.

    `codes` is uint8 `(queries, bytes)` and `class_probabilities` is float32 `(queries, classes)`. With a `radius` or a
    `shortlist` size, only the nearest codes are scored. The default shortlist includes every tie with its last
    distance.
    """
    item_count = max(view.item_count, 1)
    result_count = min(k, item_count)
    code_words = as_code_words(codes)
    int16_queries = quantize_queries(rerank_queries)
    if radius is None and shortlist is None:
        return view.search_by_score(
            NeighborQuery(code_words, int16_queries, result_count, result_count, None, where, class_probabilities)
        )

    default_size = max(
        RERANKING.min_default_size, min(RERANKING.default_size_per_result * k, RERANKING.max_default_size)
    )
    shortlist_size = min(max(k, shortlist or default_size), item_count)
    capacity = shortlist_size if shortlist else min(RERANKING.tie_capacity_factor * shortlist_size, item_count)
    shape = len(codes), result_count
    result = NeighborCandidates(np.empty(shape, np.int64), np.empty(shape, np.float32))
    pending_queries = np.arange(len(codes))
    while len(pending_queries):
        overflowed_queries = []
        batch_size = max(RERANKING.max_batch_ranks // capacity, 1)
        for start in range(0, len(pending_queries), batch_size):
            raise_if_cancelled()
            batch = pending_queries[start : start + batch_size]
            probabilities = None if class_probabilities is None else class_probabilities[batch]
            query = NeighborQuery(
                code_words[batch], int16_queries[batch], shortlist_size, capacity, radius, where, probabilities
            )
            candidates = view.search_by_distance(query)
            overflowed_queries.append(_select_top_scores(*candidates, shortlist_size, batch, *result))
        if shortlist or capacity == item_count:
            break
        pending_queries = np.concatenate(overflowed_queries)
        capacity = min(RERANKING.capacity_growth_factor * capacity, item_count)
    return result


def score_keys(
    view: IndexView,
    keys: np.ndarray,
    codes: np.ndarray,
    rerank_queries: np.ndarray,
    class_probabilities: np.ndarray | None,
    where: FilterNode | None,
) -> NeighborCandidates:
    """Return the `(found,)` ranks and scores of those int64 `keys` that pass `where`, for a batch of one query."""
    query = NeighborQuery(
        as_code_words(codes), quantize_queries(rerank_queries), 0, 0, None, where, class_probabilities
    )
    return view.score_keys(query, keys)


@jit_kernel
def _select_top_scores(
    ranks: np.ndarray,
    scores: np.ndarray,
    shortlist_size: int,
    query_indices: np.ndarray,
    top_ranks: np.ndarray,
    top_scores: np.ndarray,
) -> np.ndarray:
    """Select the highest scores among each query's `shortlist_size` nearest candidates and their ties.

    `ranks` and `scores` are `(len(query_indices), capacity)`. The results are written in descending order to the rows
    `query_indices` of `(queries, k)` `top_ranks` and `top_scores`. Returns the queries whose ties fill the capacity.
    """
    overflowed_queries = np.empty(len(query_indices), np.int64)
    overflowed_count = 0
    entries = np.empty(top_ranks.shape[1], np.int64)
    for i, query_index in enumerate(query_indices):
        entries[:] = heap.EMPTY_ENTRY
        max_rank = min(ranks[i, shortlist_size - 1] | RANK_KEY_MASK, EMPTY_RESULT - 1)
        for column in range(ranks.shape[1]):
            if ranks[i, column] > max_rank:
                break
            entry = heap.pack_entry(scores[i, column], column)
            if entry > entries[0]:
                heap.push_entry(entries, entry)
        overflowed_queries[overflowed_count] = query_index
        overflowed_count += ranks[i, -1] <= max_rank
        for result_index in range(len(entries) - 1, -1, -1):  # the heap yields its minimum first
            column = heap.ENTRY_ROW_MASK - (entries[0] & heap.ENTRY_ROW_MASK)
            is_empty = entries[0] == heap.EMPTY_ENTRY
            top_ranks[query_index, result_index] = EMPTY_RESULT if is_empty else ranks[i, column]
            top_scores[query_index, result_index] = 0 if is_empty else scores[i, column]
            heap.push_entry(entries, EMPTY_RESULT)  # the largest int64, so this pops the minimum
    return overflowed_queries[:overflowed_count]
