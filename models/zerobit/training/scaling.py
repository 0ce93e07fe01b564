"""Fits the candidate scalings that are applied to features before a method.

Methods compare directions, which suits a feature extractor's embeddings. Tabular measurements have their own units,
and the magnitude of their deviation from the median carries information.
"""

from dataclasses import dataclass

import numpy as np

from zerobit.model.networks import AsinhTransform, Network, make_affine, make_network

DIRECTION_SCALING = "direction"
# Each name, which models store, maps to `AsinhTransform`'s weights of the signed z-score and of its magnitude.
MEASUREMENT_SCALING_WEIGHTS = {"columns": (1.0, 0.0), "columns and sizes": (0.5, 1.0), "sizes": (0.15, 1.0)}
_NORMAL_IQR = 1.35  # the interquartile range of the standard normal distribution


@dataclass(frozen=True)
class FeatureScalingConfig:
    """Heuristics that decide which scalings are candidates. Validation then selects one."""

    max_measurement_dims: int = 300  # wider features are tried as measurements only if their units are mixed
    max_measurement_only_dims: int = 4  # features this narrow lose too much information to L2 normalization
    mixed_units_ratio: int = 30  # units are mixed if a column's RMS exceeds this times the lower quartile of the scales
    # The appended constant column, relative to the rows' RMS norm. It preserves the norm through L2 normalization.
    bias_column_scale: float = 1.5
    max_sample_rows: int = 4_000  # bounds the time to estimate the columns' statistics


FEATURE_SCALING = FeatureScalingConfig()


def fit_candidate_scalings(features: np.ndarray, rows: np.ndarray) -> dict[str, Network]:
    """Return candidate scalings by name for the `rows` of `(all rows, dims)` `features`, the preferred one first."""
    config = FEATURE_SCALING
    direction_scaling = {DIRECTION_SCALING: make_network()}
    stride = -(-len(rows) // config.max_sample_rows)
    sample = np.asarray(features[rows[::stride]], np.float32)
    lower_quartiles, medians, upper_quartiles = np.quantile(sample, (0.25, 0.5, 0.75), axis=0)
    interquartile_ranges = upper_quartiles - lower_quartiles
    deviations = sample.std(axis=0, dtype=np.float64)
    # Counts and flags are mostly one value, so their interquartile range is zero and the standard deviation is used.
    scales = np.where(interquartile_ranges > 0.05 * deviations, interquartile_ranges / _NORMAL_IQR, deviations)
    is_varying = scales > 1e-30
    if not is_varying.any():
        return direction_scaling
    column_rms = np.sqrt(np.square(sample, dtype=np.float64).mean(axis=0))[is_varying]
    has_mixed_units = column_rms.max() > config.mixed_units_ratio * np.quantile(scales[is_varying], 0.25)
    standardize = make_affine(np.where(is_varying, 1 / np.where(is_varying, scales, 1), 0), center=medians)

    def fit_measurement_scaling(asinh_weight: float, magnitude_weight: float) -> Network:
        transform = AsinhTransform(asinh_weight, magnitude_weight)
        values = transform(standardize(sample))[:, :-1]
        center = values.mean(axis=0)
        bias = config.bias_column_scale * np.sqrt(np.square(values - center).sum(axis=1).mean())
        return make_network(standardize, transform, make_affine(np.r_[np.ones(len(center)), bias], np.r_[-center, 0]))

    dims = sample.shape[1]
    if dims <= config.max_measurement_dims:
        names = list(MEASUREMENT_SCALING_WEIGHTS)
    else:
        names = ["columns"] if has_mixed_units else []
    measurement_scalings = {name: fit_measurement_scaling(*MEASUREMENT_SCALING_WEIGHTS[name]) for name in names}
    if dims <= config.max_measurement_only_dims:
        return measurement_scalings
    return measurement_scalings | direction_scaling if has_mixed_units else direction_scaling | measurement_scalings
