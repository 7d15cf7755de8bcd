"""Conversions between element types, and complex and activation functions in device code."""

from cutlass_numba.numeric.conversion import convert
from cutlass_numba.numeric.formats import widened
from cutlass_numba.numeric.packing import pack, unpack

__all__ = ["convert", "pack", "unpack", "widened"]
