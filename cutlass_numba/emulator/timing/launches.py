"""From a sample of a launch to its estimate: the time, what bounds it, and whose it is."""

import math
from collections import Counter, defaultdict

from cutlass_numba.emulator.geometry import WARP
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.costs import BANKS, TENSOR, Cost, Costs, operations
from cutlass_numba.emulator.timing.detail import Detail, Line, lines_of, roof_of, touches_of
from cutlass_numba.emulator.timing.figures import Figures
from cutlass_numba.emulator.timing.result import RESOURCES, LaunchEstimate
from cutlass_numba.emulator.timing.rounds import simulated
from cutlass_numba.emulator.timing.sampling import Sample
from cutlass_numba.emulator.timing.segments import Segment
from cutlass_numba.emulator.timing.simulation import Multiprocessor

_BOUNDING = 0.6  # a resource that is busy for less of the time than this is not what holds a kernel back
# The user cannot raise these roofs, so one of them is named if it is nearly as busy as the busiest resource.
_ROOFS, _NEAR_TIE = ("tensor cores", "device memory"), 1.1

Use = dict[str | int, Counter[Instruction]]  # for each resource or pipe, the cycles that each instruction takes of it


def _use(sample: Sample, costs: Costs) -> Use:
    """What the busiest multiprocessor's blocks take together."""
    use: Use = defaultdict(Counter)

    def add(site: Instruction, cost: Cost, times: float) -> None:
        times *= sample.room.in_turn / sample.geometry.blocks
        amounts: dict[str | int, float] = {"port": cost.port, "L2": cost.l2, "device memory": cost.memory}
        for pipe, cycles in cost.pipes.items():
            names = {TENSOR: "tensor cores", BANKS: "L1" if cost.is_far else "shared memory"}
            amounts[names.get(pipe, pipe)] = cycles
        for name, cycles in amounts.items():
            use[name][site] += cycles * times  # type: ignore[assignment]

    for block, warps in sample.warps_in.items():
        for site in block.instructions:
            add(site, costs[site], warps)
    for site, cost in costs.copies.items():
        add(site, cost, sample.runs[site])
    pipes = [use[pipe] for pipe in list(use) if isinstance(pipe, int)]
    use["arithmetic"] = max(pipes, key=Counter.total, default=Counter())
    return use


def _time_by_site(multiprocessor: Multiprocessor, costs: Costs) -> Counter[Instruction]:
    spent = Counter[Instruction]()
    for where, cycles in multiprocessor.spent.items():
        sites = where.sites if isinstance(where, Segment) else [where]
        weights = {site: max([costs[site].l2, *costs[site].pipes.values()]) + 1e-9 for site in sites}
        total = sum(weights.values())
        spent.update({site: cycles * weight / total for site, weight in weights.items()})
    return spent


def _lines(sample: Sample, *parts: tuple[float, Counter[Instruction]]) -> dict[Line, float]:
    shares, lines = Counter[Line](), lines_of(sample)
    for weight, amounts in parts:
        total = amounts.total()
        for site, amount in amounts.items() if total else ():
            shares[lines[site]] += weight * amount / total  # type: ignore[assignment]
    return {line: share / shares.total() for line, share in shares.most_common() if share > 1e-9}


def estimated(sample: Sample, figures: Figures) -> LaunchEstimate:
    gpu, room, geometry = sample.gpu, sample.room, sample.geometry
    costs = Costs(sample, figures)
    (cycles, multiprocessor), use = simulated(sample, costs), _use(sample, costs)
    busy = {name: float(use[name].total()) for name in (*RESOURCES, "port")}
    banks = busy["shared memory"] + busy["L1"]
    cycles = max(cycles, banks, *busy.values(), 1)
    filled = room.blocks / room.in_turn / gpu.multiprocessors
    # Device memory keeps its speed when the clock drops.
    slowed = cycles * (1 + figures.throttle * filled * busy["tensor cores"] / cycles)
    running = max(slowed - busy["device memory"] * (slowed / cycles - 1), cycles) / figures.hertz
    seconds = running + (figures.overlapped_launch_seconds if sample.overlaps else figures.launch_seconds)

    # L2 and device memory are the whole GPU's already.
    shares = {name: busy[name] * (1 if name in ("L2", "device memory") else filled) for name in busy}
    shares["L2"] = max(shares["L2"], shares.pop("port"))
    utilization = {name: share / cycles * running / seconds for name, share in shares.items()}
    # Shared memory and L1 are one piece of hardware, which is named for its larger use.
    pressure = utilization | {
        max("shared memory", "L1", key=busy.__getitem__): utilization["shared memory"] + utilization["L1"]
    }
    busiest = max(pressure, key=lambda name: pressure[name] * (_NEAR_TIE if name in _ROOFS else 1))
    needs = geometry.block_lanes, sample.registers, sample.shared_bytes
    fitting = gpu.blocks_per_multiprocessor(*needs)
    has_room = room.blocks <= fitting * gpu.multiprocessors * _BOUNDING
    bound = busiest
    if pressure[busiest] < _BOUNDING:
        bound = "too few blocks" if has_room else "latency"

    # While the busiest resource works, the time is its users'. The rest goes to wherever the warps are.
    held = min(pressure[busiest], 1)
    users = use["port"] if busiest == "L2" and busy["port"] * filled > busy["L2"] else use[busiest]
    scale = room.blocks / geometry.blocks
    work = {site: operations(site) * lanes for block, lanes in sample.lanes_in.items() for site in block.instructions}
    tick = running / cycles
    activities = [x._replace(start=x.start * tick, end=x.end * tick) for x in multiprocessor.activities]
    return LaunchEstimate(
        name=sample.name,
        seconds=seconds,
        bound=bound,
        occupancy=fitting * geometry.block_warps * WARP / gpu.resident_threads,
        utilization=utilization,
        lines=_lines(sample, (held, users), (1 - held, _time_by_site(multiprocessor, costs))),
        flops=sum(work.values()) * scale,
        memory_bytes=sum(sample.runs[site] * x.memory_bytes for site, x in sample.traffic.items()) * scale,
        blocks=room.blocks,
        threads=math.prod(geometry.block),
        registers=sample.registers,
        shared_bytes=sample.shared_bytes,
        spill_bytes=sample.spill_bytes,
        resident_blocks=fitting,
        limited_by=gpu.scarcest(*needs),
        _detail=Detail(activities, roof_of(sample, costs), touches_of(sample, costs)),
    )
