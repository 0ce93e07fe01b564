"""Converts stored items to the classifier's `Sample`."""

from collections.abc import Sequence

import numpy as np

from zerobit.classifier.sample import NEGATIVE, NO_CLASS, POSITIVE, UNLABELED, Sample
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit_service.contract.label_sets import parse_label_set
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.store.rows import StoredItems


def build_label_matrix(
    confirmations: Sequence[str | None], class_names: Sequence[str], generations: np.ndarray
) -> np.ndarray:
    """Return the `Sample.label_matrix` of stored label sets, for classes of `(classes,)` `generations`."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    rows_by_value = {value: row for row, value in enumerate(set(confirmations))}
    matrix = np.full((len(rows_by_value), len(class_names)), UNLABELED, np.int8)
    for value, row in rows_by_value.items():
        if label_set := parse_label_set(value):
            matrix[row, generations <= label_set.generation] = NEGATIVE
            matrix[row, [class_indices[name] for name in label_set.names if name in class_indices]] = POSITIVE
    return matrix[list(map(rows_by_value.__getitem__, confirmations))]


def build_sample(
    model: Model, classes: Classes, batches: Sequence[StoredItems], generations: np.ndarray | None = None
) -> Sample:
    """Concatenate `batches`. A label that names none of `classes`, such as a deleted class, is dropped.

    Label sets need the `(classes,)` `generations`.
    """
    indices: dict[str | None, int] = dict(zip(classes.names, range(len(classes)), strict=True))
    indices[NO_CLASS_NAME] = NO_CLASS
    rejected_pairs = [
        (row, indices[name])
        for row, names in enumerate(names for items in batches for names in items.rejected)
        for name in names
        if name in indices
    ]
    confirmations = [value for items in batches for value in items.classes]
    sample = Sample(
        np.concatenate([np.empty((0, model.compact_size), np.int8), *(items.encoded.quantized for items in batches)]),
        np.concatenate([np.empty(0, bool), *(items.encoded.code_only for items in batches)]),
        np.array([indices.get(name, UNLABELED) for name in confirmations], np.intp),
        np.array(rejected_pairs, np.intp).reshape(-1, 2),
    )
    if generations is None or not len(classes):
        return sample
    label_matrix = build_label_matrix(confirmations, classes.names, generations)
    labels = Sample.from_label_matrix(sample.quantized, label_matrix).labels
    label_matrix[tuple(sample.rejected.T)] = NEGATIVE
    return sample._replace(labels=labels, label_matrix=label_matrix)
