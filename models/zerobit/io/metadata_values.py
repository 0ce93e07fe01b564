"""Reads metadata columns as JSON values, inferring each column's type in formats whose cells are all text."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from zerobit.common.names import normalize_name
from zerobit.io.cells import (
    MISSING_VALUE_TOKENS,
    infer_decimal_marks,
    list_valid_decimal_marks,
    parse_container,
    parse_number,
)
from zerobit.io.column_values import read_json_cells, read_text_cells
from zerobit.io.table import Table

log = logging.getLogger(__name__)

# The cells of a column that are searched for decimal marks. Bounds the time; not tuned.
DECIMAL_MARK_SAMPLE_SIZE = 1_000

_BOOLEANS_BY_TOKEN = {"true": True, "yes": True, "false": False, "no": False}
_INTEGER_PATTERN = re.compile(r"-?[0-9]{1,19}")
# A point that is not followed by exactly three digits cannot be a thousands separator.
_UNAMBIGUOUS_DECIMAL_PATTERN = re.compile(r"-?[0-9]+\.(?:[0-9]{1,2}|[0-9]{4,})")
# The start of a postcode, phone number or hash that would also parse as a number.
_NUMERIC_IDENTIFIER_PATTERN = re.compile(r"0\d|\+|-?\d{20}|.*[eE]\+?\d{3}")


def read_metadata_by_name(table: Table, columns: Sequence[int], class_column: str | None) -> dict[str, list[Any]]:
    """The JSON value of every row by column name, with None for an empty cell. `class_column` and "id" stay text.

    Columns with the same name give one list for each row, of their values that are not empty.
    """
    if not columns:
        return {}
    text_names = ("id", normalize_name(class_column or "id"))
    string_columns = {column for column in columns if table.normalized_names[column] in text_names}
    cells_by_column: dict[int, list[Any]] = {column: [] for column in columns}
    for batch in table:
        for column, cells in cells_by_column.items():
            read_cells = read_text_cells if table.separator or column in string_columns else read_json_cells
            cells += read_cells(table, batch, column)
    columns_by_name = defaultdict(list)
    for column, cells in cells_by_column.items():
        if table.separator or column in string_columns:
            values_by_cell = {} if column in string_columns else _parse_unique_cells(table, column, cells_by_column)
            cells = [values_by_cell.get(cell, cell or None) for cell in cells]
        columns_by_name["id" if table.normalized_names[column] == "id" else table.column_names[column]].append(cells)
    return {name: _merge_columns(group) if len(group) > 1 else group[0] for name, group in columns_by_name.items()}


def _merge_columns(columns: list[list[Any]]) -> list[Any]:
    return [[value for value in row if value is not None] or None for row in zip(*columns, strict=True)]


def _parse_unique_cells(table: Table, column: int, cells_by_column: dict[int, list[str]]) -> dict[str, Any]:
    """The value of each distinct cell that does not stay text.

    The column's type is the first of booleans, numbers and lists that fits at least half of its non-missing cells.
    Cells of another type stay text, with a warning. If no type fits, the result is empty.
    """
    cells = cells_by_column[column]
    cell_counts = Counter(cells)
    missing_cells = [cell for cell in cell_counts if cell.casefold() in MISSING_VALUE_TOKENS]
    min_match_count = (len(cells) - sum(cell_counts.pop(cell) for cell in missing_cells)) / 2
    numeric_cells = [
        cell for cell in cell_counts if _UNAMBIGUOUS_DECIMAL_PATTERN.fullmatch(cell) or list_valid_decimal_marks(cell)
    ]
    cells_by_type = {
        "booleans": [cell for cell in cell_counts if cell.casefold() in _BOOLEANS_BY_TOKEN],
        "numbers": [] if any(map(_NUMERIC_IDENTIFIER_PATTERN.match, numeric_cells)) else numeric_cells,
        "lists": [cell for cell in cell_counts if cell[0] in "[{" and parse_container(cell) is not None],
    }
    counts_by_type = {name: sum(map(cell_counts.__getitem__, group)) for name, group in cells_by_type.items() if group}
    column_type = next((name for name, count in counts_by_type.items() if count >= min_match_count), None)
    if column_type is None:
        return {}

    has_commas = "," in "".join(numeric_cells)
    sample_cells = numeric_cells if has_commas else numeric_cells[:DECIMAL_MARK_SAMPLE_SIZE]
    other_columns = (others[:DECIMAL_MARK_SAMPLE_SIZE] for others in cells_by_column.values() if others is not cells)
    decimal_marks = infer_decimal_marks(sample_cells, chain.from_iterable(other_columns), table.separator)
    parsers_by_type: dict[str, Callable[[str], Any]] = {
        "booleans": lambda cell: _BOOLEANS_BY_TOKEN[cell.casefold()],
        "numbers": lambda cell: _parse_json_number(cell, decimal_marks),
        "lists": parse_container,
    }
    values_by_cell: dict[str, Any] = dict.fromkeys(missing_cells)
    for cell in cells_by_type[column_type]:
        try:
            values_by_cell[cell] = parsers_by_type[column_type](cell)
        except ValueError as error:
            raise table.make_cell_error(table.read_row_numbers()[cells.index(cell)], column, error) from error
    if unparsed_cells := [cell for cell in cells if cell not in values_by_cell]:
        message = "%s: %s holds %s, but %d of its cells stay text, such as %.40r."
        log.warning(
            message, table.path, table.format_columns([column]), column_type, len(unparsed_cells), unparsed_cells[0]
        )
    return values_by_cell


def _parse_json_number(cell: str, decimal_marks: set[str]) -> int | float:
    """An int if `cell` is an integer that can be represented exactly, and otherwise a float."""
    if _INTEGER_PATTERN.fullmatch(cell) and int(cell) >= -(2**63):
        return int(cell)
    number = float(cell) if _UNAMBIGUOUS_DECIMAL_PATTERN.fullmatch(cell) else parse_number(cell, decimal_marks)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number
