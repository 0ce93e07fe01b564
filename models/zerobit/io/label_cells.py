"""Parses and formats the table cells that list several classes."""

from collections.abc import Collection, Sequence

import orjson

from zerobit.common.names import normalize_name
from zerobit.io.cells import parse_container

type LabelCell = str | list[str]  # a class name or "" for an unlabelled row, or else all the classes that apply

SEPARATORS = "|", ";", ","  # in order of priority
NO_CLASS_CELL = "(none)"


def parse_label_cells(
    cells: Sequence[LabelCell], class_names: Collection[str], multi_label: bool | None
) -> list[LabelCell]:
    """Return a list for each cell that is not empty, unless the column is single-label.

    A cell may be an array in JSON or Python syntax, or names with one separator for the whole column. A cell that is
    one of `class_names` is never split. If `multi_label` is None, it is whether any cell has several names. If it is
    false, no text is split, and only an array of several names stays a list.
    """
    class_keys = set(map(normalize_name, class_names))
    texts = {cell for cell in cells if isinstance(cell, str)}
    texts = {text for text in texts if text and normalize_name(text) not in class_keys}
    lists = {text: names for text in texts if (names := _parse_array(text)) is not None}
    texts -= lists.keys()
    if multi_label is not False and (separator := _find_separator(texts, class_keys, bool(multi_label))):
        lists |= {text: _split_names(text, separator) for text in texts if separator in text}
    values = [lists.get(cell, cell) if isinstance(cell, str) else cell for cell in cells]
    if multi_label is None:
        multi_label = any(isinstance(value, list) and len(value) > 1 for value in values)
    if not multi_label:
        return ["".join(value) if isinstance(value, list) and len(value) < 2 else value for value in values]
    return [
        [] if value == NO_CLASS_CELL else [value] if value and isinstance(value, str) else value for value in values
    ]


def list_cell_names(cell: LabelCell) -> list[str]:
    return [cell] if isinstance(cell, str) else cell


def format_label_cell(names: Sequence[str]) -> str:
    """The inverse of `parse_label_cells` for one label set."""
    if any(separator in name for name in names for separator in SEPARATORS):
        return orjson.dumps(names).decode()
    return SEPARATORS[0].join(names) or NO_CLASS_CELL


def _parse_array(text: str) -> list[str] | None:
    values = parse_container(text) if text.startswith(("[", "{")) else None
    if isinstance(values, dict):  # as Label Studio exports them
        values = values.get("choices")
    if not isinstance(values, list):
        return None
    return [
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in values
        if value not in (None, "")
    ]


def _split_names(text: str, separator: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(separator))))


def _find_separator(texts: Collection[str], class_keys: set[str], is_required: bool) -> str | None:
    """Class names contain commas and semicolons too, so those are inferred only between names that also occur alone."""
    known_keys = class_keys.union(map(normalize_name, texts))
    for separator in SEPARATORS:
        for names in (_split_names(text, separator) for text in texts if separator in text):
            is_known = len(names) > 1 and known_keys.issuperset(map(normalize_name, names))
            if is_required or is_known or separator == SEPARATORS[0]:
                return separator
    return None
