"""What the estimate knows of each GPU. `examples/benchmarks/estimate/fit.py` fits the figures to microbenchmarks."""

from dataclasses import dataclass

from cutlass_numba.errors import ConfigError
from cutlass_numba.gpus import Gpu, gpu_named


@dataclass(frozen=True)
class Figures:
    """Times are in cycles, unless their names say otherwise. A rate is for each cycle, and for each multiprocessor."""

    # From the maker's documents.
    hertz: float
    l1_bytes: int  #: with shared memory, which is taken out of it

    # A launch.
    launch_seconds: float
    overlapped_launch_seconds: float
    block_interval: float  #: the least time between the starts of two blocks on a multiprocessor
    warp_interval: float  #: the same, for each warp of a block
    block_latency: float  #: from the end of a block to the first instruction of the one that takes its place

    # The cycles for which a warp's instruction holds a pipe of its quarter of the multiprocessor, and then latencies.
    issue: float
    logic: float
    integer_multiply: float
    double: float
    special: float
    shuffle: float  #: this one holds the banks of shared memory
    arithmetic_latency: float
    double_latency: float
    special_latency: float
    shuffle_latency: float
    branch_latency: float
    slow_path_latency: float  #: of the test and the branch in an exact division or square root

    # Tensor cores. A rate is in multiply-adds of 16-bit numbers; narrower ones go faster in proportion.
    mma_rate: float
    mma_double_rate: float
    mma_latency: float
    wgmma_rate: float
    wgmma_latency: float
    throttle: float  #: how much longer a cycle takes when every tensor core is busy, and the GPU is short of power

    # Memory. The rates of bytes are the whole GPU's, for each second.
    wavefront: float
    swap_loop: float  #: for each pass of an atomic on shared memory that the hardware lacks
    shared_latency: float
    l1_line: float
    l1_latency: float
    port_read_sector: float  #: a multiprocessor's own way to L2
    port_copy_sector: float
    port_write_sector: float
    l2_read_rate: float
    l2_write_rate: float
    l2_atomic_rate: float
    l2_read_line_bytes: float  #: a request for less of a line costs as much as one for this many bytes
    l2_write_line_bytes: float
    l2_latency: float
    most_merged: float  #: the share of reads that can be answered together with those of other multiprocessors
    atomic_turn: float  #: at a slice of L2
    float_turn: float  #: from one update of a float to the next
    memory_rate: float
    turnaround: float  #: how much longer it takes when reads and writes alternate
    memory_line_bytes: float  #: moving less of a line costs as much as moving this many
    patched_line_bytes: float  #: writing parts of a line's sectors costs as much as moving this many
    memory_latency: float
    loaded_latency: float  #: what is added to that when device memory is fully busy
    straggle: float  #: what the slowest of several lines adds, for each doubling of their number

    # Waiting.
    barrier: float
    barrier_per_warp: float
    cluster_barrier: float
    fence: float


FIGURES = {
    "H100": Figures(
        hertz=1.98e9,
        l1_bytes=256 << 10,
        launch_seconds=1.06e-6,
        overlapped_launch_seconds=8.28e-7,
        block_interval=156,
        warp_interval=5.48,
        block_latency=290,
        issue=1.05,
        logic=2,
        integer_multiply=2.03,
        double=2.06,
        special=8,
        shuffle=1.01,
        arithmetic_latency=4,
        double_latency=8,
        special_latency=16.7,
        shuffle_latency=24,
        branch_latency=10.7,
        slow_path_latency=13.1,
        mma_rate=1100,
        mma_double_rate=130,
        mma_latency=27.4,
        wgmma_rate=1840,
        wgmma_latency=57.4,
        throttle=0.0359,
        wavefront=1.03,
        swap_loop=4.26,
        shared_latency=21.4,
        l1_line=0.275,
        l1_latency=32,
        port_read_sector=0.476,
        port_copy_sector=0.298,
        port_write_sector=1.08,
        l2_read_rate=7.86e12,
        l2_write_rate=3.89e12,
        l2_atomic_rate=2.88e12,
        l2_read_line_bytes=51,
        l2_write_line_bytes=61.7,
        l2_latency=301,
        most_merged=0.569,
        atomic_turn=1.33,
        float_turn=3.5,
        memory_rate=3.04e12,
        turnaround=0.0558,
        memory_line_bytes=89.2,
        patched_line_bytes=198,
        memory_latency=716,
        loaded_latency=1040,
        straggle=24.7,
        barrier=9.27,
        barrier_per_warp=1.74,
        cluster_barrier=836,
        fence=672,
    )
}


def gpu_with_figures(name: str) -> Gpu:
    gpu = gpu_named(name)
    if gpu.name not in FIGURES:
        raise ConfigError(
            f"gpu={gpu.name!r} has no figures to estimate a time from; use {' or '.join(map(repr, FIGURES))}"
        )
    return gpu
