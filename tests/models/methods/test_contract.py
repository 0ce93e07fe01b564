"""The checks that every method must pass. They run for each entry of `METHOD_CANDIDATES`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit import InvalidInput, Model
from zerobit.methods import METHOD_CANDIDATES


@pytest.fixture(scope="module", params=list(METHOD_CANDIDATES))
def model(request, planted, quick_train):
    return quick_train(planted, request.param)


def test_method_classifies_synthetic_data(model, planted):
    metrics = zerobit.evaluate(model, planted).figures
    assert min(metrics[name] for name in ("zsl", "harmonic")) > 92
    assert min(metrics[name] for name in ("class_map", "map", "map_reranked")) > 96
    assert metrics["zsl_from_code"] > 77  # chance is 17; the weakest method gets 83, and the hash varies by processor
    assert model.expected["zsl"] > 94


def test_test_rows_and_unseen_attributes_change_no_learned_weight(model, planted, quick_train):
    rng = np.random.default_rng(1)
    is_test_row = planted.split != "train"
    features, attributes = planted.features.copy(), planted.attributes.copy()
    features[is_test_row] = 9 * rng.normal(size=features[is_test_row].shape)
    attributes[~planted.seen] = 50 * rng.random(attributes[~planted.seen].shape)
    originals = features.copy(), attributes.copy()
    retrained = quick_train(replace(planted, features=features, attributes=attributes), model.method)

    # Only `class_attributes` differs, so this also checks that training is deterministic for a seed.
    assert retrained.digest != model.digest
    assert replace(retrained, class_attributes=model.class_attributes).digest == model.digest
    np.testing.assert_array_equal(features, originals[0])
    np.testing.assert_array_equal(attributes, originals[1])


def test_output_is_independent_of_batch_size_and_order(model, planted):
    features = planted.features[::7]
    order = np.random.default_rng(0).permutation(len(features))
    batch_embeddings = model.embed(features)
    np.testing.assert_allclose(np.concatenate([model.embed(row) for row in features]), batch_embeddings, atol=1e-4)
    np.testing.assert_allclose(model.embed(features[order]), batch_embeddings[order], atol=1e-4)
    np.testing.assert_array_equal(np.concatenate([model.encode(row) for row in features]), model.encode(features))
    assert batch_embeddings.dtype == np.float32
    assert model.encode(features[:0]).shape == (0, 8)


def test_model_round_trips_through_file_and_pickle(model, planted, tmp_path):
    model.save(tmp_path / "model.zb")
    for loaded in (Model.load(tmp_path / "model.zb"), pickle.loads(pickle.dumps(model))):
        assert loaded.get_summary() == model.get_summary()
        np.testing.assert_array_equal(loaded.encode(planted.features), model.encode(planted.features))


@pytest.mark.parametrize("scale", [1e-30, 100, 1e30])
def test_model_is_invariant_to_feature_and_attribute_scale(model, planted, scale):
    np.testing.assert_allclose(model.embed(planted.features[:3] * scale), model.embed(planted.features[:3]), atol=1e-4)
    unscaled, scaled = (model.prototype(model.describe(planted.attributes[-1] * factor)) for factor in (1, scale))
    np.testing.assert_allclose(scaled, unscaled, atol=1e-3)


def test_invalid_features_are_rejected(model):
    with pytest.raises(InvalidInput, match=r"Expected 48 values .* got 47"):
        model.encode(np.ones(47))
    with pytest.raises(InvalidInput, match=r"features\[47\] is NaN"):
        model.encode([1] * 47 + [np.nan])


def test_class_from_examples_has_high_recall_and_few_false_positives(model, planted):
    classes = model.builtin_classes()
    last_label = len(planted.class_names) - 1
    prototypes = classes.prototypes.copy()
    prototypes[last_label] = model.prototype(None, planted.features[planted.labels == last_label][:5])
    predicted = model.classify(model.embed(planted.features), replace(classes, prototypes=prototypes)).indices[:, 0]
    assert (predicted[planted.labels == last_label] == last_label).mean() > 0.9
    assert (predicted[planted.labels != last_label] == last_label).mean() < 0.05


def test_prototype_retrieves_its_class_by_code_and_by_reranking(model, planted):
    embeddings = model.embed(planted.features)
    queries = model.embed_attributes(planted.attributes[~planted.seen])
    expected_labels = np.flatnonzero(~planted.seen)[:, None]
    distances = np.bitwise_count(model.codes(queries)[:, None] ^ model.codes(embeddings)).sum(axis=2)
    quantized = model.compact(embeddings).astype(np.float32)
    scores = model.rerank_query(queries) @ quantized.T / np.linalg.norm(quantized, axis=1)
    for ranking in (distances, -scores):
        precision = (planted.labels[np.argsort(ranking)[:, :10]] == expected_labels).mean()
        assert precision > 0.7  # the weakest method gets 0.75


@pytest.mark.parametrize("method", METHOD_CANDIDATES)
def test_method_handles_degenerate_data(method, quick_train):
    """Unbalanced and one-row classes, constant columns, unknown and signed attributes, and more dims than rows."""
    dataset = make_synthetic_dataset(class_count=24, unseen_count=4, dims=150, attribute_count=6, rows_per_class=10)
    is_kept = (np.arange(len(dataset.labels)) % 10 <= dataset.labels % 8) | (dataset.split != "train")
    features = dataset.features[is_kept]
    attributes = np.c_[dataset.attributes - 0.5, np.ones(24), np.full(24, np.nan)]
    features[:, :3] = 2.0
    attributes[2, 1] = np.nan
    dataset = zerobit.Dataset(
        features, dataset.labels[is_kept], dataset.class_names, attributes, split=dataset.split[is_kept]
    )
    assert zerobit.evaluate(quick_train(dataset, method, hash="itq"), dataset).figures["zsl"] > 90  # chance is 25
