"""Instructions, one family to a file."""

from cutlass_numba.arch.fma import SCALAR_ATOMS, ScalarAtom, hfma2, scalar_atoms
from cutlass_numba.arch.mma import MMA_ATOMS, MmaAtom, mma_atoms
from cutlass_numba.arch.wmma import WMMA_ATOMS, WmmaAtom, wmma_atoms

__all__ = [
    "MMA_ATOMS",
    "SCALAR_ATOMS",
    "WMMA_ATOMS",
    "MmaAtom",
    "ScalarAtom",
    "WmmaAtom",
    "hfma2",
    "mma_atoms",
    "scalar_atoms",
    "wmma_atoms",
]
