"""WMMA. Its fragments are opaque, so the order here is the emulator's own: lanes take the elements in turn, along K for
A and B and along N for C, and start again where a fragment has room for copies."""

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.budget import MULTIPLY_ADDS_PER_INSTRUCTION
from cutlass_numba.emulator.decoding import SHARED, Decoder, Opcode, Operation, instruction
from cutlass_numba.emulator.errors import MemoryAccessError
from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.instructions.mma import (
    ELEMENT_BITS,
    ELEMENTS,
    gatherer,
    multiply_add,
    register_type,
    scatterer,
    shape_of,
    types_of,
)
from cutlass_numba.emulator.instructions.move import space_of
from cutlass_numba.emulator.wave import Wave

_MODIFIERS = f"sync aligned row col {ELEMENTS} m16n16k16 m32n8k16 m8n32k16 m16n16k8 m8n8k4 m8n8k32 m8n8k128"


def _extent(op: Opcode, matrix: str) -> tuple[int, int]:
    m, n, k = shape_of(op)
    return {"a": (m, k), "b": (n, k)}.get(matrix, (m, n))


def _elements(op: Opcode, matrix: str, name: str) -> int:
    lines, length = _extent(op, matrix)
    return 16 if matrix in "ab" and name == "f16" else lines * length // WARP


@instruction("wmma.load wmma.store", f"a b c d {_MODIFIERS} global {SHARED}", collective=True)
def _move(decoder: Decoder) -> Operation:
    op, site, (first, second, *rest) = decoder.opcode, decoder.site, decoder.take(2, 3)
    matrix, (name,) = op.choice("a b c d"), types_of(op)
    registers, operand = (second, first) if matrix == "d" else (first, second)
    (lines, length), bits, elements = _extent(op, matrix), ELEMENT_BITS[name], _elements(op, matrix, name)
    size, runs_along = max(bits // 8, 1), ("col" in op) == (matrix == "b")
    # Elements narrower than a byte move a byte at a time.
    line, place = np.divmod(np.arange(0, WARP * elements, 8 * size // bits) % (lines * length), length)
    strided, contiguous = (line, place) if runs_along else (place, line)
    address, space = decoder.address(operand), space_of(decoder, operand)
    packed_stride = length if runs_along else lines
    stride = decoder.reader(rest[0] if rest else packed_stride, "s32")
    write = scatterer(decoder, registers, elements, name) if matrix != "d" else None
    readers = [decoder.reader(item, register_type(name)) for item in registers] if matrix == "d" else []

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        start, step = address(w)[::WARP, None], w.active.pick(stride(w))[::WARP, None].astype(np.int64) * bits // 8
        if (start % 16).any() or (step % 16).any():
            cause = "WMMA needs a matrix whose address and stride are multiples of 16 bytes"
            raise w.fault(MemoryAccessError, site, w.active.index[0], cause)
        addresses = (start + strided * step + contiguous * bits // 8).reshape(-1)
        lanes = w.active.index.repeat(len(line) // WARP)
        if write:
            write(w, access.load(w, site, space, addresses, lanes, size))
        else:
            words = np.stack([w.active.pick(read(w)) for read in readers], axis=1)
            access.store(w, site, space, addresses, lanes, words.reshape(-1).view(f"u{size}"))

    return run


@instruction("wmma.mma", f"{_MODIFIERS} satfinite xor and popc rn", collective=True)
def _multiply(decoder: Decoder) -> Operation:
    op, site, (d, *sources) = decoder.opcode, decoder.site, decoder.take(4)
    (m, n, k), (d_type, *types) = shape_of(op), types_of(op)
    types = ["f16", "f16", *types] if len(types) == 1 else types
    readers = [
        gatherer(decoder, x, _elements(op, *kind), kind[1]) for x, *kind in zip(sources, "abc", types, strict=True)
    ]
    write, extents = scatterer(decoder, d, m * n // WARP, d_type), [_extent(op, matrix) for matrix in "abc"]
    decoder.cost = min(m * n * k, 4096) // MULTIPLY_ADDS_PER_INSTRUCTION

    def matrix(fragment: Array, extent: tuple[int, int]) -> Array:
        return fragment.reshape(len(fragment), -1, *extent)[:, 0]

    def run(w: Wave) -> None:
        w.require_whole_warps(site)
        a, b, c = (matrix(read(w), extent) for read, extent in zip(readers, extents, strict=True))
        write(w, multiply_add(op, a, b.swapaxes(1, 2), c, d_type))

    return run
