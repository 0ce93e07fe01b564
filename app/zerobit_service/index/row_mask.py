"""A set of a segment's rows, stored as a bitmap."""

from typing import NamedTuple

import numpy as np

from zerobit_service.index.arrays import as_code_words

ROWS_PER_MASK_WORD = 64
ALL_ROWS_BITMAP = np.empty(0, np.int64)  # kernels treat an empty bitmap as allowing every row


class RowMask(NamedTuple):
    """A set of row indices. Row r is a member if bit `r % 64` of `bitmap[r // 64]` is set."""

    bitmap: np.ndarray  # int64 (words,)
    row_count: int  # the number of set bits

    @classmethod
    def from_bitmap(cls, bitmap: np.ndarray) -> RowMask:
        return cls(bitmap, int(np.bitwise_count(bitmap.view(np.uint64)).sum()))

    @classmethod
    def from_bools(cls, is_member: np.ndarray) -> RowMask:
        return cls.from_bitmap(as_code_words(np.packbits(is_member, bitorder="little")[None])[0])

    def to_bools(self, total_row_count: int) -> np.ndarray:
        """Return bool `(total_row_count,)`, true for the members."""
        return np.unpackbits(self.bitmap.view(np.uint8), count=total_row_count, bitorder="little").view(bool)

    def has_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return a bool array shaped like `rows`, true for the members."""
        return (self.bitmap[rows >> 6] >> (rows & 63) & 1).astype(bool)

    def find_first_rows(self, start: int, limit: int) -> np.ndarray:
        """Return the first `limit` members that are at least `start`, in ascending order."""
        start_word = start // ROWS_PER_MASK_WORD
        word_indices = start_word + np.flatnonzero(self.bitmap[start_word:])[: limit + 1]
        set_bits = np.flatnonzero(np.unpackbits(self.bitmap[word_indices].view(np.uint8), bitorder="little"))
        rows = word_indices[set_bits // ROWS_PER_MASK_WORD] * ROWS_PER_MASK_WORD + set_bits % ROWS_PER_MASK_WORD
        return rows[rows >= start][:limit]
