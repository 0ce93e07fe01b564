"""The retrieval service: the in-process `Catalog`, its REST API, and clients with the same methods over HTTP."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zerobit_service.api.app import create_app
    from zerobit_service.catalog.facade import Catalog
    from zerobit_service.client import AsyncClient, Client
    from zerobit_service.workspace.facade import Workspace

__all__ = ["AsyncClient", "Catalog", "Client", "Workspace", "create_app"]

_MODULE_BY_EXPORT = {
    "AsyncClient": "client",
    "Catalog": "catalog.facade",
    "Client": "client",
    "Workspace": "workspace.facade",
    "create_app": "api.app",
}


def __getattr__(name: str) -> Any:
    """Import exports lazily, so that the CLI starts quickly and a client does not load Faiss."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)
