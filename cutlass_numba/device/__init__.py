"""The device level: a whole GEMM, from the user's arrays to its launches."""

from cutlass_numba.device.api import gemm, plan
from cutlass_numba.device.config import GemmConfig
from cutlass_numba.device.planned import Plan

__all__ = ["GemmConfig", "Plan", "gemm", "plan"]
