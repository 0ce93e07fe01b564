"""The default backend, which keeps the index and runs bulk encoding in this process. `ray_backend` distributes both."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

from zerobit.model import Model
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.index.interface import SearchIndex
from zerobit_service.index.local import LocalIndex
from zerobit_service.index.segments.files import IndexDirectory
from zerobit_service.index.warmup import compile_kernels
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.rows import EncodedItems


def prefetch_encoded_batches(
    batches: Iterable[ItemBatch],
    submit_batch: Callable[[ItemBatch], Any],
    wait_for_result: Callable[[Any], EncodedItems],
    prefetch_count: int,
) -> Iterator[tuple[ItemBatch, EncodedItems]]:
    """Yield each batch with its encoding, in order, while up to `prefetch_count` later batches are in flight."""
    submissions = ((batch, submit_batch(batch)) for batch in batches)
    in_flight = deque(islice(submissions, prefetch_count))
    while in_flight:
        in_flight.extend(islice(submissions, 1))
        batch, future = in_flight.popleft()
        yield batch, wait_for_result(future)


class LocalBackend:
    """Creates in-process indexes that are saved in `directory`.

    `precompile_kernels` compiles all kernels before an index is created or loaded, so that no request waits for the
    JIT compiler. `is_shared` means that other replicas use the same database.
    """

    def __init__(self, directory: Path, precompile_kernels: bool = False, is_shared: bool = False) -> None:
        self._index_directory = IndexDirectory(directory)
        self._precompile_kernels = precompile_kernels
        self._is_shared = is_shared

    def _warm_up_kernels(self, registry: ClassRegistry) -> None:
        if self._precompile_kernels:
            compile_kernels(registry.model.bits, registry.predictor.scorer)

    def create_index(self, registry: ClassRegistry) -> SearchIndex:
        self._warm_up_kernels(registry)
        return LocalIndex(self._index_directory, registry.model.bits, registry.predictor, self._is_shared)

    def load_saved_index(self, registry: ClassRegistry) -> tuple[SearchIndex, Any] | None:
        """Return the saved index and the fields of the `CatalogVersion` that it reflects, or None if none is usable."""
        self._warm_up_kernels(registry)
        saved_index = self._index_directory.load_segments(registry.model.bits, registry.model.digest)
        if saved_index is None:
            return None
        segments, version_fields = saved_index
        index = LocalIndex(self._index_directory, registry.model.bits, registry.predictor, self._is_shared, segments)
        return index, version_fields

    def encode_batches(self, model: Model, batches: Iterable[ItemBatch]) -> Iterator[tuple[ItemBatch, EncodedItems]]:
        """Encode `batches` in order. A thread encodes the next batch while the caller stores the current one."""
        with ThreadPoolExecutor(1) as executor:
            yield from prefetch_encoded_batches(
                batches, lambda batch: executor.submit(batch.encode, model), Future.result, prefetch_count=1
            )
