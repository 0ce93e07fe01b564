"""Handlers that list and revert the events of the history."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager

from zerobit.errors import ZerobitError
from zerobit.model import Model
from zerobit_service.catalog.encoder_service import EncoderService
from zerobit_service.catalog.history.listing import list_events
from zerobit_service.catalog.history.revert import revert_changes
from zerobit_service.catalog.history.revert_context import RevertContext
from zerobit_service.catalog.idempotency import defer_response, record_response
from zerobit_service.catalog.lifecycle.swap import ModelSwapper
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer, extend_model_switch
from zerobit_service.contract import history as contract
from zerobit_service.contract.maintenance import SwapModel
from zerobit_service.contract.request import handles
from zerobit_service.errors import Conflict, NotFound
from zerobit_service.runtime.actor import check_write_permission
from zerobit_service.store.history_tables import RETENTION, ChangeKind, ModelTransition, parse_transition
from zerobit_service.store.writer import CatalogWriter

logger = logging.getLogger(__name__)

LABEL_SUMMARY_FIELDS = {"labeled"}  # an event with no other field in its summary has changed only labels


class HistoryHandlers:
    def __init__(
        self,
        synchronizer: IndexSynchronizer,
        encoder_service: EncoderService,
        keep_features: bool,
        run_learning: Callable[[], object],
        hold_maintenance_lock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service
        self._keep_features = keep_features
        self._run_learning = run_learning
        self._hold_maintenance_lock = hold_maintenance_lock

    @handles(contract.History)
    def list_history(self, request: contract.History) -> contract.HistoryResponse:
        with self._synchronizer.begin_read() as (reader, _):
            return list_events(reader, request)

    @handles(contract.Revert)
    def revert_event(self, request: contract.Revert) -> contract.RevertResponse:
        with self._synchronizer.begin_write() as (writer, snapshot):
            context = self._create_context(writer, snapshot, request)
            model_changes = context.read_changes(ChangeKind.MODEL)
            if not model_changes:
                needs_learning = revert_changes(context, self._keep_features) and bool(snapshot.registry.fitted_names)
                response = record_response(writer, context.response)
            elif (model_bytes := _read_old_model_bytes(context)) is None:
                return record_response(writer, context.response)
        if model_changes:
            transition = parse_transition(model_changes[0])
            assert model_bytes is not None
            response = self._swap_model_back(request, Model.from_bytes(model_bytes, "The earlier model"), transition)
            has_learnt = transition.has_discarded_fits or bool(snapshot.registry.fitted_names)
            needs_learning = has_learnt and not transition.has_same_embedding
        if needs_learning:
            try:
                self._run_learning()
            except ZerobitError as error:  # the revert is committed, so it must not be reported as failed
                logger.warning("The catalog did not learn again after a revert: %s", error)
        return response

    def _create_context(
        self, writer: CatalogWriter, snapshot: CatalogSnapshot, request: contract.Revert
    ) -> RevertContext:
        event_id = int(request.id)
        event = writer.history.read_events([event_id]).get(event_id)
        if event is None:
            raise NotFound(f"There is no event {event_id}. Events are kept for {RETENTION.event_days} days.")
        if event.summary.keys() - LABEL_SUMMARY_FIELDS:
            check_write_permission(f"revert event {event_id}, which changed more than labels")
        return RevertContext(writer, snapshot, event, self._encoder_service)

    def _swap_model_back(
        self, request: contract.Revert, model: Model, transition: ModelTransition
    ) -> contract.RevertResponse:
        """Swap `model` in, and revert the rest of the event in the transaction that switches to it."""
        responses: list[contract.RevertResponse] = []
        options = SwapModel(
            model, same_features=transition.has_same_features, map_attributes=request.map_attributes, drop=request.drop
        )
        conflict = Conflict("The model was swapped during the revert, which changed nothing. Check the history.")
        with self._hold_maintenance_lock(), defer_response() as record_deferred_response:

            def revert_other_changes(writer: CatalogWriter, snapshot: CatalogSnapshot) -> None:
                context = self._create_context(writer, snapshot, request)
                if context.later_changes.find_catalog_event(ChangeKind.MODEL):
                    raise conflict
                context.response["reverted"] += 1
                revert_changes(context, self._keep_features)
                responses.append(record_deferred_response(writer, context.response))

            with extend_model_switch(revert_other_changes):
                swapper = ModelSwapper(
                    self._synchronizer, model, options, self._keep_features, transition.has_same_embedding
                )
                swapper.swap_model()
        if not responses:
            raise conflict
        return responses[0]


def _read_old_model_bytes(context: RevertContext) -> bytes | None:
    """Return the file of the model that the event replaced, or report why it cannot come back."""
    if later_event := context.later_changes.find_catalog_event(ChangeKind.MODEL):
        context.report_skip(later_event, "The model")
    elif content := context.writer.history.read_previous_model_bytes(context.event.model_digest):
        return content
    else:
        context.report_skip(f"Only the last {RETENTION.model_count} replaced models are kept.", "The model")
    return None
