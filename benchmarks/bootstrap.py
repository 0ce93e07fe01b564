"""Measure a catalog that starts empty as it fills, and print the table of docs/empty-start.md.

    python -m benchmarks.bootstrap DATA_DIRECTORY [--write docs/empty-start.md]

Two thirds of a set's rows are stored, in random order. The other third are the queries, and are never stored.
"""

import argparse
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import zerobit
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table, split_rows
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog

ITEM_COUNTS = 1, 100, 1_000
EXAMPLE_COUNT = 3  # for each class of a set without texts
# The set, and the interval of the stored rows that are confirmed.
EXPERIMENTS = ("banking77-minilm", 0), ("clinc150-minilm", 0), ("cub100-dinov2", 0), ("banking77-minilm", 10)


class Experiment:
    """The text sets' embeddings are those of the default backbone, so they are stored without embedding them again."""

    def __init__(self, path, label_interval):
        self.data = data = zerobit.load_dataset(path)
        self.names = np.array(data.class_names)
        rows, self.test_rows = split_rows(data)
        self.rows = np.random.default_rng(0).permutation(rows)
        if "minilm" in path.name:
            self.initial_model, self.words = zerobit.create_initial_model("text"), data.attributes
            self.examples, self.prototypes = [None] * len(self.names), data.attributes
        else:
            self.initial_model, self.words = zerobit.create_initial_model("features", dims=data.features.shape[1]), None
            example_rows = [
                self.rows[data.labels[self.rows] == label][:EXAMPLE_COUNT] for label in range(len(self.names))
            ]
            self.rows = self.rows[~np.isin(self.rows, example_rows)]
            self.examples = data.features[np.array(example_rows)]
            self.prototypes = l2_normalize(self.examples.astype(np.float32)).mean(axis=1)
        self.labels = np.full(len(self.rows), -1)
        if label_interval:
            self.labels[::label_interval] = data.labels[self.rows[::label_interval]]

    @contextmanager
    def open_catalog(self, model):
        """`learn` does at once what a catalog does after a pause in its writes."""
        with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, model, learn=False) as catalog:
            if not model.class_names:
                for name, examples in zip(self.data.class_names, self.examples, strict=True):
                    catalog.put_class(name, examples=examples)
            yield catalog

    def fill_catalog(self, catalog, item_count):
        """Add items up to `item_count`, with a pause wherever a refit is due."""
        while (start := (info := catalog.info())["items"]) < item_count:
            stop = min(info["refit_at_items"] or item_count, item_count)
            classes = [None if label < 0 else self.data.class_names[label] for label in self.labels[start:stop]]
            rows = self.rows[start:stop]
            catalog.upsert(list(map(str, rows)), self.data.features[rows], classes=classes)
            catalog.learn()

    def compute_precision(self, hit_rows):
        return np.mean(self.data.labels[hit_rows] == self.data.labels[self.test_rows, None])

    def measure_catalog(self, catalog, item_count):
        self.fill_catalog(catalog, item_count)
        queries = self.data.features[self.test_rows]
        predicted = [result["predictions"][0]["class"] for result in catalog.classify_batch(queries, 1)["results"]]
        figures = [np.mean(predicted == self.names[self.data.labels[self.test_rows]])]
        for rerank in (True, False):
            results = catalog.search_batch(queries, k=10, rerank=rerank)["results"]
            figures.append(self.compute_precision([[int(hit["id"]) for hit in result["hits"]] for result in results]))
        return figures

    def measure_training(self, item_count):
        features, source = self.data.features[self.rows[:item_count]], self.initial_model.source
        if item_count == 1:  # too few rows to train on
            return []
        dataset = zerobit.Dataset(features, source=source)
        if self.words is not None:
            dataset = zerobit.Dataset(features, self.labels[:item_count], self.names, words=self.words, source=source)
        with self.open_catalog(zerobit.train(dataset)) as catalog:
            return self.measure_catalog(catalog, item_count)

    def measure_cosine(self, item_count):
        features, rows = l2_normalize(self.data.features.astype(np.float32)), self.rows[:item_count]
        predicted = (features[self.test_rows] @ l2_normalize(self.prototypes).T).argmax(axis=1)
        hit_rows = rows[np.argsort(-features[self.test_rows] @ features[rows].T)[:, :10]]
        return np.mean(predicted == self.data.labels[self.test_rows]), self.compute_precision(hit_rows)


def compare_starts(directory):
    rows = [("Set", "Items", "Cosine", "`zerobit train`", "Empty start")]
    for name, label_interval in EXPERIMENTS:
        experiment = Experiment(directory / f"{name}.npz", label_interval)
        title = f"{name}, 1 in {label_interval} labelled" if label_interval else name
        with experiment.open_catalog(experiment.initial_model) as catalog:
            for count in (*ITEM_COUNTS[2 if label_interval else 0 :], len(experiment.rows)):
                results = (
                    experiment.measure_cosine(count),
                    experiment.measure_training(count),
                    experiment.measure_catalog(catalog, count),
                )
                cells = (" / ".join(f"{100 * figure:.1f}" for figure in figures) for figures in results)
                rows.append((title, f"{count:,}", *cells))
                print(*rows[-1], sep=" | ", flush=True)
    return format_table(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--write", type=Path, help="a page whose marked table is replaced")
    options = parser.parse_args()
    write_tables({"bootstrap": compare_starts(options.directory)}, options.write)


if __name__ == "__main__":
    main()
