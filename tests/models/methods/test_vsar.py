"""The VSAR solver, its settings and its sign hash."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.linalg import solve_sylvester

import zerobit
from tests.support.synthetic import make_synthetic_dataset
from zerobit.methods import vsar
from zerobit.training.inputs import prepare_training_inputs

SETTINGS = {"graph_weight": 0.3, "alpha": 0.4, "neighbours": 3}


def compute_dense_laplacian(training_set):
    """A dense reference for Eq. 2."""

    def build_neighbor_graph(rows):
        distances = np.linalg.norm(rows[:, None] - rows, axis=2)
        adjacency = np.zeros_like(distances)
        np.put_along_axis(adjacency, np.argsort(distances)[:, 1:4], 1, axis=1)
        return np.maximum(adjacency, adjacency.T)

    if training_set.instance_attributes is None:
        attribute_graph = (
            (training_set.labels[:, None] == training_set.labels) * 3 / training_set.class_counts[training_set.labels]
        )
    else:
        attribute_graph = build_neighbor_graph(training_set.read_row_attributes(np.arange(len(training_set))))
    adjacency = build_neighbor_graph(training_set.read_features()) + 0.4 * attribute_graph
    return 0.3 * (np.diag(adjacency.sum(axis=1)) - adjacency)


@pytest.mark.parametrize("has_instance_attributes", [False, True])
@pytest.mark.parametrize("latent_width", [4, 40])  # below and above the rank
def test_sylvester_solver_matches_scipy(latent_width, has_instance_attributes):
    rng = np.random.default_rng(0)
    dataset = make_synthetic_dataset(class_count=7, unseen_count=1, dims=10, attribute_count=5, rows_per_class=10)
    training_set = prepare_training_inputs(
        replace(dataset, instance_attributes=rng.random((70, 5)) if has_instance_attributes else None)
    ).training_set
    rows, bases = rng.normal(size=(len(training_set), 15)), rng.normal(size=(latent_width, 15))

    latent, axes = vsar.solve_sylvester(
        rows, bases, vsar._build_laplacian(training_set, np.arange(len(training_set)), SETTINGS)
    )
    expected = solve_sylvester(
        compute_dense_laplacian(training_set),
        bases @ bases.T + vsar.VSAR_SOLVER.ridge * np.eye(latent_width),
        rows @ bases.T,
    )
    np.testing.assert_allclose(latent @ axes.T, expected, atol=1e-5)


def test_instance_attributes_improve_accuracy_with_four_seen_classes():
    rng = np.random.default_rng(0)
    class_attributes = rng.random((16, 12))
    labels = np.repeat(np.arange(16), 60)
    noise_scales = np.where(labels < 4, 0.3, 0.15)[:, None]
    row_attributes = class_attributes[labels] + noise_scales * rng.normal(size=(len(labels), 12))
    features = (row_attributes - 0.5) @ rng.normal(size=(12, 40))
    names = tuple(map(str, range(16)))
    split = np.where(labels < 4, "train", "test_unseen")

    def measure_zsl(instance_attributes):
        dataset = zerobit.Dataset(
            features, labels, names, class_attributes, split=split, instance_attributes=instance_attributes
        )
        return zerobit.evaluate(zerobit.train(dataset, "vsar", hash="itq"), dataset).figures["zsl"]

    assert measure_zsl(row_attributes) > max(97, measure_zsl(None) + 15)


@pytest.mark.parametrize("settings", [{"latent": 4000}, {"batch_rows": 100}, {"graph_weight": 0}])
def test_settings_variants_reach_high_accuracy(planted, settings):
    model = zerobit.train(planted, "vsar", hash="lsh", settings=settings | {"alpha": 0.5, "iterations": 4})
    assert model.width == settings.get("latent", 64)
    assert zerobit.evaluate(model, planted).figures["zsl"] > 96


def test_sign_hash_is_the_sign_of_the_centered_embedding(planted):
    model = zerobit.train(planted, "vsar", hash="sign")
    features = planted.features[planted.get_labeled_rows("train")]
    centered = model.embed(features) - model.embed(features).mean(axis=0)
    bits = np.unpackbits(model.encode(features), axis=1, bitorder="little")
    assert (bits == (centered > 0))[np.abs(centered) > 1e-6].all()
    with pytest.raises(zerobit.InvalidInput, match="latent=32"):
        zerobit.train(planted, "vsar", hash="sign", bits=32)
