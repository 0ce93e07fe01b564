"""Validates the rows' labels, and builds a Dataset by joining them to a class table."""

import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from zerobit.common.names import find_class_indices, format_name_list, normalize_name
from zerobit.data.class_tables import ClassTable
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.errors import InvalidInput
from zerobit.io.cells import MISSING_VALUE_TOKENS
from zerobit.io.column_names import SPLITS_BY_ALIAS
from zerobit.io.label_cells import LabelCell, list_cell_names, parse_label_cells

log = logging.getLogger(__name__)

EMPTY_CLASS_TABLE = ClassTable.from_names("", ())
_MISSING_LABEL_TOKENS = MISSING_VALUE_TOKENS - {"unknown", "na"}  # those two may be class names


def resolve_label_cells(
    cells: Sequence[LabelCell], class_table: ClassTable, multi_label: bool | None
) -> list[LabelCell]:
    """Each cell with class names, or "" if its label is missing. Call it before the slow embedding, to fail early."""
    cells = parse_label_cells(cells, class_table.names, multi_label)
    if multi_label is False and (names := next((cell for cell in cells if isinstance(cell, list)), None)):
        raise InvalidInput(f"A row has the classes {format_name_list(names)}, but the 'multi_label' option is off.")
    labels = [label for cell in cells for label in list_cell_names(cell)]
    names_by_label = dict(zip(labels, _resolve_label_names(labels, class_table), strict=True))

    def resolve_cell(cell: LabelCell) -> LabelCell:
        if isinstance(cell, str):
            return names_by_label[cell]
        return (list(filter(None, map(names_by_label.__getitem__, cell))) or "") if cell else []

    return list(map(resolve_cell, cells))


def _strip_zero_fraction(label: str) -> str:
    """Undo the formatting of an integer as a float: "-1.0" by pandas, or "-1.000e+00" by `numpy.savetxt`."""
    return re.sub(r"(?<=\d)\.0+(e\+00)?$", "", label)


def _resolve_label_names(labels: Sequence[str], class_table: ClassTable) -> list[str]:
    """Each label as a class name, or "" if it is missing."""
    unique_labels = {label for label in set(labels) if label.casefold() not in _MISSING_LABEL_TOKENS}
    short_labels = set(map(_strip_zero_fraction, unique_labels))
    if short_labels == {"-1", "0", "1"} and not class_table.names:
        raise InvalidInput("The label -1 may be a class, or no label. List the classes in the 'classes' option.")
    # -1 is scikit-learn's missing label, but a class among signs or on a scale.
    if "-2" not in short_labels and short_labels != {"-1", "1"}:
        unique_labels = {label for label in unique_labels if _strip_zero_fraction(label) != "-1"}
    unique_labels |= {*class_table.names, *filter(None, class_table.ids)}.intersection(labels)
    if missing_labels := [label for label in labels if label and label not in unique_labels]:
        log.warning("%d rows are unlabelled, because of a label such as %r.", len(missing_labels), missing_labels[0])
    names_by_label = {label: label for label in unique_labels}
    class_keys = set(map(normalize_name, class_table.names))
    if class_table.must_match_labels and class_keys.isdisjoint(map(normalize_name, unique_labels)):
        rows = zip(class_table.ids, class_table.names, strict=False)
        # pandas writes 7 as 7.0 in a column that has an empty cell.
        names_by_label = {key.removesuffix(".0") + suffix: name for key, name in rows for suffix in ("", ".0")}
        if unknown_labels := sorted(unique_labels - names_by_label.keys()):
            raise InvalidInput(
                f"No label is a class name in {class_table.origin}, and it has no id {unknown_labels[0]!r}. "
                "List the labelled classes there, by name or with the columns 'id' and 'name'."
            )
    elif class_table.attribute_names and not class_table.is_numbered:
        find_class_indices(sorted(unique_labels), class_table.names, class_table.origin)
    return [names_by_label[label] if label in unique_labels else "" for label in labels]


def build_labeled_dataset(
    features: np.ndarray,
    labels: Sequence[LabelCell] | None,
    class_table: ClassTable,
    split: Sequence[str] | np.ndarray | None,
    source: Mapping[str, Any],
    label_numbers: str | None = None,
) -> Dataset:
    """A Dataset of `features` `(rows, dims)`, with the classes of `class_table`.

    `labels` has each row's class name or class number, or "" for an unlabelled row. Lists of them make the dataset
    multi-label. `split` has each row's split or an alias of it, and "" means "train". `label_numbers` is the option of
    that name in ColumnOptions.
    """
    labels = [""] * len(features) if labels is None else labels
    names = [name for cell in labels for name in list_cell_names(cell)]
    class_table = class_table.add_missing_classes(filter(None, names))
    class_indices, class_names = _resolve_labels(names, class_table, label_numbers)
    label_matrix = None
    if any(isinstance(cell, list) for cell in labels):
        label_matrix = np.zeros((len(labels), len(class_names)), np.int8)
        rows = np.arange(len(labels)).repeat([len(list_cell_names(cell)) for cell in labels])
        label_matrix[rows[class_indices >= 0], class_indices[class_indices >= 0]] = 1
        label_matrix[rows[class_indices < 0]] = UNLABELED
        class_indices = np.full(len(labels), UNLABELED)
    if split is not None:
        splits_by_value = {value: SPLITS_BY_ALIAS.get(normalize_name(value) or "train", value) for value in set(split)}
        split = np.array([splits_by_value[value] for value in split])
        is_seen = np.isin(class_indices, class_indices[split == "train"])
        split = np.where(split == "test", np.where(is_seen, "test_seen", "test_unseen"), split)
    return Dataset(
        features,
        class_indices,
        class_names,
        class_table.attributes,
        class_table.attribute_names,
        split,
        source=source,
        class_texts=class_table.descriptions,
        from_table=not class_table.is_numbered,
        label_matrix=label_matrix,
    )


def _resolve_labels(
    labels: Sequence[str], class_table: ClassTable, label_numbers: str | None
) -> tuple[np.ndarray, tuple[str, ...]]:
    """The `(rows,)` class indices, and the class names. A class takes the spelling of the first label that names it."""
    unique_labels = list(dict.fromkeys(filter(None, labels)))
    class_names = list(class_table.names)
    if class_table.is_numbered and all(label.isdecimal() for label in unique_labels):
        class_indices = _resolve_numeric_labels(unique_labels, class_table, label_numbers)
    else:
        class_indices = find_class_indices(unique_labels, class_table.names, class_table.origin)
        for label, class_index in reversed(list(zip(unique_labels, class_indices, strict=True))):
            class_names[class_index] = label
    indices_by_label = dict(zip(unique_labels, class_indices, strict=True)) | {"": UNLABELED}
    return np.array([indices_by_label[label] for label in labels], np.int64), tuple(class_names)


def _resolve_numeric_labels(labels: list[str], class_table: ClassTable, label_numbers: str | None) -> list[int]:
    """The class index of each label, which is a 1-based position or the number that starts a class's name.

    `label_numbers` must select one interpretation if the two differ.
    """
    class_count = len(class_table.names)
    indices_by_position = {index + 1: index for index in range(class_count)}
    indices_by_prefix = {
        int(match[0]): index for index, name in enumerate(class_table.names) if (match := re.match(r"\d+", name))
    }
    ambiguous_labels = [
        label
        for label in labels
        if indices_by_prefix and indices_by_prefix.get(int(label)) != indices_by_position.get(int(label))
    ]
    if label_numbers not in ("position", "name") and (label_numbers or ambiguous_labels):
        raise InvalidInput(
            f"The names in {class_table.origin} start with numbers that differ from their positions, so the label "
            f"{format_name_list(ambiguous_labels or labels, 1)} is ambiguous. "
            "Set the 'label_numbers' option to position or name."
        )
    indices_by_number = indices_by_prefix if label_numbers == "name" else indices_by_position
    if unknown_labels := [label for label in labels if int(label) not in indices_by_number]:
        raise InvalidInput(
            f"{class_table.origin} numbers its classes from 1 to {class_count}, got {format_name_list(unknown_labels)}."
        )
    return [indices_by_number[int(label)] for label in labels]
