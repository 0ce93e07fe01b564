"""The on-disk feature cache, keyed by the identity of the feature source and the SHA-256 of the input.

An entry is the SHA-256 of its payload, followed by the payload: the features as little-endian float32.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from zerobit.common.sources import get_source_identity
from zerobit.encoders.precision import is_float32_required

_CHECKSUM_BYTES = 32  # SHA-256


def get_cache_directory() -> Path:
    """Return ZEROBIT_CACHE, or else `zerobit` in the user's XDG cache directory."""
    if configured_path := os.environ.get("ZEROBIT_CACHE"):
        return Path(configured_path)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "zerobit"


def serialize_source(source: Mapping[str, Any]) -> str:
    """Return `source` as JSON with sorted keys, without `name`, which does not affect the features."""
    return json.dumps({key: value for key, value in source.items() if key != "name"}, sort_keys=True)


def compute_content_key(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def get_entry_path(source_json: str, content: bytes) -> Path:
    """Return the path of the entry for the input `content` under the serialized source `source_json`."""
    identity = get_source_identity(json.loads(source_json))
    identity_json = json.dumps(identity | {"float32": True} if is_float32_required() else identity, sort_keys=True)
    source_key, content_key = compute_content_key(identity_json.encode())[:16], compute_content_key(content)
    return get_cache_directory() / "features" / source_key / content_key[:2] / content_key[2:]


def read_cached_features(entry_path: Path) -> np.ndarray | None:
    """Return an entry's features as a flat, read-only float32 array, or None for a cache miss.

    An entry whose checksum does not match, such as one truncated by a crash, is a miss.
    """
    with suppress(OSError):
        entry = entry_path.read_bytes()
        if hashlib.sha256(entry[_CHECKSUM_BYTES:]).digest() == entry[:_CHECKSUM_BYTES]:
            return np.frombuffer(entry, "<f4", offset=_CHECKSUM_BYTES)
    return None


def write_cached_features(entry_path: Path, features: np.ndarray) -> None:
    """Store `features`, of any shape, as flat float32."""
    payload = features.astype("<f4").tobytes()
    with suppress(OSError):  # a read-only or full cache only causes recomputation
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        entry_path.write_bytes(hashlib.sha256(payload).digest() + payload)
