"""Handlers that encode and classify queries."""

from collections.abc import Sequence

import numpy as np

from zerobit.encoders.text.readability import UNREADABLE_TEXT_ADVICE
from zerobit.model.acceptance import predict_accepted_classes
from zerobit.model.classes import Classes
from zerobit_service.catalog.auditing.traffic import RecentQueries
from zerobit_service.catalog.queries.explanations import explain_prediction
from zerobit_service.catalog.queries.query_resolver import QueryBatch, QueryResolver, restore_request_order
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract import queries as contract
from zerobit_service.contract.request import handles
from zerobit_service.index.predictions.segment_predictions import predict_unindexed_items
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.runtime.gc_control import call_without_gc
from zerobit_service.store.rows import split_rows


class ClassificationHandlers:
    def __init__(self, query_resolver: QueryResolver, recent_queries: RecentQueries) -> None:
        self._query_resolver = query_resolver
        self._recent_queries = recent_queries

    @handles(contract.Encode)
    def encode_query(self, request: contract.Encode) -> contract.EncodeResponse:
        return self.encode_batch(request)["results"][0]

    @handles(contract.EncodeBatch)
    def encode_batch(self, request: contract.Encode | contract.EncodeBatch) -> contract.EncodeBatchResponse:
        snapshot, (queries,) = self._query_resolver.resolve_queries(request)
        assert queries.embeddings is not None
        codes = split_rows(snapshot.model.codes(queries.embeddings))
        digest = snapshot.model.digest
        return {"results": [{"code": code.hex(), "model": digest} for code in codes], "model": digest}

    @handles(contract.Classify)
    def classify_query(self, request: contract.Classify) -> contract.ClassifyResponse:
        return self.classify_batch(request)["results"][0]

    @handles(contract.ClassifyBatch)
    def classify_batch(self, request: contract.Classify | contract.ClassifyBatch) -> contract.ClassifyBatchResponse:
        snapshot, batches = self._query_resolver.resolve_queries(request)
        responses_by_batch = [_classify_queries(snapshot, queries, request) for queries in batches]
        for queries, responses in zip(batches, responses_by_batch, strict=True):
            if queries.new_item_embeddings is not None:
                self._recent_queries.add_queries(snapshot.model, queries.new_item_embeddings)
            if snapshot.registry.predictor.policy:
                for response, name in zip(responses, _list_accepted_classes(snapshot, queries), strict=True):
                    response["accepted"] = response["predictions"][0]["class"] == name
        return {"results": restore_request_order(batches, responses_by_batch)}


def _list_accepted_classes(snapshot: CatalogSnapshot, queries: QueryBatch) -> list[str | None]:
    """Return the class that the policy accepts for each query, among all classes, or None."""
    model, predictor = snapshot.model, snapshot.registry.predictor
    if queries.stored:
        predictions = predict_unindexed_items(
            queries.stored.quantized, queries.stored.code_only, queries.rejected, predictor
        )
        return [entry["class"] if entry and entry["accepted"] else None for entry in predictions]
    if queries.new_item_embeddings is None or predictor.policy is None:
        return [None] * len(queries.request_indices)
    quantized = model.compact(queries.new_item_embeddings)
    indices = predict_accepted_classes(model, predictor.classes, predictor.policy, quantized)
    return [predictor.classes.names[index] if index >= 0 else None for index in indices.tolist()]


def _classify_queries(
    snapshot: CatalogSnapshot, queries: QueryBatch, options: contract.ClassifyOptions
) -> list[contract.ClassifyResponse]:
    """Classify a batch. A stored item's rejected classes are excluded, unless that would leave no class."""
    classes = snapshot.registry.select_classes(options.among, options.classes)
    embeddings = queries.embeddings
    is_code_only = embeddings is None
    if queries.stored:  # the input of the item's stored prediction, so that the two agree
        embeddings = snapshot.model.scorer.reconstruct_embeddings(queries.stored.quantized, queries.stored.code_only)
    elif embeddings is None:
        assert queries.codes is not None
        embeddings = snapshot.model.from_codes(queries.codes)
    keys = [None] * len(embeddings) if queries.keys is None else queries.keys.tolist()
    responses = call_without_gc(_classify_embeddings, snapshot, embeddings, keys, classes, is_code_only, options)
    for row, rejected_names in enumerate(queries.rejected):
        if not rejected_names:
            continue
        allowed_mask = np.array([name not in rejected_names for name in classes.names])
        if allowed_mask.any():
            (responses[row],) = _classify_embeddings(
                snapshot, embeddings[[row]], [keys[row]], classes.select(allowed_mask), is_code_only, options
            )
        elif snapshot.model.multi_label:
            responses[row]["labels"] = []
    for row in np.flatnonzero(~embeddings.any(axis=1)).tolist():
        responses[row]["warning"] = f"The backbone cannot read this text. {UNREADABLE_TEXT_ADVICE}"
    return responses


def _classify_embeddings(
    snapshot: CatalogSnapshot,
    embeddings: np.ndarray,
    keys: Sequence[int | None],
    classes: Classes,
    is_code_only: bool,
    options: contract.ClassifyOptions,
) -> list[contract.ClassifyResponse]:
    """Return one response per row of the `(queries, width)` `embeddings`."""
    k = options.k
    top_count = max(k, 2) if options.explain else k  # an explanation needs the runner-up
    result = snapshot.model.classify(embeddings, classes, top_count, from_codes=is_code_only)
    columns = result.indices, result.probabilities, classes.seen[result.indices], result.novelty
    result_rows = zip(*(column.tolist() for column in columns), strict=True)
    responses: list[contract.ClassifyResponse] = []
    for row, (class_indices, probabilities, seen_flags, novelty) in enumerate(result_rows):
        predictions: list[contract.ClassPrediction] = [
            {"class": classes.names[class_index], "probability": probability, "seen": is_seen}
            for class_index, probability, is_seen in zip(class_indices[:k], probabilities, seen_flags, strict=False)
        ]
        responses.append({"predictions": predictions, "novelty": novelty})
        if options.explain:
            raise_if_cancelled()
            top_classes = classes.select(class_indices[:2])
            responses[-1]["explanation"] = explain_prediction(
                snapshot, embeddings[row], top_classes, probabilities, keys[row], options.explain == "present"
            )
    if snapshot.model.multi_label:
        for response, labels in zip(responses, snapshot.model.predict_labels(embeddings, classes), strict=True):
            response["labels"] = labels
    return responses
