"""Shares job statuses between the replicas of a catalog.

Publishing a status does not take the write lock, because the job itself may hold it.
"""

import orjson

from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.contract.values import to_json
from zerobit_service.runtime.jobs import MAX_FINISHED_JOBS
from zerobit_service.store.database import Database

HEARTBEAT_TIMEOUT_SECONDS = 60  # a running job whose status is older is reported as failed; a heuristic
_NOW_SQL = "CAST(extract(epoch FROM clock_timestamp()) AS BIGINT)"


class PostgresJobStore:
    """The `jobs` table. Timestamps come from PostgreSQL's clock, which all replicas share."""

    def __init__(self, database: Database) -> None:
        self._execute = database.execute_standalone

    def publish_status(self, status: JobStatus) -> bool:
        """Store `status` as the job's heartbeat, and return whether its cancellation was requested."""
        if status["state"] != "running":
            self._execute(
                f"DELETE FROM jobs WHERE id IN (SELECT id FROM jobs ORDER BY posted DESC OFFSET {MAX_FINISHED_JOBS})"
            )
        ((cancel_flag,),) = self._execute(
            f"INSERT INTO jobs VALUES (?, ?, {_NOW_SQL}, 0) "
            "ON CONFLICT (id) DO UPDATE SET status = excluded.status, posted = excluded.posted RETURNING cancel",
            status["id"],
            to_json(status).decode(),
        )
        return bool(cancel_flag)

    def list_statuses(self) -> list[JobStatus]:
        statuses = []
        for status_json, heartbeat_age_seconds in self._execute(f"SELECT status, {_NOW_SQL} - posted FROM jobs"):
            status = orjson.loads(status_json)
            if status["state"] == "running" and heartbeat_age_seconds > HEARTBEAT_TIMEOUT_SECONDS:
                status |= {
                    "state": "failed",
                    "error": {"code": "unavailable", "message": "The job's server has stopped."},
                }
            statuses.append(status)
        return statuses

    def request_cancellation(self, id: str) -> None:
        self._execute("UPDATE jobs SET cancel = 1 WHERE id = ?", id)
