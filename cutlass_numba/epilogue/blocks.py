"""Epilogues whose program looks along blocks of a row: on the accumulators' registers, or in a sweep of their own."""

from dataclasses import dataclass, field
from typing import Any

from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.compiler import Pointer, device_function, unroll
from cutlass_numba.epilogue.base import EpilogueBase, Place, among_results
from cutlass_numba.epilogue.lanes import MOST_LANES, BlockLanes
from cutlass_numba.epilogue.quads import QUAD
from cutlass_numba.epilogue.sweep import Sweep
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.epilogue.visitor import Product, Visitor
from cutlass_numba.numeric import pack
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout
from cutlass_numba.warp.tiles.slab import RUN, SLAB_ROWS


@dataclass(frozen=True)
class InBlocks(GlobalTensor):
    """One whose only groups are the blocks. A patch stays within one, so its accesses share one division."""

    @device_function
    def near(self, corner: tuple, down: int, across: int) -> Pointer:
        groups: Any = self.groups
        return self.at(corner) + down * self.strides[-2] + across * groups[-1][1]


@dataclass(frozen=True)
class BlockVisitor(Visitor):
    """Its patches are one block wide.

    Each of `narrow` is an output that has only the first few places of each block, and how many. The program gives
    those after the other outputs.
    """

    lanes: BlockLanes = field(kw_only=True)
    narrow: tuple[tuple[GlobalTensor, int], ...] = ()

    @device_function
    def patch(self, batch: tuple, row: Any, column: Any, row_steps: tuple, column_steps: tuple, width: int) -> Patch:
        left = min(self.extent[1] - column, self.lanes.size - self.lanes.own() * width)
        return Patch(batch, row, column, self.extent[0] - row, left, row_steps, column_steps, width)

    @device_function
    def store_narrow(self, patch: Patch, i: int, results: Any) -> None:
        first = self.lanes.own() * patch.width
        for (output, count), values in zip(self.narrow, results, strict=False):
            column, left = (
                (patch.column - first) // self.lanes.size * count + first,
                min(patch.columns_left, count - first),
            )
            own = Patch(patch.batch, patch.row, column, patch.rows_left, left, patch.row_steps, self.lanes.places, 1)
            for j, place in enumerate(self.lanes.places):
                if place < count:
                    output.store(own, i, j, [values[j]])

    @device_function
    def apply_all(self, fetched: tuple, patch: Patch, runs: Any) -> Any:
        """As `visit_all`, but it gives each run's numbers for the outputs too, and writes only the narrow ones."""
        found, count, whole = [], len(patch.column_steps), len(self.outputs)
        for i in unroll(len(patch.row_steps)):
            each = [self.inputs_at(fetched, patch, i, j, sums) for _, j, sums in runs[i * count : (i + 1) * count]]
            inputs = [
                [value for run in each for value in run[n]] if isinstance(x, Product | GlobalTensor) else [x]
                for n, x in enumerate(self.inputs)
            ]
            results = self.lanes.run(self.program, inputs)
            self.store_narrow(patch, i, results[whole:])
            results = results[:whole] + results[whole + len(self.narrow) :]
            for j in unroll(count):
                found.append((i, j, [values[j * patch.width : (j + 1) * patch.width] for values in results]))
        return found

    @device_function
    def visit_all(self, fetched: tuple, patch: Patch, runs: Any) -> Any:
        return [(i, j, self.store(patch, i, j, results)) for i, j, results in self.apply_all(fetched, patch, runs)]


@dataclass(frozen=True)
class BlockSweep(Sweep):
    """One pass over one block of each of a few rows. The block may have any size that `width` divides."""

    @staticmethod
    def of(size: int, width: int, parts: int) -> "BlockSweep":
        across = min(MOST_LANES, 1 << (size // width - 1).bit_length())
        return BlockSweep((WARP_THREADS // across, size * parts), width, parts)

    @property
    def lanes(self) -> tuple[int, int]:
        return self.shape[0], WARP_THREADS // self.shape[0]


def holds_blocks(layout: AccumulatorLayout, size: int) -> bool:
    """Whether each quad of lanes holds whole blocks of its rows."""
    columns = tuple(step + e for step in range(0, layout.shape[1], QUAD * RUN) for e in range(RUN))
    return size % (QUAD * RUN) == 0 == layout.shape[1] % size and layout.is_in_quads and layout.columns == columns


@dataclass(frozen=True)
class BlockEpilogue(EpilogueBase):
    """For a layout that `holds_blocks` of this `size`. The results leave by `bulk`, or else straight from each lane.

    For a gate, `paired` is the layout of the accumulators, two columns of which make one of `layout`.
    """

    size: int
    bulk: TmaEpilogue | None = None
    paired: AccumulatorLayout | None = None

    @property
    def shared_bytes(self) -> int:
        return self.bulk.shared_bytes if self.bulk else 0

    @property
    def lanes(self) -> BlockLanes:
        return BlockLanes(self.size, QUAD, RUN)

    @property
    def bands(self) -> list[tuple[int, ...]]:
        """A lane's row steps, for each slab's height."""
        rows = self.layout.rows
        return [tuple(x for x in rows if x // SLAB_ROWS == band) for band in sorted({x // SLAB_ROWS for x in rows})]

    @device_function
    def send(self, shared: Pointer, done: dict, visitor: Visitor, place: Place, slab: int) -> None:
        bulk: Any = self.bulk
        top, left = bulk.slabs[slab]
        for output, dtype in enumerate(bulk.dtypes):
            words = [pack(done[top + down, left + across][output], dtype) for down, across in bulk.slab.runs]
            bulk.send(shared, words, visitor, place, slab, output)

    @device_function
    def store(self, shared: Pointer, accumulator: Accumulator, visitor: Any, place: Place, begun: Any) -> None:
        place, (row, column), steps = among_results(place, self.paired), self.layout.lane_origin(), self.lanes.steps
        done: dict[tuple[int, int], Any] = {}
        for rows in self.bands:
            for left in unroll(0, self.layout.shape[1], self.size):
                patch = visitor.patch(place.batch, place.row + row, place.column + column + left, rows, steps, RUN)
                runs = [
                    (i, j, self.sums_at(accumulator, down, left + across, RUN, self.paired))
                    for i, down in enumerate(rows)
                    for j, across in enumerate(steps)
                ]
                if self.bulk is None:
                    visitor.visit_all(visitor.fetch(patch), patch, runs)
                    continue
                for i, j, results in visitor.apply_all(visitor.fetch(patch), patch, runs):
                    done[rows[i], left + steps[j]] = results
                for slab, (top, first) in enumerate(self.bulk.slabs):
                    if top == rows[0] and left < first + self.bulk.slab.width <= left + self.size:
                        self.send(shared, done, visitor, place, slab)

    @device_function
    def drain(self) -> None:
        if self.bulk is not None:
            self.bulk.drain()
