"""What all layouts share, and the one formula behind every layout that is not swizzled."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from cutlass_numba.compiler import Component, device_function, in_kernel, unroll
from cutlass_numba.errors import ConfigError, ShapeError
from cutlass_numba.layout.coord import Coord, Index, MatrixCoord, ceil_div, check_rank

_HOST_VALUES = (int, float, complex, str, type(None), np.generic, np.ndarray, tuple, list)


@device_function
def widen(index: Index) -> Index:
    """`index` in 64 bits, so that no product with it wraps. In plain Python an int needs no help."""
    return index if isinstance(index, int) and not in_kernel() else np.int64(index)


def _is_bad_integer(value: Any, least: float) -> bool:
    """Run-time values cannot be inspected, and so are never bad."""
    return bool(value < least) if isinstance(value, int | np.integer) else isinstance(value, _HOST_VALUES)


def check_positive(layout: "Layout", **parameters: Any) -> None:
    for name, value in parameters.items():
        if _is_bad_integer(value, 1):
            raise ConfigError(f"{type(layout).__name__} needs a positive integer for {name}, but got {value!r}")


def _check_constant_extent(name: str, item: Any) -> None:
    if not isinstance(item, np.ndarray) and _is_bad_integer(item, 0):
        raise ShapeError(f"{name} needs an extent of integers that are 0 or more, but got {item!r} in it")


@dataclass(frozen=True)
class Layout(Component):
    """A mapping from coordinates to offsets in elements.

    `stride` is a tuple, as in CUTLASS; where it has one item, that item alone is accepted too. Its items may be
    run-time values. Offsets are 64-bit whatever the type of the coordinates.
    """

    stride: Any

    coord_type: ClassVar[type[Coord]] = MatrixCoord
    rank: ClassVar[int] = 2
    stride_rank: ClassVar[int] = 1

    def __post_init__(self) -> None:
        items = self.stride if isinstance(self.stride, tuple | list) else (self.stride,)
        if len(items) != self.stride_rank or any(_is_bad_integer(item, -np.inf) for item in items):
            raise ShapeError(
                f"{type(self).__name__} needs {self.stride_rank} integer stride(s), but got {self.stride!r}; "
                "`packed(extent)` works them out"
            )
        object.__setattr__(self, "stride", tuple(int(x) if isinstance(x, np.integer) else x for x in items))

    def __call__(self, coord: Any) -> Index:
        """The offset of the element at `coord`."""
        raise NotImplementedError

    def inverse(self, offset: Index) -> Any:
        """The coordinate of the element at `offset`. The strides must be those of `packed`, or padded ones."""
        raise NotImplementedError

    def capacity(self, extent: Any) -> Index:
        """How many elements of storage a tensor of this extent needs."""
        raise NotImplementedError

    def _packed_stride(self, extent: Any) -> tuple[Index, ...]:
        raise NotImplementedError

    @device_function
    def _packed_for(self, extent: Any) -> Self:
        return replace(self, stride=self._packed_stride(self._extent(extent)))

    @device_function
    def _widened(self, coord: Any) -> tuple[Index, ...]:
        check_rank(type(self).__name__, self.rank, len(coord))
        return tuple([widen(coord[axis]) for axis in range(self.rank)])

    @device_function
    def _extent(self, extent: Any) -> tuple[Index, ...]:
        for axis in unroll(len(extent)):
            if isinstance(extent[axis], _HOST_VALUES):
                _check_constant_extent(type(self).__name__, extent[axis])
        return self._widened(extent)


@dataclass(frozen=True)
class BlockedLayout(Layout):
    """A strided grid of dense blocks.

    `axes` orders the grid's axes from the fastest to the slowest. Blocks are adjacent along the first, and `stride`
    has the distances along the others. `block` gives (axis, size) for the inside of a block, fastest first; without
    it, a block is one element. Rows interleaved by 2 are `axes = (1, 0)` and `block = ((0, 2),)`:

        0  2  4
        1  3  5
        6  8 10     stride = (6,)
        7  9 11
    """

    @property
    def axes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def block(self) -> tuple[tuple[int, Index], ...]:
        return ()

    @device_function
    def _block_shape(self) -> Coord:
        shape = [1 for _ in range(self.rank)]
        for axis, size in self.block:
            shape[axis] = size
        return Coord(*shape)

    @device_function
    def _grid_steps(self) -> tuple[Index, ...]:
        """The distance between blocks along each of `axes`."""
        return (self._block_shape().product(), *self.stride[: self.rank - 1])

    @device_function
    def __call__(self, coord: Any) -> Index:
        coord, shape, steps = self._widened(coord), self._block_shape(), self._grid_steps()
        offset, step = 0, 1
        for axis, size in self.block:
            offset = offset + coord[axis] % size * step
            step = step * size
        for level, axis in enumerate(self.axes):
            offset = offset + coord[axis] // shape[axis] * steps[level]
        return offset

    @device_function
    def inverse(self, offset: Index) -> Any:
        rest, shape, steps = widen(offset), self._block_shape(), self._grid_steps()
        coord = [0 for _ in range(self.rank)]
        for level in unroll(self.rank - 1, -1, -1):
            axis = self.axes[level]
            coord[axis] = rest // steps[level] * shape[axis]
            rest = rest % steps[level]
        for axis, size in self.block:
            coord[axis] = coord[axis] + rest % size
            rest = rest // size
        return self.coord_type(*coord)

    @device_function
    def capacity(self, extent: Any) -> Index:
        slowest = self.axes[-1]
        return ceil_div(self._extent(extent)[slowest], self._block_shape()[slowest]) * self._grid_steps()[-1]

    @device_function
    def _packed_stride(self, extent: Any) -> tuple[Index, ...]:
        shape = self._block_shape()
        steps = [shape.product()]
        for axis in self.axes[:-1]:
            steps.append(steps[-1] * ceil_div(extent[axis], shape[axis]))
        return (*steps[1:], *self.stride[self.rank - 1 :])
