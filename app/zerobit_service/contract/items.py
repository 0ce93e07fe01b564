"""Requests and responses that store, read, update and delete items."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, NotRequired, TypedDict

import numpy as np
import orjson
from pydantic import Field, with_config

from zerobit.common.arrays import as_features
from zerobit.errors import InvalidInput
from zerobit_service.contract import fields, filters, label_sets, limits, values
from zerobit_service.contract.request import STRICT_CONFIG, OperationRequest, Permission, RouteSpec
from zerobit_service.errors import ModelMismatch, TooLarge

TAG = "items"

# Maps each column of Upsert to the corresponding field of one UpsertEntry.
REST_FIELD_BY_COLUMN = {
    "ids": "id",
    "features": "features",
    "codes": "code",
    "images": "image",
    "texts": "text",
    "metadata": "metadata",
    "classes": "class",
    "thumbnails": "thumbnail",
    "if_versions": "if_version",
}

AcceptedFlag = Annotated[bool, Field(description="Whether the policy accepts the top class. Absent without a policy.")]
PredictedLabels = Annotated[
    list[str], Field(description="Only in a multi-label catalog: the classes that apply, the most probable first.")
]
ConfirmedClasses = Annotated[
    list[fields.ClassName] | None,
    Field(description="Only in a multi-label catalog: all the classes that apply, or null without a confirmation."),
]
ItemPrediction = TypedDict(
    "ItemPrediction",
    {
        "class": str,
        "probability": float,
        "novelty": float,
        "labels": NotRequired[PredictedLabels],
        "accepted": NotRequired[AcceptedFlag],
    },
)
ItemSummary = TypedDict(
    "ItemSummary",
    {
        "id": str,
        "class": Annotated[str | None, Field(description="The confirmed class, or null.")],
        "classes": NotRequired[ConfirmedClasses],
        "none": NotRequired[Annotated[bool, Field(description="True if the item is confirmed as of no class.")]],
        "not": NotRequired[Annotated[list[str], Field(description="The classes rejected for this item.")]],
        "metadata": dict[str, Any],
        "version": fields.Version,
        "text": NotRequired[str],
        "predicted": Annotated[ItemPrediction | None, Field(description="Null if the catalog has no classes.")],
    },
)


def check_batch_size(row_count: int, k: int = 1) -> None:
    """Raise TooLarge if `row_count` rows with `k` results each exceed the limits of one request."""
    if row_count > limits.compute_max_batch_rows(k):
        raise TooLarge(
            f"A batch may have {limits.MAX_BATCH_ROWS} rows and {limits.MAX_BATCH_RESULTS} results, "
            f"got {row_count} rows with k = {k}. Split it; the Python client does so automatically."
        )


ResetLabelsFlag = Annotated[bool, Field(description="Drop the labels of replaced items, unless the request sets them.")]


class UpsertResponse(TypedDict):
    upserted: int
    unreadable: NotRequired[Annotated[list[str], Field(description="Ids of the texts that the backbone cannot read.")]]


@dataclass
class Upsert(OperationRequest[UpsertResponse]):
    """Insert or replace items atomically. Each column has one entry per id.

    Each item needs exactly one of `features`, `codes`, `images` and `texts`; its entries in the other three are None.
    A replaced item keeps its confirmation and rejections, unless `classes` contradicts them or `reset` is true.
    """

    operation_name = "upsert"
    # check_constraints validates whole columns, which is much faster than pydantic's validation of each entry.
    local_fields = tuple(REST_FIELD_BY_COLUMN)
    ids: Annotated[Sequence[str], Field(description="Unique item ids. Integers and UUIDs are converted to text.")]
    features: Annotated[Any, Field(description="Feature vectors of shape `(rows, dims)`.")] = None
    _: KW_ONLY
    codes: Annotated[
        Sequence[values.CodeLike | None] | np.ndarray | None,
        Field(description="Binary codes, in hex or as uint8 of shape `(rows, bits / 8)`."),
    ] = None
    images: Annotated[Sequence[bytes | None] | None, Field(description="The contents of image files.")] = None
    texts: Annotated[Sequence[str | None] | None, Field(description="Texts, for a model trained on texts.")] = None
    metadata: Annotated[
        Sequence[Mapping[str, Any] | None] | None, Field(description="JSON-serialisable dicts, or a data frame.")
    ] = None
    classes: Annotated[
        Sequence[str | Sequence[str] | None] | None,
        Field(description="Confirmed classes: a name, or in a multi-label catalog a list. None sets no label."),
    ] = None
    thumbnails: Annotated[Sequence[bytes | None] | None, Field(description="JPEG files of up to 1 MiB.")] = None
    if_versions: Annotated[
        Sequence[int | None] | None, Field(description="The `version` that each item must have. 0 means absent.")
    ] = None
    model: fields.ModelDigest | None = None
    reset: ResetLabelsFlag = False

    @classmethod
    def is_write(cls) -> bool:
        return True

    def check_constraints(self) -> None:
        """Convert each column to a list, a matrix or None, and set the stored `confirmations` and `metadata_jsons`."""
        self.ids = ids = values.as_ids(values.as_positional_sequence(self.ids, "ids"))
        for name in list(REST_FIELD_BY_COLUMN)[1:]:
            if (column := getattr(self, name)) is not None:
                convert_column = values.as_records if name == "metadata" else values.as_positional_sequence
                column = convert_column(column, name)
                if len(column) != len(ids):
                    raise InvalidInput(f"Expected {name} as a list with one entry for each of the {len(ids)} ids.")
                setattr(self, name, column if any(entry is not None for entry in column) else None)
        self.confirmations = [None] * len(ids) if self.classes is None else label_sets.as_confirmations(self.classes)
        for version in self.if_versions or ():
            if version is not None and (type(version) is not int or version < 0):
                raise InvalidInput(f"Expected if_versions as non-negative integers or None, got {version!r:.40}.")
        if isinstance(self.features, np.ndarray):
            self.features = as_features(self.features)
        sources = [column for column in (self.features, self.codes, self.images, self.texts) if column is not None]
        if len(sources) != 1 or not isinstance(sources[0], np.ndarray):
            self._validate_rows()
        if self.thumbnails is not None:
            values.check_thumbnail_column(self.thumbnails, ids)
        self.metadata_jsons = values.serialize_metadata_column(self.metadata, ids)

    def _validate_rows(self) -> None:
        null_column: Any = [None] * len(self.ids)
        columns = self.features, self.codes, self.images, self.texts
        rows = zip(*(null_column if column is None else column for column in columns), strict=True)
        vectors = []
        for row_index, (features, code, image, text) in enumerate(rows):
            try:
                values.require_exactly_one(features=features, code=code, image=image, text=text)
                vectors.append(None if features is None else values.as_feature_vector(features))
                if code is not None:
                    values.as_hex(code)
                if image is not None:
                    values.as_image_bytes(image)
                if text is not None:
                    values.as_text(text)
            except InvalidInput as error:
                raise values.make_item_error(row_index, self.ids[row_index], error) from None
        lengths = {None if vector is None else len(vector) for vector in vectors}
        if self.features is not None:
            self.features = np.array(vectors) if len(lengths) == 1 else vectors

    def to_rest_items(self) -> list[dict[str, Any]]:
        """Return one dict per item, with the fields of UpsertEntry."""
        columns = {
            field: column for name, field in REST_FIELD_BY_COLUMN.items() if (column := getattr(self, name)) is not None
        }
        columns["metadata"] = map(orjson.Fragment, self.metadata_jsons)
        if self.classes is not None:
            confirmations = list(map(label_sets.format_confirmation, self.confirmations))
            columns["class"] = [confirmation["class"] for confirmation in confirmations]
            if any("classes" in confirmation for confirmation in confirmations):
                columns["classes"] = [confirmation.get("classes") for confirmation in confirmations]
        if self.codes is not None:
            columns["code"] = (None if code is None else values.as_hex(code) for code in self.codes)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


ItemChanges = TypedDict(
    "ItemChanges",
    {
        "class": fields.ClassName | None,
        "classes": ConfirmedClasses,
        "metadata": dict[str, Any] | None,
        "if_version": fields.RequiredVersion | None,
    },
    total=False,
)
with_config(STRICT_CONFIG)(ItemChanges)


def select_confirmation(entry: Mapping[str, Any], item_id: str) -> str | list[str] | None:
    """Return the `classes` of a request's `entry`, or else its `class`. Raises InvalidInput if it has both."""
    if entry.get("classes") is None:
        return entry.get("class")
    if entry.get("class") is not None:
        raise InvalidInput(f'Item {item_id!r:.60}: give either "class" or "classes".')
    return entry["classes"]


@with_config(STRICT_CONFIG)
class UpsertEntry(ItemChanges):
    """One item. Give exactly one of `features`, `code`, `image` and `text`. `class` or `classes` confirms it."""

    id: str
    features: NotRequired[fields.FeatureVector | None]
    code: NotRequired[fields.BinaryCode | None]
    image: NotRequired[fields.ImageBytes | None]
    text: NotRequired[fields.Text | None]
    model: NotRequired[fields.ModelDigest | None]
    thumbnail: NotRequired[
        Annotated[fields.ImageBytes, Field(description="Base64 of a JPEG file of up to 1 MiB.")] | None
    ]


@dataclass
class UpsertItems(OperationRequest[UpsertResponse]):
    """Insert or replace items atomically.

    A replaced item keeps its confirmation and rejections, unless the request contradicts them or `reset` is true.
    """

    operation_name = "upsert_items"
    route = RouteSpec("POST", "/v1/items", Permission.WRITE, TAG)
    items: Annotated[list[UpsertEntry], fields.FAIL_FAST]
    model: fields.ModelDigest | None = None
    reset: ResetLabelsFlag = False

    @classmethod
    def get_event_name(cls) -> str:
        return Upsert.operation_name

    def check_size_limits(self, dims: int) -> None:
        check_batch_size(len(self.items))

    def to_upsert(self) -> Upsert:
        """Transpose the entries into the columns of a validated Upsert."""
        digests = {item.get("model") or self.model for item in self.items if item.get("code") is not None} or {None}
        if len(digests) > 1:
            raise ModelMismatch("The codes of one batch must name the same model.")
        columns: dict[str, Any] = {
            name: [item.get(field) for item in self.items] for name, field in REST_FIELD_BY_COLUMN.items()
        }
        columns["classes"] = [select_confirmation(item, item["id"]) for item in self.items]
        return Upsert(**columns, model=digests.pop(), reset=self.reset).validate_options()


class UpdateItemResponse(TypedDict):
    updated: int


@dataclass
class UpdateItem(OperationRequest[UpdateItemResponse]):
    """Replace an item's confirmed `class` or `classes`, its `metadata` or both. Omitted fields are unchanged."""

    operation_name = "update_item"
    route = RouteSpec("PATCH", "/v1/items/{id:path}", Permission.LABEL, TAG, body="changes")
    id: fields.Id
    changes: Annotated[
        ItemChanges,
        Field(
            description="A mapping with any of `class`, `classes`, `metadata` and `if_version`. Null clears a field."
        ),
    ]

    def check_constraints(self) -> None:
        if not self.changes.keys() - {"if_version"}:
            raise InvalidInput("Give the item's new class, its new metadata, or both.")
        select_confirmation(self.changes, self.id)
        self.metadata_json = values.serialize_metadata(self.changes.get("metadata"), self.id)


class ListedItem(ItemSummary):
    code: str


class ItemDetails(ListedItem):
    model: str
    features: NotRequired[list[float] | None]


@dataclass
class GetItem(OperationRequest[ItemDetails]):
    """Return an item's labels, metadata, prediction and binary code."""

    operation_name = "get_item"
    route = RouteSpec("GET", "/v1/items/{id:path}", Permission.READ, TAG)
    id: fields.Id
    _: KW_ONLY
    features: Annotated[bool, Field(description="Include the stored feature vector.")] = False


@dataclass
class Thumbnail(OperationRequest[bytes]):
    """Return an item's JPEG thumbnail."""

    operation_name = "thumbnail"
    route = RouteSpec("GET", "/v1/thumbnails/{id:path}", Permission.READ, TAG, response_media_type="image/jpeg")
    id: fields.Id


class ListItemsResponse(TypedDict):
    items: list[ListedItem]
    next_cursor: str | None
    model: str
    total: NotRequired[Annotated[int, Field(description="With `count`: the number of matching items on all pages.")]]


@dataclass
class ListItems(filters.FilterOptions, OperationRequest[ListItemsResponse]):
    """List one page of items in insertion order. Pass its `next_cursor` as `cursor` until that is null."""

    operation_name = "list_items"
    route = RouteSpec("GET", "/v1/items", Permission.READ, TAG)
    limit: fields.PageSize = 100
    cursor: fields.Cursor | None = None
    _: KW_ONLY
    count: Annotated[bool, Field(description="Also count the matching items.")] = False

    def check_constraints(self) -> None:
        self.validate_filter()


EraseFlag = Annotated[
    bool,
    Field(description="Also remove them from the history, so that no revert restores them. Deleted ids qualify too."),
]


class DeleteResponse(TypedDict):
    deleted: int


@dataclass
class DeleteItem(OperationRequest[DeleteResponse]):
    """Delete one item by its id. Unless it is erased, `revert` can restore it until the next compaction."""

    operation_name = "delete_item"
    route = RouteSpec("DELETE", "/v1/items/{id:path}", Permission.WRITE, TAG)
    id: fields.Id
    _: KW_ONLY
    erase: EraseFlag = False
    if_version: fields.RequiredVersion | None = None


@dataclass
class DeleteItems(filters.FilterOptions, OperationRequest[DeleteResponse]):
    """Delete items by `ids` or by a non-empty `filter`. Give exactly one of the two.

    Unless they are erased, `revert` can restore them until the next compaction.
    """

    operation_name = "delete_items"
    route = RouteSpec("POST", "/v1/delete", Permission.WRITE, TAG)
    exclusive_fields = "ids", "filter"
    ids: Annotated[fields.IdList, Field(description="The ids to delete. Unknown ids are ignored.")] | None = None
    _: KW_ONLY
    erase: EraseFlag = False

    def check_constraints(self) -> None:
        super().check_constraints()
        self.parsed_filter = None if self.filter is None else filters.parse_filter(self.filter)

    def check_size_limits(self, dims: int) -> None:
        check_batch_size(len(self.ids or ()))
