"""Consumer warpgroups that take whole tiles in turn, so that one multiplies while the other runs its epilogue.

warpgroup 0   multiply 0 | store 0      | multiply 2 | store 2
warpgroup 1              | multiply 1   | store 1    | multiply 3
"""

from dataclasses import dataclass

import numpy as np

from cutlass_numba.arch.warp import WARPGROUP_WARPS
from cutlass_numba.compiler import Component, DeviceInt, device_function, mutable
from cutlass_numba.kernel.block import Turns
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline

WARPGROUPS = 2


@dataclass
class PingPong(Component):
    """Stands for the ring, as one warp sees it.

    The turns also keep the ring right: a barrier's phase is one bit, so nobody may wait for a stage a round early.
    """

    ring: TmaPipeline
    warp: DeviceInt
    owner: int = mutable(np.int32, 0)  # the warpgroup that has the next tile
    stages_left: int = mutable(np.int32, 0)  # of this warp's tile

    @device_function
    def begin(self) -> None:
        Turns(WARPGROUPS).begin(self.warp)

    @device_function
    def has_next_tile(self) -> DeviceInt:
        """Whether the block's next tile is this warp's. Ask once for each."""
        is_own = self.owner == self.warp // WARPGROUP_WARPS
        self.owner = self.owner ^ 1
        return is_own

    @device_function
    def take_turn(self, k_tiles: DeviceInt) -> None:
        self.stages_left = k_tiles
        Turns(WARPGROUPS).take(self.warp)

    @device_function
    def wait(self, state: PipelineState) -> None:
        """The other warpgroup may start once the last stage has landed, which keeps the tensor cores busy."""
        self.ring.wait(state)
        self.stages_left -= 1
        if self.stages_left == 0:
            Turns(WARPGROUPS).hand_on(self.warp)

    @device_function
    def release(self, stage: DeviceInt) -> None:
        self.ring.release(stage)

    @device_function
    def end(self) -> None:
        """Leaves no barrier half full."""
        if self.has_next_tile():
            Turns(WARPGROUPS).take(self.warp)
