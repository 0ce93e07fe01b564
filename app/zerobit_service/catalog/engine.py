"""Constructs a catalog's components, and dispatches each request to its handler."""

import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any

from zerobit.common.devices import get_device_setting, use_device
from zerobit.model import Model
from zerobit_service.catalog.auditing.traffic import RecentQueries
from zerobit_service.catalog.backend import LocalBackend
from zerobit_service.catalog.encoder_pool import EncoderPool
from zerobit_service.catalog.encoder_service import EncoderService
from zerobit_service.catalog.handlers.class_lifecycle import ClassLifecycleHandlers
from zerobit_service.catalog.handlers.classes import ClassHandlers
from zerobit_service.catalog.handlers.classification import ClassificationHandlers
from zerobit_service.catalog.handlers.examples import ExampleHandlers
from zerobit_service.catalog.handlers.history import HistoryHandlers
from zerobit_service.catalog.handlers.items import ItemHandlers
from zerobit_service.catalog.handlers.jobs import JobHandlers
from zerobit_service.catalog.handlers.labels import LabelHandlers
from zerobit_service.catalog.handlers.learning import LearningHandlers
from zerobit_service.catalog.handlers.maintenance import MaintenanceHandlers
from zerobit_service.catalog.handlers.quality import QualityHandlers
from zerobit_service.catalog.handlers.retraining import RetrainingHandlers
from zerobit_service.catalog.handlers.search import SearchHandlers
from zerobit_service.catalog.handlers.transfers import TransferHandlers
from zerobit_service.catalog.idempotency import IdempotencyKey, run_idempotent_write
from zerobit_service.catalog.learning_scheduler import LearningScheduler
from zerobit_service.catalog.queries.filter_checks import check_filter_conditions
from zerobit_service.catalog.queries.query_resolver import QueryResolver
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.contract.learning import Learn
from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.contract.quality import Quality, QualityReport
from zerobit_service.contract.request import JobRequest, OperationRequest
from zerobit_service.errors import Unavailable
from zerobit_service.runtime.actor import use_operation
from zerobit_service.runtime.jobs import JobManager
from zerobit_service.store.job_store import PostgresJobStore
from zerobit_service.store.storage import CatalogStorage


class CatalogEngine:
    """The catalog's interface for the HTTP server. Programs use `Catalog`.

    The engine registers everything that it opens with `resources`, which the caller must close.
    """

    def __init__(
        self,
        storage: CatalogStorage,
        backend: LocalBackend,
        resources: ExitStack,
        keep_features: bool,
        is_concurrent: bool,
        is_learning_enabled: bool,
        encoder_pool: EncoderPool | None = None,
        job_manager: JobManager | None = None,
    ) -> None:
        """A workspace passes its shared `encoder_pool`, and a `job_manager` that outlives the engine."""
        database = storage.database
        synchronizer = resources.enter_context(
            closing(IndexSynchronizer(database, backend, precompute_predictions=is_concurrent))
        )
        job_manager = JobManager(PostgresJobStore(database)) if database.is_shared else job_manager or JobManager(None)
        encoder_service = resources.enter_context(closing(EncoderService(encoder_pool)))
        query_resolver = QueryResolver(synchronizer, encoder_service)
        is_only_writer = not (is_concurrent or database.is_shared)
        recent_queries, learning_handlers = RecentQueries(), LearningHandlers(synchronizer, job_manager, is_concurrent)
        maintenance_handlers = MaintenanceHandlers(synchronizer, job_manager, keep_features)
        handler_groups = (
            ClassificationHandlers(query_resolver, recent_queries),
            SearchHandlers(synchronizer, query_resolver, encoder_service),
            ClassHandlers(synchronizer, encoder_service),
            ExampleHandlers(synchronizer, encoder_service),
            ClassLifecycleHandlers(synchronizer),
            ItemHandlers(synchronizer, encoder_service, keep_features),
            TransferHandlers(synchronizer, encoder_service, storage.scratch_directory, keep_features, is_only_writer),
            LabelHandlers(synchronizer),
            learning_handlers,
            QualityHandlers(synchronizer, recent_queries, learning_handlers.run_learning),
            maintenance_handlers,
            HistoryHandlers(
                synchronizer,
                encoder_service,
                keep_features,
                learning_handlers.run_learning,
                maintenance_handlers.hold_maintenance_lock,
            ),
            RetrainingHandlers(self._dispatch_request, learning_handlers.run_learning, storage.scratch_directory),
            JobHandlers(job_manager),
        )
        self.device = get_device_setting()
        self.scratch_directory = storage.scratch_directory
        self._synchronizer = synchronizer
        self._job_manager = job_manager
        self._handlers_by_request_type = {
            method.request_type: getattr(handler_group, method_name)
            for handler_group in handler_groups
            for method_name, method in vars(type(handler_group)).items()
            if hasattr(method, "request_type")
        }
        resources.callback(job_manager.wait_for_jobs)
        if is_learning_enabled and is_concurrent:
            scheduler = LearningScheduler(synchronizer, job_manager, lambda: self.execute_request(Learn()))
            resources.enter_context(closing(scheduler))
        resources.callback(self.cancel_requests)

    def cancel_requests(self) -> None:
        """Cancel all running and future requests. A write that has already committed still returns its response."""
        self._synchronizer.shutdown_token.cancel(
            Unavailable("The catalog is closing, so this request changed nothing.")
        )

    def execute_request[Response](
        self, request: OperationRequest[Response], idempotency_key: IdempotencyKey | None = None
    ) -> Response:
        """Execute `request` on the calling thread. A `JobRequest` is also tracked as a job."""
        if isinstance(request, JobRequest):
            return self._job_manager.run_job(
                request.operation_name, lambda: self._dispatch_idempotently(request, idempotency_key), request.progress
            )
        return self._dispatch_idempotently(request, idempotency_key)

    def start_job(
        self, request: JobRequest[Any], idempotency_key: IdempotencyKey | None, on_finish: Callable[[], object]
    ) -> JobStatus:
        """Start `request` on a new thread, and return its job's status. `on_finish` is called even if it fails."""

        def execute_job() -> Any:
            try:
                return self._dispatch_idempotently(request, idempotency_key)
            finally:
                on_finish()

        return self._job_manager.start_job(request.operation_name, execute_job)

    def _dispatch_idempotently[Response](
        self, request: OperationRequest[Response], idempotency_key: IdempotencyKey | None
    ) -> Response:
        database = self._synchronizer.database
        if idempotency_key is None and database.is_shared and request.is_write():
            # With a generated key, a lost acknowledgement of COMMIT is not reported as a failure.
            idempotency_key = IdempotencyKey(uuid.uuid4().hex)
        if idempotency_key is None:
            return self._dispatch_request(request)
        return run_idempotent_write(database, idempotency_key, lambda: self._dispatch_request(request))

    def _dispatch_request[Response](self, request: OperationRequest[Response]) -> Response:
        with (
            self._synchronizer.shutdown_token.activate(),
            use_device(self.device),
            use_operation(request.get_event_name()),
        ):
            if item_filter := vars(request).get("parsed_filter"):
                check_filter_conditions(self._synchronizer.get_current_snapshot(), item_filter)
            return self._handlers_by_request_type[type(request)](request)

    def get_current_model(self) -> Model:
        return self._synchronizer.get_current_snapshot().model

    def check_ready(self) -> None:
        """Raise Unavailable unless the index is complete and up to date with the database."""
        if not self._synchronizer.get_current_snapshot().search_index.is_complete():
            raise Unavailable("A shard of the index was lost, and is being rebuilt from the database.")

    def get_sizes(self) -> tuple[int, int, int]:
        """Return the last snapshot's item count, class count and feature dimension, without querying the database."""
        snapshot = self._synchronizer.snapshot
        return snapshot.view.item_count, len(snapshot.registry.adapted_classes), snapshot.model.dims

    def report_quality_if_audited(self) -> QualityReport | None:
        """Return None with neither an audit nor a policy, or while the database is unreachable."""
        state = self._synchronizer.snapshot.audit
        with suppress(Unavailable):
            return self._dispatch_request(Quality(classes=False)) if state.audit or state.precision else None
        return None

    def has_running_jobs(self) -> bool:
        return bool(self._job_manager.list_running_jobs())

    def can_answer_quickly(self) -> bool:
        """Return whether a lightweight query would run without blocking and with little CPU time."""
        return self._synchronizer.is_up_to_date and self._synchronizer.snapshot.search_index.is_search_fast()
