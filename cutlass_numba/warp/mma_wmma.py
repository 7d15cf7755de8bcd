"""The warp level of the multiply by WMMA, whose fragments are opaque."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from cutlass_numba.arch.memory import shared_load
from cutlass_numba.arch.warp import syncwarp
from cutlass_numba.arch.wmma import WmmaAtom
from cutlass_numba.compiler import Fragment, Pointer, device_function, unroll
from cutlass_numba.numeric import unpack
from cutlass_numba.warp.accumulator import AccumulatorLayout
from cutlass_numba.warp.mma_simt import LaneGrid
from cutlass_numba.warp.mma_tensor_op import MmaTensorOp
from cutlass_numba.warp.multiplicand import MultiplicandIterator

LANES = LaneGrid((8, 4), (1, 2))


@dataclass(frozen=True)
class WmmaIterator(MultiplicandIterator):
    """Reads `atom`'s operand A (`axis` 0) or B (`axis` 1) from a padded tile."""

    atom: WmmaAtom
    axis: int

    @device_function
    def origin(self, mn: Any, k: Any) -> Any:
        return self.offset_bytes(mn, k)

    @device_function
    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        load, tile = self.atom.load_b if self.axis else self.atom.load_a, self.tile
        stride, steps = (
            tile.offset_bytes(0, 1) * 8 // tile.element_bits,
            unroll(0, self.extent, self.atom.shape[self.axis]),
        )
        words = [word for mn in steps for word in load(self.address(stage, origin, mn, k), stride)]
        return Fragment.of(self.atom.a_dtype, words)


@dataclass(frozen=True)
class MmaTensorOpWmma(MmaTensorOp):
    """Its registers have the places that `layout` gives only once `reveal` has passed them through shared memory."""

    @property
    def scratch_bytes(self) -> int:
        return self.atom.shape[0] * self.atom.shape[1] * self.atom.accumulator.itemsize

    @cached_property
    def own_steps(self) -> tuple[tuple[int, int], ...]:
        """Where a lane's pairs of elements lie in one atom's result."""
        return tuple(product(range(0, self.atom.shape[0], 8), range(0, self.atom.shape[1], 8)))

    @cached_property
    def layout(self) -> AccumulatorLayout:
        atom, (m, n, _) = self.atom, self.atom.shape
        corners = product(range(0, self.shape[0], m), range(0, self.shape[1], n))
        steps = tuple((top + r, left + c + e) for top, left in corners for r, c in self.own_steps for e in (0, 1))
        return AccumulatorLayout(
            atom.accumulator, atom.c_dtype, self.shape[:2], (8, 8), (self.shape[0], 0), LANES, steps
        )

    @device_function
    def reveal(self, registers: Fragment, scratch: Pointer) -> None:
        atom: Any = self.atom
        (row, column), count, width = self.layout.lane_origin(), atom.c_registers, atom.shape[1]
        scratch = scratch.cast(atom.accumulator)
        for first in unroll(0, len(registers), count):
            atom.store(scratch, width, registers[first : first + count])
            syncwarp()
            places = [scratch + ((row + down) * width + column + across) for down, across in self.own_steps]
            words = [word for place in places for word in shared_load(place, 2 * atom.accumulator.itemsize)]
            registers[first : first + count] = unpack(words, atom.c_dtype, count)
            syncwarp()
