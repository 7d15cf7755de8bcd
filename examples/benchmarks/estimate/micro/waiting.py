"""Launches, barriers, and the latency of each memory."""

import numpy as np
from case import Case, Operand, launch

import cutlass_numba as cn
from micro.common import KIB, MIB, RESULTS, SMS, keep, words
from micro.memory import ACCESSES, sweep_case

cuda, arch = cn.cuda, cn.arch
CASES = {}


@cn.jit
def empty(out):
    pass


for blocks, threads in (1, 32), (SMS, 1024), (SMS * 512, 32), (SMS * 512, 256), (SMS * 512, 1024):
    CASES[f"launch {blocks} x {threads}"] = launch(empty, blocks, threads, RESULTS, rotates=False)
CASES["launch with shared memory"] = launch(empty, SMS * 64, 256, RESULTS, shared_bytes=200 * KIB, rotates=False)
CASES["launch of one store"] = launch(cn.jit(lambda out: keep(out, 1)), SMS * 512, 256, RESULTS, rotates=False)
CASES["launch of the smallest plan"] = Case(
    lambda a, b, d: cn.gemm(a, b, out=d, config=cn.GemmConfig(op_class="wgmma", threadblock=(64, 64, 64), split_k=1)),
    (Operand((64, 64), np.float16), Operand((64, 64), np.float16, order="F"), Operand((64, 64))),
)


@cn.jit
def chase(x, out, access, in_a_trip: cn.Constant, step, warp_bytes, mask, trips):
    """Each load's address waits for the last load, which gives 0."""
    cn.shared_memory().cast(np.int32)[cuda.threadIdx.x] = 0
    at = np.int32(cuda.threadIdx.x % 32 * 4 + cuda.grid(1) // 32 * warp_bytes)
    for _ in cn.rolled(trips):
        for _ in cn.unroll(in_a_trip):
            at = np.int32(at + step + access(x, at, 0)) & mask
    keep(out, at)


def chase_case(kind, span, trips, blocks, warps, rotates=False, shared_bytes=4 * KIB, in_a_trip=1):
    then = ACCESSES[4][kind], in_a_trip, *np.int32([128, span // (blocks * warps), span - 1, trips])
    arrays = words(span, 1), RESULTS
    return launch(chase, blocks, 32 * warps, *arrays, shared_bytes=shared_bytes, then=then, rotates=rotates)


for name, kind in ("shared memory", "shared load"), ("L1", "load"):
    CASES[f"latency of {name}"] = chase_case(kind, 128, 128, 1, 1, in_a_trip=16)
    CASES[f"latency of a branch and {name}"] = chase_case(kind, 128, 2048, 1, 1)
CASES["latency of L2"] = chase_case("load past L1", 128 * KIB, 2048, 128, 1)
for blocks, warps in (128, 1), (128, 8), (128, 32), (256, 32):
    trips = min(64 * MIB // (128 * blocks * warps), 4096)
    CASES[f"latency of device memory, {blocks} x {warps} warps"] = chase_case(
        "load", 64 * MIB, trips, blocks, warps, True
    )
for size in 4, 16:
    CASES[f"latency of device memory, {2 * size} lines at a time"] = sweep_case(
        "load", size, size, 32 * size, 64 * MIB // 128, 64 * MIB, 2048 // size, 16, True
    )
for warps, shared_kib in (4, 200), (4, 50), (4, 4), (8, 4), (16, 4), (32, 200), (32, 4):
    CASES[f"short blocks of {warps} warps and {shared_kib} KiB"] = chase_case(
        "load", 64 * MIB, 1, 64 * MIB // (128 * warps), warps, True, shared_kib * KIB
    )


@cn.jit
def local_words(x, out, trips):
    own, total = cuda.local.array(64, np.int32), np.int32(0)
    for i in cn.rolled(np.int32(64)):
        own[i] = x[cuda.threadIdx.x + i]
    for i in cn.rolled(trips):
        for j in cn.unroll(8):
            total ^= own[i % 8 * 8 + j]
    keep(out, total)


for blocks in 1, 2, 4, 8:
    CASES[f"local memory of {64 * blocks} KiB"] = launch(
        local_words, SMS * blocks, 256, words(4 * KIB), RESULTS, then=(np.int32(512),), rotates=False
    )


@cn.device_function
def meet(out, barrier):
    for _ in cn.rolled(256):
        for _ in cn.unroll(4):
            barrier()
    keep(out, 0)


for threads in 32, 256, 1024:
    then = (cn.inline_ptx("bar.sync 0;"),)
    CASES[f"barrier of {threads}"] = launch(cn.jit(meet), SMS, threads, RESULTS, then=then, rotates=False)
CASES["barrier of a cluster"] = launch(
    cn.jit(meet, cluster=2), 2, 256, RESULTS, then=(arch.cluster_sync,), rotates=False
)
CASES["fence"] = launch(cn.jit(meet), 1, 32, RESULTS, then=(cn.inline_ptx("fence.acq_rel.gpu;"),), rotates=False)
