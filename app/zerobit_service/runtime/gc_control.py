"""Reduces the time spent in the cyclic garbage collector."""

import gc
from collections.abc import Callable

GC_THRESHOLD = 50_000  # net allocations between young-generation collections; a heuristic


def raise_gc_threshold() -> None:
    """Collect less often: at the default threshold, collections take a tenth of the import time.

    The setting is process-wide, so call this only in processes that zerobit owns.
    """
    gc.set_threshold(GC_THRESHOLD)


def call_without_gc[Result](function: Callable[..., Result], *args: object) -> Result:
    """Call `function(*args)` with the collector disabled.

    Allocating thousands of dicts would otherwise trigger full collections and triple the running time.
    """
    if not gc.isenabled():
        return function(*args)
    gc.disable()
    try:
        return function(*args)
    finally:
        gc.enable()
