"""The thread level of the multiply."""

from cutlass_numba.thread.mma import Mma

__all__ = ["Mma"]
