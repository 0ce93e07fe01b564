"""The `demo` command."""

import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from zerobit_service.cli.output import show_progress_bar


def run_demo(
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1; 0 selects a free one.")] = 8000,
    write: Annotated[
        Path | None,
        typer.Option(metavar="DIRECTORY", help="Write the tutorial's images and class table here, and exit."),
    ] = None,
) -> None:
    """Train on synthetic images and serve them, without any download.

    The demo's files are temporary, and are removed when it stops.
    """
    from zerobit_service.api.server import run_server
    from zerobit_service.demo.catalog import format_tour, open_demo_catalog
    from zerobit_service.demo.sample import write_sample_files
    from zerobit_service.settings import Settings

    if write:
        write_sample_files(write)
        typer.echo(f"Wrote synthetic images and their class table to {write}.")
        return
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="zerobit-demo-")))
        with show_progress_bar() as progress:
            catalog = stack.enter_context(open_demo_catalog(directory, progress))
        # The printed curl commands send no API key, so these values override any ZEROBIT_* variables.
        settings = Settings(
            host="127.0.0.1",
            port=port,
            workers=1,
            api_key=[],
            read_key=[],
            key_file=None,
            named_keys=None,
            workspace=None,
            catalog=None,
        )
        run_server(catalog, settings, lambda url: typer.echo(format_tour(url)))
