"""Fits the estimate's constants to the microbenchmarks' times, and prints them for `emulator/timing/figures.py`.

python examples/benchmarks/estimate/fit.py [constant ...]

It needs no GPU. Each constant in turn is moved until the few microbenchmarks that stress it agree best.
"""

import dataclasses
import functools
import math
import re
import sys

import micro
from suite import GPU, measured_seconds

from cutlass_numba.emulator.timing.entry import samples_of
from cutlass_numba.emulator.timing.figures import FIGURES
from cutlass_numba.emulator.timing.launches import estimated

#: A pattern for the names of each constant's microbenchmarks. A constant comes after those on which it builds.
STRESSED_BY = {
    "launch_seconds": r"^launch (1|132) x",
    "block_interval": r"^launch (67584 x (32|256)|of one store)",
    "warp_interval": r"^launch 67584 x 1024",
    "block_latency": r"^launch with shared",
    "issue": r"^rate of fma.f32($| on| beside)",
    "logic": r"^rate of (prmt|cvt)",
    "integer_multiply": r"^rate of mad",
    "double": r"^rate of fma.f64",
    "special": r"^rate of ex2",
    "shuffle": r"^rate of shfl",
    "arithmetic_latency": r"^latency of fma.f32",
    "double_latency": r"^latency of fma.f64",
    "special_latency": r"^latency of ex2",
    "slow_path_latency": r"^latency of (sqrt|div).f",
    "wavefront": r"multiprocessor: shared (load|store|ldmatrix|atomic)",
    "swap_loop": r"shared float atomic",
    "l1_line": r"multiprocessor: load of .* (132|160|144) apart",
    "shared_latency": r"^latency of shared",
    "l1_latency": r"^latency of L1",
    "branch_latency": r"^latency of a branch",
    "shuffle_latency": r"^latency of shfl",
    "l2_latency": r"^latency of L2",
    "memory_latency": r"^latency of device memory, 128 x [18] ",
    "memory_rate": r"^device memory: (load|store) of (16 bytes|4 bytes, (4|warps) |(16|64) MiB)",
    "turnaround": r"^device memory: update",
    "memory_line_bytes": r"^device memory: load of 4 bytes, (128|scattered)|^at random: load in (67|268),",
    "patched_line_bytes": r"^device memory: store of 4 bytes, (64|128|scattered)|^at random: (store|atomic) in 268",
    "port_read_sector": r"eight multiprocessors: load past L1 of 4",
    "port_copy_sector": r"^(cp.async|TMA load), 4 deep, L2, one",
    "port_write_sector": r"eight multiprocessors: store|^TMA store, 4 deep, L2, one",
    "l2_read_rate": r"^L2: load past L1 of .* (4|16|32) apart|^(cp.async|TMA load), (4|12) deep, L2$",
    "most_merged": r"L2, (1|3) streams|L2, (4|16) neighbours",
    "l2_read_line_bytes": r"^L2: load past L1 of .* 128 apart|^at random: load in (1|16),",
    "l2_write_rate": r"^L2: store of .* (4|16|32) apart|^TMA store, 4 deep, L2$",
    "l2_write_line_bytes": r"^L2: store of .*(128 apart|column)|^at random: store in 1,",
    "l2_atomic_rate": r"^L2: atomic of|^at random: atomic in 1,048",
    "atomic_turn": r"^L2: atomics on .* line|^at random: (integer )?atomic in (64|256|1,024|4,096) ",
    "float_turn": r"^L2: atomics on one word",
    "straggle": r"lines at a time|^cp.async, . deep, device memory, 16|^short blocks .* 200|load of [14] MiB",
    "loaded_latency": r"^latency of device memory, .* 32 warps|^short blocks|1 deep, device memory$",
    "barrier": r"^barrier of 32",
    "barrier_per_warp": r"^barrier of (256|1024)",
    "cluster_barrier": r"^barrier of a cluster",
    "fence": r"^fence",
    "wgmma_rate": r"^rate of wgmma on one",
    "throttle": r"^rate of wgmma (f16|tf32|s8|e4m3|with n=128)",
    "wgmma_latency": r"^latency of wgmma",
    "mma_rate": r"^rate of mma (f16|tf32|s8)",
    "mma_double_rate": r"^rate of .*mma f64",
    "mma_latency": r"^latency of mma",
    "overlapped_launch_seconds": r"^launch of the smallest plan",
}
STEPS = 1.5, 1.15, 1.05, 1.015
MEASURED = {name: seconds for name, seconds in measured_seconds().items() if name in micro.CASES}


@functools.cache
def sample(name):
    """The last launch. One before it fills the cache, if the case was timed so."""
    case = micro.CASES[name]
    arrays = [operand.on_host() for operand in case.operands]
    return samples_of(lambda: [case.run(*arrays) for _ in range(1 if case.rotates else 2)], GPU)[-1]


def ratio(name, figures):
    return estimated(sample(name), figures).seconds / MEASURED[name]


def fitted(figures, constant):
    names = [name for name in MEASURED if re.search(STRESSED_BY[constant], name)]

    @functools.cache
    def error(value):
        return sum(math.log(ratio(name, dataclasses.replace(figures, **{constant: value}))) ** 2 for name in names)

    best = getattr(figures, constant)
    for factor in (x for step in STEPS for x in (step, 1 / step)):
        while error(value := float(f"{best * factor:.3g}")) < error(best) - 1e-5:
            best = value
    print(f"{constant}={best:.3g},", flush=True)
    return dataclasses.replace(figures, **{constant: best})


if __name__ == "__main__":
    figures = functools.reduce(fitted, sys.argv[1:] or STRESSED_BY, FIGURES[GPU])
    for name in MEASURED:
        print(f"{ratio(name, figures):6.2f} of {MEASURED[name] * 1e6:8.1f} µs  {name}")
