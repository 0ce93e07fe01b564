"""Fits the classes' components to labelled items, with the prototypes as the prior, and self-trains on the others."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import logit, logsumexp

from zerobit.classifier.head_problem import HeadProblem
from zerobit.classifier.sample import NO_CLASS, Sample
from zerobit.classifier.softmax_regression import LinearHead, fit_softmax_regression, split_components
from zerobit.common.algebra import solve_ridge
from zerobit.model.calibration import NOVELTY_FALSE_POSITIVE_RATE, softmax
from zerobit.model.classes import Classes, make_component_column


@dataclass(frozen=True)
class SelfTrainingConfig:
    """The values were chosen on the tasks of docs/accuracy.md, where accuracy depends little on them."""

    kept_fraction: float = 0.9  # of the rows predicted as a class, the most confident first
    pseudo_label_weight: float = 0.5
    max_proxy_rows: int = 2_000  # bounds time; see `LabelProblem.fit_head`


@dataclass(frozen=True)
class ClassPriorConfig:
    """The estimate of the classes' frequencies. The values were chosen on the tasks of docs/accuracy.md."""

    iteration_count: int = 10
    max_oversampling: float = 2.0  # see `LabelProblem.class_weights`


@dataclass(frozen=True)
class HeadConversionConfig:
    """The settings of `LabelProblem.build_classes`. They do not change the probabilities of the fitted classes."""

    scale_range: tuple[float, float] = (0.5, 1.5)
    alignment_ridge: float = 1e-3
    min_novelty_rows: int = 50  # classes with fewer labels share one novelty bias
    max_novelty_rows: int = 20_000  # bounds time


SELF_TRAINING = SelfTrainingConfig()
CLASS_PRIORS = ClassPriorConfig()
HEAD_CONVERSION = HeadConversionConfig()


class Hyperparameters(NamedTuple):
    penalty: float  # on the squared distance from the prior
    prior_scale: float  # multiplies the prototypes' logits
    frequency_exponent: float  # a class's prior probability is its estimated frequency to this power
    can_self_train: bool
    can_split: bool = True  # whether a class may have several components


class PseudoLabelPool(NamedTuple):
    neighbors: np.ndarray  # (rows, neighbours) indices into the collection
    weights: np.ndarray  # (rows,): the probability that an unlabelled row is of a known class; 0 for a labelled row


@dataclass(frozen=True, eq=False)
class LabelProblem(HeadProblem):
    """A single-label fit. In a head, "no class" follows `classes` as one more class if `has_no_class`."""

    pool: PseudoLabelPool | None
    has_no_class: bool

    def get_head_labels(self, sample: Sample) -> np.ndarray:
        """Return `(rows,)` class indices of a head, which are negative for unlabelled rows."""
        return np.where(sample.labels == NO_CLASS, len(self.classes), sample.labels)

    def _get_candidates(self, sample: Sample) -> np.ndarray:
        labels = self.get_head_labels(sample)[:, None]
        candidates = (labels == np.arange(len(self.classes) + self.has_no_class)) | (labels < 0)
        candidates[tuple(sample.rejected.T)] = False
        return candidates

    @cached_property
    def _prior(self) -> LinearHead:
        if self.classes.no_class:
            return self._convert_to_head(self.classes, self.classes.no_class)
        head = self._convert_to_head(self.classes)
        if not self.has_no_class:
            return head
        # The prior of "no class" is a constant: a threshold on the logit of the best class.
        logits = logsumexp(head.compute_logits(self._labeled_features), axis=1)
        is_no_class = self.labeled.labels == NO_CLASS
        constant = np.zeros_like(head.weights[:1])
        constant[0, -1] = logits[is_no_class].mean() if is_no_class.any() else logits.min()
        return LinearHead(np.r_[head.weights, constant], np.r_[head.offsets, len(head.weights) + 1])

    @cached_property
    def prior_probabilities(self) -> np.ndarray:
        """`(collection rows, classes)` under the prototypes alone."""
        return softmax(self._prior.compute_logits(self._collection_features))

    @cached_property
    def label_counts(self) -> np.ndarray:
        labels = self.get_head_labels(self.labeled)
        return np.bincount(labels[labels >= 0], minlength=len(self._prior.offsets) - 1)

    @cached_property
    def class_weights(self) -> np.ndarray:
        """`(classes,)` importance weights of labels, below 1 for a class that has far more than its share of them."""
        fractions = self.prior_probabilities.mean(axis=0) + 0.5 / len(self.label_counts)
        max_counts = CLASS_PRIORS.max_oversampling * self.label_counts.sum() * fractions
        return np.minimum(max_counts / np.maximum(self.label_counts, 1), 1)

    def fit_head(self, hyperparameters: Hyperparameters) -> LinearHead:
        """Fit a head to the labelled rows. A class without any keeps some rows that the prior assigns to it."""
        predicted, has_labels = self.prior_probabilities.argmax(axis=1), self.label_counts > 0
        proxy_count = min(
            int(np.count_nonzero(~has_labels) * self.label_counts[has_labels].mean()), SELF_TRAINING.max_proxy_rows
        )
        rows = np.random.default_rng(0).permutation(np.flatnonzero(~has_labels[predicted]))[:proxy_count]
        return self._fit_with_pseudo_labels(rows, predicted[rows], np.ones(len(rows)), hyperparameters)

    def self_train_head(self, head: LinearHead, hyperparameters: Hyperparameters) -> LinearHead:
        """Fit again with the confident predictions of `head` as labels, if the pool has more rows than are labelled."""
        if self.pool is None or self.pool.weights.sum() < len(self.labeled.labels):
            return head
        probabilities = softmax(self.add_class_priors(head, hyperparameters).compute_logits(self._collection_features))
        probabilities += np.mean([probabilities[column] for column in self.pool.neighbors.T], axis=0)
        probabilities[tuple(self.collection.rejected.T)] = 0
        predicted, confidences = probabilities.argmax(axis=1), probabilities.max(axis=1)
        rows = np.flatnonzero(self.pool.weights > 0.5)
        rows = rows[np.lexsort((-confidences[rows], predicted[rows]))]
        starts, ends = (np.searchsorted(predicted[rows], predicted[rows], side) for side in ("left", "right"))
        rows = rows[np.arange(len(rows)) - starts + 1 <= SELF_TRAINING.kept_fraction * (ends - starts)]
        weights = SELF_TRAINING.pseudo_label_weight * self.pool.weights[rows]
        return self._fit_with_pseudo_labels(rows, predicted[rows], weights, hyperparameters)

    def _fit_with_pseudo_labels(
        self, rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, hyperparameters: Hyperparameters
    ) -> LinearHead:
        """Fit a head to the labelled rows, and to `rows` of the collection with these `labels` and `weights`."""
        features = np.r_[self._labeled_features, self._collection_features[rows]]
        candidates = np.r_[self._get_candidates(self.labeled), labels[:, None] == np.arange(len(self.label_counts))]
        row_weights = np.r_[np.ones(len(self.labeled.labels)), weights]
        prior = self._prior.scale_weights(hyperparameters.prior_scale)
        if hyperparameters.can_split:
            prior = split_components(prior, features, np.r_[self.get_head_labels(self.labeled), labels])
        return fit_softmax_regression(prior, features, candidates, row_weights, hyperparameters.penalty)

    def add_class_priors(self, head: LinearHead, hyperparameters: Hyperparameters) -> LinearHead:
        """Replace the equal class priors of `head` by the collection's frequencies, from EM (Saerens et al., 2002).

        They are shrunk toward equal ones, the more so the better equal frequencies explain the label counts.
        """
        counts, class_count = self.label_counts * self.class_weights, len(self.label_counts)
        overdispersion = counts.var() * class_count / max(class_count - 1, 1) / max(counts.mean(), 1e-9) - 1
        smoothing = 1 / max(overdispersion, 1e-3)
        likelihoods, priors = softmax(head.compute_logits(self._collection_features)), np.ones(class_count, np.float32)
        for _ in range(CLASS_PRIORS.iteration_count):
            frequencies = priors * ((1 / (likelihoods @ priors)) @ likelihoods) / len(likelihoods)
            priors = (class_count * frequencies + smoothing) / (1 + smoothing)
        return head.add_intercepts(hyperparameters.frequency_exponent * np.log(priors))

    def build_classes(self, head: LinearHead) -> Classes:
        """Return `classes` with the components that give the probabilities of `head`.

        Two degrees of freedom leave those unchanged: a linear function that is added to all logits, and the factor
        `logit_scale`. They are chosen so that the log-sum-exp of the logits stays near the prior's. A class that is
        registered later therefore competes as it would have with the prototypes, and novelty keeps its meaning.
        """
        features = np.r_[self._collection_features, self._labeled_features[: len(self._collection_features)]]
        prior_totals = logsumexp(self._convert_to_head(self.classes).compute_logits(features), axis=1)
        totals = logsumexp(head.compute_logits(features), axis=1)
        (variance, covariance), _ = np.cov(prior_totals, totals) + 1e-3
        factor = float(np.clip(covariance / variance, *HEAD_CONVERSION.scale_range))
        gaps = factor * prior_totals - totals
        alignment = solve_ridge(features.T @ features, features.T @ gaps, HEAD_CONVERSION.alignment_ridge)

        logit_scale = factor * self.classes.logit_scale
        components = self.convert_to_components(
            head._replace(weights=head.weights + alignment), replace(self.classes, logit_scale=logit_scale)
        )
        classes = replace(
            self.classes,
            components=make_component_column(components[: len(self.classes)]),
            no_class_components=components[-1] if self.has_no_class else None,
            logit_scale=logit_scale,
        )
        return replace(classes, novelty_bias=self._fit_novelty_biases(classes))

    def _fit_novelty_biases(self, classes: Classes) -> np.ndarray:
        """Return `(classes,)` biases under which few labelled items are novel. Those of a broad class would be."""
        labeled = self.labeled.select_rows(
            np.flatnonzero(self.labeled.labels >= 0)[-HEAD_CONVERSION.max_novelty_rows :]
        )
        if not len(labeled.labels):
            return classes.novelty_bias
        embeddings = self.model.scorer.reconstruct_embeddings(labeled.quantized, labeled.is_code_only)
        novelty = self.model.classify(embeddings, replace(classes, no_class_components=None), k=1).novelty
        log_odds = logit(np.clip(novelty, 1e-6, 1 - 1e-6))
        class_values = [log_odds[labeled.labels == label] for label in range(len(classes))]
        is_large = np.array([len(values) >= HEAD_CONVERSION.min_novelty_rows for values in class_values])
        pooled_values = np.r_[log_odds[~is_large[labeled.labels]], -20]
        quantiles = [
            np.quantile(values if has_enough else pooled_values, 1 - NOVELTY_FALSE_POSITIVE_RATE)
            for values, has_enough in zip(class_values, is_large, strict=True)
        ]
        return (classes.novelty_bias + np.maximum(quantiles, 0)).astype(np.float32)
