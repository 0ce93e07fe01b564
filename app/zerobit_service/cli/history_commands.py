"""The commands that list and revert a catalog's changes: history and revert."""

from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from zerobit_service.cli.catalog_access import open_catalog_or_client
from zerobit_service.cli.options import (
    DIRECTORY_HELP,
    DatabaseUrlOption,
    DirectoryArgument,
    DropOption,
    JsonOutputOption,
    UrlOption,
)
from zerobit_service.cli.output import print_json, show_progress_bar

MAX_PRINTED_SKIPS = 20
COUNT_VERBS = {"labeled": "labelled", "deleted": "deleted", "restored": "restored", "erased": "erased"}


def _describe_labels(labels: Mapping[str, Any]) -> str:
    confirmed = ["(none)"] if labels.get("none") else [labels["class"]] if labels["class"] else []
    return ", ".join([*confirmed, *(f"not {name}" for name in labels["not"])]) or "unlabelled"


def _describe_event(event: Mapping[str, Any]) -> str:
    from zerobit.common.names import format_name_list

    parts = [f"reverts {event['reverts']}"] if event["reverts"] else []
    for field in ("renamed", "merged", "policy", "model"):
        if change := event.get(field):
            before, after = (str(change[side])[: 12 if field == "model" else None] for side in ("before", "after"))
            parts.append(f"{field} {before} -> {after}")
    if "classes" in event and not event.keys() & {"renamed", "merged"}:
        parts.append(f"classes {format_name_list(event['classes'])}")
    parts += [f"{event[field]:,} {verb}" for field, verb in COUNT_VERBS.items() if field in event]
    if len(items := event["items"]) == 1:
        item_id, before, after = items[0]["id"], items[0]["before"], items[0]["after"]
        parts.append(
            f"{item_id}: {_describe_labels(before)} -> {_describe_labels(after)}" if before and after else item_id
        )
    if event["reverted_by"]:
        parts.append(f"reverted by {event['reverted_by']}")
    return "; ".join(parts)


def list_history(
    directory: DirectoryArgument = None,
    item: Annotated[str | None, typer.Option(metavar="ID", help="List only the events of this item.")] = None,
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="List only the events of this class and its labels.")
    ] = None,
    limit: Annotated[int, typer.Option(help="The maximum number of events.")] = 20,
    cursor: Annotated[str | None, typer.Option(metavar="EVENT", help="List the events before this one.")] = None,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """List the changes to labels, classes, the policy and the model, newest first.

    Each line has an event's id, local time, actor, operation and changes, separated by tabs.
    """
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog:
        response = catalog.history(limit, item=item, class_name=class_name, cursor=cursor)
    if as_json:
        return print_json(response)
    for event in response["events"]:
        actor = "(automatic)" if event["automatic"] else event["actor"] or "-"
        time = datetime.fromtimestamp(event["time"])
        typer.echo(f"{event['id']}\t{time:%F %T}\t{actor}\t{event['operation']}\t{_describe_event(event)}")
    if response["next_cursor"]:
        typer.echo(f"For earlier events, add --cursor {response['next_cursor']}.", err=True)
    elif not response["events"]:
        typer.echo("There are no events.", err=True)


def revert_event(
    arguments: Annotated[
        list[str],
        typer.Argument(
            metavar="[DIRECTORY] EVENT",
            help=f"{DIRECTORY_HELP} Then an id from `zerobit history`.",
            show_default=False,
        ),
    ],
    map_attributes: Annotated[
        bool, typer.Option("--map-attributes", help="As for `zerobit swap`, if the event changed the model.")
    ] = False,
    drop: DropOption = False,
    as_json: JsonOutputOption = False,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Undo an event of the history.

    What later events have changed is left alone, and listed. The exit status is 1 if nothing could be reverted.
    """
    *directories, event_id = arguments
    if len(directories) > 1 or not event_id.isdigit():
        raise typer.BadParameter("Expected a directory and an event's id, or only the id with --url or --database-url.")
    directory = Path(directories[0]) if directories else None
    with open_catalog_or_client(directory, url, database_url=database_url) as catalog, show_progress_bar() as progress:
        response = catalog.revert(event_id, map_attributes=map_attributes, drop=drop, progress=progress)
    if as_json:
        print_json(response)
    else:
        outcome = f"Reverted {response['reverted']:,} changes, as event {response['event']}."
        typer.echo(outcome if response["event"] else "Nothing was reverted.")
        if response["erased"]:
            typer.echo(f"{response['erased']:,} of its items have been erased.")
        if response["skipped_count"]:
            typer.echo(f"Left {response['skipped_count']:,} alone:")
        for skip in response["skipped"][:MAX_PRINTED_SKIPS]:
            typer.echo(f"{skip.get('item') or skip.get('class') or '-'}\t{skip['actor'] or '-'}\t{skip['reason']}")
    if not response["event"]:
        raise typer.Exit(1)
