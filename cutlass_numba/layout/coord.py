"""Coordinates and shapes: tuples with named items and element-wise arithmetic."""

import operator
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self

import numpy as np

from cutlass_numba.compiler import device_function
from cutlass_numba.errors import ShapeError

Index = Any  # an int, a NumPy array of them, or a run-time integer


@device_function
def ceil_div(a: Index, b: Index) -> Index:
    """The least integer that is at least a / b, for positive b."""
    return (a + (b - 1)) // b


def _item(position: int) -> Any:
    return property(device_function(lambda self: self[position]))


class Coord(tuple[Any, ...]):
    """A point or an extent of any rank, as in `Coord(2, 3, 4)`.

    `+`, `-`, `*`, `//` and `%` work item by item, with a sequence of the same rank or with one number. Everything else
    is a tuple's: it unpacks, hashes and equals the plain tuple of its items.
    """

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *items: Index, **named: Index) -> Self:
        if cls._fields or named:
            if len(items) > len(cls._fields) or set(named) != set(cls._fields[len(items) :]):
                got = f"{len(items)} by position" + "".join(f" and {name}" for name in named)
                raise ShapeError(f"{cls.__name__} takes ({', '.join(cls._fields)}), but was given {got}")
            items += tuple(named[name] for name in cls._fields[len(items) :])
        return super().__new__(cls, items)

    @classmethod
    def _make(cls, items: Iterable[Index]) -> Self:
        return cls(*items)

    def __getnewargs__(self) -> tuple[Index, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self))})"

    @device_function
    def _combine(self, function: Callable[[Index, Index], Index], other: Any) -> Self:
        is_sequence = isinstance(other, (tuple, list)) or (isinstance(other, np.ndarray) and other.ndim > 0)
        others = other if is_sequence else [other for _ in self]
        check_rank(type(self).__name__, len(self), len(others))
        return type(self)(*[function(self[i], others[i]) for i in range(len(self))])

    @device_function
    def __add__(self, other: Any) -> Self:
        return self._combine(operator.add, other)

    @device_function
    def __sub__(self, other: Any) -> Self:
        return self._combine(operator.sub, other)

    @device_function
    def __mul__(self, other: Any) -> Self:
        return self._combine(operator.mul, other)

    @device_function
    def __floordiv__(self, other: Any) -> Self:
        return self._combine(operator.floordiv, other)

    @device_function
    def __mod__(self, other: Any) -> Self:
        return self._combine(operator.mod, other)

    @device_function
    def __neg__(self) -> Self:
        return self * -1

    @device_function
    def __rsub__(self, other: Any) -> Self:
        return -self + other

    @device_function
    def __rfloordiv__(self, other: Any) -> Self:
        return (self * 0 + other) // self

    @device_function
    def __rmod__(self, other: Any) -> Self:
        return (self * 0 + other) % self

    __radd__ = __add__
    __rmul__ = __mul__

    @device_function
    def ceil_div(self, other: Any) -> Self:
        """How many tiles of shape `other` cover this extent, along each axis."""
        return self._combine(ceil_div, other)

    @device_function
    def product(self) -> Index:
        """The number of elements in this extent."""
        total = 1
        for item in self:
            total = total * item
        return total

    @device_function
    def dot(self, other: Any) -> Index:
        return sum(self * other)

    @device_function
    def contains(self, coord: Any) -> Any:
        """Whether `coord` lies within this extent."""
        check_rank(type(self).__name__, len(self), len(coord))
        inside = True
        for axis in range(len(self)):
            inside = inside & (coord[axis] >= 0) & (coord[axis] < self[axis])
        return inside


def check_rank(name: str, rank: int, given: int) -> None:
    if given != rank:
        raise ShapeError(f"{name} has {rank} axes, but was given {given} values; give one for each axis")


class MatrixCoord(Coord):
    """(row, column)."""

    _fields = ("row", "column")
    row, column = _item(0), _item(1)


class PitchLinearCoord(Coord):
    """(contiguous, strided)."""

    _fields = ("contiguous", "strided")
    contiguous, strided = _item(0), _item(1)


class Tensor4DCoord(Coord):
    """(n, h, w, c): image, row, column and channel."""

    _fields = ("n", "h", "w", "c")
    n, h, w, c = _item(0), _item(1), _item(2), _item(3)


class GemmCoord(Coord):
    """(m, n, k), and its projections onto the three matrices."""

    _fields: ClassVar[tuple[str, ...]] = ("m", "n", "k")
    m, n, k = _item(0), _item(1), _item(2)

    @property
    @device_function
    def mk(self) -> MatrixCoord:
        """The part that concerns A."""
        return MatrixCoord(self[0], self[2])

    @property
    @device_function
    def kn(self) -> MatrixCoord:
        """The part that concerns B."""
        return MatrixCoord(self[2], self[1])

    @property
    @device_function
    def mn(self) -> MatrixCoord:
        """The part that concerns C and D."""
        return MatrixCoord(self[0], self[1])


class BatchedGemmCoord(GemmCoord):
    """(m, n, k, batch)."""

    _fields = ("m", "n", "k", "batch")
    batch = _item(3)

    @property
    @device_function
    def mnk(self) -> GemmCoord:
        return GemmCoord(self[0], self[1], self[2])


# C++ needs other types for what is known at compile time. Here a shape is a coordinate whose items are constants.
MatrixShape = MatrixCoord
PitchLinearShape = PitchLinearCoord
GemmShape = GemmCoord
