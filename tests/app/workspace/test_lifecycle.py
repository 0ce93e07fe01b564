"""Creating, moving in, unloading and deleting catalogs, in Python and over HTTP."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psycopg
import pytest

from tests.support.processes import wait_until
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput, UnreadableFile
from zerobit_service import AsyncClient, Catalog, Client, Workspace
from zerobit_service.catalog.handlers.maintenance import MaintenanceHandlers
from zerobit_service.contract.operations import ROUTED_REQUEST_TYPES
from zerobit_service.errors import Conflict, NotFound, Unavailable
from zerobit_service.workspace.facade import get_manager


def list_names(workspace):
    return [entry["name"] for entry in workspace.list_catalogs()["catalogs"]]


def list_loaded_names(workspace):
    return [entry["name"] for entry in workspace.list_catalogs()["catalogs"] if entry["loaded"]]


def test_catalogs_are_created_from_a_model_or_backup_and_deleted_over_http(workspace, model, data, tmp_path):
    with serve_in_thread(workspace) as url, Client(url, catalog="first") as client:
        assert client.list_catalogs() == {"catalogs": []}
        details = client.create_catalog("first", file=model)
        assert (details["items"], details["dims"], details["item_count"]) == ("features", 48, 0)
        client.upsert(["a", "b/c"], data.features[:2])
        assert client.search(data.features[1])["hits"][0]["id"] == client.get_item("b/c")["id"]
        assert client.compact() == {"items": 2}
        client.backup(tmp_path / "first.backup")
        response = httpx.put(f"{url}/v1/catalogs/First", content=(tmp_path / "first.backup").read_bytes())
        assert response.json() == workspace.get_catalog("First")
        assert response.json()["item_count"] == 2
        with pytest.raises(Conflict, match="already a catalog"):
            client.create_catalog("first", file=tmp_path / "first.backup")

        assert client.delete_catalog("first") == {"deleted": "first"}
        for call in (client.info, lambda: client.delete_catalog("first"), lambda: client.swap_model(model)):
            with pytest.raises(NotFound, match="no catalog named 'first'"):
                call()
        assert list_names(client) == ["First"]

        async def recreate_catalog():
            async with AsyncClient(url, catalog="first") as async_client:
                await async_client.create_catalog("first", file=model)
                return await async_client.list_items(), await async_client.get_catalog("First")

        with ThreadPoolExecutor(1) as pool:  # after a browser test, Playwright's loop runs in the main thread
            items, copy_details = pool.submit(asyncio.run, recreate_catalog()).result()
        assert (items["items"], copy_details["item_count"]) == ([], 2)


def test_catalog_without_a_model_file_searches_from_its_first_item(sqlite_workspace, data):
    with serve_in_thread(sqlite_workspace) as url, Client(url, catalog="new") as client:
        created = httpx.put(f"{url}/v1/catalogs/new", content='{"items": "features", "dims": 48}').json()
        client.upsert(["a"], data.features[:1])
        assert client.search(data.features[0])["hits"][0]["id"] == "a"
        repeated = client.create_catalog("new", "features", dims=48)
        assert (repeated["created"], repeated["item_count"]) == (created["created"], 1)
        for options in ({"items": "features", "dims": 47}, {"items": "text"}):
            with pytest.raises(Conflict):
                client.create_catalog("new", **options)


def test_invalid_requests_name_their_cause_and_leave_nothing(sqlite_workspace, model, tmp_path):
    with serve_in_thread(sqlite_workspace) as url, httpx.Client(base_url=url) as http_client:
        for body, expected_fragment in [
            ({}, "text, image or features"),
            ({"items": "audio"}, "items: "),
            ({"items": "features"}, "'dims'"),
            ({"items": "text", "dims": 3}, "'dims'"),
            ({"items": "features", "dims": 10**9}, "dims: "),
            ({"items": "features", "dims": 3, "backbone": "x"}, "'backbone'"),
            ({"items": "text", "multi_label": "several"}, "multi_label"),
            ({"file": "model.zb"}, "Unknown field 'file'"),
            (model.to_bytes()[:-9], "not a backup"),
            (b"SQLite format 3\0" + bytes(999), "The backup is damaged"),
        ]:
            response = http_client.put("/v1/catalogs/a", **{"content" if isinstance(body, bytes) else "json": body})
            assert (response.status_code, expected_fragment in response.text) == (422, True), response.text
        for name in ("%2E%2E", ".a", "a%20b", "a%0A", "a;drop", "%C3%A9", "a" * 65):
            for response in (http_client.put(f"/v1/catalogs/{name}"), http_client.get(f"/v1/catalogs/{name}/items")):
                assert (response.status_code, "1 to 64" in response.text) == (422, True), name
        assert "must name its catalog" in http_client.get("/v1/items").text
        with pytest.raises(InvalidInput, match="1 to 64"):
            Client(url, catalog="a/items")
    assert [path.name for path in (tmp_path / "workspace").glob("*/*")] == []


def test_default_catalog_serves_the_single_catalog_routes_and_openapi_lists_all(sqlite_workspace, model, data):
    sqlite_workspace.create_catalog("main", file=model)
    with serve_in_thread(sqlite_workspace, catalog="main", root_path="/zb") as url, Client(f"{url}/zb") as client:
        client.upsert(["a"], data.features[:1])
        client.put_class("new", like="class00")
        catalog = sqlite_workspace.open_catalog("main")
        assert client.search(data.features[0]) == catalog.search(data.features[0]) != {"hits": []}
        assert client.get_class("new") == catalog.get_class("new")
        paths = httpx.get(f"{url}/zb/openapi.json").json()["paths"]
    assert set(paths["/v1/catalogs/{name}"]) == {"get", "put", "delete"}
    for route in (request_type.route for request_type in ROUTED_REQUEST_TYPES):
        path = route.path.replace("/v1", "/v1/catalogs/{catalog}").replace(":path", "")
        assert paths[path][route.method.lower()]["parameters"][0]["name"] == "catalog"


def test_moved_catalog_keeps_its_content_and_leaves_other_files(workspace, model, data, tmp_path):
    with Catalog.open(tmp_path / "old", model) as catalog:
        catalog.upsert(["a", "b"], data.features[:2], classes=["class00", None])
        expected = catalog.list_items()
        with pytest.raises(Conflict, match="Another process"):
            workspace.move_catalog(tmp_path / "old", "moved")
    (tmp_path / "old" / "notes.txt").touch()
    workspace.create_catalog("taken", file=model)
    with pytest.raises(Conflict, match="already a catalog"):
        workspace.move_catalog(tmp_path / "old", "taken")
    with pytest.raises(InvalidInput, match="holds a single catalog"):
        Workspace.open(tmp_path / "old")
    assert workspace.move_catalog(tmp_path / "old", "moved")["item_count"] == 2
    assert workspace.open_catalog("moved").list_items() == expected
    assert [path.name for path in (tmp_path / "old").iterdir()] == ["notes.txt"]


def test_least_recently_used_catalogs_are_unloaded_unless_they_have_a_job(tmp_path, model, data, monkeypatch):
    release_event = threading.Event()
    hold_lock = MaintenanceHandlers.hold_maintenance_lock
    monkeypatch.setattr(
        MaintenanceHandlers, "hold_maintenance_lock", lambda self: release_event.wait(60) and hold_lock(self)
    )
    with Workspace.open(tmp_path, max_loaded=2) as workspace, serve_in_thread(workspace) as url:
        for name in "abcd":
            workspace.create_catalog(name, file=model)
            if name == "a":
                job = httpx.post(f"{url}/v1/catalogs/a/compact?wait=false").json()
        get_manager(workspace).sweep_catalogs()
        assert list_loaded_names(workspace) == ["a", "d"]
        release_event.set()
        wait_until(lambda: not get_manager(workspace).get_loaded_engine("a").has_running_jobs())
        workspace.open_catalog("b")
        get_manager(workspace).sweep_catalogs()
        assert list_loaded_names(workspace) == ["b", "d"]
        assert workspace.open_catalog("a").get_job(job["id"])["state"] == "done"


def test_damaged_catalog_fails_alone_and_can_be_deleted(tmp_path, model):
    with Workspace.open(tmp_path) as workspace:
        workspace.create_catalog("damaged", file=model)
        (database_path,) = tmp_path.glob("*/*/catalog.sqlite")
        workspace.create_catalog("intact", file=model)
    database_path.write_bytes(b"not a database" * 99)
    with Workspace.open(tmp_path) as workspace, serve_in_thread(workspace) as url:
        with pytest.raises(Unavailable, match="'damaged' cannot be loaded") as exc_info:
            workspace.open_catalog("damaged")
        assert isinstance(exc_info.value.__cause__, UnreadableFile)
        for path in ("readyz", "metrics", "v1/catalogs", "v1/catalogs/intact/items"):
            assert httpx.get(f"{url}/{path}").status_code == 200
        workspace.delete_catalog("damaged")
    assert not database_path.parent.exists()


def test_concurrent_creations_of_one_name_leave_one_catalog(workspace, model):
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(workspace.create_catalog, "a", file=model) for _ in range(4)]
    assert sorted(type(future.exception()).__name__ for future in futures) == ["Conflict"] * 3 + ["NoneType"]
    assert list_names(workspace) == ["a"]


def test_replicas_see_each_others_creations_and_deletions(postgres, model, next_model, data):
    url = postgres.create_database()
    with Workspace.open(database_url=url) as first, Workspace.open(database_url=url) as second:
        first.create_catalog("a", file=model)
        first.open_catalog("a").upsert(["x"], data.features[:1])
        catalog = second.open_catalog("a")
        assert catalog.info()["items"] == 1

        with psycopg.connect(url) as reader:  # a long transaction delays only the removal of the tables
            ((schema,),) = reader.execute("SELECT schemaname FROM pg_tables WHERE tablename = 'items'")
            reader.execute(f"SELECT * FROM {schema}.items")
            first.delete_catalog("a")
            first.create_catalog("a", file=next_model)
            assert (catalog.info()["digest"], catalog.info()["items"]) == (next_model.digest, 0)
        first.delete_catalog("a")
        with pytest.raises(NotFound):
            catalog.upsert(["y"], data.features[:1])
        assert list_names(second) == []
    with psycopg.connect(url) as connection:
        assert connection.execute("SELECT nspname FROM pg_namespace WHERE nspname LIKE 'zerobit%'").fetchall() == []
