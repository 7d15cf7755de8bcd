"""One multiprocessor, running its blocks' scripts event by event. Each resource serves its requests in turn."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.costs import BANKS, PIPES, QUARTERS, TENSOR, Costs
from cutlass_numba.emulator.timing.scripts import Crew, Script
from cutlass_numba.emulator.timing.segments import Segment, Transfer
from cutlass_numba.emulator.timing.signals import NO_PHASE, Act, Note
from cutlass_numba.emulator.timing.sites import Role, queue_of, role_of

MOST_EVENTS = 200_000
_MOST_ACTIVITIES = 20_000
# The cycles' worth of stores that can be on their way to L2, and that L2 can hold before device memory takes them.
_STORES_QUEUED, _WRITES_HELD = 300, 8000

WORKING, FOR_MEMORY, FOR_WARPS, FOR_TENSOR_CORES = "working", "memory", "other warps", "tensor cores"
COPIES, TENSOR_CORES = "copies", "tensor cores"


class Activity(NamedTuple):
    """From `start` to `end`, the warps or the unit in `row` were working, or waiting for `state`."""

    row: tuple[int, ...] | str
    state: str
    start: float
    end: float
    site: Instruction | None = None  #: where they waited


@dataclass
class _Phase:
    lacks: int
    time: float = 0
    has_copies: bool = False


@dataclass
class _Block:
    script: Script
    crews_left: int
    is_drawn: bool
    phases: dict[int, _Phase] = field(default_factory=dict)

    def phase(self, number: int) -> _Phase:
        if number not in self.phases:
            self.phases[number] = _Phase(self.script.arrivals[number] if number != NO_PHASE else 0)
        return self.phases[number]


class _Agent:
    """A crew at work. `ready` has the time at which each signal completes, and `groups` those of committed groups."""

    def __init__(self, block: _Block, crew: Crew, copies: int) -> None:
        self.block, self.row, self.warps = block, crew.warps, len(crew.warps) * copies
        self.ready: dict[Hashable, float] = {}
        self.groups: dict[str, list[float]] = defaultdict(list)
        self.life: Iterator[float | None] = iter(())


class Multiprocessor:
    """Runs `scripts`, `resident` at a time. `spent` has the warps' cycles at each segment and each wait.

    `others_work` is that of the average multiprocessor, as a share of this one's. Each script stands for `in_step`
    blocks that do everything together.
    """

    def __init__(
        self, costs: Costs, scripts: list[Script], resident: int, block_warps: int, others_work: float, in_step: int = 1
    ) -> None:
        self.costs, self.figures, self.others_work, self.in_step = costs, costs.figures, others_work, in_step
        self.resident_warps, self.block_warps = resident * block_warps * in_step, block_warps
        self.free = [0.0 for _ in PIPES]
        self.port_free = self.l2_free = self.memory_free = self.memory_busy = 0.0
        self.reads_free = float(self.figures.memory_latency)
        self.now = self.next_start = self.l2_busy = 0.0
        self.ends: list[float] = []  # of the blocks
        self.steps_done = 0
        self.spent: Counter[Segment | Instruction] = Counter()
        self.activities: list[Activity] = []
        self._scripts, self._order = iter(scripts), count()
        self._waiting: dict[_Agent, _Phase] = {}
        self._events: list[tuple[float, int, _Agent]] = []
        for place in range(resident):
            self._start_block(0, is_drawn=place == 0)

    def run(self) -> None:
        """Until every block has ended, or `MOST_EVENTS` steps are done."""
        events = self._events
        while (events or self._waiting) and self.steps_done < MOST_EVENTS:
            if not events:
                # Parts of a warp waited for different things, and a crew can wait for only one. The walk did end.
                self._wake(next(iter(self._waiting)))
            self.now, _, agent = heapq.heappop(events)
            if (time := next(agent.life, None)) is not None:
                heapq.heappush(events, (time, next(self._order), agent))

    @property
    def end(self) -> float:
        """When the last store has reached L2."""
        return max(self.now, self.port_free, self.l2_free, self.memory_busy)

    def _start_block(self, time: float, is_drawn: bool) -> None:
        if script := next(self._scripts, None):
            f, time = self.figures, max(time, self.next_start)
            self.next_start = time + max(f.block_interval, f.warp_interval * self.block_warps)
            block = _Block(script, len(script.crews), is_drawn)
            for crew in script.crews:
                agent = _Agent(block, crew, self.in_step)
                agent.life = self._live(agent, crew)
                heapq.heappush(self._events, (time, next(self._order), agent))

    def _live(self, agent: _Agent, crew: Crew) -> Iterator[float | None]:
        """Gives the time at which the agent next acts, or None if another will wake it."""
        ready = agent.ready
        for step in crew.steps:
            self.steps_done += 1
            if isinstance(step, Segment):
                for signal, load in step.needs.items():
                    if ready.get(signal, 0) > self.now:
                        yield self._stall(agent, load, FOR_MEMORY, self.now, ready[signal])
                yield self._work(agent, step)
            elif isinstance(step, Note):
                yield from self._signal(agent, step)
            else:
                yield from self._wait_for_own(agent, step)
        agent.block.crews_left -= 1
        if not agent.block.crews_left:
            self.ends.append(self.now)
            self._start_block(self.now + self.figures.block_latency, agent.block.is_drawn)

    def _draw(self, agent: _Agent, activity: Activity) -> None:
        if agent.block.is_drawn and activity.end > activity.start and len(self.activities) < _MOST_ACTIVITIES:
            self.activities.append(activity)

    def _stall(self, agent: _Agent, site: Instruction, state: str, start: float, end: float) -> float:
        self.spent[site] += (end - start) * agent.warps  # type: ignore[assignment]
        self._draw(agent, Activity(agent.row, state, start, end, site))
        return end

    def _work(self, agent: _Agent, segment: Segment) -> float:
        now, free, warps = self.now, self.free, agent.warps
        end, banks_free = now + segment.alone, free[BANKS]
        for pipe, cycles in segment.pipes:
            free[pipe] = done = max(free[pipe], now) + cycles * warps
            # Warps take turns by the instruction, so a short segment does not wait for a long one to end.
            end = max(end, min(done, now + cycles * self.resident_warps))
            if pipe == TENSOR:
                self._draw(agent, Activity(TENSOR_CORES, WORKING, done - cycles * warps, done))
        worked = end
        for transfer in segment.transfers:
            start = max(now + transfer.after, min(max(banks_free, now) + transfer.banks * warps, worked))
            landed = self._transfer(transfer, start, warps, agent.block.script)
            if transfer.signal is None:
                end = max(end, landed - _STORES_QUEUED)
            else:
                agent.ready[segment, "before"] = agent.ready.get(segment, 0)
                agent.ready[transfer.signal] = max(landed, agent.ready.get(transfer.signal, 0))
                self._draw(agent, Activity(COPIES, WORKING, start, landed))
        if segment.wgmma:
            self._queue_wgmma(agent, segment)
        self.spent[segment] += (end - now) * warps  # type: ignore[assignment]
        if agent.block.is_drawn:
            self._draw(agent, Activity(agent.row, WORKING, now, worked))
            self._draw(agent, Activity(agent.row, FOR_MEMORY, worked, end))
        return end

    def _queue_wgmma(self, agent: _Agent, segment: Segment) -> None:
        latency = self.figures.wgmma_latency
        start = done = max(self.now, agent.ready.get("wgmma", 0) - latency)
        for pipe, cycles in segment.wgmma:
            self.free[pipe] = max(self.free[pipe], self.now) + cycles * agent.warps
            done = max(done, self.free[pipe], start + cycles * QUARTERS)
        self._draw(agent, Activity(TENSOR_CORES, WORKING, done - QUARTERS * dict(segment.wgmma)[TENSOR], done))
        agent.ready["wgmma"] = done + latency

    def _transfer(self, transfer: Transfer, start: float, times: int, script: Script) -> float:
        """When the data has arrived, or a store has been taken."""
        f, now, memory = self.figures, self.now, transfer.memory * times * self.others_work
        self.port_free = max(self.port_free, now) + transfer.port * times
        self.l2_free = max(self.l2_free, now) + transfer.l2 * times * self.others_work
        self.memory_free = max(self.memory_free, now) + memory
        self.memory_busy += memory
        self.l2_busy += max(transfer.l2 * self.others_work, transfer.port) * times
        held = max(self.l2_free, self.memory_free - _WRITES_HELD)
        if transfer.is_write:
            return max(start, self.port_free, held)
        # Multiprocessors fall out of step, so a burst is not held to its share of L2 or device memory for long.
        self.reads_free = max(self.reads_free, now) + memory
        sent, load = max(start, self.port_free), self.memory_busy / max(self.memory_free, now + f.memory_latency)
        slowest = f.straggle * (math.log2(max(transfer.lines, 1)) + script.lockstep)
        from_l1, from_l2 = start + f.l1_latency, max(sent + f.l2_latency, held)
        from_memory = max(sent + f.memory_latency + f.loaded_latency * load**2 + slowest, self.reads_free, from_l2)
        return from_memory - transfer.avoids_memory * (from_memory - from_l2) - transfer.avoids_l2 * (from_l2 - from_l1)

    def _copy(self, agent: _Agent, site: Instruction, is_store: bool) -> float:
        transfer, cost = Transfer(is_write=is_store), self.costs.copies[site]
        transfer.add(cost, 0)
        self.free[BANKS] = max(self.free[BANKS], self.now) + transfer.banks * self.in_step
        landed = self._transfer(transfer, self.now + transfer.banks * is_store, self.in_step, agent.block.script)
        self._draw(agent, Activity(COPIES, WORKING, self.now, landed))
        return landed

    def _signal(self, agent: _Agent, note: Note) -> Iterator[float | None]:
        f, phase, start = self.figures, agent.block.phase(note.phase), self.now
        if note.act is Act.WAITS:
            if phase.lacks > 0:
                self._waiting[agent] = phase
                yield None
            latency = 0.0  # an mbarrier is polled by a loop, whose instructions have their own time
            if role_of(note.site) is not Role.MBARRIER:
                latency = f.cluster_barrier if ".cluster" in note.site.opcode else f.barrier
                latency += f.barrier_per_warp * self.block_warps
            state = FOR_MEMORY if phase.has_copies and phase.time > start else FOR_WARPS
            yield self._stall(agent, note.site, state, start, max(phase.time, self.now) + latency)
            return
        time = max(start, agent.ready.get("cp.async", 0)) if note.act is Act.ARRIVES_AFTER_COPIES else start
        if note.act is Act.COPIES:
            time = self._copy(agent, note.site, is_store=note.phase == NO_PHASE)
        if note.phase == NO_PHASE:
            agent.ready["bulk"] = time
            return
        phase.lacks, phase.time = phase.lacks - 1, max(phase.time, time)
        phase.has_copies |= note.act is not Act.ARRIVES
        for waiter in [x for x, awaited in self._waiting.items() if awaited is phase] if not phase.lacks else ():
            self._wake(waiter)

    def _wake(self, agent: _Agent) -> None:
        del self._waiting[agent]
        heapq.heappush(self._events, (self.now, next(self._order), agent))

    def _wait_for_own(self, agent: _Agent, site: Instruction) -> Iterator[float]:
        role, queue = role_of(site), queue_of(site)
        if role is Role.FENCE:
            is_near = ".cta" in site.opcode
            yield self._stall(agent, site, FOR_MEMORY, self.now, self.now + self.figures.fence * (not is_near))
            return
        groups, allowed = agent.groups[queue], site.operands[0] if site.operands else 0
        if role is Role.COMMIT or not site.operands:
            groups.append(agent.ready.get(queue, 0))
        if role is Role.DRAIN and len(groups) > allowed and groups[-1 - allowed] > self.now:
            state = FOR_TENSOR_CORES if queue == "wgmma" else FOR_MEMORY
            yield self._stall(agent, site, state, self.now, groups[-1 - allowed])
