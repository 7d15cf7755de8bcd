"""A kernel cut down to what steers it, with probes in place of its memory instructions."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from cutlass_numba.emulator.decoding import Decoder, Operation
from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.program import Executable, decoded, in_blocks
from cutlass_numba.emulator.timing import probes, signals, tickets
from cutlass_numba.emulator.timing.sites import ACCESSES, Role, role_of
from cutlass_numba.emulator.timing.steering import Steering

_EQUALITY = re.compile(r"setp\.(eq|ne)\..*[sub]\d+$")
# If all the lanes of a warp name one address, ptxas combines their values for these, and one lane makes the update.
_COMBINABLE = re.compile(r"(atom|red).*\.(add\.[su]\d+|(min|max|and|or|xor)\.[sub]32)$")
_PROBES: dict[Role, Callable[[Decoder], Operation | None]] = {
    **dict.fromkeys(ACCESSES, probes.at_access),
    Role.ASYNC_COPY: probes.at_async_copy,
    Role.BULK_COPY: probes.at_bulk_copy,
    Role.BARRIER: signals.at_barrier,
    Role.MBARRIER: signals.at_mbarrier,
}


@dataclass(frozen=True)
class Outline:
    """`loops` has the blocks of each loop, under the empty block that ends each turn of it."""

    program: Executable
    steering: Steering
    loops: dict[Block, list[Block]]


@lru_cache(maxsize=64)
def outline(ptx: str, name: str | None) -> Outline:
    linked, blocks = in_blocks(ptx, name)
    steering = Steering([site for block in blocks for site in block.instructions])

    def stand_in(decoder: Decoder) -> tuple[Operation | None, bool]:
        site, steers = decoder.site, decoder.site in steering.sites
        probe = probes.at_equality if steers and _EQUALITY.match(site.opcode) else _PROBES.get(role_of(site))
        if role_of(site) is Role.ATOMIC and _COMBINABLE.match(site.opcode) and steering.is_uniform(site):
            probe = partial(probes.at_access, is_combined=True)
        operation = probe(decoder) if probe else None
        if steers and tickets.may_draw(site) and steering.is_common(site):
            operation = tickets.after_the_others(decoder, operation)
        return operation, steers

    with np.errstate(all="ignore"):
        program = decoded(linked, blocks, stand_in)
    heads = {block: block.next.position for block in blocks if block.next and not block.instructions}
    loops = {end: blocks[head : end.position + 1] for end, head in heads.items() if head < end.position}
    return Outline(program, steering, loops)
