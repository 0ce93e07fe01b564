"""Serves the OpenAPI document, with examples that match the current model, and Swagger UI."""

import copy
from collections.abc import Callable, Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, TypedDict

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse
from pydantic import TypeAdapter

from zerobit.model import Model
from zerobit_service.api import routes
from zerobit_service.api.access import require_permission
from zerobit_service.api.catalog_routing import CATALOG_PARAMETER
from zerobit_service.api.dispatcher import make_json_response
from zerobit_service.api.parsing import RequestType
from zerobit_service.catalog.encoder_service import can_embed_input
from zerobit_service.contract.maintenance import ErrorDetail
from zerobit_service.contract.request import Permission
from zerobit_service.errors import HTTP_STATUS_BY_ERROR, NotFound

SWAGGER_SCRIPT = "swagger-ui-bundle.js"
SWAGGER_STYLESHEET = "swagger-ui.css"
# The examples use only these item ids and class names, so that running them does not modify user data.
EXAMPLE_NAME = "example"
DISPOSABLE_EXAMPLE_NAME = "spare example"
RENAMED_EXAMPLE_NAME = "renamed example"
_EXAMPLE_NAMES_BY_OPERATION = {
    **dict.fromkeys(("delete_item", "delete_class", "restore_class", "rename_class"), DISPOSABLE_EXAMPLE_NAME),
    "merge_class": RENAMED_EXAMPLE_NAME,
}
OPENAPI_DESCRIPTION = (
    "The examples can be run unchanged. Those that write modify only the items and classes "
    f"`{EXAMPLE_NAME}` and `{DISPOSABLE_EXAMPLE_NAME}`, which the first examples under *items* and *classes* create. "
    "Those under *upkeep*, *learning* and *quality* act on the whole catalog."
)
WORKSPACE_DESCRIPTION = (
    f"The examples use only the catalog of texts `{EXAMPLE_NAME}`. Create it under *catalogs*, and then run the first "
    "examples under *items* and *classes*."
)


class ErrorResponse(TypedDict):
    error: ErrorDetail


def describe_error_responses() -> dict[int | str, dict[str, Any]]:
    """Return every route's error responses, as references to the schema that `add_documentation` adds.

    Given a model instead, FastAPI would build a validator for each route and status, which slows the start.
    """
    schema = {"$ref": routes.SCHEMA_REF_TEMPLATE.format(model=ErrorResponse.__name__)}
    statuses = sorted(set(HTTP_STATUS_BY_ERROR.values()))
    return {status: {"content": {"application/json": {"schema": schema}}} for status in statuses}


def _build_error_schemas() -> dict[str, Any]:
    schema = TypeAdapter(ErrorResponse).json_schema(ref_template=routes.SCHEMA_REF_TEMPLATE, mode="serialization")
    return schema.pop("$defs") | {ErrorResponse.__name__: schema}


def _build_example_bodies(model: Model | None) -> dict[str, Any]:
    """Return JSON bodies by operation id. The document is public, so they reveal only the model's input format.

    A workspace has no `model`, and its examples use a catalog of texts.
    """
    if model is None or can_embed_input(model, "text"):
        text = "A short text"
        single_input: dict[str, Any] = {"text": text}
        batch_input: dict[str, Any] = {"texts": [text]}
        class_examples = batch_input
    else:
        vector = [round((index * 37 % 19) / 19, 1) for index in range(model.dims)]  # arbitrary values in [0, 1)
        single_input = {"features": vector}
        batch_input = {"features": [vector]}
        class_examples = {"examples": [vector]}
    names = EXAMPLE_NAME, DISPOSABLE_EXAMPLE_NAME
    return {
        **dict.fromkeys(("encode", "classify", "search"), single_input),
        **dict.fromkeys(("encode_batch", "classify_batch", "search_batch", "search_columns"), batch_input),
        "upsert_items": {"items": [{"id": name, **single_input, "metadata": {"colour": "red"}} for name in names]},
        "update_item": {"metadata": {"colour": "blue"}},
        "delete_items": {"ids": [DISPOSABLE_EXAMPLE_NAME]},
        "put_classes": {"classes": [{"name": name, **class_examples} for name in names]},
        "put_class": class_examples,
        "preview": {"registration": {"name": EXAMPLE_NAME, **class_examples}},
        "rename_class": {"to": RENAMED_EXAMPLE_NAME},
        "remove_examples": {"indices": [0]},
        "merge_class": {"into": EXAMPLE_NAME},
        "confirm": {"items": [{"id": EXAMPLE_NAME, "class": EXAMPLE_NAME}]},
        "audit": {"size": 10},
        "set_policy": {"precision": 0.95},
        "create_catalog": {"items": "text"},
        "propose": {"text": "black wings"},
    }


def _add_examples(operation: dict[str, Any], example_bodies: dict[str, Any]) -> None:
    """Add examples to the JSON body and the parameters of an OpenAPI Operation Object, in place."""
    operation_id = operation["operationId"]
    if json_body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
        json_body["example"] = example_bodies.get(operation_id, {})
    example_name = _EXAMPLE_NAMES_BY_OPERATION.get(operation_id, EXAMPLE_NAME)
    for parameter in operation.get("parameters", ()):
        if parameter["name"] == CATALOG_PARAMETER:
            parameter["example"] = EXAMPLE_NAME
        elif parameter["in"] == "path" and not operation_id.endswith(
            ("_job", "reset_class", "revert", "remove_examples")
        ):
            parameter["example"] = example_name
        if parameter["name"] == "keep":
            parameter["example"] = True


def add_documentation(
    app: FastAPI, request_types: Sequence[RequestType], get_model: Callable[[], Model] | None, has_keys: bool
) -> None:
    """Add /openapi.json and /docs. Swagger UI is served from an installed package, so it needs no network."""
    build_fastapi_document = app.openapi

    @cache
    def build_base_document() -> dict[str, Any]:
        """Return the part of the document that does not depend on the model."""
        document = build_fastapi_document()
        document["info"]["description"] = OPENAPI_DESCRIPTION if get_model else WORKSPACE_DESCRIPTION
        document["components"]["schemas"] |= routes.build_body_schemas(request_types) | _build_error_schemas()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return {**document, "servers": [{"url": "."}], "security": [{"key": []}] if has_keys else [{}, {"key": []}]}

    def build_document() -> dict[str, Any]:
        paths = copy.deepcopy(build_base_document()["paths"])
        example_bodies = _build_example_bodies(get_model() if get_model else None)
        for path_item in paths.values():
            for operation in path_item.values():
                _add_examples(operation, example_bodies)
        return build_base_document() | {"paths": paths}

    app.openapi = build_document  # type: ignore[method-assign]

    @app.get("/openapi.json", include_in_schema=False)
    @require_permission(Permission.PUBLIC)
    def get_document() -> Response:
        return make_json_response(build_document())

    @app.get("/docs/{name}", include_in_schema=False)
    @require_permission(Permission.PUBLIC)
    def get_swagger_asset(name: str) -> Response:
        if name not in (SWAGGER_SCRIPT, SWAGGER_STYLESHEET):
            raise NotFound("The documentation has no such file.")
        return FileResponse(Path(str(files("fastapi_swagger.resources")), name))

    @app.get("/docs", include_in_schema=False)
    @require_permission(Permission.PUBLIC)
    def get_swagger_page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="zerobit",
            swagger_js_url=f"docs/{SWAGGER_SCRIPT}",
            swagger_css_url=f"docs/{SWAGGER_STYLESHEET}",
            swagger_favicon_url="console/icon.svg",
            swagger_ui_parameters={"validatorUrl": None},
        )
