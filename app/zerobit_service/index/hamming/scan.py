"""Exact top k by Hamming distance, by a linear scan.

Rows are visited in ascending order, so once a shortlist is at capacity, a later row that ties cannot enter it.
"""

from typing import NamedTuple

import numpy as np

from zerobit_service.index.hamming.bit_planes import (
    PLAN_HEADER_SIZE,
    PLANE_BLOCK_ROWS,
    WORDS_PER_PLANE,
    build_plane_plan,
    match_plane_block,
)
from zerobit_service.index.hamming.top_k import (
    CAPACITY,
    IN_RANGE_COUNT,
    MAX_DISTANCE,
    allocate_shortlists,
    push_candidate,
    reset_shortlist,
    write_sorted_ranks,
)
from zerobit_service.index.kernels.jit import jit_inline, jit_kernel
from zerobit_service.index.kernels.simd import (
    LANE_COUNT,
    compute_distance_mask,
    compute_hamming_distance,
    count_trailing_zeros,
    load_code,
    popcount,
    prefetch,
)
from zerobit_service.index.row_mask import ROWS_PER_MASK_WORD


class HammingScanConfig(NamedTuple):
    """Cache blocking for the scan. The values are heuristics that affect only speed, and are compiled into it."""

    tile_code_words: int = 1 << 14  # 128 KiB of codes stay in the CPU cache while a batch of queries reads them
    query_batch_size: int = 64  # queries that share each tile
    min_dense_block_rows: int = 12  # with fewer allowed rows in 64, visiting them is faster than comparing all
    prefetch_code_words: int = 512  # the distance between a prefetch and the codes being compared


HAMMING_SCAN = HammingScanConfig()


@jit_inline
def _get_distance_limit(shortlist: np.ndarray) -> int:
    """Return the exclusive upper bound on the distance of a new candidate."""
    return shortlist[MAX_DISTANCE] + (shortlist[IN_RANGE_COUNT] < shortlist[CAPACITY])


@jit_inline
def _push_block_rows(
    codes: np.ndarray, first_row: int, candidate_bits: int, query: tuple[int, ...], limit: int, shortlist: np.ndarray
) -> int:
    """Push row `first_row + i` for each set bit i of `candidate_bits`, if nearer than `limit`. Return the new limit."""
    while candidate_bits:
        row = first_row + count_trailing_zeros(candidate_bits)
        candidate_bits &= candidate_bits - 1
        distance = compute_hamming_distance(codes, row, query)
        if distance < limit:
            push_candidate(shortlist, distance, row)
            limit = _get_distance_limit(shortlist)
    return limit


@jit_kernel
def _scan_codes(
    codes: np.ndarray, start: int, stop: int, bitmap: np.ndarray, query: tuple[int, ...], shortlist: np.ndarray
) -> None:
    """Push the rows of `codes[start:stop]` that `bitmap` allows into one query's shortlist, 64 rows at a time."""
    limit = _get_distance_limit(shortlist)
    for first_row in range(start, stop, ROWS_PER_MASK_WORD):
        if limit == 0:
            return
        candidate_bits = bitmap[first_row // ROWS_PER_MASK_WORD] if len(bitmap) else -1
        if first_row + ROWS_PER_MASK_WORD > stop:
            candidate_bits &= (1 << (stop - first_row)) - 1
        elif popcount(candidate_bits) >= HAMMING_SCAN.min_dense_block_rows:
            match_bits = 0
            for lane in range(0, ROWS_PER_MASK_WORD, LANE_COUNT):
                for word_offset in range(0, LANE_COUNT * len(query), 8):
                    prefetch(codes, (first_row + lane) * len(query) + word_offset + HAMMING_SCAN.prefetch_code_words)
                match_bits |= compute_distance_mask(codes, first_row + lane, query, limit) << lane
            candidate_bits &= match_bits
        if candidate_bits:  # the call updates reference counts even if it has no row to visit
            limit = _push_block_rows(codes, first_row, candidate_bits, query, limit, shortlist)


@jit_kernel
def _scan_planes(
    codes: np.ndarray,
    planes: np.ndarray,
    start: int,
    stop: int,
    bitmap: np.ndarray,
    query: tuple[int, ...],
    plan: np.ndarray,
    match_bitmap: np.ndarray,
    is_cache_cold: bool,
    shortlist: np.ndarray,
) -> None:
    """Like `_scan_codes`, but preselect rows with the bit planes. `start` and `stop` must be block boundaries.

    `match_bitmap` is int64 `(WORDS_PER_PLANE,)` scratch space. `is_cache_cold` is true for the first query to read a
    tile, which prefetches it.
    """
    block_words = planes.shape[1] * WORDS_PER_PLANE
    limit = _get_distance_limit(shortlist)
    for first_row in range(start, stop, PLANE_BLOCK_ROWS):
        block_offset = first_row // PLANE_BLOCK_ROWS * block_words
        if limit and match_plane_block(planes, block_offset, block_words * is_cache_cold, plan, limit, match_bitmap):
            for i in range(WORDS_PER_PLANE):
                candidate_bits = match_bitmap[i] & (bitmap[first_row // ROWS_PER_MASK_WORD + i] if len(bitmap) else -1)
                if candidate_bits:
                    word_row = first_row + i * ROWS_PER_MASK_WORD
                    limit = _push_block_rows(codes, word_row, candidate_bits, query, limit, shortlist)


@jit_kernel
def scan_hamming_top_k(
    codes: np.ndarray,
    planes: np.ndarray,
    start: int,
    stop: int,
    bitmap: np.ndarray,
    queries: np.ndarray,
    code_template: tuple[int, ...],
    k: int,
    radius: int,
    ranks: np.ndarray,
) -> None:
    """Fill int64 `(queries, capacity)` `ranks` with the `k` nearest rows of `codes[start:stop]` within `radius`.

    `codes` is int64 `(rows, words)` and `queries` is int64 `(queries, words)`. `planes` is from `build_bit_planes`, or
    empty. `start` is a multiple of `PLANE_BLOCK_ROWS`. `bitmap` has a bit for each allowed row, or is empty to allow
    all. `code_template` is any tuple of length `words`, which makes that length a compile-time constant.
    """
    capacity = ranks.shape[1]
    tile_rows = HAMMING_SCAN.tile_code_words // len(code_template) // PLANE_BLOCK_ROWS * PLANE_BLOCK_ROWS
    shortlists = allocate_shortlists(min(HAMMING_SCAN.query_batch_size, len(queries)), capacity)
    plans = np.empty((len(shortlists), PLAN_HEADER_SIZE + 64 * len(code_template)), np.int64)
    match_bitmap = np.empty(WORDS_PER_PLANE, np.int64)
    for batch_start in range(0, len(queries), HAMMING_SCAN.query_batch_size):
        batch_size = min(HAMMING_SCAN.query_batch_size, len(queries) - batch_start)
        for i in range(batch_size):
            reset_shortlist(shortlists[i], k, capacity, radius)
            if len(planes):
                build_plane_plan(load_code(queries, batch_start + i, code_template), plans[i])
        for tile_start in range(start, stop, tile_rows):
            tile_stop = min(tile_start + tile_rows, stop)
            planes_stop = tile_stop // PLANE_BLOCK_ROWS * PLANE_BLOCK_ROWS if len(planes) else tile_start
            for i in range(batch_size):
                query = load_code(queries, batch_start + i, code_template)
                _scan_planes(
                    codes, planes, tile_start, planes_stop, bitmap, query, plans[i], match_bitmap, i == 0, shortlists[i]
                )
                _scan_codes(codes, planes_stop, tile_stop, bitmap, query, shortlists[i])
        for i in range(batch_size):
            write_sorted_ranks(shortlists[i], ranks[batch_start + i])
