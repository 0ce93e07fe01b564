"""Loads and unloads one catalog of a workspace."""

import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import Context

from zerobit.errors import ZerobitError
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.errors import Unavailable
from zerobit_service.runtime.cancellation import CancellationToken, raise_if_cancelled
from zerobit_service.runtime.jobs import JobManager
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.store.catalog_registry import CatalogEntry

LOAD_WAIT_TIMEOUT_SECONDS = 60  # how long a request waits for another thread to load its catalog; not tuned

type EngineOpener = Callable[[CatalogEntry, JobManager, ExitStack], CatalogEngine]


class CatalogSlot:
    """A registered catalog, whose `engine` is None while it is unloaded. Its locks delay no other catalog."""

    def __init__(self, entry: CatalogEntry, open_engine: EngineOpener) -> None:
        self.entry = entry
        self.engine: CatalogEngine | None = None
        self.last_used_time = time.monotonic()
        self.closing_token = CancellationToken()
        self._open_engine = open_engine
        self._job_manager = JobManager(None)  # keeps the finished jobs while the catalog is unloaded
        self._resources = ExitStack()
        self._load_lock = threading.Lock()  # held while loading or unloading
        self._usage_lock = threading.Lock()  # makes the check for users atomic with the removal of `engine`
        self._user_count = 0

    def call_engine[Result](self, action: Callable[[CatalogEngine], Result]) -> Result:
        """Return `action(engine)`. The catalog is loaded if necessary, and is not unloaded meanwhile."""
        with self._usage_lock:
            self._user_count += 1
            engine = self.engine
        try:
            return action(engine or self._load_engine())
        finally:
            with self._usage_lock:
                self._user_count -= 1
                self.last_used_time = time.monotonic()

    def _load_engine(self) -> CatalogEngine:
        def open_engine() -> CatalogEngine:
            with self.closing_token.activate(), ExitStack() as resources:
                raise_if_cancelled()
                engine = self._open_engine(self.entry, self._job_manager, resources)
                self._resources = resources.pop_all()
                return engine

        message = f"The catalog {self.entry.name!r} is being loaded. Retry shortly."
        with hold_lock(self._load_lock, LOAD_WAIT_TIMEOUT_SECONDS, Unavailable, message):
            # A new context lacks the request's token. A client with a short timeout would otherwise cancel every load.
            self.engine = self.engine or Context().run(open_engine)
            return self.engine

    def unload_if_idle(self, idle_seconds: float) -> bool:
        """Unload the catalog if it has had no request for `idle_seconds` and has no job, and return whether it did."""
        if not self._load_lock.acquire(blocking=False):
            return False
        try:
            with self._usage_lock:
                is_in_use = self._user_count or time.monotonic() - self.last_used_time < idle_seconds
                if self.engine is None or is_in_use or self.engine.has_running_jobs():
                    return False
                self.engine = None
            self._resources.close()
            return True
        finally:
            self._load_lock.release()

    def cancel_requests(self, reason: ZerobitError) -> None:
        """Make all running and future requests fail with `reason`."""
        self.closing_token.cancel(reason)
        if engine := self.engine:
            engine.cancel_requests()

    def close(self, reason: ZerobitError) -> None:
        """Cancel the requests and jobs, and unload the catalog permanently."""
        self.cancel_requests(reason)
        with self._load_lock:
            self.engine = None
            self._resources.close()
