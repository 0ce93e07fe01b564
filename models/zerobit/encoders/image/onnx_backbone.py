"""Runs the image tower and the text tower of a pretrained image backbone in ONNX Runtime, in float32."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from PIL import Image

from zerobit.common.devices import use_device
from zerobit.encoders import checkpoints, onnx_files
from zerobit.encoders.image.pretrained import ImageBackbone, load_image_backbone, load_tokenizer
from zerobit.encoders.onnx_files import OnnxSession
from zerobit.encoders.text.onnx_network import PROBE_TEXTS
from zerobit.encoders.text.tokenization import TextFormat

_TOKEN_EMBEDDING_MODULE = "text_model.embeddings.token_embedding"
_PROBE_SIZES = (301, 187), (90, 333), (224, 224), (31, 32)  # they round differently when they are resized and cropped


class OnnxImageTower:
    """The session's metadata is the configuration of transformers' image processor."""

    def __init__(self, session: OnnxSession) -> None:
        self._session = session

    def embed_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the `(len(images), dims)` float32 features of RGB `images`."""
        build_inputs = partial(_preprocess_images, config=self._session.metadata)
        batch_size = 2 if len(images) >= 4 * self._session.thread_count else 1  # pairs are 7% faster, but balance worse
        return np.concatenate(self._session.map_batches(build_inputs, list(batched(images, batch_size, strict=False))))


class OnnxTextTower:
    """Its token embeddings are read from the checkpoint. Exporting SigLIP 2's would take gigabytes of memory."""

    def __init__(self, session: OnnxSession, checkpoint_directory: Path) -> None:
        self._session = session
        self._build_inputs = _TextInputBuilder(checkpoint_directory, **session.metadata).build_inputs

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return `(len(texts), dims)` float32 embeddings, truncating texts to the context length."""
        return np.concatenate(self._session.map_batches(self._build_inputs, [[text] for text in texts]))


class _TextInputBuilder:
    def __init__(self, checkpoint_directory: Path, text_format: Mapping[str, Any], lowercase: bool) -> None:
        self._text_format, self._lowercase = TextFormat(**text_format), lowercase
        self._weights = safetensors.safe_open(checkpoint_directory / "model.safetensors", "numpy")

    def build_inputs(self, texts: Sequence[str]) -> dict[str, np.ndarray]:
        """Pad to the context length, without a mask. SigLIP needs that, and CLIP's causal attention ignores padding."""
        text_format, table = self._text_format, self._weights.get_slice(f"{_TOKEN_EMBEDDING_MODULE}.weight")
        id_lists = text_format.build_input_ids([text.lower() for text in texts] if self._lowercase else texts, "words")
        input_ids = text_format.pad_input_ids(id_lists, text_format.max_token_count)["input_ids"]
        unique_ids, indices = np.unique(input_ids, return_inverse=True)
        rows = np.concatenate([table[token_id : token_id + 1] for token_id in unique_ids.tolist()], dtype=np.float32)
        return {"input_ids": input_ids, "token_embeddings": rows[indices]}


def _preprocess_images(images: Sequence[Image.Image], config: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Apply the steps that most of transformers' processors have. The export detects any other step."""
    pixels = np.stack([np.asarray(_resize_and_crop(image, config)) for image in images]).astype(np.float32)
    if config.get("do_rescale"):
        pixels *= config["rescale_factor"]
    if config.get("do_normalize"):
        pixels = (pixels - np.float32(config["image_mean"])) / np.float32(config["image_std"])
    return {"pixel_values": np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))}


def _resize_and_crop(image: Image.Image, config: Mapping[str, Any]) -> Image.Image:
    if shortest_edge := config["size"].get("shortest_edge"):
        width, height = (int(shortest_edge * side / min(image.size)) for side in image.size)
    else:
        width, height = config["size"]["width"], config["size"]["height"]
    image = image.resize((width, height), config["resample"])
    if not config.get("do_center_crop"):
        return image
    crop_width, crop_height = config["crop_size"]["width"], config["crop_size"]["height"]
    left, top = (width - crop_width) // 2, (height - crop_height) // 2
    return image.crop((left, top, left + crop_width, top + crop_height))


def load_image_tower(source: Mapping[str, Any]) -> OnnxImageTower | None:
    """Return the cached export, or else a new one; or None if the backbone is ineligible or its export is wrong."""
    session = onnx_files.load_cached_session(source, "image tower")
    if session is None and (backbone := _load_exportable_backbone(source)):
        session = onnx_files.export_session(source, "image tower", partial(_export_image_tower, backbone, source))
    return OnnxImageTower(session) if session else None


def load_text_tower(source: Mapping[str, Any]) -> OnnxTextTower | None:
    """Like `load_image_tower`. It also returns None if the backbone has no text tower."""
    session = onnx_files.load_cached_session(source, "text tower")
    if session is None and (backbone := _load_exportable_backbone(source)):
        tokenizer = load_tokenizer(source, backbone)
        if tokenizer is not None:
            session = onnx_files.export_session(source, "text tower", partial(_export_text_tower, backbone, tokenizer))
    if session is None:
        return None
    directory = checkpoints.find_recorded_checkpoint(source["backbone"], source["revision"], source["weights"])
    return OnnxTextTower(session, directory)


def _load_exportable_backbone(source: Mapping[str, Any]) -> ImageBackbone | None:
    with use_device("cpu"):
        backbone = load_image_backbone(source, allow_bfloat16=False)
    if not onnx_files.can_export_network(backbone.network):
        return None
    backbone.network.set_attn_implementation("eager")  # the other kernels' exports add checks for NaN
    return backbone


def _export_image_tower(backbone: ImageBackbone, source: Mapping[str, Any]) -> tuple[bytes, OnnxSession]:
    rng, config = np.random.default_rng(0), source["preprocessing"]
    images = [Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8)) for width, height in _PROBE_SIZES]
    example = _preprocess_images(images[:1], config)
    # Each process repeats a failed export, so a processor with another step must fail before the slow tracing.
    expected_pixels = backbone.preprocess_image(images[0])["pixel_values"].numpy()
    onnx_files.check_same_features(example["pixel_values"].reshape(1, -1), expected_pixels.reshape(1, -1))
    content = onnx_files.trace_network(backbone.network, backbone.compute_features, example, {0: "images"}, config)
    session = OnnxSession(content)
    (features,) = session.compute_outputs(_preprocess_images(images, config))  # one batch, larger than the traced one
    onnx_files.check_same_features(features, backbone.embed_images(images))
    return content, session


def _export_text_tower(backbone: ImageBackbone, tokenizer: Any) -> tuple[bytes, OnnxSession]:
    """It leaves `backbone` without token embeddings."""
    import torch

    network, expected = backbone.network, backbone.embed_texts(PROBE_TEXTS, tokenizer)
    text_format = TextFormat.from_tokenizer(
        tokenizer, network.config.text_config.max_position_embeddings, {"words": ""}
    )
    metadata: dict[str, Any] = {"text_format": asdict(text_format), "lowercase": backbone.is_siglip}
    network.set_submodule(_TOKEN_EMBEDDING_MODULE, lookup := torch.nn.Identity())

    def compute_embeddings(inputs: dict[str, Any]) -> Any:
        with lookup.register_forward_hook(lambda *_: inputs["token_embeddings"]):
            return network.get_text_features(input_ids=inputs["input_ids"]).pooler_output

    build_inputs = _TextInputBuilder(backbone.directory, **metadata).build_inputs
    example = build_inputs(PROBE_TEXTS[:1])
    content = onnx_files.trace_network(network, compute_embeddings, example, {0: "texts"}, metadata)
    session = OnnxSession(content)
    onnx_files.check_same_features(session.compute_outputs(build_inputs(PROBE_TEXTS))[0], expected)
    return content, session
