"""An audit: a uniform random sample of items, and the part of it that counts as evidence.

Every item has a random priority, and an audit holds the items with the lowest ones (bottom-k sampling). Any prefix of
that order is a uniform sample, so an audit can be labelled in part, extended, and extended to items that came later.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from zerobit.classifier.sample import NO_CLASS, POSITIVE, UNLABELED

MIN_EVIDENCE_LABELS = 10  # fewer labels give no figure
# Divided by the root of a prefix's size: the widest 95% intervals of the accuracy and of the skipped share, added.
SAMPLING_WIDTH = 2 * 1.96
DELETION_QUANTILE = 0.9  # of the number of audited items that deletions would hit by chance


class AuditDraw(NamedTuple):
    """A draw from the items whose keys are below `next_key`. It has all eligible ones up to `max_priority`."""

    next_key: int
    max_priority: float
    item_count: int  # of those items, at the time of the latest draw
    eligible_fraction: float  # of the items up to `max_priority`; the others are training rows
    time: float  # Unix time

    def contains_items(self, keys: np.ndarray, priorities: np.ndarray) -> np.ndarray:
        return (keys < self.next_key) & (priorities <= self.max_priority)


class TrafficSample(NamedTuple):
    """The `(rows,)` predictions of one classifier."""

    predicted: np.ndarray  # class indices
    novelty: np.ndarray
    scores: np.ndarray  # acceptance scores


class AuditEvidence(NamedTuple):
    """The counted items, with the predictions of a classifier that was not fitted to their labels."""

    labels: np.ndarray  # (rows,): a class index, NO_CLASS, or UNLABELED for a skipped item
    predicted: np.ndarray  # (rows,) class indices; -1 for a deleted item
    scores: np.ndarray  # (rows,) acceptance scores; -1 for a prediction that is never accepted

    @property
    def is_correct(self) -> np.ndarray:
        """bool `(rows,)`. It is false for a skipped item."""
        return (self.labels >= 0) & (self.labels == self.predicted)

    @property
    def is_skipped(self) -> np.ndarray:
        return self.labels == UNLABELED

    @property
    def label_count(self) -> int:
        return int(np.count_nonzero(~self.is_skipped))


class LabelSetEvidence(NamedTuple):
    """The counted items of a multi-label audit."""

    label_matrix: np.ndarray  # (rows, classes), as in `Sample`; a skipped item's row is UNLABELED
    is_predicted: np.ndarray  # bool (rows, classes)

    def get_class_evidence(self, class_index: int) -> AuditEvidence:
        """Return the evidence for one class, as class 0. An item that has not decided it counts as skipped."""
        labels = self.label_matrix[:, class_index]
        return AuditEvidence(
            np.select([labels == POSITIVE, labels == UNLABELED], [0, UNLABELED], NO_CLASS),
            np.where(self.is_predicted[:, class_index], 0, -1),
            np.ones(len(labels)),
        )

    def select_labels(self, top_classes: np.ndarray) -> np.ndarray:
        """Return `AuditEvidence.labels` for `(rows,)` `top_classes`: that class if it applies, and else any other."""
        if not self.label_matrix.size:
            return np.full(len(top_classes), UNLABELED)
        top_labels = self.label_matrix[np.arange(len(top_classes)), top_classes]
        return np.select(
            [top_labels == POSITIVE, top_labels == UNLABELED, self.label_matrix.max(axis=1) == POSITIVE],
            [top_classes, UNLABELED, self.label_matrix.argmax(axis=1)],
            NO_CLASS,
        )


def compute_priorities(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a float64 priority in [0, 1) for each key: the output of SplitMix64 at that index."""
    values = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(multiplier)
    return ((values ^ values >> np.uint64(31)) >> np.uint64(11)) / 2.0**53


def count_selective_deletions(deleted_count: int, expected_count: float) -> int:
    """Return how many more audited items were deleted than chance explains. They may have been chosen as errors."""
    from scipy.special import pdtr

    return int(np.count_nonzero(pdtr(np.arange(deleted_count), expected_count) >= DELETION_QUANTILE))


def select_counted_rows(
    draws: Sequence[AuditDraw], keys: np.ndarray, priorities: np.ndarray, is_labeled: np.ndarray, is_new: np.ndarray
) -> tuple[int, np.ndarray]:
    """Return the index of the draw that counts, and its counted rows. The arrays are `(rows,)`, in order of priority.

    `is_new` marks the labels that were given after the item was drawn: they show how far a person has come. The result
    is the prefix, up to there, with the narrowest worst-case interval. Its width is the sum of the sampling error, the
    share of skipped items, and the share of the collection that came after the draw. No label's value affects that.
    A draw gets credit for its later items only once it is finished, so that labelling it does not void an earlier one.
    """
    best_width, best_selection = np.inf, (len(draws) - 1, np.empty(0, np.intp))
    for index, draw in enumerate(draws):
        rows = np.flatnonzero(is_drawn := draw.contains_items(keys, priorities))
        reached_count = np.flatnonzero(is_new[rows]).max(initial=-1) + 1
        reached_count += np.append(is_labeled[rows[reached_count:]], False).argmin()
        is_new = is_new & ~is_drawn
        covered_fraction = draws[index if reached_count == len(rows) else 0].item_count / draws[-1].item_count
        sizes, label_counts = np.arange(1, reached_count + 1), np.cumsum(is_labeled[rows[:reached_count]])
        widths = SAMPLING_WIDTH / np.sqrt(sizes) + (1 - label_counts / sizes) + (1 - covered_fraction)
        # Only a sparsely labelled tail may be left out. Otherwise the choice could favour a prefix with few skips.
        has_dense_tail = 2 * (label_counts.max(initial=0) - label_counts) > reached_count - sizes
        widths[has_dense_tail | (label_counts < MIN_EVIDENCE_LABELS)] = np.inf
        if (width := widths.min(initial=np.inf)) < best_width:
            best_width, best_selection = width, (index, rows[: widths.argmin() + 1])
    return best_selection
