"""How the parts of a tile that was split along K come together."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from cutlass_numba.arch.barrier import atomic_increment, threadfence
from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, global_load, global_store
from cutlass_numba.arch.warp import WARP_THREADS, lane_index, shuffle, syncwarp
from cutlass_numba.compiler import Component, DeviceBool, DeviceInt, Fragment, Pointer, device_function, rolled, unroll
from cutlass_numba.kernel.scheduler import Work
from cutlass_numba.numeric import pack, unpack, widened
from cutlass_numba.warp.accumulator import Accumulator, AccumulatorLayout


class Split(Protocol):
    """Stands between a turn's main loop and its epilogue."""

    def batch(self, work: Work) -> tuple:
        """The index of the matrix that the epilogue writes."""

    def completes(self, accumulator: Accumulator, work: Work, rank: DeviceInt, warp: DeviceInt) -> DeviceBool:
        """Whether this warp must now run the epilogue, on `accumulator` as this leaves it."""


@dataclass(frozen=True)
class Unsplit(Component):
    """Every turn is a whole tile."""

    @device_function
    def batch(self, work: Work) -> tuple:
        return work.batch

    @device_function
    def completes(self, accumulator: Accumulator, work: Work, rank: DeviceInt, warp: DeviceInt) -> DeviceBool:
        return True


@dataclass(frozen=True)
class ParallelSplit(Unsplit):
    """Each part is written as a matrix of its own, for `ReduceSplitK` to add up."""

    @device_function
    def batch(self, work: Work) -> tuple:
        return (*work.batch, work.part)


@dataclass(frozen=True)
class SerialSplit(Unsplit):
    """Each warp leaves its part in `partials` and counts itself in. The last one adds them all up and goes on.

    Nobody waits, so blocks may run in any order, and the sum is in the order of K whoever forms it. `counters` has
    a zero for each warp of each tile, and `partials` has `slot_bytes` for each warp of each part. `warps` share
    one tile, and a block may have several such teams.
    """

    layout: AccumulatorLayout
    warps: int
    blocks: int
    counters: Pointer
    partials: Pointer

    @staticmethod
    def slot_bytes(layout: AccumulatorLayout) -> int:
        return len(layout.steps) * widened(layout.dtype).itemsize * WARP_THREADS

    @property
    def run(self) -> int:
        """The elements in one access."""
        count = len(self.layout.steps)
        return min(count & -count, MAX_ACCESS_BYTES // widened(self.layout.dtype).itemsize)

    @device_function
    def completes(self, accumulator: Accumulator, work: Work, rank: DeviceInt, warp: DeviceInt) -> DeviceBool:
        if work.parts == 1:
            return True
        own, warps, dtype = rank * self.warps + warp % self.warps, self.blocks * self.warps, widened(self.layout.dtype)
        size, slot_bytes = dtype.itemsize, SerialSplit.slot_bytes(self.layout)
        first = self.partials.offset_bytes((np.int64(work.first_slot) * warps + own) * slot_bytes)
        first = first.offset_bytes(lane_index() * self.run * size)
        mine = first.offset_bytes(np.int64(work.part) * (warps * slot_bytes))
        for i in unroll(0, len(accumulator), self.run):
            words = pack([accumulator[i + e] for e in unroll(self.run)], dtype)
            global_store(mine.offset_bytes(i * size * WARP_THREADS), words, self.run * size)

        syncwarp()
        before = np.uint32(0)
        if lane_index() == 0:
            threadfence()
            before = atomic_increment(self.counters + (np.int64(work.tile) * warps + own))
            threadfence()
        syncwarp()
        if np.int32(shuffle(before, 0)) != work.parts - 1:
            return False
        self.add_up(accumulator, first, warps * slot_bytes, work.parts)
        return True

    @device_function
    def add_up(self, accumulator: Accumulator, first: Pointer, stride_bytes: int, parts: DeviceInt) -> None:
        dtype, count = widened(self.layout.dtype), len(accumulator)
        total = Fragment(dtype, count)
        for part in rolled(parts):
            source = first.offset_bytes(np.int64(part) * stride_bytes)
            for i in unroll(0, count, self.run):
                place = source.offset_bytes(i * dtype.itemsize * WARP_THREADS)
                words = global_load(place, self.run * dtype.itemsize, bypass_l1=True)
                for e, value in enumerate(unpack(words, dtype, self.run)):
                    total[i + e] += value
        accumulator.registers[:] = pack(total, self.layout.dtype) if self.layout.is_packed else total
