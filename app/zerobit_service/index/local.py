"""The in-process index: writes append immutable segments, and size-tiered merges keep their number small."""

import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from zerobit_service.index.interface import RowSupplier, ShardLoader
from zerobit_service.index.predictions.predictor import ClassPredictor
from zerobit_service.index.segment_searcher import SegmentSearcher
from zerobit_service.index.segments import builder
from zerobit_service.index.segments.builder import SegmentBuilder
from zerobit_service.index.segments.files import IndexDirectory
from zerobit_service.index.segments.rows import concatenate_rows, merge_rows_by_key
from zerobit_service.index.segments.segment import LiveSegment
from zerobit_service.index.view import IndexView

MAX_FAST_SEARCH_CODE_WORDS = 2_000_000  # a heuristic for the size that can be searched in about a millisecond


@dataclass(frozen=True)
class MergePolicyConfig:
    """The thresholds of size-tiered merging. They are heuristics; not tuned."""

    max_write_segment_rows: int = 512  # a segment up to this size is merged with every smaller one
    size_ratio: int = 8  # so is a segment up to this multiple of the smaller ones' total size
    min_live_fraction: float = 0.8  # a segment with a smaller fraction of live rows is rewritten


MERGE_POLICY = MergePolicyConfig()


def _is_large(live_segment: LiveSegment) -> bool:
    return len(live_segment.segment.rows.keys) >= builder.MIN_LARGE_SEGMENT_ROWS


def _select_segments_to_merge(live_segments: Sequence[LiveSegment]) -> list[LiveSegment]:
    """Return the largest segment that `MERGE_POLICY` selects, followed by all smaller ones."""
    live_segments = sorted(live_segments, key=lambda live_segment: -live_segment.live_count)
    for i, live_segment in enumerate(live_segments):
        smaller_row_count = sum(smaller_segment.live_count for smaller_segment in live_segments[i + 1 :])
        max_row_count = max(MERGE_POLICY.size_ratio * smaller_row_count, MERGE_POLICY.max_write_segment_rows)
        min_live_count = MERGE_POLICY.min_live_fraction * len(live_segment.segment.rows.keys)
        if (smaller_row_count and live_segment.live_count <= max_row_count) or live_segment.live_count < min_live_count:
            return live_segments[i:]
    return []


class LocalIndex:
    """Implements `SearchIndex`. Each change publishes a new `view`, and does not affect searches on earlier views."""

    def __init__(
        self,
        directory: IndexDirectory,
        bits: int,
        predictor: ClassPredictor,
        widen_margins: bool,
        live_segments: Sequence[LiveSegment] = (),
    ) -> None:
        """Set `widen_margins` if the results must agree with those of other indexes of the same items."""
        self.directory = directory
        self.bits = bits
        self._predictor = predictor
        self._widen_margins = widen_margins
        self._has_eager_predictions = False
        self._write_lock = threading.Lock()
        self._merge_lock = threading.Lock()
        self._publish_view(live_segments)

    def _publish_view(self, live_segments: Sequence[LiveSegment]) -> None:
        nonempty_segments = (live_segment for live_segment in live_segments if live_segment.live_count)
        self._live_segments = live_segments = sorted(
            nonempty_segments, key=lambda live_segment: -live_segment.live_count
        )
        searchers = [
            SegmentSearcher(live_segment, self._predictor, self._widen_margins) for live_segment in live_segments
        ]
        self.view = IndexView(
            searchers, sum(live_segment.live_count for live_segment in live_segments), self._predictor
        )

    def is_search_fast(self) -> bool:
        return self.view.item_count * -(-self.bits // 64) <= MAX_FAST_SEARCH_CODE_WORDS

    def apply_changes(self, removed_keys: np.ndarray, get_added_rows: RowSupplier, predictor: ClassPredictor) -> None:
        self.commit_changes(removed_keys, self._build_segments(get_added_rows), predictor)

    def commit_changes(
        self, removed_keys: np.ndarray, new_segments: Sequence[LiveSegment], predictor: ClassPredictor
    ) -> None:
        """Remove keys, add built segments, merge the small segments that are due, and publish a new view."""
        with self._write_lock:
            live_segments = self._live_segments
            if len(removed_keys):
                live_segments = [live_segment.exclude_keys(removed_keys) for live_segment in live_segments]
            live_segments = [
                live_segment for live_segment in (*live_segments, *new_segments) if live_segment.live_count
            ]
            small_segments = [live_segment for live_segment in live_segments if not _is_large(live_segment)]
            if sources := _select_segments_to_merge(small_segments):
                live_rows = [
                    segment.rows if mask is None else segment.rows.take_rows(mask.find_first_rows(0, mask.row_count))
                    for segment, mask in sources
                ]
                retired_segments = {source.segment for source in sources}
                live_segments = [
                    *(live_segment for live_segment in live_segments if live_segment.segment not in retired_segments),
                    *self._build_segments(lambda: [concatenate_rows(live_rows)]),
                ]
            self._predictor = predictor
            self._publish_view(live_segments)

    def _build_segments(self, get_rows: RowSupplier) -> list[LiveSegment]:
        with suppress(OSError):
            return SegmentBuilder(self.directory, self.bits).add_rows(get_rows()).build_segments()
        self.directory.delete_unused_files()
        # The rows are already committed to the database, so on a full disk they must be indexed in memory.
        return SegmentBuilder(None, self.bits).add_rows(get_rows()).build_segments()

    def merge_segments(self, merge_all: bool = False) -> bool:
        with self._merge_lock:
            live_segments = self._live_segments
            large_segments = [live_segment for live_segment in live_segments if _is_large(live_segment)]
            sources = large_segments if merge_all else _select_segments_to_merge(large_segments)
            if not sources and not merge_all:
                return False
            sources += [live_segment for live_segment in live_segments if not _is_large(live_segment)]
            if len(sources) < 2 and all(source.live_mask is None for source in sources):
                return False
            self._replace_segments(sources, self._build_merged_segment(sources))
            self.directory.delete_unused_files(source.segment for source in sources)
            return True

    def _build_merged_segment(self, sources: Sequence[LiveSegment]) -> LiveSegment:
        """Merge `sources`, and fill the new segment's caches so that requests do not wait once it is published."""
        try:
            (merged_segment,) = (
                SegmentBuilder(self.directory, self.bits)
                .add_rows(merge_rows_by_key([(source.segment.rows, source.get_live_flags()) for source in sources]))
                .build_segments()
            )
        except OSError as error:
            traceback.clear_frames(error.__traceback__)  # the frames reference the builder, which reserves its files
            self.directory.delete_unused_files()
            raise
        recent_fields = set().union(*(source.segment.filter_evaluator.get_recent_fields() for source in sources))
        merged_segment.segment.filter_evaluator.preload_columns(recent_fields)
        if self._has_eager_predictions:
            merged_segment.segment.get_predictions(self._predictor)
        return merged_segment

    def _replace_segments(self, sources: Sequence[LiveSegment], merged_segment: LiveSegment) -> None:
        """Publish `merged_segment` instead of `sources`, without the rows that were deleted during the merge.

        A small source that a concurrent write has merged counts as entirely deleted: its rows are in that result.
        """
        with self._write_lock:
            current_segments = {live_segment.segment: live_segment for live_segment in self._live_segments}
            for source in sources:
                current_source = current_segments.pop(source.segment, None)
                if current_source is not source:
                    is_deleted = source.get_live_flags()
                    if current_source is not None:
                        is_deleted = is_deleted & ~current_source.get_live_flags()
                    merged_segment = merged_segment.exclude_keys(source.segment.rows.keys[is_deleted])
            self._publish_view([merged_segment, *current_segments.values()])

    def update_predictions(self) -> None:
        self._has_eager_predictions = True
        view = self.view
        for searcher in view.searchers:
            searcher.live_segment.segment.get_predictions(view.predictor)

    def precompute_predictions(self, predictor: ClassPredictor) -> None:
        for live_segment in self._live_segments:
            live_segment.segment.precompute_predictions(predictor)

    def save_view(self, view: IndexView, catalog_version: Any) -> None:
        self.directory.save_segments([searcher.live_segment for searcher in view.searchers], catalog_version)
        self.directory.delete_unused_files()

    def is_complete(self) -> bool:
        return True

    def repair_shards(self, load_shard: ShardLoader) -> None:
        """Do nothing: an in-process index has no shards to lose."""
