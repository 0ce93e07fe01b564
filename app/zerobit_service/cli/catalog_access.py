"""Resolves a command's arguments to a catalog: in a directory, in PostgreSQL or behind a running service."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from zerobit.common.devices import get_device_setting
from zerobit.errors import InvalidInput
from zerobit_service.cli.options import DIRECTORY_HELP, CatalogOption, WorkspaceOption

if TYPE_CHECKING:
    from zerobit_service import Catalog, Client
    from zerobit_service.settings import Settings

_workspace_flags: ContextVar[dict[str, Any]] = ContextVar("workspace_flags")


def make_paths_argument(file_metavar: str, file_help: str) -> Any:
    """Declare `[DIRECTORY] FILE` as one variadic argument, because an optional argument cannot come first."""
    return typer.Argument(
        metavar=f"[DIRECTORY] {file_metavar}", help=f"{DIRECTORY_HELP} Then {file_help}", show_default=False
    )


def split_paths(paths: list[Path] | None, file_option: Path | None = None) -> tuple[Path | None, Path]:
    """Return the directory, or None, and the file of a `[DIRECTORY] FILE` argument. `file_option` replaces FILE."""
    all_paths = [*(paths or ()), *([file_option] if file_option else ())]
    if len(all_paths) not in (1, 2):
        raise typer.BadParameter(
            "Expected a directory and a file, or only the file with --url, --workspace or --database-url."
        )
    return all_paths[0] if len(all_paths) == 2 else None, all_paths[-1]


def add_catalog_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add `--catalog` and `--workspace` to the signature of `command`. `load_settings` reads them."""

    @functools.wraps(command)
    def run_command(catalog: str | None, workspace: Path | None, **arguments: Any) -> None:
        with _workspace_flags.set({"catalog": catalog, "workspace": workspace}):
            command(**arguments)

    new_parameters = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in (("catalog", CatalogOption), ("workspace", WorkspaceOption))
    ]
    parameters = [*inspect.signature(command).parameters.values(), *new_parameters]
    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def load_settings(url: str | None = None, **flags: Any) -> Settings:
    """Return the settings with the `Settings` fields in `flags`, and those of `add_catalog_options`."""
    from zerobit_service.settings import Settings

    flags = _workspace_flags.get({}) | flags
    if url is not None and any(value is not None for name, value in flags.items() if name != "catalog"):
        raise InvalidInput(
            "With --url, the service has its own catalog and settings. Omit the directory and the catalog's options."
        )
    # `Settings` would read ZEROBIT_DEVICE, over which `add_device_option`'s flag takes precedence.
    return Settings.from_flags(**({"device": get_device_setting()} | flags))


def get_catalog_name(settings: Settings) -> str | None:
    """Return the name of the workspace's catalog that a local command acts on, or None for a single catalog."""
    if settings.workspace and settings.catalog is None:
        raise InvalidInput("Name a catalog of the workspace with --catalog. `zerobit catalogs list` shows them.")
    return settings.catalog


def open_client(url: str, settings: Settings) -> Client:
    from zerobit_service import Client

    # Loading would create a missing key file, with a key that the service does not have.
    key_file = settings.key_file if settings.key_file and settings.key_file.exists() else None
    keys = settings.model_copy(update={"key_file": key_file, "named_keys": None}).load_api_keys()
    key = max(keys, key=lambda key: key.permission.value, default=None)  # prefers a read-write key
    return Client(url, key.secret if key else None, catalog=settings.catalog)


@contextmanager
def open_catalog_or_client(directory: Path | None, url: str | None, **flags: Any) -> Iterator[Catalog | Client]:
    """Open the catalog with the `Settings` fields in `flags`, or a client of the service at `url`."""
    settings = load_settings(url, directory=directory, **flags)
    if url is not None:
        with open_client(url, settings) as client:
            yield client
    elif (name := get_catalog_name(settings)) is not None:
        with settings.open_workspace(concurrent=False, create=False) as workspace:
            yield workspace.open_catalog(name)
    else:
        with settings.open_catalog(concurrent=False) as catalog:
            yield catalog
