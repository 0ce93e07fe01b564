"""Measure encoding and training on a GPU beside the same machine's CPU, and print those tables of docs/performance.md.

python -m benchmarks.devices DATA_DIRECTORY [SECTION ...] [--device cuda] [--write docs/performance.md]
"""

import argparse
import csv
import os
import statistics
import tempfile
import time
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np

import zerobit
from benchmarks.result_pages import write_tables
from tests.support.processes import ServerProcess
from zerobit.data.feature_readers import open_features
from zerobit.encoders.image import encoder as image_encoder
from zerobit.encoders.text import encoder as text_encoder
from zerobit.model.networks import l2_normalize
from zerobit_service import Client

PRECISIONS = {"float32": "float32", "bfloat16": "reduced"}  # by ZEROBIT_PRECISION; a CPU may run texts in int8
REQUEST_COUNT = 6  # in one timed pass of batch requests
SINGLE_REQUEST_COUNT = 60  # in one timed pass of single-item requests
# Each is a row's name, and its arguments of `zerobit.train`. The first trains no network.
TRAINING_CASES = (
    ("`vsar`", {"method": "vsar", "hash": "itq"}),
    *((f"`{method}`", {"method": method, "hash": "itq"}) for method in ("vcb", "vpb", "srs", "brs")),
    *((f"`gaussian`, learned hash of {bits} bits", {"method": "gaussian", "bits": bits}) for bits in (64, 512)),
)


def time_call(function):
    """Return the result of `function()`, and its duration in seconds."""
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


def measure_rate(function, item_count, repeat_count):
    """Return the median of `item_count` per second, over `repeat_count` calls after a warm-up call."""
    function()
    return item_count / statistics.median(time_call(function)[1] for _ in range(repeat_count))


def embed_without_cache(path, model):
    with tempfile.TemporaryDirectory() as os.environ["ZEROBIT_CACHE"]:
        return np.concatenate([chunk.features for chunk in open_features(path, model)])


def classify_items(client, item_type, items, batch_size):
    for batch in batched(items, batch_size, strict=False):
        client.classify_batch(**{f"{item_type}s": list(batch)})


def format_table(rows):
    header, *body = (f"| {' | '.join(cells)} |" for cells in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def compare_encoding(model, path, item_type, items, batch_size, devices, repeat_count):
    """Return a table with a column for each device and precision. Its first column is the others' reference."""
    names = (
        f"{len(items):,} {item_type}s",
        "Items a second, from disk",
        f"Items a second, over HTTP, {batch_size} a request",
        "Items a second, over HTTP, 1 a request",
        "Lowest cosine with the first column",
        "Same class as the first column",
    )
    columns, reference = [names], None
    for device, precision in ((device, precision) for device in devices for precision in PRECISIONS):
        os.environ["ZEROBIT_PRECISION"] = precision
        image_encoder._load_cached_backbone.cache_clear()
        text_encoder._load_cached_network.cache_clear()
        with zerobit.use_device(device):
            features = embed_without_cache(path, model)  # also loads the backbone
            durations = [time_call(partial(embed_without_cache, path, model))[1] for _ in range(repeat_count)]
        rates = [len(features) / statistics.median(durations)]
        with tempfile.TemporaryDirectory() as directory:
            model.save(model_path := Path(directory, "model.zb"))
            flags = "--model", model_path, "--device", device, "--no-learn"
            with ServerProcess(Path(directory, "catalog"), *flags) as server, Client(server.url) as client:
                for size, item_count in ((batch_size, REQUEST_COUNT * batch_size), (1, SINGLE_REQUEST_COUNT)):
                    sample = items[:item_count]
                    send_requests = partial(classify_items, client, item_type, sample, size)
                    rates.append(measure_rate(send_requests, len(sample), repeat_count))
        classes = model.classify(model.embed(features), model.builtin_classes(), 1).indices
        reference = reference or (l2_normalize(features), classes)
        min_cosine = (l2_normalize(features) * reference[0]).sum(axis=1).min()
        agreement = f"{min_cosine:.5f}", f"{(classes == reference[1]).sum():,}"
        columns.append((f"`{device}`, {PRECISIONS[precision]}", *(f"{rate:,.0f}" for rate in rates), *agreement))
    return format_table(list(zip(*columns, strict=True)))


def compare_texts(directory, devices, repeat_count):
    path = directory / "banking77.csv"
    with path.open(newline="") as file:
        texts = [record["text"] for record in csv.DictReader(file)]
    model = zerobit.train(zerobit.load_dataset(path), hash="itq")
    return compare_encoding(model, path, "text", texts, 256, devices, repeat_count)


def compare_images(directory, devices, repeat_count):
    path = directory / "photos"
    images = [image_path.read_bytes() for image_path in sorted(path.rglob("*.jpg"))]
    model = zerobit.train(zerobit.load_dataset(path / "seen", path / "attributes.csv"), hash="itq")
    return compare_encoding(model, path, "image", images, 32, devices, repeat_count)


def compare_training(directory, devices, repeat_count):
    """Return a table of median times and mean accuracies over `repeat_count` seeds."""
    dataset = zerobit.load_dataset(directory / "cub100-dinov2.npz")
    for device in devices:  # imports torch and initializes the device
        zerobit.train(dataset, "srs", device=device, settings={"steps": 1, "visual_rate": 0.1})
    rows = [("Method", *(f"`{device}`, {name}" for name in ("seconds", "ZSL / H / mAP") for device in devices))]
    for name, options in TRAINING_CASES:
        time_cells, accuracy_cells = [], []
        for device in devices:
            train = partial(zerobit.train, dataset, device=device, **options)
            runs = [time_call(partial(train, seed=seed)) for seed in range(repeat_count)]
            figures = [zerobit.evaluate(model, dataset).figures for model, _ in runs]
            time_cells.append(f"{statistics.median(seconds for _, seconds in runs):.1f}")
            means = (np.mean([entry[key] for entry in figures]) for key in ("zsl", "harmonic", "map"))
            accuracy_cells.append(" / ".join(f"{mean:.1f}" for mean in means))
        rows.append((name, *time_cells, *accuracy_cells))
    return format_table(rows)


SECTIONS = {"texts": compare_texts, "images": compare_images, "training": compare_training}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sections", nargs="*", choices=SECTIONS, help="default: all")
    parser.add_argument("--device", default="cuda", help="the device to compare with the CPU")
    parser.add_argument("--repeats", type=int, default=3, help="timed passes, and seeds of training")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args()
    for section in options.sections or SECTIONS:
        table = SECTIONS[section](options.directory, ("cpu", options.device), options.repeats)
        write_tables({f"device_{section}": table}, options.write)


if __name__ == "__main__":
    main()
