"""Reads files of named arrays: NumPy, HDF5, safetensors, fvecs and MATLAB. Large arrays are read lazily."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from zerobit.common.names import normalize_name
from zerobit.common.npy_header import read_npy_header
from zerobit.errors import InvalidInput, import_extra
from zerobit.io.column_names import ID_COLUMN_NAMES, LABEL_COLUMN_NAMES, PATH_COLUMN_NAMES, SPLIT_COLUMN_NAME
from zerobit.io.table import TABLE_BATCH_SIZE, RowBatch, Table, translate_read_errors

log = logging.getLogger(__name__)

PICKLED_ARRAY_MESSAGE = "holds Python objects, and unpickling could run code. Save it as np.array(values, dtype=str)"
_MAX_SAFETENSORS_HEADER_BYTES = 1 << 27  # bounds memory if the header's length field is corrupt
# An unusable array with one of these names is an error. Any other unusable array is ignored.
_ROLE_ARRAY_NAMES = (*ID_COLUMN_NAMES, *PATH_COLUMN_NAMES, *LABEL_COLUMN_NAMES, SPLIT_COLUMN_NAME)


@dataclass
class LazyArray:
    """An array that is read from its file one slice of rows at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read_rows: Callable[[slice], np.ndarray]

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self.read_rows(slice(*rows.indices(self.shape[0])))


@dataclass
class _TransposedArray(LazyArray):
    original: Any


def _transpose_lazily(matrix: Any) -> Any:
    if isinstance(matrix, _TransposedArray):
        return matrix.original
    return _TransposedArray(matrix.shape[::-1], matrix.dtype, lambda rows: matrix[:, rows].T, matrix)


def _read_npy(path: Path) -> dict[str, Any]:
    return {"": np.lib.format.open_memmap(path, mode="r")}


def _read_npz(path: Path) -> dict[str, Any]:
    """C-ordered matrices are lazy. So are object arrays, whose dtype is reported without unpickling them."""
    archive: Any = np.lib.npyio.NpzFile(path.open("rb"), own_fid=True)

    def open_array(name: str) -> Any:
        member = archive.zip.open(f"{name}.npy")
        shape, is_fortran_order, dtype, data_offset = read_npy_header(member)
        row_bytes = math.prod(shape[1:]) * dtype.itemsize

        def read_rows(rows: slice) -> np.ndarray:
            assert archive  # keeps a reference: `archive` closes the file when it is garbage-collected
            member.seek(data_offset + rows.start * row_bytes)
            return np.frombuffer(member.read((rows.stop - rows.start) * row_bytes), dtype).reshape(-1, *shape[1:])

        is_lazy = dtype.hasobject or (len(shape) > 1 and not is_fortran_order)
        return LazyArray(shape, dtype, read_rows) if is_lazy else archive[name]

    return {name: open_array(name) for name in archive.files}


def _read_safetensors(path: Path) -> dict[str, Any]:
    """Memory-map the tensors. The safetensors library is not used, because it needs torch to read bfloat16."""
    content = np.memmap(path, mode="r")
    data_offset = 8 + int(content[:8].view("<u8")[0])

    def map_tensor(tensor_header: dict[str, Any]) -> Any:
        dtype_name = tensor_header["dtype"]
        start, stop = tensor_header["data_offsets"]
        dtype = {"BF16": "<u2", "BOOL": "?"}.get(dtype_name) or f"<{dtype_name[0].lower()}{int(dtype_name[1:]) // 8}"
        values = content[data_offset + start : data_offset + stop].view(dtype).reshape(tensor_header["shape"])
        if dtype_name != "BF16":
            return values
        # A bfloat16 is the upper 16 bits of a float32.
        return LazyArray(values.shape, np.dtype("f4"), lambda rows: (values[rows].astype("u4") << 16).view("f4"))

    header = orjson.loads(content[8 : min(data_offset, _MAX_SAFETENSORS_HEADER_BYTES)].tobytes())
    return {name: map_tensor(tensor_header) for name, tensor_header in header.items() if name != "__metadata__"}


def _read_fvecs(path: Path) -> dict[str, Any]:
    """Each row is an int32 length followed by that many float32 values. At most 1,000 rows' lengths are checked."""
    content = np.memmap(path, "<i4", "r")
    rows = content.reshape(-1, max(int(content[0]), 0) + 1)
    if (rows[:: 1 + len(rows) // 1_000, 0] != content[0]).any():
        raise ValueError("its vectors differ in length")
    return {"": rows[:, 1:].view("<f4")}


def _read_hdf5(path: Path) -> dict[str, Any]:
    """Every dataset in the file, by its path. One-dimensional string datasets are loaded; the others are lazy."""
    h5py = import_extra("h5py", "formats")
    datasets: dict[str, Any] = {}

    def collect_dataset(name: str, node: Any) -> None:
        if hasattr(node, "shape"):
            datasets[name] = node

    h5py.File(path, "r").visititems(collect_dataset)
    for name, dataset in datasets.items():
        if dataset.ndim == 1 and h5py.check_string_dtype(dataset.dtype) is not None:
            datasets[name] = dataset.asstr()[:].astype(str)
    return datasets


def _read_matlab(path: Path) -> dict[str, Any]:
    """Read version 5 or 7.3, with the axes in MATLAB's order. A cell array of strings becomes a 1-D string array."""
    from scipy.io import matlab

    try:
        if matlab.matfile_version(path)[0] < 2:
            variables = matlab.loadmat(path, spmatrix=False)
            return {
                name: _convert_v5_array(value) for name, value in variables.items() if isinstance(value, np.ndarray)
            }
    except (matlab.MatReadError, IndexError, TypeError) as error:
        raise ValueError(error) from error
    return {
        name: _convert_v73_dataset(dataset)
        for name, dataset in _read_hdf5(path).items()
        if not name.startswith("#") and dataset.ndim == 2
    }


def _convert_v5_array(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "OU":
        return array
    return np.array(["".join(map(str, np.ravel(cell))).strip() for cell in array.flat])


def _convert_v73_dataset(dataset: Any) -> Any:
    """Version 7.3 stores a matrix transposed, and a cell array as references to arrays of UTF-16 code units."""
    if not dataset.dtype.hasobject:
        return _transpose_lazily(dataset)
    return np.array(
        [dataset.file[reference][()].astype("<u2").tobytes().decode("utf-16-le") for reference in dataset[()].flat]
    )


# The format's name for error messages, and its reader.
ARRAY_READERS_BY_SUFFIX: dict[str, tuple[str, Callable[[Path], dict[str, Any]]]] = {
    ".npy": ("a NumPy array", _read_npy),
    ".npz": ("a NumPy archive", _read_npz),
    ".safetensors": ("safetensors", _read_safetensors),
    ".fvecs": ("fvecs", _read_fvecs),
    ".h5": ("HDF5", _read_hdf5),
    ".hdf5": ("HDF5", _read_hdf5),
    ".mat": ("a MATLAB file", _read_matlab),
}


def read_arrays(path: Path) -> dict[str, Any]:
    """The file's arrays by name; "" in a single-array format. Each has `shape` and `dtype`, and slices by rows."""
    format_name, read_file = ARRAY_READERS_BY_SUFFIX[path.suffix.lower()]
    with translate_read_errors(path, format_name):
        try:
            return read_file(path)
        except ValueError as error:
            if "Python objects" in str(error):
                raise InvalidInput(f"{path} {PICKLED_ARRAY_MESSAGE}.") from error
            raise


def open_array_table(path: Path, matrix_names: Sequence[str] | None, dims: int | None) -> Table:
    """A table whose columns are the main array and every array with the same number of rows.

    The main array is the first of `matrix_names` that the file has, or else the largest numeric array. If
    `matrix_names` is None, the file holds a list and not features. `dims`, the expected feature count, determines
    whether the items of a MATLAB matrix are its rows or its columns.
    """
    arrays = {name: array for name, array in read_arrays(path).items() if array.shape}
    if not arrays:
        raise InvalidInput(f"{path} holds no arrays.")
    has_features = matrix_names is not None
    main_name = _select_main_array(arrays, matrix_names or ())
    for name, array in arrays.items():
        if (name != main_name or not has_features) and len(array.shape) == 2 and 1 in array.shape:
            arrays[name] = array[:].ravel()
    if has_features and len(arrays[main_name].shape) == 1:
        arrays[main_name] = arrays[main_name][:][None]
    if has_features and path.suffix.lower() == ".mat" and _has_items_in_columns(arrays, main_name, dims):
        arrays[main_name] = _transpose_lazily(arrays[main_name])
    if "class_names" in arrays:  # a dataset file
        arrays = {name: arrays[name] for name in (main_name, "ids") if name in arrays}
    arrays = _select_column_arrays(path, arrays, main_name)
    row_count = arrays[main_name].shape[0]

    def read_batches() -> Iterator[RowBatch]:
        if not math.prod(arrays[main_name].shape):
            return
        for start in range(0, row_count, TABLE_BATCH_SIZE):
            stop = min(start + TABLE_BATCH_SIZE, row_count)
            yield RowBatch(np.arange(start, stop), [_to_arrow_column(array[start:stop]) for array in arrays.values()])

    return Table(path, list(arrays), read_batches, row_count)


def _select_main_array(arrays: dict[str, Any], preferred_names: Sequence[str]) -> str:
    original_names = {normalize_name(name): name for name in arrays}
    numeric_names = [name for name, array in arrays.items() if array.dtype.kind in "fiub"] or list(arrays)
    largest_name = max(numeric_names, key=lambda name: math.prod(arrays[name].shape))
    matching_names = (original_names[name] for name in map(normalize_name, preferred_names) if name in original_names)
    return next(matching_names, largest_name)


def _has_items_in_columns(arrays: dict[str, Any], main_name: str, dims: int | None) -> bool:
    """Whether the label count, `dims`, or xlsa17's `image_files` array shows that the matrix is `(dims, items)`."""
    row_count, column_count = arrays[main_name].shape[:2]
    label_count = len(arrays.get("labels", ()))
    return column_count == label_count != row_count or row_count == dims != column_count or "image_files" in arrays


def _select_column_arrays(path: Path, arrays: dict[str, Any], main_name: str) -> dict[str, Any]:
    """The numeric or string arrays that have one scalar or vector for each row of the main array."""
    row_count = arrays[main_name].shape[0]
    column_arrays = {}
    for name, array in arrays.items():
        has_column_shape = array.shape[0] == row_count and sum(size != 1 for size in array.shape[1:]) <= 1
        if has_column_shape and array.dtype.kind in "fiubUS":
            column_arrays[name] = array
        elif name == main_name or normalize_name(name) in _ROLE_ARRAY_NAMES:
            shape_message = f"has shape {array.shape}, not one entry or vector for each of {row_count} rows"
            type_message = PICKLED_ARRAY_MESSAGE if array.dtype.kind == "O" else f"has the type {array.dtype}"
            cause = type_message if has_column_shape else shape_message
            raise InvalidInput(f"{path}: the array {name!r} {cause}.")
        else:
            log.info("Left out the array %r of %s, which is not a column of its %d rows.", name, path, row_count)
    return column_arrays


def _to_arrow_column(values: np.ndarray) -> pa.Array:
    """A scalar column from `(rows,)`, or a fixed-size list column from an array with more axes."""
    if values.dtype.kind == "S":
        values = np.char.decode(values)
    elements = pa.array(np.ascontiguousarray(values, values.dtype.newbyteorder("=")).ravel())
    return elements if values.ndim == 1 else pa.FixedSizeListArray.from_arrays(elements, len(elements) // len(values))
