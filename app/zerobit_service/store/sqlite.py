"""The SQLite backend, for a catalog that one process owns and for backup files."""

import sqlite3
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import orjson

from zerobit.errors import UnreadableFile
from zerobit_service.errors import StorageFull, Unavailable
from zerobit_service.runtime.cancellation import interrupt_on_cancel
from zerobit_service.store.database import Database, DatabaseConnection
from zerobit_service.store.text_index import INDEXED_TABLE, merge_text_index

type SQLiteMode = Literal["concurrent", "exclusive", "temporary", "existing"]

MAX_IDLE_CONNECTIONS = 8  # bounds the memory of their page caches; not tuned
ROWS_PER_STATEMENT = 512, 64, 8, 1  # few sizes, because a cached statement keeps its last values
_JOURNAL_PRAGMA_BY_MODE: dict[SQLiteMode, str] = {
    "concurrent": "PRAGMA journal_mode = WAL",
    "exclusive": "PRAGMA journal_mode = DELETE",
    "temporary": "PRAGMA journal_mode = MEMORY",
    "existing": "PRAGMA journal_mode",
}
_UNREADABLE_FILE_CODES = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY


class _SQLiteConnection:
    dialect = "sqlite"

    def __init__(self, driver_connection: sqlite3.Connection) -> None:
        self.driver_connection = driver_connection

    def execute(self, sql: str, *values: Any) -> list[Any]:
        parameters = [orjson.dumps(value).decode() if isinstance(value, list) else value for value in values]
        sqlite_sql = sql.replace("IN ?", "IN (SELECT value FROM json_each(?))")
        return self.driver_connection.execute(sqlite_sql, parameters).fetchall()

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.driver_connection.executemany(sql, rows)

    def insert_rows(self, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        prefix, row_parameters = f"INSERT INTO {table} ({columns}) VALUES ", f"(?{', ?' * columns.count(',')})"
        if table != INDEXED_TABLE:
            self.driver_connection.executemany(prefix + row_parameters, rows)
            return
        # FTS5 writes a segment after each statement, so a statement for each text takes six times as long.
        rows, start = list(rows), 0
        for row_count in ROWS_PER_STATEMENT:
            while start + row_count <= len(rows):
                parameters = list(chain.from_iterable(rows[start : start + row_count]))
                self.driver_connection.execute(prefix + ", ".join([row_parameters] * row_count), parameters)
                start += row_count

    def has_table(self, name: str) -> bool:
        return bool(self.execute("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def list_columns(self, table: str) -> list[str]:
        return [column[0] for column in self.driver_connection.execute(f"SELECT * FROM {table} LIMIT 0").description]

    def interrupt(self) -> None:
        self.driver_connection.interrupt()


class SQLiteDatabase(Database):
    """A database file. `mode` selects its journal:

    - "concurrent": a write-ahead log, so that reads continue during a write.
    - "exclusive": a rollback journal, for a catalog that nothing reads during a write. It is equally durable, and
      writes new pages once instead of twice.
    - "temporary": a journal in memory, for a file that is discarded unless it is completed.
    - "existing": the file's current journal mode, so that reading leaves the file unchanged.
    """

    is_shared = False

    def __init__(self, path: Path, mode: SQLiteMode = "concurrent") -> None:
        super().__init__()
        self.name = str(path)
        self.column_types = {"key": "INTEGER", "bytes": "BLOB"}
        self._path = path.resolve()
        self._journal_pragma = _JOURNAL_PRAGMA_BY_MODE[mode]
        self._idle_connections: deque[sqlite3.Connection] = deque()

    def _open_connection(self) -> sqlite3.Connection:
        driver_connection = sqlite3.connect(self._path, isolation_level=None, check_same_thread=False)
        # Deleting a rollback journal commits the transaction, and only EXTRA syncs that deletion.
        driver_connection.executescript(
            f"PRAGMA page_size = 16384; {self._journal_pragma}; PRAGMA synchronous = EXTRA;"
            "PRAGMA fullfsync = ON; PRAGMA journal_size_limit = 33554432; PRAGMA cache_size = -16384;"
            "PRAGMA secure_delete = ON;"  # freed pages would otherwise keep deleted texts
        )
        return driver_connection

    @contextmanager
    def _acquire_connection(self, begin_statement: str) -> Iterator[_SQLiteConnection]:
        """Yield a pooled connection, commit or roll back on exit, and re-raise SQLite's errors as the service's."""
        try:
            try:
                driver_connection = self._idle_connections.pop()
            except IndexError:
                driver_connection = self._open_connection()
            try:
                driver_connection.execute(begin_statement)
                yield _SQLiteConnection(driver_connection)
                driver_connection.commit()
            finally:
                driver_connection.rollback()
                if len(self._idle_connections) < MAX_IDLE_CONNECTIONS:
                    self._idle_connections.append(driver_connection)
                else:
                    driver_connection.close()
        except sqlite3.DatabaseError as error:
            primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if primary_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise StorageFull(
                    f"The database cannot be written ({error}). Free some disk space and retry."
                ) from error
            if primary_code in _UNREADABLE_FILE_CODES:
                raise UnreadableFile(f"{self.name} cannot be used as a catalog: {error}.") from error
            if primary_code == sqlite3.SQLITE_BUSY:
                raise Unavailable("Another program holds a lock on the database. Retry shortly.") from error
            raise

    def begin_read(self) -> AbstractContextManager[DatabaseConnection]:
        return self._acquire_connection("BEGIN")

    def _begin_exclusive(self) -> AbstractContextManager[DatabaseConnection]:
        return self._acquire_connection("BEGIN IMMEDIATE")

    def vacuum(self) -> None:
        with (
            self.hold_write_lock(),
            self._acquire_connection("") as connection,
            interrupt_on_cancel(connection.interrupt),
        ):
            merge_text_index(connection)
            connection.execute("VACUUM")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def write_copy(self, path: Path) -> None:
        """Write a consistent snapshot to `path`, without the free pages, which may contain deleted data."""
        with self._acquire_connection("") as connection, interrupt_on_cancel(connection.interrupt):
            connection.execute("VACUUM INTO ?", str(path.resolve()))

    def clear_checksum(self) -> None:
        """Zero the checksum of a backup that is opened as a catalog, because the first write would invalidate it."""
        if self.execute_standalone("SELECT * FROM pragma_user_version, pragma_application_id") != [(0, 0)]:
            with self.begin_write() as connection:
                connection.execute("PRAGMA user_version = 0")
                connection.execute("PRAGMA application_id = 0")

    def close_and_remove_journal(self) -> None:
        """Close the database and delete its journal files, so that they are not applied to a file that replaces it."""
        with suppress(UnreadableFile):
            self.execute_standalone("SELECT 1 FROM sqlite_master")  # so that closing checkpoints the WAL
        self.close()
        for suffix in ("-wal", "-shm", "-journal"):
            Path(f"{self._path}{suffix}").unlink(missing_ok=True)

    def release_cache(self) -> None:
        self.execute_standalone("PRAGMA shrink_memory")  # of the most recently used connection

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()
