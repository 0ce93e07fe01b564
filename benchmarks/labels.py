"""Measure what labels add, beside logistic regression on the same features, and print those tables of docs/accuracy.md.

    python -m benchmarks.labels DATA_DIRECTORY [--seeds 3] [--only TASK...] [--write docs/accuracy.md]

The rows are shuffled, and every third is a test row. Up to 4,000 others train a model from the class names alone, and
are stored. The first of them are confirmed, and the catalog learns.
"""

import argparse
import csv
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.linear_model import LogisticRegression

import zerobit
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table, get_text_embeddings, load_named_dataset
from zerobit.common.metrics import compute_calibration_error
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog

MAX_STORED_ROWS = 4_000


class Task(NamedTuple):
    features: np.ndarray
    labels: np.ndarray
    class_names: tuple[str, ...]
    words: np.ndarray


def embed_texts(texts):
    return np.asarray(zerobit.dataset_of_texts(list(texts)).features, np.float32)


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def load_task(directory, name):
    data = load_named_dataset(directory, name)
    return Task(np.asarray(data.features, np.float32), data.labels, data.class_names, get_text_embeddings(data))


def load_catch_all_task(directory, rng):
    task = load_task(directory, "clinc150-minilm")
    is_intent = task.labels % 15 == 0
    rows = np.r_[np.flatnonzero(is_intent), rng.choice(np.flatnonzero(~is_intent), 1_600, replace=False)]
    labels, words = np.where(is_intent, task.labels // 15, 10), np.r_[task.words[::15], embed_texts(["other"])]
    return Task(task.features[rows], labels[rows], (*task.class_names[::15], "other"), words)


def load_domain_task(directory, rng):
    task = load_task(directory, "clinc150-minilm")
    domains = {row["class"]: row["domain"] for row in read_rows(directory / "clinc150-domains.csv")}
    names, labels = np.unique([domains[name.replace("_", " ")] for name in task.class_names], return_inverse=True)
    words = embed_texts(name.replace("_", " ") for name in names.tolist())
    return Task(task.features, labels[task.labels], tuple(names.tolist()), words)


def load_spam_task(directory, rng):
    rows = read_rows(directory / "sms-spam.csv")[:3_000]
    names, labels = np.unique([row["class"] for row in rows], return_inverse=True)
    return Task(embed_texts(row["text"] for row in rows), labels, tuple(names.tolist()), embed_texts(names.tolist()))


TASKS = {  # the title, the loader and the label counts
    "other": ("Ten CLINC intents and “other”", load_catch_all_task, (150, 1_200)),
    "domains": ("CLINC's ten domains", load_domain_task, (150, 3_000)),
    "spam": ("SMS, spam or not", load_spam_task, (100, 1_200)),
    "banking": ("Banking77", lambda directory, _: load_task(directory, "banking77-minilm"), (300, 600, 1_200, 4_000)),
    "intents": ("CLINC150", lambda directory, _: load_task(directory, "clinc150-minilm"), ()),
    "birds": ("cub100-siglip2", lambda directory, _: load_task(directory, "cub100-siglip2"), (300, 3_900)),
}


class LabelTrial:
    def __init__(self, task, seed, rng):
        order = rng.permutation(len(task.labels))
        self.task, self.seed = task, seed
        self.test_rows, self.stored_rows = order[::3], np.delete(order, np.s_[::3])[:MAX_STORED_ROWS]

    def train_model(self, label_count=0):
        task, rows = self.task, self.stored_rows
        labels = np.where(np.arange(len(rows)) < label_count, task.labels[rows], -1)
        dataset = zerobit.Dataset(task.features[rows], labels, task.class_names, words=task.words)
        return zerobit.train(dataset, seed=self.seed)

    @contextmanager
    def open_catalog(self, model):
        with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, model, learn=False) as catalog:
            catalog.upsert(list(map(str, self.stored_rows)), self.task.features[self.stored_rows])
            yield catalog

    def confirm_rows(self, catalog, rows, labels=None):
        labels = self.task.labels[rows] if labels is None else labels
        pairs = zip(rows, labels, strict=True)
        catalog.confirm([{"id": str(row), "class": self.task.class_names[label]} for row, label in pairs])

    def measure_catalog(self, catalog):
        """The accuracy, in percent, and the calibration error."""
        results = catalog.classify_batch(self.task.features[self.test_rows], 1)["results"]
        names, confidences = zip(
            *((r["predictions"][0]["class"], r["predictions"][0]["probability"]) for r in results), strict=True
        )
        is_correct = np.array(names) == np.array(self.task.class_names)[self.task.labels[self.test_rows]]
        return 100 * is_correct.mean(), compute_calibration_error(np.array(confidences), is_correct)

    def measure_logistic(self, label_count):
        features, labels, rows = l2_normalize(self.task.features), self.task.labels, self.stored_rows[:label_count]
        peers = (LogisticRegression(alpha=1 / c, max_iter=500).fit(features[rows], labels[rows]) for c in (10, 100))
        return 100 * max(peer.score(features[self.test_rows], labels[self.test_rows]) for peer in peers)

    def measure_label_issues(self, model, rng, label_count=2_000):
        """The percentage of the first 50 label issues that are among the 5% of labels that were changed."""
        rows, class_count = self.stored_rows[:label_count], len(self.task.class_names)
        labels, changed = self.task.labels[rows].copy(), rng.choice(len(rows), len(rows) // 20, replace=False)
        labels[changed] = (labels[changed] + rng.integers(1, class_count, len(changed))) % class_count
        with self.open_catalog(model) as catalog:
            self.confirm_rows(catalog, rows, labels)
            listed_rows = [int(item["id"]) for item in catalog.label_issues(50)["items"]]
        return 100 * np.isin(listed_rows, rows[changed]).sum() / 50

    def measure_discovery(self, model, rng):
        """Count the groups with every class registered; then, without a quarter of them, the right and wrong groups."""
        names, labels = self.task.class_names, self.task.labels
        with self.open_catalog(model) as catalog:
            catalog.learn()
            group_count = len(catalog.discover(100)["groups"])
            deleted = rng.permutation(len(names))[: len(names) // 4]
            for label in deleted:
                catalog.delete_class(names[label])
            catalog.learn()
            groups = catalog.discover(100)["groups"]
        is_right = np.isin([np.bincount(labels[list(map(int, group["ids"]))]).argmax() for group in groups], deleted)
        return group_count, is_right.sum(), (~is_right).sum()

    def measure_review(self, model, round_count=4, round_size=100):
        """The accuracy after several rounds of confirming what review lists, and learning."""
        with self.open_catalog(model) as catalog:
            catalog.learn()
            for _ in range(round_count):
                self.confirm_rows(catalog, [int(item["id"]) for item in catalog.review(round_size)["items"]])
                catalog.learn()
            return self.measure_catalog(catalog)[0]


def iter_figures(directory, name, seed):
    """Yield a table's name, a row's first cells and its figures."""
    (title, load, label_counts), rng = TASKS[name], np.random.default_rng(seed)
    trial = LabelTrial(load(directory, rng), seed, rng)
    model = trial.train_model()
    with trial.open_catalog(model) as catalog:
        for label_count in label_counts:
            trial.confirm_rows(catalog, trial.stored_rows[:label_count])
            catalog.learn()
            with trial.open_catalog(trial.train_model(label_count)) as trained_catalog:
                figures = *trial.measure_catalog(catalog), *trial.measure_catalog(trained_catalog)
            yield "labels", (title, f"{label_count:,}"), (trial.measure_logistic(label_count), *figures)
    if name == "banking":
        yield (
            "label_tools",
            ("Accuracy after 400 labels from `review`, in four rounds",),
            (trial.measure_review(model),),
        )
        yield (
            "label_tools",
            ("Changed labels among the first 50 label issues",),
            (trial.measure_label_issues(model, rng),),
        )
    if name not in ("other", "spam"):
        yield "discovery", (title,), trial.measure_discovery(model, np.random.default_rng(seed))


HEADERS = {
    "labels": ("Task", "Labels", "Logistic", "Confirmed", "Calibration error", "By `train`", "Calibration error"),
    "label_tools": ("Banking77", "Percent"),
    "discovery": ("Task", "Groups, with every class registered", "Without a quarter: right groups", "Wrong groups"),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    results = defaultdict(lambda: defaultdict(list))
    for name in options.only:
        for seed in range(options.seeds):
            for table, cells, figures in iter_figures(options.directory, name, seed):
                print(seed, *cells, np.round(figures, 3), file=sys.stderr, flush=True)
                results[table][cells].append(figures)

    def format_row(table, cells, figures):
        means = np.mean(figures, axis=0)
        return *cells, *(f"{value:.3f}" if table == "labels" and value < 1 else f"{value:.1f}" for value in means)

    write_tables(
        {
            table: format_table([HEADERS[table], *(format_row(table, *row) for row in rows.items())])
            for table, rows in results.items()
        },
        options.write,
    )


if __name__ == "__main__":
    main()
