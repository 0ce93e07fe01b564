"""Fitting to labels, on synthetic classes that one prototype cannot represent."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import zerobit
from tests.support.synthetic import make_multimodal_dataset
from zerobit import Model
from zerobit.classifier.fitting import fit_classifier, learn_classes
from zerobit.classifier.review import find_label_issues
from zerobit.classifier.sample import NO_CLASS, UNLABELED, Sample
from zerobit.classifier.softmax_regression import LinearHead, fit_softmax_regression, split_components
from zerobit.common.metrics import compute_calibration_error
from zerobit.model.networks import l2_normalize


@pytest.fixture(scope="module")
def scenario():
    """A model from names alone, with the training rows as its collection."""
    dataset = make_multimodal_dataset()
    is_test = dataset.split != "train"
    model = zerobit.train(replace(dataset, features=dataset.features[~is_test], labels=None, split=None), hash="itq")
    return SimpleNamespace(
        dataset=dataset,
        model=model,
        classes=model.builtin_classes(),
        quantized=model.compact(model.embed(dataset.features[~is_test])),
        labels=dataset.labels[~is_test].astype(np.intp),
        test_embeddings=model.embed(dataset.features[is_test]),
        test_labels=dataset.labels[is_test],
    )


def learn_labels(scenario, labels, classes=None):
    return learn_classes(scenario.model, classes or scenario.classes, Sample.from_quantized(scenario.quantized, labels))


def classify_test_rows(scenario, classes):
    predictions = scenario.model.classify(scenario.test_embeddings, classes, k=1)
    return predictions.indices[:, 0], predictions.probabilities[:, 0], predictions.novelty


def test_solver_agrees_with_scikit_learn():
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 3  # with equal counts, logit adjustment changes nothing
    features = np.c_[rng.normal(size=(3, 5))[labels] + rng.normal(size=(300, 5)), np.ones(300)].astype(np.float32)
    prior = LinearHead(np.zeros((3, 6), np.float32), np.arange(4))
    head = fit_softmax_regression(prior, features, np.eye(3, dtype=bool)[labels], np.ones(300), penalty=2.0)
    reference = LogisticRegression(alpha=2.0, fit_intercept=False, tol=1e-8).fit(features, labels)
    np.testing.assert_allclose(head.weights, reference.coef_, atol=0.03)


def test_components_solve_exclusive_or():
    rng = np.random.default_rng(0)
    corners = rng.choice([-0.6, 0.6], (400, 2))
    labels = (corners.prod(axis=1) > 0).astype(int)
    features = np.c_[corners + 0.1 * rng.normal(size=(400, 2)), np.ones(400)].astype(np.float32)
    prior = LinearHead(np.zeros((2, 3), np.float32), np.arange(3))
    heads = [
        fit_softmax_regression(start, features, np.eye(2, dtype=bool)[labels], np.ones(400), 0.1)
        for start in (prior, split_components(prior, features, labels))
    ]
    linear_accuracy, accuracy = (np.mean(head.compute_logits(features).argmax(axis=1) == labels) for head in heads)
    assert linear_accuracy < 0.8
    assert accuracy > 0.99


def test_accuracy_rises_with_labels_and_probabilities_are_calibrated(scenario):
    accuracies = []
    for label_count in (0, 100, len(scenario.labels)):
        labels = np.where(np.arange(len(scenario.labels)) < label_count, scenario.labels, UNLABELED)
        predicted, probabilities, novelty = classify_test_rows(scenario, learn_labels(scenario, labels))
        accuracies.append(np.mean(predicted == scenario.test_labels))
    assert accuracies[0] + 0.1 < accuracies[1] < accuracies[2]
    assert accuracies[2] > 0.95
    assert compute_calibration_error(probabilities, predicted == scenario.test_labels) < 0.04
    assert np.mean(novelty > 0.5) < 0.2


def test_quantized_logits_equal_those_of_reconstructed_embeddings(scenario):
    model, classes = scenario.model, learn_labels(scenario, scenario.labels)
    assert max(map(len, classes.components)) > 1
    expected = model.compute_probabilities(model.scorer.reconstruct_embeddings(scenario.quantized), classes)[0]
    np.testing.assert_allclose(model.scorer.compute_logits(scenario.quantized, classes), expected, atol=0.01)


def test_prototype_of_a_class_with_components_does_not_move(scenario):
    classes = learn_labels(scenario, scenario.labels)
    for label_count in (0, 100):
        labels = np.where(np.arange(len(scenario.labels)) < label_count, scenario.labels, UNLABELED)
        np.testing.assert_array_equal(learn_labels(scenario, labels, classes).prototypes, classes.prototypes)


def test_labels_of_one_class_do_not_take_over_the_others(scenario):
    before, after = (
        classify_test_rows(scenario, learn_labels(scenario, np.where(is_labeled, scenario.labels, UNLABELED)))[0]
        for is_labeled in (False, scenario.labels == 0)
    )
    is_other = scenario.test_labels > 0
    assert np.mean(after[~is_other] == 0) > 0.9
    assert (
        np.mean((after == scenario.test_labels)[is_other]) > np.mean((before == scenario.test_labels)[is_other]) - 0.03
    )


def test_items_of_no_class_become_novel_and_improbable(scenario):
    classes = learn_labels(
        scenario, np.where(scenario.labels == 3, NO_CLASS, scenario.labels), scenario.classes.select([0, 1, 2])
    )
    predicted, probabilities, novelty = classify_test_rows(scenario, classes)
    is_no_class = scenario.test_labels == 3
    assert np.mean((novelty > 0.5)[is_no_class] & (probabilities < 0.5)[is_no_class]) > 0.9
    assert np.mean(((predicted == scenario.test_labels) & (probabilities > 0.5))[~is_no_class]) > 0.9


def test_rejections_of_the_only_class_are_fitted_as_no_class(scenario):
    is_member = scenario.labels == 1
    sample = Sample.from_quantized(scenario.quantized, np.where(is_member, 0, UNLABELED))
    rejected = np.c_[np.flatnonzero(~is_member), np.zeros(np.count_nonzero(~is_member), int)]
    classes = learn_classes(scenario.model, scenario.classes.select([1]), sample._replace(rejected=rejected))
    assert np.mean((classify_test_rows(scenario, classes)[1] > 0.5) == (scenario.test_labels == 1)) > 0.95


def test_class_added_after_fitting_competes_at_once(scenario):
    """Class 0 has one mode, which its text embedding describes."""
    rows = scenario.labels > 0
    sample = Sample.from_quantized(scenario.quantized[rows], scenario.labels[rows] - 1)
    classes = learn_classes(scenario.model, scenario.classes.select([1, 2, 3]), sample)
    classes = scenario.model.add_class(classes, "new", words=scenario.dataset.words[0])
    is_correct = (classify_test_rows(scenario, classes)[0] + 1) % 4 == scenario.test_labels
    assert is_correct[scenario.test_labels == 0].mean() > 0.8
    assert is_correct[scenario.test_labels > 0].mean() > 0.9


def test_label_issues_are_the_changed_labels(scenario):
    labels = scenario.labels.copy()
    labels[:20] = (labels[:20] + 1) % 4
    sample = Sample.from_quantized(scenario.quantized, labels)
    issues = find_label_issues(scenario.model, scenario.classes, sample, sample, 20)
    assert sum(row < 20 and suggested == scenario.labels[row] for row, _, suggested, _ in issues) >= 16
    assert [issue.score for issue in issues] == sorted((issue.score for issue in issues), reverse=True)


@pytest.mark.parametrize("class_count", [2, 4])
def test_train_fits_and_cross_validates_the_classifier(scenario, class_count):
    dataset = scenario.dataset
    dataset = replace(
        dataset, labels=dataset.labels % class_count, class_names=dataset.class_names[:class_count], words=None
    )
    model = Model.from_bytes(zerobit.train(dataset, hash="itq").to_bytes())
    evaluation = zerobit.evaluate(model, dataset)
    figures, is_test = evaluation.figures, dataset.split != "train"
    assert figures["accuracy"] > max(figures["logistic_accuracy"], 93)
    assert model.expected["accuracy"] == pytest.approx(figures["accuracy"], abs=4)
    confusion = evaluation.confusion
    np.testing.assert_allclose(evaluation.class_precision, 100 * confusion.diagonal() / confusion.sum(axis=0))

    features, labels = l2_normalize(dataset.features), dataset.labels
    peers = (
        LogisticRegression(alpha=1 / c, max_iter=1000).fit(features[~is_test], labels[~is_test]) for c in (10, 100)
    )
    expected = 100 * max(peer.score(features[is_test], labels[is_test]) for peer in peers)
    assert figures["logistic_accuracy"] == pytest.approx(expected, abs=1)

    # The training rows, imported with their labels, are not fitted a second time.
    sample = Sample.from_quantized(model.compact(model.embed(dataset.features[~is_test])), labels[~is_test].astype(int))
    assert not fit_classifier(model, model.builtin_classes(), sample).is_fitted.any()


def test_cross_validated_accuracy_of_random_labels_is_chance():
    """In 150 dimensions, a model that had seen the held-out rows would classify nearly all of them correctly."""
    features = np.random.default_rng(1).normal(size=(200, 150))
    model = zerobit.train(zerobit.Dataset(features, np.arange(200) % 4, tuple("abcd")), hash="itq")
    assert model.expected["accuracy"] < 40
