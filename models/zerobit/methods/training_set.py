"""The rows that a method is fitted on, and the cached statistics that several methods share."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zerobit.common.algebra import compute_eigenpairs, compute_principal_subspace
from zerobit.model.networks import Network, l2_normalize, make_network

CHUNK_VALUE_COUNT = 1 << 22  # feature values that `iter_chunks` reads at a time; bounds memory


@dataclass(frozen=True)
class CovarianceConfig:
    """Limits on the within-class covariance. They bound training time, and are not tuned for accuracy."""

    # Decomposing a full covariance is cubic in `dims`. Wider features are projected on a subspace first.
    max_full_dims: int = 1_024
    principal_axis_count: int = 896  # principal axes in that subspace, which also spans the class means
    max_pca_rows: int = 8_000  # rows that the principal axes are estimated from


COVARIANCE = CovarianceConfig()


def compute_class_sums(values: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    """float64 `(class_count, columns)` sums of `(rows, columns)` values by their `(rows,)` labels."""
    order = np.argsort(labels, kind="stable")
    unique_labels, starts = np.unique(labels[order], return_index=True)
    sums = np.zeros((class_count, values.shape[1]))
    sums[unique_labels] = [values[rows].sum(axis=0, dtype=np.float64) for rows in np.split(order, starts[1:])]
    return sums


def compute_class_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """float32 `(classes, columns)` means of `(rows, columns)` values. Every class must occur in `labels`."""
    counts = np.bincount(labels)
    return (compute_class_sums(values, labels, len(counts)) / counts[:, None]).astype(np.float32)


class TextEmbeddingStats(NamedTuple):
    """How the backbone's text embeddings are distributed relative to its features."""

    name_embeddings: np.ndarray  # unit-length (classes, dims), of the classes without labelled rows; may be empty
    has_modality_gap: bool  # texts are far from all items, as with an image-and-text backbone
    typical_match_cosine: float | None = None  # across such a gap, the cosine between a text and a matching item


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training rows of seen classes, and no other rows. Features are read in chunks and L2-normalised.

    The methods' `indices` arguments index this set's rows, not `source_features`.
    """

    source_features: np.ndarray  # (all rows, dims), possibly a memory map; only `row_indices` are ever read
    row_indices: np.ndarray  # (rows,) into `source_features`
    labels: np.ndarray  # (rows,) indices into `attributes`; every class occurs
    attributes: np.ndarray  # (classes, attributes), imputed and at unit length; may have no columns
    instance_attributes: np.ndarray | None = None  # (all rows, attributes) in the dataset's units; NaN is unknown
    # Converts from the dataset's units to the form of `attributes`.
    impute_attributes: Callable[[np.ndarray], np.ndarray] = l2_normalize
    text_embeddings: np.ndarray | None = None  # unit-length (classes, dims), in the features' space
    text_stats: TextEmbeddingStats | None = None  # present whenever new classes may be described by text
    unlabeled_clusters: TrainingSet | None = None  # labelled by cluster, if unlabelled rows far outnumber labelled ones
    scaling: Network = field(default_factory=make_network)  # applied to features as they are read
    superset: TrainingSet | None = None  # the set that this one was selected from
    # Intermediate results that a method reuses between hyperparameter values.
    cache: dict[Any, Any] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.row_indices)

    @cached_property
    def dims(self) -> int:
        """The length of a feature vector after `scaling`."""
        return self.read_features(slice(1)).shape[1]

    @property
    def has_descriptions(self) -> bool:
        return self.attributes.shape[1] > 0 or self.text_embeddings is not None

    @property
    def is_open_set(self) -> bool:
        """Whether new classes may lie outside the span of these rows, as those built from text or examples may."""
        return self.text_stats is not None or not self.attributes.shape[1]

    def read_features(self, indices: np.ndarray | slice = slice(None)) -> np.ndarray:
        """float32 `(rows, dims)` at unit length."""
        features = self.source_features[self.row_indices[indices]].astype(np.float32, copy=False)
        return l2_normalize(self.scaling(features))

    def read_row_attributes(self, indices: np.ndarray) -> np.ndarray:
        """`(rows, attributes)`: each row's instance attributes, or its class's attributes if it has none."""
        attributes = self.attributes[self.labels[indices]]
        if self.instance_attributes is not None:
            instance_values = self.instance_attributes[self.row_indices[indices]]
            has_values = ~np.isnan(instance_values).all(axis=1)
            attributes[has_values] = self.impute_attributes(instance_values[has_values])
        return attributes

    def iter_chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield `(rows, dims)` features and their `(rows,)` labels."""
        chunk_size = max(1024, CHUNK_VALUE_COUNT // self.dims)
        for start in range(0, len(self), chunk_size):
            yield self.read_features(slice(start, start + chunk_size)), self.labels[start : start + chunk_size]

    def select_rows(self, indices: np.ndarray) -> TrainingSet:
        """The subset at `indices`. Classes without a row in it are dropped, and the labels renumbered."""
        class_indices, labels = np.unique(self.labels[indices], return_inverse=True)
        return replace(
            self,
            row_indices=self.row_indices[indices],
            labels=labels,
            attributes=self.attributes[class_indices],
            text_embeddings=None if self.text_embeddings is None else self.text_embeddings[class_indices],
            superset=self.superset or self,
        )

    def sample_within_class_ranks(self, rng: np.random.Generator) -> np.ndarray:
        """`(rows,)`: each row's zero-based rank in a random permutation of its class."""
        order = np.lexsort((rng.random(len(self)), self.labels))
        class_starts = np.cumsum(self.class_counts) - self.class_counts
        ranks = np.empty(len(self), np.intp)
        ranks[order] = np.arange(len(self)) - np.repeat(class_starts, self.class_counts)
        return ranks

    def sample_rows(self, limit: int, rng: np.random.Generator) -> TrainingSet:
        """A random subset of about `limit` rows, made by capping the class size. Every class is kept."""
        if len(self) <= limit:
            return self
        ranks = self.sample_within_class_ranks(rng)
        return self.select_rows(np.flatnonzero(ranks <= max(1, np.partition(ranks, limit)[limit] - 1)))

    @cached_property
    def class_counts(self) -> np.ndarray:
        """`(classes,)` row counts."""
        return np.bincount(self.labels)

    @cached_property
    def class_means(self) -> np.ndarray:
        """float32 `(classes, dims)`."""
        sums = sum(
            compute_class_sums(features, labels, len(self.class_counts)) for features, labels in self.iter_chunks()
        )
        return (sums / self.class_counts[:, None]).astype(np.float32)

    @cached_property
    def _principal_axes(self) -> np.ndarray:
        stride = math.ceil(len(self) / COVARIANCE.max_pca_rows)
        features = self.read_features(slice(None, None, stride))
        return compute_principal_subspace(features - features.mean(axis=0), COVARIANCE.principal_axis_count)

    @cached_property
    def within_variance(self) -> float:
        """The trace of the pooled within-class covariance. It follows from the means, as rows have unit length."""
        squared_norms = np.square(self.class_means, dtype=np.float64).sum(axis=1)
        return max(1 - float(self.class_counts @ squared_norms) / len(self), 0.0)

    @cached_property
    def within_covariance_eigenpairs(self) -> tuple[np.ndarray, np.ndarray]:
        """The `(axes,)` eigenvalues and float32 `(dims, axes)` eigenvectors of the pooled within-class covariance.

        The eigenvectors span every row, unless both `dims` and the row count exceed `COVARIANCE.max_full_dims`.
        """
        basis = None
        if self.dims > COVARIANCE.max_full_dims and len(self) > COVARIANCE.max_full_dims:
            principal_axes = (self.superset or self)._principal_axes
            mean_residuals = self.class_means - self.class_means @ principal_axes @ principal_axes.T
            directions, singular_values = np.linalg.svd(mean_residuals.T, full_matrices=False)[:2]
            basis = np.c_[principal_axes, directions[:, singular_values > 1e-4][:, : COVARIANCE.max_full_dims]]
        elif len(self) < self.dims:
            basis = np.linalg.qr(self.read_features().T)[0]
        scatter = np.zeros((self.dims if basis is None else basis.shape[1],) * 2)
        for features, labels in self.iter_chunks():
            features -= self.class_means[labels]
            residuals = features if basis is None else features @ basis
            scatter += residuals.T @ residuals
        variances, axes = compute_eigenpairs(scatter / len(self))
        return variances, (axes if basis is None else basis @ axes).astype(np.float32)
