"""The image encoder: decodes image files and embeds them with the built-in backbone or a pretrained one."""

import functools
import io
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from zerobit.common.devices import resolve_device, use_device
from zerobit.encoders import cache, precision
from zerobit.encoders.image import onnx_backbone, pretrained, shapes
from zerobit.encoders.image.image_files import DECODED_SIDE_PIXELS, MAX_IMAGE_BYTES, decode_image, make_thumbnail
from zerobit.encoders.image.pixels import DECODING_VERSION
from zerobit.encoders.protocol import EncoderInput, EncoderOutput, find_text_error, make_input_error
from zerobit.errors import InvalidInput

DEFAULT_IMAGE_BACKBONE = "facebook/dinov2-small"
DEFAULT_IMAGE_TEXT_BACKBONE = "google/siglip2-base-patch16-224"  # for images whose classes have no attributes
MAX_DECODED_IMAGES = 16  # images that `embed` decodes and passes to the backbone together; bounds memory
MIN_BFLOAT16_IMAGE_COUNT = 8  # from which a CPU with bfloat16 uses torch, whose throughput is then higher; not tuned


@dataclass(frozen=True)
class MatchCosineConfig:
    """The typical cosine similarity of an image and a matching caption. Estimates, with no recorded measurement."""

    siglip: float = 0.15  # backbones with a SigLIP image processor
    clip: float = 0.28  # CLIP and every other backbone


MATCH_COSINE = MatchCosineConfig()


@dataclass(frozen=True)
class ImageEncoder:
    """The `Encoder` whose items are images. It also embeds "words" inputs if the backbone has a text tower."""

    source_json: str  # the serialized source: the key of both the network cache and the feature cache
    is_pretrained: bool
    item_type: ClassVar[str] = "image"

    @classmethod
    def from_source(cls, source: Mapping[str, Any]) -> Self:
        return cls(cache.serialize_source(source), is_pretrained=source["backbone"] != shapes.SHAPES_BACKBONE_NAME)

    @property
    def typical_match_cosine(self) -> float:
        processor_type = json.loads(self.source_json).get("preprocessing", {}).get("image_processor_type", "")
        return MATCH_COSINE.siglip if "Siglip" in processor_type else MATCH_COSINE.clip

    @functools.cached_property
    def _decoded_side_pixels(self) -> int:
        """Twice the backbone's input size, clamped. That is sufficient, and a JPEG decodes much faster downscaled."""
        size_config = json.loads(self.source_json).get("preprocessing", {}).get("size")
        input_sides = [side for side in size_config.values() if side] if isinstance(size_config, dict) else []
        input_side = max(input_sides, default=DECODED_SIDE_PIXELS)
        return min(max(2 * input_side, DECODED_SIDE_PIXELS // 2), DECODED_SIDE_PIXELS)

    @functools.cached_property
    def _decoding_version(self) -> int:
        version = json.loads(self.source_json).get("decoding", 1)
        if version not in range(1, DECODING_VERSION + 1):
            raise InvalidInput(f"The model's image decoding is version {version!r}, which needs a newer release.")
        return version

    def can_embed_text(self) -> bool:
        return self.is_pretrained and _load_text_function(self.source_json, resolve_device()) is not None

    def embed(self, inputs: Sequence[EncoderInput]) -> list[EncoderOutput]:
        """Return one output per input, without using the feature cache."""
        image_indices = [index for index, (input_type, _) in enumerate(inputs) if input_type == "image"]
        text_indices = [index for index, (input_type, _) in enumerate(inputs) if input_type != "image"]
        outputs_by_index: dict[int, EncoderOutput] = {}
        if text_indices:
            outputs_by_index.update(zip(text_indices, self._embed_text_inputs(inputs, text_indices), strict=True))
        for indices in batched(image_indices, MAX_DECODED_IMAGES, strict=False):
            images = [self._decode_image_input(inputs, index) for index in indices]
            for index, image, features in zip(indices, images, self._compute_features(images), strict=True):
                outputs_by_index[index] = EncoderOutput(features, make_thumbnail(image))
        return [outputs_by_index[index] for index in range(len(inputs))]

    def embed_files(self, files: Sequence[Path | bytes]) -> list[EncoderOutput | str]:
        """Embed `files`, each a path or a file's content, using the feature cache.

        The result for an unreadable or invalid file is a str with the reason.
        """
        decoding_version = self._decoding_version
        results: list[EncoderOutput | str] = []
        cache_misses = []
        for file in files:
            try:
                with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
                    content = stream.read(MAX_IMAGE_BYTES + 1)
                image = decode_image(content, self._decoded_side_pixels, decoding_version)
            except (InvalidInput, OSError) as error:
                results.append(getattr(error, "strerror", None) or str(error))
                continue
            # The built-in backbone is faster than a cache lookup.
            entry_path = cache.get_entry_path(self.source_json, content) if self.is_pretrained else None
            if entry_path and (features := cache.read_cached_features(entry_path)) is not None:
                results.append(EncoderOutput(features, make_thumbnail(image)))
            else:
                cache_misses.append((len(results), image, entry_path))
                results.append("")  # placeholder
        if cache_misses:
            computed_features = self._compute_features([image for _, image, _ in cache_misses])
            for (index, image, entry_path), features in zip(cache_misses, computed_features, strict=True):
                results[index] = EncoderOutput(features, make_thumbnail(image))
                if entry_path:
                    cache.write_cached_features(entry_path, features)
        return results

    def _decode_image_input(self, inputs: Sequence[EncoderInput], index: int) -> Image.Image:
        decoding_version = self._decoding_version
        try:
            return decode_image(inputs[index].content, self._decoded_side_pixels, decoding_version)
        except InvalidInput as error:
            raise make_input_error(inputs, index, error) from error

    def _embed_text_inputs(self, inputs: Sequence[EncoderInput], indices: Sequence[int]) -> list[EncoderOutput]:
        for index in indices:
            if inputs[index].input_type != "words" or not self.can_embed_text():
                raise make_input_error(inputs, index, "this model reads only images")
            if reason := find_text_error(inputs[index].content):
                raise make_input_error(inputs, index, reason)
        embed_texts = _load_text_function(self.source_json, resolve_device())
        assert embed_texts is not None
        return list(map(EncoderOutput, embed_texts([inputs[index].content for index in indices])))

    def _compute_features(self, images: Sequence[Image.Image]) -> np.ndarray:
        if not self.is_pretrained:
            return shapes.compute_shape_features(images)
        device = resolve_device()
        prefers_torch = len(images) >= MIN_BFLOAT16_IMAGE_COUNT and precision.is_cpu_bfloat16_enabled()
        tower = _load_cached_image_tower(self.source_json) if device == "cpu" and not prefers_torch else None
        return (tower or _load_cached_backbone(self.source_json, device)).embed_images(images)


@functools.lru_cache(maxsize=2)
def _load_cached_image_tower(source_json: str) -> onnx_backbone.OnnxImageTower | None:
    return onnx_backbone.load_image_tower(json.loads(source_json))


@functools.lru_cache(maxsize=2)
def _load_cached_backbone(source_json: str, device: str) -> pretrained.ImageBackbone:
    with use_device(device):
        return pretrained.load_image_backbone(json.loads(source_json))


@functools.lru_cache(maxsize=2)
def _load_text_function(source_json: str, device: str) -> Callable[[Sequence[str]], np.ndarray] | None:
    """Return the function that embeds texts, or None if the backbone has no text tower."""
    source = json.loads(source_json)
    if device == "cpu" and (tower := onnx_backbone.load_text_tower(source)):
        return tower.embed_texts
    backbone = _load_cached_backbone(source_json, device)
    tokenizer = pretrained.load_tokenizer(source, backbone)
    return None if tokenizer is None else functools.partial(backbone.embed_texts, tokenizer=tokenizer)
