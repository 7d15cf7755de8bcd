"""A counter that hands out work is drawn on by every block, and not only by those that are sampled."""

import math
import re

import numpy as np

from cutlass_numba.emulator import access
from cutlass_numba.emulator.decoding import Decoder, Operation
from cutlass_numba.emulator.syntax import DTYPES, Instruction
from cutlass_numba.emulator.timing.sites import addresses_of, space_of
from cutlass_numba.emulator.wave import Wave

_DRAW = re.compile(r"atom.*\.add\.[su](32|64)$")


def may_draw(site: Instruction) -> bool:
    return bool(_DRAW.match(site.opcode)) and space_of(site) != "shared"


class _Owed(dict[Instruction, float]):
    """For each instruction, what the other blocks have drawn since the sampled ones last did."""

    def __init__(self, w: Wave) -> None:
        super().__init__()


def after_the_others(decoder: Decoder, probe: Operation | None) -> Operation:
    """What comes before a draw: every other block takes as much as each sampled one took the last time."""
    site, kind = decoder.site, decoder.opcode.type
    address, amount = decoder.address(addresses_of(site)[0]), decoder.reader(site.operands[2], "s" + kind[1:])
    dtype = DTYPES["s" + kind[1:]]

    def run(w: Wave) -> None:
        owed, others = w.part(_Owed), math.prod(w.geometry.grid) / w.geometry.blocks - 1
        for space, _, counter in access.route(space_of(site), address(w)[:1]):
            if space == "global":
                offset = access.locate(w, site, space, counter, w.active.index, dtype.itemsize, True)[1]
                drawn = np.array([round(owed.get(site, 0))]).astype(dtype)
                w.memory.write(offset, w.memory.read(offset, dtype.itemsize).view(dtype) + drawn)
                owed[site] = others * float(w.active.pick(amount(w)).sum())
        if probe:
            probe(w)

    return run
