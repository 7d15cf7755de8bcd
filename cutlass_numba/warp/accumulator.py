"""A warp's results: its registers, and the row and column of each."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.warp import lane_index, shuffle_xor
from cutlass_numba.compiler import Component, Fragment, device_function, unroll
from cutlass_numba.dtypes import DType
from cutlass_numba.numeric import convert, pack, unpack, widened


@dataclass(frozen=True)
class AccumulatorLayout(Component):
    """Where the elements of a warp's tile are held.

    Element i of a lane lies at `lanes.c_coord(lane, 0) + steps[i]`. The lanes' origins all fall within the first
    `period`, and so any block of whole periods is held in the same registers by every lane. The warp's `shape[0]`
    rows come in bands of `band[0]`, which start `band[1]` apart.
    """

    dtype: DType
    register_dtype: DType
    shape: tuple[int, int]
    period: tuple[int, int]
    band: tuple[int, int]
    lanes: Any
    steps: tuple[tuple[int, int], ...]

    @property
    def is_packed(self) -> bool:
        """Whether a register holds two float16."""
        return self.dtype == dtypes.float16 and self.register_dtype == dtypes.uint32

    @property
    def registers(self) -> int:
        return len(self.steps) // 2 if self.is_packed else len(self.steps)

    @property
    def words(self) -> int:
        """How many 32-bit registers a thread needs."""
        return self.registers * max(1, self.register_dtype.itemsize // 4)

    @cached_property
    def rows(self) -> tuple[int, ...]:
        """The steps to the rows of which a lane holds something."""
        return tuple(sorted({row for row, _ in self.steps}))

    @cached_property
    def row_sharers(self) -> tuple[int, ...]:
        """The bits of a lane's number that do not change its rows."""
        return tuple(bit for bit in (1, 2, 4, 8, 16) if self.lanes.c_coord(bit, 0)[0] == self.lanes.c_coord(0, 0)[0])

    @device_function
    def zeros(self) -> Fragment:
        return Fragment(self.register_dtype, self.registers)

    @device_function
    def lane_origin(self) -> tuple[Any, Any]:
        """The (row, column) of this lane's first element, within the warp's tile."""
        return self.lanes.c_coord(lane_index(), 0)

    @device_function
    def row_of(self, own_row: Any) -> Any:
        """How far below the warp's first row lies the `own_row`-th of those that it holds."""
        if self.band[0] == self.shape[0]:
            return own_row
        return own_row // self.band[0] * self.band[1] + own_row % self.band[0]


@dataclass(frozen=True)
class Accumulator(Component):
    """One thread's share of a threadblock's product. `origin` is its warp's (row, column) in the threadblock's tile.

    for i in unroll(len(accumulator)):
        row, column = accumulator.coord(i)
        d[first_row + row, first_column + column] = accumulator[i]
    """

    layout: AccumulatorLayout
    registers: Fragment
    origin: tuple

    def __len__(self) -> int:
        return len(self.layout.steps)

    @device_function
    def __getitem__(self, i: int) -> Any:
        if self.layout.is_packed:
            return unpack(self.registers[i // 2 : i // 2 + 1], self.layout.dtype, 2)[i % 2]
        return self.registers[i]

    @device_function
    def coord(self, i: int) -> tuple[Any, Any]:
        """The (row, column) of element `i` in the threadblock's tile."""
        lane, step = self.layout.lane_origin(), self.layout.steps[i]
        return self.origin[0] + lane[0] + step[0], self.origin[1] + lane[1] + step[1]

    @device_function
    def __setitem__(self, i: int, value: Any) -> None:
        if self.layout.is_packed:
            pair = [value if e == i % 2 else self[i - i % 2 + e] for e in unroll(2)]
            self.registers[i // 2] = pack(pair, self.layout.dtype)[0]
        else:
            self.registers[i] = value

    def own_row(self, i: int) -> int:
        """Which of this lane's rows element `i` is in, as `reduce_rows` numbers them."""
        return self.layout.rows.index(self.layout.steps[i][0])

    @device_function
    def reduce_rows(self, combine: Any) -> Fragment:
        """For each of this lane's rows, `combine(x, y)` over all of that row that the warp holds."""
        totals: dict[int, Any] = {}
        for i in unroll(len(self)):
            row = self.own_row(i)
            totals[row] = combine(totals[row], self[i]) if row in totals else self[i]
        result = Fragment.of(widened(self.layout.dtype), [totals[row] for row in unroll(len(totals))])
        for bit in self.layout.row_sharers:
            for row in unroll(len(result)):
                words = [shuffle_xor(word, bit) for word in pack(result[row : row + 1], result.dtype)]
                result[row] = combine(result[row], unpack(words, result.dtype, 1)[0])
        return result

    @device_function
    def store(self, array: Any, row: Any, column: Any) -> None:
        """Writes the part of the block's tile, which starts at (row, column), that lies inside a kernel's array."""
        for i in unroll(len(self)):
            down, across = self.coord(i)
            if (row + down < array.shape[0]) & (column + across < array.shape[1]):
                array[row + down, column + across] = convert(self[i], array.dtype)
