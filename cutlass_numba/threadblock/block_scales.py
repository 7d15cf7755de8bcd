"""Accumulation rules: how the product of each tile of K, formed apart, joins a float32 sum on ordinary cores."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import Component, DeviceFloat, DeviceInt, Fragment, device_function, fma, mutable, unroll
from cutlass_numba.numeric import unpack
from cutlass_numba.transform.lookahead import (
    ROUND_TILES,
    SAME_COLUMNS,
    SAME_ROWS,
    Fetched,
    Lookahead,
    Team,
    begin_round,
)
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout

Lines = tuple[list[DeviceFloat], list[DeviceFloat]]  # a scale for each of a lane's rows, and for each of its columns

_MOST_SHARED_LINES = 8  # a team's lanes hold each scale twice, and more would spill


class Rule(Protocol):
    """A main loop calls `next_tile` once for each tile of K, and then gives `add` all of that tile's product."""

    round_tiles: ClassVar[int]

    def begin_round(self) -> None:
        """Comes before each `round_tiles` tiles, in a loop that works in rounds."""

    def next_tile(self) -> Any:
        """Whatever `add` needs to know of the tile."""

    def add(self, product: Fragment, tile: Any, first: int = 0) -> None:
        """Takes in the lane's elements from `first` on."""


@dataclass(frozen=True)
class PlainSum(Component):
    """For fp8, of whose sums `wgmma` keeps fewer bits than float32 does."""

    round_tiles: ClassVar[int] = 1

    total: Fragment

    @device_function
    def begin_round(self) -> None:
        pass

    @device_function
    def next_tile(self) -> None:
        return None

    @device_function
    def add(self, product: Fragment, tile: None, first: int = 0) -> None:
        for i in unroll(len(product)):
            self.total[first + i] += product[i]


@dataclass(frozen=True)
class Scales(Component):
    """Those of A or of B, indexed by (*batch, line, tile of K), within `extent`. With no `tensor` they are 1.

    With `is_uniform`, all the lines of a block's tile have the same one. `varies` says whether either operand's
    change along K.
    """

    tensor: GlobalTensor | None
    extent: tuple
    is_uniform: bool
    varies: bool

    @device_function
    def patch(self, batch: tuple, first: DeviceInt, own: DeviceInt, steps: tuple[int, ...]) -> Patch:
        """In the first tile of K, for a lane whose lines lie `own` and then `steps` past `first`."""
        if not self.is_uniform:
            first = first + own
        lines = (0,) if self.is_uniform else steps
        return Patch(batch, first, 0, self.extent[0] - first, self.extent[1], lines, (0,), 1)

    @device_function
    def lookahead(self, patch: Patch, team: Team, k_first: DeviceInt) -> Lookahead | None:
        """`team` is the lanes that have the same lines."""
        if self.tensor is None or not self.varies:
            return None
        if len(patch.row_steps) > _MOST_SHARED_LINES:
            team = Team()
        return Lookahead.of(self.tensor, patch, 1, team, k_first)

    @device_function
    def values(self, fetched: Fetched, count: int) -> list[DeviceFloat]:
        """One for each of the lane's `count` lines."""
        if self.tensor is None:
            return [1.0] * count
        values = [np.float32(unpack(run[0], self.tensor.dtype, 1)[0]) for run in fetched]
        return values * (count // len(values))


@dataclass
class ScaledSum(Component):
    """For two quantised operands: sums of their codes' products, each times its row's and its column's scale."""

    round_tiles: ClassVar[int] = ROUND_TILES

    layout: AccumulatorLayout
    scales: tuple[Scales, Scales]
    patches: tuple[Patch, Patch]
    ahead: tuple[Lookahead | None, Lookahead | None]
    total: Fragment
    k_tile: int = mutable(np.int32)

    @staticmethod
    @device_function
    def of(loop: Any, a: Scales, b: Scales, work: Any, warp: DeviceInt, in_rounds: bool = False) -> "ScaledSum":
        """For the main `loop`'s tile of `work`. The first scales are then on their way.

        Only a loop on `wgmma` works `in_rounds`.
        """
        layout, corner, lane = loop.layout, loop.origin_of(warp), loop.layout.lane_origin()
        rows = a.patch(work.batch, work.row, corner[0] + lane[0], layout.rows)
        columns = b.patch(work.batch, work.column, corner[1] + lane[1], layout.columns)
        team_a = team_b = Team()
        if in_rounds:
            team_a = SAME_ROWS
            team_b = SAME_ROWS if b.is_uniform else SAME_COLUMNS
        ahead = a.lookahead(rows, team_a, work.k_first), b.lookahead(columns, team_b, work.k_first)
        return ScaledSum(layout, (a, b), (rows, columns), ahead, Fragment(np.float32, layout.registers), work.k_first)

    @property
    def varies(self) -> bool:
        """Then a main loop must `add` each tile's product. Otherwise the whole product is scaled once."""
        return self.scales[0].varies

    @device_function
    def lines(self, fetched: list[Fetched]) -> Lines:
        rows, columns = len(self.layout.rows), len(self.layout.columns)
        return self.scales[0].values(fetched[0], rows), self.scales[1].values(fetched[1], columns)

    @device_function
    def factor(self, lines: Lines, i: int) -> DeviceFloat:
        """That of the lane's element `i`. The compiler merges those that are the same."""
        row, column = self.layout.steps[i]
        return lines[0][self.layout.rows.index(row)] * lines[1][self.layout.columns.index(column)]

    @device_function
    def begin_round(self) -> None:
        begin_round(self.ahead, self.k_tile)

    @device_function
    def next_tile(self) -> Lines:
        lines = self.lines([[] if ahead is None else ahead.take(self.k_tile) for ahead in self.ahead])
        self.k_tile += 1
        return lines

    @device_function
    def add(self, product: Fragment, tile: Lines, first: int = 0) -> None:
        for i in unroll(first, first + len(product)):
            self.total[i] = fma(np.float32(product[i - first]), self.factor(tile, i), self.total[i])

    @device_function
    def take(self, product: Fragment) -> None:
        """Both of those, for instructions that cannot start a sum afresh: it leaves `product` zero."""
        self.add(product, self.next_tile())
        product[:] = 0

    @device_function
    def result(self, product: Accumulator) -> Accumulator:
        """What the epilogue gets, given what the main loop returned."""
        if not self.varies:
            pairs = zip(self.scales, self.patches, strict=True)
            lines = self.lines([[] if x.tensor is None else x.tensor.fetch(patch) for x, patch in pairs])
            for i in unroll(len(self.total)):
                self.total[i] = np.float32(product.registers[i]) * self.factor(lines, i)
        return replace(product, layout=self.layout.holding(dtypes.float32), registers=self.total)
