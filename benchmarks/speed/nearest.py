"""The default search against Faiss's indexes on the same quantized embeddings, at equal target recall."""

import tempfile
from functools import partial

import faiss
import numpy as np

from benchmarks.speed.classes import pin_to_one_core
from benchmarks.speed.common import (
    format_count,
    format_duration,
    format_ratio,
    iter_blends,
    print_header,
    print_row,
    time_per_call,
    train_bird_model,
)
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog
from zerobit_service.index.arrays import as_read_only_view, concatenate_named_chunks
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.ivf.ivf_index import IVFIndex
from zerobit_service.index.kernels import heap
from zerobit_service.index.row_mask import RowMask
from zerobit_service.index.thread_pool import CPU_COUNT

K, TARGET_RECALL, BATCH_SIZE, BATCH_COUNT = 10, 0.95, 256, 4
CLASS_COUNTS = 12, 150, 4_000
MAX_ROWS_FOR_ALL_PEERS = 10**6  # beyond it only IVF-SQ8 is built
PROBE_COUNTS = 1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128, 192, 256, 384, 512


def iter_faiss_indexes(quantized):
    """Yield a name, an index, and its search parameter: the owning object, the attribute name, and ascending values."""
    row_count, size = quantized.shape
    base, is_small = 2 ** round(np.log2(row_count) / 2), row_count <= MAX_ROWS_FOR_ALL_PEERS
    factory_strings = [f"IVF{base},SQ8"] + [
        f"IVF{4 * base},SQ8",
        f"IVF{base},RaBitQfs4,Refine(SQ8)",
        "HNSW16,SQ8",
    ] * is_small
    for factory_string in factory_strings:
        faiss.omp_set_num_threads(CPU_COUNT)
        index, is_graph = (
            faiss.index_factory(size, factory_string, faiss.METRIC_INNER_PRODUCT),
            factory_string.startswith("HNSW"),
        )
        ivf_layer = None if is_graph else faiss.extract_index_ivf(index)
        if ivf_layer:
            ivf_layer.cp.niter, ivf_layer.cp.min_points_per_centroid = 8, 1
        index.train(l2_normalize(quantized[: 32 * (ivf_layer.nlist if ivf_layer else base)].astype(np.float32)))
        for start in range(0, row_count, 1 << 17):
            index.add(l2_normalize(quantized[start : start + (1 << 17)].astype(np.float32)))
        if "Refine" in factory_string:
            index.k_factor = 3
        faiss.omp_set_num_threads(1)
        parameter = (
            (index.hnsw, "efSearch", [10 + 4 * n for n in PROBE_COUNTS])
            if is_graph
            else (ivf_layer, "nprobe", PROBE_COUNTS)
        )
        yield factory_string, index, *parameter


def compute_recall(results, expected):
    return np.mean(
        [
            np.isin(expected_rows, result_rows).mean()
            for expected_rows, result_rows in zip(expected, results, strict=True)
        ]
    )


def populate_catalog(catalog, row_count, class_count):
    """Returns batches of queries, and the items' quantized embeddings."""
    model = catalog.model
    quantized, stored_count = np.empty((row_count, model.compact_size), np.int8), 0
    for batch in iter_blends(row_count + BATCH_SIZE * BATCH_COUNT, class_count):
        if not stored_count:
            query_batches, batch = (
                batch[: BATCH_SIZE * BATCH_COUNT].reshape(BATCH_COUNT, BATCH_SIZE, -1),
                batch[BATCH_SIZE * BATCH_COUNT :],
            )
        quantized[stored_count : stored_count + len(batch)] = model.compact(model.embed(batch))
        catalog.upsert(list(map(str, range(stored_count, stored_count + len(batch)))), batch)
        stored_count += len(batch)
    catalog.compact()
    catalog.list_classes()  # a service predicts its items in the background
    return query_batches, as_read_only_view(quantized)


def measure_recalls(quantized, queries):
    """Our index, its recall with all, half and 1% of the rows passing a filter, and the unfiltered exact top k."""
    ivf_index, flat_index = (
        IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(quantized, min_ivf_vectors)))
        for min_ivf_vectors in (None, len(quantized) + 1)
    )
    draws = np.random.default_rng(0).random(len(quantized))
    masks = None, RowMask.from_bools(draws < 0.5), RowMask.from_bools(draws < 0.01)
    expected_by_mask = [search_ivf(flat_index, queries, mask) for mask in masks]
    return (
        ivf_index,
        [
            compute_recall(search_ivf(ivf_index, queries, m), expected)
            for m, expected in zip(masks, expected_by_mask, strict=True)
        ],
        expected_by_mask[0],
    )


def search_ivf(vectors, queries, mask=None):
    return heap.unpack_rows(
        vectors.search(ivf_build.quantize_queries(queries), np.full(BATCH_SIZE, ivf_build.NO_SCORE_THRESHOLD), K, mask)
    )


def measure_search(catalog, row_count, class_count):
    model, (query_batches, quantized), timings = catalog.model, populate_catalog(catalog, row_count, class_count), []

    def embed(batch):
        return model.rerank_query(model.embed(batch))

    queries = list(map(embed, query_batches))
    ivf_index, recalls, expected = measure_recalls(quantized, queries[0])
    for factory_string, index, parameter_owner, parameter_name, settings in iter_faiss_indexes(quantized):
        for setting in settings:
            setattr(parameter_owner, parameter_name, setting)
            if compute_recall(index.search(queries[0], K)[1], expected) >= TARGET_RECALL:
                candidates = [(partial(index.search, k=K), queries), (partial(search_ivf, ivf_index), queries)]
                candidates += [(catalog.search_batch, query_batches), (catalog.search_columns, query_batches)]
                candidates += [(embed, query_batches)]
                with pin_to_one_core():  # interleaved, so that drift in CPU speed affects all alike
                    rounds = [
                        [time_per_call(*candidate, 0.2) / BATCH_SIZE for candidate in candidates] for _ in range(3)
                    ]
                timings.append((*np.median(rounds, axis=0), factory_string))
                break
    peer_seconds, index_seconds, *catalog_seconds, embedding_seconds, factory_string = min(timings)
    catalog.learn()
    catalog.list_classes()
    with pin_to_one_core():
        adapted_seconds = time_per_call(catalog.search_batch, query_batches, 0.5) / BATCH_SIZE
    print_row(
        format_count(row_count),
        f"{class_count:,}",
        " / ".join(f"{value:.3f}" for value in recalls),
        factory_string,
        format_duration(peer_seconds),
        f"{format_duration(index_seconds)} ({format_ratio(peer_seconds / index_seconds)})",
        *(
            f"{format_duration(value)} ({format_ratio((peer_seconds + embedding_seconds) / value)})"
            for value in catalog_seconds
        ),
        format_duration(adapted_seconds),
    )


def benchmark_nearest(scale):
    print_header(
        "Items",
        "Classes",
        "Our recall",
        "Best Faiss index",
        "Its time",
        "Our index",
        "`search_batch`",
        "`search_columns`",
        "Learnt",
    )
    for row_count in (10**4, 10**5, 10**6, 10**7):
        for class_count in CLASS_COUNTS if row_count <= 10**7 * scale else ():
            with (
                tempfile.TemporaryDirectory() as directory,
                Catalog.open(directory, train_bird_model()[0], keep_features=False, concurrent=False) as catalog,
            ):
                measure_search(catalog, row_count, class_count)
