"""The `Encoder` protocol, its input and output types, and the input validation that all encoders share."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from zerobit.errors import InvalidInput

MAX_TEXT_BYTES = 64 << 10  # of one text, in UTF-8


class EncoderInput(NamedTuple):
    input_type: str  # "image" or "text" for an item; "words" for a class description or a search query
    content: Any  # the bytes of an image file, or a str


class EncoderOutput(NamedTuple):
    features: np.ndarray  # (dims,) float32
    thumbnail: bytes | None = None  # JPEG; only for an image


class Encoder(Protocol):
    """A small, picklable handle to a backbone. The network is loaded on first use and cached per process."""

    @property
    def item_type(self) -> str:
        """The `input_type` of items: "image" or "text"."""

    @property
    def is_pretrained(self) -> bool:
        """Whether `embed` runs a pretrained network, in which case a server calls it in a worker process."""

    @property
    def typical_match_cosine(self) -> float | None:
        """The typical cosine similarity of an item and a matching text, or None if there is no modality gap."""

    def can_embed_text(self) -> bool:
        """Return whether "words" inputs are supported. This may load the backbone, which a trained model avoids."""

    def embed(self, inputs: Sequence[EncoderInput]) -> list[EncoderOutput]:
        """Return one output per input. An invalid input fails the call with an `InvalidInput` that gives its index."""


def find_text_error(text: str) -> str | None:
    """Return why `text` is invalid, as a phrase that completes "the text is", or None if it is valid."""
    if not text.strip():
        return "empty"
    try:
        byte_count = len(text.encode())
    except UnicodeEncodeError:
        return "not valid Unicode"
    if "\0" in text:
        return "not plain text: it contains a NUL character"
    return f"longer than the limit of {MAX_TEXT_BYTES >> 10} KiB" if byte_count > MAX_TEXT_BYTES else None


def make_input_error(inputs: Sequence[EncoderInput], index: int, reason: object) -> InvalidInput:
    """Return the error for `inputs[index]`. The message includes `index` if there are several inputs."""
    noun = "image" if inputs[index].input_type == "image" else "text"
    subject = f"The {noun}" if len(inputs) == 1 else f"{noun.capitalize()} {index} (counting from 0)"
    return InvalidInput(f"{subject} cannot be used: {reason}.")
