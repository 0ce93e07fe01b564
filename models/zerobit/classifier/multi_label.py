"""Fits independent classes to label sets: one-vs-rest logistic regression, with the prototypes as its prior."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import logit

from zerobit.classifier.cross_validation import (
    CROSS_VALIDATION,
    MIN_LABEL_COUNT,
    TRAINED_START,
    UNTRAINED_START,
    search_hyperparameter_grid,
    select_validation_splits,
)
from zerobit.classifier.head_problem import HeadProblem
from zerobit.classifier.sample import NEGATIVE, POSITIVE, UNLABELED
from zerobit.classifier.softmax_regression import LinearHead, compute_logistic_losses, fit_logistic_regression
from zerobit.classifier.supervised import Hyperparameters
from zerobit.common.metrics import compute_micro_f1
from zerobit.common.progress import ProgressCallback, ignore_progress
from zerobit.model.calibration import sigmoid
from zerobit.model.classes import Classes, make_component_column


@dataclass(frozen=True)
class MultiLabelConfig:
    """Priors, which matter only with few labels. The first was chosen on Banking77 and CLINC; no other is tuned."""

    proxy_weight: int = 15  # in labels; see `MultiLabelProblem._proxies`
    max_proxy_rows: int = 500  # bounds time
    intercept_deviation: float = 1.0  # of the Gaussian prior on the calibration's intercept
    min_threshold: float = 0.15  # the lowest calibrated probability at which a class applies


MULTI_LABEL = MultiLabelConfig()
THRESHOLD_ITERATION_COUNT = 3  # of the fixed-point iteration between the threshold and the F1


class MultiLabelValidation(NamedTuple):
    """The selected hyperparameters, and the affine map of the logits that all classes share."""

    hyperparameters: Hyperparameters
    slope: float = 1.0
    intercept: float = 0.0
    micro_f1: float | None = None  # on the held-out rows, from 0 to 1
    held_out_count: int = 0


@dataclass(frozen=True, eq=False)
class MultiLabelProblem(HeadProblem):
    """A multi-label fit. A head's logits are log-odds."""

    @cached_property
    def label_matrix(self) -> np.ndarray:
        return self.labeled.get_label_matrix(len(self.classes))

    @cached_property
    def _prior(self) -> LinearHead:
        return self._convert_to_head(self.classes)

    @cached_property
    def _proxies(self) -> tuple[np.ndarray, np.ndarray]:
        """The features and `(rows, classes)` weights of unlabelled rows, whose targets are the prior's probabilities.

        They stand in for the side that a class's labels lack. Without them, it would apply to every item after a few
        confirmations, and to none after labels of other classes.
        """
        positive_counts, negative_counts = (np.sum(self.label_matrix == side, axis=0) for side in (POSITIVE, NEGATIVE))
        min_count = MULTI_LABEL.proxy_weight
        missing_counts = np.maximum(positive_counts, min_count) * (1 - negative_counts / min_count).clip(min=0)
        missing_counts[positive_counts == 0] = min_count
        row_count = MULTI_LABEL.max_proxy_rows if missing_counts.any() else 0
        proxies = self.collection.select_rows(
            np.random.default_rng(0).permutation(len(self.collection.labels))[:row_count]
        )
        is_undecided = proxies.get_label_matrix(len(self.classes)) == UNLABELED
        weights = is_undecided * missing_counts / max(len(is_undecided), 1)
        return self.compute_features(proxies), weights.astype(np.float32)

    def fit_head(self, hyperparameters: Hyperparameters) -> LinearHead:
        proxy_features, proxy_weights = self._proxies
        return fit_logistic_regression(
            self._prior.scale_weights(hyperparameters.prior_scale),
            np.r_[self._labeled_features, proxy_features],
            np.r_[self.label_matrix == POSITIVE, sigmoid(self._prior.compute_logits(proxy_features))],
            np.r_[self.label_matrix != UNLABELED, proxy_weights],
            hyperparameters.penalty,
        )

    def select_rows(self, rows: np.ndarray) -> MultiLabelProblem:
        """Return the problem of fitting only `rows` of `labeled`."""
        return replace(self, labeled=self.labeled.select_rows(rows))

    def fit_validated_head(self, validation: MultiLabelValidation) -> LinearHead:
        head = self.fit_head(validation.hyperparameters).scale_weights(validation.slope)
        return head.add_intercepts(np.full(len(self.classes), validation.intercept))

    def cross_validate(
        self, seed: int = 0, report_progress: ProgressCallback = ignore_progress
    ) -> MultiLabelValidation:
        """Select the penalty and the prior's scale by the calibrated log loss of held-out labels.

        The intercept then moves the probability F1 / 2 to 0.5, because that threshold maximises the F1 of calibrated
        probabilities (Lipton et al., 2014).
        """
        start = TRAINED_START if self.classes.seen.mean() > 0.5 else UNTRAINED_START
        if np.count_nonzero(self.labeled.labels != UNLABELED) < MIN_LABEL_COUNT:
            return MultiLabelValidation(start._replace(prior_scale=1.0))
        splits = select_validation_splits(self.labeled.labels, seed)
        folds = [(self.select_rows(rows), self.labeled.select_rows(held_out_rows)) for rows, held_out_rows in splits]
        label_matrix = self.label_matrix[np.concatenate([held_out_rows for _, held_out_rows in splits])]
        is_decided, targets = label_matrix != UNLABELED, label_matrix == POSITIVE

        @cache
        def calibrate(settings: Hyperparameters) -> tuple[float, float, np.ndarray]:
            report_progress(min(calibrate.cache_info().currsize / 8, 0.9))
            logits = np.concatenate(
                [fold.fit_head(settings).compute_logits(fold.compute_features(held_out)) for fold, held_out in folds]
            )
            slope, intercept = _fit_platt_scaling(logits[is_decided], targets[is_decided])
            return slope, intercept, slope * logits + intercept

        def compute_losses(settings: Hyperparameters) -> np.ndarray:
            return compute_logistic_losses(calibrate(settings)[2], targets).sum(axis=1, where=is_decided)

        search_grid = partial(search_hyperparameter_grid, compute_losses, np.ones(len(targets)))
        best = search_grid(start, "penalty", CROSS_VALIDATION.penalties)
        best = search_grid(best, "prior_scale", CROSS_VALIDATION.prior_scales)
        best = search_grid(best, "penalty", CROSS_VALIDATION.penalties)
        slope, intercept, logits = calibrate(best)
        threshold = micro_f1 = 0.0
        for _ in range(THRESHOLD_ITERATION_COUNT):
            micro_f1 = compute_micro_f1(targets, (logits > threshold) & is_decided)
            threshold = float(logit(max(micro_f1 / 2, MULTI_LABEL.min_threshold)))
        return MultiLabelValidation(best, slope, intercept - threshold, micro_f1, len(targets))

    def fit_components(self, validation: MultiLabelValidation, classes: Classes | None = None) -> np.ndarray:
        """Return `Classes.components` for `classes`, by default the prior's. A class without labels gets None."""
        components = self.convert_to_components(self.fit_validated_head(validation), classes or self.classes)
        has_labels = np.asarray((self.label_matrix != UNLABELED).any(axis=0))
        return make_component_column(array if has_labels[index] else None for index, array in enumerate(components))


def _fit_platt_scaling(logits: np.ndarray, targets: np.ndarray) -> tuple[float, float]:
    """Return the most probable slope and intercept of `(n,)` `logits`, for bool `(n,)` `targets`."""
    deviations = np.array([CROSS_VALIDATION.log_temperature_deviation, MULTI_LABEL.intercept_deviation])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        scaled_logits = np.exp(parameters[0]) * logits
        calibrated = scaled_logits + parameters[1]
        loss = compute_logistic_losses(calibrated, targets).sum() + np.square(parameters / deviations).sum() / 2
        residuals = sigmoid(calibrated) - targets
        return loss, np.array([residuals @ scaled_logits, residuals.sum()]) + parameters / deviations**2

    log_slope, intercept = minimize(
        compute_loss_and_gradient, np.zeros(2), method="L-BFGS-B", jac=True, bounds=((-2, 2), (-10, 10)), tol=1e-5
    ).x
    return float(np.exp(log_slope)), float(intercept)
