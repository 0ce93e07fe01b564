"""Every operation through the library, HTTP and the command line, on a small catalog and a large one."""

import dataclasses
import itertools
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import zerobit
from benchmarks.speed.classes import iter_descriptions, write_blend_file
from benchmarks.speed.common import (
    format_count,
    format_duration,
    load_bird_dataset,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_bird_model,
)
from tests.support.processes import ServerProcess, run_cli
from zerobit_service import Catalog, Client

CLASS_COUNT, CONFIRMED_COUNT = 200, 100
DATASET_ARRAYS = "features", "labels", "class_names", "attributes", "attribute_names", "split"
INTERFACES = "Library", "HTTP", "CLI"


class Workload:
    """Synthetic features with metadata, and two models that read them."""

    def __init__(self, directory, row_count):
        self.directory, self.row_count, self.data, self.model = (
            directory,
            row_count,
            load_bird_dataset(),
            train_bird_model()[0],
        )
        self.training = Path(os.environ["ZEROBIT_DATA"], "cub100-dinov2.npz")
        self.features, self.metadata = directory / "features.npy", directory / "metadata.parquet"
        self.queries = np.array(write_blend_file(self.features, self.data, row_count)[:2_000])
        pq.write_table(
            pa.table(
                {"year": 1_925 + np.arange(row_count) % 100, "place": [f"site {i % 997}" for i in range(row_count)]}
            ),
            self.metadata,
        )
        self.model.save(directory / "model.zb")
        zerobit.train(self.data, "gaussian", hash="itq").save(directory / "other.zb")
        self.drafts = list(itertools.islice(iter_descriptions(self.data, 0), 2_000))

    def describe_and_confirm(self, catalog):
        extra_indices = range(CLASS_COUNT - len(self.model.class_names))
        catalog.put_classes([{"name": f"c{i}", "attributes": self.drafts[i]} for i in extra_indices])
        hits = catalog.search(class_name="c0", k=CONFIRMED_COUNT)["hits"]
        catalog.confirm([{"id": hit["id"], "class": "c0"} for hit in hits])


def list_fast_calls(catalog, workload):
    """Functions of a call index, by the name of their operation."""
    queries, drafts, names, deleted_ids = (
        workload.queries,
        workload.drafts,
        workload.model.class_names,
        itertools.count(2_000),
    )
    phrase, rename_pairs = workload.model.attribute_names[0], itertools.pairwise(f"name {i}" for i in itertools.count())
    catalog.put_class("name 0", drafts[-1])
    return {
        "Describe the catalog": lambda i: catalog.info(),
        "Encode": lambda i: catalog.encode(queries[i]),
        "Classify": lambda i: catalog.classify(queries[i]),
        "Classify and explain": lambda i: catalog.classify(queries[i], explain=True),
        "Classify 256": lambda i: catalog.classify_batch(queries[:256]),
        "Search by vector": lambda i: catalog.search(queries[i]),
        "Search by 256 vectors": lambda i: catalog.search_batch(queries[:256]),
        "Search by item": lambda i: catalog.search(item=str(i)),
        "Search with a new filter": lambda i: catalog.search(queries[i], filter={"place": f"site {i}"}),
        "Search among a predicted class": lambda i: catalog.search(queries[i], filter={"$predicted": f"c{i % 100}"}),
        "Search by class": lambda i: catalog.search(class_name=names[i % len(names)]),
        "Search by class, filtered": lambda i: catalog.search(class_name=names[i % len(names)], filter={"year": 2_000}),
        "Search by attributes": lambda i: catalog.search(attributes=drafts[i]),
        "Propose attributes for a phrase": lambda i: catalog.propose(phrase),
        "Preview a class": lambda i: catalog.preview({"name": "new", "attributes": drafts[i]}),
        "List the classes, with counts": lambda i: catalog.list_classes(),
        "List 100 items": lambda i: catalog.list_items(cursor=str(i)),
        "List 100 novel items": lambda i: catalog.list_items(filter={"$novelty": {"$gt": 0.5 + i / 10_000}}),
        "Get an item": lambda i: catalog.get_item(str(i)),
        "Upsert an item": lambda i: catalog.upsert([f"new {i}"], queries[[i]]),
        "Change an item's metadata": lambda i: catalog.update_item(str(i), {"metadata": {"year": 1}}),
        "Delete an item": lambda i: catalog.delete_item(str(next(deleted_ids))),
        "Confirm an item": lambda i: catalog.confirm([{"id": str(i), "not": "c1"}]),
        "Register a class": lambda i: catalog.put_class("new", drafts[i]),
        "Rename a class": lambda i: catalog.rename_class(*next(rename_pairs)),
    }


def time_methods(catalog, workload):
    """Yield names and times, for an empty `Catalog` or a `Client` of one."""
    output_path = workload.directory / "out"
    yield "Import", time_once(lambda: catalog.import_file(workload.features, metadata=workload.metadata))
    workload.describe_and_confirm(catalog)
    yield "Learn", time_once(catalog.learn)
    yield "Review", time_once(catalog.review)
    yield "Discover", time_once(catalog.discover)
    yield "Near-duplicate groups", time_once(lambda: catalog.duplicates(1))
    for name, action in list_fast_calls(catalog, workload).items():
        yield name, time_per_call(action, range(2_000), 0.3)
    for format in ("parquet", "csv"):
        yield f"Export as `{format}`", time_once(lambda format=format: catalog.export(output_path, format))
    yield "Compact", time_once(catalog.compact)
    yield "Refit the hash", time_once(catalog.refit_hash)
    yield "Retrain", time_once(lambda: catalog.retrain(workload.data))
    yield "Swap the model", time_once(lambda: catalog.swap_model(workload.directory / "other.zb", same_features=True))
    yield "Back up", time_once(lambda: catalog.backup(output_path))


def time_library(workload):
    directory, model, data = workload.directory, workload.model, workload.data
    with Catalog.open(directory / "catalog", model, learn=False) as catalog:
        yield from time_methods(catalog, workload)
    yield "Restore", time_once(lambda: Catalog.restore(directory / "out", directory / "catalog", overwrite=True))
    matrix = np.load(workload.features, "r")
    batches = np.array_split(matrix, -(-len(matrix) // 8_192))
    yield "Encode a file", time_once(lambda: [model.encode(batch) for batch in batches])
    classes = model.builtin_classes()
    yield "Classify a file", time_once(lambda: [model.classify(model.embed(batch), classes, 1) for batch in batches])
    test_data = np.resize(np.flatnonzero(data.split != "train"), workload.row_count // 10)
    noisy = data.features[test_data] + (matrix[: len(test_data)] - matrix[1 : len(test_data) + 1]) / 10
    test_data = dataclasses.replace(
        data, features=noisy, labels=data.labels[test_data], split=data.split[test_data], instance_attributes=None
    )
    np.savez(directory / "tests.npz", **{name: getattr(test_data, name) for name in DATASET_ARRAYS})
    yield "Evaluate a tenth as many rows", time_once(lambda: zerobit.evaluate(model, test_data))


def time_http(workload):
    with (
        ServerProcess(
            workload.directory / "catalog", "--model", workload.directory / "model.zb", "--no-learn"
        ) as server,
        Client(server.url) as client,
    ):
        yield from time_methods(client, workload)


def time_cli(workload):
    catalog, model, output_path = (workload.directory / name for name in ("catalog", "model.zb", "out"))
    commands = {
        "Import": ["import", catalog, workload.features, "--metadata", workload.metadata, "--model", model],
        "Learn": ["learn", catalog],
        "Review": ["review", catalog],
        "Discover": ["discover", catalog],
        "Describe the catalog": ["info", catalog],
        "Search by item": ["search", catalog, "--item", "0"],
        "Search by class": ["search", catalog, "--class", "c1"],
        "Export as `parquet`": ["export", catalog, output_path, "--format", "parquet"],
        "Export as `csv`": ["export", catalog, output_path, "--format", "csv"],
        "Compact": ["compact", catalog],
        "Refit the hash": ["refit", catalog],
        "Retrain": ["retrain", catalog, "--data", workload.training],
        "Swap the model": ["swap", catalog, workload.directory / "other.zb", "--same-features"],
        "Back up": ["backup", catalog, output_path],
        "Restore": ["restore", output_path, catalog, "--overwrite"],
        "Encode a file": ["encode", model, workload.features, "--out", output_path.with_suffix(".npy")],
        "Classify a file": ["classify", model, workload.features, "--out", output_path.with_suffix(".csv")],
        "Evaluate a tenth as many rows": ["evaluate", model, workload.directory / "tests.npz"],
    }
    for name, command in commands.items():
        yield name, time_once(lambda command=command: run_cli(*command, cwd=workload.directory))
        if name == "Import":
            with Catalog.open(catalog, learn=False) as local_catalog:
                workload.describe_and_confirm(local_catalog)


def print_time_table(sizes, iter_timings):
    """`iter_timings(directory, row_count)` yields each interface, operation name and time."""
    cells = defaultdict(dict)
    for row_count in sizes:
        with tempfile.TemporaryDirectory() as directory:
            for interface, name, elapsed_seconds in iter_timings(Path(directory), row_count):
                cells[name][row_count, interface] = format_duration(elapsed_seconds)
    columns = list(itertools.product(sizes, INTERFACES))
    print_header("Operation", *(f"{interface}, {format_count(row_count)}" for row_count, interface in columns))
    for name, durations in cells.items():
        print_row(name, *(durations.get(column, "") for column in columns))


def iter_timings(directory, row_count):
    workload = Workload(directory, row_count)
    for interface, measure in zip(INTERFACES, (time_library, time_http, time_cli), strict=True):
        yield from ((interface, *timing) for timing in measure(workload))
        shutil.rmtree(directory / "catalog")


def benchmark_operations(scale):
    print_time_table((10**4, int(10**6 * scale)), iter_timings)
