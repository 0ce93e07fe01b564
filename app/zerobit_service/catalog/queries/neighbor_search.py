"""Finds the nearest stored items of a batch of queries, by Hamming distance or by reranking score."""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from zerobit.classifier.similarity import downweight_by_novelty
from zerobit.model.classes import Classes
from zerobit_service.catalog.queries.class_search import find_class_matches
from zerobit_service.catalog.queries.formatting import HitReader
from zerobit_service.catalog.queries.keyword_search import iter_best_word_matches, rank_matches, score_rare_matches
from zerobit_service.catalog.queries.query_resolver import QueryBatch
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract.filters import FilterNode
from zerobit_service.contract.hit_columns import HitColumns, create_empty_hit_columns
from zerobit_service.contract.queries import SearchOptions, SearchResponse
from zerobit_service.index import reranking
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.predictions.predictor import DOMINANT_BACKGROUND_LOGIT
from zerobit_service.index.predictions.softmax_kernels import BITS_PER_NAT
from zerobit_service.index.query_types import NeighborCandidates
from zerobit_service.index.view import IndexView
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.runtime.gc_control import call_without_gc
from zerobit_service.store.database import Database

QUERY_BATCH_SIZE = 256  # bounds memory, and how long a large request holds the GIL without interruption


def search_neighbors(
    snapshot: CatalogSnapshot, queries: QueryBatch, options: SearchOptions, hit_reader: HitReader
) -> list[SearchResponse]:
    """Return one response per query. Hits have no score if the queries are only codes or `options.rerank` is off."""
    if queries.text_prototypes is not None and options.rerank:
        return [
            _search_images_by_text(snapshot, prototype, options, hit_reader) for prototype in queries.text_prototypes
        ]
    responses: list[SearchResponse] = []
    for ranks, scores in _iter_neighbor_ranks(snapshot, queries, options):
        hit_mask = ranks != EMPTY_RESULT
        hit_ranks = ranks[hit_mask]
        hit_scores = None if scores is None else scores[hit_mask]
        hits = call_without_gc(
            hit_reader.read_hits, hit_ranks & RANK_KEY_MASK, hit_ranks >> RANK_DISTANCE_SHIFT, hit_scores, len(ranks)
        )
        hit_ends = [len(hits)] if len(ranks) == 1 else hit_mask.sum(axis=1).cumsum().tolist()
        responses += ({"hits": hits[begin:end]} for begin, end in zip([0, *hit_ends], hit_ends, strict=False))
    return responses


def search_neighbor_columns(snapshot: CatalogSnapshot, queries: QueryBatch, options: SearchOptions) -> HitColumns:
    """Return the hits of `search_neighbors` for features or codes, without building a dictionary for each."""
    has_scores, query_count = options.rerank and queries.embeddings is not None, len(queries.request_indices)
    if has_scores and options.max_distance is None and options.shortlist is None:
        # The codes would only give the hits' distances, and hashing takes as long as the search of a small index.
        queries = queries._replace(codes=np.zeros((query_count, snapshot.model.bits // 8), np.uint8))
    batches = list(_iter_neighbor_ranks(snapshot, queries, options))
    if not batches:
        return create_empty_hit_columns(0, options.k, has_scores)
    ranks = np.concatenate([ranks for ranks, _ in batches])
    if has_scores:
        name, values = "scores", np.concatenate([scores for _, scores in batches if scores is not None])
    else:
        name, values = "distances", (ranks >> RANK_DISTANCE_SHIFT).astype(np.int16)
    # An empty result has a key that no item has.
    found_indices, ids = snapshot.view.locate_ids((ranks & RANK_KEY_MASK).ravel())
    if len(ids) == query_count * options.k and (found_indices[1:] > found_indices[:-1]).all():
        return cast(HitColumns, {"ids": ids.reshape(ranks.shape), name: values})
    columns: Any = create_empty_hit_columns(query_count, options.k, has_scores)
    cells = divmod(found_indices, ranks.shape[1])
    columns["ids"][cells], columns[name][cells] = ids, values[cells]
    return columns


def _iter_neighbor_ranks(
    snapshot: CatalogSnapshot, queries: QueryBatch, options: SearchOptions
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Yield the `(queries, up to k)` ranks and scores of each `QUERY_BATCH_SIZE` queries."""
    model, view = snapshot.model, snapshot.view
    embeddings, codes, rerank_queries = queries.embeddings, queries.codes, queries.rerank_queries
    if embeddings is not None:
        if codes is None:
            codes = model.codes(embeddings)
        if rerank_queries is None and options.rerank:
            rerank_queries = model.rerank_query(embeddings)
    assert codes is not None
    constraints = options.k, options.max_distance, options.parsed_filter
    for start in range(0, len(codes), QUERY_BATCH_SIZE):
        raise_if_cancelled()
        rows = slice(start, start + QUERY_BATCH_SIZE)
        if rerank_queries is None or not options.rerank:
            ranks = reranking.find_neighbors_by_distance(view, codes[rows], *constraints)
            scores = None
        else:
            class_probabilities = (
                None if embeddings is None else _compute_class_probabilities(snapshot, embeddings[rows])
            )
            ranks, scores = reranking.find_neighbors_by_score(
                view, codes[rows], rerank_queries[rows], class_probabilities, *constraints, options.shortlist
            )
        if queries.keys is not None and options.rerank:
            _move_query_items_first(view, options.parsed_filter, queries.keys[rows], ranks, scores)
        yield ranks, scores


def search_texts(
    snapshot: CatalogSnapshot,
    database: Database,
    texts: Sequence[str],
    embeddings: np.ndarray,
    options: SearchOptions,
    hit_reader: HitReader,
) -> list[SearchResponse]:
    """Return a keyword or hybrid search's response for each of `texts`, which have the rows of `embeddings`.

    An item that is newer than `snapshot` may match a word, and is then dropped by its view.
    """
    model, view, item_filter, k = snapshot.model, snapshot.view, options.parsed_filter, options.k
    responses: list[SearchResponse] = []
    for text, embedding in zip(texts, embeddings[:, None], strict=True):
        raise_if_cancelled()
        query = model.codes(embedding), model.rerank_query(embedding), _compute_class_probabilities(snapshot, embedding)
        neighbors = None
        if options.mode != "keyword":
            ranks, scores = reranking.find_neighbors_by_score(
                view, *query, k, options.max_distance, item_filter, options.shortlist
            )
            neighbors = NeighborCandidates(ranks[0], scores[0])
        with database.begin_read() as connection:
            for matches in (
                iter_best_word_matches(connection, text, view.item_count, k)
                if neighbors is None
                else [score_rare_matches(connection, text)]
            ):
                matched = NeighborCandidates(np.empty(0, np.int64), np.empty(0, np.float32))
                if len(matches.keys):  # an ordinary sentence has none, and scoring would call every segment and shard
                    matched = reranking.score_keys(view, matches.keys, *query, item_filter)
                ranks, scores = rank_matches(matches, matched, neighbors, k, options.max_distance)
                if len(ranks) == k:
                    break
        responses.append({"hits": hit_reader.read_hits(ranks & RANK_KEY_MASK, ranks >> RANK_DISTANCE_SHIFT, scores, 1)})
    return responses


def _search_images_by_text(
    snapshot: CatalogSnapshot, prototype: np.ndarray, options: SearchOptions, hit_reader: HitReader
) -> SearchResponse:
    """Rank images by their score against a text's `(width,)` prototype.

    A text's code is too far from image codes for a Hamming shortlist, so this is a class search over all items. Its
    only competitor is the constant `DOMINANT_BACKGROUND_LOGIT`, so the score can be recovered from the log-odds.
    """
    draft = Classes.from_prototypes(prototype[None])
    matches = find_class_matches(
        snapshot, None, draft, options.k, options.max_distance, options.parsed_filter, ignore_other_classes=True
    )
    logit_scale = (
        BITS_PER_NAT * snapshot.registry.adapted_classes.logit_scale * snapshot.model.calibration.inverse_temperature
    )
    scores = (matches.log_odds + DOMINANT_BACKGROUND_LOGIT) / logit_scale
    scores += snapshot.model.calibration.label_threshold or 0
    return {"hits": hit_reader.read_hits(matches.keys, matches.distances, scores, 1)}


def _compute_class_probabilities(snapshot: CatalogSnapshot, embeddings: np.ndarray) -> np.ndarray | None:
    """Return float32 `(queries, classes)` probabilities, downweighted by novelty, or None if nothing was learnt."""
    if not snapshot.registry.fitted_names or snapshot.model.multi_label:
        return None
    _, probabilities, novelty = snapshot.model.compute_probabilities(embeddings, snapshot.registry.adapted_classes)
    return downweight_by_novelty(probabilities.astype(np.float32, copy=False), novelty)


def _move_query_items_first(
    view: IndexView,
    item_filter: FilterNode | None,
    query_keys: np.ndarray,
    ranks: np.ndarray,
    scores: np.ndarray | None,
) -> None:
    """Make each stored query item its own first hit if it passes `item_filter`, in `(queries, k)` `ranks` and `scores`.

    Quantization error or insertion order can rank an item's near duplicates above the item itself.
    """
    for row in np.flatnonzero(ranks[:, 0] != query_keys):
        key = int(query_keys[row])
        if key in view.select_items(item_filter, key - 1, 1)[0]:
            # The item's current column, or the last column if it is not among the hits.
            column = np.append(np.flatnonzero(ranks[row] & RANK_KEY_MASK == key), ranks.shape[1] - 1)[0]
            ranks[row, 1 : column + 1] = ranks[row, :column].copy()
            ranks[row, 0] = key
            if scores is not None:
                scores[row, 1 : column + 1] = scores[row, :column].copy()
