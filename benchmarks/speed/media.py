"""Operations on texts and images, through the library, HTTP and the command line."""

import csv
import os
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest.mock import patch

import zerobit
from benchmarks.speed.common import format_duration, print_header, print_row, time_once, time_per_call
from benchmarks.speed.operations import INTERFACES
from tests.support.processes import ServerProcess, run_cli
from zerobit_service import Catalog, Client


def time_with_empty_cache(action):
    """Only the features are removed, so the first call alone exports the backbone."""
    shutil.rmtree(Path(os.environ["ZEROBIT_CACHE"], "features"), ignore_errors=True)
    return time_once(action)


def time_methods(catalog, input_type, items, queries):
    yield "Import", time_with_empty_cache(lambda: catalog.import_file(items))
    yield "First search, which loads the backbone", time_once(lambda: catalog.search(**{input_type: queries[0]}))
    yield "Search", time_per_call(lambda query: catalog.search(**{input_type: query}), queries, 1)
    yield (
        "Classify 32",
        time_per_call(lambda batch: catalog.classify_batch(**{f"{input_type}s": batch}), [queries[:32]], 1),
    )
    yield (
        "Register a class from 5",
        time_per_call(lambda batch: catalog.put_class("new", **{f"{input_type}s": batch}), [queries[:5]], 1),
    )


def time_interfaces(directory, input_type, training, items, queries):
    """Yield each interface, name and time."""
    model, catalog, flags = (
        directory / "model.zb",
        directory / "cli",
        [f"--attributes={entry}" for entry in training[1:]],
    )
    yield "Library", "Train", time_with_empty_cache(lambda: zerobit.train(zerobit.load_dataset(*training)).save(model))
    with Catalog.open(directory / "library", model, learn=False) as local_catalog:
        yield from (("Library", *entry) for entry in time_methods(local_catalog, input_type, items, queries))
    with ServerProcess(directory / "http", "--model", model, "--no-learn") as server, Client(server.url) as client:
        yield from (("HTTP", *entry) for entry in time_methods(client, input_type, items, queries))
    yield (
        "CLI",
        "Train",
        time_with_empty_cache(lambda: run_cli("train", training[0], *flags, "--out", directory / "again.zb")),
    )
    yield "CLI", "Import", time_with_empty_cache(lambda: run_cli("import", catalog, items, "--model", model))
    if input_type == "text":
        yield (
            "CLI",
            "First search, which loads the backbone",
            time_once(lambda: run_cli("search", catalog, "--text", "fee")),
        )


def benchmark_media(scale):
    data, cells = Path(os.environ["ZEROBIT_DATA"]), defaultdict(dict)
    with (data / "banking77.csv").open(newline="") as file:
        texts = [record["text"] for record in csv.DictReader(file)]
    images = [path.read_bytes() for path in sorted((data / "photos/unseen").rglob("*.jpg"))]
    inputs_by_type = {
        "text": ([data / "banking77.csv"], data / "banking77.csv", texts),
        "image": ([data / "photos/seen", data / "photos/attributes.csv"], data / "photos/unseen", images),
    }
    for input_type, inputs in inputs_by_type.items():
        with tempfile.TemporaryDirectory() as directory, patch.dict(os.environ, ZEROBIT_CACHE=f"{directory}/cache"):
            for interface, name, elapsed_seconds in time_interfaces(Path(directory), input_type, *inputs):
                cells[name][input_type, interface] = format_duration(elapsed_seconds)
    columns = [(input_type, interface) for input_type in inputs_by_type for interface in INTERFACES]
    print_header(
        "Operation",
        *(f"{interface}, {len(inputs_by_type[input_type][2]):,} {input_type}s" for input_type, interface in columns),
    )
    for name, elapsed_seconds in cells.items():
        print_row(name, *(elapsed_seconds.get(column, "") for column in columns))
