"""The text encoder: runs a sentence-transformers model with the pooling, prompts and length limit in its checkpoint."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from zerobit.common.devices import resolve_device
from zerobit.common.sources import CHUNKED_KEY, register_tuned_weights
from zerobit.encoders import cache, checkpoints, libraries, precision
from zerobit.encoders.protocol import EncoderInput, EncoderOutput, find_text_error, make_input_error
from zerobit.encoders.text import chunks, onnx_network, readability, sentence_modules, torch_network
from zerobit.encoders.text.onnx_network import OnnxNetwork
from zerobit.encoders.text.torch_network import PROMPT_NAMES_BY_INPUT_TYPE, TorchNetwork
from zerobit.errors import InvalidInput

DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
MIN_BFLOAT16_TEXT_COUNT = 128  # from which a CPU with bfloat16 uses torch, whose throughput is then higher; not tuned


def describe_text_checkpoint(name: str, directory: Path, revision: str | None) -> dict[str, Any]:
    """Validate the checkpoint in `directory` and return its source record.

    The digest in `weights` also covers the tokenizer, the pooling, the prompts and the maximum sequence length.
    """
    if missing_paths := sentence_modules.list_missing_safetensors(directory):
        raise InvalidInput(
            f"{directory} lacks {missing_paths[0].relative_to(directory)}. Weights in a pickle, such as "
            "pytorch_model.bin, are not accepted: save the model again with sentence-transformers, which writes "
            "safetensors."
        )
    source: dict[str, Any] = {
        "backbone": name,
        "revision": revision,
        "weights": checkpoints.compute_checkpoint_digest(directory),
        "items": "text",
    }
    device = resolve_device()
    if onnx_network.is_export_cached(source):  # it has passed the checks
        return source | {CHUNKED_KEY: True}
    with libraries.translate_backbone_errors(name):
        network = TorchNetwork(torch_network.load_network(directory, device))
        for input_type in PROMPT_NAMES_BY_INPUT_TYPE:  # a router has a separate route for each
            network.encode_texts(["A test, so that a network that cannot read text is refused now."], input_type)
    return source | {CHUNKED_KEY: True} if network.text_format else source


@dataclass(frozen=True)
class TextEncoder:
    """The `Encoder` whose items are texts."""

    source_json: str  # the serialized source: the key of both the network cache and the feature cache
    tuned_weights: np.ndarray | None = field(default=None, compare=False, repr=False)  # see `TextTuner.export_weights`
    item_type: ClassVar[str] = "text"
    is_pretrained: ClassVar[bool] = True
    typical_match_cosine: ClassVar[None] = None

    @classmethod
    def from_source(cls, source: Mapping[str, Any]) -> Self:
        return cls(cache.serialize_source(source), register_tuned_weights(source, None))

    def can_embed_text(self) -> bool:
        return True

    def embed(self, inputs: Sequence[EncoderInput]) -> list[EncoderOutput]:
        """Return one output per input, without using the feature cache."""
        for index, (input_type, content) in enumerate(inputs):
            if input_type not in PROMPT_NAMES_BY_INPUT_TYPE:
                raise make_input_error(inputs, index, "this model reads only texts")
            if reason := find_text_error(content):
                raise make_input_error(inputs, index, reason)
        features_by_index: dict[int, np.ndarray] = {}
        for input_type in {encoder_input.input_type for encoder_input in inputs}:
            indices = [index for index, encoder_input in enumerate(inputs) if encoder_input.input_type == input_type]
            features = self._compute_features([inputs[index].content for index in indices], input_type)
            features_by_index.update(zip(indices, features, strict=True))
        return [EncoderOutput(features_by_index[index]) for index in range(len(inputs))]

    def embed_cached(self, texts: Sequence[str]) -> np.ndarray:
        """Return the `(len(texts), dims)` float32 features of item texts.

        All of `texts` share one cache entry, because an entry per text would be a very small file.
        """
        entry_path = cache.get_entry_path(self.source_json, json.dumps(list(texts)).encode())
        features = cache.read_cached_features(entry_path)
        if features is None:
            features = self._compute_features(texts, "text")
            cache.write_cached_features(entry_path, features)
        return features.reshape(len(texts), -1)

    def _compute_features(self, texts: Sequence[str], input_type: str) -> np.ndarray:
        source = json.loads(self.source_json)
        register_tuned_weights(source, self.tuned_weights)
        device = resolve_device()
        prefers_torch = len(texts) >= MIN_BFLOAT16_TEXT_COUNT and precision.is_cpu_bfloat16_enabled()
        network = _load_cached_network(self.source_json, device, device == "cpu" and not prefers_torch)
        text_format = network.text_format
        if not (text_format and source.get(CHUNKED_KEY)):
            return network.encode_texts(texts, input_type)
        text_chunks = chunks.split_texts(text_format, texts, text_format.count_available_tokens(input_type))
        features = text_chunks.pool_features(network.encode_texts(text_chunks.texts, input_type))
        if input_type == "text":
            features[readability.find_unreadable_texts(text_format, texts)] = 0
        return features


@functools.lru_cache(maxsize=4)
def _load_cached_network(source_json: str, device: str, use_onnx: bool) -> OnnxNetwork | TorchNetwork:
    """With `use_onnx`, only a network that cannot be exported runs in torch."""
    source = json.loads(source_json)
    if use_onnx and (exported := onnx_network.load_cached_export(source)):
        return exported
    network = torch_network.load_recorded_network(source, device)
    return (onnx_network.export_network(network, source) if use_onnx else None) or TorchNetwork(network)
