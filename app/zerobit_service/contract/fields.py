"""Annotated types of request fields. Each has a JSON and a Python validator that produce the same value."""

import base64
import binascii
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, BeforeValidator, Field, FiniteFloat, GetPydanticSchema, PlainValidator
from pydantic_core import core_schema

from zerobit.common.arrays import as_features
from zerobit.errors import InvalidInput
from zerobit.model import attribute_schema
from zerobit_service.contract import limits, values

FAIL_FAST = Field(fail_fast=True)
_LEFT_TO_RIGHT = Field(union_mode="left_to_right")


def _make_json_or_python_schema(json_type: Any, python_validator: Callable[[Any, Any], Any]) -> GetPydanticSchema:
    """Validate JSON input as `json_type`, and Python input with `python_validator(value, validation_info)`."""
    python_schema = core_schema.with_info_plain_validator_function(python_validator)
    return GetPydanticSchema(
        lambda _, handler: core_schema.json_or_python_schema(handler.generate_schema(json_type), python_schema)
    )


def make_list_schema(entry_type: Any) -> Any:
    """Return the annotation of a list of `entry_type`. In Python it also accepts a Series, an array or a data frame."""

    def build_schema(_: Any, handler: Any) -> Any:
        list_schema = core_schema.list_schema(handler.generate_schema(entry_type), fail_fast=True)
        python_schema = core_schema.with_info_before_validator_function(
            lambda entries, info: list(values.as_records(entries, str(info.field_name))), list_schema
        )
        return core_schema.json_or_python_schema(list_schema, python_schema)

    return GetPydanticSchema(build_schema)


def _make_name_validator(subject: str) -> AfterValidator:
    """`subject` is "id" or "class name", for error messages."""

    def validate_name(name: str) -> str:
        values.validate_names([name], subject)
        return name

    return AfterValidator(validate_name)


def _make_digits_validator(expected: str) -> AfterValidator:
    """Require the text of a non-negative integer that fits in 64 bits. `expected` describes it in error messages."""

    def validate_digits(text: str) -> str:
        if not (text.isascii() and text.isdigit() and len(text) < 16):
            raise InvalidInput(f"Expected {expected}, got {text!r:.30}.")
        return text

    return AfterValidator(validate_digits)


def _decode_base64(text: str | memoryview) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except binascii.Error, ValueError:
        raise ValueError("text must be standard base64") from None


def decode_base64_vector(text: str | memoryview) -> np.ndarray:
    """Return float32 `(values,)`, or raise ValueError."""
    content = _decode_base64(text)
    if len(content) % 4:
        raise ValueError(f"base64 must hold little-endian float32, but {len(content)} bytes are not a multiple of 4")
    return np.frombuffer(content, "<f4")


def _parse_json_vector(numbers: list[float] | str) -> np.ndarray:
    """Return a list as a float64 vector, or base64 as a float32 vector."""
    if isinstance(numbers, list):
        return np.frombuffer(struct.pack(f"{len(numbers)}d", *numbers))  # three times as fast as np.array
    return decode_base64_vector(numbers)


def _parse_json_matrix(rows: list[list[float]] | str) -> np.ndarray:
    """Return `(rows, dims)`. Base64 stays one-dimensional, because `dims` is known only to the model."""
    if isinstance(rows, str):
        return _parse_json_vector(rows)
    for row_index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(f"row {row_index} has {len(row)} values, but row 0 has {len(rows[0])}")
    return np.stack([_parse_json_vector(row) for row in rows]) if rows else np.empty(0)


def _validate_python_matrix(matrix: Any, info: Any) -> np.ndarray:
    is_typed_array = isinstance(matrix, np.ndarray) and matrix.dtype != object
    rows = matrix if is_typed_array else values.as_positional_sequence(matrix, info.field_name)
    return as_features(rows, name=info.field_name) if len(rows) or np.ndim(rows) > 1 else np.empty(0, np.float32)


def _validate_python_attributes(attributes: Any, info: Any) -> Any:
    """Return a dict or a list that JSON represents without loss.

    JSON serialisation turns NaN and infinity into null, which means "unknown". Only NaN in a list has that meaning, so
    other non-finite values are rejected here.
    """
    if isinstance(attributes, Mapping):
        for name, value in attributes.items():
            if isinstance(value, float | np.floating) and not math.isfinite(value):
                raise InvalidInput(f"Expected a fraction from 0 to 1 for attribute {name!r}, got {value}.")
        return dict(attributes)
    if hasattr(attributes, "keys") and any(isinstance(label, str) for label in attributes.keys()):  # noqa: SIM118
        return info.context().check_attributes(attributes)  # a labelled Series is reordered to the model's columns
    attribute_values = values.as_positional_sequence(attributes, info.field_name)
    for index, value in enumerate(attribute_values):
        if value is not None and (not isinstance(value, float | Real | np.bool_) or math.isinf(value)):
            raise InvalidInput(
                f"{info.field_name}[{index}] must be a finite number, or null for unknown, got {value!r:.40}."
            )
    return [None if value is None or value != value else float(value) for value in attribute_values]


def _validate_python_codes(codes: Any, info: Any) -> Any:
    rows = values.as_positional_sequence(codes, info.field_name)
    return rows if getattr(rows, "dtype", None) == np.uint8 else [values.as_hex(code) for code in rows]


_FloatList = Annotated[list[float], FAIL_FAST]
_JsonVector = Annotated[
    _FloatList | str,
    _LEFT_TO_RIGHT,
    AfterValidator(lambda numbers: values.as_feature_vector(_parse_json_vector(numbers))),
]
_JsonMatrix = Annotated[
    Annotated[list[_FloatList], FAIL_FAST] | str, _LEFT_TO_RIGHT, AfterValidator(_parse_json_matrix)
]
_JsonAttributes = Annotated[Annotated[list[FiniteFloat | None], FAIL_FAST] | dict[str, Any], _LEFT_TO_RIGHT]
_STRINGIFY_PYTHON_NAME = BeforeValidator(lambda name, info: values.as_name(name) if info.mode == "python" else name)

FeatureVector = Annotated[
    ArrayLike,
    _make_json_or_python_schema(_JsonVector, lambda vector, _: values.as_feature_vector(vector)),
    Field(description="A feature vector of `dims` numbers. In JSON: a list, or base64 of little-endian float32."),
]
FeatureMatrix = Annotated[
    ArrayLike,
    _make_json_or_python_schema(_JsonMatrix, _validate_python_matrix),
    Field(
        description="Feature vectors of shape `(rows, dims)`. "
        "In JSON: a list of rows, or base64 of little-endian float32 in row-major order."
    ),
]
ImageBytes = Annotated[
    bytes,
    _make_json_or_python_schema(
        Annotated[str, AfterValidator(_decode_base64)], lambda content, _: values.as_image_bytes(content)
    ),
    Field(description="The content of an image file: base64 in JSON, bytes in Python."),
]
Text = Annotated[
    str,
    _make_json_or_python_schema(Annotated[str, AfterValidator(values.as_text)], lambda text, _: values.as_text(text)),
    Field(description="Non-blank text of up to 64 KiB. The backbone truncates it to its configured input length."),
]
BinaryCode = Annotated[
    values.CodeLike,
    _make_json_or_python_schema(str, lambda code, _: values.as_hex(code)),
    Field(description="A binary code in hex, in the byte order that `encode` returns. Python also accepts uint8."),
]
Attributes = Annotated[
    attribute_schema.AttributeValues,
    _make_json_or_python_schema(_JsonAttributes, _validate_python_attributes),
    Field(
        description="A class description: a list with one value per attribute, on any scale, "
        "or a mapping from attribute names to booleans or fractions from 0 to 1. Null means unknown."
    ),
]
FilterSpec = Annotated[
    Mapping[str, Any],
    _make_json_or_python_schema(dict[str, Any], lambda spec, _: spec),
    Field(description='Selects items by metadata, id or class, such as `{"colour": "red", "year": {"$gte": 2020}}`.'),
]
Id = Annotated[str, _STRINGIFY_PYTHON_NAME, _make_name_validator("id")]
ClassName = Annotated[str, _STRINGIFY_PYTHON_NAME, _make_name_validator("class name")]
TemplateClassName = Annotated[
    ClassName, Field(description="An existing class that supplies the values that `attributes` omits.")
]
ModelDigest = Annotated[
    str,
    Field(
        description="The digest of the model that produced the submitted codes. "
        "Required with codes once the catalog's model has been swapped."
    ),
]
Cursor = Annotated[
    str,
    _make_digits_validator("the next_cursor of an earlier page"),
    Field(description="The `next_cursor` of the previous page."),
]
EventId = Annotated[str | int, PlainValidator(str, json_schema_input_type=int), _make_digits_validator("an event's id")]
Version = Annotated[int, Field(description="Increases with each change. Pass it as a write's `if_version`.")]
RequiredVersion = Annotated[
    int,
    Field(ge=0, description="Write only if this is the current `version`, or else respond 409. 0 means absent."),
]
TopK = Annotated[int, Field(ge=1, le=limits.MAX_K, description="The maximum number of results per query.")]
PageSize = Annotated[int, Field(ge=1, le=limits.MAX_PAGE_SIZE, description="The maximum number of results.")]
BinaryCodeList = Annotated[
    Sequence[values.CodeLike] | np.ndarray,
    _make_json_or_python_schema(Annotated[list[str], FAIL_FAST], _validate_python_codes),
    Field(description="Binary codes in hex. Python also accepts uint8 of shape `(rows, bits / 8)`."),
]
IdList = Annotated[Sequence[str], make_list_schema(Id)]
ClassNameList = Annotated[Sequence[str], make_list_schema(ClassName)]
ImageBytesList = Annotated[
    Sequence[bytes],
    make_list_schema(ImageBytes),
    Field(description="The contents of image files: base64 in JSON, bytes in Python."),
]
TextList = Annotated[Sequence[str], make_list_schema(Text), Field(description="Non-blank texts of up to 64 KiB each.")]
