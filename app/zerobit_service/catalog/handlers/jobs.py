"""Handlers that list, read and cancel jobs."""

from zerobit_service.contract import maintenance as contract
from zerobit_service.contract.request import handles
from zerobit_service.runtime.jobs import JobManager


class JobHandlers:
    def __init__(self, job_manager: JobManager) -> None:
        self._job_manager = job_manager

    @handles(contract.ListJobs)
    def list_jobs(self, request: contract.ListJobs) -> contract.ListJobsResponse:
        return {"jobs": self._job_manager.list_statuses()}

    @handles(contract.GetJob)
    def get_job(self, request: contract.GetJob) -> contract.JobStatus:
        return self._job_manager.get_status(request.id)

    @handles(contract.CancelJob)
    def cancel_job(self, request: contract.CancelJob) -> contract.JobStatus:
        return self._job_manager.cancel_job(request.id)
