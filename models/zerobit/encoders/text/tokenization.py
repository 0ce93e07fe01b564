"""A text backbone's tokenizer, prompts and length limit, and batches of similar length. It does not need torch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from zerobit.encoders.libraries import import_library

SIMILAR_LENGTH_RATIO = 0.8  # of a batch's shortest text to its longest; a heuristic that bounds padding


@dataclass(frozen=True)
class TextFormat:
    """How a backbone converts a text to tokens. The fields are JSON-serialisable."""

    tokenizer_json: str = field(repr=False)  # in the format of the tokenizers library
    max_token_count: int  # including the prompt and the special tokens
    unknown_token_id: int | None
    padding_token_id: int | None
    prompts: dict[str, str]  # by input type

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, max_token_count: int, prompts: dict[str, str]) -> Self:
        """`tokenizer` is one of transformers' fast tokenizers."""
        tokenizer_json = tokenizer.backend_tokenizer.to_str()
        return cls(tokenizer_json, max_token_count, tokenizer.unk_token_id, tokenizer.pad_token_id, prompts)

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = import_library("tokenizers", "text").Tokenizer.from_str(self.tokenizer_json)
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def tokenize_text(self, text: str) -> Any:
        """Return the `tokenizers.Encoding` of all of `text`, without a prompt or special tokens."""
        return self._tokenizer.encode(text, add_special_tokens=False)

    def count_available_tokens(self, input_type: str) -> int:
        """Return the number of tokens that the prompt and the special tokens leave for a text, which is at least 1."""
        return max(self.max_token_count - len(self._tokenizer.encode(self.prompts[input_type].strip())), 1)

    def build_input_ids(self, texts: Sequence[str], input_type: str) -> list[list[int]]:
        """Return the network's input for each text, truncated to `max_token_count`."""
        tokenizer, prompt = self._tokenizer, self.prompts[input_type]
        encodings = tokenizer.encode_batch_fast([prompt + text for text in texts], add_special_tokens=False)
        for encoding in encodings:
            encoding.truncate(self.max_token_count - tokenizer.num_special_tokens_to_add(False))
        return [tokenizer.post_process(encoding).ids for encoding in encodings]

    def pad_input_ids(self, id_lists: list[list[int]], min_length: int = 1) -> dict[str, np.ndarray]:
        """Return the network's int64 `(texts, tokens)` inputs, by name."""
        lengths = np.array(list(map(len, id_lists)))
        mask = np.arange(max(lengths.max(), min_length)) < lengths[:, None]
        input_ids = np.full(mask.shape, self.padding_token_id or 0, np.int64)
        input_ids[mask] = np.concatenate(id_lists)
        return {"input_ids": input_ids, "attention_mask": mask.astype(np.int64)}

    def sample_input_ids(self, text_count: int, token_count: int, rng: np.random.Generator) -> list[list[int]]:
        """Return texts of random tokens. Ids are log-uniform, because a vocabulary lists frequent tokens first."""
        vocabulary_size = self._tokenizer.get_vocab_size()
        first_id = vocabulary_size / 30  # skips reserved tokens and rare characters
        ids = np.exp(rng.uniform(np.log(first_id), np.log(vocabulary_size), (text_count, token_count))).astype(int)
        first_token, *_, last_token = self.build_input_ids(["a a"], "text")[0]  # the special tokens, if there are any
        ids[:, 0], ids[:, -1] = first_token, last_token
        return ids.tolist()


def plan_batches(token_counts: np.ndarray, min_tokens: int, max_tokens: int, min_size: int = 1) -> list[np.ndarray]:
    """Partition the indices of the positive `token_counts` into batches, longest texts first.

    With padding, a batch has up to `max_tokens`, unless it needs more for `min_size` texts. It takes texts of a
    dissimilar length only to reach `min_tokens`.
    """
    indices = np.argsort(-token_counts, kind="stable")
    negated_counts = -token_counts[indices]
    batches, start = [], 0
    while start < len(indices):
        length = -int(negated_counts[start])
        similar_count = int(negated_counts.searchsorted(-int(SIMILAR_LENGTH_RATIO * length), "right")) - start
        size = max(min(similar_count, max_tokens // length), min_tokens // length, min_size)
        batches.append(indices[start : start + size])
        start += size
    return batches


def restore_text_order(batches: list[np.ndarray], batch_features: list[np.ndarray]) -> np.ndarray:
    """Return the float32 `(texts, dims)` features of all `batches`, in the order of the texts."""
    return np.concatenate(batch_features, dtype=np.float32)[np.concatenate(batches).argsort()]
