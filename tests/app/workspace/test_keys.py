"""Named keys: their roles, their catalogs, and what they cannot learn about other catalogs."""

import re

import httpx
import pytest

from tests.support.processes import wait_until
from tests.support.thread_server import serve_in_thread
from zerobit import InvalidInput
from zerobit_service import Workspace, create_app
from zerobit_service.catalog.handlers.maintenance import MaintenanceHandlers
from zerobit_service.contract.operations import ROUTED_REQUEST_TYPES
from zerobit_service.contract.request import Permission
from zerobit_service.runtime.actor import get_actor
from zerobit_service.settings import Settings

NAMED_KEYS = """
reader = {key = "reader-secret", role = "read", catalogs = ["own", "absent"]}
labeler = {key = "labeler-secret", role = "label", catalogs = ["own"]}
"Zoë" = {key = "owner-secret", role = "administer", catalogs = ["own", "absent"]}
"""
CATALOG_ROUTES = [
    (request_type.route, re.sub(r"\{.*?\}", "1", request_type.route.path.removeprefix("/v1")))
    for request_type in ROUTED_REQUEST_TYPES
]


@pytest.fixture(scope="module")
def send_request(tmp_path_factory, model):
    """Return a function that sends a request with a key's secret, to a workspace whose default is `secret`."""
    directory = tmp_path_factory.mktemp("keys")
    (directory / "keys.toml").write_text(NAMED_KEYS, encoding="utf-8")
    settings = {"named_keys": directory / "keys.toml", "api_key": "old,older", "read_key": "ro", "catalog": "secret"}
    with (
        Workspace.open(directory / "workspace", learn=False) as workspace,
        serve_in_thread(workspace, **settings) as url,
        httpx.Client(base_url=url) as client,
    ):
        for name in ("own", "secret"):
            workspace.create_catalog(name, file=model)
        yield lambda secret, method, path, **options: client.request(
            method, path, headers={"authorization": f"Bearer {secret}"}, **options
        )


@pytest.mark.parametrize(
    ("secret", "permission"),
    [
        ("ro", Permission.READ),
        ("reader-secret", Permission.READ),
        ("labeler-secret", Permission.LABEL),
        ("owner-secret", Permission.WRITE),
    ],
)
def test_role_allows_exactly_the_routes_up_to_its_permission(send_request, secret, permission):
    for route, subpath in CATALOG_ROUTES:
        response = send_request(secret, route.method, f"/v1/catalogs/own{subpath}?invalid=1")
        assert response.status_code == (403 if route.permission.value > permission.value else 422), route
    for method in ("PUT", "DELETE"):
        status = send_request(secret, method, "/v1/catalogs/own?invalid=1").status_code
        assert status == (422 if permission is Permission.WRITE else 403)


@pytest.mark.parametrize("secret", ["wrong", "reader-secret", "owner-secret"])
def test_response_for_another_catalog_equals_that_for_a_missing_one(send_request, secret):
    requests = [(route.method, subpath) for route, subpath in CATALOG_ROUTES]
    requests += [(method, subpath) for method in ("GET", "PUT", "DELETE", "POST") for subpath in ("", "/", "/nothing")]
    for method, subpath in requests:
        existing, missing = (send_request(secret, method, f"/v1/catalogs/{name}{subpath}") for name in ("secret", "no"))
        assert existing.status_code == missing.status_code in (401, 403, 404)
        assert existing.text == missing.text.replace("'no'", "'secret'")
        default = send_request(secret, method, f"/v1{subpath}")
        assert (default.status_code in (401, 403, 404), "secret" in default.text) == (True, False)


def test_lists_and_metrics_have_only_the_keys_catalogs(send_request):
    for name in ("own", "secret", "no"):
        send_request("old", "GET", f"/v1/catalogs/{name}/items")
    for secret, expected_names in (("reader-secret", ["own"]), ("ro", ["own", "secret"])):
        catalogs = send_request(secret, "GET", "/v1/catalogs").json()["catalogs"]
        assert [entry["name"] for entry in catalogs] == expected_names
        metrics = send_request(secret, "GET", "/metrics").text
        assert sorted(set(re.findall(r'catalog="(.*?)"', metrics))) == expected_names
        assert 'zerobit_items{catalog="own"} 0.0' in metrics
        assert 'zerobit_catalog_request_seconds_count{catalog="own",status="200"}' in metrics
        has_service_series = any(line[0] != "#" and 'catalog="' not in line for line in metrics.splitlines())
        assert has_service_series == (secret == "ro")


def test_limited_administrator_creates_and_deletes_its_own_catalog(send_request, model):
    assert send_request("owner-secret", "PUT", "/v1/catalogs/absent", content=model.to_bytes()).status_code == 200
    assert send_request("reader-secret", "GET", "/v1/catalogs/absent/items").status_code == 200
    assert send_request("owner-secret", "DELETE", "/v1/catalogs/absent").status_code == 200


def test_requests_and_background_jobs_run_as_the_keys_name(send_request, monkeypatch):
    actors = []
    hold_lock = MaintenanceHandlers.hold_maintenance_lock
    monkeypatch.setattr(
        MaintenanceHandlers, "hold_maintenance_lock", lambda self: actors.append(get_actor()) or hold_lock(self)
    )
    for secret in ("old", "older"):
        send_request(secret, "POST", "/v1/catalogs/own/compact")
    job = send_request("owner-secret", "POST", "/v1/catalogs/own/compact?wait=false").json()
    wait_until(lambda: send_request("old", "GET", f"/v1/catalogs/own/jobs/{job['id']}").json()["state"] == "done")
    assert actors == ["api-key", "api-key-2", "Zoë"]
    assert send_request("old", "GET", f"/v1/catalogs/secret/jobs/{job['id']}").status_code == 404


@pytest.mark.parametrize(
    ("content", "expected_fragment"),
    [
        ("", "defines no key"),
        ("a = {key = hidden}", "line 1"),
        ('a = {key = "hidden"}', "a.role: Field required"),
        ('a = {key = "hidden", role = "admin"}', "'administer'"),
        ('a = {key = "hidden", role = "read", catalog = ["x"]}', "Unknown field 'a.catalog'"),
        ('a = {key = "hidden", role = "read", catalogs = "x"}', "a.catalogs"),
        ('a = {key = "hidden", role = "read", catalogs = ["*"]}', "1 to 64"),
        ('a = {key = "hidden too", role = "read"}', "without spaces"),
        ('a = {key = "taken", role = "read"}', "must differ"),
        ('api-key = {key = "hidden", role = "read"}', "must differ"),
        ('a = {key = "hidden", role = "read", catalogs = ["x"]}', "needs a workspace"),
    ],
)
def test_invalid_named_keys_stop_the_start(local, tmp_path, content, expected_fragment):
    (tmp_path / "keys.toml").write_text(content)
    with pytest.raises(InvalidInput, match=expected_fragment) as exc_info:
        create_app(local, Settings(named_keys=tmp_path / "keys.toml", api_key="taken"))
    assert "hidden" not in str(exc_info.value)
