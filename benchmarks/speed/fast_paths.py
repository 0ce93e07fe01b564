"""What each HTTP fast path gains: the server's CPU time per search with all of them, and with one switched off."""

import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

from benchmarks.speed.common import format_duration, iter_perturbed_rows, print_header, print_row, train_synthetic_model
from benchmarks.speed.service import create_populated_catalog, encode_json_queries, measure_latencies
from tests.support import processes

ROUND_COUNT, ROUND_SECONDS = 7, 0.7
# Python source that the server runs before it starts.
PATCHES = {
    "Nothing": "",
    "The router bypass": "middleware.RequestMiddleware.direct_routes = property(lambda _: {}, lambda *_: None)",
    "The vector parser": "parsing.split_vector_body = lambda _: None",
    "Connection timeouts": "server.UVICORN_OPTIONS['http'] = 'httptools'",
}
SCRIPT = "from zerobit_service.api import middleware, parsing, server; from zerobit_service.cli import main\n{}\nmain()"


def read_cpu_seconds(pid):
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def measure_cpu_per_request(server, bodies):
    start_cpu, deadline = read_cpu_seconds(server.process.pid), time.perf_counter() + ROUND_SECONDS
    latencies = measure_latencies(server.url, "/v1/search", bodies, lambda: time.perf_counter() > deadline)
    return (read_cpu_seconds(server.process.pid) - start_cpu) / len(latencies)


def measure_variants(dims, row_count):
    """The median CPU seconds per request of each of PATCHES, in interleaved rounds."""
    model, features = train_synthetic_model(dims)
    bodies = encode_json_queries(next(iter_perturbed_rows(features, 256, 1)))
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1"))
        servers = []
        for source in PATCHES.values():
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            create_populated_catalog(directory, model, features, row_count, keep_features=False)
            with patch.object(processes, "ZEROBIT_COMMAND", [sys.executable, "-c", SCRIPT.format(source)]):
                servers.append(stack.enter_context(processes.ServerProcess(directory, "--no-learn")))
        rounds = [[measure_cpu_per_request(server, bodies) for server in servers] for _ in range(ROUND_COUNT)]
    return [statistics.median(timings) for timings in zip(*rounds, strict=True)]


def benchmark_fast_paths(scale):
    columns = [measure_variants(dims, int(10_000 * scale)) for dims in (384, 2_048)]
    print_header("Switched off", "384 values", "2,048 values")
    for index, name in enumerate(PATCHES):
        print_row(name, *(f"{format_duration(column[index])} ({column[index] / column[0]:.2f})" for column in columns))
