"""Column tests and lookups shared by `item_roles`, `class_roles` and `side_tables`.

A column's role comes from an option if one is set, then from the file's own schema, then from the column's name.
"""

from collections.abc import Sequence
from typing import Any, cast

import pyarrow as pa

from zerobit.errors import InvalidInput
from zerobit.io.column_names import IDENTIFIER_COLUMN_PATTERN, INDEX_COLUMN_PATTERN, NO_COLUMN, ColumnOptions
from zerobit.io.column_values import infer_column_kind, read_text_cells, read_text_column
from zerobit.io.table import Table


def resolve_columns(table: Table, options: ColumnOptions, option_name: str, *default_names: str) -> list[int]:
    """The columns that the option selects or, if it is unset, the first of `default_names` that is present."""
    if (selection := cast(Any, options).get(option_name)) not in (None, NO_COLUMN):
        return table.select_columns(option_name, selection)
    column = table.find_column(*([selection] if selection else default_names))
    return [] if column is None else [column]


def resolve_column(table: Table, options: ColumnOptions, option_name: str, *default_names: str) -> int | None:
    """`resolve_columns` for an option that takes one column."""
    if len(columns := resolve_columns(table, options, option_name, *default_names)) > 1:
        raise InvalidInput(f"The {option_name!r} option takes one column, got {table.format_columns(columns)}.")
    return columns[0] if columns else None


def has_identifier_name(table: Table, column: int) -> bool:
    return bool((name := table.normalized_names[column]) and IDENTIFIER_COLUMN_PATTERN.fullmatch(name))


def get_sample_cells(table: Table, column: int) -> list[str]:
    return read_text_cells(table, table.sample, column)


def is_key_column(table: Table, column: int) -> bool:
    """Whether the sampled cells of `column` are texts or numbers that are non-empty and unique."""
    if infer_column_kind(table, column) not in ("text", "number"):
        return False
    # Image paths are often base names, which repeat in a later class or split, so all of them are checked.
    is_image_column = table.column_names[column] in table.image_readers
    cells = read_text_column(table, column) if is_image_column else get_sample_cells(table, column)
    return len({*cells, ""}) == len(cells) + 1


def find_index_columns(table: Table) -> list[int]:
    """The columns that hold a data frame's index: those the schema declares, and those named as pandas names one."""
    has_text_header = table.separator is not None and table.header_row is not None
    return [
        column
        for column, (name, normalized_name) in enumerate(zip(table.column_names, table.normalized_names, strict=True))
        if name in table.index_columns
        or (INDEX_COLUMN_PATTERN.fullmatch(normalized_name) and (normalized_name or (has_text_header and column == 0)))
    ]


def is_row_counter(table: Table, column: int, start_values: Sequence[int] = (0,)) -> bool:
    """Whether the sampled cells of `column` are consecutive integers from one of `start_values`."""
    cells = get_sample_cells(table, column)
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in start_values)


def is_metadata_column(table: Table, column: int) -> bool:
    """False for a binary column, an unnamed column, and one with a name that pandas generated other than "index"."""
    is_binary = table.sample.columns[column].type in (pa.binary(), pa.large_binary())
    name = table.normalized_names[column]
    return not is_binary and (name == "index" or not INDEX_COLUMN_PATTERN.fullmatch(name))


def format_read_summary(table: Table, row_count: int, **columns_by_role: Sequence[int | None] | int | None) -> str:
    """A log line with `row_count` and the columns of each role. Roles without a column are omitted."""
    clauses = [f"Read {row_count:,} rows of {table.path}"]
    for role, selection in columns_by_role.items():
        candidates = selection if isinstance(selection, Sequence) else [selection]
        columns = [column for column in candidates if column is not None]
        if columns and any(table.column_names):
            clauses.append(f"{role.replace('_', ' ')}: {table.format_columns(columns)}")
    return "; ".join(clauses) + "."
