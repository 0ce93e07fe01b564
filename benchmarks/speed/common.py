"""Data, timing and tables for the speed benchmarks."""

import os
import statistics
import tempfile
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import numpy as np

import zerobit
from zerobit_service.index.arrays import as_code_words
from zerobit_service.index.hamming.hamming_index import HammingIndex, build_hamming_lookups
from zerobit_service.index.segments.files import SegmentFiles

CODE_DISTRIBUTIONS = ("uniform", "real") if os.environ.get("ZEROBIT_DATA") else ("uniform",)


@cache
def load_bird_dataset():
    return zerobit.load_dataset(Path(os.environ["ZEROBIT_DATA"], "cub100-dinov2.npz"))


@cache
def train_bird_model(bits=64):
    return zerobit.train(load_bird_dataset(), bits=bits), load_bird_dataset().features.astype(np.float32)


def iter_perturbed_rows(features, row_count, seed):
    """Yield real rows plus noise at a quarter of each column's standard deviation."""
    rng = np.random.default_rng(seed)
    noise = 0.25 * features.std(axis=0) * rng.standard_normal((20_000, features.shape[1]), np.float32)
    for start in range(0, row_count, 8_192):
        batch_size = min(8_192, row_count - start)
        yield features[rng.integers(0, len(features), batch_size)] + noise[rng.integers(0, len(noise), batch_size)]


def iter_labeled_blends(row_count, classes, species_count=100):
    """Yield synthetic rows and their classes.

    A row is a blend of the means of the first `species_count` species, plus the real within-class noise.
    """
    rng, included = np.random.default_rng(0), load_bird_dataset().labels < species_count
    features, labels = load_bird_dataset().features[included].astype(np.float32), load_bird_dataset().labels[included]
    means = np.stack([features[labels == c].mean(axis=0) for c in np.unique(labels)])
    first, (second, third) = (
        np.resize(rng.permutation(len(means)), classes),
        rng.integers(len(means), size=(2, classes)),
    )
    blend_weights = rng.uniform(0.2, 0.5, (classes, 1)).astype(np.float32)
    centers = (1.1 - blend_weights) * means[first] + blend_weights * (0.7 * means[second] + 0.3 * means[third])
    residuals = features - means[labels]
    values, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
    noise_transform = (axes * np.sqrt(np.maximum(values, 0))).T.astype(np.float32)
    for start in range(0, row_count, 8_192):
        class_indices = rng.integers(0, classes, min(8_192, row_count - start))
        yield (
            centers[class_indices]
            + rng.standard_normal((len(class_indices), len(noise_transform)), np.float32) @ noise_transform,
            class_indices,
        )


def iter_blends(row_count, classes=200, species_count=100):
    return (features for features, _ in iter_labeled_blends(row_count, classes, species_count))


def make_codes(distribution, row_count, bits=64, seed=0):
    if distribution == "uniform":
        return np.random.default_rng(seed).integers(0, 256, (row_count, bits // 8), np.uint8)
    return _encode_real_codes(row_count, bits, seed)


@cache
def _encode_real_codes(row_count, bits, seed):
    model, features = train_bird_model(bits)
    return np.concatenate([model.encode(batch) for batch in iter_perturbed_rows(features, row_count, seed)])


@cache
def train_synthetic_model(dims, classes=200):
    """The default method on synthetic features of a given width, and those features."""
    rng = np.random.default_rng(0)
    attributes, labels = rng.random((classes, 85), np.float32), np.repeat(np.arange(classes), 20)
    means = (attributes - 0.5) @ rng.standard_normal((85, dims), np.float32)
    features = means[labels] + 6 * rng.standard_normal((len(labels), dims), np.float32)
    return zerobit.train(zerobit.Dataset(features, labels, tuple(map(str, range(classes))), attributes)), features


@contextmanager
def open_hamming_index(codes):
    """A HammingIndex as a catalog builds it: the codes in Faiss, and the lookup tables in mapped files."""
    with tempfile.TemporaryDirectory() as directory:
        code_words, files = as_code_words(codes), SegmentFiles(Path(directory))
        files.append_chunks(build_hamming_lookups(code_words, 8 * codes.shape[1]))
        index = HammingIndex(
            code_words, 8 * codes.shape[1], {name: files.map_column(name) for name in files.column_specs}
        )
        del code_words
        files.verify_checksums()
        yield index


def time_per_call(action, inputs, budget_seconds=0.15):
    """Mean time of `action` over fresh inputs: the median of five rounds, each of a fifth of `budget_seconds`."""
    action(inputs[-1])
    rounds, call_count = [], 0
    for _ in range(5):
        start_time, first_call = time.perf_counter(), call_count
        while call_count == first_call or time.perf_counter() - start_time < budget_seconds / 5:
            action(inputs[call_count % len(inputs)])
            call_count += 1
        rounds.append((time.perf_counter() - start_time) / (call_count - first_call))
    return statistics.median(rounds)


def time_once(action):
    start_time = time.perf_counter()
    action()
    return time.perf_counter() - start_time


def format_duration(value):
    for unit, size in (("s", 1), ("ms", 1e-3), ("µs", 1e-6)):
        if value >= 0.9995 * size or unit == "µs":
            return f"{value / size:.3g} {unit}"


def format_ratio(ratio):
    return f"{ratio:.0f}x" if ratio >= 20 else f"{ratio:.1f}x"


def format_count(row_count):
    return f"{row_count / 1e6:g}M" if row_count >= 1e6 else f"{row_count / 1e3:g}k"


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print("|---" * len(cells) + "|")
