"""TMA loads only the lines that a thin operand has. The emulator reports any use of those that it leaves out."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import small_integers
from support.loops import config, loop_named, tma_operands
from support.parts import product

import cutlass_numba as cn

TABLE = np.arange(7, dtype=np.float32) ** 2


def operands(m, n, k=328):
    return small_integers(m, k), small_integers(n, k, seed=1).T


def looked_up(y):
    """Even the sums outside the result reach an address here."""
    return TABLE[np.abs(y).astype(np.int32) % 7]


@pytest.mark.parametrize(
    ("m", "n", "boxes"), [(3, 500, [(64, 3), (64, 32)]), (64, 20, [(64, 64), (64, 20)]), (65, 33, [(64, 64), (64, 32)])]
)
def test_a_box_has_no_more_lines_than_its_operand(m, n, boxes):
    assert [x.tensor_map.value.box for x in tma_operands(m, n, 64, config("wgmma", (64, 32, 64)))] == boxes


@pytest.mark.parametrize(
    ("tile", "fields"),
    [
        ((64, 32, 128), {}),
        pytest.param((128, 64, 64), {"warp": (128, 64, 64)}, marks=pytest.mark.sweep),
        pytest.param((64, 32, 32), {"swap_operands": True}, marks=pytest.mark.sweep),
        pytest.param((64, 32, 64), {"cluster": (1, 1, 2)}, marks=pytest.mark.sweep),
        pytest.param((64, 32, 64), {"cluster": (1, 2, 1)}, marks=pytest.mark.sweep),
        pytest.param((64, 32, 64), {"split_k": 3, "split_k_mode": "serial"}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_the_lines_that_are_left_out_count_as_zeros(tile, fields):
    loop_named("wgmma")
    for m, n in (1, 8), (13, 328), (330, 24):
        a, b = operands(m, n)
        d = cn.gemm(a, b, epilogue=looked_up, out_dtype=np.float32, config=config("wgmma", tile, stages=2, **fields))
        assert_array_equal(d, looked_up(product(a, b)))


def test_so_do_those_of_each_half_of_a_pair():
    loop_named("wgmma")
    a, b = operands(70, 8)
    kw = {"epilogue": lambda x, y: looked_up(x - 2 * y), "out_dtype": np.float32}
    d = cn.gemm(a, cn.Paired(b, -b), config=config("wgmma", (64, 32, 64), stages=2), **kw)
    assert_array_equal(d, looked_up(3 * product(a, b)))


def test_no_load_asks_for_the_normal_priority_which_is_slower_than_asking_for_none():
    loop_named("wgmma")
    ptx = cn.plan(*operands(1, 8), config=config("wgmma", (64, 32, 64), stages=2)).ptx
    assert "L2::cache_hint" in ptx and "evict_normal" not in ptx
