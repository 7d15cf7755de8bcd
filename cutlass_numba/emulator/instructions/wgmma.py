"""`wgmma`. Its accumulators, and the shared memory that it reads, are off limits until its group is waited for."""

from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.budget import MULTIPLY_ADDS_PER_INSTRUCTION
from cutlass_numba.emulator.decoding import Decoder, Operation, instruction
from cutlass_numba.emulator.errors import RaceError
from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.instructions import mma
from cutlass_numba.emulator.memory import RANK_SHIFT
from cutlass_numba.emulator.registers import registers_in, written_and_read
from cutlass_numba.emulator.syntax import Instruction, Register
from cutlass_numba.emulator.tensor_map import swizzled
from cutlass_numba.emulator.wave import Wave

_SHAPES = " ".join(f"m64n{n}k{k}" for n, k in product(range(8, 257, 8), (8, 16, 32)))
_GROUP_WARPS = 4
_SWIZZLE_BYTES = (0, 128, 64, 32)


class _Groups:
    """Each warp's groups are numbered from 1. `needs` has, by slot, the group that each warp's value waits for."""

    def __init__(self, w: Wave) -> None:
        self.committed, self.finished = np.zeros((2, w.geometry.warps), np.int64)
        self.has_fenced = np.zeros(w.geometry.warps, np.bool_)
        self.times: list[list[int]] = [[] for _ in range(w.geometry.warps)]
        self.needs: dict[int, Array] = {}
        self.nothing = np.zeros(w.geometry.warps, np.int64)

    def mark(self, w: Wave, slots: list[int], groups: Array) -> None:
        here, made = w.active.warp_bits != 0, dict[int, Array]()
        for slot in slots:
            before = self.needs.get(slot, self.nothing)
            if before is not groups:
                if id(before) not in made:
                    made[id(before)] = np.where(here, groups, before)
                self.needs[slot] = made[id(before)]


def accumulator_registers(blocks: list[Block]) -> set[Register]:
    """The accumulators, and the registers that they are moved to: the assembler makes those one and the same."""
    sites = [site for block in blocks for site in block.instructions]
    found = {x for site in sites if site.opcode.startswith("wgmma.mma") for x in registers_in(site.operands[:1])}
    moves = [site.operands for site in sites if _is_move(site)] if found else []
    while more := {to for to, source in moves if source in found and to not in found}:
        found |= more
    return found


def _is_move(site: Instruction) -> bool:
    return site.name == "mov" and [type(operand) for operand in site.operands] == [Register, Register]


def watched(site: Instruction, operation: Operation, accumulators: set[Register]) -> Operation:
    """`operation`, with a check that it uses no accumulator too early."""
    written, read = ([x.slot for x in registers if x in accumulators] for registers in written_and_read(site))
    if site.name == "wgmma" or not (written or read):
        return operation
    moves = _is_move(site)

    def run(w: Wave) -> None:
        state = w.part(_Groups)
        needs = [state.needs.get(slot, state.nothing) for slot in read]
        for groups in needs if w.races and not moves else ():
            if (early := (groups > state.finished) & (w.active.warp_bits != 0)).any():
                cause = "an accumulator is used while wgmma may be writing it; commit its group and wait for that first"
                raise w.fault(RaceError, site, WARP * early.argmax(), cause)
        state.mark(w, written, needs[0] if moves and needs else state.nothing)
        operation(w)

    return run


@lru_cache(maxsize=4096)
def _addresses(descriptor: int, extent: int, transposed: bool) -> Array:
    """The 16-byte units of an operand: by row and then K, or if it is transposed, by K and then row."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    swizzle = _SWIZZLE_BYTES[descriptor >> 62]
    width = swizzle or 16
    if transposed:
        k, byte = np.ogrid[:16, : 2 * extent : 16]
        between_panels, between_groups = (leading, stride) if swizzle else (stride, leading)
        address = byte % width + byte // width * between_panels + k % 8 * width + k // 8 * between_groups
    else:
        row, unit = np.ogrid[:extent, :2]
        address = row % 8 * width + row // 8 * stride + unit * (16 if swizzle else leading)
    return swizzled(start + address, swizzle)


def _operand(
    w: Wave, site: Instruction, warps: Array, descriptor: int, extent: int, name: str, transposed: bool
) -> Array:
    """The `extent` rows by K of an operand in shared memory, as read by the warps of one warpgroup."""
    lane, races, address = WARP * int(warps[0]), w.races, _addresses(descriptor, extent, transposed)
    own = address.reshape(-1) + (int(w.geometry.rank_of[lane]) << RANK_SHIFT)
    offset = access.locate_shared(w, site, "shared", own, np.full(len(own), lane), 16)
    if races:
        first = _leader(w, warps[0])
        actor = races.first_wgmma + races.actor_of_warp[first]
        races.read_async(site, offset, lane, races.known[warps].min(axis=0), actor, first % w.geometry.block_warps // 4)
    values = mma.unpacked(w.shared.read(offset, 16).view(np.uint32).reshape(len(address), -1), name)
    return values.T if transposed else values


def _leader(w: Wave, warps: Any) -> Any:
    """The first warp of each warp's warpgroup."""
    return warps - warps % w.geometry.block_warps % _GROUP_WARPS


@instruction("wgmma.mma_async.sync.aligned", f"{_SHAPES} {mma.ELEMENTS} satfinite", collective=True)
def _multiply(decoder: Decoder) -> Operation:
    op, site, (d, a, b, keep, *rest) = decoder.opcode, decoder.site, decoder.take(4, 8)
    (_, n, k), (d_type, a_type, b_type) = mma.shape_of(op), mma.types_of(op)
    in_registers, flags = isinstance(a, tuple), [decoder.immediate(flag) for flag in rest]
    transposes = mma.ELEMENT_BITS[a_type] == 16
    if k * mma.ELEMENT_BITS[a_type] != 256 or len(flags) != 2 * (d_type != "s32") + transposes * (2 - in_registers):
        raise ValueError("no such shape or flags")
    sign = flags[0] * flags[1] if flags else 1
    transposes_a, transposes_b = bool(transposes and flags[2]), bool(transposes and flags[-1])
    read_a: Any = mma.gatherer(decoder, a, k // 2, a_type) if in_registers else decoder.reader(a, "b64")
    read_b, keeps, slots = decoder.reader(b, "b64"), decoder.reader(keep, "pred"), [x.slot for x in registers_in((d,))]
    read_c, write = mma.gatherer(decoder, d, n // 2, d_type), mma.scatterer(decoder, d, n // 2, d_type)
    decoder.cost = 16 * n * k // MULTIPLY_ADDS_PER_INSTRUCTION

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        state, warps = w.part(_Groups), w.active.warps
        if w.races and not state.has_fenced[warps].all():
            raise w.fault(RaceError, site, w.active.index[0], "wgmma.fence must come before a warp's first wgmma")
        left = mma.a_matrix(read_a(w), 16, a_type) if in_registers else np.empty((len(warps), 16, k))
        right, leaders = np.empty((len(warps), n, k)), _leader(w, warps)
        for leader in np.unique(leaders):
            chosen = leaders == leader
            group, lane = warps[chosen], WARP * warps[chosen][0]
            right[chosen] = _operand(w, site, group, int(read_b(w)[lane]), n, b_type, transposes_b)
            if not in_registers:
                rows = _operand(w, site, group, int(read_a(w)[lane]), 64, a_type, transposes_a)
                left[chosen] = rows.reshape(_GROUP_WARPS, 16, k)[group - leader]
        c = np.where(keeps(w)[WARP * warps, None, None], mma.c_matrix(read_c(w), 16), 0)
        write(w, mma.c_fragment(mma.multiply_add(op, sign * left, right.swapaxes(1, 2), c, d_type)))
        state.mark(w, slots, state.committed + 1)

    return run


@instruction("wgmma.fence wgmma.commit_group wgmma.wait_group", "sync aligned", collective=True)
def _order(decoder: Decoder) -> Operation:
    name, site = decoder.opcode.name.partition(".")[2], decoder.site
    allowed = decoder.immediate(decoder.take(1)[0]) if name == "wait_group" else 0

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        state, warps, races = w.part(_Groups), w.active.warps, w.races
        if name == "fence":
            state.has_fenced[warps] = True
        elif name == "commit_group":
            state.committed[warps] += 1
            for warp in warps if races else ():
                state.times[warp].append(races.now if races else 0)
        else:
            state.finished[warps] = np.maximum(state.finished[warps], state.committed[warps] - allowed)
            if races:
                times = [state.times[warp][state.finished[warp] - 1] if state.finished[warp] else 0 for warp in warps]
                races.learn(warps, races.first_wgmma + races.actor_of_warp[_leader(w, warps)], np.array(times))

    return run
