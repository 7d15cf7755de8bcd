"""Output operations, and the paths from accumulators to memory."""

from cutlass_numba.epilogue.base import Place
from cutlass_numba.epilogue.direct import DirectEpilogue
from cutlass_numba.epilogue.linear_combination import (
    Convert,
    LinearCombination,
    LinearCombinationClamp,
    LinearCombinationRelu,
)
from cutlass_numba.epilogue.staged import Epilogue
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.epilogue.visitor import Visitor

DirectEpilogueTensorOp = DirectEpilogue  # ours reads any accumulator's layout
InterleavedEpilogue = Epilogue  # the interleaving is in the output's `GlobalTensor`

__all__ = [
    "Convert",
    "DirectEpilogue",
    "DirectEpilogueTensorOp",
    "Epilogue",
    "InterleavedEpilogue",
    "LinearCombination",
    "LinearCombinationClamp",
    "LinearCombinationRelu",
    "Place",
    "TmaEpilogue",
    "Visitor",
]
