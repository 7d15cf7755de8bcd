"""A tiled GEMM with one classic bug at a time, each of which `check_kernel` must catch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cutlass_numba as cn
from cutlass_numba.emulator import DeadlockError, MemoryAccessError, RaceError

cuda, TILE = cn.cuda, 8
PROBLEMS = cn.testing.problems(
    m=st.integers(1, 20), n=st.integers(1, 20), k=st.integers(1, 40), layouts=["row"], views=["plain"]
)


def tiled(bug):
    @cn.jit
    def kernel(a, b, d):
        x, y = cuda.threadIdx.x, cuda.threadIdx.y
        row, column, depth = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x, a.shape[1]
        tile_a, tile_b = cuda.shared.array((TILE, TILE), np.float32), cuda.shared.array((TILE, TILE), np.float32)
        total = np.float16(0) if bug == "half-precision accumulation" else np.float32(0)
        for k in range(0, depth - TILE + 1 if bug == "dropped K tail" else depth, TILE):
            inside = row < a.shape[0] and (k + x < depth or bug == "missing load guard")
            if inside or bug != "padding left unwritten":
                tile_a[y, x ^ y] = a[row, k + x] if inside else 0
            place = (x, y) if bug == "swapped lanes" else (y, x)
            tile_b[place] = b[k + y, column] if k + y < depth and column < b.shape[1] else 0
            if bug != "missing barrier after the loads" and (bug != "divergent barrier" or row < a.shape[0]):
                cuda.syncthreads()
            for i in range(TILE):
                product = tile_a[y, i ^ (y & 3 if bug == "wrong swizzle" else y)] * tile_b[i, x]
                total = product if bug == "overwritten sum" else total.dtype.type(total + product)
            if bug != "missing barrier after the reads":
                cuda.syncthreads()
        if (row < d.shape[0] - (bug == "last row unwritten") and column < d.shape[1]) or bug == "missing store guard":
            d[row, column] = total

    return kernel


def check(bug):
    launch = lambda m, n: ((-(-n // TILE), -(-m // TILE)), (TILE, TILE))
    with cn.options(backend="emulator"):
        cn.testing.check_kernel(tiled(bug), problems=PROBLEMS, launch=launch, max_examples=25)


def test_the_kernel_with_no_bug_passes():
    check(None)


@pytest.mark.parametrize(
    ("bug", "error"),
    [
        ("dropped K tail", AssertionError),
        ("wrong swizzle", AssertionError),
        ("swapped lanes", AssertionError),
        ("half-precision accumulation", AssertionError),
        ("overwritten sum", AssertionError),
        ("last row unwritten", AssertionError),
        ("missing load guard", MemoryAccessError),
        ("missing store guard", MemoryAccessError),
        ("missing barrier after the loads", RaceError),
        ("missing barrier after the reads", RaceError),
        ("padding left unwritten", RaceError),
        ("divergent barrier", (DeadlockError, RaceError)),
    ],
)
def test_a_planted_bug_is_caught(bug, error):
    with pytest.raises(error):
        check(bug)


def test_a_function_is_checked_against_its_own_reference():
    reference = lambda a, b: np.maximum(a @ b, 0)
    cn.testing.check_kernel(reference, reference=reference)
    with pytest.raises(AssertionError, match="wrong"):
        cn.testing.check_kernel(lambda a, b: a @ b, reference=reference)


def test_a_failure_names_the_owner_of_the_first_wrong_element():
    a = np.ones((128, 32), np.float16)
    plan = cn.plan(a, a.T, config=cn.GemmConfig(op_class="tensorop", threadblock=(64, 64, 32), warp=(32, 32, 32)))
    d = plan(a, a.T)
    d[64 + 32 + 3, 4] = 0
    with pytest.raises(AssertionError, match=r"threadblock \(1, 0\), warp 1, lane 14"):
        cn.testing.assert_gemm_close(d, a, a.T, plan=plan)


@settings(max_examples=3)
@given(cn.testing.problems(np.float16, values=["special"]), cn.testing.configs(np.float16, arch="sm_80"))
def test_drawn_configurations_are_valid_and_special_values_are_judged_rightly(problem, config):
    cn.testing.assert_gemm_close(cn.gemm(*problem, config=config, arch="sm_80"), *problem)
