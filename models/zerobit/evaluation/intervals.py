"""Confidence intervals for a proportion, and for the difference between two classifiers on the same rows."""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv, ndtri

from zerobit.evaluation.figures import Estimate

INTERVAL_LEVEL = 0.95


def compute_lower_bound(hit_count: float | np.ndarray, miss_count: float | np.ndarray) -> np.ndarray:
    """Return the lower end of the two-sided Clopper-Pearson interval."""
    bounds = betaincinv(np.maximum(hit_count, 1e-9), miss_count + 1, (1 - INTERVAL_LEVEL) / 2)
    return np.where(hit_count > 0, bounds, 0.0)


def estimate_proportion(
    hit_count: int, miss_count: int, possible_hit_count: int = 0, possible_miss_count: int = 0
) -> Estimate | None:
    """Return None without a hit or a miss. The interval holds however the possible hits and misses turn out."""
    if not hit_count + miss_count:
        return None
    return Estimate(
        estimate=round(hit_count / (hit_count + miss_count), 4),
        low=round(float(compute_lower_bound(hit_count, miss_count + possible_miss_count)), 4),
        high=round(1 - float(compute_lower_bound(miss_count, hit_count + possible_hit_count)), 4),
        sample_size=hit_count + miss_count,
    )


class PairedOutcomes(NamedTuple):
    """The results of an old and a new classifier on the same labelled rows."""

    is_old_correct: np.ndarray  # bool (rows,)
    is_new_correct: np.ndarray  # bool (rows,)
    row_weights: np.ndarray  # (rows,) with a mean of 1
    unknown_count: int = 0  # further rows that have no label, and on which the classifiers disagree

    def estimate_difference(self) -> Estimate:
        """Return the new accuracy less the old one. The rows without a label count against each end of the interval.

        It is the Wald interval after adding half a row to each cell of the paired table (Agresti and Min, 2005).
        """
        gains = self.is_new_correct.astype(float) - self.is_old_correct

        def compute_bound(sign: int) -> float:
            values = np.r_[gains, 1, -1, 0, sign]
            counts = np.r_[np.ones(len(gains)), 0.5, 0.5, 1, self.unknown_count]
            weights = np.r_[self.row_weights, np.ones(4)]
            total = counts @ weights
            mean = counts @ (weights * values) / total
            error = np.sqrt(counts @ np.square(weights * (values - mean))) / total
            return round(float(np.clip(mean + sign * ndtri((1 + INTERVAL_LEVEL) / 2) * error, -1, 1)), 4)

        estimate = round(float(np.average(gains, weights=self.row_weights)), 4)
        return Estimate(estimate=estimate, low=compute_bound(-1), high=compute_bound(1), sample_size=len(gains))
