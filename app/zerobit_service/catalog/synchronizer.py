"""Keeps the in-memory model, class registry and index consistent with the database.

Changes reach the index by one path: replay of the database's change log. That path serves startup, this process's
writes and other replicas' writes.
"""

import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from zerobit.errors import ZerobitError
from zerobit.model import Model
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.backend import LocalBackend
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.errors import Unavailable
from zerobit_service.index.interface import SearchIndex
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.view import IndexView
from zerobit_service.runtime.cancellation import CancellationToken
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.runtime.periodic import MAINTENANCE_EXECUTOR
from zerobit_service.store.database import Database
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import CatalogVersion, StoredItems
from zerobit_service.store.writer import CatalogWriter

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class IndexSyncConfig:
    """Timeouts and intervals of index synchronisation. The values are heuristics; not tuned."""

    catch_up_timeout_seconds: float = 10  # how long a request waits for another thread's replay
    max_read_attempts: int = 3  # attempts to open a read transaction whose model is the snapshot's
    max_unsaved_writes: int = 10_000  # writes between saves of the index; well below the change log's length
    maintenance_interval_seconds: float = 0.5  # the pause between passes of the maintenance thread
    retry_delay_seconds: float = 1  # the pause after a ZerobitError
    # The pause after an OSError or an unexpected error. Fast retries do not help with a full disk.
    long_retry_delay_seconds: float = 10


INDEX_SYNC = IndexSyncConfig()


class CatalogSnapshot(NamedTuple):
    """The in-memory state that a request reads, consistent at one catalog version."""

    catalog_version: CatalogVersion
    model: Model
    registry: ClassRegistry
    view: IndexView
    search_index: SearchIndex  # mutable; `view` is its content at `catalog_version`
    audit: AuditState  # the policy in `registry.predictor` was certified on it


type SwitchExtension = Callable[[CatalogWriter, CatalogSnapshot], None]

_switch_extension: ContextVar[SwitchExtension | None] = ContextVar("switch_extension", default=None)


@contextmanager
def extend_model_switch(extension: SwitchExtension) -> Iterator[None]:
    """Make a model swap call `extension` before it commits, as a write to the catalog with the new model."""
    with _switch_extension.set(extension):
        yield


def iter_segment_rows(batches: Iterable[StoredItems], registry: ClassRegistry) -> Iterator[SegmentRows]:
    """Convert batches of stored items to the index's row format."""
    return (SegmentRows.build(*items[:-2], registry.predictor.scorer, *items[-2:]) for items in batches)


class IndexSynchronizer:
    """Owns the current `snapshot`, opens transactions that match it, and maintains the index on a background thread."""

    snapshot: CatalogSnapshot

    def __init__(self, database: Database, backend: LocalBackend, precompute_predictions: bool) -> None:
        self.database = database
        self.backend = backend
        self.shutdown_token = CancellationToken()
        self._precompute_predictions = precompute_predictions
        self._snapshot_lock = threading.RLock()
        self._save_lock = threading.Lock()
        self._has_unapplied_write = False  # a write was committed, but its replay failed
        self._saved_version: CatalogVersion | None = None
        with database.begin_read() as connection:
            self._load_snapshot(CatalogReader(connection), use_saved_index=True)
        self._maintenance_task = MAINTENANCE_EXECUTOR.start_task(self._run_maintenance_loop())

    def get_current_snapshot(self) -> CatalogSnapshot:
        """Return a snapshot that includes every write acknowledged so far, by any replica."""
        if self.shutdown_token.reason:
            raise Unavailable("The catalog is closed.")
        if self._has_unapplied_write or (
            self.database.is_shared and self.database.read_version_id() != self.snapshot.catalog_version.version_id
        ):
            self.refresh_snapshot()
        return self.snapshot

    @property
    def is_up_to_date(self) -> bool:
        """Whether `get_current_snapshot` is guaranteed not to block."""
        return not (self._has_unapplied_write or self.database.is_shared)

    @contextmanager
    def begin_read(self) -> Iterator[tuple[CatalogReader, CatalogSnapshot]]:
        """Open a read transaction, and yield it with a snapshot of the same model. The transaction may be newer."""
        for _ in range(INDEX_SYNC.max_read_attempts):
            snapshot = self.get_current_snapshot()
            with self.database.begin_read() as connection:
                reader = CatalogReader(connection)
                if reader.catalog_version.model_digest == snapshot.catalog_version.model_digest:
                    yield reader, snapshot
                    return
            self.refresh_snapshot()
        raise Unavailable("The model was swapped repeatedly during this request. Retry shortly.")

    def _hold_snapshot_lock(self) -> AbstractContextManager[None]:
        message = "This server is catching up with the database. Retry shortly."
        return hold_lock(self._snapshot_lock, INDEX_SYNC.catch_up_timeout_seconds, Unavailable, message)

    def refresh_snapshot(self, repair_shards: bool = False) -> None:
        """Advance `snapshot` to the database's version. With `repair_shards`, also rebuild the index's lost shards."""
        with self._hold_snapshot_lock(), self.database.begin_read() as connection:
            reader = CatalogReader(connection)
            is_stale = reader.catalog_version != self.snapshot.catalog_version
            if is_stale and not self._replay_changes(reader, self.snapshot):
                self._load_snapshot(reader)
            if repair_shards:
                _, model, registry, _, index, _ = self.snapshot
                index.repair_shards(
                    lambda *shard: iter_segment_rows(reader.iter_item_batches(model.bits, shard=shard), registry)
                )
                self.snapshot = self.snapshot._replace(view=index.view)
            self._has_unapplied_write = False

    def _replay_changes(self, reader: CatalogReader, base_snapshot: CatalogSnapshot) -> bool:
        """Set `snapshot` to `base_snapshot` plus the logged changes. Return False if the log cannot supply them."""
        base_version, model, registry, _, index, audit = base_snapshot
        changes = reader.read_changes(base_version)
        if changes is None:
            return False
        if changes.class_names:
            registry = registry.reload_classes(reader, changes.class_names)
        has_audit_changed = reader.catalog_version.audit_version != base_version.audit_version or (
            len(audit.rows.keys) and np.isin(changes.keys, audit.rows.keys).any()
        )
        if has_audit_changed:
            audit = AuditState.load(reader, model)
        if has_audit_changed or changes.class_names:
            registry = audit.certify_registry(registry)
        read_batches = partial(reader.iter_item_batches, model.bits, keys=changes.keys, start=base_version.next_key)
        index.apply_changes(changes.keys, lambda: iter_segment_rows(read_batches(), registry), registry.predictor)
        self.snapshot = CatalogSnapshot(reader.catalog_version, model, registry, index.view, index, audit)
        return True

    def _load_snapshot(self, reader: CatalogReader, use_saved_index: bool = False) -> None:
        """Load the model and the classes, and build the index unless a saved one can be brought up to date."""
        model = Model.from_bytes(reader.read_model_bytes(), "The catalog's model")
        audit = AuditState.load(reader, model)
        registry = audit.certify_registry(ClassRegistry.from_model(model).reload_classes(reader))
        if use_saved_index and (saved_index := self.backend.load_saved_index(registry)):
            index, version_fields = saved_index
            saved_version = CatalogVersion(*version_fields)
            if self._replay_changes(reader, CatalogSnapshot(saved_version, model, registry, index.view, index, audit)):
                self._saved_version = saved_version
                return
        index = self.backend.create_index(registry)
        index.apply_changes(
            np.empty(0, np.int64),
            lambda: iter_segment_rows(reader.iter_item_batches(model.bits), registry),
            registry.predictor,
        )
        self.snapshot = CatalogSnapshot(reader.catalog_version, model, registry, index.view, index, audit)
        self._saved_version = None

    @contextmanager
    def begin_write(self) -> Iterator[tuple[CatalogWriter, CatalogSnapshot]]:
        """Open a write transaction, and yield it with the snapshot of its initial version.

        On exit the transaction is durable and visible to searches.
        """
        with self.database.hold_write_lock():
            self.get_current_snapshot()
            with self.database.begin_write() as connection:
                writer = CatalogWriter(connection)
                if writer.catalog_version != self.snapshot.catalog_version:
                    self.refresh_snapshot()
                yield writer, self.snapshot
                new_version = writer.log_changes()
            if new_version != self.snapshot.catalog_version:
                try:
                    self.refresh_snapshot()
                except Exception as error:  # the write is committed; reads retry the replay until it succeeds
                    self._has_unapplied_write = True
                    logger.log(
                        logging.WARNING if isinstance(error, ZerobitError) else logging.ERROR,
                        "A committed write is not yet in the index",
                        exc_info=error,
                    )

    @contextmanager
    def begin_model_switch(self) -> Iterator[tuple[CatalogWriter, CatalogSnapshot, list[CatalogSnapshot]]]:
        """Open the write transaction that completes a model swap.

        The caller appends the new model's snapshot to the yielded list. It replaces `snapshot` after the commit.
        """
        new_snapshots: list[CatalogSnapshot] = []
        with self.database.hold_write_lock(), ExitStack() as exit_stack:
            with self.database.begin_write() as connection:
                writer = CatalogWriter(connection)
                exit_stack.enter_context(self._hold_snapshot_lock())
                self.refresh_snapshot()
                yield writer, self.snapshot, new_snapshots
                new_snapshot = new_snapshots[0]._replace(catalog_version=writer.log_changes())
                if extension := _switch_extension.get():
                    writer = CatalogWriter(connection, writer.recorder)
                    extension(writer, new_snapshot)
                    writer.log_changes()
            self._has_unapplied_write = extension is not None  # so the next request replays the extension's changes
            self.snapshot = new_snapshot
            self._saved_version = None

    def merge_and_save_index(self, merge_all: bool = False) -> None:
        """Merge the segments that are due, or all, and save the index if a restart would have much to redo."""
        has_merged = self.snapshot.search_index.merge_segments(merge_all)
        if has_merged:
            with self._hold_snapshot_lock():
                self.snapshot = self.snapshot._replace(view=self.snapshot.search_index.view)
        saved_version, current_version = self._saved_version, self.snapshot.catalog_version
        if (
            has_merged
            or merge_all
            or saved_version is None
            or current_version.number - saved_version.number >= INDEX_SYNC.max_unsaved_writes
        ):
            self._save_index()

    def _save_index(self) -> None:
        with self._save_lock:
            snapshot = self.snapshot
            snapshot.search_index.save_view(snapshot.view, tuple(snapshot.catalog_version))
            self._saved_version = snapshot.catalog_version

    def _run_maintenance_loop(self) -> Iterator[float]:
        delay_seconds = INDEX_SYNC.maintenance_interval_seconds
        with self.shutdown_token.activate():
            while True:
                yield delay_seconds
                try:
                    if not self.get_current_snapshot().search_index.is_complete():
                        self.refresh_snapshot(repair_shards=True)
                    self.merge_and_save_index()
                    if self._precompute_predictions:
                        self.snapshot.search_index.update_predictions()
                    delay_seconds = INDEX_SYNC.maintenance_interval_seconds
                except (ZerobitError, OSError) as error:
                    is_os_error = isinstance(error, OSError)
                    delay_seconds = (
                        INDEX_SYNC.long_retry_delay_seconds if is_os_error else INDEX_SYNC.retry_delay_seconds
                    )
                    if not self.shutdown_token.reason:
                        logger.warning("Index maintenance will be retried: %s", error)
                except Exception:
                    delay_seconds = INDEX_SYNC.long_retry_delay_seconds
                    logger.exception("Index maintenance failed")

    def close(self) -> None:
        self.shutdown_token.cancel(Unavailable("The catalog is closed."))
        self._maintenance_task.close()
        with self.database.hold_write_lock(), suppress(OSError):  # the saved index is only a cache for startup
            if not self.database.is_shared and self._saved_version != self.snapshot.catalog_version:
                self._save_index()
