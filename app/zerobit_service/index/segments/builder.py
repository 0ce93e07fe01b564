"""Builds a segment from rows that arrive in key order: in memory if they are few, otherwise in memory-mapped files."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from zerobit_service.index.arrays import concatenate_named_chunks
from zerobit_service.index.hamming.hamming_index import build_hamming_lookups
from zerobit_service.index.ivf import ivf_build
from zerobit_service.index.segments.files import IndexDirectory, SegmentFiles, open_mapped_segment
from zerobit_service.index.segments.rows import SegmentRows, concatenate_rows
from zerobit_service.index.segments.segment import SLOT_ORDERED_COLUMNS, LiveSegment, Segment
from zerobit_service.runtime.cancellation import raise_if_cancelled

# From this size, a segment is memory-mapped, and is merged in the background instead of during a write. A heuristic.
MIN_LARGE_SEGMENT_ROWS = 32_768


class SegmentBuilder:
    """Accumulates rows for one segment. If `directory` is None, the segment stays in memory at any size.

    The files of an abandoned builder are deleted by the next `IndexDirectory.delete_unused_files`.
    """

    def __init__(self, directory: IndexDirectory | None, bits: int) -> None:
        self.directory = directory
        self.bits = bits
        self.buffered_rows: list[SegmentRows] = []
        self.files: SegmentFiles | None = None

    def add_rows(self, row_batches: Iterable[SegmentRows]) -> SegmentBuilder:
        for rows in row_batches:
            raise_if_cancelled()
            self.buffered_rows.append(rows)
            if self.directory and (
                self.files or sum(len(batch.keys) for batch in self.buffered_rows) >= MIN_LARGE_SEGMENT_ROWS
            ):
                self.files = self.files or self.directory.reserve_segment_files()
                while self.buffered_rows:
                    self.files.append_rows(self.buffered_rows.pop(0))
        return self

    def build_segments(self) -> list[LiveSegment]:
        """Return a list of one segment, or an empty list if no rows were added."""
        if self.files:
            self.files.append_chunks(_build_lookups(self.files.map_column, self.bits))
            self.files.remove_column("quantized")  # the lookups have the same vectors in slot order
            return [LiveSegment(open_mapped_segment(self.files, self.bits))]
        if not self.buffered_rows:
            return []
        rows = concatenate_rows(self.buffered_rows) if len(self.buffered_rows) > 1 else self.buffered_rows[0]
        return [LiveSegment(build_in_memory_segment(rows, self.bits))]


def build_in_memory_segment(rows: SegmentRows, bits: int) -> Segment:
    return Segment(rows, bits, concatenate_named_chunks(_build_lookups(rows._asdict().__getitem__, bits)))


def _build_lookups(get_column: Callable[[str], np.ndarray], bits: int) -> Iterator[tuple[str, np.ndarray]]:
    """Yield named chunks of the arrays derived from a segment's rows: Hamming lookups, IVF and slot-ordered columns."""
    yield from build_hamming_lookups(get_column("code_words"), bits)
    scales, code_only, class_hashes = map(get_column, ("scales", "code_only", "class_hashes"))
    for name, chunk in ivf_build.build_ivf_arrays(get_column("quantized")):
        yield name, chunk
        if name == "row_indices":
            slot_ordered_chunks = scales[chunk], code_only[chunk], class_hashes[chunk] == 0
            yield from zip(SLOT_ORDERED_COLUMNS, slot_ordered_chunks, strict=True)
