"""Building blocks of the numba kernels: compilation, SIMD intrinsics and a top-k heap."""
