"""Quantised operands in `gemm`, `plan` and `grouped_gemm`."""

import pickle
import warnings

import numpy as np
import pytest
from support.paths import repeats, warmed
from support.quantized import FORMATS, activations, gptq_layer, quantized

import cutlass_numba as cn
from cutlass_numba.testing import assert_gemm_close

pytestmark = pytest.mark.filterwarnings("ignore:each call repacks")
SMALL = cn.GemmConfig(threadblock=(64, 64, 64))


def swept_but(usual, every):
    return [pytest.param(*x, marks=[] if x in usual else [pytest.mark.sweep]) for x in dict.fromkeys([*usual, *every])]


def check_expanded(x, w, values, **kw):
    """`x @ w` must be the product with the elements rounded once to x's type."""
    assert_gemm_close(cn.gemm(x, w, **kw), x, values.astype(x.dtype), **kw)


def check_scaled(a, b, k_major_values, **kw):
    """Closer than any rounding of the elements to 16 bits could be.

    That shows only in the emulator's exact sums, as Hopper's and Ada's fp8 tensor cores keep 13 bits.
    """
    assert_gemm_close(cn.gemm(a, b, out_dtype=np.float32, **kw), a, b, out_dtype=np.float32)
    with cn.options(backend="emulator"):
        d = cn.gemm(a, b, out_dtype=np.float32, **kw)
    left, right = (x.astype(np.float64) for x in k_major_values)
    assert (np.abs(d - left @ right.swapaxes(-1, -2)) <= 2e-4 * (np.abs(left) @ np.abs(right).swapaxes(-1, -2))).all()


_USUAL = [
    ("int4", "bfloat16", None),
    ("uint4 with zeros", "float16", None),
    ("uint4 with large zeros", "bfloat16", None),
    ("codebook", "bfloat16", None),
    ("mxfp4", "bfloat16", None),
    ("nvfp4", "float16", "sm_80"),
    ("byte codebook", "float16", "sm_75"),
]
_EVERY = [(f, t, arch) for f in FORMATS for t in ("bfloat16", "float16") for arch in (None, "sm_80", "sm_75")]


@pytest.mark.parametrize(("name", "dtype", "arch"), swept_but(_USUAL, _EVERY))
def test_the_identity_gives_back_every_element_rounded_once(name, dtype, arch):
    w, values = quantized(name, (72, 288))
    eye = np.eye(288, dtype=dtype)[5::9]
    for shift in range(-5, 4):
        got = cn.gemm(np.roll(eye, shift, 1), w.T, arch=arch)
        np.testing.assert_array_equal(got.astype(np.float32), values.T[5 + shift :: 9].astype(dtype).astype(np.float32))


_LONG = [(name, rows, split_k) for name in FORMATS for rows, split_k in ((32, 1), (32, 2), (200, 1))]


@pytest.mark.parametrize(("name", "rows", "split_k"), swept_but([("codebook", 32, 2)], _LONG))
def test_every_tile_of_a_long_sum_meets_its_own_scales(name, rows, split_k):
    """Scales are loaded for four tiles at once. Here a second slice starts, and each ends, within such a round."""
    w, values = quantized(name, (72, 288 * 9))
    check_expanded(activations((rows, 288 * 9)), w.T, values.T, config=cn.GemmConfig(split_k=split_k))


@pytest.mark.parametrize(("name",), swept_but([("mxfp4",)], [(x,) for x in FORMATS]))
def test_an_operand_may_be_on_either_side_and_summed_along_either_axis(name):
    w, values = quantized(name, (70, 301))
    check_expanded(activations((9, 70)), w, values)
    x = activations((301, 20))
    assert_gemm_close(cn.gemm(w, x), values.astype(x.dtype), x)
    assert_gemm_close(cn.gemm(w, x), w, x)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64, cn.float8_e4m3fn, np.int8])
def test_the_other_operand_may_have_any_type(dtype):
    w, values = quantized("int4", (24, 160))
    x = activations((7, 160), dtype)
    wide = dtype if x.itemsize > 1 else cn.bfloat16
    assert_gemm_close(cn.gemm(x, w.T), x.astype(wide), values.T.astype(wide))


def test_two_operands_of_four_bits_are_multiplied_in_bfloat16():
    (a, left), (b, right) = quantized("mxfp4", (20, 96)), quantized("nvfp4", (40, 96), 1)
    assert_gemm_close(cn.gemm(a, b.T, config=SMALL), left.astype(cn.bfloat16), right.T.astype(cn.bfloat16))


_PAIRS = [("fp8 lines", "fp8 squares"), ("int8 channels",) * 2, ("mxfp8",) * 2, ("int8 groups", "int8 channels")]
_PAIRS += [("fp8 squares", "fp8 lines"), ("fp8 whole", "fp8 whole")]
_USUAL = [(*_PAIRS[0], None), (*_PAIRS[1], None), (*_PAIRS[2], None), (*_PAIRS[3], "sm_80")]
_EVERY = [(*pair, arch) for pair in _PAIRS for arch in (None, "sm_89", "sm_80", "sm_75")]


@pytest.mark.parametrize(("first", "second", "arch"), swept_but(_USUAL, _EVERY))
def test_two_operands_of_eight_bits_multiply_their_codes_and_scale_the_sums(first, second, arch):
    (a, left), (b, right) = quantized(first, (70, 400)), quantized(second, (200, 400), 1)
    plan = cn.plan(a, b.T, out_dtype=np.float32, arch=arch)
    check_scaled(a, b.T, (left, right), arch=arch)
    assert "on the float32 sums" in plan.explain()
    assert arch is not None or any(f"{name}.{name}" in plan.explain() for name in ("e4m3", "e5m2", "s8"))


_CONFIGS = {
    "whole squares": cn.GemmConfig(threadblock=(256, 128, 128)),
    "across squares": cn.GemmConfig(threadblock=(64, 96, 128), split_k=2, split_k_mode="serial"),
    "swapped": cn.GemmConfig(threadblock=(64, 32, 64), swap_operands=True, split_k=3),
    "stream-K": cn.GemmConfig(threadblock=(64, 64, 128), split_k_mode="stream_k"),
    "cluster": cn.GemmConfig(threadblock=(64, 64, 128), cluster=(1, 1, 2)),
    "one stage": cn.GemmConfig(op_class="tensorop", threadblock=(64, 64, 64), stages=1),
}


@pytest.mark.parametrize(("name",), swept_but([("whole squares",), ("across squares",)], [(x,) for x in _CONFIGS]))
def test_block_scales_follow_any_division_of_the_work(name):
    (a, left), (b, right) = quantized("fp8 lines", (200, 656)), quantized("fp8 squares", (300, 656), 1)
    check_scaled(a, b.T, (left, right), config=_CONFIGS[name])


@pytest.mark.sweep
def test_instructions_side_by_side_meet_their_own_columns_scales():
    (a, left), (b, right) = quantized("fp8 lines", (70, 656)), quantized("fp8 lines", (100, 656), 1)
    check_scaled(a, b.T, (left, right), config=cn.GemmConfig(threadblock=(64, 64, 128), instruction=(64, 32, 32)))


@pytest.mark.sweep
@pytest.mark.parametrize("name", _CONFIGS)
@pytest.mark.parametrize("first", ["int8 channels", "int4"])
def test_other_formats_follow_any_division_of_the_work(name, first):
    (w, values), config = quantized(first, (300, 656)), _CONFIGS[name]
    if first == "int4":
        x = activations((656, 70))
        assert_gemm_close(cn.gemm(w, x, config=config), values.astype(x.dtype), x)
    else:
        a, left = quantized(first, (70, 656), 1)
        check_scaled(a, w.T, (left, values), config=config)


def test_a_tile_deeper_than_a_block_of_scales_is_refused():
    (a, _), (b, _) = quantized("mxfp8", (8, 128)), quantized("mxfp8", (8, 128))
    with pytest.raises(cn.ConfigError, match="must divide the 32"):
        cn.gemm(a, b.T, config=cn.GemmConfig(threadblock=(64, 64, 128)))


@pytest.mark.sweep
def test_a_long_sum_of_bytes_does_not_overflow():
    a = cn.Quantized(np.full((1, 40_000), 255, np.uint8), np.float32(0.5), (1, 40_000))
    assert cn.gemm(a, a.T, out_dtype=np.float32).item() == pytest.approx(255**2 * 10_000, rel=1e-4)


def swiglu(x):
    half = x.shape[-1] // 2
    return cn.math.silu(x[..., :half] / 2**12) * x[..., half:]


@pytest.mark.parametrize(("first",), swept_but([("fp8 lines",)], [(None,)]))
def test_gated_halves_and_a_bias_meet_square_blocks(first):
    w, _ = quantized("fp8 squares", (272, 256))
    x = quantized(first, (20, 256), 1)[0] if first else activations((20, 256))
    bias, kw = activations(272, np.float32), {"epilogue": swiglu, "alpha": 0.5, "out_dtype": np.float32}
    assert_gemm_close(cn.gemm(x, w.T, bias, **kw), x, w.T, bias, **kw)


def test_the_reference_notices_one_wrong_scale():
    (a, _), (b, _) = quantized("fp8 lines", (70, 400)), quantized("fp8 squares", (200, 400), 1)
    d = cn.testing.reference_gemm(a, b.T, out_dtype=np.float32)
    assert_gemm_close(d, a, b.T, out_dtype=np.float32)
    a.scales[3, 1] *= 1.25
    with pytest.raises(AssertionError, match="Wrong rows: 3\\."):
        assert_gemm_close(d, a, b.T, out_dtype=np.float32)


@pytest.mark.parametrize(
    ("first", "second"), swept_but([(None, "int4")], [("fp8 lines", "fp8 squares"), ("fp8 squares",) * 2])
)
def test_each_group_of_a_stack_has_its_own_scales(first, second):
    w, values = quantized(second, (3, 136, 256))
    x, left = quantized(first, (200, 256), 1) if first else (activations((200, 256)),) * 2
    ends = np.array([50, 50, 200], np.int32)
    got = cn.grouped_gemm(x, w.T, offsets=ends, out_dtype=np.float32)
    for rows, own in (slice(0, 50), values[0]), (slice(50, 200), values[2]):
        a, b = left[rows].astype(np.float64), (own if first else own.astype(x.dtype)).astype(np.float64).T
        assert (np.abs(got[rows] - a @ b) <= 2e-4 * (np.abs(a) @ np.abs(b))).all()


@pytest.mark.sweep
def test_listed_groups_and_batches_may_be_quantised():
    xs, made = [activations((m, 256)) for m in (3, 70)], [quantized("int4", (n, 256), n) for n in (40, 72)]
    for d, x, (_, values) in zip(cn.grouped_gemm(xs, [w.T for w, _ in made]), xs, made, strict=True):
        assert_gemm_close(d, x, values.T.astype(x.dtype))
    w, values = quantized("codebook", (2, 40, 128))
    check_expanded(activations((2, 5, 128)), w.T, values.swapaxes(1, 2))
    check_expanded(activations((3, 2, 5, 256)), made[0][0].T, made[0][1].T)
    check_expanded(activations(256), made[0][0].T, made[0][1].T)


def test_groups_that_are_quantised_in_different_ways_are_refused():
    (a, _), (b, _) = quantized("int8 channels", (8, 128)), quantized("int8 groups", (8, 128))
    with pytest.raises(cn.DTypeError, match="not all quantised in the same way"):
        cn.grouped_gemm([a, a], [a.T, b.T])


@pytest.mark.parametrize(
    ("counts", "arch"), swept_but([((64, 64, 32), None)], [((70, 0, 3, 87), None), ((64, 64, 32), "sm_80")])
)
def test_rows_may_be_in_any_order_of_groups(counts, arch):
    g_idx = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts))
    layer, values = gptq_layer(4, g_idx, 40)
    w = cn.Quantized.from_gptq(*layer, g_idx)
    check_expanded(activations((9, 160), np.float16), w, values, arch=arch)
    check_expanded(activations((9, 40), np.float16), w.T, values.T, arch=arch)
    assert ("repack b" in cn.plan(activations((9, 160), np.float16), w, arch=arch).explain()) == (0 in counts)


def test_unequal_groups_of_bytes_are_read_from_beyond_the_operands_own_length():
    g_idx = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], (70, 3, 87)))
    layer, values = gptq_layer(8, g_idx, 40)
    x, w = activations((9, 160), np.float16), cn.Quantized.from_gptq(*layer, g_idx)
    with repeats() as served:
        warmed(lambda: check_expanded(x, w, values), served)


def test_a_repeated_call_takes_the_fast_path_and_reads_its_own_operand():
    x, (w, _), (other, values) = (
        activations((32, 288)),
        quantized("codebook", (72, 288)),
        quantized("codebook", (72, 288), 5),
    )
    with repeats() as served:
        warmed(lambda: cn.gemm(x, w.T), served)
        before = len(served)
        check_expanded(x, other.T, values.T)
        assert len(served) == before + 1
        # The same arrays, which now stand for other elements.
        longer = cn.Quantized(other.codes, other.scales, (1, 70), table=other.table)
        assert_gemm_close(cn.gemm(x, longer.T), x, longer.T)
        assert len(served) == before + 1


def test_a_repack_on_each_call_is_told_once_and_prepared_ends_it():
    made, values = quantized("int4", (72, 288))
    in_words = cn.Packed(np.ascontiguousarray(made.codes.data.view(np.int32).T), cn.int4, 0, 288)
    w, x = cn.Quantized(in_words, made.scales.T, (128, 1)), activations((32, 288))
    with warnings.catch_warnings(record=True, action="always") as told:
        for rows in 32, 32, 31:
            check_expanded(x[:rows], w.T.T, values.T)
        assert ["prepared()" in str(one.message) for one in told] == [True]
        check_expanded(x, w.prepared(), values.T)
        assert len(told) == 1


@pytest.mark.sweep
def test_a_plan_takes_another_format_of_the_same_codes():
    (a, _), (b, _) = quantized("int8 channels", (20, 256)), quantized("int8 groups", (40, 256), 1)
    plan = cn.plan(a, a.T)
    assert_gemm_close(plan(a, b.T), a, b.T, plan=plan)
    cn.testing.check_kernel(plan, problems=[(a, b.T), (b, a.T)])


def test_a_plan_and_its_operand_survive_pickling():
    x, (w, values) = activations((32, 288)), quantized("codebook", (72, 288))
    plan = cn.plan(x, w.T)
    again, operand = pickle.loads(pickle.dumps((plan, w.T)))
    assert again.explain() == plan.explain()
    assert_gemm_close(again(x, operand), x, values.T.astype(x.dtype))


def test_what_would_ignore_the_scales_is_refused():
    (w, _), x = quantized("int8 channels", (16, 16)), activations((16, 16))
    with pytest.raises(cn.ConfigError, match="cannot have a prologue_b"):
        cn.gemm(x, w, prologue_b=np.abs)
    with pytest.raises(cn.DTypeError, match="c is a Quantized"):
        cn.gemm(x, x, w)
    for dtype in cn.float4_e2m1fn, cn.float8_e8m0fnu:
        with pytest.raises(cn.DTypeError, match="quantize"):
            cn.gemm(x, x, out_dtype=dtype)
