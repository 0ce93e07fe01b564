"""The index sharded by key over Ray actors. Each runs a `LocalIndex`; Ray handles placement, restarts and transport."""

import itertools
import math
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from zerobit.common.directories import create_temporary_directory
from zerobit.errors import ZerobitError, import_extra
from zerobit_service.errors import Unavailable
from zerobit_service.index.interface import RowSupplier, ShardLoader
from zerobit_service.index.local import LocalIndex
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.query_types import NeighborCandidates, NeighborQuery, Searcher
from zerobit_service.index.segments.builder import SegmentBuilder
from zerobit_service.index.segments.files import IndexDirectory
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.view import IndexView
from zerobit_service.index.warmup import compile_kernels
from zerobit_service.runtime.cancellation import raise_if_cancelled

ray = import_extra("ray", "ray")

NO_KEYS = np.empty(0, np.int64)


@dataclass(frozen=True)
class ShardTimeoutConfig:
    """Timeouts after which a shard counts as unavailable. They are heuristics; not tuned."""

    probe_seconds: int = 3  # for a health check, and for a background merge that need not be awaited
    call_seconds: int = 30  # for a search, or for one chunk of a write
    start_seconds: int = 300  # for starting an actor, which compiles the kernels, and for other long calls


SHARD_TIMEOUTS = ShardTimeoutConfig()


def _make_shard_unavailable_error() -> Unavailable:
    return Unavailable("An index shard is unreachable or is being rebuilt, so the result would be incomplete. Retry.")


def _serialize_in_band(value: Any) -> bytes:
    """Pickle `value` so that its writable arrays stay writable in the shard.

    Ray would deliver them read-only. That is another type to numba, so a request would compile every kernel again.
    """
    return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)


class ShardActor:
    """One shard, with a view for each version that a search may still request. After a restart it has no views."""

    def __init__(self, bits: int, predictor: ClassPredictor) -> None:
        compile_kernels(bits, predictor.scorer)
        self.resources = ExitStack()
        directory = IndexDirectory(self.resources.enter_context(create_temporary_directory(None)))
        self.index = LocalIndex(directory, bits, predictor, widen_margins=True)
        self.views: dict[int, Searcher] = {}
        self.staged_builders: dict[int, tuple[SegmentBuilder, int]] = {}  # by change id, with the chunks received
        self.commit_lock = threading.Lock()
        self.merge_lock = threading.Lock()

    def has_version(self, version: int) -> bool:
        return version in self.views

    def call_view_method(self, version: int, method_name: str, serialized_args: bytes) -> Any:
        if (view := self.views.get(version)) is None:
            raise _make_shard_unavailable_error()
        return getattr(view, method_name)(*pickle.loads(serialized_args))

    def stage_rows(self, change_id: int, rows: SegmentRows) -> None:
        """Buffer one chunk of a change until `commit_changes`."""
        staged_change = self.staged_builders.get(change_id)
        builder, chunk_count = staged_change or (SegmentBuilder(self.index.directory, self.index.bits), 0)
        self.staged_builders[change_id] = builder.add_rows([rows]), chunk_count + 1

    def commit_changes(
        self,
        change_id: int,
        expected_chunk_count: int,
        base_version: int | None,
        version: int,
        retained_versions: set[int],
        serialized_change: bytes,
    ) -> int:
        """Apply a staged change to `base_version`, or to an empty index if that is None, and publish it as `version`.

        `serialized_change` has the removed keys, and the predictor or None if it is unchanged. Returns the item count.
        """
        removed_keys, predictor = pickle.loads(serialized_change)
        with self.commit_lock:
            builder, chunk_count = self.staged_builders.get(change_id) or (SegmentBuilder(None, self.index.bits), 0)
            self.staged_builders = {
                staged_id: change for staged_id, change in self.staged_builders.items() if staged_id > change_id
            }
            has_wrong_base = base_version is not None and base_version != max(self.views, default=None)
            if chunk_count != expected_chunk_count or has_wrong_base:
                raise _make_shard_unavailable_error()
            predictor = predictor or self.index.view.predictor
            if base_version is None:
                self.index = LocalIndex(self.index.directory, self.index.bits, predictor, widen_margins=True)
            self.index.commit_changes(removed_keys, builder.build_segments(), predictor)
            retained_views = {key: view for key, view in self.views.items() if key in retained_versions}
            self.views = {**retained_views, version: self.index.view}
            return self.index.view.item_count

    def precompute_predictions(self, predictor: ClassPredictor) -> None:
        self.index.precompute_predictions(predictor)

    def merge_segments(self, merge_all: bool) -> None:
        if not self.merge_lock.acquire(blocking=merge_all):  # blocked calls would occupy the threads that searches need
            return
        try:
            if self.index.merge_segments(merge_all):
                with self.commit_lock:
                    self.views[max(self.views)] = self.index.view
            self.index.update_predictions()
        finally:
            self.merge_lock.release()


def collect_remote_results(
    calls: Sequence[Any], timeout_seconds: float | None, is_cancellable: bool = True
) -> list[Any]:
    """Return the result of each Ray call, or an exception object if it failed or timed out."""
    pending_calls = list(calls)
    deadline = time.monotonic() + (math.inf if timeout_seconds is None else timeout_seconds)
    while pending_calls and time.monotonic() < deadline:
        pending_calls = ray.wait(pending_calls, num_returns=len(pending_calls), timeout=0.5)[1]
        if pending_calls and is_cancellable:
            raise_if_cancelled()
    results: list[Any] = []
    for call in calls:
        try:
            results.append(_make_shard_unavailable_error() if call in pending_calls else ray.get(call))
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            results.append(cause if isinstance(cause, ZerobitError) else _make_shard_unavailable_error())
    return results


class ShardedView(IndexView):
    """A view whose searchers are `ShardActor` handles, which it calls in parallel."""

    def __init__(self, shards: Sequence[Any], version: int, item_count: int, predictor: ClassPredictor) -> None:
        super().__init__(shards, item_count, predictor)
        self.version = version

    def _collect_candidates(self, query: NeighborQuery) -> list[NeighborCandidates]:
        return list(self._call_searchers(Searcher.search_by_distance, query))

    def _call_searchers[Result](self, method: Callable[..., Result], *args: Any) -> Iterable[Result]:
        serialized_args = _serialize_in_band(args)
        calls = [
            shard.call_view_method.remote(self.version, method.__name__, serialized_args) for shard in self.searchers
        ]
        results = collect_remote_results(calls, SHARD_TIMEOUTS.call_seconds)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


class ShardedIndex:
    """Implements `SearchIndex`. An item belongs to shard `key % shard_count`."""

    view: IndexView

    def __init__(self, bits: int, shard_count: int, predictor: ClassPredictor) -> None:
        # A small CPU request keeps shards off nodes that offer no CPU, and leaves the rest for encoding.
        actor_class = ray.remote(num_cpus=0.01, max_restarts=-1, max_concurrency=32, scheduling_strategy="SPREAD")(
            ShardActor
        )
        self._shards = [actor_class.remote(bits, predictor) for _ in range(shard_count)]
        self._item_counts = [0] * shard_count
        self._version = 0
        self._change_ids = itertools.count(1)
        self._referenced_views: dict[int, weakref.ref[IndexView]] = {}  # the shards retain these versions
        calls = [shard.has_version.remote(0) for shard in self._shards]
        if any(result is not False for result in collect_remote_results(calls, SHARD_TIMEOUTS.start_seconds)):
            raise Unavailable("Ray could not start the shards. Each node needs a free CPU and this release of zerobit.")
        self._update_shards(range(shard_count), None, 0, NO_KEYS, (), predictor)

    def _stage_rows(
        self, change_id: int, shard_indices: Iterable[int], row_batches: Iterable[SegmentRows]
    ) -> dict[int, int]:
        """Send each shard its rows. Return the number of chunks by shard index, omitting the shards that failed."""
        chunk_counts = dict.fromkeys(shard_indices, 0)
        for rows in row_batches:
            shard_by_row = rows.keys % len(self._shards)
            rows_by_shard = {shard_index: np.flatnonzero(shard_by_row == shard_index) for shard_index in chunk_counts}
            calls = {
                shard_index: self._shards[shard_index].stage_rows.remote(change_id, rows.take_rows(shard_rows))
                for shard_index, shard_rows in rows_by_shard.items()
                if len(shard_rows)
            }
            results = collect_remote_results([*calls.values()], SHARD_TIMEOUTS.call_seconds)
            for shard_index, result in zip(calls, results, strict=True):
                chunk_counts[shard_index] += 1
                if isinstance(result, Exception):
                    del chunk_counts[shard_index]
        return chunk_counts

    def _update_shards(
        self,
        shard_indices: Iterable[int],
        base_version: int | None,
        version: int,
        removed_keys: np.ndarray,
        added_rows: Iterable[SegmentRows],
        predictor: ClassPredictor,
    ) -> None:
        """Stage and commit a change. A shard that fails is left without `version`, which `repair_shards` detects."""
        change_id = next(self._change_ids)
        chunk_counts = self._stage_rows(change_id, shard_indices, added_rows)
        self._referenced_views = {key: view_ref for key, view_ref in self._referenced_views.items() if view_ref()}
        retained_versions = set(self._referenced_views)
        new_predictor = predictor if base_version is None or predictor is not self.view.predictor else None
        serialized_change = _serialize_in_band((removed_keys, new_predictor))
        calls = {
            shard_index: self._shards[shard_index].commit_changes.remote(
                change_id, chunk_count, base_version, version, retained_versions, serialized_change
            )
            for shard_index, chunk_count in chunk_counts.items()
        }
        # Indexing time grows with the number of chunks.
        timeout_seconds = SHARD_TIMEOUTS.call_seconds * (1 + max(chunk_counts.values(), default=0))
        results = collect_remote_results([*calls.values()], timeout_seconds, is_cancellable=False)
        for shard_index, result in zip(calls, results, strict=True):
            if not isinstance(result, Exception):
                self._item_counts[shard_index] = result
        if version in self._referenced_views:
            self.view.item_count = sum(self._item_counts)
        else:
            self.view = ShardedView(self._shards, version, sum(self._item_counts), predictor)
            self._version = version
            self._referenced_views[version] = weakref.ref(self.view)

    def _probe_shards(self) -> list[Any]:
        """Return, for each shard, whether it has the current version, or an exception object if it is unreachable."""
        view = self.view  # this reference makes the shards retain its version
        assert isinstance(view, ShardedView)
        calls = [shard.has_version.remote(view.version) for shard in self._shards]
        return collect_remote_results(calls, SHARD_TIMEOUTS.probe_seconds)

    def is_search_fast(self) -> bool:
        return False

    def apply_changes(self, removed_keys: np.ndarray, get_added_rows: RowSupplier, predictor: ClassPredictor) -> None:
        shard_indices = range(len(self._shards))
        self._update_shards(shard_indices, self._version, self._version + 1, removed_keys, get_added_rows(), predictor)

    def merge_segments(self, merge_all: bool = False) -> bool:
        calls = [shard.merge_segments.remote(merge_all) for shard in self._shards]
        collect_remote_results(calls, None if merge_all else SHARD_TIMEOUTS.probe_seconds)
        return False  # each shard replaces its view under the same version, so `self.view` stays valid

    def update_predictions(self) -> None:
        """Do nothing: each shard updates its predictions in `ShardActor.merge_segments`."""

    def precompute_predictions(self, predictor: ClassPredictor) -> None:
        calls = [shard.precompute_predictions.remote(predictor) for shard in self._shards]
        collect_remote_results(calls, SHARD_TIMEOUTS.start_seconds)

    def save_view(self, view: IndexView, catalog_version: Any) -> None:
        """Do nothing: shards are always loaded from the database."""

    def is_complete(self) -> bool:
        return all(result is True for result in self._probe_shards())

    def repair_shards(self, load_shard: ShardLoader) -> None:
        for shard_index, result in enumerate(self._probe_shards()):
            if result is False:  # the shard is reachable, but empty or stale
                rows = load_shard(shard_index, len(self._shards))
                self._update_shards([shard_index], None, self._version, NO_KEYS, rows, self.view.predictor)
