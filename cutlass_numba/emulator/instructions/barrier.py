"""The barriers of a block. A thread that has exited counts as having arrived."""

from typing import Any

import numpy as np

from cutlass_numba.emulator.checking.stamps import run_starts
from cutlass_numba.emulator.decoding import Decoder, Operation, instruction
from cutlass_numba.emulator.errors import DeadlockError, RaceError
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.lanes import Lanes
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.wave import Wave

_BARRIERS = 16


class _Barrier:
    """One numbered barrier, in every block of the wave. A block that `expects` 0 threads expects them all."""

    def __init__(self, w: Wave) -> None:
        blocks = w.geometry.blocks
        self.arrived = np.zeros((blocks, w.geometry.block_warps), np.uint32)
        self.expects = np.zeros(blocks, np.int64)
        self.line = np.zeros(blocks, np.int64)  # of the instruction at which a whole block must meet
        self.reduces = np.zeros(blocks, np.bool_)
        self.clock = w.order.empty(blocks)
        # When each warp of the cluster arrived with a count: for this use of the barrier, and for the one before.
        self.times, self.last_times = np.zeros((2, blocks, w.order.cluster_warps), np.int32)


class BlockBarriers:
    def __init__(self, w: Wave) -> None:
        self.w = w
        self.barriers: dict[int, _Barrier] = {}
        self.waits_at = np.full(w.geometry.size, -1, np.int8)
        self.votes = np.zeros(w.geometry.size, np.bool_)
        self.tally = np.zeros((2, w.geometry.size), np.uint32)  # for a reduction: the yes votes, and the voters
        self.sites: dict[int, Instruction] = {}
        self.is_voting = False
        self.live_count = w.live.count

    def arrive(self, site: Instruction, number: int, lanes: Lanes, expects: Array | None, waits: bool) -> None:
        w, block_warps = self.w, self.w.geometry.block_warps
        barrier = self.barriers.get(number) or self.barriers.setdefault(number, _Barrier(w))
        blocks = lanes.warps // block_warps
        counts = np.zeros(len(blocks), np.int64) if expects is None else expects[lanes.warps * WARP]
        if w.checks.barriers:
            self._require_agreement(barrier, site, lanes, counts)
            if expects is None and (site.name == "bar" or ".aligned" in site.opcode):
                self._require_one_site(barrier, site, lanes, blocks)
        # Once a thread has given no count, the whole block takes part.
        is_whole = barrier.arrived.any(axis=1)[blocks] & (barrier.expects[blocks] == 0)
        barrier.expects[blocks], barrier.reduces[blocks] = counts * ~is_whole, ".red" in site.opcode
        barrier.arrived |= lanes.warp_bits.reshape(barrier.arrived.shape)
        if waits:
            self.waits_at[lanes.mask] = number
        if expects is not None:
            barrier.times[blocks, lanes.warps % w.order.cluster_warps] = w.order.timeline.tick(site)
            own = blocks[run_starts(blocks)]
            released = w.order.released(lanes.index, lanes.pick(w.geometry.block_of))
            barrier.clock[own] = np.maximum(barrier.clock[own], released)
            if w.checks.barriers:
                self._require_turn(barrier, site, lanes, own)
        w.events += 1
        self._complete(number, barrier)

    def _require_agreement(self, barrier: _Barrier, site: Instruction, lanes: Lanes, counts: Array) -> None:
        """Those who share one use of a barrier arrive once each, with one count, and all reduce or none does."""
        w, blocks = self.w, lanes.warps // self.w.geometry.block_warps
        is_begun = barrier.arrived.any(axis=1)[blocks]
        first = np.where(is_begun, barrier.expects[blocks], counts[np.searchsorted(blocks, blocks)])
        whole = w.geometry.block_lanes
        faults = {
            "a thread arrives at a barrier again before it has completed": (
                barrier.arrived.reshape(-1)[lanes.warps] & lanes.warp_bits[lanes.warps] != 0
            ),
            "the threads at one barrier give it different counts": (
                np.where(first, first, whole) != np.where(counts, counts, whole)
            ),
            "some threads at one barrier reduce, and others do not": (
                is_begun & (barrier.reduces[blocks] != (".red" in site.opcode))
            ),
        }
        for cause, wrong in faults.items():
            if wrong.any():
                raise w.fault(DeadlockError, site, WARP * lanes.warps[wrong.argmax()], cause)

    def _require_turn(self, barrier: _Barrier, site: Instruction, lanes: Lanes, blocks: Array) -> None:
        """A barrier with a count takes whoever comes first. So no other warp may be able to come in their place."""
        w = self.w
        is_crowded = (barrier.arrived != 0).sum(axis=1) * WARP > np.where(barrier.expects, barrier.expects, np.inf)
        for block in blocks[is_crowded[blocks] | barrier.last_times[blocks].any(axis=1)].tolist():
            own = lanes.index[lanes.pick(w.geometry.block_of) == block]
            lane = own[-1] if is_crowded[block] else w.order.first_unaware(own, None, barrier.last_times[block])
            if lane is not None:
                cause = (
                    f"more than the {barrier.expects[block]} threads that a barrier counts may reach it at once; "
                    "give each group a barrier of its own, or wait until its last use is over"
                )
                raise w.fault(RaceError, site, lane, cause)

    def _require_one_site(self, barrier: _Barrier, site: Instruction, lanes: Lanes, blocks: Array) -> None:
        self.sites[id(site)] = site
        elsewhere = (barrier.line[blocks] != 0) & (barrier.line[blocks] != id(site))
        if elsewhere.any():
            other = self.sites[int(barrier.line[blocks[elsewhere.argmax()]])]
            cause = f"divergent barrier: other threads of this block wait at another one, {other.describe()}"
            lane = lanes.index[np.searchsorted(lanes.index, WARP * lanes.warps[elsewhere.argmax()])]
            raise self.w.fault(DeadlockError, site, lane, cause)
        barrier.line[blocks] = id(site)

    def _complete(self, number: int, barrier: _Barrier) -> None:
        w = self.w
        missing = w.live.warp_bits.reshape(barrier.arrived.shape) & ~barrier.arrived != 0
        present = ((barrier.arrived != 0) & ~missing).sum(axis=1) * WARP
        done = (present > 0) & np.where(barrier.expects == 0, ~missing.any(axis=1), present >= barrier.expects)
        if not done.any():
            return
        freed = (self.waits_at == number) & done.repeat(w.geometry.block_lanes)
        self.waits_at[freed] = -1
        if self.is_voting:
            counts = np.stack([freed & self.votes, freed]).reshape(2, len(done), -1).sum(axis=2)
            self.tally = np.where(freed, counts.repeat(w.geometry.block_lanes, axis=1), self.tally).astype(np.uint32)
        whole = done & (barrier.expects == 0)
        if whole.any():
            lanes = np.flatnonzero(whole.repeat(w.geometry.block_lanes))
            w.order.synchronize(lanes, w.geometry.block_of.take(lanes))
            w.order.settle(whole, w.live.warp_bits.reshape(barrier.arrived.shape).any(axis=1))
        if (done & ~whole).any() and len(lanes := np.flatnonzero(freed & ~whole.repeat(w.geometry.block_lanes))):
            w.order.adopt(lanes, barrier.clock, w.geometry.block_of.take(lanes))
        barrier.last_times[done] = barrier.times[done]
        barrier.arrived[done] = barrier.line[done] = barrier.times[done] = 0
        barrier.clock[done] = w.order.empty()
        w.events += 1

    def is_free(self) -> Array:
        if self.w.live.count != self.live_count:
            self.live_count = self.w.live.count
            for number, barrier in self.barriers.items():
                self._complete(number, barrier)
        return self.waits_at < 0


@instruction("bar barrier", "cta sync arrive red aligned popc and or u32 pred")
def _block_barrier(decoder: Decoder) -> Operation:
    op, site, reduces = decoder.opcode, decoder.site, "red" in decoder.opcode
    operands = decoder.take(3, 4)[1:-1] if reduces else decoder.take(1, 2)
    number, expects = decoder.reader(operands[0], "u32"), decoder.reader(operands[1], "u32") if operands[1:] else None
    vote = decoder.reader(decoder.operands[-1], "pred") if reduces else None
    d = decoder.target(decoder.operands[0], op.type) if reduces else -1

    def run(w: Wave) -> None:
        state, numbers, threads = w.part(BlockBarriers), number(w), expects(w) if expects else None
        if vote:
            state.is_voting, state.votes = True, np.where(w.active.mask, vote(w), state.votes)
        used: Any = operands[:1] if isinstance(operands[0], int) else np.unique(w.active.pick(numbers)).tolist()
        if max(used) >= _BARRIERS or (threads is not None and (w.active.pick(threads) % WARP).any()):
            cause = f"a block has barriers 0 to {_BARRIERS - 1}, and each counts threads in multiples of {WARP}"
            raise w.fault(DeadlockError, site, w.active.index[0], cause)
        for chosen in used:
            lanes = w.active if len(used) == 1 else w.active.where(numbers == chosen)
            state.arrive(site, chosen, lanes, threads, "arrive" not in op)

    def gate(w: Wave) -> Array:
        state = w.part(BlockBarriers)
        is_free = state.is_free()
        if reduces:
            yes, voters = state.tally
            holds = yes == voters if "and" in op else yes != 0
            w.put(d, yes if "popc" in op else holds)
        return is_free

    decoder.gate = None if "arrive" in op else gate
    decoder.holds_whole_block = expects is None
    return run
