"""Splits a text that exceeds a backbone's token limit into chunks, whose mean embedding represents it.

Paragraphs count equally, whatever their length, and a repeated sentence counts once, so that a long preamble or a
quoted reply does not outweigh a short request. A feature source records that it uses this scheme, so its output must
never change.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from zerobit.encoders.text.tokenization import TextFormat

FULL_WEIGHT_TOKEN_COUNT = 8  # a shorter chunk, such as a greeting, counts in proportion to its length; not tuned
_PARAGRAPH_BREAK = re.compile(r"\n\s*\n")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+")


class TextChunks(NamedTuple):
    texts: list[str]
    weights: np.ndarray  # float32 (chunks,); those of one text sum to 1
    offsets: np.ndarray  # (texts + 1,): where each text's chunks start

    def pool_features(self, features: np.ndarray) -> np.ndarray:
        """Reduce `(chunks, dims)` `features` to `(texts, dims)` weighted means, which keep the chunks' mean norm."""
        if len(features) == len(self.offsets) - 1:
            return features
        starts = self.offsets[:-1]
        means = np.add.reduceat(self.weights[:, None] * features, starts)
        norms = np.add.reduceat(self.weights * np.linalg.norm(features, axis=1), starts)
        is_split = np.diff(self.offsets) > 1
        means[is_split] *= (norms / np.maximum(np.linalg.norm(means, axis=1), 1e-30))[is_split, None]
        return means


def split_texts(text_format: TextFormat, texts: Sequence[str], max_token_count: int) -> TextChunks:
    """Return chunks of at most `max_token_count` tokens, without special tokens. A text that fits is one chunk."""
    chunk_texts, weights, offsets = [], [], [0]
    for text in texts:
        # A token has at least one byte, and a tokenizer may add one for the start of the text.
        is_short = len(text.encode()) < max_token_count
        if is_short or len(_find_token_starts(text_format, text)) <= max_token_count:
            chunks = [(text, 1.0)]
        else:
            chunks = list(_iter_chunks(text_format, text, max_token_count))
        total_weight = sum(weight for _, weight in chunks)
        chunk_texts += [chunk_text for chunk_text, _ in chunks]
        weights += [weight / total_weight for _, weight in chunks]
        offsets.append(len(chunk_texts))
    return TextChunks(chunk_texts, np.array(weights, np.float32), np.array(offsets))


def _find_token_starts(text_format: TextFormat, text: str) -> list[int]:
    return [start for start, _ in text_format.tokenize_text(text).offsets]


def _iter_paragraphs(text: str) -> Iterator[str]:
    """Yield each paragraph without the sentences that have occurred before."""
    known_sentences: set[str] = set()
    for paragraph in _PARAGRAPH_BREAK.split(text):
        sentences = [part for part in dict.fromkeys(_SENTENCE_BREAK.split(paragraph)) if part not in known_sentences]
        known_sentences.update(part for part in sentences if part.endswith((".", "!", "?")))
        yield " ".join(sentences)


def _iter_chunks(text_format: TextFormat, text: str, max_token_count: int) -> Iterator[tuple[str, float]]:
    """Yield each chunk with its weight. A paragraph is cut at the last space that fits, or else inside a word."""
    for paragraph in _iter_paragraphs(text):
        token_starts, first_token = _find_token_starts(text_format, paragraph), 0
        while first_token < len(token_starts):
            start, end, end_token = token_starts[first_token], len(paragraph), first_token + max_token_count
            if end_token < len(token_starts):
                end = token_starts[end_token]
                if (space_index := paragraph.rfind(" ", start + 1, end + 1)) > 0:
                    end, end_token = space_index, bisect_left(token_starts, space_index)
            token_count = min(end_token, len(token_starts)) - first_token
            yield paragraph[start:end], min(token_count / FULL_WEIGHT_TOKEN_COUNT, 1)
            first_token = end_token
