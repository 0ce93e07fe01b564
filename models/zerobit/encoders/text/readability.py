"""Finds the texts that a backbone's vocabulary does not cover. Their features are zero, which no class matches."""

from collections.abc import Sequence

import numpy as np

from zerobit.encoders.text.tokenization import TextFormat

MAX_UNKNOWN_FRACTION = 1 / 3  # of a text's letters and digits; a heuristic
UNREADABLE_TEXT_ADVICE = (
    "Train with a multilingual backbone, such as sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2."
)


def find_unreadable_texts(text_format: TextFormat, texts: Sequence[str]) -> np.ndarray:
    """Return bool `(texts,)`. ASCII texts are not tokenized, and count as readable."""
    return np.array([not text.isascii() and _is_unreadable(text_format, text) for text in texts], bool)


def _is_unreadable(text_format: TextFormat, text: str) -> bool:
    """A text without letters or digits, such as an emoji, is unreadable if it has any unknown token."""
    encoding = text_format.tokenize_text(text)
    unknown_text = "".join(
        text[start:end]
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token_id == text_format.unknown_token_id
    )
    if letter_count := sum(map(str.isalnum, text)):
        return sum(map(str.isalnum, unknown_text)) > MAX_UNKNOWN_FRACTION * letter_count
    return bool(unknown_text)


def format_unreadable_warning(item_ids: Sequence[str]) -> str:
    return (
        f"The backbone cannot read {len(item_ids):,} of the texts, such as {', '.join(item_ids[:5])}. "
        f"They get probability 0 for every class. {UNREADABLE_TEXT_ADVICE}"
    )
