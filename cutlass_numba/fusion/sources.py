"""Where the scalars that a fused program takes come from."""

from typing import Any, NamedTuple

from cutlass_numba.dtypes import DType
from cutlass_numba.runtime import Array


class Element(NamedTuple):
    """The traced array itself: `part` is "all" of its columns, the "even" or "odd", or the "first" or "second" half."""

    part: str


class Number(NamedTuple):
    """A number that is passed by value at each launch."""

    value: Any
    dtype: DType


class Captured(NamedTuple):
    """An array, with a stride and a repeat count for each axis of the trace's shape.

    The element at `index` lies `offset + sum(i // repeat * stride)` elements past `array.pointer`.
    """

    array: Array
    offset: int
    strides: tuple[int, ...]
    repeats: tuple[int, ...]

    @property
    def is_as_stored(self) -> bool:
        """Whether the trace steps through the array by its own strides, from its first element."""
        return (self.offset, self.strides) == (0, self.array.strides) and max(self.repeats, default=1) == 1


class Reduced(NamedTuple):
    """The result of the trace's reduction that has this `number`."""

    number: int
