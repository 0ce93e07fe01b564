"""Kernels that find the quantized embeddings with the highest cosines. Each query's result is a heap (see `heap`).

A vector is first scored with an int8 copy of the query, and with the int16 query only if that score plus its error
bound reaches the threshold. Dot products are integer, so a score does not depend on the CPU's order of summation.
"""

from typing import NamedTuple

import numpy as np

from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT
from zerobit_service.index.kernels.dot_products import (
    QUERY_PADDING,
    compute_approximate_cosines,
    compute_dot_product,
    compute_threshold_mask,
)
from zerobit_service.index.kernels.heap import (
    EMPTY_ENTRY,
    ENTRY_ROW_MASK,
    get_min_score,
    pack_entry,
    push_entry,
    unpack_score,
)
from zerobit_service.index.kernels.jit import jit_kernel, jit_without_refcounts
from zerobit_service.index.kernels.simd import CACHE_LINE_BYTES, LANE_COUNT, count_trailing_zeros, popcount, prefetch


class IvfKernelConfig(NamedTuple):
    """Heuristics that are compiled into the kernels; no tuning run is recorded."""

    tile_size: int = 256  # vectors that all queries read while they are in the CPU cache
    prefetch_distance: int = 32  # vectors between a prefetch and its use
    error_bound_sigmas: float = 5.5  # the error bound of an int8 query, in standard deviations of its rounding error
    # Lists are probed in rounds, so that the less promising ones face a higher threshold. Each round takes the lists
    # whose bound is within this much of the query's highest bound.
    probe_round_widths: tuple[float, ...] = (0.05, 0.4, 4.0)


IVF_KERNELS = IvfKernelConfig()


class QuantizedVectors(NamedTuple):
    """The vectors to search, indexed by slot. Each array has padding at its end for `dot_products` to read."""

    vectors: np.ndarray  # int8 (slots + padding, dims)
    inverse_norms: np.ndarray  # float32 (slots + LANE_COUNT,): reciprocal L2 norms
    row_indices: np.ndarray  # int32 (slots + LANE_COUNT,): the row that results report for each slot


class QuantizedQueries(NamedTuple):
    """Queries in the layouts of `dot_products`. A scale converts a dot product to that of the unit-length query."""

    int16_queries: np.ndarray  # int16 (queries, padded dims)
    int16_scales: np.ndarray  # float32 (queries,)
    int8_queries: np.ndarray  # int8 (queries, 2, padded dims): magnitudes and sign masks
    int8_offsets: np.ndarray  # int32 (queries,): the sum of the negative elements' magnitudes
    int8_scales: np.ndarray  # float32 (queries,)
    error_bounds: np.ndarray  # float32 (queries,): by how much the int8 query may underestimate a cosine


@jit_kernel
def compute_inverse_norms(vectors: np.ndarray) -> np.ndarray:
    """Return float32 `(rows,)` reciprocal L2 norms of int8 `(rows, dims)` `vectors`; 1 for a zero vector."""
    inverse_norms = np.empty(len(vectors), np.float32)
    for row in range(len(vectors)):
        squared_norm = np.int32(0)
        for value in vectors[row]:
            squared_norm = np.int32(squared_norm + np.int32(value) * np.int32(value))
        inverse_norms[row] = 1 / np.sqrt(max(float(squared_norm), 1.0))
    return inverse_norms


@jit_kernel
def find_set_bits(bitmap: np.ndarray) -> np.ndarray:
    """Return the int32 indices of the set bits of int64 `(words,)` `bitmap`, in ascending order."""
    set_bit_count = 0
    for word in bitmap:
        set_bit_count += popcount(word)
    bit_indices = np.empty(set_bit_count, np.int32)
    written_count = 0
    for word_index, word in enumerate(bitmap):
        while word:
            bit_indices[written_count] = 64 * word_index + count_trailing_zeros(word)
            word &= word - 1
            written_count += 1
    return bit_indices


@jit_kernel
def gather_vectors(vectors: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return `vectors[indices]`, int8 `(len(indices), dims)`. Unlike NumPy indexing, it overlaps the cache misses."""
    dims = vectors.shape[1]
    gathered_vectors = np.empty((len(indices), dims), np.int8)
    for i in range(len(indices)):
        for byte_offset in range(0, dims if i + IVF_KERNELS.prefetch_distance < len(indices) else 0, CACHE_LINE_BYTES):
            prefetch(vectors, np.int64(indices[i + IVF_KERNELS.prefetch_distance]) * dims + byte_offset)
        source, target = vectors[indices[i]], gathered_vectors[i]
        for column in range(dims):
            target[column] = source[column]
    return gathered_vectors


@jit_kernel
def _prepare_queries(queries: np.ndarray) -> QuantizedQueries:
    """Pad int16 `(queries, dims)` `queries`, and compute their int8 copies, scales and error bounds.

    The rounding error of an element is uniform, with a standard deviation of `12**-0.5` quantization steps.
    """
    query_count, dims = queries.shape
    padded_dims = dims + -dims % QUERY_PADDING
    float_fields = np.empty((3, query_count), np.float32)
    int16_queries = np.zeros((query_count, padded_dims), np.int16)
    int8_queries = np.zeros((query_count, 2, padded_dims), np.int8)
    prepared_queries = QuantizedQueries(
        int16_queries, float_fields[0], int8_queries, np.empty(query_count, np.int32), float_fields[1], float_fields[2]
    )
    for query_index in range(query_count):
        max_magnitude = np.int32(1)
        squared_norm = np.int64(0)
        offset = np.int32(0)
        for i in range(dims):
            int16_queries[query_index, i] = value = np.int32(queries[query_index, i])
            max_magnitude = max(max_magnitude, np.int32(abs(value)))
            squared_norm = squared_norm + np.int32(value * value)
        norm = np.sqrt(max(float(squared_norm), 1.0))
        int8_factor = np.float32(127 / max_magnitude)
        for i in range(dims):
            value = np.int32(np.rint(int8_factor * np.float32(queries[query_index, i])))
            int8_queries[query_index, 0, i] = abs(value)
            int8_queries[query_index, 1, i] = value >> 31
            offset = np.int32(offset - (value & value >> 31))
        prepared_queries.int16_scales[query_index] = 1 / norm
        prepared_queries.int8_scales[query_index] = 1 / (int8_factor * norm)
        prepared_queries.int8_offsets[query_index] = offset
        prepared_queries.error_bounds[query_index] = IVF_KERNELS.error_bound_sigmas * 12**-0.5 / (int8_factor * norm)
    return prepared_queries


@jit_without_refcounts
def _compute_cosine(stored: QuantizedVectors, slot: int, queries: QuantizedQueries, query_index: int) -> np.float32:
    """Return the cosine between the vector at `slot` and one int16 query."""
    return (
        np.float32(compute_dot_product(stored.vectors, slot, queries.int16_queries, query_index))
        * stored.inverse_norms[slot]
        * queries.int16_scales[query_index]
    )


@jit_without_refcounts
def _scan_slots(
    stored: QuantizedVectors,
    bitmap: np.ndarray,
    start: int,
    stop: int,
    is_cache_cold: bool,
    queries: QuantizedQueries,
    query_index: int,
    heap: np.ndarray,
    threshold: float,
    scratch: np.ndarray,
) -> float:
    """Push the allowed vectors in slots `start` to `stop` whose cosine reaches `threshold` onto one query's heap.

    Returns the new threshold. `scratch` is float32 `(LANE_COUNT,)`, and `is_cache_cold` enables prefetching.
    """
    int8_query = queries.int8_queries, query_index, queries.int8_offsets[query_index], queries.int8_scales[query_index]
    dims = stored.vectors.shape[1]
    error_bound = queries.error_bounds[query_index]
    for first_slot in range(start, stop, LANE_COUNT):
        for byte_offset in range(0, LANE_COUNT * dims if is_cache_cold else 0, CACHE_LINE_BYTES):
            prefetch(stored.vectors, (first_slot + IVF_KERNELS.prefetch_distance) * dims + byte_offset)
        compute_approximate_cosines(stored.vectors, stored.inverse_norms, first_slot, *int8_query, scratch)
        candidate_bits = compute_threshold_mask(scratch, 0, stop - first_slot, threshold - error_bound)
        while candidate_bits:
            slot = first_slot + count_trailing_zeros(candidate_bits)
            candidate_bits &= candidate_bits - 1
            row = stored.row_indices[slot]
            if len(bitmap) and not bitmap[row >> 6] >> (row & 63) & 1:
                continue
            cosine = _compute_cosine(stored, slot, queries, query_index)
            if cosine >= threshold:
                push_entry(heap, pack_entry(cosine, row))
                threshold = max(threshold, get_min_score(heap))
    return threshold


@jit_kernel
def scan_vectors(
    stored: QuantizedVectors, bitmap: np.ndarray, queries: np.ndarray, thresholds: np.ndarray, heaps: np.ndarray
) -> None:
    """Push every vector that `bitmap` allows onto int64 `(queries, k)` `heaps`, by its cosine with each query.

    `queries` is int16 `(queries, dims)`. Float32 `(queries,)` `thresholds` holds the minimum cosines, and is raised in
    place to each full heap's minimum.
    """
    slot_count = len(stored.row_indices) - LANE_COUNT
    prepared_queries = _prepare_queries(queries)
    scratch = np.empty(LANE_COUNT, np.float32)
    for start in range(0, slot_count, IVF_KERNELS.tile_size):
        tile = start, min(start + IVF_KERNELS.tile_size, slot_count)
        for i in range(len(queries)):
            thresholds[i] = _scan_slots(
                stored, bitmap, *tile, not i, prepared_queries, i, heaps[i], thresholds[i], scratch
            )


@jit_kernel
def compute_cosines_at_slots(stored: QuantizedVectors, slots: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Return float32 `(queries, n)` cosines between each int16 `queries[i]` and the vectors at `slots[i]`."""
    cosines = np.empty(slots.size, np.float32)
    prepared_queries = _prepare_queries(queries)
    dims = queries.shape[1]
    flat_slots = slots.ravel()
    for i, slot in enumerate(flat_slots):
        prefetch_slot = np.int64(flat_slots[min(i + LANE_COUNT, len(flat_slots) - 1)])
        prefetch(stored.inverse_norms, prefetch_slot)
        for byte_offset in range(0, dims, CACHE_LINE_BYTES):
            prefetch(stored.vectors, prefetch_slot * dims + byte_offset)
        cosines[i] = _compute_cosine(stored, slot, prepared_queries, i // slots.shape[1])
    return cosines.reshape(slots.shape)


@jit_kernel
def search_inverted_lists(
    stored: QuantizedVectors,
    bitmap: np.ndarray,
    queries: np.ndarray,
    min_scores: np.ndarray,
    k: int,
    centroids: np.ndarray,
    centroid_inverse_norms: np.ndarray,
    list_offsets: np.ndarray,
    mean_cosines: np.ndarray,
    bound_margins: np.ndarray,
    wide_bound_margins: np.ndarray,
) -> np.ndarray:
    """Return int64 `(queries, k)` heaps like `scan_vectors`, probing only the lists whose bound reaches the k-th score.

    The arguments after `k` are the fields of `InvertedLists`. For a query at angle t to a list's centroid, the bound is
    `mean_cosine * cos(t) + error_bound + margin * sin(t)`. The mean cosine between two members is `mean_cosine**2`. A
    query whose k-th score is lower than that is out of distribution for the list, so the bound uses the wide margin up
    to that value.

    Queries share each list while it is in the CPU cache, but a query's result does not depend on the other queries.
    """
    query_count, list_count = len(queries), len(mean_cosines)
    prepared_queries = _prepare_queries(queries)
    heaps = np.full((query_count, k), EMPTY_ENTRY)
    thresholds = min_scores[:query_count].copy()
    scratch = np.empty(LANE_COUNT, np.float32)
    bounds = np.empty((query_count, list_count + LANE_COUNT), np.float32)  # set to -inf once a list is probed
    max_bounds = np.empty(query_count, np.float32)
    for i in range(query_count):
        query_bounds = bounds[i]
        max_bound_bits = np.int32(0)
        error_bound = prepared_queries.error_bounds[i]
        int8_query = prepared_queries.int8_queries, i, prepared_queries.int8_offsets[i], prepared_queries.int8_scales[i]
        for first_list in range(0, list_count, LANE_COUNT):
            compute_approximate_cosines(
                centroids, centroid_inverse_norms, first_list, *int8_query, query_bounds[first_list:]
            )
        for list_index in range(list_count):
            cosine, mean_cosine = query_bounds[list_index], mean_cosines[list_index]
            sine = np.sqrt(abs(np.float32(1.01) - cosine * cosine))
            # In a tight list, the rounding error in `cosine` is as large as the margin.
            mean_score = mean_cosine * cosine + error_bound
            wide_bound = min(mean_score + wide_bound_margins[list_index] * sine, mean_cosine * mean_cosine)
            query_bounds[list_index] = bound = max(mean_score + bound_margins[list_index] * sine, wide_bound)
            max_bound_bits = max(max_bound_bits, np.float32(bound).view(np.int32))  # an integer maximum vectorises
        max_bounds[i] = np.int32(max_bound_bits).view(np.float32)

    # In each round, the queries that will probe an inverted list form a linked list, from `head_links` through
    # `next_links`. `pending_bitmap` has a bit for each inverted list with at least one query.
    head_links = np.full(list_count, -1, np.int32)
    pending_bitmap = np.zeros(list_count // 64 + 1, np.int64)
    link_queries = np.empty(bounds.size, np.int32)
    next_links = np.empty(bounds.size, np.int32)
    for round_index, width in enumerate(IVF_KERNELS.probe_round_widths):
        link_count = 0
        for i in range(query_count):
            if round_index and (
                max_bounds[i] - np.float32(IVF_KERNELS.probe_round_widths[round_index - 1]) < thresholds[i]
            ):
                continue
            query_bounds = bounds[i]
            min_bound = max(thresholds[i], max_bounds[i] - np.float32(width))
            for first_list in range(0, list_count, LANE_COUNT):
                list_bits = compute_threshold_mask(query_bounds, first_list, list_count - first_list, min_bound)
                pending_bitmap[first_list >> 6] |= list_bits << (first_list & 63)
                while list_bits:
                    list_index = first_list + count_trailing_zeros(list_bits)
                    list_bits &= list_bits - 1
                    link_queries[link_count], next_links[link_count] = i, head_links[list_index]
                    head_links[list_index] = link_count
                    link_count += 1
        for list_index in find_set_bits(pending_bitmap):
            link = head_links[list_index]
            is_cache_cold = True
            slot_range = list_offsets[list_index], list_offsets[list_index + 1]
            while link >= 0:
                i = int(link_queries[link])
                link = next_links[link]
                if bounds[i, list_index] >= thresholds[i]:
                    thresholds[i] = _scan_slots(
                        stored,
                        bitmap,
                        *slot_range,
                        is_cache_cold,
                        prepared_queries,
                        i,
                        heaps[i],
                        thresholds[i],
                        scratch,
                    )
                    bounds[i, list_index] = -np.inf
                    is_cache_cold = False
            head_links[list_index] = -1
            pending_bitmap[list_index >> 6] = 0
    return heaps


@jit_kernel
def convert_entries_to_ranks(
    entries: np.ndarray, keys: np.ndarray, code_words: np.ndarray, query_code_words: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Convert `(queries, k)` heap entries to int64 ranks (see `top_k`) and float32 scores of the same shape.

    A rank has the key of the entry's row, and the Hamming distance from its code to the query's. `keys` is `(rows,)`,
    `code_words` is `(rows, words)` and `query_code_words` is `(queries, words)`.
    """
    ranks = np.full(entries.shape, EMPTY_RESULT)
    scores = np.full(entries.shape, np.float32(-np.inf))
    for entry in entries.ravel():
        prefetch(keys, ENTRY_ROW_MASK - (entry & ENTRY_ROW_MASK))
        prefetch(code_words, (ENTRY_ROW_MASK - (entry & ENTRY_ROW_MASK)) * code_words.shape[1])
    for query_index in range(len(entries)):
        for column in range(entries.shape[1]):
            entry = entries[query_index, column]
            if entry != EMPTY_ENTRY:
                row = ENTRY_ROW_MASK - (entry & ENTRY_ROW_MASK)
                distance = 0
                for word_index in range(code_words.shape[1]):
                    distance += popcount(code_words[row, word_index] ^ query_code_words[query_index, word_index])
                ranks[query_index, column] = distance << RANK_DISTANCE_SHIFT | keys[row]
                scores[query_index, column] = unpack_score(entry)
    return ranks, scores
