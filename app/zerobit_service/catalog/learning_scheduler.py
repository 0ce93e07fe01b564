"""Decides when the classifier is out of date, and fits it again in the background."""

import logging
import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from zerobit.errors import ZerobitError
from zerobit_service.catalog.synchronizer import CatalogSnapshot, IndexSynchronizer
from zerobit_service.contract.learning import LearningStatus
from zerobit_service.runtime.jobs import JobManager
from zerobit_service.runtime.periodic import LEARNING_EXECUTOR
from zerobit_service.store.rows import CatalogVersion

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LearningScheduleConfig:
    """When background learning starts. The values are heuristics; not tuned."""

    min_changed_fraction: float = 0.01  # learning is due once more than this fraction of the items has changed
    debounce_seconds: float = 5.0  # a run that is due starts after this time without a write
    max_delay_seconds: float = 120.0  # or after this time if writes continue; also the retry delay after a failure
    cooldown_factor: float = 5  # the minimum pause after a run, as a multiple of the run's duration
    # Bounds of the poll interval, as fractions of `debounce_seconds`. The jitter keeps replicas from starting together.
    poll_interval_range: tuple[float, float] = (0.05, 0.15)


LEARNING_SCHEDULE = LearningScheduleConfig()


def get_learning_status(snapshot: CatalogSnapshot) -> LearningStatus:
    adapted_class_count = len(snapshot.registry.fitted_names)
    return build_learning_status(snapshot.catalog_version, adapted_class_count, snapshot.view.item_count)


def build_learning_status(version: CatalogVersion, adapted_class_count: int, item_count: int) -> LearningStatus:
    return {
        "version": version.learning_version,
        "classes": adapted_class_count,
        "up_to_date": version.unlearned_change_count <= LEARNING_SCHEDULE.min_changed_fraction * item_count,
    }


class LearningScheduler:
    """Calls `run_learning` on a background thread when learning is due and no job is running, debouncing writes."""

    def __init__(
        self, synchronizer: IndexSynchronizer, job_manager: JobManager, run_learning: Callable[[], object]
    ) -> None:
        self._synchronizer = synchronizer
        self._job_manager = job_manager
        self._run_learning = run_learning
        self._task = LEARNING_EXECUTOR.start_task(self._poll_for_changes())

    def _poll_for_changes(self) -> Iterator[float]:
        config = LEARNING_SCHEDULE
        last_version_number = -1
        last_write_time = cooldown_end_time = 0.0
        due_since_time = math.inf
        while True:
            yield random.uniform(*config.poll_interval_range) * config.debounce_seconds
            snapshot = self._synchronizer.snapshot
            now = time.monotonic()
            if snapshot.catalog_version.number != last_version_number:
                last_version_number = snapshot.catalog_version.number
                last_write_time = now
            is_due = snapshot.view.item_count > 0 and not get_learning_status(snapshot)["up_to_date"]
            due_since_time = min(due_since_time, now) if is_due else math.inf
            has_recent_write = now - last_write_time < config.debounce_seconds
            is_overdue = now - due_since_time >= config.max_delay_seconds
            if not is_due or now < cooldown_end_time or (has_recent_write and not is_overdue):
                continue
            try:
                if self._job_manager.is_idle():
                    self._run_learning()
                    due_since_time = math.inf
                    cooldown_end_time = time.monotonic() + config.cooldown_factor * (time.monotonic() - now)
            except Exception as error:
                cooldown_end_time = time.monotonic() + config.max_delay_seconds
                if not self._synchronizer.shutdown_token.reason:
                    logger.warning("Learning will be retried: %s", error, exc_info=not isinstance(error, ZerobitError))

    def close(self) -> None:
        self._task.close()
