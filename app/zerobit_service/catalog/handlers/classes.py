"""Handlers that register, preview and read classes."""

from collections.abc import Callable, Sequence
from typing import Any

from zerobit.errors import InvalidInput
from zerobit.model.phrases import match_attributes
from zerobit_service.catalog.auditing.leakage import mark_audited_examples
from zerobit_service.catalog.classes.deleted_classes import list_restorable_classes, release_class_name
from zerobit_service.catalog.classes.details import build_class_details, build_class_summary
from zerobit_service.catalog.classes.registration import build_class_row, embed_registrations
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.catalog.encoder_service import EncoderService, check_same_feature_source
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.queries.class_search import search_by_class
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.catalog.versions import check_class_version
from zerobit_service.contract import classes as contract
from zerobit_service.contract.queries import SearchResponse
from zerobit_service.contract.request import handles


class ClassHandlers:
    def __init__(self, synchronizer: IndexSynchronizer, encoder_service: EncoderService) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service

    @handles(contract.PutClass)
    def put_class(self, request: contract.PutClass) -> contract.ClassDetails:
        return self._register_classes([request], lambda registry: build_class_details(registry, request.name))

    @handles(contract.PutClasses)
    def put_classes(self, request: contract.PutClasses) -> contract.PutClassesResponse:
        def build_response(registry: ClassRegistry) -> contract.PutClassesResponse:
            response = contract.PutClassesResponse(registered=len(request.classes))
            if trained_names := [entry.name for entry in request.classes if registry.entries[entry.name].seen]:
                response["already_trained"] = trained_names
            return response

        return self._register_classes(request.classes, build_response)

    def _register_classes[Response](
        self, requests: Sequence[contract.PutClass], build_response: Callable[[ClassRegistry], Response]
    ) -> Response:
        """Store all `requests` in one transaction. `build_response` receives the resulting registry."""
        model = self._synchronizer.get_current_snapshot().model
        embedded_registrations = embed_registrations(self._encoder_service, model, requests)
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_same_feature_source(snapshot.model, model)
            registry = snapshot.registry
            for request in requests:
                check_class_version(registry, request.name, request.if_version)
            rows = [
                build_class_row(writer, registry, request, embedded)
                for request, embedded in zip(requests, embedded_registrations, strict=True)
            ]
            requests_by_name = {request.name: request for request in requests}
            for deleted_row in writer.read_classes([name for name in requests_by_name if name not in registry.entries]):
                if not requests_by_name[deleted_row.name].keep_labels:
                    release_class_name(writer, deleted_row, requests_by_name[deleted_row.name].replace)
            writer.put_classes(rows)
            mark_audited_examples(writer, rows)
            writer.delete_class_fits([row.name for row in rows if not registry.can_keep_fit(row)])
            return record_response(writer, build_response(registry.reload_classes(writer, list(requests_by_name))))

    @handles(contract.Preview)
    def preview_class(self, request: contract.Preview) -> SearchResponse:
        registration = request.registration
        model = self._synchronizer.get_current_snapshot().model
        (embedded,) = embed_registrations(self._encoder_service, model, [registration])
        with self._synchronizer.begin_read() as (reader, snapshot):
            check_same_feature_source(snapshot.model, model)
            registry = snapshot.registry
            draft = registry.build_draft(reader, build_class_row(reader, registry, registration, embedded))
        response = search_by_class(snapshot, registration.name, draft, request.k)
        if draft is not None and registration.name in registry.entries:
            response["replaces"] = registration.name
        return response

    @handles(contract.Propose)
    def propose_attributes(self, request: contract.Propose) -> contract.ProposeResponse:
        model = self._synchronizer.get_current_snapshot().model
        if not model.has_named_attributes:
            raise InvalidInput("This model has no named attributes to propose.")
        attributes, unmatched = match_attributes(model.attribute_names, request.text)
        return {"attributes": attributes, "unmatched": unmatched}

    @handles(contract.GetClass)
    def get_class(self, request: contract.GetClass) -> contract.ClassDetails:
        return build_class_details(self._synchronizer.get_current_snapshot().registry, request.name)

    @handles(contract.ListClasses)
    def list_classes(self, request: contract.ListClasses) -> contract.ListClassesResponse:
        snapshot = self._synchronizer.get_current_snapshot()
        registry = snapshot.registry
        summaries: list[Any] = [
            {
                **build_class_summary(registry, name),
                "predicted": predicted_count,
                "confirmed": confirmed_count,
                "items": item_count,
            }
            for name, predicted_count, confirmed_count, item_count in zip(
                registry.adapted_classes.names, *snapshot.view.count_items_by_class().tolist(), strict=True
            )
        ]
        if not request.deleted:
            return {"classes": summaries}
        with self._synchronizer.begin_read() as (reader, _):
            return {"classes": summaries, "deleted": list_restorable_classes(reader.read_classes(), registry)}
