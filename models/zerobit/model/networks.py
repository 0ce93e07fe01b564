"""Numpy inference for trained networks. Every projection, hash and decoder is a short sequence of these steps.

A step maps a `(rows, inputs)` array to a `(rows, outputs)` array.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

# These affect only speed.
MAX_VECTOR_PRODUCT_ROWS = 4  # with 8, a matrix product was as fast
MAX_WEIGHT_BLOCK_BYTES = 256 << 10  # half of a small L2 cache


def l2_normalize(rows: np.ndarray) -> np.ndarray:
    """Scale the last axis of `rows` to unit length. A zero row stays zero."""
    # A fast path for the single rows of serving, where the call overhead below would exceed the arithmetic.
    if rows.size == rows.shape[-1] and 1e-30 < (squared_norm := float(np.vdot(rows, rows))) < 1e30:
        return rows * squared_norm**-0.5
    squared_norms = np.einsum("...i,...i->...", rows, rows)
    if squared_norms.size and not 1e-30 < squared_norms.min() <= squared_norms.max() < 1e30:
        # The squares may have overflowed or underflowed in float32.
        norms = np.linalg.norm(rows.astype(np.float64), axis=-1, keepdims=True)
        return (rows / np.where(norms > 0, norms, 1)).astype(rows.dtype)
    return rows / np.sqrt(squared_norms)[..., None]


@dataclass(frozen=True, eq=False)
class Affine:
    weight: np.ndarray  # (inputs, outputs), or (inputs,) for a diagonal matrix
    bias: np.ndarray  # (outputs,)

    @cached_property
    def _weight_blocks(self) -> np.ndarray:
        """`weight` transposed, as `(blocks, 1, outputs in a block, inputs)`. A block fits the CPU cache."""
        input_count, output_count = self.weight.shape
        block_size = math.gcd(output_count, 16) if self.weight.nbytes > MAX_WEIGHT_BLOCK_BYTES else output_count
        return self.weight.T.copy().reshape(output_count // block_size, 1, block_size, input_count)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if self.weight.ndim == 1:
            outputs = rows * self.weight
        elif rows.ndim == 2 and 0 < len(rows) <= MAX_VECTOR_PRODUCT_ROWS:
            # This reads `weight` from memory once and in sequence, whereas a BLAS matrix product first repacks it.
            outputs = np.matvec(self._weight_blocks, rows).swapaxes(0, 1).copy().reshape(len(rows), -1)
        else:
            outputs = rows.dot(self.weight)
        outputs += self.bias
        return outputs


def make_affine(weight: np.ndarray, bias: np.ndarray | float = 0.0, *, center: np.ndarray | None = None) -> Affine:
    """The float32 step `(rows - center) @ weight + bias`."""
    if center is not None:
        bias = bias - (center @ weight if weight.ndim == 2 else center * weight)
    return Affine(np.array(weight, np.float32, order="C"), np.full(weight.shape[-1], bias, np.float32))


@dataclass(frozen=True)
class L2Normalization:
    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return l2_normalize(rows)


@dataclass(frozen=True)
class Relu:
    skip_column_count: int = 0  # leading columns that pass unchanged: a skip connection

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        outputs = np.maximum(rows, 0)
        outputs[:, : self.skip_column_count] = rows[:, : self.skip_column_count]
        return outputs


@dataclass(frozen=True)
class Exponential:
    """On unit vectors, an affine step followed by this one computes an RBF kernel."""

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return np.exp(rows)


@dataclass(frozen=True)
class SignedPower:
    """`sign(x) * abs(x) ** exponent`."""

    exponent: float

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.exponent == 1 else np.copysign(np.abs(rows) ** self.exponent, rows)


@dataclass(frozen=True, eq=False)
class HubnessCorrection:
    """Shortens unit prototypes in dense regions, where they would be the nearest neighbours of other classes' items.

    Density is the log-sum-exp, a smooth maximum, of a prototype's cosines with `reference_prototypes`.
    """

    reference_prototypes: np.ndarray  # (classes, width) at unit length
    strength: float
    inverse_temperature: float = 15.0

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        logits = self.inverse_temperature * (rows @ self.reference_prototypes.T)
        densities = np.log(np.exp(logits).sum(axis=1, keepdims=True)) / self.inverse_temperature
        return rows * np.maximum(1 - self.strength * densities, 0.1)


@dataclass(frozen=True, eq=False)
class BitRefinement:
    """One sweep of block coordinate descent: recomputes each group of bits given the current signs of the others.

    The input is `(rows, 2 * bits)`: the values whose signs initialise the bits, then each bit's linear term.
    """

    coupling: np.ndarray  # (groups, bits, bits in a group)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        _, bit_count, group_size = self.coupling.shape
        signs, linear_terms = np.sign(rows[:, :bit_count]), rows[:, bit_count:]
        for start, coupling in zip(range(0, bit_count, group_size), self.coupling, strict=True):
            group = np.s_[:, start : start + group_size]
            np.sign(linear_terms[group] - signs.dot(coupling), out=signs[group])
        return signs


@dataclass(frozen=True)
class AsinhTransform:
    """Maps z-scores to `[asinh_weight * asinh(z), magnitude_weight * log(1 + z²), 1]`.

    The middle block is omitted when `magnitude_weight` is zero.
    """

    asinh_weight: float
    magnitude_weight: float

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        rows = rows.clip(-1e15, 1e15)
        magnitudes = [self.magnitude_weight * np.log1p(rows * rows)] if self.magnitude_weight else []
        return np.hstack([self.asinh_weight * np.arcsinh(rows), *magnitudes, np.ones_like(rows[:, :1])])


@dataclass(frozen=True)
class BranchSum:
    """The sum of several networks' outputs for the same input."""

    branches: tuple[Network, ...]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return sum((branch(rows) for branch in self.branches[1:]), self.branches[0](rows))


NetworkStep = (
    Affine
    | L2Normalization
    | Relu
    | Exponential
    | SignedPower
    | HubnessCorrection
    | BitRefinement
    | AsinhTransform
    | BranchSum
)


@dataclass(frozen=True)
class Network:
    steps: tuple[NetworkStep, ...]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        for step in self.steps:
            rows = step(rows)
        return rows


def make_network(*steps: NetworkStep) -> Network:
    return Network(steps)
