"""Packs, unpacks and compares binary codes. Bit 0 is the lowest bit of the first byte, as in Faiss."""

import math

import numpy as np


def pack_bits(values: np.ndarray) -> np.ndarray:
    """uint8 `(rows, bits / 8)` codes from `(rows, bits)` values. A bit is 1 where its value is positive."""
    return np.packbits(values > 0, axis=1, bitorder="little")


def unpack_signs(codes: np.ndarray) -> np.ndarray:
    """float32 `(rows, bits)` of -1 and 1, from uint8 `(rows, bits / 8)` codes."""
    return np.unpackbits(codes, axis=1, bitorder="little").astype(np.float32) * 2 - 1


def compute_hamming_distances(queries: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """int16 `(queries, codes)` distances between two arrays of uint8 `(rows, bits / 8)` codes."""
    word_dtype = np.dtype(f"u{math.gcd(codes.shape[1], 8)}")
    query_words = np.ascontiguousarray(queries).view(word_dtype).T
    code_words = np.ascontiguousarray(codes).view(word_dtype).T
    distances = np.zeros((len(queries), len(codes)), np.int16)
    for query_column, code_column in zip(query_words, code_words, strict=True):
        distances += np.bitwise_count(query_column[:, None] ^ code_column)
    return distances
