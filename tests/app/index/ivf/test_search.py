"""The default search by score, through the IVF, compared with exhaustive search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed.common import iter_blends, load_bird_dataset
from tests.support.real_models import load_and_train
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog
from zerobit_service.index.arrays import as_read_only_view, concatenate_named_chunks
from zerobit_service.index.filters import evaluator
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.ivf.ivf_build import IvfBuildConfig
from zerobit_service.index.ivf.ivf_index import IVFIndex
from zerobit_service.index.kernels import heap
from zerobit_service.index.row_mask import RowMask
from zerobit_service.index.segments import builder

ROW_COUNT = 12_000


@pytest.fixture
def low_size_thresholds(monkeypatch):
    monkeypatch.setattr(builder, "MIN_LARGE_SEGMENT_ROWS", 4_096)
    monkeypatch.setattr(ivf_build, "IVF_BUILD", IvfBuildConfig(min_vectors=4_096))


def sample_clustered_vectors(row_count, dims, cluster_count, noise, seed=0):
    rng = np.random.default_rng(seed)
    centers = np.random.default_rng(1).normal(size=(cluster_count, dims))
    points = centers[rng.integers(cluster_count, size=row_count)] + noise * rng.normal(size=(row_count, dims))
    return as_read_only_view(np.rint(points * 127 / np.abs(points).max(axis=1, keepdims=True)).astype(np.int8))


def build_ivf_index(vectors):
    return IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(vectors)))


def build_exhaustive_index(vectors):
    return IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(vectors, min_ivf_vectors=len(vectors) + 1)))


def search_rows(index, queries, k, is_allowed=None):
    min_scores = np.full(len(queries), ivf_build.NO_SCORE_THRESHOLD)
    mask = None if is_allowed is None else RowMask.from_bools(is_allowed)
    entries_by_query = np.sort(index.search(ivf_build.quantize_queries(queries), min_scores, k, mask))[:, ::-1]
    return [heap.unpack_rows(entries[entries != heap.EMPTY_ENTRY]) for entries in entries_by_query]


def compute_recalls(actual, expected):
    return np.array([np.isin(rows, hits).mean() for hits, rows in zip(actual, expected, strict=True)])


def measure_recalls(vectors, queries, is_allowed=None):
    actual = search_rows(build_ivf_index(vectors), l2_normalize(queries), 10, is_allowed)
    expected = search_rows(build_exhaustive_index(vectors), l2_normalize(queries), 10, is_allowed)
    return compute_recalls(actual, expected)


def populate_catalog(catalog, data):
    rng = np.random.default_rng(0)
    features = data.features[rng.integers(len(data.features), size=ROW_COUNT)] + rng.normal(size=(ROW_COUNT, 48))
    catalog.upsert(list(map(str, range(ROW_COUNT))), features, metadata=[{"n": row % 100} for row in range(ROW_COUNT)])
    return features


def get_hit_ids(response):
    return [hit["id"] for hit in response["hits"]]


@given(
    st.integers(1, 300),
    st.sampled_from([1, 5, 32, 47, 128, 129, 256, 384]),
    st.integers(1, 40),
    st.floats(0, 1),
    st.randoms(),
)
def test_exhaustive_search_returns_highest_allowed_cosines(row_count, dims, k, allowed_fraction, seed_source):
    rng = np.random.default_rng(seed_source.getrandbits(32))
    vectors = as_read_only_view(rng.integers(-127, 128, (row_count, dims), np.int8))
    is_allowed = rng.random(row_count) <= allowed_fraction
    queries = l2_normalize(rng.normal(size=(3, dims)))
    cosines_by_query = queries @ l2_normalize(vectors.astype(float)).T
    rows_by_query = search_rows(build_exhaustive_index(vectors), queries, k, is_allowed)
    for cosines, rows in zip(cosines_by_query, rows_by_query, strict=True):
        assert is_allowed[rows].all()
        assert len(set(rows)) == len(rows)
        np.testing.assert_allclose(cosines[rows], -np.sort(-cosines[is_allowed])[:k], atol=2e-4)


@pytest.mark.parametrize(("cluster_count", "noise"), [(5, 0.8), (300, 0.8), (1, 9.0), (40, 0.0)])
@pytest.mark.parametrize("allowed_fraction", [1, 0.5, 0.01])
def test_ivf_search_has_high_recall(cluster_count, noise, allowed_fraction):
    vectors = sample_clustered_vectors(30_000, 64, cluster_count, noise)
    is_allowed = np.random.default_rng(0).random(len(vectors)) < allowed_fraction
    in_distribution_queries = sample_clustered_vectors(80, 64, cluster_count, noise, seed=2)
    random_queries = np.random.default_rng(3).normal(size=(20, 64))
    queries = l2_normalize(np.r_[in_distribution_queries, random_queries])
    index = build_ivf_index(vectors)
    actual = search_rows(index, queries, 10, is_allowed)
    expected = search_rows(build_exhaustive_index(vectors), queries, 10, is_allowed)
    assert compute_recalls(actual, expected).mean() > 0.98
    assert [rows.tolist() for rows in actual[:5]] == [
        search_rows(index, query[None], 10, is_allowed)[0].tolist() for query in queries[:5]
    ]
    np.testing.assert_array_equal(index[np.arange(5, 900, 7)], vectors[5:900:7])


@pytest.mark.parametrize("allowed_fraction", [1, 0.5])
@pytest.mark.parametrize(("dims", "cluster_count", "noise"), [(48, 20, 0.8), (128, 100, 0.8), (128, 2, 0.05)])
def test_recall_is_high_for_out_of_distribution_queries(dims, cluster_count, noise, allowed_fraction):
    vectors = sample_clustered_vectors(20_000, dims, cluster_count, noise)
    rng = np.random.default_rng(3)
    recalls = measure_recalls(vectors, rng.normal(size=(500, dims)), rng.random(len(vectors)) < allowed_fraction)
    assert recalls.mean() >= 0.99
    assert recalls.min() >= 0.8


def test_recall_is_high_when_filter_excludes_query_cluster():
    vectors = sample_clustered_vectors(20_000, 128, 20, 0.4)
    is_in_first_cluster = l2_normalize(vectors.astype(float)) @ l2_normalize(vectors[0].astype(float)) > 0.5
    queries = vectors[is_in_first_cluster][:500].astype(float)
    assert measure_recalls(vectors, queries, ~is_in_first_cluster).mean() >= 0.99


def test_recall_is_high_when_cluster_spread_equals_query_rounding_error():
    fractions = np.random.default_rng(3).uniform(-0.5, 0.5, (500, 128))  # an int8 query has no rounding error
    queries = sample_clustered_vectors(500, 128, 5, 0.1, seed=2) + fractions
    recalls = measure_recalls(sample_clustered_vectors(20_000, 128, 5, 0.1), queries)
    assert recalls.mean() >= 0.995
    assert recalls.min() >= 0.8


def test_recall_is_high_for_real_images_of_unindexed_species(data_dir, tmp_path, monkeypatch):
    features = np.concatenate(list(iter_blends(20_000, 70, species_count=70)))
    queries = load_bird_dataset().features[load_bird_dataset().labels >= 70][::3]
    metadata = [{"n": row % 2} for row in range(len(features))]
    hit_ids_by_index = []
    for min_vectors in (ivf_build.IVF_BUILD.min_vectors, len(features) + 1):
        monkeypatch.setattr(ivf_build, "IVF_BUILD", IvfBuildConfig(min_vectors=min_vectors))
        with Catalog.open(
            tmp_path / str(min_vectors), load_and_train(data_dir / "cub100-dinov2.npz")[0], concurrent=False
        ) as catalog:
            catalog.upsert(list(map(str, range(len(features)))), features, metadata=metadata)
            catalog.compact()
            responses = [catalog.search_batch(queries), catalog.search_batch(queries, filter={"n": 0})]
            assert catalog.learn()["classes"]
            responses.append(catalog.search_batch(queries))
            hit_ids_by_index.append([list(map(get_hit_ids, response["results"])) for response in responses])
    for recalls in map(compute_recalls, *hit_ids_by_index, strict=True):
        assert recalls.mean() >= 0.995
        assert recalls.min() >= 0.8


@pytest.mark.usefixtures("low_size_thresholds")
@pytest.mark.parametrize("is_adapted", [False, True])
def test_catalog_with_ivf_matches_exhaustive_search(local, data, is_adapted):
    features = populate_catalog(local, data)
    local.delete_items(filter={"n": 7})
    local.upsert(["new", "5"], data.features[:2])
    if is_adapted:
        assert local.learn()["classes"]
    agreements = []
    for where in ({"n": {"$gte": 20}}, {"n": 3}):
        results = local.search_batch(data.features[::20], filter=where)["results"]
        expected_results = local.search_batch(data.features[::20], filter=where, shortlist=10_000)["results"]
        for result, expected_result in zip(results, expected_results, strict=True):
            has_same_ids = get_hit_ids(result) == get_hit_ids(expected_result)
            agreements.append(has_same_ids)
            if has_same_ids:
                for hit, expected_hit in zip(result["hits"], expected_result["hits"], strict=True):
                    assert hit == expected_hit | {"score": pytest.approx(expected_hit["score"], abs=1e-5)}
    assert np.mean(agreements) > 0.9
    assert [get_hit_ids(result)[0] for result in local.search_batch(data.features[:2])["results"]] == ["new", "5"]
    assert "7" not in get_hit_ids(local.search(features[7]))

    expected = local.search(class_name="class03", k=300), local.list_items(50), local.search(item="9")
    local.compact()
    assert (local.search(class_name="class03", k=300), local.list_items(50), local.search(item="9")) == expected


def test_ivf_does_not_change_class_search(tmp_path, model, data, monkeypatch):
    responses = []
    for min_vectors in (4_096, 10**9):
        monkeypatch.setattr(ivf_build, "IVF_BUILD", IvfBuildConfig(min_vectors=min_vectors))
        with Catalog.open(tmp_path / str(min_vectors), model, concurrent=False) as catalog:
            populate_catalog(catalog, data)
            draft_response = catalog.search(attributes=data.attributes[-1])
            catalog.put_class("new", data.attributes[-1])
            catalog.confirm([{"id": get_hit_ids(draft_response)[0], "not": "new"}])
            catalog.compact()
            catalog.list_classes()
            catalog.put_class("new", data.attributes[-1] ** 2)
            responses.append((draft_response, catalog.search(class_name="new", k=500)))
    assert responses[0] == responses[1]


def test_in_memory_ivf_segment_survives_merge_and_restart(tmp_path, model, data):
    assert ivf_build.IVF_BUILD.min_vectors < ROW_COUNT < builder.MIN_LARGE_SEGMENT_ROWS
    with Catalog.open(tmp_path, model, concurrent=False) as catalog:
        features = populate_catalog(catalog, data)
        catalog.upsert([f"more{row}" for row in range(2_000)], features[:2_000] + 5)
        response = catalog.search_batch(features[::100])
        assert [get_hit_ids(result)[0] for result in response["results"]] == list(map(str, range(0, ROW_COUNT, 100)))
    with Catalog.open(tmp_path) as catalog:
        assert catalog.search_batch(features[::100]) == response


@pytest.mark.usefixtures("low_size_thresholds")
def test_metadata_column_is_cached_across_merges_and_restarts(tmp_path, model, data, monkeypatch):
    build_column = evaluator._build_metadata_column
    parsed_row_counts = []

    def record_and_build_column(rows, field):
        parsed_row_counts.append(len(rows.keys))
        return build_column(rows, field)

    monkeypatch.setattr(evaluator, "_build_metadata_column", record_and_build_column)
    with Catalog.open(tmp_path, model, concurrent=False) as catalog:
        populate_catalog(catalog, data)
        catalog.delete_item("0")
        expected = catalog.list_items(filter={"n": 3})
        catalog.compact()
        assert parsed_row_counts == [ROW_COUNT, ROW_COUNT - 1]  # the merge preloads the new segment's column
        assert catalog.list_items(filter={"n": 3}) == expected
    with Catalog.open(tmp_path) as catalog:
        assert catalog.list_items(filter={"n": 3}) == expected
    assert len(parsed_row_counts) == 2

    for path in tmp_path.rglob("field-*"):
        content = path.read_bytes()
        path.write_bytes(content[:5_000] + b"\1" + content[5_001:])
    with Catalog.open(tmp_path) as catalog:
        assert catalog.list_items(filter={"n": 3}) == expected
    assert len(parsed_row_counts) == 3


def test_replicas_with_different_inverted_lists_agree(postgres, model, data):
    url = postgres.create_database()
    with Catalog.open(model=model, database_url=url, learn=False) as first_replica:
        features = populate_catalog(first_replica, data)
        first_replica.upsert([f"more{row}" for row in range(1_000)], features[:1_000] + 1)
        queries = features[:3_000] + np.random.default_rng(1).normal(size=(3_000, 48))
        with Catalog.open(database_url=url, learn=False) as second_replica:
            results = (replica.search_batch(queries)["results"] for replica in (first_replica, second_replica))
            assert sum(first != second for first, second in zip(*results, strict=True)) == 0
