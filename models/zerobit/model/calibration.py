"""Converts class scores to calibrated probabilities and a novelty score."""

from dataclasses import dataclass, replace

import numpy as np

from zerobit.model.classes import Classes

# `(constant, slope)`: a class built from n examples scores `constant + slope / n` below a seen class, and its penalty
# is reduced by that amount.
ExampleBonus = tuple[float, float]
# The fraction of correctly classified items whose novelty exceeds 0.5. A documented operating point; not tuned.
NOVELTY_FALSE_POSITIVE_RATE = 0.1


def softmax(logits: np.ndarray) -> np.ndarray:
    """The softmax of each row of `(rows, classes)` logits."""
    weights = np.exp(np.maximum(logits - logits.max(axis=1, keepdims=True), -60))  # denormal floats are slow
    weights /= weights.sum(axis=1, keepdims=True)
    return weights


def sum_component_logits(logits: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Reduce `(rows, components)` logits to `(rows, classes)` by log-sum-exp. `offsets` is `(classes + 1,)`."""
    return logits if len(offsets) > logits.shape[1] else np.logaddexp.reduceat(logits, offsets[:-1], axis=1)


def sigmoid(values: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(values / 2)) / 2


@dataclass(frozen=True)
class Calibration:
    """Temperature scaling with per-class penalties. Fitted on held-out seen classes, which simulate unseen ones."""

    inverse_temperature: float = 1.0
    seen_penalty: float = 0.0  # subtracted from seen classes' scores, to correct the bias toward them
    # The logistic regression in `compute_novelty`: its intercept, and the weights of the logit and the log-probability.
    novelty_weights: tuple[float, ...] = (0.0, 0.0, 0.0)
    example_bonus: ExampleBonus = (0.0, 0.0)  # for a class built from examples alone
    described_example_bonus: ExampleBonus = (0.0, 0.0)  # for a class built from a description and examples
    novelty_offset: float = 0.0  # subtracted from the novelty log-odds, because items fit a description less closely
    # Only in a multi-label model: subtracted from every score, so that a logit is the log-odds that its class applies.
    label_threshold: float | None = None

    def replace_inverse_temperature(self, inverse_temperature: float) -> Calibration:
        """A copy whose novelty weights are rescaled so that novelty scores stay approximately the same."""
        intercept, logit_weight, log_probability_weight = self.novelty_weights
        logit_weight = logit_weight * self.inverse_temperature / inverse_temperature
        return replace(
            self,
            inverse_temperature=inverse_temperature,
            novelty_weights=(intercept, logit_weight, log_probability_weight),
        )

    def compute_penalties(self, classes: Classes) -> np.ndarray:
        """float32 `(classes,)`, subtracted from the scores. Each penalty is independent of the other classes."""
        penalties = np.float32(self.seen_penalty) * classes.seen
        few_shot = classes.few_shot_indices
        if len(few_shot):
            bonuses = np.where(classes.described[few_shot, None], self.described_example_bonus, self.example_bonus)
            constants, slopes = bonuses.T
            penalties[few_shot] = self.seen_penalty - constants - slopes / classes.examples[few_shot]
        # A class's penalty approaches that of a seen class as its prototype is adapted to items.
        penalties = penalties + classes.adapted_fraction * (np.float32(self.seen_penalty) - penalties) - classes.bias
        return penalties if self.label_threshold is None else penalties + np.float32(self.label_threshold)

    def compute_logits(self, scores: np.ndarray, classes: Classes) -> np.ndarray:
        """`(rows, classes)` logits from scores of the same shape."""
        return classes.logit_scale * self.inverse_temperature * (scores - self.compute_penalties(classes))

    def compute_novelty(
        self, top_logits: np.ndarray, top_probabilities: np.ndarray, top_indices: np.ndarray, classes: Classes
    ) -> np.ndarray:
        """`(rows,)` in [0, 1], from the `(rows,)` logit, probability and index of each row's top class."""
        intercept, logit_weight, log_probability_weight = self.novelty_weights
        logit_weight /= classes.logit_scale
        offsets = self.novelty_offset * classes.zero_shot_fraction[top_indices] + classes.novelty_bias[top_indices]
        return sigmoid(
            intercept + logit_weight * top_logits + log_probability_weight * np.log(top_probabilities) - offsets
        )
