"""Gives each virtual register a slot in the register file.

A temporary is born and dies inside one basic block. No waiting thread can hold a value in it, so it is written without
regard to inactive lanes, and its slot is reused, which keeps a wave's working set small.
"""

from collections.abc import Iterable
from typing import Any

from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.syntax import Address, Instruction, Negated, Register

_NO_RESULT = frozenset({"bar", "barrier", "brx", "call", "nanosleep", "wgmma"})


def registers_in(operands: Iterable[Any]) -> list[Register]:
    """Every register that the operands mention."""
    found = []
    for operand in operands:
        kind = type(operand)
        if kind is Register:
            found.append(operand)
        elif kind is tuple:
            found += registers_in(operand)
        elif kind is Address:
            found += registers_in((operand.base, operand.coordinates))
        elif kind is Negated:
            found.append(operand.register)
    return found


def written_and_read(instruction: Instruction) -> tuple[list[Register], list[Register]]:
    """The registers that an instruction replaces, and the others that it mentions."""
    operands = instruction.operands
    if not operands or instruction.name in _NO_RESULT or type(operands[0]) is Address:
        return [], registers_in((*operands, instruction.guard))
    return registers_in(operands[:1]), registers_in((*operands[1:], instruction.guard))


def allocate(blocks: list[Block], pinned: set[Register]) -> tuple[int, list[Register]]:
    """Set every register's slot. Returns the number of slots for temporaries, and the registers that follow them."""
    home: dict[Register, Block] = {}
    last_use: dict[Register, Instruction] = {}
    lasting = dict.fromkeys(pinned)
    mentions = []
    for block in blocks:
        for instruction in block.instructions:
            written, read = written_and_read(instruction)
            if instruction.guard is not None:
                written, read = [], read + written
            for register in read:
                if home.get(register) is not block:
                    lasting[register] = None
                last_use[register] = instruction
            for register in written:
                if home.setdefault(register, block) is not block:
                    lasting[register] = None
                last_use[register] = instruction
            mentions.append((instruction, written, read))

    free: list[int] = []
    temporaries = 0
    for instruction, written, read in mentions:
        for register in written:
            if register.slot < 0 and register not in lasting:
                register.slot = free.pop() if free else temporaries
                temporaries = max(temporaries, register.slot + 1)
        for register in written + read:
            if last_use.get(register) is instruction and register not in lasting:
                free.append(register.slot)
                del last_use[register]
    for slot, register in enumerate(lasting, temporaries):
        register.slot = slot
    return temporaries, list(lasting)
