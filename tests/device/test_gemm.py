from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.arrays import normal, small_integers
from support.loops import LOOPS, config, loop_named

import cutlass_numba as cn
from cutlass_numba.runtime import compile_count
from cutlass_numba.runtime.backends.offline import OfflineBackend
from cutlass_numba.target import TARGETS
from cutlass_numba.testing import assert_gemm_close, extents, operands

SIZES = extents(150, smallest=2)


def check_drawn(data, dtype, layouts, **kw):
    m, n, k = (data.draw(SIZES) for _ in range(3))
    a, b = (
        data.draw(operands(shape, dtype, layouts=[layout]))
        for shape, layout in zip(((m, k), (k, n)), layouts, strict=True)
    )
    scalars = st.integers(-3, 3).filter(bool) if dtype == np.int8 else st.floats(-2, 2, width=32).filter(bool)
    c = data.draw(operands((m, n), np.int32 if dtype == np.int8 else dtype, layouts=["row"], views=["plain"]))
    kw |= {"alpha": data.draw(scalars), "beta": data.draw(scalars)}
    assert_gemm_close(cn.gemm(a, b, c, **kw), a, b, c, **kw)


@pytest.mark.parametrize("layouts", [(a, b) for a in ("row", "column") for b in ("row", "column")], ids="-".join)
@pytest.mark.parametrize("name", LOOPS)
@settings(max_examples=6)
@given(data=st.data())
def test_each_main_loop_matches_numpy_in_each_layout(name, layouts, data):
    dtype, chosen = loop_named(name)
    check_drawn(data, dtype, layouts, config=chosen)


@pytest.mark.parametrize(
    ("name", "split_k", "mode"),
    [
        *((name, 3, "parallel") for name in LOOPS),
        ("simt", 2, "serial"),
        ("wgmma", 3, "serial"),
        ("wgmma", 1, "stream_k"),
        ("pipelined", 1, "stream_k"),
    ],
)
@settings(max_examples=4)
@given(data=st.data())
def test_split_k_matches_numpy(name, split_k, mode, data):
    dtype, chosen = loop_named(name)
    check_drawn(data, dtype, ("row", "column"), config=replace(chosen, split_k=split_k, split_k_mode=mode))


@pytest.mark.sweep
@settings(max_examples=300)
@given(data=st.data(), dtype=st.sampled_from([np.float16, np.float32, np.int8, np.float64]))
def test_any_valid_configuration_matches_numpy(data, dtype):
    a, b = data.draw(cn.testing.problems(dtype))
    assert_gemm_close(cn.gemm(a, b, config=data.draw(cn.testing.configs(dtype))), a, b)


@pytest.mark.parametrize(
    ("dtype", "kw"),
    [
        (np.float64, {}),
        (np.float32, {"math": "tf32"}),
        (np.float32, {"math": "tf32", "arch": "sm_80"}),
        (cn.float8_e4m3fn, {}),
        (cn.float8_e5m2, {"math": "fast_accum"}),
        (cn.float8_e4m3fn, {"arch": "sm_89"}),
        (cn.bfloat16, {"arch": "sm_75"}),
        (np.int16, {}),
        (np.uint64, {}),
        (np.complex64, {"conj_a": True}),
        (np.complex64, {"math": "tf32", "conj_b": True}),
        (np.complex128, {"alpha": 1j}),
        ("complex32", {}),
        (np.float16, {"config": config("tensorop", (64, 64, 64), warp=(32, 32, 32))}),
        (np.float16, {"config": config("tensorop", (32, 32, 32), stages=1)}),
        (np.float16, {"config": cn.GemmConfig(cluster=(1, 1, 4))}),
        (np.float16, {"config": cn.GemmConfig(swap_operands=True), "out_dtype": cn.float8_e4m3fn}),
        (cn.bfloat16, {"config": config("wmma", (32, 32, 32))}),
    ],
    ids=str,
)
def test_each_type_and_kind_of_math_matches_numpy(dtype, kw):
    make = small_integers if dtype in (np.int16, np.uint64) else normal
    a, b = (
        make(*shape, dtype=np.complex64 if dtype == "complex32" else dtype).astype(dtype)
        for shape in ((45, 300), (300, 37))
    )
    assert_gemm_close(cn.gemm(a, b, **kw), a, b, **kw)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((24,), (24,)), ((24,), (3, 24, 8)), ((2, 5, 24), (24,)), ((3, 5, 24), (24, 8)), ((2, 1, 5, 24), (3, 24, 8))],
)
def test_shapes_broadcast_as_in_matmul(a_shape, b_shape):
    a, b = small_integers(*a_shape), small_integers(*b_shape, seed=1)
    np.testing.assert_array_equal(cn.gemm(a, b), a @ b, strict=True)


def test_mixed_types_are_promoted_and_scalars_may_be_arrays():
    a, b, c = small_integers(9, 16, dtype=np.int8), small_integers(16, 8), small_integers(8)
    d = cn.gemm(a, b, c, alpha=np.array([2], np.float32), beta=np.array(-1, np.float32))
    np.testing.assert_array_equal(d, 2 * (a @ b) - c, strict=True)


@pytest.mark.parametrize("layouts", ["CC", "FC", "FF"])
def test_aligned_int8_that_is_not_k_contiguous_is_transposed_by_prmt_and_never_repacked(layouts):
    a, b = (np.asarray(small_integers(64, 64, dtype=np.int8, seed=i), order=order) for i, order in enumerate(layouts))
    plan = cn.plan(a, b)
    with cn.emulator.profile() as report:
        np.testing.assert_array_equal(cn.gemm(a, b), a.astype(np.int32) @ b)
    assert (report.launches, plan.workspace_bytes) == (1, 0)
    assert report.instructions["prmt.b32"] >= 64 * 64 // 16 * 8 // 32


def test_a_plan_honours_its_fields_fills_the_rest_and_serves_other_sizes_without_compiling():
    asked = cn.GemmConfig(
        op_class="tensorop", threadblock=(128, 128, 32), warp=(64, 64, 32), instruction=(16, 8, 16), stages=3
    )
    plan = cn.plan(normal(64, 64), normal(64, 64), config=asked, alpha=2)
    assert None not in vars(plan.config).values()
    assert all(value in (None, getattr(plan.config, name)) for name, value in vars(asked).items())
    assert "mma.sync.aligned.m16n8k16" in plan.ptx and "128 x 128 x 32" in plan.explain()
    before, a, b = compile_count(), normal(200, 136), normal(136, 72)
    assert_gemm_close(plan(a, b), a, b, plan=plan)
    assert compile_count() == before


def test_sub_byte_results_are_packed_and_saturate():
    a, b = small_integers(7, 32, dtype=np.int8), small_integers(32, 9, dtype=np.int8)
    d = cn.gemm(cn.pack(a, cn.int4), cn.pack(b, cn.int4, axis=0), out_dtype=cn.int4)
    np.testing.assert_array_equal(cn.unpack(d), (a.astype(int) @ b).clip(-8, 7))


def test_packing_puts_the_lowest_bits_first_and_wrapped_words_are_read_in_place():
    assert cn.pack(np.array([1, -2, 7]), cn.int4).data.tolist() == [0xE1, 0x07]
    words = small_integers(4, 8, dtype=np.int32, low=-(2**31), high=2**31 - 1)
    b, a = cn.Packed(words, cn.uint4, 0, 29), small_integers(5, 29, dtype=np.int8)
    codes = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(32, 8)[:29]
    np.testing.assert_array_equal(cn.unpack(b), codes)
    np.testing.assert_array_equal(cn.gemm(a, b), a @ codes)


HALF = np.ones((8, 8), np.float16)


@pytest.mark.parametrize(
    ("error", "words", "call"),
    [
        (cn.ShapeError, r"\(8, 8\).*\(7, 8\)", lambda out: cn.gemm(HALF, HALF[:7], out=out)),
        (cn.ShapeError, "batch", lambda out: cn.gemm(np.ones((2, 8, 8)), np.ones((3, 8, 8)))),
        (cn.ShapeError, "c has shape", lambda out: cn.gemm(HALF, HALF, HALF[:3], out=out)),
        (cn.ShapeError, "out has shape", lambda out: cn.gemm(HALF, HALF, out=out[:7])),
        (cn.ShapeError, "scalar", lambda out: cn.gemm(HALF, 2.0)),
        (cn.DTypeError, "not a supported", lambda out: cn.gemm(HALF.astype(str), HALF, out=out)),
        (cn.DTypeError, "accumulator", lambda out: cn.gemm(HALF, HALF, accumulator=np.int32, out=out)),
        (cn.DTypeError, "out_dtype", lambda out: cn.gemm(HALF, HALF, out_dtype=np.float32, out=out)),
        (cn.ConfigError, "math", lambda out: cn.gemm(HALF, HALF, math="tf32", out=out)),
        (cn.ConfigError, "arch", lambda out: cn.gemm(HALF, HALF, arch="sm_70", out=out)),
        (cn.ConfigError, "back end", lambda out: cn.gemm(HALF, HALF, backend="cpu", out=out)),
        (cn.ConfigError, "op_class", lambda out: cn.GemmConfig(op_class="fast")),
        (
            cn.ConfigError,
            "wgmma",
            lambda out: cn.gemm(HALF, HALF, config=cn.GemmConfig(op_class="wgmma"), arch="sm_80"),
        ),
        (
            cn.ConfigError,
            "multiple",
            lambda out: cn.gemm(HALF, HALF, config=config("tensorop", (64, 64, 32), warp=(48, 32, 32))),
        ),
        (cn.ConfigError, "does not", lambda out: cn.pack(np.array([8]), cn.int4)),
    ],
)
def test_a_bad_call_raises_its_error_and_leaves_out_alone(error, words, call):
    out = np.full((8, 8), -1, np.float16)
    with pytest.raises(error, match=words):
        call(out)
    assert (out == -1).all()


def default_resources(dtype, size, layouts, arch):
    a, b = (np.empty((size, size), dtype, order) for order in layouts)
    gpu = OfflineBackend("any", TARGETS[arch], 108, 1 << 25)
    resources = cn.plan(a, b, backend=gpu).resources
    assert resources.spill_bytes <= 32 and resources.shared_bytes <= TARGETS[arch].shared_bytes, resources


def test_float64_read_across_its_lines_spills_nothing():
    a, b = np.empty((256, 256), order="F"), np.empty((256, 256))
    with cn.options(gpu="H100"):
        assert cn.plan(a, b, config=config("tensorop", (64, 128, 16), split_k=1)).resources.spill_bytes == 0


ARCHS = ("sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")


@pytest.mark.parametrize(
    ("arch", "dtype"), list(zip(ARCHS, [np.float16, np.float32, np.int8, cn.bfloat16] * 2, strict=False))
)
def test_a_default_kernel_assembles_for_each_generation_within_its_limits(arch, dtype):
    default_resources(dtype, 4096, "CC", arch)


@pytest.mark.sweep
@pytest.mark.parametrize("layouts", ["CC", "CF", "FC", "FF"])
@pytest.mark.parametrize("size", [256, 4096])
@pytest.mark.parametrize("dtype", [np.float16, cn.bfloat16, np.float32, np.int8], ids=str)
@pytest.mark.parametrize("arch", ARCHS)
def test_every_default_kernel_assembles_for_each_generation_within_its_limits(arch, dtype, size, layouts):
    default_resources(dtype, size, layouts, arch)


@pytest.mark.parametrize("order", "CF")
def test_tf32_on_hopper_repacks_nothing_while_one_operand_is_k_contiguous(order):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32, order) for shape in ((200, 100), (100, 136)))
    plan = cn.plan(a, b, math="tf32", config=cn.GemmConfig(op_class="wgmma", split_k=1))
    assert plan.workspace_bytes == 0
    np.testing.assert_array_equal(plan(a, b), a @ b)
