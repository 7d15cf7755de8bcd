"""`convert` on NumPy arrays. `astype` will not do: it wraps integers, truncates floats, and turns large fp8 to NaN."""

from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.dtypes import DType, as_dtype, is_complex, is_integer
from cutlass_numba.numeric.formats import fits_float32, held_in, integer_range, largest_finite, widened


def convert_on_host(x: Any, dtype: Any) -> Any:
    """An array gives an array of `dtype`. A scalar gives the scalar that device code would hold."""
    dtype = as_dtype(dtype)
    with np.errstate(all="ignore"):
        result = _convert(np.array(x, ndmin=1, copy=None), dtype).reshape(np.shape(x))
    return result if isinstance(x, np.ndarray) or result.ndim else result.astype(held_in(dtype))[()]


def _convert(x: np.ndarray, dtype: DType) -> np.ndarray:
    if as_dtype(x.dtype) == dtype:
        return x.astype(dtype)
    x = x.astype(widened(x.dtype), copy=False)
    if dtype == dtypes.boolean:
        return x != 0
    if is_complex(dtype):
        parts = [_convert(part, dtypes.REAL_PART[dtype]) for part in (x.real, x.imag)]
        return np.stack(parts, axis=-1).copy().view(dtype)[..., 0]
    if is_complex(x.dtype):
        x = x.real
    if is_integer(dtype):
        return _saturate(x, dtype)
    if dtype in (dtypes.float32, dtypes.float64):
        return x.astype(dtype)
    x = round_to_odd(x)
    if dtype in dtypes.FLOAT8:
        x = np.clip(x, -largest_finite(dtype), largest_finite(dtype))
    return x.astype(dtype)


def _saturate(x: np.ndarray, dtype: DType) -> np.ndarray:
    low, high = integer_range(dtype)
    if x.dtype == dtypes.boolean:
        return x.astype(np.uint8).astype(dtype)
    if is_integer(x.dtype):
        least, greatest = integer_range(x.dtype)
        return np.clip(x, max(low, least), min(high, greatest)).astype(widened(dtype)).astype(dtype)
    x = np.rint(x.astype(np.float64))
    too_large = x >= float(high + 1)  # a power of two, which float64 holds where `high` itself may round
    result = np.where(too_large | np.isnan(x), 0, np.maximum(x, float(low))).astype(widened(dtype))
    result[too_large] = high
    return result.astype(dtype)


def round_to_odd(x: np.ndarray) -> np.ndarray:
    """Real numbers as float32, truncated, with the last bit set where anything was lost."""
    if fits_float32(x.dtype):
        return x.astype(np.float32, copy=False)
    if x.dtype in (dtypes.int64, dtypes.uint64):
        size = np.abs(x).view(np.uint64)
        sticky = (size >> 11 | (size % 2**11 != 0)) << 11  # 53 bits are left, so float64 holds it
        x = np.where(size < 2**53, size, sticky).astype(np.float64) * np.sign(x)
    x = x.astype(np.float64, copy=False)
    nearest = x.astype(np.float32)
    truncated = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return (truncated | (nearest != x)).view(np.float32)
