"""Calibration of few-shot classes and of novelty, on new models and on those that 0.1.0 trained from the same data."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import zerobit
from tests.support.paths import MODEL_FIXTURES
from tests.support.synthetic import make_synthetic_dataset
from zerobit import Classes, InvalidInput, Model
from zerobit.model.calibration_defaults import estimate_adaptation_rate

DATASET = make_synthetic_dataset(class_count=40, unseen_count=10, dims=32, attribute_count=48, noise=1.2)
DATASETS = {"described": DATASET, "one-hot": replace(DATASET, attributes=np.eye(40), attribute_names=())}
UNSEEN_LABELS = range(30, 40)
parametrize_releases = pytest.mark.parametrize("release", ["0.1.0", "current"])


@cache
def get_model(dataset_name, release):
    if release == "0.1.0":
        return Model.load(MODEL_FIXTURES / f"format1-{dataset_name}.zb")
    return zerobit.train(DATASETS[dataset_name], "gaussian", bits=32, hash="itq")


def build_few_shot_classes(model, example_count, has_description=False):
    classes = model.builtin_classes()
    for label in UNSEEN_LABELS:
        description = model.class_attributes[label] if has_description else None
        examples = DATASET.features[DATASET.labels == label][:example_count]
        classes = model.add_class(classes, DATASET.class_names[label], description, examples)
    return classes


def compute_accuracies(model, classes, from_codes=False):
    """On the seen classes' test rows, and on the second half of each unseen class's rows."""
    embeddings = model.from_codes(model.encode(DATASET.features)) if from_codes else model.embed(DATASET.features)
    is_correct = model.classify(embeddings, classes, k=1, from_codes=from_codes).indices[:, 0] == DATASET.labels
    seen_accuracy = is_correct[DATASET.get_labeled_rows("test_seen")].mean()
    unseen_accuracy = is_correct[DATASET.get_labeled_rows("test_unseen")].reshape(10, -1)[:, 10:].mean()
    return seen_accuracy, unseen_accuracy


@parametrize_releases
@pytest.mark.parametrize("has_description", [False, True])
def test_few_shot_classes_keep_seen_accuracy_with_one_hot_attributes(release, has_description):
    model = get_model("one-hot", release)
    classes = build_few_shot_classes(model, 3, has_description)
    assert compute_accuracies(model, Classes(classes.names, classes.prototypes, classes.seen))[0] < 0.7
    assert min(compute_accuracies(model, classes)) > 0.93
    assert min(compute_accuracies(model, classes, from_codes=True)) > 0.88


@parametrize_releases
def test_penalty_is_independent_of_other_classes_and_increases_with_examples(release):
    model = get_model("described", release)
    classes = model.builtin_classes()
    for example_count in (1, 3, 20):
        classes = model.add_class(classes, f"of {example_count}", examples=DATASET.features[-example_count:])
    classes = model.add_class(classes, "both", DATASET.attributes[-1], DATASET.features[-1])
    assert classes.examples[-5:].tolist() == [0, 1, 3, 20, 1]
    assert classes.described[-5:].tolist() == [1, 0, 0, 0, 1]
    for calibration in (model.calibration, model.code_calibration):
        penalties = calibration.compute_penalties(classes)
        assert penalties.dtype == np.float32
        assert penalties.tolist() == [
            calibration.compute_penalties(classes.select([index]))[0] for index in range(len(classes))
        ]
        assert penalties[-4] < penalties[-3] < penalties[-2]
        assert penalties[[0, 39]] == pytest.approx([calibration.seen_penalty, 0])


def test_classes_resize_only_default_example_counts():
    model = get_model("described", "current")

    def duplicate_classes(classes):
        prototypes, seen = np.tile(classes.prototypes, (2, 1)), np.tile(classes.seen, 2)
        return replace(classes, names=2 * classes.names, prototypes=prototypes, seen=seen)

    assert duplicate_classes(model.builtin_classes()).examples.tolist() == [0] * 80
    with pytest.raises(InvalidInput, match="examples for each of 80 classes, got 40"):
        duplicate_classes(build_few_shot_classes(model, 1))


@parametrize_releases
@pytest.mark.parametrize("example_count", [0, 3])
def test_novelty_is_low_for_correct_predictions_and_high_for_unregistered_classes(release, example_count):
    model = get_model("described", release)
    rows = DATASET.get_labeled_rows("test_unseen")
    classes = build_few_shot_classes(model, example_count) if example_count else model.builtin_classes()
    predictions = model.classify(model.embed(DATASET.features[rows]), classes.select(range(35)), k=1)
    is_correct = predictions.indices[:, 0] == DATASET.labels[rows]
    is_unregistered = DATASET.labels[rows] >= 35
    assert (predictions.novelty[is_correct] > 0.5).mean() < 0.12
    assert (predictions.novelty[is_unregistered] > 0.5).mean() > 0.82


def test_default_adaptation_rate_is_zero_at_low_expected_accuracy():
    assert estimate_adaptation_rate({"harmonic": 25.0}) == estimate_adaptation_rate({}) == 0
    assert estimate_adaptation_rate({"harmonic": 70.0}) > 0
