"""The `catalogs` commands, which list, create, move in and delete the catalogs of a workspace."""

from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from zerobit.errors import InvalidInput
from zerobit_service.cli.catalog_access import load_settings, open_client
from zerobit_service.cli.options import DatabaseUrlOption, DeviceOption, JsonOutputOption, UrlOption, WorkspaceOption
from zerobit_service.cli.output import print_json

if TYPE_CHECKING:
    from zerobit_service import Client, Workspace

NameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The catalog's name.", show_default=False)]

app = typer.Typer(help="List, create and delete the catalogs of a workspace.", no_args_is_help=True)


class ItemTypeChoice(StrEnum):
    text = "text"
    image = "image"
    features = "features"


def _open_workspace(create: bool, **flags: Any) -> Workspace:
    settings = load_settings(**flags)
    if not (settings.workspace or settings.database_url):
        raise InvalidInput("Give the workspace with --workspace or --database-url, or its service with --url.")
    return settings.open_workspace(concurrent=False, create=create)


def _open_workspace_or_client(url: str | None, create: bool = False, **flags: Any) -> Workspace | Client:
    return _open_workspace(create, **flags) if url is None else open_client(url, load_settings(url, **flags))


@app.command("list")
def list_catalogs(
    as_json: JsonOutputOption = False,
    workspace: WorkspaceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Print each catalog's name and time of creation."""
    with _open_workspace_or_client(url, workspace=workspace, database_url=database_url) as target:
        response = target.list_catalogs()
    if as_json:
        return print_json(response)
    for entry in response["catalogs"]:
        typer.echo(f"{entry['name']:<31} {datetime.fromtimestamp(entry['created'], UTC):%Y-%m-%d %H:%M} UTC")
    if not response["catalogs"]:
        typer.echo("There are no catalogs.", err=True)


@app.command("create")
def create_catalog(
    name: NameArgument,
    items: Annotated[ItemTypeChoice | None, typer.Option(help="The type of its items.")] = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME", help="For texts and images: a hub id, or a directory on the server.")
    ] = None,
    dims: Annotated[int | None, typer.Option(help="For features: the length of a vector.")] = None,
    multi_label: Annotated[bool, typer.Option("--multi-label", help="Let an item have several classes.")] = False,
    file: Annotated[
        Path | None, typer.Option("--from", metavar="FILE", help="A model file or a backup, instead of --items.")
    ] = None,
    device: DeviceOption = None,
    workspace: WorkspaceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Create a catalog: an empty one, or one from a model file or a backup."""
    item_type: Any = items and str(items)
    with _open_workspace_or_client(url, True, workspace=workspace, database_url=database_url, device=device) as target:
        details = target.create_catalog(
            name, item_type, backbone=backbone, dims=dims, multi_label=multi_label, file=file
        )
    typer.echo(f"The catalog {name} is ready, with {details['item_count']:,} items.")


@app.command("move")
def move_catalog(
    directory: Annotated[Path, typer.Argument(metavar="DIRECTORY", help="The directory of a single catalog.")],
    name: NameArgument,
    workspace: WorkspaceOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Move a single catalog into a workspace.

    Its database is copied, and then deleted from DIRECTORY. Other files there stay.
    """
    with _open_workspace(True, workspace=workspace, database_url=database_url) as target:
        details = target.move_catalog(directory, name)
    typer.echo(f"Moved {directory} to the catalog {name}, with {details['item_count']:,} items.")


@app.command("delete")
def delete_catalog(
    name: NameArgument,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask for confirmation.")] = False,
    workspace: WorkspaceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Delete a catalog permanently, with its model, items and history."""
    with _open_workspace_or_client(url, workspace=workspace, database_url=database_url) as target:
        if not yes:
            typer.confirm(f"Delete the catalog {name} permanently?", abort=True, err=True)
        target.delete_catalog(name)
    typer.echo(f"Deleted the catalog {name}.")
