"""The low-level Numba code: explicit SIMD vectors, and the kernels that are written with them."""
