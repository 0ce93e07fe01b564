"""Adds a FastAPI route for each operation of the contract, with its OpenAPI parameters and schemas."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, get_args

from fastapi import FastAPI, Request, Response
from pydantic.json_schema import models_json_schema

from zerobit_service.api import idempotency
from zerobit_service.api.access import require_permission
from zerobit_service.api.catalog_routing import CATALOG_PARAMETER, make_route_template
from zerobit_service.api.dispatcher import can_run_in_background
from zerobit_service.api.parsing import JSON_QUERY_PARAMETERS, RequestType
from zerobit_service.contract.maintenance import JobStatus
from zerobit_service.contract.queries import BatchInputRequest, SingleInputRequest
from zerobit_service.contract.request import FILE_MEDIA_TYPE, FieldSubset, get_request_schema
from zerobit_service.contract.workspace import CATALOG_NAME_PATTERN, CreateCatalog, WorkspaceRequest

BINARY_CONTENT_SCHEMA = {"schema": {"type": "string", "format": "binary"}}
SCHEMA_REF_TEMPLATE = "#/components/schemas/{model}"
NPY_BODY_DESCRIPTION = " The body may also be an .npy matrix of features, with the other fields in the query string."
WAIT_PARAMETER_SCHEMA = {
    "type": "boolean",
    "default": True,
    "description": "If false, respond immediately with 202 and the job's status.",
}
CATALOG_OPENAPI_PARAMETER = {
    "name": CATALOG_PARAMETER,
    "in": "path",
    "required": True,
    "schema": {"type": "string", "pattern": f"^{CATALOG_NAME_PATTERN.pattern}$"},
}

type HttpHandler = Callable[[RequestType, Request], Awaitable[Response]]


def add_operation_routes(
    app: FastAPI, request_types: Iterable[RequestType], handler: HttpHandler, has_catalog_prefix: bool = False
) -> None:
    for request_type in request_types:
        route = request_type.route
        parameters = [CATALOG_OPENAPI_PARAMETER] * has_catalog_prefix + _describe_parameters(request_type)
        responses: dict[int | str, dict[str, Any]] = {}
        response_options: dict[str, Any]
        if route.response_media_type:
            responses[200] = {"content": {route.response_media_type: BINARY_CONTENT_SCHEMA}}
            response_options = {"response_model": None, "response_class": Response}
        else:
            response_options = {"response_model": _get_response_type(request_type)}
        if can_run_in_background(request_type):
            responses[202] = {"model": JobStatus}
        description = inspect.cleandoc(request_type.__doc__ or "")
        if issubclass(request_type, BatchInputRequest):
            description += NPY_BODY_DESCRIPTION
        app.add_api_route(
            make_route_template(route.path) if has_catalog_prefix else route.path,
            _make_endpoint(request_type, handler),
            methods=[route.method],
            name=request_type.operation_name,
            description=description,
            tags=[route.tag],
            responses=responses,
            openapi_extra={"parameters": parameters, **_describe_request_body(request_type)},
            **response_options,
        )


def _make_endpoint(request_type: RequestType, handler: HttpHandler) -> Any:
    is_query = issubclass(request_type, SingleInputRequest | BatchInputRequest)

    # The dispatcher reads the body, because FastAPI's parsing has no size limits and takes longer than a search.
    @require_permission(request_type.route.permission, is_direct=is_query)
    async def handle_request(request: Request) -> Response:
        return await handler(request_type, request)

    return handle_request


def _get_response_type(request_type: Any) -> Any:
    """Return the type argument of the generic base class of `request_type`."""
    return next(get_args(base)[0] for base in request_type.__orig_bases__ if get_args(base))


def _describe_parameters(request_type: RequestType) -> list[dict[str, Any]]:
    """Return the OpenAPI Parameter Objects for the path, the query string and the headers."""
    subset_by_location: dict[str, FieldSubset] = {"path": "path"}
    if not request_type.route.has_json_body:
        subset_by_location["query"] = "payload"
    parameters = []
    for location, subset in subset_by_location.items():
        for name, schema in get_request_schema(request_type, subset).model_json_schema()["properties"].items():
            parameter = {"name": name, "in": location, "required": location == "path"}
            if name in JSON_QUERY_PARAMETERS:
                parameter["content"] = {"application/json": {"schema": schema}}
            else:
                parameter["schema"] = schema
            parameters.append(parameter)
    if can_run_in_background(request_type):
        parameters.append({"name": "wait", "in": "query", "schema": WAIT_PARAMETER_SCHEMA})
    if request_type.is_write() and not issubclass(request_type, WorkspaceRequest):
        parameters.append(idempotency.IDEMPOTENCY_OPENAPI_PARAMETER)
    return parameters


def _describe_request_body(request_type: RequestType) -> dict[str, Any]:
    """Return the operation's `requestBody` entry, or an empty dict if it has no body."""
    route = request_type.route
    content: dict[str, Any] = {}
    if route.has_json_body:
        schema_name = get_request_schema(request_type, "payload").__name__
        content["application/json"] = {"schema": {"$ref": SCHEMA_REF_TEMPLATE.format(model=schema_name)}}
    if route.body == FILE_MEDIA_TYPE or request_type is CreateCatalog:
        content[FILE_MEDIA_TYPE] = BINARY_CONTENT_SCHEMA
    if issubclass(request_type, BatchInputRequest):
        content["application/x-npy"] = BINARY_CONTENT_SCHEMA
    return {"requestBody": {"required": True, "content": content}} if content else {}


def build_body_schemas(request_types: Iterable[RequestType]) -> dict[str, Any]:
    """Return the JSON schemas, by name, that the operations' `requestBody` entries reference."""
    body_models: list[Any] = [
        (get_request_schema(request_type, "payload"), "validation")
        for request_type in request_types
        if request_type.route.has_json_body
    ]
    _, schema = models_json_schema(body_models, ref_template=SCHEMA_REF_TEMPLATE)
    return schema["$defs"]
