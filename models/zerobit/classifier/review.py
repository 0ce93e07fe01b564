"""Selects the items that a person should look at: unlabelled ones to label, and labelled ones to check."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerobit.classifier.cross_validation import MIN_LABEL_COUNT, assign_folds, fit_validated_head
from zerobit.classifier.fitting import Transduction
from zerobit.classifier.multi_label import MultiLabelProblem
from zerobit.classifier.sample import NO_CLASS, POSITIVE, UNLABELED, ProjectedSample, Sample
from zerobit.model import Model
from zerobit.model.calibration import sigmoid, softmax
from zerobit.model.classes import Classes, make_component_column


@dataclass(frozen=True)
class ReviewConfig:
    """Factors of a row's priority. They were chosen on the datasets of docs/accuracy.md."""

    neighbor_discount: float = 0.5  # for each neighbour that is listed or labelled
    class_discount: float = 0.55  # for each listed row of the same predicted class
    trained_class_weight: float = 0.02  # one more label changes a trained class little
    min_class_probability: float = 0.02  # of the class that a review is restricted to


REVIEW = ReviewConfig()


def select_review_rows(
    model: Model, classes: Classes, sample: Sample, limit: int, class_index: int | None = None
) -> np.ndarray:
    """Return up to `limit` unlabelled rows of `sample`, the most informative first, by density-weighted uncertainty.

    With `class_index`, only rows that may belong to that class are returned.
    """
    if not len(classes) or not len(sample.labels):
        return np.empty(0, np.intp)
    projected = ProjectedSample.from_sample(
        model, classes, sample, None if class_index is None else np.array([class_index])
    )
    if not len(projected.rows):
        return np.empty(0, np.intp)
    items, directions, neighbors = projected.items, projected.directions, projected.neighbors
    probabilities = (sigmoid if model.multi_label else softmax)(projected.logits).astype(float)
    is_labeled = items.labels != UNLABELED
    if class_index is not None and items.label_matrix is not None:  # a label set may be older than the class
        is_labeled = items.label_matrix[:, np.searchsorted(projected.class_indices, class_index)] != UNLABELED
    predicted, is_candidate = probabilities.argmax(axis=1), ~is_labeled
    if class_index is None:
        class_weights = np.where(projected.classes.seen, REVIEW.trained_class_weight, 1)
        if model.multi_label:
            priorities = (probabilities * (1 - probabilities)) @ class_weights
        else:
            priorities = (1 - probabilities.max(axis=1)) * (probabilities @ class_weights)
    else:
        column = np.searchsorted(projected.class_indices, class_index)
        priorities = probabilities[:, column] * (1 - probabilities[:, column])
        is_candidate &= (probabilities[:, column] >= REVIEW.min_class_probability) | (predicted == column)
        is_candidate[items.rejected[items.rejected[:, 1] == column, 0]] = False

    densities = sum((np.vecdot(directions, directions[column]) for column in neighbors.T), np.zeros(len(directions)))
    priorities *= np.argsort(np.argsort(densities, kind="stable")) + 1
    np.multiply.at(priorities, neighbors[is_labeled], REVIEW.neighbor_discount)
    priorities /= 1 + np.bincount(predicted[is_labeled], minlength=len(projected.classes))[predicted]
    selected = np.empty(max(min(limit, is_candidate.sum()), 0), np.intp)
    for rank in range(len(selected)):
        selected[rank] = row = np.where(is_candidate, priorities, -1).argmax()
        is_candidate[row] = False
        priorities[neighbors[row]] *= REVIEW.neighbor_discount
        priorities[predicted == predicted[row]] *= REVIEW.class_discount
    return projected.rows[selected]


class LabelIssue(NamedTuple):
    """In a label set, `label` is NO_CLASS if `suggested` is missing, and `suggested` is if `label` is wrong."""

    row: int
    label: int  # a class index, or NO_CLASS
    suggested: int  # a class index, or NO_CLASS
    score: float  # from 0 to 1: the probability of the suggested class, less that of the label


def find_label_issues(model: Model, classes: Classes, sample: Sample, labeled: Sample, limit: int) -> list[LabelIssue]:
    """Return up to `limit` rows of `labeled` whose out-of-fold prediction is another class, the largest margin first.

    The other arguments are those of `fit_classifier`.
    """
    if not len(classes) or np.count_nonzero(labeled.labels != UNLABELED) < MIN_LABEL_COUNT:
        return []
    # Components may have been fitted to these very labels.
    classes = replace(classes, components=make_component_column([]), no_class_components=None)
    if model.multi_label:
        return _find_label_set_issues(MultiLabelProblem(model, classes, labeled, sample), limit)
    transduction = Transduction.from_sample(model, classes, sample, labeled)
    labels, validation = transduction.labeled.labels, transduction.select_hyperparameters()
    folds, suggestions, scores = assign_folds(labels), np.zeros(len(labels), np.intp), np.zeros(len(labels))
    for fold_index in np.unique(folds[folds >= 0]):
        rows = np.flatnonzero(folds == fold_index)
        fold = transduction.build_fold(np.flatnonzero(folds != fold_index), rows)
        head = fit_validated_head(fold.problem, validation)
        probabilities = softmax(head.compute_logits(fold.problem.compute_features(fold.held_out)))
        label_probabilities = probabilities[np.arange(len(rows)), fold.problem.get_head_labels(fold.held_out)]
        probabilities[tuple(fold.held_out.rejected.T)] = 0
        suggestions[rows], scores[rows] = probabilities.argmax(axis=1), probabilities.max(axis=1) - label_probabilities
    class_indices = np.r_[transduction.sample.class_indices, NO_CLASS]
    rows = transduction.labeled_rows
    return _rank_issues(rows, labeled.labels[rows], class_indices[suggestions], scores, limit)


def _find_label_set_issues(problem: MultiLabelProblem, limit: int) -> list[LabelIssue]:
    """A row's issue is the class whose out-of-fold probability contradicts its label set most."""
    validation, folds = problem.cross_validate(), assign_folds(problem.labeled.labels)
    class_indices, scores = np.zeros(len(folds), np.intp), np.zeros(len(folds))
    for fold_index in np.unique(folds[folds >= 0]):
        rows = np.flatnonzero(folds == fold_index)
        fold, label_matrix = problem.select_rows(folds != fold_index), problem.label_matrix[rows]
        features = fold.compute_features(problem.labeled.select_rows(rows))
        margins = 2 * sigmoid(fold.fit_validated_head(validation).compute_logits(features)) - 1
        margins = np.where(label_matrix == POSITIVE, -margins, margins) * (label_matrix != UNLABELED)
        class_indices[rows], scores[rows] = margins.argmax(axis=1), margins.max(axis=1)
    rows = np.arange(len(folds))
    is_wrong = problem.label_matrix[rows, class_indices] == POSITIVE
    labels, suggestions = np.where([is_wrong, ~is_wrong], class_indices, NO_CLASS)
    return _rank_issues(rows, labels, suggestions, scores, limit)


def _rank_issues(
    rows: np.ndarray, labels: np.ndarray, suggestions: np.ndarray, scores: np.ndarray, limit: int
) -> list[LabelIssue]:
    """Return up to `limit` issues with a positive score, the highest first. The arrays are `(rows,)`."""
    order = np.argsort(-scores, kind="stable")[: min(limit, np.count_nonzero(scores > 0))]
    return [LabelIssue(int(rows[i]), int(labels[i]), int(suggestions[i]), float(scores[i])) for i in order]
