"""What the pictures of an estimate are drawn from."""

import os
from collections import Counter
from typing import NamedTuple

from cutlass_numba.emulator.geometry import WARP, Array
from cutlass_numba.emulator.memory import SHARED_START
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.costs import BANKS, QUARTERS, TENSOR, Costs, operations
from cutlass_numba.emulator.timing.sampling import Sample
from cutlass_numba.emulator.timing.simulation import Activity
from cutlass_numba.emulator.timing.sites import ACCESSES, Role, lane_bytes, multiplied_bits, role_of

Line = tuple[str, int]
_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))) + os.sep
_PLUMBING = tuple(_PACKAGE + folder + os.sep for folder in ("arch", "compiler"))


def line_of(site: Instruction) -> Line:
    """The innermost line of the user's code, or else of the library's own kernel."""
    lines, location = [], site.location
    while location is not None:
        lines += [(location.file, location.line)] * bool(location.line)
        location = location.caller
    own = [line for line in lines if not line[0].startswith(_PACKAGE) and "site-packages" not in line[0]]
    meaningful = own or [line for line in lines if not line[0].startswith(_PLUMBING)]
    if meaningful:
        return meaningful[0]
    return "<ptx>", 0 if site.location else site.line


def lines_of(sample: Sample) -> dict[Instruction, Line]:
    """Code that the compiler has merged or moved has no line, and is counted with the code before it."""
    sites = [site for block in sample.blocks for site in block.instructions]
    lines = list(map(line_of, sites))
    known = next((line for line in lines if line[1]), ("<ptx>", 0))
    return {site: (known := line if line[1] else known) for site, line in zip(sites, lines, strict=True)}


class Touch(NamedTuple):
    """One warp's access: each of `lanes` moves `size` bytes at its offset in an array, or in shared memory."""

    line: Line
    opcode: str
    is_load: bool
    is_shared: bool
    size: int
    lanes: Array
    offsets: Array
    cycles: float  #: what all its executions cost


class Roof(NamedTuple):
    """The operations in a second that the GPU can do, of the kind that a launch does most."""

    name: str
    rate: float


class Detail(NamedTuple):
    """`activities` are in seconds, and are those of one block and of the blocks that take its place."""

    activities: list[Activity]
    roof: Roof | None
    touches: list[Touch]


def roof_of(sample: Sample, costs: Costs) -> Roof | None:
    work, rates = Counter[str](), dict[str, float]()
    for block, lanes in sample.lanes_in.items():
        for site in filter(operations, block.instructions):
            pipes = costs[site].pipes
            if TENSOR in pipes:
                name = f"{'wgmma' if site.name == 'wgmma' else 'mma.sync'}, {multiplied_bits(site)} bits"
                per_cycle = operations(site) * WARP / pipes[TENSOR] / (1 + costs.figures.throttle)
            else:
                name = "float64" if site.opcode.endswith("f64") else f"{site.opcode.rpartition('.')[2]}"
                name = f"ordinary cores, {name.replace('f32', 'float32')}"
                cycles = costs.figures.double if site.opcode.endswith("f64") else costs.figures.issue
                per_cycle = max(operations(site), 2) * WARP * QUARTERS / cycles
            work[name] += operations(site) * lanes  # type: ignore[assignment]
            rates[name] = max(rates.get(name, 0), per_cycle * costs.figures.hertz * sample.gpu.multiprocessors)
    return next((Roof(name, rates[name]) for name, _ in work.most_common(1)), None)


def touches_of(sample: Sample, costs: Costs) -> list[Touch]:
    """The first execution of each load and store, by the first warp that ran it."""
    touches = []
    for is_shared, looks in (True, sample.looks.shared), (False, sample.looks.far):
        for site, (look, *_) in looks.items():
            if role_of(site) not in (*ACCESSES, Role.ASYNC_COPY):
                continue
            own = look.lanes // WARP == look.lanes[0] // WARP
            address, cost = look.address[own], costs[site]
            starts = [SHARED_START] if is_shared else [start for start, _ in sample.arrays if start <= address[0]]
            is_load = role_of(site) is Role.LOAD or (role_of(site) is Role.ASYNC_COPY and not is_shared)
            cycles = max(cost.pipes.get(BANKS, 0), cost.l2, cost.memory) * sample.runs[site]
            place = look.lanes[own] % WARP, address - max(starts, default=0) // 16 * 16
            touches.append(Touch(line_of(site), site.opcode, is_load, is_shared, lane_bytes(site), *place, cycles))
    return touches
