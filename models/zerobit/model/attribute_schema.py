"""Parses and validates class descriptions, and imputes their unknown attributes."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np

from zerobit.common.arrays import as_array, as_features, as_list
from zerobit.errors import InvalidInput
from zerobit.model.networks import l2_normalize

AttributeValues = Sequence[float | None] | np.ndarray | Mapping[str, bool | float | None]


@dataclass(frozen=True)
class AttributeConfig:
    """How descriptions are scaled and imputed. These are heuristics; validation does not tune them."""

    # With this fraction of the values known, their direction alone identifies the most similar seen class.
    nearly_complete_fraction: float = 0.75
    min_known_values: int = 5  # fewer values carry their information mostly in their scale, so it cannot be inferred
    # The observation noise of a known value during imputation, in units of the attribute's variance. It is high
    # because users specify distinctive attributes: the omitted ones are nearer the mean than correlation predicts.
    observation_noise_variance: float = 12.0
    max_imputation_count: int = 128  # imputations averaged for one partial description; bounds the time
    # A column whose peak is this many times that of the median column, or of a binary one, has a different unit.
    mixed_units_ratio: float = 8


ATTRIBUTES = AttributeConfig()


def make_default_attribute_names(count: int) -> tuple[str, ...]:
    return tuple(f"attribute_{column}" for column in range(count))


@dataclass(frozen=True, eq=False)
class AttributeSchema:
    """The attribute names, and the seen classes' attribute matrix, which defines their ranges and covariance."""

    names: tuple[str, ...]
    seen_attributes: np.ndarray  # (seen classes, attributes) in the training data's units, without NaN
    column_scales: np.ndarray  # (attributes,) divisors, so that a column in large units does not dominate the norm

    @classmethod
    def fit(cls, names: tuple[str, ...], seen_attributes: np.ndarray, has_common_unit: bool = False) -> AttributeSchema:
        """From `(seen classes, attributes)` values. Replaces NaN by the column mean, and detects mixed units."""
        is_known = ~np.isnan(seen_attributes)
        means = np.where(is_known, seen_attributes, 0).sum(axis=0) / np.maximum(is_known.sum(axis=0), 1)
        matrix = np.where(is_known, seen_attributes, means).astype(np.float32)
        if has_common_unit or not names:
            return cls(names, matrix, np.ones(len(names), np.float32))
        peaks = np.abs(matrix).max(axis=0)
        is_binary = (peaks == 1) & (np.isin(seen_attributes, (0, 1)) | ~is_known).all(axis=0)
        # Columns in one unit are not rescaled, because a column of small values then does carry less information.
        has_mixed_units = peaks.any() and peaks.max() > ATTRIBUTES.mixed_units_ratio * min(
            [np.median(peaks[peaks > 0]), *peaks[is_binary]]
        )
        column_scales = np.where(peaks > 0, peaks, peaks.max()) if has_mixed_units else np.ones_like(peaks)
        return cls(names, matrix, column_scales)

    @cached_property
    def has_custom_names(self) -> bool:
        return self.names != make_default_attribute_names(len(self.names))

    def parse_description(self, attributes: AttributeValues, base: np.ndarray | None = None) -> np.ndarray:
        """float32 `(attributes,)` in the training data's units, NaN where unknown. See `Model.describe`."""
        values = self._to_list_or_dict(attributes)
        if isinstance(values, dict):
            description = self._parse_named_values(values, base)
        else:
            description = self._parse_list(values)
            if self._can_infer_scale(description):
                description = self._rescale_description(description)
        if np.isnan(description).all():
            raise InvalidInput("The description has no known attribute value. Give at least one.")
        if (description == 0).all():
            raise InvalidInput("Every attribute in the description is zero. Give at least one nonzero value.")
        return description

    def check_attributes(self, attributes: AttributeValues) -> list[float | None] | dict[str, bool | float | None]:
        """Validate `attributes`, and return a list or dictionary that keeps its meaning in a JSON round trip."""
        values = self._to_list_or_dict(attributes)
        if isinstance(values, dict):
            self._parse_named_values(values, None)
            return values
        numbers = self._parse_list(values)
        if not self._can_infer_scale(numbers):
            raise InvalidInput(
                f"The list gives {np.count_nonzero(~np.isnan(numbers))} of {len(numbers)} attributes, too few to tell "
                f"its scale. Give at least {self._min_known_count}, or name them, as in {{{self.names[0]!r}: 0.8}}."
            )
        return [None if np.isnan(number) else value for number, value in zip(numbers, values, strict=True)]

    def to_matrix(self, attributes: Any) -> np.ndarray:
        """float32 `(classes, attributes)` from one description or a table of them, in the column order of `names`."""
        array = attributes if isinstance(attributes, np.ndarray) else as_array(attributes)
        matrix = np.atleast_2d(np.ma.filled(np.ma.asarray(array, np.float32), np.nan))
        if matrix.shape[1:] != (len(self.names),) or np.isinf(matrix).any():
            raise InvalidInput(
                f"Expected {len(self.names)} finite attribute values per class, got shape {matrix.shape}."
            )
        labels = self._read_pandas_labels(attributes)
        if labels is None:
            return matrix
        return matrix[:, np.argsort([self._index_by_name[name] for name in labels])]

    def to_fractions(self, description: np.ndarray) -> np.ndarray:
        """float32 `(attributes,)`: each value as a fraction of its attribute's range, clipped to [0, 1]."""
        minimum, span = self._value_ranges
        return np.clip((description - minimum) / span, 0, 1).astype(np.float32)

    def impute_attributes(self, descriptions: np.ndarray) -> np.ndarray:
        """Unit-length `(classes, attributes)`, with each NaN replaced by its conditional expectation."""
        imputed = descriptions.astype(np.float32)
        for row in np.flatnonzero(np.isnan(descriptions).any(axis=1)):
            means = self._standardization[0]
            imputed[row] = self._condition_on_known_values(imputed[row], means[None])[0]
        return l2_normalize(imputed / self.column_scales)

    def sample_imputations(self, description: np.ndarray) -> np.ndarray:
        """Unit-length `(samples, attributes)` imputations of one description, each starting from a seen class."""
        stride = math.ceil(len(self.seen_attributes) / ATTRIBUTES.max_imputation_count)
        imputations = self._condition_on_known_values(description, self.seen_attributes[::stride])
        return l2_normalize(imputations / self.column_scales)

    @cached_property
    def _index_by_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    @cached_property
    def _value_ranges(self) -> tuple[np.ndarray, np.ndarray]:
        """Each attribute's minimum and span among the seen classes."""
        if not self.names:
            return self.column_scales, self.column_scales
        minimum, maximum = self.seen_attributes.min(axis=0), self.seen_attributes.max(axis=0)
        is_constant = minimum == maximum  # a constant attribute ranges between zero and its value
        minimum = np.where(is_constant, np.minimum(minimum, 0), minimum)
        maximum = np.where(is_constant, np.maximum(maximum, 0), maximum)
        return minimum, np.where(maximum > minimum, maximum - minimum, np.abs(self.seen_attributes).max())

    @cached_property
    def _standardization(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The column means, the standard deviations (infinite for a constant column) and the z-scores."""
        matrix = self.seen_attributes.astype(np.float64)
        means, deviations = matrix.mean(axis=0), matrix.std(axis=0)
        deviations = np.where(deviations > 0, deviations, np.inf)
        return means, deviations, (matrix - means) / deviations

    @cached_property
    def _scaled_attributes_and_norms(self) -> tuple[np.ndarray, np.ndarray]:
        matrix = self.seen_attributes / self.column_scales.astype(np.float64)
        return matrix, np.linalg.norm(matrix, axis=1)

    @property
    def _min_known_count(self) -> int:
        return min(ATTRIBUTES.min_known_values, math.ceil(ATTRIBUTES.nearly_complete_fraction * len(self.names)))

    def _condition_on_known_values(self, description: np.ndarray, priors: np.ndarray) -> np.ndarray:
        """`(priors, attributes)`: the known values, and for the others a Gaussian's conditional mean.

        The Gaussian has a row of `priors` as its mean, and the seen classes' covariance. Conditioning it on noisy
        observations is a ridge regression onto those classes, which is solved in the smaller of its two forms.
        """
        means, deviations, z_scores = self._standardization
        values = self._rescale_description(description) if _is_nearly_complete(description) else description
        is_known = ~np.isnan(values)
        design = z_scores[:, is_known]  # (seen classes, known attributes)
        residuals = ((values - priors) / deviations)[:, is_known]
        ridge = ATTRIBUTES.observation_noise_variance * len(design)
        if is_known.sum() <= len(design):
            weights = design @ np.linalg.solve(design.T @ design + ridge * np.eye(is_known.sum()), residuals.T)
        else:
            weights = np.linalg.solve(design @ design.T + ridge * np.eye(len(design)), design @ residuals.T)
        minimum, span = self._value_ranges
        imputed = np.clip(priors + weights.T @ (self.seen_attributes - means), minimum, minimum + span)
        return np.where(is_known, values, imputed).astype(np.float32)

    def _read_pandas_labels(self, attributes: Any) -> list[str] | None:
        """The index of a Series or the column names of a DataFrame; None if `attributes` is read positionally."""
        index = getattr(attributes, "columns", getattr(attributes, "index", None))
        if index is None or callable(index):  # a list's `index` is a method
            return None
        raw_labels, labels = list(index), list(map(str, index))
        is_positional = all(isinstance(label, Integral) for label in raw_labels) and raw_labels == sorted(raw_labels)
        if is_positional and set(labels) != set(self.names):
            return None
        if len(set(map(self._get_attribute_index, labels))) < len(labels):
            raise InvalidInput(f"The attribute {max(labels, key=labels.count)!r} is given more than once.")
        return labels

    def _to_list_or_dict(self, attributes: Any) -> list[Any] | dict[str, Any]:
        """A Series with every attribute becomes a list in the order of `names`; one with a subset, a dictionary."""
        if not self.names:
            raise InvalidInput("This model was trained without attributes. Give the class's text or examples.")
        if isinstance(attributes, Mapping):
            return dict(attributes)
        values = as_list(attributes) if hasattr(attributes, "__array__") else attributes  # a masked value becomes None
        if np.array(values, object).ndim != 1:
            raise InvalidInput(f"Expected attributes as one list or as values by name, got {attributes!r:.40}.")
        if (labels := self._read_pandas_labels(attributes)) is None:
            return list(values)
        by_name = {label: None if value != value else value for label, value in zip(labels, values, strict=True)}
        return [by_name[name] for name in self.names] if len(by_name) == len(self.names) else by_name

    def _parse_list(self, values: list[Any]) -> np.ndarray:
        if len(values) != len(self.names):
            raise InvalidInput(
                f"Expected {len(self.names)} attribute values, got {len(values)}. "
                "Give one for each of the model's attributes, or give the known values by name."
            )
        numbers = np.array(values, object)
        is_unknown = np.equal(numbers, np.array(None)) | (numbers != numbers)
        numbers[is_unknown] = 0
        description = as_features(numbers.tolist(), name="attributes")[0]
        description[is_unknown] = np.nan
        return description

    def _can_infer_scale(self, description: np.ndarray) -> bool:
        return bool(np.count_nonzero(~np.isnan(description)) >= self._min_known_count)

    def _parse_named_values(self, values: Mapping[str, bool | float | None], base: np.ndarray | None) -> np.ndarray:
        minimum, span = self._value_ranges
        description = np.full(len(self.names), np.nan, np.float32) if base is None else self.to_matrix(base)[0].copy()
        for name, value in values.items():
            index = self._get_attribute_index(name)
            if value is not None and not (isinstance(value, Real | np.bool_) and 0 <= value <= 1):
                raise InvalidInput(
                    f"Expected true, false or a fraction from 0 to 1 for attribute {name!r}, got {value!r:.40}. "
                    "1 is the highest value that the attribute had in training."
                )
            description[index] = np.nan if value is None else minimum[index] + value * span[index]
        return description

    def _get_attribute_index(self, name: str) -> int:
        if name not in self._index_by_name:
            raise InvalidInput(f"The model has no attribute {name!r}. {self._format_suggestion(str(name))}")
        return self._index_by_name[name]

    def _format_suggestion(self, unknown_name: str) -> str:
        names_by_key = {name.casefold(): name for name in self.names}
        query = unknown_name.casefold()[:200]
        matches = difflib.get_close_matches(query, names_by_key) or [key for key in names_by_key if query in key][:3]
        if matches:
            return f"Did you mean {' or '.join(repr(names_by_key[key]) for key in matches)}?"
        return "The model's attribute_names lists them."

    def _rescale_description(self, description: np.ndarray) -> np.ndarray:
        """Scale the known values to the norm that the same attributes have in the most similar seen class."""
        is_unknown = np.isnan(description)
        matrix, norms = self._scaled_attributes_and_norms
        scaled = description / self.column_scales.astype(np.float64)
        if is_unknown.any():
            scaled[is_unknown] = 0
            norms = np.linalg.norm(matrix[:, ~is_unknown], axis=1)
        similarities = matrix @ scaled / np.maximum(norms, 1e-300)
        if not _is_nearly_complete(description):
            # A few values match many classes in direction. Users specify distinctive attributes, so prefer large norms.
            similarities *= norms ** (ATTRIBUTES.min_known_values / np.count_nonzero(~is_unknown))
        target_norm = norms[similarities.argmax()] or np.abs(matrix).max()  # they may be zero in every seen class
        if not scaled.any():
            return description
        return (description * (target_norm / np.linalg.norm(scaled))).astype(np.float32)


def _is_nearly_complete(description: np.ndarray) -> bool:
    return bool(np.count_nonzero(~np.isnan(description)) >= ATTRIBUTES.nearly_complete_fraction * len(description))
