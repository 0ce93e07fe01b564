"""Every row's prediction under one set of classes, and each class's top rows. Memory is O(rows + classes)."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from zerobit.model.quantized_scorer import ClassWeights
from zerobit_service.contract.items import ItemPrediction
from zerobit_service.index.arrays import as_read_only_view
from zerobit_service.index.kernels import heap
from zerobit_service.index.predictions import softmax_kernels
from zerobit_service.index.predictions.predictor import (
    DOMINANT_BACKGROUND_LOGIT,
    ClassPredictor,
    concatenate_class_weights,
    select_class_weights,
)
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP
from zerobit_service.runtime.cancellation import raise_if_cancelled

REJECTED_LOGIT_PENALTY = 10_000  # in bits; far larger than any logit


@dataclass(frozen=True)
class TopRowsConfig:
    """The size of the per-class cache of the rows with the highest log-odds. Heuristics that affect only speed."""

    rows_per_class: int = 128  # a search for more than half this many rows scans the segment
    min_segment_rows: int = 4_096  # a smaller segment has no cache, because a scan is as fast


@dataclass(frozen=True)
class LogitChunkConfig:
    """The size of the chunks in which logits are computed. The values bound memory; not tuned."""

    max_logits: int = 1 << 18  # rows times classes
    min_rows: int = 64  # takes precedence over `max_logits`
    max_rows: int = 1 << 15  # so that a chunk's softmax state stays in the CPU cache


TOP_ROWS = TopRowsConfig()
LOGIT_CHUNKS = LogitChunkConfig()


class LogitInputs(NamedTuple):
    """The item columns from which logits are computed."""

    quantized: np.ndarray  # int8 (rows, dims)
    scales: np.ndarray  # float32 (rows,)
    code_only: np.ndarray  # bool (rows,)
    rejected: np.ndarray | None = None  # object (rows,): a tuple of rejected class names, or None

    @classmethod
    def from_quantized(
        cls, quantized: np.ndarray, code_only: np.ndarray, rejected: Sequence[Sequence[str]], predictor: ClassPredictor
    ) -> LogitInputs:
        """Build the inputs of items outside the index. `rejected` has each row's rejected classes, or is empty."""
        scales = predictor.scorer.compute_scales(quantized, code_only)
        rejected_column = build_rejected_column(len(quantized), enumerate(rejected))
        return cls(np.ascontiguousarray(quantized), scales, code_only, rejected_column).take_rows(slice(None))

    @property
    def has_rejected(self) -> np.ndarray | None:
        return None if self.rejected is None else self.rejected.astype(bool)

    def take_rows(self, rows: np.ndarray | slice) -> LogitInputs:
        return LogitInputs(*(as_read_only_view(column[rows]) for column in self if column is not None))

    def compute_logits(self, weights: ClassWeights, class_names: Sequence[str | None]) -> np.ndarray:
        """Return float32 `(classes, rows)` logits in bits, less `REJECTED_LOGIT_PENALTY` for a rejected class."""
        logits = softmax_kernels.compute_logits(self.quantized, self.scales, self.code_only, *weights[:-1])
        if len(logits) > len(class_names):
            logits = softmax_kernels.sum_components(logits, weights.component_offsets)
        if self.rejected is not None and len(rows := np.flatnonzero(self.rejected)):
            name_array = np.array(class_names, object)
            for row in rows:
                for name in self.rejected[row]:
                    logits[name_array == name, row] -= REJECTED_LOGIT_PENALTY
        return logits

    def compute_label_logits(self, predictor: ClassPredictor) -> np.ndarray:
        """Return multi-label `(rows, classes)` logits, which are positive where a class applies."""
        logits = self.compute_logits(predictor.weights, predictor.classes.names).T
        logits[self.scales == 0] = softmax_kernels.NO_LOGIT  # an unreadable text
        return logits

    def compute_no_class_logits(self, predictor: ClassPredictor) -> np.ndarray | None:
        """Return float32 `(rows,)` logits in bits of belonging to no class, or None if they would all be `NO_LOGIT`.

        A zero embedding, which an unreadable text has, has scale 0, and certainly belongs to no class.
        """
        logits = predictor.no_class_weights and self.compute_logits(predictor.no_class_weights, [None])[0]
        if self.scales.all():
            return logits
        other_logits = softmax_kernels.NO_LOGIT if logits is None else logits
        return np.where(self.scales == 0, DOMINANT_BACKGROUND_LOGIT, other_logits).astype(np.float32)


class SlotOrderedItems(NamedTuple):
    """A segment's items in slot order (see `ivf_build`), so that a pass over them reads memory sequentially."""

    logit_inputs: LogitInputs
    row_indices: np.ndarray  # int32: the row at each slot
    slots: np.ndarray  # int32: the slot of each row
    is_unconfirmed: np.ndarray  # bool: only an item without a confirmed class can be among a class's top rows

    def compute_no_class_logits(self, slots: np.ndarray | slice, predictor: ClassPredictor) -> np.ndarray | None:
        if predictor.no_class_weights is None and self.logit_inputs.scales[slots].all():
            return None  # without copying the rows
        return self.logit_inputs.take_rows(slots).compute_no_class_logits(predictor)

    def compute_background_logits(self, slots: np.ndarray | slice, predictor: ClassPredictor) -> np.ndarray:
        """Return the float32 logits, in bits, that compete with every class in a class search of `slots`."""
        if (no_class_logits := self.compute_no_class_logits(slots, predictor)) is not None:
            no_class_logits += DOMINANT_BACKGROUND_LOGIT * predictor.scorer.multi_label
            return np.maximum(no_class_logits, np.float32(predictor.background_logit))
        row_count = slots.stop - slots.start if isinstance(slots, slice) else len(slots)
        return np.full(row_count, predictor.background_logit, np.float32)


def build_rejected_column(row_count: int, rejected_by_row: Iterable[tuple[int, Sequence[str]]]) -> np.ndarray | None:
    """Return `LogitInputs.rejected` from `(row, class names)` pairs, or None if no row has a rejected class."""
    column = None
    for row, class_names in rejected_by_row:
        if class_names:
            if column is None:
                column = np.full(row_count, None)
            column[row] = tuple(class_names)
    return column


class SoftmaxState(NamedTuple):
    """The state of the online softmax, as defined in `softmax_kernels`."""

    argmax: np.ndarray
    max_logit: np.ndarray
    sum_exp: np.ndarray

    @classmethod
    def create_empty(cls, row_count: int) -> SoftmaxState:
        max_logit = np.full(row_count, softmax_kernels.NO_LOGIT, np.float32)
        return cls(np.full(row_count, -1, np.int32), max_logit, np.zeros(row_count))

    def take_rows(self, rows: np.ndarray | slice) -> SoftmaxState:
        """Return a view for a slice, and a copy for an index array."""
        if isinstance(rows, slice):
            return SoftmaxState(self.argmax[rows], self.max_logit[rows], self.sum_exp[rows])
        return SoftmaxState(*softmax_kernels.gather_softmax_state(rows, *self))


def iterate_row_chunks(row_count: int, class_count: int) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows, checking for cancellation before each."""
    chunk_size = min(max(LOGIT_CHUNKS.max_logits // max(class_count, 1), LOGIT_CHUNKS.min_rows), LOGIT_CHUNKS.max_rows)
    for start in range(0, row_count, chunk_size):
        raise_if_cancelled()
        yield slice(start, min(start + chunk_size, row_count))


def compute_softmax_state(inputs: LogitInputs, predictor: ClassPredictor) -> SoftmaxState:
    """Compute the state of rows that have no `SegmentPredictions`."""
    softmax_state = SoftmaxState.create_empty(len(inputs.scales))
    class_indices = np.arange(len(predictor.classes), dtype=np.int32)
    for chunk in iterate_row_chunks(len(softmax_state.argmax), len(class_indices)):
        logits = inputs.take_rows(chunk).compute_logits(predictor.weights, predictor.classes.names)
        softmax_kernels.add_classes(logits, class_indices, *softmax_state.take_rows(chunk))
    return softmax_state


def format_predictions(
    softmax_state: SoftmaxState,
    code_only: np.ndarray,
    has_rejected: np.ndarray | None,
    no_class_logits: np.ndarray | None,
    predictor: ClassPredictor,
) -> list[ItemPrediction | None]:
    """Return each row's prediction as it appears in a response; None if there are no classes."""
    if not (class_names := predictor.classes.names):
        return [None] * len(code_only)
    values = predictor.compute_probability_and_novelty(*softmax_state, code_only, no_class_logits)
    predictions: list[Any] = [
        {"class": class_names[class_index], "probability": probability, "novelty": novelty}
        for class_index, probability, novelty in zip(softmax_state.argmax.tolist(), *values.tolist(), strict=True)
    ]
    if predictor.policy:
        is_accepted = predictor.policy.accept_scores(
            predictor.compute_acceptance_scores(values, code_only, has_rejected)
        )
        for prediction, flag in zip(predictions, is_accepted.tolist(), strict=True):
            prediction["accepted"] = flag
    return predictions


def add_predicted_labels(
    predictions: list[ItemPrediction | None], inputs: LogitInputs, predictor: ClassPredictor
) -> None:
    """Set the `labels` of the multi-label `predictions` of the rows of `inputs`, in place."""
    classes = predictor.classes
    for chunk in iterate_row_chunks(len(predictions) if len(classes) else 0, len(classes)):
        logits = inputs.take_rows(chunk).compute_label_logits(predictor)
        for prediction, labels in zip(filter(None, predictions[chunk]), classes.list_labels(logits), strict=True):
            prediction["labels"] = labels


def predict_unindexed_items(
    quantized: np.ndarray, code_only: np.ndarray, rejected: Sequence[Sequence[str]], predictor: ClassPredictor
) -> list[ItemPrediction | None]:
    """Predict items outside the index, from int8 `(rows, dims)` `quantized` and `(rows,)` `code_only`."""
    inputs = LogitInputs.from_quantized(quantized, code_only, rejected, predictor)
    softmax_state, no_class_logits = compute_softmax_state(inputs, predictor), inputs.compute_no_class_logits(predictor)
    predictions = format_predictions(softmax_state, code_only, inputs.has_rejected, no_class_logits, predictor)
    if predictor.scorer.multi_label:
        add_predicted_labels(predictions, inputs, predictor)
    return predictions


@dataclass(eq=False)
class SegmentPredictions:
    """A segment's softmax state, and for each class a heap of the unconfirmed rows with the highest log-odds.

    Invariant: the log-odds of a row outside `top_rows[c]` are at most that heap's minimum plus `slack_bits[c]`.
    """

    items: SlotOrderedItems
    predictor: ClassPredictor
    softmax_state: SoftmaxState  # indexed by slot
    top_rows: np.ndarray  # int64 (classes, TOP_ROWS.rows_per_class) heaps, or (classes, 0) in a small segment
    slack_bits: np.ndarray  # float64 (classes,)
    # By class index: a heap that a search has recomputed, and the number of live rows at that time.
    refreshed_top_rows: dict[int, tuple[np.ndarray, int]] = field(default_factory=dict)

    @classmethod
    def build(cls, items: SlotOrderedItems, predictor: ClassPredictor) -> SegmentPredictions:
        row_count, class_count = len(items.row_indices), len(predictor.classes)
        heap_size = TOP_ROWS.rows_per_class if row_count >= TOP_ROWS.min_segment_rows else 0
        top_rows = np.full((class_count, heap_size), heap.EMPTY_ENTRY)
        predictions = cls(items, predictor, SoftmaxState.create_empty(row_count), top_rows, np.zeros(class_count))
        for chunk in iterate_row_chunks(row_count, len(predictor.weights.gains)):
            predictions._add_all_classes(chunk, predictions.softmax_state.take_rows(chunk))
        return predictions

    @cached_property
    def _label_bitmaps(self) -> np.ndarray:
        """uint8 `(classes, slots / 8)`: the packed bits of the slots to which each multi-label class applies."""
        predictor, slot_count = self.predictor, len(self.items.row_indices)
        bitmaps = np.empty((len(predictor.classes), -(-slot_count // 8)), np.uint8)
        for columns in iterate_row_chunks(bitmaps.shape[1], 8 * len(bitmaps)):
            inputs = self.items.logit_inputs.take_rows(slice(8 * columns.start, min(8 * columns.stop, slot_count)))
            bitmaps[:, columns] = np.packbits(inputs.compute_label_logits(predictor).T > 0, axis=1)
        return bitmaps

    def match_predicted_label(self, class_index: int) -> np.ndarray:
        """Return bool `(rows,)`, true where the multi-label class is predicted to apply."""
        return np.unpackbits(self._label_bitmaps[class_index]).view(bool)[self.items.slots]

    def derive_for_predictor(self, predictor: ClassPredictor) -> SegmentPredictions:
        """Return the predictions for `predictor`, computing logits only for the classes that differ if they are few."""
        old_predictor = self.predictor
        index_mapping, removed_indices, added_indices = predictor.compute_diff(old_predictor)
        class_count, removed_count = len(predictor.classes), len(removed_indices)
        is_rebuild_cheaper = len(added_indices) + 3 * removed_count >= class_count
        if is_rebuild_cheaper or not predictor.has_same_background(old_predictor):
            return SegmentPredictions.build(self.items, predictor)

        is_kept = index_mapping >= 0
        top_rows = np.full((class_count, self.top_rows.shape[1]), heap.EMPTY_ENTRY)
        top_rows[index_mapping[is_kept]] = self.top_rows[is_kept]
        slack_bits = np.zeros(class_count)
        slack_bits[index_mapping[is_kept]] = (
            softmax_kernels.REMOVAL_SLACK_BITS if removed_count else self.slack_bits[is_kept]
        )
        softmax_state = SoftmaxState(*map(np.empty_like, self.softmax_state))
        predictions = SegmentPredictions(self.items, predictor, softmax_state, top_rows, slack_bits)

        changed_weights = concatenate_class_weights(
            select_class_weights(old_predictor.weights, removed_indices),
            select_class_weights(predictor.weights, added_indices),
        )
        changed_names = [
            *(old_predictor.classes.names[i] for i in removed_indices),
            *(predictor.classes.names[i] for i in added_indices),
        ]
        no_slots = added_indices[:0]
        raised_slot_chunks = [no_slots]  # where the odds of the predicted class may have doubled
        invalid_slot_chunks = [no_slots]  # where the state must be recomputed from all classes
        for chunk in iterate_row_chunks(len(self.items.row_indices), max(len(changed_names), 2)):
            logits = self.items.logit_inputs.take_rows(chunk).compute_logits(changed_weights, changed_names)
            chunk_state = softmax_state.take_rows(chunk)
            softmax_kernels.copy_softmax_state(index_mapping, *self.softmax_state.take_rows(chunk), *chunk_state)
            is_eligible = self.items.is_unconfirmed[chunk]
            if removed_count:
                has_exponent_changed = softmax_kernels.remove_classes(logits[:removed_count], *chunk_state)
                is_invalid = chunk_state.argmax < 0
                is_eligible = is_eligible & ~is_invalid
                raised_slot_chunks.append(chunk.start + np.flatnonzero(has_exponent_changed & is_eligible))
                invalid_slot_chunks.append(chunk.start + np.flatnonzero(is_invalid))
            predictions._add_classes(logits[removed_count:], added_indices, chunk, chunk_state, is_eligible)

        raised_slots = np.concatenate(raised_slot_chunks) if top_rows.size else no_slots
        background_logits = self.items.compute_background_logits(raised_slots, predictor)
        softmax_kernels.push_argmax_rows(
            *softmax_state, background_logits, raised_slots, self.items.row_indices, top_rows
        )
        predictions._recompute_slots(np.concatenate(invalid_slot_chunks))
        return predictions

    def _recompute_slots(self, slots: np.ndarray) -> None:
        for chunk in iterate_row_chunks(len(slots), len(self.predictor.classes)):
            chunk_slots = slots[chunk]
            chunk_state = SoftmaxState.create_empty(len(chunk_slots))
            self._add_all_classes(chunk_slots, chunk_state)
            for column, values in zip(self.softmax_state, chunk_state, strict=True):
                column[chunk_slots] = values

    def _add_all_classes(self, slots: np.ndarray | slice, chunk_state: SoftmaxState) -> None:
        inputs = self.items.logit_inputs.take_rows(slots)
        logits = inputs.compute_logits(self.predictor.weights, self.predictor.classes.names)
        self._add_classes(logits, np.arange(len(logits)), slots, chunk_state, self.items.is_unconfirmed[slots])

    def _add_classes(
        self,
        logits: np.ndarray,
        class_indices: np.ndarray,
        slots: np.ndarray | slice,
        chunk_state: SoftmaxState,
        is_eligible: np.ndarray,
    ) -> None:
        """Add classes to `chunk_state`, the state at `slots`, and push the eligible rows onto those classes' heaps."""
        int32_indices = class_indices.astype(np.int32)
        softmax_kernels.add_classes(logits, int32_indices, *chunk_state)
        if self.top_rows.size and len(class_indices):
            softmax_kernels.push_rows_by_log_odds(
                logits,
                logits,
                int32_indices,
                *chunk_state,
                self.items.compute_background_logits(slots, self.predictor),
                as_read_only_view(self.items.row_indices[slots]),
                as_read_only_view(is_eligible),
                ALL_ROWS_BITMAP,
                self.top_rows,
                class_indices,
            )
