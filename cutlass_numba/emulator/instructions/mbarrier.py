"""mbarriers. A copy that completes on one lands only when a thread waits for it and nothing else is missing."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.access import SPACES
from cutlass_numba.emulator.clocks import ACTOR_SHIFT, MBARRIER_ACTORS
from cutlass_numba.emulator.decoding import SCOPES, SHARED, Decoder, Operation, instruction
from cutlass_numba.emulator.errors import MemoryAccessError, RaceError
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.wave import Wave

_MODIFIERS = f"{SHARED} {SCOPES} b64 release acquire relaxed"
_MOST_ARRIVALS = 2**20 - 1


@dataclass(eq=False)
class Mbarrier:
    """`copies` are the functions that land each pending copy, given its actor's identity, and give its bytes."""

    offset: int
    expected: int
    pending: int
    actor: int
    clock: Any
    completed: Any
    phase: int = 0
    bytes: int = 0
    copies: deque[Callable[[int], int]] = field(default_factory=deque)


class Mbarriers:
    """Every mbarrier of a wave, by its offset in shared memory."""

    def __init__(self, w: Wave) -> None:
        self.w = w
        self.at: dict[int, Mbarrier] = {}
        self.made = np.zeros(w.geometry.clusters, np.int64)

    def initialize(self, offset: int, count: int) -> None:
        races, cluster = self.w.races, offset // self.w.shared.stride // self.w.geometry.cluster_blocks
        actor = races.first_mbarrier + int(self.made[cluster]) % MBARRIER_ACTORS if races else 0
        self.made[cluster] += 1
        self.at[offset] = Mbarrier(offset, count, count, actor, *((races.empty(), races.empty()) if races else (0, 0)))

    def find(self, site: Instruction, offset: int, lane: int) -> Mbarrier:
        if offset not in self.at:
            cause = f"byte {offset % self.w.shared.stride} of shared memory is used as an mbarrier before mbarrier.init"
            raise self.w.fault(RaceError, site, lane, cause)
        return self.at[offset]

    def addressed(self, site: Instruction, space: str, address: Array) -> Iterator[tuple[Mbarrier, Array]]:
        """Each mbarrier that the active lanes name, with the positions of those lanes among them."""
        lanes = self.w.active.index
        offset = access.locate_shared(self.w, site, space, address, lanes, 8)
        for value in np.unique(offset).tolist():
            positions = np.flatnonzero(offset == value)
            yield self.find(site, value, lanes[positions[0]]), positions

    def advance(self, barrier: Mbarrier) -> None:
        if barrier.pending == 0 and barrier.bytes == 0:
            barrier.phase, barrier.pending, barrier.completed = barrier.phase + 1, barrier.expected, barrier.clock
        self.w.events += 1

    def land(self, barrier: Mbarrier) -> None:
        while barrier.copies and barrier.pending == 0:
            barrier.bytes -= barrier.copies.popleft()(barrier.actor << ACTOR_SHIFT)
            if self.w.races:
                barrier.clock = barrier.clock.copy()
                barrier.clock[barrier.actor] = self.w.races.now
            self.advance(barrier)

    def arrive(self, site: Instruction, barrier: Mbarrier, lanes: Array, count: int, releases: bool = True) -> None:
        if self.w.races and releases:
            barrier.clock = np.maximum(barrier.clock, self.w.races.released(np.unique(lanes // WARP)).max(axis=0))
        while count:
            self.land(barrier)
            if barrier.pending == 0:
                cause = f"an mbarrier that expects {barrier.expected} arrivals gets more while it waits for bytes"
                raise self.w.fault(RaceError, site, lanes[0], cause)
            step = min(count, barrier.pending)
            barrier.pending, count = barrier.pending - step, count - step
            self.advance(barrier)

    def unfinished(self) -> list[str]:
        return [
            f"the mbarrier at byte {b.offset % self.w.shared.stride} of block {b.offset // self.w.shared.stride} "
            f"is in phase {b.phase}, and lacks {b.pending} of {b.expected} arrivals and {b.bytes} bytes"
            for b in sorted(self.at.values(), key=lambda b: b.pending == b.expected and not b.bytes)
        ]


def _space(decoder: Decoder) -> str:
    return SPACES[decoder.opcode.choice(SHARED)]


@instruction("mbarrier.init mbarrier.inval", _MODIFIERS)
def _initialize(decoder: Decoder) -> Operation:
    site, space, starts = decoder.site, _space(decoder), decoder.opcode.name.endswith("init")
    operand, *rest = decoder.take(1 + starts)
    address, count = decoder.address(operand), decoder.reader(rest[0] if starts else 1, "u32")

    def run(w: Wave) -> None:
        state, lanes = w.part(Mbarriers), w.active.index
        offsets = access.locate_shared(w, site, space, address(w), lanes, 8)
        for lane, offset, arrivals in zip(lanes, offsets.tolist(), count(w)[lanes].tolist(), strict=True):
            if not 1 <= arrivals <= _MOST_ARRIVALS:
                raise w.fault(
                    MemoryAccessError, site, lane, f"an mbarrier expects 1 to 2^20 - 1 arrivals, not {arrivals}"
                )
            if starts:
                state.initialize(offset, arrivals)
            else:
                state.at.pop(offset, None)

    return run


@instruction("mbarrier.arrive mbarrier.arrive_drop", f"{_MODIFIERS} expect_tx noComplete")
def _arrive(decoder: Decoder) -> Operation:
    op, site, space, (result, operand, *rest) = decoder.opcode, decoder.site, _space(decoder), decoder.take(2, 3)
    d, address = decoder.target(result, "b64"), decoder.address(operand)
    amount = decoder.reader(rest[0] if rest else 1, "u32")

    def run(w: Wave) -> None:
        state, phases = w.part(Mbarriers), np.empty(w.active.count, np.uint64)
        for barrier, positions in state.addressed(site, space, address(w)):
            lanes = w.active.index[positions]
            state.land(barrier)
            count, phases[positions] = int(amount(w)[lanes].sum()), barrier.phase
            if "expect_tx" in op:
                barrier.bytes, count = barrier.bytes + count, len(lanes)
            barrier.expected -= count * op.name.endswith("drop")
            state.arrive(site, barrier, lanes, count, "relaxed" not in op)
        if result is not None:
            w.put_active(d, phases)

    return run


@instruction("mbarrier.expect_tx mbarrier.complete_tx", _MODIFIERS)
def _count_bytes(decoder: Decoder) -> Operation:
    site, space, (operand, size) = decoder.site, _space(decoder), decoder.take(2)
    address, amount, sign = decoder.address(operand), decoder.reader(size, "u32"), 1 if "expect" in site.opcode else -1

    def run(w: Wave) -> None:
        state = w.part(Mbarriers)
        for barrier, positions in state.addressed(site, space, address(w)):
            barrier.bytes += sign * int(amount(w)[w.active.index[positions]].sum())
            state.advance(barrier)

    return run


@instruction("mbarrier.try_wait mbarrier.test_wait", f"{_MODIFIERS} parity")
def _wait(decoder: Decoder) -> Operation:
    op, site, space, (result, operand, token, *_) = decoder.opcode, decoder.site, _space(decoder), decoder.take(3, 4)
    d, address = decoder.target(result, "pred"), decoder.address(operand)
    phase = decoder.reader(token, "u32" if "parity" in op else "u64")

    def run(w: Wave) -> None:
        state, wanted, is_over = w.part(Mbarriers), w.active.pick(phase(w)) & 1, np.empty(w.active.count, np.bool_)
        for barrier, positions in state.addressed(site, space, address(w)):
            if barrier.copies and (wanted[positions] == barrier.phase & 1).any():
                state.land(barrier)
            is_over[positions] = passed = wanted[positions] != barrier.phase & 1
            if passed.any():
                w.events += 1
                if w.races and "relaxed" not in op:
                    w.races.acquire(np.unique(w.active.index[positions[passed]] // WARP), barrier.completed)
        w.put_active(d, is_over)

    return run
