"""Converts a request's features, codes, item ids, images or texts to one representation, `QueryBatch`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from zerobit.model.networks import l2_normalize
from zerobit_service.catalog.encoder_service import EncoderService, can_embed_input
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract.queries import BatchInputRequest, SearchOptions, SingleInputRequest
from zerobit_service.contract.values import as_codes, as_feature_matrix
from zerobit_service.errors import ModelMismatch, NotFound
from zerobit_service.store.rows import EncodedItems


def make_item_not_found_error(item_id: str) -> NotFound:
    return NotFound(f"There is no item with the id {item_id!r:.100}.")


def check_model_digest(snapshot: CatalogSnapshot, digest: str | None) -> None:
    """Raise ModelMismatch unless submitted codes are the current model's. After a swap, `digest` is required."""
    if digest is None and snapshot.catalog_version.model_generation:
        raise ModelMismatch('The model has been swapped, so a code must come with "model", the digest that made it.')
    if digest not in (None, snapshot.model.digest):
        raise ModelMismatch(
            f"The code is from model {digest!s:.64}, but the catalog holds {snapshot.model.digest}. Encode it again."
        )


class QueryBatch(NamedTuple):
    """Those queries of a request that have the same representation. At least `embeddings` or `codes` is set."""

    request_indices: Sequence[int]  # each query's index in the request
    embeddings: np.ndarray | None = None  # (queries, width)
    codes: np.ndarray | None = None  # uint8 (queries, bits / 8), if they were submitted or stored
    rerank_queries: np.ndarray | None = None  # float32 (queries, compact_size), if `embeddings` are reconstructions
    keys: np.ndarray | None = None  # int64 (queries,), if the queries are stored items
    rejected: Sequence[tuple[str, ...]] = ()  # each stored item's rejected classes
    text_prototypes: np.ndarray | None = None  # (queries, width), if the queries are texts and the items are images
    stored: EncodedItems | None = None  # if the queries are stored items

    @property
    def new_item_embeddings(self) -> np.ndarray | None:
        """`embeddings`, if the queries are of the same type as the catalog's items, and are not stored."""
        return self.embeddings if self.stored is None and self.text_prototypes is None else None


class QueryResolver:
    def __init__(self, synchronizer: IndexSynchronizer, encoder_service: EncoderService) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service

    def resolve_queries(
        self, request: SingleInputRequest[Any] | BatchInputRequest[Any]
    ) -> tuple[CatalogSnapshot, list[QueryBatch]]:
        """Return the request's queries and the snapshot that they belong to. Only item ids can give several batches."""
        input_field, inputs = request.get_input_column()
        if input_field == "items":
            return self._resolve_stored_items(inputs)
        snapshot = self._synchronizer.get_current_snapshot()
        model = snapshot.model
        if input_field == "codes":
            check_model_digest(snapshot, vars(request)["model"])
            return snapshot, [QueryBatch(range(len(inputs)), codes=as_codes(inputs, model.bits))]
        if input_field == "features":
            features = as_feature_matrix(inputs, model.dims) if inputs.ndim == 1 else inputs
        elif input_field == "texts" and can_embed_input(model, "image"):
            text_embeddings, _ = self._encoder_service.embed_inputs(model, "words", inputs)
            prototypes = model.embed_descriptions(None, text_embeddings)
            return snapshot, [QueryBatch(range(len(prototypes)), l2_normalize(prototypes), text_prototypes=prototypes)]
        else:
            is_search_text = input_field == "texts" and isinstance(request, SearchOptions)
            input_type = (
                "words" if is_search_text and can_embed_input(model, "words") else input_field.removesuffix("s")
            )
            features, _ = self._encoder_service.embed_inputs(model, input_type, inputs)
        return snapshot, [QueryBatch(range(len(features)), model.embed(features))]

    def _resolve_stored_items(self, item_ids: Sequence[str]) -> tuple[CatalogSnapshot, list[QueryBatch]]:
        """Batch stored items by their most precise representation: features, a quantized embedding, or only a code."""
        with self._synchronizer.begin_read() as (reader, snapshot):
            items = reader.read_items_by_id(item_ids, snapshot.model.bits)
            features = reader.read_features(items.keys)
        indices_by_id = dict(zip(items.ids, range(len(items.ids)), strict=True))
        try:
            item_indices = np.array([indices_by_id[item_id] for item_id in item_ids], np.intp)
        except KeyError as error:
            raise make_item_not_found_error(error.args[0]) from None
        keys = np.array(items.keys, np.int64)[item_indices]
        codes, quantized, is_code_only = (column[item_indices] for column in items.encoded)
        has_features = np.isin(keys, features.keys)
        batches = []

        def append_batch(rows: np.ndarray, embeddings: np.ndarray | None, rerank_queries: np.ndarray | None) -> None:
            rejected = [items.rejected[index] for index in item_indices[rows]]
            batches.append(
                QueryBatch(
                    rows.tolist(),
                    embeddings,
                    codes[rows],
                    rerank_queries,
                    keys[rows],
                    rejected,
                    stored=EncodedItems(codes[rows], quantized[rows], is_code_only[rows]),
                )
            )

        if len(rows := np.flatnonzero(has_features)):
            append_batch(rows, snapshot.model.embed(features.matrix[np.searchsorted(features.keys, keys[rows])]), None)
        if len(rows := np.flatnonzero(~has_features & ~is_code_only)):
            embeddings = snapshot.model.scorer.reconstruct_embeddings(quantized[rows])
            append_batch(rows, embeddings, l2_normalize(quantized[rows].astype(np.float32)))
        if len(rows := np.flatnonzero(is_code_only & ~has_features)):
            append_batch(rows, None, None)
        return snapshot, batches


def restore_request_order(batches: Sequence[QueryBatch], responses_by_batch: Sequence[list[Any]]) -> list[Any]:
    """Merge the batches' responses into one list, in the order of the request's queries."""
    if len(batches) == 1:
        return responses_by_batch[0]
    responses_by_index = {
        request_index: response
        for batch, responses in zip(batches, responses_by_batch, strict=True)
        for request_index, response in zip(batch.request_indices, responses, strict=True)
    }
    return [responses_by_index[request_index] for request_index in range(len(responses_by_index))]
