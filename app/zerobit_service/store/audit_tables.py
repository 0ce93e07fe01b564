"""Reads and writes a catalog's audit and policy. `migrations` documents the columns."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import orjson

from zerobit.evaluation.audit import AuditDraw
from zerobit_service.store.database import DatabaseConnection

NOT_AUDITED_SQL = "key NOT IN (SELECT key FROM audit_items)"  # a condition on `items`


class Leakage(IntEnum):
    """Whether the classifier was trained on an audited item, which then counts as skipped. The values are stored."""

    NONE = 0
    FIT = 1  # the current fit used its label; the next one will not
    PERMANENT = 2  # it became a class's example, or a training row of a model that was swapped in


class StoredAudit(NamedTuple):
    seed: int  # of the items' priorities
    draws: list[AuditDraw]  # oldest first
    expected_deletion_count: float = 0.0  # of audited items, if the deletions so far had been independent of the audit


class AuditRows(NamedTuple):
    """The audited items, including deleted ones, as `(rows,)` columns in order of priority."""

    keys: np.ndarray
    priorities: np.ndarray
    was_labeled: np.ndarray  # bool: the item had a confirmed class when it was drawn
    leakage: np.ndarray  # `Leakage` values


class AuditTables:
    """Works within the transaction of `connection`. `has_changed` tells the change log that it has written."""

    def __init__(self, connection: DatabaseConnection) -> None:
        self._connection = connection
        self.has_changed = False

    def _execute_write(self, sql: str, *values: object) -> None:
        self._connection.execute(sql, *values)
        self.has_changed = True

    def read_precision(self) -> float | None:
        return self._connection.execute("SELECT policy_precision FROM head")[0][0]

    def put_precision(self, precision: float | None) -> None:
        self._execute_write("UPDATE head SET policy_precision = ?", precision)

    def read_audit(self) -> StoredAudit | None:
        for seed, draws_json, expected_count in self._connection.execute("SELECT * FROM audit"):
            return StoredAudit(seed, list(map(AuditDraw._make, orjson.loads(draws_json))), expected_count)
        return None

    def put_audit(self, audit: StoredAudit) -> None:
        self._execute_write("DELETE FROM audit")
        draws_json = orjson.dumps(list(map(tuple, audit.draws))).decode()
        self._execute_write("INSERT INTO audit VALUES (?, ?, ?)", audit.seed, draws_json, audit.expected_deletion_count)

    def delete_audit(self) -> None:
        for table in ("audit", "audit_items"):
            self._execute_write(f"DELETE FROM {table}")

    def read_rows(self) -> AuditRows:
        rows = self._connection.execute("SELECT * FROM audit_items ORDER BY priority, key")
        columns = zip(*rows, strict=True) if rows else ((),) * 4
        return AuditRows(*map(np.array, columns, (np.int64, float, bool, int), strict=True))

    def add_rows(self, rows: AuditRows) -> None:
        columns = (column.astype(int) if column.dtype == bool else column for column in rows)
        values = zip(*(column.tolist() for column in columns), strict=True)
        self._connection.insert_rows("audit_items", "key, priority, was_labeled, leakage", values)
        self.has_changed = True

    def delete_rows(self, keys: Sequence[int]) -> None:
        self._execute_write("DELETE FROM audit_items WHERE key IN ?", list(keys))

    def raise_leakage(self, keys: np.ndarray, leakage: Leakage) -> None:
        if len(keys):
            statement = "UPDATE audit_items SET leakage = ? WHERE leakage < ? AND key IN ?"
            self._execute_write(statement, int(leakage), int(leakage), keys.tolist())

    def record_fit(self, labeled_keys: np.ndarray) -> None:
        """Record that the fit has been replaced by one to the labels of `labeled_keys`."""
        if len(keys := self.read_rows().keys):
            self._execute_write(f"UPDATE audit_items SET leakage = {Leakage.NONE} WHERE leakage = {Leakage.FIT}")
            self.raise_leakage(keys[np.isin(keys, labeled_keys)], Leakage.FIT)

    def record_deletions(self, keys: np.ndarray, sign: int = 1) -> None:
        """Add each deleted item's probability of being audited to the expected count. Restorations have `sign` -1."""
        if audit := self.read_audit():
            probabilities = np.max([(keys < draw.next_key) * draw.max_priority for draw in audit.draws], axis=0)
            if difference := sign * float(probabilities.sum()):
                expected_count = max(audit.expected_deletion_count + difference, 0.0)
                self.put_audit(audit._replace(expected_deletion_count=expected_count))
