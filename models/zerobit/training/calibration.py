"""Fits a model's `Calibration` and single-modality biases on the validation folds."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.optimize import minimize, minimize_scalar

from zerobit.common import metrics
from zerobit.methods.training_set import TrainingSet
from zerobit.model.calibration import NOVELTY_FALSE_POSITIVE_RATE, Calibration, sigmoid, softmax
from zerobit.training.few_shot import fit_example_bonus
from zerobit.training.validation import FittedFold, find_best_seen_penalty


def fit_calibration(fitted_folds: Sequence[FittedFold], description_weight: float) -> Calibration:
    """Fit the per-class score offsets, then the inverse temperature, then the novelty score."""
    calibration = Calibration(
        seen_penalty=find_best_seen_penalty([fitted.seen_unseen_curve for fitted in fitted_folds])[0],
        example_bonus=fit_example_bonus(fitted_folds, 0.0),
        described_example_bonus=fit_example_bonus(fitted_folds, description_weight),
    )
    logits = np.concatenate([calibration.compute_logits(fitted.scores, fitted.classes) for fitted in fitted_folds])
    labels = np.concatenate([fitted.fold.labels for fitted in fitted_folds])
    is_unseen = np.concatenate([fitted.unseen_row_mask for fitted in fitted_folds])
    seen_mask = np.concatenate([np.broadcast_to(fitted.fold.seen, fitted.scores.shape) for fitted in fitted_folds])
    inverse_temperature = _fit_inverse_temperature(
        logits, logits.argmax(axis=1) == labels, metrics.compute_balanced_weights(is_unseen.astype(int))
    )
    novelty_weights, novelty_offset = _fit_novelty_score(inverse_temperature * logits, labels, seen_mask)
    return replace(
        calibration,
        inverse_temperature=inverse_temperature,
        novelty_weights=novelty_weights,
        novelty_offset=novelty_offset,
    )


def fit_single_modality_biases(fitted_folds: Sequence[FittedFold]) -> tuple[float, float]:
    """Return `EmbeddingSpace.single_modality_biases`, for classes with only attributes and with only text.

    The seen-class penalty is fitted for classes that have both. Each bias is the change in the best penalty when the
    other modality is removed, divided by the mean of the embeddings' last column.
    """
    full_set = fitted_folds[0].fold.full_set
    if full_set.text_embeddings is None or not full_set.attributes.shape[1]:
        return 0.0, 0.0
    bias_column_mean = float(np.mean([fitted.embeddings[:, -1].mean() for fitted in fitted_folds]))

    def find_penalty(descriptions: TrainingSet) -> float:
        curves = [
            replace(fitted, fold=replace(fitted.fold, full_set=descriptions)).seen_unseen_curve
            for fitted in fitted_folds
        ]
        return find_best_seen_penalty(curves)[0]

    joint_penalty = find_penalty(full_set)
    attribute_penalty = find_penalty(replace(full_set, text_embeddings=None))
    text_penalty = find_penalty(replace(full_set, attributes=full_set.attributes[:, :0]))
    return (attribute_penalty - joint_penalty) / bias_column_mean, (text_penalty - joint_penalty) / bias_column_mean


def _fit_inverse_temperature(logits: np.ndarray, is_correct: np.ndarray, row_weights: np.ndarray) -> float:
    """Return the inverse temperature at which the weighted mean top-1 probability equals the weighted accuracy."""
    # One pseudo-error keeps the result finite when every prediction is correct.
    accuracy = row_weights @ is_correct * len(is_correct) / (len(is_correct) + 1)
    logit_scale = max(float(logits.std(axis=1).mean()), 1e-12)

    def compute_squared_gap(log_factor: float) -> float:
        confidences = softmax(logits * float(np.exp(log_factor) / logit_scale)).max(axis=1)
        return float(row_weights @ confidences - accuracy) ** 2

    solution = minimize_scalar(compute_squared_gap, bounds=(-3, 5), method="bounded", options={"xatol": 0.01})
    return float(np.exp(solution.x) / logit_scale)


def _fit_novelty_score(
    logits: np.ndarray, labels: np.ndarray, seen_mask: np.ndarray
) -> tuple[tuple[float, ...], float]:
    """Return `novelty_weights` and `novelty_offset`. `seen_mask` is `(rows, classes)`: seen in that row's fold."""
    # Each row is a positive (novel) example with its true class masked out, and a negative one with it included.
    true_class_mask = labels[:, None] == np.arange(logits.shape[1])
    weights = _fit_logistic_regression(
        _compute_novelty_features(np.where(true_class_mask, -np.inf, logits)), _compute_novelty_features(logits)
    )

    # The regression only ranks the rows. Its 0.5 threshold is set separately for seen and for zero-shot classes.
    def find_threshold(logits: np.ndarray, labels: np.ndarray) -> float:
        correct_logits = logits[logits.argmax(axis=1) == labels]
        if not len(correct_logits):
            return 0.0
        return float(np.quantile(_compute_novelty_features(correct_logits) @ weights, 1 - NOVELTY_FALSE_POSITIVE_RATE))

    is_seen = seen_mask[true_class_mask]
    zero_shot_threshold = find_threshold(logits[~is_seen], labels[~is_seen])
    seen_threshold = zero_shot_threshold
    if is_seen.any():
        seen_threshold = find_threshold(np.where(seen_mask, logits, -np.inf)[is_seen], labels[is_seen])
    intercept, logit_weight, log_probability_weight = weights.tolist()
    return (intercept - seen_threshold, logit_weight, log_probability_weight), zero_shot_threshold - seen_threshold


def _compute_novelty_features(logits: np.ndarray) -> np.ndarray:
    """Return the `(rows, 3)` terms of `Calibration.compute_novelty`: 1, the top logit and the top log-probability."""
    return np.stack([np.ones(len(logits)), logits.max(axis=1), np.log(softmax(logits).max(axis=1))], axis=1)


def _fit_logistic_regression(positives: np.ndarray, negatives: np.ndarray) -> np.ndarray:
    """Return the weights. Column 0 is the intercept; the other weights are L2-regularized and at most 0."""
    signed_features = np.concatenate([positives, -negatives]).astype(np.float64)

    def compute_loss_and_gradient(weights: np.ndarray) -> tuple[float, np.ndarray]:
        margins = signed_features @ weights
        penalized_weights = np.r_[0, weights[1:]]
        loss = np.logaddexp(0, -margins).sum() + penalized_weights @ penalized_weights / 2
        return loss, penalized_weights - sigmoid(-margins) @ signed_features

    column_count = signed_features.shape[1]
    bounds = [(None, None)] + [(None, 0)] * (column_count - 1)
    return minimize(compute_loss_and_gradient, np.zeros(column_count), jac=True, bounds=bounds).x
