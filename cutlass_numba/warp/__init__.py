"""The warp and warpgroup levels of the multiply."""

from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout
from cutlass_numba.warp.mma_simt import MmaSimt
from cutlass_numba.warp.mma_tensor_op import MmaTensorOp
from cutlass_numba.warp.multiplicand import GatherIterator, LdmatrixIterator, SimtIterator
from cutlass_numba.warp.warpgroup_mma import WarpgroupMma

__all__ = [
    "Accumulator",
    "AccumulatorLayout",
    "GatherIterator",
    "LdmatrixIterator",
    "MmaSimt",
    "MmaTensorOp",
    "SimtIterator",
    "WarpgroupMma",
]
