"""Kernels fed by TMA that multiply two operands' 8-bit codes, and scale the sums after each tile of K."""

from itertools import product

from cutlass_numba.arch.wgmma import WGMMA_M
from cutlass_numba.device.choice.cost import Pace
from cutlass_numba.device.choice.families.wgmma import suits_tma
from cutlass_numba.device.choice.families.wgmma_tma import WgmmaTma
from cutlass_numba.device.choice.family import Tile, register
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Form

# Cycles for one tile of K, from timings of fp8 on an H100.
_LEAST_CYCLES = 300  # a warpgroup waits for the stage, and then for its last instruction
_ELEMENT_CYCLES = 0.008  # to scale and add one sum
_COLUMN_CYCLES = 7  # to load a column's own scale, in a tile that is too wide for lanes to share that work
_SHARED_COLUMNS = 32
_ALONE = 1.15  # with no second warpgroup to multiply meanwhile


@register
class WgmmaScaled(WgmmaTma):
    # Widths divide 128, so that a tile lies within one square of B's scales.
    tiles = (*product((64, 128), (64, 16, 32, 128)), (192, 128), (256, 128))
    clusters = ((1, 1, 1), (1, 2, 1), (2, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))

    def accepts(self, form: Form) -> bool:
        return suits_tma(form) and bool(form.scale_k)

    def tiles_for(self, form: Form, given: GemmConfig, machine: Machine) -> list[Tile]:
        """The tallest have no registers to spare for a scale in each column."""
        tiles = super().tiles_for(form, given, machine)
        return [(m, n) for m, n in tiles if m <= 2 * WGMMA_M or not form.scales_each_line[1]]

    def pace(self, form: Form, threadblock: Shape, warp: Shape) -> Pace:
        m, n, _ = threadblock
        busy = self.multiply_cycles(form, threadblock, warp) + m * n * _ELEMENT_CYCLES
        if form.scales_each_line[1] and n > _SHARED_COLUMNS:
            busy += n * _COLUMN_CYCLES
        if warp == threadblock:
            busy *= _ALONE
        return Pace(busy, busy, _LEAST_CYCLES)

    def accumulator_registers(self, hierarchy: Hierarchy) -> int:
        """The sum, and the product of one instruction."""
        return int(hierarchy.mainloop.layout.words + hierarchy.mainloop.piece.layout.words)
