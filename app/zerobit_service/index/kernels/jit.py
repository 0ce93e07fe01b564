"""Numba decorators. Kernels are compiled for the host CPU, release the GIL and are cached on disk."""

import hashlib
from pathlib import Path
from typing import Any

from numba import config, njit
from numba.core.codegen import get_host_cpu_features

# Numba invalidates a kernel's cache only when its own file changes, so after an upgrade it would keep stale copies of
# its callees. The cache key therefore includes a digest of the whole index package.
_SOURCE_PATHS = sorted(Path(__file__).parents[1].rglob("*.py"))
_SOURCE_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCE_PATHS))).hexdigest()

_CONFIGURED_FEATURES = getattr(config, "CPU_FEATURES", None)  # from NUMBA_CPU_FEATURES
CPU_FEATURES = (get_host_cpu_features() if _CONFIGURED_FEATURES is None else _CONFIGURED_FEATURES).split(",")
HAS_AVX512_POPCOUNT = "+avx512vpopcntdq" in CPU_FEATURES

jit_inline: Any = njit(inline="always")
# For functions that kernels call often with many arrays. They must not allocate, and skip reference counting.
jit_without_refcounts: Any = njit(_nrt=False, forceinline=True, error_model="numpy")  # type: ignore[call-overload]


def jit_kernel(function: Any) -> Any:
    function.__qualname__ += f"_{_SOURCE_DIGEST[:8]}"  # numba names the cache file after it
    return njit(nogil=True, cache=True, error_model="numpy")(function)
