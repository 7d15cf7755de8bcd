"""Kernels on ordinary cores, which take any type."""

from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.fma import scalar_atoms
from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.device.choice.cost import Pace
from cutlass_numba.device.choice.family import (
    Family,
    Tile,
    register,
)
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Arithmetic, Form
from cutlass_numba.target import Target
from cutlass_numba.thread.mma import MmaDp4a, MmaHalf2

_OPCODES = {MmaDp4a: "dp4a", MmaHalf2: "fma.rn.f16x2"}


@register
class Simt(Family):
    op_class = core = "simt"
    tiles = ((64, 64), (32, 32), (64, 128), (128, 128), (32, 64), (32, 128))

    def priority(self, form: Form) -> int:
        return 0

    def claims(self, instruction: Shape) -> bool:
        return instruction[0] < 8

    def instructions(self, arithmetic: Arithmetic, target: Target) -> list[Shape]:
        atoms = scalar_atoms(arithmetic.a, arithmetic.b, arithmetic.accumulator)
        return [*(atom.shape for atom in atoms if atom.shape[2] > 1), (1, 1, 1)]

    def adapted(self, form: Form, target: Target) -> Form:
        if form.bits >= 8:
            return form
        math = None if form.arithmetic.math == "and_popc" else form.arithmetic.math  # which is the product of bits
        return form._replace(arithmetic=form.arithmetic._replace(a=dtypes.int8, b=dtypes.int8, math=math))

    def most_accumulators(self, form: Form) -> int:
        return super().most_accumulators(form) // 2

    def tile_k(self, form: Form, tile: Tile, machine: Machine) -> int:
        if form.bits == 8:  # dp4a takes four at a time
            return 32
        is_tight = form.bits > 32 or (form.bits == 16 and min(tile) > 64)  # for registers
        return 8 if is_tight else 16

    def warp_limits(self, form: Form, given: GemmConfig) -> tuple[Tile, int]:
        return (8, 8), 16384 if form.arithmetic.a == dtypes.float32 else 8192

    def loads_through_registers(self, form: Form, target: Target) -> bool:
        return super().loads_through_registers(form, target) or form.arithmetic.a != dtypes.float32

    def core_cycles(self, form: Form, multiply_adds: int, shared_cycles: float) -> float:
        arithmetic = form.arithmetic
        cores = 128 * 4 / form.partial_bytes
        return multiply_adds * (2 if dtypes.is_complex(arithmetic.a) else 1) / cores + 4 * shared_cycles

    def pace(self, form: Form, threadblock: Shape, warp: Shape) -> Pace:
        pace = super().pace(form, threadblock, warp)
        is_large = warp[0] * warp[1] >= 64 * 64  # four warps of that size need a second block to fill their gaps
        return pace._replace(busy_alone=1.8 * pace.busy) if is_large else pace

    def scalar_multiply_adds(self, config: Any) -> int:
        return WARP_THREADS * prod(config.instruction)

    def fragment_bytes(self, hierarchy: Hierarchy) -> int:
        warp = hierarchy.mainloop.warp
        return WARP_THREADS * sum(warp.thread.shape) * max(hierarchy.form.arithmetic.a.itemsize, warp.k_step) // 2

    def describe_instruction(self, hierarchy: Hierarchy) -> str:
        thread = hierarchy.mainloop.warp.thread
        return f"{_OPCODES.get(type(thread), 'multiply-add')}, {' x '.join(map(str, thread.shape))} to a thread"
