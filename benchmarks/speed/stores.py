"""A catalog beside LanceDB and pgvector, on the raw features.

A peer gets its fastest setting whose precision is within a point of an exact search's. Each store is loaded with all
cores, and then queried by a new process, one query at a time, on one core.
"""

import multiprocessing
import os
import struct
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.speed.common import (
    format_count,
    format_duration,
    iter_labeled_blends,
    print_header,
    print_row,
    time_once,
    time_per_call,
    train_bird_model,
)

K, CLASS_COUNT, QUERY_COUNT = 10, 150, 500
SIZES = 100_000, 1_000_000  # pgvector takes too long to build at the second


def read_resident_bytes(pid="self"):
    status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(status["VmRSS"].split()[0]) << 10


class ZerobitStore:
    name, settings = "zerobit, by default", [None]

    def load(self, directory, matrix, labels):
        from zerobit_service import Catalog

        with Catalog.open(directory, train_bird_model()[0], concurrent=False) as catalog:
            catalog.import_file(matrix.filename)

    def open(self, directory):
        from zerobit_service import Catalog

        catalog = Catalog.open(directory, learn=False)
        return lambda query, _: [int(hit["id"]) for hit in catalog.search(query, K)["hits"]]

    def measure_memory(self):
        return read_resident_bytes()


class LearntZerobitStore(ZerobitStore):
    name = "zerobit, learnt from 5 examples a class"

    def load(self, directory, matrix, labels):
        from zerobit_service import Catalog

        with Catalog.open(directory, train_bird_model()[0], concurrent=False) as catalog:
            for name in catalog.model.class_names:
                catalog.delete_class(name)
            examples = (matrix[np.flatnonzero(labels == label)[:5]] for label in range(CLASS_COUNT))
            catalog.put_classes([{"name": str(label), "examples": rows} for label, rows in enumerate(examples)])
            catalog.import_file(matrix.filename)
            catalog.learn()


class LanceStore(ZerobitStore):
    def __init__(self, index_type, settings, note=""):
        self.index_type, self.name, self.settings = index_type, f"LanceDB {index_type}{note}", settings

    def load(self, directory, matrix, labels):
        import lancedb.index
        import pyarrow as pa

        vectors = pa.FixedSizeListArray.from_arrays(np.asarray(matrix).ravel(), matrix.shape[1])
        table = lancedb.connect(directory).create_table("items", pa.table({"id": np.arange(len(matrix)), "v": vectors}))
        index_options = {"num_partitions": round(len(matrix) ** 0.5), "sample_rate": 32, "max_iterations": 10}
        table.create_index("v", config=getattr(lancedb.index, self.index_type)(distance_type="cosine", **index_options))

    def open(self, directory):
        import lancedb

        table = lancedb.connect(directory).open_table("items")
        table.prewarm_index("v_idx")

        def search(query, setting):
            query_builder = table.search(query).distance_type("cosine").nprobes(setting[0]).select(["id", "_distance"])
            return (
                (query_builder.refine_factor(setting[1]) if setting[1] else query_builder)
                .limit(K)
                .to_arrow()["id"]
                .to_pylist()
            )

        return search


def encode_halfvec(features):
    return struct.pack(">hh", len(features), 0) + features.astype(">f2").tobytes()


class PgvectorStore:
    name, settings = "pgvector HNSW, `halfvec`", [10, 15, 20, 30, 40, 60, 80, 120, 160, 240, 400]

    def __init__(self, url):
        self.url = url

    def load(self, directory, matrix, labels):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as database:
            database.execute(f"CREATE EXTENSION vector; CREATE TABLE items (id integer, v halfvec({matrix.shape[1]}))")
            with database.cursor().copy("COPY items FROM STDIN (FORMAT binary)") as copy:
                copy.set_types(["int4", "bytea"])
                for number, features in enumerate(matrix):
                    copy.write_row((number, encode_halfvec(features)))
            database.execute("SET maintenance_work_mem = '4GB'")
            database.execute("CREATE INDEX ON items USING hnsw (v halfvec_cosine_ops)")
            self.disk_bytes = database.execute("SELECT pg_total_relation_size('items')").fetchone()[0]

    def open(self, directory):
        import psycopg

        database, current = psycopg.connect(self.url, autocommit=True), []
        database.pgconn.prepare(b"nearest", b"SELECT id FROM items ORDER BY v <=> $1::halfvec LIMIT %d" % K)
        self.backend_pid = database.info.backend_pid
        os.sched_setaffinity(self.backend_pid, os.sched_getaffinity(0))

        def search(query, setting):
            if current != [setting]:
                database.execute(f"SET hnsw.ef_search = {setting}")
                current[:] = [setting]
            results = database.pgconn.exec_prepared(b"nearest", [encode_halfvec(query)], [1])
            return [int(results.get_value(index, 0)) for index in range(K)]

        return search

    def measure_memory(self):
        return read_resident_bytes(self.backend_pid)


def compute_precision(results, labels, query_labels):
    return 100 * np.mean([np.sum(labels[rows] == label) / K for rows, label in zip(results, query_labels, strict=True)])


def measure_queries(store, directory, queries, labels, query_labels, target_precision):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    search = store.open(directory)
    for setting in store.settings:
        if (
            precision := compute_precision([search(query, setting) for query in queries], labels, query_labels)
        ) >= target_precision:
            break
    return 1 / time_per_call(lambda query: search(query, setting), queries, 2), precision, store.measure_memory()


def compare_stores(row_count, peers):
    with tempfile.TemporaryDirectory() as name:
        features, labels = map(
            np.concatenate, zip(*iter_labeled_blends(row_count + QUERY_COUNT, CLASS_COUNT), strict=True)
        )
        np.save(path := Path(name, "features.npy"), features[QUERY_COUNT:])
        queries, query_labels, labels, matrix = (
            features[:QUERY_COUNT].copy(),
            labels[:QUERY_COUNT],
            labels[QUERY_COUNT:],
            np.load(path, "r"),
        )
        norms, nearest = np.linalg.norm(matrix, axis=1), []
        for batch in np.split(queries, 10):
            nearest += list(np.argpartition(batch @ matrix.T / -norms, K)[:, :K])
        target_precision = compute_precision(nearest, labels, query_labels) - 1
        print_row(format_count(row_count), "Exact cosine", "", f"{target_precision + 1:.1f}", "", "", "")
        for number, store in enumerate([*peers, ZerobitStore(), LearntZerobitStore()]):
            directory = Path(name, str(number))
            load_seconds = time_once(lambda store=store, directory=directory: store.load(directory, matrix, labels))
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                rate, precision, memory = pool.submit(
                    measure_queries, store, directory, queries, labels, query_labels, target_precision
                ).result()
            disk = getattr(store, "disk_bytes", 0) or sum(file.stat().st_size for file in directory.rglob("*"))
            sizes = (f"{size >> 20:,} MiB" for size in (disk, memory))
            print_row(
                format_count(row_count),
                store.name,
                f"{rate:,.0f}",
                f"{precision:.1f}",
                format_duration(load_seconds),
                *sizes,
            )


def benchmark_stores(scale):
    from tests.support.postgres import TemporaryPostgresServer

    train_bird_model()
    print_header("Items", "Store", "Queries a second", "Precision at 10", "Load", "Disk", "Memory")
    probes = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64
    lance_stores = (
        LanceStore("IvfSq", [(n, 0) for n in probes]),
        LanceStore("IvfRq", [(n, 3 * (n > 6)) for n in probes]),
        LanceStore("IvfSq", [(32, 0)], ", 32 probes"),
    )
    with TemporaryPostgresServer("-c shared_buffers=2GB -c max_wal_size=8GB") as server:
        compare_stores(int(SIZES[0] * scale), [*lance_stores, PgvectorStore(server.create_database())])
    compare_stores(int(SIZES[1] * scale), lance_stores)
