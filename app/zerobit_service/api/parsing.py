"""Parses and validates a request's options from its path, its query string, and a JSON or `.npy` body."""

import io
import math
import re
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import simdjson
from pydantic import RootModel, ValidationError

from zerobit.common.npy_header import read_npy_header
from zerobit.errors import InvalidInput
from zerobit_service.api.admission import MAX_SMALL_BODY_BYTES
from zerobit_service.contract import limits
from zerobit_service.contract.fields import decode_base64_vector
from zerobit_service.contract.queries import BatchInputRequest, SingleInputRequest
from zerobit_service.contract.request import FieldSubset, OperationRequest, convert_validation_error, get_request_schema
from zerobit_service.contract.values import as_feature_vector
from zerobit_service.errors import TooLarge
from zerobit_service.runtime.worker import WorkerProcess

RequestType = type[OperationRequest[Any]]
RequestOptions = dict[str, Any]

NPY_MAGIC = b"\x93NUMPY"
# Matches a JSON object up to the opening bracket or quote of "features", if no other array or object precedes it.
FEATURES_PREFIX_PATTERN = re.compile(rb'\s*\{[^{\[]{0,200}?"features"\s*:\s*([\["])')
JSON_QUERY_PARAMETERS = "filter", "classes"
# Parsing this many JSON values would hold the GIL long enough to stall other requests. A heuristic; not tuned.
MIN_WORKER_PARSE_VALUES = 100_000


class _ThreadParsers(threading.local):
    """A parser is reused, because allocating its buffers takes half as long as parsing."""

    def __init__(self) -> None:
        self.parser = simdjson.Parser()


_PARSERS = _ThreadParsers()


def parse_parameters(request_type: RequestType, subset: FieldSubset, parameters: Mapping[str, Any]) -> RequestOptions:
    """Validate path parameters (`subset` is "path") or query parameters (`subset` is "payload")."""
    options = dict(parameters)
    for name in options.keys() & JSON_QUERY_PARAMETERS:
        try:
            options[name] = orjson.loads(options[name])
        except orjson.JSONDecodeError:
            raise InvalidInput(f"Expected JSON in the query parameter {name}.") from None
    try:
        return vars(get_request_schema(request_type, subset).model_validate(options))
    except ValidationError as error:
        raise convert_validation_error(error) from None


def parse_body(
    request_type: RequestType, content: bytes, query: Mapping[str, str], worker: WorkerProcess
) -> RequestOptions:
    """Parse a JSON body, or an `.npy` body with the other options in `query`. Large JSON is parsed in `worker`."""
    if issubclass(request_type, BatchInputRequest) and content.startswith(NPY_MAGIC):
        return parse_parameters(request_type, "payload", {**query, "features": _parse_npy_matrix(content)})
    if query:
        raise InvalidInput("This request takes its fields in the JSON body, not in the query string.")
    if issubclass(request_type, SingleInputRequest) and len(content) <= MAX_SMALL_BODY_BYTES:
        return _parse_single_vector_body(request_type, content)
    if len(content) < 2 * MIN_WORKER_PARSE_VALUES:  # a value and its delimiter take at least two bytes
        return parse_json_body(request_type, content)
    estimated_value_count = sum(content.count(delimiter) for delimiter in (b",", b"[", b"{"))
    if estimated_value_count > limits.MAX_JSON_VALUES:
        raise TooLarge(
            f"A JSON body may hold {limits.MAX_JSON_VALUES} values. Split the request, or use base64 or .npy."
        )
    if estimated_value_count < MIN_WORKER_PARSE_VALUES:
        return parse_json_body(request_type, content)
    return worker.call(parse_json_body, request_type, content)


def parse_json_body(request_type: RequestType, content: bytes) -> RequestOptions:
    try:
        validated = get_request_schema(request_type, "payload").model_validate_json(content or b"{}", strict=True)
    except ValidationError as error:
        raise convert_validation_error(error) from None
    body_field = request_type.route.body
    return {body_field: validated.root} if body_field and isinstance(validated, RootModel) else vars(validated)


def split_vector_body(content: bytes) -> tuple[memoryview, bytes] | None:
    """Return the JSON of "features" if it is a flat array or a string, and the body with it replaced by null."""
    if prefix_match := FEATURES_PREFIX_PATTERN.match(content):
        start = prefix_match.start(1)
        stop = content.find(b"]" if prefix_match[1] == b"[" else b'"', start + 1) + 1
        if stop and content.find(b"[", start + 1, stop) < 0:
            return memoryview(content)[start:stop], b"%bnull%b" % (content[:start], content[stop:])
    return None


def parse_vector(vector_json: memoryview) -> np.ndarray | None:
    """Return the `(values,)` floats of an array of numbers or of a base64 string, and None for other content.

    simdjson parses an array directly into a buffer, because creating a Python float per value would dominate the time.
    """
    try:
        if vector_json[0] == ord('"'):
            return decode_base64_vector(vector_json[1:-1])
        numbers: Any = _PARSERS.parser.parse(vector_json)
        return np.frombuffer(numbers.as_buffer(of_type="d"))
    except ValueError, TypeError, RuntimeError:
        return None


def _parse_single_vector_body(request_type: RequestType, content: bytes) -> RequestOptions:
    """A faster `parse_json_body` for a body with one feature vector. That function reports the location of an error."""
    if (parts := split_vector_body(content)) and (vector := parse_vector(parts[0])) is not None:
        with suppress(InvalidInput):
            if (options := parse_json_body(request_type, parts[1]))["features"] is None:
                return {**options, "features": as_feature_vector(vector)}
    return parse_json_body(request_type, content)


def _parse_npy_matrix(content: bytes) -> np.ndarray:
    """Return a C-contiguous `(rows, dims)` array. np.load would allocate whatever size the header declares."""
    try:
        header = read_npy_header(io.BytesIO(content))
        if len(header.shape) != 2 or min(header.shape) < 0:
            raise ValueError
        values = np.frombuffer(content, header.dtype, math.prod(header.shape), header.data_offset)
        return np.ascontiguousarray(values.reshape(header.shape, order="F" if header.is_fortran_order else "C"))
    except Exception:  # numpy parses the header as a Python literal, which can raise many exception types
        raise InvalidInput("Expected a complete .npy file that contains a numeric matrix.") from None
