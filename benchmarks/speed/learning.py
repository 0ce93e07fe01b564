"""Learning from a collection: its time beside an import's, and what it does to searches."""

import itertools
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.speed.classes import iter_descriptions, write_blend_file
from benchmarks.speed.common import (
    format_count,
    format_duration,
    iter_labeled_blends,
    load_bird_dataset,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_bird_model,
)
from benchmarks.speed.service import encode_json_queries, measure_latencies
from tests.support.processes import ServerProcess
from zerobit_service import Catalog, Client


def _measure_p99_during(url, bodies, work):
    finished = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        searches = pool.submit(measure_latencies, url, "/v1/search", bodies, finished.is_set)
        try:
            work()
        finally:
            finished.set()
    return np.percentile(searches.result(), 99)


def confirm_true_classes(catalog, row_count, item_count):
    """Label the first items by their blend. The classes' descriptions are unrelated to the blends."""
    names = [summary["name"] for summary in catalog.list_classes()["classes"]]
    labels = itertools.chain.from_iterable(labels for _, labels in iter_labeled_blends(row_count, len(names)))
    catalog.confirm(
        [{"id": str(row), "class": names[label]} for row, label in zip(range(item_count), labels, strict=False)]
    )


def _time_searches(catalog, matrix, state):
    names = [summary["name"] for summary in catalog.list_classes()["classes"]]
    yield f"Search by vector, {state}", time_per_call(catalog.search, np.array(matrix[-2_000:]), 2)
    yield f"Search by class, {state}", time_per_call(lambda name: catalog.search(class_name=name), names, 2)


def _iter_timings(directory, row_count):
    (model, _), data = train_bird_model(), load_bird_dataset()
    matrix, drafts = write_blend_file(directory / "features.npy", data, row_count), iter_descriptions(data, 0)
    with Catalog.open(directory / "catalog", model, keep_features=False, learn=False) as catalog:
        catalog.put_classes(
            [{"name": f"c{i}", "attributes": next(drafts)} for i in range(200 - len(model.class_names))]
        )
        yield "Import", time_once(lambda: catalog.import_file(directory / "features.npy"))
        catalog.compact()
        yield from _time_searches(catalog, matrix, "before learning")
        yield "Learn, and predict every item anew", time_once(catalog.learn)
        yield "Review", time_once(catalog.review)
        yield "Discover", time_once(catalog.discover)
        confirm_true_classes(catalog, row_count, row_count // 10)
        yield "Learn, with a tenth of the items confirmed", time_once(catalog.learn)
        yield from _time_searches(catalog, matrix, "after that")
        yield "Label issues among those", time_once(catalog.label_issues)
    with ServerProcess(directory / "catalog", "--no-learn") as server, Client(server.url) as client:
        bodies = encode_json_queries(np.array(matrix[:500]))

        def discard_and_learn():
            client.discard_learning()
            client.learn()

        client.list_classes()  # waits for the predictions that follow a start
        yield "Search p99 over HTTP", _measure_p99_during(server.url, bodies, lambda: time.sleep(4))
        yield "The same while learning", _measure_p99_during(server.url, bodies, discard_and_learn)


def benchmark_learning(scale):
    sizes, columns = [int(row_count * scale) for row_count in (10**5, 10**6)], []
    for row_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            columns.append(dict(_iter_timings(Path(directory), row_count)))
    print_header("200 classes", *(f"{format_count(row_count)} items" for row_count in sizes))
    for name in columns[0]:
        print_row(name, *(format_duration(column[name]) for column in columns))
