"""Requests and responses that register, read, rename and delete classes."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, GetPydanticSchema

from zerobit.errors import InvalidInput
from zerobit_service.contract import fields, limits
from zerobit_service.contract.items import DeleteResponse, check_batch_size
from zerobit_service.contract.queries import SearchResponse
from zerobit_service.contract.request import OperationRequest, Permission, RouteSpec

TAG = "classes"
CLASS_ROUTE_PATH = "/v1/classes/{name:path}"

ReplaceDeletedFlag = Annotated[
    bool,
    Field(description="If a deleted class has this name, discard its labels and registration instead of failing."),
]
_BaseAttributes = Annotated[
    fields.Attributes,
    Field(description="An alternative to `like`: the `attributes` of a class as `get_class` returned them earlier."),
]
_ExampleFeatures = Annotated[
    fields.FeatureMatrix,
    Field(description="Example feature vectors. In JSON: a list of rows, or base64 of little-endian float32."),
]
_ExamplesSourceClass = Annotated[
    fields.ClassName, Field(description="A class whose examples are copied. It may be the class being replaced.")
]
NeighborClass = TypedDict("NeighborClass", {"class": str, "similarity": float})


class ClassSummary(TypedDict):
    name: str
    version: fields.Version
    seen: Annotated[bool, Field(description="Whether the model was trained on labelled items of this class.")]
    origin: Literal["model", "user"]
    examples: Annotated[int, Field(description="The number of registered examples.")]
    renames: NotRequired[Annotated[str, Field(description="The class's name in the model, if it has been renamed.")]]


class ClassDetails(ClassSummary):
    predicted_from: Annotated[
        list[Literal["training", "attributes", "text", "examples", "items"]],
        Field(description="The sources that determine the predictions of this class."),
    ]
    note: NotRequired[Annotated[str, Field(description="Present if the registration does not affect predictions.")]]
    text: str | None
    attributes: list[float | None]
    fractions: list[float | None]
    nearest: Annotated[list[NeighborClass], Field(description="The most similar other classes.")]


@dataclass
class PutClass(OperationRequest[ClassDetails]):
    """Register a class, or replace its whole registration. Predictions include it immediately.

    Describe it by attributes, a text, examples or a combination. With no option, `name` is used as its text.
    """

    operation_name = "put_class"
    route = RouteSpec("PUT", CLASS_ROUTE_PATH, Permission.WRITE, TAG)
    name: fields.ClassName
    attributes: fields.Attributes | None = None
    _: KW_ONLY
    like: fields.TemplateClassName | None = None
    base: _BaseAttributes | None = None
    text: Annotated[fields.Text, Field(description="A natural-language description of the class.")] | None = None
    examples: _ExampleFeatures | None = None
    images: Annotated[fields.ImageBytesList, Field(description="Image files to use as examples.")] | None = None
    texts: Annotated[fields.TextList, Field(description="Texts to use as examples.")] | None = None
    items: Annotated[fields.IdList, Field(description="The ids of stored items to use as examples.")] | None = None
    examples_from: _ExamplesSourceClass | None = None
    replace: ReplaceDeletedFlag = False
    keep_labels: Annotated[
        bool, Field(description="If a deleted class has this name, replace its registration and take over its labels.")
    ] = False
    if_version: fields.RequiredVersion | None = None


@dataclass
class Preview(OperationRequest[SearchResponse]):
    """Return the `k` items most likely to belong to a class if it had this registration. Nothing is stored."""

    operation_name = "preview"
    route = RouteSpec("POST", "/v1/preview", Permission.READ, TAG)
    registration: Annotated[
        Any,
        GetPydanticSchema(lambda _, handler: handler.generate_schema(PutClass)),
        Field(description="A mapping with the class's `name` and the options of `put_class`."),
    ]
    k: fields.TopK = 10


class PutClassesResponse(TypedDict):
    registered: int
    already_trained: NotRequired[
        Annotated[
            list[str], Field(description="Classes that the model was trained on. Their predictions are unchanged.")
        ]
    ]


@dataclass
class PutClasses(OperationRequest[PutClassesResponse]):
    """Register or replace several classes atomically."""

    operation_name = "put_classes"
    route = RouteSpec("POST", "/v1/classes", Permission.WRITE, TAG)
    classes: Annotated[
        Sequence[Any],
        fields.make_list_schema(PutClass),
        Field(description="One mapping per class, with its `name` and the options of `put_class`."),
    ]

    def check_constraints(self) -> None:
        if len({entry.name for entry in self.classes}) < len(self.classes):
            raise InvalidInput("A class name comes twice. Give each class once.")

    def check_size_limits(self, dims: int) -> None:
        check_batch_size(len(self.classes))


@dataclass
class GetClass(OperationRequest[ClassDetails]):
    """Return a class's description and the classes most similar to it."""

    operation_name = "get_class"
    route = RouteSpec("GET", CLASS_ROUTE_PATH, Permission.READ, TAG)
    name: fields.ClassName


class ExampleSummary(TypedDict):
    item: Annotated[str | None, Field(description="The id of a stored item with the same features, if one is found.")]
    text: str | None


class ListExamplesResponse(TypedDict):
    examples: list[ExampleSummary]
    version: fields.Version


@dataclass
class ListExamples(OperationRequest[ListExamplesResponse]):
    """List a class's registered examples, in the order that `remove_examples` refers to."""

    operation_name = "list_examples"
    route = RouteSpec("GET", "/v1/examples/{name:path}", Permission.READ, TAG)
    name: fields.ClassName


@dataclass
class RemoveExamples(OperationRequest[ClassDetails]):
    """Remove examples from a class's registration. The items and their labels are kept."""

    operation_name = "remove_examples"
    route = RouteSpec("POST", "/v1/examples/{name:path}/remove", Permission.WRITE, TAG)
    name: fields.ClassName
    indices: Annotated[
        list[Annotated[int, Field(ge=0, lt=limits.MAX_EXAMPLES_PER_CLASS)]],
        Field(min_length=1, description="Indices into the response of `list_examples`."),
    ]
    _: KW_ONLY
    if_version: fields.RequiredVersion | None = None


class ClassSummaryWithCounts(ClassSummary):
    predicted: Annotated[int, Field(description="The number of items predicted as this class.")]
    confirmed: Annotated[int, Field(description="The number of items confirmed as this class.")]
    items: Annotated[int, Field(description="Those, and the unconfirmed items predicted as it. See `$label`.")]


class ListClassesResponse(TypedDict):
    classes: list[ClassSummaryWithCounts]
    deleted: NotRequired[Annotated[list[str], Field(description="The deleted classes that can be restored.")]]


@dataclass
class ListClasses(OperationRequest[ListClassesResponse]):
    """List all classes, with their counts of predicted and confirmed items."""

    operation_name = "list_classes"
    route = RouteSpec("GET", "/v1/classes", Permission.READ, TAG)
    deleted: Annotated[bool, Field(description="Also list the deleted classes that can be restored.")] = False


@dataclass
class DeleteClass(OperationRequest[DeleteResponse]):
    """Delete a class, so that it is no longer predicted, even after a model swap.

    Items keep their labels for the class. The labels have no effect until the class is restored.
    """

    operation_name = "delete_class"
    route = RouteSpec("DELETE", CLASS_ROUTE_PATH, Permission.WRITE, TAG)
    name: fields.ClassName
    _: KW_ONLY
    keep: Annotated[bool, Field(description="Keep the registration and its examples for `restore_class`.")] = False
    if_version: fields.RequiredVersion | None = None


@dataclass
class RestoreClass(OperationRequest[ClassDetails]):
    """Restore a class that was deleted with `keep`, or a deleted class that the model defines."""

    operation_name = "restore_class"
    route = RouteSpec("POST", f"{CLASS_ROUTE_PATH}/restore", Permission.WRITE, TAG)
    name: fields.ClassName


@dataclass
class RenameClass(OperationRequest[ClassDetails]):
    """Rename a class. It keeps its training, examples, confirmations and adaptation to the stored items."""

    operation_name = "rename_class"
    route = RouteSpec("POST", f"{CLASS_ROUTE_PATH}/rename", Permission.WRITE, TAG)
    name: fields.ClassName
    to: Annotated[fields.ClassName, Field(description="The new name.")]
    _: KW_ONLY
    replace: ReplaceDeletedFlag = False
    if_version: fields.RequiredVersion | None = None

    def check_constraints(self) -> None:
        if self.to in (".", ".."):
            raise InvalidInput(f"A class cannot be renamed to {self.to!r}, which browsers remove from a URL.")


@dataclass
class MergeClass(OperationRequest[ClassDetails]):
    """Merge a class into another, which takes over its items, confirmations, rejections and examples."""

    operation_name = "merge_class"
    route = RouteSpec("POST", f"{CLASS_ROUTE_PATH}/merge", Permission.WRITE, TAG)
    name: fields.ClassName
    into: Annotated[fields.ClassName, Field(description="The class that remains.")]
    _: KW_ONLY
    if_version: fields.RequiredVersion | None = None

    def check_constraints(self) -> None:
        if self.name == self.into:
            raise InvalidInput(f"The class {self.name!r:.100} cannot be merged into itself.")


@dataclass
class ResetClass(OperationRequest[ClassDetails]):
    """Revert a replaced or deleted class to the model's definition, and remove its registration."""

    operation_name = "reset_class"
    route = RouteSpec("POST", f"{CLASS_ROUTE_PATH}/reset", Permission.WRITE, TAG)
    name: fields.ClassName
    _: KW_ONLY
    if_version: fields.RequiredVersion | None = None


class ProposeResponse(TypedDict):
    attributes: Annotated[
        dict[str, bool],
        Field(description="The matched attributes. Review them, then pass them to `put_class` or `search`."),
    ]
    unmatched: Annotated[list[str], Field(description="The words that matched no attribute.")]


@dataclass
class Propose(OperationRequest[ProposeResponse]):
    """Match a phrase to the model's attribute names. Nothing is stored."""

    operation_name = "propose"
    route = RouteSpec("POST", "/v1/propose", Permission.READ, TAG)
    text: Annotated[fields.Text, Field(description='An English phrase, such as "yellow head, black wings".')]
