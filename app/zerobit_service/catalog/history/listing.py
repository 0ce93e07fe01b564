"""Formats a page of the history."""

from typing import Any

from zerobit_service.catalog.queries.formatting import format_labels
from zerobit_service.contract.history import History, HistoryResponse, ItemChange
from zerobit_service.store.history_tables import MAX_ID, Change, ChangeKind, parse_labels
from zerobit_service.store.reader import CatalogReader

LISTED_ITEM_COUNT = 5  # per event; documented


def list_events(reader: CatalogReader, request: History) -> HistoryResponse:
    history, keys = reader.history, None
    if request.item is not None:
        keys = [*reader.read_keys_by_id([request.item]).values(), *reader.deleted_items.find_keys([request.item])]
    events = history.list_events(int(request.cursor or MAX_ID), request.limit + 1, keys, request.class_name)
    next_cursor = str(events[request.limit - 1].id) if len(events) > request.limit else None
    events = events[: request.limit]
    if keys is None or not events:
        changes = [change for event in events for change in history.list_first_item_changes(event, LISTED_ITEM_COUNT)]
    else:
        changes = history.read_item_changes(keys, range(events[-1].id, events[0].id + 1))
    ids, revert_ids = reader.read_ids([change.key for change in changes]), history.find_reverts(e.id for e in events)
    items_by_event: dict[int, list[ItemChange]] = {}
    for change in changes:
        items_by_event.setdefault(change.event_id, []).append(_format_item_change(ids[change.key], change))
    formatted_events: list[Any] = [
        {
            "id": event.id,
            "time": event.time,
            "actor": event.actor,
            "automatic": event.is_automatic,
            "operation": event.operation,
            "reverts": event.reverted_id,
            "reverted_by": revert_ids.get(event.id),
            **event.summary,
            "items": items_by_event.get(event.id, []),
        }
        for event in events
    ]
    return {"events": formatted_events, "next_cursor": next_cursor}


def _format_item_change(item_id: str, change: Change) -> ItemChange:
    before, after = (format_labels(parse_labels(value)) for value in (change.old_value, change.new_value))
    return {
        "id": item_id,
        "before": None if change.kind == ChangeKind.RESTORATION else before,
        "after": None if change.kind == ChangeKind.DELETION else after,
    }
