"""Hopper's fast path to memory: the visitor runs on the registers, and TMA writes the result in the background."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutlass_numba.arch import tma
from cutlass_numba.arch.memory import prefetch_l2, words_in
from cutlass_numba.arch.warp import WARP_THREADS, elect_one, lane_index, syncwarp
from cutlass_numba.compiler import Pointer, device_function, unroll
from cutlass_numba.dtypes import DType, float16, sizeof_bits
from cutlass_numba.epilogue.base import EpilogueBase, Place, among_results
from cutlass_numba.epilogue.quads import ACCESS, QUAD
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.layout.swizzle import BANK_ROW_BYTES, SwizzledTile
from cutlass_numba.numeric import pack
from cutlass_numba.transform.rowwise import RowwiseOutput
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout
from cutlass_numba.warp.tiles.slab import RUN, SLAB_ROWS, Slab


@dataclass(frozen=True)
class TmaEpilogue(EpilogueBase):
    """For row-major outputs, each given to the visitor as a `TmaTensor` whose box is its one of `tiles`.

    `dtype` is the output's, or a tuple with that of each. With `transposed`, the accumulators' rows are the result's
    columns, and there can be no reductions.

    Each warp converts 16 rows by up to 128 bytes at a time into one of its own `buffers`, so warps never wait for
    each other. The visitor's loads run as many slabs ahead as fit in `spare_registers`, starting before the main loop.

    For a gate, `paired` is the layout of the accumulators, two columns of which make one of `layout`.
    """

    dtype: DType | tuple[DType, ...]
    buffers: int = 2
    spare_registers: int = 0
    transposed: bool = False
    paired: AccumulatorLayout | None = None

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return self.dtype if isinstance(self.dtype, tuple) else (self.dtype,)

    @cached_property
    def slab(self) -> Slab:
        """That of the widest type, which sets the columns of all."""
        return Slab(self.layout, max(self.dtypes, key=sizeof_bits, default=float16), self.transposed)

    @cached_property
    def output_slabs(self) -> tuple[Slab, ...]:
        return tuple(replace(self.slab, dtype=dtype, most_columns=self.slab.width) for dtype in self.dtypes)

    @property
    def tile(self) -> SwizzledTile:
        return self.slab.tile

    @property
    def tiles(self) -> tuple[SwizzledTile, ...]:
        return tuple(slab.tile for slab in self.output_slabs)

    @property
    def slabs(self) -> tuple[tuple[int, int], ...]:
        """The (row, column) at which each starts."""
        return self.slab.corners

    @property
    def block(self) -> tuple[int, int]:
        """The (rows, columns) for which a reduction leaves one partial result."""
        return SLAB_ROWS, self.slab.width

    @property
    def width(self) -> int:
        """Of a lane's runs along the result's rows."""
        return 1 if self.transposed else RUN

    @cached_property
    def steps(self) -> tuple[tuple, tuple]:
        """To those runs within a slab, in the result's rows and columns."""
        rows, columns = self.steps_in((0, 0), self.block, self.width)
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def reads_by_quads(self) -> bool:
        """Whether the visitor's tensors may be `ReadByQuads`."""
        columns = self.steps[1]
        return not self.transposed and len(columns) % QUAD == 0 and columns == tuple(range(0, self.slab.width, ACCESS))

    @property
    def stores(self) -> int:
        """That a warp starts for each tile."""
        return len(self.slabs) * len(self.dtypes)

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.buffers * self.tile.size_bytes

    def slabs_ahead(self, visitor: Visitor) -> int:
        registers = 0
        for tensor in visitor.tensors:
            rows, columns, starts = tensor.places(*self.steps, self.width)
            registers += len(rows) * len(columns) * len(starts) * words_in(tensor.access_bytes(self.width))
        return min(len(self.slabs), self.spare_registers // max(1, registers))

    def in_result(self, row: Any, column: Any) -> tuple[Any, Any]:
        return (column, row) if self.transposed else (row, column)

    @device_function
    def patch(self, visitor: Visitor, place: Place, slab: int) -> Patch:
        row, column = self.layout.lane_origin()
        corner, (top, left) = self.in_result(place.row + row, place.column + column), self.in_result(*self.slabs[slab])
        rows, columns = tuple([top + step for step in self.steps[0]]), tuple([left + step for step in self.steps[1]])
        return visitor.patch(place.batch, corner[0], corner[1], rows, columns, self.width)

    @device_function
    def warm(self, tensor: GlobalTensor, visitor: Visitor, place: Place, first_column: int) -> None:
        """Brings the warp's part of a row-major matrix into the L2 cache, a line for each lane at a time."""
        lane, line = lane_index(), BANK_ROW_BYTES // tensor.dtype.itemsize
        for top in unroll(0, self.layout.shape[0], SLAB_ROWS):
            for left in unroll(first_column, self.layout.shape[1], line * WARP_THREADS // SLAB_ROWS):
                row = place.row + self.layout.row_of(top) + lane % SLAB_ROWS
                column = place.column + left + lane // SLAB_ROWS * line
                if (row < visitor.extent[0]) & (column < visitor.extent[1]):
                    prefetch_l2(tensor.at((*place.batch, row, column)))

    @device_function
    def begin(self, visitor: Visitor, place: Place) -> Any:
        place, ahead = among_results(place, self.paired), self.slabs_ahead(visitor)
        for tensor in () if self.transposed else visitor.tensors:
            if ahead < len(self.slabs) and tensor.has_stride(-1, 1) and not tensor.has_stride(-2, 0):
                self.warm(tensor, visitor, place, self.slabs[ahead][1] if self.slabs[-1][0] == 0 else 0)
        return [visitor.fetch(self.patch(visitor, place, slab)) for slab in unroll(ahead)]

    @device_function
    def stage(self, buffer: Pointer, words: Any, output: int = 0) -> None:
        """Writes a slab, given the packed run at each column step and then row step."""
        self.output_slabs[output].write(buffer, words)

    @device_function
    def visit(self, accumulator: Accumulator, visitor: Visitor, fetched: Any, patch: Patch) -> Any:
        """For each of a lane's pairs in a slab, in the order of `Slab.runs`: its steps' numbers, and its results."""
        pairs = []
        if self.transposed:  # a pair lies down a column of the result
            for i in unroll(0, len(patch.row_steps), RUN):
                for j, across in enumerate(patch.column_steps):
                    sums = self.run_at(accumulator, across, patch.row_steps[i], RUN)
                    upper, lower = [visitor.apply(fetched, patch, i + e, j, [sums[e]]) for e in unroll(RUN)]
                    pairs.append((i, j, [first + second for first, second in zip(upper, lower, strict=True)]))
            return pairs
        for j, across in enumerate(patch.column_steps):
            for i, down in enumerate(patch.row_steps):
                pairs.append(
                    (
                        i,
                        j,
                        visitor.apply(fetched, patch, i, j, self.sums_at(accumulator, down, across, RUN, self.paired)),
                    )
                )
        return pairs

    @device_function
    def send(self, shared: Pointer, words: Any, visitor: Visitor, place: Place, slab: int, output: int) -> None:
        """Stages one output's slab in the next buffer, and starts its store."""
        number, (top, left), tensor = slab * len(self.dtypes) + output, self.slabs[slab], visitor.outputs[output]
        buffer = shared.offset_bytes((place.warp * self.buffers + number % self.buffers) * self.tile.size_bytes)
        row, column = self.in_result(place.row + top, place.column + left)
        tma.tma_store_wait_read(self.stores_since(number))
        syncwarp()
        self.stage(buffer, words, output)
        tma.fence_async_proxy()
        syncwarp()
        if isinstance(tensor, RowwiseOutput):
            tensor.send(buffer, self.tiles[output], (*place.batch, row, column), visitor.extent)
        elif elect_one():
            tma.tma_store(tensor.tensor_map, (column, row, *tensor.batch_coord(place.batch)), buffer)
            tma.tma_store_commit()

    @device_function
    def store(self, shared: Pointer, accumulator: Accumulator, visitor: Visitor, place: Place, begun: Any) -> None:
        place, fetched = among_results(place, self.paired), list(begun)
        for slab, (top, left) in enumerate(self.slabs):
            for ahead in unroll(len(fetched), min(slab + max(1, len(begun)), len(self.slabs))):
                fetched.append(visitor.fetch(self.patch(visitor, place, ahead)))
            patch = self.patch(visitor, place, slab)
            pairs = self.visit(accumulator, visitor, visitor.arranged(fetched[slab]), patch)
            for output, dtype in enumerate(self.dtypes):
                words = [pack(results[output], dtype) for _, _, results in pairs]
                self.send(shared, words, visitor, place, slab, output)
            for number, reduction in enumerate(visitor.reductions):
                runs = [(i, j, results[len(self.dtypes) + number]) for i, j, results in pairs]
                block = (place.row + top) // SLAB_ROWS, (place.column + left) // self.slab.width
                reduction.visit(patch, runs, QUAD, block)

    def stores_since(self, slab: int) -> int:
        """How many stores were started after the last one from this one's buffer, in this tile or the one before.

        With several outputs, `slab` counts the slabs of them all.
        """
        if slab >= self.buffers:
            return self.buffers - 1
        return (self.stores - 1 - slab) % self.buffers + slab

    @device_function
    def drain(self) -> None:
        tma.tma_store_wait_read(0)
