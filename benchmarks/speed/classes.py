"""Searching for a class, beside a search by vector and one pass over the quantized embeddings."""

import itertools
import os
import statistics
import tempfile
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.speed.common import (
    format_count,
    format_duration,
    iter_blends,
    load_bird_dataset,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_bird_model,
)
from zerobit_service import Catalog
from zerobit_service.index.ivf import ivf_index


@contextmanager
def pin_to_one_core():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    ivf_index.CPU_COUNT = 1
    try:
        with threadpool_limits(1):
            yield
    finally:
        os.sched_setaffinity(0, cores)
        ivf_index.CPU_COUNT = len(cores)


def iter_descriptions(data, seed):
    """Endless blends of two real descriptions."""
    rng = np.random.default_rng(seed)
    while True:
        yield [0.6, 0.4] @ data.attributes[rng.choice(len(data.attributes), 2, replace=False)]


def write_blend_file(path, data, row_count):
    matrix = np.lib.format.open_memmap(path, "w+", np.float32, (row_count, data.features.shape[1]))
    for start, batch in zip(itertools.count(0, 8_192), iter_blends(row_count)):
        matrix[start : start + len(batch)] = batch
    matrix.flush()
    return matrix


def _iter_timings(directory, row_count, class_count):
    (model, _), data = train_bird_model(), load_bird_dataset()
    matrix, drafts = write_blend_file(directory / "features.npy", data, row_count), iter_descriptions(data, 0)
    with Catalog.open(directory / "catalog", model, keep_features=False, concurrent=False) as catalog:
        catalog.put_classes(
            [{"name": f"c{i}", "attributes": next(drafts)} for i in range(class_count - len(model.class_names))]
        )
        catalog.import_file(directory / "features.npy")
        catalog.compact()
        quantized = np.random.default_rng(0).random((row_count, model.compact_size), np.float32)

        def time_median(action, inputs):
            return statistics.median(time_once(lambda argument=argument: action(argument)) for argument in inputs)

        def register_and_search(name):
            catalog.put_class(name, next(drafts))
            catalog.search(class_name=name)

        with pin_to_one_core():
            tracemalloc.start()
            yield "Predict every item", time_once(catalog.list_classes)
            yield "Memory of that, at its peak", f"{tracemalloc.get_traced_memory()[1] >> 20} MiB"
            tracemalloc.stop()
            names = [entry["name"] for entry in catalog.list_classes()["classes"]][:200]
            yield "Search by vector", (vector_seconds := time_median(catalog.search, np.array(matrix[:200])))
            yield (
                "Search by a class, each for the first time",
                time_median(lambda name: catalog.search(class_name=name), names),
                vector_seconds,
            )
            yield (
                "One float32 matrix-vector product",
                (product_seconds := time_per_call(quantized.dot, quantized[:9], 1)),
            )
            yield (
                "Preview a description",
                time_median(lambda draft: catalog.search(attributes=draft), itertools.islice(drafts, 15)),
                product_seconds,
            )
            yield (
                "Register a class and search for it",
                time_median(register_and_search, [f"new{i}" for i in range(15)]),
                product_seconds,
            )
            yield (
                "Replace a class and search for it",
                time_median(register_and_search, [f"new{i}" for i in range(15)]),
                product_seconds,
            )
            yield (
                "Search by a class after those changes",
                time_median(lambda name: catalog.search(class_name=name), names),
                vector_seconds,
            )
    with Catalog.open(directory / "catalog", concurrent=False) as catalog:
        yield "Load the predictions after a restart", time_once(catalog.list_classes)
        yield "Export as `csv`, on both cores", time_once(lambda: catalog.export(directory / "items.csv"))


def benchmark_classes(scale):
    def format_cell(value, baseline=None):
        return (
            value
            if isinstance(value, str)
            else format_duration(value) + (f" ({value / baseline:.2f})" if baseline else "")
        )

    sizes, columns = (
        [(int(row_count * scale), class_count) for row_count, class_count in ((10**6, 200), (10**6, 10_000))],
        [],
    )
    for size in sizes:
        with tempfile.TemporaryDirectory() as directory:
            columns.append({name: format_cell(*values) for name, *values in _iter_timings(Path(directory), *size)})
    print_header(
        "One thread", *(f"{format_count(row_count)} items, {class_count:,} classes" for row_count, class_count in sizes)
    )
    for name in columns[0]:
        print_row(name, *(column[name] for column in columns))
