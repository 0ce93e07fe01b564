"""Parses a column of a class table as numeric, boolean or categorical attributes."""

import logging
import re
from collections import Counter
from collections.abc import Iterable

import numpy as np

from zerobit.common.names import normalize_name
from zerobit.io.cells import (
    BOOLEANS_BY_TOKEN,
    CHECK_MARK_TOKENS,
    MISSING_VALUE_TOKENS,
    infer_decimal_marks,
    list_valid_decimal_marks,
    parse_number,
)
from zerobit.io.table import Table

log = logging.getLogger(__name__)

# With this many values or more, a column in which no category repeats is free text, which cannot transfer to a new
# class. A heuristic; not tuned.
MIN_FREE_TEXT_ROW_COUNT = 10
# Each means "unknown" if it is the only negative value in its column.
_MISSING_VALUE_SENTINELS = frozenset({-99, -999, -9_999})
# A spreadsheet error such as #REF!, a cell without letters, or an infinity.
_INVALID_CATEGORY_PATTERN = re.compile(r"#[A-Z/0]+[!?]|[\W\d]+|(?i:[-+]?inf(inity)?)")


def parse_attribute_column(
    table: Table, column: int, cells_by_row: dict[int, str], other_cells: Iterable[str]
) -> dict[str, list[float]]:
    """The attributes that `column` encodes, by name, each with one value per class and NaN for an unknown value.

    `cells_by_row` maps row numbers to the column's cells. `other_cells` is passed to `infer_decimal_marks`.
    """
    column_name = " ".join(table.column_names[column].split())
    known_cells = {row: cell for row, cell in cells_by_row.items() if cell.casefold() not in MISSING_VALUE_TOKENS}
    if known_cells and {cell.casefold() for cell in known_cells.values()} <= CHECK_MARK_TOKENS:
        # Among check marks, an empty cell is false. Any other missing-value token is still unknown.
        values_by_row = {row: np.nan if cell else 0.0 for row, cell in cells_by_row.items()}
        return {column_name: list((values_by_row | dict.fromkeys(known_cells, 1.0)).values())}

    types_by_row = {row: _infer_cell_type(cell) for row, cell in known_cells.items()}
    type_counts = Counter(types_by_row.values())
    if type_counts["category"]:
        # "no" can be a category, as in "no, short, long". In a column that has "yes", any other word is a typo.
        has_true_cell = any(BOOLEANS_BY_TOKEN.get(cell.casefold()) for cell in known_cells.values())
        if not type_counts["number"] and not has_true_cell:
            indicators = _encode_categories(table, column, column_name, known_cells)
            return {name: [values.get(row, np.nan) for row in cells_by_row] for name, values in indicators.items()}
        is_mostly_categorical = type_counts["category"] * 2 > len(known_cells)
        row = next(row for row, cell_type in types_by_row.items() if (cell_type == "category") != is_mostly_categorical)
        non_categorical_type = "numbers" if type_counts["number"] else "yes or no"
        majority_type = "words" if is_mostly_categorical else non_categorical_type
        cause = f"got {known_cells[row][:40]!r} where other rows have {majority_type}. Use one type in each column"
        raise table.make_cell_error(row, column, cause)

    decimal_marks = infer_decimal_marks(known_cells.values(), other_cells, table.separator)
    values_by_row = dict.fromkeys(cells_by_row, np.nan)
    for row, cell in known_cells.items():
        if types_by_row[row] == "boolean":
            values_by_row[row] = float(BOOLEANS_BY_TOKEN[cell.casefold()])
            continue
        try:
            values_by_row[row] = parse_number(cell, decimal_marks)
        except ValueError as error:
            raise table.make_cell_error(row, column, error) from error
    negative_values = {value for value in values_by_row.values() if value < 0}
    if len(negative_values) == 1 and negative_values <= _MISSING_VALUE_SENTINELS:
        log.warning("%s: %g in %r is treated as an unknown value.", table.path, min(negative_values), column_name)
        return {column_name: [np.nan if value < 0 else value for value in values_by_row.values()]}
    return {column_name: list(values_by_row.values())}


def _infer_cell_type(cell: str) -> str:
    if list_valid_decimal_marks(cell):
        return "number"
    return "boolean" if cell.casefold() in BOOLEANS_BY_TOKEN else "category"


def _encode_categories(
    table: Table, column: int, column_name: str, cells_by_row: dict[int, str]
) -> dict[str, dict[int, float]]:
    """A multi-hot encoding: for each category, an attribute named like "colour: red" with 0 or 1 by row number.

    A cell may list several categories. The result is empty for a column of free text.
    """
    prefix = f"{normalize_name(column_name)}:"
    categories_by_row = {}
    for row, cell in cells_by_row.items():
        if _INVALID_CATEGORY_PATTERN.fullmatch(cell):
            cause = f"expected a number, yes, no or a category's name, got {cell[:40]!r}"
            raise table.make_cell_error(row, column, cause)
        tokens = (normalize_name(token).removeprefix(prefix) for token in re.split("[,;|]", cell))
        categories_by_row[row] = {token.strip(" .[]'\"") for token in tokens} - {""}
    category_counts = Counter(category for categories in categories_by_row.values() for category in categories)
    if len(cells_by_row) >= MIN_FREE_TEXT_ROW_COUNT and max(category_counts.values()) == 1:
        log.warning("Left out column %r of %s: no two classes share a value in it.", column_name, table.path)
        return {}
    return {
        f"{column_name}: {category}": {
            row: float(category in categories) for row, categories in categories_by_row.items()
        }
        for category in sorted(category_counts)
    }
