"""Conversions between element types, and complex, activation and reduction functions in device code."""

from cutlass_numba.numeric import activation, complex
from cutlass_numba.numeric.conversion import convert
from cutlass_numba.numeric.converter import NumericConverter
from cutlass_numba.numeric.formats import widened
from cutlass_numba.numeric.packing import pack, unpack
from cutlass_numba.numeric.reduction import Reducer

__all__ = ["NumericConverter", "Reducer", "activation", "complex", "convert", "pack", "unpack", "widened"]
