"""Selects a head's hyperparameters and temperature by the log loss of held-out labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax

from zerobit.classifier.sample import UNLABELED, Sample
from zerobit.classifier.softmax_regression import LinearHead
from zerobit.classifier.supervised import Hyperparameters, LabelProblem
from zerobit.common.progress import ProgressCallback, ignore_progress
from zerobit.model.calibration import sum_component_logits


@dataclass(frozen=True)
class CrossValidationConfig:
    """The grids of the search, and sizes that bound its time."""

    fold_count: int = 4
    min_held_out_rows: int = 1_000  # further folds are skipped once this many rows have been held out
    max_rows: int = 8_000  # more labelled rows are sampled
    penalties: tuple[float, ...] = (10.0, 1.5, 0.25, 0.04, 0.007, 0.001)
    prior_scales: tuple[float, ...] = (1.0, 0.75, 0.4, 0.1)
    frequency_exponents: tuple[float, ...] = (0.0, 0.5, 1.0)
    max_proxy_rows: int = 500  # see `Fold.validation_set`
    min_gain: float = 1.5  # in standard errors
    log_temperature_deviation: float = 0.3  # of its Gaussian prior, which matters only with few rows


CROSS_VALIDATION = CrossValidationConfig()
MIN_LABEL_COUNT = 20  # fewer labels cannot be cross-validated
# Where the search starts; chosen on the tasks of docs/accuracy.md. A model with trained classes has calibrated
# prototypes, which few labels should change little.
TRAINED_START = Hyperparameters(penalty=1.5, prior_scale=1.0, frequency_exponent=0.0, can_self_train=False)
UNTRAINED_START = Hyperparameters(penalty=0.04, prior_scale=0.75, frequency_exponent=1.0, can_self_train=True)


class ValidationSet(NamedTuple):
    features: np.ndarray  # (rows, features)
    targets: np.ndarray  # (rows, classes) probabilities
    row_weights: np.ndarray  # (rows,)


@dataclass(frozen=True, eq=False)
class Fold:
    problem: LabelProblem  # it does not depend on the held-out labels
    held_out: Sample

    @cached_property
    def validation_set(self) -> ValidationSet:
        """The held-out rows, weighted to resemble the collection, and then proxies for the classes without labels.

        A proxy is a row of the collection with the prior's probabilities as its target. Without proxies, labels of a
        few classes would select a head that predicts those classes everywhere.
        """
        problem, probabilities = self.problem, self.problem.prior_probabilities
        labels, class_count = problem.get_head_labels(self.held_out), probabilities.shape[1]
        has_labels = problem.label_counts + np.bincount(labels, minlength=class_count) > 0
        proxy_rows = np.flatnonzero(~has_labels[probabilities.argmax(axis=1)])
        weights = problem.class_weights[labels]
        proxy_weight = weights.sum() * len(proxy_rows) / (len(probabilities) - len(proxy_rows) + 1)
        proxy_rows = proxy_rows[:: len(proxy_rows) // CROSS_VALIDATION.max_proxy_rows + 1]
        return ValidationSet(
            np.concatenate(
                [problem.compute_features(rows) for rows in (self.held_out, problem.collection.select_rows(proxy_rows))]
            ),
            np.r_[labels[:, None] == np.arange(class_count), probabilities[proxy_rows]],
            np.r_[weights, np.full(len(proxy_rows), proxy_weight / max(len(proxy_rows), 1))],
        )


class ValidationResult(NamedTuple):
    hyperparameters: Hyperparameters
    inverse_temperature: float
    is_correct: np.ndarray  # bool (held-out rows,), fold after fold


def assign_folds(labels: np.ndarray, seed: int = 0) -> np.ndarray:
    """Return a stratified `(rows,)` fold index for `labels`. It is -1 for an unlabelled row."""
    order = np.lexsort((np.random.default_rng(seed).random(len(labels)), labels))
    return np.where(labels == UNLABELED, -1, np.argsort(order) % CROSS_VALIDATION.fold_count)


def select_validation_splits(labels: np.ndarray, seed: int = 0) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the training rows and the held-out rows of as many folds as model selection needs."""
    rows = np.sort(np.random.default_rng(seed).permutation(len(labels))[: CROSS_VALIDATION.max_rows])
    folds = assign_folds(labels[rows], seed)
    held_out_counts = np.cumsum(np.bincount(folds[folds >= 0]))
    fold_count = min(
        int(np.searchsorted(held_out_counts, CROSS_VALIDATION.min_held_out_rows)) + 1, len(held_out_counts)
    )
    return [(rows[folds != fold], rows[folds == fold]) for fold in range(fold_count)]


def search_hyperparameter_grid(
    compute_losses: Callable[[Hyperparameters], np.ndarray],
    row_weights: np.ndarray,
    best: Hyperparameters,
    name: str,
    grid: Sequence[Any],
) -> Hyperparameters:
    """Move the field `name` along `grid` while each step lowers the `(rows,)` losses by `min_gain` standard errors."""
    for step in (1, -1):
        while 0 <= (index := grid.index(getattr(best, name)) + step) < len(grid):
            candidate = best._replace(**{name: grid[index]})
            gains = compute_losses(best) - compute_losses(candidate)
            deviations = row_weights * (gains - np.average(gains, weights=row_weights))
            if row_weights @ gains <= CROSS_VALIDATION.min_gain * np.linalg.norm(deviations):
                break
            best = candidate
    return best


def cross_validate(folds: Sequence[Fold], report_progress: ProgressCallback = ignore_progress) -> ValidationResult:
    """Search the hyperparameters by coordinate descent."""
    config = CROSS_VALIDATION
    row_weights = np.concatenate([fold.validation_set.row_weights for fold in folds])

    @cache
    def fit_supervised_heads(settings: Hyperparameters) -> list[LinearHead]:
        report_progress(min(fit_supervised_heads.cache_info().currsize / 8, 0.9))
        return [fold.problem.fit_head(settings) for fold in folds]

    @cache
    def fit_heads(settings: Hyperparameters) -> list[LinearHead]:
        heads = fit_supervised_heads(settings._replace(frequency_exponent=0.0, can_self_train=False))
        return [_finish_head(fold.problem, head, settings) for fold, head in zip(folds, heads, strict=True)]

    @cache
    def calibrate(settings: Hyperparameters) -> tuple[float, np.ndarray]:
        return _calibrate_heads(folds, fit_heads(settings), row_weights)

    search_grid = partial(search_hyperparameter_grid, lambda settings: calibrate(settings)[1], row_weights)
    start = TRAINED_START if folds[0].problem.model.seen.any() else UNTRAINED_START
    best = search_grid(start._replace(can_self_train=False), "penalty", config.penalties)
    best = search_grid(best, "prior_scale", config.prior_scales)
    best = search_grid(best, "frequency_exponent", config.frequency_exponents)
    best = search_grid(best, "penalty", config.penalties)
    if any(len(head.weights) >= len(head.offsets) for head in fit_heads(best)):
        best = search_grid(best, "can_split", (False, True))
    best = search_grid(best._replace(can_self_train=start.can_self_train), "can_self_train", (False, True))
    is_correct = [
        head.compute_logits(fold.problem.compute_features(fold.held_out)).argmax(axis=1)
        == fold.problem.get_head_labels(fold.held_out)
        for fold, head in zip(folds, fit_heads(best), strict=True)
    ]
    return ValidationResult(best, calibrate(best)[0], np.concatenate(is_correct))


def _finish_head(problem: LabelProblem, head: LinearHead, settings: Hyperparameters) -> LinearHead:
    return problem.add_class_priors(
        problem.self_train_head(head, settings) if settings.can_self_train else head, settings
    )


def _calibrate_heads(
    folds: Sequence[Fold], heads: Sequence[LinearHead], row_weights: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the most probable inverse temperature, and the `(validation rows,)` log losses under it."""
    component_logits = [fold.validation_set.features @ head.weights.T for fold, head in zip(folds, heads, strict=True)]

    def compute_losses(log_factor: float) -> np.ndarray:
        losses = []
        for fold, head, logits in zip(folds, heads, component_logits, strict=True):
            class_logits = sum_component_logits(np.float32(np.exp(log_factor)) * logits, head.offsets)
            losses.append(-np.vecdot(fold.validation_set.targets, log_softmax(class_logits, axis=1)))
        return np.concatenate(losses)

    def compute_objective(log_factor: float) -> float:
        return float(
            (log_factor / CROSS_VALIDATION.log_temperature_deviation) ** 2 / 2
            + row_weights @ compute_losses(log_factor)
        )

    log_factor = minimize_scalar(compute_objective, bounds=(-2, 2), method="bounded", options={"xatol": 0.02}).x
    return float(np.exp(log_factor)), compute_losses(log_factor)


def fit_validated_head(problem: LabelProblem, validation: ValidationResult) -> LinearHead:
    """Fit a head to all of `problem` with the selected hyperparameters and temperature."""
    head = _finish_head(problem, problem.fit_head(validation.hyperparameters), validation.hyperparameters)
    return head.scale_weights(validation.inverse_temperature)
