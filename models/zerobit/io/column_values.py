"""Infers the kind of a table's columns, and reads them as texts, JSON values or a feature matrix."""

import datetime
import decimal
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from zerobit.io.cells import (
    MISSING_VALUE_TOKENS,
    find_unambiguous_decimal_marks,
    is_vector,
    list_valid_decimal_marks,
    parse_number,
)
from zerobit.io.table import RowBatch, Table

ColumnKind = Literal["vector", "number", "text", "empty", "other"]
# The number of non-missing cells that vote on the kind of a string column. A heuristic; not tuned.
KIND_SAMPLE_SIZE = 9


def _is_numeric_type(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type) or pa.types.is_decimal(data_type)


def _is_string_type(data_type: pa.DataType) -> bool:
    return data_type in (pa.string(), pa.large_string(), pa.string_view())


def _flatten_lists(cells: pa.Array) -> pa.Array:
    """The leaf values of nested lists, or `cells` itself if it is not a list array."""
    return _flatten_lists(cells.flatten()) if hasattr(cells.type, "value_type") else cells


def _unwrap_extension_array(cells: pa.Array) -> pa.Array:
    return getattr(cells, "storage", cells)


def infer_column_kind(table: Table, column: int) -> ColumnKind:
    """From the Arrow type or, for untyped cells, by a majority vote that one malformed cell cannot change."""
    cells = table.sample.columns[column]
    is_string_column = _is_string_type(cells.type)
    if not (is_string_column or cells.type == pa.json_()):
        leaf_values = _flatten_lists(cells)
        is_list = leaf_values is not cells
        if _is_numeric_type(leaf_values.type) or (is_list and leaf_values.type == pa.bool_()):
            return "vector" if is_list else "number"
        return "text" if cells.type == pa.uuid() else "other"
    cells = _unwrap_extension_array(cells)
    sample_cells = _list_non_missing_cells(cells[:KIND_SAMPLE_SIZE]) or _list_non_missing_cells(cells)
    kind_counts = Counter(map(_infer_cell_kind, sample_cells[:KIND_SAMPLE_SIZE]))
    if table.separator is None and is_string_column:  # in a typed format, a string of digits is still a text
        return "vector" if kind_counts["vector"] else "text"
    return max(kind_counts, key=lambda column_kind: (kind_counts[column_kind], column_kind != "text"), default="empty")


def _list_non_missing_cells(cells: pa.Array) -> list[str]:
    return [cell for cell in cells.to_pylist() if cell and cell.casefold() not in MISSING_VALUE_TOKENS]


def _infer_cell_kind(cell: str) -> ColumnKind:
    if list_valid_decimal_marks(cell) or cell.casefold() == "inf":
        return "number"
    return "vector" if is_vector(cell) else "text"


def read_text_cells(table: Table, batch: RowBatch, column: int, required: bool = False) -> list[str]:
    """The cells of `column` as strings: "" for a null, "3" for 3.0, and a JSON array for a list.

    With `required`, as for ids, an empty cell or a float beyond 2**53 raises InvalidInput.
    """
    cells = batch.columns[column]
    if _is_string_type(cells.type) or pa.types.is_integer(cells.type):
        texts = cells.cast(pa.string()).fill_null("").to_pylist()
    else:
        texts = []
        for row_number, value in zip(batch.row_numbers, read_json_cells(table, batch, column), strict=True):
            if isinstance(value, float):
                if required and abs(value) > 2**53:
                    cause = f"the float {value} has lost digits. Store ids as text or integers"
                    raise table.make_cell_error(row_number, column, cause)
                if value.is_integer():
                    value = int(value)
            if type(value) is list:
                value = orjson.dumps(value).decode()
            texts.append("" if value is None else str(value))
    if required and not all(texts):
        raise table.make_cell_error(batch.row_numbers[texts.index("")], column, "the cell is empty")
    return texts


def read_text_column(table: Table, column: int, required: bool = False) -> list[str]:
    """`read_text_cells` for every row of `table`."""
    return [text for batch in table for text in read_text_cells(table, batch, column, required)]


def read_json_cells(table: Table, batch: RowBatch, column: int) -> list[Any]:
    """The cells of a typed column as JSON values. A null or NaN is None, and an infinity raises InvalidInput."""
    cells = batch.columns[column]
    if cells.type == pa.json_():
        return [text and orjson.loads(text) for text in cells.storage.to_pylist()]
    if _is_string_type(cells.type) or pa.types.is_integer(cells.type):
        return cells.to_pylist()
    if pa.types.is_timestamp(cells.type):  # `datetime` has microsecond resolution
        cells = cells.cast(pa.timestamp("us", cells.type.tz), safe=False)
    values: list[Any] = []
    try:
        values += map(_to_json_value, cells.to_pylist())
    except ValueError as error:  # `values` holds the cells before the invalid one
        raise table.make_cell_error(batch.row_numbers[len(values)], column, error) from error
    return values


def _to_json_value(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_json_value(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(element) for element in value]
    if isinstance(value, float | decimal.Decimal | np.floating):
        if math.isinf(value):
            raise ValueError("metadata cannot hold an infinite number. Give a finite one, or leave the cell empty")
        if math.isnan(value):
            return None
        is_int64 = isinstance(value, decimal.Decimal) and value == int(value) and abs(value) < 2**63
        return int(value) if is_int64 else float(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if value is None or isinstance(value, str | int):
        return value
    return value.hex() if type(value) is bytes else str(value)


def read_feature_matrix(table: Table, batch: RowBatch, columns: Sequence[int], has_vector_cells: bool) -> np.ndarray:
    """A float `(rows, dims)` matrix from columns of numbers or of vectors. The caller must check that it is finite."""
    if has_vector_cells:
        matrices = [_read_vector_cells(table, batch, column) for column in columns]
        return matrices[0] if len(matrices) == 1 else np.hstack(matrices)

    # Fast path: Arrow casts all the columns in one call.
    arrays = [_unwrap_extension_array(batch.columns[column]) for column in columns]
    with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        all_cells = pa.concat_arrays(arrays if table.separator else [array.cast("f8", safe=False) for array in arrays])
        matrix = all_cells.cast(pa.float64()).to_numpy(zero_copy_only=False).reshape(len(columns), -1).T
        if np.isfinite(matrix).all() or not table.separator:
            return matrix

    # Fast path for decimal commas, if no cell contains a point.
    texts_by_column = [read_text_cells(table, batch, column) for column in columns]
    if table.separator != ",":
        with suppress(pa.ArrowInvalid):
            all_cells = pa.concat_arrays(arrays)
            if not pc.any(pc.match_substring(all_cells, ".")).as_py():
                values = pc.replace_substring(all_cells, ",", ".").cast(pa.float64()).to_numpy()
                if np.isfinite(values).all() and (
                    table.separator == ";" or find_unambiguous_decimal_marks(texts_by_column[0]) == {","}
                ):
                    return values.reshape(len(columns), -1).T
    return _parse_number_cells(table, batch, columns, texts_by_column)


def _parse_number_cells(
    table: Table, batch: RowBatch, columns: Sequence[int], texts_by_column: list[list[str]]
) -> np.ndarray:
    """float64 `(rows, columns)`, parsed cell by cell so that an error names its cell."""
    decimal_marks = find_unambiguous_decimal_marks(text for texts in texts_by_column for text in texts)
    matrix = np.empty((len(batch.row_numbers), len(columns)))
    for row, feature_index in np.ndindex(matrix.shape):
        try:
            matrix[row, feature_index] = parse_number(texts_by_column[feature_index][row], decimal_marks)
        except ValueError as error:
            column = columns[feature_index]
            hint = ". Name the features in the 'feature_columns' option" if table.column_names[column] else ""
            raise table.make_cell_error(batch.row_numbers[row], column, f"{error}{hint}") from error
    return matrix


def get_vector_width(table: Table, column: int) -> int:
    """The length of the sampled vectors of `column`, or 0 if their lengths differ."""
    lengths = pc.list_value_length(_parse_lists(table.sample.columns[column])).drop_null().unique()
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _parse_lists(cells: pa.Array) -> pa.Array:
    """`cells` as a list array. A printed vector becomes a list of its elements' strings."""
    cells = _unwrap_extension_array(cells)
    if not _is_string_type(cells.type):
        return cells
    contents = pc.replace_substring_regex(cells, r"^[a-z(]*[\[{]+|[\]}].*$", "")
    for separator in ",;|":
        contents = pc.replace_substring(contents, separator, " ")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(contents))


def _read_vector_cells(table: Table, batch: RowBatch, column: int) -> np.ndarray:
    """A float `(rows, vector length)` matrix from a column of lists or of printed vectors."""
    vectors = _parse_lists(batch.columns[column])
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    median_length = np.median(lengths[: (len(lengths) - 1) | 1])  # of an odd count, so it is one of the lengths
    invalid_rows = np.flatnonzero((lengths != median_length) | (lengths == 0))
    if len(invalid_rows):
        cause = "every row must hold a vector of the same length"
        raise table.make_cell_error(batch.row_numbers[invalid_rows[0]], column, cause)
    elements = _flatten_lists(vectors)
    if _is_string_type(elements.type):
        is_invalid = pc.invert(pc.match_substring_regex(elements, r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"))
        invalid_index = pc.index(is_invalid, True).as_py()
        if invalid_index >= 0:
            element = elements[invalid_index].as_py()
            cause = "it was truncated with '...' when printed" if element == "..." else f"got {element}"
            row_number = batch.row_numbers[invalid_index // lengths[0]]
            raise table.make_cell_error(row_number, column, f"expected a vector of numbers, but {cause}")
    if not pa.types.is_floating(elements.type):
        elements = elements.cast(pa.float64(), safe=False)
    return elements.to_numpy(zero_copy_only=False).reshape(len(vectors), -1)
