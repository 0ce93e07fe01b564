"""The handler that confirms and rejects items' classes."""

from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.label_writer import apply_label_updates
from zerobit_service.catalog.queries.formatting import format_labels
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.contract import learning as contract
from zerobit_service.contract.request import handles


class LabelHandlers:
    def __init__(self, synchronizer: IndexSynchronizer) -> None:
        self._synchronizer = synchronizer

    @handles(contract.Confirm)
    def confirm_labels(self, request: contract.Confirm) -> contract.ConfirmResponse:
        with self._synchronizer.begin_write() as (writer, snapshot):
            changes, event_id = apply_label_updates(writer, snapshot, request.items), writer.recorder.resolve_event_id()
            response = contract.ConfirmResponse(
                confirmed=len(request.items),
                undo=[
                    {"id": item_id, **format_labels(old), "if_labels": format_labels(new)}
                    for item_id, (old, new, _) in changes.items()
                ],
                versions=[changes[update["id"]].version for update in request.items],
                events=[] if event_id is None else [event_id],
            )
            return record_response(writer, response)
