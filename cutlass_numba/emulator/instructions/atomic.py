"""`atom` and `red`. Lanes that share an address take turns, lowest first."""

from collections.abc import Callable, Iterator

import numpy as np

from cutlass_numba.emulator import access, floats
from cutlass_numba.emulator.decoding import FLOATS, INTEGERS, SCOPES, SHARED, Decoder, Operation, instruction
from cutlass_numba.emulator.geometry import Array
from cutlass_numba.emulator.instructions.move import space_of
from cutlass_numba.emulator.syntax import DTYPES
from cutlass_numba.emulator.wave import Wave

_UPDATES: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_NAMES = " ".join(_UPDATES)


def _turns(offset: Array) -> Iterator[Array]:
    """Groups of accesses, none with two to one address."""
    order = np.argsort(offset, kind="stable")
    turn = np.arange(len(order)) - np.searchsorted(offset[order], offset[order])
    yield from np.split(order[np.argsort(turn, kind="stable")], np.bincount(turn).cumsum()[:-1])


def _on_halves(update: Callable[..., Array], name: str) -> Callable[[Array, Array], Array]:
    def function(*operands: Array) -> Array:
        values = [floats.decode(x.view(np.uint16), name).astype(np.float64) for x in operands]
        return floats.encode(update(*values), name).view(operands[0].dtype)

    return function


@instruction("atom red", f"{_NAMES} {INTEGERS} {FLOATS} {SCOPES} {SHARED} global noftz relaxed acquire release acq_rel")
def _atomic(decoder: Decoder) -> Operation:
    op, site = decoder.opcode, decoder.site
    operands = decoder.take(2 + (op.name == "atom") + ("cas" in op))
    result, operand, *sources = operands if op.name == "atom" else (None, *operands)
    d, readers = decoder.target(result, op.type), [decoder.reader(source, op.type) for source in sources]
    address, space, dtype = decoder.address(operand), space_of(decoder, operand), DTYPES[op.type]
    update, size = _UPDATES[op.choice(_NAMES)], dtype.itemsize
    if "f16" in op.type:
        update = _on_halves(update, op.type.removesuffix("x2"))

    def run(w: Wave) -> None:
        olds, given = np.empty(w.active.count, dtype), [w.active.pick(read(w)) for read in readers]
        for name, chosen, part in access.route(space, address(w)):
            lanes, values, old = w.active.index[chosen], [x[chosen] for x in given], np.empty(len(part), dtype)
            memory, offset = access.locate(w, site, name, part, lanes, size, True)
            if memory is w.shared and w.races and not op.choice("and exch"):  # those two may initialise memory
                w.races.read(site, offset, size, lanes)
            before = memory.read(offset, size)
            for turn in _turns(offset):
                old[turn] = held = memory.read(offset[turn], size).view(dtype)
                memory.write(offset[turn], update(held, *[x[turn] for x in values]))
            after = memory.read(offset, size)
            if memory is w.shared and w.races:
                w.races.write(site, offset, size, lanes, after)
            access.count(w, site, memory, offset, lanes, size)
            w.events += not np.array_equal(before, after)
            olds[chosen] = old
        w.put_active(d, olds)

    return run
