"""`Dataset`: a validated feature matrix with its labels, splits and class descriptions."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from zerobit.common.arrays import LIST_TYPES, as_array, as_features, as_list, is_missing
from zerobit.common.names import find_class_indices, format_name_list
from zerobit.common.sources import register_tuned_weights
from zerobit.errors import InvalidInput
from zerobit.model.attribute_schema import make_default_attribute_names

SPLITS = ("train", "test_seen", "test_unseen")
UNLABELED = -1
_UNSET: Any = None  # the default of a field that is always an array after `__post_init__`
_VALIDATION_BATCH_SIZE = 4096  # rows; bounds the memory used for a memory-mapped feature matrix


@dataclass(frozen=True, eq=False)
class Dataset:
    """The input of `train` and `evaluate`: features, and optionally their labels and descriptions of the classes.

    A class with a training row is seen, and any other class is unseen. Only `features` is required. An array may be
    given as a numpy array, list, data frame, series, Arrow column or tensor. Rows are matched by position, and not
    by a data frame's index. The fields cannot be reassigned; use `dataclasses.replace` to make a changed copy.

    Args:
        features: `(rows, dims)` finite numbers of any numeric dtype. A memory map is not copied.
        labels: `(rows,)` indices into `class_names`, with -1 for an unlabelled row; or class names, with None or ""
            for an unlabelled row. Stored as int64 indices. By default no row is labelled. Lists of class names, with
            None for an unlabelled row, make the dataset `multi_label` and are stored in `label_matrix`.
        class_names: `(classes,)` distinct names. The default is the index of an `attributes` data frame or, without
            `attributes`, the sorted names in `labels`.
        attributes: `(classes, attributes)` numbers on any scale, with NaN for an unknown value. Stored as float32.
        attribute_names: `(attributes,)` distinct names. The default is the column names of an `attributes` data
            frame, or else "attribute_0", "attribute_1" and so on.
        split: `(rows,)` of "train", "test_seen" or "test_unseen". By default every row is a training row.
        instance_attributes: `(rows, attributes)` attribute values of the individual rows, for the VSAR method.
        source: A JSON-serialisable mapping that describes what produced the features. Empty if that is unknown.
        examples_only: The names of classes that have training rows and, intentionally, no known attribute.
        words: `(classes, dims)` text embeddings of the classes, in the same space as `features`. A row of NaN is a
            class without one. Stored as float32.
        class_texts: `(classes,)` names or descriptions from which `words` was computed.
        feature_names: `(dims,)` column names, by which a model trained on this dataset selects a table's columns.
            The default is the column names of a `features` data frame. Ignored unless there are `dims` of them.
        from_table: If true, training sorts the classes by name, so that the row order of a class table does not
            affect the model.
        texts: `(rows,)` texts from which `features` was computed, which fine-tuning needs. Ignored unless there is one
            for each row. `save_dataset` does not write them.
        backbone_weights: The weights of a fine-tuned backbone in `source`. The default is those of a loaded model.
        multi_label: Whether a row may have any number of classes. `labels` is then all -1.
        label_matrix: For `multi_label`, `(rows, classes)`: 1 where a class applies, 0 where it does not, and -1 where
            that is unknown. Stored as int8. The default is built from `labels`.

    Raises:
        InvalidInput: A shape or value is invalid. The message names the first one.
    """

    features: np.ndarray
    labels: np.ndarray = _UNSET
    class_names: tuple[str, ...] = ()
    attributes: np.ndarray = _UNSET
    attribute_names: tuple[str, ...] = ()
    split: np.ndarray | None = None
    instance_attributes: np.ndarray | None = None
    source: Mapping[str, Any] = field(default_factory=dict)
    examples_only: tuple[str, ...] = ()
    words: np.ndarray | None = None
    class_texts: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    from_table: bool = False
    texts: tuple[str, ...] = field(default=(), repr=False)
    backbone_weights: np.ndarray | None = field(default=None, repr=False)
    multi_label: bool = False
    label_matrix: np.ndarray | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        features = _validate_features(self.features)
        row_count, dims = features.shape
        self._infer_names_from_frames()
        self._convert_label_lists()
        self._convert_text_labels()
        class_names = _validate_names(self.class_names, "class_names")
        class_count = len(class_names)
        attributes = np.empty((class_count, 0), np.float32)
        if self.attributes is not None and _convert_array(self.attributes, "attributes").shape[1:] != (0,):
            attributes = _validate_matrix(self.attributes, "attributes", class_count, "class")
        attribute_count = attributes.shape[1]
        attribute_names = _validate_names(self.attribute_names, "attribute_names")
        attribute_names = attribute_names or make_default_attribute_names(attribute_count)
        if len(attribute_names) != attribute_count:
            raise InvalidInput(
                f"attributes has {attribute_count} columns, but there are {len(attribute_names)} attribute_names."
            )
        examples_only = _validate_names(self.examples_only, "examples_only")
        is_undescribed = np.isnan(attributes).all(axis=1) & ~np.isin(class_names, examples_only)
        if is_undescribed.any() and attribute_count and self.words is None:
            undescribed_names = np.array(class_names)[is_undescribed]
            raise InvalidInput(f"No attribute is known for {format_name_list(undescribed_names)}. Give at least one.")
        validated_fields: dict[str, Any] = {
            "features": features,
            "labels": _validate_labels(self.labels, row_count, class_count),
            "class_names": class_names,
            "attributes": attributes,
            "attribute_names": attribute_names,
            "source": _validate_source(self.source),
            "examples_only": examples_only,
            "from_table": bool(self.from_table),
            "class_texts": tuple(map(str, self.class_texts)),
            "feature_names": tuple(map(str, self.feature_names)) if len(self.feature_names) == dims else (),
            "texts": tuple(self.texts) if len(self.texts) == row_count else (),
        }
        validated_fields["backbone_weights"] = register_tuned_weights(dict(self.source), self.backbone_weights)
        if self.multi_label or self.label_matrix is not None:
            label_matrix = _validate_label_matrix(self.label_matrix, validated_fields["labels"], class_count)
            validated_fields |= {
                "multi_label": True,
                "label_matrix": label_matrix,
                "labels": np.full(row_count, UNLABELED),
            }
        if self.words is not None:
            validated_fields["words"] = _validate_text_embeddings(self.words, class_count, dims)
        if len(self.class_texts) not in (0, class_count):
            raise InvalidInput(f"Expected class_texts for {class_count} classes, got {len(self.class_texts)}.")
        if self.split is not None:
            validated_fields["split"] = _validate_split(self.split, row_count)
        if self.instance_attributes is not None:
            matrix = _validate_matrix(self.instance_attributes, "instance_attributes", row_count, "row of features")
            if matrix.shape[1] != attribute_count:
                raise InvalidInput(
                    f"instance_attributes has {matrix.shape[1]} columns, but attributes has {attribute_count}."
                )
            validated_fields["instance_attributes"] = matrix
        for field_name, value in validated_fields.items():
            object.__setattr__(self, field_name, value)
        self._check_split_against_classes()

    def _infer_names_from_frames(self) -> None:
        """Set each empty field of names from the columns or the index of a data frame."""
        for field_name, axis_names in (
            ("feature_names", _get_axis_names(self.features, "columns")),
            ("attribute_names", _get_axis_names(self.attributes, "columns")),
            ("class_names", _get_axis_names(self.attributes, "index")),
        ):
            if not len(getattr(self, field_name)):
                object.__setattr__(self, field_name, axis_names)

    def _convert_text_labels(self) -> None:
        """Replace labels that are class names with class indices."""
        if self.labels is None:
            return
        labels = _convert_array(self.labels, "labels")
        if labels.dtype.kind not in "OU" or labels.ndim != 1:
            return
        label_names = ["" if is_missing(label) else str(label) for label in labels.tolist()]
        indices_by_name = self._resolve_class_names(label_names)
        object.__setattr__(self, "labels", np.array([indices_by_name.get(name, UNLABELED) for name in label_names]))

    def _convert_label_lists(self) -> None:
        """Replace labels that are lists of class names with `label_matrix`."""
        may_have_lists = isinstance(self.labels, Iterable) and getattr(self.labels, "ndim", 1) == 1
        if isinstance(self.labels, np.ndarray):
            may_have_lists &= self.labels.dtype == object
        cells = as_list(self.labels) if may_have_lists else []
        if not any(isinstance(cell, LIST_TYPES) for cell in cells):
            return
        name_lists = [
            cell if isinstance(cell, list) else [cell] if cell else None for cell in map(convert_label_cell, cells)
        ]
        indices_by_name = self._resolve_class_names([name for names in name_lists for name in names or ()])
        label_matrix = np.zeros((len(cells), len(self.class_names)), np.int8)
        for row, names in enumerate(name_lists):
            if names is None:
                label_matrix[row] = UNLABELED
            else:
                label_matrix[row, [indices_by_name[name] for name in names]] = 1
        object.__setattr__(self, "label_matrix", label_matrix)
        object.__setattr__(self, "labels", None)

    def _resolve_class_names(self, label_names: list[str]) -> dict[str, int]:
        """Return the class index of each of `label_names`, and derive `class_names` from them if it is empty."""
        unique_names = sorted(set(label_names) - {""})
        if not len(self.class_names) and self.attributes is not None:
            raise InvalidInput("Give class_names, to identify the class that each row of attributes describes.")
        class_names = _validate_names(self.class_names if len(self.class_names) else unique_names, "class_names")
        class_indices = find_class_indices(unique_names, class_names, "class_names")
        object.__setattr__(self, "class_names", class_names)
        return dict(zip(unique_names, class_indices, strict=True))

    def select_rows(self, rows: np.ndarray) -> Dataset:
        """A copy with only the rows at the `(n,)` indices `rows`."""
        columns: dict[str, Any] = {
            name: values[rows]
            for name in ("features", "labels", "label_matrix", "split", "instance_attributes")
            if (values := getattr(self, name)) is not None
        }
        return replace(self, **columns, texts=tuple(self.texts[row] for row in rows) if self.texts else ())

    def get_labeled_rows(self, split: str) -> np.ndarray:
        """The ascending indices of the labelled rows in `split`: "train", "test_seen" or "test_unseen"."""
        return np.flatnonzero(self._get_split_mask(split) & self._is_labeled)

    @property
    def unlabeled_rows(self) -> np.ndarray:
        """The ascending indices of the training rows that have no label."""
        return np.flatnonzero(self._get_split_mask("train") & ~self._is_labeled)

    @property
    def _is_labeled(self) -> np.ndarray:
        if self.label_matrix is None:
            return self.labels != UNLABELED
        return np.asarray((self.label_matrix != UNLABELED).any(axis=1))

    def _get_split_mask(self, split: str) -> np.ndarray | bool:
        return split == "train" if self.split is None else self.split == split

    @property
    def seen(self) -> np.ndarray:
        """`(classes,)` bool: whether each class has a training row."""
        rows = self.get_labeled_rows("train")
        if self.label_matrix is None:
            return np.bincount(self.labels[rows], minlength=len(self.class_names)) > 0
        return np.asarray((self.label_matrix[rows] == 1).any(axis=0))

    def _check_split_against_classes(self) -> None:
        is_seen = self.seen
        # With only test rows, the model determines which classes are seen. A label set may have both kinds.
        if self.multi_label or not is_seen.any():
            return
        for split, is_invalid, cause in (
            ("test_unseen", is_seen, "also train rows"),
            ("test_seen", ~is_seen, "no train row"),
        ):
            split_classes = np.unique(self.labels[self.get_labeled_rows(split)])
            if invalid_names := [self.class_names[label] for label in split_classes[is_invalid[split_classes]]]:
                raise InvalidInput(
                    f"These classes have {split} rows but {cause}: {format_name_list(invalid_names)}. "
                    "A class is seen exactly when it has a train row."
                )


def _get_axis_names(frame: Any, axis: str) -> tuple[str, ...]:
    """The "columns" or "index" labels of a data frame or Arrow table. Empty for non-strings, or a single column."""
    attribute_name = "column_names" if axis == "columns" and hasattr(frame, "column_names") else axis
    names = getattr(frame, attribute_name, ())
    has_string_names = not callable(names) and all(isinstance(name, str) for name in names)
    return tuple(names) if has_string_names and (axis == "index" or len(names) > 1) else ()


def convert_label_cell(cell: Any) -> str | list[str]:
    """One row's label as a class name, as "" if it is missing, or as a list of names."""
    if isinstance(cell, LIST_TYPES):
        return [str(name) for name in cell if not is_missing(name) and name != ""]
    return "" if is_missing(cell) else str(cell)


def _convert_array(values: Any, field_name: str) -> np.ndarray:
    """`as_array`, with errors that name the field."""
    if np.ma.is_masked(values):  # validation would skip masked values, but training would use them
        raise InvalidInput(f"{field_name} has masked values. Fill them in; an unknown attribute is NaN.")
    try:
        return as_array(values)
    except ValueError as error:
        raise InvalidInput(f"Every row of {field_name} must have the same length.") from error


def _validate_features(values: Any) -> np.ndarray:
    features = _convert_array(values, "features")
    if features.ndim != 2 or not features.size:
        raise InvalidInput(f"Expected features as a non-empty (rows, dims) matrix, got shape {features.shape}.")
    for start in range(0, len(features), _VALIDATION_BATCH_SIZE):
        as_features(features[start : start + _VALIDATION_BATCH_SIZE], first_row=start)
    return features


def _validate_names(values: Any, field_name: str) -> tuple[str, ...]:
    array = _convert_array(values, field_name)
    if array.ndim != 1:
        raise InvalidInput(f"Expected {field_name} as a list of names, got shape {array.shape}.")
    names = tuple("" if is_missing(value) else str(value) for value in as_list(values))
    if empty_indices := [index for index, name in enumerate(names) if not name.strip()]:
        raise InvalidInput(f"{field_name}[{empty_indices[0]}] is empty. Give it a name.")
    if repeated_names := [name for name, count in Counter(names).items() if count > 1]:
        raise InvalidInput(f"{field_name} repeats {format_name_list(repeated_names)}. Names must be unique.")
    return names


def _validate_matrix(values: Any, field_name: str, row_count: int, row_description: str) -> np.ndarray:
    """A float32 `(row_count, columns)` matrix that may contain NaN but no infinity."""
    matrix = _convert_array(values, field_name)
    if matrix.dtype.kind not in "fiub":
        raise InvalidInput(f"Expected numbers in {field_name}, got values of type {matrix.dtype}. NaN means unknown.")
    if matrix.ndim != 2 or len(matrix) != row_count or not matrix.size:
        hint = " It may need transposing." if matrix.ndim == 2 and matrix.shape[1] == row_count else ""
        raise InvalidInput(
            f"Expected {field_name} with one row per {row_description} ({row_count}), got shape {matrix.shape}.{hint}"
        )
    with np.errstate(over="ignore"):
        matrix = matrix.astype(np.float32, copy=False)
    if np.isinf(matrix).any():
        row, column = np.argwhere(np.isinf(matrix))[0]
        raise InvalidInput(f"{field_name}[{row}][{column}] is infinite or too large for float32. NaN means unknown.")
    return matrix


def _validate_text_embeddings(values: Any, class_count: int, dims: int) -> np.ndarray:
    """float32 `(class_count, dims)`. Each row is either finite or, for a class without an embedding, all NaN."""
    if not class_count:
        return np.empty((0, dims), np.float32)
    embeddings = _validate_matrix(values, "words", class_count, "class")
    if embeddings.shape[1] != dims:
        raise InvalidInput(f"Expected words in the features' space, of {dims} values, got {embeddings.shape[1]}.")
    as_features(embeddings[~np.isnan(embeddings).all(axis=1)], name="words")
    return embeddings


def _validate_labels(values: Any, row_count: int, class_count: int) -> np.ndarray:
    labels = np.full(row_count, UNLABELED) if values is None else _convert_array(values, "labels")
    if labels.shape != (row_count,):
        raise InvalidInput(f"Expected one label per row of features, shape ({row_count},), got shape {labels.shape}.")
    if labels.dtype.kind not in "fiu" or (labels != np.floor(labels)).any():
        raise InvalidInput("Expected labels as integers: indices into class_names, from 0.")
    invalid_rows = np.flatnonzero((labels < UNLABELED) | (labels >= class_count))
    if len(invalid_rows):
        is_one_based = (labels.min(), labels.max()) == (1, class_count)
        hint = " These seem to count from 1: subtract 1." if is_one_based else ""
        raise InvalidInput(
            f"labels[{invalid_rows[0]}] is {labels[invalid_rows[0]]}, but with {class_count} class_names "
            f"labels range from 0 to {class_count - 1}, and -1 means unlabelled.{hint}"
        )
    return labels.astype(np.int64, copy=False)


def _validate_label_matrix(values: Any, labels: np.ndarray, class_count: int) -> np.ndarray:
    """int8 `(rows, class_count)`, from `values` or else from the `(rows,)` class indices in `labels`."""
    if values is None:
        return np.where(labels[:, None] == UNLABELED, UNLABELED, labels[:, None] == np.arange(class_count)).astype(
            np.int8
        )
    if (labels != UNLABELED).any():
        raise InvalidInput("Give either labels or label_matrix.")
    matrix = _convert_array(values, "label_matrix")
    if matrix.shape != (len(labels), class_count):
        raise InvalidInput(
            f"Expected label_matrix with one row per row of features and one column per class, "
            f"shape {(len(labels), class_count)}, got shape {matrix.shape}."
        )
    if len(invalid_cells := np.argwhere(~np.isin(matrix, (UNLABELED, 0, 1)))):
        row, column = invalid_cells[0]
        raise InvalidInput(f"label_matrix[{row}][{column}] is {matrix[row, column]}. Expected 1, 0, or -1 for unknown.")
    return matrix.astype(np.int8, copy=False)


def _validate_split(values: Any, row_count: int) -> np.ndarray:
    split = _convert_array(values, "split").astype(str, copy=False)
    if split.shape != (row_count,):
        raise InvalidInput(f"Expected one split per row of features, shape ({row_count},), got shape {split.shape}.")
    invalid_rows = np.flatnonzero(~np.isin(split, SPLITS))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InvalidInput(f"split[{row}] is {str(split[row])!r}. Expected one of {format_name_list(SPLITS)}.")
    return split


def _validate_source(source: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(source), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"Expected source as a mapping of JSON values: {error}.") from error
