"""The arrays that an epilogue reads and writes, seen from the result: (*batch, row, column)."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.memory import global_load, global_store
from cutlass_numba.compiler import Component, Pointer, device_function, is_constant, unroll
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.numeric import pack, unpack


class Patch(NamedTuple):
    """The elements that one thread visits at once: a run of `width` columns at each pair of steps.

    The steps count from (row, column), and are compile-time constants. A run lies wholly inside the result or
    wholly outside, and `rows_left` and `columns_left` say which.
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
class GlobalTensor(Component):
    """An array with a stride, in elements, for each axis of the result.

    A stride that is the constant 0 broadcasts. A column stride that is the constant 1 promises that every run is
    aligned for one access. `repeats` has a `FastDivmod` for each axis along which elements repeat, else None.
    """

    data: Pointer
    strides: tuple
    repeats: tuple | None = None

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    def has_stride(self, axis: int, stride: int) -> bool:
        return is_constant(self.strides[axis]) and self.strides[axis] == stride

    def elements_per_access(self, width: int) -> int:
        return width if self.has_stride(-1, 1) else 1

    def access_bytes(self, width: int) -> int:
        return self.elements_per_access(width) * sizeof_bits(self.dtype) // 8

    def places(self, patch_rows: tuple, patch_columns: tuple, width: int) -> tuple[tuple, tuple, range]:
        """The row steps, the column steps, and the starts within a run, of the distinct accesses in a patch."""
        if self.has_stride(-1, 0):
            patch_columns, width = (0,), 1
        rows = (0,) if self.has_stride(-2, 0) else patch_rows
        return rows, patch_columns, range(0, width, self.elements_per_access(width))

    @device_function
    def at(self, coord: tuple) -> Pointer:
        offset = 0
        for axis, index in enumerate(coord):
            if self.repeats is not None and self.repeats[axis] is not None:
                index = self.repeats[axis].quotient(index)
            if not self.has_stride(axis, 0):
                offset = offset + np.int64(index) * self.strides[axis]
        return self.data + offset

    @device_function
    def near(self, origin: Pointer, patch: Patch, down: int, across: int) -> Pointer:
        """The address that far into the patch, whose own is `origin`."""
        if self.repeats is not None:
            return self.at((*patch.batch, patch.row + down, patch.column + across))
        return origin + down * self.strides[-2] + across * self.strides[-1]

    @device_function
    def fetch(self, patch: Patch, wanted: Any = True) -> Any:
        """Loads the patch, each distinct element once, and leaves it packed. What is not `wanted` reads as 0."""
        rows, columns, starts = self.places(patch.row_steps, patch.column_steps, patch.width)
        origin, size_bytes = self.at((*patch.batch, patch.row, patch.column)), self.access_bytes(patch.width)
        fetched = []
        for down in rows:
            in_rows = wanted if self.has_stride(-2, 0) else wanted & (down < patch.rows_left)
            for across in columns:
                inside = in_rows if self.has_stride(-1, 0) else in_rows & (across < patch.columns_left)
                places = [self.near(origin, patch, down, across + start) for start in starts]
                fetched.append([global_load(place, size_bytes, inside) for place in places])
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
        origin = self.at((*patch.batch, patch.row, patch.column))
        inside = (down < patch.rows_left) & (across < patch.columns_left)
        for start in unroll(0, patch.width, count):
            words = pack(values[start : start + count], self.dtype)
            global_store(self.near(origin, patch, down, across + start), words, self.access_bytes(count), inside)
