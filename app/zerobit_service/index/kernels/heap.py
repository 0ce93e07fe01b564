"""A fixed-size min-heap of int64 entries that keeps the k highest scores.

An *entry* has a float32 score in its high 32 bits and a complemented row index in its low 32 bits. Comparing entries
as integers orders them by score, and prefers the lower row in a tie.
"""

import numpy as np

from zerobit_service.index.kernels.jit import jit_inline, jit_kernel, jit_without_refcounts

EMPTY_ENTRY = np.iinfo(np.int64).min
ENTRY_ROW_MASK = (1 << 32) - 1
MAX_SORTED_HEAP_SIZE = 32  # a heap up to this size is kept sorted, which needs no unpredictable branch; a heuristic


@jit_inline
def pack_entry(score: float, row: int) -> np.int64:
    """Return the entry for `score` and `row`. Flipping a negative float's magnitude bits makes it sort as an int."""
    score_bits = np.int64(np.float32(score).view(np.int32))
    return (score_bits ^ (score_bits >> 31 & 0x7FFFFFFF)) << 32 | (ENTRY_ROW_MASK - row)


@jit_inline
def unpack_score(entry: int) -> np.float32:
    """Return the score of one entry."""
    score_bits = entry >> 32
    return np.int32(score_bits ^ (score_bits >> 31 & 0x7FFFFFFF)).view(np.float32)


@jit_inline
def get_min_score(heap: np.ndarray) -> np.float32:
    """Return the lowest score in int64 `(k,)` `heap`, or -inf if it is not full."""
    return np.float32(-np.inf) if heap[0] == EMPTY_ENTRY else unpack_score(heap[0])


@jit_without_refcounts
def push_entry(heap: np.ndarray, entry: int) -> None:
    """Replace the minimum of int64 `(k,)` `heap` with `entry`, if `entry` is greater."""
    index = 0
    if entry <= heap[0]:
        return
    if len(heap) <= MAX_SORTED_HEAP_SIZE:
        for index in range(1, len(heap)):  # with `max` outermost, this would be a masked store, which is slow on AMD
            heap[np.uint64(index - 1)] = min(heap[np.uint64(index)], max(heap[np.uint64(index - 1)], entry))
        heap[index] = max(heap[index], entry)
        return
    while 2 * index + 1 < len(heap):
        left, right = 2 * index + 1, min(2 * index + 2, len(heap) - 1)
        child = right if heap[right] < heap[left] else left
        if heap[child] >= entry:
            break
        heap[index] = heap[child]
        index = child
    heap[index] = entry


def unpack_rows(entries: np.ndarray) -> np.ndarray:
    """Return the int64 row indices of `entries`, in the same shape."""
    return ENTRY_ROW_MASK - (entries & ENTRY_ROW_MASK)


@jit_kernel
def unpack_nonempty_rows(heaps: np.ndarray) -> np.ndarray:
    """Return the row indices of the non-empty entries of `(queries, k)` `heaps`, flattened in row-major order."""
    entries = heaps.ravel()
    return ENTRY_ROW_MASK - (entries[entries != EMPTY_ENTRY] & ENTRY_ROW_MASK)


@jit_kernel
def unpack_scores(entries: np.ndarray) -> np.ndarray:
    """Return the float32 `(n,)` scores of int64 `(n,)` `entries`."""
    scores = np.empty(len(entries), np.float32)
    for i, entry in enumerate(entries):
        scores[i] = unpack_score(entry)
    return scores


@jit_kernel
def add_to_score(entry: int, increment: float) -> int:
    """Return `entry` with `increment` added to its score."""
    return pack_entry(unpack_score(entry) + increment, ENTRY_ROW_MASK - (entry & ENTRY_ROW_MASK))
