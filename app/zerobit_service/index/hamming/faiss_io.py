"""Reads and writes binary codes as a Faiss `IndexBinaryFlat` file."""

from collections.abc import Iterable
from pathlib import Path

import faiss
import numpy as np

from zerobit.errors import UnreadableFile


def write_faiss_index(code_batches: Iterable[np.ndarray], bits: int, path: Path) -> None:
    """Write batches of uint8 `(rows, bits // 8)` codes to `path`."""
    index = faiss.IndexBinaryFlat(bits)
    for codes in code_batches:
        index.add(codes)
    faiss.serialize_index_binary(index).tofile(path)


def read_faiss_codes(path: Path) -> np.ndarray:
    """Return the codes of the binary index at `path`, as uint8 `(rows, bytes)`."""
    try:
        index = faiss.read_index_binary(str(path))
        return index.reconstruct_n(0, index.ntotal)
    except RuntimeError as error:
        raise UnreadableFile(f"{path} is not a flat Faiss binary index.") from error
