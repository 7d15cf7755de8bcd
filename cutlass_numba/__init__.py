"""CUTLASS's GEMM hierarchy as Python classes, compiled through Numba CUDA."""
