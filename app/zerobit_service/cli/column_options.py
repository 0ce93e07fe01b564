"""The options that assign roles to a table's columns, and a decorator that adds them to a command."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from zerobit.io.column_names import ITEM_OPTION_NAMES

# Each parameter name maps to its metavar and help text.
_COLUMN_OPTIONS = {
    "id_column": ("NAME", "The column of item ids, or 'none' to use row numbers."),
    "feature_columns": ("NAMES", "The feature columns (a,b,c or f0:f9 or f*), or the column of embedded images."),
    "text_column": ("NAMES", "The column of texts, or several (a,b) that make one text."),
    "key_column": ("NAME", "The column of item ids in the label or metadata table, or 'none' to join by row."),
    "label_column": ("NAME", "The column of class labels, or 'none'."),
    "split_column": ("NAME", "The column that marks rows as train or test, or 'none'."),
    "name_column": ("NAME", "The column of class names in the class table."),
    "description_column": ("NAME", "The column of text descriptions in the class table."),
    "attribute_columns": ("NAMES", "The attribute columns in the class table."),
    "label_numbers": (
        "position|name",
        "Whether a numeric label is a class's position in the class table, or the number in its name.",
    ),
}
ITEM_COLUMN_OPTIONS = ITEM_OPTION_NAMES
IMPORT_COLUMN_OPTIONS = (*ITEM_COLUMN_OPTIONS, "key_column")
DATASET_COLUMN_OPTIONS = tuple(_COLUMN_OPTIONS)


def add_column_options(option_names: tuple[str, ...]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add `option_names` to a command's signature. The command receives those that are set as its `columns` dict."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def run_command(**arguments: Any) -> None:
            columns = {name: value for name in option_names if (value := arguments.pop(name)) is not None}
            command(**arguments, columns=columns)

        parameters = [
            parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "columns"
        ]
        for name in option_names:
            metavar, help_text = _COLUMN_OPTIONS[name]
            annotation: Any = Annotated[str | None, typer.Option(metavar=metavar, help=help_text)]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate_command
