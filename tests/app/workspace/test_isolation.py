"""A busy catalog leaves request slots, database connections and the encoder available to the others."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from types import SimpleNamespace

import httpx
import numpy as np
import pytest

from tests.support.processes import wait_until
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput
from zerobit.encoders import EncoderOutput
from zerobit.encoders.protocol import make_input_error
from zerobit_service import Workspace
from zerobit_service.catalog import encoder_pool, encoder_service
from zerobit_service.catalog.handlers.maintenance import MaintenanceHandlers
from zerobit_service.errors import Cancelled
from zerobit_service.runtime.cancellation import CancellationToken, raise_if_cancelled
from zerobit_service.runtime.periodic import PeriodicExecutor
from zerobit_service.store.postgres import POSTGRES_POOL
from zerobit_service.workspace.facade import get_manager

MODEL = SimpleNamespace(source={}, dims=1)


def test_one_catalog_gets_half_of_the_write_slots(sqlite_workspace, model, monkeypatch):
    release_event = threading.Event()
    blocked_calls = []
    monkeypatch.setattr(
        MaintenanceHandlers,
        "hold_maintenance_lock",
        lambda _: nullcontext((blocked_calls.append(1), release_event.wait(60))),
    )
    for name in ("busy", "other"):
        sqlite_workspace.create_catalog(name, file=model)
    with serve_in_thread(sqlite_workspace, max_requests=4) as url, ThreadPoolExecutor(1) as pool:
        future = pool.submit(httpx.post, f"{url}/v1/catalogs/busy/compact", timeout=60)
        wait_until(lambda: blocked_calls)
        statuses = [httpx.delete(f"{url}/v1/catalogs/{name}/classes/class00").status_code for name in ("busy", "other")]
        release_event.set()
        assert (statuses, future.result().status_code) == ([503, 200], 200)


def test_catalog_that_holds_its_write_lock_and_connections_does_not_block_another(postgres, model, data):
    with Workspace.open(database_url=postgres.create_database()) as workspace, ExitStack() as transactions:
        for name in ("busy", "other"):
            workspace.create_catalog(name, file=model)
        database = get_manager(workspace).get_loaded_engine("busy")._synchronizer.database
        transactions.enter_context(database.begin_write())
        for _ in range(POSTGRES_POOL.max_connections_per_catalog - 1):
            transactions.enter_context(database.begin_read())
        assert not database._connection_semaphore.acquire(blocking=False)
        assert workspace.open_catalog("other").upsert(["a"], data.features[:1]) == {"upserted": 1}


def use_fake_encoder(monkeypatch, item_type, embed):
    encoder = SimpleNamespace(item_type=item_type, is_pretrained=True, embed=embed)
    monkeypatch.setattr(encoder_service, "create_encoder", lambda source: encoder)
    monkeypatch.setattr(encoder_pool.WorkerProcess, "call", lambda self, function, inputs: function(inputs))
    return encoder


def test_encoder_serves_a_query_before_another_catalogs_queue_and_survives_cancellation(monkeypatch):
    batches = []
    release_event = threading.Event()

    def embed(inputs):
        release_event.wait(60)
        raise_if_cancelled()  # the real process would have been killed
        batches.append((inputs[0].content, len(inputs)))
        return [EncoderOutput(np.zeros(1))] * len(inputs)

    pool = encoder_pool.EncoderPool(is_shared=True)
    worker = pool.select_worker(use_fake_encoder(monkeypatch, "text", embed))
    busy_service, other_service = encoder_service.EncoderService(pool), encoder_service.EncoderService(pool)
    token = CancellationToken()

    def embed_until_cancelled():
        with token.activate():
            busy_service.embed_inputs(MODEL, "text", ["cancelled"] * 300)

    with ThreadPoolExecutor(4) as threads:
        cancelled = threads.submit(embed_until_cancelled)
        wait_until(lambda: worker._running_call)
        threads.submit(busy_service.embed_inputs, MODEL, "text", ["bulk"] * 300)
        wait_until(lambda: len(worker._pending_calls) == 1)
        threads.submit(other_service.embed_inputs, MODEL, "text", ["query"])
        wait_until(lambda: len(worker._pending_calls) == 2)
        token.cancel(Cancelled("The client disconnected."))
        release_event.set()
    assert isinstance(cancelled.exception(), Cancelled)
    assert batches == [("cancelled", 256), ("query", 1), ("bulk", 256), ("bulk", 32), ("bulk", 12)]


@pytest.mark.parametrize("invalid_index", [3, 20, 32])
def test_invalid_image_is_reported_by_its_index_in_the_request(monkeypatch, invalid_index):
    def embed(inputs):
        contents = [encoder_input.content for encoder_input in inputs]
        if b"invalid" in contents:
            raise make_input_error(inputs, contents.index(b"invalid"), "it is damaged")
        return [EncoderOutput(np.zeros(1))] * len(inputs)

    use_fake_encoder(monkeypatch, "image", embed)
    images = [b"invalid" if index == invalid_index else b"valid" for index in range(33)]
    with pytest.raises(InvalidInput, match=rf"^Image {invalid_index} \(counting from 0\) cannot be used"):
        encoder_service.EncoderService().embed_inputs(MODEL, "image", images)


def test_blocked_background_loop_does_not_delay_the_others_which_share_threads():
    release_event = threading.Event()
    step_counts = [0] * 50

    def block_once():
        yield release_event.wait(60)

    def count_steps(index):
        while True:
            step_counts[index] += 1
            yield 0.01

    executor = PeriodicExecutor("test-periodic", max_threads=3)
    tasks = [executor.start_task(steps) for steps in (block_once(), *map(count_steps, range(50)))]
    wait_until(lambda: min(step_counts) >= 3, 30)
    assert sum(thread.name == "test-periodic" for thread in threading.enumerate()) <= 3
    release_event.set()
    for task in tasks:
        task.close()
    assert [task.run_step() for task in tasks] == [None] * 51
