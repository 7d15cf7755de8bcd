"""The cost model: how many cycles each way of tiling a GEMM should take, from its tiles, waves and bytes.

Only the order of the estimates matters, and the rates are those that choose best, so some stray from the hardware's.
`examples/benchmarks/fit_cost_model.py` fits them to timings of random problems on an H100.
"""

from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.device.problem import LINE_BYTES, Alignments, Extent
from cutlass_numba.epilogue.staged import SLAB_COLUMNS


class Rates(NamedTuple):
    """Bytes are for each cycle and multiprocessor, times are in cycles, and the rest are shares of something."""

    # One tile of K
    multiply: float = 0.73  # of its cycles, on an idle GPU
    throttle: float = 0.28  # of them again, when every multiprocessor's `wgmma` draws power
    shared_line: float = 0.59  # for each line of 128 bytes that is written to shared memory, or that `wgmma` reads
    request: float = 1.36  # for each line that a block asks for
    absent_line: float = 1.16  # more, if that lies outside the operand
    l2_bytes: float = 40.5  # from the L2 cache, which limits nothing until over half the multiprocessors ask
    hot_traffic: float = 0.62  # that is left of the smaller operand's, whose lines neighbours ask for at the same time
    hot_multicast: float = 0.16  # of that operand's, when four blocks share a load. Two gain nothing more
    latency: float = 909.0  # of a load, which the stages in flight divide
    sharer_latency: float = 104.0  # more, for each other block that must free a stage
    held_stages: float = 2.28  # that are being multiplied, and so are not in flight
    step: float = 99.8  # the least that it takes
    # Lines that start in the middle of the L2 cache's: the traffic that they add
    split_line: float = 0.24
    split_sector: float = 0.66
    split_request: float = 3.78  # how much more that weighs on the requests
    split_output_line: float = 0.62
    split_output_sector: float = 2.68
    # Device memory
    memory_bytes: float = 17.4
    reread: float = 0.3  # of an operand whose tiles several clusters ask for
    few_slices: float = 0.032  # more of its time, if slices of K leave half the multiprocessors idle
    early_store: float = 0.94  # of the result, whose stores compete with later tiles' loads
    # The epilogue
    store_bytes: float = 13.0  # into shared memory, for TMA
    transposed_store_bytes: float = 10.0
    narrow_slab: float = 0.17  # for each slab more that 64 columns take
    transposed_narrow_slab: float = 0.014
    drain_bytes: float = 107.0  # from there to the L2 cache
    transposed_drain_bytes: float = 66.4
    partial_drain_bytes: float = 18.9
    staged_element: float = 0.49  # for each element that leaves through `Epilogue`
    exposed: float = 0.48  # of it, where another warpgroup or block multiplies meanwhile
    # The launch
    last_wave: float = 0.19  # of its idle part, which the blocks that are left gain
    crowding: float = 0.21  # in one wave, if two blocks may land on one multiprocessor
    uneven: float = (
        0.14  # more of device memory's time, if blocks wait for the last kernel's to leave and land unevenly
    )
    uneven_start: float = 144.0
    multicast: float = 880.0  # to set up a cluster that shares loads
    cluster_sum: float = 3420.0  # to meet within a cluster
    cluster_element: float = 0.33  # for each element that is added up there
    second_launch: float = 1430.0
    partial_bytes: float = 20.7  # that it reads
    each_slice: float = 84.1  # that it adds
    # Loads by the threads that multiply, which are not fitted with the rest
    copied_byte: float = 0.008  # for each that they copy
    prologue_step: float = 200.0  # for each tile of K, where a warpgroup runs one
    prologue_element: float = 0.052  # for each element that a prologue changes
    transposed_element: float = 0.04  # for each byte that prmt turns
    register_step: float = 1200.0  # the least that one tile of K takes when a prologue's loads pass through registers


RATES = Rates()
_SECTOR_BYTES = 32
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
    is_split: Any  # it writes partial sums for a second launch
    stored_bytes: Any  # for each element of a tile
    is_transposed: Any  # the tile's rows are the result's columns
    leaves_in_bulk: Any  # by TMA


def usable_multiprocessors(multiprocessors: int, cluster_blocks: Any) -> Any:
    """A cluster must fit in one group of 16 or 18 multiprocessors, and large ones leave some over."""
    usable = np.where((cluster_blocks <= 2) | (multiprocessors < 16), multiprocessors, multiprocessors * 10 // 11)
    return np.maximum(1, usable // cluster_blocks) * cluster_blocks


def _joined(*limits: Any) -> Any:
    """A little over the greatest, for limits that partly hide each other."""
    return np.sqrt(np.sqrt(sum([np.square(x * x) for x in limits])))


def _misfit(alignment: Any, of_a_line: float, of_a_sector: float) -> Any:
    return (alignment < LINE_BYTES) * of_a_line + (alignment < _SECTOR_BYTES) * (of_a_sector - of_a_line)


class _Operand:
    """The side of each tiling that loads the problem's A, or its B."""

    def __init__(self, x: Figures, is_kernels_a: Any, rates: Rates) -> None:
        def own(if_a: Any, if_b: Any) -> Any:
            return np.where(is_kernels_a, if_a, if_b).astype(x.m.dtype)

        side, sharers, self.element_bytes = own(x.m, x.n), own(x.across, x.down), own(x.bytes_a, x.bytes_b)
        lines = side * self.element_bytes * x.k / LINE_BYTES
        self.span = side * own(x.down, x.across)  # of a cluster
        self.share = side / sharers  # that one block loads
        self.request_cycles = lines / sharers * rates.request
        l2_cycles = lines * LINE_BYTES / rates.l2_bytes
        self.cold_cycles = l2_cycles / sharers
        self.hot_cycles = np.where(sharers > 2, l2_cycles * rates.hot_multicast, l2_cycles * rates.hot_traffic)
        self.reread = rates.reread * self.element_bytes
        self.moved_bytes = 2 * own(x.repacked_bytes_a, x.repacked_bytes_b)  # by a repack

    def l2_cycles(self, share_of_lines: Any, traffic: Any) -> Any:
        """The larger its share of both operands' lines, the fewer blocks want each tile."""
        return self.cold_cycles * (share_of_lines * traffic) + self.hot_cycles * ((1 - share_of_lines) * traffic)


class Model:
    """The estimates for some tilings. What does not depend on a problem's sizes is worked out once."""

    def __init__(self, x: Figures, multiprocessors: int, rates: Rates = RATES) -> None:
        self.x, self.multiprocessors, self.rates = x, multiprocessors, rates
        self.a, self.b = _Operand(x, x.is_swapped == 0, rates), _Operand(x, x.is_swapped, rates)
        self.cluster_blocks, sharers = x.down * x.across * x.deep, x.down * x.across
        self.slots = usable_multiprocessors(multiprocessors, self.cluster_blocks)
        self.multiply, self.throttle = np.where(x.is_wgmma, rates.multiply, 1), x.is_wgmma * rates.throttle
        read_lines = x.is_wgmma * x.m * (x.n + 64) / 64  # each `wgmma` reads its 64 rows of A, and all of B
        self.shared = rates.shared_line * (read_lines + x.m + x.n) * x.k * np.maximum(x.bytes_a, x.bytes_b) / LINE_BYTES
        in_flight = np.maximum(x.stages - rates.held_stages, 1)
        ring = (rates.latency + rates.sharer_latency * (sharers - 1)) / in_flight
        self.latency, self.blocks_each = np.maximum(x.latency, ring), np.maximum(x.resident, 1 + x.is_roomy)
        self.store, self.drain = self._epilogue()
        self.is_hidden = (x.takes_turns > 0) | (self.blocks_each > 1)
        self.exposed_store = self.store * np.where(self.is_hidden, rates.exposed, 1)
        self.crowding = 1 + rates.crowding * x.is_roomy
        self.lands_unevenly = self.blocks_each == 1
        repacks = 1 * (x.repacked_bytes_a > 0) + (x.repacked_bytes_b > 0)
        self.fixed = self.store + rates.multicast * (sharers > 1) + rates.second_launch * (x.is_split + repacks)

    def _epilogue(self) -> tuple[Any, Any]:
        """The cycles for which one tile's holds its warps, and those that TMA then takes when all blocks store."""
        x, rates = self.x, self.rates
        tile_bytes = x.m * x.n * x.stored_bytes
        slabs = SLAB_COLUMNS / np.gcd(x.n.astype(int), SLAB_COLUMNS)
        upright = (1 + rates.narrow_slab * (slabs - 1)) / rates.store_bytes
        transposed = (1 + rates.transposed_narrow_slab * (slabs - 1)) / rates.transposed_store_bytes
        store = tile_bytes * np.where(x.is_transposed, transposed, upright)
        store = np.where(x.leaves_in_bulk, store, x.m * x.n * rates.staged_element)
        store = np.where(x.deep > 1, rates.cluster_sum + x.m * x.n * rates.cluster_element, store)
        drain_bytes = np.where(x.is_transposed, rates.transposed_drain_bytes, rates.drain_bytes)
        drain_bytes = np.where(x.is_split, rates.partial_drain_bytes, drain_bytes)
        return store, tile_bytes / drain_bytes * (x.deep == 1)

    def cycles(self, extent: Extent, alignments: Alignments, split_k: Any) -> Any:
        """Those of a whole call, less what is the same for every tiling."""
        x, a, b, rates, (batch, m, n, k) = self.x, self.a, self.b, self.rates, extent
        rows, columns = np.ceil(m / a.span), np.ceil(n / b.span)
        blocks = rows * columns * (batch * split_k * self.cluster_blocks)
        waves = np.ceil(blocks / self.slots)
        is_one_wave, load = waves == 1, np.minimum(blocks, self.slots) / self.multiprocessors
        is_crowded = load > 0.5
        filled_a, filled_b = m / (rows * a.span), n / (columns * b.span)

        skew_a, skew_b = [_misfit(own, rates.split_line, rates.split_sector) for own in alignments[:2]]
        absent = np.minimum(a.share, rows * a.span - m) + np.minimum(b.share, columns * b.span - n)
        requests = a.request_cycles * (1 + rates.split_request * skew_a)
        requests = requests + b.request_cycles * (1 + rates.split_request * skew_b)
        l2 = a.l2_cycles(m / (m + n), 1 + skew_a) * filled_a + b.l2_cycles(n / (m + n), 1 + skew_b) * filled_b
        step = _joined(
            np.where(is_one_wave, x.busy_alone, x.busy) * (self.multiply + self.throttle * load),
            self.shared,
            requests + absent * is_one_wave * rates.absent_line,
            l2 * np.sqrt(load) * is_crowded,
            self.latency / np.minimum(self.blocks_each, waves),
            rates.step,
        )

        main_loop = np.ceil(k / (x.k * x.deep * split_k)) * step
        output_skew = _misfit(alignments.output, rates.split_output_line, rates.split_output_sector)
        drain = self.drain * filled_a * filled_b * load * (1 + output_skew * (x.is_split == 0))
        later_waves = waves - 1 - (waves - blocks / self.slots) * self.throttle * (rates.last_wave / rates.throttle)
        later = later_waves * _joined(main_loop + self.exposed_store, drain)
        body = np.where(is_one_wave, main_loop * self.crowding, main_loop + later)

        per_byte = batch / (rates.memory_bytes * self.multiprocessors)
        read = m * (a.element_bytes + a.reread * (columns > 1)) + n * (b.element_bytes + b.reread * (rows > 1))
        memory = (read * k + (1 - 1 / waves) * x.stored_bytes * (m * n * rates.early_store)) * per_byte
        is_uneven = self.lands_unevenly & is_crowded & (load < _MOST_OF_THE_GPU)
        memory = memory * (1 + is_uneven * rates.uneven + x.is_split * ~is_crowded * rates.few_slices)
        repacking = (m * a.moved_bytes + n * b.moved_bytes) * (k * per_byte)
        each_slice = x.stored_bytes * (batch * m * n / (rates.partial_bytes * self.multiprocessors)) + rates.each_slice
        extra = self.fixed + drain + repacking + is_uneven * rates.uneven_start + x.is_split * split_k * each_slice
        return _joined(body, memory) + extra
