"""Declares the arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DIRECTORY_HELP = "The catalog's directory. Omit it with --url or --database-url."

DirectoryArgument = Annotated[
    Path | None, typer.Argument(metavar="[DIRECTORY]", help=DIRECTORY_HELP, show_default=False)
]
LocalDirectoryArgument = Annotated[  # for commands that have no --url
    Path | None,
    typer.Argument(
        metavar="[DIRECTORY]", help="The catalog's directory. Omit it with --database-url.", show_default=False
    ),
]
UrlOption = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="Use the running service at this URL instead of a directory. The API key is read from ZEROBIT_API_KEY.",
    ),
]
DatabaseUrlOption = Annotated[
    str | None, typer.Option(metavar="URL", help="The PostgreSQL database that stores the catalog.")
]
CatalogOption = Annotated[
    str | None, typer.Option("--catalog", metavar="NAME", help="The catalog to use, in a workspace.")
]
WorkspaceOption = Annotated[
    Path | None, typer.Option(metavar="DIRECTORY", help="The directory of a workspace that is not being served.")
]
InitialModelOption = Annotated[
    Path | None,
    typer.Option(metavar="MODEL", help="The model file. Required only for a new catalog, which stores a copy."),
]
KeepFeaturesOption = Annotated[
    bool | None, typer.Option(help="Store new items' features, which a model swap needs. Default: store them.")
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="DEVICE",
        help="The device that runs networks: cpu, cuda, cuda:1, or auto, which is CUDA if it is available. "
        "Default: ZEROBIT_DEVICE, or else auto.",
    ),
]
DropOption = Annotated[
    bool,
    typer.Option("--drop", help="Delete the items, examples and descriptions that the new model cannot re-encode."),
]
JsonOutputOption = Annotated[bool, typer.Option("--json", help="Print the full result as JSON.")]
ClassTableOption = Annotated[
    Path | None,
    typer.Option(
        "--attributes",
        "--classes",
        metavar="TABLE",
        help="The class table: a list of class names, or a table with their descriptions or attributes.",
    ),
]
LabelsOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A file with each row's class, for data that has no labels.")
]
