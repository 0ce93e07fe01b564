"""Handlers that describe, download and swap the model, refit its hash, and compact the catalog."""

import threading
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from typing import Any

import numpy as np

from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit.model.classes import Classes
from zerobit_service.catalog.classes.classifier_file import build_classifier_model
from zerobit_service.catalog.encoder_service import can_embed_input
from zerobit_service.catalog.learning_scheduler import get_learning_status
from zerobit_service.catalog.lifecycle.swap import ModelSwapper, get_refit_item_count
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.contract import maintenance as contract
from zerobit_service.contract.request import handles
from zerobit_service.errors import Conflict
from zerobit_service.runtime.actor import get_role
from zerobit_service.runtime.jobs import JobManager, report_progress
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.runtime.worker import WorkerProcess

REFIT_SAMPLE_SIZE = 20_000  # the items that a hash is refitted to; bounds time and memory
INPUT_TYPE_BY_INFO_FIELD = {"pictures": "image", "texts": "text", "words": "words"}
SWAP_OPERATION_NAMES = contract.SwapModel.operation_name, contract.RefitHash.operation_name


def _refit_hash_in_worker(model: Model, features: np.ndarray, seed: int, classes: Classes | None) -> Model:
    """Call `refit_hash`. The import is local so that only the worker process loads the training code."""
    from zerobit.training import refit_hash

    return refit_hash(model, features, seed, classes)


class MaintenanceHandlers:
    def __init__(self, synchronizer: IndexSynchronizer, job_manager: JobManager, keep_features: bool) -> None:
        self._synchronizer = synchronizer
        self._job_manager = job_manager
        self._keep_features = keep_features
        self._maintenance_lock = threading.Lock()

    @handles(contract.Info)
    def get_model_info(self, request: contract.Info) -> contract.ModelInfo:
        snapshot = self._synchronizer.get_current_snapshot()
        running_jobs = self._job_manager.list_running_jobs()
        catalog_info: Any = {
            "items": snapshot.view.item_count,
            "classes": len(snapshot.registry.adapted_classes),
            "role": get_role(),
            "swap_progress": next(
                (job["progress"] for job in running_jobs if job["kind"] in SWAP_OPERATION_NAMES), None
            ),
        }
        for field, input_type in INPUT_TYPE_BY_INFO_FIELD.items():
            catalog_info[field] = can_embed_input(snapshot.model, input_type)
        catalog_info["learnt"] = get_learning_status(snapshot)
        catalog_info["refit_at_items"] = get_refit_item_count(snapshot)
        return snapshot.model.get_summary() | catalog_info

    @handles(contract.ModelFile)
    def get_model_file(self, request: contract.ModelFile) -> bytes:
        model = self._synchronizer.get_current_snapshot().model
        if not request.paths:
            model = model.replace_provenance(replace(model.provenance, files={}))
        return model.to_bytes()

    @handles(contract.ClassifierFile)
    def get_classifier_file(self, request: contract.ClassifierFile) -> bytes:
        return build_classifier_model(self._synchronizer.get_current_snapshot().registry).to_bytes()

    @handles(contract.SwapModel)
    def swap_model(self, request: contract.SwapModel) -> contract.SwapReport:
        model = request.load_model()
        with self.hold_maintenance_lock():
            return ModelSwapper(self._synchronizer, model, request, self._keep_features).swap_model()

    @handles(contract.RefitHash)
    def refit_hash(self, request: contract.RefitHash) -> contract.SwapReport:
        with self.hold_maintenance_lock():
            report_progress("Fitting the hash", 0)
            with self._synchronizer.begin_read() as (reader, snapshot):
                keys = snapshot.view.select_items(None)[0]
                rng = np.random.default_rng(request.seed)
                sampled_keys = rng.choice(keys, min(len(keys), REFIT_SAMPLE_SIZE), replace=False)
                features = reader.read_features(sampled_keys).matrix
            if not len(features):
                raise InvalidInput("There are no stored features to fit the hash to. Add items first.")
            adapted_classes = snapshot.registry.adapted_classes if snapshot.registry.fitted_names else None
            with closing(WorkerProcess()) as worker:
                model = worker.call(_refit_hash_in_worker, snapshot.model, features, request.seed, adapted_classes)
            options = contract.SwapModel(model, same_features=True, drop=request.drop)
            swapper = ModelSwapper(self._synchronizer, model, options, self._keep_features, has_same_embedding=True)
            return swapper.swap_model()

    @handles(contract.Compact)
    def compact_catalog(self, request: contract.Compact) -> contract.CompactResponse:
        with self.hold_maintenance_lock():
            report_progress("Merging the index", 0)
            self._synchronizer.merge_and_save_index(merge_all=True)
            report_progress("Compacting the database", 0)
            with self._synchronizer.begin_write() as (writer, snapshot):
                writer.delete_stale_data(request.erase_history)
            self._synchronizer.database.vacuum()
        return {"items": snapshot.view.item_count}

    def hold_maintenance_lock(self) -> AbstractContextManager[None]:
        message = "A model swap or a compaction is in progress. Wait for it to finish."
        return hold_lock(self._maintenance_lock, 0, Conflict, message)
