"""The statistics of audits, on synthetic predictions whose true accuracy and precision are known."""

import numpy as np
import pytest
from scipy import stats

from zerobit.classifier.sample import NO_CLASS, UNLABELED
from zerobit.evaluation import quality
from zerobit.evaluation.audit import (
    AuditDraw,
    AuditEvidence,
    TrafficSample,
    compute_priorities,
    count_selective_deletions,
    select_counted_rows,
)
from zerobit.evaluation.certification import certify_policy, estimate_missing_labels
from zerobit.evaluation.drift import find_shifted_signals
from zerobit.evaluation.intervals import PairedOutcomes, estimate_proportion


def make_evidence(is_correct, scores=None, is_skipped=False):
    scores = np.linspace(1, 0, len(is_correct)) if scores is None else scores
    labels = np.where(is_skipped, UNLABELED, np.where(is_correct, 0, 1))
    return AuditEvidence(labels, np.zeros(len(labels), int), scores)


@pytest.mark.parametrize(("hit_count", "miss_count"), [(0, 12), (12, 0), (270, 30), (1, 1)])
def test_interval_matches_scipy(hit_count, miss_count):
    estimate = estimate_proportion(hit_count, miss_count)
    expected = stats.binomtest(hit_count, hit_count + miss_count).proportion_ci()
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("row_count", [100, 600])
@pytest.mark.parametrize("error_slope", [0.11, 0.2, 0.6])
def test_certified_precision_holds_in_nine_of_ten_audits(row_count, error_slope):
    """The error rate at score s is `error_slope * (1 - s)`, so above a threshold it is half of that there."""
    rng, violations = np.random.default_rng(0), []
    for _ in range(400):
        scores = rng.random(row_count)
        threshold = certify_policy(
            make_evidence(rng.random(row_count) > error_slope * (1 - scores), scores), 0.95
        ).threshold
        violations.append(threshold is not None and error_slope * (1 - threshold) / 2 > 0.05)
    assert np.mean(violations) <= 0.1


def test_useless_scores_just_below_the_requirement_are_rarely_certified():
    rng = np.random.default_rng(0)
    policies = [certify_policy(make_evidence(rng.random(300) < 0.949), 0.95) for _ in range(1_000)]
    assert 0.03 < np.mean([policy.threshold is not None for policy in policies]) < 0.11


def test_certification_needs_45_correct_predictions_and_reports_the_shortfall():
    assert certify_policy(make_evidence(np.ones(45, bool)), 0.95).threshold == 0
    evidence = make_evidence(np.ones(30, bool))
    assert certify_policy(evidence, 0.95).threshold is None
    assert estimate_missing_labels(evidence, 0.95) in (15, 16)
    assert estimate_missing_labels(make_evidence(np.ones(0, bool)), 0.95) == 45
    assert estimate_missing_labels(make_evidence(np.arange(300) % 2 > 0), 0.95) is None


def test_tied_scores_are_accepted_together():
    assert certify_policy(make_evidence(np.arange(300) < 250, np.ones(300)), 0.95).threshold is None


def test_skipped_errors_widen_the_interval_and_prevent_certification():
    is_correct = np.arange(300) % 5 > 0
    evidence = make_evidence(is_correct, is_skipped=~is_correct)
    accuracy = quality.estimate_accuracy(evidence)
    assert accuracy["low"] < 0.8 < accuracy["estimate"] == accuracy["high"] == 1
    assert certify_policy(evidence, 0.95).threshold is None
    assert estimate_missing_labels(evidence, 0.95) == 60


def test_items_of_no_class_count_for_precision_and_not_for_accuracy():
    evidence = AuditEvidence(np.array([0, 0, 1, NO_CLASS]), np.array([0, 1, 1, 1]), np.array([0.9, 0.2, 0.8, 0.7]))
    assert quality.estimate_accuracy(evidence)["estimate"] == pytest.approx(2 / 3, abs=1e-4)
    assert [share["estimate"] for share in quality.estimate_class_figures(evidence, 1)] == [0.3333, 1, 0.25]
    curve = quality.compute_precision_coverage_curve(evidence)
    assert [(point["coverage"], point["precision"]["estimate"]) for point in curve[-2:]] == [(0.75, 0.6667), (1, 0.5)]


def test_label_budget_reaches_its_margin():
    for budget in quality.estimate_label_budgets(estimate_proportion(90, 10), 100):
        size = 100 + budget["labels"]
        interval = estimate_proportion(round(0.9 * size), round(0.1 * size))
        assert (interval["high"] - interval["low"]) / 2 == pytest.approx(budget["margin"], rel=0.04)


def test_priorities_are_uniform_and_independent_across_seeds():
    first, second = (compute_priorities(np.arange(20_000), seed) for seed in (1, 2))
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(np.corrcoef([first, second, np.roll(first, 1)])[0, 1:]).max() < 0.03


@pytest.mark.parametrize(
    ("new_rows", "earlier_rows", "expected_count"),
    [
        (range(120), [], 120),
        ([*range(120), 290], [], 120),
        ([row for row in range(300) if row % 20 != 5], [], 300),
        ([row for row in range(300) if row < 200 or row % 3], [], 300),
        ([], range(1, 300, 2), 0),
        ([], range(300), 300),
        (range(9), [], 0),
    ],
)
def test_counted_rows_are_the_prefix_that_a_person_reached(new_rows, earlier_rows, expected_count):
    keys = np.arange(300)
    is_new, draws = np.isin(keys, new_rows), [AuditDraw(300, 1.0, 300, 1.0, 0.0)]
    _, rows = select_counted_rows(draws, keys, keys / 300, is_new | np.isin(keys, earlier_rows), is_new)
    assert len(rows) == expected_count


def test_only_deletions_beyond_chance_are_selective():
    assert [count_selective_deletions(*counts) for counts in ((0, 0.0), (150, 150.0), (20, 1.5))] == [0, 0, 17]


def test_paired_interval_covers_the_true_difference():
    rng, intervals = np.random.default_rng(0), []
    for _ in range(500):
        outcomes = rng.choice(4, 200, p=[0.85, 0.06, 0.03, 0.06])  # both right, only the new, only the old, neither
        intervals.append(PairedOutcomes(outcomes % 2 == 0, outcomes < 2, np.ones(200)).estimate_difference())
    assert 0.93 < np.mean([interval["low"] <= 0.03 <= interval["high"] for interval in intervals]) < 0.98


def test_unlabeled_disagreements_count_against_the_new_model():
    outcomes = PairedOutcomes(np.arange(200) >= 20, np.ones(200, bool), np.ones(200))
    assert outcomes.estimate_difference()["low"] > 0 > outcomes._replace(unknown_count=20).estimate_difference()["low"]


def test_drift_names_the_shifted_signal_and_has_few_false_alarms():
    rng = np.random.default_rng(0)

    def draw_traffic(row_count):
        return TrafficSample(rng.integers(40, size=row_count), rng.random(row_count), rng.random(row_count))

    assert sum(bool(find_shifted_signals(draw_traffic(300), draw_traffic(1_000))) for _ in range(300)) <= 2
    reference, traffic = draw_traffic(300), draw_traffic(1_000)
    assert find_shifted_signals(reference, traffic._replace(novelty=traffic.novelty + 0.25)) == ["novelty"]
    assert find_shifted_signals(reference, traffic._replace(predicted=traffic.predicted % 25)) == ["classes"]
    assert find_shifted_signals(reference, draw_traffic(49)) is None
