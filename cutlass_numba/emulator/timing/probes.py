"""Notes where each memory instruction goes, without moving data. Only its first executions are looked at closely."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.decoding import Decoder, Operation
from cutlass_numba.emulator.errors import MemoryAccessError
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.instructions.mma import ELEMENT_BITS, shape_of, types_of
from cutlass_numba.emulator.memory import RANK_SHIFT
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.tensor_map import TENSOR_MAP_BYTES, TensorMap, decode
from cutlass_numba.emulator.timing.signals import NO_PHASE, Act, Note, Signals
from cutlass_numba.emulator.timing.sites import addresses_of, lane_bytes, space_of
from cutlass_numba.emulator.wave import Wave

# Caches take a while to show what they keep. Banks do not.
_LOOKS_AT_GLOBAL, _LOOKS_AT_SHARED, _LOOKS_AT_BULK = 48, 4, 16
_UNIT_BYTES = 16
_PROBE_COST = 4  # as against an addition


class Look(NamedTuple):
    """One execution by `warps` warps. `clock` counts the warps that went to global memory before it."""

    clock: int
    warps: int
    lanes: Array
    address: Array


class Looks:
    """What a wave's memory instructions did. `runs` counts their executions by a warp."""

    def __init__(self, w: Wave) -> None:
        self.runs: Counter[Instruction] = Counter()
        self.shared: dict[Instruction, list[Look]] = defaultdict(list)
        self.far: dict[Instruction, list[Look]] = defaultdict(list)  # in global memory
        self.copied_bytes: dict[Instruction, int] = {}
        self.clock = 0
        self.times_run: Counter[Instruction] = Counter()

    def count(self, site: Instruction, warps: int, is_far: bool, most: int) -> bool:
        """Whether this execution is among the first `most`."""
        self.runs[site] += warps
        self.times_run[site] += 1
        self.clock += warps * is_far
        return self.times_run[site] <= most

    def add(self, site: Instruction, space: str, warps: int, lanes: Array, address: Array) -> None:
        for name, chosen, part in access.route(space, address) if len(address) else ():
            if name == "global":
                self.far[site].append(Look(self.clock, warps, lanes[chosen], part))
            elif name != "local":
                self.shared[site].append(Look(0, warps, lanes[chosen], part % (1 << RANK_SHIFT)))


class Comparisons:
    """While `signs` is kept, it has the sign of the difference in each test of two integers for equality."""

    def __init__(self, w: Wave) -> None:
        self.signs: list[bytes] | None = None


def at_equality(decoder: Decoder) -> Operation:
    first, second = (decoder.reader(operand, "s" + decoder.opcode.type[1:]) for operand in decoder.operands[1:3])

    def run(w: Wave) -> None:
        if (signs := w.part(Comparisons).signs) is not None:
            signs.append(np.sign(w.active.pick(first(w) - second(w))).tobytes())

    return run


Places = Callable[[Wave], tuple[Array, Array]]  # lanes, and an address for each


def _matrix_places(decoder: Decoder) -> Places:
    """The 16-byte pieces of a matrix that a warp moves together."""
    op, address = decoder.opcode, decoder.address(addresses_of(decoder.site)[0])
    if decoder.site.name != "wmma":
        rows = 8 * int(op.choice("x1 x2 x4")[1])
        return lambda w: (w.active.index[(giving := w.active.index % WARP < rows)], address(w)[giving])
    (m, n, k), matrix, bits = shape_of(op), op.choice("a b c d"), ELEMENT_BITS[types_of(op)[0]]
    rows, columns = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))
    lines, length = (rows, columns) if "row" in op else (columns, rows)
    stride = decoder.reader(decoder.operands[2] if decoder.operands[2:] else length, "s32")
    piece, line = np.divmod(np.arange(lines * max(length * bits // 8 // _UNIT_BYTES, 1)), lines)

    def places(w: Wave) -> tuple[Array, Array]:
        first, step = address(w)[::WARP, None], w.active.pick(stride(w))[::WARP, None].astype(np.int64) * bits // 8
        lanes = w.active.index[::WARP, None] + np.arange(len(line)) % WARP
        return lanes.reshape(-1), (first + line * step + piece * _UNIT_BYTES).reshape(-1)

    return places


def _first_of_each_warp(lanes: Array, address: Array) -> tuple[Array, Array]:
    first = np.unique(lanes // WARP, return_index=True)[1]
    return lanes[first], address[first]


def at_access(decoder: Decoder, is_combined: bool = False) -> Operation | None:
    site, space = decoder.site, space_of(decoder.site)
    if space in ("constant", "local"):
        return None
    address, is_far = decoder.address(addresses_of(site)[0]), space != "shared"
    is_matrix = site.name in ("ldmatrix", "stmatrix", "wmma")
    places = _matrix_places(decoder) if is_matrix else lambda w: (w.active.index, address(w))
    most = _LOOKS_AT_GLOBAL if is_far else _LOOKS_AT_SHARED
    decoder.cost = _PROBE_COST if site.guard else 1

    def run(w: Wave) -> None:
        looks, warps = w.part(Looks), len(w.active.warps)
        if looks.count(site, warps, is_far, most):
            looks.add(site, space, warps, *(_first_of_each_warp(*places(w)) if is_combined else places(w)))

    return run


def at_async_copy(decoder: Decoder) -> Operation:
    site, (to, source, size, *rest) = decoder.site, decoder.operands
    destination, origin = decoder.address(to), decoder.address(source)
    limit = rest[0] if len(rest) > ("L2::cache_hint" in decoder.opcode) else size
    ignores = getattr(limit, "bits", 0) == 1
    given = decoder.reader(limit, "pred" if ignores else "u32")

    def run(w: Wave) -> None:
        looks, warps, lanes = w.part(Looks), len(w.active.warps), w.active.index
        if looks.count(site, warps, True, _LOOKS_AT_GLOBAL):
            reads = w.active.pick(given(w)).astype(np.bool_) != ignores
            looks.add(site, "global", warps, lanes[reads], origin(w)[reads])
            if looks.times_run[site] <= _LOOKS_AT_SHARED:
                looks.add(site, "shared", warps, lanes, destination(w))

    return run


def _tensor_map(w: Wave, site: Instruction, address: int, lane: int) -> TensorMap:
    (offset,) = access.locate(w, site, "global", np.array([address]), np.array([lane]), TENSOR_MAP_BYTES, False, 64)[1]
    if (found := decode(w.memory.bytes[offset : offset + TENSOR_MAP_BYTES].tobytes())) is None:
        raise w.fault(MemoryAccessError, site, lane, "this is not the address of a tensor map")
    return found


def _stated_bytes(site: Instruction) -> object:
    if site.name != "cp":
        return lane_bytes(site)
    return 0 if ".tensor" in site.opcode else site.operands[2]  # a tensor map has the size of its own box


def at_bulk_copy(decoder: Decoder) -> Operation:
    op, site, operands = decoder.opcode, decoder.site, decoder.operands
    is_store, is_tiled, is_bulk = "bulk_group" in op, "tensor" in op, site.name == "cp"
    far = operands[0 if is_store or not is_bulk else 1]
    address, corner = decoder.address(far), [decoder.reader(item, "s32") for item in far.coordinates]
    amount = decoder.reader(_stated_bytes(site), "u32")
    signal = None if is_store else decoder.address(addresses_of(site)[-1])
    ranks = decoder.reader(operands[4 - is_tiled] if "multicast::cluster" in op else 0, "b16")
    decoder.cost = 8 * _PROBE_COST

    def units(w: Wave, lane: int, at: int) -> Array:
        if not is_tiled:
            return at + np.arange(0, amount(w)[lane], _UNIT_BYTES)
        _, addresses, valid = _tensor_map(w, site, at, lane).units([int(read(w)[lane]) for read in corner])
        return addresses[valid > 0]

    def run(w: Wave) -> None:
        looks, signals, lanes, starts = w.part(Looks), w.part(Signals), w.active.index.tolist(), address(w).tolist()
        size_of = {at: _tensor_map(w, site, at, lanes[0]).box_bytes for at in set(starts) if is_tiled}
        sizes = [size_of[at] for at in starts] if is_tiled else w.active.pick(amount(w)).tolist()
        looks.copied_bytes[site] = sizes[0]
        if looks.count(site, len(lanes), True, _LOOKS_AT_BULK) and "global" in op:
            pieces = [units(w, lane, at) for lane, at in zip(lanes, starts, strict=True)]
            looks.add(site, "global", len(lanes), np.repeat(lanes, list(map(len, pieces))), np.concatenate(pieces))
        if signal is None:
            signals.notes += [Note(site, Act.COPIES, 1 << lane // WARP, NO_PHASE) for lane in lanes]
            return
        for lane, barrier, size in zip(lanes, signal(w).tolist(), sizes, strict=True):
            signals.deliver(site, lane, barrier, size, int(ranks(w)[lane]))

    return run
