"""The state that the steps of one revert share, and the report that they fill."""

from typing import Any

from zerobit_service.catalog.encoder_service import EncoderService
from zerobit_service.catalog.history.later_changes import LaterChanges
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract import limits
from zerobit_service.contract.history import RevertResponse
from zerobit_service.store.history_tables import Change, ChangeKind, StoredEvent
from zerobit_service.store.writer import CatalogWriter


class RevertContext:
    """The revert of `event` in the transaction of `writer`, which started at `snapshot`."""

    def __init__(
        self, writer: CatalogWriter, snapshot: CatalogSnapshot, event: StoredEvent, encoder_service: EncoderService
    ) -> None:
        self.writer = writer
        self.snapshot = snapshot
        self.event = event
        self.encoder_service = encoder_service
        self.later_changes = LaterChanges(writer.history, event, writer.recorder.event_id)
        self.registry = snapshot.registry  # follows the classes that the revert changes
        self.skipped_class_names: set[str] = set()
        self.response = RevertResponse(event=None, reverted=0, skipped=[], skipped_count=0, erased=0)

    def read_changes(self, kind: ChangeKind) -> list[Change]:
        return self.writer.history.read_catalog_changes([kind], range(self.event.id, self.event.id + 1))

    def report_skip(self, cause: StoredEvent | str, subject: str, **identity: Any) -> None:
        """Report that `subject`, such as "The item", is left alone. `cause` is a later event, or a sentence."""
        self.response["skipped_count"] += 1
        if len(self.response["skipped"]) == limits.MAX_SKIPPED_CHANGES:
            return
        entry: Any = {**identity, "reason": cause, "event": None, "actor": None}
        if isinstance(cause, StoredEvent):
            verb = "was already reverted" if cause.reverted_id == self.event.id else "was changed later"
            reason = f"{subject} {verb} by event {cause.id} ({cause.operation})."
            entry |= {"reason": reason, "event": cause.id, "actor": cause.actor}
        self.response["skipped"].append(entry)

    def report_skipped_class(self, name: str, cause: StoredEvent | str) -> None:
        self.skipped_class_names.add(name)
        self.report_skip(cause, "The class", **{"class": name})

    def report_skipped_items(self, causes_by_key: dict[int, StoredEvent | str]) -> None:
        ids = self.writer.read_ids(sorted(causes_by_key)[: limits.MAX_SKIPPED_CHANGES])
        for key, cause in sorted(causes_by_key.items()):
            self.report_skip(cause, "The item", item=ids.get(key))
