"""Accuracy, ranking and calibration metrics, as fractions from 0 to 1.

`labels` and `predictions` are `(rows,)` integer class indices, and `scores` is `(rows, classes)`.
"""

import numpy as np


def compute_class_accuracies(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """The float64 `(class_count,)` top-1 accuracy of each class; NaN for a class with no row."""
    row_counts = np.bincount(labels, minlength=class_count)
    return np.bincount(labels, labels == predictions, class_count) / np.where(row_counts > 0, row_counts, np.nan)


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """float64 `(rows,)` weights that sum to 1 and give every class in `labels` the same total."""
    row_counts = np.bincount(labels)
    return 1 / (row_counts[labels] * np.count_nonzero(row_counts))


def compute_mean_class_accuracy(labels: np.ndarray, predictions: np.ndarray) -> float:
    """The top-1 accuracy, averaged over the classes in `labels` (balanced accuracy)."""
    return float(np.nanmean(compute_class_accuracies(labels, predictions, labels.max() + 1)))


def compute_harmonic_mean(first: np.ndarray | float, second: np.ndarray | float) -> np.ndarray:
    """The element-wise harmonic mean, which is 0 where both values are 0."""
    return 2 * first * second / np.maximum(first + second, 1e-12)


def compute_seen_unseen_curve(
    scores: np.ndarray, labels: np.ndarray, is_seen: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The trade-off between seen and unseen accuracy as a penalty is subtracted from the seen classes' scores.

    `is_seen` is `(classes,)` bool. Returns three `(rows,)` arrays: the ascending penalties at which a prediction
    changes, and the mean class accuracy just above each penalty on the seen and on the unseen classes' rows.
    """
    # Index 0 is for the seen classes, and index 1 for the unseen classes.
    max_scores = np.empty((2, len(labels)), scores.dtype)
    accuracy_terms = np.zeros((2, len(labels)))
    for group, is_group_class in enumerate((is_seen, ~is_seen)):
        group_classes = np.flatnonzero(is_group_class)
        is_group_row = is_group_class[labels]
        predictions = group_classes[scores.take(group_classes, axis=1).argmax(axis=1)]
        max_scores[group] = scores[np.arange(len(labels)), predictions]
        is_correct = (predictions == labels)[is_group_row]
        accuracy_terms[group, is_group_row] = compute_balanced_weights(labels[is_group_row]) * is_correct
    margins = max_scores[0] - max_scores[1]  # the penalty at which a row's prediction becomes an unseen class
    order = np.argsort(margins)
    seen_accuracies = accuracy_terms[0].sum() - np.cumsum(accuracy_terms[0, order])
    return margins[order], seen_accuracies, np.cumsum(accuracy_terms[1, order])


def compute_average_precision(distances: np.ndarray, is_relevant: np.ndarray) -> float:
    """The average precision of ranking by ascending `distances`, in expectation over all orders of the ties.

    `distances` is `(items,)`, and `is_relevant` is `(items,)` bool.
    """
    # Only ties that contain a relevant item contribute, and sorting floats is many times faster than an argsort.
    distances = distances.astype(np.result_type(distances, np.float32), copy=False)
    sorted_distances = np.sort(distances)
    relevant_distances, relevant_counts = np.unique(distances[is_relevant], return_counts=True)
    tie_starts = np.searchsorted(sorted_distances, relevant_distances, "left")
    tie_sizes = np.searchsorted(sorted_distances, relevant_distances, "right") - tie_starts
    return compute_tied_average_precision(tie_starts, tie_sizes, relevant_counts)


def compute_tied_average_precision(tie_starts: np.ndarray, tie_sizes: np.ndarray, relevant_counts: np.ndarray) -> float:
    """The expected average precision of a ranking that consists of groups of tied items.

    The arguments are `(ties,)` integers in rank order: each tie's 0-based first rank, size and relevant item count.
    """
    has_relevant = relevant_counts > 0
    tie_starts = tie_starts[has_relevant]
    tie_sizes = tie_sizes[has_relevant]
    relevant_counts = relevant_counts[has_relevant]
    preceding_counts = np.cumsum(relevant_counts) - relevant_counts
    # In a tie of n items with r relevant, the item at offset j is relevant with probability r / n. Given that it is,
    # each of the j items before it is relevant with probability (r - 1) / (n - 1).
    tie_indices = np.repeat(np.arange(len(tie_sizes)), tie_sizes)
    offsets = np.arange(len(tie_indices)) - (np.cumsum(tie_sizes) - tie_sizes)[tie_indices]
    conditional_probabilities = ((relevant_counts - 1) / np.maximum(tie_sizes - 1, 1))[tie_indices]
    expected_hits = preceding_counts[tie_indices] + 1 + offsets * conditional_probabilities
    ranks = tie_starts[tie_indices] + offsets + 1
    precision_sum = ((relevant_counts / tie_sizes)[tie_indices] * expected_hits / ranks).sum()
    return float(precision_sum / max(relevant_counts.sum(), 1))


def compute_class_average_precisions(scores: np.ndarray, labels: np.ndarray, class_mask: np.ndarray) -> np.ndarray:
    """The average precision of ranking the rows by each class's column of `scores`.

    Returns one float64 for each class that is true in `class_mask` `(classes,)` and occurs in `labels`.
    """
    class_indices = np.intersect1d(np.flatnonzero(class_mask), labels)
    return np.array([compute_average_precision(-scores[:, label], labels == label) for label in class_indices])


def compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray, bin_count: int = 15) -> float:
    """The expected calibration error of the top predictions, over equal-width bins. Both arrays are `(rows,)`."""
    bin_indices = np.minimum((confidences * bin_count).astype(int), bin_count - 1)
    return float(np.abs(np.bincount(bin_indices, confidences - is_correct)).sum() / len(confidences))


def compute_auroc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """The area under the ROC curve: the probability that a positive outscores a negative, with a tie counting half."""
    sorted_negatives = np.sort(negative_scores)
    lower_counts = np.searchsorted(sorted_negatives, positive_scores, "left")
    lower_or_equal_counts = np.searchsorted(sorted_negatives, positive_scores, "right")
    return float((lower_counts + lower_or_equal_counts).mean() / (2 * len(negative_scores)))


def compute_micro_f1(is_true: np.ndarray, is_predicted: np.ndarray) -> float:
    """The F1 score, from 0 to 1, over all elements of two bool arrays of one shape. It is 1 if both are all false."""
    total = np.count_nonzero(is_true) + np.count_nonzero(is_predicted)
    return float(2 * np.count_nonzero(is_true & is_predicted) / total) if total else 1.0
