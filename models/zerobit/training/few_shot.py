"""Calibrates few-shot classes, by building the held-out classes of each validation fold from a few of their rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from zerobit.common import metrics
from zerobit.model.calibration import ExampleBonus
from zerobit.model.calibration_defaults import estimate_example_bonus, estimate_few_classes_penalty
from zerobit.model.classes import Classes
from zerobit.training.validation import VALIDATION, FittedFold, SeenUnseenCurve, find_best_seen_penalty


@dataclass(frozen=True)
class FewShotCalibrationConfig:
    """The grids and fallback of few-shot calibration. They are heuristics; validation selects from the grids."""

    example_counts: tuple[int, ...] = (1, 3, 10)  # examples per class at which the bonus is measured
    description_weight_grid: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # in examples
    min_relative_accuracy: float = 0.995  # weights that reach this fraction of the best accuracy are averaged
    # The typical weight of an image-text backbone's text embedding, used when no descriptions can be validated.
    cross_modal_description_weight: float = 8.0


FEW_SHOT_CALIBRATION = FewShotCalibrationConfig()


def fit_example_bonus(fitted_folds: Sequence[FittedFold], description_weight: float) -> ExampleBonus:
    """Fit `intercept + slope / n` to the score offsets that balance seen classes against classes of n examples."""
    bonus_by_inverse_count = {}
    for example_count in FEW_SHOT_CALIBRATION.example_counts:
        curves = [
            curve
            for fitted_fold in fitted_folds
            if (curve := _compute_few_shot_curve(fitted_fold, example_count, description_weight))
        ]
        if curves:
            bonus_by_inverse_count[1 / example_count] = find_best_seen_penalty(curves)[0]
    space = fitted_folds[0].space
    if len(bonus_by_inverse_count) < 2:
        intercept, slope = estimate_example_bonus(space, description_weight)
    else:
        slope, intercept = np.polyfit(list(bonus_by_inverse_count), list(bonus_by_inverse_count.values()), 1).tolist()
    # The final model has more seen classes than a fold, and so needs a smaller few-classes penalty.
    is_seen = fitted_folds[0].fold.seen
    fold_penalty = estimate_few_classes_penalty(space, int(is_seen.sum()))
    final_penalty = estimate_few_classes_penalty(space, len(is_seen))
    return intercept + (fold_penalty - final_penalty) * (space.cluster_prototypes is None), slope


def select_description_weight(fitted_folds: Sequence[FittedFold]) -> float:
    """Return a description's weight in examples: the one that maximizes one-shot accuracy on held-out classes."""
    config = FEW_SHOT_CALIBRATION
    full_set = fitted_folds[0].fold.full_set
    if not full_set.has_descriptions:
        if full_set.text_stats and full_set.text_stats.has_modality_gap:
            return config.cross_modal_description_weight
        return float(VALIDATION.text_equivalent_example_count)
    weights = config.description_weight_grid
    accuracies = np.zeros(len(weights))
    for fitted_fold in fitted_folds:
        class_indices, support_means, query_mask = _split_support_and_queries(fitted_fold, 1)
        if not len(class_indices):
            continue
        space = fitted_fold.space
        embeddings, labels = fitted_fold.embeddings[query_mask], fitted_fold.fold.labels[query_mask]
        for index, weight in enumerate(weights):
            prototypes = space.refine_prototypes(
                fitted_fold.classes.prototypes[class_indices], weight, support_means, 1
            )
            scores = space.compute_scores(embeddings, Classes.from_prototypes(prototypes))
            accuracies[index] += metrics.compute_mean_class_accuracy(labels, class_indices[scores.argmax(axis=1)])
    is_near_best = accuracies >= config.min_relative_accuracy * accuracies.max()
    return float(np.exp(np.log(weights)[is_near_best].mean()))


def _compute_few_shot_curve(
    fitted_fold: FittedFold, example_count: int, description_weight: float
) -> SeenUnseenCurve | None:
    """Return the seen-unseen curve with `example_count` examples per held-out class, or None with too few rows."""
    fold, space = fitted_fold.fold, fitted_fold.space
    class_indices, support_means, query_mask = _split_support_and_queries(fitted_fold, example_count)
    if not len(class_indices) or fitted_fold.unseen_row_mask.all():
        return None
    query_mask |= ~fitted_fold.unseen_row_mask
    priors = fitted_fold.classes.prototypes[class_indices] if description_weight else None
    classes = Classes.from_prototypes(space.refine_prototypes(priors, description_weight, support_means, example_count))
    scores = np.where(fold.seen, fitted_fold.scores[query_mask], -np.inf)
    scores[:, class_indices] = space.compute_scores(fitted_fold.embeddings[query_mask], classes)
    return metrics.compute_seen_unseen_curve(scores, fold.labels[query_mask], fold.seen)


def _split_support_and_queries(
    fitted_fold: FittedFold, example_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Use the first `example_count` rows of each held-out class that has more as its support set.

    Returns those classes' indices, their `(classes, width)` support means, and a `(rows,)` mask of their other rows.
    """
    fold = fitted_fold.fold
    class_indices = np.flatnonzero(~fold.seen & (np.bincount(fold.labels, minlength=len(fold.seen)) > example_count))
    support_rows = np.array(
        [np.flatnonzero(fold.labels == label)[:example_count] for label in class_indices], np.intp
    ).ravel()
    query_mask = np.isin(fold.labels, class_indices)
    query_mask[support_rows] = False
    # Users supply examples as features, so these are projected even if the fold's embeddings were decoded from codes.
    embeddings = fitted_fold.space.feature_projection(fold.features[support_rows])
    support_means = embeddings.reshape(len(class_indices), example_count, embeddings.shape[1]).mean(axis=1)
    return class_indices, support_means, query_mask
