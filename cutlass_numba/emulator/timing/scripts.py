"""Turns a walk's log into a script for each crew: up to four warps of a block that take the same path."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.costs import QUARTERS
from cutlass_numba.emulator.timing.sampling import Sample
from cutlass_numba.emulator.timing.segments import Segment, Segments
from cutlass_numba.emulator.timing.signals import NO_PHASE, Act, Note
from cutlass_numba.emulator.timing.sites import Role, role_of

#: A segment, what a warp did at a barrier or a copy, or an instruction that commits, drains or fences.
Step = Segment | Note | Instruction
_NOTED = Role.BARRIER, Role.MBARRIER, Role.BULK_COPY


class Crew(NamedTuple):
    warps: tuple[int, ...]
    steps: list[Step]


@dataclass(frozen=True)
class Script:
    """One block's crews, and how many arrivals and copies of theirs complete each phase.

    `lockstep` is how much more a load straggles since the warps wait for the slowest of them, in doublings.
    """

    crews: list[Crew]
    arrivals: Counter[int]
    lockstep: float

    @property
    def length(self) -> int:
        return sum(len(crew.steps) for crew in self.crews)


def _crews(masks: set[int], warps: int) -> list[tuple[int, ...]]:
    """Warps that are together in every visit's mask, and in one warpgroup."""
    alike: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for warp in range(warps):
        alike[warp // QUARTERS, *(mask >> warp & 1 for mask in masks)].append(warp)
    return sorted(map(tuple, alike.values()))


def _without_early_waits(steps: list[Step]) -> list[Step]:
    """Some lanes may wait for a phase at which others of their warp are yet to arrive. The crew goes on with those."""
    kept, later = [], set[int]()
    for step in reversed(steps):
        if isinstance(step, Note) and step.phase != NO_PHASE:
            if step.act is not Act.WAITS:
                later.add(step.phase)
            elif step.phase in later:
                continue
        kept.append(step)
    return kept[::-1]


def _lockstep(crews: list[Crew]) -> float:
    """Warps meet at barriers and at their block's end. Their luck evens out over the loads in between."""
    loading = [crew for crew in crews if any(type(x) is Segment and x.transfers for x in crew.steps)]
    if not loading:
        return 0
    steps = loading[0].steps
    loads = sum(any(x.lines and not x.is_write for x in step.transfers) for step in steps if type(step) is Segment)
    meetings = 1 + sum(type(step) is Note and step.act is Act.WAITS for step in steps)
    return math.log2(sum(len(crew.warps) for crew in loading)) / math.sqrt(max(loads / meetings, 1))


def script_of(sample: Sample, block: int, segments: Segments) -> Script:
    """That of one block of the sample. The others of its cluster are taken to keep pace with it."""
    warps = sample.geometry.block_warps
    first, every = block * warps, (1 << warps) - 1
    plain = {x: [y for y in own if isinstance(y, Segment) or role_of(y) not in _NOTED] for x, own in segments.items()}
    crews, arrivals = [], Counter[int]()
    for members in _crews({visit.warps >> first & every for visit in sample.log}, warps):
        mask, steps = sum(1 << first + warp for warp in members), list[Step]()
        for visit in sample.log:
            if not visit.warps & mask:
                continue
            if not visit.notes:
                steps += plain[visit.block]
                continue
            notes: dict[Instruction, list[Note]] = defaultdict(list)
            for note in visit.notes:
                if note.warps & mask:
                    notes[note.site].append(note)
                    arrivals[note.phase] += note.act is not Act.WAITS
            for piece in segments[visit.block]:
                steps += [piece] if isinstance(piece, Segment) or role_of(piece) not in _NOTED else notes[piece]
        crews.append(Crew(members, _without_early_waits(steps)))
    return Script(crews, arrivals, _lockstep(crews))
