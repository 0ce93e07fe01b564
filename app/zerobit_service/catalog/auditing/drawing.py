"""Draws and extends an audit, within a write transaction."""

import secrets
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.evaluation.audit import AuditDraw, compute_priorities
from zerobit.model import Model
from zerobit_service.catalog.auditing.leakage import find_examples, find_training_rows
from zerobit_service.catalog.synchronizer import CatalogSnapshot
from zerobit_service.contract import limits
from zerobit_service.errors import Conflict
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.store.audit_tables import AuditRows, Leakage, StoredAudit
from zerobit_service.store.reader import READ_BATCH_SIZE
from zerobit_service.store.writer import CatalogWriter


def _find_trained_items(writer: CatalogWriter, model: Model, keys: np.ndarray, is_presumed: np.ndarray) -> np.ndarray:
    """Return bool `(keys,)`, true for training rows and examples. `is_presumed` is as for `find_training_rows`."""
    return find_training_rows(writer, model, keys, is_presumed) | find_examples(writer, writer.read_classes(), keys)


def _add_audit_rows(writer: CatalogWriter, snapshot: CatalogSnapshot, keys: np.ndarray, priorities: np.ndarray) -> None:
    """Add items to the audit. The classifier may have been fitted to any label that they have or had."""
    labels = writer.read_labels(keys)
    was_labeled = np.isin(keys, [key for key, (annotation, _) in labels.items() if annotation.confirmed])
    changes = writer.history.read_item_changes(keys.tolist())
    formerly_labeled_keys = [change.key for change in changes if change.old_value is not None]
    is_fitted = np.isin(keys, [*labels, *formerly_labeled_keys]) & bool(snapshot.registry.fitted_names)
    writer.audit.add_rows(AuditRows(keys, priorities, was_labeled, np.where(is_fitted, Leakage.FIT, Leakage.NONE)))
    writer.mark_labels_changed(list(labels))


def audit_restored_items(
    writer: CatalogWriter, snapshot: CatalogSnapshot, keys: np.ndarray, has_model_changed: bool
) -> None:
    """Keep the audit uniform and free of training rows after the deleted items `keys` have been stored again.

    Those that a draw missed because they were deleted then join the audit now.
    """
    if (audit := writer.audit.read_audit()) is None:
        return
    priorities, audited_keys = compute_priorities(keys, audit.seed), writer.audit.read_rows().keys
    is_audited = np.isin(keys, audited_keys)
    is_presumed = np.isin(keys, list(writer.read_labels(keys))) & (~is_audited | has_model_changed)
    is_trained = _find_trained_items(writer, snapshot.model, keys, is_presumed)
    writer.audit.raise_leakage(keys[is_audited & is_trained], Leakage.PERMANENT)
    is_missed = np.any([draw.contains_items(keys, priorities) for draw in audit.draws], 0) & ~is_audited & ~is_trained
    if len(audited_keys) + is_missed.sum() > limits.MAX_AUDIT_ITEMS:
        raise Conflict(
            f"The audit would need more than {limits.MAX_AUDIT_ITEMS} items to represent the restored ones. "
            "Discard it, and revert again."
        )
    if is_missed.any():
        _add_audit_rows(writer, snapshot, keys[is_missed], priorities[is_missed])


def _iter_eligible_indices(writer: CatalogWriter, snapshot: CatalogSnapshot, keys: np.ndarray) -> Iterator[int]:
    """Yield the indices into `keys` of the items that await an audit label, or that may join the audit."""
    state = snapshot.audit
    for start in range(0, len(keys), READ_BATCH_SIZE):
        raise_if_cancelled()
        batch = keys[start : start + READ_BATCH_SIZE]
        is_labeled = np.isin(batch, list(writer.read_labels(batch)))
        is_trained = _find_trained_items(writer, snapshot.model, batch, is_labeled)
        is_audited = np.isin(batch, state.rows.keys)
        is_eligible = np.where(is_audited, np.isin(batch, state.rows.keys[state.is_pending]), ~is_trained)
        yield from (start + np.flatnonzero(is_eligible)).tolist()


def draw_audit_items(writer: CatalogWriter, snapshot: CatalogSnapshot, size: int, seed: int | None) -> np.ndarray:
    """Return the keys of the next `size` items to label, in order of priority, and add the new ones to the audit."""
    state = snapshot.audit
    audit = state.audit or StoredAudit(secrets.randbits(63) if seed is None else seed, [])
    if seed not in (None, audit.seed):
        raise InvalidInput("The 'seed' option applies only to a new audit. Omit it, or discard the current audit.")
    keys = snapshot.view.select_items(None)[0]
    priorities = compute_priorities(keys, audit.seed)
    keys, priorities = keys[order := priorities.argsort()], priorities[order]
    indices = np.fromiter(islice(_iter_eligible_indices(writer, snapshot, keys), size), np.intp)
    new_indices = indices[~np.isin(keys[indices], state.rows.keys)]
    if not len(new_indices):
        if not state.audit:
            cause = "the model or a class was trained on all of them" if len(keys) else "the catalog is empty"
            raise InvalidInput(f"There is no item to audit, because {cause}. Add items that have no label.")
        return keys[indices]

    # Draws that a later one has superseded are dropped, and their surplus labels return to training.
    draws = audit.draws[audit.draws.index(state.counted.draw) :] if state.counted.draw else []
    max_priority = float(priorities[indices[-1]]) if len(indices) == size else 1.0
    next_key = writer.catalog_version.next_key
    if draws and draws[-1].next_key == next_key:
        max_priority = max(max_priority, draws.pop().max_priority)
    is_member = np.isin(keys, np.r_[state.rows.keys, keys[new_indices]])[priorities <= max_priority]
    draws.append(AuditDraw(next_key, max_priority, 0, float(is_member.mean()), time.time()))
    draws = [draw._replace(item_count=int(np.count_nonzero(keys < draw.next_key))) for draw in draws]
    is_surplus = state.is_live & (state.rows.priorities > max(draw.max_priority for draw in draws))
    if len(state.rows.keys) - is_surplus.sum() + len(new_indices) > limits.MAX_AUDIT_ITEMS:
        raise InvalidInput(f"An audit may have {limits.MAX_AUDIT_ITEMS} items. Draw fewer, or discard the audit.")

    writer.audit.put_audit(audit._replace(draws=draws))
    _add_audit_rows(writer, snapshot, keys[new_indices], priorities[new_indices])
    writer.audit.delete_rows(state.rows.keys[is_surplus].tolist())
    writer.mark_labels_changed(state.rows.keys[is_surplus].tolist())
    return keys[indices]
