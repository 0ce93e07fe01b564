"""Softmax and logistic regression in which a class is a sum of linear components, with a Gaussian prior on them."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.cluster.vq import kmeans2

from zerobit.common.algebra import compute_eigenpairs
from zerobit.common.optimization import minimize_with_lbfgs
from zerobit.model.calibration import sigmoid, sum_component_logits


@dataclass(frozen=True)
class SoftmaxRegressionConfig:
    """The split of a class into components, chosen on the tasks of docs/accuracy.md, and the solver's limits."""

    rows_per_component: int = 25
    max_class_components: int = 16
    component_budget: int = 192  # with more rows, components grow so that splitting gives at most this many
    split_concentration: float = 10.0  # the inverse variance of a component around its k-means centroid
    iteration_range: tuple[int, int] = (15, 40)
    max_total_logits: int = 300_000_000  # over all iterations; selects their number within `iteration_range`
    batch_logits: int = 1 << 18  # rows times components at a time, so that a batch stays in the CPU cache
    logistic_curvature: float = 0.01  # a typical p(1 - p); it affects only the speed of convergence


SOFTMAX_REGRESSION = SoftmaxRegressionConfig()


class LinearHead(NamedTuple):
    """Linear functions of features whose last column is 1. A class's logit is the log-sum-exp of its components'."""

    weights: np.ndarray  # float32 (components, features)
    offsets: np.ndarray  # (classes + 1,): each class's first component, then the number of components

    @property
    def component_classes(self) -> np.ndarray:
        """`(components,)` class indices."""
        return np.arange(len(self.offsets) - 1).repeat(np.diff(self.offsets))

    def compute_logits(self, features: np.ndarray) -> np.ndarray:
        """Return `(rows, classes)` logits."""
        return sum_component_logits(features @ self.weights.T, self.offsets)

    def scale_weights(self, factor: float) -> LinearHead:
        return LinearHead(np.float32(factor) * self.weights, self.offsets)

    def add_intercepts(self, intercepts: np.ndarray) -> LinearHead:
        """Return a copy with `(classes,)` `intercepts` added to the logits."""
        weights = self.weights.copy()
        weights[:, -1] += intercepts[self.component_classes]
        return LinearHead(weights, self.offsets)


def split_components(head: LinearHead, features: np.ndarray, labels: np.ndarray) -> LinearHead:
    """Give each class that has one component and many rows a component for each k-means cluster of those rows.

    The added weights are the log-density ratio of an isotropic Gaussian at the centroid to one at the class's mean.
    """
    config = SOFTMAX_REGRESSION
    rows_per_component = max(config.rows_per_component, len(labels) // config.component_budget)
    class_weights = np.split(head.weights, head.offsets[1:-1])
    for label, row_count in enumerate(np.bincount(labels[labels >= 0]).tolist()):
        cluster_count = min(row_count // rows_per_component, config.max_class_components)
        if cluster_count < 2 or len(class_weights[label]) > 1:
            continue
        points = features[labels == label]
        with warnings.catch_warnings(action="ignore"):  # kmeans2 warns about empty clusters and duplicate points
            centroids, assignments = kmeans2(points, cluster_count, iter=5, minit="++", rng=0)
        sizes, mean = np.bincount(assignments, minlength=cluster_count), points.mean(axis=0)
        centroids, sizes = centroids[sizes > 0], sizes[sizes > 0]
        additions = config.split_concentration * (centroids - mean)
        additions[:, -1] = np.log(sizes / row_count) - (additions * (centroids + mean)).sum(axis=1) / 2
        class_weights[label] = class_weights[label] + additions
    return LinearHead(np.concatenate(class_weights), np.cumsum([0, *map(len, class_weights)]))


def fit_softmax_regression(
    prior: LinearHead, features: np.ndarray, candidates: np.ndarray, row_weights: np.ndarray, penalty: float
) -> LinearHead:
    """Minimise `-sum(row_weights * log P(candidates | features)) + penalty / 2 * |weights - prior.weights|^2`.

    `candidates` is bool `(rows, classes)`: one class for a labelled row, and all but the rejected ones for another.
    Within the loss of labelled rows, each class's logit is raised by the log of its label count (logit adjustment).
    The result therefore has equal class priors, however the rows were selected.
    """
    component_classes = prior.component_classes
    row_weights, is_labeled = row_weights.astype(np.float32), candidates.sum(axis=1) == 1
    log_counts = np.log((row_weights * is_labeled) @ candidates + 1)[component_classes]
    is_candidate = candidates.take(component_classes, axis=1)  # unlike indexing, this keeps the rows contiguous

    def compute_batch_loss(batch: slice, logits: np.ndarray) -> tuple[float, np.ndarray]:
        logits += log_counts if is_labeled[batch].all() else is_labeled[batch, None] * log_counts
        logits -= logits.max(axis=1, keepdims=True)
        exponentials = np.exp(np.maximum(logits, -50, out=logits), out=logits)  # denormal floats are slow
        candidate_exponentials = exponentials * is_candidate[batch]
        totals, candidate_totals = exponentials.sum(axis=1), candidate_exponentials.sum(axis=1)
        exponentials *= (row_weights[batch] / totals)[:, None]
        candidate_exponentials *= (row_weights[batch] / candidate_totals)[:, None]
        exponentials -= candidate_exponentials
        return float(row_weights[batch] @ np.log(totals / candidate_totals)), exponentials

    curvature = 0.2 / len(component_classes)
    return _minimize_penalized_loss(prior, features, row_weights, penalty, curvature, compute_batch_loss)


def compute_logistic_losses(logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the binary cross-entropy of each logit. `targets` has probabilities, in the same shape."""
    magnitudes = np.minimum(np.abs(logits), 50)  # denormal floats are slow
    return np.maximum(logits, 0) - targets * logits + np.log1p(np.exp(-magnitudes))


def fit_logistic_regression(
    prior: LinearHead, features: np.ndarray, targets: np.ndarray, weights: np.ndarray, penalty: float
) -> LinearHead:
    """Minimise `sum(weights * compute_logistic_losses(logits, targets)) + penalty / 2 * |weights - prior.weights|^2`.

    `targets` and `weights` are float32 `(rows, classes)`. The classes are independent (one-vs-rest).
    """
    component_classes = prior.component_classes

    def compute_batch_loss(batch: slice, logits: np.ndarray) -> tuple[float, np.ndarray]:
        class_logits = sum_component_logits(logits, prior.offsets)
        loss = (weights[batch] * compute_logistic_losses(class_logits, targets[batch])).sum(dtype=float)
        gradient = weights[batch] * (sigmoid(class_logits) - targets[batch])
        if class_logits is not logits:
            gradient = gradient.take(component_classes, axis=1)
            gradient *= np.exp(logits - class_logits.take(component_classes, axis=1))
        return float(loss), gradient

    curvature = SOFTMAX_REGRESSION.logistic_curvature
    return _minimize_penalized_loss(prior, features, weights.max(axis=1), penalty, curvature, compute_batch_loss)


def _minimize_penalized_loss(
    prior: LinearHead,
    features: np.ndarray,
    row_weights: np.ndarray,
    penalty: float,
    curvature: float,
    compute_batch_loss: Callable[[slice, np.ndarray], tuple[float, np.ndarray]],
) -> LinearHead:
    """Run L-BFGS. `compute_batch_loss` maps rows and their `(rows, components)` logits to a loss and its gradient."""
    config, component_count = SOFTMAX_REGRESSION, len(prior.weights)
    # Change variables so that the Hessian is near the identity, if each logit's second derivative is `curvature`.
    eigenvalues, axes = compute_eigenpairs((features * row_weights[:, None]).T @ features)
    variances = (1 / (curvature * eigenvalues + penalty)).astype(np.float32)
    basis = axes.astype(np.float32) * np.sqrt(variances)
    batch_size = max(config.batch_logits // component_count, 256)

    def compute_loss_and_gradient(flat_variables: np.ndarray) -> tuple[float, np.ndarray]:
        variables = flat_variables.reshape(prior.weights.shape).astype(np.float32)
        weights = prior.weights + variables @ basis.T
        loss, gradient = penalty / 2 * float((variances * variables**2).sum()), np.zeros_like(weights)
        for start in range(0, len(features), batch_size):
            batch = slice(start, start + batch_size)
            batch_loss, logit_gradient = compute_batch_loss(batch, features[batch] @ weights.T)
            loss += batch_loss
            gradient += logit_gradient.T @ features[batch]
        return loss, (gradient @ basis + penalty * variances * variables).ravel().astype(np.float64)

    iteration_count = np.clip(config.max_total_logits // (len(features) * component_count), *config.iteration_range)
    variables = minimize_with_lbfgs(
        compute_loss_and_gradient, np.zeros(prior.weights.size), maxiter=iteration_count, maxcor=5, ftol=1e-4
    )
    return LinearHead(
        prior.weights + variables.reshape(prior.weights.shape).astype(np.float32) @ basis.T, prior.offsets
    )
