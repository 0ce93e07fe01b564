"""Measure multi-label accuracy beside one-vs-rest logistic regression, and print the tables of docs/multi-label.md.

    python -m benchmarks.multi_label DATA_DIRECTORY [--seeds 3] [--only TASK...] [--write docs/multi-label.md]

The figure is micro-F1 on the test rows. No test row is trained on or stored.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

import zerobit
from benchmarks.labels import embed_texts, read_rows
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table, get_text_embeddings, load_named_dataset
from zerobit.common.metrics import compute_micro_f1
from zerobit.evaluation.logistic import compute_one_vs_rest_f1
from zerobit_service import Catalog


class Task(NamedTuple):
    dataset: zerobit.Dataset
    training_counts: tuple[int, ...]  # the first rows are trained on, and the others are test rows


def load_nlupp_task(directory):
    """The rows are in order of their fold, so the counts are those of folds 0 and 1, and of folds 0 to 17."""
    lines = (directory / "nlupp-banking.jsonl").read_text().splitlines()
    rows = sorted(map(json.loads, lines), key=lambda row: row["fold"])
    classes = {row["class"]: row["description"] for row in read_rows(directory / "nlupp-banking-classes.csv")}
    dataset = zerobit.dataset_of_texts([row["text"] for row in rows], [row["labels"] for row in rows], classes)
    return Task(dataset, tuple(sum(row["fold"] < stop for row in rows) for stop in (2, 18)))


def load_joined_requests_task(directory):
    """Each text joins one to three random Banking77 requests, of every second intent."""
    rows, rng = read_rows(directory / "banking77.csv"), np.random.default_rng(0)
    names = sorted({row["class"] for row in rows})[::2]
    rows = [row for row in rows if row["class"] in names]
    indices = iter(rng.permutation(len(rows)))
    groups = [[rows[next(indices)] for _ in range(rng.integers(1, 4))] for _ in range(len(rows) // 3)]
    texts = [" ".join(row["text"] for row in group) for group in groups]
    return Task(zerobit.dataset_of_texts(texts, [[row["class"] for row in group] for group in groups]), (300, 1_000))


def load_hierarchy_task(directory):
    """A CLINC request has its intent and its domain."""
    data = load_named_dataset(directory, "clinc150-minilm")
    domains = {row["class"]: f"{row['domain']} domain" for row in read_rows(directory / "clinc150-domains.csv")}
    domain_names, rows = sorted(set(domains.values())), np.random.default_rng(0).permutation(len(data.labels))[:5_000]
    intents = np.array(data.class_names)[data.labels[rows]].tolist()
    dataset = zerobit.Dataset(
        data.features[rows],
        [[intent, domains[intent.replace("_", " ")]] for intent in intents],
        (*data.class_names, *domain_names),
        words=np.r_[get_text_embeddings(data), embed_texts(name.replace("_", " ") for name in domain_names)],
    )
    return Task(dataset, (600, 3_000))


def load_attribute_task(directory):
    """A photograph has those of 30 attributes that most birds of its species have. No class has a description."""
    data = zerobit.load_dataset(directory / "cub100-dinov2.npz")
    has_attribute = data.attributes > np.nanmax(data.attributes) / 2
    columns = np.flatnonzero(has_attribute.mean(axis=0) >= 0.05)[::3][:30]
    rows = np.random.default_rng(0).permutation(len(data.labels))[:4_000]
    names, label_matrix = [data.attribute_names[column] for column in columns], has_attribute[:, columns]
    dataset = zerobit.Dataset(data.features[rows], class_names=names, label_matrix=label_matrix[data.labels[rows]])
    return Task(dataset, (300, 2_000))


TASKS = {
    "nlupp": ("NLU++ banking, 48 intents", load_nlupp_task),
    "joined": ("One to three Banking77 requests, 39 intents", load_joined_requests_task),
    "hierarchy": ("CLINC, 150 intents and 10 domains", load_hierarchy_task),
    "attributes": ("CUB photographs, 30 attributes", load_attribute_task),
}


class MultiLabelTrial:
    def __init__(self, dataset, training_count, seed):
        self.dataset, self.seed = dataset, seed
        self.training_set = dataset.select_rows(np.arange(training_count))
        self.test_set = dataset.select_rows(np.arange(training_count, len(dataset.features)))

    def measure_logistic(self):
        is_test = np.arange(len(self.dataset.features)) >= len(self.training_set.features)
        dataset = replace(self.dataset, split=np.where(is_test, "test_seen", "train"))
        return 100 * compute_one_vs_rest_f1(dataset, np.flatnonzero(is_test))

    @contextmanager
    def open_catalog(self, model):
        with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, model, concurrent=False) as catalog:
            yield catalog

    def measure_catalog(self, catalog):
        results = catalog.classify_batch(self.test_set.features, 1)["results"]
        is_predicted = np.array([np.isin(self.dataset.class_names, result["labels"]) for result in results])
        return 100 * compute_micro_f1(self.test_set.label_matrix == 1, is_predicted)

    def measure_training(self):
        with self.open_catalog(zerobit.train(self.training_set, seed=self.seed)) as catalog:
            return self.measure_catalog(catalog)

    def measure_confirmations(self):
        """Return the figures of a catalog with described classes, before and after its items are confirmed."""
        training_set = self.training_set
        if training_set.words is None:
            return np.nan, np.nan
        with self.open_catalog(zerobit.train(replace(training_set, label_matrix=None), seed=self.seed)) as catalog:
            zero_shot_f1 = self.measure_catalog(catalog)
            classes = [list(compress(training_set.class_names, row)) for row in training_set.label_matrix]
            catalog.upsert(list(map(str, range(len(classes)))), training_set.features, classes=classes)
            catalog.learn()
            return zero_shot_f1, self.measure_catalog(catalog)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    options = parser.parse_args(arguments)
    results = defaultdict(list)
    for title, load_task in map(TASKS.get, options.only):
        dataset, training_counts = load_task(options.directory)
        for training_count in training_counts:
            logistic_f1 = MultiLabelTrial(dataset, training_count, 0).measure_logistic()
            for seed in range(options.seeds):
                trial = MultiLabelTrial(dataset, training_count, seed)
                figures = logistic_f1, trial.measure_training(), *trial.measure_confirmations()[::-1]
                print(seed, title, training_count, np.round(figures, 1), file=sys.stderr, flush=True)
                results[title, f"{training_count:,}"].append(figures)
    rows = (
        (*cells, *("" if np.isnan(value) else f"{value:.1f}" for value in np.mean(figures, axis=0)))
        for cells, figures in results.items()
    )
    header = "Task", "Labelled rows", "Logistic", "By `train`", "Confirmed", "Descriptions alone"
    write_tables({"multi_label": format_table([header, *rows])}, options.write)


if __name__ == "__main__":
    main()
