"""The commands that move data into and out of a catalog: import, export, backup and restore."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from zerobit.common.output_files import check_output_path
from zerobit.errors import InvalidInput
from zerobit.io.column_names import ColumnOptions
from zerobit_service.cli.catalog_access import (
    get_catalog_name,
    load_settings,
    make_paths_argument,
    open_catalog_or_client,
    split_paths,
)
from zerobit_service.cli.column_options import DATASET_COLUMN_OPTIONS, IMPORT_COLUMN_OPTIONS, add_column_options
from zerobit_service.cli.device_option import add_device_option
from zerobit_service.cli.options import (
    ClassTableOption,
    DatabaseUrlOption,
    InitialModelOption,
    KeepFeaturesOption,
    LabelsOption,
    LocalDirectoryArgument,
    UrlOption,
)
from zerobit_service.cli.output import show_progress_bar

OutputPathsArgument = Annotated[list[Path] | None, make_paths_argument("FILE", "the file to write.")]
OutputFileOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The file to write, as an alternative to the FILE argument.")
]


class ExportFormatChoice(StrEnum):
    parquet = "parquet"
    codes = "codes"
    faiss = "faiss"
    dataset = "dataset"
    csv = "csv"
    jsonl = "jsonl"
    classifier = "classifier"


def _resolve_output_paths(paths: list[Path] | None, file_option: Path | None) -> tuple[Path | None, Path]:
    """Return the catalog's directory and the output file, which must not be the catalog's database."""
    from zerobit_service.store.storage import DATABASE_FILE_NAME

    directory, output_path = split_paths(paths, file_option)
    check_output_path(output_path, directory and directory / DATABASE_FILE_NAME)
    return directory, output_path


@add_device_option
@add_column_options(IMPORT_COLUMN_OPTIONS)
def import_items(
    paths: Annotated[
        list[Path], make_paths_argument("FEATURES", "the items: texts, images, a feature file or a Parquet export.")
    ],
    model: InitialModelOption = None,
    ids: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="A file with each row's id. Default: the id column, image paths or row numbers."
        ),
    ] = None,
    metadata: Annotated[
        Path | None, typer.Option(metavar="TABLE", help="A table of metadata, joined by item id or else by row.")
    ] = None,
    class_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="The column with each item's confirmed class.")
    ] = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Let ids that are row numbers or image paths overwrite stored items.")
    ] = False,
    reset: Annotated[
        bool,
        typer.Option("--reset", help="Clear an overwritten item's class, metadata and thumbnail unless imported too."),
    ] = False,
    keep_features: KeepFeaturesOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
    *,
    columns: dict[str, Any],
) -> None:
    """Import texts, images, features or an export into a catalog.

    The import is atomic: a failure stores no item. Unreadable images are reported and skipped.
    """
    directory, input_path = split_paths(paths)
    if missing_paths := [path for path in (input_path, ids, metadata) if path and not path.exists()]:
        raise InvalidInput(f"There is no file {missing_paths[0]}.")
    with (
        open_catalog_or_client(
            directory, url, model=model, keep_features=keep_features, database_url=database_url
        ) as catalog,
        show_progress_bar() as progress,
    ):
        result = catalog.import_file(
            input_path,
            ids=ids,
            metadata=metadata,
            class_column=class_column,
            replace=replace,
            reset=reset,
            progress=progress,
            **columns,
        )
    for message in result["skipped"]:
        typer.echo(f"Skipped {message}", err=True)
    typer.echo(f"Imported {result['imported']:,} items.")


@add_device_option
@add_column_options(DATASET_COLUMN_OPTIONS)
def export_items(
    paths: OutputPathsArgument = None,
    out: OutputFileOption = None,
    format: Annotated[
        ExportFormatChoice | None,
        typer.Option(help="The output format. Default: inferred from the file's suffix, or else parquet."),
    ] = None,
    join: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Training data to add to an export in the dataset format.")
    ] = None,
    attributes: ClassTableOption = None,
    labels: LabelsOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Export a catalog's items as a table, a Faiss index or a training dataset, or its classifier as FILE.zb.

    A dataset is labelled with the confirmed classes. --attributes, --labels and the column options apply to --join.
    """
    from zerobit_service.retraining.training_data import read_training_files
    from zerobit_service.retraining.training_files import TrainingFiles

    directory, output_path = _resolve_output_paths(paths, out)
    check_output_path(output_path, join, attributes, labels)
    if (attributes or labels) and not join:
        raise typer.BadParameter("--attributes and --labels describe the data of --join.")
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        with show_progress_bar() as progress:
            training_files = TrainingFiles(join, attributes, labels, columns)
            base_dataset = read_training_files(training_files, catalog.model, progress) if join else None
        result = catalog.export(output_path, format and str(format), base=base_dataset)
    for note in result["notes"]:
        typer.echo(note, err=True)
    ids_note = f", with its ids in {output_path}.parquet" if result["format"] == "faiss" else ""
    typer.echo(f"Wrote {output_path}{ids_note}.")


def back_up_catalog(
    paths: OutputPathsArgument = None,
    out: OutputFileOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Back up a catalog, including its model, to one file.

    A single catalog is not modified or migrated.
    """
    from zerobit_service.transfer.backup import back_up_unopened_catalog

    directory, output_path = _resolve_output_paths(paths, out)
    settings = load_settings(url, directory=directory, database_url=database_url)
    if url is None and get_catalog_name(settings) is None:
        back_up_unopened_catalog(settings.directory, settings.database_url, output_path)
    else:
        with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
            catalog.backup(output_path)
    typer.echo(f"Wrote {output_path}.")


def restore_catalog(
    backup_path: Annotated[
        Path,
        typer.Argument(
            metavar="BACKUP",
            exists=True,
            dir_okay=False,
            help="A file written by `zerobit backup`, or a catalog's catalog.sqlite.",
        ),
    ],
    directory: LocalDirectoryArgument = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an existing catalog.")] = False,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Restore a catalog from a backup."""
    from zerobit_service import Catalog

    settings = load_settings(directory=directory, database_url=database_url)
    if (name := get_catalog_name(settings)) is None:
        Catalog.restore(backup_path, settings.directory, database_url=settings.database_url, overwrite=overwrite)
    elif overwrite:
        raise InvalidInput("--overwrite does not apply to a workspace. Delete the catalog, or use another name.")
    else:
        with settings.open_workspace(concurrent=False) as workspace:
            workspace.create_catalog(name, file=backup_path)
    typer.echo(f"Restored {backup_path}.")
