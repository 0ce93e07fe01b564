"""Rotates the rerank projection toward the class prototypes, so that quantized embeddings can be classified."""

from dataclasses import replace

import numpy as np

from zerobit.model.hash_codec import HashCodec
from zerobit.model.networks import Affine, make_affine, make_network

# The original axes' weight relative to the prototypes'. A small heuristic value: they only fill the dimensions that
# the prototypes do not span.
ORIGINAL_AXES_WEIGHT = 0.03


def align_rerank_projection(codec: HashCodec, prototypes: np.ndarray) -> HashCodec:
    """Return `codec` with its rerank projection rotated to span the `(classes, width)` `prototypes`.

    The target subspace is the principal subspace of the prototypes and the original axes. The rotation onto it is the
    smallest one (orthogonal Procrustes), and preserves the projection's gains. Binary codes do not change.
    """
    affine, *remaining_steps = codec.rerank_projection.steps
    assert isinstance(affine, Affine)
    weight = affine.weight.astype(np.float64)
    width, quantized_size = weight.shape
    if quantized_size >= width:
        return codec
    centered = prototypes - prototypes.mean(axis=0)
    target_directions = np.concatenate(
        [centered / np.linalg.norm(centered), ORIGINAL_AXES_WEIGHT**0.5 * weight.T / np.linalg.norm(weight)]
    )
    target_basis = np.linalg.svd(target_directions, full_matrices=False)[2][:quantized_size].T
    original_basis, gains = np.linalg.qr(weight)
    left, _, right = np.linalg.svd(target_basis.T @ original_basis)
    rotated = make_affine(target_basis @ left @ right @ gains, center=codec.compute_inverse_projection()[0])
    return replace(codec, rerank_projection=make_network(rotated, *remaining_steps))
