"""Grouped GEMM with offsets: groups of rows, and groups that divide K."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from support.arrays import small_integers
from support.parts import require
from support.views import placed

import cutlass_numba as cn
from cutlass_numba.device.problem import grouped

SMALL = cn.GemmConfig(threadblock=(64, 64, 64))
SIZES = st.lists(st.sampled_from([0, 1, 7, 16, 63, 64, 65, 150]), min_size=1, max_size=4)


def parts(ends):
    return [slice(*pair) for pair in itertools.pairwise([0, *ends])]


def sums_over_parts(a, b, ends):
    return np.stack([a[:, part].astype(float) @ b[part].astype(float) for part in parts(ends)])


def stacked_products(a, b, ends):
    d = np.zeros((len(a), b.shape[2]))
    for part, matrix in zip(parts(ends), b, strict=True):
        d[part] = a[part].astype(float) @ matrix.astype(float)
    return d


@pytest.mark.parametrize("arch", [None, "sm_80"])
@settings(max_examples=5)
@given(SIZES, st.sampled_from([2, 70]))
def test_each_group_sums_over_its_own_part_of_k(arch, sizes, left_over):
    ends, k = np.cumsum(sizes), sum(sizes) + left_over
    a, b = small_integers(k, 72).T, small_integers(k, 40)
    a[:, ends[-1] :], b[ends[-1] :] = np.inf, np.nan
    d = cn.grouped_gemm(placed(a, order="column").view, placed(b).view, offsets=ends, config=SMALL, arch=arch)
    assert_array_equal(d, sums_over_parts(a, b, ends))


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_a_groups_nan_stays_out_of_its_neighbours(arch):
    a, b, ends = small_integers(100, 72).T, small_integers(100, 40), np.array([35, 37, 100])
    a[:, 35:37], b[35:37] = np.inf, np.nan
    d = cn.grouped_gemm(a, b, offsets=ends, config=SMALL, arch=arch)
    assert np.isnan(d[1]).all()
    assert_array_equal(d[::2], sums_over_parts(a, b, ends)[::2])


def test_hopper_divides_k_in_one_launch_of_tma_and_wgmma():
    require(90)
    a, b, ends = small_integers(100, 72).T, small_integers(100, 40), np.array([35, 37, 100])
    with cn.emulator.profile() as report:
        cn.grouped_gemm(a, b, offsets=ends, config=SMALL, backend="emulator")
    assert report.launches == 1
    assert {"wgmma", "cp"} <= {opcode.split(".")[0] for opcode in report.instructions}
    assert any(opcode.startswith("cp.async.bulk.tensor") and "mbarrier" in opcode for opcode in report.instructions)


@pytest.mark.sweep
def test_groups_of_k_take_any_layout_c_and_an_epilogue_with_a_reduction():
    a, b, ends = small_integers(33, 90), small_integers(21, 90).T, np.array([0, 13, 90], np.int32)
    c, scale = small_integers(33, 21), small_integers(3, 1, 1)
    d, total = cn.grouped_gemm(a, b, c=c, offsets=ends, epilogue=lambda x: (x * scale, x.sum(axis=-1)), config=SMALL)
    expected = sums_over_parts(a, b, ends) + c
    assert_array_equal(d, expected * scale)
    assert_array_equal(total, expected.sum(axis=-1))


@pytest.mark.sweep
@pytest.mark.parametrize("arch", [None, "sm_89", "sm_75"])
@pytest.mark.parametrize(
    ("dtype", "kw"),
    [
        (np.float32, {}),
        (np.float32, {"math": "tf32"}),
        (np.float64, {}),
        (np.int8, {}),
        (ml_dtypes.bfloat16, {"out_dtype": np.float32}),
        (ml_dtypes.float8_e4m3fn, {"out_dtype": np.float32}),
        (np.float16, {"prologue_a": lambda x: x + 1}),
        (np.float16, {"prologue_b": lambda x: x + 1}),
    ],
)
def test_groups_of_k_take_every_type_and_prologues(arch, dtype, kw):
    a, b, ends = small_integers(40, 150, dtype=dtype), small_integers(150, 24, dtype=dtype), np.array([3, 3, 141])
    a1, b1 = (x.astype(float) + (f"prologue_{name}" in kw) for name, x in (("a", a), ("b", b)))
    assert_array_equal(cn.grouped_gemm(a, b, offsets=ends, arch=arch, **kw), sums_over_parts(a1, b1, ends))


@settings(max_examples=5)
@given(SIZES, st.sampled_from([2, 70]))
def test_a_stack_writes_each_row_once_whatever_its_groups_sizes(sizes, left_over):
    ends, rows = np.cumsum(sizes), sum(sizes) + left_over
    a, b, out = small_integers(rows, 64), small_integers(len(sizes), 64, 72), placed(np.ones((rows, 72), np.float16))
    before = out.padding()
    cn.grouped_gemm(a, b, offsets=ends, out=out.view, config=SMALL)
    assert_array_equal(out.view, stacked_products(a, b, ends))
    assert out.padding() == before


@pytest.mark.parametrize("divided", ["rows", pytest.param("K", marks=pytest.mark.sweep)])
def test_a_cluster_shares_the_loads_of_a_group(divided):
    require(90)
    config, ends = cn.GemmConfig(threadblock=(64, 64, 64), cluster=(1, 2, 1)), np.array([70, 70, 141])
    if divided == "rows":
        a, b = small_integers(150, 128), small_integers(3, 128, 136)
    else:
        a, b = small_integers(150, 72).T, small_integers(150, 136)
    expected = (stacked_products if divided == "rows" else sums_over_parts)(a, b, ends)
    assert_array_equal(cn.grouped_gemm(a, b, offsets=ends, config=config), expected)


@pytest.mark.parametrize("arch", [None, "sm_80"])
def test_offsets_that_the_host_cannot_see_are_held_inside_the_arrays(arch, monkeypatch):
    monkeypatch.setattr(grouped, "check_ends", lambda *_: None)
    a, b = small_integers(100, 72).T, small_integers(100, 40)
    d = cn.grouped_gemm(a, b, offsets=np.array([-5, 60, 20, 2**40, -(2**40)]), config=SMALL, arch=arch)
    assert_array_equal(d[[0, 1, 2, 4]], sums_over_parts(a, b, [0, 60, 60, 60]))
    assert_array_equal(d[3], a[:, 20:].astype(float) @ b[20:])


def test_offsets_on_the_host_are_checked_on_every_call():
    a, b, ends = small_integers(100, 72).T, small_integers(100, 40), np.array([35, 37, 100])
    for last in 100, 90, 80, 70:
        ends[-1] = last
        assert_array_equal(cn.grouped_gemm(a, b, offsets=ends, config=SMALL), sums_over_parts(a, b, ends))
    ends[-1] = 101
    with pytest.raises(cn.ShapeError, match=r"offsets\[2\] is 101.*at most a's 100"):
        cn.grouped_gemm(a, b, offsets=ends, config=SMALL)


def test_no_k_gives_zeros_in_either_form():
    empty, ends = np.zeros((5, 0), np.float16), np.array([0, 0])
    assert_array_equal(cn.grouped_gemm(empty, empty.T, offsets=ends), np.zeros((2, 5, 5)))
    assert_array_equal(cn.grouped_gemm(empty, np.stack([empty.T] * 2), offsets=ends + 2), np.zeros((5, 5)))
