"""The base of all requests.

An operation is a dataclass of its options. Its Python method, REST route and validation are derived from that class.
"""

import inspect
import re
from collections.abc import Callable, Coroutine
from dataclasses import MISSING, dataclass, fields
from enum import Enum
from functools import cache
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self, cast, overload

from pydantic import BaseModel, ConfigDict, Field, RootModel, ValidationError, create_model

from zerobit.common.progress import StageProgressCallback
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.contract.values import require_exactly_one

STRICT_CONFIG = ConfigDict(extra="forbid", cache_strings=False)
FILE_MEDIA_TYPE = "application/octet-stream"
REST_FIELD_ALIASES = {"class_name": "class"}
# Pydantic inserts these into an error's location to identify the member of a union.
_UNION_MEMBER_PREFIXES = ("list[", "dict[", "function-", "json-or-python")

# All options, by Python name; the path parameters; or the options in the body or query string, by REST name.
FieldSubset = Literal["all", "path", "payload"]


class Permission(Enum):
    """What a route requires. LABEL is a write that only states labels; WRITE is any other."""

    PUBLIC, READ, LABEL, WRITE = range(4)


PERMISSION_BY_ROLE = {"read": Permission.READ, "label": Permission.LABEL, "administer": Permission.WRITE}


class RouteSpec(NamedTuple):
    method: str
    path: str
    permission: Permission
    tag: str  # the OpenAPI tag
    body: str | None = None  # FILE_MEDIA_TYPE, or the name of the field that is the whole body; None for all options
    response_media_type: str | None = None  # None for JSON

    @property
    def path_fields(self) -> list[str]:
        return re.findall(r"\{(\w+)", self.path)

    @property
    def has_json_body(self) -> bool:
        """Whether the options are in a JSON body. Otherwise they are in the query string."""
        return self.method not in ("GET", "DELETE") and self.body != FILE_MEDIA_TYPE


@dataclass
class OperationRequest[Response]:
    """The options of one operation. A subclass's docstring and field descriptions are its user documentation."""

    operation_name: ClassVar[str]  # the OpenAPI operation id and the job kind
    route: ClassVar[RouteSpec]
    exclusive_fields: ClassVar[tuple[str, ...]] = ()  # exactly one of these must be set
    local_fields: ClassVar[tuple[str, ...]] = ()  # excluded from the pydantic schema and from the REST options
    __pydantic_config__ = STRICT_CONFIG

    @classmethod
    def is_write(cls) -> bool:
        return cls.route.permission in (Permission.LABEL, Permission.WRITE)

    @classmethod
    def get_event_name(cls) -> str:
        """Return the `operation` of the events that the request causes."""
        return cls.operation_name

    def check_constraints(self) -> None:
        """Raise InvalidInput for errors that do not depend on the catalog's content. Runs after field validation."""
        if self.exclusive_fields:
            require_exactly_one(
                **{REST_FIELD_ALIASES.get(name, name): getattr(self, name) for name in self.exclusive_fields}
            )

    def check_size_limits(self, dims: int) -> None:
        """Raise TooLarge if the request exceeds the limits of one HTTP request. `dims` is the feature length."""

    def validate_options(self, get_model: Callable[[], Model] | None = None) -> Self:
        """Validate and convert, in place, options that come from Python.

        `get_model` is called only for an option that cannot be interpreted without the model.
        """
        field_values = vars(self)
        try:
            options = {name: value for name, value in field_values.items() if name not in self.local_fields}
            validated = get_request_schema(type(self), "all").model_validate(options, context=get_model)
        except ValidationError as error:
            raise convert_validation_error(error) from None
        field_values.update(vars(validated))
        self.check_constraints()
        return self

    def to_rest_options(self) -> dict[str, Any]:
        """Return the options that a client sends in the body or the query string, by REST name."""
        if self.route.body not in (None, FILE_MEDIA_TYPE):
            return getattr(self, str(self.route.body))
        excluded = (*self.local_fields, *self.route.path_fields)
        options = ((field.name, getattr(self, field.name)) for field in fields(self) if field.name not in excluded)
        return {REST_FIELD_ALIASES.get(name, name): value for name, value in options if value is not None}


@dataclass(kw_only=True)
class JobRequest[Response](OperationRequest[Response]):
    """A long-running operation, which runs as a job and calls `progress(stage, fraction)`."""

    local_fields: ClassVar[tuple[str, ...]] = ("progress",)
    progress: StageProgressCallback | None = None


def get_request_schema(request_type: Any, subset: FieldSubset) -> type[BaseModel]:
    """Return the cached pydantic model that validates `subset` of the fields of `request_type`."""
    return _build_request_schema(request_type, subset)


@cache
def _build_request_schema(request_type: Any, subset: FieldSubset) -> type[BaseModel]:
    path_fields = [] if subset == "all" else request_type.route.path_fields
    definitions: dict[str, Any] = {
        field.name: (
            field.type,
            Field(
                ... if field.default is MISSING else field.default,
                alias=None if subset == "all" else REST_FIELD_ALIASES.get(field.name),
            ),
        )
        for field in fields(request_type)
        if field.name not in request_type.local_fields and (field.name in path_fields) == (subset == "path")
    }
    schema_name = f"{request_type.__name__}Request"
    if subset == "payload" and request_type.route.body in definitions:
        body_type, _ = definitions[request_type.route.body]
        return create_model(schema_name, __base__=cast(Any, RootModel)[body_type])
    return create_model(schema_name, __config__=STRICT_CONFIG, **definitions)


def convert_validation_error(error: ValidationError) -> InvalidInput:
    """Return an InvalidInput that names the location of the most deeply nested error.

    The message never includes the input, which may be large or invalid JSON.
    """
    detail = max(error.errors(include_input=False, include_url=False), key=lambda entry: len(entry["loc"]))
    keys = [key for key in detail["loc"] if isinstance(key, int) or not key.startswith(_UNION_MEMBER_PREFIXES)]
    location = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in keys).lstrip(".")
    if detail["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return InvalidInput(f"Unknown field {location!r}. /docs lists the fields of each request.")
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, InvalidInput):
        return InvalidInput(f"{location}: {cause}" if len(keys) > 1 else str(cause))
    return InvalidInput(f"{location or 'The body'}: {detail['msg'].removeprefix('Value error, ')}.")


class AsyncMarker:
    """Marks a class whose operation methods return coroutines."""


class OperationDescriptor[**Options, Response](Protocol):
    """The static type of an operation method: asynchronous on an AsyncMarker, and blocking otherwise."""

    @overload
    def __get__(self, instance: AsyncMarker, owner: type) -> Callable[Options, Coroutine[Any, Any, Response]]: ...
    @overload
    def __get__(self, instance: object, owner: type) -> Callable[Options, Response]: ...


def make_operation_method[**Options, Response](
    request_type: Callable[Options, OperationRequest[Response]],
) -> OperationDescriptor[Options, Response]:
    """Return a method that builds, validates and executes a `request_type`, with its signature and docstring."""

    def call_operation(self: Any, /, *args: Options.args, **options: Options.kwargs) -> Response:
        return self._execute_request(request_type(*args, **options).validate_options(self._get_current_model))

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(request_type).parameters.values()
    ]
    method = cast(Any, call_operation)
    method.__signature__ = inspect.Signature([self_parameter, *parameters])
    method.__doc__ = request_type.__doc__
    method.__name__ = method.__qualname__ = cast(Any, request_type).operation_name
    method.request_type = request_type
    return method


type RequestHandler[Response] = Callable[[Any, Any], Response]


def handles[Response](
    request_type: type[OperationRequest[Response]],
) -> Callable[[RequestHandler[Response]], RequestHandler[Response]]:
    """Mark a method as the handler of `request_type`. mypy checks its return type against the response type."""

    def mark_handler(handler: RequestHandler[Response]) -> RequestHandler[Response]:
        cast(Any, handler).request_type = request_type
        return handler

    return mark_handler
