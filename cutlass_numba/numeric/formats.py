"""Facts about number formats that the host's and the device's conversions share."""

from typing import Any

import ml_dtypes

from cutlass_numba import dtypes
from cutlass_numba.dtypes import DType, as_dtype, is_float, is_integer, sizeof_bits

_WIDENED = {
    **{dtype: dtypes.float32 for dtype in dtypes.FLOATS if sizeof_bits(dtype) < 32},
    **{dtype: dtypes.int32 for dtype in (*dtypes.SIGNED, *dtypes.UNSIGNED) if sizeof_bits(dtype) < 32},
    dtypes.complex32: dtypes.complex64,
}


def widened(dtype: Any) -> DType:
    """The type that arithmetic on `dtype` is done in: float32, int32 or complex64 for narrower ones, else itself."""
    dtype = as_dtype(dtype)
    return _WIDENED.get(dtype, dtype)


def held_in(dtype: DType) -> DType:
    """The type of the register that holds one value. Device code has no sub-byte or complex32 scalars."""
    return widened(dtype) if dtype in dtypes.SUB_BYTE or dtype == dtypes.complex32 else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    """The least and the greatest value of an integer type."""
    bits = sizeof_bits(dtype)
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if dtype in dtypes.SIGNED else (0, 2**bits - 1)


def largest_finite(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype).max)


def fits_float32(dtype: DType) -> bool:
    """Whether float32 holds every value of a real type exactly."""
    return dtype == dtypes.boolean or sizeof_bits(dtype) <= (32 if is_float(dtype) else 16 * is_integer(dtype))
