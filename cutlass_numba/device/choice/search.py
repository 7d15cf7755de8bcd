"""Fills in a configuration: lists the tilings that agree with the given fields, cheapest first.

The tilings depend only on a problem's form. So they are listed once, and each new size is a pass of NumPy over them.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from math import gcd
from typing import NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.device.choice import families  # noqa: F401 (they register themselves)
from cutlass_numba.device.choice.cost import Figures, Model
from cutlass_numba.device.choice.family import FAMILIES, Crew, Family
from cutlass_numba.device.choice.hierarchy import Hierarchy, Machine
from cutlass_numba.device.choice.rates import MEMORY_SPEEDS
from cutlass_numba.device.config import GemmConfig, Shape
from cutlass_numba.device.problem import Alignments, Extent, Form
from cutlass_numba.dtypes import sizeof_bits
from cutlass_numba.errors import ConfigError
from cutlass_numba.runtime import Memo
from cutlass_numba.threadblock.storage import round_up

SAME_COST = 1.005  # a tiling later in the list must gain this much to be worth another kernel
LEAST_M_STEP = 16
THIN_ROWS = 128  # a result with fewer would leave a second warpgroup idle
SPLIT_SHARES = 0.5, 1.0  # the slices of K that are tried, as shares of those that would fill the GPU
LEAST_K_TILES = 4  # in each slice
SWIZZLE_ROWS = 2048  # of the result, that are launched together


class _Tiling(NamedTuple):
    family: Family
    is_swapped: bool
    ordered: Form  # in the kernel's order of the operands
    form: Form  # that, as the family adapts it
    threadblock: Shape
    crew: Crew
    cluster: Shape

    @property
    def is_repacked(self) -> list[bool]:
        """For each operand, whether the family needs it in another layout."""
        return [before != after for before, after in zip(self.ordered.k_major, self.form.k_major, strict=True)]


def _tiers(form: Form, given: GemmConfig, machine: Machine) -> list[list[Family]]:
    """The families to try. A later list matters only if nothing in an earlier one can run."""
    if given.op_class is not None:
        return [[family for family in FAMILIES if family.op_class == given.op_class]]
    if given.instruction is not None:
        return [[family for family in FAMILIES if family.claims(given.instruction)]]
    tiers: dict[int, list[Family]] = {}
    for family in FAMILIES:
        priority, arithmetic = family.priority(form), family.adapted(form, machine.target).arithmetic
        if priority is not None and family.instructions(arithmetic, machine.target):
            tiers.setdefault(priority, []).append(family)
    return [tiers[priority] for priority in sorted(tiers, reverse=True)]


def _threadblocks(family: Family, form: Form, given: GemmConfig, machine: Machine) -> list[Shape]:
    if given.threadblock is not None:
        return [given.threadblock]
    if given.warp is not None:
        m, n, k = given.warp
        return [(m * down, n * across, k) for down, across in ((2, 2), (2, 1), (1, 2), (1, 1), (2, 4))]
    tiles = family.tiles_for(form, given, machine)
    return [(*tile, gcd(family.tile_k(form, tile, machine), form.scale_k or 0)) for tile in tiles]


def _clusters(family: Family, form: Form, threadblock: Shape, given: GemmConfig, machine: Machine) -> list[Shape]:
    if given.cluster is not None:
        return [given.cluster]
    if not machine.target.has_clusters:
        return [(1, 1, 1)]
    may_divide_k = not (given.split_k or given.split_k_mode or form.arithmetic.math == "saturate")
    return [cluster for cluster in family.clusters_for(form, threadblock) if cluster[2] == 1 or may_divide_k]


def _tilings(tier: list[Family], form: Form, is_thin: bool, given: GemmConfig, machine: Machine) -> Iterator[_Tiling]:
    usual = form.is_column_major if given.swap_operands is None else given.swap_operands
    is_free = given.swap_operands is given.threadblock is given.warp is None
    for is_swapped, family in product((usual, not usual), tier):
        ordered = form.transposed if is_swapped else form
        own = family.adapted(ordered, machine.target)
        if family.accepts(own) and (is_swapped == usual or (is_free and family.may_swap(form, is_thin))):
            for threadblock in _threadblocks(family, own, given, machine):
                crews = family.crews(own, threadblock, given, machine)
                for cluster in _clusters(family, own, threadblock, given, machine):
                    for crew in crews[:1] if cluster[2] > 1 else crews:  # such a block has only one tile
                        yield _Tiling(family, is_swapped, ordered, own, threadblock, crew, cluster)


def _without_needless_repacks(tilings: list[_Tiling]) -> list[_Tiling]:
    """A repack takes memory as well as time, so a family that has an order of the operands with none keeps to it."""
    spared = {tiling.family for tiling in tilings if not any(tiling.is_repacked)}
    return [tiling for tiling in tilings if tiling.family not in spared or not any(tiling.is_repacked)]


def _may_split(tiling: _Tiling, given: GemmConfig) -> bool:
    """Slices fill one wave, in which nothing is gained by taking turns, or by dividing K in two ways at once."""
    m, n, _ = tiling.threadblock
    is_usual = tiling.cluster[2] == 1 and n % 16 == 0 and not (tiling.crew.takes_turns and m > 64)
    return is_usual or any((given.threadblock, given.warp, given.cluster, given.instruction))


def _figures(tiling: _Tiling, is_split: bool) -> Figures:
    family, form, ordered, crew = tiling.family, tiling.form, tiling.ordered, tiling.crew
    element_bytes = [(form.bits if dtype is None else sizeof_bits(dtype)) / 8 for dtype in form.stored]
    repacked_bytes = [ordered.bits / 8 * is_repacked for is_repacked in tiling.is_repacked]
    suits_tma = is_split or (form.is_output_aligned and (form.is_light or not form.is_column_major))
    clips = [family.multicasts and own and tiling.cluster[:2] == (1, 1) for own in form.k_major]
    figures = (
        tiling.is_swapped,
        *tiling.threadblock,
        *tiling.cluster,
        *family.pace(form, tiling.threadblock, crew.warp),
        crew.stages,
        crew.blocks > 1,
        crew.takes_turns,
        *element_bytes,
        *repacked_bytes,
        *clips,
        is_split,
        form.partial_bytes if is_split else form.output_bytes,
        form.is_column_major,
        is_split or form.is_output_aligned,
        family.fills_a_multiprocessor and suits_tma,
    )
    return Figures._make(figures)


class Table:
    """The tilings of one tier, each in a column for every split of K that is tried. Those with none come first."""

    def __init__(self, tilings: list[_Tiling], given: GemmConfig, machine: Machine) -> None:
        self.given, self.machine = given, machine
        self.columns = [(tiling, 0.0) for tiling in tilings]
        if given.split_k is None and given.split_k_mode != "stream_k":
            self.columns += [(x, share) for x in tilings if _may_split(x, given) for share in SPLIT_SHARES]
        rows = [_figures(tiling, share > 0 or (given.split_k or 1) > 1) for tiling, share in self.columns]
        x = Figures(*np.array(rows, float).T.copy())
        memory_speed = MEMORY_SPEEDS.get(machine.model or "", 1)
        self.model = Model(x, machine.multiprocessors, memory_speed, is_stacked=tilings[0].form.is_stacked)
        self.shares = np.array([share for _, share in self.columns])
        self.resident_clusters = self.model.slots / self.model.cluster_blocks * x.resident
        self.least_slice_k = LEAST_K_TILES * x.k * x.deep
        # A cluster is not set to divide a K that leaves its blocks fewer than two tiles each.
        self.least_k = 2 * x.k * x.deep * ((x.deep > 1) & (given.cluster is None))
        self.m_step = max(LEAST_M_STEP, gcd(*map(int, self.model.a.span)))
        self.choices: Memo[tuple[Extent, Alignments], tuple[_Tiling, int]] = Memo(4096)
        self.built: Memo[tuple[_Tiling, int | None], Hierarchy] = Memo(8192)

    def rounded(self, extent: Extent) -> Extent:
        """Near numbers of rows get the ranking of the largest, so that they share a kernel."""
        return extent._replace(m=round_up(extent.m, self.m_step))

    def ranked(self, extent: Extent, alignments: Alignments) -> Iterator[tuple[_Tiling, int]]:
        """Each with its `split_k`."""
        extent = self.rounded(extent)
        if best := self.choices.get((extent, alignments)):
            yield best
        cycles, splits = self._estimates(extent, alignments)
        if not best:
            column = cycles.argmin()
            yield self.choices.keep((extent, alignments), (self.columns[column][0], int(splits[column])))
        for column in cycles.argsort(kind="stable")[1 : np.isfinite(cycles).sum()]:
            yield self.columns[column][0], int(splits[column])

    def _estimates(self, extent: Extent, alignments: Alignments) -> tuple[np.ndarray, np.ndarray]:
        """For each column: its cycles, which are infinite if it is not tried, and its `split_k`."""
        tiles = np.ceil(extent.m / self.model.a.span) * np.ceil(extent.n / self.model.b.span) * extent.batch
        most = np.minimum(self.resident_clusters / tiles, extent.k / self.least_slice_k)
        splits = np.maximum(np.floor(most * self.shares), self.given.split_k or 1)
        is_tried = ((splits > 1) | (self.shares == 0)) & (self.least_k <= extent.k)
        cycles = np.where(is_tried, self.model.cycles(extent, alignments, splits), np.inf)
        return np.maximum(cycles, cycles.min() * SAME_COST), splits

    def hierarchy(self, tiling: _Tiling, split_k: int) -> Hierarchy:
        """Raises `ConfigError` if it cannot run."""
        if (found := self.built.get((tiling, split_k))) is None:
            whole = self.built.get((tiling, None)) or self.built.keep((tiling, None), self._build(tiling))
            found = self.built.keep((tiling, split_k), whole.with_split(split_k, whole.config.split_k_mode))
        return found

    def _build(self, tiling: _Tiling) -> Hierarchy:
        family, form, given, target = tiling.family, tiling.form, self.given, self.machine.target
        config = GemmConfig(
            op_class=family.op_class,
            threadblock=tiling.threadblock,
            warp=tiling.crew.warp,
            instruction=given.instruction
            or family.instruction(_instructions(family, form, self.machine), tiling.crew.warp),
            stages=given.stages or 2,
            cluster=tiling.cluster,
            swizzle=given.swizzle or max(1, SWIZZLE_ROWS // (tiling.threadblock[0] * tiling.cluster[0])),
            split_k_mode=given.split_k_mode or "parallel",
            swap_operands=tiling.is_swapped,
        )
        hierarchy = Hierarchy(config, family, form, self.machine, family.mainloop(config, form, target))
        if given.stages is None:
            share = self.machine._replace(shared_bytes=self.machine.shared_bytes_each(tiling.crew.blocks))
            config = replace(config, stages=family.stages(replace(hierarchy, machine=share)))
            hierarchy = Hierarchy(config, family, form, self.machine, family.mainloop(config, form, target))
        hierarchy.check()
        return hierarchy


def _instructions(family: Family, form: Form, machine: Machine) -> list[Shape]:
    arithmetic = form.arithmetic
    if shapes := family.instructions(arithmetic, machine.target):
        return shapes
    other_way = ", or pass math='tf32'" if arithmetic.a == dtypes.float32 else ""
    raise ConfigError(
        f"op_class={family.op_class!r} cannot multiply {arithmetic.a} by {arithmetic.b} into {arithmetic.accumulator} "
        f"with math={arithmetic.math!r} on {machine.target.name}; leave op_class out{other_way}"
    )


_ALIGNED = Alignments()
_tables: Memo[tuple, list[Table]] = Memo(256)


def tables_for(form: Form, extent: Extent, given: GemmConfig, machine: Machine) -> list[Table]:
    """One for each tier of families."""
    is_thin = (extent.n if form.is_column_major else extent.m) < THIN_ROWS
    key = form, is_thin, given, machine
    if (tables := _tables.get(key)) is None:
        tiers = [list(_tilings(tier, form, is_thin, given, machine)) for tier in _tiers(form, given, machine)]
        tables = _tables.keep(key, [Table(_without_needless_repacks(x), given, machine) for x in tiers if x])
    return tables


def hierarchies(
    form: Form, extent: Extent, given: GemmConfig, machine: Machine, alignments: Alignments = _ALIGNED
) -> Iterator[Hierarchy]:
    """Every way to run a problem that is tried and agrees with `given`, best first. Raises if there is none."""
    errors, found = [], False
    for table in tables_for(form, extent, given, machine):
        for tiling, split_k in table.ranked(extent, alignments):
            try:
                yield table.hierarchy(tiling, split_k)
                found = True
            except ConfigError as error:
                errors.append(error)
    if not found:
        raise errors[0] if errors else ConfigError(f"no instruction of {machine.target.name} serves {form.arithmetic}")


def choose(form: Form, extent: Extent, given: GemmConfig, machine: Machine) -> Hierarchy:
    """The hierarchy that the cost model expects to be fastest."""
    return next(hierarchies(form, extent, given, machine))


def tiled(op_class: str, tile: tuple[int, int], form: Form, machine: Machine) -> GemmConfig:
    """A configuration with this tile, as deep as the search would make it."""
    family = next(x for x in FAMILIES if x.op_class == op_class and x.accepts(x.adapted(form, machine.target)))
    return GemmConfig(op_class=op_class, threadblock=(*tile, family.tile_k(form, tile, machine)))
