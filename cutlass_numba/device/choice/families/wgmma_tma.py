"""Hopper's fastest kernels: persistent, with a producer warp that feeds `wgmma` by TMA."""

from dataclasses import replace
from typing import Any

from cutlass_numba.device.choice.families.wgmma import Wgmma, suits_tma
from cutlass_numba.device.choice.family import WORKING_REGISTERS, Tile, register, registers_per_thread
from cutlass_numba.device.choice.hierarchy import Hierarchy, Store
from cutlass_numba.device.problem import Form
from cutlass_numba.epilogue.base import EpilogueBase
from cutlass_numba.epilogue.tma import TmaEpilogue
from cutlass_numba.kernel.gemm_warp_specialized import GemmWarpSpecialized, roles_for
from cutlass_numba.runtime import ACCESS_ALIGNMENT

_BARRIER_BYTES = 256
_MOST_PREFETCH_REGISTERS = 72  # in which an epilogue holds its inputs while the last products finish
_DESCRIPTOR_REGISTERS = 16


@register
class WgmmaTma(Wgmma):
    clusters = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 1, 4), (1, 1, 8))
    max_stages = 8
    multicasts = True
    fills_a_multiprocessor = True

    def accepts(self, form: Form) -> bool:
        return suits_tma(form) and not (form.has_prologue or form.scale_k)

    def can_load(self, form: Form, tile: Tile) -> bool:
        return True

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
        is_tight = needed > registers_per_thread(roles_for(hierarchy.mainloop, False).threads)
        return is_tight and roles_for(hierarchy.mainloop, True).registers is not None

    def registers(self, hierarchy: Hierarchy) -> int:
        roles = roles_for(hierarchy.mainloop, self.trades_registers(hierarchy))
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
        return GemmWarpSpecialized(hierarchy.mainloop, epilogue, self.trades_registers(hierarchy))

    def operands(self, extent: tuple, a: Any, b: Any) -> tuple:
        return a, b  # their tensor maps know the extent

    def describe_warps(self, hierarchy: Hierarchy) -> tuple[str, str]:
        level, count = super().describe_warps(hierarchy)
        return level, f"{count}, fed by a producer warp"

    def describe_instruction(self, hierarchy: Hierarchy) -> str:
        return str(hierarchy.mainloop.warpgroup.atom.opcode)
