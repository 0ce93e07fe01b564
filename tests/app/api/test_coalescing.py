"""Concurrent queries by feature vector run as one batch, and each gets the response that it would get alone."""

import asyncio
import base64

import httpx
import pytest

from zerobit_service import create_app
from zerobit_service.api.coalescing import MAX_COALESCED_QUERIES, QueryCoalescer
from zerobit_service.catalog.engine import CatalogEngine
from zerobit_service.catalog.facade import get_engine
from zerobit_service.contract.queries import Encode
from zerobit_service.contract.values import to_json


@pytest.fixture
def batch_sizes(local, data, monkeypatch):
    """The number of queries of each request that the catalog executes."""
    local.upsert(list(map(str, range(100))), data.features[:100])
    sizes, execute_request = [], CatalogEngine.execute_request

    def record_size(engine, request, *args):
        sizes.append(len(request.get_input_column()[1]))
        return execute_request(engine, request, *args)

    monkeypatch.setattr(CatalogEngine, "execute_request", record_size)
    return sizes


def post_requests(catalog, requests):
    async def gather_responses():
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost/v1") as client:
            return await asyncio.gather(*(client.post(path, json=body) for path, body in requests))

    transport = httpx.ASGITransport(create_app(catalog))
    return asyncio.run(gather_responses())


def approximate_floats(value):
    if isinstance(value, dict):
        return {name: approximate_floats(entry) for name, entry in value.items()}
    if isinstance(value, list):
        return list(map(approximate_floats, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


def test_only_queries_with_equal_options_share_a_batch(local, data, batch_sizes):
    variants = [("search", {}), ("search", {"k": 3}), ("search", {"rerank": False}), ("classify", {}), ("encode", {})]
    calls = [(name, features, options) for features in data.features[::37][:3] for name, options in variants]
    responses = post_requests(local, [(name, {"features": row.tolist(), **options}) for name, row, options in calls])
    assert batch_sizes == [3] * len(variants)
    for response, (name, features, options) in zip(responses, calls, strict=True):
        assert response.json() == approximate_floats(getattr(local, name)(features, **options))


def test_batches_have_a_bounded_size(local, data, batch_sizes):
    rows = data.features[: 2 * MAX_COALESCED_QUERIES + 2]
    responses = post_requests(local, [("encode", {"features": row.tolist()}) for row in rows])
    assert sorted(batch_sizes) == [2, MAX_COALESCED_QUERIES, MAX_COALESCED_QUERIES]
    assert [response.json() for response in responses] == local.encode_batch(rows)["results"]


def test_base64_and_lists_share_a_batch(local, data, batch_sizes):
    rows = data.features[::37][:3].astype("<f4")
    vectors = [rows[0].tolist(), *(base64.b64encode(row).decode() for row in rows[1:])]
    responses = post_requests(local, [("encode", {"features": vector}) for vector in vectors])
    assert batch_sizes == [3]
    assert [response.json() for response in responses] == local.encode_batch(rows)["results"]


@pytest.mark.parametrize("invalid_value", [1e39, "1", None, True])
def test_an_invalid_value_does_not_affect_its_batch(local, data, invalid_value):
    vector = data.features[0].tolist()
    bodies = [{"features": vector}, {"features": [vector[0], invalid_value, *vector[2:]]}] * 2
    responses = post_requests(local, [("encode", body) for body in bodies])
    assert [response.status_code for response in responses] == [200, 422] * 2
    assert responses[2].json() == local.encode(data.features[0])
    assert "features[1]" in responses[1].json()["error"]["message"]


@pytest.mark.parametrize("options", [{"k": 0}, {"texts": None}, {"item": "1"}, {"mode": "keyword"}, {"like": "a"}])
def test_options_are_validated_as_those_of_a_single_query(local, data, options):
    responses = post_requests(local, [("search", {"features": data.features[0].tolist(), **options})] * 2)
    assert [response.status_code for response in responses] == [422, 422]


def test_invalid_queries_fail_alone(local, data, batch_sizes):
    valid = {"features": data.features[0].tolist()}
    bodies = [valid, {"features": [1, 2]}, valid | {"classes": ["missing"]}] * 2
    responses = post_requests(local, [("classify", body) for body in bodies])
    assert [response.status_code for response in responses] == [200, 422, 404] * 2
    assert responses[1].json() == post_requests(local, [("classify", bodies[1])])[0].json()


def test_cancelling_the_first_query_hands_the_others_back(local, data):
    async def cancel_first_query():
        coalescer, query = QueryCoalescer(), (get_engine(local), Encode, to_json({"features": data.features[0]}))
        first, second = (asyncio.create_task(coalescer.execute_query(*query)) for _ in range(2))
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.wait_for(second, 10), await coalescer.execute_query(*query)

    assert asyncio.run(cancel_first_query()) == (None, local.encode(data.features[0]))
