"""The warp and warpgroup levels of the multiply."""

from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout
from cutlass_numba.warp.mma_complex import ComplexIterator, MmaComplexTensorOp
from cutlass_numba.warp.mma_simt import MmaSimt
from cutlass_numba.warp.mma_tensor_op import MmaTensorOp, MmaVoltaTensorOp
from cutlass_numba.warp.mma_wmma import MmaTensorOpWmma, WmmaIterator
from cutlass_numba.warp.multiplicand import GatherIterator, LdmatrixIterator, SimtIterator, VoltaIterator
from cutlass_numba.warp.warpgroup_mma import WarpgroupMma

__all__ = [
    "Accumulator",
    "AccumulatorLayout",
    "ComplexIterator",
    "GatherIterator",
    "LdmatrixIterator",
    "MmaComplexTensorOp",
    "MmaSimt",
    "MmaTensorOp",
    "MmaTensorOpWmma",
    "MmaVoltaTensorOp",
    "SimtIterator",
    "VoltaIterator",
    "WarpgroupMma",
    "WmmaIterator",
]
