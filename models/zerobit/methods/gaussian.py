"""The default method: classes are Gaussians with a shared covariance.

Features are whitened by that covariance, and a class's mean is a kernel ridge regression on its description.
"""

from dataclasses import dataclass, replace

import numpy as np

from zerobit.common.algebra import compute_eigenpairs
from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings, SearchSpace
from zerobit.methods.regression import KernelRidgeRegression
from zerobit.methods.text_projection import fit_text_projection
from zerobit.methods.training_set import TrainingSet
from zerobit.methods.whitening import fit_whitening
from zerobit.model.calibration import softmax
from zerobit.model.networks import (
    HubnessCorrection,
    L2Normalization,
    NetworkStep,
    SignedPower,
    l2_normalize,
    make_affine,
    make_network,
)
from zerobit.model.space import EmbeddingSpace


@dataclass(frozen=True)
class GaussianConfig:
    """Constants outside the search space. These are heuristics; validation does not tune them."""

    # With text, each embedding gets a constant component of this fraction of the mean norm. A prototype's weight on
    # that component acts as a bias.
    bias_column_scale: float = 0.25
    norm_sample_rows: int = 500  # rows that the mean norm is estimated from
    min_center_scale: float = 0.1  # the limit on shrinking the centre toward the origin
    softmax_max_rows: int = 12_000  # rows of the softmax regression that `polish` enables; bounds its time
    softmax_inverse_temperature: float = 20  # multiplies its cosines
    softmax_momentum: float = 0.7  # of its gradient descent
    softmax_learning_rate: float = 0.2  # of its gradient descent
    small_dataset_rows: int = 1_000  # with text, fewer rows do not show which directions can be dropped
    small_dataset_width: int = 1_024  # the default `width` in that case


GAUSSIAN_FIT = GaussianConfig()


def fit_gaussian(training_set: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    reference_set = training_set.unlabeled_clusters or training_set
    has_attributes = training_set.attributes.shape[1] > 0
    whitening = fit_whitening(reference_set, settings["shrinkage"], settings["width"], training_set.is_open_set)
    center = reference_set.class_means.mean(axis=0)
    if training_set.text_stats:
        center = _shrink_center(center, reference_set.class_means)

    attribute_transform = make_network(SignedPower(settings["power"]), L2Normalization())
    if has_attributes:
        regression = KernelRidgeRegression.from_anchors(
            attribute_transform(training_set.attributes), settings["locality"], settings["ridge"]
        )
        # Leave-one-out residuals estimate the error for a new class. Directions with a large error are downweighted.
        residuals = regression.compute_leave_one_out_residuals((training_set.class_means - center) @ whitening)
        variances, axes = compute_eigenpairs(residuals.T @ residuals / len(residuals))
        whitening = whitening @ (axes / np.sqrt(1 + settings["doubt"] * variances)).astype(np.float32)
    projection = make_affine(whitening, center=center)
    if training_set.text_stats:
        sample = reference_set.sample_rows(GAUSSIAN_FIT.norm_sample_rows, context.make_rng())
        bias_value = GAUSSIAN_FIT.bias_column_scale * np.linalg.norm(projection(sample.read_features()), axis=1).mean()
        projection = make_affine(np.pad(whitening, ((0, 0), (0, 1))), np.r_[projection.bias, bias_value])
    feature_projection = make_network(L2Normalization(), projection, L2Normalization())
    class_means = projection(training_set.class_means)

    cluster_means = None
    if training_set.unlabeled_clusters is not None:
        cluster_means = l2_normalize(projection(reference_set.class_means))
    hubness = HubnessCorrection(
        l2_normalize(class_means) if cluster_means is None else cluster_means, settings["hubness"]
    )
    attribute_steps: tuple[NetworkStep, ...] = (make_affine(np.zeros((0, class_means.shape[1]))),)
    if has_attributes:
        attribute_steps = (*attribute_transform.steps, *regression.build_network_steps(class_means))
    # Cosines with a seen class's mean vary more than those with a predicted prototype. A shorter norm equalises them.
    prototypes = l2_normalize(class_means) * settings["seen_length"]
    text_projection = None
    if training_set.text_stats:
        text_projection, prototypes = fit_text_projection(training_set, center, projection, hubness, settings)
    if settings["polish"]:
        sample = training_set.sample_rows(GAUSSIAN_FIT.softmax_max_rows, context.make_rng())
        norms = np.linalg.norm(prototypes, axis=1, keepdims=True)
        prototypes = norms * _run_softmax_regression(
            l2_normalize(prototypes), feature_projection(sample.read_features()), sample.labels, settings["polish"]
        )
    return EmbeddingSpace(
        feature_projection=feature_projection,
        attribute_projection=make_network(*attribute_steps, L2Normalization(), hubness),
        seen_prototypes=prototypes,
        metric="cosine",
        text_projection=text_projection,
        text_weight=settings["word_share"],
        cluster_prototypes=None if cluster_means is None else cluster_means * settings["seen_length"],
    )


def _shrink_center(center: np.ndarray, class_means: np.ndarray) -> np.ndarray:
    """Shrink `center`, the mean of `class_means`, by its sampling error, which dominates when classes are few."""
    error_variance = np.square(class_means - center).sum(axis=1).mean() / (len(class_means) - 1)
    return center * max(1 - float(error_variance / max(center @ center, 1e-12)), GAUSSIAN_FIT.min_center_scale)


def _run_softmax_regression(
    prototypes: np.ndarray, embeddings: np.ndarray, labels: np.ndarray, step_count: int
) -> np.ndarray:
    """Projected gradient descent on the class-balanced cross-entropy, which separates similar unit `prototypes`."""
    row_weights = (1 / np.bincount(labels)).astype(np.float32)[labels, None]
    velocity = np.zeros_like(prototypes)
    for _ in range(step_count):
        logit_gradients = softmax(embeddings @ (GAUSSIAN_FIT.softmax_inverse_temperature * prototypes.T))
        logit_gradients[np.arange(len(labels)), labels] -= 1
        velocity = GAUSSIAN_FIT.softmax_momentum * velocity + (logit_gradients * row_weights).T @ embeddings
        prototypes = l2_normalize(prototypes - GAUSSIAN_FIT.softmax_learning_rate * velocity)
    return prototypes


# docs/methods.md describes each hyperparameter.
GAUSSIAN_SEARCH_SPACE = {
    "shrinkage": Hyperparameter(0.6, (0.002, 0.02, 0.2, 0.6, 2.0, 6.0, 30.0), minimum=1e-6),
    "ridge": Hyperparameter(0.2, (0.002, 0.02, 0.07, 0.2, 0.6, 2.0), minimum=1e-6),
    "locality": Hyperparameter(0.4, (0.03, 0.15, 0.4, 1.0, 2.5), minimum=1e-3),
    "power": Hyperparameter(0.5, (0.5, 1.0), minimum=0.1),
    "doubt": Hyperparameter(0.4, (0.0, 0.1, 0.4, 1.2)),
    "direct": Hyperparameter(1.0, (0.0, 0.4, 1.0, 2.5, 6.0, 100.0), has_baseline_endpoint=True),
    "word_share": Hyperparameter(0.4, (0.1, 0.25, 0.4, 0.6, 0.8)),
    "hubness": Hyperparameter(0.35, (0.0, 0.35, 0.6)),
    "seen_length": Hyperparameter(0.7, (0.45, 0.55, 0.7, 0.85, 1.0), minimum=0.1),
    "polish": Hyperparameter(0, (0, 12)),
    "width": Hyperparameter(256, minimum=2),
}
_TEXT_DEFAULTS = {"shrinkage": 2.0, "polish": 12, "width": 384}
# Clusters are not classes, so their covariance is a less reliable estimate.
_UNSUPERVISED_TEXT_DEFAULTS = {"shrinkage": 6.0, "polish": 0}


def _adjust_search_space(search_space: SearchSpace, training_set: TrainingSet) -> SearchSpace:
    """Apply the defaults for text, and drop the grids of hyperparameters that have no effect on `training_set`."""
    has_attributes = training_set.attributes.shape[1] > 0
    has_text = training_set.text_embeddings is not None
    is_unused = {
        **dict.fromkeys(("ridge", "locality"), not training_set.has_descriptions),
        **dict.fromkeys(("power", "doubt"), not has_attributes),
        "direct": not has_text,
        "word_share": not (has_attributes and has_text),
    }
    defaults: dict[str, float] = {}
    if training_set.text_stats:
        defaults |= _TEXT_DEFAULTS
        if not has_text:
            defaults |= _UNSUPERVISED_TEXT_DEFAULTS
        if len(training_set.unlabeled_clusters or training_set) < GAUSSIAN_FIT.small_dataset_rows:
            defaults["width"] = GAUSSIAN_FIT.small_dataset_width
    return {
        name: replace(
            parameter, default=defaults.get(name, parameter.default), grid=() if is_unused.get(name) else parameter.grid
        )
        for name, parameter in search_space.items()
    }


GAUSSIAN = Method(
    fit_gaussian, GAUSSIAN_SEARCH_SPACE, adjust_search_space=_adjust_search_space, supports_any_supervision=True
)
