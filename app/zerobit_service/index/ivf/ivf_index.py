"""One segment's quantized embeddings, and nearest-neighbour search of them by cosine."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from zerobit_service.index.arrays import as_read_only_view
from zerobit_service.index.ivf import ivf_build, ivf_search
from zerobit_service.index.ivf.ivf_build import InvertedLists, gather_quantized_vectors, search_exhaustively
from zerobit_service.index.ivf.ivf_search import QuantizedVectors
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP, RowMask
from zerobit_service.index.thread_pool import CPU_COUNT, run_in_threads


@dataclass(frozen=True)
class IvfSearchConfig:
    """Heuristics for query planning. `benchmarks/speed/agreement.py` measures the effect of widened margins."""

    max_exhaustive_rows: int = 8_192  # if a mask allows at most this many rows, they are gathered and all scored
    exhaustive_mask_ratio: int = 40  # likewise if it allows at most one row in this many
    gather_batch_size: int = 1 << 12  # rows gathered at a time, so that they stay in the CPU cache
    min_parallel_queries: int = 32  # a smaller batch runs on the calling thread
    # Replicas and shards have the same items in different lists. They multiply their margins by this, to agree.
    replica_margin_factor: float = 1.5


IVF_SEARCH = IvfSearchConfig()


class IVFIndex:
    """Stores the vectors in slot order (see `ivf_build`), but is indexed by row, like an int8 `(rows, dims)` array."""

    def __init__(self, lookups: Mapping[str, np.ndarray]) -> None:
        """`lookups` has the arrays from `ivf_build.build_ivf_arrays`."""
        self.slots = lookups["slots"]
        self._padded_vectors = QuantizedVectors(*map(lookups.__getitem__, QuantizedVectors._fields))
        self.stored_vectors = self._padded_vectors.vectors[: len(self.slots)]
        self.row_indices = self._padded_vectors.row_indices[: len(self.slots)]
        self._inverted_lists = (
            InvertedLists(*map(lookups.__getitem__, InvertedLists._fields)) if "centroids" in lookups else None
        )

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        return ivf_search.gather_vectors(self.stored_vectors, self.slots[rows].copy())

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return self[:]

    def compute_cosines(self, queries: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return float32 `(queries, n)` cosines between each int16 `queries[i]` and the vectors of `rows[i]`.

        A row index out of range is clipped to the last row.
        """
        return ivf_search.compute_cosines_at_slots(self._padded_vectors, self.slots.take(rows, mode="clip"), queries)

    def search(
        self, queries: np.ndarray, min_scores: np.ndarray, k: int, mask: RowMask | None, widen_margins: bool = False
    ) -> np.ndarray:
        """Return int64 `(queries, k)` unsorted heap entries: the rows in `mask` with the highest cosines.

        `queries` is int16 `(queries, dims)`. Cosines below float32 `(queries,)` `min_scores` are excluded.
        """
        row_count, lists = len(self.slots), self._inverted_lists
        if mask is not None and mask.row_count <= (
            row_count // 2
            if lists is None
            else max(IVF_SEARCH.max_exhaustive_rows, row_count // IVF_SEARCH.exhaustive_mask_ratio)
        ):
            return self._search_rows(ivf_search.find_set_bits(mask.bitmap), queries, min_scores, k)
        if lists and widen_margins:
            lists = lists._replace(
                bound_margins=as_read_only_view(IVF_SEARCH.replica_margin_factor * lists.bound_margins),
                wide_bound_margins=as_read_only_view(IVF_SEARCH.replica_margin_factor * lists.wide_bound_margins),
            )
        bitmap = ALL_ROWS_BITMAP if mask is None else mask.bitmap

        def search_batch(batch: np.ndarray, batch_min_scores: np.ndarray) -> np.ndarray:
            return ivf_build.search_vectors(self._padded_vectors, lists, bitmap, batch, batch_min_scores, k)

        thread_count = 1 if len(queries) < IVF_SEARCH.min_parallel_queries else min(CPU_COUNT, len(queries) // 8)
        if thread_count == 1:
            return search_batch(queries, min_scores)
        tasks = list(zip(np.array_split(queries, thread_count), np.array_split(min_scores, thread_count), strict=True))
        return np.concatenate(run_in_threads(search_batch, tasks, thread_count))

    def _search_rows(self, rows: np.ndarray, queries: np.ndarray, min_scores: np.ndarray, k: int) -> np.ndarray:
        """Gather `rows` in batches, and score them all."""
        batch_size = IVF_SEARCH.gather_batch_size
        batches = (rows[start : start + batch_size] for start in range(0, len(rows) or 1, batch_size))
        chunks = (gather_quantized_vectors(self.stored_vectors, self.slots.take(batch), batch) for batch in batches)
        return search_exhaustively(chunks, ALL_ROWS_BITMAP, queries, min_scores, k)
