"""Copies a whole catalog between databases, for backup and restore."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from zerobit.common.progress import ProgressCallback, ignore_progress
from zerobit_service.errors import Conflict
from zerobit_service.store import backup_file
from zerobit_service.store.database import Database, DatabaseConnection
from zerobit_service.store.deleted_items import DeletedItems
from zerobit_service.store.migrations import apply_migrations, read_catalog_format
from zerobit_service.store.rows import split_by_byte_size
from zerobit_service.store.sqlite import SQLiteDatabase

# The tables to copy, each with its columns whose values can be large. A table's first column is its primary key.
LARGE_COLUMNS_BY_TABLE = {
    "head": (),
    "model": (),
    "classes": ("examples",),
    "items": ("metadata", "text"),
    "features": ("content",),
    "thumbnails": ("content",),
    "lessons": ("content", "components"),
    "changes": ("keys",),
    "audit": (),
    "audit_items": (),
    "class_versions": (),
    "events": (),
    "event_changes": ("old_value", "content"),
    "previous_models": ("content",),
    "deleted_items": ("metadata", "text", "features", "thumbnail"),  # only so that the copy can erase them
}
# A copy has these empty. Most describe requests to the source.
TRANSIENT_TABLES = "new_features", "idempotency_keys", "review_leases", "deleted_items"
COPY_PAGE_SIZE = 4_096  # rows whose sizes one query reads; bounds memory


def make_catalog_exists_error(location: object) -> Conflict:
    return Conflict(f"There is already a catalog in {location}. Use the 'overwrite' option to replace it.")


def copy_catalog(source: Database, target: Database, overwrite: bool, report_progress: ProgressCallback) -> None:
    """Replace the content of `target` atomically. `source` must have the latest format unless `target` is empty."""
    with source.begin_read() as source_connection, target.begin_write() as target_connection:
        previous_format = apply_migrations(target, target_connection, read_catalog_format(source, source_connection))
        if previous_format and not overwrite:
            raise make_catalog_exists_error(target.name)
        for table_index, table in enumerate(LARGE_COLUMNS_BY_TABLE):
            if source_connection.has_table(table):
                on_batch = partial(report_progress, table_index / len(LARGE_COLUMNS_BY_TABLE))
                _copy_table(source_connection, target_connection, table, on_batch)
        _clear_transient_state(target_connection)


def _copy_table(
    source: DatabaseConnection, target: DatabaseConnection, table: str, on_batch: Callable[[], None]
) -> None:
    """Page through the row sizes by primary key, and copy each page in batches of a bounded number of bytes."""
    target.execute(f"DELETE FROM {table}")
    columns = source.list_columns(table)
    key_column = columns[0]
    column_list = ", ".join(columns)
    size_terms = [f"coalesce(length({column}), 0)" for column in LARGE_COLUMNS_BY_TABLE[table] if column in columns]
    select_sizes = f"SELECT {key_column}, {' + '.join(['0', *size_terms])} FROM {table}"
    page_clause = f"ORDER BY {key_column} LIMIT {COPY_PAGE_SIZE}"
    select_rows = (
        f"SELECT {column_list} FROM {table} WHERE {key_column} >= ? AND {key_column} <= ? ORDER BY {key_column}"
    )
    page = source.execute(f"{select_sizes} {page_clause}")
    while page:
        keys, sizes = zip(*page, strict=True)
        for batch in split_by_byte_size(sizes):
            on_batch()
            target.insert_rows(table, column_list, source.execute(select_rows, keys[batch][0], keys[batch][-1]))
        page = source.execute(f"{select_sizes} WHERE {key_column} > ? {page_clause}", keys[-1])


def _clear_transient_state(connection: DatabaseConnection) -> None:
    connection.execute("UPDATE head SET swap = NULL")
    if connection.has_table("deleted_items"):
        deleted_items = DeletedItems(connection)
        deleted_items.erase_items(deleted_items.list_keys())
    for table in filter(connection.has_table, TRANSIENT_TABLES):
        connection.execute(f"DELETE FROM {table}")


def write_backup(source: Database, path: Path, report_progress: ProgressCallback = ignore_progress) -> None:
    """Write `source`, in its current catalog format, to the empty or absent file `path` as SQLite with a checksum."""
    with closing(SQLiteDatabase(path, "temporary")) as target:
        if isinstance(source, SQLiteDatabase):  # VACUUM INTO is several times as fast as copying rows
            report_progress(0)
            source.write_copy(path)
            with target.begin_write() as connection:
                _clear_transient_state(connection)
        else:
            copy_catalog(source, target, False, report_progress)
    backup_file.write_checksum(path)
