"""The types of progress callbacks, and helpers for composing them."""

from collections.abc import Callable

StageProgressCallback = Callable[[str, float], None]  # takes a stage's name and its completed fraction, from 0 to 1
ProgressCallback = Callable[[float], None]  # takes only the completed fraction


def ignore_progress(fraction: float) -> None:
    """A ProgressCallback that does nothing."""


def scale_progress(report_progress: ProgressCallback, start: float, end: float) -> ProgressCallback:
    """The callback for a sub-step: it maps fractions from 0 to 1 onto `start` to `end` of `report_progress`."""
    return lambda fraction: report_progress(start + fraction * (end - start))
