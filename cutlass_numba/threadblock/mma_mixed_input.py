"""Hopper's main loop with a prologue: TMA brings A as it is stored, and it changes in the registers of `wgmma`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, shared_load
from cutlass_numba.arch.permute import prmt
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.arch.wgmma import WGMMA_M, pin_registers, wgmma_wait
from cutlass_numba.compiler import DeviceInt, Fragment, Pointer, device_function, rolled, select, unroll
from cutlass_numba.dtypes import sizeof_bits
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline
from cutlass_numba.transform.lookahead import ROUND_TILES, SAME_ROWS, Lookahead, Team, begin_round
from cutlass_numba.transform.prologue import Prologue
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.transform.tma_loader import TransformedTmaTensor
from cutlass_numba.warp.accumulator import Accumulator

PAIR_PERIOD = 8  # a lane has two neighbours out of every 8 elements along K, and one row out of every 8
_STEP_K = 2 * PAIR_PERIOD  # of one instruction
_MOST_PART_REGISTERS = 32  # longer parts have fewer waits between them, and two are alive at once
_MOST_SHARED_BITS = 256  # of an array, for one row of a tile: a team's lanes hold them twice
_NIBBLE_RUN = 2 * MAX_ACCESS_BYTES
_NARROW_N = 64


@dataclass(frozen=True)
class MmaMixedInput(MmaWarpSpecialized):
    """For a multiply of 16-bit floats. Each register of A is a pair along K, and a lane's lie at `rows` x `pairs`."""

    @cached_property
    def rows(self) -> tuple[int, ...]:
        return tuple(m + half for m in range(0, self.warpgroup.shape[0], WGMMA_M) for half in (0, PAIR_PERIOD))

    @cached_property
    def parts(self) -> tuple[range, ...]:
        """Where a tile's instructions start along K. Each part is prepared while the one before is multiplied."""
        depth = self.shape[2]
        most = min(depth // 2, _MOST_PART_REGISTERS * PAIR_PERIOD // len(self.rows)) if self.stages > 1 else 0
        size = max((size for size in range(_STEP_K, most + 1, _STEP_K) if depth % size == 0), default=depth)
        return tuple(range(first, first + size, _STEP_K) for first in range(0, depth, size))

    @property
    def transformed_registers(self) -> int:
        """Those in which a lane holds A."""
        return len(self.places(self.parts[0])) * min(2, len(self.parts))

    @device_function
    def patch(self, a: TransformedTmaTensor, batch: tuple, row: DeviceInt, span: int) -> Patch:
        """Where a lane reads, for the first tile of K, an array that has one element for each `span` of it."""
        count, length = self.shape[2] // span, (a.extent[1] - 1) // span + 1
        if span > 1:
            return Patch(batch, row, 0, a.extent[0] - row, length, self.rows, (0,), count)
        own, steps = 2 * (lane_index() % 4), tuple([k + e for k in unroll(0, count, PAIR_PERIOD) for e in (0, 1)])
        return Patch(batch, row, own, a.extent[0] - row, length - own, self.rows, steps, 1)

    @device_function
    def lookahead(self, a: TransformedTmaTensor, position: int, work: Any, row: DeviceInt) -> Lookahead | None:
        """For one of the prologue's inputs, if that is an array."""
        x, span = a.prologue.inputs[position], a.spans[position]
        if not isinstance(x, GlobalTensor):
            return None
        count = self.shape[2] // span
        team = SAME_ROWS if span > 1 and count * sizeof_bits(x.dtype) <= _MOST_SHARED_BITS else Team()
        return Lookahead.of(x, self.patch(a, work.batch, row, span), count, team, work.k_first)

    @device_function
    def lines(self, a: TransformedTmaTensor, fetched: Any) -> Any:
        """For each of the lane's rows and each input, its values along the tile's K."""
        lines: list[list[Any]] = [[] for _ in self.rows]
        for x, span, loads in zip(a.prologue.inputs, a.spans, fetched, strict=True):
            patch = self.patch(a, (), 0, span)
            for i, line in enumerate(lines):
                runs = unroll(len(patch.column_steps))
                line.append(x if loads is None else [v for j in runs for v in x.values(loads, patch, i, j)])
        return lines

    @device_function
    def stored_pair(self, stage: Pointer, origin: DeviceInt, m: int, k: int) -> DeviceInt:
        """The two elements as they are stored, with nothing above them."""
        tile, bits = self.loader_a.tile, self.loader_a.tile.element_bits
        if self.loader_a.k_major:
            return shared_load(stage.offset_bytes(tile.step(origin, k, m)), 2 * bits // 8)[0]
        words = [shared_load(stage.offset_bytes(tile.step(origin, m, k + e)), -(-bits // 8))[0] for e in unroll(2)]
        if bits == 4:  # two rows share a byte
            words = [word >> np.uint32(lane_index() // 4 % 2 * 4) & 15 for word in words]
        return words[0] | words[1] << bits

    def reads_runs(self, prologue: Prologue) -> bool:
        """Whether a lane loads 32 nibbles to pick out its 4 bytes. That spares shared memory, for one `prmt` each.

        It pays where `wgmma` reads a wide B from there, or where shuffles take the same path.
        """
        has_runs = self.loader_a.k_major and self.loader_a.tile.element_bits == 4
        return has_runs and self.parts[0].stop % _NIBBLE_RUN == 0 and (prologue.shuffles or self.shape[1] > _NARROW_N)

    @device_function
    def stored_pairs(self, stage: Pointer, row: DeviceInt, part: range, in_runs: bool) -> list[DeviceInt]:
        """Those at a part's `places`, for the lane whose first is that `row` of the tile."""
        tile, in_quad = self.loader_a.tile, lane_index() % 4
        if not in_runs:
            origin = (
                tile.offset_bytes(2 * in_quad, row) if self.loader_a.k_major else tile.offset_bytes(row, 2 * in_quad)
            )
            return [self.stored_pair(stage, origin, self.rows[i], k) for i, k in self.places(part)]
        origin, words = tile.offset_bytes(0, row), []
        for m in self.rows:
            runs = [stage.offset_bytes(tile.step(origin, k, m)) for k in unroll(part.start, part.stop, _NIBBLE_RUN)]
            words.append([word for run in runs for word in shared_load(run, MAX_ACCESS_BYTES)])
        return [prmt(words[i][(k - part.start) // PAIR_PERIOD], 0, 0x4440 + in_quad) for i, k in self.places(part)]

    @device_function
    def register(self, prologue: Prologue, spans: tuple, line: Any, stored: DeviceInt, k: int) -> DeviceInt:
        """That of the pair at `k`, given what `lines` has for its row."""
        columns: list[Any] = []
        for x, span, values in zip(prologue.inputs, spans, line, strict=True):
            if not isinstance(x, GlobalTensor):
                columns.append((x, x))
            elif span > 1:
                columns.append([values[k // span]] * 2)
            else:
                columns.append(values[2 * (k // PAIR_PERIOD) :][:2])
        return prologue.pair(stored, columns, (self.loader_a.dtype, self.warpgroup.atom.a))

    def places(self, part: range) -> list[tuple[int, int]]:
        """The row's number and the K of each of a part's registers, in the order in which `wgmma` takes them."""
        firsts = range(0, len(self.rows), 2)
        return [(i + down, k + on) for k in part for i in firsts for on in (0, PAIR_PERIOD) for down in (0, 1)]

    @device_function
    def start(self, registers: Fragment, words: Fragment, from_b: Pointer, part: range, k_left: DeviceInt) -> None:
        """Starts one part's instructions. Past the end of K, A is zero whatever the prologue gave."""
        if k_left < part.stop:
            for i, (_, k) in enumerate(self.places(part)):
                inside = k_left - 2 * (lane_index() % 4) - k
                words[i] = select(inside > 1, words[i], select(inside > 0, words[i] & 0xFFFF, 0))
        pin_registers(words)
        each = 2 * len(self.rows)
        operands = [[words[i : i + 4] for i in unroll(j, j + each, 4)] for j in unroll(0, len(words), each)]
        self.warpgroup.start(registers, operands, from_b, first_k=part.start)

    @device_function
    def consume_work(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, a: Any, work: Any
    ) -> Accumulator:
        registers, (top, column) = self.layout.zeros(), self.origin_of(warp)
        row, end = top + lane_index() // 4, work.k_first + work.k_tiles
        prologue = a.prologue.for_whole_warps(self.warpgroup.atom.a)
        ahead = [self.lookahead(a, i, work, work.row + row) for i in unroll(len(a.spans))]
        overlaps, previous = len(self.parts) > 1, 0
        pin_registers(registers)
        for first in rolled(work.k_first, end, ROUND_TILES):
            begin_round(ahead, first)
            for k_tile in rolled(first, min(first + ROUND_TILES, end)):
                lines = self.lines(a, [None if x is None else x.take(k_tile) for x in ahead])
                ring.wait(state)
                from_a, from_b = self.tiles_at(shared, state.stage, 0, column)
                for part in self.parts:
                    stored = self.stored_pairs(from_a, row, part, self.reads_runs(prologue))
                    words = Fragment(np.uint32, len(stored))
                    for j, (i, k) in enumerate(self.places(part)):
                        words[j] = self.register(prologue, a.spans, lines[i], stored[j], k)
                    self.start(registers, words, from_b, part, a.extent[1] - k_tile * self.shape[2])
                    wgmma_wait(int(overlaps))
                    if overlaps and part.start == 0 and k_tile > work.k_first:
                        ring.release(previous)
                if not overlaps:
                    ring.release(state.stage)
                previous = state.stage
                state.advance()
        wgmma_wait(0)
        pin_registers(registers)
        if overlaps:
            ring.release(previous)
        return Accumulator(self.layout, registers, (top, column))
