"""Clusters unlabelled rows with k-means, so that training can use the clusters as pseudo-classes."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy.cluster.vq import kmeans2

from zerobit.common.algebra import compute_principal_subspace
from zerobit.errors import InvalidInput
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import Network, l2_normalize


@dataclass(frozen=True)
class PseudoLabelingConfig:
    """Parameters of k-means. The minimums are what validation needs; the others are heuristics that bound time."""

    min_rows: int = 6  # distinct rows: two for each of `min_cluster_count` clusters
    max_rows: int = 16_000  # more rows are sampled
    min_cluster_count: int = 3  # clusters with at least two rows
    max_cluster_count: int = 200  # upper bound on k
    cluster_count_factor: int = 2  # k is this times the square root of the number of distinct rows
    principal_axis_count: int = 96  # dimensions after PCA
    iteration_count: int = 15  # Lloyd iterations per attempt
    max_attempts: int = 5  # random initializations before the fallback


PSEUDO_LABELING = PseudoLabelingConfig()


def cluster_unlabeled_rows(
    features: np.ndarray, rows: np.ndarray, scaling: Network, rng: np.random.Generator
) -> TrainingSet:
    """Return a sample of the `rows` of `(all rows, dims)` `features`, labelled by cluster. Singletons are dropped."""
    config = PSEUDO_LABELING
    if len(rows) > config.max_rows:
        rows = np.sort(rng.choice(rows, config.max_rows, replace=False))
    sample = TrainingSet(features, rows, np.zeros(len(rows), np.intp), np.empty((1, 0), np.float32), scaling=scaling)
    points = sample.read_features() - sample.class_means
    points = l2_normalize(points @ compute_principal_subspace(points, min(config.principal_axis_count, *points.shape)))
    distinct_points = np.unique(points.round(4), axis=0)
    distinct_count = len(distinct_points)
    if distinct_count < config.min_rows:
        raise InvalidInput(
            f"With fewer than 3 labelled classes, training needs {config.min_rows} distinct rows, got {distinct_count}."
        )
    target_count = min(config.cluster_count_factor * distinct_count**0.5, distinct_count / 4)
    cluster_count = int(np.clip(target_count, config.min_cluster_count + 1, config.max_cluster_count))
    for _ in range(config.max_attempts):
        initial_centroids = rng.choice(distinct_points, cluster_count, replace=False)
        with warnings.catch_warnings(action="ignore"):  # kmeans2 warns about empty clusters
            _, labels = kmeans2(points, initial_centroids, iter=config.iteration_count, minit="matrix")
        if np.count_nonzero(np.bincount(labels) > 1) >= config.min_cluster_count:
            break
    else:  # fall back to equal-sized bins along the first axis
        labels = np.argsort(np.argsort(points[:, 0])) * config.min_cluster_count // len(points)
    clusters = TrainingSet(
        features, rows, labels.astype(np.intp), np.empty((cluster_count, 0), np.float32), scaling=scaling
    )
    return clusters.select_rows(np.flatnonzero(clusters.class_counts[labels] > 1))
