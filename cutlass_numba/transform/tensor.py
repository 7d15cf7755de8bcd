"""The arrays that a fused function reads and writes, seen from the matrix that it works on: (*batch, row, column)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, global_load, global_store
from cutlass_numba.compiler import Component, DeviceInt, Fragment, Pointer, device_function, is_constant, select, unroll
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.numeric import pack, unpack


class Patch(NamedTuple):
    """The elements that one thread visits at once: a run of `width` columns at each pair of steps.

    The steps count from (row, column), and are compile-time constants. `rows_left` and `columns_left` say how much
    of the matrix lies beyond that corner.
    """

    batch: tuple
    row: Any
    column: Any
    rows_left: Any
    columns_left: Any
    row_steps: tuple[int, ...]
    column_steps: tuple[int, ...]
    width: int


@dataclass(frozen=True)
class Listed(Component):
    """Index i stands for `indices[i]`. One past the `last`, which a guard is about to drop, is not looked up."""

    indices: Pointer
    last: DeviceInt

    @device_function
    def __call__(self, index: DeviceInt) -> DeviceInt:
        return self.indices[min(index, self.last)]


@dataclass(frozen=True)
class Selected(Listed):
    """For `indices` that the host has not seen, of an array's `rows`. A negative one counts from the end."""

    stride: DeviceInt
    rows: DeviceInt

    @device_function
    def row(self, index: DeviceInt) -> DeviceInt:
        """The one that `index` stands for, or -1 if the array has no such row."""
        given = np.int64(self.indices[min(index, self.last) * self.stride])
        row = select(given < 0, given + self.rows, given)
        return select((row >= 0) & (row < self.rows), np.int32(row), -1)

    @device_function
    def __call__(self, index: DeviceInt) -> DeviceInt:
        return max(self.row(index), 0)


@dataclass(frozen=True)
class Alternating(Component):
    """Indices stand for those of an axis's two halves in turn."""

    half: DeviceInt

    @device_function
    def __call__(self, index: DeviceInt) -> DeviceInt:
        return index // 2 + index % 2 * self.half


@dataclass(frozen=True)
class GlobalTensor(Component):
    """An array with a stride, in elements, for each axis of the matrix. One that is the constant 0 broadcasts.

    `groups` has, for each axis whose elements come in groups, a `FastDivmod` by their size and the stride within one;
    the axis's own stride is then that between groups. A repeat is a group with a stride of 0. Any further items,
    such as a `Listed`, change the index first.

    Along the columns, a step that is the constant 1 promises that every run is aligned for one access and lies wholly
    inside the matrix or outside, and with `is_uniform` all the elements of a run are the same one.
    """

    data: Pointer
    strides: tuple
    groups: tuple | None = None
    is_uniform: bool = False

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def has_stride(self, axis: int, stride: int) -> bool:
        """Whether neighbours along `axis` are known to be that far apart."""
        group = self.groups[axis] if self.groups else None
        step = self.strides[axis] if group is None else group[1]
        return is_constant(step) and step == stride and (group is None or stride != 0)

    def elements_per_access(self, width: int) -> int:
        return min(width, 8 * MAX_ACCESS_BYTES // sizeof_bits(self.dtype)) if self.has_stride(-1, 1) else 1

    def access_bytes(self, width: int) -> int:
        return -(-self.elements_per_access(width) * sizeof_bits(self.dtype) // 8)

    def places(self, patch_rows: tuple, patch_columns: tuple, width: int) -> tuple[tuple, tuple, range]:
        """The row steps, the column steps, and the starts within a run, of the distinct accesses in a patch."""
        if self.has_stride(-1, 0):
            patch_columns, width = (0,), 1
        rows = (0,) if self.has_stride(-2, 0) else patch_rows
        return rows, patch_columns, range(0, width, width if self.is_uniform else self.elements_per_access(width))

    @device_function
    def offset(self, coord: tuple) -> Any:
        offset = 0
        for axis, index in enumerate(coord):
            if self.groups is not None and self.groups[axis] is not None:
                for remap in self.groups[axis][2:]:
                    index = remap(index)
                index, inside = self.groups[axis][0](index)
                offset = offset + np.int64(inside) * self.groups[axis][1]
            offset = offset + np.int64(index) * self.strides[axis]
        return offset

    @device_function
    def guarded(self, guard: Any, corner: tuple, down: int = 0, across: int = 0) -> Any:
        """`guard`, but false where the element that far from `corner` is in a `Selected` row that does not exist."""
        for axis, step in (-2, down), (-1, across):
            if self.groups is not None and self.groups[axis] is not None:
                index = corner[axis] + step
                for remap in self.groups[axis][2:]:
                    if isinstance(remap, Selected):
                        guard = guard & (remap.row(index) >= 0)
                    index = remap(index)
        return guard

    @device_function
    def at(self, coord: tuple) -> Pointer:
        return self.data + self.offset(coord)

    @device_function
    def near(self, corner: tuple, down: int, across: int) -> Pointer:
        """The address that far from the coordinates `corner`."""
        if self.groups is not None or sizeof_bits(self.dtype) < 8:
            return self.at((*corner[:-2], corner[-2] + down, corner[-1] + across))
        return self.at(corner) + down * self.strides[-2] + across * self.strides[-1]

    @device_function
    def load(self, corner: tuple, down: int, across: int, count: int, guard: Any) -> Fragment:
        """The words that hold `count` elements from there on, lowest first, or zeros where `guard` is false."""
        bits, guard = sizeof_bits(self.dtype), self.guarded(guard, corner, down, across)
        words = global_load(self.near(corner, down, across), -(-count * bits // 8), guard)
        if count * bits < 8:
            place = np.int32(self.offset((*corner[:-2], corner[-2] + down, corner[-1] + across))) % (8 // bits)
            words[0] = words[0] >> np.uint32(place * bits)
        return words

    @device_function
    def fetch(self, patch: Patch, wanted: Any = True) -> Any:
        """Loads the patch, each distinct element once, and leaves it packed. What is not `wanted` reads as 0.

        So does all of a patch outside the matrix, broadcast or not: a single row may be another thread's output.
        """
        rows, columns, starts = self.places(patch.row_steps, patch.column_steps, patch.width)
        corner, count, fetched = (*patch.batch, patch.row, patch.column), self.elements_per_access(patch.width), []
        for down in rows:
            in_rows = wanted & (down < patch.rows_left)
            for across in columns:
                guards = [across + start < patch.columns_left for start in starts]
                fetched.append(
                    [self.load(corner, down, across + s, count, in_rows & guards[i]) for i, s in enumerate(starts)]
                )
        return fetched

    @device_function
    def arranged(self, fetched: Any) -> Any:
        """What `fetch` gave, as `values` takes it. It may wait for the loads, and needs the whole warp."""
        return fetched

    def run_index(self, i: int, j: int, columns: int) -> int:
        """Where `fetch` leaves run (i, j) of a patch of that many column steps."""
        i = 0 if self.has_stride(-2, 0) else i
        return i if self.has_stride(-1, 0) else i * columns + j

    @device_function
    def values(self, fetched: Any, patch: Patch, i: int, j: int) -> Any:
        """The `width` numbers of run (i, j), out of what `fetch` gave."""
        accesses, count = fetched[self.run_index(i, j, len(patch.column_steps))], self.elements_per_access(patch.width)
        values = [value for words in accesses for value in unpack(words, self.dtype, count)]
        return values * (patch.width // len(values))

    @device_function
    def store(self, patch: Patch, i: int, j: int, values: Any) -> None:
        """Converts and writes run (i, j)."""
        down, across, count = patch.row_steps[i], patch.column_steps[j], self.elements_per_access(patch.width)
        corner = (*patch.batch, patch.row, patch.column)
        for start in unroll(0, patch.width, count):
            inside = (down < patch.rows_left) & (across + start < patch.columns_left)
            inside = self.guarded(inside, corner, down, across + start)
            words = pack(values[start : start + count], self.dtype)
            global_store(self.near(corner, down, across + start), words, self.access_bytes(count), inside)
