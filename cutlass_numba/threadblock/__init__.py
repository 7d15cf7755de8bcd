"""The threadblock level of the multiply: main loops and their shared memory."""

from cutlass_numba.threadblock.convenience import Gemv, main_loop
from cutlass_numba.threadblock.default_mma_core import DefaultMmaCore
from cutlass_numba.threadblock.mma import MmaMultistage, MmaPipelined, MmaSingleStage
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.threadblock.mma_warpgroup import MmaWarpgroupPipelined
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline
from cutlass_numba.threadblock.storage import SharedStorage

__all__ = [
    "DefaultMmaCore",
    "Gemv",
    "MmaMultistage",
    "MmaPipelined",
    "MmaSingleStage",
    "MmaWarpSpecialized",
    "MmaWarpgroupPipelined",
    "PipelineState",
    "SharedStorage",
    "TmaPipeline",
    "main_loop",
]
