"""Certifies a threshold above which predictions have a required precision, by fixed-sequence testing.

The hypotheses "the precision of the k highest scores is below the requirement" are tested in ascending order of k,
each with an exact binomial test, until one is not rejected. The order does not depend on the labels, so no correction
for multiple tests is needed (Angelopoulos et al., "Learn then Test", 2021).
"""

import math
from bisect import bisect_right

import numpy as np
from scipy.special import bdtr, betainc

from zerobit.evaluation.audit import AuditEvidence
from zerobit.model.acceptance import AcceptancePolicy

CERTIFICATION_LEVEL = 0.9
MAX_GROWTH_FACTOR = 50  # `estimate_missing_labels` gives up beyond this multiple of the audit's size


def compute_min_sample_size(precision: float) -> int:
    """Return the fewest predictions that can certify `precision`, if all are right."""
    return math.ceil(math.log(1 - CERTIFICATION_LEVEL) / math.log(precision))


def _list_test_sizes(row_count: int, precision: float) -> np.ndarray:
    """Return the values of k to test: the smallest that passes with each number of errors, and then all rows.

    They start at the geometric mean of the smallest possible k and `row_count`. An earlier start lets one confident
    error end the sequence, and a later one certifies nothing for a weak classifier.
    """
    sizes, error_count = [], 0
    for size in range(1, row_count + 1):
        if bdtr(error_count, size, 1 - precision) <= 1 - CERTIFICATION_LEVEL:
            sizes.append(size)
            error_count += 1
    start_index = bisect_right(sizes, math.sqrt(row_count * compute_min_sample_size(precision))) - 1
    return np.array([*sizes[max(start_index, 0) :], row_count])


def _rank_errors(evidence: AuditEvidence) -> tuple[np.ndarray, np.ndarray]:
    """Return the acceptable scores in descending order, and the number of errors up to each."""
    order = np.argsort(-evidence.scores, kind="stable")[: np.count_nonzero(evidence.scores >= 0)]
    return evidence.scores[order], np.cumsum(~evidence.is_correct[order])


def certify_policy(evidence: AuditEvidence, precision: float) -> AcceptancePolicy:
    """Return the policy with the lowest threshold that `evidence` certifies. A skipped item counts as an error."""
    scores, error_counts = _rank_errors(evidence)
    threshold = None
    for size in _list_test_sizes(len(scores), precision).tolist() if len(scores) else ():
        accepted_count = int(np.count_nonzero(scores >= scores[size - 1]))  # with ties
        if bdtr(error_counts[accepted_count - 1], accepted_count, 1 - precision) > 1 - CERTIFICATION_LEVEL:
            break
        threshold = float(scores[size - 1])
    return AcceptancePolicy(precision, threshold, evidence.label_count)


def estimate_missing_labels(evidence: AuditEvidence, precision: float) -> int | None:
    """Estimate how many more audit labels would certify `precision`, if the labelled items' error rates persist.

    Skipped items are among them. The result is None if the predictions seem too inaccurate for any number.
    """
    labeled = AuditEvidence(*(column[~evidence.is_skipped] for column in evidence))
    min_size, (scores, error_counts) = compute_min_sample_size(precision), _rank_errors(labeled)
    if not len(scores):
        return None if evidence.label_count else min_size
    factors = len(evidence.labels) / evidence.label_count * np.geomspace(1, MAX_GROWTH_FACTOR, 200)
    sizes = np.maximum(np.sqrt(factors * len(scores) * min_size), min_size)  # where the first test would be
    ranks = np.ceil(sizes / factors).astype(int)
    errors = sizes * (error_counts / np.arange(1, len(scores) + 1)).take(ranks - 1, mode="clip")
    can_pass = (ranks <= len(scores)) & (betainc(sizes - errors, errors + 1, precision) <= 1 - CERTIFICATION_LEVEL)
    if not can_pass.any():
        return None
    return max(math.ceil((factors[can_pass.argmax()] - 1) * evidence.label_count - 1e-6), 1)
