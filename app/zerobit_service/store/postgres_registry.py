"""A workspace in PostgreSQL: a table of names, and a schema for each catalog, all reached through one pool.

`zerobit_catalogs` has a row for each catalog. A null `name` marks a deleted one whose schema is not yet dropped.
"""

import threading
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from zerobit.common.directories import create_temporary_directory
from zerobit.common.progress import ignore_progress
from zerobit_service.contract.workspace import make_missing_catalog_error
from zerobit_service.errors import Unavailable
from zerobit_service.runtime.cancellation import interrupt_on_cancel
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.store.catalog_registry import CatalogEntry, CatalogStorageMissing, make_name_conflict_error
from zerobit_service.store.copying import copy_catalog
from zerobit_service.store.database import DatabaseConnection
from zerobit_service.store.postgres import POSTGRES_POOL, PostgresDatabase, PostgresPool, psycopg
from zerobit_service.store.sqlite import SQLiteDatabase, SQLiteMode
from zerobit_service.store.storage import DATABASE_FILE_NAME, CatalogStorage

REGISTRY_ADVISORY_LOCK_ID = int.from_bytes(b"zerobitw")
PURGE_LOCK_TIMEOUT = "200ms"  # if a transaction still reads a deleted catalog, a later purge drops its schema


def _get_schema_name(catalog_id: str, is_deleted: bool = False) -> str:
    """Return an identifier that needs no quoting. Raises ValueError unless `catalog_id` is a UUID."""
    return f"zerobit_{'deleted_' if is_deleted else ''}{uuid.UUID(catalog_id).hex}"


class _SchemaDatabase(PostgresDatabase):
    """One catalog's schema. It has its own write lock, and may hold only a share of the pool's connections."""

    def __init__(self, pool: PostgresPool, entry: CatalogEntry) -> None:
        super().__init__(pool)
        self._entry = entry
        self._schema = _get_schema_name(entry.id)
        self._writer_lock_id = uuid.UUID(entry.id).int >> 65
        self._connection_semaphore = threading.Semaphore(POSTGRES_POOL.max_connections_per_catalog)

    @contextmanager
    def _acquire_pooled_connection(self, begin_statement: str | None) -> Iterator[DatabaseConnection]:
        message = "The catalog is using all of its database connections. Retry shortly."
        try:
            with (
                hold_lock(self._connection_semaphore, POSTGRES_POOL.acquire_timeout_seconds, Unavailable, message),
                self._pool.acquire_connection(begin_statement) as connection,
            ):
                yield connection
        except psycopg.errors.UndefinedTable as error:
            raise CatalogStorageMissing(f"The tables of the catalog {self._entry.name!r} do not exist.") from error

    @contextmanager
    def _acquire_connection(self, begin_statement: str | None) -> Iterator[DatabaseConnection]:
        # SET LOCAL ends with the transaction, so a pooled connection never keeps a catalog's schema.
        statements = f"{begin_statement or 'BEGIN'}; SET LOCAL search_path = {self._schema}"
        with self._acquire_pooled_connection(statements) as connection:
            yield connection

    def read_version_id(self) -> str:
        """Every request calls this, so it takes one round trip."""
        with self._acquire_pooled_connection(None) as connection:
            return connection.execute(f"SELECT stamp FROM {self._schema}.head")[0][0]

    def vacuum(self) -> None:
        with self._acquire_pooled_connection(None) as connection, interrupt_on_cancel(connection.interrupt):
            rows = connection.execute("SELECT quote_ident(tablename) FROM pg_tables WHERE schemaname = ?", self._schema)
            for (table,) in rows:
                connection.execute(f"VACUUM {self._schema}.{table}")

    def close(self) -> None:
        """Do nothing: the registry owns the pool."""


class _NewSchemaDatabase(_SchemaDatabase):
    """A catalog whose only write transaction also creates its schema and its row in the registry."""

    @contextmanager
    def _begin_exclusive(self) -> Iterator[DatabaseConnection]:
        with self._acquire_connection(None) as connection:
            connection.execute(f"CREATE SCHEMA {self._schema}")
            yield connection
            connection.execute("SET LOCAL search_path TO DEFAULT")
            insert = "INSERT INTO zerobit_catalogs VALUES (?, ?, ?) ON CONFLICT DO NOTHING RETURNING id"
            if not connection.execute(insert, *self._entry):
                raise make_name_conflict_error(self._entry.name)


class PostgresRegistry:
    """Implements `CatalogRegistry`. `directory` holds only temporary files, and the backups of migrations."""

    def __init__(self, directory: Path | None, url: str, resources: ExitStack) -> None:
        self._directory = directory
        self._pool = resources.enter_context(closing(PostgresPool(url)))
        self.scratch_directory = resources.enter_context(create_temporary_directory(directory))
        with self._pool.acquire_connection("BEGIN") as connection:
            if not connection.has_table("zerobit_catalogs"):
                connection.execute(f"SELECT pg_advisory_xact_lock({REGISTRY_ADVISORY_LOCK_ID}) IS NULL")
                connection.execute(
                    "CREATE TABLE IF NOT EXISTS zerobit_catalogs "
                    "(name TEXT UNIQUE, id TEXT PRIMARY KEY, created DOUBLE PRECISION NOT NULL)"
                )

    def _select_entries(self, condition: str, *values: str) -> list[CatalogEntry]:
        with self._pool.acquire_connection(None) as connection:
            rows = connection.execute(f"SELECT name, id, created FROM zerobit_catalogs WHERE {condition}", *values)
        return [CatalogEntry(*row) for row in rows]

    def list_entries(self) -> list[CatalogEntry]:
        return self._select_entries("name IS NOT NULL")

    def find_entry(self, name: str) -> CatalogEntry | None:
        return next(iter(self._select_entries("name = ?", name)), None)

    def add_catalog(self, name: str, directory: Path) -> None:
        with closing(SQLiteDatabase(directory / DATABASE_FILE_NAME, "existing")) as source:
            copy_catalog(source, _NewSchemaDatabase(self._pool, CatalogEntry.generate(name)), False, ignore_progress)

    def remove_catalog(self, entry: CatalogEntry) -> None:
        # Unlike dropping a schema, renaming it does not wait for other replicas' transactions. Their next query fails.
        with self._pool.acquire_connection("BEGIN") as connection:
            update = "UPDATE zerobit_catalogs SET name = NULL WHERE id = ? AND name IS NOT NULL RETURNING id"
            if not connection.execute(update, entry.id):
                raise make_missing_catalog_error(entry.name)
            schema = _get_schema_name(entry.id)
            if connection.execute("SELECT 1 FROM pg_namespace WHERE nspname = ?", schema):
                connection.execute(f"ALTER SCHEMA {schema} RENAME TO {_get_schema_name(entry.id, is_deleted=True)}")
        with suppress(Unavailable):
            self.purge_deleted_catalogs()

    def purge_deleted_catalogs(self) -> None:
        for entry in self._select_entries("name IS NULL"):
            begin_statement = f"BEGIN; SET LOCAL lock_timeout = '{PURGE_LOCK_TIMEOUT}'"
            with suppress(Unavailable), self._pool.acquire_connection(begin_statement) as connection:
                connection.execute("DELETE FROM zerobit_catalogs WHERE id = ?", entry.id)
                connection.execute(f"DROP SCHEMA IF EXISTS {_get_schema_name(entry.id, is_deleted=True)} CASCADE")

    def open_storage(self, entry: CatalogEntry, resources: ExitStack, mode: SQLiteMode) -> CatalogStorage:
        return CatalogStorage(self._directory, _SchemaDatabase(self._pool, entry), resources)
