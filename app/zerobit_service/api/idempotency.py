"""Reads the `Idempotency-Key` header of a write, and fingerprints the request."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import orjson
import xxhash
from fastapi import Request

from zerobit.errors import InvalidInput
from zerobit_service.catalog.idempotency import IdempotencyKey
from zerobit_service.contract import limits

IDEMPOTENCY_HEADER = "Idempotency-Key"
IDEMPOTENCY_OPENAPI_PARAMETER = {
    "name": IDEMPOTENCY_HEADER,
    "in": "header",
    "schema": {"type": "string", "minLength": 1, "maxLength": limits.MAX_IDEMPOTENCY_KEY_LENGTH},
    "description": "A unique value, such as a UUID. A repeated request is not applied, and gets the first response.",
}


def read_idempotency_key(request: Request, query: Mapping[str, str], body: bytes | Path) -> IdempotencyKey | None:
    """Return the key with a hash of the operation, its parameters and `body`, or None if the header is absent."""
    if (value := request.headers.get(IDEMPOTENCY_HEADER)) is None:
        return None
    if not (0 < len(value) <= limits.MAX_IDEMPOTENCY_KEY_LENGTH and value.isascii() and value.isprintable()):
        raise InvalidInput(
            f"{IDEMPOTENCY_HEADER} must be 1 to {limits.MAX_IDEMPOTENCY_KEY_LENGTH} printable ASCII characters."
        )
    target = [request.scope["route"].name, request.path_params, query]
    digest = xxhash.xxh3_128(orjson.dumps(target, option=orjson.OPT_SORT_KEYS))
    if isinstance(body, Path):
        with body.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    else:
        digest.update(body)
    return IdempotencyKey(value, digest.hexdigest())
