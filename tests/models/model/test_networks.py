"""The network steps that take another path for the few rows of serving."""

import numpy as np
import pytest

from zerobit.model.networks import MAX_VECTOR_PRODUCT_ROWS, make_affine


@pytest.mark.parametrize("shape", [(3, 5), (2_048, 256), (2_048, 100), (2_048, 85)])
@pytest.mark.parametrize("row_count", [0, 1, MAX_VECTOR_PRODUCT_ROWS, MAX_VECTOR_PRODUCT_ROWS + 1])
def test_affine_matches_a_float64_product(shape, row_count):
    rng = np.random.default_rng(0)
    affine = make_affine(rng.standard_normal(shape), rng.standard_normal(shape[1]))
    rows = rng.standard_normal((row_count, shape[0]), np.float32)
    outputs = affine(rows)
    assert outputs.dtype == np.float32
    assert outputs.flags.c_contiguous  # the index's kernels are compiled for this layout
    np.testing.assert_allclose(outputs, rows.astype(float) @ affine.weight + affine.bias, atol=1e-3)
