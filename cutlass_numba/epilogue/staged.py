"""The general path to memory: accumulators go through shared memory, and leave it in whole rows."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cutlass_numba.arch.barrier import cluster_sync, map_to_rank, named_barrier_sync
from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, shared_load, shared_store
from cutlass_numba.arch.warp import WARP_THREADS, syncwarp
from cutlass_numba.compiler import Component, Pointer, device_function, rolled, unroll
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.epilogue.base import EpilogueBase, Place
from cutlass_numba.epilogue.sweep import Sweep
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.layout.swizzle import SwizzledTile
from cutlass_numba.numeric import pack, unpack, widened
from cutlass_numba.warp.accumulator import Accumulator
from cutlass_numba.warp.tiles.tile import BARRIER

SLAB_BYTES = 4096
SLAB_COLUMNS = 64
SUM_LOADS = 16  # that a lane has in flight when it adds up slices, to cover the way to another block


@dataclass(frozen=True)
class StagedReader(Component):
    """Reads a slab, as the sum of its copies at `sources`: one for each slice of K."""

    tile: SwizzledTile
    dtype: DType
    sources: tuple
    remote: bool

    @device_function
    def __call__(self, row: Any, column: Any, down: int, across: int, count: int) -> Any:
        piece, origin = min(count, MAX_ACCESS_BYTES // self.dtype.itemsize), self.tile.offset_bytes(column, row)
        values = []
        for start in unroll(0, count, piece):
            offset, size_bytes = self.tile.step(origin, across + start, down), piece * self.dtype.itemsize
            loads = [
                shared_load(source.offset_bytes(offset), size_bytes, remote=self.remote) for source in self.sources
            ]
            terms = [unpack(words, self.dtype, piece) for words in loads]
            for e in unroll(piece):
                total = terms[0][e]
                for term in terms[1:]:
                    total = total + term[e]
                values.append(total)
        return values


@dataclass(frozen=True)
class Epilogue(EpilogueBase):
    """Each warp writes a slab of its accumulators to shared memory, sweeps it, and goes on to the next.

    It serves every layout, type and alignment. `width` is the run that every array is aligned for, and `parts` the
    visitor's. With `transposed`, the accumulators' rows are the result's columns.

    Where K is divided among `slices` groups of the block's warps, or among `blocks` blocks of a cluster that are
    `block_stride` ranks apart, they all stage their whole tiles, meet once, and each adds up a share.
    """

    width: int = 1
    parts: int = 1
    transposed: bool = False
    slices: int = 1
    blocks: int = 1
    block_stride: int = 1
    reduces: bool = False  # then a pass takes a whole slab, so that it leaves few partial results
    most_columns: int = field(default=SLAB_COLUMNS, kw_only=True)  # of a slab

    @property
    def dtype(self) -> DType:
        return widened(self.layout.dtype)

    @property
    def sharers(self) -> int:
        return self.slices * self.blocks

    @cached_property
    def slab(self) -> tuple[int, int]:
        """In the accumulators' own (rows, columns): whole periods, within one band."""
        band, width, period = self.layout.band[0], self.layout.shape[1], self.layout.period
        columns = max(period[1], min(width & -width, self.most_columns))
        return max(period[0], min(band & -band, SLAB_BYTES // (columns * self.dtype.itemsize))), columns

    @property
    def slabs(self) -> tuple[int, int]:
        return self.layout.shape[0] // self.slab[0], self.layout.shape[1] // self.slab[1]

    @cached_property
    def sweep(self) -> Sweep:
        shape = (self.slab[1], self.slab[0]) if self.transposed else self.slab
        width = min(self.width, shape[1] // self.parts)
        depth = 4
        if self.sharers > 1:
            runs = self.layout.shape[0] * self.layout.shape[1] // (WARP_THREADS * width * self.parts)
            depth = 1 << max(1, min(SUM_LOADS, runs) // self.sharers).bit_length() - 1  # every sharer gets a pass
        depth = max(1, depth * 4 // max(4, self.dtype.itemsize))
        return Sweep(shape, width, self.parts, SLAB_BYTES // 4 // WARP_THREADS // width if self.reduces else depth)

    @cached_property
    def tile(self) -> SwizzledTile:
        """Four lanes write 32 adjacent bytes of a row, so that is the chunk that the swizzle must keep whole."""
        return SwizzledTile((self.sweep.shape[1], self.sweep.shape[0]), sizeof_bits(self.dtype), chunk_bytes=32)

    @property
    def warp_bytes(self) -> int:
        return self.tile.size_bytes * (self.slabs[0] * self.slabs[1] if self.sharers > 1 else 1)

    @property
    def shared_bytes(self) -> int:
        return self.warps * self.warp_bytes

    @device_function
    def slab_origin(self, slab: Any) -> tuple[Any, Any]:
        return self.layout.row_of(slab // self.slabs[1] * self.slab[0]), slab % self.slabs[1] * self.slab[1]

    @device_function
    def stage(self, buffer: Pointer, accumulator: Accumulator, slab: int) -> None:
        top, left = self.slab_origin(slab)
        run = 1 if self.transposed else min(self.run, MAX_ACCESS_BYTES // self.dtype.itemsize)
        (rows, columns), (row, column) = self.steps_in((top, left), self.slab, run), self.layout.lane_origin()
        origin = self.tile.offset_bytes(row, column) if self.transposed else self.tile.offset_bytes(column, row)
        for down in rows:
            for across in columns:
                offset = (
                    self.tile.step(origin, down, across) if self.transposed else self.tile.step(origin, across, down)
                )
                words = pack(self.run_at(accumulator, top + down, left + across, run), self.dtype)
                shared_store(buffer.offset_bytes(offset), words, run * self.dtype.itemsize)

    @device_function
    def visit(self, sources: tuple, visitor: Visitor, place: Place, slab: Any, index: Any) -> None:
        top, left = self.slab_origin(slab)
        row, column = place.row + top, place.column + left
        reader = StagedReader(self.tile, self.dtype, sources, self.blocks > 1)
        self.sweep.visit(visitor, reader, place.batch, (column, row) if self.transposed else (row, column), index)

    @device_function
    def store(self, shared: Pointer, accumulator: Accumulator, visitor: Visitor, place: Place, begun: Any) -> None:
        if self.sharers > 1:
            self.store_sum(shared, accumulator, visitor, place)
            return
        buffer, count = shared.offset_bytes(place.warp * self.warp_bytes), self.slabs[0] * self.slabs[1]
        for slab in rolled(count):  # rolled, so that the visitor's code appears once
            for candidate in unroll(count):
                if slab == candidate:
                    self.stage(buffer, accumulator, candidate)
            syncwarp()
            for index in rolled(self.sweep.passes):
                self.visit((buffer,), visitor, place, slab, index)
            syncwarp()

    @device_function
    def store_sum(self, shared: Pointer, accumulator: Accumulator, visitor: Visitor, place: Place) -> None:
        count, slab_bytes, group = self.slabs[0] * self.slabs[1], self.tile.size_bytes, self.warps // self.slices
        self.meet_in_block()  # the buffers lie over the main loop's
        for slab in unroll(count):
            self.stage(shared.offset_bytes(place.warp * self.warp_bytes + slab * slab_bytes), accumulator, slab)
        copies = [shared.offset_bytes((place.warp % group + i * group) * self.warp_bytes) for i in unroll(self.slices)]
        if self.blocks > 1:
            cluster_sync()
            ranks = [place.rank % self.block_stride + i * self.block_stride for i in unroll(self.blocks)]
            copies = [map_to_rank(copy, rank) for rank in ranks for copy in copies]
        else:
            self.meet_in_block()
        share, passes = (
            place.rank // self.block_stride % self.blocks * self.slices + place.warp // group,
            self.sweep.passes,
        )
        for turn in rolled(share, count * passes, self.sharers):
            sources = tuple([copy.offset_bytes(turn // passes * slab_bytes) for copy in copies])
            self.visit(sources, visitor, place, turn // passes, turn % passes)

    @device_function
    def meet_in_block(self) -> None:
        named_barrier_sync(BARRIER, self.warps * WARP_THREADS)
