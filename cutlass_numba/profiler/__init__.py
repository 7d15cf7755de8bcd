"""The profiler behind `cutlass-numba profile`: verifies a GEMM, then times it beside cuBLAS."""
