"""What ptxas makes of each PTX instruction: it drops some, merges others, and expands a few into dozens."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.syntax import Instruction, Register
from cutlass_numba.emulator.timing.probes import Look
from cutlass_numba.emulator.timing.sites import Role, addresses_of, lane_bytes, results_and_sources, role_of


class Code(NamedTuple):
    """A count of machine instructions, and of those among them that need each of the narrower pipes."""

    issued: float = 1
    logic: float = 0
    integer_multiply: float = 0
    double: float = 0
    special: float = 0
    shuffles: float = 0
    branches: bool = False  #: round a slow path for rare values


NOTHING = Code(0)
_WIDE = r".*\.[sub]64"
# The first pattern that an opcode starts with. An integer addition can take either of two pipes, so it names neither.
_CODES = {
    r"mov|cvta|(neg|abs)\.(ftz\.)?b?f|(and|or|xor|not)\.pred|cvt\.(u64\.u32|[su]32\.[su]64|[su]16\.[su]\d+)": NOTHING,
    r"(div|rcp|sqrt|rsqrt).*\.f64": Code(27, logic=2, double=8, special=1, branches=True),
    r"(rcp|sqrt)\.r[nzmp]": Code(13, logic=1, special=1, branches=True),
    r"div\.r[nzmp]": Code(17, logic=1, special=1, branches=True),
    r"div\.(full|approx)": Code(3, special=1),
    r"(ex2|lg2|rcp|sqrt|rsqrt)\.approx\.f32": Code(4, logic=1, special=1),  # subnormals are scaled
    r"ex2|lg2|sin|cos|tanh|rcp|sqrt|rsqrt|popc|clz|brev|bfind": Code(1, special=1),
    r"(div|rem)" + _WIDE: Code(133, logic=50, integer_multiply=30, special=3, branches=True),
    r"div|rem": Code(31, logic=16, integer_multiply=5, special=3),
    r"cvt.*\.(f64|[su]64\.f|f\d+\.[su]64)": Code(1, special=1),
    r"cvt.*\.b?f16(x2)?\.f32|cvt.*\.f32\.(b?f16|[su]32)|cvt.*x2": Code(1, logic=1),
    r"cvt\.r[nzmp]i|cvt.*\.f32\.[su]": Code(1, special=1),
    r"(add|sub|mul|fma|mad|setp|min|max).*\.f64": Code(1, double=1),
    r"(add|sub|mul|fma|mad).*\.b?f(16|32)": Code(1),
    r"(mul|mad)\.hi" + _WIDE: Code(6, integer_multiply=8),
    r"(mul|mad)\.lo" + _WIDE: Code(4, integer_multiply=4),
    r"(mul|mad)\.(wide|hi)": Code(1, integer_multiply=2),
    r"mul|mad|dp4a|dp2a": Code(1, integer_multiply=1),
    r"(add|sub|neg|shl)" + _WIDE: Code(2, logic=1),
    r"add|sub|neg|shl|ret|exit": Code(1),
    r"bra": Code(2),
    r"shfl|redux|match|movmatrix": Code(1, shuffles=1),
    r"(min|max|abs)" + _WIDE: Code(4, logic=4),
    r"(setp|selp|and|or|xor|not|shr)" + _WIDE: Code(2, logic=2),
    r"": Code(1, logic=1),
}
# An instruction whose result has one use vanishes into that, if they are such a pair: FFMA, IMAD, LEA, IADD3, LOP3.
_FUSED = (
    (r"mul\.(ftz\.)?f", r"(add|sub)\.(ftz\.)?f"),
    (r"shl|add\.[su]", r"add\.[su]"),
    (r"and|or|xor|not", r"and|or|xor|not"),
)
_MOST_MERGED_BYTES = 16


@lru_cache(maxsize=4096)
def _code(opcode: str) -> Code:
    return next(code for pattern, code in _CODES.items() if re.match(pattern, opcode))


@lru_cache(maxsize=4096)
def _fuses(first: str, second: str) -> bool:
    return any(re.match(before, first) and re.match(after, second) for before, after in _FUSED)


def _free(sites: list[Instruction]) -> set[Instruction]:
    """Those whose result is a constant, and those that only add a constant to an address, which has a field for it."""
    makers = Counter(x for site in sites for x in results_and_sources(site)[0])
    uses = Counter(x for site in sites for x in results_and_sources(site)[1])
    bases = Counter(x.base for site in sites for x in addresses_of(site))
    free, known = set[Instruction](), set[Register]()
    for site in (site for site in sites if role_of(site) is Role.ARITHMETIC and site.name != "elect"):
        results, sources = results_and_sources(site)
        is_constant = all(isinstance(x, int | float) or x in known for x in site.operands[1:])
        if results and (is_constant or not sources):
            free.add(site)
            known |= {x for x in results if is_constant and makers[x] == 1}
        elif site.name == "add" and isinstance(site.operands[2], int) and uses[results[0]] == bases[results[0]]:
            free.add(site)
    return free


def machine_code(blocks: list[Block]) -> dict[Instruction, Code]:
    """That of each arithmetic instruction."""
    uses = Counter(x for block in blocks for site in block.instructions for x in results_and_sources(site)[1])
    free = _free([site for block in blocks for site in block.instructions])
    codes: dict[Instruction, Code] = {}
    for block in blocks:
        makers: dict[Register, Instruction] = {}
        for site in (site for site in block.instructions if role_of(site) is Role.ARITHMETIC):
            results, sources = results_and_sources(site)
            if site in free:
                codes[site] = NOTHING
                continue
            codes[site] = _code(site.opcode)
            feeders = [makers[x] for x in sources if x in makers and uses[x] == 1]
            if maker := next((x for x in feeders if _fuses(x.opcode, site.opcode)), None):
                codes[maker] = NOTHING
            elif site.name == "add" and any(x.opcode.startswith(("mul.lo", "mul.wide")) for x in feeders):
                codes[site] = NOTHING  # a multiply adds for free
            else:
                makers |= dict.fromkeys(results, site)
    return codes


def merged_accesses(block: Block, looks: dict[Instruction, list[Look]]) -> Iterator[list[Instruction]]:
    """Plain loads or stores of neighbouring, aligned words of shared memory, which ptxas makes into one wide access."""
    neighbours: dict[tuple[object, ...], dict[int, Instruction]] = defaultdict(dict)
    stretch, last_name = 0, ""
    for site in block.instructions:
        if site in looks and site.name in ("ld", "st") and site.guard is None and ".volatile" not in site.opcode:
            stretch, last_name = stretch + (site.name != last_name), site.name  # a load cannot pass a store
            (address,) = addresses_of(site)
            neighbours[stretch, address.base, lane_bytes(site)][address.offset] = site
    for (*_, size), sites in neighbours.items():
        assert isinstance(size, int)
        width = _MOST_MERGED_BYTES
        while width > size:
            for offset in sorted(sites):
                places = range(offset, offset + width, size)
                if all(x in sites for x in places) and not any(np.any(x.address % width) for x in looks[sites[offset]]):
                    yield [sites.pop(place) for place in places]
            width //= 2
