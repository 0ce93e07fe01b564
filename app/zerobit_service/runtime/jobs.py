"""Runs long operations as jobs, which report progress, can be cancelled and keep their result."""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Protocol

from zerobit.common.progress import StageProgressCallback
from zerobit.errors import ZerobitError
from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.errors import Cancelled, NotFound, to_public_error
from zerobit_service.runtime.actor import bind_actor
from zerobit_service.runtime.cancellation import CancellationToken, raise_if_cancelled

MAX_FINISHED_JOBS = 100  # bounds the job history
# How often a running job publishes its status to other replicas and checks for their cancellation requests. Not tuned.
STATUS_PUBLISH_INTERVAL_SECONDS = 0.5
CANCEL_TIMEOUT_SECONDS = 2  # most jobs stop within this time, so the response can report the cancelled state
CANCEL_POLL_INTERVAL_SECONDS = 0.05

logger = logging.getLogger(__name__)
_current_job: ContextVar[Job] = ContextVar("job")


def report_progress(stage: str, fraction: float) -> None:
    """Record the progress of the current context's job, if there is one, and raise if the context is cancelled."""
    if job := _current_job.get(None):
        job.status["stage"], job.status["progress"] = stage, fraction
        if job.progress_callback:
            job.progress_callback(stage, fraction)
    raise_if_cancelled()


class JobStore(Protocol):
    """Shared storage through which a catalog's replicas list and cancel each other's jobs."""

    def publish_status(self, status: JobStatus) -> bool:
        """Store `status`, and return whether cancellation of the job has been requested."""

    def list_statuses(self) -> list[JobStatus]: ...

    def request_cancellation(self, id: str) -> None: ...


class Job:
    """One execution of an operation. `status` is updated in place as it runs."""

    def __init__(self, operation_name: str, progress_callback: StageProgressCallback | None) -> None:
        self.progress_callback = progress_callback
        self.cancellation_token = CancellationToken()
        self.finished_event = threading.Event()
        self.status = JobStatus(
            id=uuid.uuid4().hex,
            kind=operation_name,
            state="running",
            started=time.time(),
            stage="Starting",
            progress=0.0,
            result=None,
            error=None,
        )

    def cancel(self) -> None:
        self.cancellation_token.cancel(Cancelled("The job was cancelled."))

    def record_failure(self, error: BaseException) -> None:
        public_error = to_public_error(error) if isinstance(error, Exception) else Cancelled("The job was interrupted.")
        self.status["error"] = (
            {"code": public_error.code, "message": str(public_error)}
            if public_error
            else {"code": "internal", "message": "The job failed unexpectedly. The server's log has the cause."}
        )
        self.status["state"] = "cancelled" if isinstance(public_error, Cancelled) else "failed"


class JobManager:
    """Runs and tracks this process's jobs. With a `job_store`, it also lists and cancels those of other replicas."""

    def __init__(self, job_store: JobStore | None) -> None:
        self._job_store = job_store
        self._lock = threading.Lock()
        self._jobs: dict[str, Job] = {}

    def run_job[Result](
        self, operation_name: str, task: Callable[[], Result], progress_callback: StageProgressCallback | None
    ) -> Result:
        """Run `task` as a job on the calling thread, and return its result."""
        return self._execute_job(self._register_job(operation_name, progress_callback), task)

    def start_job(self, operation_name: str, task: Callable[[], Any]) -> JobStatus:
        """Start `task` as a job on a new thread, and return the job's initial status."""
        job = self._register_job(operation_name, None)

        def execute_and_log_errors() -> None:
            try:
                self._execute_job(job, task)
            except Exception as error:
                if not to_public_error(error):
                    logger.exception("A job failed")

        threading.Thread(target=bind_actor(execute_and_log_errors), name="zerobit-job", daemon=True).start()
        return job.status.copy()

    def _register_job(self, operation_name: str, progress_callback: StageProgressCallback | None) -> Job:
        job = Job(operation_name, progress_callback)
        with self._lock:
            finished_ids = [job_id for job_id, other_job in self._jobs.items() if other_job.finished_event.is_set()]
            expired_ids = finished_ids[:-MAX_FINISHED_JOBS]
            self._jobs = {job_id: other_job for job_id, other_job in self._jobs.items() if job_id not in expired_ids}
            self._jobs[job.status["id"]] = job
        self._publish_status(job)
        return job

    def _execute_job[Result](self, job: Job, task: Callable[[], Result]) -> Result:
        def publish_until_finished() -> None:
            while self._job_store and not job.finished_event.wait(STATUS_PUBLISH_INTERVAL_SECONDS):
                self._publish_status(job)

        publisher_thread = threading.Thread(target=publish_until_finished, daemon=True)
        publisher_thread.start()
        context_token = _current_job.set(job)
        try:
            with job.cancellation_token.activate():
                result = task()
            job.status.update({"result": result, "progress": 1.0, "state": "done"})
            return result
        except BaseException as error:
            job.record_failure(error)
            raise
        finally:
            _current_job.reset(context_token)
            job.finished_event.set()
            publisher_thread.join()
            self._publish_status(job)

    def _publish_status(self, job: Job) -> None:
        """Publish the status of `job`, and cancel it if another replica has requested that."""
        with suppress(ZerobitError):  # a backup of a read-only database must still run
            if self._job_store and self._job_store.publish_status(job.status.copy()):
                job.cancel()

    def list_running_jobs(self) -> list[JobStatus]:
        """Return the statuses of the jobs that are running in this process."""
        return [job.status for job in list(self._jobs.values()) if not job.finished_event.is_set()]

    def is_idle(self) -> bool:
        """Return whether no job is running on any replica."""
        return all(status["state"] != "running" for status in self.list_statuses())

    def wait_for_jobs(self) -> None:
        for job in list(self._jobs.values()):
            job.finished_event.wait()

    def list_statuses(self) -> list[JobStatus]:
        """Return the statuses of all replicas' jobs, newest first."""
        statuses = {status["id"]: status for status in (self._job_store.list_statuses() if self._job_store else ())}
        statuses |= {job_id: job.status.copy() for job_id, job in list(self._jobs.items())}
        return sorted(statuses.values(), key=lambda status: -status["started"])

    def get_status(self, job_id: str) -> JobStatus:
        for status in self.list_statuses():
            if status["id"] == job_id:
                return status
        raise NotFound(f"There is no job with the id {job_id!r:.100}. Only the last {MAX_FINISHED_JOBS} are kept.")

    def cancel_job(self, job_id: str) -> JobStatus:
        """Request cancellation, and return the job's status when it stops or `CANCEL_TIMEOUT_SECONDS` have passed."""
        if job := self._jobs.get(job_id):
            job.cancel()
        elif self._job_store:
            self._job_store.request_cancellation(job_id)
        deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
        while (status := self.get_status(job_id))["state"] == "running" and time.monotonic() < deadline:
            time.sleep(CANCEL_POLL_INTERVAL_SECONDS)
        return status
