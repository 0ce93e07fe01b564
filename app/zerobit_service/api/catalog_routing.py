"""Finds the catalog that a request to a workspace refers to, and checks that the request's key may use it."""

import re
from typing import NamedTuple

from starlette.types import Scope

from zerobit_service.api_keys import ApiKey
from zerobit_service.contract.workspace import (
    CATALOGS_PATH,
    make_catalog_path,
    make_missing_catalog_error,
    validate_catalog_name,
)
from zerobit_service.errors import Forbidden, NotFound

CATALOG_PARAMETER = "catalog"  # in route templates, where `name` is a class's
CATALOG_SCOPE_KEY = "zerobit.catalog"  # the ASGI scope key of the name that was authorised
_CATALOG_PATH_PATTERN = re.compile(rf"{CATALOGS_PATH}/([^/]+)(/.*)?", re.DOTALL)


def make_route_template(path: str) -> str:
    """Return a workspace's route for `path`, a route of a single catalog."""
    return make_catalog_path(path, f"{{{CATALOG_PARAMETER}}}")


class CatalogTarget(NamedTuple):
    name: str | None  # None if the path has no name and there is no default catalog
    subpath: str | None  # such as `/v1/search`; None for the catalog itself
    is_default: bool  # whether the path has no name

    def authorize_key(self, key: ApiKey, method: str) -> None:
        """Raise unless `key` may use the catalog. The error never depends on whether the catalog exists."""
        if self.name is None or (self.is_default and not key.can_use_catalog(self.name)):
            raise NotFound(
                f"This service is a workspace, so a request must name its catalog: {CATALOGS_PATH}/NAME/... in the "
                "path, or with the 'catalog' option."
            )
        if not key.can_use_catalog(validate_catalog_name(self.name)):
            if method == "PUT" and self.subpath is None:
                raise Forbidden("This key may create only the catalogs that it is limited to.")
            raise make_missing_catalog_error(self.name)


def resolve_catalog_target(scope: Scope, path: str, default_catalog: str | None) -> CatalogTarget | None:
    """Return None if `path` is not a catalog's. For the default catalog, insert its name into the path in `scope`."""
    if match := _CATALOG_PATH_PATTERN.fullmatch(path):
        target = CatalogTarget(match[1], match[2] and f"/v1{match[2]}", is_default=False)
    elif path.startswith("/v1/") and path != CATALOGS_PATH:
        target = CatalogTarget(default_catalog, path, is_default=True)
        if default_catalog:
            scope["path"] = scope["path"].removesuffix(path) + make_catalog_path(path, default_catalog)
    else:
        return None
    scope[CATALOG_SCOPE_KEY] = target.name
    return target
