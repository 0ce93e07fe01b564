"""Stalled and disconnected clients, job cancellation, and the shutdown deadline."""

import os
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import httpx
import numpy as np
import pytest

from tests.support import processes
from tests.support.processes import ServerProcess, run_cli, wait_until
from tests.support.synthetic import JPEG_BYTES
from tests.support.thread_server import serve_in_thread
from zerobit_service import Catalog, Client
from zerobit_service.api import bodies, connections
from zerobit_service.catalog.lifecycle import swap
from zerobit_service.contract import limits
from zerobit_service.errors import Cancelled, Unavailable
from zerobit_service.index.hamming import duplicates
from zerobit_service.runtime.cancellation import raise_if_cancelled
from zerobit_service.runtime.jobs import report_progress


def open_connection(url, request_line=None, content_length=0, body=b""):
    """Return a socket with a small receive buffer, after sending a possibly incomplete request."""
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4_096)
    connection.settimeout(20)
    connection.connect(("127.0.0.1", httpx.URL(url).port))
    if request_line:
        headers = f"{request_line} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
        connection.sendall(headers.encode() + body)
    return connection


def is_closed(connection):
    """Read until the server closes the connection. Raises TimeoutError if it stays open."""
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def set_connection_timeouts(monkeypatch, **timeouts):
    monkeypatch.setattr(connections, "CONNECTION_TIMEOUTS", replace(connections.CONNECTION_TIMEOUTS, **timeouts))


def make_endless_job(started):
    def run_until_cancelled(*args):
        started.set()
        while True:
            report_progress("Working", 0.5)
            time.sleep(0.01)

    return run_until_cancelled


def test_stalled_uploads_do_not_consume_request_slots(local, data):
    with (
        serve_in_thread(local, max_requests=4) as url,
        ExitStack() as stalled_uploads,
        Client(url, retries=0) as client,
    ):
        for _ in range(12):
            stalled_uploads.enter_context(open_connection(url, "POST /v1/items", limits.MAX_BODY_BYTES, b"{"))
        assert client.search(item=None, features=data.features[0]) == {"hits": []}
        assert client.upsert(list(map(str, range(600))), data.features) == {"upserted": 600}


def test_idle_connections_and_slow_bodies_time_out(local, monkeypatch):
    set_connection_timeouts(monkeypatch, first_request_seconds=0.2, check_interval_seconds=0.2)
    monkeypatch.setattr(bodies, "BODY_READ", replace(bodies.BODY_READ, timeout_seconds=0.2))
    with (
        serve_in_thread(local) as url,
        open_connection(url) as idle_connection,
        open_connection(url) as partial_connection,
        open_connection(url, "POST /v1/items", 500) as slow_connection,
    ):
        partial_connection.sendall(b"GET /healthz HT")
        with suppress(ConnectionError):
            for _ in range(10):  # each gap is below the timeout, but the rate is below the minimum
                slow_connection.sendall(b" ")
                time.sleep(0.1)
        slow_connection.settimeout(0.05)
        assert slow_connection.recv(100).startswith(b"HTTP/1.1 422")
        assert is_closed(idle_connection)
        assert is_closed(partial_connection)


@pytest.mark.parametrize("client_behavior", ["aborted", "paused"])
def test_stalled_downloads_do_not_block_backups_or_leak_files(local, data, tmp_path, monkeypatch, client_behavior):
    local.upsert(list(map(str, range(16))), data.features[:16], thumbnails=[JPEG_BYTES + bytes(1_000_000)] * 16)
    scratch_directory = tmp_path / "catalog" / "zerobit-scratch"
    set_connection_timeouts(monkeypatch, check_interval_seconds=0.1)
    with serve_in_thread(local) as url, ExitStack() as downloads, Client(url, retries=0) as client:
        for _ in range(5):
            assert downloads.enter_context(open_connection(url, "GET /v1/backup")).recv(12) == b"HTTP/1.1 200"
        client.backup(tmp_path / "backup")
        assert len(list(scratch_directory.iterdir())) >= 5
        if client_behavior == "aborted":
            downloads.close()
        else:
            set_connection_timeouts(monkeypatch, response_write_seconds=0.3)
        wait_until(lambda: not list(scratch_directory.iterdir()), 20)
        assert not [entry for entry in os.scandir("/proc/self/fd") if str(scratch_directory) in os.path.realpath(entry)]


def test_duplicate_search_is_cancelled_on_disconnect(local, data, monkeypatch):
    started, stopped = threading.Event(), threading.Event()

    def wait_for_cancellation(*args):
        started.set()
        with pytest.raises(Cancelled):
            wait_until(raise_if_cancelled, 20)
        stopped.set()

    local.upsert(["a"], data.features[:1])
    monkeypatch.setattr(duplicates, "_link_by_substrings", wait_for_cancellation)
    with serve_in_thread(local) as url:
        with open_connection(url, "POST /v1/duplicates", 19, b'{"max_distance": 1}'):
            assert started.wait(20)
        assert stopped.wait(20)


def test_job_reports_progress_and_can_be_cancelled(local, data, model, next_model, monkeypatch):
    local.upsert(["a"], data.features[:1])
    started = threading.Event()
    monkeypatch.setattr(swap, "iter_segment_rows", make_endless_job(started))
    with serve_in_thread(local) as url, Client(url) as client, ThreadPoolExecutor(1) as pool:
        swap_future = pool.submit(client.swap_model, next_model)
        assert started.wait(20)
        (job,) = wait_until(lambda: [job for job in client.list_jobs()["jobs"] if job["stage"] == "Working"])
        assert (job["kind"], job["state"], job["progress"], client.info()["swap_progress"]) == (
            "swap_model",
            "running",
            0.5,
            0.5,
        )
        assert "cancelled" in run_cli("jobs", "--url", url, "--cancel", job["id"]).stdout
        with pytest.raises(Cancelled):
            swap_future.result()
        assert client.info()["digest"] == model.digest
        monkeypatch.undo()
        response = httpx.put(f"{url}/v1/model?wait=false", content=next_model.to_bytes())
        assert response.status_code == 202
        assert wait_until(lambda: client.get_job(response.json()["id"])["result"])["model"] == next_model.digest


def test_background_import_keeps_upload_until_finished(local, data, tmp_path):
    local.upsert(["a"], data.features[:1])
    local.export(tmp_path / "items.parquet")
    with serve_in_thread(local) as url:
        for query, expected_state in (("", "done"), ("&replace=false", "failed")):
            job = httpx.post(
                f"{url}/v1/import?wait=false{query}", content=(tmp_path / "items.parquet").read_bytes()
            ).json()
            wait_until(
                lambda job=job, expected_state=expected_state: local.get_job(job["id"])["state"] == expected_state
            )
        assert local.get_job(job["id"])["error"]["code"] == "conflict"
        wait_until(lambda: not list((tmp_path / "catalog" / "zerobit-scratch").iterdir()))


def test_import_cancelled_during_write_stores_nothing(local, data, tmp_path):
    np.save(tmp_path / "many.npy", np.tile(data.features, (40, 1)))

    def cancel_when_storing(stage, fraction):
        if stage == "Storing" and fraction:
            threading.Thread(target=local.cancel_job, args=(local.list_jobs()["jobs"][0]["id"],)).start()
            time.sleep(0.2)

    with pytest.raises(Cancelled):
        local.import_file(tmp_path / "many.npy", progress=cancel_when_storing)
    assert local.upsert(["a"], data.features[:1]) == {"upserted": local.info()["items"]}


# Runs the server with a short shutdown grace period. A swap, and the indexing of a committed import, run until
# they are cancelled.
SLOW_SERVER_SCRIPT = """
import dataclasses, sys, time
from zerobit_service.api import connections
connections.CONNECTION_TIMEOUTS = dataclasses.replace(connections.CONNECTION_TIMEOUTS, shutdown_grace_seconds=1)
from zerobit_service.catalog import synchronizer
from zerobit_service.catalog.lifecycle import swap
from zerobit_service.cli import main
from zerobit_service.runtime.cancellation import raise_if_cancelled

def iter_rows_slowly(batches, registry, iter_segment_rows=synchronizer.iter_segment_rows):
    batches = list(batches)
    while any(len(batch.keys) > 100 for batch in batches) or registry.model.bits == 128:
        print("working", file=sys.stderr, flush=True)
        time.sleep(0.1)
        raise_if_cancelled()
    return iter_segment_rows(batches, registry)

swap.iter_segment_rows = synchronizer.iter_segment_rows = iter_rows_slowly
main()
"""


@pytest.mark.parametrize("operation", ["swap", "import"])
def test_shutdown_meets_deadline_and_reports_actual_outcome(
    operation, tmp_path, model_file, model, next_model, data, monkeypatch
):
    monkeypatch.setattr(processes, "ZEROBIT_COMMAND", [sys.executable, "-c", SLOW_SERVER_SCRIPT])
    np.save(tmp_path / "items.npy", data.features)
    with (
        ServerProcess(tmp_path / "catalog", "--model", model_file) as server,
        Client(server.url, retries=0) as client,
        open_connection(server.url, "POST /v1/items", 500),
        ThreadPoolExecutor(1) as pool,
    ):
        if operation == "swap":
            future = pool.submit(client.swap_model, next_model)
        else:
            future = pool.submit(client.import_file, tmp_path / "items.npy")
        wait_until(lambda: "working" in server.log)
        server.process.terminate()
        assert server.process.wait(12) == 0
        if operation == "swap":
            with pytest.raises(Unavailable, match="changed nothing"):
                future.result()
        else:
            assert future.result()["imported"] == 600
    with Catalog.open(tmp_path / "catalog") as catalog:
        assert (catalog.info()["digest"], catalog.info()["items"]) == (model.digest, 600 * (operation == "import"))
