"""A disk cache of metadata columns, in their segment's directory. A missing or corrupt file is a cache miss."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from zerobit_service.index.array_cache import load_arrays, save_arrays

MAX_CACHED_FIELDS = 32  # the most recently saved are kept; bounds disk usage
MAX_FIELD_NAME_BYTES = 100  # the file name has the field name in hex, and file systems limit it to 255 bytes


class ColumnDiskCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _get_path(self, field: str) -> Path | None:
        encoded_name = field.encode(errors="surrogatepass")
        if len(encoded_name) > MAX_FIELD_NAME_BYTES:
            return None
        return self._directory / f"field-{encoded_name.hex()}.npz"

    def list_fields(self) -> list[str]:
        with suppress(OSError, ValueError):
            hex_names = (path.stem.removeprefix("field-") for path in self._directory.glob("field-*.npz"))
            return [bytes.fromhex(hex_name).decode(errors="surrogatepass") for hex_name in hex_names]
        return []

    def load_column(self, field: str) -> list[np.ndarray] | None:
        path = self._get_path(field)
        return None if path is None else load_arrays(path)

    def save_column(self, field: str, arrays: Sequence[np.ndarray]) -> None:
        if (path := self._get_path(field)) is not None:
            save_arrays(path, arrays)
            with suppress(OSError):  # the segment's directory may have been deleted
                newest_first = sorted(self._directory.glob("field-*.npz"), key=lambda file: -file.stat().st_mtime)
                for evicted_path in newest_first[MAX_CACHED_FIELDS:]:
                    evicted_path.unlink()
