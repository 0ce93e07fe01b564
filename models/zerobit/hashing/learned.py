"""The default hash: contrastive training on synthetic classes.

A hash trained on the seen classes alone maps different unseen classes to the same codes.
"""

from dataclasses import dataclass

import numpy as np

from zerobit.common.progress import ProgressCallback
from zerobit.hashing.contrastive import (
    PositivePairSampler,
    fit_bit_refinement,
    initialize_linear_weights,
    train_encoder,
)
from zerobit.hashing.scatter import ScatterDecomposition
from zerobit.methods.base import MethodSettings
from zerobit.model.networks import Network, l2_normalize, make_network


@dataclass(frozen=True)
class LearnedHashConfig:
    """Hyperparameters of the learned hash. They are fixed heuristics: validation does not tune them."""

    max_step_count: int = 1200  # bounds training time
    reconstruction_weight: float = 0.7  # of the reconstruction loss, relative to InfoNCE
    mean_noise_scale: float = 0.2  # noise added to a synthetic mean, in standard deviations of the class means
    mean_difference_weight: float = 0.25  # of the difference of two seen means that shifts a synthetic mean
    noise_pool_size: int = 4096  # noise vectors that are drawn once and reused
    initial_refinement_pair_count: int = 1024  # positive pairs that fit the untrained encoder's bit refinement
    # A code has too few bits for the low-variance axes that reranking uses, so it weights the leading axes more.
    evenness_reduction: float = 0.2


LEARNED_HASH = LearnedHashConfig()


def _reduce_evenness(projection_settings: MethodSettings) -> MethodSettings:
    return {**projection_settings, "evenness": projection_settings["evenness"] - LEARNED_HASH.evenness_reduction}


def make_synthetic_class_sampler(
    scatter: ScatterDecomposition, projection_settings: MethodSettings, rng: np.random.Generator
) -> PositivePairSampler:
    """Return a sampler that draws each positive pair from a new synthetic class.

    The class mean interpolates two seen means, and is shifted by the difference of two others and by Gaussian noise.
    Each row of the pair adds the residual of a random training row.
    """
    config = LEARNED_HASH
    axes, deviations = scatter.compute_weighted_axes(**projection_settings)
    class_means = scatter.class_means @ axes
    residuals = scatter.residuals @ axes
    noise_shape = config.noise_pool_size, len(deviations)
    noise = config.mean_noise_scale * deviations * rng.standard_normal(noise_shape, np.float32)

    def sample_pairs(pair_count: int) -> np.ndarray:
        first, second, third, fourth = class_means[rng.integers(len(class_means), size=(4, pair_count))]
        mixing_weight = rng.random((pair_count, 1), np.float32) / 2
        synthetic_means = l2_normalize(
            (1 - mixing_weight) * first + mixing_weight * second + config.mean_difference_weight * (third - fourth)
        )
        synthetic_means *= np.linalg.norm(first, axis=1, keepdims=True)
        synthetic_means += noise[rng.integers(len(noise), size=pair_count)]
        residual_rows = rng.integers(len(residuals), size=2 * pair_count)
        return l2_normalize(np.tile(synthetic_means, (2, 1)) + residuals[residual_rows])

    return sample_pairs


def fit_learned_encoder(
    scatter: ScatterDecomposition,
    projection_settings: MethodSettings,
    bits: int,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> Network:
    """Train a network from `(rows, width)` embeddings to `(rows, bits)` values whose signs are the code."""
    projection_settings = _reduce_evenness(projection_settings)
    # Training converges in fewer steps when there are few classes.
    step_count = min(LEARNED_HASH.max_step_count, 100 + 10 * len(scatter.class_means))
    sample_pairs = make_synthetic_class_sampler(scatter, projection_settings, rng)
    layers = train_encoder(sample_pairs, bits, step_count, LEARNED_HASH.reconstruction_weight, rng, report_progress)
    return make_network(*scatter.build_rerank_projection(**projection_settings).steps, *layers)


def build_initial_encoder(
    scatter: ScatterDecomposition, projection_settings: MethodSettings, bits: int, rng: np.random.Generator
) -> Network:
    """Return the linear initialization of `fit_learned_encoder`, which validation uses as a fast approximation."""
    projection_settings = _reduce_evenness(projection_settings)
    sample_pairs = make_synthetic_class_sampler(scatter, projection_settings, rng)
    weights = initialize_linear_weights(sample_pairs, bits, rng)
    layers = fit_bit_refinement(weights, sample_pairs(LEARNED_HASH.initial_refinement_pair_count), len(weights))
    return make_network(*scatter.build_rerank_projection(**projection_settings).steps, *layers)
