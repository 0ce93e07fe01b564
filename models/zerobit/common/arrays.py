"""Converts other libraries' arrays and columns, ignoring their index labels, and validates feature matrices."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from zerobit.errors import InvalidInput

LIST_TYPES = list, tuple, set, frozenset, np.ndarray  # of a cell that holds several values


def is_missing(value: Any) -> bool:
    """Whether `value` is None, NaN, `pandas.NA` or `pandas.NaT`."""
    return (
        value is None or (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType")
    )


def as_array(values: Any) -> np.ndarray:
    """Convert a list, data frame, series, Arrow column or tensor to a numpy array.

    A column of vectors becomes a `(rows, dims)` matrix, and a missing value among numbers becomes NaN.
    """
    if hasattr(values, "detach"):  # torch cannot convert a tensor that has gradients, is bfloat16, or is on a GPU
        values = values.detach().cpu()
        if "bfloat" in str(values.dtype):
            values = values.float()
    elif isinstance(values, list | tuple) and values and hasattr(values[0], "detach"):
        values = [as_array(row) for row in values]
    elif not hasattr(values, "__array__") and hasattr(values, "__dlpack__"):
        values = np.from_dlpack(values)
    elif not hasattr(values, "__array__") and hasattr(values, "__arrow_c_stream__"):
        import pyarrow

        values = pyarrow.table(values)
    # A data frame is copied to C order, because the memory order changes the rounding of later results.
    array = np.asarray(values, order="C" if hasattr(values, "columns") else None)
    if array.dtype != object or not array.size:
        return array
    first_element = array.flat[0]
    if isinstance(first_element, str | bytes | dict):
        return array
    if np.ndim(first_element) and array.shape[1:] in ((), (1,)):
        return np.array([as_array(row) for row in array.flat])
    numbers = np.array([np.nan if is_missing(value) else value for value in array.flat])
    return numbers.reshape(array.shape) if numbers.dtype.kind in "fiub" and numbers.size == array.size else array


def as_list(values: Any) -> list[Any]:
    """Convert a column to a list of Python values. A missing value in an array or series becomes None."""
    if isinstance(values, list | tuple) or not hasattr(values, "__array__"):
        return list(values)
    for method_name in ("to_pylist", "to_list", "tolist"):
        if hasattr(values, method_name):
            elements = getattr(values, method_name)()
            break
    else:
        elements = np.asarray(values).tolist()
    if not isinstance(elements, list):
        elements = [elements]
    return [None if is_missing(element) else element for element in elements]


def stack_optional_rows(rows: list[np.ndarray | None], width: int) -> np.ndarray:
    """Return float32 `(len(rows), width)`, with NaN for each row that is None."""
    return np.array([np.full(width, np.nan) if row is None else row for row in rows], np.float32).reshape(
        len(rows), width
    )


def as_features(
    values: ArrayLike, dims: int | None = None, *, name: str = "features", first_row: int = 0
) -> np.ndarray:
    """Convert `(rows, dims)` or `(dims,)` numbers to a finite float32 `(rows, dims)` matrix, or raise InvalidInput.

    `dims`, if set, is the required width. Errors refer to the array as `name`, and number its rows from `first_row`.
    """
    try:
        array = values if type(values) is np.ndarray and values.dtype != object else as_array(values)
    except ValueError as error:
        raise InvalidInput(f"Every row of {name} must have the same length.") from error
    if array.dtype.kind not in "fiub":
        raise InvalidInput(f"Expected numbers in {name}, got values of type {array.dtype}.")
    if array.ndim not in (1, 2):
        raise InvalidInput(f"Expected {name} as a vector or a matrix, got {array.ndim} axes.")
    if dims is not None and array.shape[-1] != dims:
        raise InvalidInput(
            f"Expected {dims} values per row of {name}, got {array.shape[-1]}. "
            "Use the feature extractor that the model was trained with."
        )
    matrix = array[None] if array.ndim == 1 else array
    if matrix.dtype != np.float32:
        with np.errstate(over="ignore"):  # 1e39 becomes infinity and is reported below
            matrix = matrix.astype(np.float32)
    is_finite = np.isfinite(matrix)
    if not is_finite.all():
        row, column = np.argwhere(~is_finite)[0]
        subscript = f"[{column}]" if array.ndim == 1 else f"[{first_row + row}][{column}]"
        raise InvalidInput(f"{name}{subscript} is NaN, infinite or too large for float32. Send finite numbers.")
    return matrix
