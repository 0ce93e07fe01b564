"""Encoders convert images and texts to feature vectors.

A model records its encoder in its `source`. Every later input is embedded by the encoder that this record specifies.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from zerobit.common.sources import has_digest
from zerobit.encoders import checkpoints
from zerobit.encoders.image.encoder import ImageEncoder
from zerobit.encoders.image.pixels import DECODING_VERSION
from zerobit.encoders.image.pretrained import describe_image_checkpoint
from zerobit.encoders.image.shapes import SHAPES_BACKBONE_NAME
from zerobit.encoders.protocol import Encoder, EncoderInput, EncoderOutput
from zerobit.encoders.text.encoder import TextEncoder, describe_text_checkpoint

__all__ = ["Encoder", "EncoderInput", "EncoderOutput", "create_encoder", "describe_backbone"]


def describe_backbone(name: str, extra: str = "images") -> dict[str, Any]:
    """Return the `Dataset.source` record of the backbone `name`: a hub id, a directory or a built-in name.

    `extra` is the package extra that the error recommends if the hub client is not installed.
    """
    if name == SHAPES_BACKBONE_NAME:
        return {"backbone": name, "decoding": DECODING_VERSION}
    is_local = Path(name).is_dir()
    if is_local:
        name = str(Path(name).resolve())
    directory = checkpoints.find_checkpoint(name, extra=extra)
    revision = None if is_local else directory.name  # the hub cache names a snapshot directory by its commit
    if checkpoints.is_text_checkpoint(directory):
        return describe_text_checkpoint(name, directory, revision)
    return describe_image_checkpoint(name, directory, revision)


def create_encoder(source: Mapping[str, Any]) -> Encoder | None:
    """Return the encoder that `source` records, or None for a model trained on precomputed features."""
    if has_digest(source) and source.get("items") == "text":
        return TextEncoder.from_source(source)
    if has_digest(source) or source.get("backbone") == SHAPES_BACKBONE_NAME:
        return ImageEncoder.from_source(source)
    return None
