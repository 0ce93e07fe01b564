"""Assembles the FastAPI application from the operation routes, probes, console, documentation and middleware."""

from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, closing, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import TypedDict

from fastapi import FastAPI, Request, Response, params
from fastapi.responses import FileResponse, HTMLResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.routing import Route

from zerobit.errors import InvalidInput, ZerobitError
from zerobit_service.api import routes
from zerobit_service.api.access import API_KEY_SCOPE_KEY, AccessPolicy, require_permission
from zerobit_service.api.dispatcher import RequestDispatcher, make_json_response
from zerobit_service.api.middleware import RequestMiddleware, get_route_path, make_error_response
from zerobit_service.api.monitoring import ServiceMetrics
from zerobit_service.api.openapi import add_documentation, describe_error_responses
from zerobit_service.api.workspace_dispatcher import WorkspaceDispatcher
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.catalog.facade import Catalog, get_engine
from zerobit_service.contract.operations import ROUTED_REQUEST_TYPES
from zerobit_service.contract.request import Permission
from zerobit_service.contract.workspace import WORKSPACE_REQUEST_TYPES
from zerobit_service.errors import HTTP_STATUS_BY_ERROR, NotFound, Unavailable
from zerobit_service.settings import Settings
from zerobit_service.workspace.facade import Workspace, get_manager
from zerobit_service.workspace.handle import CatalogHandle
from zerobit_service.workspace.manager import CatalogManager

CONSOLE_DIRECTORY = Path(__file__).parent.parent / "console"
CONSOLE_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' blob: data:; frame-ancestors 'none'",
    "cache-control": "no-cache",
}


class HealthResponse(TypedDict):
    status: str


def get_service_core(catalog: Catalog | Workspace) -> CatalogEngine | CatalogManager:
    return get_manager(catalog) if isinstance(catalog, Workspace) else get_engine(catalog)


def create_app(
    catalog: Catalog | Workspace,
    settings: Settings | None = None,
    *,
    dependencies: Sequence[params.Depends] = (),
    owns_catalog: bool = False,
) -> FastAPI:
    """Create the ASGI application that serves a `Catalog` or a `Workspace`. It can be mounted under any prefix.

    `settings` defaults to the `ZEROBIT_*` environment variables. `dependencies` run before every route. If
    `owns_catalog` is true, the application closes `catalog` at shutdown.
    """
    settings = settings or Settings()
    core = get_service_core(catalog)
    is_workspace = isinstance(core, CatalogManager)
    keys = settings.load_api_keys()
    if not is_workspace and (limited_keys := [key.name for key in keys if key.catalogs is not None]):
        raise InvalidInput(f"The key {limited_keys[0]!r} is limited to catalogs, which needs a workspace.")
    dispatcher = RequestDispatcher(
        partial(CatalogHandle, core) if isinstance(core, CatalogManager) else lambda _: core, settings
    )
    metrics = ServiceMetrics(core)

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with closing(dispatcher), catalog if owns_catalog else nullcontext():
            yield

    app = FastAPI(
        title="zerobit",
        summary="Classify and retrieve classes that have no training examples.",
        version=version("zerobit"),
        lifespan=manage_lifespan,
        dependencies=dependencies,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        responses=describe_error_responses(),
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    request_types = list(ROUTED_REQUEST_TYPES)
    if isinstance(catalog, Workspace):
        request_types += WORKSPACE_REQUEST_TYPES
        workspace_dispatcher = WorkspaceDispatcher(catalog, dispatcher)
        routes.add_operation_routes(app, WORKSPACE_REQUEST_TYPES, workspace_dispatcher.handle_request)
    routes.add_operation_routes(app, ROUTED_REQUEST_TYPES, dispatcher.handle_request, has_catalog_prefix=is_workspace)
    _add_probes(app, core.check_ready, metrics)
    _add_console(app, is_workspace)
    get_model = core.get_current_model if isinstance(core, CatalogEngine) else None
    add_documentation(app, request_types, get_model, bool(keys))
    _add_error_handler(app)
    access_policy = AccessPolicy(keys, settings.allowed_host)
    app.add_middleware(RequestMiddleware, app, access_policy, metrics, settings, is_workspace)
    return app


def _add_probes(app: FastAPI, check_ready: Callable[[], None], metrics: ServiceMetrics) -> None:
    # `name` is the OpenAPI operation id.
    @app.get("/healthz", name="liveness", response_model=HealthResponse, tags=["probes"])
    @require_permission(Permission.PUBLIC)
    async def check_liveness() -> Response:
        """Return 200 while the process is running."""
        return make_json_response({"status": "ok"})

    @app.get("/readyz", name="readiness", response_model=HealthResponse, tags=["probes"])
    @require_permission(Permission.PUBLIC)
    def check_readiness() -> Response:
        """Return 503 while the database is unreachable, this replica lags behind it, or a shard is unavailable."""
        try:
            check_ready()
        except ZerobitError:  # the message may contain the database's address, and this route is public
            raise Unavailable("The database or a shard is unreachable, or this replica is not up to date.") from None
        return make_json_response({"status": "ready"})

    @app.get(
        "/metrics",
        name="prometheus_metrics",
        tags=["probes"],
        response_class=Response,
        responses={200: {"content": {"text/plain": {}}}},
    )
    @require_permission(Permission.READ)
    def get_metrics(request: Request) -> Response:
        """Return metrics in the Prometheus text format."""
        return Response(metrics.render_text(request.scope[API_KEY_SCOPE_KEY]), media_type=CONTENT_TYPE_LATEST)


def _add_console(app: FastAPI, is_workspace: bool) -> None:
    """Serve the console's static files. Its URLs are all relative, so it works under any prefix."""
    path_by_name = {
        path.relative_to(CONSOLE_DIRECTORY).as_posix(): path for path in CONSOLE_DIRECTORY.rglob("*") if path.is_file()
    }

    @app.get("/console/{name:path}", include_in_schema=False)
    @require_permission(Permission.PUBLIC)
    def get_console_file(name: str) -> Response:
        if name not in path_by_name:
            raise NotFound("The console has no such file.")
        return FileResponse(path_by_name[name], headers=CONSOLE_HEADERS)

    @app.get("/", include_in_schema=False)
    @require_permission(Permission.PUBLIC)
    def get_console_page() -> Response:
        page = path_by_name["index.html"].read_text(encoding="utf-8")
        return HTMLResponse(
            page.replace("<body", "<body data-workspace") if is_workspace else page, 200, CONSOLE_HEADERS
        )


def _add_error_handler(app: FastAPI) -> None:
    """Convert an HTTPException from the router or a dependency to the API's error format."""
    # Reversed, so that the first error type listed for a status supplies its code.
    code_by_status = {status: error_type.code for error_type, status in reversed(HTTP_STATUS_BY_ERROR.items())}

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> Response:
        if error.status_code != 405:
            hint = ". /docs lists the routes." if error.status_code == 404 else ""
            code = code_by_status.get(error.status_code, ZerobitError.code)
            return make_error_response(error.status_code, code, f"{error.detail}{hint}", dict(error.headers or {}))
        path = get_route_path(request.scope)
        path_routes = (route for route in app.routes if isinstance(route, Route) and route.path_regex.match(path))
        allowed_methods = ", ".join(sorted({method for route in path_routes for method in route.methods or ()}))
        return make_error_response(
            405, "method_not_allowed", f"This route takes {allowed_methods}.", {"allow": allowed_methods}
        )
