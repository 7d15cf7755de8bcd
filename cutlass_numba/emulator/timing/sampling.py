"""Stands in for each launch inside `estimate`: walks a few of its blocks, and keeps what they show."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from cutlass_numba.emulator.budget import Budget
from cutlass_numba.emulator.checking.records import Records
from cutlass_numba.emulator.checking.shadow import GlobalShadow
from cutlass_numba.emulator.checking.stamps import Timeline
from cutlass_numba.emulator.checking.switches import NO_CHECKS
from cutlass_numba.emulator.flow import Block
from cutlass_numba.emulator.geometry import Geometry
from cutlass_numba.emulator.limits import assembled
from cutlass_numba.emulator.memory import GlobalMemory
from cutlass_numba.emulator.syntax import Instruction
from cutlass_numba.emulator.timing.figures import FIGURES
from cutlass_numba.emulator.timing.load_order import load_rounds
from cutlass_numba.emulator.timing.outline import Outline, outline
from cutlass_numba.emulator.timing.probes import Looks
from cutlass_numba.emulator.timing.traffic import Memories, Room, Span, Traffic
from cutlass_numba.emulator.timing.walk import Visit, Walk
from cutlass_numba.emulator.wave import Wave
from cutlass_numba.gpus import Gpu, check_fit

_USUAL_THREADS, _SAMPLED_BLOCKS = 256, 8
# Where one does this many times the work of another, more are sampled, as far as a number of their visits allows.
_UNEVEN, _MOST_BLOCKS, _MOST_VISITS = 1.5, 64, 400_000
# Steps of these fractions of two axes spread any number of samples evenly over both.
_SPREAD = 0.7548776662, 0.5698402910, 0.6180339887
#: An earlier launch is run in full, if it steers a later one and takes no more warp instructions than this.
MOST_REPLAYED = 2_000_000


@dataclass(frozen=True)
class Sample:
    """What some blocks of a launch did. `warps_in` and `lanes_in` count visits to each basic block, leapt or not."""

    name: str
    gpu: Gpu
    geometry: Geometry
    room: Room
    registers: int
    shared_bytes: int
    spill_bytes: int
    stack_bytes: int
    load_rounds: dict[Instruction, int]
    overlaps: bool
    blocks: list[Block]
    log: list[Visit]
    has_leapt: bool
    warps_in: Counter[Block]
    lanes_in: Counter[Block]
    looks: Looks
    runs: Counter[Instruction]
    traffic: dict[Instruction, Traffic]
    arrays: list[Span]


class _Earlier(NamedTuple):
    memory: GlobalMemory
    written: list[Span]
    run: Callable[[], None]


def _chosen(shape: Geometry, blocks: int) -> Geometry:
    """About so many blocks from all over the grid, or fewer if they are large.

    The first is among them, as it often has most to do. So is the second, to show what neighbours share; and in
    a wide sample the last, to weigh against those two.
    """
    clusters = math.prod(shape.cluster_grid)
    wanted = max(blocks * _USUAL_THREADS // max(shape.block_lanes, _USUAL_THREADS) // shape.cluster_blocks, 2)
    if clusters <= wanted:
        return replace(shape, chosen=range(clusters))
    places = [np.arange(wanted) * step % 1 * side for step, side in zip(_SPREAD, shape.cluster_grid, strict=True)]
    numbers = np.ravel_multi_index(tuple(np.array(places, np.int64)), shape.cluster_grid, order="F")
    second = [1] if shape.cluster_blocks == 1 else []
    last = [clusters - 1] if blocks > _SAMPLED_BLOCKS else []
    return replace(shape, chosen=sorted({*numbers.tolist(), *second, *last}))


def _is_uneven(walk: Walk, geometry: Geometry) -> bool:
    """Whether some of the sampled blocks do much more than others."""
    work, every = np.zeros(geometry.blocks), (1 << geometry.block_warps) - 1
    for (block, warps), visits in Counter((visit.block, visit.warps) for visit in walk.log).items():
        present = [(warps >> number * geometry.block_warps & every).bit_count() for number in range(geometry.blocks)]
        work += np.multiply(present, visits * len(block.instructions))
    return bool(work.max() > _UNEVEN * work.min())


class Sampler:
    """`limit` is the user's own, on the warp instructions of a walk."""

    def __init__(self, gpu: Gpu, limit: float | None) -> None:
        self.gpu, self.limit = gpu, limit
        self.samples: list[Sample] = []
        self._warm: list[Span] = []
        self._earlier: list[_Earlier] = []

    def add(
        self,
        ptx: str,
        name: str | None,
        shape: Geometry,
        memory: GlobalMemory,
        shared_bytes: int,
        overlaps: bool,
        run: Callable[[], None],
    ) -> None:
        """Samples a launch. `run` would run all of it."""
        kernel = outline(ptx, name)
        name = kernel.program.linked.function.name
        cubin = assembled(ptx, self.gpu.target, name)
        dynamic_bytes = max(shared_bytes - kernel.program.linked.dynamic_offset, 0)
        check_fit(cubin, self.gpu, shape.block, shape.cluster, dynamic_bytes)
        room = self._room(shape, cubin.registers, cubin.shared_bytes + dynamic_bytes)
        geometry = _chosen(shape, _SAMPLED_BLOCKS)
        walk = self._walked(kernel, geometry, memory, shared_bytes)
        wider = _chosen(shape, min(_MOST_BLOCKS, _MOST_VISITS // (len(walk.log) + 1)))
        if wider.blocks > geometry.blocks and _is_uneven(walk, geometry):
            geometry, walk = wider, self._walked(kernel, wider, memory, shared_bytes)

        looks, warps_in = walk.wave.part(Looks), walk.warps_in + walk.leaps.warps_in
        runs = Counter[Instruction]()
        for block, walked in walk.warps_in.items():
            runs.update({site: looks.runs[site] * warps_in[block] // walked for site in block.instructions})
        memories = Memories(looks, runs, geometry, memory, room)
        self.samples.append(
            Sample(
                name=name,
                gpu=self.gpu,
                geometry=geometry,
                room=room,
                registers=cubin.registers,
                shared_bytes=cubin.shared_bytes + dynamic_bytes,
                spill_bytes=cubin.spill_bytes,
                stack_bytes=cubin.stack_bytes,
                load_rounds=load_rounds(cubin.code, name, kernel.program.blocks),
                overlaps=overlaps,
                blocks=kernel.program.blocks,
                log=walk.log,
                has_leapt=warps_in != walk.warps_in,
                warps_in=warps_in,
                lanes_in=walk.lanes_in + walk.leaps.lanes_in,
                looks=looks,
                runs=runs,
                traffic=memories.sites,
                arrays=sorted(set(memories.touched)),
            )
        )
        self._keep_warm(memories.touched)
        instructions = sum(len(block.instructions) * warps for block, warps in warps_in.items())
        if instructions * room.blocks <= MOST_REPLAYED * geometry.blocks:
            self._earlier.append(_Earlier(memory, memories.written, run))

    def _room(self, shape: Geometry, registers: int, shared_bytes: int) -> Room:
        gpu, blocks, needs = self.gpu, math.prod(shape.grid), (math.prod(shape.block), registers, shared_bytes)
        fitting = gpu.blocks_per_multiprocessor(*needs)
        places = gpu.resident_clusters(shape.cluster_blocks, *needs) * shape.cluster_blocks
        in_turn = -(-blocks // min(-(-places // fitting), gpu.multiprocessors))
        resident = min(fitting, in_turn)
        l1_bytes = FIGURES[gpu.name].l1_bytes - resident * shared_bytes
        return Room(blocks, resident, min(places, blocks), in_turn, l1_bytes, gpu.l2_bytes, self._warm)

    def _keep_warm(self, touched: list[Span]) -> None:
        spans = list({*self._warm, *touched})
        fits = [x for x in (spans, list(set(touched))) if sum(end - start for start, end in x) < self.gpu.l2_bytes]
        self._warm = fits[0] if fits else []

    def _walked(self, kernel: Outline, geometry: Geometry, memory: GlobalMemory, shared_bytes: int) -> Walk:
        budget = Budget(self.limit, geometry.blocks)  # type: ignore[arg-type]
        records = Records(NO_CHECKS, False, Timeline(geometry), GlobalShadow(memory, None))
        with ExitStack() as undo, np.errstate(all="ignore"):
            undo.callback(budget.close)
            for earlier in self._steering(kernel, memory):
                undo.enter_context(earlier.memory.restored())
                earlier.run()
            undo.enter_context(memory.restored())
            walk = Walk(Wave(kernel.program, geometry, memory, shared_bytes, budget, records, None), kernel)
            walk.run()
        return walk

    def _steering(self, kernel: Outline, memory: GlobalMemory) -> list[_Earlier]:
        """The earlier launches, up to the last that wrote what this one's branches or addresses depend on."""
        start = memory.segments["param"] - memory.base
        pointers = [
            int.from_bytes(memory.bytes[start + at :][:8].tobytes(), "little") for at in kernel.steering.parameters
        ]
        for count in range(len(self._earlier), 0, -1):
            if any(first <= x < end for first, end in self._earlier[count - 1].written for x in pointers):
                return self._earlier[:count]
        return []


_current: ContextVar[Sampler | None] = ContextVar("sampler", default=None)
current_sampler = _current.get


@contextmanager
def sampling(sampler: Sampler) -> Iterator[None]:
    token = _current.set(sampler)
    try:
        yield
    finally:
        _current.reset(token)
