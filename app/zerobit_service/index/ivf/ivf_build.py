"""Builds the inverted file (IVF) of a segment's quantized embeddings, by spherical k-means.

A *slot* is an index into the storage order: by inverted list, then by row. A list's upper bound for a query is the mean
cosine of its members plus a margin of some standard deviations. The build calibrates two margins to the target recall:
one on the segment's items, and one on out-of-distribution queries. `ivf_search.search_inverted_lists` applies them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zerobit.model.networks import l2_normalize
from zerobit_service.index.arrays import as_read_only_view
from zerobit_service.index.ivf import ivf_search
from zerobit_service.index.ivf.ivf_search import QuantizedVectors
from zerobit_service.index.kernels import heap
from zerobit_service.index.kernels.dot_products import QUERY_PADDING
from zerobit_service.index.kernels.simd import LANE_COUNT
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP
from zerobit_service.index.thread_pool import CPU_COUNT, run_in_threads
from zerobit_service.runtime.cancellation import raise_if_cancelled

NO_SCORE_THRESHOLD = np.float32(-2)  # below every cosine


@dataclass(frozen=True)
class IvfBuildConfig:
    """Heuristics for clustering and calibration. `benchmarks/speed/nearest.py` measures the recall that they give."""

    min_vectors: int = 8_192  # fewer vectors get no inverted lists, and are searched exhaustively
    min_indexed_centroids: int = 512  # this many centroids get their own IVF, to speed up the assignment step
    list_count_factor: float = 1.5  # the number of lists is this times the square root of the number of vectors
    max_list_count: int = 16_384  # assignments are int16, so this must stay below 32,768
    kmeans_samples_per_list: int = 32  # training vectors per centroid
    kmeans_iterations: int = 6  # passes over the training vectors
    assignment_batch_size: int = 2_048  # vectors per kernel call
    chunk_size: int = 65_536  # vectors between checks for cancellation
    in_distribution_query_count: int = 256  # stored vectors that calibrate the margin
    out_of_distribution_query_count: int = 128  # synthetic queries that calibrate the wide margin
    calibration_k: int = 10  # true neighbours per calibration query
    target_recall: float = 0.998  # the fraction of those neighbours that a margin must cover
    min_margin_sigmas: float = 3.0  # the lower limit of a calibrated margin, in standard deviations


IVF_BUILD = IvfBuildConfig()


class InvertedLists(NamedTuple):
    """The coarse quantizer, the slot range of each list, and the statistics of its bound."""

    centroids: np.ndarray  # int8 (lists + padding, dims), padded as in `QuantizedVectors`
    centroid_inverse_norms: np.ndarray  # float32 (lists + LANE_COUNT,)
    list_offsets: np.ndarray  # int64 (lists + 1,) slots
    mean_cosines: np.ndarray  # float32 (lists,): the members' mean cosine with the centroid
    bound_margins: np.ndarray  # float32 (lists,): the bound minus the mean, for a query orthogonal to the centroid
    wide_bound_margins: np.ndarray  # float32 (lists,): the same for an out-of-distribution query


def quantize_queries(unit_vectors: np.ndarray) -> np.ndarray:
    """Convert unit-length float `(queries, dims)` vectors to int16."""
    return np.rint(unit_vectors * 32_000).astype(np.int16)


def gather_quantized_vectors(quantized: np.ndarray, indices: np.ndarray, row_indices: np.ndarray) -> QuantizedVectors:
    """Copy and pad int8 `quantized[indices]`. Results report each vector as its element of int32 `row_indices`."""
    padding = np.zeros(LANE_COUNT + -(-QUERY_PADDING // quantized.shape[1]), np.int32)
    vectors = ivf_search.gather_vectors(as_read_only_view(quantized), np.concatenate([indices, padding]))
    inverse_norms = ivf_search.compute_inverse_norms(vectors[: len(row_indices) + LANE_COUNT])
    padded_rows = np.concatenate([row_indices, padding[:LANE_COUNT]])
    return QuantizedVectors(*map(as_read_only_view, (vectors, inverse_norms, padded_rows)))


def search_exhaustively(
    chunks: Iterable[QuantizedVectors], bitmap: np.ndarray, queries: np.ndarray, min_scores: np.ndarray, k: int
) -> np.ndarray:
    """Return int64 `(queries, k)` heaps of the rows in `bitmap` with the highest cosines.

    `queries` is int16 `(queries, dims)`. Cosines below float32 `(queries,)` `min_scores` are excluded.
    """
    heaps = np.full((len(queries), k), heap.EMPTY_ENTRY)
    thresholds = min_scores.copy()
    for chunk in chunks:
        raise_if_cancelled()
        ivf_search.scan_vectors(chunk, bitmap, queries, thresholds, heaps)
    return heaps


def search_vectors(
    stored: QuantizedVectors,
    lists: InvertedLists | None,
    bitmap: np.ndarray,
    queries: np.ndarray,
    min_scores: np.ndarray,
    k: int,
) -> np.ndarray:
    """Like `search_exhaustively`, but through `lists` if there are any. `stored` must be in their slot order."""
    if lists is None:
        return search_exhaustively([stored], bitmap, queries, min_scores, k)
    return ivf_search.search_inverted_lists(stored, bitmap, queries, min_scores, k, *lists)


def build_ivf_arrays(quantized: np.ndarray, min_ivf_vectors: int | None = None) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the named chunks of an `IVFIndex` of int8 `(rows, dims)` vectors. The build is deterministic.

    The names are "slots" (each row's slot), the fields of `QuantizedVectors`, and those of `InvertedLists` if there are
    at least `min_ivf_vectors` rows.
    """
    lists, row_by_slot = _build_inverted_lists(quantized, min_ivf_vectors or IVF_BUILD.min_vectors)
    slots = np.empty_like(row_by_slot)
    slots[row_by_slot] = np.arange(len(row_by_slot), dtype=np.int32)
    yield "slots", slots
    if lists:
        yield from lists._asdict().items()
    chunk_size = IVF_BUILD.chunk_size
    for start in range(0, len(row_by_slot), chunk_size):
        raise_if_cancelled()
        rows = row_by_slot[start : start + chunk_size]
        is_last_chunk = start + chunk_size >= len(row_by_slot)  # only the last chunk keeps its padding
        for name, chunk in gather_quantized_vectors(quantized, rows, rows)._asdict().items():
            yield name, chunk if is_last_chunk else chunk[:chunk_size]


def _build_inverted_lists(quantized: np.ndarray, min_vectors: int) -> tuple[InvertedLists | None, np.ndarray]:
    """Return the lists, or None for fewer than `min_vectors` vectors, and the int32 row at each slot."""
    if len(quantized) < min_vectors:
        return None, np.arange(len(quantized), dtype=np.int32)
    rng = np.random.default_rng(0)
    list_count = min(round(IVF_BUILD.list_count_factor * len(quantized) ** 0.5), IVF_BUILD.max_list_count)
    centroids = _train_centroids(quantized, list_count, rng)
    assignments, cosines = _assign_to_centroids(quantized, centroids)
    list_sizes = np.bincount(assignments, minlength=list_count)
    mean_cosines = np.bincount(assignments, cosines, list_count) / np.maximum(list_sizes, 1)
    residual_variances = 1 - np.bincount(assignments, cosines * cosines, list_count) / np.maximum(list_sizes, 1)
    residual_sigmas = np.sqrt(np.maximum(residual_variances, 1e-4) / quantized.shape[1])  # per dimension
    margin_sigmas = _calibrate_margins(quantized, centroids, assignments, mean_cosines, residual_sigmas, rng)

    nonempty_lists = np.flatnonzero(list_sizes).astype(np.int32)
    padded_centroids, inverse_norms, _ = gather_quantized_vectors(centroids, nonempty_lists, nonempty_lists)
    list_offsets = np.r_[0, np.cumsum(list_sizes[nonempty_lists])]
    statistics = (
        column[nonempty_lists].astype(np.float32)
        for column in (mean_cosines, *np.outer(margin_sigmas, residual_sigmas))
    )
    lists = InvertedLists(*map(as_read_only_view, (padded_centroids, inverse_norms, list_offsets, *statistics)))
    return lists, assignments.argsort(kind="stable").astype(np.int32)


def _train_centroids(quantized: np.ndarray, centroid_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return int8 `(centroid_count, dims)` centroids, by spherical k-means on a sample of the vectors."""
    sample_size = min(IVF_BUILD.kmeans_samples_per_list * centroid_count, len(quantized))
    sample = quantized[np.sort(rng.choice(len(quantized), sample_size, replace=False))]
    unit_sample = l2_normalize(sample.astype(np.float32))
    centroids = sample[rng.choice(len(sample), centroid_count, replace=False)]
    for _ in range(IVF_BUILD.kmeans_iterations):
        assignments = _assign_to_centroids(sample, centroids)[0]
        order = assignments.argsort(kind="stable")
        nonempty_lists, list_starts = np.unique(assignments[order], return_index=True)
        sums = np.add.reduceat(unit_sample[order], list_starts)
        centroids[nonempty_lists] = np.rint(sums * (127 / np.maximum(np.abs(sums).max(axis=1, keepdims=True), 1e-30)))
    return centroids


def _assign_to_centroids(quantized: np.ndarray, centroids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each vector's nearest centroid, int16 `(rows,)`, and its cosine with it, float32 `(rows,)`."""
    batch_size, chunk_size = IVF_BUILD.assignment_batch_size, IVF_BUILD.chunk_size
    assignments = np.empty(len(quantized), np.int16)
    cosines = np.empty(len(quantized), np.float32)
    centroid_lists, centroid_order = _build_inverted_lists(centroids, IVF_BUILD.min_indexed_centroids)
    stored_centroids = gather_quantized_vectors(centroids, centroid_order, centroid_order)
    min_scores = np.full(batch_size, NO_SCORE_THRESHOLD)

    def assign_batch(start: int) -> np.ndarray:
        queries = quantized[start : start + batch_size].astype(np.int16)
        return search_vectors(stored_centroids, centroid_lists, ALL_ROWS_BITMAP, queries, min_scores, 1).ravel()

    for start in range(0, len(quantized), chunk_size):
        raise_if_cancelled()
        stop = min(start + chunk_size, len(quantized))
        tasks = [(batch_start,) for batch_start in range(start, stop, batch_size)]
        entries = np.concatenate(run_in_threads(assign_batch, tasks, min(CPU_COUNT, len(tasks))))
        assignments[start:stop] = heap.unpack_rows(entries)
        cosines[start:stop] = heap.unpack_scores(entries)
    return assignments, cosines


def _calibrate_margins(
    quantized: np.ndarray,
    centroids: np.ndarray,
    assignments: np.ndarray,
    mean_cosines: np.ndarray,
    residual_sigmas: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the in-distribution and out-of-distribution margins, as multiples of `residual_sigmas`.

    A true neighbour is found if its list's bound reaches the query's k-th score. Each margin is the `target_recall`
    quantile of what that requires, and the second is at least the first.
    """
    queries = _sample_calibration_queries(quantized, centroids, assignments, rng)
    row_chunks = np.array_split(np.arange(len(quantized), dtype=np.int32), -(-len(quantized) // IVF_BUILD.chunk_size))
    chunks = (gather_quantized_vectors(quantized, rows, rows) for rows in row_chunks)
    min_scores = np.full(len(queries), NO_SCORE_THRESHOLD)
    heaps = search_exhaustively(
        chunks, ALL_ROWS_BITMAP, quantize_queries(queries), min_scores, IVF_BUILD.calibration_k + 1
    )
    neighbors = np.sort(heaps)[:, :-1]  # a stored query's best match is itself
    neighbor_lists = assignments[heap.unpack_rows(neighbors)]
    kth_scores = heap.unpack_scores(neighbors[:, 0].copy())[:, None]
    centroid_cosines = np.take_along_axis(
        queries @ l2_normalize(centroids.astype(np.float32)).T, neighbor_lists, axis=1
    )
    centroid_sines = np.sqrt(1.01 - centroid_cosines * centroid_cosines)
    mean_scores = mean_cosines[neighbor_lists] * centroid_cosines
    required_sigmas = (kth_scores - mean_scores) / (residual_sigmas[neighbor_lists] * centroid_sines)
    margins = [
        np.quantile(sigmas, IVF_BUILD.target_recall)
        for sigmas in np.split(required_sigmas, [IVF_BUILD.in_distribution_query_count])
    ]
    return np.maximum.accumulate(np.maximum(margins, IVF_BUILD.min_margin_sigmas))


def _sample_calibration_queries(
    quantized: np.ndarray, centroids: np.ndarray, assignments: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return unit float32 `(queries, dims)`: stored vectors, followed by random combinations of their residuals.

    The combinations are a hard case for the bound. They are far from every centroid, so many lists compete, and they
    are aligned with the within-list covariance, so the members' cosines with them have a high variance.
    """
    rows = np.sort(rng.choice(len(quantized), IVF_BUILD.in_distribution_query_count, replace=False))
    vectors = l2_normalize(quantized[rows].astype(np.float32))
    assigned_centroids = l2_normalize(centroids[assignments[rows]].astype(np.float32))
    residuals = l2_normalize(vectors - (vectors * assigned_centroids).sum(axis=1, keepdims=True) * assigned_centroids)
    coefficients = rng.standard_normal((IVF_BUILD.out_of_distribution_query_count, len(rows)), np.float32)
    return np.r_[vectors, l2_normalize(coefficients @ residuals)]
