"""The HTTP layer: body formats, errors, authorisation, limits, overload, probes and logs."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import httpx
import numpy as np
import pytest
from fastapi import Depends, FastAPI, HTTPException

from tests.support.processes import ServerProcess, run_cli, wait_until
from tests.support.thread_server import serve_in_thread
from zerobit_service import Client, create_app
from zerobit_service.catalog.handlers.maintenance import MaintenanceHandlers
from zerobit_service.contract import limits
from zerobit_service.errors import Forbidden, Unauthorized
from zerobit_service.settings import Settings


@pytest.fixture
def http_client(local):
    with serve_in_thread(local) as url, httpx.Client(base_url=url, timeout=60) as client:
        yield client


def to_npy_bytes(matrix):
    buffer = io.BytesIO()
    np.save(buffer, matrix)
    return buffer.getvalue()


def parse_error(response):
    """Check the error format, and return the status and the message."""
    assert set(response.json()["error"]) == {"code", "message"}
    return response.status_code, response.json()["error"]["message"]


def test_json_base64_and_npy_bodies_give_same_response(http_client, local, data):
    local.upsert(list("abcd"), data.features[:4], metadata=[{"n": n} for n in range(4)])
    matrix = np.tile(data.features, (4, 1))
    options = {"k": 2, "filter": {"n": {"$gt": 0}}}
    expected = local.search_batch(matrix, **options)
    for features in (matrix.tolist(), base64.b64encode(matrix.tobytes()).decode()):
        assert http_client.post("/v1/search/batch", json={"features": features, **options}).json() == expected
    single_response = http_client.post("/v1/search", json={"k": 2, "features": matrix[0].tolist(), **options})
    assert single_response.json() == local.search(matrix[0], **options)
    for array in (matrix, np.asfortranarray(matrix.astype(">f8"))):
        query = {"k": 2, "filter": json.dumps(options["filter"])}
        assert http_client.post("/v1/search/batch", content=to_npy_bytes(array), params=query).json() == expected


@pytest.mark.parametrize(
    ("path", "content", "expected_fragment"),
    [
        ("search", '{"features": [0, NaN' + ", 0" * 46 + "]}", "features[1] is NaN"),
        ("search", '{"features": [0, 0, 1e39' + ", 0" * 45 + "]}", "features[2] is NaN, infinite or too large"),
        ("search", '{"features": [0, "secret"]}', "features[1]: Input should be a valid number"),
        ("search", '{"features": [0, true]}', "features[1]: Input should be a valid number"),
        ("search", '{"features": [0, [1]]}', "features[1]: Input should be a valid number"),
        ("search", '{"features": "@@"}', "base64"),
        ("search", '{"feature": []}', "Unknown field 'feature'"),
        ("search", '{"code": "00", "k": true}', "k: "),
        ("search", '{"attributes": [NaN]}', "attributes[0]"),
        ("search", '{"item": "\\ud800"}', "Invalid JSON"),
        ("search", "[" * 5_000, "Invalid JSON"),
        ("search?k=3", "{}", "query string"),
        ("search/batch", '{"features": [[0, 0], [0]]}', "row 1 has 1 values"),
        ("search/batch", to_npy_bytes(np.zeros((9, 48)))[:-8], "complete .npy"),
        (
            "search/batch",
            to_npy_bytes(np.zeros((9, 48))).replace(b"(9, 48), }" + b" " * 12, b"(9000000000000, 48), }"),
            "complete .npy",
        ),
        ("search/batch", to_npy_bytes(np.zeros((1, 48), object)), "complete .npy"),
        ("search/batch?kk=3", to_npy_bytes(np.zeros((1, 48))), "Unknown field 'kk'"),
        ("import", "not parquet", "Expected a Parquet file"),
    ],
    ids=range(18),
)
def test_invalid_body_returns_422_with_error_location(http_client, path, content, expected_fragment):
    status, actual_message = parse_error(http_client.post(f"/v1/{path}", content=content))
    assert (status, expected_fragment in actual_message, "secret" in actual_message) == (422, True, False), (
        actual_message
    )


def test_routing_errors_use_api_error_format(http_client, local, data):
    local.upsert(["a"], data.features[:1])
    assert parse_error(http_client.get("/v1/nothing"))[0] == parse_error(http_client.delete("/v1/items/a%0A"))[0] == 404
    assert parse_error(http_client.get("/console/..%2Fsettings.py"))[0] == 404
    assert parse_error(http_client.get("/v1/search")) == (405, "This route takes POST.")
    assert (
        parse_error(http_client.get("/v1/items?limt=3"))[0]
        == parse_error(http_client.put("/v1/model", content=b"damaged"))[0]
        == 422
    )


def test_oversized_requests_return_413(http_client):
    with socket.create_connection((http_client.base_url.host, http_client.base_url.port), timeout=10) as connection:
        length = limits.MAX_BODY_BYTES + 1
        connection.sendall(f"POST /v1/search HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 413")
    assert parse_error(http_client.post("/v1/search", content=(b" " * 2**20 for _ in range(65))))[0] == 413
    assert parse_error(http_client.post("/v1/search", content=b"0," * (limits.MAX_JSON_VALUES + 1)))[0] == 413
    assert (
        parse_error(
            http_client.post("/v1/encode/batch", content=to_npy_bytes(np.zeros((limits.MAX_BATCH_ROWS + 1, 48))))
        )[0]
        == 413
    )
    assert (
        parse_error(http_client.post("/v1/search/batch?k=10000", content=to_npy_bytes(np.zeros((100, 48)))))[0] == 413
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"sec-fetch-site": "cross-site"}, 403),
        ({"host": "rebound.example", "origin": "http://rebound.example"}, 403),
        ({"host": "localhost:8000", "origin": "http://localhost:8000", "sec-fetch-site": "same-origin"}, 200),
        ({"host": "[::1]:8000"}, 200),
    ],
)
def test_keyless_service_rejects_cross_origin_requests(http_client, headers, status):
    for response in (http_client.get("/v1/items", headers=headers), http_client.post("/v1/compact", headers=headers)):
        assert (response.status_code, "access-control-allow-origin" in response.headers) == (status, False)


def test_non_public_routes_require_api_key(local, data):
    with serve_in_thread(local, api_key="writer", read_key="reader") as url:
        document = httpx.get(f"{url}/openapi.json").json()
        for path, methods in document["paths"].items():
            for method, operation in methods.items():
                is_public = path in ("/healthz", "/readyz")
                is_read = (
                    method == "get"
                    or "queries" in operation["tags"]
                    or path.endswith(("discover", "propose", "preview"))
                )
                assert (httpx.request(method, url + path).status_code == 401) != is_public
                response = httpx.request(method, url + path, headers={"authorization": "Bearer reader"})
                assert (response.status_code == 403) != is_read
        for key, error_type in (("wrong", Unauthorized), ("reader", Forbidden)):
            with Client(url, key) as client, pytest.raises(error_type):
                client.upsert(["a"], data.features[:1])
        with Client(url, "writer") as client:
            assert client.upsert(["a"], data.features[:1]) == {"upserted": 1}


def test_dependencies_run_on_every_route(local, data):
    def deny_request():
        raise HTTPException(403, "Denied by dependency")

    with serve_in_thread(local, create_app(local, dependencies=[Depends(deny_request)])) as url, Client(url) as client:
        for call in (
            lambda: client.search(data.features[0]),
            lambda: client.put_class("a", like="class00"),
            client.info,
        ):
            with pytest.raises(Forbidden, match="Denied by dependency"):
                call()


@pytest.mark.parametrize("prefix_mode", ["mounted", "root_path"])
def test_service_works_under_path_prefix(local, data, prefix_mode):
    app = create_app(
        local, Settings(api_key="writer", read_key="reader", root_path="zb/" if prefix_mode == "root_path" else "")
    )
    if prefix_mode == "mounted":
        outer_app = FastAPI()
        outer_app.mount("/zb", app)
        app = outer_app
    with serve_in_thread(local, app) as url, Client(f"{url}/zb", "reader") as client:
        assert client.search(data.features[0]) == client.search(class_name="class00") == {"hits": []}
        with pytest.raises(Forbidden):
            client.delete_class("class00")
        assert httpx.post(f"{url}/zb/v1/search").status_code == httpx.get(f"{url}/zb/v1/model").status_code == 401
        assert httpx.get(f"{url}/zb", follow_redirects=True).url == f"{url}/zb/"
        for path in ("healthz", "", "console/main.js", "docs", "openapi.json"):
            assert httpx.get(f"{url}/zb/{path}").status_code == 200


def test_write_overload_returns_503_while_reads_succeed(local, monkeypatch):
    release_event = threading.Event()
    blocked_calls = []
    monkeypatch.setattr(
        MaintenanceHandlers,
        "hold_maintenance_lock",
        lambda _: nullcontext((blocked_calls.append(1), release_event.wait())),
    )
    with serve_in_thread(local, max_requests=4) as url, ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(httpx.post, f"{url}/v1/compact", timeout=60) for _ in range(2)]
        try:
            wait_until(lambda: len(blocked_calls) == 2)
            response = httpx.post(f"{url}/v1/compact")
            assert (response.status_code, response.headers["retry-after"]) == (503, "1")
            assert httpx.get(f"{url}/v1/items").status_code == 200
        finally:
            release_event.set()
        assert [future.result().status_code for future in futures] == [200, 200]
        assert httpx.post(f"{url}/v1/compact").status_code == 200


def test_non_loopback_host_requires_api_key(tmp_path):
    result = run_cli("serve", tmp_path / "absent", env={"ZEROBIT_HOST": "0.0.0.0"}, check=False)
    assert (result.returncode, "without a key" in result.stderr) == (1, True)


def test_server_process_exposes_metrics_logs_and_shuts_down_gracefully(tmp_path, model_file, data):
    flags = "--model", model_file, "--key-file", tmp_path / "key", "--access-log"
    with ServerProcess(tmp_path / "catalog", *flags) as server:
        key = (tmp_path / "key").read_text().strip()
        assert (tmp_path / "key").stat().st_mode & 0o077 == 0
        with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {key}"}) as http_client:
            body = json.dumps({"items": [{"id": "private-id", "features": [0.123456] * 48}]}).encode()
            assert (
                http_client.post("/v1/items", content=body).status_code
                == http_client.get("/v1/items/private-id").status_code
                == 200
            )
            assert http_client.get("/readyz").status_code == 200
            metrics = http_client.get("/metrics").text
            assert "zerobit_items 1.0" in metrics
            assert 'count{method="GET",route="/v1/items/{id}",status="200",worker=""} 1.0' in metrics
            if (maps_path := Path(f"/proc/{server.process.pid}/maps")).exists():
                assert "libtorch" not in maps_path.read_text()

            def iter_body_with_sigterm():
                yield body[:10]
                httpx.get(f"{server.url}/healthz")  # once this returns, the server has accepted the first request
                server.process.terminate()
                threading.Event().wait(0.5)
                yield body[10:]

            assert http_client.post("/v1/items", content=iter_body_with_sigterm()).status_code == 200
        assert server.process.wait(30) == 0
        assert [json.loads(line)["message"] for line in server.log.splitlines()][:2] == ["serving", "request"]
        assert not any(secret in server.log for secret in (key, "0.123456", "private-id"))


def test_help_does_not_import_heavy_libraries():
    imported_modules = run_cli("--help", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr.split()
    assert "typer" in imported_modules
    assert not {"numpy", "fastapi", "pydantic", "torch"} & set(imported_modules)
