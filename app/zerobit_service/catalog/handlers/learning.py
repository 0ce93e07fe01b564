"""Handlers that fit the classifier, select items for review, and discover clusters that match no class.

The algorithms are imported on first use, because they load scipy.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

from zerobit.classifier.sample import POSITIVE
from zerobit.errors import InvalidInput
from zerobit.model import Model
from zerobit_service.catalog.idempotency import record_response
from zerobit_service.catalog.learning_scheduler import build_learning_status
from zerobit_service.catalog.lifecycle.automatic_refit import AutomaticRefitter
from zerobit_service.catalog.lifecycle.class_fits import select_valid_fits, split_classifier
from zerobit_service.catalog.queries.class_search import find_class_matches
from zerobit_service.catalog.queries.formatting import format_items
from zerobit_service.catalog.queries.sampling import RECENT_LABEL_COUNT, sample_items, sample_labeled_items
from zerobit_service.catalog.review_queue import ReviewQueue
from zerobit_service.catalog.synchronizer import IndexSynchronizer
from zerobit_service.contract import learning as contract
from zerobit_service.contract import limits
from zerobit_service.contract.request import handles
from zerobit_service.contract.values import NO_CLASS_NAME
from zerobit_service.errors import Conflict
from zerobit_service.runtime.jobs import JobManager, report_progress
from zerobit_service.runtime.locks import hold_lock
from zerobit_service.runtime.worker import WorkerProcess, send_progress
from zerobit_service.store.leases import create_lease_store
from zerobit_service.store.rows import ClassFit
from zerobit_service.store.writer import CatalogWriter


@dataclass(frozen=True)
class LearningExecutionConfig:
    """Concurrency limits of learning, review and discovery. The values are heuristics; not tuned."""

    # From this sample size, the computation would delay other requests enough to justify starting a worker process.
    min_rows_for_worker: int = 3_000
    max_concurrent_analyses: int = 2  # reviews and discoveries, each of which may start a process
    lock_timeout_seconds: float = 600  # how long a request waits for a learning run to finish


LEARNING_EXECUTION = LearningExecutionConfig()


class LearningHandlers:
    def __init__(self, synchronizer: IndexSynchronizer, job_manager: JobManager, is_concurrent: bool) -> None:
        self._synchronizer = synchronizer
        self._refitter = AutomaticRefitter(synchronizer, job_manager)
        self._is_concurrent = is_concurrent
        self._learning_lock = threading.Lock()
        self._lease_store = create_lease_store(synchronizer.database)
        self._analysis_semaphore = threading.Semaphore(LEARNING_EXECUTION.max_concurrent_analyses)

    def _hold_learning_lock(self, timeout_message: str) -> AbstractContextManager[None]:
        return hold_lock(self._learning_lock, LEARNING_EXECUTION.lock_timeout_seconds, Conflict, timeout_message)

    def _run_computation[Result](
        self, function: Callable[..., Result], *args: Any, row_count: int, has_progress: bool = False
    ) -> Result:
        """Return `function(*args)`, computed in a worker process if the sample's `row_count` is large.

        With `has_progress`, `function` also receives a `progress` callback.
        """
        if row_count < LEARNING_EXECUTION.min_rows_for_worker or not self._is_concurrent:
            return function(*args, progress=report_progress) if has_progress else function(*args)
        with closing(WorkerProcess(background=True)) as worker:
            task = partial(function, progress=send_progress) if has_progress else function
            return worker.call(task, *args, progress=report_progress)

    @handles(contract.Learn)
    def fit_catalog_classifier(self, request: contract.Learn) -> contract.LearningStatus:
        self._refitter.refit_if_due()
        return self.run_learning(record_response)

    def run_learning(
        self, on_commit: Callable[[CatalogWriter, contract.LearningStatus], object] | None = None
    ) -> contract.LearningStatus:
        """Fit outside any transaction, and store the fits of the classes that have not changed meanwhile."""
        from zerobit.classifier.fitting import fit_classifier

        with self._hold_learning_lock("The catalog is already learning. Wait for it to finish."):
            report_progress("Learning", 0)
            with self._synchronizer.begin_read() as (reader, initial_snapshot):
                sample = sample_items(reader, initial_snapshot).sample
                labeled, labeled_keys, *_ = sample_labeled_items(reader, initial_snapshot)
                label_order = reader.read_latest_label_order()
            model, initial_registry = initial_snapshot.model, initial_snapshot.registry
            classes = initial_registry.base_classes
            classifier = self._run_computation(
                fit_classifier, model, classes, sample, labeled, row_count=len(sample.labels), has_progress=True
            )
            fits = split_classifier(classifier, classes.names, label_order)
            report_progress("Predicting", 0)
            if self._is_concurrent:
                self._precompute_predictions(model, fits)
            with self._synchronizer.begin_write() as (writer, snapshot):
                if snapshot.model.digest != model.digest:
                    raise Conflict("The model was swapped during learning. Learn again.")
                valid_fits = select_valid_fits(fits, initial_registry, snapshot.registry)
                version = writer.replace_class_fits(valid_fits, initial_snapshot.catalog_version, labeled_keys)
                status = build_learning_status(
                    version, len(valid_fits.keys() - {NO_CLASS_NAME}), snapshot.view.item_count
                )
                if on_commit:
                    on_commit(writer, status)
                return status

    def _precompute_predictions(self, model: Model, fits: dict[str, ClassFit]) -> None:
        """Compute the items' predictions under `fits` now, so that no search waits after the commit."""
        with self._synchronizer.begin_read() as (reader, snapshot):
            if snapshot.model is model:
                snapshot.search_index.precompute_predictions(snapshot.registry.replace_fits(reader, fits).predictor)

    @handles(contract.DiscardLearning)
    def discard_learning(self, request: contract.DiscardLearning) -> contract.LearningStatus:
        with (
            self._hold_learning_lock("The catalog is learning. Cancel that job first."),
            self._synchronizer.begin_write() as (writer, snapshot),
        ):
            version = writer.replace_class_fits({}, writer.catalog_version)
            return record_response(writer, build_learning_status(version, 0, snapshot.view.item_count))

    @handles(contract.Review)
    def list_review_items(self, request: contract.Review) -> contract.ReviewResponse:
        from zerobit.classifier.review import select_review_rows

        class_name, item_filter, class_index = request.class_name, request.parsed_filter, None
        with self._analysis_semaphore:
            queue = ReviewQueue(self._lease_store, request)
            with self._synchronizer.begin_read() as (reader, snapshot):
                extra_keys = [*reader.list_recently_labeled_keys(RECENT_LABEL_COUNT), *queue.leased_versions]
                if class_name is not None:  # a sample of a large catalog may contain few items of this class
                    class_index = snapshot.registry.get_class_index(class_name)
                    match_count = 2 * limits.MAX_REVIEW_RESULTS
                    extra_keys += find_class_matches(
                        snapshot, class_name, None, match_count, None, item_filter
                    ).keys.tolist()
                catalog_sample = sample_items(reader, snapshot, item_filter, extra_keys, snapshot.audit.rows.keys)
            sample, sample_keys, *_ = catalog_sample
            select_rows = partial(select_review_rows, snapshot.model, snapshot.registry.adapted_classes, sample)
            keys = queue.select_keys(
                snapshot.view,
                sample_keys,
                lambda count: sample_keys[
                    self._run_computation(select_rows, count, class_index, row_count=len(sample_keys))
                ],
            )
        return {"items": format_items(snapshot.view.get_records(keys))}

    @handles(contract.LabelIssues)
    def list_label_issues(self, request: contract.LabelIssues) -> contract.LabelIssuesResponse:
        from zerobit.classifier.review import find_label_issues

        with self._analysis_semaphore:
            with self._synchronizer.begin_read() as (reader, snapshot):
                sample, labeled = sample_items(reader, snapshot).sample, sample_labeled_items(reader, snapshot)
            classes = snapshot.registry.base_classes
            issues = self._run_computation(
                find_label_issues,
                snapshot.model,
                classes,
                sample,
                labeled.sample,
                request.limit,
                row_count=len(sample.labels),
            )
        with self._synchronizer.begin_read() as (reader, _):
            texts = reader.read_texts([labeled.keys[issue.row] for issue in issues])
        names = dict(enumerate(classes.names))
        items: list[Any] = [
            {
                "id": labeled.ids[row],
                "class": names.get(label),
                "suggested": names.get(suggested),
                "score": round(score, 4),
                **({"text": texts[key]} if (key := labeled.keys[row]) in texts else {}),
            }
            for row, label, suggested, score in issues
        ]
        if (label_matrix := labeled.sample.label_matrix) is not None:
            for item, issue in zip(items, issues, strict=True):
                item["classes"] = list(compress(classes.names, label_matrix[issue.row] == POSITIVE))
        return {"items": items}

    @handles(contract.Discover)
    def list_uncovered_clusters(self, request: contract.Discover) -> contract.DiscoverResponse:
        from zerobit.classifier.discovery import discover_clusters, select_reference_classes

        if self._synchronizer.get_current_snapshot().model.multi_label:
            raise InvalidInput(
                "Discovery assumes one class for each item, and this catalog is multi-label. "
                'List the items that no class covers with the filter {"$label": null}.'
            )
        with self._analysis_semaphore:
            with self._synchronizer.begin_read() as (reader, snapshot):
                catalog_sample = sample_items(reader, snapshot, request.parsed_filter)
            registry = snapshot.registry
            classes = select_reference_classes(snapshot.model, registry.base_classes, registry.adapted_classes)
            clusters = self._run_computation(
                discover_clusters,
                snapshot.model,
                classes,
                catalog_sample.sample,
                request.limit,
                row_count=len(catalog_sample.keys),
            )
        return {
            "groups": [
                {
                    "size": round(len(cluster.rows) * catalog_sample.items_per_row),
                    "ids": [catalog_sample.ids[row] for row in cluster.rows[: limits.MAX_IDS_PER_GROUP]],
                    "nearest": [
                        {"class": classes.names[class_index], "similarity": round(similarity, 4)}
                        for class_index, similarity in cluster.nearest
                    ],
                    "attributes": cluster.attributes,
                }
                for cluster in clusters
            ]
        }
