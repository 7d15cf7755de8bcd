"""`convert`: one scalar from any element type to any other, with a single rounding.

Plain Python picks a route, a short tuple of device functions, so that a conversion costs the specialiser little.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import (
    Component,
    bitcast,
    current_target,
    device_function,
    dtype_of,
    inline_ptx,
    is_constant,
    select,
)
from cutlass_numba.dtypes import DType, as_dtype, is_complex, is_float, is_integer, ptx_name, sizeof_bits
from cutlass_numba.numeric import narrow
from cutlass_numba.numeric.formats import fits_float32, held_in, integer_range, widened
from cutlass_numba.numeric.host import convert_on_host

Route = tuple[Callable[..., Any], ...]

_CONSTRAINTS = {
    dtypes.int32: "r",
    dtypes.uint32: "r",
    dtypes.int64: "l",
    dtypes.uint64: "l",
    dtypes.float32: "f",
    dtypes.float64: "d",
}
UNSIGNED_OF_BYTES = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}


@device_function
def convert(x: Any, dtype: Any) -> Any:
    """`x` as `dtype`: a scalar in device code, or a NumPy array or scalar on the host.

    It rounds once, to nearest even. Integers and fp8 saturate, the other floats overflow to infinity, and NaN
    becomes the integer 0. A complex number gives its real part to a real type. A sub-byte scalar is held in an
    int32, and a complex32 one in a complex64.
    """
    if is_constant(x):
        return convert_on_host(x, dtype)
    for step in route(dtype_of(x), dtype, current_target().sm):
        x = step(x)
    return x


@functools.cache
def cvt(rounding: str, source: DType, dtype: DType) -> Callable[..., Any]:
    """PTX's `cvt` between two real types of 32 or 64 bits."""
    text = f"cvt.{rounding}.{ptx_name(dtype)}.{ptx_name(source)} $0, $1;"
    return inline_ptx(text, f"={_CONSTRAINTS[dtype]},{_CONSTRAINTS[source]}", pure=True, results=(dtype,))


@functools.cache
def route(source: DType, dtype: Any, sm: int) -> Route:
    """The steps that take a scalar of type `source` to `dtype`."""
    dtype = as_dtype(dtype)
    if source == dtype:
        return ()
    if widened(source) != source:
        widen = _Decode(narrow.decoder(source, sm), source.itemsize) if is_float(source) else np.int32
        return (widen, *route(widened(source), dtype, sm))
    if dtype == dtypes.boolean:
        return (_is_nonzero,)
    if is_complex(dtype):
        return (_ToComplex(dtype, is_complex(source)),)
    if is_complex(source):
        return (_real_part, *route(dtypes.REAL_PART[source], dtype, sm))
    if source == dtypes.boolean:
        return (np.int32, *route(dtypes.int32, dtype, sm))
    if is_integer(dtype):
        return _route_to_integer(source, dtype)
    if widened(dtype) == dtype:
        return (dtype.type,)
    return (*route_to_narrow(source, dtype, sm), _Encode(narrow.encoder(dtype, sm), dtype))


@functools.cache
def route_to_narrow(source: DType, dtype: DType, sm: int) -> Route:
    """The steps to a float32 or int32 that gives the right result when it is then rounded or clamped to `dtype`."""
    if is_integer(dtype):
        return route(source, dtypes.int32, sm)
    if is_complex(source):
        return (_real_part, *route_to_narrow(dtypes.REAL_PART[source], dtype, sm))
    # An integer that float32 rounds is beyond the range of every narrow float but bfloat16.
    if fits_float32(source) or (is_integer(source) and dtype != dtypes.bfloat16):
        return route(source, dtypes.float32, sm)
    back = np.float64 if is_float(source) else cvt("rzi", dtypes.float32, source)
    return (_RoundToOdd(cvt("rz", source, dtypes.float32), back),)


def _route_to_integer(source: DType, dtype: DType) -> Route:
    if is_float(source):
        wide = widened(dtype)
        nearest = cvt("rni", source, wide)  # saturates; NaN gives 0 only when neither type has 64 bits
        if 8 in (source.itemsize, wide.itemsize):
            nearest = _ZeroForNan(nearest)
        return (nearest,) if wide == dtype else (nearest, *_route_to_integer(wide, dtype))
    (low, high), (least, greatest) = integer_range(dtype), integer_range(source)
    return (_Clamp(low if low > least else None, high if high < greatest else None, held_in(dtype)),)


@device_function
def _is_nonzero(x: Any) -> Any:
    return x != 0


@device_function
def _real_part(x: Any) -> Any:
    return x.real


@dataclass(frozen=True)
class _Decode(Component):
    read: Any
    itemsize: int

    @device_function
    def __call__(self, x: Any) -> Any:
        return self.read(np.uint32(bitcast(x, UNSIGNED_OF_BYTES[self.itemsize])), 0)


@dataclass(frozen=True)
class _Encode(Component):
    encode: Any
    dtype: DType

    @device_function
    def __call__(self, x: Any) -> Any:
        bits = self.encode(x)
        return bitcast(np.uint8(bits) if sizeof_bits(self.dtype) == 8 else bits, self.dtype)


@dataclass(frozen=True)
class _RoundToOdd(Component):
    """To float32, truncating and setting the last bit if anything is lost, so that rounding again is exact."""

    truncate: Any
    back: Any

    @device_function
    def __call__(self, x: Any) -> Any:
        truncated = self.truncate(x)
        return bitcast(bitcast(truncated, np.uint32) | np.uint32(self.back(truncated) != x), np.float32)


@dataclass(frozen=True)
class _ZeroForNan(Component):
    nearest: Any

    @device_function
    def __call__(self, x: Any) -> Any:
        return select(x != x, 0, self.nearest(x))


@dataclass(frozen=True)
class _Clamp(Component):
    low: int | None
    high: int | None
    dtype: DType

    @device_function
    def __call__(self, x: Any) -> Any:
        if self.low is not None:
            x = max(x, self.low)
        if self.high is not None:
            x = min(x, self.high)
        return self.dtype.type(x)


@dataclass(frozen=True)
class _ToComplex(Component):
    dtype: DType
    from_complex: bool

    @device_function
    def __call__(self, x: Any) -> Any:
        part = dtypes.REAL_PART[self.dtype]
        wide = widened(part)
        real = convert(convert(x, part), wide)
        imag = convert(convert(x.imag, part), wide) if self.from_complex else wide.type(0)
        return widened(self.dtype).type(complex(real, imag))
