"""Two warpgroups that take tiles in turn, on a GPU small enough that each block has several."""

import numpy as np
import pytest
from support.arrays import small_integers

import cutlass_numba as cn

TILE = {"threadblock": (64, 128, 64), "stages": 3, "swap_operands": False}


def check(m, n, k, **fields):
    a, b = small_integers(m, k, dtype=np.float16), small_integers(k, n, dtype=np.float16)
    plan = cn.plan(a, b, out_dtype=np.float32, config=cn.GemmConfig(**TILE, **fields))
    assert "take tiles in turn" in plan.explain()
    np.testing.assert_array_equal(plan(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1)], ids=str)
@pytest.mark.parametrize("shape", [(64, 128, 64), (200, 648, 200), (330, 392, 8), (130, 520, 448)], ids=str)
def test_every_tile_is_taken_by_one_of_the_two(shape, cluster):
    check(*shape, cluster=cluster, split_k=1)


def test_the_slices_of_a_tile_meet_whichever_warpgroup_has_each():
    check(130, 392, 448, cluster=(1, 1), split_k=3, split_k_mode="serial")
