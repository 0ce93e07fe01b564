"""Handlers of nearest-neighbour search, class search and near-duplicate detection."""

from dataclasses import replace

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit_service.catalog.encoder_service import EncoderService, can_embed_input
from zerobit_service.catalog.queries.class_search import extract_attributes, search_by_class
from zerobit_service.catalog.queries.formatting import HitReader
from zerobit_service.catalog.queries.neighbor_search import search_neighbor_columns, search_neighbors, search_texts
from zerobit_service.catalog.queries.query_resolver import QueryBatch, QueryResolver, restore_request_order
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract import limits
from zerobit_service.contract import queries as contract
from zerobit_service.contract.hit_columns import HitColumns, convert_hits_to_columns
from zerobit_service.contract.request import handles
from zerobit_service.index.hamming.duplicates import label_connected_components
from zerobit_service.runtime.cancellation import raise_if_cancelled


class SearchHandlers:
    def __init__(
        self, synchronizer: IndexSynchronizer, query_resolver: QueryResolver, encoder_service: EncoderService
    ) -> None:
        self._synchronizer = synchronizer
        self._query_resolver = query_resolver
        self._encoder_service = encoder_service

    @handles(contract.Search)
    def search_items(self, request: contract.Search) -> contract.SearchResponse:
        if request.text is not None:
            snapshot = self._synchronizer.get_current_snapshot()
            model = snapshot.model
            _check_has_texts(model, request.mode in ("keyword", "hybrid"), f"The mode {request.mode!r}")
            if model.has_named_attributes and not can_embed_input(model, "words") and request.attributes is None:
                attributes = extract_attributes(model, request.text)
                attribute_request = replace(request, text=None, attributes=attributes).validate_options()
                return {**_search_class_or_draft(snapshot, attribute_request, None), "attributes": attributes}
            if request.is_draft:
                text_embedding, _ = self._encoder_service.embed_inputs(model, "words", [request.text])
                return _search_class_or_draft(snapshot, request, text_embedding)
        elif request.class_name is not None or request.is_draft:
            return _search_class_or_draft(self._synchronizer.get_current_snapshot(), request, None)
        return self.search_batch(request)["results"][0]

    @handles(contract.SearchBatch)
    def search_batch(
        self, request: contract.Search | contract.SearchBatch | contract.SearchColumns
    ) -> contract.SearchBatchResponse:
        snapshot, batches = self._query_resolver.resolve_queries(request)
        hit_reader = HitReader(snapshot.view, request.k)
        _check_has_texts(snapshot.model, request.mode in ("keyword", "hybrid"), f"The mode {request.mode!r}")
        input_field, inputs = request.get_input_column()
        if (
            input_field == "texts"
            and request.rerank
            and request.mode != "semantic"
            and can_embed_input(snapshot.model, "text")
        ):
            assert batches[0].embeddings is not None
            database = self._synchronizer.database
            return {"results": search_texts(snapshot, database, inputs, batches[0].embeddings, request, hit_reader)}
        responses_by_batch = [search_neighbors(snapshot, queries, request, hit_reader) for queries in batches]
        return {"results": restore_request_order(batches, responses_by_batch)}

    @handles(contract.SearchColumns)
    def search_columns(self, request: contract.SearchColumns) -> HitColumns:
        if request.features is None and request.codes is None:  # reading or embedding these outweighs their hits
            return convert_hits_to_columns(self.search_batch(request)["results"], request.k, request.rerank)
        snapshot, (queries,) = self._query_resolver.resolve_queries(request)
        return search_neighbor_columns(snapshot, queries, request)

    @handles(contract.Duplicates)
    def find_duplicates(self, request: contract.Duplicates) -> contract.DuplicatesResponse:
        snapshot = self._synchronizer.get_current_snapshot()
        view = snapshot.view
        _check_has_texts(snapshot.model, request.min_overlap is not None, "The option 'min_overlap'")
        keys, code_words = view.select_items(request.parsed_filter)
        if not len(keys):
            return {"groups": [], "total": 0}
        if request.max_distance is None and can_embed_input(snapshot.model, "text"):
            from zerobit_service.catalog.queries import text_duplicates  # loads scipy

            component_labels = text_duplicates.label_similar_items(view, keys, code_words, request.min_overlap)
        else:
            component_labels = label_connected_components(code_words, request.max_distance or 0)
        sorted_rows = component_labels.argsort(kind="stable")
        _, starts, sizes = np.unique(component_labels[sorted_rows], return_index=True, return_counts=True)
        # Components of equal size are ordered by their first item. Singletons are dropped.
        component_order = np.lexsort((sorted_rows[starts], -sizes))[: np.count_nonzero(sizes > 1)]
        groups: list[contract.DuplicateGroup] = []
        for start, size in zip(starts[component_order[: request.limit]], sizes[component_order].tolist(), strict=False):
            raise_if_cancelled()
            member_rows = sorted_rows[start : start + min(size, limits.MAX_IDS_PER_GROUP)]
            groups.append({"size": size, "ids": view.get_ids(keys[member_rows])})
        return {"groups": groups, "total": len(component_order)}


def _check_has_texts(model: Model, is_required: bool, subject: str) -> None:
    if is_required and not can_embed_input(model, "text"):
        raise InvalidInput(f"{subject} compares words, and this catalog's items are not texts.")


def _search_class_or_draft(
    snapshot: CatalogSnapshot, request: contract.Search, text_embedding: np.ndarray | None
) -> contract.SearchResponse:
    """Search for `request.class_name`, or for the draft defined by `attributes`, `like` and `text_embedding`."""
    model, registry = snapshot.model, snapshot.registry
    class_name = request.class_name
    draft = None
    if request.is_draft:
        attributes = registry.build_description(request.attributes, request.like).resolve_attributes(model)
        prototype = model.prototype(attributes, words=text_embedding)
        draft = Classes.from_prototypes(prototype[None])
        if request.attributes is None and text_embedding is None and class_name in (None, request.like):
            class_name = request.like  # `like` without changes denotes that class
            if not registry.entries[str(class_name)].example_count:
                draft = None  # the class's trained prototype is more accurate than one built from its attributes
    else:
        prototype = registry.get_prototype(str(class_name))
    if not request.rerank:
        queries = QueryBatch([0], prototype[None])
        return search_neighbors(snapshot, queries, request, HitReader(snapshot.view, request.k))[0]
    response = search_by_class(snapshot, class_name, draft, request.k, request.max_distance, request.parsed_filter)
    if request.is_draft and class_name is not None and class_name in registry.entries:
        response["replaces"] = class_name
    return response
