"""Finds image files, decodes them to upright 8-bit RGB, and makes their thumbnails."""

import functools
import heapq
import importlib.util
import io
import logging
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image, ImageFile, ImageOps

from zerobit.common.names import format_name_list
from zerobit.encoders.image import pixels
from zerobit.errors import InvalidInput

log = logging.getLogger(__name__)

MAX_IMAGE_BYTES = 40 * 2**20  # in base64, a file of this size still fits in a request body
MAX_IMAGE_PIXELS = 80_000_000  # bounds the memory of a decoded image
MAX_ASPECT_RATIO = 50  # a backbone upscales the shorter side, so this bounds the longer side after resizing
DECODED_SIDE_PIXELS = 1024  # the default and the maximum of `decode_image`'s `min_side_pixels`; bounds memory
THUMBNAIL_SIDE_PIXELS = 256  # of the longer side
_THUMBNAIL_JPEG_QUALITY = 85  # not tuned
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif"),
    *(".heic", ".heif", ".ppm", ".pgm", ".pbm", ".pnm"),
)
_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
# Pillow keeps the high byte of a 16-bit colour sample. The raw mode of the opposite byte order keeps the low byte.
_LOW_BYTE_RAW_MODES = {
    f"{mode};16{byte_order}": f"{mode};16{opposite_order}"
    for mode in ("RGB", "RGBA")
    for byte_order, opposite_order in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}


def _is_hidden(name: str) -> bool:
    """Return whether `name` is a dotfile, or a directory of metadata, deleted files or snapshots."""
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "#recycle", "#snapshot", "@Recycle", "$RECYCLE.BIN")


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` that are not hidden, following symbolic links.

    The traversal is best-first by (link count, depth), so a directory with several paths is visited once, through
    the path with the fewest symbolic links.
    """
    heap = [(0, 0, directory)]
    visited_paths = set()
    while heap:
        link_count, depth, parent = heapq.heappop(heap)
        resolved_path = parent.resolve()
        if resolved_path in visited_paths:
            continue
        visited_paths.add(resolved_path)
        for path in parent.iterdir():
            if _is_hidden(path.name):
                continue
            if path.info.is_dir():
                heapq.heappush(heap, (link_count + path.info.is_symlink(), depth + 1, path))
            else:
                yield path


def has_image_files(path: Path) -> bool:
    return path.is_dir() and any(file.suffix.lower() in IMAGE_SUFFIXES for file in walk_files(path))


def find_image_files(directory: Path) -> list[Path]:
    """Return the sorted paths of the images under `directory`. Log broken links and the counts of other files."""
    paths = sorted(walk_files(directory))
    other_paths = [path for path in paths if path.suffix.lower() not in IMAGE_SUFFIXES]
    for path in other_paths:
        if not path.exists():
            log.warning("Skipped %s: it is a broken symbolic link.", path.relative_to(directory))
    if suffix_counts := Counter(path.suffix.lower() or "no suffix" for path in other_paths):
        summary = ", ".join(f"{count:,} with {suffix}" for suffix, count in suffix_counts.most_common(5))
        log.info("Ignored %d files in %s that are not images: %s.", len(other_paths), directory, summary)
    if hidden_names := sorted(path.name for path in directory.iterdir() if _is_hidden(path.name) and path.is_dir()):
        log.info("Ignored the hidden or system directories %s in %s.", format_name_list(hidden_names), directory)
    return [path for path in paths if path.suffix.lower() in IMAGE_SUFFIXES]


@functools.cache
def _get_supported_formats() -> tuple[str, ...]:
    """Return the accepted Pillow formats. The first call registers HEIF if the `images` extra is installed."""
    if not importlib.util.find_spec("pillow_heif"):
        return _PILLOW_FORMATS
    importlib.import_module("pillow_heif").register_heif_opener()
    return (*_PILLOW_FORMATS, "HEIF")


def decode_image(
    content: bytes, min_side_pixels: int = DECODED_SIDE_PIXELS, version: int = pixels.DECODING_VERSION
) -> Image.Image:
    """Decode a file's `content` to 8-bit RGB under the decoding `version`, applying its EXIF orientation.

    The result has no metadata. A large image is downscaled by an integer factor that leaves both sides at least
    `min_side_pixels`. The message of an `InvalidInput` is only the reason, so that the caller can name the file.
    """
    if len(content) > MAX_IMAGE_BYTES:
        raise InvalidInput(f"larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")
    pixel_limit_error = InvalidInput(f"larger than the limit of {MAX_IMAGE_PIXELS // 10**6} megapixels")
    try:
        with warnings.catch_warnings(action="ignore"), _open_image(content) as image_file:
            if image_file.width * image_file.height > MAX_IMAGE_PIXELS:
                raise pixel_limit_error
            if max(image_file.size) > MAX_ASPECT_RATIO * min(image_file.size):
                raise InvalidInput(f"one side is more than {MAX_ASPECT_RATIO} times the other")
            image_file.draft("RGB", (min_side_pixels, min_side_pixels))
            low_byte_tiles = _get_low_byte_tiles(image_file) if version > 1 else []
            image = _load_upright_image(image_file)
            if low_byte_tiles and pixels.has_unused_high_bits(image):
                with _open_image(content) as low_bytes:
                    low_bytes.tile = low_byte_tiles
                    image = pixels.merge_sample_bytes(image, _load_upright_image(low_bytes))
            image = pixels.convert_to_rgb(image, version)
    except InvalidInput:
        raise
    except Image.DecompressionBombError as error:
        raise pixel_limit_error from error
    except Image.UnidentifiedImageError as error:
        raise InvalidInput(f"not an image in one of the formats {', '.join(_get_supported_formats())}") from error
    except Exception as error:  # the exception type depends on Pillow's decoder
        raise InvalidInput(f"damaged ({error})") from error
    image = image.reduce(max(1, min(image.size) // min_side_pixels))
    image.info = {}
    return image


def _open_image(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=_get_supported_formats())


def _load_upright_image(image: Image.Image) -> Image.Image:
    """Load the pixels of `image` and apply its EXIF orientation in place."""
    image.load()  # outside `suppress`, so that corrupt pixel data is an error
    with suppress(Exception):  # Pillow raises many exception types when it parses or rewrites malformed EXIF
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _get_low_byte_tiles(image: ImageFile.ImageFile) -> list[Any]:
    """Return Pillow tile descriptors that decode the low bytes of a 16-bit colour `image`, or [] for other images."""
    tiles = []
    for tile in image.tile:
        match tile.args:
            case str(raw_mode) if raw_mode in _LOW_BYTE_RAW_MODES:
                tiles.append(tile._replace(args=_LOW_BYTE_RAW_MODES[raw_mode]))
            case (str(raw_mode), *options) if raw_mode in _LOW_BYTE_RAW_MODES:
                tiles.append(tile._replace(args=(_LOW_BYTE_RAW_MODES[raw_mode], *options)))
    return tiles


def make_thumbnail(image: Image.Image) -> bytes:
    """Return a JPEG of a decoded `image`, with no side longer than `THUMBNAIL_SIDE_PIXELS`."""
    thumbnail = image.copy()
    thumbnail.thumbnail((THUMBNAIL_SIDE_PIXELS, THUMBNAIL_SIDE_PIXELS))
    buffer = io.BytesIO()
    thumbnail.save(buffer, "JPEG", quality=_THUMBNAIL_JPEG_QUALITY)
    return buffer.getvalue()
