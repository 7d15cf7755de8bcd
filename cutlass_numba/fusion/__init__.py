"""Traces a NumPy function, and turns it into a device function that computes one element."""

from cutlass_numba.fusion.capture import snapshot
from cutlass_numba.fusion.program import Program
from cutlass_numba.fusion.sources import Captured, Element, Number, Reduced
from cutlass_numba.fusion.tracing import Finish, Trace, trace

__all__ = ["Captured", "Element", "Finish", "Number", "Program", "Reduced", "Trace", "snapshot", "trace"]
