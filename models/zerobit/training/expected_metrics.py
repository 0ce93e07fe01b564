"""Estimates `Model.expected`: metrics on new classes, with prediction intervals, from the held-out classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from zerobit.common import metrics
from zerobit.model.calibration import Calibration
from zerobit.training.validation import FittedFold, find_best_seen_penalty


@dataclass(frozen=True)
class PredictionIntervalConfig:
    """The width of the intervals. The values are heuristics; a test checks the coverage on synthetic data."""

    z_score: float = 1.8  # half-width in standard errors; covers about 90% of new class sets
    # Keeps the width above zero when all classes score alike, as if one more had differed from them by about a third.
    prior_class_variance: float = 0.1


PREDICTION_INTERVAL = PredictionIntervalConfig()


def estimate_expected_metrics(
    fitted_folds: Sequence[FittedFold], decoded_folds: Sequence[FittedFold], calibration: Calibration
) -> dict[str, float]:
    """Return percentages with their `_low` and `_high` bounds, and the class counts that they are based on.

    `decoded_folds` are `fitted_folds` with embeddings that were decoded from binary codes.
    """
    first_fold = fitted_folds[0].fold
    unseen_class_count = int((~first_fold.seen).sum())
    if unseen_class_count < 2:
        return {}
    estimates = _estimate_interval("zsl", [fitted.zero_shot_class_accuracies for fitted in fitted_folds])
    estimates |= _estimate_interval("zsl_from_code", [fitted.zero_shot_class_accuracies for fitted in decoded_folds])
    if not fitted_folds[0].unseen_row_mask.all():  # single-row classes have no validation rows while they are seen
        _, harmonic_mean = find_best_seen_penalty([fitted.seen_unseen_curve for fitted in fitted_folds])
        class_terms = [_linearize_harmonic_mean(fitted, calibration) for fitted in fitted_folds]
        estimates |= _estimate_interval("harmonic", class_terms, harmonic_mean)
    precisions = [_compute_class_precisions(fitted, calibration) for fitted in fitted_folds]
    estimates |= _estimate_interval("class_map", precisions)

    expected = {name: round(100 * value, 1) for name, value in estimates.items()}
    expected["classes"] = unseen_class_count
    expected["held_out_classes"] = int(np.any([~fitted.fold.seen for fitted in fitted_folds], axis=0).sum())
    if len(first_fold.support_rows):
        expected["examples"] = round(len(first_fold.support_rows) / unseen_class_count)
    return expected


def _estimate_interval(
    name: str, class_values_by_fold: Sequence[np.ndarray], estimate: float | None = None
) -> dict[str, float]:
    """Return `estimate`, by default the mean over folds, with a prediction interval for one fold of new classes."""
    fold_means = np.array([class_values.mean() for class_values in class_values_by_fold])
    if estimate is None:
        estimate = float(fold_means.mean())
    # Confused classes have correlated errors, which the variance between folds includes and that between classes omits.
    fold_variance = fold_means.var(ddof=1) if len(fold_means) > 1 else 0.0
    values = np.concatenate(class_values_by_fold)
    class_variance = max(values.var(ddof=1), PREDICTION_INTERVAL.prior_class_variance / len(values))
    variance = max(fold_variance, class_variance / len(class_values_by_fold[0]))
    margin = PREDICTION_INTERVAL.z_score * float(variance * (1 + 1 / len(fold_means))) ** 0.5
    return {name: estimate, f"{name}_low": max(estimate - margin, 0.0), f"{name}_high": min(estimate + margin, 1.0)}


def _linearize_harmonic_mean(fitted_fold: FittedFold, calibration: Calibration) -> np.ndarray:
    """Return the harmonic mean's first-order expansion in unseen accuracy, at each held-out class's accuracy."""
    fold = fitted_fold.fold
    predicted = calibration.compute_logits(fitted_fold.scores, fitted_fold.classes).argmax(axis=1)
    accuracies = metrics.compute_class_accuracies(fold.labels, predicted, len(fold.seen))
    unseen_accuracies = accuracies[~fold.seen]
    seen_mean = np.nanmean(accuracies[fold.seen])
    unseen_mean = unseen_accuracies.mean()
    slope = 2 * (seen_mean / max(seen_mean + unseen_mean, 1e-12)) ** 2
    return metrics.compute_harmonic_mean(seen_mean, unseen_mean) + slope * (unseen_accuracies - unseen_mean)


def _compute_class_precisions(fitted_fold: FittedFold, calibration: Calibration) -> np.ndarray:
    """Return each held-out class's average precision when its log-probability ranks the validation rows."""
    fold = fitted_fold.fold
    logits = calibration.compute_logits(fitted_fold.scores, fitted_fold.classes).astype(np.float64)
    return metrics.compute_class_average_precisions(log_softmax(logits, axis=1), fold.labels, ~fold.seen)
