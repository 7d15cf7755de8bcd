"""Finds the instructions that steer a kernel: those on which a branch or an address depends. No others need to run.

Tensor cores and bulk copies never run, so a branch on their results sees whatever was there before.
"""

import re
from collections import defaultdict
from typing import Any

from cutlass_numba.emulator.flow import JUMPS
from cutlass_numba.emulator.registers import registers_in
from cutlass_numba.emulator.syntax import Address, Instruction, Register, Special, Variable
from cutlass_numba.emulator.timing.sites import ACCESSES, Role, addresses_of, results_and_sources, role_of, space_of

_NEVER_RUN = Role.MMA, Role.WGMMA, Role.BULK_COPY, Role.MBARRIER, Role.IGNORED
_OF_THE_LANE = re.compile(r"%?(tid|lane)")
_OF_THE_THREAD = re.compile(r"%?(tid|lane|warpid|smid|ctaid|cluster)")
_WRITERS = Role.STORE, Role.ATOMIC, Role.ASYNC_COPY
_PASSES_POINTERS = ("mov", "add", "sub", "cvta", "cvt", "selp", "mapa", "and", "or", "xor")

Root = Variable | int  # a variable, or the offset of a parameter


def _watched(site: Instruction) -> list[Register]:
    """The registers that the walk looks at, whether or not the instruction runs."""
    role = role_of(site)
    if role in ACCESSES:
        stride = site.operands[2:] if site.name == "wmma" else ()
        return [] if space_of(site) == "constant" else registers_in((*addresses_of(site), *stride, site.guard))
    if site.name in ("st", "red"):  # to another block, asynchronously
        return registers_in((*addresses_of(site), site.guard))
    if role in (Role.ASYNC_COPY, Role.BULK_COPY, Role.MBARRIER):
        return results_and_sources(site)[1]
    return []


class Steering:
    """`sites` must run. `parameters` are the offsets of those that point to memory which steers."""

    def __init__(self, sites: list[Instruction]) -> None:
        self.definitions: dict[Register, list[Instruction]] = defaultdict(list)
        for site in sites:
            for register in results_and_sources(site)[0]:
                self.definitions[register].append(site)
        self.sites: set[Instruction] = set()
        self.parameters: set[int] = set()
        self._writers = [site for site in sites if role_of(site) in _WRITERS]
        self._roots: dict[Instruction, set[Root]] = {}
        self._wanted = [register for site in sites for register in _watched(site)]
        for site in sites:
            if site.name in JUMPS or role_of(site) is Role.BARRIER or site.name in ("trap", "brkpt"):
                self._keep(site)
        carries = [site for site in sites if ".cc" in site.opcode]
        seen = set[Register]()
        while self._wanted:
            if (register := self._wanted.pop()) not in seen:
                seen.add(register)
                for site in self.definitions[register]:
                    for needed in (site, *(carries if site.name in ("addc", "subc", "madc") else ())):
                        self._keep(needed)
        if any(role_of(site) is Role.ASYNC_COPY for site in self.sites):
            waits = Role.COMMIT, Role.DRAIN
            self.sites |= {site for site in sites if role_of(site) in waits and site.name == "cp"}

    def _keep(self, site: Instruction) -> None:
        role = role_of(site)
        if site in self.sites or role in _NEVER_RUN:
            return
        self.sites.add(site)
        self._wanted += results_and_sources(site)[1]
        if role in (Role.LOAD, Role.ATOMIC) and space_of(site) != "constant":
            self.parameters |= {root for root in self.roots(site) if isinstance(root, int)}
            # What it reads must have been written.
            writers = [writer for writer in self._writers if self.may_alias(site, writer)]
            self._writers = [writer for writer in self._writers if writer not in writers]
            for writer in writers:
                self._keep(writer)

    def is_uniform(self, site: Instruction) -> bool:
        """Whether the code shows that all the lanes of a warp give it one address."""
        return self._is_free_of(site, _OF_THE_LANE)

    def is_common(self, site: Instruction) -> bool:
        """The same, for all the threads of the grid."""
        return self._is_free_of(site, _OF_THE_THREAD)

    def _is_free_of(self, site: Instruction, specials: re.Pattern[str]) -> bool:
        waiting, seen = registers_in(addresses_of(site)), set[Register]()
        while waiting:
            if (register := waiting.pop()) not in seen:
                seen.add(register)
                for source in self.definitions[register]:
                    names = [x.name for x in source.operands if type(x) is Special]
                    if role_of(source) is Role.ATOMIC or any(map(specials.match, names)):
                        return False
                    waiting += results_and_sources(source)[1]
        return True

    def may_alias(self, first: Instruction, second: Instruction) -> bool:
        spaces = {space_of(first), space_of(second)}
        if len(spaces) > 1 and "generic" not in spaces:
            return False
        roots = self.roots(first), self.roots(second)
        return not all(roots) or not roots[0].isdisjoint(roots[1])

    def roots(self, site: Instruction) -> set[Root]:
        """The variables and parameters that its address may be an offset from. If none is found, it may be any."""
        if site not in self._roots:
            found, seen = set[Root](), set[Register]()
            waiting: list[Any] = addresses_of(site)[:1]
            while waiting:
                operand = waiting.pop()
                if type(operand) is Address:
                    waiting.append(operand.base)
                elif type(operand) is Variable:
                    found.add(operand)
                elif type(operand) is Register and operand not in seen:
                    seen.add(operand)
                    for source in self.definitions[operand]:
                        if source.name in _PASSES_POINTERS:
                            waiting += source.operands[1:]
                        elif source.name == "mad":
                            waiting += source.operands[3:]
                        elif source.name == "ld" and space_of(source) == "constant":
                            found |= _parameter(addresses_of(source)[0])
            self._roots[site] = found
        return self._roots[site]


def _parameter(address: Address) -> set[Root]:
    is_parameter = isinstance(address.base, Variable) and address.base.space == "param"
    return {address.base.offset + address.offset} if is_parameter else set()
