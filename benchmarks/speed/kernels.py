"""Exact search against Faiss's IndexBinaryFlat, over the same buffer."""

import faiss
import numpy as np

from benchmarks.speed.common import (
    CODE_DISTRIBUTIONS,
    format_count,
    format_duration,
    format_ratio,
    make_codes,
    open_hamming_index,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_synthetic_model,
)
from zerobit_service.contract import filters
from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.filters.evaluator import FilterEvaluator
from zerobit_service.index.hamming.top_k import EMPTY_RESULT, RANK_DISTANCE_SHIFT, RANK_KEY_MASK
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.thread_pool import CPU_COUNT


def time_against_faiss(index, queries, k, threads, mask=None, params=None, budget_seconds=0.3):
    """Seconds a query for Faiss and for us. `queries` is (rounds, batch, bytes)."""
    faiss.omp_set_num_threads(threads)

    def search_faiss(batch):
        return index.faiss_index.search(batch, k, params=params)

    def search_zerobit(batch):
        return index.search(as_code_words(batch), k, mask=mask, threads=threads)

    (distances, rows), ranks = search_faiss(queries[0]), search_zerobit(queries[0])
    is_filled = ranks != EMPTY_RESULT
    if not (
        np.array_equal(is_filled, rows >= 0)
        and (ranks >> RANK_DISTANCE_SHIFT == distances)[is_filled].all()
        and (ranks & RANK_KEY_MASK == rows)[is_filled].all()
    ):
        raise AssertionError("the results differ from those of Faiss")
    return [
        time_per_call(action, queries, budget_seconds) / queries.shape[1] for action in (search_faiss, search_zerobit)
    ]


def benchmark_exact(scale):
    print_header(
        "Codes", "Bits", "Items", "Batch", "Threads", "Faiss, k = 10", "zerobit", "k = 1", "10", "100", "1,000"
    )
    sizes = [(64, 100_000), (64, 10**6), (64, 10**7), (128, 10**6), (256, 10**6), (512, 10**6)]
    for distribution in CODE_DISTRIBUTIONS:
        for bits, rows in sizes if distribution == "uniform" else sizes[1:4]:
            rows, queries = int(rows * scale), make_codes(distribution, 8_192, bits, seed=1)
            with open_hamming_index(make_codes(distribution, rows, bits)) as index:
                for batch, threads in [(1, 1), (1, CPU_COUNT), (64, 1), (64, CPU_COUNT)]:
                    timings = [
                        time_against_faiss(index, queries.reshape(-1, batch, bits // 8), k, threads)
                        for k in (1, 10, 100, 1_000)
                    ]
                    print_row(
                        distribution,
                        bits,
                        format_count(rows),
                        batch,
                        threads,
                        *map(format_duration, timings[1]),
                        *(format_ratio(a / b) for a, b in timings),
                    )


def benchmark_filtered(scale):
    rows, pass_fractions = int(10**6 * scale), (0.001, 0.01, 0.1, 0.5, 0.9)
    values = np.random.default_rng(2).integers(0, 1_000, rows)
    texts, scorer = (
        [f'{{"n":{value}}}' for value in values.tolist()],
        train_synthetic_model(64)[0].scorer,
    )
    encoded = (
        np.zeros((rows, 8), np.uint8),
        np.ones((rows, len(scorer.inverse_projection)), np.int8),
        np.zeros(rows, bool),
    )
    evaluator = FilterEvaluator(
        SegmentRows.build(range(rows), [""] * rows, [None] * rows, [()] * rows, texts, encoded, scorer)
    )

    def compute_mask(where):
        return evaluator.compute_mask(where, None, lambda: None)

    first, second = (
        time_once(lambda bound=bound: compute_mask(filters.parse_filter({"n": {"$gt": bound}}))) for bound in (1, 500)
    )
    print_header("Codes", *(f"{pass_fraction:.1%} pass" for pass_fraction in pass_fractions))
    for distribution in CODE_DISTRIBUTIONS:
        queries, cells = make_codes(distribution, 4_096, seed=1)[:, None], []
        with open_hamming_index(make_codes(distribution, rows)) as index:
            for pass_fraction in pass_fractions:
                mask = compute_mask(filters.parse_filter({"n": {"$lt": 1_000 * pass_fraction}}))
                bitmap = np.packbits(values < 1_000 * pass_fraction, bitorder="little")
                selector = faiss.IDSelectorBitmap(len(bitmap), faiss.swig_ptr(bitmap))
                peer_seconds, our_seconds = time_against_faiss(
                    index, queries, 10, 1, mask, faiss.SearchParameters(sel=selector)
                )
                cells.append(f"{format_ratio(peer_seconds / our_seconds)} ({format_duration(our_seconds)})")
        print_row(distribution, *cells)
    print(f"\nFirst filter on a field: {format_duration(first)}. A later filter on it: {format_duration(second)}.")


def benchmark_growth(scale, chart_path=None):
    import matplotlib.pyplot as plt

    print_header("Codes", "Items", "Faiss", "zerobit", "Ratio", "Index bytes an item")
    figure, axes = plt.subplots(figsize=(6.4, 3.6), layout="constrained")
    for distribution in CODE_DISTRIBUTIONS:
        sizes, timings = [int(10**power * scale) for power in range(4, 9 if distribution == "uniform" else 8)], []
        for rows in sizes:
            with open_hamming_index(make_codes(distribution, rows)) as index:
                timings.append(
                    time_against_faiss(
                        index, make_codes(distribution, 8_192, seed=1)[:, None], 10, 1, budget_seconds=1.5
                    )
                )
                size = index.code_words.nbytes + sum(array.nbytes for array in index.multi_index_tables or ())
            print_row(
                distribution,
                format_count(rows),
                *map(format_duration, timings[-1]),
                format_ratio(timings[-1][0] / timings[-1][1]),
                f"{size / rows:.1f}",
            )
        if distribution == "uniform":
            axes.loglog(sizes, 1e3 * np.array(timings)[:, 0], "o-", color="grey", label="Faiss IndexBinaryFlat")
        axes.loglog(sizes, 1e3 * np.array(timings)[:, 1], "o-", label=f"zerobit, {distribution} codes")
    axes.set(xlabel="Items", ylabel="Milliseconds", title="Exact top 10: one query, one thread, 64 bits")
    axes.grid(alpha=0.3)
    axes.legend()
    if chart_path:
        figure.savefig(chart_path, dpi=110)
