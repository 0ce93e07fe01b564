"""The audit and the policy as a snapshot holds them, and their scoring with the snapshot's classes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from zerobit.classifier.sample import NO_CLASS, UNLABELED
from zerobit.evaluation.audit import (
    AuditDraw,
    AuditEvidence,
    LabelSetEvidence,
    TrafficSample,
    count_selective_deletions,
    select_counted_rows,
)
from zerobit.model import Model
from zerobit.model.acceptance import AcceptancePolicy
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.predictions.segment_predictions import LogitInputs, compute_softmax_state
from zerobit_service.store.audit_tables import AuditRows, Leakage, StoredAudit
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import ReencodingSources, StoredItems
from zerobit_service.store.samples import build_label_matrix


def predict_traffic(predictor: ClassPredictor, quantized: np.ndarray, is_code_only: np.ndarray) -> TrafficSample:
    """Predict int8 `(rows, compact_size)` `quantized` embeddings as stored items without labels are predicted."""
    if not len(predictor.classes) or not len(quantized):
        return TrafficSample(np.full(len(quantized), -1), np.ones(len(quantized)), np.full(len(quantized), -1.0))
    inputs = LogitInputs.from_quantized(quantized, is_code_only, (), predictor)
    state = compute_softmax_state(inputs, predictor)
    values = predictor.compute_probability_and_novelty(*state, is_code_only, inputs.compute_no_class_logits(predictor))
    return TrafficSample(state.argmax, values[1], predictor.compute_acceptance_scores(values, is_code_only, None))


def stack_embeddings(model: Model, batches: Sequence[StoredItems]) -> tuple[np.ndarray, np.ndarray]:
    """Return the int8 `(rows, compact_size)` quantized embeddings of `batches`, and their `(rows,)` `code_only`."""
    return (
        np.concatenate([np.empty((0, model.compact_size), np.int8), *(items.encoded.quantized for items in batches)]),
        np.concatenate([np.empty(0, bool), *(items.encoded.code_only for items in batches)]),
    )


class CountedRows(NamedTuple):
    draw: AuditDraw | None
    rows: np.ndarray  # indices into `AuditState.rows`


@dataclass(frozen=True, eq=False)
class AuditState:
    """The arrays are `(rows,)`, aligned with `rows`, except that the embeddings are of the live rows only."""

    precision: float | None  # of the policy
    audit: StoredAudit | None
    rows: AuditRows
    is_live: np.ndarray
    class_names: list[str | None]  # the confirmed classes
    quantized: np.ndarray
    is_code_only: np.ndarray

    @classmethod
    def load(cls, reader: CatalogReader, model: Model, swap_sources: ReencodingSources | None = None) -> AuditState:
        """During a model swap, pass `swap_sources` to read the embeddings from the spare slots."""
        rows = reader.audit.read_rows()
        batches = list(reader.iter_item_batches(model.bits, keys=np.sort(rows.keys), stop=0, swap_sources=swap_sources))
        class_by_key = {key: name for items in batches for key, name in zip(items.keys, items.classes, strict=True)}
        is_live = np.isin(rows.keys, list(class_by_key))
        order = np.searchsorted(list(class_by_key), rows.keys[is_live])
        return cls(
            reader.audit.read_precision(),
            reader.audit.read_audit(),
            rows,
            is_live,
            list(map(class_by_key.get, rows.keys.tolist())),
            *(column[order] for column in stack_embeddings(model, batches)),
        )

    @cached_property
    def is_labeled(self) -> np.ndarray:
        """True for the rows with a label that the classifier was not trained on."""
        return np.array([name is not None for name in self.class_names], bool) & (self.rows.leakage == Leakage.NONE)

    @cached_property
    def is_pending(self) -> np.ndarray:
        """True for the rows that a person should label."""
        has_no_label = np.array([name is None for name in self.class_names], bool)
        return has_no_label & self.is_live & (self.rows.leakage != Leakage.PERMANENT)

    @cached_property
    def counted(self) -> CountedRows:
        """Deleted items leave the sample, except those beyond chance, which count as skipped."""
        if self.audit is None:
            return CountedRows(None, np.empty(0, np.intp))
        deleted_rows = np.flatnonzero(~self.is_live)
        selective_count = count_selective_deletions(len(deleted_rows), self.audit.expected_deletion_count)
        rows = np.union1d(np.flatnonzero(self.is_live), deleted_rows[:selective_count])
        is_labeled = self.is_labeled[rows]
        is_new = is_labeled & ~self.rows.was_labeled[rows]
        draw_index, counted_indices = select_counted_rows(
            self.audit.draws, self.rows.keys[rows], self.rows.priorities[rows], is_labeled, is_new
        )
        return CountedRows(self.audit.draws[draw_index], rows[counted_indices])

    def get_counted_labels(self, class_indices: Mapping[str, int]) -> np.ndarray:
        """Return `AuditEvidence.labels`. An item that is confirmed as a deleted class is of no class."""
        rows = self.counted.rows
        labels = np.array([class_indices.get(self.class_names[row] or "", NO_CLASS) for row in rows.tolist()], np.intp)
        return np.where(self.is_labeled[rows], labels, UNLABELED)

    def score_evidence(self, predictor: ClassPredictor) -> AuditEvidence:
        """A deleted item's score is unknown, so it is the highest."""
        predicted, scores = np.full(len(self.is_live), -1), np.ones(len(self.is_live))
        predicted[self.is_live], _, scores[self.is_live] = predict_traffic(predictor, self.quantized, self.is_code_only)
        rows = self.counted.rows
        if predictor.scorer.multi_label:
            labels = self.score_label_sets(predictor).select_labels(predicted[rows])
        else:
            labels = self.get_counted_labels(predictor.class_indices)
        return AuditEvidence(labels, predicted[rows], scores[rows])

    def score_label_sets(self, predictor: ClassPredictor) -> LabelSetEvidence:
        assert predictor.generations is not None
        rows, classes = self.counted.rows, predictor.classes
        confirmations = [self.class_names[row] if self.is_labeled[row] else None for row in rows.tolist()]
        is_predicted = np.zeros((len(self.is_live), len(classes)), bool)
        if len(classes) and len(self.quantized):
            inputs = LogitInputs.from_quantized(self.quantized, self.is_code_only, (), predictor)
            is_predicted[self.is_live] = inputs.compute_label_logits(predictor) > 0
        return LabelSetEvidence(
            build_label_matrix(confirmations, classes.names, predictor.generations), is_predicted[rows]
        )

    def certify_policy(self, predictor: ClassPredictor) -> AcceptancePolicy | None:
        if self.precision is None:
            return None
        from zerobit.evaluation.certification import certify_policy

        return certify_policy(self.score_evidence(predictor), self.precision)

    def certify_registry(self, registry: ClassRegistry) -> ClassRegistry:
        """Return `registry` with the policy certified for its classes."""
        return registry.replace_policy(self.certify_policy(registry.predictor))
