"""Stores segments as memory-mapped files, with a manifest that lets a restart reuse them.

Everything here can be rebuilt from the database, so nothing is fsynced. Instead every file has a checksum, which
detects a torn write like any other corruption.
"""

import shutil
import threading
import uuid
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import xxhash

from zerobit_service.index.row_mask import RowMask
from zerobit_service.index.segments.rows import SegmentRows
from zerobit_service.index.segments.segment import LiveSegment, Segment

INDEX_FORMAT_VERSION = 8  # a saved index with another version is rebuilt; column names are part of the format


class SegmentFiles:
    """A directory with one raw file per column. `IndexDirectory` does not delete it while this object is alive."""

    def __init__(self, path: Path, column_specs: dict[str, Any] | None = None) -> None:
        self.path = path
        self.column_specs = column_specs or {}  # by column name: [dtype, shape of one row, checksum]
        self._hashers: dict[str, xxhash.xxh3_64] = {}
        self._record_json_bytes = 0

    def append_chunks(self, named_chunks: Iterable[tuple[str, np.ndarray]]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        for name, chunk in named_chunks:
            # On a full disk, write() raises OSError, whereas a write to a memory map would kill the process.
            with (self.path / name).open("ab") as file:
                file.write(chunk.data)
            hasher = self._hashers.setdefault(name, xxhash.xxh3_64())
            hasher.update(chunk.data)
            self.column_specs[name] = [chunk.dtype.str, chunk.shape[1:], hasher.hexdigest()]

    def append_rows(self, rows: SegmentRows) -> None:
        record_offsets = rows.record_offsets
        if "record_offsets" in self.column_specs:
            record_offsets = record_offsets[1:] + self._record_json_bytes
        self.append_chunks(rows._replace(record_offsets=record_offsets)._asdict().items())
        self._record_json_bytes += len(rows.record_json)

    def remove_column(self, name: str) -> None:
        (self.path / name).unlink()
        del self.column_specs[name]

    def map_column(self, name: str) -> np.ndarray:
        """Return the column `name` as a read-only memory map."""
        dtype, row_shape, _ = self.column_specs[name]
        if not (self.path / name).stat().st_size:  # an empty file cannot be mapped
            return np.frombuffer(b"", dtype)
        return np.asarray(np.memmap(self.path / name, dtype, "r")).reshape(-1, *row_shape)

    def verify_checksums(self) -> None:
        for name, (_, _, checksum) in self.column_specs.items():
            if xxhash.xxh3_64_hexdigest(self.map_column(name).data) != checksum:
                raise ValueError(f"{self.path / name} does not match its checksum {checksum}")


def open_mapped_segment(files: SegmentFiles, bits: int) -> Segment:
    columns: dict[str, Any] = {"quantized": None} | {name: files.map_column(name) for name in files.column_specs}
    rows = SegmentRows(*(columns.pop(name) for name in SegmentRows._fields))
    return Segment(rows, bits, columns, files)


class IndexDirectory:
    """The directory of a saved index: a manifest, a subdirectory per segment, and one for the live-row masks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reserved_files: weakref.WeakSet[SegmentFiles] = weakref.WeakSet()
        self._manifest_files: list[SegmentFiles] = []
        self._lock = threading.Lock()

    def reserve_segment_files(
        self, name: str | None = None, column_specs: dict[str, Any] | None = None
    ) -> SegmentFiles:
        """Return the subdirectory `name`, or a new one, protected from deletion while the result is alive."""
        files = SegmentFiles(self.path / (name or uuid.uuid4().hex), column_specs)
        with self._lock:
            self._reserved_files.add(files)
        return files

    def save_segments(self, live_segments: Sequence[LiveSegment], catalog_version: Any) -> None:
        """Write a manifest of `live_segments`, and of the JSON-serialisable `catalog_version` that they reflect."""
        mask_files = self.reserve_segment_files()
        mask_files.append_chunks(
            (str(i), live_mask.bitmap) for i, (_, live_mask) in enumerate(live_segments) if live_mask is not None
        )
        manifest_files = [mask_files]
        for segment, _ in live_segments:
            files = segment.files or self.reserve_segment_files()
            if segment.files is None:
                files.append_chunks(segment.get_columns().items())
            segment.save_predictions()
            manifest_files.append(files)
        file_specs = [[files.path.name, files.column_specs] for files in manifest_files]
        content = orjson.dumps([INDEX_FORMAT_VERSION, catalog_version, file_specs])
        (self.path / "manifest.new").write_bytes(xxhash.xxh3_64_digest(content) + content)
        (self.path / "manifest.new").replace(self.path / "manifest")
        self._manifest_files = manifest_files

    def load_segments(self, bits: int, model_digest: str) -> tuple[list[LiveSegment], Any] | None:
        """Return the arguments of the last `save_segments`.

        Returns None if any file is missing or corrupt, or if the index has another format version or `model_digest`.
        """
        try:
            manifest = (self.path / "manifest").read_bytes()
            checksum, content = manifest[:8], manifest[8:]
            if xxhash.xxh3_64_digest(content) != checksum:
                return None
            format_version, catalog_version, file_specs = orjson.loads(content)
            if format_version != INDEX_FORMAT_VERSION or model_digest not in catalog_version:
                return None
            manifest_files = [self.reserve_segment_files(name, column_specs) for name, column_specs in file_specs]
            mask_files, *segment_files = manifest_files
            for files in manifest_files:
                files.verify_checksums()
        except OSError, ValueError:
            return None
        self._manifest_files = manifest_files
        live_masks = {
            int(name): RowMask.from_bitmap(mask_files.map_column(name).copy()) for name in mask_files.column_specs
        }
        live_segments = [
            LiveSegment(open_mapped_segment(files, bits), live_masks.get(i)) for i, files in enumerate(segment_files)
        ]
        return live_segments, catalog_version

    def delete_unused_files(self, retired_segments: Iterable[Segment] = ()) -> None:
        """Delete the subdirectories that are neither reserved nor in the manifest.

        `retired_segments` lose their reservations. A search that is still reading one keeps a valid memory map.
        """
        with self._lock:
            self._reserved_files -= {segment.files for segment in retired_segments if segment.files}
            used_paths = {files.path for files in (*self._reserved_files, *self._manifest_files)}
            unused_paths = [path for path in self.path.glob("*/") if path.is_dir() and path not in used_paths]
        for path in unused_paths:
            shutil.rmtree(path, ignore_errors=True)
