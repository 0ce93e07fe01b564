"""Requests and responses for encoding, classification, search and duplicate detection."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, ClassVar, Literal, NotRequired, TypedDict

import numpy as np
from pydantic import Field

from zerobit.errors import InvalidInput
from zerobit_service.contract import fields, filters, limits
from zerobit_service.contract.hit_columns import HitColumns
from zerobit_service.contract.items import AcceptedFlag, ItemSummary, PredictedLabels, check_batch_size
from zerobit_service.contract.request import OperationRequest, Permission, RouteSpec
from zerobit_service.contract.values import require_exactly_one

TAG = "queries"

MAX_LIGHTWEIGHT_K = 200  # bounds how long a query may block the event loop; a heuristic


def _make_query_route(path: str) -> RouteSpec:
    return RouteSpec("POST", f"/v1/{path}", Permission.READ, TAG)


@dataclass
class SingleInputRequest[Response](OperationRequest[Response]):
    """A request with one input that the model embeds."""

    features: fields.FeatureVector | None = None
    _: KW_ONLY
    image: fields.ImageBytes | None = None
    text: fields.Text | None = None

    def get_input_column(self) -> tuple[str, Any]:
        """Return the input as a batch of one row: the name of the batch field, and its value."""
        if self.features is not None:
            return "features", np.asarray(self.features)[None]
        return next(
            (f"{name}s", [value]) for name in self.exclusive_fields if (value := getattr(self, name)) is not None
        )

    def is_lightweight(self) -> bool:
        """Whether the request has few results and needs no database read, backbone call or filter column load."""
        options = vars(self)
        is_expensive = (
            any(options.get(name) for name in ("filter", "explain", "shortlist"))
            or options.get("k", 0) > MAX_LIGHTWEIGHT_K
        )
        return not is_expensive and (self.features is not None or options.get("code") is not None)


@dataclass(kw_only=True)
class SingleQueryRequest[Response](SingleInputRequest[Response]):
    """A request with one query, which may also be a binary code or a stored item."""

    exclusive_fields: ClassVar[tuple[str, ...]] = "features", "code", "item", "image", "text"
    code: fields.BinaryCode | None = None
    item: Annotated[fields.Id, Field(description="The id of a stored item to use as the query.")] | None = None
    model: fields.ModelDigest | None = None


@dataclass
class BatchInputRequest[Response](OperationRequest[Response]):
    """A request with a batch of inputs. The response has one entry per row in `results`."""

    exclusive_fields: ClassVar[tuple[str, ...]] = "features", "images", "texts"
    features: fields.FeatureMatrix | None = None
    _: KW_ONLY
    images: fields.ImageBytesList | None = None
    texts: fields.TextList | None = None

    def get_input_column(self) -> tuple[str, Any]:
        """Return the name and the value of the field that contains the rows."""
        return next((name, rows) for name in self.exclusive_fields if (rows := getattr(self, name)) is not None)

    def check_size_limits(self, dims: int) -> None:
        name, rows = self.get_input_column()
        is_flat = name == "features" and rows.ndim == 1  # decoded from base64
        check_batch_size(rows.size // dims if is_flat else len(rows), vars(self).get("k", 1))


@dataclass(kw_only=True)
class BatchQueryRequest[Response](BatchInputRequest[Response]):
    """A request with a batch of queries, which may also be binary codes or stored items."""

    exclusive_fields: ClassVar[tuple[str, ...]] = "features", "codes", "items", "images", "texts"
    codes: fields.BinaryCodeList | None = None
    items: Annotated[fields.IdList, Field(description="The ids of stored items to use as queries.")] | None = None
    model: fields.ModelDigest | None = None


class EncodeResponse(TypedDict):
    code: str
    model: str


class EncodeBatchResponse(TypedDict):
    results: list[EncodeResponse]
    model: str


@dataclass
class Encode(SingleInputRequest[EncodeResponse]):
    """Compute the binary code of one input. Give exactly one of `features`, `image` and `text`."""

    operation_name = "encode"
    route = _make_query_route("encode")
    exclusive_fields = "features", "image", "text"


@dataclass
class EncodeBatch(BatchInputRequest[EncodeBatchResponse]):
    """Compute the binary code of each input. Give exactly one of `features`, `images` and `texts`."""

    operation_name = "encode_batch"
    route = _make_query_route("encode/batch")


ClassPrediction = TypedDict("ClassPrediction", {"class": str, "probability": float, "seen": bool})


class AttributeContribution(TypedDict):
    attribute: str
    weight: float


class RunnerUpMargin(TypedDict):
    runner_up: str
    weight: Annotated[float, Field(description="The log-odds of the top class against the runner-up.")]


SimilarExample = TypedDict(
    "SimilarExample", {"example": str, "class": str, "similarity": float, "text": NotRequired[str]}
)
# A model with named attributes returns only AttributeContribution.
ExplanationEntry = AttributeContribution | SimilarExample | RunnerUpMargin


class ClassifyResponse(TypedDict):
    predictions: list[ClassPrediction]
    labels: NotRequired[PredictedLabels]
    novelty: Annotated[float, Field(description="From 0 to 1; high if the query resembles none of the classes.")]
    accepted: NotRequired[AcceptedFlag]
    warning: NotRequired[Annotated[str, Field(description="Present if the backbone cannot read the text.")]]
    explanation: NotRequired[list[ExplanationEntry]]


class ClassifyBatchResponse(TypedDict):
    results: list[ClassifyResponse]


@dataclass
class ClassifyOptions:
    k: fields.TopK = 5
    _: KW_ONLY
    among: Annotated[
        Literal["all", "seen", "unseen"],
        Field(description="The candidate classes: all, those that the model was trained on (`seen`), or the others."),
    ] = "all"
    classes: Annotated[fields.ClassNameList, Field(description="Restrict the candidates to these classes.")] | None = (
        None
    )
    explain: Annotated[
        bool | Literal["present"],
        Field(
            description="Add an `explanation` of the top class against the runner-up. "
            "With `present`, it lists only attributes that the top class has."
        ),
    ] = False


@dataclass
class Classify(ClassifyOptions, SingleQueryRequest[ClassifyResponse]):
    """Return the `k` most probable classes of a query.

    Give exactly one of `features`, `code`, `item`, `image` and `text`.
    """

    operation_name = "classify"
    route = _make_query_route("classify")


@dataclass
class ClassifyBatch(ClassifyOptions, BatchQueryRequest[ClassifyBatchResponse]):
    """Return the `k` most probable classes of each query.

    Give exactly one of `features`, `codes`, `items`, `images` and `texts`.
    """

    operation_name = "classify_batch"
    route = _make_query_route("classify/batch")


class SearchHit(ItemSummary):
    distance: Annotated[int, Field(description="The Hamming distance from the query's binary code.")]
    score: Annotated[
        float | None,
        Field(
            description="The cosine similarity, or scaled BM25 in a keyword search, plus 1 for each rare exact match "
            "of a text; or the probability in a class search. Null without reranking."
        ),
    ]


class SearchResponse(TypedDict):
    hits: list[SearchHit]
    replaces: NotRequired[Annotated[str, Field(description="The registered class that the description replaced.")]]
    attributes: NotRequired[Annotated[dict[str, bool], Field(description="The attributes matched in `text`.")]]


class SearchBatchResponse(TypedDict):
    results: list[SearchResponse]


@dataclass
class SearchOptions(filters.FilterOptions):
    k: fields.TopK = 10
    _: KW_ONLY
    rerank: Annotated[
        bool, Field(description="Rank the hits by `score`. If false, return the exact top `k` by Hamming distance.")
    ] = True
    shortlist: Annotated[fields.TopK, Field(description="Rerank only this many Hamming neighbours.")] | None = None
    max_distance: Annotated[int, Field(ge=0, le=512, description="The maximum Hamming distance, inclusive.")] | None = (
        None
    )
    mode: (
        Annotated[
            Literal["semantic", "keyword", "hybrid"],
            Field(
                description="How a text finds stored texts: by meaning, by shared words, or by meaning with rare exact "
                "matches first. The default is `hybrid` where it applies."
            ),
        ]
        | None
    ) = None

    def check_mode(self, is_text_query: bool) -> None:
        if self.mode in ("keyword", "hybrid") and not (is_text_query and self.rerank):
            raise InvalidInput(f"The mode {self.mode!r} needs a text as the whole query, and 'rerank' must be true.")
        if self.mode == "keyword" and self.shortlist is not None:
            raise InvalidInput("A keyword search ranks every item that has one of its words. Omit 'shortlist'.")


@dataclass(kw_only=True)
class Search(SearchOptions, SingleQueryRequest[SearchResponse]):
    """Return the `k` items most similar to a query, or most likely to belong to a class.

    For similar items, give exactly one of `features`, `code`, `item`, `image` and `text`. For a class, give its name,
    or a description (`attributes`, `like`, or `text` with a name), which is searched as if it were registered.
    """

    operation_name = "search"
    route = _make_query_route("search")
    class_name: (
        Annotated[
            fields.ClassName,
            Field(
                description="The class to search for. With a description, the class that it replaces in this search."
            ),
        ]
        | None
    ) = None
    attributes: fields.Attributes | None = None
    like: fields.TemplateClassName | None = None

    @property
    def is_draft(self) -> bool:
        """Whether the request describes a class that is not saved."""
        has_class_text = self.text is not None and self.class_name is not None
        return self.attributes is not None or self.like is not None or has_class_text

    def check_constraints(self) -> None:
        # A draft counts as one query, "attributes", even if it also sets `class_name` or `text`.
        class_queries = {
            "class": None if self.is_draft else self.class_name,
            "attributes": self.is_draft or None,
            "text": None if self.is_draft else self.text,
        }
        require_exactly_one(features=self.features, code=self.code, item=self.item, image=self.image, **class_queries)
        self.check_mode(class_queries["text"] is not None)
        self.validate_filter()


@dataclass
class _BatchSearchRequest[Response](SearchOptions, BatchQueryRequest[Response]):
    def check_constraints(self) -> None:
        super().check_constraints()
        self.check_mode(self.texts is not None)
        self.validate_filter()


@dataclass
class SearchBatch(_BatchSearchRequest[SearchBatchResponse]):
    """Return the `k` items most similar to each query.

    Give exactly one of `features`, `codes`, `items`, `images` and `texts`.
    """

    operation_name = "search_batch"
    route = _make_query_route("search/batch")


@dataclass
class SearchColumns(_BatchSearchRequest[HitColumns]):
    """Return the `ids` and `scores` of the hits of `search_batch`, as `(queries, k)` arrays.

    With `rerank` off, or for `codes`, it has `distances` instead of `scores`. It builds no dictionary for a hit.
    """

    operation_name = "search_columns"
    route = _make_query_route("search/columns")


class DuplicateGroup(TypedDict):
    size: int
    ids: list[str]


class DuplicatesResponse(TypedDict):
    groups: list[DuplicateGroup]
    total: Annotated[int, Field(description="The number of groups, including those beyond `limit`.")]


@dataclass
class Duplicates(filters.FilterOptions, OperationRequest[DuplicatesResponse]):
    """List groups of near duplicates, largest first.

    A group is a connected component of the graph that links texts with at least `min_overlap`, or codes within
    `max_distance`. Give at most one of them. A catalog of texts compares texts by default, and any other equal codes.
    """

    operation_name = "duplicates"
    route = _make_query_route("duplicates")
    max_distance: (
        Annotated[
            int, Field(ge=0, le=limits.MAX_DUPLICATE_DISTANCE, description="The maximum Hamming distance of a link.")
        ]
        | None
    ) = None
    _: KW_ONLY
    min_overlap: (
        Annotated[
            float,
            Field(
                ge=0.3,
                le=1,
                description="The minimum Jaccard similarity of two texts' pairs of adjacent words. The default is 0.6.",
            ),
        ]
        | None
    ) = None
    limit: fields.PageSize = 100

    def check_constraints(self) -> None:
        if self.max_distance is not None and self.min_overlap is not None:
            raise InvalidInput(
                "Give either 'max_distance', which compares codes, or 'min_overlap', which compares texts."
            )
        self.validate_filter()
