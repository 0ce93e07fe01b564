"""Converts images and texts to features.

A pretrained encoder runs in a worker process, so that the serving process never imports torch. An input type is
"image" or "text" for an item, or "words" for a text that describes a class or a search.
"""

import re
from collections.abc import Sequence

import numpy as np

from zerobit.encoders import EncoderInput, EncoderOutput, create_encoder
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.encoder_pool import EncoderClient, EncoderPool
from zerobit_service.errors import ModelMismatch
from zerobit_service.runtime.cancellation import raise_if_cancelled

_UNSUPPORTED_INPUT_MESSAGES = {
    "image": "This model was not trained on images. Send features instead of an image.",
    "text": "This model was not trained on texts, so a text cannot be one of its items.",
    "words": "This model has no backbone that reads text. Train with one, or send features, attributes or examples.",
}


def can_embed_input(model: Model, input_type: str) -> bool:
    encoder = create_encoder(model.source)
    if encoder is None:
        return False
    return model.has_text_projection if input_type == "words" else input_type == encoder.item_type


def check_same_feature_source(current_model: Model, request_model: Model) -> None:
    """Raise ModelMismatch unless features that were prepared for `request_model` are valid for `current_model`."""
    if current_model is not request_model and not current_model.shares_features_with(request_model):
        raise ModelMismatch("The model was swapped for one with another feature source during this request.")


def _offset_input_index(error: InvalidInput, offset: int) -> InvalidInput:
    """Make the error for an input of a batch that starts at `offset` give that input's index in the request."""
    pattern = r"^(?:The (image|text)|(Image|Text) (\d+) \(counting from 0\))(?= cannot be used)"

    def format_subject(match: re.Match[str]) -> str:
        return f"{(match[1] or match[2]).capitalize()} {offset + int(match[3] or 0)} (counting from 0)"

    error.args = (re.sub(pattern, format_subject, str(error)),)
    return error


class EncoderService:
    """One catalog's thread-safe access to encoders. Without a `shared_pool`, it has one worker process of its own."""

    def __init__(self, shared_pool: EncoderPool | None = None) -> None:
        self._pool = shared_pool or EncoderPool(is_shared=False)
        self._client = EncoderClient()

    def embed_inputs(
        self, model: Model, input_type: str, contents: Sequence[bytes | str]
    ) -> tuple[np.ndarray, list[bytes | None]]:
        """Return float32 `(inputs, dims)` features from the model's training encoder, and each input's thumbnail."""
        encoder = create_encoder(model.source)
        if encoder is None or not can_embed_input(model, input_type):
            raise InvalidInput(_UNSUPPORTED_INPUT_MESSAGES[input_type])
        inputs = [EncoderInput(input_type, content) for content in contents]
        outputs: list[EncoderOutput] = []
        while (start := len(outputs)) < len(inputs):
            raise_if_cancelled()
            worker = self._pool.select_worker(encoder) if encoder.is_pretrained else None
            batch = inputs[start : start + worker.get_batch_size(input_type)] if worker else inputs
            try:
                outputs += worker.embed_batch(self._client, encoder, batch) if worker else encoder.embed(batch)
            except InvalidInput as error:
                raise (_offset_input_index(error, start) if start else error) from None
        features = np.array([output.features for output in outputs], np.float32).reshape(-1, model.dims)
        return features, [output.thumbnail for output in outputs]

    def close(self) -> None:
        if not self._pool.is_shared:
            self._pool.close()
