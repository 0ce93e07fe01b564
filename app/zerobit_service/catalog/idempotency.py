"""Applies a write at most once, by storing its response under its idempotency key in the same transaction."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import orjson

from zerobit.errors import InvalidInput, ZerobitError
from zerobit_service.contract.values import to_json
from zerobit_service.errors import Conflict, Unavailable
from zerobit_service.store.database import Database
from zerobit_service.store.reader import find_response
from zerobit_service.store.rows import StoredResponse
from zerobit_service.store.writer import CatalogWriter


class IdempotencyKey(NamedTuple):
    value: str
    fingerprint: str = ""  # a digest of the request; empty for a key that the server generated


_current_key: ContextVar[IdempotencyKey | None] = ContextVar("idempotency_key", default=None)
_response_wrapper: ContextVar[Callable[[Any], Any]] = ContextVar("response_wrapper", default=lambda response: response)


def run_idempotent_write[Response](database: Database, key: IdempotencyKey, write: Callable[[], Response]) -> Response:
    """Return the response stored under `key`, or else call `write`, which must call `record_response`."""
    if key.fingerprint and (stored_response := _load_response(database, key)):
        return stored_response
    try:
        with _current_key.set(key):
            return write()
    except ZerobitError:
        # The commit may have succeeded with its acknowledgement lost, or a concurrent duplicate committed first.
        with suppress(Unavailable):
            if stored_response := _load_response(database, key):
                return stored_response
        raise


def record_response[Response](writer: CatalogWriter, response: Response) -> Response:
    """Store `response` in `writer`'s transaction, if the current request has a key, and return it."""
    if key := _current_key.get():
        body = to_json(_response_wrapper.get()(response)).decode()
        if not writer.put_response(key.value, StoredResponse(key.fingerprint, body)):
            raise Conflict(f"A request with the Idempotency-Key {key.value!r} has already been applied.")
    return response


@contextmanager
def wrap_response(wrapper: Callable[[Any], Any]) -> Iterator[None]:
    """Make `record_response` store `wrapper(response)`, for an operation that commits through a nested operation."""
    with _response_wrapper.set(wrapper):
        yield


@contextmanager
def defer_response() -> Iterator[Callable[[CatalogWriter, Any], Any]]:
    """Disable `record_response` for a nested operation, and yield the replacement that the outer one must call."""
    context = copy_context()
    with _current_key.set(None):
        yield lambda writer, response: context.run(record_response, writer, response)


def _load_response(database: Database, key: IdempotencyKey) -> Any:
    with database.begin_read() as connection:
        stored_response = find_response(connection, key.value)
    if stored_response and stored_response.fingerprint != key.fingerprint:
        raise InvalidInput(f"The Idempotency-Key {key.value!r} was used for a different request. Send a new key.")
    return stored_response and orjson.loads(stored_response.body)
