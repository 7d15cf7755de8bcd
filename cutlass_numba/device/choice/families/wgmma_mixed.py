"""Kernels fed by TMA that run a prologue on A, in the registers from which `wgmma` then takes it."""

from itertools import product

from cutlass_numba import dtypes
from cutlass_numba.arch.wgmma import WGMMA_M, WGMMA_MAX_N
from cutlass_numba.device.choice.cost import Pace
from cutlass_numba.device.choice.families.wgmma import suits_tma
from cutlass_numba.device.choice.families.wgmma_tma import WgmmaTma
from cutlass_numba.device.choice.family import (
    Tile,
    register,
)
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.choice.rates import RATES
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Form

# The K of tiles up to each width: the most that leaves room for three stages, and registers for a prologue's arrays.
_DEPTHS = {128: 128, WGMMA_MAX_N: 64}
_NIBBLE_DEPTHS = {64: 256, 192: 128, WGMMA_MAX_N: 64}

# From timings of 4-bit codes on an H100.
_ELEMENT_CYCLES = 0.045  # about 6 instructions for each pair, most of which issue at half the rate
_OVERLAP = 2.2  # the power in the norm that joins the prologue's time and the tensor cores'
_ALONE = 1.3  # with no second warpgroup to fill the gaps


@register
class WgmmaMixed(WgmmaTma):
    # Widths are close together, as TMA is slow to fill lines past the end of B with zeros.
    tiles = (*product((64, 128, 192), range(16, 65, 16)), *product((128,), range(80, WGMMA_MAX_N + 1, 16)))
    clusters = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))

    def accepts(self, form: Form) -> bool:
        return suits_tma(form) and form.has_prologue

    def tile_k(self, form: Form, tile: Tile, machine: Machine) -> int:
        """Long tiles spread the wait at the end of each."""
        m, n = tile
        depths = _NIBBLE_DEPTHS if form.stored[0] in dtypes.SUB_BYTE else _DEPTHS
        width = min(n if m <= 2 * WGMMA_M else 2 * n, WGMMA_MAX_N)  # a third warpgroup leaves each fewer registers
        return next(depth for widest, depth in depths.items() if width <= widest)

    def warp(self, form: Form, threadblock: Shape, given: GemmConfig) -> Shape:
        """With few columns the prologue is most of the work, so it gets as many warpgroups as there can be."""
        m, n, k = super().warp(form, threadblock, given)
        return WGMMA_M if n <= 64 else m, n, k

    def pace(self, form: Form, threadblock: Shape, warp: Shape) -> Pace:
        """Only a wide `wgmma` hides much of the prologue."""
        m, _, k = threadblock
        limits = self.multiply_cycles(form, threadblock, warp), m * k * _ELEMENT_CYCLES
        busy = sum([cycles**_OVERLAP for cycles in limits]) ** (1 / _OVERLAP) * (_ALONE if warp == threadblock else 1)
        return Pace(busy, busy, RATES.step)

    def transformed_registers(self, hierarchy: Hierarchy) -> int:
        return int(hierarchy.mainloop.transformed_registers)
