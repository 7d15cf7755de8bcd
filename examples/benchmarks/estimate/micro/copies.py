"""Asynchronous copies, by `cp.async` and by TMA."""

import numpy as np
from case import Case, Operand

import cutlass_numba as cn
from micro.common import KIB, RESULTS, SMS

cuda, arch = cn.cuda, cn.arch
CASES = {}


@cn.device_function
def first_tile(trips, tiles, together, streams):
    """Blocks read the same tiles if they are among `together` neighbours, or a multiple of `streams` apart."""
    return np.int32(cuda.blockIdx.x // together % streams * trips % tiles)


@cn.device_function
def next_tile(tile, tiles):
    return np.int32(0 if tile + 1 == tiles else tile + 1)


@cn.jit
def async_copies(x, out, unfinished: cn.Constant, trips, tiles, together, streams):
    """Tiles of 16 KiB go round a ring of four stages."""
    tile = first_tile(trips, tiles, together, streams)
    for trip in cn.rolled(trips):
        source = cn.pointer_to(x).offset_bytes(tile * 16 * KIB)
        tile = next_tile(tile, tiles)
        for i in cn.unroll(4):
            at = 4 * KIB * i + 16 * cuda.threadIdx.x
            arch.cp_async(cn.shared_memory().offset_bytes(trip % 4 * 16 * KIB + at), source.offset_bytes(at), 16, 16)
        arch.cp_async_commit()
        arch.cp_async_wait(unfinished)
    arch.cp_async_wait(0)


@cn.jit
def tma_loads(x, out, unfinished: cn.Constant, trips, tiles, together, streams):
    tile = first_tile(trips, tiles, together, streams)
    ring, stages = cn.shared_memory(), unfinished + 1
    full = ring.offset_bytes(stages * 16 * KIB).cast(np.uint64)
    for stage in cn.unroll(stages):
        arch.mbarrier_init(full + stage, 1)
    arch.fence_async_proxy()
    for trip in cn.rolled(trips + stages):
        stage, row = trip % stages, tile * 128
        tile = next_tile(tile, tiles)
        if trip >= stages:
            arch.mbarrier_wait(full + stage, trip // stages % 2 ^ 1)
        if trip < trips:
            arch.mbarrier_expect_bytes(full + stage, 16 * KIB)
            arch.tma_load(ring.offset_bytes(stage * 16 * KIB), x, (0, row), full + stage)


@cn.jit
def tma_stores(x, out, unfinished: cn.Constant, trips, tiles, together, streams):
    tile = first_tile(trips, tiles, together, streams)
    for _ in cn.rolled(trips):
        arch.tma_store(x, (0, tile * 128), cn.shared_memory())
        tile = next_tile(tile, tiles)
        arch.tma_store_commit()
        arch.tma_store_wait_read(unfinished)
    arch.tma_store_wait(0)


def copy_case(kernel, unfinished, tiles, blocks, together=1, streams=SMS * 3):
    def run(x, out):
        threads, x = (256, x) if kernel is async_copies else (1, cn.tensor_map(x, (128, 64), swizzle_bytes=128))
        kernel[blocks, threads, 0, 65 * KIB](x, out, unfinished, *np.int32([128, tiles, together, streams]))

    return Case(run, (Operand((128 * tiles, 64), np.float16), RESULTS), rotates=tiles > KIB)


for name, kernel in ("cp.async", async_copies), ("TMA load", tma_loads), ("TMA store", tma_stores):
    for unfinished in 0, 3:
        CASES[f"{name}, {unfinished + 1} deep, L2"] = copy_case(kernel, unfinished, 499, SMS)
        CASES[f"{name}, {unfinished + 1} deep, L2, one block"] = copy_case(kernel, unfinished, 8, 1)
        CASES[f"{name}, {unfinished + 1} deep, device memory"] = copy_case(kernel, unfinished, 128 * SMS, SMS)
        CASES[f"{name}, {unfinished + 1} deep, device memory, 16 blocks"] = copy_case(kernel, unfinished, 128 * 16, 16)
for name, kernel in ("cp.async", async_copies), ("TMA load", tma_loads):
    CASES[f"{name}, 12 deep, L2"] = copy_case(kernel, 3, 499, SMS * 3)
    for together in 2, 4, 16:
        CASES[f"{name}, 4 deep, L2, {together} neighbours alike"] = copy_case(kernel, 3, 499, SMS, together)
    for streams in 1, 3, 8, 11, 32:
        CASES[f"{name}, 4 deep, L2, {streams} streams"] = copy_case(kernel, 3, 499, SMS, 1, streams)
    CASES[f"{name}, 4 deep, device memory, 11 streams"] = copy_case(kernel, 3, 128 * 11, SMS, 1, 11)
    CASES[f"{name}, 12 deep, L2, 11 streams"] = copy_case(kernel, 3, 499, SMS * 3, 1, 11)
