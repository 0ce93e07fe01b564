"""The connection and transaction interfaces that the SQLite and PostgreSQL backends implement."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from zerobit_service.errors import Unavailable
from zerobit_service.runtime.cancellation import interrupt_on_cancel
from zerobit_service.runtime.locks import hold_lock

WRITE_LOCK_TIMEOUT_SECONDS = 30  # how long a write waits for another before it fails; documented, not tuned


class DatabaseConnection(Protocol):
    dialect: str  # "sqlite" or "postgres"

    def execute(self, sql: str, *values: Any) -> list[Any]:
        """Run a statement and return its rows. `?` is the placeholder of a value, and `IN ?` that of a list."""

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def insert_rows(self, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        """Bulk-insert `rows`. `columns` is a comma-separated list of column names."""

    def has_table(self, name: str) -> bool: ...

    def list_columns(self, table: str) -> list[str]: ...

    def interrupt(self) -> None:
        """Abort the running statement. Called from another thread."""


class Database(ABC):
    """A connection pool with concurrent read transactions and serialized write transactions."""

    name: str  # for messages; never contains a password
    is_shared: bool  # whether other processes write to it
    column_types: dict[str, str]  # the SQL types for the `{key}` and `{bytes}` placeholders in migrations

    def __init__(self) -> None:
        self._write_lock = threading.RLock()

    @abstractmethod
    def begin_read(self) -> AbstractContextManager[DatabaseConnection]:
        """Begin a read-only transaction with snapshot isolation."""

    @abstractmethod
    def _begin_exclusive(self) -> AbstractContextManager[DatabaseConnection]:
        """Begin a durable transaction that excludes the writers of all processes."""

    @abstractmethod
    def vacuum(self) -> None:
        """Reclaim the space of deleted rows."""

    @abstractmethod
    def close(self) -> None: ...

    def release_cache(self) -> None:  # noqa: B027
        """Free the pages that this process has cached, if it caches any."""

    def execute_standalone(self, sql: str, *values: Any) -> list[Any]:
        """Run one statement outside any other transaction."""
        with self.begin_read() as connection:
            return connection.execute(sql, *values)

    def read_version_id(self) -> str:
        """Return the `version_id` of the latest committed version."""
        return self.execute_standalone("SELECT stamp FROM head")[0][0]

    def hold_write_lock(self) -> AbstractContextManager[None]:
        """Exclude this process's other writers, or raise Unavailable after WRITE_LOCK_TIMEOUT_SECONDS."""
        message = "A long write, such as an import or a compaction, is in progress. Retry shortly."
        return hold_lock(self._write_lock, WRITE_LOCK_TIMEOUT_SECONDS, Unavailable, message)

    @contextmanager
    def begin_write(self) -> Iterator[DatabaseConnection]:
        """Begin a write transaction, which commits on exit. Cancelling the job interrupts its running statement."""
        with self.hold_write_lock(), self._begin_exclusive() as connection, interrupt_on_cancel(connection.interrupt):
            yield connection
