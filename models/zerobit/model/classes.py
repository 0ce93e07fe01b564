"""The candidate classes that `Model.classify` takes, and the predictions that it returns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from zerobit.errors import InvalidInput

_OPTIONAL_FIELD_DEFAULTS = {
    "examples": 0,
    "described": True,
    "adapted_fraction": np.float32(0),
    "bias": np.float32(0),
    "novelty_bias": np.float32(0),
}
_PER_CLASS_FIELDS = "prototypes", "seen", *_OPTIONAL_FIELD_DEFAULTS, "components"


def make_component_column(components: Iterable[np.ndarray | None]) -> np.ndarray:
    """Build `Classes.components` from each class's `(components, width + 1)` array or None."""
    return np.fromiter(components, object)


@dataclass(frozen=True, eq=False)
class Classes:
    """An immutable set of named prototypes in one model's embedding space.

    Get one from `Model.builtin_classes` or `Model.add_class`, or construct it from these fields:

    - `names`: one name for each class.
    - `prototypes`: float32 `(classes, width)`.
    - `seen`: bool `(classes,)`, true for the classes that the model was trained on. The calibration penalises them.
    - `examples`: int `(classes,)`, the number of examples that each prototype was built from. The default is 0.
    - `described`: bool `(classes,)`, false for a class built from examples alone. The default is true.
    - `adapted_fraction`: float32 `(classes,)` from 0 to 1, how much of each prototype was learnt from a collection.
      The default is 0.
    - `bias`: float32 `(classes,)`, added to the scores. Confirmed and rejected items set it. The default is 0.
    - `novelty_bias`: float32 `(classes,)`, subtracted from the novelty log-odds of the class's items. The default is 0.
    - `components`: object `(classes,)`, which fitting to labels sets. An element is None, or float32
      `(components, width + 1)`: affine functions of the embedding that are each added to the class's score. The class's
      probability is the sum of its components'. The default is None.
    - `no_class_components`: the same for items that belong to no class, or None. They compete with every class.
    - `logit_scale`: multiplies the model's inverse temperature for all classes. Fitting sets it. The default is 1.
    """

    names: tuple[str, ...]
    prototypes: np.ndarray
    seen: np.ndarray
    examples: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    described: np.ndarray = field(default_factory=lambda: np.ones(0, bool))
    adapted_fraction: np.ndarray = field(default_factory=lambda: np.zeros(0))
    bias: np.ndarray = field(default_factory=lambda: np.zeros(0))
    novelty_bias: np.ndarray = field(default_factory=lambda: np.zeros(0))
    components: np.ndarray = field(default_factory=lambda: np.empty(0, object))
    no_class_components: np.ndarray | None = None
    logit_scale: float = 1.0

    def __post_init__(self) -> None:
        # A field that holds only its default is resized, so that `dataclasses.replace` can change the class count.
        for name, default in _OPTIONAL_FIELD_DEFAULTS.items():
            column = np.asarray(getattr(self, name), type(default))
            if len(column) != len(self):
                if (column != default).any():
                    raise InvalidInput(f"Expected {name} for each of {len(self)} classes, got {len(column)} values.")
                column = np.full(len(self), default)
            object.__setattr__(self, name, column)
        if len(self.components) != len(self):
            if any(components is not None for components in self.components):
                raise InvalidInput(f"Expected components for each of {len(self)} classes, got {len(self.components)}.")
            object.__setattr__(self, "components", np.full(len(self), None))

    @classmethod
    def from_prototypes(cls, prototypes: np.ndarray) -> Classes:
        """Build unseen classes with empty names from `prototypes`, float32 `(classes, width)`."""
        return cls(("",) * len(prototypes), prototypes, np.zeros(len(prototypes), bool))

    def __len__(self) -> int:
        return len(self.names)

    @cached_property
    def squared_norms(self) -> np.ndarray:
        """`(classes,)`: the squared L2 norm of each prototype."""
        return np.einsum("ij,ij->i", self.prototypes, self.prototypes)

    @cached_property
    def few_shot_indices(self) -> np.ndarray:
        """The indices of the unseen classes that have examples."""
        return np.flatnonzero((self.examples > 0) & ~np.asarray(self.seen, bool))

    @cached_property
    def zero_shot_fraction(self) -> np.ndarray:
        """float32 `(classes,)`: 1 for a description alone and 0 for a seen class. Examples and adaptation reduce it."""
        return np.where(self.seen, 0, (1 - self.adapted_fraction) / (1 + self.examples)).astype(np.float32)

    @property
    def has_components(self) -> np.ndarray:
        """bool `(classes,)`."""
        return np.array([components is not None for components in self.components.tolist()], bool)

    @cached_property
    def stacked_components(self) -> tuple[np.ndarray, np.ndarray] | None:
        """All `(components, width + 1)` functions, and `(classes + 1,)` offsets into them; None if no class has any.

        A class without components has one function that is zero.
        """
        if not self.has_components.any():
            return None
        zero_function = np.zeros((1, self.prototypes.shape[1] + 1), np.float32)
        arrays = [zero_function if components is None else components for components in self.components]
        return np.concatenate(arrays), np.cumsum([0, *map(len, arrays)])

    @cached_property
    def no_class(self) -> Classes | None:
        """`no_class_components` as a single class with a zero prototype, or None."""
        if self.no_class_components is None:
            return None
        zero_class = Classes.from_prototypes(np.zeros((1, self.prototypes.shape[1]), np.float32))
        return replace(
            zero_class, components=make_component_column([self.no_class_components]), logit_scale=self.logit_scale
        )

    def list_labels(self, logits: np.ndarray) -> list[list[str]]:
        """Return each row's class names with positive multi-label `(rows, classes)` `logits`, the highest first."""
        rows, indices = np.nonzero(logits > 0)
        order = np.lexsort((-logits[rows, indices], rows))
        labels: list[list[str]] = [[] for _ in range(len(logits))]
        for row, index in zip(rows[order].tolist(), indices[order].tolist(), strict=True):
            labels[row].append(self.names[index])
        return labels

    def overwrite(self, indices: Sequence[int] | np.ndarray, source: Classes) -> None:
        """Copy the arrays of `source` to `indices`, in place. Use it only on a new instance that is not yet shared."""
        for name in _PER_CLASS_FIELDS:
            getattr(self, name)[list(indices)] = getattr(source, name)

    def select(self, indices: Sequence[int] | np.ndarray) -> Classes:
        """Return a subset. `indices` is a sequence of class indices, or a bool `(classes,)` mask."""
        selected = np.arange(len(self))[indices] if len(indices) else np.arange(0)
        columns = {name: getattr(self, name)[selected] for name in _PER_CLASS_FIELDS}
        return replace(self, names=tuple(self.names[index] for index in selected), **columns)


@dataclass(frozen=True, eq=False)
class PackedClasses:
    """`Classes` as the plain arrays of a model file, without `names` and `seen`, which the model has."""

    prototypes: np.ndarray
    examples: np.ndarray
    described: np.ndarray
    adapted_fraction: np.ndarray
    bias: np.ndarray
    novelty_bias: np.ndarray
    components: np.ndarray  # (components of all classes, width + 1)
    component_counts: np.ndarray  # (classes,)
    no_class_components: np.ndarray | None
    logit_scale: float

    @classmethod
    def from_classes(cls, classes: Classes) -> PackedClasses:
        empty = np.empty((0, classes.prototypes.shape[1] + 1), np.float32)
        arrays = [empty if components is None else components for components in classes.components]
        return cls(
            prototypes=classes.prototypes,
            **{name: getattr(classes, name) for name in _OPTIONAL_FIELD_DEFAULTS},
            components=np.concatenate([empty, *arrays]),
            component_counts=np.array([len(array) for array in arrays], np.int64),
            no_class_components=classes.no_class_components,
            logit_scale=classes.logit_scale,
        )

    def to_classes(self, names: tuple[str, ...], seen: np.ndarray) -> Classes:
        arrays = np.split(self.components, np.cumsum(self.component_counts))[:-1]
        return Classes(
            names,
            self.prototypes.copy(),
            seen,
            **{name: getattr(self, name).copy() for name in _OPTIONAL_FIELD_DEFAULTS},
            components=make_component_column(array if len(array) else None for array in arrays),
            no_class_components=self.no_class_components,
            logit_scale=self.logit_scale,
        )


@dataclass(frozen=True, eq=False)
class TopKPredictions:
    """The result of `Model.classify`.

    - `indices`: int `(rows, k)` indices into the `Classes` that were passed, most probable first.
    - `probabilities`: float32 `(rows, k)`, in the same order.
    - `novelty`: float32 `(rows,)` from 0 to 1. A high value means that the row resembles none of the classes.
    """

    indices: np.ndarray
    probabilities: np.ndarray
    novelty: np.ndarray
