"""The ASGI middleware that applies authorisation, error formatting, metrics and logging to every request."""

import logging
import time
from typing import Any, cast

from fastapi import FastAPI, Request, Response
from fastapi.responses import RedirectResponse
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zerobit_service.api.access import API_KEY_SCOPE_KEY, AccessPolicy, get_required_permission
from zerobit_service.api.catalog_routing import make_route_template, resolve_catalog_target
from zerobit_service.api.dispatcher import make_json_response
from zerobit_service.api.monitoring import ServiceMetrics
from zerobit_service.contract.request import Permission
from zerobit_service.contract.workspace import CATALOGS_PATH
from zerobit_service.errors import HTTP_STATUS_BY_ERROR, NotFound, to_public_error
from zerobit_service.runtime.actor import use_actor
from zerobit_service.settings import Settings

ERROR_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}

log = logging.getLogger(__name__)


def make_error_response(status: int, code: str, message: str, headers: dict[str, str] | None = None) -> Response:
    utf8_message = message.encode(errors="backslashreplace").decode()  # JSON cannot encode lone surrogates
    return make_json_response(
        {"error": {"code": code, "message": utf8_message}}, status, headers or ERROR_HEADERS_BY_STATUS.get(status)
    )


def get_route_path(scope: Scope) -> str:
    """Return the request path without the prefix that the app is mounted or served under."""
    path = scope["path"]
    prefix = scope.get("root_path", "")
    return path.removeprefix(prefix) if f"{path}/".startswith(f"{prefix}/") else path


def _convert_error_to_response(error: Exception) -> Response:
    if public_error := to_public_error(error):
        return make_error_response(
            HTTP_STATUS_BY_ERROR.get(type(public_error), 422), public_error.code, str(public_error)
        )
    log.error("A request failed", exc_info=error)
    return make_error_response(500, "internal", "The server failed unexpectedly. Its log has the cause.")


class RequestMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        fastapi_app: FastAPI,
        access_policy: AccessPolicy,
        metrics: ServiceMetrics,
        settings: Settings,
        is_workspace: bool,
    ) -> None:
        """`app` is the next ASGI layer, and `fastapi_app` supplies the routes."""
        self.app = app
        self.access_policy = access_policy
        self.metrics = metrics
        self.settings = settings
        self.is_workspace = is_workspace
        self.routes = cast(list[Any], fastapi_app.routes)
        # Query routes without dependencies bypass FastAPI's router and inner middleware, to save their overhead.
        self.direct_routes: dict[str, Any] = {
            route.path: route
            for route in self.routes
            if getattr(getattr(route, "endpoint", None), "is_direct", False) and not route.dependant.dependencies
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start_time = time.perf_counter()
        method = scope["method"]
        status = 0  # until the response starts
        if self.settings.root_path and not scope.get("root_path"):
            scope["root_path"] = self.settings.root_path
        if not (path := get_route_path(scope)):  # the console's relative URLs need a trailing slash
            return await RedirectResponse(f"{scope['path']}/")(scope, receive, send)
        target = resolve_catalog_target(scope, path, self.settings.catalog) if self.is_workspace else None
        route_path = make_route_template(target.subpath) if target and target.subpath else path
        direct_route = self.direct_routes.get(route_path) if method == "POST" else None
        route = direct_route or next((route for route in self.routes if route.matches(scope)[0] is Match.FULL), None)
        permission = get_required_permission(route, method)
        key_name = catalog_name = None  # until they are authorised

        async def send_message(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-content-type-options", b"nosniff")]
            await send(message)

        try:
            key = scope[API_KEY_SCOPE_KEY] = self.access_policy.authorize_request(scope["headers"], permission)
            key_name = key.name
            if target:
                target.authorize_key(key, method)
                catalog_name = target.name
            elif route is None and not self.is_workspace and path.startswith(CATALOGS_PATH):
                raise NotFound("This service has a single catalog. Named catalogs need `zerobit serve --workspace`.")
            if "\n" in scope["path"]:  # the `$` in the router's patterns would match "a\n" as "a"
                raise NotFound("No id or name contains a line break.")
            with use_actor(key_name, key.permission):
                if direct_route:
                    response = await direct_route.endpoint(Request(scope, receive))
                    await response(scope, receive, send_message)
                else:
                    await self.app(scope, receive, send_message)
        except Exception as error:
            if status:
                raise
            await _convert_error_to_response(error)(scope, receive, send_message)
        finally:
            seconds = time.perf_counter() - start_time
            # Record the route template, because the path contains item ids and has unbounded cardinality.
            template = getattr(route, "path_format", "other")
            self.metrics.observe_request(method, template, status, seconds, catalog_name)
            if self.settings.access_log or permission in (Permission.LABEL, Permission.WRITE) or status >= 400:
                fields = {"method": method, "route": template, "status": status, "ms": round(seconds * 1e3, 2)}
                fields |= {field: name for field, name in (("catalog", catalog_name), ("actor", key_name)) if name}
                log.info("request", extra={"fields": fields})
