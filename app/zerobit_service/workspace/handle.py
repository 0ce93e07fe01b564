"""A reference to a workspace's catalog by name, which stays valid while the catalog is unloaded and loaded again."""

from collections.abc import Callable
from typing import Any

from zerobit.model import Model
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.catalog.idempotency import IdempotencyKey
from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.contract.request import JobRequest, OperationRequest
from zerobit_service.workspace.manager import CatalogManager


class CatalogHandle:
    """Implements `CatalogExecutor`. Its methods raise NotFound if there is no catalog `name`."""

    def __init__(self, manager: CatalogManager, name: str) -> None:
        self.device = manager.device
        self.scratch_directory = manager.registry.scratch_directory
        self._manager = manager
        self._name = name

    def can_answer_quickly(self) -> bool:
        engine = self._manager.get_loaded_engine(self._name, counts_as_use=True)
        return engine is not None and engine.can_answer_quickly()

    def execute_request[Response](
        self, request: OperationRequest[Response], idempotency_key: IdempotencyKey | None = None
    ) -> Response:
        return self._manager.call_engine(self._name, lambda engine: engine.execute_request(request, idempotency_key))

    def start_job(
        self, request: JobRequest[Any], idempotency_key: IdempotencyKey | None, on_finish: Callable[[], object]
    ) -> JobStatus:
        def start_job(engine: CatalogEngine) -> JobStatus:
            engine.get_current_model()  # fails if another replica has deleted the catalog, which the job would hide
            return engine.start_job(request, idempotency_key, on_finish)

        try:
            return self._manager.call_engine(self._name, start_job)
        except BaseException:
            on_finish()
            raise

    def get_current_model(self) -> Model:
        return self._manager.call_engine(self._name, CatalogEngine.get_current_model)

    def get_sizes(self) -> tuple[int, int, int]:
        return self._manager.call_engine(self._name, CatalogEngine.get_sizes)
