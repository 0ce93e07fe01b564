"""Text in, answer out, with default settings, beside sentence-transformers on the same backbone."""

import csv
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from sentence_transformers import SentenceTransformer

import zerobit
from benchmarks.speed.common import format_duration, format_ratio, print_header, print_row, time_once
from tests.support.processes import ZEROBIT_COMMAND, ServerProcess
from zerobit_service import Catalog, Client

ROUND_COUNT, CLIENT_COUNT = 5, 16
PEER_SCRIPT = "from sentence_transformers import SentenceTransformer; SentenceTransformer({!r}).encode({!r})"


def compare_actions(title, peer_action, our_action, unit_count=1):
    """Print the median time per unit. The two alternate, after a first round that is not counted."""
    durations = [(time_once(peer_action), time_once(our_action)) for _ in range(ROUND_COUNT + 1)]
    peer_seconds, our_seconds = (median(column) / unit_count for column in zip(*durations[1:], strict=True))
    print_row(title, *map(format_duration, (peer_seconds, our_seconds)), format_ratio(peer_seconds / our_seconds))


def run_command(*arguments):
    subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


def benchmark_text_path(scale):
    with Path(os.environ["ZEROBIT_DATA"], "banking77.csv").open(encoding="utf-8", newline="") as file:
        rows = np.random.default_rng(0).permutation(list(csv.DictReader(file)))
    texts = [row["text"] for row in rows]
    stored_texts, queries = texts[: int(1_000 * scale)], texts[-160:]
    model = zerobit.train(zerobit.dataset_of_texts(stored_texts, classes=sorted({row["class"] for row in rows})))
    network = SentenceTransformer(model.source["backbone"], device="cpu")
    print_header("", "sentence-transformers", "zerobit", "Ratio")
    compare_actions(
        "Embed in bulk, per text",
        partial(network.encode, stored_texts),
        partial(zerobit.embed_texts, model, stored_texts),
        len(stored_texts),
    )
    with tempfile.TemporaryDirectory() as directory:
        with Catalog.open(directory, model, learn=False) as catalog:
            catalog.upsert(range(len(stored_texts)), texts=stored_texts)
            catalog.learn()
        compare_actions(
            "`zerobit search --text`, from start to exit",
            partial(run_command, sys.executable, "-c", PEER_SCRIPT.format(model.source["backbone"], queries[0])),
            partial(run_command, *ZEROBIT_COMMAND, "search", directory, "--text", queries[0]),
        )
        with ServerProcess(directory) as server, Client(server.url) as client, ThreadPoolExecutor(CLIENT_COUNT) as pool:
            for title, request, map_function in (
                ("Classify one text over HTTP", client.classify, map),
                ("Search by one text over HTTP", client.search, map),
                (f"Classify from {CLIENT_COUNT} clients, per text", client.classify, pool.map),
            ):
                compare_actions(
                    title,
                    lambda: list(map(network.encode, queries)),
                    lambda request=request, map_function=map_function: list(
                        map_function(lambda text: request(text=text), queries)
                    ),
                    len(queries),
                )
