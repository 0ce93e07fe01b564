"""Fits the linear map that whitens the within-class covariance and reduces the dimension."""

import numpy as np

from zerobit.common.algebra import compute_eigenpairs
from zerobit.methods.training_set import TrainingSet


def fit_whitening(training_set: TrainingSet, shrinkage: float, width: int, is_open_set: bool) -> np.ndarray:
    """A float32 matrix of `dims` rows and at most `width` columns, which is cached in `training_set`.

    It whitens the within-class covariance plus `shrinkage` times its mean eigenvalue. It keeps the span of the class
    means first, then the axes of largest variance. With `is_open_set`, it also keeps directions outside the rows' span.
    """
    cache_key = ("whitening", shrinkage, width, is_open_set)
    if cache_key not in training_set.cache:
        training_set.cache[cache_key] = _compute_whitening(training_set, shrinkage, width, is_open_set)
    return training_set.cache[cache_key]


def _compute_whitening(training_set: TrainingSet, shrinkage: float, width: int, is_open_set: bool) -> np.ndarray:
    variances, axes = training_set.within_covariance_eigenpairs
    missing_count = min(width, training_set.dims) - len(variances)
    if is_open_set and missing_count > 0:
        random_axes = np.random.default_rng(0).standard_normal((training_set.dims, missing_count), np.float32)
        variances = np.pad(variances, (0, missing_count))
        axes = np.c_[axes, np.linalg.qr(np.c_[axes, random_axes])[0][:, -missing_count:]]
    centered_means = training_set.class_means - training_set.class_means.mean(axis=0)
    between_variance = np.square(centered_means).sum(axis=1).mean()
    mean_eigenvalue = max(training_set.within_variance, 1e-3 * between_variance, 1e-12) / training_set.dims
    whitening = axes / np.sqrt(variances + shrinkage * mean_eigenvalue).astype(np.float32)
    if whitening.shape[1] <= width:
        return whitening
    whitened_means = centered_means @ whitening
    if len(whitened_means) > width:
        return whitening @ compute_eigenpairs(whitened_means.T @ whitened_means)[1][:, :width].astype(np.float32)
    # The centred means are linearly dependent, so the first is omitted.
    leading_axes = np.eye(whitening.shape[1], width - len(whitened_means) + 1, dtype=np.float32)
    return whitening @ np.linalg.qr(np.hstack([whitened_means[1:].T, leading_axes]))[0]
