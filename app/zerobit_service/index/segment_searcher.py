"""Executes queries on one live segment, under one set of classes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from zerobit.classifier.similarity import CLASS_SHARE
from zerobit_service.contract.filters import FilterNode
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.ivf import ivf_search
from zerobit_service.index.ivf.ivf_build import NO_SCORE_THRESHOLD
from zerobit_service.index.kernels import heap
from zerobit_service.index.predictions import class_search, softmax_kernels
from zerobit_service.index.predictions.predictor import NO_CLASS_INDEX, ClassPredictor
from zerobit_service.index.predictions.segment_predictions import (
    REJECTED_LOGIT_PENALTY,
    add_predicted_labels,
    format_predictions,
)
from zerobit_service.index.query_types import (
    ClassMatches,
    ClassQuery,
    IndexedRecords,
    NeighborCandidates,
    NeighborQuery,
)
from zerobit_service.index.row_mask import RowMask
from zerobit_service.index.segments.rows import convert_row_ranks_to_key_ranks, hash_class_name
from zerobit_service.index.segments.segment import LiveSegment
from zerobit_service.runtime.cancellation import raise_if_cancelled


@dataclass(frozen=True)
class BlendedSearchConfig:
    """Heuristics for the search whose score includes class agreement; not tuned."""

    capacity_growth_factor: int = 16  # multiplies the number of candidates of a query that must be repeated
    max_heap_entries: int = 1 << 20  # queries times candidates in one IVF search; bounds memory


BLENDED_SEARCH = BlendedSearchConfig()


def _compute_distances(code_words: np.ndarray, query_words: np.ndarray) -> np.ndarray:
    """Return int16 `(rows,)` Hamming distances between int64 `(rows, words)` codes and one `(words,)` code."""
    return np.bitwise_count((code_words ^ query_words).view(np.uint64)).sum(axis=1, dtype=np.int16)


class SegmentSearcher(NamedTuple):
    """Implements `Searcher`, which documents the methods."""

    live_segment: LiveSegment
    predictor: ClassPredictor
    widen_margins: bool = False  # see `IvfSearchConfig.replica_margin_factor`

    def search_by_distance(self, query: NeighborQuery) -> NeighborCandidates:
        segment, mask = self.live_segment.segment, self._compute_mask(query.where)
        ranks = segment.hamming_index.search(query.code_words, query.k, query.radius, mask, capacity=query.capacity)
        return self._score_row_ranks(query, ranks)

    def score_keys(self, query: NeighborQuery, keys: np.ndarray) -> NeighborCandidates:
        _, rows = self.live_segment.locate_keys(keys)
        if query.where is not None and (mask := self._compute_mask(query.where)) is not None:
            rows = rows[mask.has_rows(rows)]
        distances = _compute_distances(self.live_segment.segment.rows.code_words[rows], query.code_words[0])
        ranks, scores = self._score_row_ranks(query, (distances.astype(np.int64) << RANK_DISTANCE_SHIFT | rows)[None])
        return NeighborCandidates(ranks[0], scores[0])

    def _score_row_ranks(self, query: NeighborQuery, ranks: np.ndarray) -> NeighborCandidates:
        """Score int64 `(queries, n)` `ranks`, and replace their row indices by keys, in place."""
        segment = self.live_segment.segment
        scores = np.zeros(ranks.shape, np.float32)
        if len(query.rerank_queries):
            is_hit = ranks != EMPTY_RESULT
            rows = ranks & RANK_KEY_MASK
            scores[:] = np.where(is_hit, segment.ivf_index.compute_cosines(query.rerank_queries, rows), -np.inf)
            if query.class_probabilities is not None:
                softmax_state = segment.get_softmax_state(rows[is_hit], self.predictor)
                softmax_kernels.blend_scores(scores, *softmax_state, query.class_probabilities, CLASS_SHARE)
        convert_row_ranks_to_key_ranks(ranks, segment.rows.keys)
        return NeighborCandidates(ranks, scores)

    def search_by_score(self, query: NeighborQuery) -> NeighborCandidates:
        segment, mask = self.live_segment.segment, self._compute_mask(query.where)
        queries = query.rerank_queries
        min_cosines = np.full(len(queries), NO_SCORE_THRESHOLD)
        if query.class_probabilities is None:
            entries = np.sort(segment.ivf_index.search(queries, min_cosines, query.k, mask, self.widen_margins))
        else:
            entries = self._search_by_blended_score(queries, query.class_probabilities, min_cosines, query.k, mask)
        ranks, scores = ivf_search.convert_entries_to_ranks(
            entries[:, ::-1].copy(), segment.rows.keys, segment.rows.code_words, query.code_words
        )
        return NeighborCandidates(ranks, scores)

    def _search_by_blended_score(
        self,
        queries: np.ndarray,
        class_probabilities: np.ndarray,
        min_cosines: np.ndarray,
        k: int,
        mask: RowMask | None,
    ) -> np.ndarray:
        """Return int64 `(queries, k)` entries with the highest `blend_scores`, in ascending order.

        Candidates are retrieved by cosine. A query is repeated with more of them until the next one could not reach
        the k-th score even with the largest possible class term.
        """
        segment = self.live_segment.segment
        top_entries = np.full((len(queries), k), heap.EMPTY_ENTRY)
        pending_batches = [(np.arange(len(queries)), k + k // 2 + 5)]
        while pending_batches:
            raise_if_cancelled()
            query_indices, capacity = pending_batches.pop()
            batch_size = max(BLENDED_SEARCH.max_heap_entries // capacity, 1)
            if len(query_indices) > batch_size:
                pending_batches.append((query_indices[batch_size:], capacity))
                query_indices = query_indices[:batch_size]
            entries = segment.ivf_index.search(
                queries.take(query_indices, axis=0), min_cosines[query_indices], capacity, mask, self.widen_margins
            )
            softmax_state = segment.get_softmax_state(heap.unpack_nonempty_rows(entries), self.predictor)
            incomplete_queries = softmax_kernels.merge_blended_top_k(
                entries, *softmax_state, class_probabilities, CLASS_SHARE, query_indices, top_entries, min_cosines
            )
            if len(incomplete_queries):
                pending_batches.append((incomplete_queries, BLENDED_SEARCH.capacity_growth_factor * capacity))
        return top_entries

    def search_by_class(self, query: ClassQuery) -> ClassMatches:
        segment, mask = self.live_segment.segment, self._compute_mask(query.where)
        predictions = segment.get_predictions(self.predictor)
        target = query.target_class

        if query.radius is not None:
            radius_mask = RowMask.from_bools(
                _compute_distances(segment.rows.code_words, query.code_words) <= query.radius
            )
            mask = radius_mask if mask is None else RowMask.from_bitmap(radius_mask.bitmap & mask.bitmap)

        def rank_allowed_rows(rows: np.ndarray, k: int) -> np.ndarray:
            allowed_rows = rows if mask is None else rows[mask.has_rows(rows)]
            return class_search.rank_rows_by_log_odds(predictions, target, k, allowed_rows)

        confirmed_rows, undecided_rows = self._find_labeled_rows(query)
        entries = np.empty(0, np.int64) if confirmed_rows is None else rank_allowed_rows(confirmed_rows, query.k)
        confirmed_count = len(entries)
        if remaining_count := query.k - confirmed_count:
            other_entries = class_search.search_class_rows(
                predictions, target, remaining_count, mask, self.live_segment.live_count
            )
            if undecided_rows is not None and not target.ignore_other_classes:
                undecided_entries = rank_allowed_rows(undecided_rows, remaining_count)
                other_entries = np.sort(np.r_[other_entries, undecided_entries])[::-1][:remaining_count]
            entries = np.concatenate([entries, other_entries])
        # Items that have rejected the class sort last, and are dropped.
        unrejected_count = np.count_nonzero(heap.unpack_scores(entries[confirmed_count:]) > -REJECTED_LOGIT_PENALTY / 2)
        entries = entries[: confirmed_count + unrejected_count]
        rows = heap.unpack_rows(entries)
        is_confirmed = np.arange(len(rows)) < confirmed_count
        distances = _compute_distances(segment.rows.code_words[rows], query.code_words)
        return ClassMatches(segment.rows.keys[rows], is_confirmed, heap.unpack_scores(entries), distances)

    def locate_ids(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        found_indices, rows = self.live_segment.locate_keys(keys)
        return found_indices, self.live_segment.segment.get_ids(rows)

    def _find_labeled_rows(self, query: ClassQuery) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return the rows that are confirmed as the query's class, and the confirmed ones that rank as unconfirmed.

        Those have a deleted class, or a label set that is older than the query's class.
        """
        segment, predictor, class_index = self.live_segment.segment, self.predictor, query.target_class.class_index
        if predictor.generations is None:
            deleted_hashes = segment.confirmed_rows.keys() - predictor.class_hashes
            groups = [segment.confirmed_rows[class_hash] for class_hash in deleted_hashes]
            return segment.confirmed_rows.get(query.class_hash), np.concatenate(groups) if groups else None
        has_label_set = segment.rows.class_hashes != 0
        if class_index == NO_CLASS_INDEX:
            return None, np.flatnonzero(has_label_set)
        name, label_sets = predictor.classes.names[class_index], segment.label_sets
        is_undecided = has_label_set & label_sets.match_undecided(name, predictor.generations[class_index])
        return np.flatnonzero(label_sets.match_confirmed(name)), np.flatnonzero(is_undecided)

    def get_records(self, keys: np.ndarray, max_bytes: int, include_predictions: bool) -> IndexedRecords:
        segment = self.live_segment.segment
        found_indices, rows = self.live_segment.locate_keys(keys)
        fields = segment.rows.decode_records(rows, max_bytes)
        if not (include_predictions and len(rows)):
            return IndexedRecords(found_indices, fields, [None] * len(rows))
        softmax_state = segment.get_softmax_state(rows, self.predictor)
        predictions = format_predictions(
            softmax_state,
            segment.rows.code_only[rows],
            segment.rows.has_rejected[rows] if self.predictor.policy else None,
            segment.compute_no_class_logits(rows, self.predictor),
            self.predictor,
        )
        if self.predictor.scorer.multi_label:
            add_predicted_labels(predictions, segment.get_logit_inputs(rows), self.predictor)
        return IndexedRecords(found_indices, fields, predictions)

    def select_items(self, where: FilterNode | None, after: int, limit: int) -> tuple[np.ndarray, np.ndarray]:
        columns, mask = self.live_segment.segment.rows, self._compute_mask(where)
        start = int(np.searchsorted(columns.keys, after, "right"))
        if mask is None:
            rows = np.arange(start, min(start + limit, len(columns.keys)))
        else:
            rows = mask.find_first_rows(start, limit)
        return columns.keys[rows], columns.code_words[rows]

    def count_items_by_class(self) -> np.ndarray:
        segment, live_mask = self.live_segment
        class_names = self.predictor.classes.names
        counts = np.zeros((3, len(class_names)), np.int64)
        if not class_names:
            return counts
        if self.predictor.scorer.multi_label:
            predictions = segment.get_predictions(self.predictor)
            return segment.label_sets.count_items_by_class(predictions, self.live_segment.get_live_flags())
        argmax, slots = segment.get_predictions(self.predictor).softmax_state.argmax, segment.ivf_index.slots
        counts[0] = np.bincount(argmax, minlength=len(class_names))
        if live_mask is not None:
            counts[0] -= np.bincount(argmax[slots[~self.live_segment.get_live_flags()]], minlength=len(class_names))
        confirmed_rows = [np.empty(0, np.intp)]
        for class_index, name in enumerate((*class_names, NO_CLASS_NAME) if segment.confirmed_rows else ()):
            if (rows := segment.confirmed_rows.get(hash_class_name(name))) is not None:
                confirmed_rows.append(rows if live_mask is None else rows[live_mask.has_rows(rows)])
                counts[1, class_index : class_index + 1] = len(confirmed_rows[-1])
        overridden_counts = np.bincount(argmax[slots[np.concatenate(confirmed_rows)]], minlength=len(class_names))
        counts[2] = counts[0] - overridden_counts + counts[1]
        return counts

    def _compute_mask(self, where: FilterNode | None) -> RowMask | None:
        """Return the live rows that match `where`, or None for all rows."""
        segment, live_mask = self.live_segment
        if where is None:
            return live_mask
        filter_mask = segment.filter_evaluator.compute_mask(
            where, self.predictor, lambda: segment.get_predictions(self.predictor)
        )
        return filter_mask if live_mask is None else RowMask.from_bitmap(filter_mask.bitmap & live_mask.bitmap)
