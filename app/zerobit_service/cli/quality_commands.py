"""The commands that label items and measure a catalog's accuracy: confirm, audit, quality and policy."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from zerobit.errors import InvalidInput
from zerobit_service.cli.catalog_access import make_paths_argument, open_catalog_or_client, split_paths
from zerobit_service.cli.options import DatabaseUrlOption, DirectoryArgument, JsonOutputOption, UrlOption
from zerobit_service.cli.output import print_json, show_progress_bar

if TYPE_CHECKING:
    from zerobit.evaluation.figures import Estimate
    from zerobit_service.contract.quality import QualityReport

MAX_PRINTED_CLASSES = 10
PRINTED_CURVE_STRIDE = 2


def confirm_labels(
    paths: Annotated[list[Path], make_paths_argument("TABLE", "a table with the columns id and class.")],
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Confirm the classes of stored items, from a table.

    Write (none) for an item of no class, and in a multi-label catalog a|b for several. A row with an empty class is
    left as it is.
    """
    from zerobit.io.label_sheets import read_label_sheet

    directory, path = split_paths(paths)
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        class_names = {entry["name"] for entry in catalog.list_classes()["classes"]}
        multi_label = catalog.info()["multi_label"]
        classes_by_id, empty_count = read_label_sheet(path, class_names, multi_label)
        if not classes_by_id:
            raise InvalidInput(f"No row of {path} has a class. Fill in its class column.")
        catalog.confirm(
            [
                {"id": item_id, "classes": names}
                if multi_label
                else {"id": item_id, "class": next(iter(names), None), "none": not names}
                for item_id, names in classes_by_id.items()
            ]
        )
    empty_note = f" Left {empty_count:,} rows without a class." if empty_count else ""
    typer.echo(f"Confirmed {len(classes_by_id):,} items.{empty_note}")


def draw_audit(
    directory: DirectoryArgument = None,
    size: Annotated[int, typer.Option(help="The number of items to label.")] = 300,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Write the items as a table to fill in for `zerobit confirm`."),
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Makes a new audit reproducible. Default: a random one.")] = None,
    discard: Annotated[
        bool, typer.Option("--discard", help="End the audit instead. Its labels return to training.")
    ] = False,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Draw a uniform random sample of the items, whose labels will measure the accuracy.

    Label them in order, and skip none. Without --out, it prints each item's id. Running it again lists the items that
    still lack a label, and then more.
    """
    from zerobit.common.output_files import check_output_path, check_suffix
    from zerobit.io.label_cells import format_label_cell
    from zerobit.io.result_files import RESULT_SUFFIXES, write_results

    if discard and (out or seed is not None):
        raise typer.BadParameter("--discard draws nothing, so it takes neither --out nor --seed.")
    if out:
        check_suffix(out, *RESULT_SUFFIXES)
        check_output_path(out)
        if out.exists():
            raise InvalidInput(f"{out} exists, and may hold labels. Choose another name, or delete it.")
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog, show_progress_bar() as progress:
        if discard:
            return typer.echo(f"Ended the audit. {catalog.discard_audit()['released']:,} labels return to training.")
        response = catalog.audit(size, seed=seed, progress=progress)
    items = response["items"]
    labels = [
        format_label_cell(item.get("classes") or []) if item.get("none") or item.get("classes") else item["class"] or ""
        for item in items
    ]
    if as_json:
        print_json(response)
    if out and items:  # without the predictions, which would sway the labels
        texts = {"text": [item.get("text") for item in items]} if any("text" in item for item in items) else {}
        write_results(out, [{"id": [item["id"] for item in items], **texts, "class": labels}])
    elif not as_json:
        typer.echo("".join(f"{item['id']}\n" for item in items), nl=False)
    message = f"Drew {len(items):,} items, of which {labels.count(''):,} need a label."
    typer.echo(f"{message} Fill in {out}, and pass it to `zerobit confirm`." if out and items else message, err=True)


def _format_share(share: Estimate | None) -> str:
    return f"{share['estimate']:.1%} ({share['low']:.1%} to {share['high']:.1%})" if share else "-"


def _format_quality_report(report: QualityReport) -> list[str]:
    lines = [report["measured_on"]]
    if report["no_class"]:
        lines += [
            "Intervals have 95% confidence.\n",
            f"Accuracy: {_format_share(report['accuracy'])}, among the items that belong to a class.",
            f"Of no class: {_format_share(report['no_class'])}.",
        ]
    if report.get("micro_f1"):
        lines.append(f"Micro-F1 of the labels: {_format_share(report['micro_f1'])}.")
        lines.append(f"Items with exactly their labels: {_format_share(report['exact_match'])}.")
    lines += [
        f"For ±{budget['margin']:.0%}, audit about {budget['labels']:,} more." for budget in report["more_labels"]
    ]
    if report["curve"]:
        lines.append("\nCoverage  Precision")
        points = report["curve"][::-PRINTED_CURVE_STRIDE][::-1]
        lines += [f"{point['coverage']:>8.0%}  {_format_share(point['precision'])}" for point in points]
    weakest_classes = sorted(
        (entry for entry in report["classes"] if entry["recall"]),
        key=lambda entry: min(share["high"] for share in (entry["recall"], entry["precision"]) if share),
    )
    if weakest_classes:
        lines.append(f"\n{'Precision':<27}{'Recall':<27}{'Items':>9}  Class, the weakest first; --json lists all")
    for entry in weakest_classes[:MAX_PRINTED_CLASSES]:
        count = entry["count"]["estimate"] if entry["count"] else 0
        shares = "".join(f"{_format_share(share):<27}" for share in (entry["precision"], entry["recall"]))
        lines.append(f"{shares}{count:>9,.0f}  {entry['class']}")
    return [*lines, "", report["policy"]["message"], *report["notes"]]


def print_quality(
    directory: DirectoryArgument = None,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Print a catalog's accuracy, as its audit measures it."""
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        report = catalog.quality()
    if as_json:
        return print_json(report)
    typer.echo("\n".join(_format_quality_report(report)))


def set_or_print_policy(
    directory: DirectoryArgument = None,
    precision: Annotated[
        float | None, typer.Option(help="The share of accepted predictions that must be right, such as 0.95.")
    ] = None,
    remove: Annotated[bool, typer.Option("--remove", help="Remove the policy.")] = False,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Require a precision of the accepted predictions, or print whether it is certified."""
    if remove and precision is not None:
        raise typer.BadParameter("Give either --precision or --remove.")
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        if precision is None:
            status = catalog.delete_policy() if remove else catalog.get_policy()
        else:
            status = catalog.set_policy(precision)
    if as_json:
        return print_json(status)
    typer.echo(status["message"])
