"""The thread level of the multiply."""

from cutlass_numba.thread.mma import Mma, MmaDp4a, MmaHalf2

__all__ = ["Mma", "MmaDp4a", "MmaHalf2"]
