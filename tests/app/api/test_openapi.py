"""Generated requests against a real server: no 500, and responses that conform to the OpenAPI document."""

import httpx
import pytest
import schemathesis
from hypothesis import given, settings
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.support.processes import ServerProcess
from zerobit_service import Client

CHECKS = [not_a_server_error, status_code_conformance, response_schema_conformance]


@pytest.fixture(scope="module")
def populated_server(tmp_path_factory, model_file, data):
    with (
        ServerProcess(tmp_path_factory.mktemp("fuzzed"), "--model", model_file) as server,
        Client(server.url) as client,
    ):
        client.upsert(list("abc"), data.features[[0, 0, 1]], metadata=[{"n": 1}] * 3)
        yield server


@pytest.fixture(scope="module")
def document(populated_server):
    return schemathesis.openapi.from_url(f"{populated_server.url}/openapi.json")


def test_successful_responses_conform_to_schema(populated_server, document, data):
    features = data.features[0].tolist()
    for method, path, body in [
        ("POST", "/v1/search", {"features": features}),
        ("POST", "/v1/classify", {"features": features, "explain": True}),
        ("POST", "/v1/encode", {"features": features}),
        *(("POST", f"/v1/{name}/batch", {"features": [features]}) for name in ("search", "classify", "encode")),
        ("POST", "/v1/duplicates", {}),
        ("PUT", "/v1/classes/{name}", {"attributes": {"attribute00": True}}),
        ("GET", "/v1/items/{id}", None),
        ("PATCH", "/v1/items/{id}", {"class": "a"}),
        ("POST", "/v1/search", {"like": "a"}),
        ("POST", "/v1/compact", None),
        *(("GET", f"/v1/{name}", None) for name in ("items", "classes", "model", "jobs")),
    ]:
        response = httpx.request(method, populated_server.url + path.format(name="a", id="a"), json=body)
        assert response.status_code == 200
        document[path][method].validate_response(response)


def test_generated_requests_cause_no_server_errors(document):
    operations = [result.ok() for result in document.get_all_operations()]
    assert len(operations) > 25
    for operation in operations:

        @settings(max_examples=2 if "refit" in operation.path else 30)  # each refit starts a process
        @given(st.one_of([operation.as_strategy(mode) for mode in schemathesis.GenerationMode]))
        def check_case(case):
            response = case.call()
            case.validate_response(response, checks=CHECKS[:1] if response.status_code == 405 else CHECKS)

        check_case()
