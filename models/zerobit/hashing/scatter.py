"""Discriminant analysis of embeddings: finds the directions that separate classes, including unseen ones."""

from dataclasses import dataclass

import numpy as np

from zerobit.common.algebra import compute_eigenpairs, compute_principal_subspace
from zerobit.methods.training_set import compute_class_means
from zerobit.model.networks import L2Normalization, Network, make_affine, make_network


@dataclass(frozen=True)
class RerankProjectionConfig:
    """Dimensions of the rerank projection.

    `text_quantized_size` was raised from 128, at which stored predictions of classes described by text differed from
    `classify` on up to 6% of items. The other values are heuristics that bound storage and training time.
    """

    default_quantized_size: int = 128  # dimensions, and so bytes, of a quantized embedding
    text_quantized_size: int = 256  # a class described by text may lie outside the span of the seen classes
    max_principal_axes: int = 384  # a wider embedding is first reduced by PCA
    max_pca_residual_rows: int = 2048  # residuals sampled for that PCA


RERANK_PROJECTION = RerankProjectionConfig()


@dataclass(frozen=True, eq=False)
class ScatterDecomposition:
    """Embeddings decomposed into class means and residuals, in coordinates that approximately whiten the residuals."""

    center: np.ndarray  # (width,)
    whitening_matrix: np.ndarray  # (width, axes)
    class_means: np.ndarray  # (classes, axes)
    residuals: np.ndarray  # (rows, axes)
    between_covariance: np.ndarray  # (axes, axes), of the class means
    within_covariance: np.ndarray  # (axes, axes), diagonal, of the residuals
    quantized_size: int = RERANK_PROJECTION.default_quantized_size

    @classmethod
    def from_labels(cls, embeddings: np.ndarray, labels: np.ndarray) -> ScatterDecomposition:
        """Decompose `(rows, width)` `embeddings` by their `(rows,)` class indices."""
        means = compute_class_means(embeddings, labels)
        return cls.from_means_and_residuals(means, embeddings - means[labels])

    @classmethod
    def from_means_and_residuals(cls, means: np.ndarray, residuals: np.ndarray) -> ScatterDecomposition:
        """Whiten `(classes, width)` `means` and `(rows, width)` `residuals` by the shrunk within-class covariance."""
        config = RERANK_PROJECTION
        center = means.mean(axis=0)
        means = means - center
        basis = np.eye(len(center), dtype=np.float32)
        if len(center) > config.max_principal_axes:
            residual_sample = residuals[:: 1 + len(residuals) // config.max_pca_residual_rows]
            basis = compute_principal_subspace(np.concatenate([means, residual_sample]), config.max_principal_axes)
            means = means @ basis
            residuals = residuals @ basis
        variances, axes = compute_eigenpairs(residuals.T @ residuals / len(residuals))
        variances += 0.01 * np.square(means).mean() + 1e-20  # single-row classes have zero residuals
        shrunk_variances = variances + 2 * variances.mean()
        whitening = (axes / np.sqrt(shrunk_variances)).astype(np.float32)
        means = means @ whitening
        return cls(
            center=center,
            whitening_matrix=basis @ whitening,
            class_means=means,
            residuals=residuals @ whitening,
            between_covariance=means.T @ means / len(means),
            within_covariance=np.diag(variances / shrunk_variances),
        )

    def compute_weighted_axes(self, openness: float, evenness: float) -> tuple[np.ndarray, np.ndarray]:
        """Return float32 `(axes, size)` weighted principal axes of the class means, and `(size,)` deviations on them.

        The covariance of unseen class means is modelled as `between_covariance + openness * within_covariance`. Each
        axis is scaled by sqrt(signal variance / total variance) / total variance ** `evenness`. So `evenness`
        attenuates the leading axes, which separate groups of related classes rather than the classes in a group.
        """
        variances, axes = compute_eigenpairs(self.between_covariance + openness * self.within_covariance)
        variances, axes = variances[: self.quantized_size], axes[:, : self.quantized_size]
        total_variances = variances + self.within_covariance.diagonal().mean()
        gains = np.sqrt(variances / total_variances) / total_variances**evenness
        return (axes * gains).astype(np.float32), (np.sqrt(variances) * gains).astype(np.float32)

    def build_rerank_projection(self, openness: float, evenness: float) -> Network:
        """Return a map from `(rows, width)` embeddings to `(rows, size)` unit vectors for reranking by cosine."""
        axes, _ = self.compute_weighted_axes(openness, evenness)
        return make_network(make_affine(self.whitening_matrix @ axes, center=self.center), L2Normalization())
