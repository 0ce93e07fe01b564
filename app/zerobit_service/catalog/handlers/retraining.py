"""The handler of `POST /v1/retrain`, for clients that cannot run training locally, such as the console."""

import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zerobit_service.catalog.idempotency import wrap_response
from zerobit_service.contract import maintenance as contract
from zerobit_service.contract.request import OperationRequest, handles
from zerobit_service.errors import Conflict
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.runtime.locks import hold_lock


class RetrainingHandlers:
    def __init__(
        self,
        execute_request: Callable[[OperationRequest[Any]], Any],
        run_learning: Callable[[], object],
        scratch_directory: Path,
    ) -> None:
        self._run_learning = run_learning
        self._execute_request = execute_request
        self._scratch_directory = scratch_directory
        self._retraining_lock = threading.Lock()

    @handles(contract.Retrain)
    def retrain_model(self, request: contract.Retrain) -> contract.RetrainResponse:
        from zerobit_service.retraining.pipeline import retrain_catalog

        with hold_lock(self._retraining_lock, 0, Conflict, "The catalog is already retraining. Wait for it to finish."):
            return retrain_catalog(
                self._execute_request,
                self._run_learning,
                replace(request, progress=report_progress),
                None,
                self._scratch_directory,
                wrap_response,
            )
