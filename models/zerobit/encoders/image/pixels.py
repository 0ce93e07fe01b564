"""Converts an image in any Pillow mode to 8-bit RGB.

A feature source records the decoding version, so the output of an existing version must never change.
"""

import numpy as np
from PIL import Image, ImageStat

DECODING_VERSION = 2
_BIT_DEPTHS = (8, 10, 12, 14, 16)  # of the data that cameras and scanners store in 16-bit samples
# Above this mean luminance, of 255, a transparent image is composited on black. A heuristic, fixed by version 2.
_NEAR_WHITE_LUMINANCE = 230


def convert_to_rgb(image: Image.Image, version: int) -> Image.Image:
    """Return `image` as 8-bit RGB under the decoding `version`, with any transparency composited on a background."""
    if image.mode.startswith(("I", "F")):  # Pillow would clip integer and float samples at 255
        image = _scale_grayscale_v1(image) if version == 1 else _scale_grayscale(image)
    if image.has_transparency_data:
        image = image.convert("RGBA")
        background = "black" if version > 1 and _is_near_white(image) else "white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, background), image)
    return image.convert("RGB")


def has_unused_high_bits(high_bytes: Image.Image) -> bool:
    """Return whether the colour samples of a 16-bit RGB or RGBA image fit in 14 bits, judging by `high_bytes`."""
    return int(np.asarray(high_bytes)[..., :3].max()) << 8 < 1 << _BIT_DEPTHS[-2]


def merge_sample_bytes(high_bytes: Image.Image, low_bytes: Image.Image) -> Image.Image:
    """Combine the two bytes of 16-bit RGB or RGBA samples, and scale the samples to an 8-bit image.

    The colour channels share one inferred bit depth. Alpha always has 16 bits, so it keeps its high byte.
    """
    pixels = np.array(high_bytes)
    samples = pixels[..., :3].astype(np.uint16) << 8 | np.asarray(low_bytes)[..., :3]
    pixels[..., :3] = _quantize_samples(samples.astype(np.float32), 0, _infer_white_level(samples))
    return Image.fromarray(pixels)


def _scale_grayscale(image: Image.Image) -> Image.Image:
    """Scale to 8 bits: unsigned 16-bit samples by their inferred bit depth, and others by their finite range."""
    samples = np.asarray(image, dtype=np.float32)
    if image.mode.startswith("I;16"):
        black_level = 0.0
        white_level = _infer_white_level(samples)
    else:
        is_finite = np.isfinite(samples)
        black_level = float(samples.min(where=is_finite, initial=0))
        white_level = float(samples.max(where=is_finite, initial=0 if black_level < 0 else 1))
    samples = np.nan_to_num(samples, nan=black_level, neginf=black_level, posinf=white_level)
    return Image.fromarray(_quantize_samples(samples, black_level, white_level))


def _scale_grayscale_v1(image: Image.Image) -> Image.Image:
    """Scale to 8 bits as decoding version 1 does, with a black level of 0 and no inferred bit depth."""
    samples = np.nan_to_num(np.asarray(image, dtype=np.float32))
    white_level = 65535 if image.mode.startswith("I;16") else max(float(samples.max()), 1.0)
    return Image.fromarray(_quantize_samples(samples, 0, white_level))


def _infer_white_level(samples: np.ndarray) -> float:
    """Return the maximum value of the lowest bit depth that can represent all `samples`."""
    maximum = samples.max()
    return next(2.0**depth - 1 for depth in _BIT_DEPTHS if maximum < 2**depth)


def _quantize_samples(samples: np.ndarray, black_level: float, white_level: float) -> np.ndarray:
    """Map the range from `black_level` to `white_level` linearly onto uint8, clipping samples that are outside it."""
    scale = 255 / (white_level - black_level)
    return (samples * scale - black_level * scale).clip(0, 255).round().astype(np.uint8)


def _is_near_white(image: Image.Image) -> bool:
    """Return whether the alpha-weighted mean luminance of an RGBA `image` is too high to be visible on white."""
    premultiplied_luminance_sum, alpha_sum = ImageStat.Stat(image.convert("LA").convert("La")).sum
    return 255 * premultiplied_luminance_sum > _NEAR_WHITE_LUMINANCE * alpha_sum
