"""Requests and responses that list, create and delete the catalogs of a workspace, and the rules for their names."""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from pydantic import AfterValidator, Field

from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.contract.request import OperationRequest, Permission, RouteSpec, make_operation_method
from zerobit_service.errors import NotFound

TAG = "catalogs"
CATALOGS_PATH = "/v1/catalogs"
CATALOG_NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
MAX_FEATURE_DIMS = 16_384  # bounds the size of an initial model
MAX_BACKBONE_NAME_LENGTH = 1_024

ItemType = Literal["text", "image", "features"]


def validate_catalog_name(name: str) -> str:
    if not (isinstance(name, str) and CATALOG_NAME_PATTERN.fullmatch(name)):
        raise InvalidInput(
            "A catalog's name must be 1 to 64 ASCII letters, digits, '_', '.' or '-', and start with a letter or a "
            f"digit, got {name!r:.80}."
        )
    return name


def make_missing_catalog_error(name: str) -> NotFound:
    """The error for a catalog that does not exist, and equally for one that the request's key may not use."""
    return NotFound(f"There is no catalog named {name!r}.")


def make_catalog_path(path: str, name: str) -> str:
    """Return the workspace's path for `path`, a route of a single catalog such as `/v1/search`."""
    return f"{CATALOGS_PATH}/{name}{path.removeprefix('/v1')}"


CatalogName = Annotated[str, AfterValidator(validate_catalog_name)]


class CatalogSummary(TypedDict):
    name: str
    created: Annotated[float, Field(description="Unix time in seconds.")]
    loaded: Annotated[bool, Field(description="Whether the catalog is in this server's memory.")]


class CatalogDetails(CatalogSummary):
    items: Annotated[ItemType, Field(description="The type of its items.")]
    backbone: str | None
    dims: Annotated[int, Field(description="The length of a feature vector.")]
    multi_label: bool
    item_count: int
    class_count: int


class ListCatalogsResponse(TypedDict):
    catalogs: list[CatalogSummary]


class DeleteCatalogResponse(TypedDict):
    deleted: str


@dataclass
class WorkspaceRequest[Response](OperationRequest[Response]):
    """An operation on a workspace, as opposed to one of its catalogs."""


@dataclass
class ListCatalogs(WorkspaceRequest[ListCatalogsResponse]):
    """List the catalogs by name, without loading them. A key that is limited to some catalogs gets only those."""

    operation_name = "list_catalogs"
    route = RouteSpec("GET", CATALOGS_PATH, Permission.READ, TAG)


@dataclass
class CreateCatalog(WorkspaceRequest[CatalogDetails]):
    """Create a catalog for a type of `items`, or from a model file or a backup: `file` in Python, the body in REST.

    An existing catalog is never replaced. It is returned if it matches `items`, `backbone`, `dims` and `multi_label`,
    and is a conflict otherwise.
    """

    operation_name = "create_catalog"
    route = RouteSpec("PUT", f"{CATALOGS_PATH}/{{name}}", Permission.WRITE, TAG)
    local_fields = ("file",)
    name: CatalogName
    items: Annotated[ItemType | None, Field(description="The type of the items.")] = None
    _: KW_ONLY
    backbone: Annotated[
        str | None,
        Field(
            min_length=1,
            max_length=MAX_BACKBONE_NAME_LENGTH,
            description="For texts and images: a hub id, or a directory on the server.",
        ),
    ] = None
    dims: Annotated[
        int | None, Field(ge=2, le=MAX_FEATURE_DIMS, description="For features: the length of a vector.")
    ] = None
    multi_label: Annotated[bool, Field(description="Whether an item may have several classes.")] = False
    file: Model | str | Path | None = None

    def check_constraints(self) -> None:
        if self.file is not None:
            if self.items or self.backbone or self.dims or self.multi_label:
                raise InvalidInput("A model or a backup determines items, backbone, dims and multi_label. Omit them.")
            if not (isinstance(self.file, Model) or Path(self.file).is_file()):
                raise InvalidInput(f"There is no model file or backup {self.file}.")
        elif self.items is None:
            raise InvalidInput("Give the 'items' option as text, image or features, or else a model file or a backup.")
        elif (self.items == "features") != (self.dims is not None):
            raise InvalidInput("The 'dims' option is required for features, and does not apply to texts or images.")
        elif self.items == "features" and self.backbone:
            raise InvalidInput("The 'backbone' option applies only to texts and images.")


@dataclass
class GetCatalog(WorkspaceRequest[CatalogDetails]):
    """Return a catalog's type of items and its counts."""

    operation_name = "get_catalog"
    route = RouteSpec("GET", f"{CATALOGS_PATH}/{{name}}", Permission.READ, TAG)
    name: CatalogName


@dataclass
class DeleteCatalog(WorkspaceRequest[DeleteCatalogResponse]):
    """Delete a catalog permanently, with its model, items and history. Its requests and jobs are cancelled."""

    operation_name = "delete_catalog"
    route = RouteSpec("DELETE", f"{CATALOGS_PATH}/{{name}}", Permission.WRITE, TAG)
    name: CatalogName


WORKSPACE_REQUEST_TYPES = ListCatalogs, CreateCatalog, GetCatalog, DeleteCatalog


class WorkspaceMethods:
    """The methods that `Workspace`, `Client` and `AsyncClient` share."""

    list_catalogs = make_operation_method(ListCatalogs)
    create_catalog = make_operation_method(CreateCatalog)
    get_catalog = make_operation_method(GetCatalog)
    delete_catalog = make_operation_method(DeleteCatalog)
