"""Fits the projection from a class's text embedding, which shares the features' space, to its prototype.

A prototype is the weighted sum of two terms. The mean term estimates the class mean: the text embedding, whitened like
the features, plus a kernel regression of that estimate's residuals for the seen classes. The cosine term scores an item
by the cosine between its unprojected features and the text embedding.
"""

from dataclasses import dataclass

import numpy as np

from zerobit.common.algebra import solve_ridge
from zerobit.methods.base import MethodSettings
from zerobit.methods.regression import KernelRidgeRegression
from zerobit.methods.training_set import TextEmbeddingStats, TrainingSet
from zerobit.model.networks import (
    Affine,
    BranchSum,
    HubnessCorrection,
    L2Normalization,
    Network,
    l2_normalize,
    make_affine,
    make_network,
)


@dataclass(frozen=True)
class TextProjectionConfig:
    """These are heuristics. Validation tunes only `direct`, a setting that multiplies the first two weights."""

    cosine_weight: float = 0.1  # of the cosine term, relative to the mean term
    # The same across a modality gap. An image-and-text backbone was trained for that cosine, and its text embeddings
    # predict a class mean poorly.
    cross_modal_cosine_weight: float = 1.0
    doubling_class_count: int = 50  # those weights are multiplied by `1 + doubling_class_count / seen classes`
    whitened_text_fraction: float = 0.7  # of the whitened text's least-squares factor; the regression fits the rest
    text_pseudo_count: float = 2.0  # the number of training rows that a seen class's text counts as
    name_pseudo_count: int = 10  # with this many class names, their mean gets half the weight in the text centre
    cross_modal_alignment: float = 0.25  # across a modality gap, the cosine between a text and its centred class mean
    # Without seen classes that have text, these three make a class built from text score like one built from examples.
    unsupervised_cosine_weight: float = 0.3  # the cosine term's fraction of the prototype
    unsupervised_score_offset: float = 0.05  # subtracted from its scores
    unsupervised_cross_modal_weight: float = 0.7  # across a modality gap, where the cosine term is the only one


TEXT_PROJECTION = TextProjectionConfig()


def is_text_correlated(class_means: np.ndarray, text_embeddings: np.ndarray) -> bool:
    """Whether the two `(classes, dims)` arrays correlate, after centring, by more than chance."""
    centered_means = (class_means - class_means.mean(axis=0)).ravel()
    centered_texts = (text_embeddings - text_embeddings.mean(axis=0)).ravel()
    correlation = l2_normalize(centered_means) @ l2_normalize(centered_texts)
    return bool(correlation > max(0.08, 3.5 / np.sqrt(class_means.shape[1] * (len(class_means) - 1))))


def detect_modality_gap(class_means: np.ndarray, text_embeddings: np.ndarray) -> bool:
    """Whether a text's similarity to its nearest class is, on average, under half of that between two classes.

    `class_means` is `(classes, dims)`, and `text_embeddings` is `(texts, dims)`.
    """
    if not len(text_embeddings):
        return False
    return bool((class_means @ text_embeddings.T).max(axis=0).mean() < np.square(class_means.mean(axis=0)).sum() / 2)


def fit_text_projection(
    training_set: TrainingSet,
    center: np.ndarray,
    projection: Affine,
    hubness: HubnessCorrection,
    settings: MethodSettings,
) -> tuple[Network, np.ndarray]:
    """Return the text projection, and `(seen classes, width)` prototypes that also use those classes' texts.

    `projection` maps unit features, centred on the `(dims,)` `center`, to embeddings before their normalisation. Its
    last output column is a constant.
    """
    stats, text_embeddings = training_set.text_stats, training_set.text_embeddings
    assert stats is not None
    class_means = projection(training_set.class_means)
    if text_embeddings is not None:
        stats = stats._replace(name_embeddings=text_embeddings)
    reference_means = (training_set.unlabeled_clusters or training_set).class_means
    terms = _TextTermBuilder.from_stats(stats, reference_means, center, projection)
    if text_embeddings is None:
        network = _build_unsupervised_projection(training_set, terms, hubness, stats.has_modality_gap)
        return network, settings["seen_length"] * l2_normalize(class_means)

    directions = terms.build_whitened_term(1.0)(text_embeddings)[:, :-1]
    dot_sum = float(np.einsum("ij,ij->", directions, class_means[:, :-1]))
    whitened_norm = max(TEXT_PROJECTION.whitened_text_fraction * dot_sum / len(class_means), terms.mean_norm / 10)
    whitened_term = terms.build_whitened_term(whitened_norm)
    residuals = class_means - whitened_term(text_embeddings)
    regression = KernelRidgeRegression.from_anchors(
        text_embeddings, settings["locality"], settings["ridge"], intercept=0.0
    )
    base_weight = TEXT_PROJECTION.cross_modal_cosine_weight if stats.has_modality_gap else TEXT_PROJECTION.cosine_weight
    cosine_weight = settings["direct"] * base_weight * (1 + TEXT_PROJECTION.doubling_class_count / len(class_means))
    cosine_fraction = cosine_weight / (1 + cosine_weight)
    network = _combine_terms(
        (whitened_term, make_network(*regression.build_network_steps(residuals))),
        hubness,
        1 - cosine_fraction,
        terms.build_cosine_term(cosine_fraction),
    )

    # Shrink each seen class's mean toward the leave-one-out prediction from its text.
    shrinkage = TEXT_PROJECTION.text_pseudo_count / (TEXT_PROJECTION.text_pseudo_count + training_set.class_counts)
    class_means = class_means - regression.compute_leave_one_out_residuals(residuals) * shrinkage[:, None]
    prototypes = settings["seen_length"] * l2_normalize(class_means).astype(np.float32)
    if stats.has_modality_gap:
        seen_fraction = cosine_fraction / 2
        prototypes = (1 - seen_fraction) * prototypes + terms.build_cosine_term(seen_fraction)(text_embeddings)
    return network, prototypes


def _build_unsupervised_projection(
    training_set: TrainingSet, terms: _TextTermBuilder, hubness: HubnessCorrection, has_modality_gap: bool
) -> Network:
    """The text projection when no seen class has a text to fit the regression on."""
    if has_modality_gap:
        return make_network(L2Normalization(), terms.build_cosine_term(TEXT_PROJECTION.unsupervised_cross_modal_weight))
    embedding_norm = np.linalg.norm(terms.projection(training_set.read_features(slice(200))), axis=1).mean()
    bias_penalty = TEXT_PROJECTION.unsupervised_score_offset * embedding_norm / terms.projection.bias[-1]
    cosine_fraction = TEXT_PROJECTION.unsupervised_cosine_weight
    cosine_term = terms.build_cosine_term(cosine_fraction, bias_penalty)
    return _combine_terms((terms.build_whitened_term(terms.mean_norm),), hubness, 1 - cosine_fraction, cosine_term)


def _combine_terms(
    mean_estimates: tuple[Network, ...], hubness: HubnessCorrection, mean_fraction: float, cosine_term: Affine
) -> Network:
    """`mean_fraction` times the normalised, hubness-corrected sum of `mean_estimates`, plus `cosine_term`."""
    scaling = make_affine(np.full(len(cosine_term.bias), mean_fraction))
    mean_term = make_network(BranchSum(mean_estimates), L2Normalization(), hubness, scaling)
    return make_network(L2Normalization(), BranchSum((mean_term, make_network(cosine_term))))


@dataclass(frozen=True, eq=False)
class _TextTermBuilder:
    projection: Affine
    text_center: np.ndarray  # (dims,): the estimated mean of all class names' embeddings
    # (dims, width): an embedding's dot product with `text @ dual_weight` is the cosine between the item's features and
    # the text, rescaled to the range of the other scores.
    dual_weight: np.ndarray
    mean_norm: float  # of the projected class means, without the constant column

    @classmethod
    def from_stats(
        cls, stats: TextEmbeddingStats, class_means: np.ndarray, center: np.ndarray, projection: Affine
    ) -> _TextTermBuilder:
        config = TEXT_PROJECTION
        name_embeddings = stats.name_embeddings
        name_count = len(name_embeddings)
        projected_means = projection(class_means)[:, :-1]
        centered_means = class_means - center
        mean_norm = float(np.linalg.norm(projected_means, axis=1).mean())
        centered_norm = float(np.linalg.norm(centered_means, axis=1).mean())
        center_squared_norm = max(float(center @ center), 1e-6)
        if name_count:  # the mean of a few names is reliable only in the direction of the features' centre
            name_mean = name_embeddings.mean(axis=0)
            parallel = center * (name_mean @ center / center_squared_norm)
            text_center = parallel + (name_mean - parallel) * (name_count / (name_count + config.name_pseudo_count))
        elif stats.typical_match_cosine is None:
            text_center = center
        else:
            center_dot = stats.typical_match_cosine - config.cross_modal_alignment * centered_norm
            text_center = center * (center_dot / center_squared_norm)
        if name_count > config.name_pseudo_count:
            score_std = (projected_means @ l2_normalize(projected_means).T).std()
            gain = score_std / max((centered_means @ (name_embeddings - text_center).T).std(), 1e-6)
        else:
            gain = (
                mean_norm / centered_norm / (config.cross_modal_alignment if stats.has_modality_gap else centered_norm)
            )
        weight = projection.weight[:, :-1]
        dual_weight = np.c_[solve_ridge(weight.T @ weight, weight.T, 1e-6).T, center / projection.bias[-1]]
        return cls(projection, text_center, gain * dual_weight, mean_norm)

    def build_whitened_term(self, norm: float) -> Network:
        """Projects a text embedding like a class mean, and scales it to the distance `norm` from the centre."""
        bias = np.zeros_like(self.projection.bias)
        bias[-1] = self.projection.bias[-1]
        return make_network(
            make_affine(self.projection.weight, center=self.text_center),
            L2Normalization(),
            make_affine(np.full(len(bias), norm), bias),
        )

    def build_cosine_term(self, weight: float, bias_penalty: float = 0.0) -> Affine:
        """The cosine term times `weight`, with `bias_penalty` subtracted from its last component."""
        bias = np.zeros_like(self.projection.bias)
        bias[-1] = -bias_penalty
        return make_affine(weight * self.dual_weight, bias, center=self.text_center)
