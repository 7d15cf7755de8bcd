"""Hopper's GEMM kernel: persistent, with a producer warp that runs ahead of the warpgroups from tile to tile."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass_numba.arch import barrier
from cutlass_numba.arch.async_copy import cp_async_commit, cp_async_wait
from cutlass_numba.arch.tma import prefetch_tensor_map
from cutlass_numba.arch.warp import WARP_THREADS, WARPGROUP_WARPS, warp_index
from cutlass_numba.compiler import Component, DeviceInt, Pointer, device_function, shared_memory
from cutlass_numba.epilogue.base import EpilogueBase, Place
from cutlass_numba.epilogue.staged import Epilogue
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.kernel import ping_pong
from cutlass_numba.kernel.fixup import Split
from cutlass_numba.kernel.ping_pong import PingPong
from cutlass_numba.kernel.scheduler import GemmScheduler, Work
from cutlass_numba.kernel.warp_specialized import GATHERING_SPLITS, REGISTER_SPLITS, WarpSpecialized
from cutlass_numba.threadblock.block_scales import ScaledSum
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline
from cutlass_numba.threadblock.storage import SharedStorage
from cutlass_numba.transform.tma_loader import TmaTensor
from cutlass_numba.warp.accumulator import Accumulator


def roles_for(mainloop: MmaWarpSpecialized, trades_registers: bool, takes_turns: bool = False) -> WarpSpecialized:
    """No registers are traded where there is no split for that many warpgroups."""
    warps = mainloop.consumer_warps * (ping_pong.WARPGROUPS if takes_turns else 1)
    gathers = mainloop.gathered is not None
    splits = GATHERING_SPLITS if gathers else REGISTER_SPLITS
    return WarpSpecialized(warps, splits.get(warps // WARPGROUP_WARPS) if trades_registers else None, gathers)


@dataclass(frozen=True)
class GemmWarpSpecialized(Component):
    """The block's first warps multiply, and the one after them loads.

    With `trades_registers` that one is a whole warpgroup, which hands its registers to the others. With
    `takes_turns`, the main loop is that of one warpgroup, and two run it on alternate tiles.
    """

    mainloop: MmaWarpSpecialized
    epilogue: EpilogueBase
    trades_registers: bool = False
    takes_turns: bool = False

    @property
    def roles(self) -> WarpSpecialized:
        return roles_for(self.mainloop, self.trades_registers, self.takes_turns)

    @property
    def threads(self) -> int:
        return self.roles.threads

    @property
    def sums_across_blocks(self) -> bool:
        """Then a block has only one tile, and the epilogue takes over the main loop's memory."""
        return isinstance(self.epilogue, Epilogue) and self.epilogue.blocks > 1

    @property
    def storage(self) -> SharedStorage:
        stages, staging = self.mainloop.shared_bytes, self.epilogue.shared_bytes
        sizes = (max(stages, staging), 0) if self.sums_across_blocks else (stages, staging)
        return SharedStorage((*sizes, TmaPipeline.size_bytes(self.mainloop.stages)))

    @property
    def shared_bytes(self) -> int:
        return self.storage.size_bytes

    @device_function
    def __call__(self, a: TmaTensor, b: TmaTensor, scheduler: GemmScheduler, split: Split, visitor: Visitor) -> None:
        stages, staging, barriers = self.storage.buffers(shared_memory())
        warp, rank = warp_index(), scheduler.grid.rank()
        ring, state = self.mainloop.pipeline(barriers, rank), PipelineState(self.mainloop.stages)
        staging = stages if self.sums_across_blocks else staging
        kind = _PingPongJob if self.takes_turns else _GemmJob
        job = kind(self, a, b, split, visitor, stages, staging, ring, state, warp, rank)
        self.roles.run(scheduler, job, warp, shares_loads=ring.blocks > 1)
        if scheduler.grid.blocks > 1:
            barrier.leave_together()


@dataclass(frozen=True)
class _GemmJob(Component):
    """The GEMM as a `Job`. `origin` is where a consumer warp's part of the tile starts."""

    gemm: GemmWarpSpecialized
    a: TmaTensor
    b: TmaTensor
    split: Split
    visitor: Visitor
    stages: Pointer
    staging: Pointer
    ring: TmaPipeline
    state: PipelineState
    warp: DeviceInt
    rank: DeviceInt
    origin: tuple[DeviceInt, DeviceInt] = (0, 0)

    @device_function
    def set_up(self) -> None:
        for operand in self.a, self.b:
            if isinstance(operand, TmaTensor):
                prefetch_tensor_map(operand.tensor_map)
        self.ring.initialize()

    @device_function
    def load(self, work: Work) -> None:
        barrier.wait_for_previous_kernel()
        mainloop = self.gemm.mainloop
        if mainloop.gathered is None:
            mainloop.produce(self.stages, self.ring, self.state, self.a, self.b, work, self.rank)
        else:
            mainloop.produce_gathering(self.stages, self.ring, self.state, (self.a, self.b), work, self.rank)

    @device_function
    def end_loading(self) -> None:
        if self.gemm.roles.all_load:  # a thread's copies must not outlive it
            cp_async_commit()
            cp_async_wait(0)
        if self.gemm.sums_across_blocks:
            barrier.cluster_sync()  # the epilogue's barrier counts every thread

    @device_function
    def begin_computing(self) -> "_GemmJob":
        self.gemm.mainloop.clear_unloaded(self.stages, (self.a, self.b), self.gemm.roles.consumer_warps * WARP_THREADS)
        barrier.wait_for_previous_kernel()
        return replace(self, visitor=self.visitor.loaded(), origin=self.gemm.mainloop.origin_of(self.warp))

    @device_function
    def product(self, work: Work) -> Accumulator:
        mainloop = self.gemm.mainloop
        if self.a.scales is None:
            return mainloop.consume_work(self.stages, self.ring, self.state, self.warp, self.a, work)
        rule = ScaledSum.of(mainloop, self.a.scales, self.b.scales, work, self.warp, in_rounds=True)
        return mainloop.consume_scaled(self.stages, self.ring, self.state, self.warp, work.k_tiles, rule)

    @device_function
    def compute(self, work: Work) -> None:
        epilogue = self.gemm.epilogue
        row, column = work.row + self.origin[0], work.column + self.origin[1]
        place = Place(self.split.batch(work), row, column, self.warp, self.rank)
        visitor = self.visitor.above(work.end_row)
        begun = epilogue.begin(visitor, place)
        accumulator = self.product(work)
        if self.split.completes(accumulator, work, self.rank, self.warp):
            epilogue.store(self.staging, accumulator, visitor, place, begun)

    @device_function
    def end_computing(self) -> None:
        self.gemm.epilogue.drain()


@dataclass(frozen=True)
class _PingPongJob(_GemmJob):
    """Each warpgroup computes every other tile. The consumers' `ring` is a `PingPong`."""

    ring: Any

    @device_function
    def begin_computing(self) -> _GemmJob:
        turns: Any = PingPong(self.ring, self.warp)
        turns.begin()
        return replace(super().begin_computing(), ring=turns)

    @device_function
    def product(self, work: Work) -> Accumulator:
        self.ring.take_turn(work.k_tiles)
        return super().product(work)

    @device_function
    def compute(self, work: Work) -> None:
        if self.ring.has_next_tile():
            super().compute(work)
        else:
            self.state.skip(work.k_tiles)

    @device_function
    def end_computing(self) -> None:
        self.ring.end()
        super().end_computing()
