"""The supervised baselines: multinomial and one-vs-rest logistic regression on the L2-normalised features."""

import numpy as np
from scipy.special import expit, log_softmax

from zerobit.classifier.softmax_regression import compute_logistic_losses
from zerobit.common.batching import map_rows
from zerobit.common.metrics import compute_micro_f1
from zerobit.common.optimization import minimize_with_lbfgs
from zerobit.data.dataset import UNLABELED, Dataset
from zerobit.model.networks import l2_normalize

INVERSE_PENALTIES = 10.0, 100.0  # scikit-learn's C
ONE_VS_REST_INVERSE_PENALTIES = 1.0, 10.0, 100.0, 1_000.0
MAX_ITERATION_COUNT = 300  # bounds time


def compute_logistic_accuracy(dataset: Dataset, test_rows: np.ndarray) -> float:
    """Fit the labelled training rows, and return the best accuracy on `test_rows` over the penalties, in percent."""
    training_rows = dataset.get_labeled_rows("train")
    class_indices, labels = np.unique(dataset.labels[training_rows], return_inverse=True)
    features = map_rows(dataset.features, training_rows, l2_normalize)
    center = features.mean(axis=0)
    features -= center  # the intercepts are not penalised, so this changes only the speed of convergence
    rows, shape = np.arange(len(labels)), (features.shape[1] + 1, len(class_indices))

    def compute_loss_and_gradient(parameters: np.ndarray, inverse_penalty: float) -> tuple[float, np.ndarray]:
        weights, intercepts = np.split(parameters.reshape(shape).astype(np.float32), [-1])
        log_probabilities = log_softmax(features @ weights + intercepts, axis=1)
        loss = np.square(weights).sum(dtype=float) / inverse_penalty / 2 - log_probabilities[rows, labels].sum(
            dtype=float
        )
        residuals = np.exp(np.maximum(log_probabilities, -50))  # denormal floats are slow
        residuals[rows, labels] -= 1
        gradient = np.r_[features.T @ residuals + weights / inverse_penalty, residuals.sum(axis=0, keepdims=True)]
        return loss, gradient.ravel().astype(float)

    def predict_classes(test_features: np.ndarray) -> np.ndarray:
        weights, intercepts = np.split(parameters.reshape(shape).astype(np.float32), [-1])
        return class_indices[((l2_normalize(test_features) - center) @ weights + intercepts).argmax(axis=1)]

    parameters, accuracies, options = np.zeros(shape).ravel(), [], {"maxiter": MAX_ITERATION_COUNT, "ftol": 1e-6}
    for inverse_penalty in INVERSE_PENALTIES:
        parameters = minimize_with_lbfgs(compute_loss_and_gradient, parameters, inverse_penalty, **options)
        accuracies.append(np.mean(map_rows(dataset.features, test_rows, predict_classes) == dataset.labels[test_rows]))
    return 100 * float(max(accuracies))


def compute_one_vs_rest_f1(dataset: Dataset, test_rows: np.ndarray) -> float:
    """Return the best micro-F1 on `test_rows`, from 0 to 1, over the penalties, with and without balanced classes."""
    assert dataset.label_matrix is not None
    training_rows = dataset.get_labeled_rows("train")
    features, test_features = (map_rows(dataset.features, rows, l2_normalize) for rows in (training_rows, test_rows))
    features, test_features = features - features.mean(axis=0), test_features - features.mean(axis=0)
    labels, test_labels = dataset.label_matrix[training_rows], dataset.label_matrix[test_rows]
    is_true, is_false, shape = labels == 1, labels == 0, (features.shape[1] + 1, labels.shape[1])

    def compute_loss_and_gradient(
        parameters: np.ndarray, inverse_penalty: float, label_weights: np.ndarray
    ) -> tuple[float, np.ndarray]:
        weights, intercepts = np.split(parameters.reshape(shape).astype(np.float32), [-1])
        logits = features @ weights + intercepts
        loss = np.square(weights).sum(dtype=float) / inverse_penalty / 2
        loss += (label_weights * compute_logistic_losses(logits, is_true)).sum(dtype=float)
        residuals = label_weights * (expit(logits) - is_true)
        gradient = np.r_[features.T @ residuals + weights / inverse_penalty, residuals.sum(axis=0, keepdims=True)]
        return loss, gradient.ravel().astype(float)

    is_decided = is_true | is_false
    balanced_weights = sum(
        side * is_decided.sum(axis=0) / (2 * side.sum(axis=0).clip(1)) for side in (is_true, is_false)
    )
    scores, options = [], {"maxiter": MAX_ITERATION_COUNT, "ftol": 1e-6}
    for label_weights in np.array([is_decided, balanced_weights], np.float32):
        parameters = np.zeros(shape).ravel()
        for inverse_penalty in ONE_VS_REST_INVERSE_PENALTIES:
            parameters = minimize_with_lbfgs(
                compute_loss_and_gradient, parameters, inverse_penalty, label_weights, **options
            )
            weights, intercepts = np.split(parameters.reshape(shape), [-1])
            is_predicted = (test_features @ weights + intercepts > 0) & (test_labels != UNLABELED)
            scores.append(compute_micro_f1(test_labels == 1, is_predicted))
    return max(scores)
