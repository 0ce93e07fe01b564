"""Measure fine-tuning on Banking77, beside the frozen backbone and SetFit, and print the table of docs/finetuning.md.

    python -m benchmarks.finetuning DATA_DIRECTORY [--seeds 3] [--labels 0 8 all] [--setfit] [--write PAGE]

Every third row is a test row, and the others are the collection. Seconds are the process's CPU time.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np

import zerobit
from benchmarks.labels import read_rows
from benchmarks.result_pages import write_tables
from benchmarks.supervision import format_table
from zerobit.common.metrics import compute_calibration_error, compute_mean_class_accuracy
from zerobit.encoders.checkpoints import find_checkpoint
from zerobit.encoders.text.encoder import DEFAULT_TEXT_BACKBONE
from zerobit_service import Catalog

SETFIT_ITERATIONS = 20  # pairs of each sign for every label, as in its paper; its default of all pairs would take hours


def keep_labels(dataset, labels_per_class, seed):
    labels, order = np.full(len(dataset.labels), -1), np.random.default_rng(seed).permutation(len(dataset.labels))
    for label in range(len(dataset.class_names)):
        labels[order[dataset.labels[order] == label][:labels_per_class]] = label
    return replace(dataset, labels=labels)


def measure_zerobit(collection, test, seed, finetune):
    """The accuracy in percent, the calibration error and the training time, once a catalog has learnt."""
    start = time.process_time()
    model = zerobit.train(collection, seed=seed, finetune=finetune)
    seconds = time.process_time() - start
    stored_features, test_features = (
        data.features if model.backbone_weights is None else zerobit.embed_texts(model, data.texts)
        for data in (collection, test)
    )
    with tempfile.TemporaryDirectory() as directory, Catalog.open(directory, model, learn=False) as catalog:
        catalog.upsert(range(len(stored_features)), stored_features)
        catalog.learn()
        top = [result["predictions"][0] for result in catalog.classify_batch(test_features, 1)["results"]]
    predicted = np.array([test.class_names.index(entry["class"]) for entry in top])
    error = compute_calibration_error(np.array([entry["probability"] for entry in top]), predicted == test.labels)
    return 100 * compute_mean_class_accuracy(test.labels, predicted), error, seconds


def measure_setfit(collection, test, seed):
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    labeled = collection.select_rows(collection.get_labeled_rows("train"))
    model = SetFitModel.from_pretrained(str(find_checkpoint(DEFAULT_TEXT_BACKBONE)))
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, num_iterations=SETFIT_ITERATIONS, seed=seed, report_to="none", save_strategy="no"
        )
        start = time.process_time()
        Trainer(model, arguments, Dataset.from_dict({"text": labeled.texts, "label": labeled.labels})).train()
        seconds = time.process_time() - start
    probabilities = model.predict_proba(list(test.texts), as_numpy=True)
    predicted = probabilities.argmax(axis=1)
    error = compute_calibration_error(probabilities.max(axis=1), predicted == test.labels)
    return 100 * compute_mean_class_accuracy(test.labels, predicted), error, seconds


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--labels", nargs="+", default=["0", "8", "all"], help="for each class")
    parser.add_argument("--setfit", action="store_true", help="add SetFit at 8 labels a class; it must be installed")
    parser.add_argument("--write", type=Path, help="a page whose marked tables are replaced")
    options = parser.parse_args(arguments)
    rows = read_rows(options.directory / "banking77.csv")
    dataset = zerobit.dataset_of_texts([row["text"] for row in rows], [row["class"] for row in rows])
    indices = np.arange(len(rows))
    collection, test = dataset.select_rows(indices[indices % 3 > 0]), dataset.select_rows(indices[::3])
    table = [("Labels a class", "Method", "Accuracy", "Calibration error", "CPU seconds")]
    for label_count in options.labels:
        methods = {
            "Frozen": lambda data, seed: measure_zerobit(data, test, seed, False),
            "Fine-tuned": lambda data, seed: measure_zerobit(data, test, seed, True),
        }
        if options.setfit and label_count == "8":
            methods["SetFit"] = lambda data, seed: measure_setfit(data, test, seed)
        for name, measure in methods.items():
            runs = []
            for seed in range(options.seeds):
                data = collection if label_count == "all" else keep_labels(collection, int(label_count), seed)
                runs.append(measure(data, seed))
                print(label_count, name, seed, np.round(runs[-1], 3), file=sys.stderr, flush=True)
            table.append((label_count, name, *"{:.1f} {:.3f} {:.0f}".format(*np.mean(runs, axis=0)).split()))
    write_tables({"finetuning": format_table(table)}, options.write)


if __name__ == "__main__":
    main()
