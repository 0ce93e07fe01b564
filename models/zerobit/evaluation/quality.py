"""The figures that an audit measures. Every interval allows for any outcome of the skipped items."""

from typing import NamedTuple

import numpy as np

from zerobit.classifier.sample import NO_CLASS, POSITIVE, UNLABELED
from zerobit.evaluation.audit import AuditEvidence, LabelSetEvidence
from zerobit.evaluation.figures import CurvePoint, Estimate, LabelBudget
from zerobit.evaluation.intervals import compute_lower_bound, estimate_proportion

CURVE_POINT_COUNT = 20
TARGET_MARGINS = (0.1, 0.05, 0.03, 0.02, 0.01)


class ClassEstimates(NamedTuple):
    precision: Estimate | None
    recall: Estimate | None
    share: Estimate | None  # of all items


def _estimate_share(evidence: AuditEvidence, is_hit: np.ndarray, is_counted: np.ndarray) -> Estimate | None:
    """Estimate the share of `is_hit` among the rows of `is_counted`. Both are bool `(rows,)`."""
    skipped_count, is_known = int((is_counted & evidence.is_skipped).sum()), is_counted & ~evidence.is_skipped
    return estimate_proportion(
        int((is_known & is_hit).sum()), int((is_known & ~is_hit).sum()), skipped_count, skipped_count
    )


def estimate_accuracy(evidence: AuditEvidence) -> Estimate | None:
    """Estimate the share of items whose top class is right, among those that belong to a class."""
    return _estimate_share(evidence, evidence.is_correct, evidence.labels != NO_CLASS)


def estimate_label_share(evidence: AuditEvidence, label: int) -> Estimate | None:
    return _estimate_share(evidence, evidence.labels == label, np.ones(len(evidence.labels), bool))


def estimate_precision(evidence: AuditEvidence, is_accepted: np.ndarray) -> Estimate | None:
    """Estimate the precision of the predictions in bool `(rows,)` `is_accepted`. An item of no class is an error."""
    return _estimate_share(evidence, evidence.is_correct, is_accepted)


def estimate_class_figures(evidence: AuditEvidence, class_index: int) -> ClassEstimates:
    is_predicted, is_member = evidence.predicted == class_index, evidence.labels == class_index
    recall = estimate_proportion(
        *(
            int((rows & side).sum())
            for rows in (is_member, evidence.is_skipped)
            for side in (is_predicted, ~is_predicted)
        )
    )
    return ClassEstimates(
        estimate_precision(evidence, is_predicted), recall, estimate_label_share(evidence, class_index)
    )


def estimate_exact_match(evidence: LabelSetEvidence) -> Estimate | None:
    """Estimate the share of items whose predicted labels are exactly their classes."""
    is_decided = evidence.label_matrix != UNLABELED
    is_wrong = (is_decided & (evidence.is_predicted != evidence.label_matrix)).any(axis=1)
    is_complete = is_decided.all(axis=1) & is_decided.any(axis=1)
    # An error on a decided class would reveal a miss but never a hit, so an incomplete label set counts as neither.
    hit_count, miss_count = int(np.sum(is_complete & ~is_wrong)), int(np.sum(is_complete & is_wrong))
    return estimate_proportion(hit_count, miss_count, int(np.sum(~is_complete & ~is_wrong)), int(np.sum(~is_complete)))


def estimate_micro_f1(evidence: LabelSetEvidence) -> Estimate | None:
    """Estimate the F1 of the decided labels. Unlike the others, its interval is approximate and omits skipped items.

    It is a ratio of two sums over items. The interval is that of a proportion with the same variance.
    """
    is_decided = evidence.label_matrix != UNLABELED
    is_true, is_predicted = evidence.label_matrix == POSITIVE, evidence.is_predicted & is_decided
    hits, totals = 2 * np.sum(is_true & is_predicted, axis=1), is_true.sum(axis=1) + is_predicted.sum(axis=1)
    if not totals.any():
        return None
    f1 = hits.sum() / totals.sum()
    variance = np.square(hits - f1 * totals).sum() / totals.sum() ** 2
    size = min(f1 * (1 - f1) / variance, totals.sum() / 2) if variance > 1e-12 else np.count_nonzero(totals)
    return Estimate(
        estimate=round(float(f1), 4),
        low=round(float(compute_lower_bound(size * f1, size * (1 - f1))), 4),
        high=round(1 - float(compute_lower_bound(size * (1 - f1), size * f1)), 4),
        sample_size=int(is_decided.any(axis=1).sum()),
    )


def compute_precision_coverage_curve(evidence: AuditEvidence) -> list[CurvePoint]:
    """Return points at evenly spaced coverages, in ascending order."""
    quantiles = np.linspace(0, 1, CURVE_POINT_COUNT, endpoint=False)
    thresholds = np.unique(np.quantile(evidence.scores, quantiles, method="lower").clip(min=0))[::-1]
    return [
        CurvePoint(threshold=round(threshold, 4), coverage=round(float(is_accepted.mean()), 4), precision=precision)
        for threshold in thresholds.tolist()
        if (precision := estimate_precision(evidence, is_accepted := evidence.scores >= threshold))
    ]


def estimate_label_budgets(accuracy: Estimate, label_count: int) -> list[LabelBudget]:
    """Return a budget for each margin that is narrower than that of `accuracy`, which took `label_count` labels."""
    sizes = np.geomspace(accuracy["sample_size"], 100_000, 1_000)
    hit_counts, miss_counts = sizes * accuracy["estimate"], sizes * (1 - accuracy["estimate"])
    margins = (1 - compute_lower_bound(hit_counts, miss_counts) - compute_lower_bound(miss_counts, hit_counts)) / 2
    return [
        LabelBudget(
            margin=margin, labels=int(np.ceil(label_count * (sizes[np.argmax(margins <= margin)] / sizes[0] - 1)))
        )
        for margin in TARGET_MARGINS
        if margin < margins[0]
    ]
