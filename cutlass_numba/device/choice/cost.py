"""The cost model: how many cycles each way of tiling a GEMM should take, from its tiles, waves and bytes.

Only the order of the estimates matters, and the rates are those that choose best, so some stray from the hardware's.
`examples/benchmarks/fit_cost_model.py` fits them to timings of random problems on an H100.
"""

from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.wgmma import WGMMA_M
from cutlass_numba.device.problem import LINE_BYTES, SECTOR_BYTES, Alignments, Extent
from cutlass_numba.epilogue.staged import SLAB_COLUMNS


class Rates(NamedTuple):
    """Bytes are for each cycle and multiprocessor, times are in cycles, and the rest are shares of something."""

    # One tile of K
    multiply: float = 0.87  # of its cycles, on an idle GPU
    throttle: float = 0.16  # of them again, when every multiprocessor's `wgmma` draws power
    shared_line: float = 0.55  # for each line of 128 bytes that is written to shared memory, or that `wgmma` reads
    request: float = 0.23  # for each line that a block asks for
    absent_line: float = 2.01  # for each that lies outside the operand, and that TMA fills with zeros
    absent_traffic: float = 4.03  # of such a line on its way, beside a real one
    l2_bytes: float = 44.9  # from the L2 cache, which limits nothing until over half the multiprocessors ask
    hot_traffic: float = 0.68  # that is left of the smaller operand's, whose lines neighbours ask for at the same time
    hot_multicast: float = 0.18  # of that operand's, when four blocks share a load. Two gain nothing more
    latency: float = 1570.0  # of a load, which the stages in flight divide
    sharer_latency: float = 75.3  # more, for each other block that must free a stage
    held_stages: float = 1.22  # that are being multiplied, and so are not in flight
    step: float = 152.0  # the least that it takes
    # Lines that start in the middle of the L2 cache's: the traffic that they add
    split_line: float = 0.21
    split_sector: float = 0.85
    split_request: float = 20.2  # how much more that weighs on the requests
    split_output_line: float = 0.28
    split_output_sector: float = 2.31
    # Device memory
    memory_bytes: float = 13.7
    reread: float = 0.16  # of an operand whose tiles several clusters ask for
    few_slices: float = 0.054  # more of its time, if slices of K leave half the multiprocessors idle
    early_store: float = 0.82  # of the result, whose stores compete with later tiles' loads
    late_start: float = 265.0  # if a block has no room beside one of the last kernel's, and must wait for it to leave
    uneven: float = 0.094  # more of its time, if such blocks fill just over half the GPU, as they land unevenly
    # The epilogue
    store_bytes: float = 17.6  # into shared memory, for TMA
    transposed_store_bytes: float = 12.3
    narrow_slab: float = 0.2  # for each slab more that 64 columns take
    transposed_narrow_slab: float = 0.021
    drain_bytes: float = 47.1  # from there to the L2 cache
    transposed_drain_bytes: float = 40.3
    partial_drain_bytes: float = 18.9
    unaligned_element: float = 0.81  # for each element that leaves through `Epilogue` on its own
    staged_narrow_slab: float = 0.05
    exposed: float = 0.43  # of it, where another warpgroup or block multiplies meanwhile
    # The launch
    last_wave: float = 0.19  # of its idle part, which the blocks that are left gain
    crowding: float = 1.29  # times the multiplying again, in one wave, if blocks may pile up on one multiprocessor
    multicast: float = 678.0  # to set up a cluster that shares loads
    cluster_sum: float = 2440.0  # to meet within a cluster
    cluster_element: float = 0.42  # for each element that is added up there
    second_launch: float = 688.0
    partial_bytes: float = 20.7  # that it reads
    each_slice: float = 81.5  # that it adds
    # Kernels whose threads load or store for themselves, which are not fitted with the rest
    copied_byte: float = 0.008  # for each that they load
    staged_element: float = 0.25  # for each element that leaves through `Epilogue` in whole runs
    prologue_step: float = 200.0  # for each tile of K, where a warpgroup runs one
    prologue_element: float = 0.052  # for each element that a prologue changes
    transposed_element: float = 0.04  # for each byte that prmt turns
    register_step: float = 1200.0  # the least that one tile of K takes when a prologue's loads pass through registers


RATES = Rates()
_WORST_ZEROS = 8  # `absent_traffic` at its worst, when every block loads zeros at once. That is too rare to fit
_MOST_OF_THE_GPU = 0.7


class Pace(NamedTuple):
    """What a family says of one tile of K on one multiprocessor."""

    busy: float  # cycles of multiplying, and of whatever else the threads do to it
    busy_alone: float  # the same, with no other block to fill the gaps
    latency: float  # the least that it takes, if that is more than `Rates.step`
    resident: int = 1  # how many blocks are counted on to share the multiprocessor, and to hide each other's latency
    is_wgmma: bool = False  # `busy` is nothing but its full rate, which power and shared memory may not allow


class Figures(NamedTuple):
    """What the model knows of a tiling before it sees a problem's sizes: numbers, or arrays with one for each."""

    is_swapped: Any  # the rest are in the kernel's order of A and B
    m: Any  # a block's tile
    n: Any
    k: Any
    down: Any  # a cluster's blocks
    across: Any
    deep: Any
    busy: Any  # the five of `Pace`
    busy_alone: Any
    latency: Any
    resident: Any
    is_wgmma: Any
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
    first, *others = [np.square(x * x) for x in limits]
    return np.sqrt(np.sqrt(sum(others, first)))


def _misfit(alignment: Any, of_a_line: float, of_a_sector: float) -> Any:
    return (alignment < LINE_BYTES) * of_a_line + (alignment < SECTOR_BYTES) * (of_a_sector - of_a_line)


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
        self.element_bytes, self.reread_bytes = element_bytes, element_bytes * rates.reread
        self.moved_bytes = 2 * own(x.repacked_bytes_a, x.repacked_bytes_b)  # by a repack

    def l2_cycles(self, share_of_lines: Any, traffic: Any) -> Any:
        """The larger its share of both operands' lines, the fewer blocks want each tile."""
        return self.cold_cycles * (share_of_lines * traffic) + self.hot_cycles * ((1 - share_of_lines) * traffic)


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
    is_crowded: Any  # that is over half, so the next kernel's blocks cannot all be waiting on the others


class Model:
    """The estimates for some tilings. What does not depend on a problem's sizes is worked out once."""

    def __init__(self, x: Figures, multiprocessors: int, rates: Rates = RATES, is_stacked: bool = False) -> None:
        self.x, self.multiprocessors, self.rates, self.is_stacked = x, multiprocessors, rates, is_stacked
        self.a, self.b = _Operand(x, x.is_swapped == 0, rates), _Operand(x, x.is_swapped, rates)
        sharers = x.down * x.across
        self.cluster_blocks, self.cluster_k = sharers * x.deep, x.k * x.deep
        self.slots = usable_multiprocessors(multiprocessors, self.cluster_blocks)
        self.blocks_each = np.maximum(x.resident, 1 + x.is_roomy)
        is_alone = self.blocks_each == 1
        self.uneven, self.late_start = is_alone * rates.uneven, is_alone * rates.late_start

        self.busy_alone = x.busy_alone * (1 + rates.crowding * x.is_roomy)
        self.multiply, self.throttle = 1 + x.is_wgmma * (rates.multiply - 1), x.is_wgmma * rates.throttle
        read_lines = x.is_wgmma * x.m * (x.n + WGMMA_M) / WGMMA_M  # each instruction reads its rows of A, and all of B
        line_bytes = x.k * np.maximum(x.bytes_a, x.bytes_b)
        shared = rates.shared_line * (read_lines + x.m + x.n) * line_bytes / LINE_BYTES
        self.least_step = _joined(shared, rates.step)
        in_flight = np.maximum(x.stages - rates.held_stages, 1)
        self.latency = np.maximum(x.latency, (rates.latency + rates.sharer_latency * (sharers - 1)) / in_flight)

        store, self.drain = self._epilogue()
        self.exposed_store = np.where(x.takes_turns < is_alone, store, store * rates.exposed)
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
        store = np.where(x.leaves_in_bulk, store, staged)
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
        return _Spread(rows, columns, *filled, exact_waves, np.ceil(exact_waves), exact_waves <= 1, load, load > 0.5)

    def _step(self, extent: Extent, alignments: Alignments, spread: _Spread) -> Any:
        """The cycles of one tile of K."""
        a, b, rates, (_, m, n, _) = self.a, self.b, self.rates, extent
        skew_a, skew_b = [_misfit(own, rates.split_line, rates.split_sector) for own in alignments[:2]]
        requests = a.request_cycles * (1 + rates.split_request * skew_a)
        requests = requests + b.request_cycles * (1 + rates.split_request * skew_b)
        lines = a.l2_cycles(m / (m + n), 1 + skew_a) * spread.filled_a
        lines = lines + b.l2_cycles(n / (m + n), 1 + skew_b) * spread.filled_b
        pads_a, pads_b = a.clipped_side < m, b.clipped_side < n
        zeros = a.cold_cycles * (1 - spread.filled_a) * pads_a + b.cold_cycles * (1 - spread.filled_b) * pads_b
        at_the_edge = np.minimum(a.share, spread.rows * a.span - m) * pads_a
        at_the_edge = at_the_edge + np.minimum(b.share, spread.columns * b.span - n) * pads_b
        return _joined(
            np.where(spread.is_one_wave, self.busy_alone, self.x.busy) * (self.multiply + self.throttle * spread.load),
            requests,
            (lines * spread.is_crowded + zeros * rates.absent_traffic) * np.sqrt(spread.load),
            zeros * spread.load * _WORST_ZEROS,
            at_the_edge * spread.is_one_wave * rates.absent_line,
            self.latency / np.minimum(self.blocks_each, spread.waves),
            self.least_step,
        )

    def _memory(self, extent: Extent, spread: _Spread) -> Any:
        """The cycles for which device memory is busy."""
        x, a, b, rates, (batch, m, n, k) = self.x, self.a, self.b, self.rates, extent
        per_byte = batch / (rates.memory_bytes * self.multiprocessors)
        read = (a.element_bytes + a.reread_bytes * (spread.columns > 1)) * (m * k * per_byte)
        read = read + (b.element_bytes + b.reread_bytes * (spread.rows > 1)) * (n * k * per_byte)
        written = (1 - 1 / spread.waves) * x.stored_bytes * (m * n * per_byte * rates.early_store)
        slowness = np.where(
            spread.is_crowded,
            self.uneven * (spread.load < _MOST_OF_THE_GPU),
            x.is_split * rates.few_slices,
        )
        return (read + written) * (1 + slowness) + self.late_start

    def cycles(self, extent: Extent, alignments: Alignments, split_k: Any) -> Any:
        """Those of a whole call, less what is the same for every tiling."""
        x, rates, (batch, m, n, k) = self.x, self.rates, extent
        spread = self._spread(extent, split_k)
        main_loop = np.ceil(k / (self.cluster_k * split_k)) * self._step(extent, alignments, spread)
        skew = _misfit(alignments.output, rates.split_output_line, rates.split_output_sector)
        drain = self.drain * spread.filled_a * spread.filled_b * spread.load * (1 + skew - skew * x.is_split)
        later_waves = (spread.waves - 1 - (spread.waves - spread.exact_waves) * self.last_wave) * ~spread.is_one_wave
        body = self.set_up + main_loop + later_waves * _joined(main_loop + self.exposed_store, drain)

        per_element = batch * k / (rates.memory_bytes * self.multiprocessors)
        repacking = self.a.moved_bytes * (m * per_element) + self.b.moved_bytes * (n * per_element)
        each_slice = x.stored_bytes * (batch * m * n / (rates.partial_bytes * self.multiprocessors)) + rates.each_slice
        others = repacking + x.is_split * split_k * each_slice
        return _joined(body, self._memory(extent, spread)) + self.fixed + drain + others
