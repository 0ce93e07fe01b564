"""Transduction: a von Mises-Fisher mixture of a collection, with one component per class and some unassigned clusters.

Expectation-maximisation raises the posterior of the components' mean directions. A class's prototype and confirmed
items are the prior of its direction, and its logit is the prior of each row's membership. A cluster has no prior, and
represents a class that nobody has registered.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from zerobit.classifier.sample import SAMPLING, ProjectedSample, Sample
from zerobit.common.algebra import find_nearest_neighbors
from zerobit.common.progress import ProgressCallback, ignore_progress
from zerobit.model import Model
from zerobit.model.calibration import sigmoid, softmax
from zerobit.model.classes import Classes
from zerobit.model.networks import l2_normalize


@dataclass(frozen=True)
class MixtureConfig:
    """There are no labels to validate these on. docs/accuracy.md says which data they were chosen on."""

    concentration: float = 22.0
    full_trust: float = 0.7  # below this `Model.trust`, the concentration is lower
    logit_weight: float = 0.35  # of a row's class logits, in its memberships
    size_exponent: float = 0.5  # a component's mixing weight is its size to this power
    cluster_penalty: float = 2.5  # in nats: a row that fits a class and a cluster equally well joins the class
    iteration_counts: tuple[int, int, int] = (3, 6, 3)  # with classes alone, while clusters merge, and afterwards
    # The length of the prior's vector, in rows.
    trained_prior: float = 42.0
    described_prior: float = 2.0
    match_margin: float = 0.5  # in nats: a described class exchanges its component for one that is better by this
    rows_per_seed: int = 15
    max_seed_count: int = 400  # bounds time
    max_seed_candidates: int = 4_000  # bounds time
    seed_neighbor_count: int = 10
    # Clusters merge at this quantile of the cosines between training classes and their nearest ones, within a range.
    merge_quantile: float = 0.95
    merge_cosine_range: tuple[float, float] = (0.6, 0.93)
    untrained_merge_cosine: float = 0.75  # for a model that has no training classes to compare
    corrects_merge_noise: bool = False  # see `_merge_clusters`
    max_compared_classes: int = 1_000  # bounds time
    # The log-odds that a class's component really has its items: an intercept, and the weights of the logit margin,
    # the cosine margin and the log of the relative size.
    presence_weights: tuple[float, float, float, float] = (-1.9, 0.5, 8.0, 1.2)


@dataclass(frozen=True)
class ClosureConfig:
    """See `_apply_closure`. The values were chosen on the datasets of docs/accuracy.md."""

    # Closure rises from 0 to 1 over these ranges of the fraction of rows that resemble a class, or are members of one.
    coverage_range: tuple[float, float] = (0.55, 0.75)
    member_fraction_range: tuple[float, float] = (0.28, 0.4)
    attraction_per_cluster: float = 1.35  # times the number of classes for each training cluster
    # Evenness rises from 0 to 1 over this range of the standard deviation of the classes' log sizes.
    size_spread_range: tuple[float, float] = (0.8, 0.6)
    rates: tuple[float, float, float] = (0.35, 0.55, 1.0)  # without closure, with it, and with evenness too
    # For `_fit_balanced_memberships`.
    concentration: float = 14.0
    logit_weight: float = 0.45
    iteration_count: int = 6


MIXTURE = MixtureConfig()
CLOSURE = ClosureConfig()


class Mixture(NamedTuple):
    memberships: np.ndarray  # (rows, classes + clusters); each row sums to 1
    presence: np.ndarray  # (classes,): the probability that the component's rows really belong to the class
    adaptation_rates: np.ndarray  # (classes,): how far each prototype should move toward its component, from 0 to 1


def fit_mixture(
    sample: ProjectedSample, labeled: Sample, report_progress: ProgressCallback = ignore_progress
) -> Mixture:
    """Fit the mixture to `sample`, which has at least one class. `labeled` has all confirmed items of its classes."""
    model, config = sample.model, _build_config(sample.model)
    memberships = fit_memberships(sample, labeled, config, report_progress)
    presence = _estimate_presence(sample, labeled, memberships, config)
    if model.space.cluster_prototypes is None:
        return Mixture(memberships, presence, np.minimum(model.trust, presence))
    return _apply_closure(sample, memberships, presence, _build_priors(sample, labeled, config), CLOSURE)


def _build_config(model: Model) -> MixtureConfig:
    """Return `MIXTURE`, adjusted to what the validation of `model` found."""
    # Where clusters are a poor guide to classes, the descriptions count for more.
    config = replace(
        MIXTURE,
        logit_weight=max(MIXTURE.logit_weight, 1 - model.trust),
        concentration=MIXTURE.concentration * min(model.trust + 1 - MIXTURE.full_trust, 1) ** 2,
    )
    if model.space.cluster_prototypes is None:
        return config
    return replace(config, merge_cosine_range=(config.untrained_merge_cosine,) * 2, corrects_merge_noise=True)


def _apply_closure(
    sample: ProjectedSample, memberships: np.ndarray, presence: np.ndarray, priors: np.ndarray, config: ClosureConfig
) -> Mixture:
    """Return the mixture of a model that was trained on clusters, and so has no validated adaptation rate.

    Closure is the degree to which the classes cover the collection. It raises their presence and adaptation rates.
    If their sizes are even too, the memberships are blended with those of a mixture without clusters.
    """
    model, class_count = sample.model, len(sample.classes)
    sizes = memberships[:, :class_count].sum(axis=0)
    coverage = sigmoid(np.logaddexp.reduce(sample.logits, axis=1) - model.scorer.background_logit).mean()
    # Few, broad classes score below the finer training clusters, so their members count too. More classes also attract
    # more rows of unregistered ones, and that expected fraction is subtracted.
    attracted_fraction = config.attraction_per_cluster * class_count / len(model.space.reference_prototypes)
    closure = max(
        _rescale_to_unit_interval(coverage, config.coverage_range),
        _rescale_to_unit_interval(sizes.sum() / len(memberships) - attracted_fraction, config.member_fraction_range),
    )
    size_spread = np.ptp(np.quantile(np.log(sizes + 1), (0.25, 0.75))) / 1.35  # a normal distribution's IQR
    if balance := closure * _rescale_to_unit_interval(size_spread, config.size_spread_range):
        memberships *= 1 - balance
        memberships[:, :class_count] += balance * _fit_balanced_memberships(sample, priors, config)
        sizes = memberships[:, :class_count].sum(axis=0)
    presence = presence + closure * (1 - presence)
    rate = model.trust * np.interp(closure + balance, (0, 1, 2), config.rates)
    return Mixture(memberships, presence, rate * presence * sizes / (sizes + model.description_weight))


def fit_memberships(
    sample: ProjectedSample, labeled: Sample, config: MixtureConfig, report_progress: ProgressCallback = ignore_progress
) -> np.ndarray:
    """Run EM, adding clusters where the classes fit poorly, and return `(rows, classes + clusters)` memberships."""
    directions, priors = sample.directions, _build_priors(sample, labeled, config)
    warm_up_count, merge_count, final_count = config.iteration_counts
    memberships = np.empty((len(directions), 0), np.float32)
    if len(sample.classes):
        memberships = softmax(sample.logits)
        for _ in range(warm_up_count):
            memberships = _update_memberships(sample, memberships, priors, config)
    means = l2_normalize(memberships.T @ directions + priors)
    seeds = _select_seeds(directions, means, config)
    memberships = softmax(config.concentration * directions @ np.r_[means, seeds].T)
    priors = np.r_[priors, np.zeros_like(seeds)]
    merge_cosine = _compute_merge_cosine(sample.model, config)
    for iteration in range(merge_count):
        report_progress(iteration / merge_count)
        memberships = _update_memberships(sample, memberships, priors, config)
        memberships, priors = _merge_clusters(sample, memberships, priors, merge_cosine, config)
    if len(sample.classes):
        memberships = _match_clusters(sample, labeled, memberships, config)
    for _ in range(final_count):
        memberships = _update_memberships(sample, memberships, priors, config, config.cluster_penalty)
    return memberships


def assign_pseudo_labels(model: Model, classes: Classes, embeddings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(rows,)` most probable components, which need not be classes, and their `(rows,)` memberships."""
    sample = ProjectedSample.from_sample(model, classes, Sample.from_quantized(model.compact(embeddings)))
    memberships = fit_memberships(sample, sample.items, _build_config(model))
    labels, confidences = np.full(len(embeddings), -1), np.zeros(len(embeddings))
    labels[sample.rows], confidences[sample.rows] = memberships.argmax(axis=1), memberships.max(axis=1)
    return labels[sample.representatives], confidences[sample.representatives]


def _build_priors(sample: ProjectedSample, labeled: Sample, config: MixtureConfig) -> np.ndarray:
    """Return `(classes, compact_size)` vectors, which are added to the sums of the components' rows."""
    classes, scorer, rows = sample.classes, sample.model.scorer, np.flatnonzero(labeled.labels >= 0)
    labeled = labeled.select_rows(rows[:: len(rows) // SAMPLING.size_range[1] + 1])  # bounds time
    lengths = np.where(classes.seen, config.trained_prior, config.described_prior + classes.examples / 2)
    priors = sample.class_directions * lengths.astype(np.float32)[:, None]
    directions = scorer.compute_directions(scorer.reconstruct_embeddings(labeled.quantized, labeled.is_code_only))
    np.add.at(priors, labeled.labels, directions)
    return priors


def _rescale_to_unit_interval(value: float, value_range: tuple[float, float]) -> float:
    """Map `value` linearly to 0 at the first end of `value_range` and 1 at the second, and clip it."""
    return float(np.clip((value - value_range[0]) / (value_range[1] - value_range[0]), 0, 1))


def _compute_leave_one_out_cosines(sample: ProjectedSample, memberships: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return `(rows, components)` cosines with each mean without the row, so that a small component can lose a row."""
    weights = memberships * (sample.items.labels < 0)[:, None]  # a row with a class is part of the prior
    sums = weights.T @ sample.directions + priors
    dots = sample.directions @ sums.T
    remaining_dots = dots - weights
    squared_norms = np.square(sums).sum(axis=1) - weights * (remaining_dots + dots)
    return remaining_dots / np.sqrt(np.maximum(squared_norms, 0) + 0.05)  # the constant is for an empty component


def _update_memberships(
    sample: ProjectedSample,
    memberships: np.ndarray,
    priors: np.ndarray,
    config: MixtureConfig,
    cluster_penalty: float = 0.0,
) -> np.ndarray:
    """Run one EM iteration. A cluster's logit prior is the mean of those of the classes that it resembles."""
    class_count, sizes = len(sample.classes), memberships.sum(axis=0)
    log_weights = config.concentration * _compute_leave_one_out_cosines(sample, memberships, priors)
    log_weights += config.size_exponent * np.log(sizes + 0.5)
    if class_count:
        logits = config.logit_weight * sample.logits
        resemblances = softmax(memberships[:, class_count:].T @ sample.logits / (sizes[class_count:, None] + 1e-6))
        log_weights[:, :class_count] += logits
        log_weights[:, class_count:] += logits @ resemblances.T - cluster_penalty
        log_weights[tuple(sample.items.rejected.T)] -= 100
    return softmax(log_weights)


def _fit_balanced_memberships(sample: ProjectedSample, priors: np.ndarray, config: ClosureConfig) -> np.ndarray:
    """Run EM without clusters, with damped Sinkhorn steps toward equal class sizes. They correct hub descriptions."""
    memberships, biases = softmax(sample.logits), np.zeros(len(priors), np.float32)
    for _ in range(config.iteration_count):
        log_weights = config.concentration * _compute_leave_one_out_cosines(sample, memberships, priors)
        log_weights += config.logit_weight * sample.logits
        for _ in range(3):
            sizes = softmax(log_weights + biases).sum(axis=0)
            biases += np.log(sizes.mean() / (sizes + 1)) / 2
        memberships = softmax(log_weights + biases)
    return memberships


def _select_seeds(directions: np.ndarray, means: np.ndarray, config: MixtureConfig) -> np.ndarray:
    """Return `(seeds, compact_size)` neighbourhood means, chosen greedily by how much they improve on `means`."""
    max_count = int(np.clip(len(directions) // config.rows_per_seed, 1, config.max_seed_count))
    directions = directions[:: -(-len(directions) // config.max_seed_candidates)]
    neighbors = find_nearest_neighbors(directions, min(config.seed_neighbor_count, len(directions) - 1))
    candidates = l2_normalize(directions + directions[neighbors].sum(axis=1))
    candidate_fits = np.einsum("ijk,ik->i", directions[neighbors], candidates)
    best_cosines = (directions @ means.T).max(axis=1, initial=-1)
    selected: list[np.intp] = []
    for _ in range(max_count):
        gains = candidate_fits - best_cosines[neighbors].sum(axis=1)
        if gains.max() <= 1e-4 and len(means) + len(selected):
            break
        selected.append(gains.argmax())
        best_cosines = np.maximum(best_cosines, directions @ candidates[selected[-1]])
    return candidates[selected]


def _compute_merge_cosine(model: Model, config: MixtureConfig) -> float:
    """Return a cosine that the means of two different classes seldom reach."""
    prototypes = model.space.reference_prototypes
    directions = l2_normalize(prototypes - prototypes.mean(axis=0))[: config.max_compared_classes]
    nearest_cosines = (directions @ directions.T - 2 * np.eye(len(directions))).max(axis=1)
    return float(np.clip(np.quantile(nearest_cosines, config.merge_quantile), *config.merge_cosine_range))


def _merge_clusters(
    sample: ProjectedSample, memberships: np.ndarray, priors: np.ndarray, merge_cosine: float, config: MixtureConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Merge each cluster into a similar component, in disjoint pairs, and drop empty clusters. All classes remain."""
    class_count, sizes = len(sample.classes), memberships.sum(axis=0)
    sums = memberships.T @ sample.directions + priors
    products = sums @ sums.T
    squared_norms = products.diagonal()
    if config.corrects_merge_noise:
        # Noise lengthens a sum, which makes two halves of one class seem dissimilar. Subtract its expectation.
        counts = np.maximum(sizes + np.linalg.norm(priors, axis=1), 1e-6)
        squared_norms = squared_norms - np.square(memberships).sum(axis=0) * np.clip(
            1 - squared_norms / counts**2, 0, 1
        )
    norms = np.sqrt(np.maximum(squared_norms, 1e-6))
    cosines = np.tril(products / norms / norms[:, None], -1)
    cosines[:class_count] = 0

    is_unpaired = sizes >= min(1, sizes.max())
    is_kept = is_unpaired | (np.arange(len(sizes)) < class_count)
    pairs = np.argwhere(cosines > merge_cosine)
    for cluster, target in pairs[np.argsort(-cosines[tuple(pairs.T)], kind="stable")]:
        if is_unpaired[cluster] and is_unpaired[target]:
            is_unpaired[cluster] = is_unpaired[target] = is_kept[cluster] = False
            memberships[:, target] += memberships[:, cluster]
    return memberships[:, is_kept], priors[is_kept]


def _find_certain_classes(sample: ProjectedSample, labeled: Sample) -> np.ndarray:
    """Return bool `(classes,)`, true for a class whose component is fixed by training rows or labels."""
    return sample.classes.seen | np.isin(np.arange(len(sample.classes)), labeled.labels)


def _compute_evidence(sample: ProjectedSample, memberships: np.ndarray, config: MixtureConfig) -> np.ndarray:
    """Return `(components, classes)` log likelihood ratios that a component has a class's own items.

    An unregistered class resembles a description no more than it resembles the trained classes, so the evidence is
    the description's margin over those.
    """
    is_seen, sizes = sample.classes.seen, memberships.sum(axis=0)[:, None] + 1e-6
    logits = memberships.T @ sample.logits / sizes
    cosines = l2_normalize(memberships.T @ sample.directions) @ sample.class_directions.T
    competing_logits = np.logaddexp.reduce(logits[:, is_seen], axis=1, initial=sample.model.scorer.background_logit)
    is_trained = np.isin(np.arange(len(sizes)), np.flatnonzero(is_seen))
    typical_size = max(
        np.square(sizes[mask]).sum() / sizes[mask].sum() for mask in (is_trained, ~is_trained) if mask.any()
    )
    intercept, logit_weight, cosine_weight, size_weight = config.presence_weights
    return (
        intercept
        + logit_weight * (logits - competing_logits[:, None])
        + cosine_weight * (cosines - cosines[:, is_seen].max(axis=1, initial=0, keepdims=True) / 2)
        + size_weight * np.minimum(np.log(sizes / typical_size), 0)
    )


def _match_clusters(
    sample: ProjectedSample, labeled: Sample, memberships: np.ndarray, config: MixtureConfig
) -> np.ndarray:
    """Reorder the components so that the described classes have, one to one, those with the most evidence."""
    described = np.flatnonzero(~_find_certain_classes(sample, labeled))
    candidates = np.r_[described, len(sample.classes) : memberships.shape[1]]
    gains = np.logaddexp(0, _compute_evidence(sample, memberships, config)[candidates][:, described].T)
    # An empty component gets no margin, or its class would keep it instead of a cluster with weak evidence.
    gains += config.match_margin * np.eye(*gains.shape) * np.minimum(memberships[:, candidates].sum(axis=0), 1)
    matched = candidates[linear_sum_assignment(gains, maximize=True)[1]]
    memberships[:, candidates] = memberships[:, np.r_[matched, np.setdiff1d(candidates, matched)]]
    return memberships


def _estimate_presence(
    sample: ProjectedSample, labeled: Sample, memberships: np.ndarray, config: MixtureConfig
) -> np.ndarray:
    """Return the `(classes,)` probabilities of presence. Their prior is their mean (empirical Bayes)."""
    evidence = _compute_evidence(sample, memberships[:, : len(sample.classes)], config).diagonal()
    is_certain, is_unseen = _find_certain_classes(sample, labeled), ~sample.classes.seen
    presence = np.full(len(evidence), 0.5)
    for _ in range(20):
        prior_odds = (presence[is_unseen].sum() + 1) / ((1 - presence[is_unseen]).sum() + 1)
        presence = np.where(is_certain, 1, sigmoid(evidence + np.log(prior_odds)))
    return presence
