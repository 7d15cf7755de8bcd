"""The cost model: how many cycles each way of tiling a GEMM should take, from its tiles, waves and bytes.

Only the order of the estimates matters.
"""

from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.wgmma import WGMMA_M
from cutlass_numba.device.choice.rates import RATES, Rates
from cutlass_numba.device.problem import LINE_BYTES, SECTOR_BYTES, Alignments, Extent
from cutlass_numba.epilogue.staged import SLAB_COLUMNS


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
        self.alone = x.busy_alone / x.busy - 1  # blocks run in pairs, so an odd last wave takes this much more
        self.multiply, self.throttle = 1 + x.is_wgmma * (rates.multiply - 1), x.is_wgmma * rates.throttle
        read_lines = x.is_wgmma * x.m * (x.n + WGMMA_M) / WGMMA_M  # each instruction reads its rows of A, and all of B
        line_bytes = x.k * np.maximum(x.bytes_a, x.bytes_b)
        shared_lines = (read_lines + x.m + x.n) * line_bytes / LINE_BYTES
        self.least_step = _joined(shared_lines * rates.shared_line, rates.step)
        hot_lines = x.is_wgmma * (np.clip(shared_lines / x.busy, rates.cool_lines, rates.most_lines) - rates.cool_lines)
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
