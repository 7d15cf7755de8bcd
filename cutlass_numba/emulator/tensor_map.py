"""Tensor maps: the descriptors through which TMA sees a tensor."""

import math
import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from cutlass_numba.dtypes import BY_NAME, as_dtype
from cutlass_numba.emulator.geometry import Array
from cutlass_numba.errors import ConfigError

# The driver's 128 bytes are opaque, so these are the emulator's own.
_LAYOUT = struct.Struct("<4s16sBBQ5Q4Q5H16x")
_MAGIC = b"tmap"
TENSOR_MAP_BYTES = _LAYOUT.size


def swizzled(address: Array, swizzle_bytes: int) -> Array:
    """A swizzle XORs the index of a 16-byte unit with the low bits of the index of its 128-byte line."""
    return address ^ (address >> 3 & swizzle_bytes - 16) if swizzle_bytes else address


@dataclass(frozen=True)
class TensorMap:
    """A tiled tensor map, under the rules of `cuTensorMapEncodeTiled`.

    Axes go innermost first, and `strides_bytes` has those of every axis but the first. `swizzle_bytes` is 0, 32, 64 or
    128. Elements outside `shape` load as zeros and are not stored.
    """

    dtype: Any
    address: int
    shape: Sequence[int]
    strides_bytes: Sequence[int]
    box: Sequence[int]
    swizzle_bytes: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        object.__setattr__(self, "address", operator.index(self.address))
        for name in ("shape", "strides_bytes", "box"):
            object.__setattr__(self, name, tuple(map(operator.index, getattr(self, name))))
        rank = len(self.shape)
        row_bytes = self.box[0] * self.dtype.itemsize if self.box else 0
        rules = {
            "1 to 5 axes": 1 <= rank <= 5,
            "a box side for each axis": len(self.box) == rank,
            "a stride for each axis but the first": len(self.strides_bytes) == rank - 1,
            "elements of at most 8 bytes": self.dtype.itemsize <= 8,
            "an address that is a multiple of 16": self.address % 16 == 0 and 0 <= self.address < 2**57,
            "extents from 1 to 2^32": all(1 <= extent <= 2**32 for extent in self.shape),
            "strides that are multiples of 16 below 2^40": all(s % 16 == 0 <= s < 2**40 for s in self.strides_bytes),
            "box sides from 1 to 256": all(1 <= side <= 256 for side in self.box),
            "a box whose rows are a multiple of 16 bytes": row_bytes % 16 == 0,
            "a swizzle of 0, 32, 64 or 128 bytes": self.swizzle_bytes in (0, 32, 64, 128),
            "a box whose rows are no wider than the swizzle": row_bytes <= (self.swizzle_bytes or row_bytes),
        }
        for rule, holds in rules.items():
            if not holds:
                raise ConfigError(f"a tensor map needs {rule}, but this is {self}")

    def __bytes__(self) -> bytes:
        lists = ((self.shape, 5), (self.strides_bytes, 4), (self.box, 5))
        padded = [value for values, length in lists for value in (*values, 0, 0, 0, 0, 0)[:length]]
        name = self.dtype.name.encode()
        return _LAYOUT.pack(_MAGIC, name, len(self.shape), self.swizzle_bytes, self.address, *padded)

    @property
    def box_bytes(self) -> int:
        return math.prod(self.box) * self.dtype.itemsize

    @cached_property
    def _box_offsets(self) -> Array:
        """Where each 16-byte unit of the box goes in shared memory, before the swizzle. Rows are padded to its span."""
        row_bytes = self.box[0] * self.dtype.itemsize
        rows = np.arange(math.prod(self.box[1:])) * (self.swizzle_bytes or row_bytes)
        return (rows[:, None] + np.arange(0, row_bytes, 16)).reshape(-1)

    def units(self, corner: Sequence[int]) -> tuple[Array, Array, Array]:
        """For each 16-byte unit of the box at `corner`: its place in the box, its address, and its bytes in bounds."""
        column = corner[0] * self.dtype.itemsize + np.arange(0, self.box[0] * self.dtype.itemsize, 16)
        address = self.address + column
        valid = np.where(column < 0, 0, np.clip(self.shape[0] * self.dtype.itemsize - column, 0, 16))
        for start, side, extent, stride in zip(
            corner[1:], self.box[1:], self.shape[1:], self.strides_bytes, strict=True
        ):
            index = np.arange(start, start + side)[:, None]
            address = (index * stride + address).reshape(-1)
            valid = (((index >= 0) & (index < extent)) * valid).reshape(-1)
        return self._box_offsets, address, valid


@lru_cache(maxsize=256)
def decode(data: bytes) -> TensorMap | None:
    """The tensor map that `bytes()` made `data` from, if one did."""
    magic, name, rank, swizzle_bytes, address, *values = _LAYOUT.unpack(data)
    if magic != _MAGIC:
        return None
    dtype = BY_NAME[name.rstrip(b"\0").decode()]
    return TensorMap(dtype, address, values[:rank], values[5 : 4 + rank], values[9 : 9 + rank], swizzle_bytes)
