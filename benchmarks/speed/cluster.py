"""What PostgreSQL and Ray cost, all on this machine. Ray runs in a network namespace, which needs root."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.catalog import write_feature_file
from benchmarks.speed.common import (
    format_duration,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_synthetic_model,
)
from tests.app.index.distributed.ray_scenario import start_two_node_cluster
from tests.support.isolation import build_isolated_command, prepare_offline_ray_environment
from tests.support.postgres import TemporaryPostgresServer
from zerobit_service import Catalog


def benchmark_cluster(scale):
    with tempfile.TemporaryDirectory() as home:
        command = build_isolated_command(sys.executable, "-m", __name__, int(500_000 * scale), home)
        subprocess.run(command, env=os.environ | prepare_offline_ray_environment(Path(home)), check=True)


def measure_catalog(name, directory, path, **options):
    model, features = train_synthetic_model(64)
    numbers = list(range(3_000))
    with Catalog.open(directory, model, learn=False, **options) as catalog:
        import_seconds = time_once(lambda: catalog.import_file(path))
        catalog.compact()
        actions = (
            lambda i: catalog.search(features[i]),
            lambda i: catalog.search_batch(features[i : i + 64]),
            lambda i: catalog.upsert([str(i)], features[[i]]),
        )
        print_row(
            name,
            format_duration(import_seconds),
            *(format_duration(time_per_call(action, numbers, 1.5)) for action in actions),
        )


if __name__ == "__main__":
    row_count, home = int(sys.argv[1]), Path(sys.argv[2])
    path = write_feature_file(home / "features.npy", train_synthetic_model(64)[1], row_count)
    print_header(f"{row_count:,} items", "Import", "Search", "Batch of 64", "Upsert")
    measure_catalog("Embedded", home / "embedded", path)
    with TemporaryPostgresServer() as postgres:
        measure_catalog("PostgreSQL", home, path, database_url=postgres.create_database())
        nodes, _ = start_two_node_cluster()
        measure_catalog(
            "PostgreSQL and two Ray nodes",
            home,
            path,
            database_url=postgres.create_database(),
            ray_address=nodes.address,
        )
        nodes.shutdown()
