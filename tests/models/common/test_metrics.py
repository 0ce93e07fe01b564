"""The metrics, against brute-force references and hand-computed values."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zerobit.common import metrics


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), min_size=1, max_size=6))
def test_average_precision_is_mean_over_tie_orders(items):
    def compute_reference_precision(ranking):
        relevant_ranks = [rank for rank, (_, is_relevant) in enumerate(ranking, 1) if is_relevant]
        return sum(hit_count / rank for hit_count, rank in enumerate(relevant_ranks, 1)) / max(len(relevant_ranks), 1)

    expected = np.mean(
        [
            compute_reference_precision(sorted(order, key=lambda item: item[0]))
            for order in itertools.permutations(items)
        ]
    )
    assert metrics.compute_average_precision(*map(np.array, zip(*items, strict=True))) == pytest.approx(expected)


def test_metrics_match_hand_computed_values():
    assert metrics.compute_mean_class_accuracy(np.array([0, 0, 0, 2]), np.array([0, 0, 0, 1])) == pytest.approx(0.5)
    assert metrics.compute_auroc(np.array([1, 3]), np.array([1, 2])) == 2.5 / 4
    assert metrics.compute_calibration_error(np.array([0.9, 0.9, 0.3]), np.array([1, 0, 1])) == pytest.approx(
        (0.8 + 0.7) / 3
    )


def test_seen_unseen_curve_matches_applying_each_penalty():
    rng = np.random.default_rng(0)
    scores = rng.random((40, 5))
    labels = rng.integers(5, size=40)
    is_seen = np.arange(5) < 3
    for penalty, *accuracies in zip(*metrics.compute_seen_unseen_curve(scores, labels, is_seen), strict=True):
        predicted = (scores - (penalty + 1e-9) * is_seen).argmax(axis=1)
        expected = [
            metrics.compute_mean_class_accuracy(labels[row_mask], predicted[row_mask])
            for row_mask in (is_seen[labels], ~is_seen[labels])
        ]
        assert accuracies == pytest.approx(expected)
