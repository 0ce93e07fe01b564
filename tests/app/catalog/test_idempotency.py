"""Tests that a write retried after a lost response is applied once and returns its original response."""

import asyncio
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import psycopg
import pytest

from tests.support.tcp_proxy import LossyProxy
from tests.support.thread_server import serve_in_thread
from zerobit_service import AsyncClient, Catalog, Client
from zerobit_service.catalog import idempotency
from zerobit_service.contract.operations import ROUTED_REQUEST_TYPES
from zerobit_service.errors import Unavailable
from zerobit_service.store import postgres as postgres_store
from zerobit_service.store import writer

IDS = [f"row{row}" for row in range(100)]
IDEMPOTENCY_INSERT = b"INSERT INTO idempotency_keys"


def build_write_calls(data, next_model, export_path):
    """Return a function that performs each write operation on a catalog, keyed by operation name."""
    return {
        "upsert_items": lambda catalog: catalog.upsert(IDS, data.features[:100]),
        "put_class": lambda catalog: catalog.put_class("class01", {"attribute01": 0.5}, examples=data.features[:2]),
        "remove_examples": lambda catalog: catalog.remove_examples("class01", [0]),
        "put_classes": lambda catalog: catalog.put_classes([{"name": "new", "like": "class01"}]),
        "confirm": lambda catalog: catalog.confirm([{"id": "row0", "class": "new"}]),
        "update_item": lambda catalog: catalog.update_item("row1", {"class": "class00"}),
        "rename_class": lambda catalog: catalog.rename_class("new", "renamed"),
        "merge_class": lambda catalog: catalog.merge_class("class05", "class06"),
        "delete_class": lambda catalog: catalog.delete_class("class01", keep=True),
        "restore_class": lambda catalog: catalog.restore_class("class01"),
        "reset_class": lambda catalog: catalog.reset_class("class01"),
        "delete_item": lambda catalog: catalog.delete_item("row2"),
        "delete_items": lambda catalog: catalog.delete_items(IDS[3:6]),
        "revert": lambda catalog: catalog.revert(catalog.history(1)["events"][0]["id"]),
        "learn": lambda catalog: catalog.learn(),
        "discard_learning": lambda catalog: catalog.discard_learning(),
        "audit": lambda catalog: catalog.audit(5, seed=0),
        "set_policy": lambda catalog: catalog.set_policy(0.9),
        "delete_policy": lambda catalog: catalog.delete_policy(),
        "discard_audit": lambda catalog: catalog.discard_audit(),
        "import": lambda catalog: catalog.import_file(export_path),
        "swap_model": lambda catalog: catalog.swap_model(next_model),
    }


@pytest.mark.parametrize("lost_response", ["commit", "commit and lookup", "http"])
def test_retried_write_is_applied_once(lost_response, local, postgres, model, next_model, data, tmp_path, monkeypatch):
    export_path = tmp_path / "items.csv"
    export_path.write_text("\n".join(",".join(map(str, row)) for row in data.features[:3]))
    writes = build_write_calls(data, next_model, export_path)
    # `compact` and `cancel_job` are inherently idempotent. `refit_hash` and `retrain` commit through `swap_model`.
    write_names = {request_type.operation_name for request_type in ROUTED_REQUEST_TYPES if request_type.is_write()}
    assert write_names - {*writes} == {"compact", "cancel_job", "refit_hash", "retrain"}
    with ExitStack() as stack:
        database_proxy = stack.enter_context(closing(LossyProxy(postgres.create_database())))
        database_url = f"{database_proxy.url}?sslmode=disable"
        postgres_catalog = stack.enter_context(Catalog.open(tmp_path / "shared", model, database_url=database_url))
        http_proxy = stack.enter_context(closing(LossyProxy(stack.enter_context(serve_in_thread(postgres_catalog)))))
        client = stack.enter_context(Client(http_proxy.url))
        monkeypatch.setattr("zerobit_service.client.client.time.sleep", lambda seconds: None)
        if lost_response == "commit and lookup":  # the server responds with 503, so the client retries
            monkeypatch.setattr(idempotency, "_load_response", make_failing_lookup())
        proxy = http_proxy if lost_response == "http" else database_proxy
        for write_count, (name, write) in enumerate(writes.items(), 1):
            if lost_response == "http":
                proxy.drop_response_to(b"idempotency-key")
            else:
                proxy.drop_response_to(b"COMMIT", after=IDEMPOTENCY_INSERT)
            assert write(client) == write(local), name
            assert proxy.dropped_count == write_count, name
        assert (client.list_items(200), client.list_classes()) == (local.list_items(200), local.list_classes())


def make_failing_lookup():
    """Return a replacement for `_load_response` that raises `Unavailable` on the second lookup of each key."""
    original_load_response = idempotency._load_response
    lookup_counts = {}

    def load_response(database, key):
        lookup_counts[key] = lookup_counts.get(key, 0) + 1
        if lookup_counts[key] == 2:
            raise Unavailable("The database is still unreachable.")
        return original_load_response(database, key)

    return load_response


def test_in_process_write_survives_lost_commit_response(postgres, model, data):
    with (
        closing(LossyProxy(postgres.create_database())) as proxy,
        Catalog.open(model=model, database_url=f"{proxy.url}?sslmode=disable") as catalog,
    ):
        proxy.drop_response_to(b"COMMIT", after=IDEMPOTENCY_INSERT)
        assert catalog.upsert(IDS, data.features[:100]) == {"upserted": 100}
        assert (proxy.dropped_count, catalog.info()["items"]) == (1, 100)


def test_async_client_retries_with_same_key(local, data):
    async def delete_item(url):
        async with AsyncClient(url) as client:
            return await client.delete_item("row0")

    local.upsert(IDS, data.features[:100])
    with serve_in_thread(local) as url, closing(LossyProxy(url)) as proxy, ThreadPoolExecutor(1) as pool:
        proxy.drop_response_to(b"idempotency-key")
        assert (pool.submit(asyncio.run, delete_item(proxy.url)).result(), proxy.dropped_count) == ({"deleted": 1}, 1)


def test_retried_swap_to_the_current_model_does_not_revert_a_later_swap(local, model, next_model):
    with serve_in_thread(local) as url:
        request = {"url": f"{url}/v1/model", "content": model.to_bytes(), "headers": {"Idempotency-Key": "key"}}
        first_response = httpx.put(**request).json()
        local.swap_model(next_model)
        assert httpx.put(**request).json() == first_response
    assert local.info()["digest"] == next_model.digest


def test_http_keys_are_replayed_validated_and_expired(local, data, tmp_path, monkeypatch):
    def post_confirmation(key, name):
        body = {"items": [{"id": "row0", "class": name}]}
        return httpx.post(f"{url}/v1/confirm", json=body, headers={"Idempotency-Key": key})

    def count_keys(path):
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT count(*) FROM idempotency_keys").fetchone()[0]

    local.upsert(IDS, data.features[:100])
    with serve_in_thread(local) as url, ThreadPoolExecutor(4) as pool:
        responses = [response.json() for response in pool.map(post_confirmation, ["first"] * 4, ["class00"] * 4)]
        assert responses == [responses[0]] * 4
        assert [update["class"] for update in responses[0]["undo"]] == [None]
        assert "different request" in post_confirmation("first", "class01").json()["error"]["message"]
        assert post_confirmation("k" * 256, "class01").status_code == 422
        assert [post_confirmation("second", name).status_code for name in ("typo", "class01")] == [404, 200]
        assert post_confirmation("first", "class00").json() == responses[0]
    assert local.get_item("row0")["class"] == "class01"

    local.backup(tmp_path / "catalog.backup")
    local.compact()
    assert (count_keys(tmp_path / "catalog.backup"), count_keys(tmp_path / "catalog" / "catalog.sqlite")) == (0, 2)
    monkeypatch.setattr(writer, "IDEMPOTENCY_KEY_TTL_SECONDS", -1)
    local.compact()
    assert count_keys(tmp_path / "catalog" / "catalog.sqlite") == 0


@pytest.mark.parametrize("sqlstate", ["25P03", "25P04", "08P01", "XX000", "42P05", "26000"])
def test_timeout_and_pooler_errors_raise_unavailable(postgres, sqlstate):
    with closing(postgres_store.PostgresDatabase(postgres.create_database())) as database:
        with pytest.raises(Unavailable, match="simulated") as exc_info, database.begin_write() as connection:
            connection.execute(f"DO $$ BEGIN RAISE 'simulated' USING ERRCODE = '{sqlstate}'; END $$")
        assert isinstance(exc_info.value.__cause__, psycopg.errors.lookup(sqlstate))
        assert database.execute_standalone("SELECT 1") == [(1,)]
