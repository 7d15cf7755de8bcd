"""References to elements that are narrower than a byte."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import Component, Pointer, device_function, inline_ptx, pointer_to
from cutlass_numba.dtypes import as_dtype, sizeof_bits
from cutlass_numba.errors import DTypeError, ShapeError
from cutlass_numba.layout.base import widen
from cutlass_numba.layout.coord import Index

# Clears some bits of a word and then sets some. Both are atomic, so threads may write neighbours at the same time.
_REPLACE_BITS = {
    space: inline_ptx(f"red.{space}.and.b32 [$0], $1; red.{space}.or.b32 [$0], $2;", f"{address},r,r")
    for space, address in (("global", "l"), ("shared", "r"))
}


def in_memory_order(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A one-dimensional view of `array`, whose index is an offset."""
    if array.ndim != 1 and not (array.flags.c_contiguous or array.flags.f_contiguous):
        raise ShapeError(
            f"an array of shape {array.shape} and strides {array.strides} has gaps, so offsets do not index it; "
            "pass the whole buffer and put the strides in the layout"
        )
    return array if array.ndim == 1 else np.asarray(array).ravel(order="A")


@dataclass(frozen=True, eq=False)
class SubbyteReference(Component):
    """Element `offset` of the packed int4, uint4 or uint1 in `data`, lowest bits first.

    `data` is a Pointer, a kernel's array or a NumPy array, of any type: only its bytes count. In a kernel, `set`
    updates the aligned 32-bit word around the element, so the storage must be whole words.
    """

    data: Any
    dtype: Any
    offset: Index = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.dtype not in dtypes.SUB_BYTE:
            raise DTypeError(f"a SubbyteReference is to int4, uint4 or uint1, not {self.dtype}; index it directly")
        if isinstance(self.data, np.ndarray):
            if self.data.dtype in dtypes.SUB_BYTE:
                raise DTypeError(f"an array of {self.data.dtype} has a byte for each element; pass packed bytes")
            object.__setattr__(self, "data", in_memory_order(self.data).view(np.uint8))

    @property
    def element_bits(self) -> int:
        return sizeof_bits(self.dtype)

    @device_function
    def _bytes(self) -> Any:
        if isinstance(self.data, np.ndarray):
            return self.data
        return (self.data if isinstance(self.data, Pointer) else pointer_to(self.data)).cast(np.uint8)

    @device_function
    def _place(self) -> tuple[Index, Index]:
        """The element's byte, and its lowest bit in that."""
        bit = widen(self.offset) * self.element_bits
        return bit >> 3, np.int32(bit & 7)

    @device_function
    def __add__(self, elements: Index) -> "SubbyteReference":
        return SubbyteReference(self.data, self.dtype, widen(self.offset) + elements)

    @device_function
    def __sub__(self, elements: Index) -> "SubbyteReference":
        return SubbyteReference(self.data, self.dtype, widen(self.offset) - elements)

    @device_function
    def get(self) -> Any:
        """The element, as an int32."""
        (byte, shift), bits = self._place(), self.element_bits
        value = np.int32(self._bytes()[byte]) >> shift & (2**bits - 1)
        sign = 2 ** (bits - 1) if self.dtype in dtypes.SIGNED else 0
        return (value ^ sign) - sign

    @device_function
    def set(self, value: Any) -> None:
        """Stores the low bits of `value`, and leaves the other elements of its byte as they are."""
        storage, (byte, shift), mask = self._bytes(), self._place(), 2**self.element_bits - 1
        if isinstance(storage, np.ndarray):
            byte, shift, value = np.broadcast_arrays(byte, shift, np.int32(value))
            np.bitwise_and.at(storage, byte, (~(mask << shift)).astype(np.uint8))
            np.bitwise_or.at(storage, byte, ((value & mask) << shift).astype(np.uint8))
        else:
            pointer = storage + byte
            skew = np.int32(pointer.address & 3)
            shift = shift + 8 * skew
            _REPLACE_BITS[pointer.space](pointer - skew, ~(mask << shift), (np.int32(value) & mask) << shift)
