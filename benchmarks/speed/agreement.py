"""How often the default search differs from an exhaustive one, with the embedded and the replica margins."""

import numpy as np

from benchmarks.speed.classes import pin_to_one_core
from benchmarks.speed.common import (
    format_count,
    format_duration,
    iter_blends,
    print_header,
    print_row,
    time_per_call,
    train_bird_model,
)
from benchmarks.speed.nearest import CLASS_COUNTS, K
from zerobit.model.networks import l2_normalize
from zerobit_service.index.arrays import concatenate_named_chunks
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.ivf.ivf_index import IVFIndex

QUERY_COUNT = 5_000


def measure_agreement(row_count, class_count):
    """Yield, for each margin, the count of queries whose hits differ, and the time per query."""
    model, thresholds = train_bird_model()[0], np.full(QUERY_COUNT, ivf_build.NO_SCORE_THRESHOLD)
    quantized = np.concatenate(
        [model.compact(model.embed(batch)) for batch in iter_blends(row_count + QUERY_COUNT, class_count)]
    )
    queries = ivf_build.quantize_queries(l2_normalize(quantized[row_count:].astype(np.float32)))
    ivf_index, flat_index = (
        IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(quantized[:row_count], min_ivf_vectors)))
        for min_ivf_vectors in (None, row_count + 1)
    )
    expected = np.sort(flat_index.search(queries, thresholds, K, None))
    for widen_margins in (False, True):
        yield (np.sort(ivf_index.search(queries, thresholds, K, None, widen_margins)) != expected).any(axis=1).sum()
        with pin_to_one_core():
            elapsed_seconds = time_per_call(
                lambda query, widen_margins=widen_margins: ivf_index.search(
                    query, thresholds[:1], K, None, widen_margins
                ),
                queries[:, None],
                0.5,
            )
        yield format_duration(elapsed_seconds)


def benchmark_agreement(scale):
    print_header(
        "Items", "Classes", "Embedded: queries that differ", "Time", "Replica or shard: queries that differ", "Time"
    )
    for row_count in (int(10**5 * scale), int(10**6 * scale)):
        for class_count in CLASS_COUNTS:
            print_row(format_count(row_count), f"{class_count:,}", *measure_agreement(row_count, class_count))
