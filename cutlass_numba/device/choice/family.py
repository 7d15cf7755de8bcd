"""What the host needs to know of one kind of kernel."""

from abc import ABC, abstractmethod
from dataclasses import replace
from math import prod
from typing import Any, ClassVar, NamedTuple

from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.device.choice.cost import Pace
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine, Store
from cutlass_numba.device.choice.rates import RATES
from cutlass_numba.device.config import OP_CLASSES, GemmConfig, Shape
from cutlass_numba.device.problem import Arithmetic, Form
from cutlass_numba.epilogue.base import EpilogueBase
from cutlass_numba.errors import ConfigError
from cutlass_numba.kernel.gemm import Gemm
from cutlass_numba.runtime.backends.base import MAX_THREADS
from cutlass_numba.target import Target
from cutlass_numba.threadblock.default_mma_core import DefaultMmaCore

Tile = tuple[int, int]

MAX_REGISTERS = 255
REGISTER_FILE = 65536
WORKING_REGISTERS = 40  # addresses, counters and the epilogue's temporaries
_DOUBLE_MULTIPLY_ADDS = {64: 128, 128: 32}  # in a cycle, by the bits of float64 and of complex128
_SMALL_TILE = 64 * 64
FAMILIES: list["Family"] = []


class Crew(NamedTuple):
    """How a multiprocessor's warps are set to work on tiles of one shape."""

    warp: Shape
    stages: int  # about as many as it will get
    blocks: int = 1  # that those must leave room for
    takes_turns: bool = False


def register(kind: type["Family"]) -> type["Family"]:
    """Adds a family to the search, and its `op_class` to those that a `GemmConfig` takes."""
    FAMILIES.append(kind())
    if kind.op_class not in OP_CLASSES:
        OP_CLASSES.append(kind.op_class)
    return kind


def registers_per_thread(threads: int) -> int:
    """The most that lets `threads` share a multiprocessor. Warps are dealt to its four quarters."""
    warps = -(-threads // (4 * WARP_THREADS)) * 4
    return min(MAX_REGISTERS, REGISTER_FILE // (warps * WARP_THREADS) // 8 * 8)


def instruction_types(arithmetic: Arithmetic) -> tuple:
    """What tables of instructions are looked up by. Fast accumulation is the main loop's business."""
    math = None if arithmetic.math == "fast_accum" else arithmetic.math
    return arithmetic.a, arithmetic.b, arithmetic.accumulator, math


class Family(ABC):
    """One kind of kernel: what it accepts, its tilings, their cost, and how to build and describe it.

    The defaults are for `kernel.Gemm`, in which every warp both loads and multiplies. A `form` here is in the
    kernel's own order of A and B and, but for `priority` and `adapted`, has been adapted.
    """

    op_class: ClassVar[str]
    core: ClassVar[str]  # the class of instruction that `DefaultMmaCore` builds its main loop from
    tiles: ClassVar[tuple[Tile, ...]]  # each is a kernel to compile, so they are few; among equals the first wins
    clusters: ClassVar[tuple[Shape, ...]] = ((1, 1, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
    max_stages: ClassVar[int] = 3
    multicasts: ClassVar[bool] = False  # blocks of a cluster can share their loads
    fills_a_multiprocessor: ClassVar[bool] = False  # so its blocks stay resident, may start early, and store by TMA

    # What it accepts

    @abstractmethod
    def priority(self, form: Form) -> int | None:
        """The families of the highest priority that can run compete by cost. One with None must be asked for."""

    @abstractmethod
    def claims(self, instruction: Shape) -> bool:
        """Whether a configuration that names this instruction, and no `op_class`, means this family's."""

    @abstractmethod
    def instructions(self, arithmetic: Arithmetic, target: Target) -> list[Shape]:
        """The shapes that it has for these types, best first."""

    def adapted(self, form: Form, target: Target) -> Form:
        """With the operands as it needs them. A repacking launch makes up the difference."""
        return form._replace(k_major=(True, True)) if form.bits < 8 else form

    def accepts(self, form: Form) -> bool:
        """Among the families of one `op_class`."""
        return True

    def may_swap(self, form: Form, is_thin: bool) -> bool:
        """Whether the other order of the operands is worth trying. `is_thin` says that the result has few rows."""
        return False

    # Its tilings

    def tiles_for(self, form: Form, given: GemmConfig, machine: Machine) -> list[Tile]:
        """Those whose accumulators leave registers for the operands."""
        most = self.most_accumulators(form) if machine.target.has_cp_async else min(self.most_accumulators(form), 16384)
        return [tile for tile in self.tiles if prod(tile) <= most]

    def most_accumulators(self, form: Form) -> int:
        """In one block."""
        return 131072 // form.partial_bytes // (2 if form.scale_k else 1)

    def tile_k(self, form: Form, tile: Tile, machine: Machine) -> int:
        """Lines of 128 bytes where three stages of them fit and pay, else of 64."""
        blocks = 2 if prod(tile) <= 128 * 128 else 1  # so that 8 warps share a multiprocessor
        is_roomy = machine.target.has_cp_async and machine.shared_bytes >= blocks * 3 * sum(tile) * 128
        is_copied = not form.has_prologue and (form.bits == 16 or (form.bits < 16 and all(form.k_major)))
        line_bytes = 128 if form.bits >= 64 or (is_roomy and is_copied) else 64
        return 8 * line_bytes // form.bits

    def clusters_for(self, form: Form, threadblock: Shape) -> list[Shape]:
        """Large tiles gain little from dividing K, and their clusters leave multiprocessors idle."""
        area = threadblock[0] * threadblock[1]
        return [x for x in self.clusters if x[2] <= 2 or area <= _SMALL_TILE]

    def crews(self, form: Form, threadblock: Shape, given: GemmConfig, machine: Machine) -> list[Crew]:
        """Each that is worth trying, and agrees with `given`."""
        stages = 2 if self.loads_through_registers(form, machine.target) else self.max_stages
        return [Crew(given.warp or self.warp(form, threadblock, given), given.stages or stages)]

    def warp_limits(self, form: Form, given: GemmConfig) -> tuple[Tile, int]:
        """The least tile of a warp, and the most bytes of accumulators that it may have."""
        return (16, 16 if given.instruction in (None, (8, 8, 4)) else 8), 16384

    def warp(self, form: Form, threadblock: Shape, given: GemmConfig) -> Shape:
        """The largest and squarest tile that gives a block at least four warps."""
        (least_m, least_n), most_bytes = self.warp_limits(form, given)
        most = min(most_bytes // form.partial_bytes, threadblock[0] * threadblock[1] / 4)
        m, n = (side & -side for side in threadblock[:2])  # the largest powers of two that divide them
        while m * n > most and (m > least_m or n > least_n):
            if m > least_m and (m >= n or n <= least_n):
                m //= 2
            else:
                n //= 2
        return m, n, threadblock[2]

    def instruction(self, shapes: list[Shape], warp: Shape) -> Shape:
        """The best that divides the warp's tile. Two to a tile of K let one's operands load during the other."""
        fitting = [shape for shape in shapes if not any(whole % part for whole, part in zip(warp, shape, strict=True))]
        return next((shape for shape in fitting if 2 * shape[2] <= warp[2]), (fitting or shapes)[0])

    def stages(self, hierarchy: Hierarchy) -> int:
        """As many as help and fit, given the hierarchy with two."""
        loop, machine = hierarchy.mainloop, hierarchy.machine
        most, room = self.max_stages, machine.shared_bytes
        if self.loads_through_registers(hierarchy.form, machine.target):
            most = 2
        elif loop.threads <= 128 and 3 * loop.stage.stride_bytes <= machine.shared_bytes_each(2):
            room = machine.shared_bytes_each(2)
        return max(1, min(most, room // loop.stage.stride_bytes))

    def loads_through_registers(self, form: Form, target: Target) -> bool:
        """Then one tile is under way at a time, and two stages are enough."""
        return form.has_prologue or not target.has_cp_async or (form.bits <= 8 and not any(form.k_major))

    # Their cost

    def multiply_cycles(self, form: Form, threadblock: Shape, warp: Shape) -> float:
        """For one tile of K on one multiprocessor, counting the reads from shared memory that feed it."""
        shared_cycles = prod(threadblock) * form.bits / 8 * (1 / warp[0] + 1 / warp[1]) / 128
        idle = max(1, 4 * warp[0] * warp[1] / (threadblock[0] * threadblock[1]))  # fewer than 4 warps leave cores idle
        return self.core_cycles(form, prod(threadblock), shared_cycles) * idle

    def core_cycles(self, form: Form, multiply_adds: int, shared_cycles: float) -> float:
        """Tensor cores hide half of the time that their operands take to arrive."""
        each_cycle = _DOUBLE_MULTIPLY_ADDS.get(form.bits, 1300 * 16 / form.bits)
        return multiply_adds / each_cycle + shared_cycles / 2

    def pace(self, form: Form, threadblock: Shape, warp: Shape) -> Pace:
        m, n, k = threadblock
        lines = list(zip((m, n), form.stored, form.k_major, strict=True))
        loading = RATES.prologue_element * k * sum(side for side, stored, _ in lines if stored is not None)
        if form.bits == 8:
            loading += RATES.transposed_element * k * sum(side for side, _, k_major in lines if not k_major)
        busy = self.multiply_cycles(form, threadblock, warp) + RATES.copied_byte * (m + n) * k * form.bits / 8
        resident = max(1, min(4, self.most_accumulators(form) // (m * n)))
        if not form.has_prologue:
            return Pace(busy + loading, busy + loading, 0, resident)
        busy += 2 * loading
        return Pace(busy, busy, RATES.register_step, resident)

    def scalar_multiply_adds(self, config: Any) -> int | None:
        """Those of one warp's instruction, unless it is a tensor core's."""
        return None

    # Building it

    def mainloop(self, config: Any, form: Form, target: Target) -> Any:
        """Raises `ConfigError` if the shapes do not fit together."""
        if form.scale_k and form.scale_k % config.threadblock[2]:
            raise ConfigError(
                f"the K of threadblock={config.threadblock} must divide the {form.scale_k} that share a scale"
            )
        a, b, accumulator, math, _ = form.arithmetic
        shapes = config.threadblock, config.warp, config.instruction, config.stages
        rest = target, math, config.cluster[:2], form.stored
        core = DefaultMmaCore(self.core, (a, b), accumulator, form.k_major, *shapes, *rest, gathers=form.gathers)
        return (replace(core, scales_tiles=True) if form.scale_k else core).mainloop

    def teams(self, hierarchy: Hierarchy) -> int:
        """As in `Hierarchy`."""
        return 1

    def epilogue(self, hierarchy: Hierarchy, store: Store) -> EpilogueBase:
        return hierarchy.staged_epilogue(store)

    def kernel(self, hierarchy: Hierarchy, epilogue: EpilogueBase) -> Any:
        return Gemm(hierarchy.mainloop, epilogue)

    def operands(self, extent: tuple, a: Any, b: Any) -> tuple:
        """The kernel's arguments before its scheduler."""
        return extent, a, b

    def accumulator_registers(self, hierarchy: Hierarchy) -> int:
        return int(hierarchy.mainloop.layout.words * (2 if hierarchy.form.scale_k else 1))

    def room_for_accumulators(self, hierarchy: Hierarchy) -> int:
        """They may spill, and are then only slow."""
        return 2 * MAX_REGISTERS

    def fragment_bytes(self, hierarchy: Hierarchy) -> int:
        """Of a warp's A and B for one step of K."""
        warp = hierarchy.mainloop.warp
        return sum(x.extent * warp.k_step * x.tile.element_bits // 8 for x in (warp.a, warp.b))

    def operand_registers(self, hierarchy: Hierarchy) -> int:
        """Two steps' fragments, and what the loaders hold of a tile."""
        loop = hierarchy.mainloop
        held_bytes = sum(prod(x.shape) * x.element_bits // 8 for x in (loop.loader_a, loop.loader_b) if not x.is_async)
        return int(2 * self.fragment_bytes(hierarchy) // WARP_THREADS + held_bytes // loop.threads) // 4

    def min_blocks(self, hierarchy: Hierarchy, kernel: Any) -> int:
        """How many blocks the assembler should leave room for on a multiprocessor, at no risk of spills."""
        needed = self.accumulator_registers(hierarchy) + self.operand_registers(hierarchy) + WORKING_REGISTERS
        most = min(4, MAX_THREADS // kernel.threads, hierarchy.machine.blocks_that_fit(kernel.shared_bytes))
        return max((n for n in range(2, most + 1) if registers_per_thread(n * kernel.threads) >= needed), default=1)

    # Describing it

    def describe_warps(self, hierarchy: Hierarchy) -> tuple[str, str]:
        """What the level below the block is called, and how many a block has."""
        return "warp", f"{hierarchy.warps} to a block"

    def describe_instruction(self, hierarchy: Hierarchy) -> str:
        return str(hierarchy.mainloop.warp.atom.opcode)
