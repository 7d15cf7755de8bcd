"""A ring of stages in shared memory between TMA and the warps that multiply, with two mbarriers to a stage.

producer:  wait until empty -> expect the bytes -> TMA ... fills it
consumers: wait until full  -> multiply         -> each warp releases it, in every block that shares its tiles
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba.arch import barrier
from cutlass_numba.arch.tma import acquire_for_async_proxy, fence_async_proxy
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.compiler import Component, DeviceInt, Pointer, device_function, mutable, select, unroll


@dataclass
class PipelineState(Component):
    """A place in the ring. `phase` flips each time round."""

    stages: int
    stage: int = mutable(np.int32, 0)
    phase: int = mutable(np.int32, 0)

    @device_function
    def advance(self) -> None:
        wraps = self.stage == self.stages - 1
        self.stage = select(wraps, 0, self.stage + 1)
        self.phase = select(wraps, self.phase ^ 1, self.phase)

    @device_function
    def skip(self, count: DeviceInt) -> None:
        """Advances that many times."""
        total: DeviceInt = self.stage + count
        self.stage = total % self.stages
        self.phase = self.phase ^ (total // self.stages & 1)


@dataclass(frozen=True)
class TmaPipeline(Component):
    """The barriers of `stages` stages, each read by `consumer_warps` warps in each of `blocks` blocks.

    `first_rank` is the cluster rank of the first of those blocks. `producer_threads` arrive for each stage.
    """

    stages: int
    consumer_warps: int
    blocks: int
    barriers: Pointer
    first_rank: Any = 0
    producer_threads: int = 1

    @staticmethod
    def size_bytes(stages: int) -> int:
        return 2 * stages * barrier.MBARRIER_BYTES

    @device_function
    def full(self, stage: Any) -> Pointer:
        return self.barriers.offset_bytes(stage * barrier.MBARRIER_BYTES)

    @device_function
    def empty(self, stage: Any) -> Pointer:
        return self.full(stage + self.stages)

    @device_function
    def initialize(self) -> None:
        """Called by one thread, before a barrier among all the blocks."""
        for stage in unroll(self.stages):
            barrier.mbarrier_init(self.full(stage), self.producer_threads)
            barrier.mbarrier_init(self.empty(stage), self.consumer_warps * self.blocks)
        barrier.mbarrier_init_fence()
        fence_async_proxy()

    @device_function
    def invalidate(self) -> None:
        """Called by one thread once all have finished, before the barriers' memory is put to another use."""
        for number in unroll(2 * self.stages):
            barrier.mbarrier_invalidate(self.full(number))

    @device_function
    def wait_until_empty(self, state: PipelineState) -> Pointer:
        """Waits until the stage may be overwritten, and gives the barrier that will say when it is full."""
        barrier.mbarrier_wait(self.empty(state.stage), state.phase ^ 1)
        return self.full(state.stage)

    @device_function
    def acquire(self, state: PipelineState, size_bytes: int) -> Pointer:
        """Waits until the stage may be overwritten, and gives the barrier on which its bytes must be counted."""
        full = self.wait_until_empty(state)
        barrier.mbarrier_expect_bytes(full, size_bytes)
        return full

    @device_function
    def wait(self, state: PipelineState) -> None:
        """Waits until the stage's bytes have all landed."""
        barrier.mbarrier_wait(self.full(state.stage), state.phase)

    @device_function
    def release(self, stage: Any) -> None:
        """Says that this warp has finished with the stage."""
        lane = lane_index()
        if lane < self.blocks:
            if self.blocks == 1:
                barrier.mbarrier_arrive(self.empty(stage))
            else:
                barrier.mbarrier_arrive_remote(barrier.map_to_rank(self.empty(stage), self.first_rank + lane))


@dataclass(frozen=True)
class GatheringPipeline(TmaPipeline):
    """One whose stages are partly filled by `cp.async`, which writes in the generic proxy."""

    @device_function
    def wait(self, state: PipelineState) -> None:
        barrier.mbarrier_wait(self.full(state.stage), state.phase)
        acquire_for_async_proxy()
