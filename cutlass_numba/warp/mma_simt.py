"""The warp level of the multiply on ordinary cores: a grid of lanes, each with its own outer product."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_numba.arch.memory import MAX_ACCESS_BYTES
from cutlass_numba.compiler import Component, Fragment, device_function
from cutlass_numba.dtypes import sizeof_bits
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.swizzle import SharedTile
from cutlass_numba.thread.mma import Mma
from cutlass_numba.warp.accumulator import AccumulatorLayout
from cutlass_numba.warp.multiplicand import SimtIterator


@dataclass(frozen=True)
class LaneGrid(Component):
    """32 lanes as `shape`, each starting a block of `runs` elements.

    Lanes zigzag so that neighbours share addresses, which halves the cost of a 16-byte load from shared memory:

        0  2  4  6  8 10 12 14
        1  3  5  7  9 11 13 15
       16 18 20 ...
    """

    shape: tuple[int, int]
    runs: tuple[int, int]

    @device_function
    def c_coord(self, lane: Any, i: int) -> tuple[Any, Any]:
        zigzag, columns = min(2, self.shape[0]), self.shape[1]
        row, column = lane // (zigzag * columns) * zigzag + lane % zigzag, lane // zigzag % columns
        return row * self.runs[0] + i // self.runs[1], column * self.runs[1] + i % self.runs[1]


def thread_shape(warp: tuple[int, int]) -> tuple[int, int]:
    """The squarest tile for each of 32 lanes in a warp's tile of (m, n)."""
    shapes = [(warp[0] // m, warp[1] * m // 32) for m in (4, 8, 2, 16, 1, 32) if not warp[0] % m + warp[1] % (32 // m)]
    if not shapes:
        raise ConfigError(f"a warp tile of {warp[0]} x {warp[1]} does not divide among 32 lanes; use multiples of 8")
    return min(shapes, key=sum)


@dataclass(frozen=True)
class MmaSimt(Component):
    """Multiplies a warp's `shape` (m, n, k), from tiles in which M and N are contiguous; or K, for `dp4a`."""

    shape: tuple[int, int, int]
    thread: Mma
    tile_a: SharedTile
    tile_b: SharedTile

    @property
    def k_step(self) -> int:
        return self.thread.k_step

    @cached_property
    def lanes(self) -> LaneGrid:
        (m, n), longest = self.thread.shape, 8 * MAX_ACCESS_BYTES // sizeof_bits(self.thread.a)
        longest = longest if self.k_step == 1 else 1  # neighbouring lanes then read different banks
        return LaneGrid((self.shape[0] // m, self.shape[1] // n), (min(m & -m, longest), min(n & -n, longest)))

    @cached_property
    def a(self) -> SimtIterator:
        return SimtIterator(self.tile_a, self.k_step > 1, self.shape[0], self.lanes, 0, self.lanes.runs[0])

    @cached_property
    def b(self) -> SimtIterator:
        return SimtIterator(self.tile_b, self.k_step > 1, self.shape[1], self.lanes, 1, self.lanes.runs[1])

    @cached_property
    def layout(self) -> AccumulatorLayout:
        runs, dtype = self.lanes.runs, self.thread.accumulator
        period = runs[0] * self.lanes.shape[0], runs[1] * self.lanes.shape[1]
        rows, columns = (
            [i // runs[axis] * period[axis] + i % runs[axis] for i in range(self.thread.shape[axis])] for axis in (0, 1)
        )
        steps = tuple((row, column) for row in rows for column in columns)
        return AccumulatorLayout(
            dtype, self.thread.register_dtype, self.shape[:2], period, (self.shape[0], 0), self.lanes, steps
        )

    @device_function
    def multiply(self, registers: Fragment, a: Fragment, b: Fragment) -> None:
        """Adds the product of one step along K."""
        self.thread(registers, a, b)
