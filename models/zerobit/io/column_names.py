"""The conventional column names of each role, and the options that override them.

The names are normalised (see `normalize_name`), and each tuple is in order of priority.
"""

import re
from collections.abc import Collection, Sequence
from typing import Literal, TypedDict

from zerobit.errors import InvalidInput

ID_COLUMN_NAMES = ("id", "ids", "item id", "uuid")
PATH_COLUMN_NAMES = (
    *("path", "file", "filename", "file name", "image", "image id", "image path", "filepath", "file path"),
    *("paths", "files", "filenames", "images", "image paths", "image files", "url"),
)
LABEL_COLUMN_NAMES = ("class", "classes", "class name", "label", "labels", "intent", "category", "target", "targets")
# Never inferred to be features, even if they are numeric.
NON_FEATURE_COLUMN_NAMES = frozenset({*ID_COLUMN_NAMES, *PATH_COLUMN_NAMES, *LABEL_COLUMN_NAMES, "name"})
CLASS_COLUMN_NAMES = ("class", "class name", "classname", "label", "name")
VECTOR_COLUMN_NAMES = ("features", "embeddings", "embedding", "vectors", "vector", "x", "values")
TEXT_COLUMN_NAME = "text"
SPLIT_COLUMN_NAME = "split"
DESCRIPTION_COLUMN_NAME = "description"
NOTE_COLUMN_NAMES = ("note", "notes", "comment", "comments", "remarks", DESCRIPTION_COLUMN_NAME)
# The names that pandas writes for an index, including the empty name.
INDEX_COLUMN_PATTERN = re.compile(r"|index|unnamed: 0|index level \d+")
# Columns whose values are identifiers and not measurements, even if they are numeric.
IDENTIFIER_COLUMN_PATTERN = re.compile(
    rf"(.* )?(id|idx|uuid|key|path|filename)|#|no\.|nr\.?|row|row number|{INDEX_COLUMN_PATTERN.pattern}"
)
NO_COLUMN = "none"  # the option value that assigns a role to no column

# "test" later becomes test_seen if the row's class has a train row, and test_unseen otherwise.
SPLITS_BY_ALIAS = {
    **dict.fromkeys(("train", "training", "trainval", "seen"), "train"),
    **dict.fromkeys(("test", "testing", "val", "valid", "validation", "dev"), "test"),
    **{"test seen": "test_seen", "test unseen": "test_unseen", "unseen": "test_unseen"},
}


class ColumnOptions(TypedDict, total=False):
    """Column names by role. For several, give a list or a comma-separated string; `f*` is a glob, `f0:f9` a range."""

    id_column: str | None
    feature_columns: str | Sequence[str] | None
    text_column: str | Sequence[str] | None  # several are joined into one text
    label_column: str | None
    split_column: str | None
    key_column: str | None  # in a metadata or label table: the items' ids
    name_column: str | None  # in the class table
    description_column: str | None  # in the class table
    attribute_columns: str | Sequence[str] | None  # in the class table
    # Whether a numeric label is a 1-based row of the class table, or the number that starts a class's name.
    label_numbers: Literal["position", "name"] | None


ITEM_OPTION_NAMES = ("id_column", "feature_columns", "text_column")
CLASS_OPTION_NAMES = ("name_column", "description_column", "attribute_columns")


def reject_options(options: ColumnOptions, names: Collection[str], cause: str) -> None:
    """Raise InvalidInput if one of the options `names` is set. `cause` says why it would have no effect."""
    for name, value in options.items():
        if name in names and value is not None:
            raise InvalidInput(f"The {name!r} option has no effect {cause}. Omit it.")


def validate_column_options(options: ColumnOptions) -> ColumnOptions:
    """Return `options`, or raise TypeError for an unknown key, which `Unpack` does not check at run time."""
    for name in options.keys() - ColumnOptions.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {name!r}")
    return options
