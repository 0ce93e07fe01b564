"""Our exact search against approximate indexes, each at its cheapest setting with a recall of 0.99."""

import faiss
import numpy as np
from usearch.index import Index

from benchmarks.speed.common import (
    CODE_DISTRIBUTIONS,
    format_count,
    format_duration,
    format_ratio,
    make_codes,
    open_hamming_index,
    print_header,
    print_row,
    time_per_call,
)
from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.hamming.top_k import RANK_DISTANCE_SHIFT
from zerobit_service.index.thread_pool import CPU_COUNT

K, TARGET_RECALL = 10, 0.99


def build_ivf(codes):
    list_count = 2 ** round(np.log2(len(codes)) / 2)
    index = faiss.IndexBinaryIVF(faiss.IndexBinaryFlat(64), 64, list_count)
    index.train(codes[: 40 * list_count])
    index.add(codes)
    return index, "nprobe", (1, 2, 3, 4, 6, 8, 12, 16, 32, 64, 128, 256), lambda queries: index.search(queries, K)[0]


def build_multi_hash(codes, tables):
    index = faiss.IndexBinaryMultiHash(64, tables, 64 // tables)
    index.add(codes)
    return index, "nflip", (0, 1, 2, 3, 4), lambda queries: index.search(queries, K)[0]


def build_hnsw(codes):
    index = faiss.IndexBinaryHNSW(64, 16)
    index.add(codes)
    return index.hnsw, "efSearch", (10, 16, 32, 64, 128, 256, 1_024, 4_096), lambda queries: index.search(queries, K)[0]


def build_usearch(codes):
    index = Index(ndim=64, metric="hamming", dtype="b1", connectivity=16, expansion_add=40)
    index.add(np.arange(len(codes)), codes, threads=CPU_COUNT)
    return (
        index,
        "expansion_search",
        (10, 16, 32, 64, 128, 256, 1_024, 4_096),
        lambda queries: index.search(queries, K, threads=1).distances,
    )


PEERS = {
    "Faiss IVF": build_ivf,
    "Faiss multi-hash, 2 tables": lambda codes: build_multi_hash(codes, 2),
    "Faiss multi-hash, 3 tables": lambda codes: build_multi_hash(codes, 3),
    "Faiss HNSW": build_hnsw,
    "USearch": build_usearch,
}


def build_peers(distribution, row_count):
    faiss.omp_set_num_threads(CPU_COUNT)
    codes = make_codes(distribution, row_count)
    return (
        f"{format_count(row_count)} {distribution}",
        codes,
        make_codes(distribution, 4_096, seed=1),
        {name: peer(codes) for name, peer in PEERS.items()},
    )


def compare_with_peers(label, codes, queries, peers):
    faiss.omp_set_num_threads(1)
    query_batches = queries[:, None], queries.reshape(-1, 64, 8)
    with open_hamming_index(codes) as index:
        kth_distances = index.search(as_code_words(queries[:512]), K)[:, -1:] >> RANK_DISTANCE_SHIFT
        our_seconds = [
            time_per_call(lambda batch: index.search(as_code_words(batch), K, threads=1), batches, 1) / batches.shape[1]
            for batches in query_batches
        ]
    print_row(label, "zerobit", "exact", 1, format_duration(our_seconds[0]), "", format_duration(our_seconds[1]), "")
    for name, (parameter_owner, parameter_name, settings, search) in peers.items():
        for setting in settings:
            setattr(parameter_owner, parameter_name, setting)
            # Any item as near as the true tenth counts, so that ties cost a peer nothing.
            if (recall := np.mean(search(queries[:512]) <= kth_distances)) >= TARGET_RECALL:
                break
        peer_timings = [time_per_call(search, batches, 1) / batches.shape[1] for batches in query_batches]
        cells = [
            cell
            for peer_seconds, our_time in zip(peer_timings, our_seconds, strict=True)
            for cell in (format_duration(peer_seconds), format_ratio(peer_seconds / our_time))
        ]
        print_row(label, name, f"{parameter_name} {setting}", f"{recall:.3f}", *cells)


def benchmark_approximate(scale):
    print_header(
        "Codes", "Index", "Setting", "Recall", "One query", "zerobit's lead", "In batches of 64", "zerobit's lead"
    )
    for distribution in CODE_DISTRIBUTIONS:
        compare_with_peers(*build_peers(distribution, int((10**7 if distribution == "real" else 10**6) * scale)))
