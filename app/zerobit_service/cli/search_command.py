"""The `search` command."""

from typing import Annotated, Literal

import typer

from zerobit_service.cli.catalog_access import open_catalog_or_client
from zerobit_service.cli.options import DatabaseUrlOption, DeviceOption, DirectoryArgument, JsonOutputOption, UrlOption
from zerobit_service.cli.output import print_json

MAX_PREVIEW_CHARACTERS = 100  # of an item's text in a result line


def search_items(
    directory: DirectoryArgument = None,
    text: Annotated[
        str | None, typer.Option(help="Search by a sentence, or by a phrase that names attributes.")
    ] = None,
    class_name: Annotated[
        str | None, typer.Option("--class", metavar="NAME", help="Search for the items of this class.")
    ] = None,
    item: Annotated[
        str | None, typer.Option(metavar="ID", help="Search for items similar to this stored item.")
    ] = None,
    k: Annotated[int, typer.Option("-k", help="The maximum number of results.")] = 10,
    mode: Annotated[
        Literal["semantic", "keyword", "hybrid"] | None,
        typer.Option(
            help="How --text finds stored texts. The default is hybrid: by meaning, with rare exact matches first."
        ),
    ] = None,
    as_json: JsonOutputOption = False,
    device: DeviceOption = None,
    url: UrlOption = None,
    database_url: DatabaseUrlOption = None,
) -> None:
    """Search a catalog by text, by class or by a stored item.

    Each line has an item's id, score, confirmed or predicted class and the start of its text, separated by tabs.
    """
    if text is None and class_name is None and item is None:
        raise typer.BadParameter("Expected --text, --class or --item.")
    with open_catalog_or_client(directory, url, database_url=database_url, device=device) as catalog:
        response = catalog.search(k=k, text=text, class_name=class_name, item=item, mode=mode)
    if as_json:
        return print_json(response)
    if "attributes" in response:
        terms = (name if value else f"not {name}" for name, value in response["attributes"].items())
        typer.echo(f"Read as: {', '.join(terms)}", err=True)
    for hit in response["hits"]:
        label = hit["class"] or (hit["predicted"]["class"] if hit["predicted"] else "")
        # A stored text may contain line breaks or terminal escape sequences.
        preview = "".join(
            character if character.isprintable() else " " for character in hit.get("text", "")[:MAX_PREVIEW_CHARACTERS]
        )
        typer.echo(f"{hit['id']}\t{hit['score']:.2f}\t{label}\t{preview}".rstrip())
