"""Requests and responses for adaptation to the stored items, labelling, active learning and class discovery."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import Field, with_config

from zerobit.errors import InvalidInput
from zerobit_service.contract import fields, filters, limits
from zerobit_service.contract.classes import NeighborClass
from zerobit_service.contract.items import ConfirmedClasses, ItemSummary, check_batch_size, select_confirmation
from zerobit_service.contract.request import STRICT_CONFIG, JobRequest, OperationRequest, Permission, RouteSpec

TAG = "learning"


class LearningStatus(TypedDict):
    version: Annotated[int, Field(description="Increases each time an adaptation is stored or discarded.")]
    classes: Annotated[int, Field(description="The number of classes that have been fitted.")]
    up_to_date: bool


@dataclass
class Learn(JobRequest[LearningStatus]):
    """Fit the classifier to the stored items and their labels now. The next request sees the result.

    A catalog that started empty first refits its model, if it has reached the `refit_at_items` of `GET /v1/model`.
    """

    operation_name = "learn"
    route = RouteSpec("POST", "/v1/learn", Permission.WRITE, TAG)


@dataclass
class DiscardLearning(OperationRequest[LearningStatus]):
    """Discard the fitted classifier. Labels are kept, and still correct their classes' prototypes."""

    operation_name = "discard_learning"
    route = RouteSpec("DELETE", "/v1/learn", Permission.WRITE, TAG)


ItemLabels = TypedDict(
    "ItemLabels",
    {
        "class": fields.ClassName | None,
        "classes": NotRequired[ConfirmedClasses],
        "none": NotRequired[bool],
        "not": list[fields.ClassName],
    },
)
with_config(STRICT_CONFIG)(ItemLabels)
LabelUpdate = TypedDict(
    "LabelUpdate",
    {
        "id": fields.Id,
        "class": NotRequired[
            Annotated[fields.ClassName | None, Field(description="The confirmed class. Null removes it.")]
        ],
        "classes": NotRequired[ConfirmedClasses],
        "none": NotRequired[Annotated[bool, Field(description="Whether the item belongs to no registered class.")]],
        "not": NotRequired[
            Annotated[
                fields.ClassName | list[fields.ClassName] | None,
                Field(description="A name is added to the item's rejected classes. A list or null replaces them."),
            ]
        ],
        "if_version": NotRequired[fields.RequiredVersion | None],
        "if_labels": NotRequired[
            Annotated[ItemLabels, Field(description="Write only if the item has these labels, or else respond 409.")]
        ],
    },
)
with_config(STRICT_CONFIG)(LabelUpdate)


class ConfirmResponse(TypedDict):
    confirmed: int
    undo: Annotated[list[dict[str, Any]], Field(description="Send these as `items` to revert the request.")]
    versions: Annotated[list[int], Field(description="The new `version` of each entry's item.")]
    events: Annotated[list[int], Field(description="The request's event in the history, if a label changed.")]


@dataclass
class Confirm(OperationRequest[ConfirmResponse]):
    """Confirm or reject classes for stored items, atomically. Predictions are updated immediately.

    In a multi-label catalog, `classes` replaces the item's classes, and other items' predictions follow at `learn`.
    """

    operation_name = "confirm"
    route = RouteSpec("POST", "/v1/confirm", Permission.LABEL, TAG)
    items: Annotated[
        Sequence[Mapping[str, Any]],
        fields.make_list_schema(LabelUpdate),
        Field(
            description="Mappings with an item's `id` and any of `class`, `classes`, `none`, and rejections in `not`."
        ),
    ]

    def check_constraints(self) -> None:
        for item in self.items:
            confirmation, rejected = select_confirmation(item, item["id"]), item.get("not")
            if not item.keys() & {"class", "classes", "not", "none"}:
                raise InvalidInput(
                    f'Item {item["id"]!r:.60}: give its "class" or "classes", one that it is "not", or "none": true.'
                )
            for name in [confirmation] if isinstance(confirmation, str) else confirmation or ():
                if item.get("none"):
                    raise InvalidInput(f"Item {item['id']!r:.60} cannot both be {name!r:.60} and be of no class.")
                if name in (rejected if isinstance(rejected, list) else [rejected]):
                    raise InvalidInput(f"Item {item['id']!r:.60} cannot both be and not be {name!r:.60}.")

    def check_size_limits(self, dims: int) -> None:
        check_batch_size(len(self.items))


class ReviewResponse(TypedDict):
    items: list[ItemSummary]


@dataclass
class Review(filters.FilterOptions, OperationRequest[ReviewResponse]):
    """List the items whose labels would improve predictions most, in descending order of priority.

    They are leased to the API key's name and `reviewer` for five minutes, so that concurrent reviewers get others.
    """

    operation_name = "review"
    route = RouteSpec("GET", "/v1/review", Permission.READ, TAG)
    limit: Annotated[int, Field(ge=1, le=limits.MAX_REVIEW_RESULTS, description="The maximum number of items.")] = 20
    _: KW_ONLY
    class_name: Annotated[fields.ClassName, Field(description="Only list candidates for this class.")] | None = None
    reviewer: (
        Annotated[fields.Id, Field(description="Any name that tells apart reviewers who share a key or have none.")]
        | None
    ) = None

    def check_constraints(self) -> None:
        self.validate_filter()


LabelIssueSummary = TypedDict(
    "LabelIssueSummary",
    {
        "id": str,
        "class": Annotated[str | None, Field(description="The confirmed class that is in doubt, or null for none.")],
        "suggested": Annotated[str | None, Field(description="The out-of-fold prediction, or null for no class.")],
        "classes": NotRequired[ConfirmedClasses],
        "score": Annotated[float, Field(description="The probability of `suggested`, less that of `class`.")],
        "text": NotRequired[str],
    },
)


class LabelIssuesResponse(TypedDict):
    items: list[LabelIssueSummary]


@dataclass
class LabelIssues(OperationRequest[LabelIssuesResponse]):
    """List the confirmations that the other labels contradict, the most probable error first. It needs 20 labels.

    In a multi-label catalog, an issue has either a `class` to remove or a `suggested` one to add.
    """

    operation_name = "label_issues"
    route = RouteSpec("GET", "/v1/label-issues", Permission.READ, TAG)
    limit: Annotated[int, Field(ge=1, le=limits.MAX_REVIEW_RESULTS, description="The maximum number of items.")] = 50


class DiscoveredClusterSummary(TypedDict):
    size: Annotated[int, Field(description="The item count; an estimate if the catalog exceeds the sample.")]
    ids: Annotated[list[str], Field(description="Item ids, the most representative first.")]
    nearest: list[NeighborClass]
    attributes: Annotated[dict[str, float], Field(description="Estimated attribute values, from 0 to 1.")]


class DiscoverResponse(TypedDict):
    groups: list[DiscoveredClusterSummary]


@dataclass
class Discover(filters.FilterOptions, OperationRequest[DiscoverResponse]):
    """List clusters of items that match no class, with the most likely new classes first."""

    operation_name = "discover"
    route = RouteSpec("POST", "/v1/discover", Permission.READ, TAG)
    limit: Annotated[int, Field(ge=1, le=limits.MAX_REVIEW_RESULTS, description="The maximum number of groups.")] = 20

    def check_constraints(self) -> None:
        self.validate_filter()
