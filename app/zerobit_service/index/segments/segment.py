"""`Segment`, an immutable set of items with its indexes, and `LiveSegment`, which masks its deleted rows."""

import threading
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zerobit_service.errors import Unavailable
from zerobit_service.index.arrays import as_read_only_view
from zerobit_service.index.filters.evaluator import FilterEvaluator
from zerobit_service.index.hamming.hamming_index import HammingIndex
from zerobit_service.index.ivf.ivf_index import IVFIndex
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.predictions.saved_predictions import load_predictions, save_predictions
from zerobit_service.index.predictions.segment_predictions import (
    LogitInputs,
    SegmentPredictions,
    SlotOrderedItems,
    SoftmaxState,
    build_rejected_column,
    compute_softmax_state,
)
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP, RowMask
from zerobit_service.index.segments.rows import SegmentRows, locate_live_keys
from zerobit_service.runtime.locks import hold_lock

# The saved names of `scales`, `code_only` and `is_unconfirmed` in slot order, which predictions read.
SLOT_ORDERED_COLUMNS = "placed_scales", "placed_code_only", "placed_open"
MAX_CACHED_ID_COUNT = 1 << 18  # a larger segment decodes ids for each request; bounds memory, at about 70 bytes an id
PREDICTION_TIMEOUT_SECONDS = 3_600  # long, because waiting for another thread is never slower than repeating its work


class Segment:
    """Immutable rows with their Hamming index and IVF, and caches of filter results and predictions."""

    def __init__(self, rows: SegmentRows, bits: int, lookups: Mapping[str, np.ndarray], files: Any = None) -> None:
        """`lookups` has the arrays that `builder` derives. `files` is the `SegmentFiles` of a memory-mapped segment."""
        self.hamming_index = HammingIndex(rows.code_words, bits, lookups)
        self.ivf_index = IVFIndex(lookups)
        self.rows = rows._replace(code_words=as_read_only_view(self.hamming_index.code_words), quantized=self.ivf_index)
        self.files = files
        self.filter_evaluator = FilterEvaluator(self.rows, files and files.path)
        self.label_sets = self.filter_evaluator.label_sets
        self._lookups = lookups
        self._current_predictions: SegmentPredictions | None = None
        self._precomputed_predictions: SegmentPredictions | None = None
        self._saved_digest: bytes | None = None  # of the predictor whose predictions are in the directory
        self._prediction_lock = threading.Lock()

    def get_ids(self, rows: np.ndarray) -> np.ndarray:
        """Return the ids of `(n,)` `rows` as an object array."""
        return self._cached_ids.take(rows) if len(self.rows.keys) <= MAX_CACHED_ID_COUNT else self.rows.decode_ids(rows)

    @cached_property
    def _cached_ids(self) -> np.ndarray:
        return self.rows.decode_ids(np.arange(len(self.rows.keys)))

    def get_columns(self) -> dict[str, np.ndarray]:
        """Return every array that must be saved to reopen the segment."""
        return {name: column for name, column in self.rows._asdict().items() if name != "quantized"} | {**self._lookups}

    def _get_cached_predictions(self, predictor: ClassPredictor) -> SegmentPredictions | None:
        for predictions in (self._current_predictions, self._precomputed_predictions):
            if predictions and (predictions.predictor is predictor or predictions.predictor.digest == predictor.digest):
                return predictions
        return None

    def get_predictions(self, predictor: ClassPredictor) -> SegmentPredictions:
        """Return the predictions for `predictor`, computing them on first use. Only the newest version's are cached."""
        predictions = self._get_cached_predictions(predictor)
        if predictions and predictions is self._current_predictions:
            return predictions
        message = "Another request is still computing the predictions. Retry shortly."
        with hold_lock(self._prediction_lock, PREDICTION_TIMEOUT_SECONDS, Unavailable, message):
            predictions = self._get_cached_predictions(predictor) or self._compute_predictions(predictor)
            previous = self._current_predictions
            if predictions is not previous and (not previous or previous.predictor.version < predictor.version):
                self._current_predictions = predictions
                if predictions is self._precomputed_predictions:
                    self._precomputed_predictions = None
            return predictions

    def precompute_predictions(self, predictor: ClassPredictor) -> None:
        """Compute the predictions for a `predictor` about to be published, without blocking the current ones."""
        self._precomputed_predictions = None  # frees the memory first
        self._precomputed_predictions = self._get_cached_predictions(predictor) or self._compute_predictions(predictor)

    def _compute_predictions(self, predictor: ClassPredictor) -> SegmentPredictions:
        if previous := self._current_predictions:
            return previous.derive_for_predictor(predictor)
        items = self._slot_ordered_items
        if self.files and (predictions := load_predictions(self.files.path, items, predictor)):
            self._saved_digest = predictor.digest
            return predictions
        self.save_predictions(predictions := SegmentPredictions.build(items, predictor))
        return predictions

    def save_predictions(self, predictions: SegmentPredictions | None = None) -> None:
        """Save `predictions`, or the current ones, for the next start."""
        predictions = predictions or self._current_predictions
        if self.files and predictions and predictions.predictor.digest != self._saved_digest:
            save_predictions(self.files.path, predictions)
            self._saved_digest = predictions.predictor.digest

    @cached_property
    def _slot_ordered_items(self) -> SlotOrderedItems:
        row_indices, slots = self.ivf_index.row_indices, self.ivf_index.slots
        scales, code_only, is_unconfirmed = (self._lookups[name][: len(row_indices)] for name in SLOT_ORDERED_COLUMNS)
        rows_with_rejected = np.flatnonzero(self.rows.has_rejected)
        rejected_names = (extras["not"] for extras in self.rows.decode_records(rows_with_rejected).extras)
        rejected_by_slot = zip(slots[rows_with_rejected].tolist(), rejected_names, strict=True)
        rejected = build_rejected_column(len(row_indices), rejected_by_slot)
        logit_inputs = LogitInputs(self.ivf_index.stored_vectors, scales, code_only, rejected)
        return SlotOrderedItems(logit_inputs, row_indices, slots, is_unconfirmed)

    def get_softmax_state(self, rows: np.ndarray, predictor: ClassPredictor) -> SoftmaxState:
        """Return the state of `(n,)` `rows`. On a cache miss, a few rows are computed without the rest."""
        if len(rows) >= len(self.rows.keys):
            predictions: SegmentPredictions | None = self.get_predictions(predictor)
        else:
            predictions = self._get_cached_predictions(predictor)
        slots = self.ivf_index.slots.take(rows)
        if predictions:
            return predictions.softmax_state.take_rows(slots)
        return compute_softmax_state(self._slot_ordered_items.logit_inputs.take_rows(slots), predictor)

    def get_logit_inputs(self, rows: np.ndarray) -> LogitInputs:
        return self._slot_ordered_items.logit_inputs.take_rows(self.ivf_index.slots.take(rows))

    def compute_no_class_logits(self, rows: np.ndarray, predictor: ClassPredictor) -> np.ndarray | None:
        """See `LogitInputs.compute_no_class_logits`."""
        if predictor.no_class_weights is None and not self._has_zero_embeddings:
            return None
        return self._slot_ordered_items.compute_no_class_logits(self.ivf_index.slots.take(rows), predictor)

    @cached_property
    def _has_zero_embeddings(self) -> bool:
        return not self._slot_ordered_items.logit_inputs.scales.all()

    @cached_property
    def confirmed_rows(self) -> dict[int, np.ndarray]:
        """The rows with each confirmed class, by class hash."""
        return self.rows.group_confirmed_rows()


class LiveSegment(NamedTuple):
    """A segment without the rows that have been deleted or replaced since it was built."""

    segment: Segment
    live_mask: RowMask | None = None  # None if every row is live

    @property
    def live_count(self) -> int:
        return len(self.segment.rows.keys) if self.live_mask is None else self.live_mask.row_count

    def get_live_flags(self) -> np.ndarray:
        """Return bool `(rows,)`, true for the live rows."""
        row_count = len(self.segment.rows.keys)
        return np.ones(row_count, bool) if self.live_mask is None else self.live_mask.to_bools(row_count)

    def exclude_keys(self, keys: np.ndarray) -> LiveSegment:
        """Return a copy in which distinct int64 `keys` are not live, or `self` if none of them is."""
        _, rows = self.locate_keys(keys)
        if not len(rows):
            return self
        bitmap = (RowMask.from_bools(self.get_live_flags()) if self.live_mask is None else self.live_mask).bitmap.copy()
        np.bitwise_and.at(bitmap, rows >> 6, ~(1 << (rows & 63)))
        return LiveSegment(self.segment, RowMask(bitmap, self.live_count - len(rows)))

    def locate_keys(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices into `keys` of those that are live in this segment, and their rows."""
        live_bitmap = ALL_ROWS_BITMAP if self.live_mask is None else self.live_mask.bitmap
        return locate_live_keys(self.segment.rows.keys, live_bitmap, keys)
