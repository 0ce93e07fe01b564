"""Time training: the default against one fit of a class-normalised MLP, and two methods on large synthetic data.

    python -m benchmarks.training DATA [--rows 500000]

Each fit runs in a fresh process, on the threads that the machine offers. Imports and reading the data are not timed.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from zerobit import Dataset, evaluate, load_dataset, train
from zerobit.common.metrics import compute_mean_class_accuracy
from zerobit.model.networks import l2_normalize

DIMS, CLASS_COUNT, ATTRIBUTE_COUNT = 512, 200, 64


def time_default_training(path: Path) -> tuple[float, float]:
    """Seconds, and ZSL."""
    dataset = load_dataset(path)
    start = time.perf_counter()
    model = train(dataset)
    return time.perf_counter() - start, evaluate(model, dataset).figures["zsl"]


def time_mlp_training(path: Path, epochs: int) -> tuple[float, float]:
    """Skorokhodov and Elhoseiny's model: attributes to classifier weights, standardised across classes on the way."""
    import torch
    from torch import nn

    dataset = load_dataset(path)
    torch.manual_seed(0)
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # the first optimiser loads more of torch
    start = time.perf_counter()
    rows, seen = dataset.get_labeled_rows("train"), dataset.seen
    features = torch.from_numpy(l2_normalize(dataset.features[rows].astype(np.float32)))
    labels = torch.from_numpy((np.cumsum(seen) - 1)[dataset.labels[rows]])
    attributes = torch.from_numpy(l2_normalize(np.nan_to_num(dataset.attributes)) * dataset.attributes.shape[1] ** 0.5)
    network = nn.Sequential(
        *(nn.Linear(attributes.shape[1], 1024), nn.ReLU()),
        *(nn.Linear(1024, 1024), nn.BatchNorm1d(1024, affine=False), nn.ReLU(), nn.BatchNorm1d(1024, affine=False)),
        nn.Linear(1024, features.shape[1]),
    )
    optimizer = torch.optim.Adam(network.parameters(), lr=5e-4, weight_decay=1e-4, fused=True)
    for _ in range(epochs):
        for batch in torch.randperm(len(rows)).split(256):
            logits = 25 * features[batch] @ nn.functional.normalize(network(attributes[seen])).T
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
    seconds = time.perf_counter() - start

    rows = dataset.get_labeled_rows("test_unseen")
    weights = l2_normalize(network.eval()(attributes[~seen]).detach().numpy())
    predicted = np.flatnonzero(~seen)[(dataset.features[rows] @ weights.T).argmax(axis=1)]
    return seconds, 100 * compute_mean_class_accuracy(dataset.labels[rows], predicted)


def time_large_training(method: str, rows: int) -> tuple[float, float]:
    """Seconds, and the process's peak memory beyond the features in GiB."""
    rng = np.random.default_rng(0)
    attributes = rng.random((CLASS_COUNT, ATTRIBUTE_COUNT), np.float32)
    means = (attributes - 0.5) @ rng.standard_normal((ATTRIBUTE_COUNT, DIMS), np.float32) / 8
    labels, features = np.arange(rows) % CLASS_COUNT, rng.standard_normal((rows, DIMS), np.float32)
    for label, mean in enumerate(means):
        features[label::CLASS_COUNT] += mean
    dataset = Dataset(features, labels, tuple(map(str, range(CLASS_COUNT))), attributes)
    start = time.perf_counter()
    train(dataset, method)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, (peak - features.nbytes) / 2**30


def run_in_new_process(function: Callable[..., tuple[float, float]], *arguments: Any) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, default=500_000, help="of the larger synthetic set; the smaller is a fifth")
    parser.add_argument("--epochs", type=int, default=50, help="of the MLP")
    options = parser.parse_args()

    mlp, default = (
        run_in_new_process(time_mlp_training, options.data, options.epochs),
        run_in_new_process(time_default_training, options.data),
    )
    print(f"| {options.data.stem} | Seconds | Share of the MLP's time | ZSL |\n| --- | --- | --- | --- |")
    for name, (seconds, zsl) in (
        (f"Class-normalised MLP, one fit of {options.epochs} epochs", mlp),
        ("The default, with tuning, calibration and hash", default),
    ):
        print(f"| {name} | {seconds:.1f} | {seconds / mlp[0]:.2f} | {zsl:.1f} |")

    print(f"\n| Method | Synthetic rows of {DIMS} | Seconds | Peak GiB beyond the data |\n| --- | --- | --- | --- |")
    for method in ("gaussian", "vsar"):
        for rows in (options.rows // 5, options.rows):
            seconds, memory = run_in_new_process(time_large_training, method, rows)
            print(f"| {method} | {rows:,} | {seconds:.1f} | {memory:.2f} |", flush=True)


if __name__ == "__main__":
    main()
