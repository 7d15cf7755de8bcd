"""What an instruction means for time: the memory that it moves, or the way in which it waits."""

import math
import re
from enum import Enum, auto
from functools import lru_cache

from cutlass_numba.emulator.decoding import Opcode
from cutlass_numba.emulator.instructions.mma import ELEMENT_BITS, shape_of, types_of
from cutlass_numba.emulator.registers import registers_in, written_and_read
from cutlass_numba.emulator.syntax import BITS, Address, Instruction, Register, Variable


class Role(Enum):
    ARITHMETIC = auto()
    LOAD = auto()
    STORE = auto()
    ATOMIC = auto()
    ASYNC_COPY = auto()  # cp.async
    BULK_COPY = auto()  # TMA, and whatever else completes on an mbarrier
    MMA = auto()
    WGMMA = auto()
    COMMIT = auto()  # it closes a group of asynchronous work
    DRAIN = auto()  # it waits for such groups
    BARRIER = auto()
    MBARRIER = auto()
    FENCE = auto()
    IGNORED = auto()


_ROLES = {
    Role.IGNORED: r"cp\.async\.bulk\.prefetch|prefetch|call|tensormap|discard|applypriority|bar\.warp|setmaxnreg"
    r"|griddepcontrol|nanosleep|wgmma\.fence|fence\.(proxy|mbarrier_init)|mbarrier\.(inval|pending_count)",
    Role.COMMIT: r".*\.commit_group",
    Role.DRAIN: r".*\.wait_(group|all)",
    Role.MBARRIER: r"mbarrier|cp\.async\.mbarrier",
    Role.BULK_COPY: r"cp\.(reduce\.)?async\.bulk|(st|red)\.async",
    Role.ASYNC_COPY: r"cp\.async",
    Role.LOAD: r"ldu?\.|ldmatrix|wmma\.load",
    Role.STORE: r"st\.|stmatrix|wmma\.store",
    Role.ATOMIC: r"(atom|red)\.",
    Role.WGMMA: r"wgmma",
    Role.MMA: r"w?mma",
    Role.BARRIER: r"bar",
    Role.FENCE: r"fence|membar",
}
ACCESSES = Role.LOAD, Role.STORE, Role.ATOMIC


@lru_cache(maxsize=4096)
def _role(opcode: str) -> Role:
    return next((role for role, pattern in _ROLES.items() if re.match(pattern, opcode)), Role.ARITHMETIC)


def role_of(site: Instruction) -> Role:
    return _role(site.opcode)


def opcode_of(site: Instruction) -> Opcode:
    return Opcode(site.name, site.opcode.split(".")[1:])


def addresses_of(site: Instruction) -> list[Address]:
    return [operand for operand in site.operands if type(operand) is Address]


def space_of(site: Instruction) -> str:
    """Where its first address is: "global", "shared", "local", "constant", or "generic" if only a run can tell."""
    base = addresses_of(site)[0].base
    if isinstance(base, Variable):
        space = base.space
    elif named := re.search(r"\.(global|shared|local|param|const)\b", site.opcode):
        space = named[1]
    else:
        return "generic"
    return "constant" if space in ("param", "const") else space


def is_write(site: Instruction) -> bool:
    return role_of(site) is Role.STORE or "bulk_group" in site.opcode


def queue_of(site: Instruction) -> str:
    """The asynchronous work that it adds to, commits or waits for."""
    if site.name == "wgmma":
        return "wgmma"
    return "bulk" if ".bulk" in site.opcode else "cp.async"


def results_and_sources(site: Instruction) -> tuple[list[Register], list[Register]]:
    if role_of(site) is Role.BARRIER and ".red" in site.opcode:
        return registers_in(site.operands[:1]), registers_in((*site.operands[1:], site.guard))
    return written_and_read(site)


def lane_bytes(site: Instruction) -> int:
    """How much a lane moves. A lane of `ldmatrix`, `stmatrix`, WMMA or TMA stands for 16 bytes of a matrix."""
    if role_of(site) is Role.ASYNC_COPY:
        return int(site.operands[2])
    if site.name in ("ldmatrix", "stmatrix", "wmma", "cp"):
        return 16
    count, kind = opcode_of(site).vector
    return count * BITS[kind] // 8


def multiplied_bits(site: Instruction) -> int:
    """The width of an element of a matrix instruction's A. WMMA leaves float16 unsaid."""
    types = types_of(opcode_of(site))
    return ELEMENT_BITS[types[1]] if len(types) > 2 else 16


def multiply_adds(site: Instruction) -> int:
    """Those of a matrix instruction, for each warp."""
    count = math.prod(shape_of(opcode_of(site)))
    if site.name == "wgmma":
        return count // 4
    return 4 * count if ".m8n8k4" in site.opcode and multiplied_bits(site) == 16 else count  # four products at once
