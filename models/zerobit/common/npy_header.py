"""Parses the header of an `.npy` file without reading or allocating its array."""

from typing import IO, NamedTuple

import numpy as np


class NpyHeader(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype
    data_offset: int  # the position of the first array byte in the stream


def read_npy_header(stream: IO[bytes]) -> NpyHeader:
    """Read the header at the current position of `stream`. The shape is not checked against the stream's length."""
    major_version, _ = np.lib.format.read_magic(stream)
    read_header = np.lib.format.read_array_header_1_0 if major_version == 1 else np.lib.format.read_array_header_2_0
    shape, is_fortran_order, dtype = read_header(stream)
    return NpyHeader(shape, is_fortran_order, dtype, stream.tell())
