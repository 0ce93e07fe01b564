"""A catalog's classes at one version, as the integer weights that score stored items."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import xxhash

from zerobit.model.acceptance import AcceptancePolicy, compute_acceptance_scores
from zerobit.model.calibration import sigmoid
from zerobit.model.classes import Classes
from zerobit.model.quantized_scorer import ClassWeights, QuantizedScorer
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.index.predictions import softmax_kernels
from zerobit_service.index.segments.rows import hash_class_name

DOMINANT_BACKGROUND_LOGIT = 256.0  # in bits; so high that the real classes add nothing to the softmax denominator
NO_CLASS_INDEX = -2  # equals no row's `argmax`, which is -1 for a row without a prediction


def select_class_weights(weights: ClassWeights, class_indices: np.ndarray | list[int]) -> ClassWeights:
    offsets = weights.component_offsets
    if len(offsets) > len(weights.gains):  # one component per class; this is the common case, and is faster
        return ClassWeights._make(
            [*(array[class_indices] for array in weights[:-1]), offsets[: len(class_indices) + 1]]
        )
    starts, counts = offsets[:-1][class_indices], np.diff(offsets)[class_indices]
    new_offsets = np.r_[0, np.cumsum(counts)]
    rows = np.arange(new_offsets[-1]) + np.repeat(starts - new_offsets[:-1], counts)
    return ClassWeights._make([*(array[rows] for array in weights[:-1]), new_offsets])


def concatenate_class_weights(first: ClassWeights, second: ClassWeights) -> ClassWeights:
    second = second._replace(component_offsets=second.component_offsets[1:] + len(first.gains))
    return ClassWeights(*map(np.concatenate, zip(first, second, strict=True)))


class TargetClass(NamedTuple):
    """The class that a search ranks items by."""

    class_index: int  # of the registered class, or of the class that a draft replaces, or NO_CLASS_INDEX
    draft_weights: ClassWeights | None  # None for a registered class
    ignore_other_classes: bool = False  # no class competes with it, and confirmed items are ranked like the others


class ClassSetDiff(NamedTuple):
    """The difference between two sets of classes. A class whose weights changed is both removed and added."""

    index_mapping: np.ndarray  # int32 (old classes,): the new index, or -1
    removed_indices: np.ndarray  # into the old classes
    added_indices: np.ndarray  # into the new classes


@dataclass(frozen=True, eq=False)
class ClassPredictor:
    """An immutable set of classes, with the values derived from it."""

    scorer: QuantizedScorer
    classes: Classes
    version: int  # increases with each change of the classes
    policy: AcceptancePolicy | None = None  # certified for these classes; it is outside `digest`
    generations: np.ndarray | None = None  # int64 (classes,), only in a multi-label catalog; see `LabelSet`

    def replace_policy(self, policy: AcceptancePolicy | None) -> ClassPredictor:
        """Return a copy that shares the cached values."""
        predictor = copy.copy(self)
        object.__setattr__(predictor, "policy", policy)
        return predictor

    @cached_property
    def weights(self) -> ClassWeights:
        return self.scorer.compute_class_weights(self.classes)

    @cached_property
    def no_class_weights(self) -> ClassWeights | None:
        return self.scorer.compute_class_weights(self.classes.no_class) if self.classes.no_class else None

    @cached_property
    def class_indices(self) -> dict[str, int]:
        return dict(zip(self.classes.names, range(len(self.classes)), strict=True))

    @cached_property
    def class_hashes(self) -> frozenset[int]:
        return frozenset(map(hash_class_name, (*self.classes.names, NO_CLASS_NAME)))

    @cached_property
    def digest(self) -> bytes:
        """A hash that is equal for two predictors that make the same predictions."""
        arrays = (
            *self.weights,
            *(self.no_class_weights or ()),
            self.classes.zero_shot_fraction,
            self.classes.novelty_bias,
            *(() if self.generations is None else (self.generations,)),
        )
        return xxhash.xxh3_128_digest(
            b"".join([*(array.tobytes() for array in arrays), "\0".join(self.classes.names).encode()])
        )

    @cached_property
    def background_logit(self) -> float:
        """The scorer's background logit in bits, or `NO_LOGIT` if it has none.

        Multi-label classes do not compete, so a search's log-odds are then their logits less a dominant constant.
        """
        if self.scorer.multi_label:
            return DOMINANT_BACKGROUND_LOGIT
        return max(self.scorer.get_background_logit(self.classes) / math.log(2), softmax_kernels.NO_LOGIT)

    def has_same_background(self, other: ClassPredictor) -> bool:
        return (
            self.background_logit == other.background_logit
            and self.classes.logit_scale == other.classes.logit_scale
            and np.array_equal(
                np.asarray(self.classes.no_class_components), np.asarray(other.classes.no_class_components)
            )
        )

    def resolve_target_class(self, name: str | None, draft: Classes | None) -> TargetClass:
        """Return the class `name`, or the single unsaved class `draft`, which replaces any class of that name."""
        draft_weights = (
            None
            if draft is None
            else self.scorer.compute_class_weights(replace(draft, logit_scale=self.classes.logit_scale))
        )
        return TargetClass(self.class_indices.get(name or "", NO_CLASS_INDEX), draft_weights)

    def compute_diff(self, old_predictor: ClassPredictor) -> ClassSetDiff:
        index_mapping = np.array([self.class_indices.get(name, -1) for name in old_predictor.classes.names], np.int32)
        old_counts, new_counts = (np.diff(predictor.weights.component_offsets) for predictor in (old_predictor, self))
        index_mapping[np.append(new_counts, 0)[index_mapping] != old_counts] = -1
        common_indices = np.flatnonzero(index_mapping >= 0)
        old_weights = select_class_weights(old_predictor.weights, common_indices)
        new_weights = select_class_weights(self.weights, index_mapping[common_indices])
        is_component_changed = (
            (old_weights.weights != new_weights.weights).any(axis=1)
            | (old_weights.gains != new_weights.gains)
            | (old_weights.biases != new_weights.biases).any(axis=1)
        )
        is_changed = np.logical_or.reduceat(is_component_changed, new_weights.component_offsets[:-1])
        index_mapping[common_indices[is_changed]] = -1
        is_added = np.ones(len(self.classes), bool)
        is_added[index_mapping[index_mapping >= 0]] = False
        return ClassSetDiff(index_mapping, np.flatnonzero(index_mapping < 0), np.flatnonzero(is_added))

    def compute_probability_and_novelty(
        self,
        argmax: np.ndarray,
        max_logit: np.ndarray,
        sum_exp: np.ndarray,
        code_only: np.ndarray,
        no_class_logits: np.ndarray | None,
    ) -> np.ndarray:
        """Return float64 `(2, rows)` probabilities and novelties, from a `SoftmaxState` and bool `(rows,)` `code_only`.

        `no_class_logits` is from `LogitInputs.compute_no_class_logits`. This matches `Model.compute_probabilities`.
        The values are rounded to four decimals, so that filters compare the values that responses contain.
        """
        values = np.empty((2, len(argmax)))
        logits = max_logit / softmax_kernels.BITS_PER_NAT
        if self.scorer.multi_label:
            is_readable = no_class_logits is None or no_class_logits < DOMINANT_BACKGROUND_LOGIT
            probabilities = sigmoid(logits.astype(float)) * is_readable
            return np.round([probabilities, 1 - probabilities], 4)
        values[0] = probabilities = softmax_kernels.compute_max_probabilities(max_logit, sum_exp)
        calibration, code_calibration = self.scorer.calibrations
        values[1] = calibration.compute_novelty(logits, probabilities, argmax, self.classes)
        if code_only.any():
            code_novelty = code_calibration.compute_novelty(logits, probabilities, argmax, self.classes)
            values[1, code_only] = code_novelty[code_only]
        if no_class_logits is not None:
            no_class_probabilities = sigmoid(
                no_class_logits / softmax_kernels.BITS_PER_NAT - logits + np.log(probabilities)
            )
            values[0] *= 1 - no_class_probabilities
            values[1] = np.maximum(values[1], no_class_probabilities)
        return values.round(4)

    def compute_acceptance_scores(
        self, values: np.ndarray, code_only: np.ndarray, has_rejected: np.ndarray | None
    ) -> np.ndarray:
        """Return `(rows,)` scores from the result of `compute_probability_and_novelty`, and bool `(rows,)` flags.

        The score is -1 for a prediction from a code alone, or one that a rejection has changed: no audit covers those.
        """
        is_excluded = code_only if has_rejected is None else code_only | has_rejected
        return np.where(is_excluded, -1, compute_acceptance_scores(values[0], values[1], self.classes))
