"""What the lanes of a warp do together: shuffles, votes, and matrices to and from shared memory."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from cutlass_numba.emulator import access, floats
from cutlass_numba.emulator.access import SPACES
from cutlass_numba.emulator.checking.stamps import run_starts
from cutlass_numba.emulator.checking.unwritten import Origin
from cutlass_numba.emulator.decoding import SHARED, Decoder, Operation, Reader, instruction
from cutlass_numba.emulator.geometry import LANE_BITS, WARP, Array
from cutlass_numba.emulator.lanes import Lanes
from cutlass_numba.emulator.memory import UNITS
from cutlass_numba.emulator.wave import Wave

_REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _members(decoder: Decoder, operand: Any) -> Reader:
    """A function that gives the lanes which take part with each lane. The scheduler has gathered them."""
    decoder.members = read = decoder.reader(operand, "b32")
    return lambda w: read(w) & w.members.warp_bits.repeat(WARP)


def _results(decoder: Decoder, operand: Any) -> tuple[int, int]:
    """The slots of `d` or `d|p`."""
    value, predicate = operand if isinstance(operand, tuple) else (operand, None)
    return decoder.target(value, "b32"), decoder.target(predicate, "pred")


def _ballot(votes: Array) -> Array:
    return np.packbits(votes, bitorder="little").view("<u4")


@instruction("shfl.sync", "up down bfly idx b32", collective=True)
def _shuffle(decoder: Decoder) -> Operation:
    site, (result, a, b, c, mask) = decoder.site, decoder.take(5)
    (d, p), members, mode = (
        _results(decoder, result),
        _members(decoder, mask),
        decoder.opcode.choice("up down bfly idx"),
    )
    value, distance, packed = decoder.reader(a, "b32"), decoder.reader(b, "s32"), decoder.reader(c, "s32")

    def run(w: Wave) -> None:
        lane, step, segment = w.geometry.lanes % WARP, distance(w) & 31, packed(w) >> 8 & 31
        limit = lane & segment | packed(w) & 31 & ~segment
        if mode == "idx":
            source = lane & segment | step & ~segment
        elif mode == "bfly":
            source = lane ^ step
        else:
            source = lane - step if mode == "up" else lane + step
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, lane)
        taken = value(w).take(w.geometry.lanes + source - lane)
        absent = w.active.where(members(w) >> source & 1 == 0)
        if w.unwritten.is_twin:
            taken = np.where(absent.mask, ~taken, taken)
        elif absent.count and w.checks.member_masks:
            cause = "lane {} is read by a shuffle, but has exited or is not in the member mask"
            w.unwritten.note(w, Origin(site, cause, absent.index, absent.pick(source)))
        w.put(d, taken)
        w.put(p, valid)

    return run


@instruction("vote", "sync all any uni ballot pred b32", collective=True)
def _vote(decoder: Decoder) -> Operation:
    op, (result, source, mask) = decoder.opcode, decoder.take(3)
    d, vote, members = decoder.target(result, op.type), decoder.reader(source, "pred"), _members(decoder, mask)
    outcomes: dict[str, Callable[[Array, Array], Array]] = {
        "ballot": lambda yes, voters: yes,
        "all": lambda yes, voters: yes == voters,
        "any": lambda yes, voters: yes != 0,
        "uni": lambda yes, voters: (yes == 0) | (yes == voters),
    }
    outcome = outcomes[op.choice("all any uni ballot")]

    def run(w: Wave) -> None:
        voters = members(w)
        w.put(d, outcome(_ballot(vote(w)).repeat(WARP) & voters, voters))

    return run


@instruction("activemask", "b32")
def _active_mask(decoder: Decoder) -> Operation:
    d = decoder.target(decoder.take(1)[0], "b32")
    return lambda w: w.put(d, w.active.warp_bits.repeat(WARP))


@instruction("match", "any all sync b32 b64", collective=True)
def _match(decoder: Decoder) -> Operation:
    op, (result, source, mask) = decoder.opcode, decoder.take(3)
    (d, p), value, members = _results(decoder, result), decoder.reader(source, op.type), _members(decoder, mask)

    def run(w: Wave) -> None:
        rows, voters = value(w).reshape(-1, WARP), members(w)
        same = _ballot((rows[:, :, None] == rows[:, None, :]).reshape(-1)) & voters
        w.put(d, same if "any" in op else same * (same == voters))
        w.put(p, same == voters)

    return run


@instruction("redux.sync", f"{' '.join(_REDUCTIONS)} u32 s32 b32", collective=True)
def _reduce(decoder: Decoder) -> Operation:
    op, (result, source, mask) = decoder.opcode, decoder.take(3)
    d, value, members = decoder.target(result, op.type), decoder.reader(source, op.type), _members(decoder, mask)
    name = op.choice(" ".join(_REDUCTIONS))

    def run(w: Wave) -> None:
        x, included = value(w), members(w)[:, None] & LANE_BITS != 0
        neutral = x[:, None] if name in ("min", "max", "and") else x.dtype.type(0)
        rows = np.where(included, x.reshape(-1, WARP).repeat(WARP, axis=0), neutral)
        w.put(d, _REDUCTIONS[name].reduce(rows, axis=1, dtype=x.dtype))

    return run


@instruction("redux.sync", "min max abs NaN f32", collective=True)
def _reduce_floats(decoder: Decoder) -> Operation:
    op, (result, source, mask) = decoder.opcode, decoder.take(3)
    d, value, members = decoder.target(result, "f32"), decoder.reader(source, "f32"), _members(decoder, mask)

    def run(w: Wave) -> None:
        x, included = np.abs(value(w)) if "abs" in op else value(w), members(w)[:, None] & LANE_BITS != 0
        rows = np.where(included, x.reshape(-1, WARP).repeat(WARP, axis=0), x[:, None])
        best = reduce(partial(floats.extreme, op.choice("min max")), rows.T)
        w.put(d, floats.encode(np.where(np.isnan(rows).any(axis=1) & ("NaN" in op), np.nan, best), "f32"))

    return run


@instruction("elect.sync", collective=True)
def _elect(decoder: Decoder) -> Operation:
    result, mask = decoder.take(2)
    (d, p), members = _results(decoder, result), _members(decoder, mask)

    def run(w: Wave) -> None:
        voters = members(w)
        leader = np.bitwise_count((voters & -voters) - 1).astype(np.uint32)
        w.put(d, leader)
        w.put(p, leader == w.geometry.lanes % WARP)

    return run


@instruction("bar.warp.sync", collective=True)
def _sync(decoder: Decoder) -> Operation:
    members = _members(decoder, decoder.take(1)[0])

    def run(w: Wave) -> None:
        masks = members(w) * w.active.mask
        for mask in np.unique(masks[run_starts(masks)]):
            warps = Lanes(masks == mask).warps
            lanes = (WARP * warps[:, None] + np.flatnonzero(mask & LANE_BITS)).reshape(-1)
            if len(lanes):
                w.order.synchronize(lanes, lanes // WARP)

    return run


def _transposed(words: Array) -> Array:
    """Matrices of 8 x 8 halves, each given as 32 words on the last axis."""
    halves = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 8, 8)
    return halves.transpose(0, 2, 1).reshape(*words.shape[:-1], 2 * WARP).view(np.uint32)


@instruction("ldmatrix stmatrix", f"sync aligned m8n8 x1 x2 x4 trans b16 {SHARED}", collective=True)
def _matrices(decoder: Decoder) -> Operation:
    op, site = decoder.opcode, decoder.site
    registers, operand = decoder.take(2)[:: 1 if op.name == "ldmatrix" else -1]
    count, address, space = int(op.choice("x1 x2 x4")[1]), decoder.address(operand), SPACES[op.choice(SHARED)]
    place = decoder.target if op.name == "ldmatrix" else decoder.source
    slots, transposes = [place(item, "b32") for item in decoder.vector(registers, count)], "trans" in op

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        rows, lanes = (x.reshape(-1, WARP)[:, : 8 * count].reshape(-1) for x in (address(w), w.active.index))
        if op.name == "ldmatrix":
            words = access.load(w, site, space, rows, lanes, 16).view(np.uint32).reshape(-1, count, WARP)
            words = _transposed(words) if transposes else words
            for i, slot in enumerate(slots):
                w.put_active(slot, words[:, i].flatten())
        else:
            words = np.stack([w.active.pick(w.registers[s]).view(np.uint32).reshape(-1, WARP) for s in slots], axis=1)
            words = _transposed(words) if transposes else words
            access.store(w, site, space, rows, lanes, words.reshape(-1).view(UNITS[16]))

    return run


@instruction("movmatrix", "sync aligned m8n8 trans b16", collective=True)
def _transpose(decoder: Decoder) -> Operation:
    site, (result, source) = decoder.site, decoder.take(2)
    d, value = decoder.target(result, "b32"), decoder.reader(source, "b32")

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        w.put(d, _transposed(value(w).reshape(-1, WARP)).reshape(-1))

    return run
