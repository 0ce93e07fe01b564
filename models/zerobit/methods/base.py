"""The interface of a zero-shot method: a fitting function and its hyperparameters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.methods.training_set import TrainingSet
from zerobit.model.space import EmbeddingSpace

MethodSettings = Mapping[str, Any]


@dataclass(frozen=True)
class FitContext:
    """The seed and progress callback of one fit."""

    seed: int = 0
    report_progress: Callable[[float], None] = field(default=lambda fraction: None)

    def make_rng(self) -> np.random.Generator:
        """A new generator, in the same state on every call."""
        return np.random.default_rng(self.seed)


@dataclass(frozen=True)
class Hyperparameter:
    default: float  # its type, int or float, is the hyperparameter's type
    grid: tuple[float, ...] = ()  # the ascending values that validation may choose from, including `default`
    minimum: float = 0
    has_baseline_endpoint: bool = False  # `grid[-1]` gives the untrained baseline, which a model must not fall below

    def parse_value(self, name: str, value: Any) -> float:
        """Validate a user's `value` for the setting `name`, and convert it to the type of `default`."""
        value_type = type(self.default)
        try:
            number = float(value)
        except TypeError, ValueError:
            number = np.nan
        if not self.minimum <= number < np.inf or value_type(number) != number:
            expected = "a whole number" if isinstance(self.default, int) else "a number"
            raise InvalidInput(f"Expected {expected} of at least {self.minimum} for the setting {name}, got {value!r}.")
        return value_type(number)


SearchSpace = Mapping[str, Hyperparameter]


@dataclass(frozen=True)
class Method:
    fit: Callable[[TrainingSet, MethodSettings, FitContext], EmbeddingSpace]
    search_space: SearchSpace
    fold_count: int = 5  # validation folds; slow methods use fewer
    # Adapts the defaults and grids to the training data.
    adjust_search_space: Callable[[SearchSpace, TrainingSet], SearchSpace] = lambda search_space, _: search_space
    supports_any_supervision: bool = False  # it fits with attributes, text embeddings, both or neither
