"""Reads the id, label and metadata files that accompany a file of items, and joins them to the items.

Each file is read completely and joined before any slow step, so that its errors are reported early.
"""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from zerobit.common.names import format_name_list, normalize_id
from zerobit.errors import InvalidInput
from zerobit.io.column_names import (
    ID_COLUMN_NAMES,
    LABEL_COLUMN_NAMES,
    NO_COLUMN,
    PATH_COLUMN_NAMES,
    ColumnOptions,
    reject_options,
)
from zerobit.io.column_roles import (
    find_index_columns,
    format_read_summary,
    get_sample_cells,
    is_key_column,
    is_metadata_column,
    is_row_counter,
    resolve_column,
)
from zerobit.io.column_values import infer_column_kind, read_text_column
from zerobit.io.metadata_values import read_metadata_by_name
from zerobit.io.table import Table
from zerobit.io.table_files import open_table

log = logging.getLogger(__name__)


class ItemIdentifiers(NamedTuple):
    """The items that a side table is joined to."""

    item_count: int
    ids: Sequence[str] | None = None
    id_column_name: str | None = None  # set if `ids` come from a column of the item file
    can_join_by_row: bool = True  # False for image files, whose order is arbitrary


def read_ids(path: Path) -> list[str]:
    """The ids in the id column or the only column of `path`."""
    header_names = (*ID_COLUMN_NAMES, *PATH_COLUMN_NAMES)
    table = open_table(path, "list", header_names)
    return read_text_column(table, _select_list_column(table, table.find_column(*header_names), "id"), required=True)


def _select_list_column(table: Table, named_column: int | None, role: str) -> int:
    """`named_column` or, if that is None, the only column that is not an index."""
    if named_column is not None:
        return named_column
    value_columns = sorted(set(range(len(table.column_names))).difference(find_index_columns(table))) or [0]
    if len(value_columns) > 1:
        raise InvalidInput(
            f"Expected one column in {table.path}, or one named {role!r}; got {format_name_list(table.column_names)}."
        )
    return value_columns[0]


def read_labels(path: Path, options: ColumnOptions, items: ItemIdentifiers) -> list[str]:
    """One label for each item, which is "" if the table has no row for that item."""
    requested_name = options.get("label_column")
    table = open_table(path, "list", [requested_name] if requested_name else LABEL_COLUMN_NAMES)
    named_column = resolve_column(table, options, "label_column", *LABEL_COLUMN_NAMES)
    label_column = _select_list_column(table, named_column, "label")
    labels = read_text_column(table, label_column)
    key_column = None
    if len(table.column_names) > 1 and items.ids is not None:
        key_column = _find_key_column(table, options, items)
    elif options.get("key_column") != NO_COLUMN:
        reject_options(options, ["key_column"], f"unless both the items and {path} have a column of ids")
    log.info("%s", format_read_summary(table, len(labels), joined_by=key_column, labels=label_column))
    return [labels[row] if row >= 0 else "" for row in _find_item_rows(table, len(labels), key_column, items)]


def read_metadata(
    path: Path, options: ColumnOptions, items: ItemIdentifiers, class_column: str | None
) -> tuple[list[str] | None, dict[str, list[Any]]]:
    """Return `(ids, values_by_name)`, with one value for each item under each column name.

    `ids` is None unless the table has ids and `items` has none. The column named `class_column` is read as text.
    """
    table = open_table(path, "metadata")
    key_column = _find_key_column(table, options, items)
    all_columns = range(len(table.column_names))
    metadata_columns = [column for column in all_columns if column != key_column and is_metadata_column(table, column)]
    for column in set(all_columns) - {key_column, *metadata_columns, *find_index_columns(table)}:
        if not table.column_names[column] and infer_column_kind(table, column) != "empty":
            raise table.make_cell_error(table.header_row, column, "the column has no name")
    values_by_name = read_metadata_by_name(table, metadata_columns, class_column)
    row_count = len(table.read_row_numbers())
    key_role = "joined_by" if items.ids else "ids"
    log.info("%s", format_read_summary(table, row_count, **{key_role: key_column}, metadata=metadata_columns))
    item_rows = _find_item_rows(table, row_count, key_column, items)
    ids = None if key_column is None or items.ids else read_text_column(table, key_column, required=True)
    return ids, {
        name: [values[row] if row >= 0 else None for row in item_rows] for name, values in values_by_name.items()
    }


def _find_key_column(table: Table, options: ColumnOptions, items: ItemIdentifiers) -> int | None:
    """The column that holds `items.ids`, or that supplies ids to items without any. None means a join by row.

    The candidate with the most sampled cells in `items.ids` is chosen. One match is enough for an index or a column
    with an id-like name. Any other column must match in over half of its sampled rows.
    """
    if options.get("key_column"):
        return resolve_column(table, options, "key_column")
    index_columns = [column for column in find_index_columns(table) if not is_row_counter(table, column)]
    if items.ids is None:
        return next((column for column in (table.find_column("id"), *index_columns) if column is not None), None)
    item_ids = set(map(normalize_id, items.ids))
    key_names = (items.id_column_name or "id", *ID_COLUMN_NAMES, *PATH_COLUMN_NAMES)
    id_like_columns = [column for column in map(table.find_column, key_names) if column is not None] + index_columns
    unique_text_columns = [
        column
        for column in range(len(table.column_names))
        if infer_column_kind(table, column) == "text" and is_key_column(table, column)
    ]
    match_counts = {
        column: sum(map(item_ids.__contains__, map(normalize_id, get_sample_cells(table, column))))
        for column in id_like_columns + unique_text_columns
    }
    if match_counts:
        best_column = max(match_counts, key=match_counts.__getitem__)
        match_threshold = 0 if best_column in id_like_columns else len(table.sample.row_numbers) / 2
        if match_counts[best_column] > match_threshold:
            return best_column
    unmatched_columns = [
        column
        for column in id_like_columns
        if items.id_column_name is not None or table.normalized_names[column] == "id"
    ]
    if unmatched_columns:
        raise InvalidInput(
            f"No value in {table.format_columns(unmatched_columns[:1])} of {table.path} is an item's id, "
            f"such as {min(item_ids)!r}. Name the ids with the 'id_column' option and the 'key_column' option, "
            "or set the latter to none to join by row."
        )
    return None


def _find_item_rows(table: Table, row_count: int, key_column: int | None, items: ItemIdentifiers) -> Sequence[int]:
    """The row index in `table` of each item, or -1 if it has no row."""
    if key_column is None or items.ids is None:
        if not items.can_join_by_row:
            raise InvalidInput(
                f"{table.path} needs the images' relative paths. Name their column in the 'key_column' option."
            )
        if row_count != items.item_count:
            raise InvalidInput(f"{table.path} has {row_count} rows for {items.item_count} items. Give one for each.")
        return range(row_count)
    item_ids = list(map(normalize_id, items.ids))
    rows_by_id: dict[str, int] = {}
    for row, row_id in enumerate(map(normalize_id, read_text_column(table, key_column, required=True))):
        if rows_by_id.setdefault(row_id, row) != row:
            raise InvalidInput(f"{table.path} has two rows for the id {row_id!r}.")
    if unknown_ids := sorted(rows_by_id.keys() - item_ids):
        raise InvalidInput(
            f"{table.path} has rows for ids that are not among the items: {format_name_list(unknown_ids)}."
        )
    if absent_ids := [item_id for item_id in item_ids if item_id not in rows_by_id]:
        log.warning("%s has no row for %d items, such as %r.", table.path, len(absent_ids), absent_ids[0])
    return [rows_by_id.get(item_id, -1) for item_id in item_ids]
