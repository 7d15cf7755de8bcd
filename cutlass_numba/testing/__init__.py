"""Tests any GEMM against NumPy: the library's, or your own."""

from cutlass_numba.testing.compare import assert_gemm_close
from cutlass_numba.testing.reference import reference_gemm

__all__ = ["assert_gemm_close", "reference_gemm"]
