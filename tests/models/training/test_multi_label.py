"""Training, saving and evaluating multi-label models."""

import json
from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import list_label_sets, make_multi_label_dataset
from zerobit import Dataset, InvalidInput, Model
from zerobit.classifier.softmax_regression import LinearHead, fit_logistic_regression
from zerobit.data.readers import save_dataset


@pytest.fixture(scope="module")
def dataset():
    return make_multi_label_dataset(noise=1.5)


@pytest.fixture(scope="module")
def model(dataset):
    return zerobit.train(dataset, hash="lsh")


def test_model_is_level_with_logistic_regression_and_its_estimate(model, dataset):
    figures = zerobit.evaluate(Model.from_bytes(model.to_bytes()), dataset).figures
    assert figures["micro_f1"] >= max(figures["logistic_micro_f1"] - 1.5, 85)
    assert model.expected["micro_f1"] == pytest.approx(figures["micro_f1"], abs=3)


def test_test_rows_do_not_affect_training(model, dataset):
    label_matrix = np.where((dataset.split == "train")[:, None], dataset.label_matrix, 1)
    assert zerobit.train(replace(dataset, label_matrix=label_matrix), hash="lsh").digest == model.digest


def test_probabilities_are_independent_and_determine_the_labels(model, dataset):
    embeddings, classes = model.embed(dataset.features[:50]), model.builtin_classes()
    probabilities = model.compute_probabilities(embeddings, classes)[1]
    subset_probabilities = model.compute_probabilities(embeddings, classes.select([1, 4]))[1]
    np.testing.assert_allclose(subset_probabilities, probabilities[:, [1, 4]], atol=1e-4)
    expected = [[classes.names[index] for index in np.argsort(-row) if row[index] > 0.5] for row in probabilities]
    assert list(map(sorted, model.predict_labels(embeddings, classes))) == list(map(sorted, expected))
    assert {0, 1, 2} <= set(map(len, expected))


def test_class_without_rows_is_predicted_from_its_description():
    dataset = make_multi_label_dataset()
    label_matrix = dataset.label_matrix.copy()
    label_matrix[dataset.split == "train", 0] = 0
    model = zerobit.train(replace(dataset, label_matrix=label_matrix), hash="lsh")
    evaluation = zerobit.evaluate(model, dataset)
    assert model.seen.tolist() == [False, *[True] * 5]
    assert evaluation.class_precision[0] > 50  # 25 by chance


def test_class_without_rows_applies_no_more_often_than_the_median_class():
    dataset = replace(make_multi_label_dataset(), split=None)
    rng = np.random.default_rng(0)
    label_matrix = dataset.label_matrix * (rng.random(dataset.label_matrix.shape) < 0.012) * (np.arange(6) > 0)
    model = zerobit.train(replace(dataset, label_matrix=label_matrix), hash="lsh")
    labels = model.predict_labels(model.embed(dataset.features), model.builtin_classes())
    assert sum("a" in names for names in labels) == pytest.approx(np.median(label_matrix.sum(axis=0)[1:]), abs=1)


def test_class_without_a_description_is_learnt(dataset):
    model = zerobit.train(replace(dataset, words=None), hash="lsh")
    assert zerobit.evaluate(model, dataset).figures["micro_f1"] > 85


def test_logistic_regression_fits_a_class_of_two_components():
    features = np.c_[np.linspace(-2, 2, 201), np.ones(201)].astype(np.float32)
    targets = np.abs(features[:, :1]) > 1
    prior = LinearHead(np.array([[1, 0], [-1, 0]], np.float32), np.array([0, 2]))
    head = fit_logistic_regression(prior, features, targets, np.ones((201, 1), np.float32), 0.01)
    assert np.mean((head.compute_logits(features) > 0) == targets) > 0.97


def test_label_lists_become_a_matrix_that_a_dataset_file_keeps(tmp_path):
    dataset = Dataset(np.eye(4), [["b", "a"], "b", [], None])
    save_dataset(dataset, tmp_path / "data.npz")
    for copy in (dataset, zerobit.load_dataset(tmp_path / "data.npz")):
        assert (copy.multi_label, copy.class_names) == (True, ("a", "b"))
        assert copy.label_matrix.tolist() == [[1, 1], [0, 1], [0, 0], [-1, -1]]
        assert copy.unlabeled_rows.tolist() == [3]


def test_table_is_multi_label_by_inference_or_by_the_option(dataset, tmp_path):
    def load_table(labels, **options):
        rows = ({"features": [1.0, float(row)], "labels": label} for row, label in enumerate(labels))
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return zerobit.load_dataset(tmp_path / "rows.jsonl", **options)

    label_sets = list_label_sets(dataset)[:40]
    assert list_label_sets(load_table(label_sets)) == label_sets
    assert load_table([["a"], ["b"], None]).labels.tolist() == [0, 1, -1]
    assert load_table(["a", "b", None], multi_label=True).label_matrix.tolist() == [[1, 0], [0, 1], [-1, -1]]
    with pytest.raises(InvalidInput, match="'multi_label' option is off"):
        load_table(label_sets, multi_label=False)


def test_unsupported_input_is_refused(model, dataset):
    attributes = np.eye(len(dataset.class_names))
    for call, message in [
        (lambda: zerobit.train(dataset, "eszsl"), "one method"),
        (lambda: zerobit.train(dataset, finetune=True), "cannot fine-tune"),
        (lambda: zerobit.train(replace(dataset, attributes=attributes)), "class attributes"),
        (lambda: model.classify(model.embed(dataset.features), model.builtin_classes(), from_codes=True), "code"),
        (lambda: zerobit.evaluate(zerobit.create_initial_model("features", dims=32), dataset), "not multi-label"),
        (lambda: replace(dataset, label_matrix=2 * dataset.label_matrix), "Expected 1, 0, or -1"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call()
