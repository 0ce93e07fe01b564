"""L-BFGS finds the minimum, and only scipy's own BLAS is limited while it runs."""

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from zerobit.common.optimization import minimize_with_lbfgs


def get_thread_counts():
    return {pool["filepath"]: pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_only_scipy_threads_are_limited_and_then_restored():
    observed_counts = []

    def compute_loss_and_gradient(variables, target):
        observed_counts.append(get_thread_counts())
        return np.square(variables - target).sum(), 2 * (variables - target)

    with threadpool_limits(2, "blas"):
        initial_counts = get_thread_counts()
        solution = minimize_with_lbfgs(compute_loss_and_gradient, np.zeros(3), np.arange(3), maxiter=10)
        assert get_thread_counts() == initial_counts
    np.testing.assert_allclose(solution, np.arange(3), atol=1e-6)
    assert observed_counts[0] == {path: 1 if "scipy.libs" in path else count for path, count in initial_counts.items()}
