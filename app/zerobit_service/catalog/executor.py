"""The interface through which `Catalog` and the HTTP server reach a catalog."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from zerobit.model import Model
from zerobit_service.catalog.idempotency import IdempotencyKey
from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.contract.request import JobRequest, OperationRequest


class CatalogExecutor(Protocol):
    """A `CatalogEngine`, which documents these methods, or a workspace's handle, which loads one on demand.

    Every other method may block unless `can_answer_quickly` has just returned True.
    """

    device: str | None
    scratch_directory: Path

    def can_answer_quickly(self) -> bool: ...

    def execute_request[Response](
        self, request: OperationRequest[Response], idempotency_key: IdempotencyKey | None = None
    ) -> Response: ...

    def start_job(
        self, request: JobRequest[Any], idempotency_key: IdempotencyKey | None, on_finish: Callable[[], object]
    ) -> JobStatus: ...

    def get_current_model(self) -> Model: ...

    def get_sizes(self) -> tuple[int, int, int]: ...
