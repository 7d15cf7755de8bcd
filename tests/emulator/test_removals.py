"""Without any one of its barriers, waits or fences, a kernel of the library is reported, or did not need that one."""

from typing import NamedTuple

import numpy as np
import pytest
from support.arrays import small_integers
from support.lessons import LESSONS, run_without_estimates
from support.loops import config
from support.mutants import removals

import cutlass_numba as cn

WITH_BARRIERS = [path for path in LESSONS if "syncthreads()" in path.read_text("utf-8")]

# What may go unreported, as (the start of an opcode, a file).
# The manual asks for no proxy fence between an mbarrier's init and a copy, and CUTLASS and Triton have none.
INIT_PROXY_FENCE = "fence.proxy.async", "pipeline.py"
# This fence is for a relaxed cluster barrier. Blocks that share no loads have the block's barrier instead.
INIT_FENCE = "fence.mbarrier_init", "pipeline.py"
# Blocks that do share loads have both, and after a fenced init either would do for the block's own threads.
BLOCK_BARRIER = "bar.sync", "warp_specialized.py"
# wmma.store is one instruction of the whole warp, so the warp's own loads keep their places before and after it.
AROUND_WMMA = "bar.warp.sync", "mma_wmma.py"
# The main loop ends with a barrier, and an epilogue that adds up slices starts with one. Either would do.
BACK_TO_BACK = ("bar.sync", "mma.py"), ("bar.sync", "staged.py")
# Consumers come after the producer's wait for the kernel before. Their own is for what they load ahead of a tile.
CONSUMERS_WAIT = "griddepcontrol.wait", "gemm_warp_specialized.py"
# Of the two waits for a turn, the one at the end only leaves the barrier with no arrival pending.
LAST_TURN = "bar.sync", "block.py"
# These run only where an operand has fewer lines than a tile.
CLEARING = ("fence.proxy.async", "mma_warp_specialized.py"), ("bar.sync", "mma_warp_specialized.py")
THIN = INIT_PROXY_FENCE, INIT_FENCE, CONSUMERS_WAIT, LAST_TURN
ALONE = *THIN, *CLEARING


class Case(NamedTuple):
    """A product that goes round its ring of stages and reuses its epilogue's buffers, and its main loop's name."""

    loop: str
    config: cn.GemmConfig
    shape: tuple
    unneeded: tuple = ()
    dtypes: tuple = (np.float16, np.float16)
    orders: str = "CC"
    has_c: bool = False
    math: str | None = None


def tensor_cores(stages, **fields):
    return config("tensorop", (64, 64, 32), warp=(32, 64, 32), stages=stages, **fields)


SMALL, SEVERAL_TILES, FP8 = (64, 64, 160), (640, 128, 512), cn.float8_e4m3fn
CASES = {
    "one stage": Case("MmaSingleStage", tensor_cores(1), SMALL),
    "two stages": Case("MmaPipelined", tensor_cores(2), (64, 64, 192)),
    "three stages": Case("MmaMultistage", tensor_cores(3), SMALL),
    "serial split-K": Case("MmaMultistage", tensor_cores(3, split_k=2, split_k_mode="serial"), (64, 64, 320)),
    "stream-K": Case("MmaMultistage", tensor_cores(3, split_k=None, split_k_mode="stream_k"), (320, 192, 320)),
    "sliced-K": Case(
        "MmaMultistage", config("tensorop", (64, 64, 64), warp=(32, 64, 32), stages=3), (64, 64, 320), BACK_TO_BACK
    ),
    "simt": Case("MmaMultistage", config("simt", (64, 64, 8), warp=(32, 64, 8)), (64, 64, 40), (), (np.float32,) * 2),
    "wmma": Case("MmaMultistage", config("wmma", (64, 64, 32), warp=(32, 64, 32)), SMALL, (AROUND_WMMA,) * 2),
    "wgmma through registers": Case(
        "MmaWarpgroupPipelined", config("wgmma", (128, 128, 64), stages=2), (128, 128, 320), (), (np.int8,) * 2, "FC"
    ),
    "wgmma": Case("MmaWarpSpecialized", config("wgmma", (128, 128, 64), stages=2), SEVERAL_TILES, ALONE),
    "wgmma in clusters": Case(
        "MmaWarpSpecialized",
        config("wgmma", (64, 128, 64), stages=3, cluster=(2, 1, 1)),
        (768, 128, 256),
        (INIT_PROXY_FENCE, BLOCK_BARRIER, LAST_TURN, *CLEARING),
        has_c=True,
    ),
    "wgmma on a few rows": Case("MmaWarpSpecialized", config("wgmma", (64, 32, 64), stages=2), (5, 640, 256), THIN),
    "wgmma with two warpgroups on a tile": Case(
        "MmaWarpSpecialized", config("wgmma", (128, 128, 64), warp=(64, 128, 64), stages=2), SEVERAL_TILES, ALONE
    ),
    "wgmma with K across a cluster": Case(
        "MmaWarpSpecialized", config("wgmma", (128, 64, 64), stages=3, cluster=(1, 1, 2)), (128, 64, 1024), ALONE
    ),
    "wgmma with promotion": Case(
        "MmaWarpSpecialized", config("wgmma", (64, 128, 128), stages=2), SEVERAL_TILES, ALONE, (FP8, FP8), "CF"
    ),
    "wgmma with A gathered": Case(
        "MmaWarpSpecialized",
        config("wgmma", (64, 128, 32), stages=2),
        SEVERAL_TILES,
        ALONE,
        (np.float32,) * 2,
        "FF",
        math="tf32",
    ),
    "wgmma with mixed inputs": Case(
        "MmaWarpSpecialized",
        config("wgmma", (64, 128, 64), stages=2),
        SEVERAL_TILES,
        ALONE,
        (np.int8, np.float16),
        "CF",
    ),
}
BY_DEFAULT = ("serial split-K", "wgmma in clusters")


def unreported(found):
    assert any(removal.is_caught for removal in found)
    return [removal for removal in found if not removal.is_caught]


def require_explained(found, unneeded):
    left = list(unneeded)
    for removal in unreported(found):
        reason = next((x for x in left if removal.opcode.startswith(x[0]) and removal.file == x[1]), None)
        assert reason, removal
        left.remove(reason)


@pytest.mark.parametrize("name", [x if x in BY_DEFAULT else pytest.param(x, marks=pytest.mark.sweep) for x in CASES])
def test_each_barrier_wait_and_fence_of_a_product_is_needed(name):
    case = CASES[name]
    m, n, k = case.shape
    a, b = (
        small_integers(*shape, dtype=dtype).copy(order)
        for shape, dtype, order in zip(((m, k), (k, n)), case.dtypes, case.orders, strict=True)
    )
    c = small_integers(m, n) if case.has_c else None
    with removals() as found:
        plan = cn.plan(a, b, c, config=case.config, math=case.math)
        plan(a, b, c)
    assert case.loop in plan.explain()
    require_explained(found, case.unneeded)
    if name == "wgmma in clusters":
        assert sorted(x.is_caught for x in found if x[:2] == LAST_TURN) == [False, True]
    if name == "serial split-K":
        assert [x.is_caught for x in found if x.opcode.startswith("fence") and x.file == "fixup.py"] == [True, True]


@pytest.mark.sweep
@pytest.mark.parametrize(("name", "k"), [("three stages", 160), ("wgmma", 256)])
def test_each_barrier_wait_and_fence_of_a_grouped_product_is_needed(name, k):
    a, b = small_integers(600, k), small_integers(3, k, 128)
    with removals() as found:
        cn.grouped_gemm(a, b, offsets=np.array([200, 350, 600]), config=CASES[name].config)
    # The scheduler waits for the kernel before each time that it reads the groups' ends, so later waits are repeats.
    require_explained([x for x in found if x.opcode != "griddepcontrol.wait"], CASES[name].unneeded)


def test_the_lesson_on_producers_is_reported_without_its_barrier(tmp_path, monkeypatch):
    (path,) = (lesson for lesson in LESSONS if "producers" in lesson.name)
    monkeypatch.chdir(tmp_path)
    with removals(path.name, "bar.sync") as found:
        run_without_estimates(path)
    assert not unreported(found)


@pytest.mark.sweep
@pytest.mark.parametrize("path", WITH_BARRIERS, ids=lambda path: path.stem)
def test_each_barrier_wait_and_fence_of_a_lesson_is_needed(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with removals(path.name) as found:
        run_without_estimates(path)
    # A lesson runs its kernel on several problems, and one of them is enough to show the need.
    needed = {removal[:3] for removal in found if removal.is_caught}
    left = {removal.text for removal in unreported(found) if removal[:3] not in needed}
    assert left <= {"arch.fence_async_proxy()"}  # as INIT_PROXY_FENCE
