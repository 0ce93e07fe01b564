"""The solvers and losses against direct reference implementations."""

import numpy as np
import pytest
import torch

from zerobit.hashing import contrastive
from zerobit.methods import eszsl, ranking
from zerobit.methods.base import FitContext
from zerobit.training.inputs import prepare_training_inputs


def test_eszsl_matches_closed_form(planted):
    training_set = prepare_training_inputs(planted).training_set
    features = training_set.read_features().astype(float)
    targets = np.eye(len(training_set.class_counts))[training_set.labels]
    attributes = training_set.attributes.astype(float)

    def compute_hat_matrix(rows, ridge):
        gram = rows.T @ rows
        return rows @ np.linalg.inv(gram + ridge * gram.diagonal().mean() * np.eye(len(gram))) @ rows.T

    expected = compute_hat_matrix(features, 0.2) @ targets @ compute_hat_matrix(attributes, 0.7)
    space = eszsl.fit_eszsl(training_set, {"feature_ridge": 0.2, "attribute_ridge": 0.7}, FitContext())
    scores = space.feature_projection(training_set.read_features()) @ space.seen_prototypes.T
    np.testing.assert_allclose(scores / scores.std(), expected / expected.std(), atol=1e-3)


def test_infonce_gradient_matches_autograd():
    temperature = contrastive.CONTRASTIVE_TRAINING.temperature
    soft_codes = torch.tensor(np.random.default_rng(0).uniform(-1, 1, (12, 16)), requires_grad=True)
    logits = soft_codes[:6] @ soft_codes[6:].T / (16 * temperature)
    targets = torch.arange(6)
    loss = sum(torch.nn.functional.cross_entropy(matrix, targets, reduction="sum") for matrix in (logits, logits.T))
    loss.backward()
    gradient = contrastive._compute_infonce_gradient(soft_codes.detach().numpy())
    np.testing.assert_allclose(gradient / temperature, soft_codes.grad.numpy())


def test_bidirectional_loss_mines_the_hardest_negatives():
    distances = np.random.default_rng(0).random((6, 4))
    labels = np.array([0, 0, 1, 2, 2, 1])

    def compute_hinge(positive, negative):
        return max(0, 0.1 * (positive + negative) + positive - negative)

    expected = [
        compute_hinge(row[label], np.delete(row, label).min())
        + 0.5 * compute_hinge(row[label], distances[labels != label, label].min())
        for row, label in zip(distances, labels, strict=True)
    ]
    is_true_class = torch.tensor(labels[:, None] == np.arange(4))
    loss = ranking.compute_bidirectional_ranking_loss(
        torch.tensor(distances).float(), is_true_class, {"margin": 0.1, "balance": 0.5}
    )
    assert float(loss) == pytest.approx(np.mean(expected), abs=1e-6)


@pytest.mark.parametrize("method", [ranking.SRS, ranking.BRS])
def test_feature_branch_starts_as_the_identity_on_signed_features(planted, method):
    training_set = prepare_training_inputs(planted).training_set
    defaults = {name: parameter.default for name, parameter in method.search_space.items()}
    space = method.fit(training_set, defaults | {"steps": 1, "visual_rate": 0}, FitContext())
    features = training_set.read_features()
    embeddings = space.feature_projection(features)
    centered = features - features.mean(axis=0)
    np.testing.assert_allclose(embeddings / embeddings.std(), centered / centered.std(), atol=1e-4)
