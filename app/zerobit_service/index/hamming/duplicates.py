"""Connected components of the graph that joins codes within a Hamming radius, by union-find.

The code is split into `radius + 1` substrings; by the pigeonhole principle, two codes within the radius match exactly
in one of them. Only codes that share a substring are compared, and a large bucket of those is split recursively.
"""

from dataclasses import dataclass

import numpy as np

from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.kernels.jit import jit_kernel
from zerobit_service.index.kernels.simd import LANE_COUNT, compute_distance_mask, count_trailing_zeros, load_code
from zerobit_service.runtime.cancellation import raise_if_cancelled

_HASH_MULTIPLIERS = np.random.default_rng(0).integers(0, 2**63, 8, np.uint64) * 2 + 1  # odd, one per code word


@dataclass(frozen=True)
class DuplicateSearchConfig:
    """Heuristics that affect only speed and the latency of cancellation; not tuned."""

    max_pairwise_codes: int = 1_024  # up to this size, comparing all pairs of a bucket is faster than splitting it
    pair_batch_size: int = 1 << 26  # comparisons between checks for cancellation


DUPLICATE_SEARCH = DuplicateSearchConfig()


@jit_kernel
def _find_root(parents: np.ndarray, node: int) -> int:
    """Return the root of `node` in the int64 `(nodes,)` union-find forest `parents`, with path halving."""
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@jit_kernel
def _union_close_pairs(
    parents: np.ndarray,
    nodes: np.ndarray,
    codes: np.ndarray,
    bucket_ends: np.ndarray,
    start: int,
    code_template: tuple[int, ...],
    radius: int,
    budget: int,
) -> int:
    """Union `nodes[i]` and `nodes[j]` if their codes are within `radius`, for `start <= i < j < bucket_ends[i]`.

    `codes` is int64 `(len(nodes) + LANE_COUNT, words)`. Stops after about `budget` comparisons, and returns the `start`
    from which to resume.
    """
    cost = 0
    for i in range(start, len(nodes)):
        if cost > budget:
            return i
        code = load_code(codes, i, code_template)
        for block_start in range(i + 1, bucket_ends[i], LANE_COUNT):
            match_bits = compute_distance_mask(codes, block_start, code, radius + 1)
            match_bits &= (1 << min(bucket_ends[i] - block_start, LANE_COUNT)) - 1
            cost += LANE_COUNT
            while match_bits:
                root = _find_root(parents, nodes[i])
                other_root = _find_root(parents, nodes[block_start + count_trailing_zeros(match_bits)])
                parents[max(root, other_root)] = min(root, other_root)
                match_bits &= match_bits - 1
                cost += LANE_COUNT
    return len(nodes)


@jit_kernel
def _is_one_component(parents: np.ndarray, nodes: np.ndarray) -> bool:
    """Return whether all of int64 `(n,)` `nodes` have the same root."""
    root = _find_root(parents, nodes[0])
    for node in nodes:  # noqa: SIM110
        if _find_root(parents, node) != root:
            return False
    return True


def _compare_pairs(
    parents: np.ndarray, code_words: np.ndarray, nodes: np.ndarray, bucket_ends: np.ndarray, radius: int
) -> None:
    """Run `_union_close_pairs` to completion, in cancellable batches."""
    word_count = code_words.shape[1]
    padded_codes = np.concatenate([code_words[nodes], np.zeros((LANE_COUNT, word_count), np.int64)])
    start = 0
    while start < len(nodes):
        raise_if_cancelled()
        start = _union_close_pairs(
            parents,
            nodes,
            padded_codes,
            bucket_ends,
            start,
            (0,) * word_count,
            radius,
            DUPLICATE_SEARCH.pair_batch_size,
        )


def _partition_bits(codes: np.ndarray, substring_count: int) -> np.ndarray:
    """Return int64 `(substring_count, words)` masks that partition the bits of `(rows, words)` `codes`.

    Bits are assigned round-robin in order of decreasing variance, so that every substring is selective.
    """
    sample_bits = np.unpackbits(codes[:: 1 + len(codes) // 256].view(np.uint8), axis=1)
    bit_order = np.abs(sample_bits.mean(axis=0) - 0.5).argsort(kind="stable")
    is_in_substring = np.zeros((substring_count, len(bit_order)), bool)
    is_in_substring[np.arange(len(bit_order)) % substring_count, bit_order] = True
    return as_code_words(np.packbits(is_in_substring, axis=1))


def _link_by_substrings(parents: np.ndarray, code_words: np.ndarray, nodes: np.ndarray, radius: int) -> None:
    """Union every pair of `nodes` whose codes are within `radius`."""
    if _is_one_component(parents, nodes):
        return
    codes = code_words[nodes]
    bucketings = []  # for each substring: the nodes in bucket order, and the buckets' offsets
    for substring_mask in _partition_bits(codes, radius + 1):
        raise_if_cancelled()
        substrings = (codes & substring_mask).view(np.uint64)
        # A hash collision only adds comparisons.
        hashes = (substrings ^ substrings >> 32) @ _HASH_MULTIPLIERS[: len(substring_mask)]
        order = hashes.argsort()
        bucketings.append((nodes[order], np.flatnonzero(np.r_[True, np.diff(hashes[order]) != 0, True])))
    pair_count = sum(np.square(np.diff(offsets), dtype=float).sum() for _, offsets in bucketings)
    if 2 * pair_count > len(nodes) ** 2:  # the buckets would not halve the number of comparisons
        _compare_pairs(parents, code_words, nodes, np.full(len(nodes), len(nodes)), radius)
        return
    for sorted_nodes, offsets in bucketings:
        bucket_sizes = np.diff(offsets)
        is_large = bucket_sizes > DUPLICATE_SEARCH.max_pairwise_codes
        bucket_ends = np.repeat(np.where(is_large, 0, offsets[1:]), bucket_sizes)
        _compare_pairs(parents, code_words, sorted_nodes, bucket_ends, radius)
        for bucket in np.flatnonzero(is_large):
            _link_by_substrings(parents, code_words, sorted_nodes[offsets[bucket] : offsets[bucket + 1]], radius)


def label_connected_components(code_words: np.ndarray, radius: int) -> np.ndarray:
    """Return int64 `(rows,)` component labels, not necessarily consecutive, for int64 `(rows, words)` codes."""
    word_count = code_words.shape[1]
    scalar_codes = code_words[:, 0] if word_count == 1 else code_words.view(f"V{8 * word_count}")[:, 0]
    _, distinct_rows, node_by_row = np.unique(scalar_codes, return_index=True, return_inverse=True)
    if radius == 0:
        return node_by_row
    parents = np.arange(len(distinct_rows))
    _link_by_substrings(parents, code_words[distinct_rows], np.arange(len(distinct_rows)), radius)
    while (parents[parents] != parents).any():
        parents = parents[parents]
    return parents[node_by_row]
