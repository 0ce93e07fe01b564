"""Rejects feature columns that leak the label: timestamps, row counters and numeric copies of the label."""

import math
import re
from dataclasses import dataclass

import numpy as np

from zerobit.data.dataset import Dataset
from zerobit.errors import InvalidInput


@dataclass(frozen=True)
class LeakageCheckConfig:
    """The sample size and the thresholds of the leakage checks. Heuristics; not tuned."""

    sample_size: int = 2_000  # the maximum number of evenly spaced rows that are inspected; bounds time and memory
    min_row_count: int = 30  # the time check is skipped with fewer rows
    max_slope_spread: float = 0.01  # the range of a counter's increments per row, relative to the smallest increment
    min_class_count: int = 3  # the label check is skipped with fewer classes
    min_rows_per_class: int = 3  # the label check is skipped with fewer sampled rows per class, on average


LEAKAGE_CHECK = LeakageCheckConfig()

# Unix times from 2001 to 2049, in seconds, milliseconds, microseconds and nanoseconds.
UNIX_TIMESTAMP_RANGES = [(1e9 * scale, 2.5e9 * scale) for scale in (1, 1e3, 1e6, 1e9)]
_TIME_COLUMN_PATTERN = re.compile(
    r"(?i)(.*[\W_])?(time ?stamp|date|date_?time|epoch|ts|(created|updated|recorded)([\W_]?at)?)"
)


def _subsample_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(math.ceil(len(rows) / LEAKAGE_CHECK.sample_size), 1)]


def check_time_leakage(dataset: Dataset, rows: np.ndarray) -> None:
    """Raise InvalidInput if a feature is a timestamp or a row counter in `rows`, which are ascending row indices.

    Classes are often recorded one after another, so such a feature predicts the training labels but does not
    generalise. If over half of the columns match and none is named like a time, they are taken to be measurements.
    """
    if len(rows) < LEAKAGE_CHECK.min_row_count:
        return
    rows = _subsample_rows(rows)
    sample = np.asarray(dataset.features[rows], np.float64)
    dims = sample.shape[1]
    minima = sample.min(axis=0)
    maxima = sample.max(axis=0)
    is_timestamp = np.any([(start < minima) & (maxima < end) for start, end in UNIX_TIMESTAMP_RANGES], axis=0)
    slopes = np.diff(sample, axis=0) / np.diff(rows)[:, None]
    min_slopes = slopes.min(axis=0)
    is_counter = (min_slopes > 0) & (np.ptp(slopes, axis=0) < LEAKAGE_CHECK.max_slope_spread * min_slopes)
    column_names = dataset.feature_names or [""] * dims
    has_time_name = np.array([bool(_TIME_COLUMN_PATTERN.fullmatch(name)) for name in column_names])
    leaking_columns = np.flatnonzero((is_timestamp | is_counter | has_time_name) & (maxima > minima))
    if len(leaking_columns) and (has_time_name.any() or len(leaking_columns) <= max(1, dims // 2)):
        column = leaking_columns[0]
        column_label = repr(column_names[column]) if column_names[column] else f"{column} (counting from 0)"
        content = "timestamps" if is_timestamp[column] or has_time_name[column] else "a running number"
        raise InvalidInput(
            f"Column {column_label} of the features holds {content}, so a model would learn the order of the rows "
            "and fail on new ones. Exclude it with the 'feature_columns' option."
        )


def check_label_leakage(dataset: Dataset, rows: np.ndarray) -> None:
    """Raise InvalidInput if a named feature has one distinct integer for each class in `rows`, which are row indices.

    The check is skipped if half of the columns or more are integers that are constant within each class.
    """
    rows = _subsample_rows(rows)
    _, first_rows, labels = np.unique(dataset.labels[rows], return_index=True, return_inverse=True)
    class_count = len(first_rows)
    if (
        not dataset.feature_names
        or class_count < LEAKAGE_CHECK.min_class_count
        or len(rows) < LEAKAGE_CHECK.min_rows_per_class * class_count
    ):
        return
    sample = dataset.features[rows]
    class_constant_columns = np.flatnonzero(((sample == sample[first_rows][labels]) & (sample % 1 == 0)).all(axis=0))
    if 2 * len(class_constant_columns) >= sample.shape[1]:
        return
    for column in class_constant_columns:
        if len(np.unique(sample[first_rows, column])) == class_count:
            raise InvalidInput(
                f"Column {dataset.feature_names[column]!r} of the features has one number for each class, so it gives "
                "the label away. Exclude it with the 'feature_columns' option."
            )
