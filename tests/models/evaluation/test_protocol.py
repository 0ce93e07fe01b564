"""`evaluate`, against direct implementations of the documented protocol."""

from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.log_odds import compute_log_odds
from tests.support.synthetic import make_synthetic_dataset
from zerobit.common import metrics
from zerobit.model.bits import compute_hamming_distances
from zerobit.model.networks import l2_normalize


@pytest.fixture(scope="module")
def noisy_dataset():
    return make_synthetic_dataset(noise=1.5)


def test_map_matches_reference(planted_model, noisy_dataset):
    rows = np.flatnonzero(noisy_dataset.split != "train")
    codes = planted_model.encode(noisy_dataset.features[rows])
    labels = noisy_dataset.labels[rows]
    precisions = [
        metrics.compute_average_precision(
            np.delete(compute_hamming_distances(codes[[query]], codes)[0], query),
            np.delete(labels == labels[query], query),
        )
        for query in np.flatnonzero(noisy_dataset.split[rows] == "test_unseen")[::3]
    ]
    assert zerobit.evaluate(planted_model, noisy_dataset).figures["map"] == pytest.approx(100 * np.mean(precisions))


def test_class_map_ranks_two_thirds_of_test_rows_by_log_odds(planted_model):
    dataset = make_synthetic_dataset(noise=2.5)
    model = planted_model
    database_rows = np.delete(np.flatnonzero(dataset.split != "train"), np.s_[::3])
    quantized = model.compact(model.embed(dataset.features[database_rows]))
    logits = model.scorer.compute_logits(quantized, model.builtin_classes())
    precisions = [
        metrics.compute_average_precision(-compute_log_odds(logits, label), dataset.labels[database_rows] == label)
        for label in range(24, 30)
    ]
    assert 0.3 < np.mean(precisions) < 0.95
    assert zerobit.evaluate(model, dataset).figures["class_map"] == pytest.approx(100 * np.mean(precisions), abs=0.01)


def test_baseline_is_independent_of_model(planted_model, noisy_dataset):
    def get_baseline_figures(model):
        return {
            key: value for key, value in zerobit.evaluate(model, noisy_dataset).figures.items() if "baseline" in key
        }

    figures = get_baseline_figures(planted_model)
    assert figures == get_baseline_figures(zerobit.train(make_synthetic_dataset(seed=1), "eszsl", hash="lsh"))
    assert 50 < figures["baseline_zsl"] < zerobit.evaluate(planted_model, noisy_dataset).figures["zsl"]  # chance is 17

    rows = np.flatnonzero(noisy_dataset.split != "train")
    features = l2_normalize(noisy_dataset.features[rows])
    vectors = l2_normalize(features - features.mean(axis=0))
    labels = noisy_dataset.labels[rows]
    precisions = [
        metrics.compute_average_precision(
            np.delete(-vectors @ vectors[query], query), np.delete(labels == labels[query], query)
        )
        for query in np.flatnonzero(labels >= 24)[::3]
    ]
    assert figures["baseline_map_reranked"] == pytest.approx(100 * np.mean(precisions), abs=0.01)


def test_baseline_uses_description_cosine_only_in_shared_space(noisy_dataset):
    class_means = np.stack([noisy_dataset.features[noisy_dataset.labels == label].mean(axis=0) for label in range(30)])
    for attributes, method in (
        (class_means, "cosine between"),
        (np.roll(class_means, 1, axis=1), "nearest class mean"),
    ):
        dataset = replace(noisy_dataset, attributes=attributes, attribute_names=())
        assert method in zerobit.evaluate(zerobit.train(dataset, "eszsl", hash="lsh"), dataset).baseline_method


def test_baseline_is_chance_without_training_rows(planted_model, noisy_dataset):
    test_only_dataset = replace(
        noisy_dataset, split=np.where(noisy_dataset.split == "train", "test_seen", noisy_dataset.split)
    )
    evaluation = zerobit.evaluate(planted_model, test_only_dataset)
    assert "guessing" in evaluation.baseline_method
    assert [evaluation.figures[f"baseline_{key}"] for key in ("zsl", "harmonic")] == pytest.approx([100 / 6, 100 / 30])


def test_classes_and_attributes_are_joined_by_name(planted_model, noisy_dataset):
    reversed_dataset = replace(
        noisy_dataset,
        labels=29 - noisy_dataset.labels,
        class_names=noisy_dataset.class_names[::-1],
        attributes=noisy_dataset.attributes[::-1, ::-1],
        attribute_names=noisy_dataset.attribute_names[::-1],
    )
    expected = zerobit.evaluate(planted_model, noisy_dataset).figures
    assert zerobit.evaluate(planted_model, reversed_dataset).figures == pytest.approx(expected, abs=1e-4)
    with pytest.raises(zerobit.InvalidInput, match="attribute00, wings"):
        zerobit.evaluate(
            planted_model, replace(noisy_dataset, attribute_names=("wings", *noisy_dataset.attribute_names[1:]))
        )


def test_dataset_without_test_rows_is_rejected(planted_model, planted):
    with pytest.raises(zerobit.InvalidInput, match="no test rows"):
        zerobit.evaluate(planted_model, replace(planted, split=None))
