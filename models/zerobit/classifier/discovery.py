"""Finds clusters of items that no class covers."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from zerobit.classifier.mixture import MIXTURE, fit_memberships
from zerobit.classifier.sample import ProjectedSample, Sample
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit.model.networks import l2_normalize


@dataclass(frozen=True)
class DiscoveryConfig:
    """The values were chosen on the datasets of docs/accuracy.md."""

    min_cluster_size: int = 5
    # The mean novelty of covered items, which is higher where the model's expected H, in percent, is low.
    harmonic_range: tuple[float, float] = (30, 60)
    expected_novelty_range: tuple[float, float] = (0.5, 0.3)
    # A cluster's evidence is its summed novelty above that. A mode of a registered class has some, so the threshold
    # grows with the classes' size, unless clusters with strong evidence show that many classes are missing.
    threshold_range: tuple[float, float] = (3.0, 9.0)
    threshold_per_class_row: float = 0.2
    uncovered_fraction_range: tuple[float, float] = (0.05, 0.1)  # over which the threshold falls to its minimum
    # Without an expected H, the novelty is not calibrated on classes, and modes of one have about twice the evidence.
    unvalidated_margin: float = 0.1  # added to the mean novelty of the classes' rows
    unvalidated_threshold_range: tuple[float, float] = (3.0, 11.0)
    unvalidated_threshold_per_class_row: float = 0.45
    duplicate_novelty: float = 0.8  # from which near duplicates are listed as a cluster
    duplicate_cosine: float = 0.95
    nearest_class_count: int = 3
    attribute_ridge: float = 0.1


DISCOVERY = DiscoveryConfig()


class DiscoveredCluster(NamedTuple):
    rows: np.ndarray  # indices into the sample, the most typical first
    nearest: list[tuple[int, float]]  # class indices, each with its `Model.similarity`
    attributes: dict[str, float]  # a description, from 0 to 1


def select_reference_classes(model: Model, base_classes: Classes, adapted_classes: Classes) -> Classes:
    """Return the classes with which to call `discover_clusters`.

    Without any labels, transduction extends the classes over nearby clusters, which would hide the unregistered ones.
    """
    has_no_labels = model.space.cluster_prototypes is not None and not adapted_classes.has_components.any()
    return base_classes if has_no_labels else adapted_classes


def discover_clusters(model: Model, classes: Classes, sample: Sample, limit: int) -> list[DiscoveredCluster]:
    """Return up to `limit` clusters that none of `classes` covers, the most probable first."""
    config = DISCOVERY
    if len(sample.labels) < config.min_cluster_size:
        return []
    projected = ProjectedSample.from_sample(model, classes, sample)
    if len(projected.rows) < config.min_cluster_size:
        return []
    # Descriptions do not guide this clustering, and trained classes stay in place. Small parts of a class must merge,
    # because each cluster is listed separately.
    mixture_config = replace(
        MIXTURE,
        concentration=25.0,
        logit_weight=0.0,
        cluster_penalty=0.0,
        trained_prior=100.0,
        iteration_counts=(3, 8, 2),
        merge_cosine_range=(0.7, 0.93),
        corrects_merge_noise=True,
    )
    assignments = fit_memberships(projected, projected.items, mixture_config).argmax(axis=1)
    class_count, has_no_label = len(projected.classes), projected.items.labels < 0
    novelty = (
        model.classify(projected.embeddings, projected.classes, k=1).novelty
        if class_count
        else np.ones(len(assignments))
    )
    clusters = [
        np.flatnonzero((assignments == index) & has_no_label) for index in range(class_count, assignments.max() + 1)
    ]
    clusters = sorted(
        (rows for rows in clusters if len(rows) >= config.min_cluster_size), key=lambda rows: -novelty[rows].sum()
    )

    clusters = _select_uncovered_clusters(model, clusters, novelty, assignments, class_count)

    is_available = (novelty > config.duplicate_novelty) & has_no_label
    is_available[np.concatenate([np.empty(0, int), *clusters])] = False
    clusters += islice(_iter_duplicate_groups(projected, is_available), max(limit - len(clusters), 0))
    return [_describe_cluster(classes, projected, rows) for rows in clusters[:limit]]


def _select_uncovered_clusters(
    model: Model, clusters: list[np.ndarray], novelty: np.ndarray, assignments: np.ndarray, class_count: int
) -> list[np.ndarray]:
    """Return the `clusters` whose evidence exceeds a threshold. `novelty` and `assignments` are `(rows,)`."""
    config, sizes = DISCOVERY, np.bincount(assignments)
    typical_size = float(sizes @ sizes / sizes.sum())

    def select_clusters(expected_novelty: float, threshold: float) -> list[np.ndarray]:
        return [rows for rows in clusters if (novelty[rows] - expected_novelty).sum() > threshold]

    if "harmonic" not in model.expected:
        class_novelty = novelty[assignments < class_count]
        mean_novelty = class_novelty.sum() / max(len(class_novelty), 1)
        return select_clusters(
            max(min(config.expected_novelty_range), mean_novelty + config.unvalidated_margin),
            np.clip(config.unvalidated_threshold_per_class_row * typical_size, *config.unvalidated_threshold_range),
        )
    expected_novelty = np.interp(model.expected["harmonic"], config.harmonic_range, config.expected_novelty_range)
    threshold = float(np.clip(config.threshold_per_class_row * typical_size, *config.threshold_range))
    uncovered_fraction = sum(map(len, select_clusters(expected_novelty, threshold))) / sizes.sum()
    threshold = np.interp(uncovered_fraction, config.uncovered_fraction_range, (threshold, config.threshold_range[0]))
    return select_clusters(expected_novelty, threshold)


def _iter_duplicate_groups(sample: ProjectedSample, is_available: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows around each frequent duplicate. Duplicates count once in the mixture, and form no cluster."""
    counts = np.bincount(sample.representatives)[sample.rows]
    for row in np.argsort(-counts, kind="stable")[: np.count_nonzero(counts >= DISCOVERY.min_cluster_size)]:
        if is_available[row]:
            rows = np.flatnonzero(
                is_available & (sample.directions @ sample.directions[row] > DISCOVERY.duplicate_cosine)
            )
            is_available[rows] = False
            yield rows


def _describe_cluster(classes: Classes, sample: ProjectedSample, rows: np.ndarray) -> DiscoveredCluster:
    directions, mean = sample.directions[rows], sample.embeddings[rows].mean(axis=0)
    ranked_rows = sample.rows[rows[np.argsort(-directions @ directions.mean(axis=0), kind="stable")]]
    duplicates = np.setdiff1d(np.flatnonzero(np.isin(sample.representatives, ranked_rows)), ranked_rows)
    similarities = sample.model.similarity(mean, classes)
    nearest_indices = np.argsort(-similarities, kind="stable")[: DISCOVERY.nearest_class_count].tolist()
    nearest = [(index, float(similarities[index])) for index in nearest_indices]
    return DiscoveredCluster(np.r_[ranked_rows, duplicates], nearest, _estimate_attributes(sample.model, mean))


def _estimate_attributes(model: Model, embedding: np.ndarray) -> dict[str, float]:
    """Regress `embedding` on the trained prototypes, and combine those classes' attributes with the same weights."""
    prototypes, attributes = model.space.seen_prototypes, model.attribute_schema.seen_attributes
    if not model.has_named_attributes or not len(prototypes):
        return {}
    center = prototypes.mean(axis=0)
    directions = l2_normalize(prototypes - center).astype(np.float64)
    gram = directions.T @ directions + DISCOVERY.attribute_ridge * np.eye(model.width)
    weights = directions @ np.linalg.solve(gram, l2_normalize(embedding - center))
    weights /= max(float(np.linalg.norm(weights @ directions)), 1e-12)
    fractions = model.fractions(attributes.mean(axis=0) + weights @ (attributes - attributes.mean(axis=0)))
    return {name: round(float(value), 3) for name, value in zip(model.attribute_names, fractions, strict=True)}
