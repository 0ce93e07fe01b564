"""The built-in backbone: fixed, analytic features of flat drawings on a uniform background.

The features describe colour, outline, texture and object count.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

SHAPES_BACKBONE_NAME = "builtin:shapes-1"  # models store this name, so any change to the features needs a new one


@dataclass(frozen=True)
class ShapeFeatureConfig:
    """The parameters that define `SHAPES_BACKBONE_NAME`. They are heuristics for the demo's drawings."""

    side_pixels: int = 128  # images are resized to a square with this side
    foreground_threshold: float = 0.16  # on the largest channel difference from the background, from 0 to 1
    hue_bin_count: int = 12  # bins of the hue histogram
    gradient_threshold: float = 0.02  # gradients up to this magnitude are noise
    outline_harmonic_count: int = 6  # orientation harmonics of the outline
    texture_harmonic_count: int = 4  # orientation harmonics of the interior; at most `outline_harmonic_count`
    texture_gain: int = 40  # scales the interior's mean gradient magnitude before tanh
    pale_saturation_ratio: float = 0.8  # a pale pixel is below this fraction of the interior's maximum saturation
    circularity_bins: tuple[float, float, int] = (0.3, 1.1, 6)  # first bin centre, last bin centre, bin count
    object_count_bins: tuple[float, float, int] = (1, 5, 5)  # first bin centre, last bin centre, bin count


SHAPE_FEATURES = ShapeFeatureConfig()


def compute_shape_features(images: Sequence[Image.Image]) -> np.ndarray:
    """Return the `(len(images), 36)` float32 features of RGB `images`."""
    size = (SHAPE_FEATURES.side_pixels, SHAPE_FEATURES.side_pixels)
    return np.array([_compute_feature_vector(image.resize(size)) for image in images], dtype=np.float32)


def _compute_feature_vector(image: Image.Image) -> np.ndarray:
    """Segment the foreground by its difference from the median border colour, and describe it."""
    config = SHAPE_FEATURES
    rgb = np.asarray(image, dtype=np.float32) / 255
    hue, saturation, _ = np.asarray(image.convert("HSV"), dtype=np.float32).transpose(2, 0, 1) / 255
    background_color = np.median(np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]), axis=0)
    foreground_mask = np.abs(rgb - background_color).max(axis=2) > config.foreground_threshold
    interior_mask = _apply_box_blur(foreground_mask, 2) > 0.99  # 5 x 5 erosion
    smoothed_foreground = _apply_box_blur(foreground_mask, 1)
    object_count = max(_compute_euler_number(smoothed_foreground > 0.5), 1)  # after a 3 x 3 majority filter

    hue_histogram = _compute_circular_histogram(
        hue[foreground_mask], saturation[foreground_mask] ** 2, config.hue_bin_count
    )
    # The total variation of a mask approximates its perimeter.
    outline_harmonics, perimeter = _compute_orientation_harmonics(
        _apply_box_blur(smoothed_foreground, 1), np.ones_like(foreground_mask)
    )
    # The isoperimetric quotient 4 pi area / perimeter^2 of the average object, which is 1 for a disc.
    circularity = 4 * np.pi * foreground_mask.sum() / max(object_count * (perimeter / object_count) ** 2, 1)
    texture_harmonics, interior_variation = _compute_orientation_harmonics(saturation, interior_mask)
    texture_strength = np.tanh(config.texture_gain * interior_variation / max(int(interior_mask.sum()), 1))
    interior_saturation = saturation[interior_mask]
    is_pale = interior_saturation < config.pale_saturation_ratio * interior_saturation.max(initial=0)
    pale_fraction = is_pale.sum() / max(interior_mask.sum(), 1)
    return np.concatenate(
        [
            hue_histogram,
            outline_harmonics,
            _encode_soft_bins(circularity, *config.circularity_bins),
            texture_strength * texture_harmonics[: config.texture_harmonic_count],
            [texture_strength, 1 - texture_strength, pale_fraction],
            _encode_soft_bins(object_count, *config.object_count_bins),
        ]
    )


def _apply_box_blur(values: np.ndarray, radius: int) -> np.ndarray:
    """Return the zero-padded mean over a square of side `2 * radius + 1` around each pixel, one axis at a time."""
    side = SHAPE_FEATURES.side_pixels
    sums = np.pad(values.astype(np.float32), radius)
    for _ in range(2):
        sums = sum((sums[shift : shift + side] for shift in range(1, 2 * radius + 1)), sums[:side]).T
    return sums / (2 * radius + 1) ** 2


def _compute_euler_number(mask: np.ndarray) -> int:
    """Return components minus holes, as vertices - edges + faces of the 4-connected pixel graph of `mask`."""
    horizontal_edges = mask[:, 1:] & mask[:, :-1]
    vertical_edges = mask[1:] & mask[:-1]
    faces = horizontal_edges[1:] & horizontal_edges[:-1]
    return int(mask.sum() - horizontal_edges.sum() - vertical_edges.sum() + faces.sum())


def _compute_orientation_harmonics(values: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the Fourier magnitudes of the gradient orientations within `mask`, and the total variation.

    For gradients g, harmonic k is |sum(|g| exp(i k angle(g)))| / sum(|g|), which is invariant to rotation. The total
    variation is sum(|g|).
    """
    vertical_gradients, horizontal_gradients = np.gradient(values)
    gradients = (horizontal_gradients + 1j * vertical_gradients)[mask]
    gradients = gradients[np.abs(gradients) > SHAPE_FEATURES.gradient_threshold]
    total_variation = float(np.abs(gradients).sum())
    frequencies = np.arange(1, SHAPE_FEATURES.outline_harmonic_count + 1)
    fourier_basis = np.exp(1j * np.angle(gradients) * frequencies[:, None])
    return np.abs(fourier_basis @ np.abs(gradients)) / max(total_variation, 1), total_variation


def _compute_circular_histogram(values: np.ndarray, weights: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the normalised, weighted histogram of `values` with period 1, interpolating linearly between bins."""
    offsets = values[:, None] * bin_count - np.arange(bin_count)
    distances = np.abs((offsets + bin_count / 2) % bin_count - bin_count / 2)
    return weights @ np.maximum(1 - distances, 0) / max(weights.sum(), 1e-6)


def _encode_soft_bins(value: float, low: float, high: float, bin_count: int) -> np.ndarray:
    """Return the linear interpolation weights of `value` over `bin_count` bin centres from `low` to `high`."""
    fractional_index = (np.clip(value, low, high) - low) / (high - low) * (bin_count - 1)
    return np.maximum(1 - np.abs(fractional_index - np.arange(bin_count)), 0)
