"""Array layouts that the kernels expect: code words, read-only views and named chunks."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np


def as_code_words(codes: np.ndarray) -> np.ndarray:
    """Copy uint8 `(rows, bytes)` codes to int64 `(rows, words)`, zero-padded to a whole word."""
    if codes.shape[1] % 8 == 0:
        return codes.copy().view(np.int64)
    padded_codes = np.zeros((len(codes), -(-codes.shape[1] // 8) * 8), np.uint8)
    padded_codes[:, : codes.shape[1]] = codes
    return padded_codes.view(np.int64)


def as_read_only_view(array: np.ndarray) -> np.ndarray:
    """Return a read-only view. Memory-mapped arrays are read-only too, so one compiled kernel serves both."""
    if not array.flags.writeable:
        return array
    view = array.view()
    view.flags.writeable = False
    return view


def concatenate_named_chunks(named_chunks: Iterable[tuple[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """Concatenate the `(name, chunk)` pairs that share a name into one read-only array per name."""
    chunks_by_name = defaultdict(list)
    for name, chunk in named_chunks:
        chunks_by_name[name].append(chunk)
    return {
        name: as_read_only_view(np.concatenate(chunks) if len(chunks) > 1 else chunks[0])
        for name, chunks in chunks_by_name.items()
    }
