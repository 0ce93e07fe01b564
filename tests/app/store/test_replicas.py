"""Consistency and recovery of several replicas that share one PostgreSQL catalog."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psycopg
import pytest

from tests.support.processes import ServerProcess, run_cli, wait_until
from tests.support.thread_server import serve_in_thread
from tests.support.tracking_writer import TrackingWriter
from zerobit_service import Catalog, Client
from zerobit_service.errors import Cancelled, Conflict, Unavailable
from zerobit_service.store.writer import ChangeLogConfig


@pytest.fixture
def replicas(postgres, model):
    """Two replicas of one catalog, and its database URL."""
    url = postgres.create_database()
    with Catalog.open(model=model, database_url=url) as first, Catalog.open(database_url=url) as second:
        yield first, second, url


def is_ready(server):
    return httpx.get(f"{server.url}/readyz", timeout=30).status_code == 200


def test_write_is_immediately_visible_on_other_replica(replicas, data, next_model):
    first, second, _ = replicas
    for row in range(20):
        first.upsert([str(row)], data.features[[row]])
        assert len(second.search(data.features[0], 100)["hits"]) == row + 1
        first, second = second, first
    first.put_class("new", data.attributes[-1])
    assert second.classify(data.features[-1], among="unseen")["predictions"][0]["class"] == "new"
    first.swap_model(next_model)
    assert second.encode(data.features[0])["model"] == next_model.digest
    assert second.search(data.features[0]) == first.search(data.features[0])


def test_concurrent_writes_on_two_replicas_are_all_stored(replicas, data):
    writers = [TrackingWriter(name, data) for name in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        list(
            pool.map(
                lambda writer, replica: [writer.write_batch(replica) for _ in range(40)], writers, replicas[:2] * 2
            )
        )
    for replica in replicas[:2]:
        assert replica.info()["items"] == sum(writer.verify_writes(replica) for writer in writers)


def test_replica_rebuilds_its_index_after_restore(replicas, data, tmp_path):
    first, second, url = replicas
    first.upsert(["kept"], data.features[:1])
    first.backup(tmp_path / "backup")
    first.upsert(["undone"], data.features[:1])
    assert second.info()["items"] == 2
    Catalog.restore(tmp_path / "backup", database_url=url, overwrite=True)
    first.upsert(["instead"], data.features[:1])
    assert [item["id"] for item in second.list_items()["items"]] == ["kept", "instead"]


def test_later_of_two_concurrent_swaps_wins(replicas, data, model, next_model):
    first, second, _ = replicas
    first.upsert(list(map(str, range(60))), data.features[::10])
    with pytest.raises(Conflict, match="took over"):
        first.swap_model(next_model, progress=lambda *_: second.refit_hash())
    assert first.info()["digest"] == second.info()["digest"] not in (model.digest, next_model.digest)


def test_workers_share_port_catalog_and_metrics(postgres, model_file, data):
    environment = {"ZEROBIT_DATABASE_URL": postgres.create_database(), "ZEROBIT_API_KEY": "key"}
    with ServerProcess(None, "--model", model_file, "--workers", 2, env=environment) as server:
        for row in range(10):
            with Client(server.url, "key") as write_client, Client(server.url, "key") as read_client:
                write_client.upsert([str(row)], data.features[[row]])
                assert read_client.info()["items"] == row + 1
        assert httpx.get(f"{server.url}/v1/model").status_code == 401
        for _ in range(4):
            metrics = httpx.get(f"{server.url}/metrics", headers={"authorization": "Bearer key"}).text
            assert sum(map(float, re.findall(r'_count{method="POST",route="/v1/items".* (.+)', metrics))) == 10


def test_predictions_agree_on_replicas_with_different_histories(replicas, data):
    first, second, _ = replicas
    first.upsert(list(map(str, range(600))), data.features)
    for label in range(24, 30):
        first.list_classes()
        first.put_class(f"new{label % 3}", data.attributes[label])
        first.delete_class(f"class{label - 10}")
    assert second.list_items(600) == first.list_items(600)
    assert second.search(class_name="new0", k=50) == first.search(class_name="new0", k=50)
    assert second.list_classes() == first.list_classes()


def test_job_can_be_listed_and_cancelled_from_other_replica(replicas, data, model, next_model):
    first, second, _ = replicas
    first.upsert(["a"], data.features[:1])

    def cancel_from_second_replica(stage, fraction):
        (job,) = second.list_jobs()["jobs"]
        second.cancel_job(job["id"])

    with pytest.raises(Cancelled):
        first.swap_model(next_model, progress=cancel_from_second_replica)
    assert (second.list_jobs()["jobs"][0]["state"], second.info()["digest"]) == ("cancelled", model.digest)


def test_change_too_large_to_log_reaches_other_replica(replicas, data, monkeypatch):
    first, second, url = replicas
    monkeypatch.setattr("zerobit_service.store.writer.CHANGE_LOG", ChangeLogConfig(max_keys_per_entry=5))
    first.upsert(list("abcdefg"), data.features[:7])
    assert second.info()["items"] == 7
    first.delete_items(list("abcdef"))
    assert [item["id"] for item in second.list_items()["items"]] == ["g"]
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT keys FROM changes ORDER BY version DESC").fetchone() == (None,)


def test_missing_privileges_and_read_only_database_give_clear_errors(postgres, model, model_file, data):
    url = postgres.create_database()
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE ROLE limited LOGIN; REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    result = run_cli("serve", "--model", model_file, "--database-url", url.replace("zerobit@", "limited@"), check=False)
    assert ("needs CREATE" in result.stderr, "Traceback" in result.stderr) == (True, False)
    Catalog.open(model=model, database_url=url).close()
    read_only_url = f"{url}?options=-c%20default_transaction_read_only%3Don"
    with (
        Catalog.open(database_url=read_only_url) as catalog,
        serve_in_thread(catalog) as server_url,
        Client(server_url, retries=0) as client,
    ):
        with pytest.raises(Unavailable, match="read-only"):
            client.upsert(["a"], data.features[:1])
        assert client.search(data.features[0]) == {"hits": []}


def test_replicas_recover_from_sigkill_and_database_crash_under_load(postgres, model_file, data):
    environment = {"ZEROBIT_DATABASE_URL": postgres.create_database()}
    writers = [TrackingWriter(name, data) for name in "ab"]
    stop_event = threading.Event()

    def write_until_stopped(writer, url):
        with Client(url, retries=0) as client:
            while not stop_event.is_set():
                try:
                    writer.write_batch(client)
                except Unavailable:
                    time.sleep(0.05)

    def wait_for_writes(writer):
        target_count = writer.acknowledged_count + 10
        wait_until(lambda: writer.acknowledged_count >= target_count)

    with ExitStack() as stack, ThreadPoolExecutor(2) as pool:
        surviving_server = stack.enter_context(ServerProcess(None, "--model", model_file, env=environment))
        killed_server = stack.enter_context(ServerProcess(None, env=environment))
        futures = [
            pool.submit(write_until_stopped, writer, server.url)
            for writer, server in zip(writers, (surviving_server, killed_server), strict=True)
        ]
        try:
            wait_for_writes(writers[1])
            killed_server.kill()
            new_server = stack.enter_context(ServerProcess(None, env=environment))
            wait_for_writes(writers[0])
            postgres.crash()
            try:
                assert not is_ready(new_server)
                assert httpx.get(f"{new_server.url}/healthz").status_code == 200
                assert httpx.get(f"{new_server.url}/v1/items", timeout=30).status_code == 503
            finally:
                postgres.start()
            wait_for_writes(writers[0])
        finally:
            stop_event.set()
        for future in futures:
            future.result()
        for server in (surviving_server, new_server):
            wait_until(lambda server=server: is_ready(server))
            with Client(server.url) as client:
                assert client.info()["items"] == sum(writer.verify_writes(client) for writer in writers)
