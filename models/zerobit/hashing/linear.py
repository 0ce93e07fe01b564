"""Linear hashes (sign, LSH and ITQ), and the linear decoder that every hash uses.

Each `fit_*_encoder` takes float32 `(rows, width)` embeddings. It returns a network from `(rows, width)` embeddings to
`(rows, bits)` values whose signs are the code.
"""

from dataclasses import dataclass

import numpy as np

from zerobit.common.algebra import compute_eigenpairs, compute_principal_subspace
from zerobit.errors import InvalidInput
from zerobit.model.networks import Network, l2_normalize, make_affine, make_network


@dataclass(frozen=True)
class LinearHashConfig:
    """Sizes for ITQ and the decoder. They are heuristics that bound training time, and are not tuned."""

    itq_iteration_count: int = 50  # alternations of the ITQ hash
    max_exact_pca_width: int = 1024  # for wider embeddings, ITQ approximates the principal axes
    decoder_mixture_count: int = 3000  # synthetic rows added to the decoder's training set
    # The decoder's singular values are capped at the one where their squares sum to this fraction. It was chosen on
    # re-drawn class splits, at 32 to 512 bits.
    decoder_capped_fraction: float = 0.9


LINEAR_HASH = LinearHashConfig()


def fit_itq_rotation(values: np.ndarray, bits: int, rng: np.random.Generator, iteration_count: int) -> np.ndarray:
    """Return the `(columns, bits)` rotation R that locally minimizes ||sign(V R) - V R|| for `(rows, columns)` V.

    This is iterative quantization (Gong and Lazebnik, 2011). `bits` may exceed the number of columns.
    """
    rotation = rng.standard_normal((values.shape[1], bits), np.float32)
    for _ in range(iteration_count):
        left, _, right = np.linalg.svd(values.T @ np.sign(values @ rotation), full_matrices=False)
        rotation = left @ right
    return rotation


def fit_sign_encoder(embeddings: np.ndarray, bits: int, rng: np.random.Generator) -> Network:
    """Fit the VSAR paper's hash: the signs of the centred embedding."""
    if embeddings.shape[1] != bits:
        raise InvalidInput(
            f"The sign hash needs an embedding as wide as the code, got {embeddings.shape[1]} values for {bits} bits. "
            f"Use vsar with latent={bits}, or another hash."
        )
    return make_network(make_affine(np.ones(bits), center=embeddings.mean(axis=0)))


def fit_lsh_encoder(embeddings: np.ndarray, bits: int, rng: np.random.Generator) -> Network:
    """Fit locality-sensitive hashing: Gaussian random projections of the centred embedding."""
    return make_network(make_affine(rng.standard_normal((embeddings.shape[1], bits)), center=embeddings.mean(axis=0)))


def fit_itq_encoder(embeddings: np.ndarray, bits: int, rng: np.random.Generator) -> Network:
    """Fit PCA to at most `bits` axes, followed by the ITQ rotation."""
    center = embeddings.mean(axis=0)
    centered = embeddings - center
    if centered.shape[1] > LINEAR_HASH.max_exact_pca_width:
        axes = compute_principal_subspace(centered, bits)
    else:
        axes = compute_eigenpairs(centered.T @ centered)[1][:, :bits].astype(np.float32)
    rotation = fit_itq_rotation(centered @ axes, bits, rng, LINEAR_HASH.itq_iteration_count)
    return make_network(make_affine(axes @ rotation, center=center))


def fit_decoder(encoder: Network, embeddings: np.ndarray, rng: np.random.Generator) -> Network:
    """Fit a ridge regression from `(rows, bits)` code signs to the `(rows, width)` `embeddings`."""
    # Affine combinations of rows cover the codes between the seen classes, where unseen classes lie.
    first, second, third = (
        embeddings[rng.integers(len(embeddings), size=LINEAR_HASH.decoder_mixture_count)] for _ in range(3)
    )
    embeddings = np.concatenate([embeddings, 0.8 * first + 0.5 * second - 0.3 * third])
    signs = np.where(encoder(embeddings) > 0, np.float32(1), np.float32(-1))
    center = signs.mean(axis=0)
    signs -= center
    gram = signs.T @ signs + (0.01 * len(signs) + 1) * np.eye(signs.shape[1])
    weights = _cap_singular_values(np.linalg.solve(gram, signs.T @ embeddings))
    return make_network(make_affine(weights, embeddings.mean(axis=0), center=center))


def _cap_singular_values(weights: np.ndarray) -> np.ndarray:
    """Return `weights` with its leading singular values made equal, and the same Frobenius norm.

    A regression favours the directions that separate its training classes. New classes vary more evenly.
    """
    left, singular_values, right = np.linalg.svd(weights, full_matrices=False)
    energies = np.cumsum(singular_values**2)
    cap = singular_values[np.searchsorted(energies, LINEAR_HASH.decoder_capped_fraction * energies[-1])]
    return (left * l2_normalize(np.minimum(singular_values, cap)) * energies[-1] ** 0.5) @ right
