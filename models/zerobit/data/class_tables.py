"""Reads class tables (one row per class, one column per attribute) from tables and from published benchmarks."""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from zerobit.common.names import normalize_name
from zerobit.data.attribute_columns import parse_attribute_column
from zerobit.data.class_lists import select_class_names
from zerobit.errors import InvalidInput
from zerobit.io.class_roles import infer_class_roles
from zerobit.io.column_names import CLASS_COLUMN_NAMES, CLASS_OPTION_NAMES, ColumnOptions, reject_options
from zerobit.io.column_roles import format_read_summary
from zerobit.io.column_values import read_text_column
from zerobit.io.formats.array_files import read_arrays
from zerobit.io.table import Table, translate_read_errors
from zerobit.io.table_files import open_table
from zerobit.model.attribute_schema import make_default_attribute_names

log = logging.getLogger(__name__)

XLSA_SPLITS_FILE_NAME = "att_splits.mat"  # xlsa17's class attributes and splits
XLSA_FEATURES_FILE_NAME = "res101.mat"  # xlsa17's features and labels
# For each attribute matrix of AwA and CUB, the file that lists its attribute names.
_NAME_FILES_BY_MATRIX_FILE = {
    "predicate-matrix-continuous.txt": "predicates.txt",
    "predicate-matrix-binary.txt": "predicates.txt",
    "class_attribute_labels_continuous.txt": "attributes.txt",
}


@dataclass(frozen=True, eq=False)
class ClassTable:
    """Class names with their attributes and descriptions, either of which may be absent."""

    origin: str  # identifies the table in error messages
    names: tuple[str, ...]
    attributes: np.ndarray  # float (classes, attributes); NaN is unknown
    attribute_names: tuple[str, ...]
    descriptions: tuple[str, ...] = ()  # one for each class, which may be ""; or empty
    ids: tuple[str, ...] = ()  # one for each class, which labels may use instead of the names; or empty
    must_match_labels: bool = False  # a label must be one of `names`, or else every label one of `ids`
    is_numbered: bool = False  # the file numbers its classes from 1, so labels may be those numbers

    def __post_init__(self) -> None:
        infinite_cells = np.argwhere(np.isinf(self.attributes))
        if len(infinite_cells):
            row, column = infinite_cells[0] + 1
            raise InvalidInput(
                f"{self.origin}: attribute {column} of class {row} is infinite. Use NaN or -1 for an unknown value."
            )

    @classmethod
    def from_names(cls, origin: str, names: Sequence[str], descriptions: Sequence[str] = ()) -> ClassTable:
        """A table without attributes."""
        return cls(origin, tuple(names), np.empty((len(names), 0), np.float32), (), descriptions=tuple(descriptions))

    def add_missing_classes(self, labels: Iterable[str]) -> ClassTable:
        """A copy with a class for each of `labels` that matches none. A table with attributes is returned unchanged."""
        if self.attribute_names:
            return self
        labels_by_key = {normalize_name(label): label for label in sorted(set(labels), reverse=True)}
        new_names = sorted(labels_by_key[key] for key in labels_by_key.keys() - map(normalize_name, self.names))
        descriptions = [*self.descriptions, *[""] * len(new_names)] if self.descriptions else []
        return self.from_names(self.origin, [*self.names, *new_names], descriptions)


def read_class_table(path: str | Path, **options: Unpack[ColumnOptions]) -> ClassTable:
    """Read a list of names, a table, the text files of AwA or CUB, or `att_splits.mat`.

    `path` may also be a directory that has one of those benchmark files, directly or under `attributes`.
    """
    path = Path(path)
    benchmark_paths = (
        directory / file_name
        for directory in (path, path / "attributes")
        for file_name in (*_NAME_FILES_BY_MATRIX_FILE, XLSA_SPLITS_FILE_NAME)
    )
    path = next(filter(Path.exists, benchmark_paths), path)
    if path.name in _NAME_FILES_BY_MATRIX_FILE:
        class_table = _read_text_matrix(path)
    elif path.suffix.lower() == ".mat":
        class_table = _read_xlsa_class_table(path)
    else:
        return _read_tabular_file(path, options)
    reject_options(options, CLASS_OPTION_NAMES, f"on {path}, which is not a table")
    log.info("Read %d classes with %d attributes from %s.", *class_table.attributes.shape, path)
    return class_table


def _read_tabular_file(path: Path, options: ColumnOptions) -> ClassTable:
    requested_name = options.get("name_column")
    header_names = [requested_name] if requested_name else [*CLASS_COLUMN_NAMES, "classes", "names"]
    table = open_table(path, "classes", header_names)
    row_numbers = table.read_row_numbers().tolist()
    if not row_numbers:
        raise InvalidInput(f"{path} names no class.")
    name_column, description_column, candidate_columns = infer_class_roles(table, options)
    id_column = table.find_column("id", "class id", "label id")
    all_columns = range(len(table.column_names))
    cells_by_column = [
        dict(zip(row_numbers, map(str.strip, read_text_column(table, column)), strict=True)) for column in all_columns
    ]
    if len(all_columns) == 1:
        cells_by_column[0] = select_class_names(table, cells_by_column[0])
    class_names = _validate_class_names(table, name_column, cells_by_column[name_column])

    attribute_columns = []
    values_by_attribute: dict[str, list[float]] = {}
    for column in candidate_columns:
        column_name = table.column_names[column]
        if column_name and table.normalized_names[column] not in table.normalized_names[:column]:
            other_cells = (cell for candidate in candidate_columns for cell in cells_by_column[candidate].values())
            if column_attributes := parse_attribute_column(table, column, cells_by_column[column], other_cells):
                attribute_columns.append(column)
                values_by_attribute |= column_attributes
        elif column_name or any(cells_by_column[column].values()):
            cause = "the column name is repeated" if column_name else "the column has no name"
            raise table.make_cell_error(table.header_row or 0, column, cause)
    used_columns = {name_column, description_column, id_column, *attribute_columns}
    summary = format_read_summary(
        table,
        len(class_names),
        classes=name_column,
        descriptions=description_column,
        ids=id_column,
        attributes=attribute_columns,
        left_out=[column for column in all_columns if column not in used_columns],
    )
    log.info("%s", summary)

    descriptions, ids = (
        () if column is None else tuple(cells_by_column[column].values()) for column in (description_column, id_column)
    )
    attributes = np.array(list(values_by_attribute.values())).T.reshape(len(class_names), len(values_by_attribute))
    undescribed_rows = np.flatnonzero(np.isnan(attributes).all(axis=1))
    if values_by_attribute and len(undescribed_rows):
        row = undescribed_rows[0]
        cause = f"{class_names[row]!r} has no attribute. Describe it or remove the row"
        raise table.make_cell_error(row_numbers[row], name_column, cause)
    attribute_names, must_match = tuple(values_by_attribute), bool(ids) or not values_by_attribute
    return ClassTable(str(path), class_names, attributes, attribute_names, descriptions, ids, must_match)


def _validate_class_names(table: Table, column: int, cells_by_row: dict[int, str]) -> tuple[str, ...]:
    """The names with their whitespace collapsed. They must be non-empty, and unique after normalisation."""
    first_rows_by_key: dict[str, int] = {}
    for row_number, name in cells_by_row.items():
        if not name:
            raise table.make_cell_error(row_number, column, "the class has no name")
        first_row = first_rows_by_key.setdefault(normalize_name(name), row_number)
        if first_row != row_number:
            cause = f"{name!r} is already in row {first_row}"
            if len(table.column_names) > 1:
                cause += ". If another column names the classes, set the 'name_column' option"
            raise table.make_cell_error(row_number, column, cause)
    return tuple(" ".join(name.split()) for name in cells_by_row.values())


def _replace_awa_sentinels(attributes: np.ndarray) -> np.ndarray:
    """Replace -1, AwA's marker for an unknown value, with NaN if every other value is non-negative."""
    is_sentinel = attributes == -1
    return np.where(is_sentinel, np.nan, attributes) if ((attributes >= 0) | is_sentinel).all() else attributes


def _read_name_list(matrix_path: Path, file_name: str) -> tuple[str, ...]:
    """Read lines such as "1 antelope" from `file_name`, which is beside the matrix or, in CUB, up to 2 levels above."""
    candidate_paths = (directory / file_name for directory in matrix_path.resolve().parents[:3])
    path = next(filter(Path.exists, candidate_paths), matrix_path.with_name(file_name))
    with translate_read_errors(path, "a list of names"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    return tuple(re.sub(r"^\d+\s+", "", line.strip()) for line in lines if line.strip())


def _read_text_matrix(path: Path) -> ClassTable:
    """Read an attribute matrix of AwA or CUB, with its lists of class names and attribute names."""
    attribute_file_name = _NAME_FILES_BY_MATRIX_FILE[path.name]
    class_names = _read_name_list(path, "classes.txt")
    attribute_names = _read_name_list(path, attribute_file_name)
    with translate_read_errors(path, "a matrix of numbers"):
        attributes = np.loadtxt(path, ndmin=2, encoding="utf-8-sig")
    if attributes.shape != (len(class_names), len(attribute_names)):
        raise InvalidInput(
            f"{path} has shape {attributes.shape}, but classes.txt lists {len(class_names)} classes "
            f"and {attribute_file_name} {len(attribute_names)} attributes."
        )
    return ClassTable(str(path), class_names, _replace_awa_sentinels(attributes), attribute_names, is_numbered=True)


def _read_xlsa_class_table(path: Path) -> ClassTable:
    arrays = read_arrays(path)
    with translate_read_errors(path, "xlsa17's attributes"):
        class_names = arrays["allclasses_names"]
        attributes = arrays["original_att" if "original_att" in arrays else "att"][:].T
    attribute_names = make_default_attribute_names(attributes.shape[1])
    return ClassTable(
        str(path), tuple(class_names.tolist()), _replace_awa_sentinels(attributes), attribute_names, is_numbered=True
    )
