"""Handlers that list and remove a class's examples.

A registration stores its examples' feature vectors in order, and their texts and items without one. So each text and
item is matched to its vector by the features.
"""

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.model.networks import l2_normalize
from zerobit_service.catalog.classes.details import build_class_details
from zerobit_service.catalog.encoder_service import EncoderService, can_embed_input, check_same_feature_source
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.catalog.versions import check_class_version
from zerobit_service.contract import classes as contract
from zerobit_service.contract.request import handles
from zerobit_service.index import reranking
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_KEY_MASK
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ClassDescription, StoredClass, split_rows

CANDIDATE_ITEM_COUNT = 4  # the nearest items whose features are compared with an example's


class ExampleHandlers:
    def __init__(self, synchronizer: IndexSynchronizer, encoder_service: EncoderService) -> None:
        self._synchronizer = synchronizer
        self._encoder_service = encoder_service

    @handles(contract.ListExamples)
    def list_examples(self, request: contract.ListExamples) -> contract.ListExamplesResponse:
        snapshot, description, examples, text_rows = self._read_registration(request.name)
        with self._synchronizer.begin_read() as (reader, _):
            keys_by_row = _find_equal_items(reader, snapshot, examples)
            item_texts = reader.read_texts(list(keys_by_row.values()))
        texts_by_row = {row: item_texts.get(key) for row, key in keys_by_row.items()}
        texts_by_row |= dict(zip(text_rows, description.example_texts or (), strict=False))
        ids = snapshot.view.get_ids(np.array(list(keys_by_row.values()), np.int64)) if keys_by_row else []
        ids_by_row = dict(zip(keys_by_row, ids, strict=True))
        return {
            "examples": [{"item": ids_by_row.get(row), "text": texts_by_row.get(row)} for row in range(len(examples))],
            "version": snapshot.registry.get_version(request.name),
        }

    @handles(contract.RemoveExamples)
    def remove_examples(self, request: contract.RemoveExamples) -> contract.ClassDetails:
        name = request.name
        initial_snapshot, description, examples, text_rows = self._read_registration(name)
        check_class_version(initial_snapshot.registry, name, request.if_version)
        if max(request.indices) >= len(examples):
            raise InvalidInput(
                f"The class {name!r:.60} has {len(examples)} examples, got index {max(request.indices)}."
            )
        kept_examples = np.delete(examples, request.indices, axis=0)
        has_description = description.text or description.resolve_attributes(initial_snapshot.model) is not None
        if not (len(kept_examples) or has_description or description.model_class_name):
            raise InvalidInput(f"The class {name!r:.60} has nothing but these examples. Keep one, or delete the class.")
        with self._synchronizer.begin_write() as (writer, snapshot):
            check_same_feature_source(snapshot.model, initial_snapshot.model)
            check_class_version(snapshot.registry, name, initial_snapshot.registry.get_version(name))
            references = description.example_items or ()
            features = writer.read_features([key for key, _ in references])
            item_rows = _match_rows(examples, features.matrix)
            removed_keys = {key for key, row in zip(features.keys, item_rows, strict=True) if row in request.indices}
            texts = description.example_texts or ()
            removed_texts = {text for text, row in zip(texts, text_rows, strict=False) if row in request.indices}
            description = description._replace(
                example_texts=[text for text in texts if text not in removed_texts] or None,
                example_items=[reference for reference in references if reference[0] not in removed_keys] or None,
            )
            row = StoredClass(name, description, kept_examples.ravel() if len(kept_examples) else None)
            writer.put_classes([row])
            writer.delete_class_fits([] if snapshot.registry.can_keep_fit(row) else [name])
            return record_response(writer, build_class_details(snapshot.registry.reload_classes(writer, [name]), name))

    def _read_registration(self, name: str) -> tuple[CatalogSnapshot, ClassDescription, np.ndarray, list[int]]:
        """Also return the `(examples, dims)` features, and the row of each of the description's `example_texts`."""
        with self._synchronizer.begin_read() as (reader, snapshot):
            snapshot.registry.check_class_exists(name)
            _, stored_description, features = reader.read_class(name)
        model, description = snapshot.model, stored_description or ClassDescription()
        examples = np.reshape(() if features is None else features, (-1, model.dims)).astype(np.float32)
        texts = description.example_texts if can_embed_input(model, "text") else None
        text_rows = _match_rows(examples, self._encoder_service.embed_inputs(model, "text", texts)[0]) if texts else []
        return snapshot, description, examples, text_rows


def _match_rows(examples: np.ndarray, features: np.ndarray) -> list[int]:
    """Return the most similar row of `examples` for each row of `features`, which may differ by rounding."""
    return (features @ l2_normalize(examples).T).argmax(axis=1).tolist() if len(features) and len(examples) else []


def _find_equal_items(reader: CatalogReader, snapshot: CatalogSnapshot, examples: np.ndarray) -> dict[int, int]:
    """Return the key of an item with the same features, for those rows of `examples` that have one."""
    if not len(examples) or not snapshot.view.item_count:
        return {}
    model = snapshot.model
    embeddings = model.embed(examples)
    ranks, _ = reranking.find_neighbors_by_score(
        snapshot.view,
        model.codes(embeddings),
        model.rerank_query(embeddings),
        None,
        CANDIDATE_ITEM_COUNT,
        None,
        None,
        None,
    )
    candidates = reader.read_features(np.unique(ranks[ranks != EMPTY_RESULT] & RANK_KEY_MASK))
    keys_by_features = dict(zip(split_rows(candidates.matrix), candidates.keys, strict=True)) if candidates.keys else {}
    return {row: keys_by_features[value] for row, value in enumerate(split_rows(examples)) if value in keys_by_features}
