"""Requests a second over loopback, beside a plain FastAPI service; then latency while heavy operations run."""

import http.client
import io
import itertools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np

from benchmarks.speed.common import (
    format_duration,
    format_ratio,
    iter_perturbed_rows,
    make_codes,
    print_header,
    print_row,
    train_synthetic_model,
)
from tests.support.processes import ServerProcess
from zerobit.training import refit_hash
from zerobit_service import Catalog, Client

DIMS = 2_048


def measure_latencies(url, path, bodies, is_finished):
    """The latency of each request, sent back to back on one connection until `is_finished()`."""
    latencies = []
    with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
        for body in itertools.cycle(bodies):
            start_time = time.perf_counter()
            connection.request("POST", path, body, {"content-type": "application/json"})
            response = connection.getresponse()
            if (content := response.read()) and response.status != 200:
                raise AssertionError(content)
            latencies.append(time.perf_counter() - start_time)
            if is_finished():
                return latencies


def measure_request_rate(url, path, bodies, connections=4, period=2):
    """The median of three periods."""
    rates = []
    for _ in range(3):
        start_time = time.perf_counter()
        with ThreadPoolExecutor(connections) as pool:
            jobs = [
                pool.submit(
                    measure_latencies,
                    url,
                    path,
                    bodies[i::connections],
                    lambda end=start_time + period: time.perf_counter() > end,
                )
                for i in range(connections)
            ]
            rates.append(sum(len(job.result()) for job in jobs) / (time.perf_counter() - start_time))
    return np.median(rates)


def encode_json_queries(queries, **fields):
    return [json.dumps({"features": query.tolist(), **fields}).encode() for query in queries]


def encode_npy(matrix):
    np.save(content := io.BytesIO(), matrix)
    return content.getvalue()


def create_populated_catalog(directory, model, features, row_count, keep_features):
    with Catalog.open(directory, model, keep_features=keep_features, learn=False) as catalog:
        numbers = map(str, itertools.count())
        for batch in iter_perturbed_rows(features, row_count, 0):
            catalog.upsert(list(itertools.islice(numbers, len(batch))), batch)
        catalog.compact()
        catalog.learn()


def pin_process(pid, cores):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with suppress(ProcessLookupError):  # it has ended meanwhile
            os.sched_setaffinity(int(thread.name), cores)


def create_random_code_catalog(directory, model, row_count):
    with Catalog.open(directory, model, learn=False) as catalog:
        catalog.upsert(list(map(str, range(row_count))), codes=make_codes("uniform", row_count))
        catalog.compact()


def measure_rate_pairs(plain_urls, plain_bodies, url, bodies, connections):
    """Return the plain service's rate and ours, in the round with the median ratio. The faster plain route counts."""
    rounds = [
        (
            max(
                measure_request_rate(plain_url, path, plain_bodies, connections, 0.3) for plain_url, path in plain_urls
            ),
            measure_request_rate(*url, bodies, connections, 0.3),
        )
        for _ in range(5)
    ]
    return sorted(rounds, key=lambda rates: rates[1] / rates[0])[2]


def measure_throughput(model, features, row_count):
    queries, cores = next(iter_perturbed_rows(features, 1_024, 1)), sorted(os.sched_getaffinity(0))
    batches = [encode_npy(batch) for batch in np.split(queries, 16)]
    default_bodies, code_bodies = encode_json_queries(queries), encode_json_queries(queries, rerank=False)
    single_thread_env = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "benchmarks.speed.plain", *map(str, (row_count, DIMS, len(model.class_names)))]
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        create_populated_catalog(Path(directory, "real"), model, features, row_count, keep_features=False)
        create_random_code_catalog(Path(directory, "random"), model, row_count)
        stack.callback(pin_process, os.getpid(), cores)
        pin_process(os.getpid(), cores[:1])  # the servers inherit this core, and size their thread pools by it
        server, random_server = (
            stack.enter_context(ServerProcess(Path(directory, name), "--no-learn", env=single_thread_env))
            for name in ("real", "random")
        )
        plain = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | single_thread_env)
        )
        stack.callback(plain.terminate)
        plain_url = plain.stdout.readline().strip()
        pin_process(os.getpid(), cores[-1:])
        print_header("Request", "Connections", "Plain, a second", "zerobit, a second", "Ratio")
        for name, url, path, bodies, connection_counts in [
            ("Search, `rerank: false`", server.url, "search", code_bodies, (1, 4, 16)),
            ("The same, random codes", random_server.url, "search", code_bodies, (1, 4, 16)),
            ("Search, reranked", server.url, "search", default_bodies, (4, 16)),
            ("Classify, 200 classes", server.url, "classify", default_bodies, (4, 16)),
            ("Search, `.npy` batches of 64, `rerank: false`", server.url, "search/batch?rerank=false", batches, (4,)),
            ("Search, `.npy` batches of 64, reranked", server.url, "search/batch", batches, (4,)),
        ]:
            plain_name, k = ("classify", 5) if path == "classify" else ("search", 10)
            plain_urls = [(plain_url, f"/{mode}/{plain_name}") for mode in ("thread", "loop")]
            plain_bodies = encode_json_queries(queries, k=k)
            for connections in connection_counts:
                plain_rate, our_rate = measure_rate_pairs(
                    plain_urls, plain_bodies, (url, f"/v1/{path}"), bodies, connections
                )
                our_rate *= 64 if bodies is batches else 1
                print_row(
                    name, connections, f"{plain_rate:,.0f}", f"{our_rate:,.0f}", format_ratio(our_rate / plain_rate)
                )


def measure_under_load(model, features, row_count):
    queries, refitted_model = next(iter_perturbed_rows(features, 2_000, 1)), refit_hash(model, features)
    searches = encode_json_queries(queries[:200])
    writes = [
        json.dumps({"items": [{"id": f"w{i}", "features": query.tolist()}]}).encode()
        for i, query in enumerate(queries[:200])
    ]
    large_npy = encode_npy(queries)
    large_json = json.dumps({"features": queries[:500].tolist()}).encode()
    with tempfile.TemporaryDirectory() as directory:
        create_populated_catalog(directory, model, features, row_count, keep_features=True)
        with ServerProcess(directory) as server, Client(server.url) as client:

            def repeat_batch(body):
                end = time.perf_counter() + 5
                return measure_latencies(
                    server.url,
                    "/v1/search/batch",
                    [body],
                    lambda: time.perf_counter() > end,
                )

            print_header("Meanwhile", "Search p50", "p99", "Upsert p50", "p99")
            for name, work in {
                "Nothing else": lambda: time.sleep(4),
                "`.npy` batches of 2,000": lambda: repeat_batch(large_npy),
                "JSON batches of 500": lambda: repeat_batch(large_json),
                "A model swap": lambda: client.swap_model(refitted_model),
            }.items():
                finished = threading.Event()
                with ThreadPoolExecutor(2) as pool:
                    jobs = [
                        pool.submit(measure_latencies, server.url, *workload, finished.is_set)
                        for workload in (("/v1/search", searches), ("/v1/items", writes))
                    ]
                    try:
                        work()
                    finally:
                        finished.set()
                print_row(
                    name, *(format_duration(value) for job in jobs for value in np.percentile(job.result(), [50, 99]))
                )


def benchmark_requests(scale):
    measure_throughput(*train_synthetic_model(DIMS), int(10**6 * scale))


def benchmark_mixed(scale):
    measure_under_load(*train_synthetic_model(DIMS), int(100_000 * scale))
