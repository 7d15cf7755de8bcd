"""Whole kernels and their tile schedulers."""

from cutlass_numba.kernel.gemm import Gemm
from cutlass_numba.kernel.gemm_warp_specialized import GemmWarpSpecialized
from cutlass_numba.kernel.reduce_split_k import ReduceSplitK

__all__ = ["Gemm", "GemmWarpSpecialized", "ReduceSplitK"]
