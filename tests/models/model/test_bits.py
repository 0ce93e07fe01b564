"""Packing and comparing binary codes."""

import numpy as np

from zerobit.model.bits import compute_hamming_distances, pack_bits


def test_bit_zero_is_the_lowest_bit_of_the_first_byte():
    values = np.zeros((1, 16))
    values[0, [0, 9]] = 0.1
    values[0, 1] = -1
    codes = pack_bits(values)
    assert codes.tolist() == [[1, 2]]
    assert compute_hamming_distances(codes, np.array([[1, 2], [0, 255]], np.uint8)).tolist() == [[0, 8]]
