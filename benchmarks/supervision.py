"""Measure training with weaker supervision than labels and attributes, and print those tables of docs/accuracy.md.

    python -m benchmarks.supervision DATA_DIRECTORY [--seeds 3] [--backbones ID...] [--write docs/accuracy.md]

Each figure is a pair: the simplest baseline, and the default model.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB

import zerobit
from benchmarks.result_pages import write_tables
from zerobit import Dataset
from zerobit.common.metrics import compute_mean_class_accuracy
from zerobit.encoders import EncoderInput, create_encoder
from zerobit.model.networks import l2_normalize
from zerobit_service import Catalog

FAULT_GROUPS = [0, 5, 13], [3, 6, 9], [7, 10, 11], [1, 2, 4]


def load_named_dataset(directory, name):
    data = zerobit.load_dataset(directory / f"{name}.npz")
    names = directory / f"{name}-names.npy"
    return replace(data, words=np.load(names)) if names.exists() else data


def get_text_embeddings(data):
    return data.attributes if data.words is None else data.words


def train_and_evaluate(data, seed, *figures):
    results = zerobit.evaluate(zerobit.train(data, seed=seed), data).figures
    return [(results[f"baseline_{name}"], results[name]) for name in figures]


def measure_labels_only(data, seed):
    return train_and_evaluate(replace(data, attributes=None, attribute_names=()), seed, "harmonic")


def measure_catalog_accuracy(data, labels, stored_rows, test_rows, seed):
    """Accuracy on the `test_rows`, once a catalog has learnt from the `stored_rows`, which also trained its model."""
    model = zerobit.train(
        Dataset(data.features[stored_rows], labels, data.class_names, words=get_text_embeddings(data)), seed=seed
    )
    with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, model, learn=False) as catalog:
        catalog.upsert(list(map(str, stored_rows)), data.features[stored_rows])
        catalog.learn()
        results = catalog.classify_batch(data.features[test_rows], 1)["results"]
    predicted = np.array([data.class_names.index(result["predictions"][0]["class"]) for result in results])
    return 100 * compute_mean_class_accuracy(data.labels[test_rows], predicted)


def split_rows(data):
    rows = np.arange(len(data.labels))
    return rows[rows % 3 > 0], rows[::3]


def measure_without_labels(data, seed, long_tail=False):
    (stored_rows, test_rows), rng = split_rows(data), np.random.default_rng(seed)
    if long_tail:
        fractions = rng.permutation(np.geomspace(1, 0.05, len(data.class_names)))
        stored_rows = stored_rows[rng.random(len(stored_rows)) < fractions[data.labels[stored_rows]]]
    cosine = (data.features[test_rows] @ l2_normalize(get_text_embeddings(data)).T).argmax(axis=1)
    return [
        (
            100 * compute_mean_class_accuracy(data.labels[test_rows], cosine),
            measure_catalog_accuracy(data, None, stored_rows, test_rows, seed),
        )
    ]


def measure_few_labels(data, seed, labels_per_class):
    stored_rows, test_rows = split_rows(data)
    labels, order = np.full(len(stored_rows), -1), np.random.default_rng(seed).permutation(len(stored_rows))
    for label in range(len(data.class_names)):
        labels[order[data.labels[stored_rows[order]] == label][:labels_per_class]] = label
    rows, is_labeled = l2_normalize(data.features.astype(np.float32)), labels >= 0
    peers = (
        LogisticRegression(alpha=1 / c, max_iter=500).fit(rows[stored_rows[is_labeled]], labels[is_labeled])
        for c in (1, 10, 100)
    )
    peer = max(
        100 * compute_mean_class_accuracy(data.labels[test_rows], entry.predict(rows[test_rows])) for entry in peers
    )
    return [(peer, measure_catalog_accuracy(data, labels, stored_rows, test_rows, seed))]


def measure_process_faults(data, seed):
    """Against naive Bayes for each attribute, and then the class with the nearest attributes."""
    pairs = []
    for group in FAULT_GROUPS:
        is_unseen = np.isin(data.labels, group)
        split = replace(data, split=np.where(is_unseen, "test_unseen", "train"))
        columns = data.attributes[data.labels[~is_unseen]].T
        bayes = [
            GaussianNB().fit(data.features[~is_unseen], column).predict(data.features[is_unseen]) for column in columns
        ]
        nearest = np.abs(np.transpose(bayes)[:, None] - data.attributes[group]).sum(axis=2).argmin(axis=1)
        peer = 100 * compute_mean_class_accuracy(data.labels[is_unseen], np.array(group)[nearest])
        pairs.append((peer, train_and_evaluate(split, seed, "zsl")[0][1]))
    return [np.mean(pairs, axis=0)]


TEXT_DATASETS = "banking77-minilm", "clinc150-minilm"
NAMED_DATASETS = *TEXT_DATASETS, "cub100-siglip2"
EXPERIMENTS = (  # the supervision, the figure, the baseline, the sets, and the function that measures
    ("Labels and names", "ZSL / H", "cosine", TEXT_DATASETS, lambda d, s: train_and_evaluate(d, s, "zsl", "harmonic")),
    (
        "Labels, names and attributes",
        "ZSL / H",
        "cosine",
        NAMED_DATASETS[2:],
        lambda d, s: train_and_evaluate(d, s, "zsl", "harmonic"),
    ),
    ("Labels; five examples of a new class", "H", "centroids", ("cub-resnet", TEXT_DATASETS[0]), measure_labels_only),
    ("Names, and no label", "Accuracy, learnt", "cosine", NAMED_DATASETS, measure_without_labels),
    (
        "The same, with a long tail",
        "Accuracy, learnt",
        "cosine",
        NAMED_DATASETS,
        lambda d, s: measure_without_labels(d, s, True),
    ),
    (
        "Names, and 2 labels a class",
        "Accuracy, learnt",
        "logistic",
        NAMED_DATASETS,
        lambda d, s: measure_few_labels(d, s, 2),
    ),
    (
        "Names, and 8 labels a class",
        "Accuracy, learnt",
        "logistic",
        NAMED_DATASETS,
        lambda d, s: measure_few_labels(d, s, 8),
    ),
    ("Measurements", "ZSL", "naive Bayes", ("tep",), measure_process_faults),
)


def format_table(rows):
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def compare_supervision(directory, seeds):
    rows = [("Given", "Figure", "Set", "Baseline", "zerobit")]
    for supervision, figure, peer, names, measure in EXPERIMENTS:
        for name in names:
            pairs = np.mean([measure(load_named_dataset(directory, name), seed) for seed in range(seeds)], axis=0)
            baseline_cell, our_cell = (" / ".join(f"{value:.1f}" for value in values) for values in pairs.T)
            rows.append((supervision, figure, name, f"{peer} {baseline_cell}", our_cell))
    return format_table(rows)


def compare_backbones(directory, names):
    rows = [("Backbone", "Values", "Texts a second", "ZSL", "H", "No label, learnt")]
    for name in names:
        data = zerobit.load_dataset(directory / "banking77.csv", backbone=name)
        encoder, inputs = create_encoder(data.source), [EncoderInput("text", text) for text in data.texts[::10]]
        encoder.embed(inputs[:1])  # loads the network
        start = time.perf_counter()
        encoder.embed(inputs)
        rate = len(inputs) / (time.perf_counter() - start)
        figures = [pair[1] for pair in train_and_evaluate(data, 0, "zsl", "harmonic") + measure_without_labels(data, 0)]
        print(name, np.round(figures, 1), file=sys.stderr, flush=True)
        rows.append((f"`{name}`", str(data.features.shape[1]), f"{rate:.0f}", *(f"{value:.1f}" for value in figures)))
    return format_table(rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--backbones", nargs="+", help="compare these on banking77.csv, and measure nothing else")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    if options.backbones:
        write_tables({"backbones": compare_backbones(options.directory, options.backbones)}, options.write)
    else:
        write_tables({"less": compare_supervision(options.directory, options.seeds)}, options.write)


if __name__ == "__main__":
    main()
