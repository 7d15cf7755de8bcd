"""The sectors of global memory that the sampled blocks asked for, and who else asked for them."""

import numpy as np

from cutlass_numba.emulator.geometry import WARP, Array, Geometry
from cutlass_numba.emulator.memory import GlobalMemory
from cutlass_numba.emulator.report import SECTOR_BYTES
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.probes import Look
from cutlass_numba.emulator.timing.sites import is_write


def run_starts(*columns: Array) -> Array:
    """In sorted rows, whether each differs from the one before."""
    is_new = np.zeros(len(columns[0]), np.bool_)
    is_new[:1] = True
    for column in columns:
        is_new[1:] |= column[1:] != column[:-1]
    return is_new


class Requests:
    """Each sector that a warp asked for, in the order of time, as columns."""

    def __init__(self, far: dict[Instruction, list[Look]], geometry: Geometry, memory: GlobalMemory) -> None:
        self.looks = sorted(((site, look) for site, own in far.items() for look in own), key=lambda x: x[1].clock)
        self.spans = list(zip(memory.readable.starts, memory.readable.ends, strict=True))
        starts = np.array(memory.readable.starts)
        address = np.concatenate([look.address for _, look in self.looks])
        warp = np.concatenate([look.lanes for _, look in self.looks]) // WARP
        look = np.repeat(np.arange(len(self.looks)), [len(look.lanes) for _, look in self.looks])
        array = np.searchsorted(starts, address, "right") - 1
        # An array on a GPU starts on a line, and one on the host at any multiple of 16 bytes.
        sector = (address - starts[array] // 16 * 16) // SECTOR_BYTES % (1 << 32) | array << 32
        rows = np.flatnonzero(run_starts(sector, warp, look))
        rows = rows[np.lexsort((sector[rows], warp[rows], look[rows]))]
        rows = rows[run_starts(sector[rows], warp[rows], look[rows])]
        self.look, self.warp, self.sector, self.array = look[rows], warp[rows], sector[rows], array[rows]
        self._ticks = sum(look.warps for _, look in self.looks) * geometry.blocks
        self.block = self.warp // geometry.block_warps
        self.clock = np.array([look.clock for _, look in self.looks])[self.look]
        self.writes = np.array([is_write(site) for site, _ in self.looks])[self.look]

    def reuse(self, unit: Array) -> tuple[Array, Array]:
        """How long ago the block last moved each `unit` this way, and whether this warp is the first to do so now."""
        key = (unit << 1 | self.writes) * (self.block.max() + 1) + self.block
        order = np.argsort(key, kind="stable")
        clock, is_first = self.clock[order], run_starts(key[order], self.look[order])
        age = np.where(run_starts(key[order]), np.inf, clock - np.roll(clock, 1))
        ages, firsts = np.empty(len(key)), np.empty(len(key), np.bool_)
        ages[order], firsts[order] = age[is_first][is_first.cumsum() - 1], is_first
        return ages, firsts

    def passed_bytes(self, age: Array, ages: Array, sizes: Array) -> Array:
        """How many different bytes a block touches in each `age`, if it last touched those of `sizes` `ages` ago.

        A request is the first for its bytes in any span of time that begins after the one before it.
        """
        order = np.argsort(ages)
        ages, sizes, age = ages[order], sizes[order], np.where(np.isinf(age), 0, age)
        younger = np.searchsorted(ages, age)
        spans, counted = (np.append(0, np.cumsum(x)) for x in (np.where(np.isinf(ages), 0, ages) * sizes, sizes))
        return (spans[younger] + age * (counted[-1] - counted[younger])) / self._ticks

    def company(self) -> tuple[Array, Array]:
        """Whether the sample's first two blocks both ask for each sector at once, and how many of its blocks do."""
        order = np.lexsort((self.block, self.sector, self.look))
        look, sector, block = self.look[order], self.sector[order], self.block[order]
        group, is_new = run_starts(look, sector).cumsum() - 1, run_starts(look, sector, block)
        pair, blocks = np.empty(len(order), np.bool_), np.empty(len(order))
        pair[order] = (np.bincount(group, is_new & (block < 2)) == 2)[group]
        blocks[order] = np.bincount(group, is_new)[group]
        return pair, blocks

    def total(self, values: Array) -> Array:
        """For each look."""
        return np.bincount(self.look, values, len(self.looks))

    def most(self, values: Array, unit: Array | None = None) -> Array:
        """For each look, the sum of the largest value of each warp, or of each `unit` of each warp."""
        starts = np.flatnonzero(run_starts(self.look, self.warp, *(() if unit is None else (unit,))))
        return np.bincount(self.look[starts], np.maximum.reduceat(values, starts), len(self.looks))
