"""Runs scipy's L-BFGS on a loss that numpy computes."""

import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import scipy
from scipy.optimize import minimize
from threadpoolctl import ThreadpoolController

_thread_limit_lock = threading.RLock()  # the limit is global, so overlapping calls would restore the wrong value


@cache
def _find_scipy_thread_pools() -> ThreadpoolController:
    """Return the BLAS that scipy's wheel bundles. A build that shares numpy's has none."""
    controller, prefix = ThreadpoolController(), str(Path(scipy.__file__).resolve().parent)
    return controller.select(
        filepath=[pool["filepath"] for pool in controller.info() if pool["filepath"].startswith(prefix)]
    )


def minimize_with_lbfgs(
    compute_loss_and_gradient: Callable[..., tuple[float, np.ndarray]], start: np.ndarray, *args: Any, **options: float
) -> np.ndarray:
    """Return the float64 `(variables,)` minimiser. `args` go to the loss, and `options` to scipy's L-BFGS-B.

    The idle threads of numpy's BLAS and of scipy's would spin in turn on each other's cores, and triple the time.
    """
    with _thread_limit_lock, _find_scipy_thread_pools().limit(limits=1):
        return minimize(compute_loss_and_gradient, start, args, "L-BFGS-B", jac=True, options=options).x
