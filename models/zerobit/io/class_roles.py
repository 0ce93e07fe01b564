"""Infers which columns of a class table hold the class names, the descriptions and the attributes."""

from dataclasses import dataclass
from typing import NamedTuple

from zerobit.errors import InvalidInput
from zerobit.io.cells import list_valid_decimal_marks
from zerobit.io.column_names import CLASS_COLUMN_NAMES, DESCRIPTION_COLUMN_NAME, NOTE_COLUMN_NAMES, ColumnOptions
from zerobit.io.column_roles import (
    find_index_columns,
    has_identifier_name,
    is_key_column,
    is_row_counter,
    resolve_column,
)
from zerobit.io.column_values import infer_column_kind
from zerobit.io.table import Table


@dataclass(frozen=True)
class RowCounterConfig:
    """The row counts from which consecutive integers are a row counter, not an attribute. Heuristics; not tuned."""

    min_first_column_rows: int = 3  # for the first column, where a counter is most likely
    min_other_column_rows: int = 8  # for any other column


ROW_COUNTER = RowCounterConfig()


class ClassColumnRoles(NamedTuple):
    """Column indices by role."""

    name_column: int
    description_column: int | None
    attribute_columns: list[int]


def infer_class_roles(table: Table, options: ColumnOptions) -> ClassColumnRoles:
    """Assign the roles. By default, every column but the names, notes, ids and row counters is an attribute."""
    _check_header(table)
    names = table.normalized_names
    description_column = resolve_column(table, options, "description_column", DESCRIPTION_COLUMN_NAME)
    index_columns = find_index_columns(table)
    note_columns = [
        column for column, name in enumerate(names) if name in NOTE_COLUMN_NAMES or column == description_column
    ]
    identifier_columns = [
        column
        for column in range(len(names))
        if has_identifier_name(table, column) or column in index_columns or _is_class_counter(table, column)
    ]
    name_column = resolve_column(table, options, "name_column", *CLASS_COLUMN_NAMES)
    if name_column is None:
        name_column = _infer_name_column(table, index_columns, note_columns, identifier_columns)
    if selection := options.get("attribute_columns"):
        candidates = table.select_columns("attribute_columns", selection)
    else:
        excluded_columns = {*note_columns, *identifier_columns}
        candidates = [
            column
            for column, name in enumerate(names)
            if column not in excluded_columns and name not in CLASS_COLUMN_NAMES
        ]
    return ClassColumnRoles(name_column, description_column, [column for column in candidates if column != name_column])


def _check_header(table: Table) -> None:
    """Reject a header that looks like a data row: a class name followed by only numbers, or by one sentence."""
    value_cells = [cell for cell in table.column_names[1:] if cell]
    is_numeric = bool(value_cells) and all(map(list_valid_decimal_marks, value_cells))
    is_sentence = len(value_cells) == 1 and value_cells[0].count(" ") > 2
    if (
        table.separator
        and (is_numeric or is_sentence)
        and table.column_names[0]
        and table.find_column(*CLASS_COLUMN_NAMES) is None
    ):
        raise InvalidInput(f"{table.path}, row {table.header_row}: expected a header naming the columns.")


def _is_class_counter(table: Table, column: int) -> bool:
    min_row_count = ROW_COUNTER.min_other_column_rows if column else ROW_COUNTER.min_first_column_rows
    return is_row_counter(table, column, (0, 1)) and len(table.sample.row_numbers) >= min_row_count


def _infer_name_column(
    table: Table, index_columns: list[int], note_columns: list[int], identifier_columns: list[int]
) -> int:
    """An index column or a leading column of unique texts. In a table with no such texts, the index or column 0."""
    all_columns = range(len(table.column_names))
    unique_text_columns = [
        column
        for column in all_columns
        if column not in note_columns and infer_column_kind(table, column) == "text" and is_key_column(table, column)
    ]
    if not unique_text_columns:
        return index_columns[0] if index_columns else 0
    value_columns = [column for column in all_columns if column not in identifier_columns]
    for column in [*index_columns, *range(min(value_columns, default=0) + 1)]:
        if column in unique_text_columns:
            return column
    candidates = table.format_columns([*value_columns[:1], unique_text_columns[0]])
    raise InvalidInput(f"{table.path} may have its class names in {candidates}. Choose with the 'name_column' option.")
