"""Simulate audits through a Catalog, and print the tables of docs/quality.md.

    python -m benchmarks.audits DATA_DIRECTORY [--seeds 3] [--audits 70] [--only TABLE...] [--write docs/quality.md]

A fifth of the traffic is of no class. The rows are shuffled, and every third is new traffic, which the catalog never
stores. The others train a model from the class names alone, and are stored. The first 1,200 are confirmed.
"""

import argparse
import sys
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from benchmarks.labels import LabelTrial, Task, embed_texts, load_task, read_rows
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table
from zerobit.classifier.sample import NO_CLASS

LABEL_COUNT = 1_200
PRECISION = 0.95


def load_banking_task(directory, rng):
    task = load_task(directory, "banking77-minilm")
    classes = np.sort(rng.choice(len(task.class_names), 40, replace=False))
    is_registered = np.isin(task.labels, classes)
    other_rows = rng.choice(np.flatnonzero(~is_registered), is_registered.sum() // 4, replace=False)
    rows = np.r_[np.flatnonzero(is_registered), other_rows]
    labels = np.where(is_registered, np.searchsorted(classes, task.labels), NO_CLASS)
    return Task(task.features[rows], labels[rows], tuple(task.class_names[i] for i in classes), task.words[classes])


def load_clinc_task(directory, rng):
    task = load_task(directory, "clinc150-minilm")
    other_features = embed_texts(row["text"] for row in read_rows(directory / "clinc150-out-of-scope.csv"))
    rows = rng.choice(len(task.labels), 4 * len(other_features), replace=False)
    labels = np.r_[task.labels[rows], np.full(len(other_features), NO_CLASS)]
    return task._replace(features=np.r_[task.features[rows], other_features], labels=labels)


TASKS = {"Banking77, 40 intents": load_banking_task, "CLINC150": load_clinc_task}


class AuditTrial(LabelTrial):
    def __init__(self, task, seed, rng):
        super().__init__(task, seed, rng)
        self.rng, self.model = rng, self.train_model()
        self.true_names = np.array([*task.class_names, None, None], object)[task.labels]

    def confirm_ids(self, catalog, ids):
        names = self.true_names[list(map(int, ids))]
        catalog.confirm([{"id": i, "class": name, "none": name is None} for i, name in zip(ids, names, strict=True)])

    @contextmanager
    def open_labeled_catalog(self, keep_labeled_items=False):
        """Without the labelled items, no audit draws one and learns again, so all audits share one classifier."""
        with self.open_catalog(self.model) as catalog:
            labeled_ids = list(map(str, self.stored_rows[:LABEL_COUNT]))
            self.confirm_ids(catalog, labeled_ids)
            catalog.learn()
            if not keep_labeled_items:
                catalog.delete_items(labeled_ids)
            catalog.set_policy(PRECISION)
            yield catalog

    @contextmanager
    def draw_audit(self, catalog, size):
        """Yield the drawn items that need a label. Afterwards their labels are removed, and the audit is discarded."""
        items = catalog.audit(size, seed=int(self.rng.integers(2**63)))["items"]
        items = [item for item in items if not (item["class"] or item.get("none"))]
        yield items
        catalog.confirm([{"id": item["id"], "class": None} for item in items])
        catalog.discard_audit()
        catalog.compact(erase_history=True)  # drawing an item that once had a label would make the catalog learn again

    def score_results(self, results, rows, interval):
        """In percent: whether the precision holds, the share accepted, whether `interval` holds the accuracy."""
        is_correct = np.array([result["predictions"][0]["class"] for result in results]) == self.true_names[rows]
        is_accepted = np.array([result["accepted"] for result in results])
        accuracy = is_correct[self.task.labels[rows] >= 0].mean()
        has_precision = is_correct[is_accepted].sum() >= PRECISION * is_accepted.sum()
        return 100 * has_precision, 100 * is_accepted.mean(), 100 * (interval["low"] <= accuracy <= interval["high"])

    def measure_audit(self, catalog):
        """`score_results` on the unlabelled stored items and on new traffic, and the interval's half width."""
        interval, rows = catalog.quality()["accuracy"], self.stored_rows[LABEL_COUNT:]
        stored = self.score_results(catalog.classify_batch(items=list(map(str, rows)), k=1)["results"], rows, interval)
        results = catalog.classify_batch(self.task.features[self.test_rows], 1)["results"]
        return stored, self.score_results(results, self.test_rows, interval), 50 * (interval["high"] - interval["low"])

    def iter_audit_figures(self, audit_count, keep_labeled_items=False):
        with self.open_labeled_catalog(keep_labeled_items) as catalog:
            for size in (300, 600) * audit_count:
                with self.draw_audit(catalog, size) as items:
                    self.confirm_ids(catalog, [item["id"] for item in items])
                    stored, new, margin = self.measure_audit(catalog)
                yield str(size), (*new, margin) if keep_labeled_items else (*np.ravel([stored, new], "F"), margin)

    def iter_skipping_figures(self, audit_count):
        def is_error(item):
            return item["predicted"]["class"] != self.true_names[int(item["id"])]

        behaviours = {
            "Stops half-way": lambda index, item: index < 300,
            "Skips a random tenth": lambda index, item: self.rng.random() > 0.1,
            "Skips half of the errors": lambda index, item: not is_error(item) or self.rng.random() > 0.5,
            "Skips every error": lambda index, item: not is_error(item),
        }
        with self.open_labeled_catalog() as catalog:
            for title, is_labeled in [*behaviours.items()] * audit_count:
                with self.draw_audit(catalog, 600) as items:
                    self.confirm_ids(catalog, [item["id"] for i, item in enumerate(items) if is_labeled(i, item)])
                    stored, _, margin = self.measure_audit(catalog)
                yield title, (*stored, margin)

    def iter_drift_figures(self, audit_count):
        labels = self.task.labels[self.test_rows]
        is_common = (labels >= 0) & (labels < len(self.task.class_names) / 10)
        weights_by_traffic = {
            "Unchanged": np.ones(len(labels)),
            "40% of no class": np.where(labels == NO_CLASS, 8 / 3, 1),
            "60% of no class": np.where(labels == NO_CLASS, 6, 1),
            "A tenth of the classes four times as frequent": np.where(is_common, 4, 1),
        }
        with self.open_labeled_catalog() as catalog:
            for _ in range(audit_count):
                with self.draw_audit(catalog, 300):
                    for title, weights in weights_by_traffic.items():
                        rows = self.rng.choice(self.test_rows, 1_000, p=weights / weights.sum())
                        catalog.classify_batch(self.task.features[rows], 1)
                        yield title, (100 * catalog.quality()["drift"]["drifted"],)


FIGURE_NAMES = "Precision holds", "Accepted", "Interval holds"
TABLES = {  # the header after "Task", and the figures of a trial for the number of audits
    "audits": (
        ("Audit", *(f"{name}, {rows}" for name in FIGURE_NAMES for rows in ("stored", "new")), "±"),
        AuditTrial.iter_audit_figures,
    ),
    "relearning": (("Audit", *FIGURE_NAMES, "±"), lambda trial, count: trial.iter_audit_figures(count // 20, True)),
    "skipping": (("The person", *FIGURE_NAMES, "±"), lambda trial, count: trial.iter_skipping_figures(count // 5)),
    "drift": (("Traffic", "Drift reported"), lambda trial, count: trial.iter_drift_figures(count // 3)),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--audits", type=int, default=70, help="for each seed and size; the slower tables run fewer")
    parser.add_argument("--only", nargs="+", choices=TABLES, default=TABLES)
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    results = defaultdict(lambda: defaultdict(list))
    for title, load in TASKS.items():
        for seed in range(options.seeds):
            rng = np.random.default_rng(seed)
            trial = AuditTrial(load(options.directory, rng), seed, rng)
            for table in options.only:
                rows = defaultdict(list)
                for cell, figures in TABLES[table][1](trial, options.audits):
                    rows[cell].append(figures)
                for cell, figures in rows.items():
                    print(seed, title, table, cell, np.mean(figures, axis=0).round(1), file=sys.stderr, flush=True)
                    results[table][title, cell] += figures

    def format_results(table, rows):
        header = "Task", TABLES[table][0][0], "Audits", *TABLES[table][0][1:]
        means = [(*cells, str(len(runs)), *map("{:.1f}".format, np.mean(runs, axis=0))) for cells, runs in rows.items()]
        return format_table([header, *means])

    write_tables({table: format_results(table, rows) for table, rows in results.items()}, options.write)


if __name__ == "__main__":
    main()
