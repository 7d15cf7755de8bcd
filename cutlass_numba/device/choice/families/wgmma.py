"""Kernels on Hopper's `wgmma` whose tiles pass through registers, to be transposed or changed by a prologue."""

from typing import ClassVar

from cutlass_numba import dtypes
from cutlass_numba.arch.warp import WARPGROUP_WARPS
from cutlass_numba.arch.wgmma import WGMMA_M, WGMMA_MAX_N, WGMMA_TYPES, wgmma_k
from cutlass_numba.device.choice.family import (
    Family,
    Tile,
    instruction_types,
    register,
    registers_per_thread,
)
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Arithmetic, Form
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.target import Target
from cutlass_numba.threadblock.default_mma_core import takes_tma

_READ_IN_ANY_LAYOUT = (dtypes.float16, dtypes.bfloat16, dtypes.int8, dtypes.uint8)
_OTHER_REGISTERS = 24  # the fewest that a thread needs beside its accumulators
_INSTRUCTION_REGISTERS, _A_REGISTERS = 26, 4  # what ptxas asks for beside one instruction's, and for an A in registers


def suits_tma(form: Form) -> bool:
    return takes_tma(form.arithmetic.a, form.k_major, form.stored, form.gathers)


@register
class Wgmma(Family):
    """The other families of this instruction derive from it."""

    op_class = core = "wgmma"
    tiles: ClassVar[tuple[Tile, ...]] = (
        *((64, n) for n in (64, 16, 32, 128, 256)),
        *((128, n) for n in (16, 32, 64, 96, 128, 160, 192, 208, 256)),
        (192, 128),
        (192, 192),
        (256, 128),
    )

    def priority(self, form: Form) -> int:
        return 2

    def claims(self, instruction: Shape) -> bool:
        return instruction[0] == WGMMA_M

    def instructions(self, arithmetic: Arithmetic, target: Target) -> list[Shape]:
        """N is left at its largest."""
        is_known = target.has_wgmma and instruction_types(arithmetic) in WGMMA_TYPES
        return [(WGMMA_M, WGMMA_MAX_N, wgmma_k(arithmetic.a))] if is_known else []

    def adapted(self, form: Form, target: Target) -> Form:
        if form.arithmetic.a == dtypes.float32 and suits_tma(form):  # A can go through registers
            return form._replace(k_major=(form.k_major[0], True))
        is_any = form.arithmetic.a in _READ_IN_ANY_LAYOUT and form.scale_k is None
        return form if is_any else form._replace(k_major=(True, True))

    def accepts(self, form: Form) -> bool:
        return not suits_tma(form)

    def may_swap(self, form: Form, is_thin: bool) -> bool:
        """M is 64 or more, and N as little as 8. Only A can come from registers, for a prologue or to save a repack."""
        saves_a_repack = form.arithmetic.a == dtypes.float32 and form.k_major[0] != form.k_major[1]
        return is_thin or saves_a_repack or form.has_prologue

    def tiles_for(self, form: Form, given: GemmConfig, machine: Machine) -> list[Tile]:
        if given.instruction is not None:
            tiles = [(WGMMA_M, given.instruction[1]), (2 * WGMMA_M, given.instruction[1])]
        elif form.bits == 16 and not form.k_major[1]:  # lines narrower than 128 bytes slow the loads down
            tiles = [(m, n) for m, n in self.tiles if n % 64 == 0 or 64 % n == 0]
        else:
            tiles = list(self.tiles)
        return [tile for tile in tiles if self.can_load(form, tile)]

    def can_load(self, form: Form, tile: Tile) -> bool:
        """The loaders divide only powers of two evenly.

        A tile of 256 columns spills if one warpgroup loads it all, or with two transposes under way.
        """
        spills = tile[1] == WGMMA_MAX_N and (tile[0] == WGMMA_M or not any(form.k_major))
        return all(side.bit_count() == 1 for side in tile) and not spills

    def tile_k(self, form: Form, tile: Tile, machine: Machine) -> int:
        return 8 * 128 // form.bits  # one swizzled line

    def warp(self, form: Form, threadblock: Shape, given: GemmConfig) -> Shape:
        m, n, k = threadblock
        rows = m // 2 if m % 128 == 0 and m > 128 else WGMMA_M
        return rows, n // ceil_div(n, WGMMA_MAX_N), k

    def instruction(self, shapes: list[Shape], warp: Shape) -> Shape:
        return WGMMA_M, min(warp[1], WGMMA_MAX_N), shapes[0][2]

    def loads_through_registers(self, form: Form, target: Target) -> bool:
        return True

    def multiply_cycles(self, form: Form, threadblock: Shape, warp: Shape) -> float:
        m, n, k = threadblock
        return m / WGMMA_M * (k * form.bits / 256) * n / 2  # an instruction takes a cycle for two columns

    def accumulator_registers(self, hierarchy: Hierarchy) -> int:
        """fp8 sums a stretch of K in a second set."""
        return int(hierarchy.mainloop.layout.words * (2 if hierarchy.mainloop.promote else 1))

    def registers(self, hierarchy: Hierarchy) -> int:
        """What a thread with accumulators has for them and for its own work."""
        return registers_per_thread(hierarchy.mainloop.threads)

    def room_for_accumulators(self, hierarchy: Hierarchy) -> int:
        """They cannot spill. One instruction's must also fit in what a thread has before any registers are traded."""
        config, form = hierarchy.config, hierarchy.form
        holds_a = form.has_prologue or (form.bits == 32 and not form.k_major[0])
        for_one = registers_per_thread(hierarchy.kernel().threads) - _INSTRUCTION_REGISTERS - _A_REGISTERS * holds_a
        instructions = config.warp[0] * config.warp[1] // (WGMMA_M * config.instruction[1])
        sets = self.accumulator_registers(hierarchy) // hierarchy.mainloop.layout.words
        return int(min(self.registers(hierarchy) - _OTHER_REGISTERS, for_one * instructions * sets))

    def fragment_bytes(self, hierarchy: Hierarchy) -> int:
        return 0  # it reads shared memory

    def describe_warps(self, hierarchy: Hierarchy) -> tuple[str, str]:
        return "warpgroup", f"{hierarchy.warps // WARPGROUP_WARPS} to a block"
