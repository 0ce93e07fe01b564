"""The worker processes that run backbones, and the order in which they serve the calls of several catalogs."""

import math
import threading
import time
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, replace
from itertools import islice

from zerobit.encoders import Encoder, EncoderInput, EncoderOutput
from zerobit.encoders.text.encoder import TextEncoder
from zerobit.encoders.text.torch_network import TunedWeightsNotLoaded
from zerobit.errors import InvalidInput
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.runtime.worker import WorkerProcess


@dataclass(frozen=True)
class EncoderBatchingConfig:
    """How inputs are batched for the backbone. The values are heuristics that bound latency; not tuned."""

    text_batch_size: int = 256  # texts per encoder call, so that a query does not wait for a whole bulk request
    contended_text_batch_size: int = 32  # the same, after a catalog has had to wait for another
    contention_seconds: float = 60  # how long the smaller size then applies
    image_batch_size: int = 16
    max_coalesced_inputs: int = 32  # the size limit of a batch that combines concurrent requests
    cancellation_poll_seconds: float = 0.25  # how often a queued call checks for cancellation


ENCODER_BATCHING = EncoderBatchingConfig()
MAX_SHARED_WORKERS = 4  # bounds memory; docs/workspaces.md states it


@dataclass(eq=False)
class EncoderClient:
    """A catalog, as the unit of fair scheduling."""

    last_served_time: float = -math.inf


@dataclass(eq=False)
class _EncoderCall:
    client: EncoderClient
    encoder: Encoder
    inputs: list[EncoderInput]
    outputs: list[EncoderOutput] | None = None  # set by the thread that encodes a coalesced batch


class EncoderWorker:
    """One worker process and its queue. The next call is the oldest of the least recently served client."""

    def __init__(self, is_shared: bool) -> None:
        self.last_encoder: Encoder | None = None
        self.last_selected_time = -math.inf
        self._is_shared = is_shared
        self._process = WorkerProcess()
        self._condition = threading.Condition()  # guards the attributes below
        self._pending_calls: list[_EncoderCall] = []
        self._running_call: _EncoderCall | None = None
        self._contention_end_time = -math.inf

    def get_batch_size(self, input_type: str) -> int:
        config = ENCODER_BATCHING
        if input_type == "image":
            return config.image_batch_size
        is_contended = time.monotonic() < self._contention_end_time
        return config.contended_text_batch_size if is_contended else config.text_batch_size

    def embed_batch(self, client: EncoderClient, encoder: Encoder, inputs: list[EncoderInput]) -> list[EncoderOutput]:
        """Embed `inputs` in the worker process, coalescing them with concurrent calls.

        The thread that acquires the worker encodes the queued calls together with its own, because a text in a batch
        costs about a quarter as much as a text alone.
        """
        call = _EncoderCall(client, encoder, inputs)
        with self._condition:
            self._wait_until_scheduled(call)
            if call.outputs is not None:
                return call.outputs
            self._running_call = call
            client.last_served_time = time.monotonic()
            coalesced_calls = self._coalesce_calls(call)
        try:
            if len(coalesced_calls) > 1:
                # If an input is invalid, each call is retried separately, so that only the invalid call fails.
                with suppress(InvalidInput):
                    all_inputs = [encoder_input for member in coalesced_calls for encoder_input in member.inputs]
                    outputs = iter(self._call_process(encoder, all_inputs))
                    for member in coalesced_calls:
                        member.outputs = list(islice(outputs, len(member.inputs)))
            return self._call_process(encoder, inputs) if call.outputs is None else call.outputs
        finally:
            with self._condition:
                self._running_call = None
                self._condition.notify_all()

    def _wait_until_scheduled(self, call: _EncoderCall) -> None:
        """Queue `call` until it is next, or another thread has encoded it. The caller must hold `_condition`."""
        if self._running_call and self._running_call.client is not call.client:
            self._contention_end_time = time.monotonic() + ENCODER_BATCHING.contention_seconds
        self._pending_calls.append(call)
        try:
            while call.outputs is None and (self._running_call or call is not self._select_next_call()):
                self._condition.wait(ENCODER_BATCHING.cancellation_poll_seconds)
                raise_if_cancelled()
        except BaseException:
            self._condition.notify_all()  # `call` may have been the next one
            raise
        finally:
            self._pending_calls.remove(call)

    def _select_next_call(self) -> _EncoderCall:
        unanswered_calls = (call for call in self._pending_calls if call.outputs is None)
        return min(unanswered_calls, key=lambda call: call.client.last_served_time)

    def _coalesce_calls(self, first_call: _EncoderCall) -> list[_EncoderCall]:
        """Return `first_call` and the queued calls that fit into its batch. The caller must hold `_condition`."""
        calls = [first_call]
        capacity = ENCODER_BATCHING.max_coalesced_inputs - len(first_call.inputs)
        for call in self._pending_calls:
            if call.outputs is None and call.encoder == first_call.encoder and len(call.inputs) <= capacity:
                calls.append(call)
                capacity -= len(call.inputs)
        return calls

    def _call_process(self, encoder: Encoder, inputs: list[EncoderInput]) -> list[EncoderOutput]:
        """Cancellation kills the process, and other catalogs would wait for its restart. So a shared one finishes."""
        if self._is_shared:
            return Context().run(self._send_inputs, encoder, inputs)
        return self._send_inputs(encoder, inputs)

    def _send_inputs(self, encoder: Encoder, inputs: list[EncoderInput]) -> list[EncoderOutput]:
        """Send a fine-tuned backbone's weights only if the worker lacks them."""
        if isinstance(encoder, TextEncoder) and encoder.tuned_weights is not None:
            with suppress(TunedWeightsNotLoaded):
                return self._process.call(replace(encoder, tuned_weights=None).embed, inputs)
        return self._process.call(encoder.embed, inputs)

    def close(self) -> None:
        self._process.close()


class EncoderPool:
    """One worker, or if `is_shared`, one for each backbone up to MAX_SHARED_WORKERS. Each starts on first use."""

    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
        self._workers = [EncoderWorker(is_shared) for _ in range(MAX_SHARED_WORKERS if is_shared else 1)]
        self._lock = threading.Lock()

    def select_worker(self, encoder: Encoder) -> EncoderWorker:
        """Return the worker that last ran `encoder`, or else the least recently used one."""
        with self._lock:
            worker = min(self._workers, key=lambda worker: (worker.last_encoder != encoder, worker.last_selected_time))
            worker.last_encoder, worker.last_selected_time = encoder, time.monotonic()
            return worker

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
