"""Validation and conversion of single values and columns: names, features, codes, images, texts and metadata."""

import datetime
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence, Set
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import orjson
from numpy.typing import ArrayLike

from zerobit.common.arrays import as_array, as_features, as_list, is_missing
from zerobit.encoders.protocol import find_text_error
from zerobit.errors import InvalidInput
from zerobit_service.contract import limits

CodeLike = str | bytes | np.ndarray  # hex text, or the bytes that `Model.encode` returns

# The stored class of an item that is confirmed as of no class. No class has this name, as it has a control character.
NO_CLASS_NAME = "\x01none"

_CONTROL_OR_SURROGATE_PATTERN = re.compile("[\x00-\x1f\x7f\ud800-\udfff]")


def as_positional_sequence(values: Any, name: str) -> Any:
    """Return `values` as a list, or as a C-contiguous array if it is numeric with two or more dimensions.

    The result is indexed by position, unlike a pandas Series, and iterates over rows, unlike a data frame.
    """
    is_array_like = any(hasattr(values, protocol) for protocol in ("__array__", "__arrow_c_stream__"))
    if isinstance(values, str | bytes | Mapping | Set) or not (is_array_like or isinstance(values, Iterable)):
        raise InvalidInput(f"Expected {name} as a list, got {type(values).__name__}.")
    if not is_array_like:
        return list(values)
    try:
        array = as_array(values)
    except ValueError:  # ragged rows, which the caller validates one at a time
        return as_list(values)
    if not array.ndim:
        raise InvalidInput(f"Expected {name} as a list, got a single value.")
    if array.ndim == 1:
        return as_list(values)
    return np.require(array, requirements="C") if array.dtype.kind in "fiub" else array.tolist()


def as_records(values: Any, name: str) -> Any:
    """Like `as_positional_sequence`, but convert a data frame to one dict per row, omitting missing values."""
    if not hasattr(values, "columns"):
        return as_positional_sequence(values, name)
    import pyarrow

    rows = values.to_dict("records") if hasattr(values, "iloc") else pyarrow.table(values).to_pylist()
    return [{str(key): value for key, value in row.items() if not is_missing(value)} for row in rows]


def as_name(name: Any) -> Any:
    """Convert an integer or a UUID that is used as an id or a class name to text. Other values are unchanged."""
    return str(name) if isinstance(name, int | np.integer | UUID) and not isinstance(name, bool) else name


def validate_names(names: Sequence[Any], subject: str) -> None:
    """Require non-empty text without control characters. `subject` is "id" or "class name", for error messages."""
    # Fast path for whole columns. A character takes at most 4 bytes in UTF-8.
    if (
        set(map(type, names)) == {str}
        and all(names)
        and max(map(len, names)) <= limits.MAX_NAME_BYTES // 4
        and "".join(names).isprintable()
    ):
        return
    for name in names:
        if not isinstance(name, str):
            raise InvalidInput(f"Expected each {subject} as text, got {type(name).__name__}.")
        if not name or _CONTROL_OR_SURROGATE_PATTERN.search(name) or len(name.encode()) > limits.MAX_NAME_BYTES:
            raise InvalidInput(
                f"Each {subject} must be 1 to {limits.MAX_NAME_BYTES} bytes of text without control characters, "
                f"got {name!r:.60}."
            )


def as_ids(ids: Iterable[Any]) -> list[str]:
    """Convert a column of ids to strings, and raise InvalidInput for an invalid or duplicate id."""
    names = [id if type(id) is str else as_name(id) for id in ids]
    validate_names(names, "id")
    if len(set(names)) < len(names):
        raise make_duplicate_id_error(Counter(names).most_common(1)[0][0])
    return list(map(str, names))


def make_duplicate_id_error(id: str) -> InvalidInput:
    return InvalidInput(f"The id {id!r} comes twice. Give each item a unique id.")


def make_item_error(index: int, id: str, error: InvalidInput) -> InvalidInput:
    """Prefix `error` with the row index and the id of the item that caused it."""
    return InvalidInput(f"Item {index} ({id!r:.60}): {error}")


def require_exactly_one(**arguments: Any) -> str:
    """Return the name of the only argument that is not None. Raise InvalidInput for none or several."""
    provided_names = [name for name, value in arguments.items() if value is not None]
    if len(provided_names) != 1:
        raise InvalidInput(f"Give exactly one of {', '.join(arguments)}; got {' and '.join(provided_names) or 'none'}.")
    return provided_names[0]


def as_feature_vector(features: ArrayLike, dims: int | None = None) -> np.ndarray:
    """Return float32 `(dims,)` from a vector or a matrix of one row."""
    matrix = as_features(features, dims)
    if len(matrix) != 1:
        raise InvalidInput(f"Expected one feature vector, got {len(matrix)}. Use the batch form for several.")
    return matrix[0]


def as_feature_matrix(values: Any, dims: int, name: str = "features") -> np.ndarray:
    """Return float32 `(rows, dims)`. One-dimensional `values`, as decoded from base64, are split into rows."""
    if values.ndim == 1 and len(values) % dims:
        raise InvalidInput(f"Expected rows of {dims} float32 values, got {len(values)} values in total.")
    return as_features(values.reshape(-1, dims) if values.ndim == 1 else values, dims, name=name)


def as_hex(code: CodeLike) -> str:
    if isinstance(code, str):
        return str(code)
    if not isinstance(code, bytes | bytearray | memoryview) and getattr(code, "dtype", None) != np.uint8:
        raise InvalidInput(f"Expected a code as hex text or uint8, got {getattr(code, 'dtype', type(code).__name__)}.")
    return bytes(code).hex()


def as_codes(codes: Iterable[CodeLike], bits: int) -> np.ndarray:
    """Return the codes as uint8 `(rows, bits / 8)`."""
    if isinstance(codes, np.ndarray) and codes.dtype == np.uint8 and codes.shape[1:] == (bits // 8,):
        return codes
    hex_codes = [as_hex(code) for code in codes]
    code_pattern = re.compile(f"[0-9a-fA-F]{{{bits // 4}}}")
    for hex_code in hex_codes:
        if not code_pattern.fullmatch(hex_code):
            raise InvalidInput(f"Expected a {bits}-bit code as {bits // 4} hex digits, got {hex_code!r:.40}.")
    return np.frombuffer(bytes.fromhex("".join(hex_codes)), np.uint8).reshape(len(hex_codes), bits // 8)


def as_image_bytes(content: Any) -> bytes:
    if not isinstance(content, bytes | bytearray | memoryview):
        raise InvalidInput(f"Expected an image as the bytes of its file, got {type(content).__name__}.")
    return bytes(content)


def as_text(text: Any) -> str:
    if not isinstance(text, str):
        raise InvalidInput(f"Expected a text, got {type(text).__name__}.")
    if problem := find_text_error(text):
        raise InvalidInput(f"The text is {problem}.")
    return str(text)


def check_thumbnail(content: bytes) -> None:
    from PIL import Image

    if len(content) > limits.MAX_THUMBNAIL_BYTES:
        raise InvalidInput(f"The thumbnail takes {len(content)} bytes; the limit is {limits.MAX_THUMBNAIL_BYTES}.")
    try:
        Image.open(io.BytesIO(content), formats=["JPEG"]).close()
    except OSError, Image.DecompressionBombError:
        raise InvalidInput("The thumbnail is not a small JPEG file.") from None


def check_thumbnail_column(thumbnails: Iterable[Any], ids: Sequence[str]) -> None:
    """Check each entry of `thumbnails` that is not None. `ids` name the items in errors."""
    for index, thumbnail in enumerate(thumbnails):
        if thumbnail is not None:
            try:
                check_thumbnail(as_image_bytes(thumbnail))
            except InvalidInput as error:
                raise make_item_error(index, ids[index], error) from None


def to_json_compatible(value: Any) -> Any:
    """Convert a value that orjson cannot serialise natively. This is orjson's `default` hook."""
    if is_missing(value):
        return None
    if isinstance(value, datetime.date):  # orjson rejects subclasses, such as pandas.Timestamp
        return value.isoformat()
    if isinstance(value, Decimal):
        return float(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "__array__"):
        return value.tolist() if hasattr(value, "tolist") else as_list(value)
    raise TypeError


def to_json(value: Any, default: Any = to_json_compatible) -> bytes:
    """Serialise `value`, numpy values included. NaN and infinity become null, so validate them beforehand."""
    try:
        return orjson.dumps(value, default, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise InvalidInput(f"A value cannot be written as JSON: {error}.") from error


def _find_metadata_error(value: Any, remaining_depth: int) -> str | None:
    """Describe the first infinite number or excessive nesting in `value`, or return None."""
    if isinstance(value, float | np.floating):
        return "holds an infinite number, which JSON cannot store" if math.isinf(value) else None
    if isinstance(value, np.ndarray):
        return _find_metadata_error(value.tolist(), remaining_depth)
    if not isinstance(value, dict | list | tuple):
        return None
    if not remaining_depth:
        return f"nests more than {limits.MAX_METADATA_DEPTH} deep"
    children = value.values() if isinstance(value, dict) else value
    problems = (_find_metadata_error(child, remaining_depth - 1) for child in children)
    return next(filter(None, problems), None)


def serialize_metadata(metadata: Mapping[str, Any] | None, id: str) -> str:
    """Validate the metadata of the item `id`, and return it as JSON text."""
    if metadata is None:
        return "{}"
    if not isinstance(metadata, dict):
        raise InvalidInput(f"Expected the metadata of {id!r} as an object, got {type(metadata).__name__}.")
    try:
        serialized = to_json(metadata)
    except InvalidInput as error:
        raise InvalidInput(f"The metadata of {id!r}: {error}") from None
    if len(serialized) > limits.MAX_METADATA_BYTES:
        raise InvalidInput(
            f"The metadata of {id!r} takes {len(serialized)} bytes; the limit is {limits.MAX_METADATA_BYTES}."
        )
    # Each nesting level takes two bytes and infinity is serialised as null, so most short values need no traversal.
    needs_traversal = len(serialized) > 2 * limits.MAX_METADATA_DEPTH or b"null" in serialized
    if needs_traversal and (problem := _find_metadata_error(metadata, limits.MAX_METADATA_DEPTH)):
        raise InvalidInput(f"The metadata of {id!r} {problem}.")
    return serialized.decode()


def serialize_metadata_column(metadata: Iterable[Mapping[str, Any] | None] | None, ids: Sequence[str]) -> list[str]:
    """Return the validated JSON of each item's metadata. None, for the column or for an entry, gives `{}`."""
    return ["{}"] * len(ids) if metadata is None else list(map(serialize_metadata, metadata, ids, strict=True))
