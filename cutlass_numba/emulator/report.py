"""`profile()`: counts of instructions, bank conflicts and global sectors, in total and by line of source."""

import linecache
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.syntax import Instruction

BANKS = 32
SECTOR_BYTES = 32
_LINES_SHOWN = 40
_ENTRY = os.path.join("compiler", "specialiser", "entry.py")  # only loads a kernel's arguments


@dataclass
class Counts:
    """What some code did.

    `instructions` counts executions by a warp, by full opcode. `shared_wavefronts` counts passes through shared
    memory's banks, and `bank_conflicts` those beyond the minimum. `global_sectors` counts 32-byte sectors requested.
    """

    instructions: Counter[str] = field(default_factory=Counter)
    bank_conflicts: int = 0
    shared_wavefronts: int = 0
    global_sectors: int = 0


@dataclass(repr=False)
class Report(Counts):
    """The totals of every launch inside `profile()`. `lines` splits them by (file, line) of the source."""

    lines: dict[tuple[str, int], Counts] = field(default_factory=lambda: defaultdict(Counts))
    launches: int = 0
    _blocks: Counter[Block] = field(default_factory=Counter)

    def _counts(self, site: Instruction) -> tuple[Counts, Counts]:
        location = site.location
        while location is not None and (not location.line or location.file.endswith(_ENTRY)):
            location = location.caller
        if location:
            return self, self.lines[location.file, location.line]
        return self, self.lines["<ptx>", 0 if site.location else site.line]

    def count_block(self, block: Block, warps: int) -> None:
        self._blocks[block] += warps

    def count_shared(self, site: Instruction, offset: Array, lanes: Array, size: int) -> None:
        passes = bank_passes(offset, lanes, size, site.name == "ld")
        for counts in self._counts(site):
            counts.shared_wavefronts += int(passes.sum())
            counts.bank_conflicts += int(passes.sum() - np.count_nonzero(passes))

    def count_global(self, site: Instruction, offset: Array, lanes: Array) -> None:
        """Each warp requests every sector that one of its lanes touches."""
        sectors = len(np.unique(offset // SECTOR_BYTES << 16 | lanes // WARP))
        for counts in self._counts(site):
            counts.global_sectors += sectors

    def finish_launch(self) -> None:
        self.launches += 1
        for block, warps in self._blocks.items():
            for site in block.instructions:
                for counts in self._counts(site):
                    counts.instructions[site.opcode] += warps
        self._blocks.clear()

    def add(self, other: "Report") -> None:
        self.launches += other.launches
        for mine, theirs in [(self, other), *((self.lines[key], counts) for key, counts in other.lines.items())]:
            mine.instructions.update(theirs.instructions)
            mine.bank_conflicts += theirs.bank_conflicts
            mine.shared_wavefronts += theirs.shared_wavefronts
            mine.global_sectors += theirs.global_sectors

    def __repr__(self) -> str:
        def row(counts: Counts, label: str) -> str:
            return (
                f"{counts.instructions.total():>14,}{counts.bank_conflicts:>16,}{counts.global_sectors:>16,}  {label}"
            )

        def weight(key: tuple[str, int]) -> tuple[int, int, int]:
            counts = self.lines[key]
            return counts.bank_conflicts, counts.global_sectors, counts.instructions.total()

        rows = [f"{'instructions':>14}{'bank conflicts':>16}{'global sectors':>16}", row(self, "total")]
        for file, line in sorted(sorted(self.lines, key=weight)[-_LINES_SHOWN:]):
            label = f"{os.path.basename(file)}:{line}  {linecache.getline(file, line).strip()[:70]}"
            rows.append(row(self.lines[file, line], label.rstrip() if line else "(no line)"))
        if len(self.lines) > _LINES_SHOWN:
            rows.append(f"and {len(self.lines) - _LINES_SHOWN} lighter lines, in `.lines`")
        return "\n".join(rows)


def bank_passes(offset: Array, lanes: Array, size: int, is_load: bool) -> Array:
    """The wavefronts of each group of lanes that is served together.

    A wavefront carries 128 bytes, one word from each bank, so wide accesses go by half or quarter warps.
    """
    size = min(max(size, 4), 16)
    phase = lanes // (BANKS * 4 // size)
    if size > 4 and is_load:
        phase = np.where(_shares_in_pairs(offset, lanes), phase & ~1, phase)
    units = np.unique(phase << 32 | offset // size & 0xFFFFFFFF)
    columns = BANKS * 4 // size
    per_bank = np.bincount((units >> 32) * columns + units % columns, minlength=(int(phase.max()) + 1) * columns)
    return per_bank.reshape(-1, columns).max(axis=1)


def _shares_in_pairs(offset: Array, lanes: Array) -> Array:
    """Whether, across each lane's warp, lanes 1 apart or lanes 2 apart read alike: then two phases merge into one."""
    table = np.full((int(lanes.max()) // WARP + 1, WARP), -1)
    table.reshape(-1)[lanes] = offset
    partners = [table[:, np.arange(WARP) ^ distance] for distance in (1, 2)]
    alike = [((table == partner) | (table < 0) | (partner < 0)).all(axis=1) for partner in partners]
    return (alike[0] | alike[1])[lanes // WARP]


_current: ContextVar[Report | None] = ContextVar("report", default=None)


def current_report() -> Report | None:
    return _current.get()


def is_profiling() -> bool:
    """Whether this code runs inside `profile()`, so that kernels go to the emulator with line information."""
    return _current.get() is not None


@contextmanager
def profile() -> Iterator[Report]:
    """Run the kernels that the block launches on the emulator, and count what they do."""
    outer, report = _current.get(), Report()
    token = _current.set(report)
    try:
        yield report
    finally:
        _current.reset(token)
        if outer is not None:
            outer.add(report)
