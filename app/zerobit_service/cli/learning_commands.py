"""The commands that improve a catalog's predictions: learn, review, label-issues, merge, discover and retrain."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from zerobit.io.column_names import ColumnOptions
from zerobit_service.cli.catalog_access import open_catalog_or_client
from zerobit_service.cli.column_options import DATASET_COLUMN_OPTIONS, add_column_options
from zerobit_service.cli.device_option import add_device_option
from zerobit_service.cli.options import (
    ClassTableOption,
    DatabaseUrlOption,
    DirectoryArgument,
    DropOption,
    JsonOutputOption,
    LabelsOption,
    UrlOption,
)
from zerobit_service.cli.output import print_json, show_progress_bar


def fit_classifier(
    directory: DirectoryArgument = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="Discard the fitted classifier instead. Confirmed labels still apply.")
    ] = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Fit a catalog's classifier to its items and their labels.

    A running service does this automatically, unless it was started with --no-learn.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog, show_progress_bar() as progress:
        response = catalog.discard_learning() if discard else catalog.learn(progress=progress)
    typer.echo("Discarded what was learnt." if discard else f"Fitted {response['classes']:,} classes to the items.")


def list_review_items(
    directory: DirectoryArgument = None,
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="List only the candidates for this class.")
    ] = None,
    limit: Annotated[int, typer.Option(help="The maximum number of items.")] = 20,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """List the items whose labels would improve predictions most.

    Each line has an item's id, its predicted class and that class's probability, separated by tabs. In a multi-label
    catalog, the predicted labels follow.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        response = catalog.review(limit, class_name=class_name)
    if as_json:
        return print_json(response)
    if not response["items"]:
        typer.echo("There is no unconfirmed item to review.", err=True)
    for item in response["items"]:
        if prediction := item["predicted"]:
            fields = item["id"], prediction["class"], f"{prediction['probability']:.0%}", *prediction.get("labels", ())
            typer.echo("\t".join(fields))


def list_label_issues(
    directory: DirectoryArgument = None,
    limit: Annotated[int, typer.Option(help="The maximum number of items.")] = 50,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """List the confirmations that are probably wrong.

    Each line has an item's id, its confirmed class, the suggested class and a score, separated by tabs.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        response = catalog.label_issues(limit)
    if as_json:
        return print_json(response)
    if not response["items"]:
        typer.echo("No confirmation is contradicted. Finding any needs 20 confirmed items.", err=True)
    for item in response["items"]:
        typer.echo(f"{item['id']}\t{item['class'] or '(none)'}\t{item['suggested'] or '(none)'}\t{item['score']:.2f}")


def merge_classes(
    class_name: Annotated[str, typer.Option("--class", metavar="NAME", help="The class to merge and remove.")],
    into: Annotated[str, typer.Option(metavar="NAME", help="The class that remains.")],
    directory: DirectoryArgument = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Merge one class into another, with its items, labels and examples."""
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        catalog.merge_class(class_name, into)
    typer.echo(f"Merged {class_name} into {into}.")


def discover_clusters(
    directory: DirectoryArgument = None,
    limit: Annotated[int, typer.Option(help="The maximum number of clusters.")] = 20,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """List clusters of items that no class covers.

    Each line has a cluster's size, its nearest class and the ids of its three most typical items.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        response = catalog.discover(limit)
    if as_json:
        return print_json(response)
    for cluster in response["groups"]:
        nearest_note = f", nearest to {cluster['nearest'][0]['class']}" if cluster["nearest"] else ""
        typer.echo(f"{cluster['size']:,} items{nearest_note}: {', '.join(cluster['ids'][:3])}, ...")
    if not response["groups"]:
        typer.echo("The classes cover every cluster of items.")


@add_device_option
@add_column_options(DATASET_COLUMN_OPTIONS)
def retrain_model(
    directory: DirectoryArgument = None,
    data: Annotated[
        Path | None,
        typer.Option(
            help="The original training data, in any form that `zerobit train` reads. "
            "Default: the files that the model records."
        ),
    ] = None,
    attributes: ClassTableOption = None,
    labels: LabelsOption = None,
    drop: DropOption = False,
    force: Annotated[
        bool, typer.Option("--force", help="Swap the new model in, whatever the comparison shows.")
    ] = False,
    finetune: Annotated[
        bool | None, typer.Option(help="Fine-tune the text backbone. Default: if the current model's is fine-tuned.")
    ] = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
    *,
    columns: ColumnOptions,
) -> None:
    """Retrain on a catalog's confirmed items and the original training data.

    The new model replaces the current one only on evidence that it is more accurate, from the audit or else from
    held-out rows. Training runs on this host, even with --url.
    """
    from zerobit_service.retraining.training_files import TrainingFiles

    with open_catalog_or_client(directory, url, database_url=database_url) as catalog, show_progress_bar() as progress:
        result = catalog.retrain(
            TrainingFiles(data, attributes, labels, columns),
            drop=drop,
            force=force,
            finetune=finetune,
            progress=progress,
        )
    for note in result["notes"]:
        logging.getLogger("zerobit").warning("%s", note)  # the log handler converts option names to flags
    data_note = f", with {result['data']}" if result["data"] else ""
    difference = result["difference"]
    typer.echo(
        f"Trained on {result['trained_rows']:,} rows{data_note}. "
        f"The old model scores {result['old_accuracy']:.1f}% and the new one {result['new_accuracy']:.1f}%: "
        f"{difference['estimate']:+.1f} points (95% interval {difference['low']:+.1f} to {difference['high']:+.1f}).\n"
        f"{result['measured_on']}"
    )
    if swap_report := result["swap"]:
        typer.echo(
            f"Swapped in {swap_report['model'][:12]}. {len(swap_report['now_seen'])} more classes are now trained."
        )
    else:
        typer.echo("Kept the old model, because that is no evidence of a gain. --force swaps anyway.")
