"""Measure class search and learning through a Catalog, and print those tables of docs/accuracy.md.

    python -m benchmarks.collection DATA... [--seeds 3] [--cache DIRECTORY] [--write docs/accuracy.md]

Every third test row, from the first, is used only as a query. The rest are stored without labels.
"""

import argparse
import sys
import tempfile
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import zerobit
from benchmarks.result_pages import write_tables
from zerobit.common import metrics
from zerobit_service import Catalog

REVIEW_COUNT = 150


class CollectionTrial:
    def __init__(self, data, model, seed):
        self.data, self.model, self.rng = data, model, np.random.default_rng(seed)
        self.test_rows = np.flatnonzero(data.split != "train")
        self.query_rows, self.stored_rows = self.test_rows[::3], np.delete(self.test_rows, np.s_[::3])
        self.unseen, self.class_indices = np.flatnonzero(~data.seen), {n: i for i, n in enumerate(data.class_names)}

    @contextmanager
    def open_catalog(self, rows, registered):
        with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, self.model, learn=False) as catalog:
            catalog.upsert(list(map(str, rows)), self.data.features[rows])
            for label in np.setdiff1d(self.unseen, registered):
                catalog.delete_class(self.data.class_names[label])
            yield catalog

    def compute_average_precision(self, hits, label, stored):
        """Average precision. Confirmed items are left out, so that they cannot inflate it."""
        is_relevant = self.data.labels[[int(hit["id"]) for hit in hits if hit["class"] is None]] == label
        total = np.count_nonzero(self.data.labels[stored] == label) if len(hits) == 10_000 else is_relevant.sum()
        return 100 * (np.cumsum(is_relevant)[is_relevant] / (1 + np.flatnonzero(is_relevant))).sum() / max(total, 1)

    def compute_class_map(self, catalog, labels, query=None):
        query = query or (lambda label: {"class_name": self.data.class_names[label]})
        return np.mean(
            [
                self.compute_average_precision(catalog.search(k=10_000, **query(c))["hits"], c, self.stored_rows)
                for c in labels
            ]
        )

    def compute_accuracy(self, catalog, registered):
        """ZSL, H and the calibration error, on the query rows of the classes that the catalog has."""
        data = self.data
        rows = self.query_rows[
            data.seen[data.labels[self.query_rows]] | np.isin(data.labels[self.query_rows], registered)
        ]
        labels, is_unseen = data.labels[rows], ~data.seen[data.labels[rows]]

        def predict(batch, among):
            results = [
                r["predictions"][0] for r in catalog.classify_batch(data.features[batch], 1, among=among)["results"]
            ]
            return np.array([self.class_indices[p["class"]] for p in results]), np.array(
                [p["probability"] for p in results]
            )

        predicted, confidence = predict(rows, "all")
        accuracies = (
            metrics.compute_mean_class_accuracy(labels[mask], predicted[mask]) for mask in (is_unseen, ~is_unseen)
        )
        zsl = metrics.compute_mean_class_accuracy(labels[is_unseen], predict(rows[is_unseen], "unseen")[0])
        return (
            100 * zsl,
            100 * metrics.compute_harmonic_mean(*accuracies),
            metrics.compute_calibration_error(confidence, predicted == labels),
        )

    def compute_item_map(self, catalog, **options):
        rows = self.query_rows[~self.data.seen[self.data.labels[self.query_rows]]]
        results = (catalog.search(self.data.features[row], 10_000, **options)["hits"] for row in rows)
        return np.mean(
            [
                self.compute_average_precision(hits, self.data.labels[r], self.stored_rows)
                for hits, r in zip(results, rows, strict=True)
            ]
        )

    def measure_before_learning(self):
        data = self.data
        with self.open_catalog(self.stored_rows, self.unseen) as catalog:
            yield "Class mAP", self.compute_class_map(catalog, self.unseen)
            stored = [item["predicted"]["class"] for item in catalog.list_items(10_000)["items"]]
            classifications = catalog.classify_batch(data.features[self.stored_rows[:10_000]], 1)["results"]
            agreements = [
                name == result["predictions"][0]["class"] for name, result in zip(stored, classifications, strict=True)
            ]
            yield "Stored predictions that equal `classify`", 100 * np.mean(agreements)
        with self.open_catalog(self.stored_rows, []) as catalog:
            yield (
                "Draft mAP",
                self.compute_class_map(catalog, self.unseen, lambda c: {"attributes": data.attributes[c]}),
            )
            if len(data.attribute_names) != data.features.shape[1]:
                seen = data.attributes[data.seen]
                order = np.argsort((seen.mean(axis=0) - data.attributes) / (seen.std(axis=0) + 1e-9), axis=1)[:, :10]
                drafts = [{"attributes": {data.attribute_names[i]: True for i in row}} for row in order]
                yield "Draft mAP, from ten attributes", self.compute_class_map(catalog, self.unseen, drafts.__getitem__)

    def measure_learning(self):
        def compute_figures(catalog):
            zsl, harmonic, error = self.compute_accuracy(catalog, self.unseen)
            return {
                "ZSL": zsl,
                "H": harmonic,
                "Class mAP": self.compute_class_map(catalog, self.unseen),
                "Item mAP": self.compute_item_map(catalog),
                "Calibration error": error,
            }

        with self.open_catalog(self.stored_rows, self.unseen) as catalog:
            before = compute_figures(catalog)
            catalog.learn()
            for name, value in compute_figures(catalog).items():
                yield name, (before[name], value)
            adapted_harmonic = self.compute_accuracy(catalog, self.unseen)[1]
            random_ids = list(map(str, self.rng.permutation(self.stored_rows)))
            for name, ids in (
                (f"{REVIEW_COUNT} from review", [item["id"] for item in catalog.review(REVIEW_COUNT)["items"]]),
                (f"{REVIEW_COUNT} at random", random_ids[:REVIEW_COUNT]),
                (f"{3 * REVIEW_COUNT} at random", random_ids[: 3 * REVIEW_COUNT]),
            ):
                names = (self.data.class_names[self.data.labels[int(id)]] for id in ids)
                undo = catalog.confirm([{"id": id, "class": name} for id, name in zip(ids, names, strict=True)])["undo"]
                catalog.learn()
                yield f"H, after confirming {name}", (adapted_harmonic, self.compute_accuracy(catalog, self.unseen)[1])
                catalog.confirm(undo)

    def measure_imbalanced(self):
        labels, unseen = self.data.labels[self.stored_rows], self.rng.permutation(self.unseen)
        fractions = self.rng.permutation(np.geomspace(1, 0.05, len(self.data.class_names)))
        tail = [
            (rows := self.stored_rows[labels == c])[: max(1, round(fraction * len(rows)))]
            for c, fraction in enumerate(fractions)
        ]
        half = unseen[: len(unseen) // 2]
        for name, rows, registered in (
            ("Long tail", np.sort(np.concatenate(tail)), unseen),
            ("Half absent", self.stored_rows[~np.isin(labels, half)], unseen),
            ("Five registered", self.stored_rows, unseen[:5]),
        ):
            with self.open_catalog(rows, registered) as catalog:
                present, results = np.intersect1d(registered, self.data.labels[rows]), []
                for _ in range(2):
                    results.append(
                        (self.compute_accuracy(catalog, registered)[1], self.compute_class_map(catalog, present))
                    )
                    catalog.learn()
            for figure, pair in zip(("H", "class mAP"), zip(*results, strict=True), strict=True):
                yield f"{name}: {figure}", pair

    def measure_discovery(self):
        with self.open_catalog(self.test_rows, []) as catalog:
            groups = catalog.discover(len(self.unseen))["groups"]
        labels, best = self.data.labels, np.zeros(len(self.data.class_names))
        sizes = np.bincount(labels[self.test_rows], minlength=len(best))
        for group in groups:
            overlap_counts = np.bincount(labels[list(map(int, group["ids"]))], minlength=len(best))
            best = np.maximum(best, 2 * overlap_counts / (sizes + len(group["ids"])))
        yield "Discovery F1", 100 * best[self.unseen].mean()


def format_cell(values):
    mean = np.mean(values, axis=0) if values else []
    return " → ".join(f"{value:.3f}" if 0 < value < 1 else f"{value:.1f}" for value in np.ravel(mean)) or "-"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cache", type=Path, help="keeps the trained models")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    results = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for path in options.data:
        data = zerobit.load_dataset(path)
        for seed in range(options.seeds):
            print(path.stem, seed, file=sys.stderr, flush=True)
            cache_path = options.cache and options.cache / f"{path.stem}-{seed}.zb"
            model = (
                zerobit.Model.load(cache_path) if cache_path and cache_path.exists() else zerobit.train(data, seed=seed)
            )
            if cache_path:
                model.save(cache_path)
            trial = CollectionTrial(data, model, seed)
            parts = (
                ("collection", trial.measure_before_learning),
                ("learning", trial.measure_learning),
                ("learning", trial.measure_discovery),
                ("harder", trial.measure_imbalanced),
            )
            for table, measure in parts:
                for name, value in measure():
                    results[table][name][path.stem].append(value)
    names = [path.stem for path in options.data]
    sections = {
        table: "\n".join(
            f"| {' | '.join(cells)} |"
            for cells in (
                ["", *names],
                ["---"] * (1 + len(names)),
                *([row, *(format_cell(values[n]) for n in names)] for row, values in rows.items()),
            )
        )
        for table, rows in results.items()
    }
    write_tables(sections, options.write)


if __name__ == "__main__":
    main()
