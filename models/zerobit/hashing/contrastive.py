"""Trains a hash encoder with a contrastive loss on positive pairs. Written in numpy to avoid importing torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from zerobit.common.devices import is_accelerator_requested, resolve_device
from zerobit.common.progress import ProgressCallback
from zerobit.hashing.linear import fit_itq_rotation
from zerobit.model.networks import BitRefinement, NetworkStep, Relu, make_affine, make_network

# Maps `pair_count` to float32 `(2 * pair_count, columns)` unit vectors. Rows i and `pair_count + i` form a pair.
PositivePairSampler = Callable[[int], np.ndarray]


@dataclass(frozen=True)
class ContrastiveTrainingConfig:
    """Hyperparameters of the hash encoder. They are fixed heuristics: validation does not tune them."""

    batch_size: int = 256  # positive pairs per step
    hidden_width: int = 128  # units in the hidden layer
    learning_rate: float = 2.5e-3  # Adam's peak learning rate
    warmup_step_count: int = 20  # steps of linear warm-up; the rate decays linearly in the second half of training
    temperature: float = 0.1  # of the InfoNCE loss
    decoder_update_interval: int = 10  # steps between solves of the reconstruction decoder
    itq_pair_count: int = 1024  # positive pairs sampled for the ITQ initialization
    itq_iteration_count: int = 15  # iterations of the ITQ initialization
    refinement_pair_count: int = 2048  # positive pairs sampled to fit the bit refinement
    refinement_group_count: int = 4  # groups of bits that the refinement updates in sequence
    refinement_strength: float = 0.35  # weight of the reconstruction term relative to a bit's own activation


CONTRASTIVE_TRAINING = ContrastiveTrainingConfig()


def initialize_linear_weights(sample_pairs: PositivePairSampler, bits: int, rng: np.random.Generator) -> np.ndarray:
    """Return float32 `(columns, bits)` weights: ITQ on the first `bits` columns, which are the most discriminative.

    The weights are scaled so that their outputs have unit standard deviation.
    """
    sample = sample_pairs(CONTRASTIVE_TRAINING.itq_pair_count)
    leading_columns = sample[:, :bits]
    weights = np.zeros((sample.shape[1], bits), np.float32)
    weights[: leading_columns.shape[1]] = fit_itq_rotation(
        leading_columns, bits, rng, CONTRASTIVE_TRAINING.itq_iteration_count
    )
    return weights / max(float((sample @ weights).std()), 1e-6)


def train_encoder(
    sample_pairs: PositivePairSampler,
    bits: int,
    step_count: int,
    reconstruction_weight: float,
    rng: np.random.Generator,
    report_progress: ProgressCallback,
) -> tuple[NetworkStep, ...]:
    """Train a linear map plus one ReLU hidden layer, from `(rows, columns)` unit vectors to `(rows, bits)` activations.

    The code is the activations' signs. The loss is symmetric InfoNCE between the tanh-relaxed codes of positive pairs,
    plus `reconstruction_weight` times the squared error of a linear reconstruction of the input from the binary code.
    The second term preserves information that the training classes do not need but unseen classes may.
    """
    config = CONTRASTIVE_TRAINING
    xp, device = _select_array_namespace()
    to_device = partial(xp.asarray, device=device)
    initial_weights = initialize_linear_weights(sample_pairs, bits, rng)
    column_count = len(initial_weights)
    input_scale = column_count**0.5  # with unit-variance inputs, one learning rate suits all layers
    skip_weights = to_device(initial_weights / input_scale)
    hidden_weights = to_device(rng.standard_normal((column_count, config.hidden_width), np.float32) / input_scale)
    hidden_bias = to_device(np.zeros(config.hidden_width, np.float32))
    output_weights = to_device(np.zeros((config.hidden_width, bits), np.float32))
    parameters = [skip_weights, hidden_weights, hidden_bias, output_weights]
    optimizer = _AdamOptimizer(parameters, xp)
    # The decoder's normal equations, as exponentially weighted sums over the batches.
    gram = to_device(np.zeros((bits, bits), np.float32))
    cross_products = to_device(np.zeros((bits, column_count), np.float32))
    ridge = to_device(10 * np.eye(bits, dtype=np.float32))
    for step in range(step_count):
        progress = step / step_count
        targets = to_device(sample_pairs(config.batch_size))
        inputs = targets * input_scale
        hidden = (inputs @ hidden_weights + hidden_bias).clip(min=0)
        # The tanh slope is annealed from 1.5 to 3, so that the relaxed codes approach the binary ones.
        soft_codes = xp.tanh((1.5 * 2**progress) * (inputs @ skip_weights + hidden @ output_weights))

        signs = xp.sign(soft_codes)
        gram = 0.9 * gram + signs.T @ signs
        cross_products = 0.9 * cross_products + signs.T @ targets
        if step % config.decoder_update_interval == 0:
            decoder = xp.linalg.solve(gram + ridge, cross_products)
            report_progress(progress)
        # The reconstruction gradient passes through the sign function by the straight-through estimator.
        gradient = _compute_infonce_gradient(soft_codes, xp) + reconstruction_weight * (
            (signs @ decoder - targets) @ decoder.T
        )
        gradient *= 1 - soft_codes * soft_codes
        hidden_gradient = (gradient @ output_weights.T) * (hidden > 0)
        learning_rate = config.learning_rate * min((step + 1) / config.warmup_step_count, 1, 2 * (1 - progress))
        optimizer.apply_gradients(
            [inputs.T @ gradient, inputs.T @ hidden_gradient, hidden_gradient.sum(axis=0), hidden.T @ gradient],
            learning_rate,
        )
    skip_weights, hidden_weights, hidden_bias, output_weights = (
        np.asarray(xp.asarray(values, device="cpu")) for values in parameters
    )
    # The first layer outputs `[inputs | hidden units]`, so the skip connection becomes part of the last layer.
    first_layer = make_affine(
        input_scale * np.hstack([np.eye(column_count), hidden_weights]), np.r_[np.zeros(column_count), hidden_bias]
    )
    relu = Relu(skip_column_count=column_count)
    activations = make_network(first_layer, relu)(sample_pairs(config.refinement_pair_count))
    return first_layer, relu, *fit_bit_refinement(np.vstack([skip_weights, output_weights]), activations, column_count)


def _select_array_namespace() -> tuple[Any, str]:
    """Return torch and the device if the setting names an accelerator, and otherwise numpy and "cpu".

    "auto" selects numpy, because importing torch takes longer than training the encoder.
    """
    if not is_accelerator_requested():
        return np, "cpu"
    import torch

    return torch, resolve_device()


def fit_bit_refinement(weights: np.ndarray, sample: np.ndarray, column_count: int) -> tuple[NetworkStep, ...]:
    """Return the output layer for `(inputs, bits)` `weights` and a `BitRefinement` fit to `(rows, inputs)` `sample`.

    A bit whose activation is near zero is noise in Hamming search. One pass of block coordinate descent sets such bits
    to reduce the error of a linear reconstruction of the layer's first `column_count` inputs, which improves
    classification from the code.
    """
    activations = sample @ weights
    weights = weights / max(activations.std(), 1e-6)
    signs = np.sign(activations)
    decoder = np.linalg.solve(
        signs.T @ signs + 0.01 * len(signs) * np.eye(signs.shape[1]), signs.T @ sample[:, :column_count]
    )
    decoder_gram = decoder @ decoder.T
    strength = CONTRASTIVE_TRAINING.refinement_strength / max(decoder_gram.diagonal().mean(), 1e-12)
    unary_weights = weights.copy()
    unary_weights[:column_count] += strength * decoder.T
    np.fill_diagonal(decoder_gram, 0)
    coupling = np.stack(np.split(strength * decoder_gram, CONTRASTIVE_TRAINING.refinement_group_count, axis=1))
    return make_affine(np.hstack([weights, unary_weights])), BitRefinement(coupling.astype(np.float32))


def _compute_infonce_gradient(soft_codes: Any, xp: Any = np) -> Any:
    """Return the symmetric InfoNCE loss's gradient for `(2 * pairs, bits)` `soft_codes`, times the temperature."""
    bits = soft_codes.shape[1]
    anchors, positives = soft_codes.reshape(2, -1, bits)
    affinity = xp.exp(anchors @ positives.T / (bits * CONTRASTIVE_TRAINING.temperature))
    logit_gradient = affinity / affinity.sum(axis=1, keepdims=True) + affinity / affinity.sum(axis=0)
    logit_gradient.reshape(-1)[:: len(anchors) + 1] -= 2  # the diagonal
    return xp.concatenate([logit_gradient @ positives, logit_gradient.T @ anchors]) / bits


class _AdamOptimizer:
    """Adam with beta1 = 0.9 and beta2 = 0.99. It updates `parameters`, which are arrays of `xp`, in place."""

    def __init__(self, parameters: list[Any], xp: Any) -> None:
        self._xp = xp
        self._parameters_and_moments = [(values, xp.zeros_like(values), xp.zeros_like(values)) for values in parameters]
        self._step_count = 0

    def apply_gradients(self, gradients: list[Any], learning_rate: float) -> None:
        self._step_count += 1
        learning_rate *= (1 - 0.99**self._step_count) ** 0.5 / (1 - 0.9**self._step_count)  # bias correction
        for (values, first_moment, second_moment), gradient in zip(
            self._parameters_and_moments, gradients, strict=True
        ):
            first_moment += 0.1 * (gradient - first_moment)
            second_moment += 0.01 * (gradient * gradient - second_moment)
            values -= learning_rate * first_moment / (self._xp.sqrt(second_moment) + 1e-8)
