"""Runs the application under uvicorn, in one process or several."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI

from zerobit.common.directories import create_temporary_directory
from zerobit.errors import InvalidInput
from zerobit_service.api.app import create_app, get_service_core
from zerobit_service.api.connections import CONNECTION_TIMEOUTS, TimeoutHttpProtocol
from zerobit_service.api.monitoring import METRICS_DIRECTORY_ENV_VAR, configure_json_logging
from zerobit_service.catalog.facade import Catalog
from zerobit_service.runtime.gc_control import raise_gc_threshold
from zerobit_service.settings import Settings
from zerobit_service.workspace.facade import Workspace

UVICORN_OPTIONS: dict[str, Any] = {
    "log_config": None,
    "access_log": False,
    "server_header": False,
    "proxy_headers": False,
    "ws": "none",
    "timeout_keep_alive": 75,  # longer than clients' and proxies' idle timeouts, so that they close first
    "http": TimeoutHttpProtocol,
}
WORKER_SETTINGS_ENV_VAR = "ZEROBIT_WORKER_SETTINGS"
# A small request may wait this long for the GIL, several times, while another thread runs a batch. A heuristic.
GIL_SWITCH_INTERVAL_SECONDS = 0.0005

log = logging.getLogger(__name__)


def _configure_process() -> None:
    configure_json_logging()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_SECONDS)
    gc.freeze()  # a full collection over the libraries' objects would pause requests for tens of milliseconds
    raise_gc_threshold()


def _add_shutdown_deadline(app: FastAPI, catalog: Catalog | Workspace) -> FastAPI:
    """Make SIGINT and SIGTERM start a timer that cancels the catalog's requests after the grace period.

    Uvicorn's graceful-shutdown timeout would respond with 500 and leave the request's thread running.
    """
    inner_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        timer = threading.Timer(CONNECTION_TIMEOUTS.shutdown_grace_seconds, get_service_core(catalog).cancel_requests)
        timer.daemon = True
        for signal_number in (signal.SIGINT, signal.SIGTERM):  # uvicorn has installed its handlers by now
            signal.signal(
                signal_number, partial(_start_timer_and_forward_signal, timer, signal.getsignal(signal_number))
            )
        async with inner_lifespan(app):
            yield

    app.router.lifespan_context = manage_lifespan
    return app


def _start_timer_and_forward_signal(timer: threading.Timer, previous_handler: Any, *signal_args: Any) -> None:
    if timer.ident is None:  # not yet started
        timer.start()
    previous_handler(*signal_args)


def _open_listener(settings: Settings) -> tuple[socket.socket, str]:
    """Return the listening socket and its URL."""
    is_ipv6 = ":" in settings.host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    url_host = f"[{settings.host}]" if is_ipv6 else settings.host
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2_048)
    except OSError as error:
        raise InvalidInput(
            f"Cannot listen on {url_host}:{settings.port}: {error.strerror}. Choose another --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener, f"http://{url_host}:{listener.getsockname()[1]}"


def _describe_content(catalog: Catalog | Workspace) -> dict[str, Any]:
    if isinstance(catalog, Workspace):
        return {"catalogs": len(catalog.list_catalogs()["catalogs"])}
    model_info = catalog.info()
    return {"items": model_info["items"], "model": model_info["digest"]}


def run_server(catalog: Catalog | Workspace, settings: Settings, on_ready: Callable[[str], None] | None = None) -> None:
    """Serve until SIGINT or SIGTERM, then finish the requests in progress. `on_ready` receives the URL."""
    settings.validate_for_serving()
    app = _add_shutdown_deadline(create_app(catalog, settings), catalog)
    server = uvicorn.Server(uvicorn.Config(app, **UVICORN_OPTIONS))
    listener, url = _open_listener(settings)
    with listener:
        _configure_process()
        log.info("serving", extra={"fields": {"url": url, **_describe_content(catalog)}})
        if on_ready:
            on_ready(url)
        server.run([listener])


def run_server_workers(settings: Settings) -> None:
    """Run `settings.workers` processes on one port, each a replica of the same PostgreSQL catalog or workspace."""
    # Open the catalog first, so that an invalid setting fails once and not in every worker.
    local_settings = settings if settings.workspace else settings.model_copy(update={"ray_address": None})
    with local_settings.open_for_serving() as catalog:
        create_app(catalog, settings)
    os.environ[WORKER_SETTINGS_ENV_VAR] = settings.model_copy(update={"model": None}).model_dump_json()
    listener, url = _open_listener(settings)
    with listener, create_temporary_directory(None) as metrics_directory:
        os.environ[METRICS_DIRECTORY_ENV_VAR] = str(metrics_directory)
        configure_json_logging()
        log.info("serving", extra={"fields": {"url": url, "workers": settings.workers}})
        uvicorn.run(
            f"{__name__}:create_worker_app",
            factory=True,
            fd=listener.fileno(),
            workers=settings.workers,
            timeout_worker_healthcheck=60,
            **UVICORN_OPTIONS,
        )


def create_worker_app() -> FastAPI:
    """Create the application of one uvicorn worker, from the settings that `run_server_workers` exported."""
    settings = Settings.model_validate_json(os.environ[WORKER_SETTINGS_ENV_VAR])
    catalog = settings.open_for_serving()
    app = _add_shutdown_deadline(create_app(catalog, settings, owns_catalog=True), catalog)
    _configure_process()
    return app
