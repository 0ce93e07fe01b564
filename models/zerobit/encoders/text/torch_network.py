"""Loads a sentence-transformers model, checks its files, and runs it in torch on any device."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from zerobit.common.sources import TUNED_KEY, register_tuned_weights
from zerobit.encoders import checkpoints, libraries, precision
from zerobit.encoders.text import sentence_modules
from zerobit.encoders.text.tokenization import TextFormat, plan_batches, restore_text_order
from zerobit.errors import InvalidInput

# The names under which checkpoints store their prompts, in order of preference.
PROMPT_NAMES_BY_INPUT_TYPE = {"text": ("document", "passage", "corpus"), "words": ("query",)}


@dataclass(frozen=True)
class TextBatchingConfig:
    """Batch sizes of the text encoder. They are heuristics for throughput, and affect features only by rounding."""

    default_batch_size: int = 32  # texts per batch if tokens are not counted; this many texts or fewer are one batch
    cpu_token_budget: int = 1_024  # tokens per batch on a CPU, including padding
    accelerator_token_budget: int = 16_384  # the same on any other device
    min_batch_size: int = 8  # texts per batch, even if they exceed the token budget


TEXT_BATCHING = TextBatchingConfig()


class TunedWeightsNotLoaded(InvalidInput):
    """An encoder that was sent without its tuned weights has reached a process that has not loaded them."""


class TorchNetwork:
    """Runs a `SentenceTransformer`. With `allow_bfloat16`, that may be cast in place."""

    def __init__(self, network: Any, allow_bfloat16: bool = True) -> None:
        self._network = network
        self._precision_context: precision.PrecisionContextFactory = nullcontext
        self.text_format = read_text_format(network)
        if allow_bfloat16 and starts_with_transformer(network):
            self._precision_context = precision.enable_bfloat16(network.transformers_model)

    def encode_texts(self, texts: Sequence[str], input_type: str) -> np.ndarray:
        """Return `(texts, dims)` float32 features. A text is truncated to the network's token limit."""
        network = self._network
        # Without `prompt_name`, these two methods use an empty prompt instead of a "passage" or default prompt.
        encode = network.encode_query if input_type == "words" else network.encode_document
        options = {"prompt_name": _get_prompt_name(network, input_type), "show_progress_bar": False}
        batches = self._plan_batches(texts)
        with self._precision_context():
            features = [encode([texts[row] for row in rows], batch_size=len(rows), **options) for rows in batches]
        return restore_text_order(batches, features)

    def _plan_batches(self, texts: Sequence[str]) -> list[np.ndarray]:
        """sentence-transformers sorts by character count instead of token count, which pads about 25% more."""
        config, network = TEXT_BATCHING, self._network
        if len(texts) <= config.default_batch_size or not starts_with_transformer(network):
            return np.array_split(np.arange(len(texts)), -(-len(texts) // config.default_batch_size))
        budget = config.cpu_token_budget if network.device.type == "cpu" else config.accelerator_token_budget
        return plan_batches(count_tokens(network, texts), budget, budget, config.min_batch_size)


def read_text_format(network: Any) -> TextFormat | None:
    """Return None for a router, a static model or a slow tokenizer, which give no token offsets."""
    if not (starts_with_transformer(network) and network.tokenizer.is_fast):
        return None
    prompts = {input_type: get_prompt(network, input_type) for input_type in PROMPT_NAMES_BY_INPUT_TYPE}
    return TextFormat.from_tokenizer(network.tokenizer, network.max_seq_length, prompts)


def _get_prompt_name(network: Any, input_type: str) -> str | None:
    defined_names = (name for name in PROMPT_NAMES_BY_INPUT_TYPE[input_type] if network.prompts.get(name))
    return next(defined_names, network.default_prompt_name)


def get_prompt(network: Any, input_type: str) -> str:
    return network.prompts.get(_get_prompt_name(network, input_type)) or ""


def count_tokens(network: Any, texts: Sequence[str]) -> np.ndarray:
    """Return the `(texts,)` lengths after truncation, which are at least 1."""
    return np.maximum(network.tokenizer(list(texts), truncation=True, return_length=True)["length"], 1)


def load_recorded_network(source: Mapping[str, Any], device: str) -> Any:
    """Load the float32 `SentenceTransformer` that `source` records, with its tuned weights if it has any."""
    tuned_weights = register_tuned_weights(source, None)
    if TUNED_KEY in source and tuned_weights is None:
        raise TunedWeightsNotLoaded("The backbone was fine-tuned, and the model that has its weights is not loaded.")
    directory = checkpoints.find_recorded_checkpoint(source["backbone"], source["revision"], source["weights"], "text")
    with libraries.translate_backbone_errors(source["backbone"]):
        network = load_network(directory, device)
        if tuned_weights is not None:
            import safetensors.torch

            for name, difference in safetensors.torch.load(tuned_weights.tobytes()).items():
                network.get_parameter(name).data += difference.to(device)
    return network


def starts_with_transformer(network: Any) -> bool:
    """Return False for a router too, whose `tokenizer` and `transformers_model` belong to only one of its routes."""
    from sentence_transformers.base.modules import Transformer

    return isinstance(network[0], Transformer)


def load_network(directory: Path, device: str) -> Any:
    """Load the `SentenceTransformer` in `directory` on `device`, and check its weights and vocabulary."""
    sentence_transformers = libraries.import_library("sentence_transformers", "text")
    libraries.import_transformers()
    import torch

    if not (directory / "modules.json").exists():
        raise InvalidInput(
            f"{directory} is neither an image backbone nor a sentence-transformers model: it lacks modules.json, "
            "which specifies how to pool the outputs. Use a model that was trained to embed sentences."
        )
    network = sentence_transformers.SentenceTransformer(
        str(directory),
        device=device,
        trust_remote_code=False,
        local_files_only=True,
        model_kwargs={"use_safetensors": True, "dtype": torch.float32},
    )
    transformer_class = sentence_transformers.base.modules.Transformer
    loaded_modules = [module for module in network.modules() if isinstance(module, transformer_class)]
    saved_modules = [module for module in sentence_modules.list_modules(directory) if module.is_transformer]
    for loaded_module, saved_module in zip(loaded_modules, saved_modules, strict=True):
        _check_weights(loaded_module, saved_module.directory)
        _check_vocabulary(loaded_module.tokenizer, saved_module.directory)
    return network


def _check_weights(module: Any, directory: Path) -> None:
    """Raise `InvalidInput` if the checkpoint lacks weights, which transformers would initialise at random.

    sentence-transformers discards the list of missing keys, so this loads the checkpoint again.
    """
    _, loading_info = type(module.model).from_pretrained(
        directory, config=module.model.config, dtype="auto", use_safetensors=True, output_loading_info=True
    )
    # Checkpoints often omit the pooler, which a module that outputs token embeddings never reads.
    is_pooler_used = any(config["method_output_name"] == "pooler_output" for config in module.modality_config.values())
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if is_pooler_used or "pooler" not in key):
        raise InvalidInput(f"The backbone in {directory} lacks weights, such as {missing_keys[0]}.")


def _check_vocabulary(tokenizer: Any, directory: Path) -> None:
    """Without a vocabulary file, transformers maps every word to the unknown token. A byte tokenizer needs none."""
    file_names = list(getattr(tokenizer, "vocab_files_names", {}).values())
    if file_names and not any((directory / name).is_file() for name in ("tokenizer.json", *file_names)):
        raise InvalidInput(f"The backbone in {directory} lacks its tokenizer's vocabulary, such as {file_names[0]}.")
