"""The PostgreSQL backend, which several replicas of a catalog can share."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from zerobit.errors import InvalidInput, import_extra
from zerobit_service.errors import Forbidden, StorageFull, Unavailable
from zerobit_service.runtime.cancellation import interrupt_on_cancel
from zerobit_service.store.database import WRITE_LOCK_TIMEOUT_SECONDS, Database, DatabaseConnection

psycopg = import_extra("psycopg", "postgres")
psycopg_pool = import_extra("psycopg_pool", "postgres")


@dataclass(frozen=True)
class PostgresPoolConfig:
    """The connection pool of one replica. The values are heuristics, not tuned; the docs state `max_connections`."""

    min_connections: int = 1  # kept open while idle
    max_connections: int = 16  # bounds the load that one replica puts on the server
    max_connections_per_catalog: int = 8  # in a workspace, so that a busy catalog leaves connections for the others
    acquire_timeout_seconds: float = 3  # a request that waits longer for a connection fails as unavailable
    reconnect_timeout_seconds: float = 2  # how long the pool retries a failed connection attempt


POSTGRES_POOL = PostgresPoolConfig()
WRITER_ADVISORY_LOCK_ID = int.from_bytes(b"zerobit")
# libpq options that detect a peer that disappeared without closing its socket. Not tuned; the URL can override them.
KEEPALIVE_OPTIONS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
# psycopg's OperationalError covers SQLSTATE class 08, which PgBouncer reports, but not these.
TIMEOUT_ERRORS = psycopg.errors.TransactionTimeout, psycopg.errors.IdleInTransactionSessionTimeout
POOLING_MODE_ERRORS = psycopg.errors.DuplicatePreparedStatement, psycopg.errors.InvalidSqlStatementName
CONNECTION_ERRORS = psycopg.OperationalError, psycopg.errors.InternalError_  # XX000: other poolers' failures


def _translate_placeholders(sql: str) -> str:
    """Convert `?` and `IN ?` to psycopg's parameter syntax."""
    return sql.replace("%", "%%").replace("IN ?", "= ANY(?)").replace("?", "%s")


class _PostgresConnection:
    dialect = "postgres"

    def __init__(self, driver_connection: Any) -> None:
        self.driver_connection = driver_connection

    def execute(self, sql: str, *values: Any) -> list[Any]:
        cursor = self.driver_connection.execute(_translate_placeholders(sql), values, binary=True)
        return cursor.fetchall() if cursor.description else []

    def execute_many(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self.driver_connection.cursor().executemany(_translate_placeholders(sql), rows)

    def insert_rows(self, table: str, columns: str, rows: Iterable[Sequence[Any]]) -> None:
        with self.driver_connection.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
            for row in rows:
                copy.write_row(row)

    def has_table(self, name: str) -> bool:
        return self.execute("SELECT to_regclass(?) IS NOT NULL", name)[0][0]

    def list_columns(self, table: str) -> list[str]:
        # A prepared statement would fail on another catalog's table of an earlier format.
        cursor = self.driver_connection.execute(f"SELECT * FROM {table} LIMIT 0", prepare=False)
        return [column.name for column in cursor.description]

    def interrupt(self) -> None:
        with suppress(psycopg.Error):
            self.driver_connection.cancel_safe(timeout=1)


class PostgresPool:
    """One process's connections to a database. Using one raises the service's errors in place of psycopg's."""

    def __init__(self, url: str) -> None:
        try:
            url_options = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.ProgrammingError:
            raise InvalidInput("Expected a database URL like postgresql://user:password@host/name.") from None
        options = {**KEEPALIVE_OPTIONS, **url_options, "autocommit": True, "client_encoding": "utf8"}
        with self._translate_errors():
            psycopg.connect(**options).close()  # reports the cause of a failure; the pool would only time out
        self._pool = psycopg_pool.ConnectionPool(
            kwargs=options,
            min_size=POSTGRES_POOL.min_connections,
            max_size=POSTGRES_POOL.max_connections,
            timeout=POSTGRES_POOL.acquire_timeout_seconds,
            reconnect_timeout=POSTGRES_POOL.reconnect_timeout_seconds,
            configure=self._configure_session,
            open=True,
        )

    @staticmethod
    def _configure_session(driver_connection: Any) -> None:
        driver_connection.execute(
            f"SET lock_timeout = '{WRITE_LOCK_TIMEOUT_SECONDS}s'; "
            "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5"
        )
        if driver_connection.execute("SHOW synchronous_commit").fetchone()[0] == "off":
            driver_connection.execute("SET synchronous_commit = on")

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Re-raise psycopg's errors as the service's."""
        try:
            yield
        except psycopg.errors.DiskFull as error:
            raise StorageFull("The database's disk is full. Free some space and retry.") from error
        except psycopg.errors.LockNotAvailable as error:
            raise Unavailable("A long write is in progress on another replica. Retry shortly.") from error
        except psycopg.errors.ReadOnlySqlTransaction as error:
            raise Unavailable("The database is read-only, so nothing can be written. Use the primary.") from error
        except psycopg.errors.InsufficientPrivilege as error:
            raise Forbidden(
                f"The database refused: {error.diag.message_primary}. Its role must be able to read and write the "
                "catalog's tables, and needs CREATE on the schema to start or upgrade a catalog. In a workspace, it "
                "also needs CREATE on the database."
            ) from error
        except psycopg.errors.InvalidSchemaName as error:
            raise Forbidden("The database's role has no schema to use. Grant it USAGE and CREATE on one.") from error
        except TIMEOUT_ERRORS as error:
            raise Unavailable(f"The database rolled the transaction back: {str(error).splitlines()[0]}") from error
        except POOLING_MODE_ERRORS as error:
            raise Unavailable(
                f"The database session changed between transactions: {str(error).splitlines()[0]}. "
                "Set the connection pooler to session mode."
            ) from error
        except CONNECTION_ERRORS as error:
            raise Unavailable(f"The database is unreachable: {str(error).splitlines()[0]}") from error

    @contextmanager
    def acquire_connection(self, begin_statement: str | None) -> Iterator[DatabaseConnection]:
        with self._translate_errors():
            try:
                with self._pool.connection() as driver_connection:  # commits, or rolls back on an error
                    if begin_statement:
                        driver_connection.execute(begin_statement, prepare=False)
                    yield _PostgresConnection(driver_connection)
            except CONNECTION_ERRORS:
                self._pool.check()  # after a restart the idle connections are broken too
                raise

    def close(self) -> None:
        self._pool.close()


class PostgresDatabase(Database):
    is_shared = True

    def __init__(self, url_or_pool: str | PostgresPool) -> None:
        super().__init__()
        self.name = "the PostgreSQL database"
        self.column_types = {"key": "BIGINT", "bytes": "BYTEA"}
        self._pool = PostgresPool(url_or_pool) if isinstance(url_or_pool, str) else url_or_pool
        self._writer_lock_id = WRITER_ADVISORY_LOCK_ID

    def _acquire_connection(self, begin_statement: str | None) -> AbstractContextManager[DatabaseConnection]:
        return self._pool.acquire_connection(begin_statement)

    @contextmanager
    def begin_read(self) -> Iterator[DatabaseConnection]:
        with self._acquire_connection("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY") as connection:
            yield connection

    @contextmanager
    def _begin_exclusive(self) -> Iterator[DatabaseConnection]:
        # The lock is held until the commit is visible, so versions appear in order and a replica skips none.
        with self._acquire_connection("BEGIN ISOLATION LEVEL READ COMMITTED") as connection:
            with interrupt_on_cancel(connection.interrupt):
                connection.execute(f"SELECT pg_advisory_xact_lock({self._writer_lock_id}) IS NULL")
            yield connection

    def execute_standalone(self, sql: str, *values: Any) -> list[Any]:
        with self._acquire_connection(None) as connection:
            return connection.execute(sql, *values)

    def vacuum(self) -> None:
        with self._acquire_connection(None) as connection, interrupt_on_cancel(connection.interrupt):
            connection.execute(
                "VACUUM items, features, thumbnails, classes, lessons, changes, model, idempotency_keys, "
                "deleted_items, events, event_changes, previous_models"
            )

    def close(self) -> None:
        self._pool.close()
