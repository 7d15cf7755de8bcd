"""Hopper's main loop with a prologue: TMA brings A as it is stored, and it changes in the registers of `wgmma`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cutlass_numba.arch.memory import shared_load
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.arch.wgmma import WGMMA_M, pin_registers, wgmma_wait
from cutlass_numba.compiler import Fragment, Pointer, device_function, rolled, select, unroll
from cutlass_numba.dtypes import uint4
from cutlass_numba.numeric import unpack
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.threadblock.pipeline import PipelineState, TmaPipeline
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.transform.tma_loader import TransformedTmaTensor
from cutlass_numba.warp.accumulator import Accumulator

PAIR_PERIOD = 8  # a lane has two neighbours out of every 8 elements along K, and one row out of every 8


@dataclass(frozen=True)
class MmaMixedInput(MmaWarpSpecialized):
    """For a multiply of 16-bit floats. Each register of A is a pair along K, and a lane's lie at `rows` x `pairs`."""

    @cached_property
    def rows(self) -> tuple[int, ...]:
        return tuple(m + half for m in range(0, self.warpgroup.shape[0], WGMMA_M) for half in (0, PAIR_PERIOD))

    @property
    def pairs(self) -> range:
        return range(0, self.shape[2], PAIR_PERIOD)

    def k_steps(self, span: int) -> tuple[int, ...]:
        """Where a lane reads an array of the prologue that is the same along `span` elements of K."""
        return tuple(range(0, self.shape[2], span) if span > 1 else (k + e for k in self.pairs for e in (0, 1)))

    @device_function
    def patch(self, a: TransformedTmaTensor, batch: tuple, row: Any, k: Any, span: int) -> Patch:
        k = k if span > 1 else k + 2 * (lane_index() % 4)
        return Patch(batch, row, k, a.extent[0] - row, a.extent[1] - k, self.rows, self.k_steps(span), 1)

    @device_function
    def fetch(self, a: TransformedTmaTensor, batch: tuple, row: Any, k: Any) -> Any:
        """What the prologue's arrays hold for this lane's part of the tile that starts at `k`."""
        return [
            x.fetch(self.patch(a, batch, row, k, span)) if isinstance(x, GlobalTensor) else None
            for x, span in zip(a.prologue.inputs, a.spans, strict=True)
        ]

    @device_function
    def stored_pair(self, stage: Pointer, origin: Any, m: int, k: int) -> Any:
        tile, dtype, bits = self.loader_a.tile, self.loader_a.dtype, self.loader_a.tile.element_bits
        if self.loader_a.k_major:
            pair = shared_load(stage.offset_bytes(tile.step(origin, k, m)), 2 * bits // 8)
            # Nothing lies above the byte, so its upper half needs no mask.
            return (np.int32(pair[0] & 15), np.int32(pair[0] >> 4)) if dtype == uint4 else unpack(pair, dtype, 2)
        shift = np.uint32(lane_index() // 4 * bits % 8)  # two rows of 4 bits share a byte
        words = [shared_load(stage.offset_bytes(tile.step(origin, m, k + e)), -(-bits // 8))[0] for e in unroll(2)]
        return [unpack([word >> shift], dtype, 1)[0] for word in words]

    @device_function
    def transformed(self, a: TransformedTmaTensor, stage: Pointer, origin: Any, fetched: Any, k_left: Any) -> Fragment:
        """The lane's registers of A, by pair and then by row. Past the end of K they are zero."""
        words = Fragment(np.uint32, len(self.pairs) * len(self.rows))
        for j, k in enumerate(self.pairs):
            for i, m in enumerate(self.rows):
                columns: list[Any] = []
                for x, span, loads in zip(a.prologue.inputs, a.spans, fetched, strict=True):
                    if isinstance(x, GlobalTensor):
                        steps, places = (
                            self.patch(a, (), 0, 0, span),
                            (k // span,) * 2 if span > 1 else (2 * j, 2 * j + 1),
                        )
                        columns.append([x.values(loads, steps, i, place)[0] for place in places])
                    else:
                        columns.append(self.stored_pair(stage, origin, m, k) if x is None else (x, x))
                words[j * len(self.rows) + i] = a.prologue.evaluate(columns, 2, self.warpgroup.atom.a)[0]
        if k_left < self.shape[2]:
            for i in unroll(len(words)):
                inside = k_left - 2 * (lane_index() % 4) - self.pairs[i // len(self.rows)]
                words[i] = select(inside > 1, words[i], select(inside > 0, words[i] & 0xFFFF, 0))
        return words

    @device_function
    def consume_work(
        self, shared: Pointer, ring: TmaPipeline, state: PipelineState, warp: Any, a: Any, work: Any
    ) -> Accumulator:
        registers, (row, column), depth = self.layout.zeros(), self.origin_of(warp), self.shape[2]
        own, tile, count = (row + lane_index() // 4, 2 * (lane_index() % 4)), self.loader_a.tile, len(self.rows)
        origin = tile.offset_bytes(own[1], own[0]) if self.loader_a.k_major else tile.offset_bytes(*own)
        fetched = self.fetch(a, work.batch, work.row + own[0], work.k_first * depth)
        pin_registers(registers)
        for k_tile in rolled(work.k_first, work.k_first + work.k_tiles):
            upcoming = self.fetch(a, work.batch, work.row + own[0], (k_tile + 1) * depth)
            ring.wait(state)
            from_a, from_b = self.stage.buffers(shared.offset_bytes(state.stage * self.stage.stride_bytes))
            words = self.transformed(a, from_a, origin, fetched, a.extent[1] - k_tile * depth)
            operands = [
                [
                    Fragment.of(np.uint32, [words[j + i + e] for e in (0, 1, count, count + 1)])
                    for i in unroll(0, count, 2)
                ]
                for j in unroll(0, len(words), 2 * count)
            ]
            self.warpgroup.start(registers, operands, from_b.offset_bytes(self.warpgroup.b.distance_bytes(column, 0)))
            wgmma_wait(0)
            pin_registers(registers)
            ring.release(state.stage)
            state.advance()
            fetched = upcoming
        return Accumulator(self.layout, registers, (row, column))
