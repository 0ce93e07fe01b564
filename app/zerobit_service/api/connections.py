"""Adds the connection timeouts that uvicorn lacks: for request headers, for response writes and for shutdown."""

import asyncio
import math
from dataclasses import dataclass

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from zerobit_service.api.dispatcher import CANCELLATION_SCOPE_KEY


@dataclass(frozen=True)
class ConnectionTimeoutConfig:
    """When to abort a connection. Heuristics; not tuned. docs/operations.md lists them."""

    first_request_seconds: float = 15  # for a new connection to send its request headers
    response_write_seconds: float = 20  # for a client to read any of the buffered response
    keep_alive_margin_seconds: float = 5  # added to uvicorn's keep-alive timeout, which normally expires first
    shutdown_grace_seconds: float = 17  # for requests to finish at shutdown, after which the catalog cancels them
    check_interval_seconds: float = 1  # the resolution of these timeouts


CONNECTION_TIMEOUTS = ConnectionTimeoutConfig()


class TimeoutHttpProtocol(HttpToolsProtocol):
    """Polls its connection, and aborts it if it has made no progress within the applicable timeout."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_progress: tuple[int, int] | None = None  # (identity of the request cycle, unsent bytes)
        self._last_active_time = self.loop.time()
        self._shutdown_deadline = math.inf
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self._shutdown_deadline = (
            self.loop.time() + CONNECTION_TIMEOUTS.shutdown_grace_seconds + CONNECTION_TIMEOUTS.check_interval_seconds
        )

    def _schedule_check(self) -> None:
        self._check_timer = self.loop.call_later(CONNECTION_TIMEOUTS.check_interval_seconds, self._check_timeouts)

    def _check_timeouts(self) -> None:
        now = self.loop.time()
        cycle = self.cycle  # uvicorn's current request and response; None before the first request
        unsent_bytes = self.transport.get_write_buffer_size()
        progress = id(cycle), unsent_bytes
        is_processing = cycle is not None and not cycle.response_complete and not unsent_bytes
        if is_processing or (cycle is not None and progress != self._last_progress):
            self._last_active_time = now
            self._last_progress = progress

        if unsent_bytes:
            timeout = CONNECTION_TIMEOUTS.response_write_seconds
        elif cycle:
            timeout = self.timeout_keep_alive + CONNECTION_TIMEOUTS.keep_alive_margin_seconds
        else:
            timeout = CONNECTION_TIMEOUTS.first_request_seconds
        # Work that still runs after the shutdown deadline could not be cancelled, so its client needs the response.
        is_committing = is_processing and CANCELLATION_SCOPE_KEY in cycle.scope
        if now - self._last_active_time > timeout or (now > self._shutdown_deadline and not is_committing):
            self.transport.abort()
        else:
            self._schedule_check()
