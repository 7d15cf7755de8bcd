"""Arrays, streams, caches and launches: everything between a compiled kernel and its result."""

from cutlass_numba.runtime.adapters import as_array, is_array, register
from cutlass_numba.runtime.array import Array, Framework
from cutlass_numba.runtime.device_array import DeviceArray
from cutlass_numba.runtime.driver import gpu_available

__all__ = ["Array", "DeviceArray", "Framework", "as_array", "gpu_available", "is_array", "register"]
