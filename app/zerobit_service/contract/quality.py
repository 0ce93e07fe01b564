"""Requests and responses for audits, measured accuracy and the acceptance policy."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, NotRequired, TypedDict

from pydantic import Field

from zerobit.evaluation.figures import CurvePoint, Estimate, LabelBudget
from zerobit_service.contract import limits
from zerobit_service.contract.items import ItemSummary
from zerobit_service.contract.request import JobRequest, OperationRequest, Permission, RouteSpec

TAG = "quality"


class AuditResponse(TypedDict):
    items: Annotated[list[ItemSummary], Field(description="In random order. Confirm them from the first on.")]


@dataclass
class Audit(JobRequest[AuditResponse]):
    """Draw a uniform random sample of the stored items, to be confirmed. Their labels are kept out of training.

    A later call extends the audit: it returns the drawn items that still lack a label, and then new ones. A drawn item
    that already has a label counts too, after the catalog has learnt again without it, which this call does.
    A key that may only label draws nothing: it gets the drawn items that lack a label.
    """

    operation_name = "audit"
    route = RouteSpec("POST", "/v1/audit", Permission.LABEL, TAG)
    size: Annotated[int, Field(ge=1, le=limits.MAX_AUDIT_ITEMS, description="The number of items to return.")] = 300
    _: KW_ONLY
    seed: Annotated[int, Field(ge=0, lt=2**63, description="Makes a new audit reproducible.")] | None = None


class DiscardAuditResponse(TypedDict):
    released: Annotated[int, Field(description="The number of confirmations that return to training.")]


@dataclass
class DiscardAudit(OperationRequest[DiscardAuditResponse]):
    """End the audit. Its labels are kept and return to training, and a policy accepts nothing until the next one."""

    operation_name = "discard_audit"
    route = RouteSpec("DELETE", "/v1/audit", Permission.WRITE, TAG)


class PolicyStatus(TypedDict):
    precision: Annotated[float | None, Field(description="The required precision; null without a policy.")]
    certified: Annotated[bool, Field(description="If false, no prediction is accepted.")]
    threshold: Annotated[float | None, Field(description="The lowest acceptance score that is accepted.")]
    coverage: Annotated[Estimate | None, Field(description="The share of the audited items that is accepted.")]
    sample_size: Annotated[int, Field(description="The number of audit labels that count.")]
    missing_labels: Annotated[
        int | None,
        Field(description="An estimate of the further audit labels that would certify it; null if none would."),
    ]
    message: str


@dataclass
class SetPolicy(OperationRequest[PolicyStatus]):
    """Require a precision. Predictions are then `accepted` by a threshold that the audit certifies at 90% confidence.

    The threshold is certified again whenever the classifier or the audit changes.
    """

    operation_name = "set_policy"
    route = RouteSpec("PUT", "/v1/policy", Permission.WRITE, TAG)
    precision: Annotated[
        float, Field(gt=0, lt=1, description="The share of accepted predictions that must be right, such as 0.95.")
    ]


@dataclass
class GetPolicy(OperationRequest[PolicyStatus]):
    """Return the required precision, and whether it is certified."""

    operation_name = "get_policy"
    route = RouteSpec("GET", "/v1/policy", Permission.READ, TAG)


@dataclass
class DeletePolicy(OperationRequest[PolicyStatus]):
    """Remove the policy. Predictions then have no `accepted` field."""

    operation_name = "delete_policy"
    route = RouteSpec("DELETE", "/v1/policy", Permission.WRITE, TAG)


class AuditSummary(TypedDict):
    drawn_at: Annotated[float, Field(description="Unix time in seconds.")]
    population: Annotated[int, Field(description="The number of items that the sample represents.")]
    size: Annotated[int, Field(description="The number of stored items that have been drawn.")]
    counted: Annotated[int, Field(description="The labels that the figures are measured on.")]
    skipped: Annotated[int, Field(description="Items without a usable label, before the last counted one.")]
    pending: Annotated[int, Field(description="Drawn items that await a label.")]


ClassQuality = TypedDict(
    "ClassQuality",
    {
        "class": str,
        "precision": Annotated[Estimate | None, Field(description="Null if no audited item is predicted as it.")],
        "recall": Annotated[Estimate | None, Field(description="Null if no audited item belongs to it.")],
        "count": Annotated[
            Estimate | None, Field(description="The items of the audit's population that belong to it.")
        ],
    },
)


class TrafficSummary(TypedDict):
    size: int
    accepted: Annotated[float | None, Field(description="The share that is accepted; null without a policy.")]
    novelty: Annotated[float, Field(description="The mean novelty.")]
    classes: Annotated[dict[str, float], Field(description="The share of each predicted class, the largest first.")]
    shifted: Annotated[
        list[str] | None,
        Field(description="Those of `classes`, `novelty` and `scores` that differ from the audit's; null if untested."),
    ]


class DriftReport(TypedDict):
    drifted: Annotated[
        bool | None, Field(description="True if the audit no longer represents the traffic; null with too little.")
    ]
    audit: TrafficSummary | None
    queries: Annotated[TrafficSummary | None, Field(description="The latest that this process has classified.")]
    items: Annotated[TrafficSummary | None, Field(description="The latest that were stored after the draw.")]


class QualityReport(TypedDict):
    accuracy: Annotated[
        Estimate | None, Field(description="Among the items that belong to a class; null without evidence.")
    ]
    exact_match: NotRequired[
        Annotated[Estimate | None, Field(description="Multi-label only: the share of items with exactly their labels.")]
    ]
    micro_f1: NotRequired[Annotated[Estimate | None, Field(description="Multi-label only: the F1 of all labels.")]]
    measured_on: Annotated[str, Field(description="What the figures were measured on, or why there are none.")]
    no_class: Annotated[Estimate | None, Field(description="The share of items that belong to no class.")]
    classes: list[ClassQuality]
    curve: Annotated[list[CurvePoint], Field(description="Precision against coverage.")]
    more_labels: list[LabelBudget]
    audit: AuditSummary | None
    policy: PolicyStatus
    drift: DriftReport
    notes: list[str]


@dataclass
class Quality(OperationRequest[QualityReport]):
    """Return the current classifier's accuracy, as the audit measures it. Intervals have 95% confidence."""

    operation_name = "quality"
    route = RouteSpec("GET", "/v1/quality", Permission.READ, TAG)
    classes: Annotated[bool, Field(description="Whether to list each class's figures.")] = True
