"""Fine-tunes a text backbone by classification, with torch. `training.finetuning` chooses the examples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch

from zerobit.common.devices import resolve_device
from zerobit.common.progress import ProgressCallback
from zerobit.encoders.text import torch_network
from zerobit.errors import InvalidInput


@dataclass(frozen=True)
class TuningConfig:
    """Hyperparameters of the optimiser and the loss. docs/finetuning.md says which data they were chosen on."""

    learning_rate: float = 1e-4  # AdamW's peak, for a network of `reference_width`; it is lower for a wider one
    reference_width: int = 384
    head_learning_rate: float = 1e-3
    warmup_fraction: float = 0.1  # of a round's steps; the rate then falls linearly to zero
    batch_size: int = 32
    max_batch_tokens: int = 4_096  # bounds memory for long texts
    masked_fraction: float = 0.1  # of the tokens
    cosine_scale: float = 20.0
    # Of the change in the weights. Half of it keeps the gain, and preserves more for classes that are added later.
    exported_fraction: float = 0.5


TUNING = TuningConfig()


class TuningExamples(NamedTuple):
    texts: list[str]
    input_types: list[str]  # "text" or "words"
    candidates: np.ndarray  # bool (texts, classes + 1): the classes that a text may have; the last is no class
    class_directions: np.ndarray  # (classes, dims), where the head starts
    no_class_cosine: float  # the fixed cosine with which no class competes


class TextTuner:
    """A private float32 copy of a backbone, with a class head. Its token embeddings stay frozen."""

    def __init__(self, source: Mapping[str, Any], seed: int) -> None:
        self._network = network = torch_network.load_recorded_network(source, resolve_device())
        if not torch_network.starts_with_transformer(network):
            raise InvalidInput(
                f"Fine-tuning needs a transformer, and {source['backbone']} is a static or router model."
            )
        network.transformers_model.get_input_embeddings().requires_grad_(False)
        self._parameters = {name: values for name, values in network.named_parameters() if values.requires_grad}
        self._initial_values = {name: values.detach().clone() for name, values in self._parameters.items()}
        self._rng = np.random.default_rng(seed)

    def run_epochs(self, examples: TuningExamples, epoch_count: int, report_progress: ProgressCallback) -> None:
        """Minimise `-log P(candidates | text)`, where a logit is a scaled cosine with a class's direction."""
        texts, input_types, candidates, class_directions, no_class_cosine = examples
        config, network = TUNING, self._network
        prompts = {input_type: torch_network.get_prompt(network, input_type) for input_type in set(input_types)}
        texts = [prompts[input_type] + text for text, input_type in zip(texts, input_types, strict=True)]
        token_counts = torch_network.count_tokens(network, texts)
        batches = [batch for _ in range(epoch_count) for batch in self._plan_epoch(token_counts)]
        head = torch.tensor(class_directions, dtype=torch.float32, device=network.device, requires_grad=True)
        learning_rate = config.learning_rate * min(config.reference_width / head.shape[1], 1) ** 2
        optimizer = torch.optim.AdamW(self._parameters.values(), learning_rate, fused=True)
        optimizer.add_param_group({"params": [head], "lr": config.head_learning_rate})
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: min((step + 1) / (config.warmup_fraction * len(batches)), 1 - step / len(batches))
        )
        network.eval()  # masking regularises as dropout would, in less time
        for step, rows in enumerate(batches):
            report_progress(step / len(batches))
            embeddings = torch.nn.functional.normalize(self._embed_masked_texts([texts[row] for row in rows]))
            cosines = embeddings @ torch.nn.functional.normalize(head).T
            logits = config.cosine_scale * torch.nn.functional.pad(cosines, (0, 1), value=no_class_cosine)
            is_excluded = torch.as_tensor(~candidates[rows], device=network.device)
            losses = logits.logsumexp(1) - logits.masked_fill(is_excluded, -torch.inf).logsumexp(1)
            optimizer.zero_grad()
            (losses.sum() / config.batch_size).backward()
            torch.nn.utils.clip_grad_norm_(self._parameters.values(), 1.0)
            optimizer.step()
            scheduler.step()

    def _plan_epoch(self, token_counts: np.ndarray) -> list[np.ndarray]:
        """Return shuffled batches of texts of similar length."""
        order = np.argsort(-token_counts - self._rng.random(len(token_counts)))
        batches = []
        while len(order):
            size = np.clip(TUNING.max_batch_tokens // token_counts[order[0]], 1, TUNING.batch_size)
            batches.append(order[:size])
            order = order[size:]
        return [batches[index] for index in self._rng.permutation(len(batches))]

    def _embed_masked_texts(self, texts: list[str]) -> torch.Tensor:
        tokenizer, inputs = self._network.tokenizer, dict(self._network.preprocess(texts))
        if tokenizer.mask_token_id is not None:
            token_ids = inputs["input_ids"].numpy()
            is_masked = self._rng.random(token_ids.shape) < TUNING.masked_fraction
            token_ids[is_masked & ~np.isin(token_ids, tokenizer.all_special_ids)] = tokenizer.mask_token_id
        device = self._network.device
        inputs = {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}
        return self._network(inputs)["sentence_embedding"]

    def export_weights(self) -> np.ndarray:
        """Return a uint8 safetensors file with each parameter's float16 difference from the original."""
        differences = {
            name: (TUNING.exported_fraction * (values.detach() - self._initial_values[name])).half().cpu().contiguous()
            for name, values in self._parameters.items()
        }
        return np.frombuffer(safetensors.torch.save(differences), np.uint8)
