"""Reads from the machine code which loads ptxas starts together. To save registers, it holds some back.

Each of Hopper's instructions has 128 bits. A load names one of six counters, which it holds up until its data has come,
and any instruction can wait for any of them.
"""

import struct
from collections.abc import Iterator

from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.sites import Role, role_of, space_of

_GLOBAL_LOADS = 0x980, 0x981  # LD and LDG, in the lowest 12 bits
_COUNTERS = 6
_COUNTER_SHIFT, _WAITS_SHIFT = 46, 52  # in the upper 64 bits


def _text(cubin: bytes, kernel: str) -> bytes:
    """The kernel's own section of the ELF file."""
    table, entry_bytes, count, of_names = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + number * entry_bytes) for number in range(count)]
    names, wanted = sections[of_names][1], f".text.{kernel}\0".encode()
    return b"".join(cubin[at : at + size] for name, at, size in sections if cubin.startswith(wanted, names + name))


def _rounds(text: bytes) -> Iterator[int]:
    done, pending = 0, dict[int, int]()
    for low, high in struct.iter_unpack("<QQ", text):
        for counter in range(_COUNTERS):
            if high >> _WAITS_SHIFT + counter & 1:
                done = max(done, pending.pop(counter, 0))
        if low & 0xFFF in _GLOBAL_LOADS:
            pending[high >> _COUNTER_SHIFT & 7] = done + 1
            yield done + 1


def load_rounds(cubin: bytes, kernel: str, blocks: list[Block]) -> dict[Instruction, int]:
    """A number for each load from global memory. It starts only when loads of the number before have landed.

    The loads are matched by their order, so there is no answer if ptxas has added or removed any.
    """
    sites = (site for block in blocks for site in block.instructions if role_of(site) is Role.LOAD)
    loads = [site for site in sites if space_of(site) in ("global", "generic")]
    rounds = list(_rounds(_text(cubin, kernel)))
    return dict(zip(loads, rounds, strict=True)) if len(loads) == len(rounds) else {}
