"""A fused function on an operand's elements, between their load and shared memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba.compiler import Component, DeviceInt, Fragment, device_function, unroll
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.numeric import convert, pack, unpack
from cutlass_numba.transform.tensor import GlobalTensor, Patch


@dataclass(frozen=True)
class Prologue(Component):
    """Makes each element `program(*inputs)[0]`, rounded to `rounded` and then conjugated if `conjugates`.

    An input is None for the element itself, a number, or a `GlobalTensor` indexed by (*batch, strided, contiguous).
    """

    program: Any
    inputs: tuple
    rounded: DType
    conjugates: bool = False

    @property
    def shuffles(self) -> bool:
        """Whether `pair` does."""
        return False

    @device_function
    def fetch(self, patch: Patch) -> tuple:
        return tuple([x.fetch(patch) if isinstance(x, GlobalTensor) else None for x in self.inputs])

    @device_function
    def evaluate(self, columns: Any, count: int, dtype: DType) -> Fragment:
        """The words of `count` elements of `dtype`, given that many values of each input."""
        values = [self.program(*[column[e] for column in columns])[0] for e in unroll(count)]
        if self.rounded != dtype or self.conjugates:
            values = [convert(value, self.rounded) for value in values]
        return pack([value.conjugate() for value in values] if self.conjugates else values, dtype)

    @device_function
    def for_whole_warps(self, dtype: DType) -> "Prologue":
        """The one whose `pair` every lane of a warp will call together, to make elements of `dtype`."""
        return self

    @device_function
    def pair(self, stored: DeviceInt, columns: Any, types: tuple[DType, DType]) -> DeviceInt:
        """The word of two 16-bit elements, from their `stored` bits and two values of each of the other inputs."""
        elements = unpack([stored], types[0], 2)
        return self.evaluate([elements if x[0] is None else x for x in columns], 2, types[1])[0]

    @device_function
    def apply(self, words: Fragment, types: tuple, fetched: tuple, patch: Patch, i: int, j: int) -> Fragment:
        """Run (i, j), from and to the two `types`. Outside the operand it is zero, whatever the function gives."""
        elements = unpack(words, types[0], patch.width)
        columns = [
            x.values(loads, patch, i, j)
            if isinstance(x, GlobalTensor)
            else elements
            if x is None
            else [x] * patch.width
            for x, loads in zip(self.inputs, fetched, strict=True)
        ]
        result = self.evaluate(columns, patch.width, types[1])
        inside = patch.columns_left - patch.column_steps[j]
        if (inside < patch.width) | (patch.row_steps[i] >= patch.rows_left):
            bits = min(inside, patch.width) * sizeof_bits(types[1]) * (patch.row_steps[i] < patch.rows_left)
            for word in unroll(len(result)):
                result[word] &= ~(np.uint32(0xFFFFFFFF) << np.uint32(max(0, bits - 32 * word)))
        return result


@dataclass(frozen=True)
class Untransformed(Component):
    """A tile on its way: the words of each run, and what `prologue` has fetched for them."""

    words: Fragment
    prologue: Prologue
    fetched: tuple
    patch: Patch
