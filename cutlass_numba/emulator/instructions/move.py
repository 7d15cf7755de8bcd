"""Moves, loads and stores."""

from typing import Any

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.access import SPACE_NAMES, SPACES
from cutlass_numba.emulator.decoding import (
    CACHE_HINTS,
    FLOATS,
    INTEGERS,
    SCOPES,
    Decoder,
    Formula,
    Opcode,
    Operation,
    Reader,
    formula,
    instruction,
)
from cutlass_numba.emulator.errors import MemoryAccessError
from cutlass_numba.emulator.geometry import Array
from cutlass_numba.emulator.memory import RANK_SHIFT, UNITS, WINDOW_SHIFT, WINDOWS
from cutlass_numba.emulator.special import CLOCKS
from cutlass_numba.emulator.syntax import BITS, DTYPES, Special, Variable
from cutlass_numba.emulator.wave import Wave

_ACCESS = (
    f"{INTEGERS} {FLOATS} b8 u8 s8 b128 {SPACE_NAMES} {SCOPES} {CACHE_HINTS} v2 v4 v8 "
    "weak volatile relaxed acquire release mmio nc ca cg cs lu cv wb wt"
)
_SEGMENTS = {"param": "param", "param::entry": "param", "const": "const"}


@instruction("mov.b128")
def _move_halves(decoder: Decoder) -> Operation:
    results, sources = (decoder.vector(operand, 2) for operand in decoder.take(2))
    slots, readers = [decoder.target(x, "b64") for x in results], [decoder.reader(x, "b64") for x in sources]

    def run(w: Wave) -> None:
        for slot, value in zip(slots, [read(w) for read in readers], strict=True):
            w.put(slot, value)

    return run


@instruction("mov", f"pred {INTEGERS} {FLOATS}")
def _move(decoder: Decoder) -> Operation:
    name, (result, source) = decoder.opcode.type, decoder.take(2)
    whole = DTYPES[name if name == "pred" else f"b{BITS[name]}"]
    if isinstance(source, tuple):
        bits = BITS[name] // len(source)
        d, readers = decoder.target(result, name), [decoder.reader(item, f"b{bits}") for item in source]
        return lambda w: w.put(d, sum(read(w).astype(whole) << bits * i for i, read in enumerate(readers)))  # type: ignore[arg-type]
    if isinstance(result, tuple):
        bits = BITS[name] // len(result)
        s, slots, part = (
            decoder.source(source, name),
            [decoder.target(item, f"b{bits}") for item in result],
            f"u{bits // 8}",
        )

        def split(w: Wave) -> None:
            value = w.registers[s].view(whole)
            for i, slot in enumerate(slots):
                w.put(slot, (value >> bits * i).astype(part))

        return split
    d = decoder.target(result, name)
    if isinstance(source, Special) and source.name in CLOCKS:
        return lambda w: w.put(d, w.fill(w.evaluate(source), BITS[name]))
    s = decoder.source(source, name)
    return lambda w: w.put(d, w.registers[s])


def space_of(decoder: Decoder, address: Any) -> str:
    """The memory that an instruction addresses. The parameters of an inlined function are in local memory."""
    space = decoder.opcode.choice(SPACE_NAMES)
    base = getattr(address, "base", None)
    return SPACES[base.space] if isinstance(base, Variable) and space in ("", "param") else SPACES[space]


def _in_segment(w: Wave, segment: str, address: Array) -> Array:
    """The whole address of a parameter or a constant, of which a kernel may have kept only the low 32 bits."""
    start = w.memory.segments[segment]
    return (address.astype(np.int64) - start).astype(np.uint32).astype(np.int64) + start


def _address(decoder: Decoder, operand: Any) -> Reader:
    address, segment = decoder.address(operand), _SEGMENTS.get(decoder.opcode.choice(SPACE_NAMES))
    if segment is None or isinstance(operand.base, Variable):
        return address
    return lambda w: _in_segment(w, segment, address(w))


@instruction("ld ldu", _ACCESS)
def _load(decoder: Decoder) -> Operation:
    op, site, (results, operand, *_) = decoder.opcode, decoder.site, decoder.take(2, 3)
    count, kind = op.vector
    targets = [decoder.extender(item, kind) for item in decoder.vector(results, count)]
    address, space, element = _address(decoder, operand), space_of(decoder, operand), DTYPES[kind]
    size = UNITS[count * element.itemsize].itemsize

    def run(w: Wave) -> None:
        values = access.load(w, site, space, address(w), w.active.index, size).view(element).reshape(-1, count)
        for (slot, extend), value in zip(targets, np.ascontiguousarray(values.T), strict=True):
            w.put_active(slot, extend(value) if extend else value)

    return run


@instruction("st", _ACCESS)
def _store(decoder: Decoder) -> Operation:
    op, site, (operand, sources, *_) = decoder.opcode, decoder.site, decoder.take(2, 3)
    count, kind = op.vector
    element, readers = DTYPES[kind], [decoder.reader(item, kind) for item in decoder.vector(sources, count)]
    address, space, unit = decoder.address(operand), space_of(decoder, operand), UNITS[count * element.itemsize]

    def run(w: Wave) -> None:
        values = np.empty((w.active.count, count), element)
        for i, read in enumerate(readers):
            values[:, i] = w.active.pick(read(w))
        access.store(w, site, space, address(w), w.active.index, values.view(unit).reshape(-1))

    return run


@instruction("cvta", f"to {SPACE_NAMES} u64")
def _convert_address(decoder: Decoder) -> Operation:
    op, (result, source) = decoder.opcode, decoder.take(2)
    space, d, read = op.choice(SPACE_NAMES), decoder.target(result, "u64"), decoder.reader(source, "u64")
    if space in _SEGMENTS:
        return lambda w: w.put(d, _in_segment(w, _SEGMENTS[space], read(w)))
    window = WINDOWS.get(space.partition(":")[0], 0)
    shift = np.uint64(-window % 2**64 if "to" in op else window)
    return lambda w: w.put(d, read(w) + shift)


@formula("getctarank", "shared::cluster u32 u64")
def _rank_of_address(op: Opcode) -> Formula:
    return Formula(lambda a: (a >> RANK_SHIFT).astype(np.uint32) & 0xFF, "u32", (op.type,))


@formula("isspacep", SPACE_NAMES)
def _is_in_space(op: Opcode) -> Formula:
    window = WINDOWS.get(op.choice(SPACE_NAMES).partition(":")[0])
    if window is None:
        return Formula(lambda a: a < min(WINDOWS.values()), "pred", ("u64",))
    return Formula(lambda a: a >> WINDOW_SHIFT == window >> WINDOW_SHIFT, "pred", ("u64",))


@instruction("mapa", "shared::cluster u32 u64")
def _map_address(decoder: Decoder) -> Operation:
    name, site, (result, source, rank) = decoder.opcode.type, decoder.site, decoder.take(3)
    d, address, block = decoder.target(result, name), decoder.reader(source, name), decoder.reader(rank, "u32")
    mask = ~DTYPES[name].type(0xFF << RANK_SHIFT)

    def run(w: Wave) -> None:
        outside = w.active.where(block(w) >= w.geometry.cluster_blocks)
        if outside.count:
            cause = f"a cluster of {w.geometry.cluster_blocks} blocks has no rank {block(w)[outside.index[0]]}"
            raise w.fault(MemoryAccessError, site, outside.index[0], cause)
        w.put(d, address(w) & mask | block(w) << RANK_SHIFT)

    return run


@instruction("createpolicy", f"fractional {CACHE_HINTS} L2::evict_unchanged b64")
def _create_policy(decoder: Decoder) -> Operation:
    """A policy is opaque, and changes no result."""
    d = decoder.target(decoder.take(1, 2)[0], "b64")
    return lambda w: w.put(d, np.zeros(w.geometry.size, np.uint64))


@instruction("discard applypriority", "global L2 L2::evict_normal")
def _cache_hint(decoder: Decoder) -> Operation:
    return lambda w: None
