"""What `cn.gemm` sends out by TMA: several outputs, reductions beside them, and the results of swapped operands."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.parts import F16, F32, require, whole_numbers

import cutlass_numba as cn

sweep = lambda *values: pytest.param(*values, marks=pytest.mark.sweep)


def operands(m, n):
    a, b = whole_numbers(m, 24, dtype=F16), whole_numbers(n, 24, dtype=F16).T[::-1].copy(order="F")
    return a, b, a.astype(F32) @ b.astype(F32)


def by_tma(a, b, tile, swaps, **kw):
    require(90)
    plan = cn.plan(a, b, config=cn.GemmConfig(threadblock=(*tile, 64), swap_operands=swaps, split_k=1), **kw)
    assert "then by TMA" in plan.explain()
    return plan(a, b)


@pytest.mark.parametrize("tile", [(256, 48), sweep((64, 8)), sweep((128, 256))], ids=str)
def test_outputs_of_two_sizes_and_reductions_leave_together(tile):
    a, b, y = operands(270, 80)
    epilogue = lambda y: (y, y + 1, y.sum(axis=0), y.max(axis=1), y.argmax())
    types = F16, F32, F32, F32, np.int64
    for given, expected in zip(by_tma(a, b, tile, False, epilogue=epilogue, out_dtype=types), epilogue(y), strict=True):
        assert_array_equal(given, expected)


@pytest.mark.parametrize(("tile", "n"), [((64, 64), 88), sweep((128, 96), 200), sweep((256, 128), 136)], ids=str)
def test_16_bit_matrices_are_read_eight_columns_at_a_time_up_to_their_edges(tile, n):
    a, b, y = operands(75, n)
    c, side = whole_numbers(75, n, dtype=F16), np.arange(75 * (n + 8), dtype=np.int16).reshape(75, -1)[:, 8:]
    require(90)
    config = cn.GemmConfig(threadblock=(*tile, 64), swap_operands=False, split_k=1)
    plan = cn.plan(a, b, c, config=config, epilogue=lambda y: (y - side, y), out_dtype=(F32, F16))
    assert "shfl.sync.bfly" in plan.ptx
    for given, expected in zip(plan(a, b, c), (y + c - side, y + c), strict=True):
        assert_array_equal(given, expected)


def test_a_reduction_alone_needs_no_staging():
    a, b, y = operands(70, 41)
    assert_array_equal(by_tma(a, b, (64, 32), False, epilogue=lambda y: y.min(axis=0), out_dtype=F32), y.min(axis=0))


@pytest.mark.parametrize(
    ("tile", "types"),
    [((256, 24), (F16, F32)), sweep((64, 128), (np.int8, F16)), sweep((128, 208), (F16, F16))],
    ids=str,
)
def test_swapped_operands_leave_transposed_with_their_rows_and_columns(tile, types):
    a, b, y = operands(37, 272)
    down, across = np.arange(37, dtype=F32)[:, None], np.arange(272, dtype=F32)
    epilogue = lambda y: (np.clip(y + down, -99, 99), y - across)
    for given, expected in zip(by_tma(a, b, tile, True, epilogue=epilogue, out_dtype=types), epilogue(y), strict=True):
        assert_array_equal(given, expected)
