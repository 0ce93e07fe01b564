"""Measure zero-shot accuracy from 64 bits, beside other quantizers, and print that table of docs/accuracy.md.

python -m benchmarks.codes DATA.npz... [--seeds 3] [--write docs/accuracy.md]
"""

import argparse
import sys
from pathlib import Path

import faiss
import numpy as np
from scipy.optimize import brentq

import zerobit
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table
from zerobit.common.metrics import compute_mean_class_accuracy
from zerobit.evaluation.class_join import join_classes
from zerobit.methods.training_set import compute_class_means
from zerobit.training import refit_hash

BETWEEN_CLASS_WEIGHTS = (0.1, 0.3, 1.0)  # in the ideal quantizer's covariance; 1 is that of the training rows


def quantize_with_faiss(description, training_embeddings, embeddings):
    """Return `embeddings` after encoding and decoding by a Faiss index of 8 bytes a vector."""
    width = embeddings.shape[1]
    training_rows, rows = (np.pad(values, ((0, 0), (0, -width % 8))) for values in (training_embeddings, embeddings))
    index = faiss.index_factory(rows.shape[1], description)
    index.train(training_rows)
    return index.sa_decode(index.sa_encode(rows))[:, :width]


def simulate_ideal_quantizer(embeddings, mean, covariance, bits, rng):
    """Pass `embeddings` through the test channel that attains a Gaussian source's rate-distortion bound at `bits`.

    By reverse water-filling, each principal axis with a variance above a common distortion gets some of the bits.
    """
    variances, axes = np.linalg.eigh(covariance)
    distortion = brentq(lambda level: np.log2(np.maximum(variances / level, 1)).sum() / 2 - bits, 1e-12, variances[-1])
    gains = 1 - distortion / np.maximum(variances, distortion)
    noise = np.sqrt(gains * distortion) * rng.standard_normal(embeddings.shape)
    return (mean + (gains * ((embeddings - mean) @ axes) + noise) @ axes.T).astype(np.float32)


def measure_quantizers(dataset, seed):
    model, rng = zerobit.train(dataset, seed=seed), np.random.default_rng(seed)
    classes, _ = join_classes(model, dataset)
    training_rows, unseen_rows = dataset.get_labeled_rows("train"), dataset.get_labeled_rows("test_unseen")
    training_embeddings, embeddings = (model.embed(dataset.features[rows]) for rows in (training_rows, unseen_rows))

    def compute_accuracy(decoded):
        scores = model.compute_scores(model.space.normalize_embeddings(decoded), classes)
        predicted = np.where(classes.seen, -np.inf, scores).argmax(axis=1)
        return 100 * compute_mean_class_accuracy(dataset.labels[unseen_rows], predicted)

    refitted = np.empty_like(embeddings)
    test_halves = np.array_split(rng.permutation(np.r_[unseen_rows, dataset.get_labeled_rows("test_seen")]), 2)
    for collection_rows in test_halves:
        adapted_model, is_new = (
            refit_hash(model, dataset.features[collection_rows], seed),
            ~np.isin(unseen_rows, collection_rows),
        )
        refitted[is_new] = adapted_model.from_codes(adapted_model.codes(embeddings[is_new]))

    labels = np.unique(dataset.labels[training_rows], return_inverse=True)[1]
    row_means = compute_class_means(training_embeddings, labels)[labels]
    within, between = np.cov((training_embeddings - row_means).T), np.cov(row_means.T)

    def compute_ideal_accuracy(bits):
        return max(
            compute_accuracy(
                simulate_ideal_quantizer(embeddings, row_means.mean(axis=0), within + weight * between, bits, rng)
            )
            for weight in BETWEEN_CLASS_WEIGHTS
        )

    return {
        "The embedding": compute_accuracy(embeddings),
        "The 64-bit code": compute_accuracy(model.from_codes(model.codes(embeddings))),
        "Product quantizer, 8 bytes": compute_accuracy(quantize_with_faiss("PQ8np", training_embeddings, embeddings)),
        "The same after a learnt rotation (OPQ)": compute_accuracy(
            quantize_with_faiss("OPQ8_64,PQ8np", training_embeddings, embeddings)
        ),
        "Ideal quantizer, 64 bits (simulated)": compute_ideal_accuracy(64),
        "Ideal quantizer, 128 bits (simulated)": compute_ideal_accuracy(128),
        "The 64-bit code, after a refit": compute_accuracy(refitted),
    }


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    columns = []
    for path in options.paths:
        dataset, runs = zerobit.load_dataset(path), []
        for seed in range(options.seeds):
            runs.append(measure_quantizers(dataset, seed))
            print(path.stem, seed, np.round(list(runs[-1].values()), 1), file=sys.stderr, flush=True)
        columns.append([path.stem, *(f"{np.mean([run[name] for run in runs]):.1f}" for name in runs[0])])
    write_tables({"codes": format_table(list(zip(["ZSL from", *runs[0]], *columns, strict=True)))}, options.write)


if __name__ == "__main__":
    main()
