"""The Hamming kernels, compared with a plain popcount, Faiss and SciPy."""

import os
import subprocess
import sys

import faiss
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from tests.support import reference
from zerobit_service.index.arrays import as_code_words, concatenate_named_chunks
from zerobit_service.index.hamming import duplicates, multi_index, planner
from zerobit_service.index.hamming.duplicates import DuplicateSearchConfig, label_connected_components
from zerobit_service.index.hamming.hamming_index import HammingIndex, build_hamming_lookups
from zerobit_service.index.hamming.planner import HammingPlannerConfig
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.kernels.jit import CPU_FEATURES
from zerobit_service.index.row_mask import ALL_ROWS_BITMAP, RowMask

DISTRIBUTIONS = ["uniform", "clustered", "duplicated"]
UNLIMITED_BUDGET = 10**12


def sample_codes(distribution, row_count, bits, seed=0):
    rng = np.random.default_rng(seed)
    if distribution == "uniform":
        return rng.integers(0, 256, (row_count, bits // 8), np.uint8)
    centers = np.random.default_rng(1).random((5, bits)) < 0.5
    is_flipped = rng.random((row_count, bits)) < {"clustered": 0.04, "duplicated": 0.0005}[distribution]
    return np.packbits(centers[rng.integers(0, 5, row_count)] ^ is_flipped, axis=1)


def build_index(codes):
    code_words, bits = as_code_words(codes), 8 * codes.shape[1]
    return HammingIndex(code_words, bits, concatenate_named_chunks(build_hamming_lookups(code_words, bits)))


def unpack_ranks(ranks):
    return [(rank >> RANK_DISTANCE_SHIFT, rank & RANK_KEY_MASK) for rank in ranks.tolist() if rank != EMPTY_RESULT]


def iterate_search_options(row_count, bits):
    rng = np.random.default_rng(2)
    for k, radius, allowed_fraction in [
        (1, None, 1),
        (10, None, 1),
        (700, None, 1),
        (10, 0, 1),
        (90, bits // 3, 0.5),
        (30, None, 0.02),
    ]:
        is_allowed = None if allowed_fraction == 1 else rng.random(row_count) < allowed_fraction
        yield k, radius, is_allowed, None if is_allowed is None else RowMask.from_bools(is_allowed)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("bits", [16, 64, 128, 136, 256, 512])
@pytest.mark.parametrize("row_count", [1, 64, 5_003])
def test_scan_matches_reference(distribution, bits, row_count):
    codes = sample_codes(distribution, row_count, bits)
    queries = sample_codes(distribution, 20, bits, seed=5)
    queries[0] = codes[-1] = 0
    queries[1] = codes[0] = 255
    index = build_index(codes)
    for k, radius, is_allowed, mask in iterate_search_options(row_count, bits):
        batch_ranks = index.search(as_code_words(queries), k, radius, mask)
        for query, ranks in zip(queries[:5], batch_ranks, strict=False):
            assert unpack_ranks(ranks) == reference.find_nearest_codes(codes, query, k, radius, is_allowed)
        single_query_ranks = [index.search(as_code_words(query[None]), k, radius, mask)[0] for query in queries]
        assert np.array_equal(single_query_ranks, batch_ranks)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("bits", [16, 24, 48, 64])
@pytest.mark.parametrize("budget", [30_000, UNLIMITED_BUDGET])
def test_multi_index_matches_reference(distribution, bits, budget):
    codes = sample_codes(distribution, 6_000, bits)
    queries = np.concatenate([sample_codes(distribution, 3, bits, seed=5), ~codes[:1]])
    table_arrays = concatenate_named_chunks(multi_index.build_multi_index_tables(as_code_words(codes), bits))
    tables = multi_index.MultiIndexTables(**table_arrays)
    for k, radius, is_allowed, mask in iterate_search_options(len(codes), bits):
        all_ranks = np.empty((len(queries), k), np.int64)
        bitmap = ALL_ROWS_BITMAP if mask is None else mask.bitmap
        abandoned_queries = multi_index.search_multi_index(
            *tables, bitmap, as_code_words(queries), k, bits if radius is None else radius, budget, all_ranks
        )
        assert not len(abandoned_queries) or budget < UNLIMITED_BUDGET
        for i in np.delete(np.arange(len(queries)), abandoned_queries):
            assert unpack_ranks(all_ranks[i]) == reference.find_nearest_codes(codes, queries[i], k, radius, is_allowed)


@pytest.mark.parametrize(("bits", "query_count"), [(64, 1), (64, 70), (128, 1), (128, 70)])
def test_search_matches_faiss_for_any_thread_count(bits, query_count, monkeypatch):
    monkeypatch.setattr(planner, "HAMMING_PLANNER", HammingPlannerConfig(min_parallel_code_words=0))
    index = build_index(sample_codes("uniform", 320_001, bits))
    queries = sample_codes("uniform", query_count, bits, seed=5)
    distances, rows = index.faiss_index.search(queries, 10)
    expected_ranks = distances.astype(np.int64) << RANK_DISTANCE_SHIFT | rows
    for thread_count in (1, 3):
        assert np.array_equal(index.search(as_code_words(queries), 10, threads=thread_count), expected_ranks)


@pytest.mark.parametrize("min_multi_index_rows", [10, 10**9])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_search_keeps_ties_up_to_capacity(distribution, min_multi_index_rows, monkeypatch):
    config = HammingPlannerConfig(min_multi_index_rows=min_multi_index_rows, cost_per_result=0)
    monkeypatch.setattr(planner, "HAMMING_PLANNER", config)
    codes = sample_codes(distribution, 5_000, 64)
    queries = sample_codes(distribution, 4, 64, seed=5)
    for query, ranks in zip(queries, build_index(codes).search(as_code_words(queries), 30, capacity=90), strict=True):
        kth_distance = reference.find_nearest_codes(codes, query, 30)[-1][0]
        assert unpack_ranks(ranks) == reference.find_nearest_codes(codes, query, 90, kth_distance)


def test_index_shares_and_retains_faiss_buffer():
    codes = sample_codes("uniform", 100_000, 64)
    index = build_index(codes)
    code_words = index.code_words
    assert np.shares_memory(code_words, faiss.rev_swig_ptr(index.faiss_index.xb.data(), codes.size))
    del index
    assert np.array_equal(code_words.view(np.uint8), codes)


def test_index_uses_at_most_48_bytes_per_item():
    row_count = planner.HAMMING_PLANNER.min_multi_index_rows
    index = build_index(sample_codes("uniform", row_count, 64))
    assert index.code_words.nbytes + sum(array.nbytes for array in index.multi_index_tables) <= 48 * row_count


@pytest.mark.parametrize(("bits", "radius"), [(64, 2), (128, 1), (256, 4)])
def test_duplicate_search_compares_few_pairs(bits, radius, monkeypatch):
    compare_pairs = duplicates._compare_pairs
    pair_counts = []

    def count_and_compare_pairs(parents, code_words, nodes, bucket_ends, radius):
        pair_counts.append(np.maximum(bucket_ends - np.arange(len(bucket_ends)) - 1, 0).sum())
        compare_pairs(parents, code_words, nodes, bucket_ends, radius)

    monkeypatch.setattr(duplicates, "_compare_pairs", count_and_compare_pairs)
    label_connected_components(as_code_words(sample_codes("uniform", 100_000, bits)), radius)
    assert pair_counts
    assert sum(pair_counts) < 100_000


@pytest.mark.parametrize("bits", [64, 128])
@pytest.mark.parametrize("radius", [0, 1, 3, 8])
@pytest.mark.parametrize("max_pairwise_codes", [8, 1_024])
def test_duplicate_groups_match_connected_components(bits, radius, max_pairwise_codes, monkeypatch):
    config = DuplicateSearchConfig(max_pairwise_codes=max_pairwise_codes, pair_batch_size=1_000)
    monkeypatch.setattr(duplicates, "DUPLICATE_SEARCH", config)
    codes = sample_codes("clustered", 1_500, bits)
    adjacency = np.array([reference.compute_reference_distances(codes, code) <= radius for code in codes])
    expected_labels = connected_components(adjacency)[1]
    labels = label_connected_components(as_code_words(codes), radius)
    assert np.array_equal(labels[:, None] == labels, expected_labels[:, None] == expected_labels)


@pytest.mark.parametrize("cpu_features", ["", "+avx2"])
def test_kernels_are_correct_on_older_cpus(tmp_path, cpu_features):
    if cpu_features and cpu_features not in CPU_FEATURES:
        pytest.skip("This CPU lacks AVX2.")
    script = (
        "import tests.conftest;"
        "from tests.app.index.hamming import test_kernels;"
        "from tests.app.index.ivf import test_search;"
        "test_kernels.test_scan_matches_reference('clustered', 64, 5003);"
        "test_kernels.test_multi_index_matches_reference('clustered', 64, test_kernels.UNLIMITED_BUDGET);"
        "test_search.test_exhaustive_search_returns_highest_allowed_cosines()"
    )
    environment = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": cpu_features, "NUMBA_CACHE_DIR": str(tmp_path)}
    assert subprocess.run([sys.executable, "-c", script], env=os.environ | environment).returncode == 0
