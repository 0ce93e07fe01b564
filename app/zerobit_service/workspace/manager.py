"""Resolves names to the catalogs of a workspace, keeps those in use loaded, and unloads the others."""

import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass

from zerobit.common.devices import get_device_setting, use_device
from zerobit.errors import ZerobitError
from zerobit_service.catalog.backend import LocalBackend
from zerobit_service.catalog.encoder_pool import EncoderPool
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.contract.workspace import make_missing_catalog_error
from zerobit_service.errors import Unavailable, to_public_error
from zerobit_service.runtime.cancellation import CancellationToken, raise_if_cancelled
from zerobit_service.runtime.jobs import JobManager
from zerobit_service.runtime.periodic import MAINTENANCE_EXECUTOR
from zerobit_service.store.catalog_registry import CatalogEntry, CatalogRegistry, CatalogStorageMissing
from zerobit_service.store.sqlite import SQLiteMode
from zerobit_service.workspace.slot import CatalogSlot

SWEEP_INTERVAL_SECONDS = 2.0  # the pause between checks for idle catalogs, and for those that another replica deleted
MIN_IDLE_SECONDS = 1.0  # a catalog that was used more recently stays loaded even beyond `max_loaded`

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WorkspaceOptions:
    """The options of `Workspace.open`."""

    keep_features: bool
    concurrent: bool
    learn: bool
    migration_backup: bool
    idle_seconds: float
    max_loaded: int


class CatalogManager:
    """The workspace's interface for the HTTP server. It registers what it opens with `resources`."""

    def __init__(self, registry: CatalogRegistry, options: WorkspaceOptions, resources: ExitStack) -> None:
        self.registry = registry
        self.options = options
        self.device = get_device_setting()
        self.shutdown_token = CancellationToken()
        self._lock = threading.Lock()  # guards changes of `_slots`
        self._slots: dict[str, CatalogSlot] = {}
        self._encoder_pool = resources.enter_context(closing(EncoderPool(is_shared=True)))
        resources.callback(self._close_slots)
        resources.enter_context(closing(MAINTENANCE_EXECUTOR.start_task(self._run_sweep_loop())))
        resources.callback(self.cancel_requests)

    def call_engine[Result](self, name: str, action: Callable[[CatalogEngine], Result]) -> Result:
        """Return `action(engine)` for the catalog `name`, or raise NotFound."""
        slot = self._slots.get(name)
        if slot is None or slot.closing_token.reason:
            slot = self._resolve_slot(name)
        while True:
            try:
                return slot.call_engine(action)
            except CatalogStorageMissing as error:
                # Another replica has deleted the catalog, and may have created another of the same name.
                stale_slot, slot = slot, self._resolve_slot(name)
                if slot is stale_slot:
                    raise Unavailable(str(error)) from error
            except Exception:
                if reason := slot.closing_token.reason:  # closing can make a running request fail in any way
                    raise type(reason)(*reason.args) from None
                raise

    def _resolve_slot(self, name: str) -> CatalogSlot:
        """Return the slot that the registry has for `name` now, and discard that of a deleted catalog."""
        while True:
            slot = self._slots.get(name)  # read first, so that `entry` is at least as recent
            entry = self.registry.find_entry(name)
            if slot and slot.entry == entry:
                return slot
            if slot:
                self._discard_slot(slot)
            if entry is None:
                raise make_missing_catalog_error(name)
            with self._lock, self.shutdown_token.activate():
                raise_if_cancelled()
                if name not in self._slots:
                    slot = self._slots[name] = CatalogSlot(entry, self._open_engine)
                    return slot

    def _discard_slot(self, slot: CatalogSlot, before_removal: Callable[[], object] = lambda: None) -> None:
        """Close `slot`, call `before_removal`, and only then let the name resolve to a new slot."""
        try:
            slot.close(make_missing_catalog_error(slot.entry.name))
            before_removal()
        finally:
            with self._lock:
                if self._slots.get(slot.entry.name) is slot:
                    del self._slots[slot.entry.name]

    def _check_registered(self, entry: CatalogEntry) -> None:
        if self.registry.find_entry(entry.name) != entry:
            raise CatalogStorageMissing(f"The catalog {entry.name!r} has been deleted.")

    def _open_engine(self, entry: CatalogEntry, job_manager: JobManager, resources: ExitStack) -> CatalogEngine:
        options = self.options
        self._check_registered(entry)
        try:
            with use_device(self.device):
                mode: SQLiteMode = "concurrent" if options.concurrent else "exclusive"
                storage = self.registry.open_storage(entry, resources, mode)
                storage.prepare_catalog(None, options.migration_backup)
                backend = LocalBackend(storage.index_directory, options.concurrent, storage.database.is_shared)
                engine = CatalogEngine(
                    storage,
                    backend,
                    resources,
                    options.keep_features,
                    options.concurrent,
                    options.learn,
                    self._encoder_pool,
                    job_manager,
                )
                storage.database.release_cache()  # loading has read the model and the items, which stay in memory
                return engine
        except Exception as error:
            raise_if_cancelled()
            if isinstance(error, Unavailable):
                raise
            self._check_registered(entry)  # another replica may have deleted it meanwhile
            cause = to_public_error(error)
            logger.error("The catalog %r cannot be loaded: %s", entry.name, error, exc_info=not cause)
            raise Unavailable(
                f"The catalog {entry.name!r} cannot be loaded. {cause or 'The log has the cause.'}"
            ) from error

    def delete_catalog(self, name: str) -> None:
        slot = self._resolve_slot(name)
        self._discard_slot(slot, lambda: self.registry.remove_catalog(slot.entry))

    def get_loaded_engine(self, name: str, counts_as_use: bool = False) -> CatalogEngine | None:
        """Return the catalog's engine, or None if it is not loaded. This never blocks."""
        slot = self._slots.get(name)
        if slot and counts_as_use:
            slot.last_used_time = time.monotonic()
        return slot.engine if slot else None

    def is_known(self, name: str) -> bool:
        """Return whether a request has found the catalog `name`, without querying the registry."""
        return name in self._slots

    def list_names(self) -> list[str]:
        """Return the catalogs' names. While the database is unreachable, only those that `is_known` accepts."""
        with suppress(Unavailable):
            return [entry.name for entry in self.registry.list_entries()]
        return list(self._slots)

    def check_ready(self) -> None:
        """Raise Unavailable unless the registry can be read. A catalog that fails does not affect the others."""
        with self.shutdown_token.activate():
            raise_if_cancelled()
        self.registry.find_entry("")

    def sweep_catalogs(self) -> None:
        """Unload the idle catalogs and the least recently used beyond `max_loaded`, and close the deleted ones."""
        slots = sorted(self._slots.copy().values(), key=lambda slot: slot.last_used_time)
        initial_count = loaded_count = sum(slot.engine is not None for slot in slots)
        for slot in slots:
            idle_seconds = self.options.idle_seconds if loaded_count <= self.options.max_loaded else 0
            loaded_count -= slot.unload_if_idle(max(idle_seconds, MIN_IDLE_SECONDS))
        if loaded_count < initial_count:
            gc.collect()  # an engine's components form reference cycles
        entries = set(self.registry.list_entries())
        for slot in slots:
            if slot.entry not in entries:
                self._discard_slot(slot)
        self.registry.purge_deleted_catalogs()

    def _run_sweep_loop(self) -> Iterator[float]:
        while True:
            yield SWEEP_INTERVAL_SECONDS
            try:
                self.sweep_catalogs()
            except Exception as error:
                is_unexpected = not isinstance(error, ZerobitError)
                logger.warning("Workspace maintenance will be retried: %s", error, exc_info=is_unexpected)

    def cancel_requests(self) -> None:
        """Cancel all running and future requests. A write that has already committed still returns its response."""
        reason = Unavailable("The workspace is closing, so this request changed nothing.")
        with self._lock:
            self.shutdown_token.cancel(reason)
            slots = list(self._slots.values())
        for slot in slots:
            slot.cancel_requests(reason)

    def _close_slots(self) -> None:
        with ExitStack() as exit_stack:  # closes every slot, even if one fails
            for slot in self._slots.copy().values():
                exit_stack.callback(slot.close, Unavailable("The workspace is closed."))
