"""Serialises a validated request into HTTP messages, and splits one that exceeds the limits of a single message."""

import base64
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import numpy as np
import orjson

from zerobit_service.contract import limits
from zerobit_service.contract.classes import Preview, PutClasses
from zerobit_service.contract.items import DeleteItems, Upsert, UpsertItems
from zerobit_service.contract.learning import Confirm
from zerobit_service.contract.queries import BatchInputRequest
from zerobit_service.contract.request import FILE_MEDIA_TYPE, OperationRequest, RouteSpec
from zerobit_service.contract.values import as_hex, to_json, to_json_compatible


@dataclass(frozen=True)
class MessageSplitConfig:
    """Message sizes that stay below the server's limits. Heuristics; not tuned."""

    max_npy_bytes: int = 16 << 20  # features in an .npy body
    max_json_entry_bytes: int = 8 << 20  # serialised entries in a JSON body
    max_json_feature_bytes: int = 4 << 20  # features in a JSON body, measured before they are expanded to text
    max_query_length: int = 2_000  # proxies reject much longer URLs


MESSAGE_SPLIT = MessageSplitConfig()


class HttpMessage(NamedTuple):
    method: str
    path: str
    query: dict[str, str]
    content: bytes | Path | None = None  # a Path is streamed from disk
    media_type: str = "application/json"


def _convert_json_value(value: Any) -> Any:
    """Like `to_json_compatible`, but also encode bytes as base64."""
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    return to_json_compatible(value)


def _serialize_fields(fields: dict[str, Any]) -> bytes:
    """Return `fields` as JSON, with a single feature vector as base64 of little-endian float32."""
    features = fields.get("features")
    if isinstance(features, np.ndarray) and features.ndim == 1:
        fields = {**fields, "features": features.astype("<f4").tobytes()}
    return to_json(fields, _convert_json_value)


def _format_query(options: dict[str, Any]) -> dict[str, str]:
    return {name: value if isinstance(value, str) else to_json(value).decode() for name, value in options.items()}


def build_message(request: OperationRequest[Any], upload: bytes | Path | None = None) -> HttpMessage:
    """Return `request` as one message. `upload` is the body of a route that takes a file."""
    route = request.route
    # Dots are escaped because URL normalisation removes the path segments "." and "..".
    path_parameters = {name: quote(getattr(request, name), safe="").replace(".", "%2E") for name in route.path_fields}
    path = route.path.replace(":path", "").format(**path_parameters)
    if route.has_json_body and upload is None:
        return HttpMessage(route.method, path, {}, _serialize_fields(request.to_rest_options()))
    query = {} if route.has_json_body else _format_query(request.to_rest_options())
    return HttpMessage(route.method, path, query, upload, FILE_MEDIA_TYPE)


def split_into_messages(request: OperationRequest[Any]) -> Iterator[HttpMessage]:
    """Return one or more messages whose responses merge into the response of `request`."""
    if isinstance(request, BatchInputRequest):
        return _split_batch_query(request)
    if isinstance(request, Upsert):
        entries = map(_serialize_fields, request.to_rest_items())
        return _split_entries(UpsertItems.route, "items", entries, {"model": request.model, "reset": request.reset})
    if isinstance(request, PutClasses):
        return _split_entries(
            request.route, "classes", (_serialize_fields(vars(entry)) for entry in request.classes), {}
        )
    if isinstance(request, Preview):
        return iter([build_message(replace(request, registration=vars(request.registration)))])
    if isinstance(request, Confirm):
        return _split_entries(request.route, "items", map(to_json, request.items), {})
    if isinstance(request, DeleteItems) and request.ids is not None:
        return _split_entries(request.route, "ids", map(to_json, request.ids), {"erase": request.erase})
    return iter([build_message(request)])


def _split_entries(
    route: RouteSpec,
    field_name: str,
    entries: Iterable[bytes],
    options: dict[str, Any],
    max_rows: int = limits.MAX_BATCH_ROWS,
) -> Iterator[HttpMessage]:
    """Yield at least one JSON message, each with `options` and consecutive serialised `entries` in `field_name`."""
    batch: list[orjson.Fragment] = []
    batch_bytes = 0
    for entry in entries:
        if batch and (batch_bytes + len(entry) > MESSAGE_SPLIT.max_json_entry_bytes or len(batch) == max_rows):
            yield HttpMessage(route.method, route.path, {}, to_json({**options, field_name: batch}))
            batch, batch_bytes = [], 0
        batch.append(orjson.Fragment(entry))
        batch_bytes += len(entry)
    yield HttpMessage(route.method, route.path, {}, to_json({**options, field_name: batch}))


def _split_batch_query(request: BatchInputRequest[Any]) -> Iterator[HttpMessage]:
    """Yield `.npy` messages for features if the other options fit in a query string, and JSON messages otherwise."""
    route = request.route
    field_name, rows = request.get_input_column()
    options = {name: value for name, value in request.to_rest_options().items() if name != field_name}
    max_rows = limits.compute_max_batch_rows(options.get("k", 1))
    query = _format_query(options)
    if field_name != "features":
        entries = (to_json(as_hex(row) if field_name == "codes" else row, _convert_json_value) for row in rows)
        yield from _split_entries(route, field_name, entries, options, max_rows)
        return
    can_send_npy = rows.ndim == 2 and sum(map(len, query.values())) <= MESSAGE_SPLIT.max_query_length
    max_bytes = MESSAGE_SPLIT.max_npy_bytes if can_send_npy else MESSAGE_SPLIT.max_json_feature_bytes
    row_bytes = max(rows[:1].nbytes, 1)
    batch_size = min(max_rows, max(max_bytes // row_bytes, 1))
    for start in range(0, len(rows) or 1, batch_size):
        batch = rows[start : start + batch_size]
        if can_send_npy:
            buffer = io.BytesIO()
            np.save(buffer, batch)
            yield HttpMessage(route.method, route.path, query, buffer.getvalue(), "application/x-npy")
        else:
            yield build_message(replace(request, features=batch))
