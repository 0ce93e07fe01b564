"""A validated batch of items in columnar form, which upserts and imports encode and store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from zerobit.common.arrays import as_features
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.contract import values
from zerobit_service.contract.items import Upsert
from zerobit_service.contract.label_sets import as_confirmations
from zerobit_service.store.rows import EncodedItems

# A matrix with a row for every item, a list in which None marks an item without a value, or None if no item has one.
type SparseColumn = np.ndarray | Sequence[Any] | None


@dataclass
class ItemBatch:
    """Items that each have either a feature vector or a binary code."""

    ids: Sequence[str]
    has_features: np.ndarray  # bool (items,); false for an item that has a code instead
    features: np.ndarray  # float32 (items with features, dims)
    codes: np.ndarray  # uint8 (items without features, bits / 8)
    classes: Sequence[str | None]  # as in `Annotation.confirmed`
    metadata: Sequence[str]  # JSON objects
    thumbnails: Sequence[bytes | None] | None = None
    quantized: Sequence[bytes | None] | None = None  # from an export: the quantized embedding for each row of `codes`
    model_digest: str | None = None  # of the model that produced `codes`
    rejected: Sequence[tuple[str, ...]] | None = None  # from an export: the negative labels
    label_ranks: Sequence[int | None] | None = None  # from an export: a later label has a higher rank
    texts: Sequence[str | None] | None = None  # the texts that `features` were computed from

    @classmethod
    def from_request(cls, request: Upsert, dims: int, bits: int) -> ItemBatch:
        """Convert a validated `request` whose images and texts have already been embedded as features."""
        return cls(
            request.ids,
            *_stack_features_and_codes(request.ids, request.features, request.codes, dims, bits),
            request.confirmations,
            request.metadata_jsons,
            request.thumbnails,
            model_digest=request.model,
            texts=request.texts,
        )

    @classmethod
    def from_columns(
        cls,
        ids: Sequence[Any],
        model: Model,
        *,
        features: SparseColumn,
        codes: SparseColumn,
        classes: Sequence[Any] | None,
        metadata: Sequence[Mapping[str, Any] | None] | None,
        thumbnails: Sequence[bytes | None] | None,
    ) -> ItemBatch:
        """Validate untrusted columns of equal length, with the validators that `Upsert` uses.

        `features` is `(items, model.dims)` and `codes` is uint8 `(items, model.bits / 8)`, or they are lists of such
        rows and None. An item's code is read only if it has no features.
        """
        valid_ids = values.as_ids(ids)
        if thumbnails is not None:
            values.check_thumbnail_column(thumbnails, valid_ids)
        return cls(
            valid_ids,
            *_stack_features_and_codes(valid_ids, features, codes, model.dims, model.bits),
            as_confirmations(classes) if classes and classes.count(None) < len(ids) else [None] * len(ids),
            values.serialize_metadata_column(metadata, valid_ids),
            thumbnails,
        )

    @classmethod
    def from_features(cls, features: np.ndarray) -> ItemBatch:
        """Wrap float32 `(items, dims)` features in a batch that can be encoded but not stored."""
        return cls([""] * len(features), np.ones(len(features), bool), features, np.empty((0, 0), np.uint8), (), ())

    def expand_code_column(self, code_values: Sequence[Any]) -> list[Any]:
        """Expand one value per row of `codes` to one per item, with None for the items that have features."""
        remaining_values = iter(code_values)
        return [None if has_features else next(remaining_values, None) for has_features in self.has_features.tolist()]

    def encode(self, model: Model) -> EncodedItems:
        """Compute each item's code and quantized embedding.

        An item without features takes its embedding from `quantized`, or else gets an estimate from its code.
        """
        item_count = len(self.ids)
        codes = np.empty((item_count, model.bits // 8), np.uint8)
        quantized = np.empty((item_count, model.compact_size), np.int8)
        is_code_only = ~self.has_features
        if len(self.features):
            embeddings = model.embed(self.features)
            codes[self.has_features] = model.codes(embeddings)
            quantized[self.has_features] = model.compact(embeddings)
        if len(self.codes):
            codes[is_code_only] = input_codes = values.as_codes(self.codes, model.bits)
            quantized[is_code_only] = model.compact(model.from_codes(input_codes))
            for row, embedding_bytes in zip(np.flatnonzero(is_code_only), self.quantized or (), strict=False):
                if embedding_bytes is not None:
                    quantized[row] = np.frombuffer(embedding_bytes, np.int8)
                    is_code_only[row] = False
        return EncodedItems(codes, quantized, is_code_only)


def _stack_features_and_codes(
    ids: Sequence[str], features: SparseColumn, codes: SparseColumn, dims: int, bits: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Validate both columns, and return the `has_features`, `features` and `codes` of an ItemBatch."""
    empty_features = np.empty((0, dims), np.float32)
    empty_codes = np.empty((0, bits // 8), np.uint8)
    if isinstance(features, np.ndarray):
        return np.ones(len(ids), bool), as_features(features, dims), empty_codes
    if isinstance(codes, np.ndarray) and codes.shape[1:] == (bits // 8,):
        return np.zeros(len(ids), bool), empty_features, values.as_codes(codes, bits)
    features = features or [None] * len(ids)
    has_features = np.array([vector is not None for vector in features], bool)
    rows = list(_iter_validated_rows(ids, features, [None] * len(ids) if codes is None else codes, dims, bits))
    return (
        has_features,
        np.concatenate([empty_features, *compress(rows, has_features)]),
        np.concatenate([empty_codes, *compress(rows, ~has_features)]),
    )


def _iter_validated_rows(
    ids: Sequence[str], features: Sequence[Any], codes: Sequence[Any] | np.ndarray, dims: int, bits: int
) -> Iterator[np.ndarray]:
    """Yield each item's features as float32 `(1, dims)`, or else its code as uint8 `(1, bits / 8)`."""
    for index, (vector, code) in enumerate(zip(features, codes, strict=True)):
        try:
            if vector is not None:
                yield values.as_feature_vector(vector, dims)[None]
            elif code is not None:
                yield values.as_codes([code], bits)
            else:
                raise InvalidInput("Expected features or a code, got neither.")
        except InvalidInput as error:
            raise values.make_item_error(index, ids[index], error) from None
