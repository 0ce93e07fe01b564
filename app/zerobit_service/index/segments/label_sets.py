"""The confirmed label sets of a multi-label segment, as columns, and their combination with its predictions."""

from collections import defaultdict
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np

from zerobit_service.contract.filters import LABEL_FIELD, PREDICTED_CLASS_FIELD
from zerobit_service.contract.label_sets import parse_label_set
from zerobit_service.index.predictions.segment_predictions import SegmentPredictions
from zerobit_service.index.segments.rows import SegmentRows

DECODE_BATCH_SIZE = 2_048  # records at a time; bounds memory
UNCONFIRMED = -1  # the generation of a row without a label set


class _Columns(NamedTuple):
    rows_by_name: dict[str, np.ndarray]
    generations: np.ndarray  # int64 (rows,)
    is_empty: np.ndarray  # bool (rows,): the item is confirmed as of no class


class LabelSetColumns:
    """They are decoded from the records on first use. Each `match_` method returns bool `(rows,)`."""

    def __init__(self, rows: SegmentRows) -> None:
        self._rows = rows

    @cached_property
    def _columns(self) -> _Columns:
        row_count, groups_by_name = len(self._rows.keys), defaultdict(list)
        generations, is_empty = np.full(row_count, UNCONFIRMED), np.zeros(row_count, bool)
        for groups in batched(self._rows.group_confirmed_rows().values(), DECODE_BATCH_SIZE, strict=False):
            values = self._rows.decode_records(np.array([rows[0] for rows in groups])).confirmed_classes
            for rows, label_set in zip(groups, map(parse_label_set, values), strict=True):
                assert label_set is not None
                generations[rows], is_empty[rows] = label_set.generation, not label_set.names
                for name in label_set.names:
                    groups_by_name[name].append(rows)
        return _Columns(
            {name: np.concatenate(groups) for name, groups in groups_by_name.items()}, generations, is_empty
        )

    def match_empty(self) -> np.ndarray:
        return self._columns.is_empty

    def match_confirmed(self, name: str | None) -> np.ndarray:
        """Match the rows whose label set has `name`. None matches those with an empty label set or without one."""
        rows_by_name, generations, is_empty = self._columns
        if name is None:
            return is_empty | (generations == UNCONFIRMED)
        is_match = np.zeros(len(generations), bool)
        is_match[rows_by_name.get(name, [])] = True
        return is_match

    def match_undecided(self, name: str, class_generation: int) -> np.ndarray:
        """Match the rows that have no label set, or one from before the class was registered."""
        return (self._columns.generations < class_generation) & ~self.match_confirmed(name)

    def match_prediction_field(self, field: str, name: str | None, predictions: SegmentPredictions) -> np.ndarray:
        """Match the rows whose `$predicted` or `$label` includes the class `name`, or for None is empty."""
        predictor = predictions.predictor
        assert predictor.generations is not None
        if name is None:
            has_class = np.zeros(len(self._rows.keys), bool)
            for class_name in predictor.classes.names:
                has_class |= self.match_prediction_field(field, class_name, predictions)
            return ~has_class
        if (class_index := predictor.class_indices.get(name)) is None:
            return np.zeros(len(self._rows.keys), bool)
        is_predicted = predictions.match_predicted_label(class_index)
        if field == PREDICTED_CLASS_FIELD:
            return is_predicted
        is_undecided = self.match_undecided(name, predictor.generations[class_index])
        return self.match_confirmed(name) | (is_predicted & is_undecided)

    def count_items_by_class(self, predictions: SegmentPredictions, is_live: np.ndarray) -> np.ndarray:
        """Return the counts of `Searcher.count_items_by_class`, over the rows in bool `(rows,)` `is_live`."""
        counts = np.zeros((3, len(predictions.predictor.classes)), np.int64)
        for class_index, name in enumerate(predictions.predictor.classes.names):
            matches = (
                self.match_prediction_field(PREDICTED_CLASS_FIELD, name, predictions),
                self.match_confirmed(name),
                self.match_prediction_field(LABEL_FIELD, name, predictions),
            )
            counts[:, class_index] = [np.count_nonzero(is_match & is_live) for is_match in matches]
        return counts
