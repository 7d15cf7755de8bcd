"""The second launch of a parallel split-K: adds up the parts, in order, and runs the epilogue once."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.arch.barrier import allow_next_kernel, wait_for_previous_kernel
from cutlass_numba.arch.memory import global_load
from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.compiler import Component, Fragment, Pointer, cuda, device_function, rolled, unroll
from cutlass_numba.epilogue.sweep import Sweep
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.kernel.scheduler import TileGrid
from cutlass_numba.numeric import unpack
from cutlass_numba.transform.tensor import GlobalTensor

LOADS_IN_FLIGHT = 8


@dataclass(frozen=True)
class PartialsReader(Component):
    """Reads the sum of `parts` matrices, from the block at `origin`, with `left` (rows, columns) inside them."""

    origin: Pointer
    part_stride: Any
    row_stride: Any
    parts: Any
    left: tuple

    @device_function
    def __call__(self, row: Any, column: Any, down: int, across: int, count: int) -> Fragment:
        dtype, inside = self.origin.dtype, (row + down < self.left[0]) & (column + across < self.left[1])
        source, total = self.origin + (row + down) * self.row_stride + (column + across), Fragment(dtype, count)
        for first in rolled(0, self.parts, LOADS_IN_FLIGHT):
            loads = [
                global_load(source + i * self.part_stride, count * dtype.itemsize, inside & (first + i < self.parts))
                for i in unroll(LOADS_IN_FLIGHT)
            ]
            for words in loads:
                for e, value in enumerate(unpack(words, dtype, count)):
                    total[e] += value
            source = source + LOADS_IN_FLIGHT * self.part_stride
        return total


@dataclass(frozen=True)
class ReduceSplitK(Component):
    """Each of a block's `warps` makes one pass of `sweep`. With no parts at all, this is the GEMM for K = 0."""

    sweep: Sweep
    warps: int = 4

    shared_bytes = 0

    @property
    def threads(self) -> int:
        return self.warps * WARP_THREADS

    @property
    def shape(self) -> tuple[int, int, int]:
        """A block's tile of the product."""
        return self.warps * self.sweep.shape[0], self.sweep.shape[1], 1

    @device_function
    def __call__(self, grid: TileGrid, partials: GlobalTensor, parts: Any, visitor: Visitor) -> None:
        """`partials` is indexed by (*batch, part, row, column), and its rows are aligned for a run."""
        batch, row, column = grid.locate(cuda.blockIdx.x)
        row = row + cuda.threadIdx.x // WARP_THREADS * self.sweep.shape[0]
        left = visitor.extent[0] - row, visitor.extent[1] * visitor.parts - column
        origin = partials.at((*batch, 0, row, column))
        allow_next_kernel()
        wait_for_previous_kernel()
        reader = PartialsReader(origin, partials.strides[-3], partials.strides[-2], parts, left)
        self.sweep.visit(visitor.loaded(), reader, batch, (row, column), 0)
