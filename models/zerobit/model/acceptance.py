"""Decides which predictions a certified threshold accepts. `evaluation.certification` finds the threshold."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from zerobit.model.classes import Classes

if TYPE_CHECKING:
    from zerobit.model.model import Model


@dataclass(frozen=True)
class AcceptancePolicy:
    """A required precision, and the threshold that an audit certified for one set of classes.

    - `precision`: the required share of accepted predictions that are right, from 0 to 1.
    - `threshold`: the lowest accepted value of `compute_acceptance_scores`. None accepts nothing.
    - `sample_size`: the number of audited items that the threshold was certified on.
    """

    precision: float
    threshold: float | None
    sample_size: int

    def accept_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return bool `(rows,)` for `(rows,)` acceptance scores. A score of 0 is never accepted."""
        return (scores > 0) & (scores >= (np.inf if self.threshold is None else self.threshold))


def compute_acceptance_scores(probabilities: np.ndarray, novelty: np.ndarray, classes: Classes) -> np.ndarray:
    """Return `(rows,)` scores from 0 to 1, from the `(rows,)` probability of the top class and `(rows,)` novelty.

    A probability already allows for items of no class if `classes` were fitted to some. Otherwise novelty stands in.
    The formula affects only how much is accepted: the threshold is certified for whatever it yields.
    """
    probabilities, novelty = (values.astype(float).round(4) for values in (probabilities, novelty))  # as in responses
    return probabilities if classes.no_class else probabilities * np.sqrt(1 - novelty)


def predict_accepted_classes(
    model: Model, classes: Classes, policy: AcceptancePolicy, quantized: np.ndarray
) -> np.ndarray:
    """Return the `(rows,)` index of each row's accepted class, or -1.

    An audit scores stored items, so the decision is made on int8 `(rows, compact_size)` `quantized` embeddings.
    """
    top = model.classify(model.scorer.reconstruct_embeddings(quantized), classes, k=1)
    scores = compute_acceptance_scores(top.probabilities[:, 0], top.novelty, classes)
    return np.where(policy.accept_scores(scores), top.indices[:, 0], -1)
