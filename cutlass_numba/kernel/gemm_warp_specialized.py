"""Hopper's GEMM kernel: persistent, with a producer warp that runs ahead of the warpgroups from tile to tile."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.arch import barrier
from cutlass_numba.arch.tma import prefetch_tensor_map
from cutlass_numba.arch.warp import WARP_THREADS, WARPGROUP_WARPS, elect_one, warp_index
from cutlass_numba.arch.wgmma import claim_registers, release_registers
from cutlass_numba.compiler import Component, cuda, device_function, rolled, shared_memory
from cutlass_numba.epilogue.base import EpilogueBase, Place
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.kernel.fixup import Unsplit
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline
from cutlass_numba.threadblock.storage import SharedStorage
from cutlass_numba.transform.tma_loader import TmaTensor

# With that many consumer warpgroups: the registers of a producer thread and of a consumer thread. A multiprocessor
# has 512 for each lane of a warpgroup.
REGISTER_SPLITS = {2: (40, 232), 3: (32, 160), 4: (24, 112)}


@dataclass(frozen=True)
class GemmWarpSpecialized(Component):
    """The block's first warps multiply, and the one after them loads.

    With `trades_registers` that one is a whole warpgroup, which hands its registers to the others.
    """

    mainloop: MmaWarpSpecialized
    epilogue: EpilogueBase
    trades_registers: bool = False

    @property
    def threads(self) -> int:
        return self.mainloop.threads + WARP_THREADS * (WARPGROUP_WARPS if self.trades_registers else 1)

    @property
    def sums_across_blocks(self) -> bool:
        """Then a block has only one tile, and the epilogue takes over the main loop's memory."""
        return getattr(self.epilogue, "blocks", 1) > 1

    @property
    def storage(self) -> SharedStorage:
        stages, staging = self.mainloop.shared_bytes, self.epilogue.shared_bytes
        sizes = (max(stages, staging), 0) if self.sums_across_blocks else (stages, staging)
        return SharedStorage((*sizes, TmaPipeline.size_bytes(self.mainloop.stages)))

    @property
    def shared_bytes(self) -> int:
        return self.storage.size_bytes

    @device_function
    def __call__(self, a: TmaTensor, b: TmaTensor, scheduler: Any, split: Unsplit, visitor: Visitor) -> None:
        mainloop, epilogue, in_cluster = self.mainloop, self.epilogue, scheduler.grid.blocks > 1
        stages, staging, barriers = self.storage.buffers(shared_memory())
        warp, rank = warp_index(), scheduler.grid.rank()
        ring, state = mainloop.pipeline(barriers, rank), PipelineState(mainloop.stages)
        if warp == mainloop.consumer_warps and elect_one():
            prefetch_tensor_map(a.tensor_map)
            prefetch_tensor_map(b.tensor_map)
            ring.initialize()
        if ring.blocks > 1:
            barrier.cluster_arrive_relaxed()
            barrier.cluster_wait()
        cuda.syncthreads()
        barrier.allow_next_kernel()

        if warp >= mainloop.consumer_warps:
            if self.trades_registers:
                release_registers(REGISTER_SPLITS[mainloop.consumer_warps // WARPGROUP_WARPS][0])
            if warp == mainloop.consumer_warps and elect_one():
                for turn in rolled(scheduler.turn_count()):
                    work = scheduler.work(turn)
                    barrier.wait_for_previous_kernel()
                    mainloop.produce(stages, ring, state, a, b, work, rank)
            if self.sums_across_blocks:
                barrier.cluster_sync()  # the epilogue's barrier counts every thread
        else:
            if self.trades_registers:
                claim_registers(REGISTER_SPLITS[mainloop.consumer_warps // WARPGROUP_WARPS][1])
            barrier.wait_for_previous_kernel()
            visitor, (row, column) = visitor.loaded(), mainloop.origin_of(warp)
            for turn in rolled(scheduler.turn_count()):
                work = scheduler.work(turn)
                place = Place(split.batch(work), work.row + row, work.column + column, warp, rank)
                own = visitor.above(work.end_row)
                begun = epilogue.begin(own, place)
                accumulator = mainloop.consume_work(stages, ring, state, warp, a, work)
                if split.completes(accumulator, work, rank, warp):
                    epilogue.store(stages if self.sums_across_blocks else staging, accumulator, own, place, begun)
            epilogue.drain()

        if in_cluster:  # no block may leave while another still touches its shared memory
            barrier.cluster_arrive_relaxed()
            barrier.cluster_wait()
