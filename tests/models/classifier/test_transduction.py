"""Adapting classes to a collection, on synthetic classes whose means differ from what their attributes predict."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import zerobit
from tests.support.paths import MODEL_FIXTURES
from tests.support.synthetic import make_synthetic_dataset
from zerobit import Classes, InvalidInput, Model
from zerobit.classifier import sample as sample_module
from zerobit.classifier.discovery import discover_clusters
from zerobit.classifier.fitting import fit_classifier, learn_classes
from zerobit.classifier.prototypes import apply_updates
from zerobit.classifier.review import find_label_issues, select_review_rows
from zerobit.classifier.sample import NO_CLASS, UNLABELED, Sample
from zerobit.collection import adapt
from zerobit.common.metrics import compute_average_precision
from zerobit.model.bits import compute_hamming_distances
from zerobit.training import refit_hash

MODEL_PATHS = sorted(MODEL_FIXTURES.glob("*.zb"))
SEEN_COUNT = 32
CLASS_COUNT = 40


def learn_updates(model, classes, sample):
    return fit_classifier(model, classes, sample).updates


@pytest.fixture(scope="module")
def scenario():
    """A model, the test rows as a collection, and the classes before and after adaptation to it."""
    dataset = make_synthetic_dataset(
        class_count=CLASS_COUNT, unseen_count=CLASS_COUNT - SEEN_COUNT, rows_per_class=40, noise=1.0
    )
    class_offsets = 0.9 * np.random.default_rng(1).normal(size=(CLASS_COUNT, dataset.features.shape[1]))
    dataset = replace(dataset, features=(dataset.features + class_offsets[dataset.labels]).astype(np.float32))
    model = zerobit.train(dataset, "gaussian", hash="itq")
    rows = np.flatnonzero(dataset.split != "train")
    embeddings = model.embed(dataset.features[rows])
    quantized = model.compact(embeddings)
    classes = model.builtin_classes()
    updates = learn_updates(model, classes, Sample.from_quantized(quantized))
    return SimpleNamespace(
        dataset=dataset,
        model=model,
        features=dataset.features[rows],
        labels=dataset.labels[rows],
        embeddings=embeddings,
        quantized=quantized,
        classes=classes,
        updates=updates,
        adapted_classes=apply_updates(model, classes, updates),
    )


def predict_labels(scenario, classes):
    return scenario.model.classify(scenario.embeddings, classes, k=1).indices[:, 0]


def make_labeled_sample(quantized, labels_by_row=(), rejected=()):
    sample = Sample.from_quantized(quantized)._replace(rejected=np.array(rejected, int).reshape(-1, 2))
    for row, label in labels_by_row:
        sample.labels[row] = label
    return sample


def stack_class_parameters(classes):
    return np.c_[classes.prototypes, classes.adapted_fraction, classes.bias]


def test_adaptation_improves_accuracy(scenario):
    adapted_labels = predict_labels(scenario, scenario.adapted_classes)
    assert np.mean(predict_labels(scenario, scenario.classes) == scenario.labels) < 0.97
    assert np.mean(adapted_labels == scenario.labels) > 0.99
    logits = scenario.model.scorer.compute_logits(scenario.quantized, scenario.adapted_classes)
    assert np.mean(logits.argmax(axis=1) == adapted_labels) > 0.98


def test_learn_is_deterministic_and_reports_monotonic_progress(scenario):
    fractions = []
    sample = Sample.from_quantized(scenario.quantized)
    updates = fit_classifier(
        scenario.model, scenario.classes, sample, progress=lambda _, fraction: fractions.append(fraction)
    ).updates
    np.testing.assert_array_equal(updates, scenario.updates)
    assert fractions == sorted(fractions)
    assert len(fractions) > 5
    assert fractions[-1] == 1


@pytest.mark.parametrize("absent_label", range(SEEN_COUNT, CLASS_COUNT))
def test_class_without_items_is_unchanged(scenario, absent_label):
    sample = Sample.from_quantized(scenario.quantized[scenario.labels != absent_label])
    updates = learn_updates(scenario.model, scenario.classes, sample)
    assert np.flatnonzero(~updates.any(axis=1)).tolist() == [absent_label]
    adapted_classes = apply_updates(scenario.model, scenario.classes, updates)
    np.testing.assert_array_equal(
        stack_class_parameters(adapted_classes)[absent_label], stack_class_parameters(scenario.classes)[absent_label]
    )


@pytest.mark.parametrize("label", range(SEEN_COUNT, CLASS_COUNT))
def test_class_does_not_absorb_items_of_unregistered_classes(scenario, label):
    classes = scenario.classes.select([*range(SEEN_COUNT), label])
    item_count = learn_updates(scenario.model, classes, Sample.from_quantized(scenario.quantized))[-1, -2]
    # The class has 40 items, and the unregistered classes 280. Rounding alone changes the count by a few.
    assert 35 < item_count < 60


def test_near_duplicates_count_once(scenario):
    noise = np.random.default_rng(0).integers(-1, 2, (300, scenario.quantized.shape[1]))
    duplicates = np.clip(scenario.quantized[-1] + noise, -127, 127).astype(np.int8)
    updates = learn_updates(
        scenario.model, scenario.classes, Sample.from_quantized(np.r_[scenario.quantized, duplicates])
    )
    np.testing.assert_allclose(updates, scenario.updates, atol=1e-3)


def test_size_limit_excludes_classes_with_fewest_items(scenario, monkeypatch):
    monkeypatch.setattr(
        sample_module, "SAMPLING", sample_module.SamplingConfig(max_logits=12 * len(scenario.quantized))
    )
    sample = Sample.from_quantized(scenario.quantized)
    assert 6 <= learn_updates(scenario.model, scenario.classes, sample).any(axis=1).sum() <= 12
    rows = select_review_rows(scenario.model, scenario.adapted_classes, sample, 3, class_index=0)
    assert scenario.labels[rows].tolist() == [0, 0, 0]


def test_class_update_is_bitwise_independent_of_other_classes(scenario):
    model, classes, updates = scenario.model, scenario.classes, scenario.updates
    labeled = make_labeled_sample(scenario.quantized, [(0, 0), (1, 0), (400, 35), (401, 35)], [(20, 0), (400, 36)])
    batch_parameters = stack_class_parameters(apply_updates(model, classes, updates, labeled))
    for index in (0, 1, 35, 36):
        single_class = apply_updates(
            model, classes.select([index]), updates[[index]], labeled.select_classes(np.array([index]))
        )
        np.testing.assert_array_equal(stack_class_parameters(single_class)[0], batch_parameters[index])
    is_changed = (batch_parameters != stack_class_parameters(scenario.adapted_classes)).any(axis=1)
    assert np.flatnonzero(is_changed).tolist() == [0, 35, 36]
    np.testing.assert_array_equal(
        stack_class_parameters(apply_updates(model, classes, 0 * updates)), stack_class_parameters(classes)
    )
    with pytest.raises(InvalidInput, match="Learn again"):
        apply_updates(model, classes, updates[1:])


def test_confirming_half_of_the_errors_corrects_most_others(scenario):
    error_rows = np.flatnonzero(predict_labels(scenario, scenario.classes) != scenario.labels)
    confirmed_rows, unconfirmed_rows = error_rows[::2], error_rows[1::2]
    labeled = make_labeled_sample(scenario.quantized, zip(confirmed_rows, scenario.labels[confirmed_rows], strict=True))
    classes = apply_updates(scenario.model, scenario.classes, 0 * scenario.updates, labeled)
    is_correct = predict_labels(scenario, classes) == scenario.labels
    assert is_correct[confirmed_rows].mean() > 0.8
    assert is_correct[unconfirmed_rows].mean() > 0.6
    assert np.delete(is_correct, error_rows).mean() > 0.97


def test_rejecting_errors_changes_their_predictions(scenario):
    old_labels = predict_labels(scenario, scenario.classes)
    error_rows = np.flatnonzero(old_labels != scenario.labels)
    labeled = make_labeled_sample(scenario.quantized, rejected=np.c_[error_rows, old_labels[error_rows]])
    new_labels = predict_labels(
        scenario, apply_updates(scenario.model, scenario.classes, 0 * scenario.updates, labeled)
    )
    assert np.mean(new_labels[error_rows] != old_labels[error_rows]) > 0.85
    assert np.delete(new_labels == scenario.labels, error_rows).mean() > 0.98


def test_confirmations_determine_the_cluster_of_a_class(scenario):
    """Two classes have the same prototype, so that only the confirmed items distinguish them."""
    prototypes = scenario.classes.prototypes.copy()
    prototypes[-2:] = prototypes[-2:].mean(axis=0)
    classes = replace(scenario.classes, prototypes=prototypes)
    for confirmed_label, other_label in ((38, 39), (39, 38)):
        sample = Sample.from_quantized(scenario.quantized)
        sample.labels[np.flatnonzero(scenario.labels == confirmed_label)[:5]] = 38
        predicted = predict_labels(
            scenario, apply_updates(scenario.model, classes, learn_updates(scenario.model, classes, sample))
        )
        assert np.mean(predicted[scenario.labels == confirmed_label] == 38) > 0.95
        assert np.mean(predicted[scenario.labels == other_label] == 38) < 0.05


def test_review_returns_diverse_uncertain_unconfirmed_rows(scenario):
    model, labels = scenario.model, scenario.labels
    sample = Sample.from_quantized(scenario.quantized)
    rows = select_review_rows(model, scenario.classes, sample, 20)
    is_error = predict_labels(scenario, scenario.classes) != labels
    assert len(set(rows)) == 20
    assert is_error[rows].mean() > 8 * is_error.mean()
    assert len(set(labels[rows])) >= 7
    sample.labels[rows] = np.where(np.arange(20) % 2, labels[rows], NO_CLASS)
    assert set(select_review_rows(model, scenario.classes, sample, 10_000)) == set(
        np.flatnonzero(sample.labels == UNLABELED)
    )

    class_rows = select_review_rows(model, scenario.adapted_classes, sample, 10, class_index=35)
    assert np.mean(labels[class_rows] == 35) >= 0.9
    sample_with_rejection = sample._replace(rejected=np.array([[class_rows[0], 35]]))
    assert class_rows[0] not in select_review_rows(
        model, scenario.adapted_classes, sample_with_rejection, 1000, class_index=35
    )


def test_discover_finds_exactly_the_unregistered_classes(scenario):
    model, labels = scenario.model, scenario.labels
    sample = Sample.from_quantized(scenario.quantized)
    seen_classes = scenario.classes.select(range(SEEN_COUNT))
    clusters = discover_clusters(model, seen_classes, sample, 100)
    cluster_labels = [np.bincount(labels[cluster.rows]).argmax() for cluster in clusters]
    assert sorted(cluster_labels) == list(range(SEEN_COUNT, CLASS_COUNT))
    for cluster, label in zip(clusters, cluster_labels, strict=True):
        assert (labels[cluster.rows] == label).sum() >= 36
        assert len(cluster.rows) <= 44
        assert len(cluster.nearest) == 3
    top_clusters = discover_clusters(model, seen_classes, sample, 2)
    assert [cluster.rows[0] for cluster in top_clusters] == [cluster.rows[0] for cluster in clusters[:2]]
    assert discover_clusters(model, scenario.adapted_classes, sample, 100) == []

    prototypes = np.stack([model.prototype(model.describe(cluster.attributes)) for cluster in clusters])
    is_unseen = labels >= SEEN_COUNT
    predictions = model.classify(scenario.embeddings[is_unseen], Classes.from_prototypes(prototypes), k=1)
    assert np.mean(np.array(cluster_labels)[predictions.indices[:, 0]] == labels[is_unseen]) > 0.95


def test_adapt_accepts_an_array_or_chunks(scenario):
    for features in (scenario.features, iter(np.array_split(scenario.features, 7))):
        classes = adapt(scenario.model, scenario.classes, features)
        assert np.mean(predict_labels(scenario, classes) == scenario.labels) > 0.99


def test_adapt_samples_an_array_or_chunks_uniformly(scenario, monkeypatch):
    """The rows are ordered by class, so a prefix of them would lack the unseen classes."""
    samples = []
    monkeypatch.setattr("zerobit.collection.get_sample_size", lambda class_count: 200)
    monkeypatch.setattr("zerobit.collection.learn_classes", lambda model, classes, sample, _: samples.append(sample))
    features = scenario.features[np.argsort(scenario.labels, kind="stable")]
    for source in (features, iter(np.array_split(features, 7))):
        adapt(scenario.model, scenario.classes, source)
        predicted = scenario.model.scorer.compute_logits(samples[-1].quantized, scenario.adapted_classes).argmax(axis=1)
        assert len(predicted) == 200
        assert np.mean(predicted >= SEEN_COUNT) == pytest.approx(np.mean(scenario.labels >= SEEN_COUNT), abs=0.1)


def test_refit_with_classes_improves_precision_and_keeps_updates_valid(scenario):
    def compute_mean_average_precision(model):
        codes = model.codes(scenario.embeddings)
        queries = zip(compute_hamming_distances(codes[::5], codes), scenario.labels[::5], strict=True)
        return np.mean([compute_average_precision(distances, scenario.labels == label) for distances, label in queries])

    refitted = refit_hash(scenario.model, scenario.features, classes=scenario.adapted_classes)
    baseline = refit_hash(scenario.model, scenario.features)
    assert compute_mean_average_precision(refitted) > compute_mean_average_precision(baseline)
    classes = apply_updates(refitted, scenario.classes, scenario.updates)
    logits = refitted.scorer.compute_logits(refitted.compact(scenario.embeddings), classes)
    assert np.mean(logits.argmax(axis=1) == predict_labels(scenario, scenario.adapted_classes)) > 0.98


def test_evaluate_reports_metrics_after_adaptation(scenario):
    metrics = zerobit.evaluate(scenario.model, scenario.dataset).figures
    assert metrics["harmonic_learnt"] > metrics["harmonic"] + 2
    assert metrics["class_map_learnt"] > metrics["class_map"]


def test_trust_is_tuned_and_zero_disables_adaptation(scenario):
    assert scenario.model.trust >= 0.5
    model = replace(scenario.model, trust=0.0)
    assert not learn_updates(model, scenario.classes, Sample.from_quantized(scenario.quantized)).any()


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: path.stem)
@pytest.mark.parametrize("case", ["none", "one", "few", "identical", "zeros", "noise", "codes"])
def test_degenerate_samples_give_finite_results(path, case):
    model = replace(Model.load(path), trust=0.7)
    rng = np.random.default_rng(0)
    row_count = {"none": 0, "one": 1, "few": 13}.get(case, 90)
    quantized = model.compact(model.embed(rng.normal(size=(90, model.dims))))[:row_count]
    quantized = {"identical": quantized[:1].repeat(row_count, axis=0), "zeros": 0 * quantized}.get(case, quantized)
    all_classes = model.builtin_classes()
    for classes in (all_classes, all_classes.select([0]), all_classes.select([-1]), all_classes.select([])):
        confirmed = np.where(np.arange(row_count) % 2 == 1, rng.integers(NO_CLASS, len(classes), row_count), UNLABELED)
        rejected = np.zeros((min(row_count, len(classes), 1), 2), int)
        sample = Sample(quantized, np.full(row_count, case == "codes"), confirmed, rejected)
        with np.errstate(all="raise", under="ignore"):
            adapted_classes = learn_classes(model, classes, sample)
            assert np.isfinite(model.scorer.compute_logits(quantized, adapted_classes)).all()
            assert all(0 < issue.score <= 1 for issue in find_label_issues(model, classes, sample, sample, 5))
            assert np.isfinite(stack_class_parameters(adapted_classes)).all()
            assert (confirmed[select_review_rows(model, adapted_classes, sample, 5)] == UNLABELED).all()
            assert all(
                cluster.rows.max() < row_count for cluster in discover_clusters(model, adapted_classes, sample, 5)
            )
