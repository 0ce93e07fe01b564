"""Tests whether recent traffic comes from the same distribution as the audited items, from predictions alone."""

import numpy as np
from scipy.special import chdtrc, kolmogorov

from zerobit.evaluation.audit import TrafficSample

MIN_TRAFFIC_ROWS = 50  # fewer are not tested
FALSE_ALARM_RATE = 0.003  # of one comparison, over its three tests
MIN_EXPECTED_COUNT = 3  # rarer classes are pooled in the chi-squared test
# However large the samples are, smaller differences are not reported. Learning from the stored items makes their scores
# slightly higher than those of new queries: the Kolmogorov-Smirnov distance was 0.02 to 0.11 on two intent sets.
TOLERATED_DISTRIBUTION_DISTANCE = 0.05
TOLERATED_CLASS_DISTANCE = 0.1  # total variation


def find_shifted_signals(reference: TrafficSample, traffic: TrafficSample) -> list[str] | None:
    """Return those of "classes", "novelty" and "scores" whose distributions differ; None if there are too few rows."""
    if min(len(reference.scores), len(traffic.scores)) < MIN_TRAFFIC_ROWS:
        return None
    p_values = {
        "classes": _compare_class_shares(reference.predicted, traffic.predicted),
        "novelty": _compare_distributions(reference.novelty, traffic.novelty),
        "scores": _compare_distributions(reference.scores, traffic.scores),
    }
    return [name for name, p_value in p_values.items() if p_value <= FALSE_ALARM_RATE / len(p_values)]


def _compare_distributions(first: np.ndarray, second: np.ndarray) -> float:
    """Return the asymptotic p-value of the two-sample Kolmogorov-Smirnov test."""
    values = np.r_[first, second]
    first_cdf, second_cdf = (
        np.searchsorted(np.sort(sample), values, "right") / len(sample) for sample in (first, second)
    )
    distance = np.abs(first_cdf - second_cdf).max() - TOLERATED_DISTRIBUTION_DISTANCE
    return float(kolmogorov(distance * np.sqrt(len(first) * len(second) / len(values))))


def _compare_class_shares(first: np.ndarray, second: np.ndarray) -> float:
    """Return the p-value of Pearson's chi-squared test."""
    counts = np.array([np.bincount(sample, minlength=max(first.max(), second.max()) + 1) for sample in (first, second)])
    sample_shares = counts.sum(axis=1, keepdims=True) / counts.sum()
    is_rare = counts.sum(axis=0) * sample_shares.min() < MIN_EXPECTED_COUNT
    counts = np.c_[counts[:, ~is_rare], counts[:, is_rare].sum(axis=1)]
    counts = counts[:, counts.any(axis=0)]
    expected = sample_shares * counts.sum(axis=0)
    if np.abs(counts[0] / len(first) - counts[1] / len(second)).sum() / 2 <= TOLERATED_CLASS_DISTANCE:
        return 1.0
    return float(chdtrc(counts.shape[1] - 1, (np.square(counts - expected) / expected).sum()))
