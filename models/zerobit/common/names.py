"""Normalises, matches and formats the names of classes and columns, and the ids of items."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from zerobit.errors import InvalidInput


def normalize_name(name: str) -> str:
    """The key for comparing names: NFKC, case-folded, with each run of whitespace and underscores as one space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def normalize_id(item_id: str) -> str:
    """`item_id` in Unicode NFC, because file systems differ in whether they decompose accented letters."""
    return item_id if item_id.isascii() else unicodedata.normalize("NFC", item_id)


def convert_name_to_text(name: str) -> str:
    """A class name as input for a text encoder: "001.Blue_Jay" becomes "Blue Jay", and "cardLost" "card Lost"."""
    unnumbered_name = re.sub(r"^\d+\.(?=\D)", "", name)
    text = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", unnumbered_name)
    return " ".join(text.replace("_", " ").split()) or name


def match_spellings(names: Iterable[str], known_names: Iterable[str]) -> list[str]:
    """Replace each of `names` with the one of `known_names` that has the same normalised form, if exactly one has."""
    exact_names = set(known_names)
    spellings_by_key = defaultdict(list)
    for name in exact_names:
        spellings_by_key[normalize_name(name)].append(name)
    matched_names = []
    for name in names:
        spellings = [name] if name in exact_names else spellings_by_key[normalize_name(name)]
        matched_names.append(spellings[0] if len(spellings) == 1 else name)
    return matched_names


def format_name_list(names: Iterable[object], max_count: int = 5) -> str:
    """For a message: the first `max_count` of `names` in quotes, and a count of the others."""
    quoted_names = [repr(str(name)) for name in names]
    omitted_count = len(quoted_names) - max_count
    return ", ".join(quoted_names[:max_count]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def find_class_indices(names: Sequence[str], class_names: Sequence[str], table_name: str) -> list[int]:
    """The index in `class_names` of each of `names`, by an exact match or else by a normalised one.

    Raises InvalidInput, naming `table_name` and the closest class name, if a name has no match.
    """
    indices_by_name = {name: index for index, name in enumerate(class_names)}
    indices_by_key = {normalize_name(name): index for index, name in enumerate(class_names)}
    indices = [indices_by_name.get(name, indices_by_key.get(normalize_name(name), -1)) for name in names]
    if missing_names := [name for name, index in zip(names, indices, strict=True) if index < 0]:
        if closest_keys := difflib.get_close_matches(normalize_name(missing_names[0]), indices_by_key, n=1):
            hint = f"For {missing_names[0]!r}, did you mean {class_names[indices_by_key[closest_keys[0]]]!r}?"
        else:
            hint = f"It has {format_name_list(class_names, 3)}."
        raise InvalidInput(
            f"{table_name} has no row for {format_name_list(missing_names)}. Classes are joined by name. {hint}"
        )
    return indices
