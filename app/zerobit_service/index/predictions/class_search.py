"""Finds the rows of one segment with the highest log-odds for a class. Results are heap entries in descending order."""

from collections.abc import Iterable

import numpy as np

from zerobit.model.quantized_scorer import ClassWeights
from zerobit_service.index.arrays import as_read_only_view
from zerobit_service.index.ivf.ivf_search import find_set_bits
from zerobit_service.index.kernels import heap
from zerobit_service.index.predictions import softmax_kernels
from zerobit_service.index.predictions.predictor import (
    DOMINANT_BACKGROUND_LOGIT,
    NO_CLASS_INDEX,
    TargetClass,
    concatenate_class_weights,
    select_class_weights,
)
from zerobit_service.index.predictions.segment_predictions import (
    LOGIT_CHUNKS,
    TOP_ROWS,
    SegmentPredictions,
    iterate_row_chunks,
)
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP, RowMask

SPARSE_MASK_RATIO = 16  # if fewer than one row in this many is allowed, gathering is faster than a scan; a heuristic

# Constant arguments of `push_rows_by_log_odds`, long enough for any chunk.
_NO_LOGITS = np.full((1, LOGIT_CHUNKS.max_rows), softmax_kernels.NO_LOGIT, np.float32)
_ALL_ELIGIBLE = np.ones(LOGIT_CHUNKS.max_rows, bool)
_SINGLE_HEAP_INDICES = np.zeros(1, np.int64)


def search_class_rows(
    predictions: SegmentPredictions, target: TargetClass, k: int, mask: RowMask | None, live_count: int
) -> np.ndarray:
    """Return up to `k` int64 entries for the best unconfirmed rows in `mask`. `live_count` ignores any filter.

    The class's cached top rows are rescored first. The segment is scanned only if the invariant of
    `SegmentPredictions` does not prove that result exact.
    """
    class_index = target.class_index
    if target.draft_weights is not None or not predictions.top_rows.size or 2 * k > TOP_ROWS.rows_per_class:
        return _scan_segment(predictions, target, k, mask)
    refreshed_cache = predictions.refreshed_top_rows.get(class_index)
    top_rows, cached_live_count = refreshed_cache or (predictions.top_rows[class_index], len(predictions.items.slots))
    if live_count <= cached_live_count:  # otherwise this is an older view, with rows that the refresh did not see
        rows = np.unique(heap.unpack_rows(top_rows[top_rows != heap.EMPTY_ENTRY]))
        entries = rank_rows_by_log_odds(predictions, target, k, rows if mask is None else rows[mask.has_rows(rows)])
        slack_bits = 0.0 if refreshed_cache else predictions.slack_bits[class_index]
        has_every_row = top_rows[0] == heap.EMPTY_ENTRY
        if has_every_row or (len(entries) == k and entries[-1] >= heap.add_to_score(top_rows[0], slack_bits)):
            return entries
    if mask is not None and mask.row_count < live_count:
        return _scan_segment(predictions, target, k, mask)
    # There is no filter, so the cached rows were deleted or their log-odds fell: refresh them.
    entries = _scan_segment(predictions, target, TOP_ROWS.rows_per_class, mask)
    padding = np.full(TOP_ROWS.rows_per_class - len(entries), heap.EMPTY_ENTRY)
    predictions.refreshed_top_rows[class_index] = np.r_[padding, entries[::-1]], live_count
    return entries[:k]


def rank_rows_by_log_odds(predictions: SegmentPredictions, target: TargetClass, k: int, rows: np.ndarray) -> np.ndarray:
    """Return up to `k` int64 entries for the best of `(n,)` `rows`."""
    slots = predictions.items.slots.take(rows)
    slot_chunks = (slots[chunk] for chunk in iterate_row_chunks(len(rows), 2))
    return _rank_slots(predictions, target, k, slot_chunks, None, ALL_ROWS_BITMAP)


def _scan_segment(predictions: SegmentPredictions, target: TargetClass, k: int, mask: RowMask | None) -> np.ndarray:
    items = predictions.items
    row_count = len(items.row_indices)
    is_eligible = None if target.ignore_other_classes else items.is_unconfirmed
    if mask is None or SPARSE_MASK_RATIO * mask.row_count >= row_count:
        bitmap = ALL_ROWS_BITMAP if mask is None else mask.bitmap
        return _rank_slots(predictions, target, k, iterate_row_chunks(row_count, 2), is_eligible, bitmap)
    rows = find_set_bits(mask.bitmap)
    if is_eligible is not None:
        rows = rows[is_eligible[items.slots[rows]]]
    return rank_rows_by_log_odds(predictions, target, k, rows)


def _get_target_weights(predictions: SegmentPredictions, target: TargetClass) -> tuple[ClassWeights, list[str | None]]:
    """Return the weights and names of the target, followed by those of the registered class that a draft replaces."""
    predictor = predictions.predictor
    is_registered = target.class_index != NO_CLASS_INDEX
    weights = select_class_weights(predictor.weights, [target.class_index]) if is_registered else target.draft_weights
    assert weights is not None
    if is_registered and target.draft_weights is not None:
        weights = concatenate_class_weights(target.draft_weights, weights)
    return weights, [predictor.classes.names[target.class_index] if is_registered else None] * (
        len(weights.component_offsets) - 1
    )


def _rank_slots(
    predictions: SegmentPredictions,
    target: TargetClass,
    k: int,
    slot_chunks: Iterable[np.ndarray | slice],
    is_eligible: np.ndarray | None,
    bitmap: np.ndarray,
) -> np.ndarray:
    """Return up to `k` entries for the best of `slot_chunks`. `is_eligible` filters by slot, and `bitmap` by row."""
    items = predictions.items
    weights, class_names = _get_target_weights(predictions, target)
    heaps = np.full((1, k), heap.EMPTY_ENTRY)
    class_indices = np.array([target.class_index], np.int32)
    is_registered = target.class_index != NO_CLASS_INDEX
    for slots in slot_chunks:
        logits = items.logit_inputs.take_rows(slots).compute_logits(weights, class_names)
        background_logits = items.compute_background_logits(slots, predictions.predictor)
        if target.ignore_other_classes:
            background_logits[:] = DOMINANT_BACKGROUND_LOGIT
        softmax_kernels.push_rows_by_log_odds(
            logits,
            logits[-1:] if is_registered else _NO_LOGITS,
            class_indices,
            *predictions.softmax_state.take_rows(slots),
            background_logits,
            as_read_only_view(items.row_indices[slots]),
            as_read_only_view(_ALL_ELIGIBLE if is_eligible is None else is_eligible[slots]),
            bitmap,
            heaps,
            _SINGLE_HEAP_INDICES,
        )
    return np.sort(heaps[heaps != heap.EMPTY_ENTRY])[::-1].copy()
