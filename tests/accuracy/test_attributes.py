"""The accuracy that must be kept on real features. One seed here; the benchmark averages three."""

from dataclasses import replace

import numpy as np
import pytest

import zerobit
from benchmarks.accuracy_cells import compute_harmonic_from_examples, compute_usage_figures
from tests.support.real_models import load_and_train, mark_extended
from zerobit import Classes
from zerobit.classifier.discovery import discover_clusters
from zerobit.classifier.fitting import learn_classes
from zerobit.classifier.sample import Sample
from zerobit.common import metrics
from zerobit.model import calibration_defaults

DATASET_NAMES = ("cub-resnet", "cub100-dinov2", "awa1-handcrafted", "banking77-minilm")
DATASET_CASES = (*DATASET_NAMES[:2], *map(mark_extended, DATASET_NAMES[2:]))
MEASURED = {
    "zsl": (68.1, 90.1, 34.7, 76.6),
    "harmonic": (60.4, 89.8, 26.3, 78.2),
    "class_map": (65.6, 94.6, 20.9, 78.2),
    "zsl_learnt": (75.1, 96.5, 34.5, 83.7),
    "harmonic_learnt": (67.6, 94.0, 25.4, 82.7),
    "class_map_learnt": (74.8, 99.0, 20.3, 83.8),
    "map_reranked": (44.1, 88.4, 18.3, 65.2),
    "zsl_one_example": (45.0, 85.3, 19.4, 73.0),
    "zsl_attributes_and_example": (71.3, 94.9, 34.8, 79.2),
    "zsl_ten_attributes": (41.3, 60.4, 32.6, None),
    "harmonic_1_examples": (46.5, 90.0, 19.4, 71.4),
    "harmonic_5_examples": (65.0, 95.2, 25.0, 85.2),
    "harmonic_20_examples": (71.4, 95.4, 31.0, 89.2),
    "flagged_unregistered": (42.6, 84.5, 22.3, 73.0),
}
# The hash varies by a point or two between processors, so its figures get a wider tolerance.
MEASURED_OF_CODES = {
    "zsl_from_code": (59.5, 82.4, 34.6, 69.4),
    "map": (33.9, 76.4, 15.5, 55.3),
    "map_adapted": (47.1, 94.0, 16.7, 70.6),
}
# What learning adds to H where the registered classes are not those of the items.
MEASURED_GAINS = {"half absent": (3.5, 1.8, -0.2, 0.3), "five registered": (0.2, 0.6, -0.4, 1.6)}
NOVELTY_AUROC = (0.726, 0.940, 0.557, 0.882)


@pytest.mark.parametrize("name", DATASET_CASES)
def test_default_model_meets_accuracy_floors(data_dir, name):
    model, dataset = load_and_train(data_dir / f"{name}.npz")
    figures, column = (
        zerobit.evaluate(model, dataset).figures | compute_usage_figures(model, dataset, 0),
        DATASET_NAMES.index(name),
    )
    for measured, tolerance in ((MEASURED, 1.0), (MEASURED_OF_CODES, 2.5)):
        floors = {figure: values[column] - tolerance for figure, values in measured.items() if values[column]}
        assert {figure: figures[figure] for figure in floors if figures[figure] < floors[figure]} == {}
    # On awa1-handcrafted the tolerance of the floor exceeds the 1.4 points that refitting the hash gains.
    assert figures["map_adapted"] > figures["map"]
    assert figures["novelty_auroc"] >= NOVELTY_AUROC[column] - 0.01
    assert figures["flagged_right"] <= (13, 8, 7, 7)[column]
    assert figures["ece"] <= (0.055, 0.04, 0.03, 0.075)[column]


def encode_test_rows(path):
    model, dataset = load_and_train(path)
    rows = np.flatnonzero(dataset.split != "train")
    embeddings = model.embed(dataset.features[rows])
    return model, model.builtin_classes(), embeddings, model.compact(embeddings), dataset.labels[rows]


@pytest.mark.parametrize("name", DATASET_CASES)
def test_learning_moves_the_unseen_classes_towards_their_items(data_dir, name):
    """On awa1-handcrafted learning gains no accuracy, so no floor shows that it runs."""
    model, classes, embeddings, quantized, labels = encode_test_rows(data_dir / f"{name}.npz")
    adapted = learn_classes(model, classes, Sample.from_quantized(quantized))
    unseen = np.flatnonzero(~classes.seen)
    means = np.stack([embeddings[labels == label].mean(axis=0) for label in unseen])
    before, after = (
        model.space.compute_scores(means, candidates.select(unseen)).diagonal() for candidates in (classes, adapted)
    )
    assert after.mean() > 1.01 * before.mean()  # measured: 1.03 on awa1-handcrafted, and 1.06 to 1.21 on the others


@pytest.mark.parametrize("name", DATASET_CASES)
@pytest.mark.parametrize("scenario", MEASURED_GAINS)
def test_learning_does_no_harm_where_classes_and_items_disagree(data_dir, name, scenario):
    model, all_classes, embeddings, quantized, labels = encode_test_rows(data_dir / f"{name}.npz")
    is_query, gains = np.arange(len(labels)) % 3 == 0, []
    for seed in range(3):
        unseen = np.random.default_rng(seed).permutation(np.flatnonzero(~all_classes.seen))
        absent, unregistered = (unseen[::2], []) if scenario == "half absent" else ([], unseen[5:])
        class_indices = np.setdiff1d(np.arange(len(all_classes)), unregistered)
        classes, rows = all_classes.select(class_indices), is_query & np.isin(labels, class_indices)
        adapted = learn_classes(model, classes, Sample.from_quantized(quantized[~is_query & ~np.isin(labels, absent)]))
        harmonics = []
        for candidates in (classes, adapted):
            predicted = class_indices[model.classify(embeddings[rows], candidates, k=1).indices[:, 0]]
            accuracies = metrics.compute_class_accuracies(labels[rows], predicted, len(all_classes))
            harmonics.append(
                metrics.compute_harmonic_mean(
                    *(np.nanmean(accuracies[mask]) for mask in (all_classes.seen, ~all_classes.seen))
                )
            )
        gains.append(100 * (harmonics[1] - harmonics[0]))
    assert np.mean(gains) >= MEASURED_GAINS[scenario][DATASET_NAMES.index(name)] - 1


def test_class_without_items_does_not_take_those_of_unregistered_classes(data_dir):
    model, all_classes, embeddings, quantized, labels = encode_test_rows(data_dir / "cub100-dinov2.npz")
    losses = []
    for seed in range(3):
        unseen = np.random.default_rng(seed).permutation(np.flatnonzero(~all_classes.seen))
        class_indices, is_absent = np.setdiff1d(np.arange(len(all_classes)), unseen[1::2]), np.isin(labels, unseen[::2])
        classes = all_classes.select(class_indices)
        before, after = (
            np.mean(
                class_indices[model.classify(embeddings[is_absent], candidates, k=1).indices[:, 0]] == labels[is_absent]
            )
            for candidates in (classes, learn_classes(model, classes, Sample.from_quantized(quantized[~is_absent])))
        )
        losses.append(100 * (before - after))
    assert np.mean(losses) <= 3


@pytest.mark.parametrize("name", DATASET_CASES)
def test_discovery_finds_little_when_every_class_is_registered(data_dir, name):
    model, classes, _, quantized, _ = encode_test_rows(data_dir / f"{name}.npz")
    sample = Sample.from_quantized(quantized)
    assert len(discover_clusters(model, learn_classes(model, classes, sample), sample, 20)) <= 2


@pytest.mark.parametrize(("name", "floor"), [("cub-resnet", 52), ("cub100-dinov2", 90)])
def test_discovery_finds_the_unregistered_birds(data_dir, name, floor):
    model, classes, _, quantized, labels = encode_test_rows(data_dir / f"{name}.npz")
    unseen = np.flatnonzero(~classes.seen)
    clusters = discover_clusters(model, classes.select(classes.seen), Sample.from_quantized(quantized), len(unseen))
    overlap_counts = np.array(
        [np.bincount(labels[cluster.rows], minlength=len(classes))[unseen] for cluster in clusters]
    )
    sizes = np.array([[len(cluster.rows)] for cluster in clusters]) + np.bincount(labels)[unseen]
    assert 100 * (2 * overlap_counts / sizes).max(axis=0).mean() >= floor


@pytest.mark.parametrize(("missing_count", "floor"), [(78, 65), (79, 65), (200, 55)])
def test_rescaled_attribute_lists_with_missing_values_keep_accuracy(data_dir, missing_count, floor):
    model, dataset = load_and_train(data_dir / "cub-resnet.npz")
    rows, unseen = dataset.get_labeled_rows("test_unseen"), np.flatnonzero(~dataset.seen)
    lists = dataset.attributes[unseen] / 100
    lists[np.random.default_rng(0).random(lists.shape).argsort(axis=1) < missing_count] = np.nan
    classes = Classes.from_prototypes(np.stack([model.prototype(model.describe(values)) for values in lists]))
    predicted = unseen[model.classify(model.embed(dataset.features[rows]), classes, k=1).indices[:, 0]]
    assert 100 * np.mean(predicted == dataset.labels[rows]) >= floor


def test_classes_of_examples_join_a_model_of_only_four_classes(data_dir):
    full_dataset = zerobit.load_dataset(data_dir / "cub100-dinov2.npz")
    classes = np.union1d(np.flatnonzero(full_dataset.seen)[::20], np.flatnonzero(~full_dataset.seen)[::7])
    rows = np.isin(full_dataset.labels, classes)
    labels, names = np.searchsorted(classes, full_dataset.labels[rows]), tuple(map(str, classes))
    dataset = zerobit.Dataset(
        full_dataset.features[rows], labels, names, full_dataset.attributes[classes], split=full_dataset.split[rows]
    )
    model = zerobit.train(dataset, "gaussian", hash="lsh")
    as_format_1 = replace(model.calibration, example_bonus=calibration_defaults.estimate_example_bonus(model.space, 0))
    for calibration in (model.calibration, as_format_1):
        assert compute_harmonic_from_examples(replace(model, calibration=calibration), dataset, 3) >= 95


@pytest.mark.parametrize(
    ("method", "zsl", "harmonic"),
    [("vsar", 83.8, 80.2), ("eszsl", 83.2, 82.0), mark_extended("vcb", 88.7, 86.8), mark_extended("vpb", 89.0, 87.9)],
)
def test_other_methods_meet_accuracy_floors(data_dir, method, zsl, harmonic):
    dataset = zerobit.load_dataset(data_dir / "cub100-dinov2.npz")
    figures = zerobit.evaluate(zerobit.train(dataset, method, hash="itq"), dataset).figures
    assert figures["zsl"] >= zsl - 1.5
    assert figures["harmonic"] >= harmonic - 1.5
