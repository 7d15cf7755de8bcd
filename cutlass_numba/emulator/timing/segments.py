"""Cuts a basic block into segments: stretches of machine code that a warp runs without waiting for memory or others.

Between two instructions that ptxas may not pass, all the loads whose addresses are known start together, unless the
machine code shows otherwise. Whatever needs one of them comes in a later segment.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from cutlass_numba.emulator.flow import JUMPS, Block
from cutlass_numba.emulator.syntax import Instruction, Register
from cutlass_numba.emulator.timing.costs import BANKS, ISSUE, PIPES, QUARTERS, Cost, Costs
from cutlass_numba.emulator.timing.sites import ACCESSES, Role, queue_of, results_and_sources, role_of

_IN_ORDER = Role.BARRIER, Role.MBARRIER, Role.BULK_COPY, Role.COMMIT, Role.DRAIN, Role.FENCE


@dataclass(eq=False)
class Transfer:
    """Accesses to global memory that start together. `signal` names what they complete, and a store has none."""

    signal: Hashable = None
    after: float = 0  #: the cycles into its segment at which the last of them starts
    banks: float = 0
    lines: float = 0  #: that come from device memory
    port: float = 0
    l2: float = 0
    memory: float = 0
    avoids_l2: float = 1  #: the chance that none of them waits for L2
    avoids_memory: float = 1
    is_write: bool = False

    def add(self, cost: Cost, after: float) -> None:
        self.after, self.banks = max(self.after, after), self.banks + cost.pipes.get(BANKS, 0)
        self.port, self.l2, self.memory = self.port + cost.port, self.l2 + cost.l2, self.memory + cost.memory
        self.lines += cost.memory_lines
        self.avoids_l2 *= 1 - cost.waits_for_l2
        self.avoids_memory *= 1 - cost.waits_for_memory


@dataclass(eq=False)
class Segment:
    """`pipes` has the cycles for which one warp holds each pipe, and `wgmma` those that it queues."""

    sites: list[Instruction] = field(default_factory=list)
    needs: dict[Hashable, Instruction] = field(default_factory=dict)  #: signals, each with a load that gives it
    alone: float = 0  #: the cycles that it takes a warp with nothing in its way
    pipes: list[tuple[int, float]] = field(default_factory=list)
    wgmma: list[tuple[int, float]] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)


Piece = Segment | Instruction


def _signal(site: Instruction, segment: Segment) -> Hashable:
    """What an access to global memory completes."""
    if role_of(site) is Role.ASYNC_COPY:
        return queue_of(site)
    return segment if results_and_sources(site)[0] else None


def _in_flight(blocks: list[Block], costs: Costs) -> dict[Register, set[Instruction]]:
    """The loads from global memory that may be on their way to each register. A move is free, and does not wait."""
    sites = [site for block in blocks for site in block.instructions]
    loads: dict[Register, set[Instruction]] = defaultdict(set)
    for site in sites:
        for register in results_and_sources(site)[0] if costs[site].is_far else ():
            loads[register].add(site)
    for site in 2 * [site for site in sites if site.name == "mov"]:
        results, sources = results_and_sources(site)
        for register in results:
            loads[register] |= {load for source in sources for load in loads[source]}
    return loads


class Segments(dict[Block, list[Piece]]):
    """For each basic block that ran: its segments, and between them the instructions that wait or signal."""

    def __init__(self, blocks: list[Block], costs: Costs, load_rounds: dict[Instruction, int]) -> None:
        self._costs, self._load_rounds = costs, load_rounds
        self._in_flight = _in_flight(blocks, costs)
        self._home: dict[Instruction, Segment] = {}
        # A segment, a load that it needs, and whether that is from an earlier visit to the same basic block.
        self._needs: list[tuple[Segment, Instruction, bool]] = []
        for block in blocks:
            self[block] = self._cut(block)
        for segment, load, is_stale in self._needs:
            segment.needs[(self._home[load], "before") if is_stale else self._home[load]] = load

    def _cut(self, block: Block) -> list[Piece]:
        pieces: list[Piece] = []
        stretch: list[Instruction] = []
        awaited: dict[Register, set[Instruction]] = {}  # for the registers that the block has written so far
        for site in block.instructions:
            stretch.append(site)
            if role_of(site) in _IN_ORDER:
                pieces += [*self._schedule(stretch, awaited, pieces), site]
                stretch = []
        pieces += self._schedule(stretch, awaited, pieces)
        # A shuffle is a basic block of its own, and so the wait for its result falls between two.
        if stretch and pieces and block.next and isinstance(last := pieces[-1], Segment):
            wanted = {x for site in block.next.instructions for x in results_and_sources(site)[1]}
            if wanted.intersection(results_and_sources(stretch[-1])[0]):
                last.alone += max(self._costs[stretch[-1]].latency - 1, 0)
        return pieces

    def _schedule(
        self, sites: list[Instruction], awaited: dict[Register, set[Instruction]], before: list[Piece]
    ) -> list[Piece]:
        """A load raises the level of its users to the next even one. Level 1 needs only the loads of earlier code."""
        levels: dict[Register, int] = {}
        by_level: dict[int, list[Instruction]] = defaultdict(list)
        needs: list[tuple[int, Instruction, bool]] = []
        last_store: dict[bool, int] = {True: 0, False: 0}  # to global memory, and to any other
        rounds: dict[int, list[Instruction]] = defaultdict(list)
        for site in sites:
            (results, sources), is_far, role = results_and_sources(site), self._costs[site].is_far, role_of(site)
            loads = {(x, False) for source in sources for x in awaited.get(source, ())}
            loads |= {(x, True) for source in sources if source not in awaited for x in self._in_flight.get(source, ())}
            level = max([bool(loads), *(levels.get(source, 0) for source in sources)])
            if is_far and (number := self._load_rounds.get(site)):
                rounds[number].append(site)
                loads |= {(x, False) for x in rounds[number - 1]}
                level = max([level, *(levels[y] for x in rounds[number - 1] for y in results_and_sources(x)[0])])
            if role in ACCESSES and ".nc" not in site.opcode and ".param" not in site.opcode:
                level = max(level, last_store[is_far])  # it may be the same address
                if role is not Role.LOAD:
                    last_store[is_far] = level
            if site.name in JUMPS or role in _IN_ORDER:
                level = max([level, *by_level])
            if site.name == "mov":
                awaited |= {x: {load for load, _ in loads} for x in results}
                levels |= dict.fromkeys(results, level)
                continue
            by_level[level].append(site)
            needs += [(level, load, is_older) for load, is_older in loads]
            awaited |= {x: {site} if is_far else set() for x in results}
            levels |= dict.fromkeys(results, level // 2 * 2 + 2 if is_far else level)
        segments = {level: self._segment(by_level[level]) for level in sorted(by_level)}
        for level, load, is_older in needs:
            earlier = [*before, *(segment for at, segment in segments.items() if at < level)]
            self._needs.append((segments[level], load, is_older and self._home.get(load) in earlier))
        return list(segments.values())

    def _segment(self, sites: list[Instruction]) -> Segment:
        segment, figures = Segment(sites), self._costs.figures
        ready: dict[Register, float] = {}
        pipes, queued = Counter[int](), Counter[int]()
        transfers: dict[Hashable, Transfer] = {}
        longest, lead = 0.0, 0.0
        for site in sites:
            (results, sources), cost, role = results_and_sources(site), self._costs[site], role_of(site)
            start = max((ready.get(source, 0) for source in sources), default=0)
            longest = max(longest, start)
            ready |= dict.fromkeys(results, start + cost.latency)
            for pipe, cycles in cost.pipes.items():
                (queued if role is Role.WGMMA and pipe != ISSUE else pipes)[pipe] += cycles  # type: ignore[assignment]
            if cost.is_far:
                self._home[site] = segment
                signal = _signal(site, segment)
                transfers.setdefault(signal, Transfer(signal, is_write=signal is None)).add(cost, start)
            elif role is Role.LOAD:
                lead = max(lead, cost.latency)
        # A warp has one quarter of every pipe but the banks.
        busiest = max((pipes[pipe] * (1 if pipe == BANKS else QUARTERS) for pipe in PIPES), default=0)
        segment.alone = max(longest + 1, busiest + lead) + figures.branch_latency * (sites[-1].name in JUMPS)
        segment.pipes = [(pipe, cycles) for pipe, cycles in pipes.items() if cycles]
        segment.wgmma, segment.transfers = list(queued.items()), list(transfers.values())
        return segment
