"""PTX text to a decoded kernel, cached by the text."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from cutlass_numba.emulator import instructions
from cutlass_numba.emulator.batching import batched
from cutlass_numba.emulator.decoding import Decoder, Formula, Operation, look_up
from cutlass_numba.emulator.errors import ParseError, UnsupportedInstruction
from cutlass_numba.emulator.flow import JUMPS, Block, ordered_blocks
from cutlass_numba.emulator.linker import Linked, link
from cutlass_numba.emulator.parser import parse
from cutlass_numba.emulator.registers import allocate
from cutlass_numba.emulator.syntax import Instruction, Register
from cutlass_numba.emulator.wave import Wave
from cutlass_numba.errors import ConfigError


@dataclass(eq=False)
class Program:
    """A kernel that is ready to run. Its register file is the temporaries, then `registers`, then `constants`."""

    linked: Linked
    blocks: list[Block]
    temporaries: int
    registers: list[Register]
    constants: list[tuple[Any, int]]


@lru_cache(maxsize=64)
def load(ptx: str, name: str | None = None) -> Program:
    """The kernel called `name` in `ptx`, or its only one."""
    module = parse(ptx)
    kernels = {key: found for key, found in module.functions.items() if found.is_kernel and found.body is not None}
    if not kernels:
        raise ParseError("the text ends without defining a kernel (.entry)", ptx.count("\n") + 1)
    if name not in kernels and (name is not None or len(kernels) > 1):
        raise ConfigError(f"kernel={name!r} does not choose a kernel of this PTX; use one of {', '.join(kernels)}")
    try:
        linked = link(module, kernels[name or next(iter(kernels))])
        blocks = ordered_blocks(linked.code)
    except RecursionError:
        raise ParseError("scopes, calls or loops are nested too deeply", next(iter(kernels.values())).line) from None
    accumulators = instructions.wgmma.accumulator_registers(blocks)
    temporaries, registers = allocate(blocks, accumulators)
    decoder = Decoder(temporaries + len(registers))
    with np.errstate(all="ignore"):
        for block in blocks:
            _decode_block(decoder, block, accumulators)
    return Program(linked, blocks, temporaries, registers, list(decoder.constants))


@lru_cache(maxsize=4096)
def _formula(opcode: str) -> Formula:
    found = look_up(opcode)
    assert found is not None
    return found[0].handler(found[1])


def _decode_block(decoder: Decoder, block: Block, accumulators: set[Register]) -> None:
    for site in block.instructions:
        if not (found := look_up(site.opcode)):
            raise UnsupportedInstruction(f"the emulator does not know the instruction {site.opcode}", site.line)
        entry, decoder.opcode = found
        decoder.site, decoder.operands, decoder.cost, decoder.gate = site, site.operands, 1, None
        decoder.holds_whole_block = False
        try:
            if site.name in JUMPS:
                block.jump = entry.handler(decoder, block)
                block.cost += 1
                continue
            operation = decoder.apply(_formula(site.opcode)) if entry.is_formula else entry.handler(decoder)
        except (LookupError, ValueError, TypeError, OverflowError) as error:
            raise decoder.malformed("this combination of types, modifiers and operands does not exist") from error
        if accumulators:
            operation = instructions.wgmma.watched(site, operation, accumulators)
        block.operations.append(operation if site.guard is None else _guarded(decoder, site, operation))
        block.cost += decoder.cost
        block.gate, block.holds_whole_block = decoder.gate, decoder.holds_whole_block
        block.has_stores |= site.name in ("st", "atom", "red")
        block.is_collective |= entry.is_collective
    if not accumulators:
        block.operations = batched([site for site in block.instructions if site.name not in JUMPS], block.operations)


def _guarded(decoder: Decoder, site: Instruction, operation: Operation) -> Operation:
    guard = decoder.reader(site.guard, "pred")

    def run(w: Wave) -> None:
        outer, direct = w.active, w.direct
        w.active = outer.where(guard(w))
        if w.active.count:
            w.direct = direct if w.active is outer else 0
            operation(w)
        w.active, w.direct = outer, direct

    return run
