"""Labelling, auditing and reverting in a workspace's text catalog, through the library, HTTP and the command line."""

import csv
import os
from collections.abc import Callable
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import zerobit
from benchmarks.labels import read_rows
from benchmarks.speed.common import time_once, time_per_call
from benchmarks.speed.operations import INTERFACES, print_time_table
from tests.support.processes import ServerProcess, run_cli
from zerobit_service import Client, Workspace
from zerobit_service.transfer import parquet

CATALOG_NAME = "tickets"
BATCH_SIZE = 8_192


class Step(NamedTuple):
    name: str
    call: Callable  # of a `Catalog` or a `Client`, and of a query if there are `queries`
    command: tuple | None = None
    queries: list | None = None  # if given, the step changes nothing, and is repeated


class Workload:
    """Synthetic items: Banking77's texts with a ticket number, and their features with noise.

    With `multi_label`, an item has its intent and one of seven groups of intents.
    """

    def __init__(self, directory, row_count, multi_label):
        rows = read_rows(Path(os.environ["ZEROBIT_DATA"], "banking77.csv"))
        self.directory, self.row_count, self.multi_label = directory, row_count, multi_label
        self.texts, self.intents = [row["text"] for row in rows], sorted({row["class"] for row in rows})
        labels = [row["class"] for row in rows]
        if multi_label:
            labels = [[name, f"group {self.intents.index(name) % 7}"] for name in labels]
        dataset = zerobit.dataset_of_texts(self.texts, labels)
        self.model_path, self.items_path = directory / "model.zb", directory / "items.parquet"
        model = zerobit.train(dataset.select_rows(np.arange(0, len(rows), 5)))
        model.save(self.model_path)
        self._rng = np.random.default_rng(0)
        self._source_rows = self._rng.integers(len(rows), size=row_count)
        self._labels = labels
        header = parquet.build_header(model, None, is_export=False)
        parquet.write_tables(self.items_path, header, self._iter_tables(dataset.features))

    def _iter_tables(self, features):
        for start in range(0, self.row_count, BATCH_SIZE):
            rows = dict(enumerate(self._source_rows[start : start + BATCH_SIZE], start))
            noise = 0.25 * features.std(axis=0) * self._rng.standard_normal((len(rows), features.shape[1]), np.float32)
            columns = {
                "id": list(map(str, rows)),
                "text": [f"{self.texts[row]} Ticket T{index}." for index, row in rows.items()],
                "metadata": [f'{{"shard":{index % 10}}}' for index in rows],
            }
            yield parquet.build_export_table(columns, np.ones(len(rows), bool), features[list(rows.values())] + noise)

    def make_confirm_step(self, name, ids):
        labels = [self._labels[self._source_rows[int(item_id)]] for item_id in ids]
        with (path := self.directory / "labels.csv").open("w", encoding="utf-8", newline="") as file:
            cells = map("|".join, labels) if self.multi_label else labels
            csv.writer(file).writerows([("id", "class"), *zip(ids, cells, strict=True)])
        field = "classes" if self.multi_label else "class"
        entries = [{"id": item_id, field: label} for item_id, label in zip(ids, labels, strict=True)]
        return Step(name, lambda catalog: catalog.confirm(entries), ("confirm", path))


def iter_steps(workload, open_catalog):
    """`open_catalog` is a context manager, for what a step must look up before it is timed."""

    def make_revert_step(name):
        with open_catalog() as catalog:
            event_id = catalog.history(1)["events"][0]["id"]
        return Step(name, lambda catalog: catalog.revert(event_id), ("revert", event_id))

    texts, ids, names = workload.texts[::7], list(map(str, range(1_000))), workload.intents
    items_path, output_path = workload.items_path, workload.directory / "classifier.zb"
    yield Step("Import, already embedded", lambda catalog: catalog.import_file(items_path), ("import", items_path))
    yield workload.make_confirm_step("Confirm a tenth", list(map(str, range(workload.row_count // 10))))
    yield Step("Learn", lambda catalog: catalog.learn(), ("learn",))
    yield Step("Label issues", lambda catalog: catalog.label_issues(), ("label-issues",))
    yield Step("Review", lambda catalog: catalog.review(), ("review",))
    if not workload.multi_label:
        yield Step("Discover", lambda catalog: catalog.discover(), ("discover",))
    yield Step("Draw an audit of 300", lambda catalog: catalog.audit(seed=0), ("audit", "--seed", 0))
    with open_catalog() as catalog:
        audited_ids = [item["id"] for item in catalog.audit()["items"]]
    yield workload.make_confirm_step("Confirm those", audited_ids)
    yield Step("Set a policy", lambda catalog: catalog.set_policy(0.8), ("policy", "--precision", 0.8))
    yield Step("Quality", lambda catalog: catalog.quality(), ("quality",))
    yield Step("Count accepted items", lambda catalog: catalog.list_items(filter={"$accepted": True}, count=True))
    yield Step("Classify a text", lambda catalog, text: catalog.classify(text=text), None, texts)
    for mode in ("semantic", "hybrid", "keyword"):
        call = partial(lambda mode, catalog, text: catalog.search(text=text, mode=mode), mode)
        yield Step(f"Search, `{mode}`", call, ("search", "--text", texts[0], "--mode", mode), texts)
    yield Step("Search by class", lambda catalog, name: catalog.search(class_name=name), None, names)
    yield Step("Search within a `$label`", lambda c, name: c.search(item="0", filter={"$label": name}), None, names)
    yield Step("Near-duplicate groups", lambda catalog: catalog.duplicates())
    yield Step("Export the classifier", lambda catalog: catalog.classifier_file(), ("export", output_path))
    yield Step("History", lambda catalog, limit: catalog.history(limit), ("history",), [20])
    yield Step("History of an item", lambda catalog, item_id: catalog.history(item=item_id), None, ids)
    yield Step("History of a class", lambda catalog, name: catalog.history(class_name=name), None, names)
    merge_command = "merge", "--class", names[0], "--into", names[1]
    yield Step("Merge two classes", lambda catalog: catalog.merge_class(*names[:2]), merge_command)
    yield make_revert_step("Revert the merge")
    yield Step("Delete a tenth", lambda catalog: catalog.delete_items(filter={"shard": 0}))
    yield make_revert_step("Revert the deletion")
    yield Step("Erase an item", lambda catalog: catalog.delete_item("1", erase=True))


def time_steps(workload, workspace, open_catalog):
    """Yield names and times. `workspace` is a `Workspace` or a `Client`."""
    yield "Create the catalog", time_once(lambda: workspace.create_catalog(CATALOG_NAME, file=workload.model_path))
    with open_catalog() as catalog:
        for name, call, _, queries in iter_steps(workload, lambda: nullcontext(catalog)):
            action = partial(call, catalog)
            yield name, time_per_call(action, queries, 1) if queries else time_once(action)
    yield "Delete the catalog", time_once(lambda: workspace.delete_catalog(CATALOG_NAME))


def time_library(workload):
    with Workspace.open(workload.directory / "workspace", learn=False) as workspace:
        yield from time_steps(workload, workspace, lambda: workspace.open_catalog(CATALOG_NAME))


def time_http(workload):
    with (
        ServerProcess(None, "--workspace", workload.directory / "workspace", "--no-learn") as server,
        Client(server.url, catalog=CATALOG_NAME) as client,
    ):
        yield from time_steps(workload, client, lambda: nullcontext(client))


def time_cli(workload):
    directory = workload.directory / "workspace"

    def time_command(*arguments):
        return time_once(lambda: run_cli(*arguments, "--workspace", directory))

    @contextmanager
    def open_catalog():
        with Workspace.open(directory, learn=False) as workspace:
            yield workspace.open_catalog(CATALOG_NAME)

    yield "Create the catalog", time_command("catalogs", "create", CATALOG_NAME, "--from", workload.model_path)
    for name, call, command, queries in iter_steps(workload, open_catalog):
        if command:
            yield name, time_command(*command, "--catalog", CATALOG_NAME)
        elif not queries:
            with open_catalog() as catalog:
                call(catalog)
    yield "Delete the catalog", time_command("catalogs", "delete", CATALOG_NAME, "--yes")


def iter_timings(directory, row_count, multi_label):
    workload = Workload(directory, row_count, multi_label)
    for interface, measure in zip(INTERFACES, (time_library, time_http, time_cli), strict=True):
        yield from ((interface, *timing) for timing in measure(workload))


def benchmark_workflow(scale, multi_label=False):
    print_time_table((10**4, int(10**5 * scale)), partial(iter_timings, multi_label=multi_label))


def benchmark_multi_label_workflow(scale):
    benchmark_workflow(scale, multi_label=True)
