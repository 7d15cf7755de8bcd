"""A slab: 16 rows of a warp's tile by up to 128 bytes, in shared memory as TMA takes it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_numba.arch.matrix import stmatrix
from cutlass_numba.arch.memory import shared_store
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.compiler import Component, Pointer, device_function, unroll
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.layout.swizzle import BANK_ROW_BYTES, SwizzledTile
from cutlass_numba.warp.tiles.layout import AccumulatorLayout

SLAB_ROWS = 16
SLAB_BYTES = SLAB_ROWS * BANK_ROW_BYTES  # at the most
RUN = 2  # a lane of wgmma holds pairs of columns


@dataclass(frozen=True)
class Slab(Component):
    """For accumulators of `layout` that are stored as `dtype`. If it is `transposed`, its columns are contiguous."""

    layout: AccumulatorLayout
    dtype: DType
    transposed: bool = False
    most_columns: int = BANK_ROW_BYTES

    @cached_property
    def width(self) -> int:
        columns = self.layout.shape[1]
        return min(columns & -columns, 8 * BANK_ROW_BYTES // sizeof_bits(self.dtype), self.most_columns)

    @cached_property
    def tile(self) -> SwizzledTile:
        shape = (SLAB_ROWS, self.width) if self.transposed else (self.width, SLAB_ROWS)
        return SwizzledTile(shape, sizeof_bits(self.dtype))

    @cached_property
    def corners(self) -> tuple[tuple[int, int], ...]:
        """The (row, column) at which each of the warp's slabs starts."""
        rows, columns = range(0, self.layout.shape[0], SLAB_ROWS), range(0, self.layout.shape[1], self.width)
        return tuple((self.layout.row_of(row), column) for row in rows for column in columns)

    @cached_property
    def runs(self) -> tuple[tuple[int, int], ...]:
        """The (row, column) step to each of a lane's pairs in a slab, in the order that `write` takes them."""
        rows = [row for row in self.layout.rows if row < SLAB_ROWS]
        return tuple((row, column) for column in self.layout.columns[::RUN] if column < self.width for row in rows)

    @device_function
    def write(self, buffer: Pointer, words: Any) -> None:
        """`words` has the packed pair of each of `runs`."""
        if self.dtype.itemsize == 2:
            self.write_matrices(buffer, [pair[0] for pair in words])
            return
        (row, column), size_bytes = self.layout.lane_origin(), self.dtype.itemsize
        if not self.transposed:
            origin = self.tile.offset_bytes(column, row)
            for (down, across), pair in zip(self.runs, words, strict=True):
                shared_store(buffer.offset_bytes(self.tile.step(origin, across, down)), pair, RUN * size_bytes)
            return
        origin = self.tile.offset_bytes(row, column)
        for (down, across), pair in zip(self.runs, words, strict=True):
            for e in unroll(RUN):
                element = pair[e * size_bytes // 4 :] if size_bytes >= 4 else [pair[0] >> 8 * e]
                shared_store(buffer.offset_bytes(self.tile.step(origin, down, across + e)), element, size_bytes)

    @device_function
    def write_matrices(self, buffer: Pointer, words: Any) -> None:
        """Each `stmatrix` takes up to four squares of 8 x 8: the upper and the lower of two groups of columns."""
        lane, count = lane_index(), min(4, len(words))
        group = lane // SLAB_ROWS * 8 if count == 4 else 0
        if self.transposed:
            origin = self.tile.offset_bytes(lane & 8, group + lane % 8)
        else:
            origin = self.tile.offset_bytes(group, lane % SLAB_ROWS)
        for i in unroll(0, len(words), count):
            across = self.runs[i][1]
            offset = self.tile.step(origin, 0, across) if self.transposed else self.tile.step(origin, across, 0)
            stmatrix(buffer.offset_bytes(offset), words[i : i + count], self.transposed)
