"""ESZSL (Romera-Paredes and Torr, 2015): a bilinear compatibility between features and attributes, in closed form."""

import numpy as np

from zerobit.common.algebra import compute_eigenpairs
from zerobit.methods.base import FitContext, Hyperparameter, Method, MethodSettings
from zerobit.methods.training_set import TrainingSet
from zerobit.model.networks import L2Normalization, make_affine, make_network
from zerobit.model.space import EmbeddingSpace


def fit_eszsl(training_set: TrainingSet, settings: MethodSettings, context: FitContext) -> EmbeddingSpace:
    """Compute V = (X Xᵀ + gamma I)⁻¹ X Y Sᵀ (S Sᵀ + lambda I)⁻¹, and factor it into the two projections.

    X is the features, Y the one-hot labels and S the class attributes. Both ridges are relative to the mean eigenvalue.
    """
    # X Xᵀ is the within-class scatter plus a term with the rank of the class means, so the Woodbury identity reduces
    # the first inverse to one of classes x classes.
    variances, axes = training_set.within_covariance_eigenpairs
    class_priors = training_set.class_counts / len(training_set)
    weighted_means = np.sqrt(class_priors)[:, None] * (training_set.class_means @ axes)
    mean_eigenvalue = max(training_set.within_variance + np.square(weighted_means).sum(), 1e-12) / training_set.dims
    scaled_means = weighted_means / (variances + settings["feature_ridge"] * mean_eigenvalue)
    capacitance = np.eye(len(class_priors)) + scaled_means @ weighted_means.T
    class_weights = np.linalg.solve(capacitance, scaled_means).T * np.sqrt(class_priors)

    # The rank of V is at most that of S, so the span of the class attributes serves as the embedding space.
    attributes = training_set.attributes.astype(np.float64)
    rank = min(attributes.shape)
    eigenvalues, eigenvectors = (array[..., :rank] for array in compute_eigenpairs(attributes.T @ attributes))
    axis_scales = 1 / np.sqrt(eigenvalues + settings["attribute_ridge"] * eigenvalues.mean())
    attribute_projection = make_network(make_affine(eigenvectors * axis_scales))
    prototypes = attribute_projection(training_set.attributes)
    weights = axes @ (class_weights @ prototypes).astype(np.float32)
    # Scores shrink as classes are added. Normalising them keeps a calibration that was fitted on fewer classes valid.
    weights /= max(np.einsum("ij,ij->", training_set.class_means @ weights, prototypes) / len(prototypes), 1e-12)
    feature_projection = make_network(L2Normalization(), make_affine(weights))
    return EmbeddingSpace(feature_projection, attribute_projection, prototypes, "dot")


ESZSL = Method(
    fit_eszsl,
    {
        "feature_ridge": Hyperparameter(0.3, (0.001, 0.03, 0.3, 1.0, 3.0, 30.0), minimum=1e-6),
        "attribute_ridge": Hyperparameter(0.1, (0.003, 0.03, 0.1, 0.3, 1.0, 3.0), minimum=1e-6),
    },
)
