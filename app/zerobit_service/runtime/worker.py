"""A subprocess for work that must not run in the server process: torch, and calls that hold the GIL for long.

multiprocessing is unsuitable: spawning re-executes the user's `__main__`, and forking deadlocks Faiss's OpenMP runtime.
loky 3.7 avoids both, but its workers, idle or busy, keep running after the parent receives SIGKILL, and it has no
channel for progress messages.

The parent pickles `(function, args)` to the worker's stdin. The worker pickles `(message_type, payload)` pairs to its
stdout: any number of "progress" messages, then one "result" or "error".
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, Literal

from zerobit.common.devices import DEVICE_ENV_VAR, get_device_setting
from zerobit.errors import ZerobitError
from zerobit_service.errors import Unavailable
from zerobit_service.runtime.cancellation import interrupt_on_cancel
from zerobit_service.runtime.gc_control import raise_gc_threshold
from zerobit_service.runtime.locks import hold_lock

WORKER_LOCK_TIMEOUT_SECONDS = 3_600  # how long a call waits for earlier calls; not tuned
BACKGROUND_NICENESS = 10  # the default increment of nice(1)
BACKGROUND_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

_response_pipe: IO[bytes] | None = None  # set only in the worker


class WorkerProcess:
    """Runs calls one at a time in a subprocess, which starts on first use and restarts after it has exited.

    A `background` worker has a low scheduling priority, and uses one OpenMP and BLAS thread. The subprocess inherits
    the device setting that is current when this object is constructed.
    """

    def __init__(self, background: bool = False) -> None:
        self._is_background = background
        self._device = get_device_setting()
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def call[Result](
        self, function: Callable[..., Result], *args: Any, progress: Callable[..., None] | None = None
    ) -> Result:
        """Return `function(*args)`, computed in the worker. Cancelling an active token kills the worker.

        `progress` receives the values that `function` passes to `send_progress`.
        """
        request = pickle.dumps((function, args), pickle.HIGHEST_PROTOCOL)
        with hold_lock(
            self._lock, WORKER_LOCK_TIMEOUT_SECONDS, Unavailable, "The worker process is busy. Retry shortly."
        ):
            process: Any = self._ensure_process()
            try:
                with interrupt_on_cancel(process.kill):
                    process.stdin.write(request)
                    process.stdin.flush()
                    message_type, payload = pickle.load(process.stdout)
                    while message_type == "progress":
                        if progress:
                            progress(*payload)
                        message_type, payload = pickle.load(process.stdout)
            except BaseException as error:
                self.close()
                if isinstance(error, BrokenPipeError | EOFError | pickle.UnpicklingError):
                    raise Unavailable("The worker process ended early. It may have run out of memory.") from error
                raise
        if message_type == "error":
            raise payload
        return payload

    def _ensure_process(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            script = f"from {__name__} import run_worker_loop; run_worker_loop({self._is_background})"
            environment = {
                **os.environ,
                **(BACKGROUND_ENVIRONMENT if self._is_background else {}),
                DEVICE_ENV_VAR: self._device or "",
                "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            }
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
            )
        return self._process

    def close(self) -> None:
        """Kill the worker, which aborts a running call."""
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError), process:  # Popen.__exit__ closes the pipes and waits for the exit
                pass


def send_progress(*values: Any) -> None:
    """In the worker, send `values` to the `progress` callback of the current call."""
    _send_message("progress", values)


def _send_message(message_type: Literal["progress", "result", "error"], payload: Any) -> None:
    assert _response_pipe is not None
    _response_pipe.write(pickle.dumps((message_type, payload), pickle.HIGHEST_PROTOCOL))
    _response_pipe.flush()


def run_worker_loop(is_background: bool) -> None:
    """The worker's entry point. It ignores SIGINT, which the parent handles."""
    global _response_pipe
    raise_gc_threshold()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if is_background and hasattr(os, "nice"):
        os.nice(BACKGROUND_NICENESS)
    _response_pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect stdout to stderr, so that a library's output cannot corrupt the messages
    pending_calls = queue.SimpleQueue[Any]()

    def read_calls() -> None:
        """Exit at the end of stdin, even during a call, so that the worker does not outlive a killed parent."""
        try:
            while True:
                pending_calls.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    threading.Thread(target=read_calls, daemon=True).start()
    while True:
        function, args = pending_calls.get()
        try:
            _send_message("result", function(*args))
        except (ZerobitError, OSError) as error:
            _send_message("error", error)
        except Exception:
            _send_message("error", RuntimeError(traceback.format_exc()))
