"""The commands that maintain and inspect a catalog: swap, refit, compact, jobs and info."""

from pathlib import Path
from typing import Annotated

import typer

import zerobit
from zerobit_service.cli.catalog_access import make_paths_argument, open_catalog_or_client, split_paths
from zerobit_service.cli.options import (
    DatabaseUrlOption,
    DeviceOption,
    DirectoryArgument,
    DropOption,
    JsonOutputOption,
    UrlOption,
)
from zerobit_service.cli.output import print_json, show_progress_bar


def swap_model(
    paths: Annotated[list[Path], make_paths_argument("MODEL", "the new model file.")],
    same_features: Annotated[
        bool, typer.Option("--same-features", help="Assert that the new model uses the same feature extractor.")
    ] = False,
    map_attributes: Annotated[
        bool,
        typer.Option(
            "--map-attributes", help="If the attributes differ, carry class descriptions over by their names."
        ),
    ] = False,
    drop: DropOption = False,
    device: DeviceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Re-encode a catalog with a new model, and switch to it atomically.

    Prints a JSON report of the changes.
    """
    directory, model_path = split_paths(paths)
    with (
        open_catalog_or_client(directory, url, database_url=database_url, device=device) as catalog,
        show_progress_bar() as progress,
    ):
        report = catalog.swap_model(
            model_path, same_features=same_features, map_attributes=map_attributes, drop=drop, progress=progress
        )
    print_json(report)


def refit_hash(
    directory: DirectoryArgument = None,
    seed: Annotated[int, typer.Option(help="The random seed for fitting the hash.")] = 0,
    drop: Annotated[bool, typer.Option("--drop", help="Delete the items that have no stored features.")] = False,
    device: DeviceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Fit the hash to a catalog's items, and re-encode them.

    All codes change. Prints a JSON report of the changes.
    """
    with (
        open_catalog_or_client(directory, url, database_url=database_url, device=device) as catalog,
        show_progress_bar() as progress,
    ):
        report = catalog.refit_hash(seed, drop=drop, progress=progress)
    print_json(report)


def compact_catalog(
    directory: DirectoryArgument = None,
    erase_history: Annotated[
        bool, typer.Option("--erase-history", help="Also erase all events, so that none can be reverted.")
    ] = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Erase the deleted items, and reclaim their disk space.

    Searches continue during compaction, and writes wait.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog, show_progress_bar() as progress:
        item_count = catalog.compact(erase_history=erase_history, progress=progress)["items"]
    typer.echo(f"Compacted {item_count:,} items.")


def list_or_cancel_jobs(
    cancel: Annotated[str | None, typer.Option(metavar="ID", help="Cancel the job with this id.")] = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """List a service's running and recent jobs, or cancel one."""
    with open_catalog_or_client(None, url, database_url=database_url) as catalog:
        jobs = [catalog.cancel_job(cancel)] if cancel else catalog.list_jobs()["jobs"]
    for job in jobs:
        detail = ""
        if job["error"]:
            detail = job["error"]["message"]
        elif job["state"] == "running":
            detail = f"{job['stage']}, {job['progress']:.0%}"
        typer.echo(f"{job['id']}  {job['kind']:<11} {job['state']:<10}{detail}")
    if not jobs:
        typer.echo("There are no jobs.")


def print_info(
    path: Annotated[
        Path | None,
        typer.Argument(
            metavar="[MODEL | DIRECTORY]",
            exists=True,
            help="A model file or a catalog's directory. Omit it with --url or --database-url.",
            show_default=False,
        ),
    ] = None,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Print a summary of a model file or a catalog."""
    if path and path.is_file():
        summary = zerobit.Model.load(path).get_summary()
    else:
        with open_catalog_or_client(path, url, database_url=database_url) as catalog:
            summary = dict(catalog.info())
    if as_json:
        return print_json(summary)
    summary["attributes"] = len(summary.pop("attribute_names"))
    for name, value in summary.items():
        if isinstance(value, dict):
            value = ", ".join(
                f"{key} {entry:.4g}" if isinstance(entry, float) else f"{key} {entry}" for key, entry in value.items()
            )
        if name == "expected" and value:
            value = f"{value}; measured on rows and classes held out of training, not on the catalog"
        if value not in (None, ""):
            typer.echo(f"{name.replace('_', ' '):<18}{value}")
