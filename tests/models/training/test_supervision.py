"""Training with text embeddings, labels alone or no labels, on synthetic data with known classes."""

from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset, make_text_embedding_dataset
from zerobit import Dataset, InvalidInput, Model
from zerobit.collection import adapt
from zerobit.data.readers import save_dataset
from zerobit.evaluation.report import render_report

DATASET = make_text_embedding_dataset()
IS_TRAINING_ROW = DATASET.split == "train"


def train_with_itq(dataset, **options):
    return zerobit.train(dataset, hash="itq", **options)


def compute_accuracy(model, dataset, classes=None):
    classes = classes or model.builtin_classes()
    predicted = model.classify(model.embed(dataset.features), classes, k=1).indices[:, 0]
    return np.mean(np.array(classes.names)[predicted] == np.array(dataset.class_names)[dataset.labels])


@pytest.mark.parametrize("modality_gap", [0.0, 3.0])
@pytest.mark.parametrize("seen_count", [4, 30])
def test_text_model_is_within_two_points_of_cosine_baseline(modality_gap, seen_count):
    dataset = make_text_embedding_dataset(
        class_count=seen_count + 12, unseen_count=12, noise=1.3, modality_gap=modality_gap
    )
    model = train_with_itq(dataset)
    evaluation = zerobit.evaluate(model, dataset)
    assert (model.start, model.attribute_names) == ("words", ())
    assert "text embedding" in evaluation.baseline_method
    assert evaluation.figures["zsl"] > evaluation.figures["baseline_zsl"] - 2
    assert "attribute" not in render_report(model, dataset, evaluation)


def test_attributes_are_treated_as_text_only_in_feature_space():
    model = train_with_itq(replace(DATASET, attributes=DATASET.words, words=None))
    assert (model.start, model.has_text_embedding_attributes, model.has_named_attributes) == ("words", True, False)
    np.testing.assert_allclose(
        model.builtin_classes().prototypes, train_with_itq(DATASET).builtin_classes().prototypes, atol=1e-3
    )
    assert model.explain(model.embed(DATASET.features[0])[0], *model.class_attributes[:2]) == []
    assert train_with_itq(make_synthetic_dataset(attribute_count=48)).start == "attributes"


def test_attributes_with_text_beat_either_alone():
    rng = np.random.default_rng(0)
    dataset = make_synthetic_dataset(class_count=60, unseen_count=20, noise=1.0)
    class_means = np.stack([dataset.features[dataset.labels == label].mean(axis=0) for label in range(60)])
    noisy_attributes = dataset.attributes + 0.2 * rng.normal(size=dataset.attributes.shape)
    dataset = replace(dataset, attributes=noisy_attributes, words=class_means + 2 * rng.normal(size=class_means.shape))
    model = train_with_itq(dataset)
    joint_harmonic, *single_harmonics = (
        zerobit.evaluate(model, variant).figures["harmonic"]
        for variant in (dataset, replace(dataset, words=None), replace(dataset, attributes=None, attribute_names=()))
    )
    assert model.start == "attributes and words"
    assert joint_harmonic > max(single_harmonics) + 2
    assert min(single_harmonics) > 54


def test_labels_only_model_adds_classes_from_examples():
    dataset = replace(DATASET, words=None)
    model = train_with_itq(dataset)
    assert (model.start, len(model.class_names), model.expected["examples"]) == ("labels", 24, 5)
    evaluation = zerobit.evaluate(model, dataset)
    assert evaluation.figures["harmonic"] > 95
    assert evaluation.confusion[24:].sum() == 6 * 15  # the examples are not tested
    with pytest.raises(InvalidInput, match="trained without attributes"):
        model.describe([1.0])
    with pytest.raises(InvalidInput, match="cannot take a class as words"):
        model.prototype(None, words=DATASET.words[0])
    with pytest.raises(InvalidInput, match="vsar needs labelled classes with attributes or text"):
        train_with_itq(dataset, method="vsar")


def test_uninformative_names_are_ignored_and_later_text_works():
    random_embeddings = np.where(
        DATASET.seen[:, None], np.random.default_rng(1).normal(size=DATASET.words.shape), DATASET.words
    )
    model = train_with_itq(replace(DATASET, words=random_embeddings))
    assert model.start == "labels"
    assert zerobit.evaluate(model, DATASET).figures["harmonic"] > 97


def test_eszsl_uses_text_embeddings_as_attributes():
    model = train_with_itq(DATASET, method="eszsl")
    assert (model.start, model.has_text_projection) == ("words", True)
    assert zerobit.evaluate(model, DATASET).figures["zsl"] > 97


def test_unsupervised_adaptation_improves_accuracy_from_names():
    dataset = make_text_embedding_dataset(noise=1.1, rows_per_class=30)
    model = train_with_itq(Dataset(dataset.features, None, dataset.class_names, words=dataset.words))
    assert (model.start, model.seen.any(), dict(model.expected)) == ("collection", False, {})
    initial_accuracy = compute_accuracy(model, dataset)
    adapted_accuracy = compute_accuracy(model, dataset, adapt(model, model.builtin_classes(), dataset.features))
    assert adapted_accuracy > initial_accuracy + 0.03 > 0.85


def test_features_only_model_retrieves_and_adds_classes_from_examples():
    model = Model.from_bytes(zerobit.train(Dataset(DATASET.features)).to_bytes())
    figures = zerobit.evaluate(model, replace(DATASET, split=np.full(len(DATASET.labels), "test_unseen"))).figures
    assert model.class_names == ()
    assert figures["map"] > figures["baseline_map"] + 8
    assert figures["zsl"] > 95
    with pytest.raises(InvalidInput, match="needs 6 distinct rows, got 3"):
        train_with_itq(Dataset(np.tile(DATASET.features[:3], (9, 1))))


@pytest.mark.parametrize(("class_count", "labeled_count"), [(2, 10), (5, 1)])
def test_too_few_labeled_rows_become_examples(class_count, labeled_count):
    dataset = make_text_embedding_dataset(class_count=class_count, unseen_count=0, rows_per_class=40)
    labels = np.where(np.arange(len(dataset.labels)) % 40 < labeled_count, dataset.labels, -1)
    model = train_with_itq(Dataset(dataset.features, labels, dataset.class_names))
    assert (model.start, model.builtin_classes().examples.tolist()) == ("collection", [labeled_count] * class_count)
    assert compute_accuracy(model, dataset) > 0.97


def test_small_training_set_generalizes_to_unseen_classes():
    labels = np.where((DATASET.labels < 4) & IS_TRAINING_ROW, DATASET.labels, -1)
    small_dataset = Dataset(
        DATASET.features[labels >= 0][::3], labels[labels >= 0][::3], DATASET.class_names, words=DATASET.words
    )
    figures = zerobit.evaluate(
        zerobit.train(small_dataset), replace(DATASET, split=np.full(600, "test_unseen"))
    ).figures
    assert figures["map"] > figures["baseline_map"] - 5
    assert figures["class_map"] > figures["baseline_class_map"] - 2


@pytest.mark.parametrize("supervision", ["words", "labels", "collection"])
def test_test_rows_and_unseen_text_do_not_affect_model(supervision):
    dataset = replace(DATASET, words=None) if supervision == "labels" else DATASET
    if supervision == "collection":
        dataset = replace(dataset, labels=np.where(IS_TRAINING_ROW, -1, dataset.labels))
    perturbed_dataset = replace(
        dataset, features=np.where(IS_TRAINING_ROW[:, None], dataset.features, 1 - dataset.features)
    )
    if supervision == "words":
        perturbed_dataset = replace(
            perturbed_dataset, words=np.where(dataset.seen[:, None], dataset.words, -dataset.words)
        )
    model = train_with_itq(dataset)
    assert model.start == supervision
    assert (
        replace(train_with_itq(perturbed_dataset), class_text_embeddings=model.class_text_embeddings).digest
        == model.digest
    )


def test_dataset_file_preserves_text_embeddings_and_missing_labels(tmp_path):
    dataset = replace(
        DATASET, labels=np.where(DATASET.labels == 3, -1, DATASET.labels), class_texts=DATASET.class_names
    )
    save_dataset(dataset, tmp_path / "a.npz")
    loaded = zerobit.load_dataset(tmp_path / "a.npz")
    assert (loaded.class_texts, len(loaded.unlabeled_rows), loaded.attributes.shape) == (
        dataset.class_texts,
        16,
        (30, 0),
    )
    np.testing.assert_array_equal(loaded.words, dataset.words)


def test_accuracy_is_robust_to_column_units():
    dataset = make_synthetic_dataset(noise=1.0)
    scales = np.geomspace(1e-3, 1e3, 48)
    mixed_unit_dataset = replace(dataset, features=(dataset.features + 40) * scales)
    model = train_with_itq(mixed_unit_dataset)
    assert model.settings["scaling"] != "direction"
    assert (
        zerobit.evaluate(model, mixed_unit_dataset).figures["zsl"]
        > zerobit.evaluate(train_with_itq(dataset), dataset).figures["zsl"] - 3
    )


def test_classes_that_differ_only_in_variance_are_separated():
    rng = np.random.default_rng(0)
    labels = np.arange(1200) % 6
    deviations = np.where(np.arange(18) // 3 == labels[:, None], 6, 1)
    dataset = Dataset(100 + deviations * rng.normal(size=deviations.shape), labels, tuple("abcdef"))
    assert compute_accuracy(train_with_itq(dataset), dataset) > 0.96


@pytest.mark.parametrize(
    ("column_name", "values", "message"),
    [
        ("when", 1.7e9 + np.random.default_rng(0).integers(10**7, size=600), "'when' of the features holds times"),
        ("Timestamp", np.random.default_rng(0).random(600), "'Timestamp' of the features holds times"),
        ("sample", 3 * np.arange(600), "'sample' of the features holds a running number"),
    ],
)
def test_time_column_is_rejected_by_name(column_name, values, message, tmp_path):
    rows = (
        f"{first:.3f},{value},{second:.3f},c{label}"
        for (first, second), value, label in zip(DATASET.features[:, :2], values, DATASET.labels, strict=True)
    )
    (tmp_path / "a.csv").write_text("\n".join([f"a,{column_name},b,class", *rows]))
    with pytest.raises(InvalidInput, match=message):
        train_with_itq(zerobit.load_dataset(tmp_path / "a.csv"))
