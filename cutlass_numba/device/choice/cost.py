"""The cost model: how many cycles each way of tiling a GEMM should take, from its tiles, waves and bytes.

Only the order of the estimates matters, and the rates are those that choose best, so some stray from the hardware's.
`examples/benchmarks/fit_cost_model.py` fits them to timings of random problems on an H100 and an H200.
"""

from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.wgmma import WGMMA_M
from cutlass_numba.device.problem import LINE_BYTES, SECTOR_BYTES, Alignments, Extent
from cutlass_numba.epilogue.staged import SLAB_COLUMNS
from cutlass_numba.gpus import GPUS


class Rates(NamedTuple):
    """Bytes are for each cycle and multiprocessor, times are in cycles, and the rest are shares of something."""

    # One tile of K
    multiply: float = 1.07  # of its cycles, on an idle GPU
    throttle: float = 0.118  # of them again, when every multiprocessor's `wgmma` draws power
    shared_line: float = 0.584  # for each line of 128 bytes that is written to shared memory, or that `wgmma` reads
    request: float = 1.36  # for each line that a block asks for
    absent_line: float = 1.25  # for each that lies outside the operand, and that TMA fills with zeros
    absent_traffic: float = 3.15  # of such a line on its way, beside a real one
    l2_bytes: float = 25.5  # from the L2 cache
    hot_traffic: float = 0.378  # that is left of an operand's, if neighbours ask for its lines at the same time
    hot_multicast: float = 0.214  # of that operand's, when four blocks share a load. Two gain nothing more
    warming: float = 0.226  # how much nearer to those it gets with each further cluster that reads it
    latency: float = 2230.0  # of a load, which the stages in flight divide
    sharer_latency: float = 113.0  # more, for each other block that must free a stage
    held_stages: float = 1.57  # that are being multiplied, and so are not in flight
    step: float = 216.0  # the least that it takes
    # Lines that start inside one of the L2 cache's, or inside a sector too: the traffic that they add
    split_line: float = 0.207
    split_sector: float = 0.169
    split_request: float = 9.74  # how much more that weighs on the requests
    split_output_line: float = 0.848
    split_output_sector: float = 5.81
    # Device memory
    memory_bytes: float = 13.4
    reread: float = 0.149  # of an operand whose tiles several clusters ask for
    many_slices: float = 0.0988  # more of its time, if over two blocks of a cluster divide K
    early_store: float = 1.3  # of the result, whose stores compete with later tiles' loads
    idle: float = 0.223  # more of its time, times the share of multiprocessors that the only wave leaves idle
    tail: float = 0.687  # the same, for the last of several
    late_start: float = 805.0  # if a block has no room beside one of the last kernel's, and must wait for it to leave
    uneven: float = 0.488  # added to `idle` if such blocks fill over half the GPU, as some then share a path to memory
    # The epilogue
    store_bytes: float = 12.1  # into shared memory, for TMA
    transposed_store_bytes: float = 11.1
    narrow_slab: float = 0.133  # for each slab more that 64 columns take
    transposed_narrow_slab: float = 0.0364
    drain_bytes: float = 100.0  # from there to the L2 cache
    transposed_drain_bytes: float = 50.3
    partial_drain_bytes: float = 16.6
    unaligned_element: float = 0.126  # more, for each element that leaves through `Epilogue` on its own
    staged_narrow_slab: float = 0.31
    exposed: float = 0.374  # of it, where another warpgroup or block multiplies meanwhile
    # The launch
    last_wave: float = 0.129  # of its idle part, which the blocks that are left gain
    roomy: float = 0.0928  # more of that wave, if blocks leave room for others
    crowding: float = 0.743  # times the multiplying again, in one wave, if blocks may pile up on one multiprocessor
    multicast: float = 1170.0  # to set up a cluster that shares loads
    cluster_sum: float = 1590.0  # to meet within a cluster
    cluster_element: float = 0.506  # for each element that is added up there
    second_launch: float = 1680.0
    partial_bytes: float = 34.6  # that it reads
    each_slice: float = 171.0  # that it adds
    # The cycles lost to a lower clock. Tilings that are timed in turn share one clock, so these are not fitted, but
    # come from timing a few for a second each.
    load_power: float = 0.03  # of those that the loads from the L2 cache would take alone
    shared_power: float = 0.85  # for each line of shared memory in a cycle beyond `_COOL_LINES`
    heating: float = 3e10  # the multiply-adds of a problem that loses half of those
    # Kernels whose threads load or store for themselves
    copied_byte: float = 0.008  # for each that they load
    staged_element: float = 0.1  # more, for each element that leaves through `Epilogue` in whole runs
    prologue_step: float = 200.0  # for each tile of K, where a warpgroup runs one
    prologue_element: float = 0.052  # for each element that a prologue changes
    transposed_element: float = 0.04  # for each byte that prmt turns
    register_step: float = 1200.0  # the least that one tile of K takes when a prologue's loads pass through registers


RATES = Rates()
_COOL_LINES, _MOST_LINES = 1.1, 1.3  # in a cycle: about those of 128 x 192 and of 128 x 128, the least that was timed
MEMORY_SPEEDS = {GPUS["H200"].device_name: 1.4}  # over an H100's, for each multiprocessor


class Pace(NamedTuple):
    """What a family says of one tile of K on one multiprocessor."""

    busy: float  # cycles of multiplying, and of whatever else the threads do to it
    busy_alone: float  # the same, with no other block to fill the gaps
    latency: float  # the least that it takes, if that is more than `Rates.step`
    resident: int = 1  # how many blocks are counted on to share the multiprocessor, and to hide each other's latency
    is_wgmma: bool = False  # `busy` is nothing but its full rate, which power and shared memory may not allow
    epilogue: float = 1  # how many times as long as a plain one its epilogue takes


class Figures(NamedTuple):
    """What the model knows of a tiling before it sees a problem's sizes: numbers, or arrays with one for each."""

    is_swapped: Any  # the rest are in the kernel's order of A and B
    m: Any  # a block's tile
    n: Any
    k: Any
    down: Any  # a cluster's blocks
    across: Any
    deep: Any
    busy: Any  # the six of `Pace`
    busy_alone: Any
    latency: Any
    resident: Any
    is_wgmma: Any
    epilogue: Any
    stages: Any
    is_roomy: Any  # its stages leave room for a second block, which is not counted on
    takes_turns: Any  # two warpgroups do
    bytes_a: Any  # of an element in memory
    bytes_b: Any
    repacked_bytes_a: Any  # of an element, if the operand must first be given another layout
    repacked_bytes_b: Any
    clips_a: Any  # if one tile holds the whole operand, TMA loads no zeros below it
    clips_b: Any
    is_split: Any  # it writes partial sums for a second launch
    stored_bytes: Any  # for each element of a tile
    is_transposed: Any  # the tile's rows are the result's columns
    is_aligned: Any  # what it writes is
    leaves_in_bulk: Any  # by TMA


def usable_multiprocessors(multiprocessors: int, cluster_blocks: Any) -> Any:
    """A cluster must fit in one group of 16 or 18 multiprocessors, and large ones leave some over."""
    usable = np.where((cluster_blocks <= 2) | (multiprocessors < 16), multiprocessors, multiprocessors * 10 // 11)
    return np.maximum(1, usable // cluster_blocks) * cluster_blocks


def _joined(*limits: Any) -> Any:
    """A little over the greatest, for limits that partly hide each other."""
    first, *others = [np.square(np.square(x * x)) for x in limits]
    return np.sqrt(np.sqrt(np.sqrt(sum(others, first))))


def _misfit(alignment: Any, of_a_line: float, of_a_sector: float) -> Any:
    """By the share of the lines that start inside one of the L2 cache's, or inside a sector."""
    return (1 - alignment / LINE_BYTES) * of_a_line + np.maximum(1 - alignment / SECTOR_BYTES, 0) * of_a_sector


class _Operand:
    """The side of each tiling that loads the problem's A, or its B."""

    def __init__(self, x: Figures, is_kernels_a: Any, rates: Rates) -> None:
        def own(if_a: Any, if_b: Any) -> Any:
            return np.where(is_kernels_a, if_a, if_b)

        side, sharers, element_bytes = own(x.m, x.n), own(x.across, x.down), own(x.bytes_a, x.bytes_b)
        tile_bytes = side * x.k * element_bytes
        self.span = side * own(x.down, x.across)  # of a cluster
        self.share = side / sharers  # that one block loads
        self.clipped_side = side * own(x.clips_a, x.clips_b)
        self.request_cycles = tile_bytes / LINE_BYTES / sharers * rates.request
        alone = tile_bytes / rates.l2_bytes
        self.cold_cycles = alone / sharers
        self.hot_cycles = np.where(sharers > 2, alone * rates.hot_multicast, alone * rates.hot_traffic)
        self.warming = rates.warming
        self.element_bytes, self.reread_bytes = element_bytes, element_bytes * rates.reread
        self.moved_bytes = 2 * own(x.repacked_bytes_a, x.repacked_bytes_b)  # by a repack

    def l2_cycles(self, readers: Any) -> Any:
        """The more clusters read each of its tiles, the more often neighbours ask for a line at the same time."""
        return self.hot_cycles + (self.cold_cycles - self.hot_cycles) / (1 + self.warming * (readers - 1))


class _Spread(NamedTuple):
    """How a problem's tiles lie on the GPU."""

    rows: Any  # of clusters
    columns: Any
    filled_a: Any  # the share of the tiles' lines that lie within the operand
    filled_b: Any
    exact_waves: Any
    waves: Any
    is_one_wave: Any
    load: Any  # the share of the multiprocessors that work


class Model:
    """The estimates for some tilings. What does not depend on a problem's sizes is worked out once."""

    def __init__(
        self, x: Figures, multiprocessors: int, memory_speed: Any = 1, rates: Rates = RATES, is_stacked: bool = False
    ) -> None:
        self.x, self.multiprocessors, self.rates, self.is_stacked = x, multiprocessors, rates, is_stacked
        self.a, self.b = _Operand(x, x.is_swapped == 0, rates), _Operand(x, x.is_swapped, rates)
        self.memory_bytes = rates.memory_bytes * memory_speed * multiprocessors
        self.byte_cycles = (1 + (x.deep > 2) * rates.many_slices) / self.memory_bytes
        sharers = x.down * x.across
        self.cluster_blocks, self.cluster_k = sharers * x.deep, x.k * x.deep
        self.slots = usable_multiprocessors(multiprocessors, self.cluster_blocks)
        self.blocks_each = np.maximum(x.resident, 1 + x.is_roomy)
        is_alone = self.blocks_each == 1
        self.uneven, self.late_start = is_alone * rates.uneven, is_alone * rates.late_start

        self.crowded = x.busy * (1 + rates.crowding * x.is_roomy)
        self.alone = x.busy_alone / x.busy - 1
        self.multiply, self.throttle = 1 + x.is_wgmma * (rates.multiply - 1), x.is_wgmma * rates.throttle
        read_lines = x.is_wgmma * x.m * (x.n + WGMMA_M) / WGMMA_M  # each instruction reads its rows of A, and all of B
        line_bytes = x.k * np.maximum(x.bytes_a, x.bytes_b)
        shared_lines = (read_lines + x.m + x.n) * line_bytes / LINE_BYTES
        self.least_step = _joined(shared_lines * rates.shared_line, rates.step)
        hot_lines = x.is_wgmma * (np.clip(shared_lines / x.busy, _COOL_LINES, _MOST_LINES) - _COOL_LINES)
        load_power = (self.a.cold_cycles + self.b.cold_cycles) / x.busy * rates.load_power
        self.power = load_power + hot_lines * rates.shared_power
        in_flight = np.maximum(x.stages - rates.held_stages, 1)
        self.latency = np.maximum(x.latency, (rates.latency + rates.sharer_latency * (sharers - 1)) / in_flight)

        store, self.drain = self._epilogue()
        self.exposed_store = np.where(x.takes_turns < is_alone, store, store * rates.exposed)
        self.roomy = 1 + x.is_roomy * rates.roomy
        self.last_wave = x.is_wgmma * rates.last_wave
        self.set_up = np.minimum(sharers - 1, 1) * rates.multicast
        launches = x.is_split + (x.repacked_bytes_a > 0) + (x.repacked_bytes_b > 0)
        self.fixed = store + rates.second_launch * launches

    def _epilogue(self) -> tuple[Any, Any]:
        """The cycles for which one tile's holds its warps, and those that TMA then takes when all blocks store."""
        x, rates = self.x, self.rates
        tile_bytes = x.m * x.n * x.stored_bytes
        more_slabs = SLAB_COLUMNS / np.gcd(x.n.astype(int), SLAB_COLUMNS) - 1
        upright = (1 + rates.narrow_slab * more_slabs) / rates.store_bytes
        transposed = (1 + rates.transposed_narrow_slab * more_slabs) / rates.transposed_store_bytes
        each_element = np.where(x.is_aligned, rates.staged_element, rates.unaligned_element)
        staged = x.m * x.n * each_element * (1 + rates.staged_narrow_slab * more_slabs)
        store = tile_bytes * np.where(x.is_transposed, transposed, upright)
        store = np.where(x.leaves_in_bulk, store, store + staged) * x.epilogue
        store = np.where(x.deep > 1, rates.cluster_sum + x.m * x.n * rates.cluster_element, store)
        drain = np.where(x.is_transposed, tile_bytes / rates.transposed_drain_bytes, tile_bytes / rates.drain_bytes)
        drain = np.where(x.is_split, tile_bytes / rates.partial_drain_bytes, drain)
        return store, drain * (x.deep == 1)

    def _spread(self, extent: Extent, split_k: Any) -> _Spread:
        exact_rows, exact_columns = extent.m / self.a.span, extent.n / self.b.span
        if self.is_stacked:  # a group's last tile is half empty on average, and loads the next group's rows there
            rows = exact_rows = np.maximum(exact_rows + 0.5, 1)
        else:
            rows = np.ceil(exact_rows)
        columns = np.ceil(exact_columns)
        blocks = rows * columns * split_k * self.cluster_blocks * extent.batch
        exact_waves, load = blocks / self.slots, np.minimum(blocks, self.slots) / self.multiprocessors
        filled = exact_rows / rows, exact_columns / columns
        return _Spread(rows, columns, *filled, exact_waves, np.ceil(exact_waves), exact_waves <= 1, load)

    def _step(self, extent: Extent, alignments: Alignments, spread: _Spread) -> Any:
        """The cycles of one tile of K."""
        a, b, rates, (batch, m, n, k) = self.a, self.b, self.rates, extent
        throttle = self.throttle + self.power / (1 + rates.heating / (batch * m * n * k))
        skew_a, skew_b = [_misfit(own, rates.split_line, rates.split_sector) for own in alignments[:2]]
        requests = a.request_cycles * (1 + rates.split_request * skew_a)
        requests = requests + b.request_cycles * (1 + rates.split_request * skew_b)
        lines = a.l2_cycles(spread.columns) * (1 + skew_a) * spread.filled_a
        lines = lines + b.l2_cycles(spread.rows) * (1 + skew_b) * spread.filled_b
        pads_a, pads_b = a.clipped_side < m, b.clipped_side < n
        zeros = a.cold_cycles * (1 - spread.filled_a) * pads_a + b.cold_cycles * (1 - spread.filled_b) * pads_b
        at_the_edge = np.minimum(a.share, spread.rows * a.span - m) * pads_a
        at_the_edge = at_the_edge + np.minimum(b.share, spread.columns * b.span - n) * pads_b
        return _joined(
            np.where(spread.is_one_wave, self.crowded, self.x.busy) * (self.multiply + throttle * spread.load),
            requests,
            (lines + zeros * rates.absent_traffic) * np.sqrt(spread.load),
            at_the_edge * spread.is_one_wave * rates.absent_line,
            self.latency / np.minimum(self.blocks_each, spread.waves),
            self.least_step,
        )

    def _memory(self, extent: Extent, spread: _Spread) -> Any:
        """The cycles for which a full wave keeps device memory busy."""
        x, a, b, rates, (batch, m, n, k) = self.x, self.a, self.b, self.rates, extent
        read = (a.element_bytes + a.reread_bytes * (spread.columns > 1)) * (m * k)
        read = read + (b.element_bytes + b.reread_bytes * (spread.rows > 1)) * (n * k)
        written = (1 - 1 / spread.waves) * x.stored_bytes * (m * n * rates.early_store)
        return (read + written) * (batch * self.byte_cycles / spread.exact_waves)

    def _last_wave(self, spread: _Spread, main_loop: Any, memory: Any) -> Any:
        """Its cycles, given those of a full one. Few blocks, or blocks that lie unevenly, cannot keep memory busy."""
        rates, idle = self.rates, spread.waves - spread.exact_waves
        uneven = self.uneven * (1 - spread.load) * (spread.load > 0.5)
        slowness = np.where(spread.is_one_wave, rates.idle * (1 - spread.load) + uneven, rates.tail * idle)
        main_loop = main_loop * (1 - idle * self.last_wave * ~spread.is_one_wave + self.alone * (spread.waves % 2))
        return _joined(self.set_up + main_loop, memory * (1 - idle) * (1 + slowness) + self.late_start) * self.roomy

    def cycles(self, extent: Extent, alignments: Alignments, split_k: Any) -> Any:
        """Those of a whole call, less what is the same for every tiling."""
        x, rates, (batch, m, n, k) = self.x, self.rates, extent
        spread = self._spread(extent, split_k)
        main_loop = np.ceil(k / (self.cluster_k * split_k)) * self._step(extent, alignments, spread)
        skew = _misfit(alignments.output, rates.split_output_line, rates.split_output_sector)
        drain = self.drain * spread.filled_a * spread.filled_b * spread.load * (1 + skew - skew * x.is_split)
        memory = self._memory(extent, spread)
        full_waves = (spread.waves - 1) * _joined(main_loop + self.exposed_store, drain, memory)

        per_element = batch * k / self.memory_bytes
        repacking = self.a.moved_bytes * (m * per_element) + self.b.moved_bytes * (n * per_element)
        each_slice = x.stored_bytes * (batch * m * n / (rates.partial_bytes * self.multiprocessors)) + rates.each_slice
        others = repacking + x.is_split * split_k * each_slice
        return full_waves + self._last_wave(spread, main_loop, memory) + self.fixed + drain + others
