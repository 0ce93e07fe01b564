"""Tests that `EncoderService` coalesces concurrent calls into one batch."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from zerobit import InvalidInput
from zerobit.encoders import EncoderOutput
from zerobit_service.catalog import encoder_pool, encoder_service


@pytest.mark.parametrize("has_invalid_input", [False, True])
def test_pending_calls_share_a_batch_and_only_the_invalid_call_fails(monkeypatch, has_invalid_input):
    batch_sizes = []
    release_event = threading.Event()

    def embed(inputs):
        batch_sizes.append(len(inputs))
        release_event.wait(10)
        if any(encoder_input.content == "bad" for encoder_input in inputs):
            raise InvalidInput("bad")
        return [EncoderOutput(np.array([float(encoder_input.content)])) for encoder_input in inputs]

    encoder = SimpleNamespace(item_type="text", is_pretrained=True, embed=embed)
    monkeypatch.setattr(encoder_service, "create_encoder", lambda source: encoder)
    monkeypatch.setattr(encoder_pool.WorkerProcess, "call", lambda self, function, inputs: function(inputs))
    service = encoder_service.EncoderService()
    model = SimpleNamespace(source={}, dims=1)
    texts = [*map(str, range(7)), "bad" if has_invalid_input else "7"]
    with ThreadPoolExecutor(8) as pool:
        futures = [pool.submit(service.embed_inputs, model, "text", [text]) for text in texts]
        while len(service._pool.select_worker(encoder)._pending_calls) < 7:
            time.sleep(0.01)
        release_event.set()
    assert [future.result()[0].item() for future in futures[:7]] == list(range(7))
    assert isinstance(futures[7].exception(), InvalidInput) == has_invalid_input
    assert has_invalid_input or (len(batch_sizes) <= 2 and sum(batch_sizes) == 8)
