"""From a file of texts to a served, classified collection, and then its throughput, beside `plain_text_service`."""

import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import islice, product
from pathlib import Path

import httpx
import numpy as np

from benchmarks.labels import read_rows
from benchmarks.speed.common import format_duration, format_ratio, print_header, print_row
from benchmarks.speed.service import measure_request_rate
from tests.support.processes import ServerProcess, run_cli
from zerobit.encoders.text.encoder import DEFAULT_TEXT_BACKBONE
from zerobit_service import Client

LABEL_COUNT, QUERY_COUNT, CLIENT_COUNT = 2_000, 1_000, 16
GREETINGS = "", "Hi. ", "Hello. ", "Hey. ", "Sorry. ", "Help! "
ENDINGS = "", " Thanks.", " Cheers.", " Please."


def write_table(path, rows, row_count):
    """Write synthetic variants of the real `rows`. The first `LABEL_COUNT` are real, and keep their labels."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("id", "text", "class"))
        for index, (greeting, ending, row) in enumerate(islice(product(GREETINGS, ENDINGS, rows), row_count)):
            text = greeting + " ".join(row["text"].split()) + ending
            writer.writerow((index, text, row["class"] if index < LABEL_COUNT else ""))


@contextmanager
def serve_with_peer(table_path):
    """Yield the URL, and the prefixes under which it has the routes."""
    arguments = table_path, table_path.with_name("lance"), DEFAULT_TEXT_BACKBONE
    command = [sys.executable, "-m", "benchmarks.speed.plain_text_service", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), ("/thread", "/loop")
        finally:
            process.terminate()


@contextmanager
def serve_with_zerobit(table_path):
    """The cache is empty, so the time includes exporting the backbone."""
    model_path, catalog_path = table_path.with_name("model.zb"), table_path.with_name("catalog")
    environment = {"ZEROBIT_CACHE": str(table_path.with_name("cache"))}
    run_cli("train", table_path, "--out", model_path, env=environment)
    run_cli("import", catalog_path, table_path, "--model", model_path, env=environment)
    with ServerProcess(catalog_path, env=environment) as server, Client(server.url) as client:
        client.list_classes()  # waits until every item is predicted
        yield server.url, ("/v1",)


def measure_job(serve, table_path, queries):
    """Return the seconds until the first answer, the classify and search rates, and the accuracy in percent."""
    bodies, start_time = [json.dumps({"text": row["text"]}).encode() for row in queries], time.perf_counter()
    with serve(table_path) as (url, prefixes), httpx.Client(base_url=url + prefixes[0], timeout=60) as client:

        def classify_text(row):
            return client.post("/classify", json={"text": row["text"]}).json()["predictions"][0]["class"]

        classify_text(queries[0])
        seconds = time.perf_counter() - start_time
        accuracy = 100 * np.mean([classify_text(row) == row["class"] for row in queries])
        rates = [
            max(measure_request_rate(url, f"{prefix}/{name}", bodies, CLIENT_COUNT, 3) for prefix in prefixes)
            for name in ("classify", "search")
        ]
    return seconds, *rates, accuracy


def benchmark_whole_job(scale):
    rows = list(np.random.default_rng(0).permutation(read_rows(Path(os.environ["ZEROBIT_DATA"], "banking77.csv"))))
    row_count = int(100_000 * scale)
    with tempfile.TemporaryDirectory() as directory:
        write_table(table_path := Path(directory, "items.csv"), rows[QUERY_COUNT:], row_count)
        results = [
            measure_job(serve, table_path, rows[:QUERY_COUNT]) for serve in (serve_with_peer, serve_with_zerobit)
        ]
    seconds, classify_rates, search_rates, accuracies = zip(*results, strict=True)
    print_header(f"{row_count:,} texts", "Peer", "zerobit", "Ratio")
    print_row(
        "From the file to the first answer", *map(format_duration, seconds), format_ratio(seconds[0] / seconds[1])
    )
    for name, rates in (("Classify", classify_rates), ("Search", search_rates)):
        title = f"{name} from {CLIENT_COUNT} clients, a second"
        print_row(title, *(f"{rate:,.0f}" for rate in rates), format_ratio(rates[1] / rates[0]))
    print_row("Accuracy on held-out texts", *(f"{accuracy:.1f}" for accuracy in accuracies), "")
