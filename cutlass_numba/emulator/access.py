"""Loads and stores as instructions make them: routed by space, checked, and counted."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from cutlass_numba.emulator.errors import MemoryAccessError
from cutlass_numba.emulator.geometry import Array
from cutlass_numba.emulator.memory import UNITS, WINDOW_SHIFT, WINDOWS, Fault, Memory
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.wave import Wave

# The memory behind each state space. "cluster" is the shared memory of any block in the cluster.
SPACES = {
    "": "generic",
    **dict.fromkeys(("global", "const", "param", "param::entry"), "global"),
    **dict.fromkeys(("shared", "shared::cta"), "shared"),
    **dict.fromkeys(("local", "param::func"), "local"),
    "shared::cluster": "cluster",
}
SPACE_NAMES = " ".join(SPACES)


def route(space: str, address: Array) -> Iterator[tuple[str, Any, Array]]:
    """Split an access by memory: the space, which of the addresses are in it, and those addresses."""
    if space != "generic" or address.max() < WINDOWS["shared"]:
        yield "global" if space == "generic" else space, slice(None), address
        return
    window = address >> WINDOW_SHIFT << WINDOW_SHIFT
    shared, local = window == WINDOWS["shared"], window == WINDOWS["local"]
    for name, chosen in (("cluster", shared), ("local", local), ("global", ~(shared | local))):
        if chosen.any():
            yield name, chosen, (address if name == "global" else address - window)[chosen]


def locate(
    w: Wave, site: Instruction, space: str, address: Array, lanes: Array, size: Any, is_store: bool, alignment: int = 0
) -> tuple[Memory, Array]:
    """The memory and offsets of an access to one space, or a `MemoryAccessError`."""
    try:
        if space == "global":
            return w.memory, w.memory.locate(address, size, alignment or size, is_store)
        if space == "local":
            return w.local, w.local.locate(address, lanes, size)
        offset = w.shared.locate(address, lanes, size, alignment or size, space == "cluster")
        if space == "cluster" and w.live.count < w.geometry.size:
            present = w.live.warp_bits.reshape(w.geometry.blocks, -1).any(axis=1)[offset // w.shared.stride]
            if not present.all():
                cause = "the shared memory of a block that has exited is accessed; end with a cluster barrier"
                raise Fault(present.argmin(), cause)
        return w.shared, offset
    except Fault as fault:
        raise w.fault(MemoryAccessError, site, lanes[fault.position], str(fault)) from None


def locate_shared(
    w: Wave, site: Instruction, space: str, address: Array, lanes: Array, size: int, alignment: int = 0
) -> Array:
    """The offsets of an access that must be to shared memory, though its addresses may be generic."""
    if space == "generic":
        space, address = "cluster", address - WINDOWS["shared"]
    return locate(w, site, space, address, lanes, size, True, alignment)[1]


def count(w: Wave, site: Instruction, memory: Memory, offset: Array, lanes: Array, size: int) -> None:
    """Add an access to the profile, if one is being taken."""
    if w.report is None:
        return
    if memory is w.shared:
        w.report.count_shared(site, offset, lanes, size)
    elif memory is w.memory and ".param" not in site.opcode and ".const" not in site.opcode:
        w.report.count_global(site, w.memory.as_allocated(offset), lanes)


def load(w: Wave, site: Instruction, space: str, address: Array, lanes: Array, size: int) -> Array:
    """One unit of `size` bytes from each address."""
    values = np.empty(len(address), UNITS[size])
    for name, chosen, part in route(space, address):
        memory, offset = locate(w, site, name, part, lanes[chosen], size, False)
        if memory is w.shared and w.races:
            w.races.read(site, offset, size, lanes[chosen])
        count(w, site, memory, offset, lanes[chosen], size)
        if len(part) == len(address):
            return memory.read(offset, size)
        values[chosen] = memory.read(offset, size)
    return values


def store(w: Wave, site: Instruction, space: str, address: Array, lanes: Array, values: Array) -> None:
    """One unit to each address."""
    size = values.itemsize
    for name, chosen, part in route(space, address):
        memory, offset = locate(w, site, name, part, lanes[chosen], size, True)
        memory.write(offset, values[chosen])
        if memory is w.shared and w.races:
            w.races.write(site, offset, size, lanes[chosen], values[chosen])
        count(w, site, memory, offset, lanes[chosen], size)
        w.events += memory is not w.local
