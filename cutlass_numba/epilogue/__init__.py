"""Output operations, and the paths from accumulators to memory."""

from cutlass_numba.epilogue.direct import DirectEpilogue
from cutlass_numba.epilogue.linear_combination import Convert, LinearCombination, LinearCombinationRelu
from cutlass_numba.epilogue.staged import Epilogue
from cutlass_numba.epilogue.tma import TmaEpilogue

__all__ = ["Convert", "DirectEpilogue", "Epilogue", "LinearCombination", "LinearCombinationRelu", "TmaEpilogue"]
