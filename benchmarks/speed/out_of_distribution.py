"""The default search's recall for queries that are unlike the stored items."""

import numpy as np

from benchmarks.speed.common import (
    format_count,
    iter_blends,
    load_bird_dataset,
    print_header,
    print_row,
    train_bird_model,
)
from benchmarks.speed.nearest import K
from zerobit.model.networks import l2_normalize
from zerobit_service.index.arrays import concatenate_named_chunks
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.ivf.ivf_index import IVFIndex
from zerobit_service.index.kernels import heap

STORED_SPECIES, QUERY_COUNT = 70, 1_000
CLASS_COUNTS = 12, 70, 4_000


def measure_recalls(row_count, class_count):
    """Yield the mean and the lowest recall for each kind of query."""
    model, rng = train_bird_model()[0], np.random.default_rng(0)
    batches = iter_blends(row_count + QUERY_COUNT, class_count, STORED_SPECIES)
    stored, blends = np.split(np.concatenate([model.compact(model.embed(batch)) for batch in batches]), [row_count])
    images = rng.choice(
        load_bird_dataset().features[load_bird_dataset().labels >= STORED_SPECIES], QUERY_COUNT, replace=False
    )
    indexes = [
        IVFIndex(concatenate_named_chunks(ivf_build.build_ivf_arrays(stored, min_ivf_vectors)))
        for min_ivf_vectors in (None, row_count + 1)
    ]
    thresholds = np.full(QUERY_COUNT, ivf_build.NO_SCORE_THRESHOLD)
    for vectors in (blends, model.rerank_query(model.embed(images)), rng.normal(size=blends.shape)):
        queries = ivf_build.quantize_queries(l2_normalize(vectors.astype(np.float32)))
        results, expected = (heap.unpack_rows(index.search(queries, thresholds, K, None)) for index in indexes)
        recalls = (expected[:, :, None] == results[:, None]).any(axis=2).mean(axis=1)
        yield f"{recalls.mean():.3f} ({recalls.min():.1f})"


def benchmark_out_of_distribution(scale):
    print_header("Items", "Classes", "Blends like the items", "Real images of other species", "Random vectors")
    for row_count in (int(20_000 * scale), int(200_000 * scale)):
        for class_count in CLASS_COUNTS:
            print_row(format_count(row_count), f"{class_count:,}", *measure_recalls(row_count, class_count))
