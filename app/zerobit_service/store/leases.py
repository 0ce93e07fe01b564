"""Leases items to reviewers, so that concurrent reviewers get different items.

Leases do not take the write lock, so a review never waits for an import. They are not part of a backup.
"""

import threading
import time
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from zerobit_service.store.database import Database

LEASE_SECONDS = 300  # documented; a heuristic
_NOW_SQL = "CAST(extract(epoch FROM clock_timestamp()) AS DOUBLE PRECISION)"


class Lease(NamedTuple):
    key: int
    holder: str
    query_hash: int  # of the options of the review that listed the item
    item_version: int


class LeaseStore(Protocol):
    def list_leases(self) -> list[Lease]:
        """Return the leases that have not expired."""

    def acquire_leases(self, leases: Sequence[Lease]) -> set[int]:
        """Store or renew the `leases` whose items no other holder has, and return their keys."""


def create_lease_store(database: Database) -> LeaseStore:
    return PostgresLeaseStore(database) if database.is_shared else MemoryLeaseStore()


class MemoryLeaseStore:
    """The leases of a catalog that one process owns."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: dict[int, tuple[Lease, float]] = {}  # with the expiry time, by key

    def _delete_expired_leases(self) -> None:
        now = time.monotonic()
        self._entries = {key: entry for key, entry in self._entries.items() if entry[1] > now}

    def list_leases(self) -> list[Lease]:
        with self._lock:
            self._delete_expired_leases()
            return [lease for lease, _ in self._entries.values()]

    def acquire_leases(self, leases: Sequence[Lease]) -> set[int]:
        with self._lock:
            self._delete_expired_leases()
            acquired = {
                lease.key: (lease, time.monotonic() + LEASE_SECONDS)
                for lease in leases
                if lease.key not in self._entries or self._entries[lease.key][0].holder == lease.holder
            }
            self._entries |= acquired
            return set(acquired)


class PostgresLeaseStore:
    """The `review_leases` table. Times come from PostgreSQL's clock, which all replicas share."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute_standalone

    def list_leases(self) -> list[Lease]:
        query = f"SELECT key, holder, query_hash, item_version FROM review_leases WHERE expires > {_NOW_SQL}"
        return list(map(Lease._make, self._execute(query)))

    def acquire_leases(self, leases: Sequence[Lease]) -> set[int]:
        """Rows are locked in key order or skipped, so that concurrent calls cannot deadlock."""
        expired_keys = f"SELECT key FROM review_leases WHERE expires <= {_NOW_SQL} FOR UPDATE SKIP LOCKED"
        self._execute(f"DELETE FROM review_leases WHERE key IN ({expired_keys})")
        rows = self._execute(
            f"INSERT INTO review_leases SELECT *, {_NOW_SQL} + {LEASE_SECONDS} FROM unnest("
            "CAST(? AS BIGINT[]), CAST(? AS TEXT[]), CAST(? AS BIGINT[]), CAST(? AS BIGINT[])) ORDER BY 1 "
            "ON CONFLICT (key) DO UPDATE SET holder = excluded.holder, query_hash = excluded.query_hash, "
            "item_version = excluded.item_version, expires = excluded.expires "
            f"WHERE review_leases.holder = excluded.holder OR review_leases.expires <= {_NOW_SQL} RETURNING key",
            *map(list, zip(*leases, strict=True)),
        )
        return {key for (key,) in rows}
