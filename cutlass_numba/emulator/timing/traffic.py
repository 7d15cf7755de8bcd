"""From the addresses that a few blocks used to what each instruction asks of the banks, the caches and device memory.

L1 keeps what its block read lately. Device memory gives each byte once, however many blocks read it, unless L2 lets it
go before it is wanted again: by the same block, by the next row of the grid, or by a block that reads at random.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.emulator.geometry import Array, Geometry
from cutlass_numba.emulator.memory import GlobalMemory
from cutlass_numba.emulator.report import SECTOR_BYTES, bank_passes
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.atomics import Queues, queues, shared_passes
from cutlass_numba.emulator.timing.probes import Look, Looks
from cutlass_numba.emulator.timing.requests import Requests
from cutlass_numba.emulator.timing.sites import Role, is_write, lane_bytes, role_of

LINE_BYTES = 128
_FETCH_BYTES = 64  # device memory is read in pairs of sectors
_PAST_L1 = (".cg", ".cv", ".volatile", ".relaxed", ".acquire")
_REGULAR_OFFSETS = 4  # between two blocks' addresses. One is usual, and a few come of wrapping round
Span = tuple[int, int]


@dataclass
class Traffic:
    """The mean of one execution by a warp, or of one bulk copy."""

    wavefronts: float = 0  #: passes through the banks of shared memory
    l1_passes: float = 0  #: the same for global addresses, as L1 has the same banks
    lines: float = 0  #: of 128 bytes, which L1 looks up
    l2_sectors: float = 0
    l2_lines: float = 0
    merged: float = 0  #: the share of those that are answered together with another multiprocessor's
    memory_bytes: float = 0
    memory_lines: float = 0  #: that those bytes lie in
    patched_lines: float = 0  #: those of them that are read, changed in part, and written back
    waits_for_l2: float = 0  #: how often
    waits_for_memory: float = 0
    queues: Queues = field(default_factory=Queues)  #: of an atomic instruction
    is_far: bool = False  #: whether it goes to global memory


class Room(NamedTuple):
    """How the sampled blocks sit among all those of a launch."""

    blocks: int
    resident: int  #: on one multiprocessor
    at_once: int  #: on the GPU
    in_turn: int  #: that one multiprocessor runs
    l1_bytes: int
    l2_bytes: int
    warm: list[Span]  #: what earlier launches left in L2


@dataclass
class _Stream:
    """What one block reads from an array, or writes to it."""

    size_bytes: int
    blocks: int
    touched_bytes: float = 0  #: in whole sectors or fetches, each once
    touched_lines: float = 0
    used_bytes: float = 0
    beside_bytes: float = 0  #: those of `touched_bytes` that the next block asks for at the same time

    @property
    def unique(self) -> float:
        """Blocks that together touch more than an array has must be sharing it."""
        return min(self.size_bytes / max(self.touched_bytes * self.blocks, 1), 1)

    @property
    def unique_lines(self) -> float:
        return min(self.size_bytes / LINE_BYTES / max(self.touched_lines * self.blocks, 1), 1)

    @property
    def partial(self) -> float:
        """The share of its sectors that all the blocks together leave unfilled."""
        filled = self.used_bytes / max(self.touched_bytes * self.unique, 1e-9)
        return min(max(2 * (1 - filled), 0), 1)


def _passes(site: Instruction, look: Look, size: int) -> float:
    if role_of(site) is Role.ATOMIC:
        return shared_passes(site, look)
    return int(bank_passes(look.address, look.lanes, size, site.name == "ld").sum())


def shared_wavefronts(site: Instruction, looks: list[Look], size: int) -> float:
    return sum(_passes(site, look, size) for look in looks) / sum(look.warps for look in looks)


def lost(passed_bytes: Any, capacity: float) -> Any:
    """The chance that a cache has let go of something. It is a ramp, as no cache drops exactly its oldest line."""
    return np.clip(passed_bytes / capacity - 0.5, 0, 1)


class _Means:
    """From a total for each look to the mean of each instruction's executions."""

    def __init__(self, asked: Requests, runs: Counter[Instruction]) -> None:
        self.runs, self.warps = runs, np.array([look.warps for _, look in asked.looks])
        self.numbers: dict[Instruction, list[int]] = defaultdict(list)
        for number, (site, _) in enumerate(asked.looks):
            self.numbers[site].append(number)

    def __call__(self, totals: Array) -> dict[Instruction, float]:
        return {site: self._mean(totals[own], self.warps[own], self.runs[site]) for site, own in self.numbers.items()}

    def _mean(self, totals: Array, warps: Array, runs: int) -> float:
        """Executions that were not looked at are like the later half of those that were."""
        half = len(totals) // 2
        return float(totals.sum() + (runs - warps.sum()) * totals[half:].sum() / warps[half:].sum()) / runs


class Memories:
    """`sites` has the traffic of each instruction. `written` are the arrays that the launch stores to."""

    def __init__(self, looks: Looks, runs: Counter[Instruction], geometry: Geometry, memory: GlobalMemory, room: Room):
        self.sites: dict[Instruction, Traffic] = defaultdict(Traffic)
        self.touched: list[Span] = []
        self.written: list[Span] = []
        for site, own in looks.shared.items():
            self.sites[site].wavefronts = shared_wavefronts(site, own, lane_bytes(site))
        if not looks.far:
            return
        self._looks, self._runs, self._geometry, self._room = looks, runs, geometry, room
        self._asked = asked = Requests(looks.far, geometry, memory)
        self._means = _Means(asked, runs)
        self._line = asked.sector // (LINE_BYTES // SECTOR_BYTES)
        array_of = np.zeros(len(asked.looks), np.int64)
        array_of[asked.look] = asked.array
        self._spans = {site: asked.spans[array_of[own[0]]] for site, own in self._means.numbers.items()}

        age, is_first = asked.reuse(asked.sector // np.where(asked.writes, 1, _FETCH_BYTES // SECTOR_BYTES))
        moved_bytes = is_first * np.where(asked.writes, SECTOR_BYTES, _FETCH_BYTES)
        self._cold_bytes = self._means(asked.total(np.isinf(age) * moved_bytes))
        line_age, opens_line = asked.reuse(self._line)
        self._cold_lines = self._means(asked.total(np.isinf(line_age) * opens_line))
        self._streams = self._find_streams(self._add_merging())
        self._add_caches(line_age, opens_line * ~asked.writes * LINE_BYTES)
        self._add_device_memory(age, moved_bytes, asked.passed_bytes(age, line_age, opens_line * LINE_BYTES))
        self.touched = list(self._spans.values())
        self.written = [span for site, span in self._spans.items() if is_write(site) or role_of(site) is Role.ATOMIC]

    def _add_merging(self) -> dict[Instruction, float]:
        """Gives the share of each instruction's sectors that neighbouring blocks ask for together.

        Multiprocessors that lie together share a way to L2, which answers like requests once. Neighbouring blocks
        always do, and others by chance. The more blocks a multiprocessor has, the less they keep in step.
        """
        asked, means = self._asked, self._means
        is_pair, blocks = asked.company()
        in_pair, of_pair = means(asked.total(is_pair * (asked.block < 2))), means(asked.total(asked.block < 2))
        repeated, everything = means(asked.total(1 - 1 / blocks)), means(asked.total(np.ones(len(blocks))))
        beside = {site: in_pair[site] / max(of_pair[site], 1e-9) for site in in_pair}
        for site, share in beside.items():
            if not is_write(site) and role_of(site) is not Role.ATOMIC:
                self.sites[site].merged = max(share / 2, repeated[site] / everything[site]) / self._room.resident
        return beside

    def _find_streams(self, beside: dict[Instruction, float]) -> dict[Instruction, _Stream]:
        by_array: dict[tuple[Span, bool], _Stream] = {}
        streams, lanes = {}, self._means(np.array([len(look.lanes) for _, look in self._asked.looks]))
        for site, (start, end) in self._spans.items():
            stream = by_array.setdefault(((start, end), is_write(site)), _Stream(end - start, self._room.blocks))
            runs = self._runs[site] / self._geometry.blocks
            stream.touched_bytes += self._cold_bytes[site] * runs
            stream.touched_lines += self._cold_lines[site] * runs
            stream.beside_bytes += self._cold_bytes[site] * runs * beside[site]
            stream.used_bytes += lanes[site] * lane_bytes(site) * runs
            streams[site] = stream
        self._each_stream = list(by_array.values())
        return streams

    def _add_caches(self, line_age: Array, line_bytes: Array) -> None:
        """What L1 does, and what it passes on to L2."""
        asked, means, room = self._asked, self._means, self._room
        age, is_first = asked.reuse(asked.sector)
        skips_l1 = np.array([_skips_l1(site) for site, _ in asked.looks])[asked.look]
        dropped = lost(asked.passed_bytes(age, line_age, line_bytes) * room.resident, room.l1_bytes)
        misses = np.where(skips_l1 | np.isinf(age), 1, dropped)
        sent = misses * (is_first | skips_l1)
        sectors, lines = means(asked.total(sent)), means(asked.most(sent, self._line))
        looked_up, waits = means(asked.most(np.ones(len(sent)), self._line)), means(asked.most(misses))
        for site, stream in self._streams.items():
            # A small array stays in L1 from one block to the next.
            stays = stream.size_bytes < room.l1_bytes / 2 and not _skips_l1(site)
            fetched = min(stream.size_bytes / max(stream.touched_bytes * room.in_turn, 1), 1) if stays else 1
            traffic = self.sites[site]
            traffic.is_far, traffic.lines = True, looked_up[site]
            traffic.l2_sectors, traffic.l2_lines = sectors[site] * fetched, lines[site] * fetched
            traffic.waits_for_l2 = waits[site] * fetched
            latest = [_aligned(look, self._spans[site]) for look in self._looks.far[site][-2:]]
            if role_of(site) is Role.ATOMIC:
                found = queues(site, latest)
                traffic.queues = found if stream.unique < 1 else Queues(found.turns)
            elif role_of(site) is not Role.BULK_COPY:
                traffic.l1_passes = shared_wavefronts(site, latest, lane_bytes(site))

    def _add_device_memory(self, age: Array, moved_bytes: Array, passed_bytes: Array) -> None:
        """`passed_bytes` are those of the lines that the block has touched since it last made each request."""
        asked, means, room, is_cold = self._asked, self._means, self._room, np.isinf(age)
        touched_lines = max(sum(stream.touched_lines for stream in self._each_stream), 1)
        sharing = sum(stream.touched_lines * stream.unique_lines for stream in self._each_stream) / touched_lines
        returns = lost(passed_bytes * room.at_once * sharing, room.l2_bytes)
        returned_bytes = means(asked.total(returns * moved_bytes))
        returned_lines = means(asked.most(returns * (moved_bytes > 0), self._line))
        is_new, comes_back = means(asked.most(is_cold * 1.0)), means(asked.most(returns))
        for site, stream in self._streams.items():
            traffic, span, strays = self.sites[site], self._spans[site], self._strays(site)
            is_warm = not is_write(site) and any(start <= span[0] < end for start, end in room.warm)
            dropped = self._dropped_between_rows(stream)
            # The rows of the grid that run at once still share a fetch.
            again = max(strays, dropped * min(self._geometry.grid[0] / room.at_once, 1))
            missed = max(stream.unique * (not is_warm), again)
            patched = self._patched(site, missed, strays)
            traffic.memory_bytes = self._cold_bytes[site] * (missed + patched) + returned_bytes[site] * stream.unique
            traffic.memory_lines = self._cold_lines[site] * max(stream.unique_lines * (not is_warm), again)
            traffic.patched_lines = self._cold_lines[site] * patched
            if is_write(site):
                traffic.patched_lines += returned_lines[site] * stream.unique
            # Blocks that run together and share what they read all wait for it.
            first_to_ask = max(missed, dropped, room.at_once / room.blocks * (not is_warm))
            traffic.waits_for_memory = min(is_new[site] * first_to_ask + comes_back[site], traffic.waits_for_l2)

    def _patched(self, site: Instruction, missed: float, strays: float) -> float:
        """The share that goes both ways: L2 must read a sector that is only updated, or written in part."""
        stream = self._streams[site]
        evicted = missed * min(stream.size_bytes / self._room.l2_bytes, 1)
        if role_of(site) is Role.ATOMIC:
            return evicted
        is_sparse = stream.used_bytes < stream.touched_bytes / 2
        return max(evicted * stream.partial, strays * is_sparse) if is_write(site) else 0

    def _dropped_between_rows(self, stream: _Stream) -> float:
        """What neighbours do not share, only a later row of the grid can. L2 must keep it for a whole row."""
        room, row = self._room, self._geometry.grid[0]
        if row == room.blocks or stream.beside_bytes:
            return 0
        row_bytes = row * sum(x.touched_bytes - x.beside_bytes for x in self._each_stream)
        return float(lost(row_bytes, room.l2_bytes))

    def _strays(self, site: Instruction) -> float:
        """How often L2 lacks an address that follows no pattern. It has only its share of where those fall."""
        look = self._looks.far[site][-1]
        block = look.lanes // self._geometry.block_lanes
        first, second = look.address[block == 0], look.address[block == 1]
        if len(first) != len(second) or len(np.unique(second - first)) <= _REGULAR_OFFSETS:
            return 0
        # Each half of L2 keeps its own copy of what its multiprocessors read.
        return max(1 - self._room.l2_bytes / 2 / max(int(np.ptp(np.concatenate([first, second]))), 1), 0)


def _aligned(look: Look, span: Span) -> Look:
    return look._replace(address=(look.address - span[0] // 16 * 16) % (1 << 40))


def _skips_l1(site: Instruction) -> bool:
    if role_of(site) in (Role.LOAD, Role.ASYNC_COPY):
        return any(modifier in site.opcode for modifier in _PAST_L1)
    return True
