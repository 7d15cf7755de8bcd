"""The barriers of a block and of a cluster. A thread that has exited counts as having arrived."""

from typing import Any

import numpy as np

from cutlass_numba.emulator.decoding import Decoder, Operation, instruction
from cutlass_numba.emulator.errors import DeadlockError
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
        self.clock = w.races.empty(blocks) if w.races else None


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
        barrier.expects[blocks] = 0 if expects is None else expects[lanes.warps * WARP]
        if expects is None and w.races and (site.name == "bar" or ".aligned" in site.opcode):
            self._require_one_site(barrier, site, lanes, blocks)
        barrier.arrived |= lanes.warp_bits.reshape(barrier.arrived.shape)
        if waits:
            self.waits_at[lanes.mask] = number
        if w.races and barrier.clock is not None and expects is not None:
            w.races.release(lanes.warps, barrier.clock, blocks)
        w.events += 1
        self._complete(number, barrier)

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
        w, races = self.w, self.w.races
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
        if races and barrier.clock is not None:
            whole = np.flatnonzero((done & (barrier.expects == 0)).repeat(w.geometry.block_warps))
            if len(whole):
                races.release(whole, barrier.clock, whole // w.geometry.block_warps)
            warps = Lanes(freed).warps
            races.acquire(warps, barrier.clock[warps // w.geometry.block_warps])
        barrier.arrived[done] = barrier.line[done] = 0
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
            w.put(d, yes if "popc" in op else yes == voters if "and" in op else yes != 0)
        return is_free

    decoder.gate = None if "arrive" in op else gate
    decoder.holds_whole_block = expects is None
    return run


class _ClusterBarrier:
    def __init__(self, w: Wave) -> None:
        self.w = w
        self.arrived = np.zeros((w.geometry.clusters, w.geometry.size // w.geometry.clusters), np.bool_)
        self.clock = w.races.empty(w.geometry.clusters) if w.races else np.empty(0)
        self.completed = self.clock.copy()

    def complete(self) -> None:
        done = (self.arrived | ~self.w.live.mask.reshape(self.arrived.shape)).all(axis=1) & self.arrived.any(axis=1)
        if done.any():
            self.arrived[done] = False
            self.w.events += 1
            if self.w.races:
                self.completed[done] = self.clock[done]


@instruction("barrier.cluster.arrive", "release relaxed aligned")
def _cluster_arrive(decoder: Decoder) -> Operation:
    releases = "relaxed" not in decoder.opcode

    def run(w: Wave) -> None:
        state = w.part(_ClusterBarrier)
        state.arrived |= w.active.mask.reshape(state.arrived.shape)
        if w.races and releases:
            w.races.release(w.active.warps, state.clock, w.active.warps // w.races.cluster_warps)
        w.events += 1
        state.complete()

    return run


@instruction("barrier.cluster.wait", "acquire aligned")
def _cluster_wait(decoder: Decoder) -> Operation:
    def gate(w: Wave) -> Array:
        state = w.part(_ClusterBarrier)
        state.complete()
        is_free = ~state.arrived.reshape(-1)
        if w.races:
            warps = w.active.where(is_free).warps
            w.races.acquire(warps, state.completed[warps // w.races.cluster_warps])
        return is_free

    decoder.gate = gate
    return lambda w: None
