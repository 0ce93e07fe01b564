"""The clients' protocol logic (retries, error decoding and merging of responses) as generators that perform no I/O.

`Client` and `AsyncClient` drive the same generators, with blocking and asynchronous I/O respectively.
"""

import uuid
from collections.abc import Generator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import httpx
import orjson

from zerobit.errors import InvalidInput, ZerobitError
from zerobit_service.client.messages import HttpMessage, build_message, split_into_messages
from zerobit_service.contract.hit_columns import parse_hit_columns
from zerobit_service.contract.items import DeleteItems, Upsert
from zerobit_service.contract.maintenance import Info
from zerobit_service.contract.queries import Duplicates, SearchColumns
from zerobit_service.contract.request import OperationRequest
from zerobit_service.contract.workspace import (
    CATALOGS_PATH,
    WorkspaceRequest,
    make_catalog_path,
    validate_catalog_name,
)
from zerobit_service.errors import HTTP_STATUS_BY_ERROR, Unavailable
from zerobit_service.store.item_batch import ItemBatch

ERROR_TYPE_BY_CODE = {error_type.code: error_type for error_type in HTTP_STATUS_BY_ERROR}
BROKEN_CONNECTION_ERRORS = httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError
RETRIED_STATUSES = 502, 503, 504

# Yields either seconds to sleep or the keyword arguments of an httpx request. After a request, the driver sends back
# `(response, body)` or the httpx.TransportError.
ExchangeSteps = Generator[float | dict[str, Any], Any, Any]


@dataclass(frozen=True)
class ExchangeConfig:
    """Heuristics; not tuned."""

    connect_timeout_seconds: float = 10  # applies even to requests that have no other timeout
    initial_backoff_seconds: float = 0.5  # doubles with each retry
    max_unvalidated_upsert_items: int = 100  # a larger upsert may be split, so it is first checked against the model


EXCHANGE = ExchangeConfig()


class SendOptions(NamedTuple):
    base_url: str
    retries: int
    catalog: str | None  # the name of a workspace's catalog, to which a catalog's requests go


def create_send_options(url: str, retries: int, catalog: str | None) -> SendOptions:
    if not url.startswith(("http://", "https://")):
        raise InvalidInput(f"Expected a URL like http://127.0.0.1:8000, got {url!r}.")
    return SendOptions(url.rstrip("/"), retries, None if catalog is None else validate_catalog_name(catalog))


def build_client_options(api_key: str | None, timeout: float) -> dict[str, Any]:
    """Return the keyword arguments of an httpx client."""
    return {"headers": {"authorization": f"Bearer {api_key}"} if api_key else {}, "timeout": _make_timeout(timeout)}


_parse_url = lru_cache(httpx.URL)  # with its `base_url` option, httpx parses several URLs in each call


def _make_timeout(seconds: float | None) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=EXCHANGE.connect_timeout_seconds)


def execute_request(request: OperationRequest[Any], send_options: SendOptions) -> ExchangeSteps:
    """Send `request` as one or more messages, and return the operation's response."""
    if isinstance(request, WorkspaceRequest):
        # Without an idempotency key, a write is not repeated after a broken connection.
        return orjson.loads((yield from send_with_retries(build_message(request), request.is_write(), send_options)))
    if (
        isinstance(request, Upsert)
        and len(request.ids) > EXCHANGE.max_unvalidated_upsert_items
        and request.images is None
        and request.texts is None
    ):
        model_info = orjson.loads((yield from send_with_retries(build_message(Info()), False, send_options)))
        ItemBatch.from_request(request, model_info["dims"], model_info["bits"])  # raises before any part is stored
    is_long_running = isinstance(request, Duplicates | DeleteItems) or bool(vars(request).get("texts"))
    bodies = []
    for message in split_into_messages(request):
        bodies.append((yield from send_with_retries(message, is_long_running, send_options, request.is_write())))
    if not isinstance(request, Upsert) and request.route.response_media_type:
        return bodies[0]
    response = _merge_responses(bodies)
    return parse_hit_columns(response, request.k) if isinstance(request, SearchColumns) else response


def _merge_responses(bodies: list[bytes]) -> Any:
    """Merge the JSON responses of a split request: sum counts, concatenate lists, and keep the last of each string."""
    merged, *later_responses = map(orjson.loads, bodies)
    for response in later_responses:
        for name, value in response.items():
            merged[name] = merged[name] + value if name in merged and not isinstance(value, str) else value
    return merged


def send_with_retries(
    message: HttpMessage, disable_timeout: bool, send_options: SendOptions, is_write: bool = False
) -> ExchangeSteps:
    """Send `message`, retrying with exponential backoff, and return the response body.

    All attempts of a write share one idempotency key, so a write is also retried after a broken connection.
    """
    base_url, retries, catalog = send_options
    is_catalog_request = catalog is not None and not message.path.startswith(CATALOGS_PATH)
    path = make_catalog_path(message.path, str(catalog)) if is_catalog_request else message.path
    headers = {"idempotency-key": uuid.uuid4().hex} if is_write else {}
    options: dict[str, Any] = {"timeout": _make_timeout(None)} if disable_timeout else {}
    if message.content is not None:
        options["content"] = message.content
        headers["content-type"] = message.media_type
    url = _parse_url(base_url + path)
    options |= {"method": message.method, "url": url, "params": message.query or None, "headers": headers}
    for attempt in range(retries + 1):
        outcome = yield options
        if isinstance(outcome, httpx.TransportError):
            if not (is_write and isinstance(outcome, BROKEN_CONNECTION_ERRORS)) or attempt == retries:
                origin = outcome.request.url.copy_with(raw_path=b"/", userinfo=b"")
                raise Unavailable(f"No response from {origin}: {str(outcome) or type(outcome).__name__}.") from outcome
        else:
            response, body = outcome
            if response.is_success:
                return body
            if response.status_code not in RETRIED_STATUSES or attempt == retries:
                break
        yield 2**attempt * EXCHANGE.initial_backoff_seconds
    raise _decode_error(response, body)


def _decode_error(response: httpx.Response, body: bytes) -> ZerobitError:
    """Return the exception that corresponds to an error response."""
    try:
        detail = orjson.loads(body)["error"]
        error_type = ERROR_TYPE_BY_CODE.get(detail["code"], ZerobitError)
        message = detail["message"]
    except ValueError, LookupError, TypeError:  # the response came from a proxy or another program
        error_type = Unavailable if response.is_server_error else ZerobitError
        message = f"{response.url.copy_with(query=None)} returned {response.status_code} {response.reason_phrase}."
    return error_type(message)
