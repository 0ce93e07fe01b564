"""Tensors, networks and the optimiser of the torch methods. This module imports torch, so they import it lazily."""

from collections.abc import Iterable

import numpy as np
import torch

from zerobit.common.devices import resolve_device
from zerobit.methods.base import FitContext
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import (
    Affine,
    L2Normalization,
    Network,
    NetworkStep,
    Relu,
    SignedPower,
    make_affine,
    make_network,
)

MAX_TRAINING_ROWS = 100_000  # bounds memory; the training schedules are too short to revisit this many rows often


class TrainingTensors:
    """Standardised training data on the device, and the network steps that standardise new data in the same way."""

    def __init__(self, training_set: TrainingSet, context: FitContext) -> None:
        self.device = resolve_device()
        self.rng = context.make_rng()
        sample = training_set.sample_rows(MAX_TRAINING_ROWS, self.rng)
        features = sample.read_features()
        # Standardised, so that one learning rate suits every feature extractor.
        self.feature_scaler = _fit_scaler(features)
        power_transform = make_network(SignedPower(0.5), L2Normalization())
        self.attribute_transform_steps = (*power_transform.steps, _fit_scaler(power_transform(sample.attributes)))
        self.features = self.to_tensor(self.feature_scaler(features))
        self.attributes = self.to_tensor(make_network(*self.attribute_transform_steps)(sample.attributes))
        self.class_means = self.to_tensor(self.feature_scaler(sample.class_means))
        self.labels = torch.as_tensor(sample.labels, device=self.device)
        self._class_counts = sample.class_counts
        self._rows_by_class = np.argsort(sample.labels, kind="stable")
        self._class_starts = np.cumsum(sample.class_counts) - sample.class_counts  # indices into `_rows_by_class`

    def to_tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)

    def sample_balanced_rows(self, count: int, view_count: int = 1) -> torch.Tensor:
        """`(view_count, count)` random row indices. Each column is from one class, and classes are drawn uniformly."""
        class_indices = self.rng.integers(len(self._class_counts), size=count)
        ranks = self.rng.integers(self._class_counts[class_indices], size=(view_count, count))
        return torch.as_tensor(self._rows_by_class[self._class_starts[class_indices] + ranks], device=self.device)


class Perceptron:
    """Two fully connected layers with a ReLU between them."""

    def __init__(
        self, tensors: TrainingTensors, hidden_weight: np.ndarray, output_weight: np.ndarray, relu_shift: float = 0.0
    ) -> None:
        """The weights are `(inputs, hidden)` and `(hidden, outputs)`.

        The initial biases add `relu_shift` before the ReLU and subtract it afterwards.
        """
        hidden_bias = np.full(len(output_weight), relu_shift)
        output_bias = -relu_shift * output_weight.sum(axis=0)
        arrays = (hidden_weight, hidden_bias, output_weight, output_bias)
        self.parameters = [tensors.to_tensor(array).requires_grad_() for array in arrays]

    @classmethod
    def from_random_weights(
        cls, tensors: TrainingTensors, input_width: int, hidden_width: int, output_width: int
    ) -> Perceptron:
        """With a Gaussian hidden layer and a zero output layer."""
        hidden_weight = tensors.rng.standard_normal((input_width, hidden_width)) / hidden_width**0.5
        return cls(tensors, hidden_weight, np.zeros((hidden_width, output_width)))

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        hidden_weight, hidden_bias, output_weight, output_bias = self.parameters
        return torch.addmm(output_bias, torch.addmm(hidden_bias, rows, hidden_weight).relu(), output_weight)

    def make_parameter_groups(self, learning_rate: float, weight_decay: float) -> list[dict]:
        """Optimiser parameter groups. `weight_decay` applies to the weights, and not to the biases."""
        weights, biases = self.parameters[::2], self.parameters[1::2]
        return [
            {"params": weights, "lr": learning_rate, "weight_decay": weight_decay},
            {"params": biases, "lr": learning_rate},
        ]

    def to_network(self, *preprocessing_steps: NetworkStep) -> Network:
        arrays = (parameter.detach().cpu().numpy() for parameter in self.parameters)
        hidden_weight, hidden_bias, output_weight, output_bias = arrays
        hidden_layer, output_layer = make_affine(hidden_weight, hidden_bias), make_affine(output_weight, output_bias)
        return make_network(*preprocessing_steps, hidden_layer, Relu(), output_layer)


class LinearDecayAdam:
    """Adam, with a learning rate that decays linearly to zero over `step_count` steps."""

    def __init__(self, parameter_groups: Iterable[dict], step_count: int) -> None:
        self.optimizer = torch.optim.Adam(parameter_groups, fused=True, eps=1e-7)
        self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: 1 - step / step_count)

    def step(self, loss: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.scheduler.step()


def compute_squared_distances(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """`(first rows, second rows)` squared Euclidean distances."""
    return (first.square().sum(1, keepdim=True) + second.square().sum(1) - 2 * first @ second.T).clamp(min=0)


def _fit_scaler(rows: np.ndarray) -> Affine:
    """The step that centres `rows` and scales them to a mean squared norm of 1."""
    rms_norm = max(float(rows.var(axis=0).sum()), 1e-12) ** 0.5
    return make_affine(np.full(rows.shape[1], 1 / rms_norm), center=rows.mean(axis=0))
