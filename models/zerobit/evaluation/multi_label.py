"""Evaluates a multi-label model's predicted labels on a dataset's test rows."""

from dataclasses import dataclass

import numpy as np

from zerobit.classifier.sample import POSITIVE, UNLABELED
from zerobit.common.batching import map_rows
from zerobit.common.metrics import compute_micro_f1
from zerobit.common.names import format_name_list
from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput
from zerobit.evaluation.logistic import compute_one_vs_rest_f1
from zerobit.model import Model
from zerobit.model.classes import Classes

_FIGURE_TITLES = {
    "micro_f1": "Micro-F1",
    "micro_precision": "Micro-precision",
    "micro_recall": "Micro-recall",
    "macro_f1": "Macro-F1",
    "exact_match": "Rows with exactly their labels",
    "logistic_micro_f1": "Micro-F1 of one-vs-rest logistic regression, with its best settings on these rows",
}


@dataclass(frozen=True, eq=False)
class MultiLabelEvaluation:
    """The result of `evaluate` for a multi-label model.

    Attributes:
        figures: The metrics by name, in percent. `micro_f1`, `micro_precision` and `micro_recall` pool the labels of
            all rows. `macro_f1` is the mean over the classes that have test rows. `exact_match` is the share of rows
            whose labels are all right. `logistic_micro_f1` is that of one-vs-rest logistic regression on the training
            rows, if there are any.
        class_names: The classes of the dataset and then the model's others, in the order of the arrays below.
        class_precision: `(classes,)` in percent. NaN for a class that is never predicted.
        class_recall: `(classes,)` in percent. NaN for a class without test rows.
        class_row_counts: `(classes,)` numbers of test rows that have each class.
    """

    figures: dict[str, float]
    class_names: tuple[str, ...]
    class_precision: np.ndarray
    class_recall: np.ndarray
    class_row_counts: np.ndarray

    def format_summary(self) -> str:
        """Return the figures, and a table of the classes that have test rows."""
        lines = [f"{value:6.1f}%  {_FIGURE_TITLES[name]}" for name, value in self.figures.items()]
        lines.append("\nPrecision  Recall   Rows  Class, the lowest recall first")
        for index in np.argsort(self.class_recall, kind="stable")[: np.count_nonzero(self.class_row_counts)]:
            precision = "-" if np.isnan(self.class_precision[index]) else f"{self.class_precision[index]:.1f}%"
            recall, row_count = self.class_recall[index], self.class_row_counts[index]
            lines.append(f"{precision:>9}  {recall:5.1f}%  {row_count:>5}  {self.class_names[index]}")
        return "\n".join(lines)


def evaluate_label_sets(model: Model, dataset: Dataset, test_rows: np.ndarray) -> MultiLabelEvaluation:
    """A class of the model that the multi-label `dataset` lacks applies to none of its rows."""
    assert dataset.label_matrix is not None
    classes = _join_classes(model, dataset)
    label_matrix = np.pad(dataset.label_matrix[test_rows], ((0, 0), (0, len(classes) - len(dataset.class_names))))
    logits = map_rows(
        dataset.features, test_rows, lambda rows: model.compute_probabilities(model.embed(rows), classes)[0]
    )
    is_true, is_predicted = label_matrix == POSITIVE, (logits > 0) & (label_matrix != UNLABELED)
    hit_counts, true_counts, predicted_counts = np.sum([is_true & is_predicted, is_true, is_predicted], axis=1)
    has_rows = true_counts > 0
    fractions = {
        "micro_f1": compute_micro_f1(is_true, is_predicted),
        "micro_precision": hit_counts.sum() / max(predicted_counts.sum(), 1),
        "micro_recall": hit_counts.sum() / max(true_counts.sum(), 1),
        "macro_f1": np.sum(2 * hit_counts[has_rows] / (true_counts + predicted_counts)[has_rows])
        / max(has_rows.sum(), 1),
        "exact_match": (is_true == is_predicted).all(axis=1).mean(),
    }
    if dataset.seen.any():
        fractions["logistic_micro_f1"] = compute_one_vs_rest_f1(dataset, test_rows)
    with np.errstate(invalid="ignore"):
        return MultiLabelEvaluation(
            {name: 100 * float(fraction) for name, fraction in fractions.items()},
            classes.names,
            100 * hit_counts / predicted_counts,
            100 * hit_counts / true_counts,
            true_counts,
        )


def _join_classes(model: Model, dataset: Dataset) -> Classes:
    """Return the classes of `dataset` in its order, and then the model's others. A new one is built from its text."""
    classes, missing_names = model.builtin_classes(), []
    for index, name in enumerate(dataset.class_names):
        if name in model.class_names:
            continue
        if model.has_text_projection and dataset.words is not None and not np.isnan(dataset.words[index]).any():
            classes = model.add_class(classes, name, words=dataset.words[index])
        else:
            missing_names.append(name)
    if missing_names:
        raise InvalidInput(f"The model has no class {format_name_list(missing_names)}, and no text describes it.")
    indices = {name: index for index, name in enumerate(classes.names)}
    return classes.select([indices[name] for name in dict.fromkeys((*dataset.class_names, *classes.names))])
