"""An immutable set of codes in a Faiss binary index, searched by numba kernels that read Faiss's buffer."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, cast

import faiss
import numpy as np

from zerobit_service.index.hamming import multi_index, planner
from zerobit_service.index.hamming.bit_planes import PLANE_BLOCK_ROWS, build_bit_planes
from zerobit_service.index.hamming.multi_index import MultiIndexTables
from zerobit_service.index.hamming.scan import scan_hamming_top_k
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP, RowMask
from zerobit_service.index.thread_pool import CPU_COUNT, run_in_threads

NO_BIT_PLANES = np.frombuffer(b"", np.int64).reshape(0, 1, 1)  # read-only, so it has the numba type of real planes


def build_hamming_lookups(code_words: np.ndarray, bits: int) -> Iterable[tuple[str, np.ndarray]]:
    """Return named chunks of the bit planes or multi-index tables for int64 `(rows, words)` codes.

    There are no chunks if the codes are too few for either structure to be faster than a plain scan.
    """
    config = planner.HAMMING_PLANNER
    if bits > 64:
        return build_bit_planes(code_words) if len(code_words) >= config.min_bit_plane_rows else ()
    if len(code_words) >= config.min_multi_index_rows:
        return multi_index.build_multi_index_tables(code_words, bits)
    return ()


class _BorrowedBuffer:
    """Exposes `array` through the array interface, and keeps alive the `owner` of its memory."""

    def __init__(self, array: np.ndarray, owner: object) -> None:
        self.__array_interface__ = array.__array_interface__
        self._references = array, owner


class HammingIndex:
    """Exact k-nearest-neighbour search. It is immutable, so Faiss cannot reallocate the buffer during a search."""

    def __init__(self, code_words: np.ndarray, bits: int, lookups: Mapping[str, np.ndarray]) -> None:
        """`code_words` is int64 `(rows, words)`, and `lookups` has the arrays from `build_hamming_lookups`."""
        self.bits = bits
        self.bit_planes = lookups.get("planes", NO_BIT_PLANES)
        self.multi_index_tables = (
            MultiIndexTables(*(lookups[name] for name in MultiIndexTables._fields)) if "high_bits" in lookups else None
        )
        self.faiss_index = cast(Any, faiss.IndexBinaryFlat(64 * code_words.shape[1]))  # the stubs omit `xb`
        self.faiss_index.add(code_words.view(np.uint8))
        buffer = faiss.rev_swig_ptr(self.faiss_index.xb.data(), code_words.nbytes) if len(code_words) else code_words
        self.code_words = np.asarray(_BorrowedBuffer(buffer.view(np.int64).reshape(code_words.shape), self.faiss_index))
        self._code_template = (0,) * code_words.shape[1]

    def search(
        self,
        queries: np.ndarray,
        k: int,
        radius: int | None = None,
        mask: RowMask | None = None,
        threads: int = CPU_COUNT,
        capacity: int = 0,
    ) -> np.ndarray:
        """Return the sorted ranks (see `top_k`) of the `k` nearest rows in `mask` that are within `radius`.

        `queries` is int64 `(queries, words)`, from `as_code_words`. The result is int64 `(queries, max(k, capacity))`;
        the columns after `k` hold ties with the k-th distance.
        """
        row_count, word_count = self.code_words.shape
        capacity = max(capacity, k)
        radius = self.bits if radius is None else min(radius, self.bits)
        bitmap, allowed_count = (ALL_ROWS_BITMAP, row_count) if mask is None else mask
        scan_cost, can_use_bit_planes, can_use_tables = planner.plan_search(row_count, allowed_count, k, radius)
        planes = self.bit_planes if can_use_bit_planes else NO_BIT_PLANES
        tables = self.multi_index_tables if can_use_tables else None

        def scan_rows(batch: np.ndarray, start: int = 0, stop: int = row_count) -> np.ndarray:
            ranks = np.empty((len(batch), capacity), np.int64)
            scan_hamming_top_k(
                self.code_words, planes, start, stop, bitmap, batch, self._code_template, k, radius, ranks
            )
            return ranks

        def search_batch(batch: np.ndarray) -> np.ndarray:
            if tables is None:
                return scan_rows(batch)
            ranks = np.empty((len(batch), capacity), np.int64)
            budget = planner.compute_probe_budget(tables, k, scan_cost, row_count, len(batch))
            abandoned_queries = multi_index.search_multi_index(*tables, bitmap, batch, k, radius, budget, ranks)
            if len(abandoned_queries):
                ranks[abandoned_queries] = scan_rows(batch[abandoned_queries])
            return ranks

        config = planner.HAMMING_PLANNER
        is_cheap = scan_cost * word_count * len(queries) < config.min_parallel_code_words
        if threads == 1 or is_cheap or (tables and len(queries) < config.min_parallel_table_queries):
            return search_batch(queries)
        if len(queries) > 1:
            # A scan reuses each tile for all the queries of a batch, so it prefers large batches. The tables do not.
            batch_count = max(threads, min(len(queries) // 8, 3 * threads)) if tables else threads
            tasks = [(batch,) for batch in np.array_split(queries, min(batch_count, len(queries)))]
            return np.concatenate(run_in_threads(search_batch, tasks, threads))
        block_count = row_count // PLANE_BLOCK_ROWS
        starts = [block_count * thread_index // threads * PLANE_BLOCK_ROWS for thread_index in range(threads)]
        partial_ranks = run_in_threads(
            scan_rows, [(queries, *span) for span in pairwise([*starts, row_count])], threads
        )
        return np.sort(np.concatenate(partial_ranks, axis=1))[:, :capacity].copy()
