"""Replaces the model of a catalog that started empty by one that is fitted to its items, as their number grows.

The only state is `Provenance.refit_item_count` in the stored model, so restarts, replicas and backups agree on it.
"""

import logging
import threading
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from zerobit.classifier.sample import UNLABELED, get_sample_size
from zerobit.errors import InvalidInput
from zerobit_service.catalog.auditing.state import AuditState
from zerobit_service.catalog.lifecycle.class_fits import select_valid_fits, split_classifier
from zerobit_service.catalog.lifecycle.refit_candidate import (
    RefitCandidate,
    RefitInputs,
    fit_candidate,
    replace_merged_functions,
)
from zerobit_service.catalog.lifecycle.swap import ModelSwapper, get_refit_item_count
from zerobit_service.catalog.lifecycle.swap_plan import SwapPlan
from zerobit_service.catalog.queries.sampling import sample_items
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract import maintenance as contract
from zerobit_service.contract.learning import Learn
from zerobit_service.errors import Conflict, SwapBlocked
from zerobit_service.runtime.actor import use_automatic_actor
from zerobit_service.runtime.jobs import JobManager, report_progress
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.runtime.worker import WorkerProcess
from zerobit_service.store.rows import ReencodingSources
from zerobit_service.store.writer import CatalogWriter

logger = logging.getLogger(__name__)

# A refit waits for any other job, because its swap would abort that job or be mistaken for its result.
_COMPATIBLE_JOB_KINDS = {job.operation_name for job in (Learn, contract.Import, contract.Export, contract.Backup)}


@dataclass(frozen=True)
class AutomaticRefitConfig:
    growth_factor: float = 1.5  # between the item counts of two refits, so all of them read three times the last one's
    final_item_count: int = 16_000  # `train` samples this many rows of any larger collection
    lock_timeout_seconds: float = 600  # how long a request waits for a refit to finish


AUTOMATIC_REFIT = AutomaticRefitConfig()


class _RefitSource(NamedTuple):
    """The state of the catalog that a candidate was fitted to."""

    snapshot: CatalogSnapshot
    inputs: RefitInputs
    labeled_keys: np.ndarray
    label_order: int


class AutomaticRefitter:
    def __init__(self, synchronizer: IndexSynchronizer, job_manager: JobManager) -> None:
        self._synchronizer = synchronizer
        self._job_manager = job_manager
        self._lock = threading.Lock()
        self._retry_item_count = 0.0  # after a failure that the same items would repeat

    def refit_if_due(self) -> None:
        """Raises Conflict if another job or a merge interferes. Other failures are logged, and change nothing."""
        with hold_lock(self._lock, AUTOMATIC_REFIT.lock_timeout_seconds, Conflict, "The model is being refitted."):
            snapshot = self._synchronizer.get_current_snapshot()
            item_count, due_item_count = snapshot.view.item_count, get_refit_item_count(snapshot)
            if due_item_count is None or item_count < max(due_item_count, self._retry_item_count):
                return
            try:
                with use_automatic_actor("refit"):
                    self._refit_model()
            except (InvalidInput, SwapBlocked, RuntimeError) as error:
                self._retry_item_count = AUTOMATIC_REFIT.growth_factor * item_count
                logger.warning("The model was not refitted to the %d items: %s", item_count, error)

    def _refit_model(self) -> None:
        report_progress("Refitting the model", 0)
        source = self._read_source()
        if get_refit_item_count(source.snapshot) is None:  # a person has just swapped the model
            return
        with closing(WorkerProcess(background=True)) as worker:
            candidate = worker.call(fit_candidate, source.inputs, progress=report_progress)
        _AutomaticSwapper(self._synchronizer, self._job_manager, source, candidate).swap_model()

    def _read_source(self) -> _RefitSource:
        """Read a uniform sample of the items, with the audited ones and a bounded number of labelled ones."""
        with self._synchronizer.begin_read() as (reader, snapshot):
            if missing_keys := reader.find_keys_without_sources(ReencodingSources(True, False)):
                raise InvalidInput(f"{len(missing_keys):,} items have no stored features. Upsert them with features.")
            registry, audit = snapshot.registry.reload_classes(reader), AuditState.load(reader, snapshot.model)
            snapshot = snapshot._replace(catalog_version=reader.catalog_version, registry=registry)
            labeled_keys = np.random.default_rng(0).permutation(reader.list_labeled_keys())[: get_sample_size(0)]
            sample, keys, *_ = sample_items(reader, snapshot, None, [*labeled_keys, *audit.rows.keys])
            class_by_key = dict(zip(audit.rows.keys.tolist(), audit.class_names, strict=True))
            class_indices = registry.predictor.class_indices
            audit_labels = np.array(
                [class_indices.get(class_by_key.get(key) or "", UNLABELED) for key in keys.tolist()]
            )
            features = reader.read_features(keys).matrix
            inputs = RefitInputs(
                snapshot.model, reader.read_classes(), registry.adapted_classes, features, sample, audit_labels
            )
            return _RefitSource(snapshot, inputs, keys[sample.has_feedback], reader.read_latest_label_order())


class _AutomaticSwapper(ModelSwapper):
    """A swap that yields to a person's, and commits the new classifier with the model so that no request lacks one."""

    def __init__(
        self, synchronizer: IndexSynchronizer, job_manager: JobManager, source: _RefitSource, candidate: RefitCandidate
    ) -> None:
        options = contract.SwapModel(candidate.model, same_features=True)
        super().__init__(synchronizer, candidate.model, options, True, has_same_embedding=candidate.classifier is None)
        self._job_manager = job_manager
        self._source = source
        self._candidate = candidate
        config, item_count = AUTOMATIC_REFIT, source.snapshot.view.item_count
        next_item_count = int(config.growth_factor * item_count) if item_count < config.final_item_count else 0
        provenance = replace(candidate.model.provenance, dataset_digest="", refit_item_count=next_item_count)
        self._new_model = candidate.model.replace_provenance(provenance)

    def _check_can_start(self, snapshot: CatalogSnapshot) -> None:
        if snapshot.catalog_version.model_generation != self._source.snapshot.catalog_version.model_generation:
            raise Conflict("The model was swapped while it was being refitted. Learn again.")
        for job in self._job_manager.list_statuses():
            if job["state"] == "running" and job["kind"] not in _COMPATIBLE_JOB_KINDS:
                raise Conflict(f"The model cannot be refitted during the job {job['kind']!r}. Learn again afterwards.")

    def _migrate_classes(self, writer: CatalogWriter, snapshot: CatalogSnapshot, plan: SwapPlan) -> None:
        source, (_, classifier, merged_functions) = self._source, self._candidate
        if classifier is None:
            super()._migrate_classes(writer, snapshot, plan)
            return
        registry = source.snapshot.registry
        if _list_merged_classes(snapshot) != _list_merged_classes(source.snapshot):
            raise Conflict("Classes were merged while the model was being refitted. Learn again.")
        plan = replace(plan, kept_classes=replace_merged_functions(plan.kept_classes, merged_functions))
        super()._migrate_classes(writer, snapshot, plan)
        fits = split_classifier(classifier, registry.base_classes.names, source.label_order)
        valid_fits = select_valid_fits(fits, registry, snapshot.registry)
        writer.replace_class_fits(valid_fits, source.snapshot.catalog_version, source.labeled_keys)

    def _record_report(self, writer: CatalogWriter, report: contract.SwapReport) -> contract.SwapReport:
        return report  # an idempotency key belongs to the enclosing `learn` request


def _list_merged_classes(snapshot: CatalogSnapshot) -> dict[str, list[list[float]]]:
    return {name: entry.merged_functions for name, entry in snapshot.registry.entries.items() if entry.merged_functions}
