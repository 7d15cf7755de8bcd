"""Arrays of any framework as NumPy arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

import cutlass_numba
from cutlass_numba.runtime import as_array, driver, is_array
from cutlass_numba.runtime.array import view_memory


def is_packed(x: Any) -> bool:
    return isinstance(x, getattr(cutlass_numba, "Packed", ()))


def holds_elements(x: Any) -> bool:
    return is_array(x) or is_packed(x)


def to_numpy(x: Any, name: str = "array") -> np.ndarray:
    """A copy of `x` on the host, in its own element type, once the work that writes it has finished."""
    array = as_array(cutlass_numba.unpack(x) if is_packed(x) else x, name)
    if array.size == 0:
        return np.empty(array.shape, array.dtype)
    if array.device is not None:
        low, high = array.span
        copy = np.empty(high - low, np.uint8)
        with driver.on_device(array.device):
            driver.call("cuCtxSynchronize")
            driver.call("cuMemcpyDtoH", copy.ctypes.data, low, high - low)
        array = replace(array, pointer=copy.ctypes.data + array.pointer - low, owner=copy)
    raw = view_memory(array.pointer, array.shape, array.strides, f"|V{array.dtype.itemsize}", owner=array)
    return raw.copy().view(array.dtype)
