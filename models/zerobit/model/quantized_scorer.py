"""Computes the class logits of stored items from their quantised embeddings alone."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from zerobit.model.bits import unpack_signs
from zerobit.model.calibration import Calibration, sum_component_logits
from zerobit.model.classes import Classes
from zerobit.model.networks import l2_normalize
from zerobit.model.space import EmbeddingSpace

if TYPE_CHECKING:
    from zerobit.model.model import Model

MAX_SAMPLED_PROTOTYPES = 256  # reference prototypes that serve as sample items in `from_model`; bounds its time
_MAX_INT16_WEIGHT = 32_000


class ClassWeights(NamedTuple):
    """A component's logit is `scale * gain * dot(quantized, weights) + bias`, and a class's is their log-sum-exp.

    The integer dot product is exact on any CPU.
    """

    weights: np.ndarray  # int16 (components, compact_size)
    gains: np.ndarray  # float32 (components,)
    biases: np.ndarray  # float32 (components, 2): for items with features, and for those with only a code
    component_offsets: np.ndarray  # int64 (classes + 1,): each class's first component, then the number of components


@dataclass(frozen=True, eq=False)
class QuantizedScorer:
    """A quantised embedding keeps only the direction from `center`. The scorer assumes the typical distance.

    In the methods, `quantized` is int8 `(rows, compact_size)`, and `is_code_only` is bool `(rows,)`: true for an item
    that was stored as a code, without features.
    """

    center: np.ndarray  # (width,)
    inverse_projection: np.ndarray  # (compact_size, width)
    typical_distances: np.ndarray  # (2,) from `center`, indexed by `is_code_only`
    calibrations: tuple[Calibration, Calibration]  # indexed by `is_code_only`
    is_euclidean: bool
    # With fewer classes than this, an item that fits none of them can still have a high probability for one.
    background_class_threshold: float
    background_logit: float  # represents the missing classes in that case

    @classmethod
    def from_model(cls, model: Model) -> QuantizedScorer:
        space = model.space
        projection = model.codec.rerank_projection.steps[0]
        center, inverse_projection = model.codec.compute_inverse_projection()

        def compute_median_distance(embeddings: np.ndarray) -> float:
            return float(np.median(np.linalg.norm(projection(embeddings) @ inverse_projection, axis=1)))

        stride = math.ceil(len(space.reference_prototypes) / MAX_SAMPLED_PROTOTYPES)
        prototypes = space.reference_prototypes[::stride]
        decoded = model.codec.decoder(unpack_signs(model.codes(space.normalize_embeddings(prototypes))))
        is_euclidean = space.metric == "euclidean"
        if space.metric == "cosine":  # a unit embedding's reconstruction error is assumed to be isotropic
            axis_fraction = len(inverse_projection) / model.width
            distance = (axis_fraction + (1 - axis_fraction) * compute_median_distance(decoded) ** 2) ** 0.5
        else:
            distance = max(1.1 * compute_median_distance(decoded), compute_median_distance(prototypes) * is_euclidean)
        background_class_threshold = max(3, len(space.reference_prototypes) / 3)
        background_logit = _estimate_background_logit(space, model.calibration, prototypes, decoded)
        if model.is_initial:  # it has no reference classes, so the background is the logit whose novelty is 0.5
            intercept, logit_weight, _ = model.calibration.novelty_weights
            background_class_threshold, background_logit = math.inf, -intercept / logit_weight
        return cls(
            center=center,
            inverse_projection=inverse_projection,
            typical_distances=np.array([distance, compute_median_distance(space.normalize_embeddings(decoded))]),
            calibrations=(model.calibration, model.code_calibration),
            is_euclidean=is_euclidean,
            background_class_threshold=background_class_threshold,
            background_logit=background_logit,
        )

    @property
    def multi_label(self) -> bool:
        return self.calibrations[0].label_threshold is not None

    def _compute_distance_factors(self, quantized: np.ndarray, is_code_only: np.ndarray) -> np.ndarray:
        """`(rows,)` factors that scale `quantized @ inverse_projection` to the typical distance; 0 for a zero row."""
        # The rows of `inverse_projection` are nearly orthogonal, so the cross terms are omitted.
        axis_squared_norms = np.einsum("ij,ij->i", self.inverse_projection, self.inverse_projection)
        squared_norms = np.square(quantized, dtype=np.float64) @ axis_squared_norms
        distances = self.typical_distances[is_code_only.astype(np.intp)] * (squared_norms > 0)
        return distances / np.sqrt(np.maximum(squared_norms, 1e-30))

    def reconstruct_embeddings(self, quantized: np.ndarray, is_code_only: np.ndarray | None = None) -> np.ndarray:
        """float32 `(rows, width)` estimates of the embeddings. `is_code_only` defaults to false."""
        if is_code_only is None:
            is_code_only = np.zeros(len(quantized), bool)
        factors = self._compute_distance_factors(quantized, is_code_only)
        embeddings = (self.center + factors[:, None] * (quantized @ self.inverse_projection)).astype(np.float32)
        embeddings[factors == 0] = 0  # see `Model.embed`
        return embeddings

    @cached_property
    def _orthonormal_basis(self) -> np.ndarray:
        return np.linalg.svd(self.inverse_projection, full_matrices=False)[2].T.astype(np.float32)

    def compute_directions(self, embeddings: np.ndarray) -> np.ndarray:
        """float32 `(rows, compact_size)` unit vectors from `center`, in the subspace that quantisation keeps."""
        return l2_normalize((embeddings - self.center).astype(np.float32) @ self._orthonormal_basis)

    def compute_scales(self, quantized: np.ndarray, is_code_only: np.ndarray) -> np.ndarray:
        """float32 `(rows,)`: each item's `scale` in the formula of `ClassWeights`."""
        inverse_temperatures = np.array([calibration.inverse_temperature for calibration in self.calibrations])
        factors = self._compute_distance_factors(quantized, is_code_only)
        return (inverse_temperatures[is_code_only.astype(np.intp)] * factors).astype(np.float32)

    def compute_class_weights(self, classes: Classes) -> ClassWeights:
        prototypes = classes.prototypes.astype(np.float64)
        if self.is_euclidean:
            prototypes -= self.center
            base_scores = -(np.einsum("ij,ij->i", prototypes, prototypes) + self.typical_distances[:, None] ** 2) / 2
        else:
            base_scores = np.tile(prototypes @ self.center, (2, 1))
        biases = np.transpose(
            [
                calibration.compute_logits(scores, classes)
                for calibration, scores in zip(self.calibrations, base_scores, strict=True)
            ]
        )
        offsets = np.arange(len(classes) + 1)
        if classes.stacked_components:
            components, offsets = classes.stacked_components
            prototypes = prototypes.repeat(np.diff(offsets), axis=0) + components[:, :-1]
            component_scores = components[:, :-1] @ self.center + components[:, -1]
            inverse_temperatures = [
                classes.logit_scale * calibration.inverse_temperature for calibration in self.calibrations
            ]
            biases = biases.repeat(np.diff(offsets), axis=0) + np.outer(component_scores, inverse_temperatures)
        weights = classes.logit_scale * prototypes @ self.inverse_projection.T
        max_weight = min(_MAX_INT16_WEIGHT, 2**31 // (128 * weights.shape[1]))  # a dot product must fit in int32
        gains = np.maximum(np.abs(weights).max(axis=1), 1e-20) / max_weight
        int16_weights = np.rint(weights / gains[:, None]).astype(np.int16)
        return ClassWeights(int16_weights, gains.astype(np.float32), np.ascontiguousarray(biases, np.float32), offsets)

    def compute_logits(
        self, quantized: np.ndarray, classes: Classes, is_code_only: np.ndarray | None = None
    ) -> np.ndarray:
        """float32 `(rows, classes)`. `is_code_only` defaults to false."""
        bias_columns = np.zeros(len(quantized), np.intp) if is_code_only is None else is_code_only.astype(np.intp)
        weights, gains, biases, offsets = self.compute_class_weights(classes)
        dot_products = quantized.astype(np.float32) @ (weights.T * gains)
        logits = self.compute_scales(quantized, bias_columns)[:, None] * dot_products + biases.T[bias_columns]
        return sum_component_logits(logits, offsets)

    def get_background_logit(self, classes: Classes) -> float:
        """The logit of "none of these classes" in a search among `classes`; -inf if it is not needed."""
        return (
            classes.logit_scale * self.background_logit if len(classes) < self.background_class_threshold else -np.inf
        )


def _estimate_background_logit(
    space: EmbeddingSpace, calibration: Calibration, prototypes: np.ndarray, embeddings: np.ndarray
) -> float:
    """The median log-sum-exp of an item's logits for the incorrect classes. Row i of `embeddings` is of class i."""
    seen_classes = Classes(("",) * len(prototypes), prototypes, np.ones(len(prototypes), bool))
    logits = calibration.compute_logits(space.compute_scores(embeddings, seen_classes), seen_classes)
    np.fill_diagonal(logits, -np.inf)
    return float(np.median(np.logaddexp.reduce(logits, axis=1)))
