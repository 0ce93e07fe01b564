"""Compare a workspace of many small text catalogs with a service of one, and print the tables of docs/workspaces.md.

    python -m benchmarks.workspaces DATA_DIRECTORY [--catalogs 100] [--postgres] [--write docs/workspaces.md]

One catalog is created empty, and given ten classes by name and 300 texts of banking77.csv. Every measured catalog is
restored from its backup, and shares no data with the others. The services run at the same time with default settings,
and take turns request by request. The memory figures need Linux.
"""

import argparse
import csv
import itertools
import re
import statistics
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table
from tests.support.postgres import TemporaryPostgresServer
from tests.support.processes import ServerProcess, wait_until
from zerobit_service import Catalog, Client

CLASS_COUNT = 10
ITEM_COUNT = 300
REQUESTS = {
    "Search by text": lambda text: ("POST", "/search", {"text": text}),
    "Search by item": lambda text: ("POST", "/search", {"item": "0"}),
    "Search by class": lambda text: ("POST", "/search", {"class": "0"}),
    "Update an item": lambda text: ("PATCH", "/items/0", {"metadata": {"note": text}}),
}


def read_texts(directory):
    """Return the names of the first classes in the file, and their texts."""
    with (directory / "banking77.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    names = list(dict.fromkeys(row["class"] for row in rows))[:CLASS_COUNT]
    texts = [row["text"] for row in rows if row["class"] in names]
    return names, texts[:: len(texts) // ITEM_COUNT][:ITEM_COUNT]


def write_template_backup(url, names, texts, path):
    with Client(url, catalog="template") as client:
        client.create_catalog("template", "text")
        client.put_classes([{"name": str(index), "text": name} for index, name in enumerate(names)])
        client.upsert(range(len(texts)), texts=texts)
        wait_until(lambda: client.info()["learnt"]["up_to_date"] and is_idle(client), 120)
        client.backup(path)
        client.delete_catalog("template")


def is_idle(client):
    return all(job["state"] != "running" for job in client.list_jobs()["jobs"])


def read_process_status(process_id, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process_id}/status").read_text())[1])


def measure_footprint(server):
    """Return the resident MiB of the server with its worker processes and without them, and its thread count."""
    process_id = server.process.pid
    child_ids = " ".join(path.read_text() for path in Path(f"/proc/{process_id}/task").glob("*/children")).split()
    server_mib, *worker_mib = (read_process_status(member, "VmRSS") / 1024 for member in (process_id, *child_ids))
    return server_mib + sum(worker_mib), server_mib, read_process_status(process_id, "Threads")


def time_request(http_client, prefix, request):
    """Return the latency in milliseconds."""
    method, path, body = request
    start_time = time.perf_counter()
    http_client.request(method, prefix + path, json=body).raise_for_status()
    return 1e3 * (time.perf_counter() - start_time)


def measure_latencies(http_client, prefix_lists, make_request, texts, request_count):
    """Return the median latency for each of `prefix_lists`. Consecutive requests go to different catalogs."""
    latencies = [[] for _ in prefix_lists]
    for index, text in zip(range(request_count), itertools.cycle(texts)):
        for service in range(len(prefix_lists)) if index % 2 else reversed(range(len(prefix_lists))):
            prefix = prefix_lists[service][index % len(prefix_lists[service])]
            latencies[service].append(time_request(http_client, prefix, make_request(text)))
    return list(map(statistics.median, latencies))


@contextmanager
def keep_catalog_busy(url, name, texts, client_count=4):
    stop_event = threading.Event()

    def embed_until_stopped():
        with Client(url, catalog=name) as client:
            while not stop_event.is_set():
                client.encode_batch(texts=texts)

    threads = [threading.Thread(target=embed_until_stopped) for _ in range(client_count)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop_event.set()
        for thread in threads:
            thread.join()


def compare_services(options, directory, resources):
    names, texts = read_texts(options.directory)
    postgres = resources.enter_context(TemporaryPostgresServer()) if options.postgres else None
    single_url, workspace_url = (postgres and postgres.create_database() for _ in range(2))
    http_client = resources.enter_context(httpx.Client(timeout=120))
    backup_path = directory / "template.backup"

    def start_server(database_url, *arguments):
        return resources.enter_context(ServerProcess(*arguments, env={"ZEROBIT_DATABASE_URL": database_url or ""}))

    workspace = start_server(workspace_url, None, "--workspace", directory / "workspace")
    write_template_backup(workspace.url, names, texts, backup_path)
    Catalog.restore(backup_path, directory / "single", database_url=single_url)
    single = start_server(single_url, directory / "single")
    with Client(workspace.url) as client:
        for index in range(options.catalogs):
            client.create_catalog(f"catalog-{index}", file=backup_path)
    prefixes = [f"{workspace.url}/v1/catalogs/catalog-{index}" for index in range(options.catalogs)]

    def format_row(title, single_value, workspace_value, digits):
        values = (f"{value:,.{digits}f}" for value in (single_value, workspace_value))
        return title, *values, f"{workspace_value / single_value:.2f}"

    header = "", "A single catalog", f"A workspace of {options.catalogs}", "Ratio"
    latency_rows = [header]
    for title, make_request in REQUESTS.items():
        measure_latencies(http_client, [[f"{single.url}/v1"], prefixes], make_request, texts, options.catalogs)
        medians = measure_latencies(
            http_client, [[f"{single.url}/v1"], prefixes], make_request, texts, options.requests
        )
        latency_rows.append(format_row(f"{title}, median ms", *medians, digits=2))
        if title == "Search by class":  # before the updates, which make the catalogs learn
            footprints = measure_footprint(single), measure_footprint(workspace)
    with keep_catalog_busy(workspace.url, "catalog-0", texts):
        for title in ("Search by text", "Search by item"):
            (median,) = measure_latencies(http_client, [prefixes[1:]], REQUESTS[title], texts, options.requests // 10)
            latency_rows.append((f"{title} while another catalog embeds in bulk", "", f"{median:,.2f}", ""))

    titles = "Resident MiB, with the encoder process", "Resident MiB of the serving process", "Its threads"
    memory_rows = [header, *(format_row(*row, digits=0) for row in zip(titles, *footprints, strict=True))]
    backup_mib = backup_path.stat().st_size / 2**20
    memory_rows.append(format_row("Stored data, MiB", backup_mib, options.catalogs * backup_mib, digits=1))
    suffix = "-postgres" if postgres else ""
    return {f"memory{suffix}": format_table(memory_rows), f"latency{suffix}": format_table(latency_rows)}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory of banking77.csv")
    parser.add_argument("--catalogs", type=int, default=100)
    parser.add_argument("--requests", type=int, default=500, help="of each type, to each service")
    parser.add_argument("--postgres", action="store_true", help="use a temporary PostgreSQL server instead of SQLite")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as directory, ExitStack() as resources:
        tables = compare_services(options, Path(directory), resources)
    write_tables(tables, options.write)


if __name__ == "__main__":
    main()
