"""What one execution of each instruction by a warp costs its multiprocessor, in cycles of each resource."""

from dataclasses import dataclass, field

from cutlass_numba.emulator.geometry import WARP
from cutlass_numba.emulator.instructions.mma import shape_of
from cutlass_numba.emulator.report import SECTOR_BYTES
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.atomics import is_swap_loop
from cutlass_numba.emulator.timing.figures import Figures
from cutlass_numba.emulator.timing.machine import Code, machine_code, merged_accesses
from cutlass_numba.emulator.timing.sampling import Sample
from cutlass_numba.emulator.timing.sites import (
    ACCESSES,
    Role,
    is_write,
    lane_bytes,
    multiplied_bits,
    multiply_adds,
    opcode_of,
    role_of,
    space_of,
)
from cutlass_numba.emulator.timing.traffic import LINE_BYTES, Traffic, lost, shared_wavefronts

QUARTERS = 4
PIPES = ISSUE, LOGIC, INTEGER_MULTIPLY, DOUBLE, SPECIAL, TENSOR, BANKS = range(7)
_WGMMA_ROW_BYTES = 32
_LEAST_SECTORS = 2  # a request holds the way to L2 for as long as this many would


@dataclass
class Cost:
    """`l2` and `memory` are cycles of this multiprocessor's share of them. `port` is its own way to L2."""

    pipes: dict[int, float] = field(default_factory=dict)
    latency: float = 0
    is_far: bool = False
    port: float = 0
    l2: float = 0
    memory: float = 0
    memory_lines: float = 0
    waits_for_l2: float = 0
    waits_for_memory: float = 0


def _mixing(sample: Sample) -> float:
    """From 0 if device memory is only read or only written, to 1 if it is both alike."""
    moved = {site: sample.runs[site] * traffic.memory_bytes for site, traffic in sample.traffic.items()}
    written, total = sum(size for site, size in moved.items() if is_write(site)), sum(moved.values())
    return 2 * min(written, total - written) / max(total, 1)


class Costs(dict[Instruction, Cost]):
    """Those of the instructions that a sample ran. That of a bulk copy's transfer is in `copies`."""

    def __init__(self, sample: Sample, figures: Figures) -> None:
        self.figures, self._sample = figures, sample
        self.copies: dict[Instruction, Cost] = {}
        self._sharers = sample.room.blocks / sample.room.in_turn  # the multiprocessors that are busy
        self._memory_rate = figures.memory_rate / (1 + figures.turnaround * _mixing(sample))
        codes = machine_code(sample.blocks)
        for block in filter(sample.warps_in.get, sample.blocks):
            for site in block.instructions:
                activity = sample.runs[site] / sample.warps_in[block]
                self[site] = self._arithmetic(codes[site]) if site in codes else self._other(site, activity)
            for first, *others in merged_accesses(block, sample.looks.shared):
                size = lane_bytes(first) * (1 + len(others))
                wavefronts = shared_wavefronts(first, sample.looks.shared[first], size)
                self[first].pipes[BANKS] = wavefronts * figures.wavefront
                self.update({site: Cost(latency=figures.shared_latency) for site in others})
        self._add_spills(sample)

    def _add_spills(self, sample: Sample) -> None:
        """ptxas does not say where they are. So each word's store and load are spread over all the instructions."""
        if each := sample.spill_bytes / 4 / sum(len(block.instructions) for block in sample.blocks):
            for cost in (cost for site, cost in self.items() if role_of(site) is not Role.WGMMA):
                cost.pipes[ISSUE] = cost.pipes.get(ISSUE, 0) + 2 * each * self.figures.issue / QUARTERS
                self._add_local(cost, each, is_store=True)
                self._add_local(cost, each, is_store=False)

    def _add_local(self, cost: Cost, words: float, is_store: bool) -> None:
        """Local memory interleaves the lanes' words, so each is a line. L1 keeps what fits, and L2 gets every store."""
        f, sample = self.figures, self._sample
        held_bytes = sample.stack_bytes * sample.geometry.block_lanes * sample.room.resident
        per_byte = 1 / f.l2_write_rate if is_store else lost(held_bytes, sample.room.l1_bytes) / f.l2_read_rate
        cost.pipes[BANKS] = cost.pipes.get(BANKS, 0) + words * f.wavefront
        cost.l2 += words * LINE_BYTES * per_byte * f.hertz * self._sharers

    def _arithmetic(self, code: Code) -> Cost:
        f = self.figures
        quarter = {
            ISSUE: code.issued * f.issue,
            LOGIC: code.logic * f.logic,
            INTEGER_MULTIPLY: code.integer_multiply * f.integer_multiply,
            DOUBLE: code.double * f.double,
            SPECIAL: code.special * f.special,
        }
        pipes = {pipe: cycles / QUARTERS for pipe, cycles in quarter.items() if cycles}
        if code.shuffles:
            return Cost(pipes | {BANKS: f.shuffle}, f.shuffle_latency)
        plain = code.issued - code.double - code.special
        in_a_row = plain if plain <= 1 else (plain + 1) / 2  # about half of an expansion waits for the rest
        latency = in_a_row * f.arithmetic_latency + code.double * f.double_latency + code.special * f.special_latency
        return Cost(pipes, latency + f.slow_path_latency * code.branches)

    def _other(self, site: Instruction, activity: float) -> Cost:
        """`activity` is how often its guard lets a warp run it."""
        f, role = self.figures, role_of(site)
        cost = Cost({ISSUE: f.issue / QUARTERS})
        if role in (Role.MMA, Role.WGMMA):
            self._multiply(site, cost)
        elif role is Role.BULK_COPY and site in self._sample.looks.copied_bytes:
            self.copies[site] = copy = Cost({BANKS: self._sample.looks.copied_bytes[site] / LINE_BYTES * f.wavefront})
            self._go_far(site, copy, self._sample.traffic[site], 1)
        elif role in ACCESSES and space_of(site) == "constant":
            if ".param" not in site.opcode:
                return Cost()  # it is an operand of whatever uses it
        elif role in ACCESSES and self._is_local(site, activity):
            cost.latency = f.l1_latency
            self._add_local(cost, -(-lane_bytes(site) // 4), is_write(site))
        elif role in (*ACCESSES, Role.ASYNC_COPY):
            traffic = self._sample.traffic[site]
            cost.latency = f.shared_latency
            is_loop = role is Role.ATOMIC and is_swap_loop(site)
            wavefronts = traffic.wavefronts * activity * (f.swap_loop if is_loop else f.wavefront)
            through_l1 = max(traffic.l1_passes * f.wavefront, traffic.lines * f.l1_line) * activity
            cost.pipes[BANKS] = max(wavefronts, through_l1)
            if traffic.is_far:
                cost.is_far, cost.latency = True, 0
                self._go_far(site, cost, traffic, activity)
        return cost

    def _is_local(self, site: Instruction, activity: float) -> bool:
        if space_of(site) != "generic":
            return space_of(site) == "local"
        return activity > 0 and site not in self._sample.looks.far and site not in self._sample.looks.shared

    def _multiply(self, site: Instruction, cost: Cost) -> None:
        f, bits = self.figures, multiplied_bits(site)
        if site.name == "wgmma":
            rows = shape_of(opcode_of(site))[1] + 64 * (not isinstance(site.operands[1], tuple))
            cost.pipes[TENSOR] = multiply_adds(site) * bits / 16 / f.wgmma_rate
            cost.pipes[BANKS] = rows * _WGMMA_ROW_BYTES / LINE_BYTES / QUARTERS * f.wavefront
            return
        bits = 16 if ".e4m3" in site.opcode or ".e5m2" in site.opcode else max(bits, 8)  # these are widened first
        double_rate = f.mma_double_rate / (2 if ".m8n8k4" in site.opcode else 1)
        rate = double_rate if bits == 64 else f.mma_rate * 16 / bits
        cost.pipes[TENSOR], cost.latency = multiply_adds(site) / rate, f.mma_latency

    def _go_far(self, site: Instruction, cost: Cost, traffic: Traffic, activity: float) -> None:
        f = self.figures
        cost.port = self._port_cycles(site, traffic) * activity
        queued = max(traffic.queues.at_busiest_slice * f.atomic_turn, traffic.queues.at_busiest_float * f.float_turn)
        cost.l2 = max(self._l2_seconds(site, traffic) * f.hertz, queued) * self._sharers * activity
        memory_bytes = max(
            traffic.memory_bytes,
            traffic.memory_lines * f.memory_line_bytes,
            traffic.patched_lines * f.patched_line_bytes,
        )
        cost.memory = memory_bytes / self._memory_rate * f.hertz * self._sharers * activity
        cost.memory_lines = traffic.l2_lines * traffic.waits_for_memory * activity
        cost.waits_for_l2 = min(traffic.waits_for_l2 * activity, 1)
        cost.waits_for_memory = min(traffic.waits_for_memory * activity, 1)

    def _port_cycles(self, site: Instruction, traffic: Traffic) -> float:
        f, sectors = self.figures, max(traffic.l2_sectors, traffic.l2_lines * _LEAST_SECTORS)
        if is_write(site) or role_of(site) is Role.ATOMIC:
            return sectors * f.port_write_sector
        return sectors * (f.port_read_sector if role_of(site) is Role.LOAD else f.port_copy_sector)

    def _l2_seconds(self, site: Instruction, traffic: Traffic) -> float:
        f, size_bytes = self.figures, traffic.l2_sectors * SECTOR_BYTES
        if role_of(site) is Role.ATOMIC:
            return traffic.queues.turns * SECTOR_BYTES / f.l2_atomic_rate
        if is_write(site):
            return max(size_bytes, traffic.l2_lines * f.l2_write_line_bytes) / f.l2_write_rate
        unmerged = 1 - min(traffic.merged, f.most_merged)
        return max(size_bytes, traffic.l2_lines * f.l2_read_line_bytes) * unmerged / f.l2_read_rate


def operations(site: Instruction) -> float:
    """Those that one lane does for the roofline: on floats, or on tensor cores. A multiply-add is two."""
    if role_of(site) in (Role.MMA, Role.WGMMA):
        return 2 * multiply_adds(site) / WARP
    if site.name in ("dp4a", "dp2a"):
        return 2 * int(site.name[2])
    if site.name in ("add", "sub", "mul", "div", "fma", "mad") and "f" in opcode_of(site).type:
        return (1 + (site.name in ("fma", "mad"))) * (1 + site.opcode.endswith("x2"))
    return 0
