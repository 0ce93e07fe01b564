"""The thread pool that runs GIL-free kernels in parallel."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

CPU_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

_executor = ThreadPoolExecutor(CPU_COUNT, "zerobit-search")


def run_in_threads(
    function: Callable[..., np.ndarray], tasks: Sequence[tuple[Any, ...]], thread_count: int
) -> list[np.ndarray]:
    """Return `[function(*arguments) for arguments in tasks]`, computed on up to `thread_count` threads.

    The threads consume a shared queue. The calling thread is one of them, and cancels the workers that have not
    started, so it never blocks on a pool that is busy with another request.
    """
    task_queue = iter(list(enumerate(tasks)))
    results = {}

    def drain_queue() -> None:
        for task_index, arguments in task_queue:
            results[task_index] = function(*arguments)

    futures = [_executor.submit(drain_queue) for _ in range(thread_count - 1)]
    drain_queue()
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[task_index] for task_index in range(len(tasks))]
