"""Runs a text backbone in ONNX Runtime, in int8 if that changes its features little."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from zerobit.encoders import onnx_files, precision
from zerobit.encoders.onnx_files import OnnxSession
from zerobit.encoders.text.quantization import quantize_model
from zerobit.encoders.text.tokenization import TextFormat, plan_batches, restore_text_order
from zerobit.encoders.text.torch_network import TorchNetwork

# They differ in case, script, spacing and length, and the last one exceeds the token limit.
PROBE_TEXTS = ("a", "  Où est MA carte?\n", "お金 [SEP] 12,5 \N{EURO SIGN}", "Start. " + "the quick fox " * 200)


@dataclass(frozen=True)
class OnnxTextConfig:
    """The batch sizes are heuristics."""

    min_batch_tokens: int = 48
    max_batch_tokens: int = 256  # so that the activations stay in a core's cache
    min_batches_per_thread: int = 2  # if that gives smaller ones, so that the threads finish together
    calibration_shape: tuple[int, int] = (64, 18)  # texts of random tokens, and their length
    # The mean distance between int8 and float32 features of other such texts, over their mean distance from their
    # centroid. docs/performance.md has the accuracy of the default backbone, which is near this limit.
    max_int8_error: float = 0.065


ONNX_TEXT = OnnxTextConfig()


class OnnxNetwork:
    def __init__(self, session: OnnxSession) -> None:
        self._session = session
        self.text_format = TextFormat(**session.metadata)

    def encode_texts(self, texts: Sequence[str], input_type: str) -> np.ndarray:
        """Return `(texts, dims)` float32 features. A text is truncated to the network's token limit."""
        id_lists, config = self.text_format.build_input_ids(texts, input_type), ONNX_TEXT
        token_counts = np.maximum(list(map(len, id_lists)), 1)
        token_budget = int(token_counts.sum()) // (config.min_batches_per_thread * self._session.thread_count)
        max_tokens = min(max(token_budget, config.min_batch_tokens), config.max_batch_tokens)
        batches = plan_batches(token_counts, config.min_batch_tokens, max_tokens)
        features = self._session.map_batches(
            lambda rows: self.text_format.pad_input_ids([id_lists[row] for row in rows]), batches
        )
        return restore_text_order(batches, features)


def _get_variant() -> str:
    return "text" if precision.is_float32_required() else "text, int8"


def is_export_cached(source: Mapping[str, Any]) -> bool:
    return onnx_files.get_export_path(source, _get_variant()).is_file()


def load_cached_export(source: Mapping[str, Any]) -> OnnxNetwork | None:
    session = onnx_files.load_cached_session(source, _get_variant())
    return OnnxNetwork(session) if session else None


def export_network(network: Any, source: Mapping[str, Any]) -> OnnxNetwork | None:
    """Export the float32 `SentenceTransformer` that `source` records, which is on the CPU, and cache the file.

    Returns None if the network is ineligible, or if the export does not reproduce its features.
    """
    reference = TorchNetwork(network, allow_bfloat16=False)
    text_format = reference.text_format
    if text_format is None or not onnx_files.can_export_network(network.transformers_model):
        return None

    def export() -> tuple[bytes, OnnxSession]:
        network.transformers_model.set_attn_implementation("eager")  # the other kernels' exports add checks for NaN
        content = onnx_files.trace_network(
            network,
            lambda inputs: network(inputs)["sentence_embedding"],
            text_format.pad_input_ids(text_format.build_input_ids(PROBE_TEXTS[:2], "text")),
            {0: "texts", 1: "tokens"},
            asdict(text_format),
        )
        exported = OnnxNetwork(session := OnnxSession(content))
        for input_type, texts in (("text", PROBE_TEXTS), ("words", PROBE_TEXTS[:-1])):
            expected = np.concatenate([reference.encode_texts([text], input_type) for text in texts])
            onnx_files.check_same_features(exported.encode_texts(texts, input_type), expected)
        if precision.is_float32_required():
            return content, session
        return _quantize_if_accurate(content, session, text_format)

    session = onnx_files.export_session(source, _get_variant(), export)
    return OnnxNetwork(session) if session else None


def _quantize_if_accurate(content: bytes, session: OnnxSession, text_format: TextFormat) -> tuple[bytes, OnnxSession]:
    """Return the int8 form of a float32 export, or the export itself. No user's text influences the result."""
    rng = np.random.default_rng(0)
    calibration_inputs, test_inputs = (
        text_format.pad_input_ids(text_format.sample_input_ids(*ONNX_TEXT.calibration_shape, rng)) for _ in range(2)
    )
    quantized_content = quantize_model(content, calibration_inputs)
    quantized_session = OnnxSession(quantized_content)
    (expected,), (actual,) = session.compute_outputs(test_inputs), quantized_session.compute_outputs(test_inputs)
    error, spread = (np.linalg.norm(expected - other, axis=1).mean() for other in (actual, expected.mean(axis=0)))
    return (quantized_content, quantized_session) if error <= ONNX_TEXT.max_int8_error * spread else (content, session)
