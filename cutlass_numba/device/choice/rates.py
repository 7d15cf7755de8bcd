"""The cost model's numbers. They are those that choose best, so some stray from the hardware's.

`examples/benchmarks/fit_cost_model.py` fits them to timings of random problems on an H100 and an H200.
"""

from typing import NamedTuple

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
    shared_power: float = 0.85  # for each line that shared memory moves in a cycle, between these two:
    cool_lines: float = 1.1  # about as in a tile of 128 x 192
    most_lines: float = 1.3  # and in one of 128 x 128, the smallest that was timed
    heating: float = 3e10  # the multiply-adds of a problem that loses half of those
    # Kernels whose threads load or store for themselves
    copied_byte: float = 0.008  # for each that they load
    staged_element: float = 0.1  # more, for each element that leaves through `Epilogue` in whole runs
    prologue_step: float = 200.0  # for each tile of K, where a warpgroup runs one
    prologue_element: float = 0.052  # for each element that a prologue changes
    transposed_element: float = 0.04  # for each byte that prmt turns
    register_step: float = 1200.0  # the least that one tile of K takes when a prologue's loads pass through registers


RATES = Rates()
MEMORY_SPEEDS = {GPUS["H200"].device_name: 1.4}  # over an H100's, for each multiprocessor
