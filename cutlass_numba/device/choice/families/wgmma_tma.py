"""Hopper's fastest kernels: persistent, with a producer warp that feeds `wgmma` by TMA."""

from dataclasses import replace
from typing import Any

from cutlass_numba.device.choice.cost import Pace
from cutlass_numba.device.choice.families.wgmma import Wgmma, suits_tma
from cutlass_numba.device.choice.family import WORKING_REGISTERS, Crew, Tile, register, registers_per_thread
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine, Store
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Form
from cutlass_numba.dtypes import FLOAT8, sizeof_bits
from cutlass_numba.epilogue.base import EpilogueBase
from cutlass_numba.epilogue.staged import SLAB_COLUMNS
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.kernel import ping_pong
from cutlass_numba.kernel.gemm_warp_specialized import GemmWarpSpecialized, roles_for
from cutlass_numba.kernel.warp_specialized import WarpSpecialized
from cutlass_numba.runtime import ACCESS_ALIGNMENT

_BARRIER_BYTES = 256
_MOST_PREFETCH_REGISTERS = 72  # in which an epilogue holds its inputs while the last products finish
_DESCRIPTOR_REGISTERS = 16
_BY_16 = [(m, n) for m, most in ((64, 256), (128, 256), (192, 192), (256, 192)) for n in range(16, most + 1, 16)]
# Where 8 columns are a good part of a tile.
_BY_8 = [(m, n) for m in (128, 192, 256) for n in range(72, 176, 16)] + [(64, n) for n in range(24, 80, 16)]
_SHARING_CLUSTERS = (1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 2, 1), (4, 1, 1), (1, 4, 1)
_OF_A_STACK = (1, 1, 1), (1, 2, 1)  # blocks above each other may be in different groups
_SWIZZLE_LINES = 8  # the least that one block can load for the others
_LEAST_SHARED_STAGES = 5  # with which a block may share a multiprocessor
_WITH_GAPS = 1.45  # times as long, if no other warpgroup fills the gaps between tiles of K
_WITHOUT_SPARE = 1.7  # times as long for an epilogue that cannot load ahead
_TURNS_BYTES = 16384  # in which two warpgroups that take turns stage their results


def _promotes(form: Form) -> bool:
    return form.arithmetic.a in FLOAT8 and form.arithmetic.math != "fast_accum"


def _gathers_a(form: Form) -> bool:
    """Whether a float32 A passes through registers, as `wgmma` cannot read it by columns."""
    return form.bits == 32 and not form.k_major[0]


def _has_gaps(form: Form) -> bool:
    """Whether a warpgroup leaves the tensor cores idle between its tiles of K."""
    return bool(form.has_prologue or form.scale_k or _promotes(form) or _gathers_a(form))


def _suits_turns(form: Form, threadblock: Shape) -> bool:
    """Whether one warpgroup can hold the tile, and keep the tensor cores busy with no other to fill its gaps."""
    m, n, _ = threadblock
    return not _has_gaps(form) and m <= 128 and 64 * 128 <= m * n <= 128 * 192


def _has_spare(form: Form, warp: Shape) -> bool:
    """Whether a warpgroup with this tile has the registers to load ahead what its epilogue reads."""
    return form.is_light or warp[0] * warp[1] <= 128 * 128


def _roles(hierarchy: Hierarchy, trades_registers: bool) -> WarpSpecialized:
    return roles_for(hierarchy.mainloop, trades_registers, hierarchy.teams > 1)


@register
class WgmmaTma(Wgmma):
    tiles = tuple(dict.fromkeys([*Wgmma.tiles, *_BY_16, *_BY_8]))
    clusters = (*_SHARING_CLUSTERS, *[(1, 1, deep) for deep in (2, 4, 8)])
    max_stages = 16
    multicasts = True
    fills_a_multiprocessor = True

    def accepts(self, form: Form) -> bool:
        return suits_tma(form) and not (form.has_prologue or form.scale_k)

    def can_load(self, form: Form, tile: Tile) -> bool:
        return True

    def tiles_for(self, form: Form, given: GemmConfig, machine: Machine) -> list[Tile]:
        tiles = super().tiles_for(form, given, machine)
        if given.instruction is not None:
            return tiles
        tallest = 128 if _gathers_a(form) else 256  # taller ones lose a quarter of the speed
        widest = 176 if _promotes(form) else 256  # or the second set of accumulators spills
        fitting = [(m, n) for m, n in tiles if m <= tallest and n <= widest]
        return [(m, n) for m, n in fitting if _has_spare(form, self.warp(form, (m, n, 0), given))]

    def may_swap(self, form: Form, is_thin: bool) -> bool:
        """M comes in steps of 64 and N in steps of 16, so the other order may fit the sizes better."""
        return is_thin or not form.scale_k

    def clusters_for(self, form: Form, threadblock: Shape) -> list[Shape]:
        clusters = [x for x in self.clusters if x in _OF_A_STACK or not form.is_stacked]
        return [x for x in clusters if not form.k_major[1] or threadblock[1] % (_SWIZZLE_LINES * x[0]) == 0]

    def crews(self, form: Form, threadblock: Shape, given: GemmConfig, machine: Machine) -> list[Crew]:
        """Room for a second block lets the next kernel start early, but halves the stages."""
        m, n, k = threadblock
        bits_a, bits_b = [form.bits if dtype is None else sizeof_bits(dtype) for dtype in form.stored]
        stage_bytes = (m * bits_a + n * bits_b) * k // 8
        slab_bytes = min(n & -n, SLAB_COLUMNS) * form.partial_bytes  # for each row

        def crew(warp: Shape, blocks: int) -> Crew:
            takes_turns = warp == threadblock and _suits_turns(form, threadblock)
            staging_bytes = _TURNS_BYTES if takes_turns else min(m, 128) * slab_bytes
            stages = min(self.max_stages, (machine.shared_bytes_each(blocks) - staging_bytes) // stage_bytes)
            return Crew(warp, given.stages or stages, blocks, takes_turns)

        usual = given.warp or self.warp(form, threadblock, given)
        crews = [crew(usual, 1)]
        if _suits_turns(form, threadblock) and given.warp is None and usual != threadblock:
            crews.append(crew(threadblock, 1))
        if given.stages is None and not form.has_prologue and crew(usual, 2).stages >= _LEAST_SHARED_STAGES:
            crews.append(crew(usual, 2))
        return crews

    def pace(self, form: Form, threadblock: Shape, warp: Shape) -> Pace:
        busy = self.multiply_cycles(form, threadblock, warp)
        if warp == threadblock and _has_gaps(form):
            busy *= _WITH_GAPS
        return Pace(busy, busy, 0, is_wgmma=True, epilogue=1 if _has_spare(form, warp) else _WITHOUT_SPARE)

    def teams(self, hierarchy: Hierarchy) -> int:
        config, loop = hierarchy.config, hierarchy.mainloop
        is_alone = config.warp == config.threadblock and config.cluster[2] == 1  # and has more than one tile
        has_room = loop.shared_bytes + _TURNS_BYTES + _BARRIER_BYTES <= hierarchy.machine.shared_bytes
        return ping_pong.WARPGROUPS if is_alone and has_room and _suits_turns(hierarchy.form, config.threadblock) else 1

    def stages(self, hierarchy: Hierarchy) -> int:
        room = hierarchy.machine.shared_bytes - _BARRIER_BYTES
        if hierarchy.config.cluster[2] == 1:  # otherwise a block has one tile, and its epilogue reuses the stages
            room -= hierarchy.staged_epilogue(Store()).shared_bytes
        return max(1, min(self.max_stages, room // hierarchy.mainloop.stage.stride_bytes))

    def transformed_registers(self, hierarchy: Hierarchy) -> int:
        """Those in which a prologue leaves a tile of A."""
        return 0

    def trades_registers(self, hierarchy: Hierarchy) -> bool:
        """Whether the producer must be a whole warpgroup, which gives its registers to the others."""
        needed = self.accumulator_registers(hierarchy) + self.transformed_registers(hierarchy) + 1.5 * WORKING_REGISTERS
        is_tight = needed > registers_per_thread(_roles(hierarchy, False).threads)
        return is_tight and _roles(hierarchy, True).registers is not None

    def registers(self, hierarchy: Hierarchy) -> int:
        roles = _roles(hierarchy, self.trades_registers(hierarchy))
        own = roles.registers[1] if roles.registers else registers_per_thread(roles.threads)
        return own - self.transformed_registers(hierarchy)

    def operand_registers(self, hierarchy: Hierarchy) -> int:
        return _DESCRIPTOR_REGISTERS + self.transformed_registers(hierarchy)

    def min_blocks(self, hierarchy: Hierarchy, kernel: Any) -> int:
        return 1 if self.trades_registers(hierarchy) else super().min_blocks(hierarchy, kernel)

    def epilogue(self, hierarchy: Hierarchy, store: Store) -> EpilogueBase:
        """By TMA where it can be, with as many buffers as shared memory has room for."""
        loop, machine, staged = hierarchy.mainloop, hierarchy.machine, hierarchy.staged_epilogue(store)
        if store.bulk_dtypes is None or any(x.itemsize > 4 for x in store.bulk_dtypes) or hierarchy.shares_k:
            return staged
        if store.parts != 1 + hierarchy.is_paired:  # a thread must hold all the parts of each of its results
            return staged
        spare = 0 if loop.promote else max(0, self.registers(hierarchy) - loop.layout.words - WORKING_REGISTERS)
        spare = min(spare, _MOST_PREFETCH_REGISTERS)
        bulk = TmaEpilogue(hierarchy.layout, hierarchy.warps, store.bulk_dtypes, 1, spare, store.is_transposed)
        if hierarchy.is_paired:
            bulk = replace(bulk, layout=hierarchy.results_layout, paired=hierarchy.layout)
        if any(tile.panel_bytes < ACCESS_ALIGNMENT for tile in bulk.tiles):
            return staged
        least = hierarchy.kernel()
        each_bytes = machine.shared_bytes_each(machine.blocks_that_fit(least.shared_bytes))
        room_bytes = each_bytes - least.shared_bytes + least.epilogue.shared_bytes
        buffers = min(max(1, bulk.stores), room_bytes // bulk.shared_bytes)
        return replace(bulk, buffers=buffers) if buffers else staged

    def kernel(self, hierarchy: Hierarchy, epilogue: EpilogueBase) -> Any:
        trades_registers = self.trades_registers(hierarchy)
        return GemmWarpSpecialized(hierarchy.mainloop, epilogue, trades_registers, hierarchy.teams > 1)

    def operands(self, extent: tuple, a: Any, b: Any) -> tuple:
        return a, b  # their tensor maps know the extent

    def describe_warps(self, hierarchy: Hierarchy) -> tuple[str, str]:
        level, count = super().describe_warps(hierarchy)
        count += " that take tiles in turn" * (hierarchy.teams > 1)
        return level, f"{count}, fed by a producer warp"

    def describe_instruction(self, hierarchy: Hierarchy) -> str:
        return str(hierarchy.mainloop.warpgroup.atom.opcode)
