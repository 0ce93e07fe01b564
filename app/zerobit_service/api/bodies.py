"""Receives request bodies, and enforces their size limits and timeouts."""

import asyncio
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from fastapi import Request
from starlette.types import Message

from zerobit.errors import InvalidInput
from zerobit_service.api.admission import MAX_SMALL_BODY_BYTES, AdmissionLimiter
from zerobit_service.contract import limits
from zerobit_service.errors import TooLarge


@dataclass(frozen=True)
class BodyReadConfig:
    """When to reject a stalled or slow upload. Heuristics; not tuned. docs/operations.md lists them."""

    timeout_seconds: float = 20  # the longest interval without a body byte
    min_bytes_per_second: int = 10_000  # the minimum average rate, after a grace period of `timeout_seconds`


BODY_READ = BodyReadConfig()


class _BodyReceiver:
    """Receives one body. A Content-Length above `max_bytes` raises TooLarge before any chunk is read."""

    def __init__(self, request: Request, max_bytes: int) -> None:
        self.has_more = True
        self.received_bytes = 0
        self._receive = request.receive
        self._max_bytes = max_bytes
        self._start_time = time.monotonic()
        self._check_size(int(request.headers.get("content-length", 0)))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_bytes:
            raise TooLarge(f"The body is larger than the limit of {self._max_bytes >> 20} MiB. Split the request.")

    async def _receive_message(self) -> Message:
        return await self._receive()  # ASGI allows any awaitable, and a task needs a coroutine

    async def receive_chunk(self) -> bytes:
        # A small body usually arrives with its headers. The task is then done at once, which saves the cost of a timer.
        task = asyncio.Task(self._receive_message(), loop=asyncio.get_running_loop(), eager_start=True)
        if not task.done():
            time_at_min_rate = self._start_time + self.received_bytes / BODY_READ.min_bytes_per_second
            with suppress(TimeoutError):
                await asyncio.wait_for(task, BODY_READ.timeout_seconds + min(time_at_min_rate - time.monotonic(), 0))
        if task.cancelled() or (message := task.result())["type"] != "http.request":
            raise InvalidInput("The request body is incomplete: the client disconnected, or sent it too slowly.")
        chunk = message.get("body", b"")
        self.has_more = message.get("more_body", False)
        self.received_bytes += len(chunk)
        self._check_size(self.received_bytes)
        return chunk


async def read_body(request: Request, limiter: AdmissionLimiter, exit_stack: ExitStack) -> bytes:
    """Read the body into memory. Its bytes count against `limiter` until `exit_stack` closes.

    Small bodies have a separate budget, which large ones cannot exhaust.
    """
    receiver = _BodyReceiver(request, limits.MAX_BODY_BYTES)
    chunks = []
    reserved_bytes = {"bytes": 0, "small bodies": 0}
    exit_stack.callback(limiter.release, reserved_bytes)
    while receiver.has_more:
        chunks.append(chunk := await receiver.receive_chunk())
        resource = "bytes" if receiver.received_bytes > MAX_SMALL_BODY_BYTES else "small bodies"
        limiter.acquire({resource: len(chunk)})
        reserved_bytes[resource] += len(chunk)
    return b"".join(chunks)


async def save_body(request: Request, path: Path, max_bytes: int) -> None:
    """Stream the body to the file `path`."""
    receiver = _BodyReceiver(request, max_bytes)
    with path.open("wb") as file:
        while receiver.has_more:
            await asyncio.to_thread(file.write, await receiver.receive_chunk())
