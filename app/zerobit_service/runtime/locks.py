"""Cancellable lock acquisition with a timeout."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from zerobit.errors import ZerobitError
from zerobit_service.runtime.cancellation import raise_if_cancelled

CANCELLATION_POLL_INTERVAL_SECONDS = 0.25  # bounds how long a cancelled caller keeps waiting


@contextmanager
def hold_lock(lock: Any, timeout_seconds: float, error_type: type[ZerobitError], message: str) -> Iterator[None]:
    """Hold `lock`, or raise `error_type(message)` if it cannot be acquired within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not lock.acquire(timeout=min(timeout_seconds, CANCELLATION_POLL_INTERVAL_SECONDS)):
        raise_if_cancelled()
        if time.monotonic() >= deadline:
            raise error_type(message)
    try:
        yield
    finally:
        lock.release()
