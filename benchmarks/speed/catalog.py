"""Import and start-up."""

import itertools
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.speed.common import (
    format_count,
    format_duration,
    iter_perturbed_rows,
    print_header,
    print_row,
    time_once,
    train_synthetic_model,
)
from tests.support.processes import ServerProcess, run_cli
from zerobit_service import Catalog, Client
from zerobit_service.store.rows import split_rows

DIMS = 512


def write_feature_file(path, features, row_count):
    matrix = np.lib.format.open_memmap(path, "w+", np.float32, (row_count, features.shape[1]))
    for start, batch in zip(itertools.count(0, 8_192), iter_perturbed_rows(features, row_count, 0)):
        matrix[start : start + len(batch)] = batch
    matrix.flush()
    return path


def benchmark_importing(scale):
    (model, features), row_count = train_synthetic_model(DIMS), int(10**6 * scale)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        model.save(directory / "model.zb")
        matrix = np.load(write_feature_file(directory / "features.npy", features, row_count), mmap_mode="r")

        def iter_records():
            for start in range(0, row_count, 8_192):
                batch = matrix[start : start + 8_192]
                embeddings = model.embed(batch)
                slots = split_rows(np.hstack([model.codes(embeddings), model.compact(embeddings).view(np.uint8)]))
                yield from zip(map(str, itertools.count(start)), slots, split_rows(batch), strict=False)

        def insert_bare_rows():
            with closing(sqlite3.connect(directory / "bare.sqlite")) as database, database:
                database.execute("CREATE TABLE items (id, code, features)")
                database.executemany("INSERT INTO items VALUES (?, ?, ?)", iter_records())

        print_header("Round", "Encoding and a bare `executemany`", "`zerobit import`", "Ratio")
        for round_number in (1, 2, 3):
            baseline_seconds = time_once(insert_bare_rows)
            our_seconds = time_once(
                lambda: run_cli(
                    "import", directory / "catalog", directory / "features.npy", "--model", directory / "model.zb"
                )
            )
            print_row(
                round_number,
                format_duration(baseline_seconds),
                format_duration(our_seconds),
                f"{our_seconds / baseline_seconds:.2f}x",
            )
            (directory / "bare.sqlite").unlink()
            shutil.rmtree(directory / "catalog")


def benchmark_startup(scale):
    (model, features), row_count = train_synthetic_model(64), int(10**7 * scale)
    with tempfile.TemporaryDirectory() as directory:
        with Catalog.open(directory, model, keep_features=False) as catalog:
            catalog.import_file(write_feature_file(Path(directory, "features.npy"), features, row_count))
        print_header("Start", "Items", "First search answered", "Memory beside mapped files")
        for name in ("With the saved index", "Rebuilding the index"):
            start_time = time.perf_counter()
            with ServerProcess(directory) as server, Client(server.url) as client:
                client.search(features[0])
                startup_seconds = time.perf_counter() - start_time
                client.search_batch(features)
                status = dict(
                    line.split(":") for line in Path(f"/proc/{server.process.pid}/status").read_text().splitlines()
                )
                print_row(
                    name,
                    format_count(client.info()["items"]),
                    format_duration(startup_seconds),
                    f"{int(status['RssAnon'].split()[0]) >> 10} MiB",
                )
            shutil.rmtree(Path(directory, "zerobit-index"))
