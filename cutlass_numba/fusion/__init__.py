"""Traces a NumPy function, and turns it into a device function that computes one element."""

from cutlass_numba.errors import CompileError
from cutlass_numba.fusion.sources import Captured, Element, Number


def capture(function):
    return function


def trace(function, shape, dtype, args=(), *, out_dtype=None):
    raise CompileError("fused functions are not available")


__all__ = ["Captured", "Element", "Number", "capture", "trace"]
