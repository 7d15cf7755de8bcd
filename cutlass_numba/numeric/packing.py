"""Scalars to and from the 32-bit words that hold them in memory and in MMA operands, lowest bits first."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import (
    Component,
    Fragment,
    bitcast,
    current_target,
    device_function,
    dtype_of,
    inline_ptx,
    is_constant,
    unroll,
)
from cutlass_numba.dtypes import DType, as_dtype, is_complex, is_float, ptx_name, sizeof_bits
from cutlass_numba.errors import CompileError
from cutlass_numba.numeric import narrow
from cutlass_numba.numeric.conversion import UNSIGNED_OF_BYTES, convert, route_to_narrow
from cutlass_numba.numeric.formats import widened


@device_function
def pack(values: Any, dtype: Any) -> Fragment:
    """Converts a sequence of scalars to `dtype` and packs them into uint32 words. Unused bits of the last are zero."""
    dtype = as_dtype(dtype)
    words = []
    if is_complex(dtype):
        for value in values:
            number = value if is_complex(dtype_of(value)) else convert(value, dtype)
            words += [number.real, number.imag]
        return pack(words, dtypes.REAL_PART[dtype])
    if dtype.itemsize == 8:
        for value in values:
            bits = bitcast(convert(value, dtype), np.uint64)
            words += [np.uint32(bits), np.uint32(bits >> 32)]
    elif dtype.itemsize == 4:
        for value in values:
            words.append(bitcast(convert(value, dtype), np.uint32))
    else:
        items = tuple(values)
        count = 32 // sizeof_bits(dtype)
        same_float = is_float(dtype) and _all_of_type(items, dtype)
        write = _ShiftAndOr(dtype) if same_float else _word_writer(dtype, current_target().sm)
        for start in unroll(0, len(items), count):
            words.append(write(items[start : start + count]))
    return Fragment.of(np.uint32, words)


@device_function
def unpack(words: Any, dtype: Any, count: int) -> tuple[Any, ...]:
    """The first `count` elements of `dtype` in a sequence of uint32 words, each as a scalar of `widened(dtype)`."""
    dtype = as_dtype(dtype)
    _check_count(len(words), dtype, count)
    values = []
    if is_complex(dtype):
        parts = unpack(words, dtypes.REAL_PART[dtype], 2 * count)
        for i in unroll(count):
            values.append(widened(dtype).type(complex(parts[2 * i], parts[2 * i + 1])))
    elif dtype.itemsize == 8:
        for i in unroll(count):
            low, high = np.uint64(np.uint32(words[2 * i])), np.uint64(np.uint32(words[2 * i + 1]))
            values.append(bitcast(high << 32 | low, dtype))
    elif dtype.itemsize == 4:
        for i in unroll(count):
            values.append(bitcast(words[i], dtype))
    else:
        read = _word_reader(dtype, current_target().sm)
        per_word = 32 // sizeof_bits(dtype)
        for i in unroll(count):
            values.append(read(np.uint32(words[i // per_word]), i % per_word))
    return tuple(values)


def _check_count(words: int, dtype: DType, count: int) -> None:
    needed = -(-count * sizeof_bits(dtype) // 32)
    if words < needed:
        raise CompileError(f"{count} elements of {dtype} take {needed} words of 32 bits, but unpack was given {words}")


@device_function
def _all_of_type(values: Any, dtype: DType) -> bool:
    for value in values:  # noqa: SIM110
        if dtype_of(value) != dtype:
            return False
    return True


@device_function
def _before_narrowing(x: Any, dtype: DType) -> Any:
    if is_constant(x):
        return convert(convert(x, dtype), widened(dtype))
    for step in route_to_narrow(dtype_of(x), dtype, current_target().sm):
        x = step(x)
    return x


@dataclass(frozen=True)
class _FloatPairs(Component):
    dtype: DType
    encode: Any

    @device_function
    def __call__(self, values: Any) -> Any:
        low = _before_narrowing(values[0], self.dtype)
        high = _before_narrowing(values[1], self.dtype) if len(values) > 1 else np.float32(0)
        word = np.uint32(self.encode(high, low))
        return word | self(values[2:]) << 16 if len(values) > 2 else word


@dataclass(frozen=True)
class _IntegerPairs(Component):
    """`cvt.pack` clamps two int32 and, below 16 bits, shifts them into a word from the right: so the last go first."""

    dtype: DType
    instruction: Any

    @device_function
    def __call__(self, values: Any) -> Any:
        low = _before_narrowing(values[0], self.dtype)
        high = _before_narrowing(values[1], self.dtype) if len(values) > 1 else np.int32(0)
        if self.dtype.itemsize == 2:
            return self.instruction(high, low)
        return self.instruction(high, low, self(values[2:]) if len(values) > 2 else np.uint32(0))


@dataclass(frozen=True)
class _ShiftAndOr(Component):
    dtype: DType

    @device_function
    def __call__(self, values: Any) -> Any:
        word = np.uint32(0)
        for i in unroll(len(values)):
            value = convert(values[i], self.dtype)
            bits = bitcast(value, UNSIGNED_OF_BYTES[self.dtype.itemsize]) if is_float(self.dtype) else value
            word = word | np.uint32(bits) << i * sizeof_bits(self.dtype)
        return word


@functools.cache
def _word_writer(dtype: DType, sm: int) -> Callable[..., Any]:
    if is_float(dtype):
        return _FloatPairs(dtype, narrow.pair_encoder(dtype, sm))
    if dtype in (dtypes.boolean, dtypes.uint1):
        return _ShiftAndOr(dtype)
    name = f"cvt.pack.sat.{ptx_name(dtype)}.s32"
    if dtype.itemsize == 2:
        return _IntegerPairs(dtype, inline_ptx(f"{name} $0, $1, $2;", "=r,r,r", pure=True))
    return _IntegerPairs(dtype, inline_ptx(f"{name}.b32 $0, $1, $2, $3;", "=r,r,r,r", pure=True))


@dataclass(frozen=True)
class _IntegerField(Component):
    bits: int
    signed: bool

    @device_function
    def __call__(self, word: Any, index: int) -> Any:
        if self.signed:
            return np.int32(word << 32 - self.bits * (index + 1)) >> 32 - self.bits
        return np.int32(word >> self.bits * index & 2**self.bits - 1)


@device_function
def _read_boolean(word: Any, index: int) -> Any:
    return word & 0xFF << 8 * index != 0


@functools.cache
def _word_reader(dtype: DType, sm: int) -> Callable[..., Any]:
    if is_float(dtype):
        return narrow.decoder(dtype, sm)
    return _read_boolean if dtype == dtypes.boolean else _IntegerField(sizeof_bits(dtype), dtype in dtypes.SIGNED)
