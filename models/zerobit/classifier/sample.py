"""The stored items that a classifier is fitted to, and their projection for clustering."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zerobit.common.algebra import DISTANCE_BATCH_SIZE, find_nearest_neighbors
from zerobit.model import Model
from zerobit.model.classes import Classes

UNLABELED = -1
NO_CLASS = -2  # the label of an item that is confirmed as belonging to none of the classes
# The values of a multi-label `label_matrix`, with UNLABELED for a class that nobody has decided for the row.
NEGATIVE, POSITIVE = 0, 1


@dataclass(frozen=True)
class SamplingConfig:
    """Bounds on time and memory, and the neighbourhood graph. The values are heuristics; not tuned."""

    rows_per_class: int = 60
    size_range: tuple[int, int] = (8_000, 16_000)
    max_labeled_rows: int = 200_000  # of one fit; more are sampled
    max_logits: int = 8_000_000  # rows times classes; beyond it, the least frequent classes are left out
    duplicate_cosine: float = 0.98
    neighbor_count: int = 10


SAMPLING = SamplingConfig()


def get_sample_size(class_count: int) -> int:
    """Return how many items to sample from a collection."""
    return int(np.clip(SAMPLING.rows_per_class * class_count, *SAMPLING.size_range))


class Sample(NamedTuple):
    """Stored items with their labels."""

    quantized: np.ndarray  # int8 (rows, compact_size)
    is_code_only: np.ndarray  # bool (rows,): the item was stored as a code, without features
    labels: np.ndarray  # (rows,): a class index, UNLABELED or NO_CLASS
    rejected: np.ndarray  # (pairs, 2): a row, and the index of a class that it does not belong to
    # Only for a multi-label model: int8 (rows, classes), with the rejections. `labels` then has any one class of a row.
    label_matrix: np.ndarray | None = None

    @classmethod
    def from_quantized(cls, quantized: np.ndarray, labels: np.ndarray | None = None) -> Sample:
        """Build a sample of items that have features and no rejections. Without `labels`, all are unlabelled."""
        labels = np.full(len(quantized), UNLABELED) if labels is None else labels
        return cls(quantized, np.zeros(len(quantized), bool), labels, np.empty((0, 2), np.intp))

    @classmethod
    def from_label_matrix(cls, quantized: np.ndarray, label_matrix: np.ndarray) -> Sample:
        """Build a multi-label sample of items that have features."""
        labels = np.where(label_matrix.max(axis=1) == NEGATIVE, NO_CLASS, UNLABELED)
        labels = np.where(label_matrix.max(axis=1) == POSITIVE, label_matrix.argmax(axis=1), labels)
        return cls.from_quantized(quantized, labels)._replace(label_matrix=label_matrix)

    def remove_labels(self, is_removed: np.ndarray) -> Sample:
        """Return a copy in which the rows in bool `(rows,)` `is_removed` have neither labels nor rejections."""
        return self._replace(
            labels=np.where(is_removed, UNLABELED, self.labels),
            rejected=self.rejected[~is_removed[self.rejected[:, 0]]],
            label_matrix=None
            if self.label_matrix is None
            else np.where(is_removed[:, None], UNLABELED, self.label_matrix),
        )

    def get_label_matrix(self, class_count: int) -> np.ndarray:
        """Return `label_matrix`, which is all UNLABELED if the sample has none."""
        if self.label_matrix is None:
            return np.full((len(self.labels), class_count), UNLABELED, np.int8)
        return self.label_matrix

    @property
    def has_feedback(self) -> np.ndarray:
        """bool `(rows,)`, true for a row with a label or a rejection."""
        return (self.labels != UNLABELED) | np.isin(np.arange(len(self.labels)), self.rejected[:, 0])

    def select_rows(self, rows: np.ndarray) -> Sample:
        """Return the rows at distinct `(n,)` indices, or in a bool `(rows,)` mask."""
        new_indices = np.full(len(self.labels), -1)
        new_indices[rows] = np.arange(len(new_indices[rows]))
        rejected = np.c_[new_indices[self.rejected[:, 0]], self.rejected[:, 1]]
        return Sample(
            self.quantized[rows],
            self.is_code_only[rows],
            self.labels[rows],
            rejected[rejected[:, 0] >= 0],
            None if self.label_matrix is None else self.label_matrix[rows],
        )

    def select_classes(self, class_indices: np.ndarray) -> Sample:
        """Renumber the classes by the sorted `class_indices`. Labels and rejections of other classes are dropped."""
        labels = np.where(self.labels == NO_CLASS, NO_CLASS, UNLABELED)
        is_kept = np.isin(self.labels, class_indices)
        labels[is_kept] = np.searchsorted(class_indices, self.labels[is_kept])
        rows, rejected_classes = self.rejected[np.isin(self.rejected[:, 1], class_indices)].T
        return self._replace(
            labels=labels,
            rejected=np.c_[rows, np.searchsorted(class_indices, rejected_classes)],
            label_matrix=None if self.label_matrix is None else self.label_matrix[:, class_indices],
        )


@dataclass(frozen=True, eq=False)
class ProjectedSample:
    """A sample of bounded size without near duplicates, which would form clusters of their own."""

    model: Model
    rows: np.ndarray  # (rows,) indices into the original sample
    representatives: np.ndarray  # (original rows,): the original row that represents each one's near duplicates
    class_indices: np.ndarray  # (classes,) indices into the original classes
    classes: Classes
    items: Sample
    embeddings: np.ndarray  # (rows, width), reconstructed
    directions: np.ndarray  # (rows, compact_size) unit vectors, from `QuantizedScorer.compute_directions`

    @classmethod
    def from_sample(
        cls, model: Model, classes: Classes, sample: Sample, required_classes: np.ndarray | None = None
    ) -> ProjectedSample:
        """With too many classes, keep `required_classes` and the most frequently predicted ones, and their rows."""
        embeddings = model.scorer.reconstruct_embeddings(sample.quantized, sample.is_code_only)
        directions = model.scorer.compute_directions(embeddings)
        representatives = _find_representatives(directions, sample.labels != UNLABELED)
        rows, class_indices = np.flatnonzero(representatives == np.arange(len(directions))), np.arange(len(classes))
        if len(rows) * len(classes) > SAMPLING.max_logits:
            predicted = model.classify(embeddings[rows], classes, k=1).indices[:, 0]
            counts = np.bincount(predicted, minlength=len(classes))
            if required_classes is not None:
                counts[required_classes] += len(rows)
            class_indices = np.sort(np.argsort(-counts, kind="stable")[: SAMPLING.max_logits // len(rows)])
            rows = rows[np.isin(predicted, class_indices)]
        items = sample.select_rows(rows).select_classes(class_indices)
        kept_classes = classes.select(class_indices)
        return cls(model, rows, representatives, class_indices, kept_classes, items, embeddings[rows], directions[rows])

    @cached_property
    def logits(self) -> np.ndarray:
        """float32 `(rows, classes)`, at the model's own temperature."""
        classes = replace(self.classes, logit_scale=1.0)
        return self.model.scorer.compute_logits(self.items.quantized, classes, self.items.is_code_only)

    @cached_property
    def neighbors(self) -> np.ndarray:
        """`(rows, neighbours)` indices of each row's nearest other rows."""
        return find_nearest_neighbors(self.directions, min(SAMPLING.neighbor_count, len(self.rows) - 1))

    @cached_property
    def class_directions(self) -> np.ndarray:
        """`(classes, compact_size)` unit vectors that are comparable with `directions`."""
        offset = self.model.scorer.center - self.model.space.reference_prototypes.mean(axis=0)
        return self.model.scorer.compute_directions(self.classes.prototypes + offset)


def _find_representatives(directions: np.ndarray, is_labeled: np.ndarray) -> np.ndarray:
    """Return `(rows,)`: the first near duplicate of each row, which may be itself. Labelled rows come first."""
    order = np.argsort(~is_labeled, kind="stable")
    directions, first_rows = directions[order], np.arange(len(directions))
    for start in range(0, len(directions), DISTANCE_BATCH_SIZE):
        batch = slice(start, start + DISTANCE_BATCH_SIZE)
        is_duplicate = directions[batch] @ directions[: batch.stop].T > SAMPLING.duplicate_cosine
        np.fill_diagonal(is_duplicate[:, start:], True)
        first_rows[batch] = is_duplicate.argmax(axis=1)
    while (first_rows[first_rows] != first_rows).any():
        first_rows = first_rows[first_rows]
    return order[first_rows][np.argsort(order)]
