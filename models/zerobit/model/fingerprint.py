"""Identifies a feature extractor by the principal axes of its features."""

import numpy as np

from zerobit.common.algebra import compute_eigenpairs, compute_principal_subspace

FINGERPRINT_AXIS_COUNT = 32  # bounds the fingerprint's size in the model file


def compute_fingerprint(features: np.ndarray) -> np.ndarray:
    """float32 `(dims, axes)` from `(rows, dims)` features: a low-rank factor F.

    F Fᵀ is the leading part of the square root of the features' covariance.
    """
    centered = features - features.mean(axis=0)
    basis = compute_principal_subspace(centered, min(FINGERPRINT_AXIS_COUNT, centered.shape[1]))
    projected = centered @ basis
    variances, axes = compute_eigenpairs(projected.T @ projected / len(projected))
    return (basis @ axes * variances**0.25).astype(np.float32)


def is_similar_fingerprint(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two `(dims, axes)` fingerprints correlate more than those of unrelated extractors would."""
    # Unrelated fingerprints correlate at about 1.5 / dims.
    threshold = min(0.1 + 6 / len(first), 0.5)
    norm_product = abs(_compute_inner_product(first, first) * _compute_inner_product(second, second)) ** 0.5
    return _compute_inner_product(first, second) >= threshold * norm_product


def _compute_inner_product(first: np.ndarray, second: np.ndarray) -> float:
    """The Frobenius inner product of the two F Fᵀ, without their isotropic components, which any two share."""
    return float(np.square(first.T @ second).sum() - np.square(first).sum() * np.square(second).sum() / len(first))
