"""A warp's results: its registers, and the row and column of each."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.compiler import Component, Fragment, device_function
from cutlass_numba.dtypes import DType
from cutlass_numba.numeric import unpack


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
