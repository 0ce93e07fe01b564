"""The running top k of one query by Hamming distance, shared by the scan and multi-index hashing.

A *rank* is an int64 with a distance in its high bits and a row index or key in its low bits, so sorting ranks orders
ties by insertion. A *shortlist* is one int64 array: a header, a histogram of the candidates' distances, then their
ranks. The histogram gives the k-th distance in amortised constant time, without a heap's unpredictable branches.
"""

import numpy as np

from zerobit_service.index.kernels.jit import jit_inline, jit_kernel

RANK_DISTANCE_SHIFT = 48
RANK_KEY_MASK = (1 << RANK_DISTANCE_SHIFT) - 1
EMPTY_RESULT = np.iinfo(np.int64).max  # pads a result with fewer than k matches

# The indices of a shortlist's fields.
TOP_K = 0
CAPACITY = 1  # the number of results to keep: k, or more to include ties with the k-th
MAX_DISTANCE = 2  # the largest distance that can still enter the result
IN_RANGE_COUNT = 3  # the number of candidates within MAX_DISTANCE
STORED_COUNT = 4  # the number of stored ranks, including those now beyond MAX_DISTANCE
HISTOGRAM_START = 5
RANKS_START = HISTOGRAM_START + 513  # one bin for each distance from 0 to 512


@jit_kernel
def allocate_shortlists(query_count: int, capacity: int) -> np.ndarray:
    """Return uninitialised int64 `(query_count, length)` shortlists, with spare space so that pruning is rare."""
    return np.empty((query_count, RANKS_START + 4 * capacity + 64), np.int64)


@jit_kernel
def reset_shortlist(shortlist: np.ndarray, k: int, capacity: int, radius: int) -> None:
    """Initialise `shortlist` for a query for the `k` nearest rows within `radius`."""
    shortlist[: HISTOGRAM_START + radius + 1] = 0
    shortlist[TOP_K] = k
    shortlist[CAPACITY] = capacity
    shortlist[MAX_DISTANCE] = radius


@jit_kernel
def _sort_ranks(ranks: np.ndarray) -> None:
    """Sort int64 `(n,)` `ranks` in place: by insertion sort if few, else by LSD radix sort on the bytes that vary."""
    if len(ranks) <= 48:
        for i in range(1, len(ranks)):
            rank = ranks[i]
            while i and ranks[i - 1] > rank:
                ranks[i] = ranks[i - 1]
                i -= 1
            ranks[i] = rank
        return
    varying_bits = 0
    for rank in ranks:
        varying_bits |= rank ^ ranks[0]
    for shift in range(0, 64, 8):
        if varying_bits >> shift & 255:
            unsorted_ranks = ranks.copy()
            digit_offsets = np.zeros(257, np.int64)
            for rank in unsorted_ranks:
                digit_offsets[(rank >> shift & 255) + 1] += 1
            for digit in range(256):
                digit_offsets[digit + 1] += digit_offsets[digit]
            for rank in unsorted_ranks:
                ranks[digit_offsets[rank >> shift & 255]] = rank
                digit_offsets[rank >> shift & 255] += 1


@jit_kernel
def _prune_shortlist(shortlist: np.ndarray, sort_threshold: int) -> None:
    """Drop the ranks beyond MAX_DISTANCE. If at least `sort_threshold` remain, sort them and truncate to CAPACITY."""
    kept_count = 0
    for i in range(shortlist[STORED_COUNT]):
        rank = shortlist[RANKS_START + i]
        shortlist[RANKS_START + kept_count] = rank
        kept_count += rank >> RANK_DISTANCE_SHIFT <= shortlist[MAX_DISTANCE]
    if kept_count >= sort_threshold:
        _sort_ranks(shortlist[RANKS_START : RANKS_START + kept_count])
        excess_count = max(kept_count - shortlist[CAPACITY], 0)  # all of these are at MAX_DISTANCE
        shortlist[HISTOGRAM_START + shortlist[MAX_DISTANCE]] -= excess_count
        shortlist[IN_RANGE_COUNT] -= excess_count
        kept_count -= excess_count
    shortlist[STORED_COUNT] = kept_count


@jit_inline
def push_candidate(shortlist: np.ndarray, distance: int, row: int) -> None:
    """Add `row`, whose `distance` must not exceed MAX_DISTANCE, and lower MAX_DISTANCE to the k-th distance."""
    shortlist[RANKS_START + shortlist[STORED_COUNT]] = distance << RANK_DISTANCE_SHIFT | row
    shortlist[STORED_COUNT] += 1
    shortlist[HISTOGRAM_START + distance] += 1
    shortlist[IN_RANGE_COUNT] += 1
    while shortlist[IN_RANGE_COUNT] - shortlist[HISTOGRAM_START + shortlist[MAX_DISTANCE]] >= shortlist[TOP_K]:
        shortlist[IN_RANGE_COUNT] -= shortlist[HISTOGRAM_START + shortlist[MAX_DISTANCE]]
        shortlist[MAX_DISTANCE] -= 1
    if RANKS_START + shortlist[STORED_COUNT] == len(shortlist):
        _prune_shortlist(shortlist, 2 * shortlist[CAPACITY])


@jit_kernel
def write_sorted_ranks(shortlist: np.ndarray, ranks: np.ndarray) -> None:
    """Fill int64 `(capacity,)` `ranks` with the shortlist's ranks in ascending order, padded with `EMPTY_RESULT`."""
    _prune_shortlist(shortlist, np.int64(0))
    for i in range(len(ranks)):
        ranks[i] = shortlist[RANKS_START + i] if i < shortlist[STORED_COUNT] else EMPTY_RESULT
