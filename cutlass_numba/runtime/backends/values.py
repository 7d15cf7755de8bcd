"""The values of a kernel's parameters: fixed when a launch is prepared, or filled in by each call."""

import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import ArrayParameter, Parameter, leaves
from cutlass_numba.dtypes import DType
from cutlass_numba.errors import ConfigError, DTypeError, ShapeError
from cutlass_numba.runtime.arrays.array import ACCESS_ALIGNMENT

STRUCT_CODES = {dtype: dtype.char for dtype in dtypes.BY_NAME.values() if dtype.char in "?bBhHiIlLqQfd"}


@dataclass(frozen=True, slots=True)
class Slot:
    """A value that each call gives: `values[index] + offset`."""

    index: int
    offset: int = 0


def resolve(value: Any, values: Sequence[Any]) -> Any:
    """`value`, or what this call gave for it."""
    if type(value) is not Slot:
        return value
    return values[value.index] + value.offset if value.offset else values[value.index]


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, giving a sequence for any number of positions."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


@dataclass(frozen=True)
class TensorMap:
    """What a TMA descriptor says. Axes come innermost first, and `strides_bytes` omits that axis, which is dense."""

    dtype: DType
    address: Slot
    shape: tuple[int, ...]
    strides_bytes: tuple[int, ...]
    box: tuple[int, ...]
    swizzle_bytes: int = 0
    rounds_to_tf32: bool = False  # float32, as it is loaded

    def checked(self) -> "TensorMap":
        """Itself. Raises unless TMA can follow it."""
        if self.dtype in dtypes.SUB_BYTE or self.dtype.itemsize > 8:
            raise DTypeError(f"TMA moves elements of 1 to 8 bytes, not {self.dtype}; describe them as bytes or words")
        for holds, rule in self._rules():
            if not holds:
                raise ShapeError(f"TMA needs {rule}, but got {self}; repack the array or choose another box")
        return self

    def _rules(self) -> Iterator[tuple[bool, str]]:
        """The driver's rules, which it would report only as an invalid value."""
        rank = len(self.shape)
        yield 1 <= rank <= 5, "1 to 5 axes"
        yield len(self.box) == len(self.strides_bytes) + 1 == rank, "a box side for each axis, and one stride fewer"
        yield all(1 <= extent <= 2**32 for extent in self.shape), "extents from 1 to 2^32"
        aligned = all(0 <= stride < 2**40 and stride % ACCESS_ALIGNMENT == 0 for stride in self.strides_bytes)
        yield aligned, "strides that are multiples of 16 bytes, from 0 to 2^40"
        yield all(1 <= side <= 256 for side in self.box), "box sides from 1 to 256"
        row_bytes = self.box[0] * self.dtype.itemsize
        yield row_bytes % ACCESS_ALIGNMENT == 0, "a box whose innermost side is a multiple of 16 bytes"
        yield self.swizzle_bytes in (0, 32, 64, 128), "a swizzle of 0, 32, 64 or 128 bytes"
        yield row_bytes <= (self.swizzle_bytes or row_bytes), "a box whose innermost side fits in the swizzle"

    def address_for(self, values: Sequence[Any]) -> int:
        address = resolve(self.address, values)
        if address % ACCESS_ALIGNMENT:
            raise ShapeError(f"TMA needs an array that starts at a multiple of 16 bytes, not {address:#x}; pass a copy")
        return address


class ArrayValue(NamedTuple):
    """The value of an `ArrayParameter`. Any of its numbers may be a `Slot`, provided that `size` is then given."""

    address: Any
    shape: Sequence[Any]
    strides_bytes: Sequence[Any]
    size: Any = None


@dataclass(slots=True)
class Scalar:
    """One number among the kernel's PTX parameters. `encode(resolve(value, values))` gives its bytes."""

    dtype: DType
    value: Any
    encode: Callable[[Any], bytes]


def _encoder(dtype: DType) -> Callable[[Any], bytes]:
    pack = struct.Struct(dtype.char).pack if dtype in STRUCT_CODES else None

    def encode(value: Any) -> bytes:
        if pack is not None:
            try:
                return pack(value)
            except (struct.error, OverflowError):
                pass
        if dtypes.is_float(dtype):
            with np.errstate(over="ignore"):
                return np.array(float(value)).astype(dtype).tobytes()
        limits = np.iinfo(dtype)
        if not (limits.min <= value <= limits.max and value == int(value)):
            raise ConfigError(f"{value!r} does not fit a kernel parameter of type {dtype}; use a wider type")
        return np.array(int(value), dtype).tobytes()

    return encode


_ENCODERS = {dtype: _encoder(dtype) for dtype in dtypes.BY_NAME.values() if dtype not in dtypes.REAL_PART}


def _complex_parts(dtype: DType, value: Any) -> list[Scalar]:
    encode = _ENCODERS[dtypes.REAL_PART[dtype]]
    return [Scalar(dtype, value, lambda z: encode(z.real)), Scalar(dtype, value, lambda z: encode(z.imag))]


def flatten(arguments: tuple[Any, ...]) -> list[Scalar | TensorMap]:
    """One entry for each of the kernel's parameters in PTX."""
    flat: list[Scalar | TensorMap] = []
    for position, leaf in enumerate(leaves(arguments)):
        value = leaf.value
        if value is None:
            raise ConfigError(f"kernel parameter {position}, {leaf}, has no value; give it a number or a Slot")
        if type(leaf) is Parameter and (encode := _ENCODERS.get(leaf.dtype)):
            flat.append(Scalar(leaf.dtype, value, encode))
        elif isinstance(leaf, Parameter):
            flat += _complex_parts(leaf.dtype, value)
        elif isinstance(leaf, ArrayParameter):
            size = math.prod(value.shape) if value.size is None else value.size
            for word in 0, 0, size, leaf.dtype.itemsize, value.address, *value.shape, *value.strides_bytes:
                flat.append(Scalar(dtypes.int64, word, _ENCODERS[dtypes.int64]))
        else:
            flat.append(value)
    return flat
