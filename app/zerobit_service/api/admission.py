"""Admission control: counts the requests, files and body bytes in progress, and rejects the excess with 503."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from zerobit_service.contract import limits
from zerobit_service.errors import Unavailable

# A body up to this size has a separate memory budget, and a single query of this size is parsed on the event loop.
# A heuristic; not tuned.
MAX_SMALL_BODY_BYTES = 128 << 10


@dataclass(frozen=True)
class AdmissionConfig:
    """Capacities that bound disk and memory use; not tuned. docs/operations.md lists them."""

    max_transfers: int = 4  # files being exported or imported
    max_files: int = 16  # transfers, plus files being uploaded or downloaded
    max_large_body_bytes: int = 8 * limits.MAX_BODY_BYTES  # total over all bodies, beyond MAX_SMALL_BODY_BYTES each
    max_small_body_bytes: int = limits.MAX_BODY_BYTES  # total over all bodies, up to MAX_SMALL_BODY_BYTES each


ADMISSION = AdmissionConfig()


class AdmissionLimiter:
    """Non-blocking counters for each resource. Not thread-safe: only the event loop uses it.

    A request counts once its body has arrived, and a body counts by the bytes received, so a stalled upload does not
    consume a request slot.
    """

    def __init__(self, max_requests: int) -> None:
        # Writes queue on one lock and transfers fill the disk, so neither may occupy every request slot.
        # The keys appear in the error message.
        self._capacity = {
            "requests": max_requests,
            "writes": -(-max_requests // 2),
            "transfers": ADMISSION.max_transfers,
            "files": ADMISSION.max_files,
            "bytes": ADMISSION.max_large_body_bytes,
            "small bodies": ADMISSION.max_small_body_bytes,
        }
        self._usage = dict.fromkeys(self._capacity, 0)
        self._catalog_usage = Counter[tuple[str, str]]()
        self._catalog_name: str | None = None

    def limit_to_catalog(self, name: str | None) -> AdmissionLimiter:
        """Return a limiter with the same counters, which also keeps any catalog `name` within half of each capacity."""
        limiter = copy.copy(self)
        limiter._catalog_name = name
        return limiter

    def acquire(self, amounts: dict[str, int]) -> None:
        """Reserve all of `amounts`, by resource, or raise Unavailable and reserve none."""
        for resource, amount in amounts.items():
            capacity = self._capacity[resource]
            if self._usage[resource] + amount > capacity:
                raise Unavailable(f"The server is at its limit of {resource} in progress. Retry shortly.")
            if self._catalog_name and self._catalog_usage[self._catalog_name, resource] + amount > -(-capacity // 2):
                raise Unavailable(f"The catalog is at its limit of {resource} in progress. Retry shortly.")
        self._add_usage(amounts, 1)

    def release(self, amounts: dict[str, int]) -> None:
        self._add_usage(amounts, -1)

    def _add_usage(self, amounts: dict[str, int], sign: int) -> None:
        for resource, amount in amounts.items():
            self._usage[resource] += sign * amount
            if self._catalog_name:
                counter_key = self._catalog_name, resource
                self._catalog_usage[counter_key] += sign * amount
                if not self._catalog_usage[counter_key]:  # requests may name any number of missing catalogs
                    del self._catalog_usage[counter_key]

    @contextmanager
    def hold_capacity(self, **amounts: int) -> Iterator[None]:
        self.acquire(amounts)
        try:
            yield
        finally:
            self.release(amounts)
