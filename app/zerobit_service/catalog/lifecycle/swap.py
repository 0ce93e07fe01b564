"""Replaces a catalog's model while it serves requests.

Items are re-encoded into their spare slot in rounds: the first covers all items, and each later one covers the items
written during the previous round. The final round runs inside the transaction that switches the model. Until that
transaction commits, no data that the old model uses has changed.
"""

import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from zerobit.model import Model
from zerobit_service.catalog.auditing.leakage import mark_audited_training_rows
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.classes.registry import ClassRegistry
from zerobit_service.catalog.encoder_service import EncoderService
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.lifecycle.reencoding import FeatureReencoder
from zerobit_service.catalog.lifecycle.swap_plan import SwapPlan, build_swap_plan
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer, iter_segment_rows
from zerobit_service.contract.maintenance import SwapModel, SwapReport
from zerobit_service.errors import Conflict
from zerobit_service.index.interface import SearchIndex
from zerobit_service.runtime.jobs import report_progress
from zerobit_service.store.item_batch import ItemBatch
from zerobit_service.store.reader import CatalogReader
from zerobit_service.store.rows import CatalogVersion, StoredFeatures
from zerobit_service.store.writer import CatalogWriter


@dataclass(frozen=True)
class ReencodingConfig:
    """Limits that keep a swap from blocking other writers. The values are heuristics; not tuned."""

    batch_size: int = 1_024  # items per write transaction; a round with fewer items is followed by the final round
    max_round_count: int = 5  # rounds before the final one, so that the swap ends even under continuous writes
    pause_seconds: float = 0.001  # after each transaction, so that a waiting writer can acquire the unfair lock


REENCODING = ReencodingConfig()


def get_refit_item_count(snapshot: CatalogSnapshot) -> int | None:
    """Return the item count at which the catalog replaces its model by itself, or None if it never does."""
    model = snapshot.model
    is_supplied = not model.is_initial and not snapshot.catalog_version.model_generation  # by another catalog's refit
    return None if is_supplied else model.provenance.refit_item_count or None


class ModelSwapper:
    """Executes one swap. `has_same_embedding` means that only the hash changes, so the fits stay valid."""

    # Set while the swap runs.
    _reencoder: FeatureReencoder
    _new_registry: ClassRegistry  # the new model's built-in classes
    _new_index: SearchIndex

    def __init__(
        self,
        synchronizer: IndexSynchronizer,
        new_model: Model,
        options: SwapModel,
        keep_features: bool,
        has_same_embedding: bool = False,
    ) -> None:
        self._synchronizer = synchronizer
        if new_model.provenance.refit_item_count:  # a model that a person has chosen is never replaced automatically
            new_model = new_model.replace_provenance(replace(new_model.provenance, refit_item_count=0))
        self._new_model = new_model
        self._options = options
        self._keep_features = keep_features
        self._has_same_embedding = has_same_embedding
        self._owner_token = uuid.uuid4().hex
        self._indexed_version: CatalogVersion | None = None  # the version whose items `_new_index` contains

    def swap_model(self) -> SwapReport:
        snapshot = self._synchronizer.get_current_snapshot()
        new_model = self._new_model
        is_same_model = new_model.digest == snapshot.model.digest
        self._has_same_embedding |= is_same_model
        if is_same_model and get_refit_item_count(snapshot) is None:
            with self._synchronizer.begin_write() as (writer, _):  # a retry must not revert a later swap
                report = _build_report(snapshot, snapshot.registry, SwapPlan(), snapshot.view.item_count)
                return self._record_report(writer, report)
        # A separate service, so that queries do not wait for the new model's backbone.
        with closing(EncoderService()) as encoder_service:
            self._reencoder = FeatureReencoder(snapshot.model, new_model, self._options.same_features, encoder_service)
            self._new_registry = ClassRegistry.from_model(new_model)
            with self._open_reader() as reader:  # raise SwapBlocked before any item is re-encoded
                build_swap_plan(reader, snapshot, new_model, self._options, self._reencoder)
            self._acquire_ownership(snapshot.model)
            for _ in range(REENCODING.max_round_count):
                if self._run_round(self._open_reader, self._open_transaction) < REENCODING.batch_size:
                    break
            return self._commit_swap()

    def _acquire_ownership(self, old_model: Model) -> None:
        """Record this swap as the owner of the spare slots. Any earlier swap fails at its next `_check_owner`."""
        with self._synchronizer.begin_write() as (writer, snapshot):
            if snapshot.model.digest != old_model.digest:
                raise Conflict("Another swap has just finished. Check the model, and retry if you still want this one.")
            self._check_can_start(snapshot)
            writer.set_swap_owner(self._owner_token)

    def _check_can_start(self, snapshot: CatalogSnapshot) -> None:
        """Called under the write lock, before this swap takes over from any other. A person's swap always may."""

    def _commit_swap(self) -> SwapReport:
        """Run the final round, migrate the classes and switch the model, in one transaction."""
        new_model, sources = self._new_model, self._reencoder.sources
        with self._synchronizer.begin_model_switch() as (writer, snapshot, new_snapshots):
            self._check_owner(writer)
            plan = build_swap_plan(writer, snapshot, new_model, self._options, self._reencoder)
            self._run_round(lambda: nullcontext(writer), lambda: nullcontext(writer))
            writer.delete_items(plan.dropped_keys)
            if not sources.can_reuse_features:
                writer.switch_features()
            self._migrate_classes(writer, snapshot, plan)
            audit = AuditState.load(writer, new_model, sources)
            registry = audit.certify_registry(self._new_registry.reload_classes(writer, swap_sources=sources))
            index = self._new_index
            index.apply_changes(np.empty(0, np.int64), tuple, registry.predictor)  # changes only the predictor
            writer.switch_model(new_model.digest, new_model.to_bytes())
            new_snapshots.append(CatalogSnapshot(writer.catalog_version, new_model, registry, index.view, index, audit))
            return self._record_report(writer, _build_report(snapshot, registry, plan, index.view.item_count))

    def _migrate_classes(self, writer: CatalogWriter, snapshot: CatalogSnapshot, plan: SwapPlan) -> None:
        writer.delete_class_rows([row.name for row in writer.read_classes()])
        writer.put_classes(plan.kept_classes)
        if not self._has_same_embedding:
            writer.delete_class_fits()
            writer.audit.record_fit(np.empty(0, np.int64))
            mark_audited_training_rows(writer, self._new_model)

    def _record_report(self, writer: CatalogWriter, report: SwapReport) -> SwapReport:
        return record_response(writer, report)

    @contextmanager
    def _open_reader(self) -> Iterator[CatalogReader]:
        with self._synchronizer.database.begin_read() as connection:
            yield CatalogReader(connection)

    @contextmanager
    def _open_transaction(self) -> Iterator[CatalogWriter]:
        with self._synchronizer.database.begin_write() as connection:
            writer = CatalogWriter(connection)
            self._check_owner(writer)
            yield writer
        time.sleep(REENCODING.pause_seconds)

    def _check_owner(self, reader: CatalogReader) -> None:
        if reader.read_swap_owner() != self._owner_token:
            raise Conflict("A later swap, compaction or restore took over. This swap was abandoned.")

    def _run_round(
        self,
        open_reader: Callable[[], AbstractContextManager[CatalogReader]],
        open_writer: Callable[[], AbstractContextManager[CatalogWriter]],
    ) -> int:
        """Update the spare slots and the new index to the current version, and return the number of keys covered."""
        backend, registry, sources = self._synchronizer.backend, self._new_registry, self._reencoder.sources
        with open_reader() as reader:
            version = reader.catalog_version
            changes = reader.read_changes(self._indexed_version) if self._indexed_version else None
        if changes and self._indexed_version:
            changed_keys = changes.keys
            start_key = self._indexed_version.next_key
        else:  # the first round, or the change log cannot supply the changes
            changed_keys = np.empty(0, np.int64)
            start_key = 0
            self._new_index = backend.create_index(registry)
        pending_features = deque[StoredFeatures]()

        def iter_feature_batches() -> Iterator[ItemBatch]:
            for batch_keys in _iter_key_batches(changed_keys, start_key, version.next_key):
                # One read transaction per batch: a long one would prevent the truncation of SQLite's write-ahead log.
                with open_reader() as batch_reader:
                    stored_inputs = self._reencoder.read_stored_inputs(batch_reader, batch_keys)
                batch_features = self._reencoder.embed_missing_features(*stored_inputs)
                if batch_features.keys:
                    pending_features.append(batch_features)
                    yield ItemBatch.from_features(batch_features.matrix)

        for _, encoded in backend.encode_batches(self._new_model, iter_feature_batches() if any(sources) else ()):
            features = pending_features.popleft()
            with open_writer() as writer:
                writer.fill_spare_slots(features.keys, encoded)
                if self._keep_features and not sources.can_reuse_features:
                    writer.put_new_features(*features)
            report_progress("Re-encoding items", (features.keys[-1] + 1) / version.next_key)
        with open_reader() as reader:
            self._check_owner(reader)  # otherwise the spare slots may contain another swap's encodings
            # An item written after `version` is missing or stale here. The next round covers it in either case.
            read_batches = partial(
                reader.iter_item_batches,
                self._new_model.bits,
                keys=changed_keys,
                start=start_key,
                stop=version.next_key,
                swap_sources=sources,
            )
            self._new_index.apply_changes(
                changed_keys, lambda: iter_segment_rows(read_batches(), registry), registry.predictor
            )
        self._indexed_version = version
        return len(changed_keys) + version.next_key - start_key


def _iter_key_batches(changed_keys: np.ndarray, start_key: int, stop_key: int) -> Iterator[np.ndarray]:
    """Yield `changed_keys` and then `range(start_key, stop_key)`, in batches."""
    batch_size = REENCODING.batch_size
    for start in range(0, len(changed_keys), batch_size):
        yield changed_keys[start : start + batch_size]
    for start in range(start_key, stop_key, batch_size):
        yield np.arange(start, min(start + batch_size, stop_key))


def _build_report(
    old_snapshot: CatalogSnapshot, new_registry: ClassRegistry, plan: SwapPlan, item_count: int
) -> SwapReport:
    old_entries, new_entries = old_snapshot.registry.entries, new_registry.entries
    return {
        "model": new_registry.model.digest,
        "previous": old_snapshot.model.digest,
        "items": item_count,
        "now_seen": sorted(
            name
            for name, entry in new_entries.items()
            if entry.seen and name in old_entries and not old_entries[name].seen
        ),
        "classes_gone": sorted(set(old_entries) - set(new_entries)),
        "still_deleted": [
            row.name for row in plan.kept_classes if row.is_deleted and row.name in new_registry.model.class_names
        ],
        "dropped_items": len(plan.dropped_keys),
        "dropped_examples": plan.dropped_examples,
        "dropped_descriptions": plan.dropped_descriptions,
    }
