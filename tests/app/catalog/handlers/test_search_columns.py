"""The columnar result of a batch of searches."""

import numpy as np
import pytest

from zerobit_service.index.segments import segment


@pytest.mark.parametrize("max_cached_id_count", [0, 10_000])
def test_columns_hold_the_hits_of_search_batch(catalog, data, model, monkeypatch, max_cached_id_count):
    monkeypatch.setattr(segment, "MAX_CACHED_ID_COUNT", max_cached_id_count)
    queries = data.features[:300]  # two batches
    assert catalog.search_columns(queries[:2], k=3)["ids"].tolist() == [[None] * 3] * 2
    catalog.upsert([f'"é{row}' for row in range(200)], data.features[::3], metadata=[{"n": n % 50} for n in range(200)])
    catalog.upsert(['"é0', "new"], data.features[:2])  # a second segment, which replaces a row of the first
    for options in (
        {"features": queries},
        {"features": queries, "rerank": False, "k": 205},
        {"features": queries, "filter": {"n": 7}},
        {"features": queries, "max_distance": 9},
        {"codes": model.encode(queries)},
        {"items": ["new", '"é5'], "filter": {"n": 5}},
    ):
        columns, k = catalog.search_columns(**options), options.get("k", 10)
        missing_hit = {"id": None, "distance": -1, "score": None}
        rows = [(result["hits"] + [missing_hit] * k)[:k] for result in catalog.search_batch(**options)["results"]]
        assert columns["ids"].tolist() == [[hit["id"] for hit in hits] for hits in rows]
        field = "score" if options.get("rerank", "codes" not in options) else "distance"
        assert set(columns) == {"ids", f"{field}s"}
        expected = np.array([[hit[field] for hit in hits] for hits in rows], float)
        np.testing.assert_allclose(columns[f"{field}s"], expected, atol=1e-5)
