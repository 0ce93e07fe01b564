"""Provides features for a swap's new model: the stored ones if they are compatible, or else embedded stored texts."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from zerobit.model import Model
from zerobit_service.catalog.encoder_service import EncoderService, can_embed_input
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ReencodingSources, StoredFeatures


class FeatureReencoder:
    """`same_features` is the user's assertion that the two models have the same feature source."""

    def __init__(
        self, old_model: Model, new_model: Model, same_features: bool, encoder_service: EncoderService
    ) -> None:
        self._model = new_model
        self._encoder_service = encoder_service
        has_same_width = old_model.dims == new_model.dims
        self.sources = ReencodingSources(
            can_reuse_features=has_same_width and (same_features or new_model.shares_features_with(old_model)),
            can_embed_texts=can_embed_input(new_model, "text"),
        )
        # The swap plan is built twice, the second time under the write lock.
        self.embed_texts_cached = cache(self._embed_texts)

    def _embed_texts(self, input_type: str, texts: tuple[str, ...]) -> np.ndarray:
        """Return float32 `(texts, dims)` features from the new model's encoder."""
        return self._encoder_service.embed_inputs(self._model, input_type, texts)[0]

    def read_stored_inputs(
        self, reader: CatalogReader, keys: Sequence[int] | np.ndarray
    ) -> tuple[StoredFeatures, dict[int, str]]:
        """Return the reusable features of the items `keys`, and the remaining items' texts by key."""
        features = reader.read_features(keys if self.sources.can_reuse_features else ())
        missing_keys = np.setdiff1d(keys, features.keys) if self.sources.can_embed_texts else ()
        return features, reader.read_texts(missing_keys) if len(missing_keys) else {}

    def embed_missing_features(self, features: StoredFeatures, texts: dict[int, str]) -> StoredFeatures:
        """Embed `texts` and merge the result into `features`, in key order.

        This is separate from `read_stored_inputs` so that no transaction is open while the backbone runs.
        """
        if not texts:
            return features
        keys = np.r_[features.keys, list(texts)].astype(np.int64)
        text_features = self._embed_texts("text", tuple(texts.values()))
        matrix = np.r_[features.matrix.reshape(-1, self._model.dims), text_features]
        key_order = keys.argsort()
        return StoredFeatures(keys[key_order].tolist(), matrix[key_order])
