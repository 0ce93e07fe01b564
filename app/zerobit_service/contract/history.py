"""Requests and responses that list and revert the events of a catalog's history."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field

from zerobit_service.contract import fields, limits
from zerobit_service.contract.request import JobRequest, OperationRequest, Permission, RouteSpec

TAG = "history"


class ValueChange(TypedDict):
    before: Any
    after: Any


class ItemChange(TypedDict):
    id: str
    before: Annotated[dict[str, Any] | None, Field(description="Its labels as `confirm` takes them; null if deleted.")]
    after: dict[str, Any] | None


class HistoryEvent(TypedDict):
    id: Annotated[int, Field(description="Later events have higher ids.")]
    time: Annotated[float, Field(description="Unix time in seconds.")]
    actor: Annotated[str | None, Field(description="The name of the API key; null without one.")]
    automatic: Annotated[bool, Field(description="Whether the catalog made the change by itself.")]
    operation: Annotated[str, Field(description="The operation's name, such as `confirm` or `merge_class`.")]
    reverts: Annotated[int | None, Field(description="The event that this one reverts.")]
    reverted_by: Annotated[int | None, Field(description="The latest event that reverts this one.")]
    labeled: NotRequired[Annotated[int, Field(description="The number of items whose labels changed.")]]
    deleted: NotRequired[int]
    restored: NotRequired[int]
    erased: NotRequired[int]
    items: Annotated[list[ItemChange], Field(description="The first 5 changed items, or the requested one.")]
    classes: NotRequired[Annotated[list[str], Field(description="The first 100 classes whose registration changed.")]]
    renamed: NotRequired[ValueChange]
    merged: NotRequired[Annotated[ValueChange, Field(description="The removed class, and the remaining one.")]]
    policy: NotRequired[Annotated[ValueChange, Field(description="The required precision.")]]
    model: NotRequired[Annotated[ValueChange, Field(description="The model's digest.")]]


class HistoryResponse(TypedDict):
    events: list[HistoryEvent]
    next_cursor: str | None


@dataclass
class History(OperationRequest[HistoryResponse]):
    """List the changes to labels, classes, the policy and the model, and the deletions of items, newest first."""

    operation_name = "history"
    route = RouteSpec("GET", "/v1/history", Permission.READ, TAG)
    limit: Annotated[int, Field(ge=1, le=limits.MAX_HISTORY_EVENTS, description="The maximum number of events.")] = 100
    _: KW_ONLY
    item: Annotated[fields.Id, Field(description="Only list the events of the item with this id.")] | None = None
    class_name: (
        Annotated[fields.ClassName, Field(description="Only list the events of this class and its labels.")] | None
    ) = None
    cursor: fields.Cursor | None = None


SkippedChange = TypedDict(
    "SkippedChange",
    {
        "item": NotRequired[str],
        "class": NotRequired[str],
        "reason": str,
        "event": Annotated[int | None, Field(description="The later event that changed it, if that is the reason.")],
        "actor": Annotated[str | None, Field(description="That event's actor.")],
    },
)


class RevertResponse(TypedDict):
    event: Annotated[int | None, Field(description="The revert's own event; null if it changed nothing.")]
    reverted: Annotated[int, Field(description="The number of items, classes, policies and models that it changed.")]
    skipped: Annotated[list[SkippedChange], Field(description="The first 1,000 that it left alone.")]
    skipped_count: int
    erased: Annotated[int, Field(description="The number of the event's items that no longer exist in the history.")]


@dataclass
class Revert(JobRequest[RevertResponse]):
    """Undo an event, atomically. What a later event has changed is left alone, and reported.

    A key that may only label can revert only events that changed nothing but labels.
    """

    operation_name = "revert"
    route = RouteSpec("POST", "/v1/history/{id}/revert", Permission.LABEL, TAG)
    id: Annotated[fields.EventId, Field(description="The event's id.")]
    _: KW_ONLY
    map_attributes: Annotated[bool, Field(description="As for `swap_model`, if the event changed the model.")] = False
    drop: Annotated[bool, Field(description="As for `swap_model`, if the event changed the model.")] = False
