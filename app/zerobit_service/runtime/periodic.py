"""Runs the background loops of all catalogs in a process on shared threads.

A loop is a generator that yields the seconds to pause before its next step. A paused loop occupies no thread.
"""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Iterator
from contextvars import Context

MAX_IDLE_THREADS = 2  # one waits for the next step, and one replaces it without starting a thread

logger = logging.getLogger(__name__)


class PeriodicTask:
    """A started loop. Its steps run one at a time in one `Context`, though not always on the same thread."""

    def __init__(self, steps: Iterator[float]) -> None:
        self._steps = steps
        self._context = Context()
        self._lock = threading.Lock()

    def run_step(self) -> float | None:
        """Return the pause before the next step, or None if the loop has ended."""
        with self._lock:
            try:
                return self._context.run(next, self._steps, None)
            except Exception:
                logger.exception("A background loop failed")
                return None

    def close(self) -> None:
        """End the loop, after its running step if there is one."""
        with self._lock:
            if close_steps := getattr(self._steps, "close", None):
                self._context.run(close_steps)
            self._steps = iter(())


class PeriodicExecutor:
    """Starts a thread whenever all are busy, so a slow step delays other loops only at `max_threads`."""

    def __init__(self, thread_name: str, max_threads: int) -> None:
        self._thread_name = thread_name
        self._max_threads = max_threads
        self._condition = threading.Condition()  # guards the attributes below
        self._queue: list[tuple[float, int, PeriodicTask]] = []  # a heap by due time
        self._sequence_numbers = itertools.count()
        self._thread_count = 0
        self._idle_thread_count = 0

    def start_task(self, steps: Iterator[float]) -> PeriodicTask:
        task = PeriodicTask(steps)
        with self._condition:
            self._enqueue_task(task, 0)
            self._ensure_idle_thread()
        return task

    def _enqueue_task(self, task: PeriodicTask, delay_seconds: float) -> None:
        heapq.heappush(self._queue, (time.monotonic() + delay_seconds, next(self._sequence_numbers), task))
        if self._queue[0][2] is task:
            self._condition.notify_all()

    def _ensure_idle_thread(self) -> None:
        if not self._idle_thread_count and self._thread_count < self._max_threads:
            threading.Thread(target=self._run_due_steps, name=self._thread_name, daemon=True).start()
            self._thread_count += 1
            self._idle_thread_count += 1

    def _run_due_steps(self) -> None:
        while True:
            with self._condition:
                while not self._queue or self._queue[0][0] > time.monotonic():
                    self._condition.wait(self._queue[0][0] - time.monotonic() if self._queue else None)
                _, _, task = heapq.heappop(self._queue)
                self._idle_thread_count -= 1
                self._ensure_idle_thread()
            delay_seconds = task.run_step()
            with self._condition:
                if delay_seconds is not None:
                    self._enqueue_task(task, delay_seconds)
                if self._idle_thread_count >= MAX_IDLE_THREADS:
                    self._thread_count -= 1
                    return
                self._idle_thread_count += 1


# A step is short unless it merges segments or waits for a database, so this bound is rarely reached.
MAINTENANCE_EXECUTOR = PeriodicExecutor("zerobit-maintenance", max_threads=32)
# A step may start a worker process, so this bounds the memory and CPU that background learning takes.
LEARNING_EXECUTOR = PeriodicExecutor("zerobit-learner", max_threads=2)
