import math
import types
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support.arrays import normal, small_integers
from support.loops import LOOPS, loop_named

import cutlass_numba as cn
from cutlass_numba import dtypes
from cutlass_numba.fusion import trace
from cutlass_numba.fusion.operations import OPERATIONS
from cutlass_numba.runtime import compile_count
from cutlass_numba.testing import assert_gemm_close

M, N, K = 37, 40, 72
A, B = small_integers(M, K), small_integers(K, N, seed=1)
X = A.astype(np.float32) @ B
CAPTURED = {
    "row": normal(N),
    "column": normal(M, dtype=np.float32),
    "matrix": normal(N, M),
    "steps": small_integers(N // 4, dtype=np.int8),
}
CAPTURED |= {"number": 0.37, "np": np, "cn": cn, "__name__": "drawn"}

leaves = st.sampled_from(["x", "x", "row", "column[:, None]", "matrix.T", "np.repeat(steps, 4)", "row[::-1]"])
UNARY = [
    "-{}",
    "abs({})",
    "np.tanh({})",
    "np.sqrt(abs({}))",
    "np.exp(np.clip({}, -9, 3))",
    "np.log1p(({})**2)",
    "({} * number)",
]
UNARY += [f"cn.math.{name}({{}})" for name in ("relu", "gelu", "silu", "sigmoid", "erf")] + [
    "np.floor({})",
    "({}).astype(np.float16)",
]
BINARY = [
    "({} + {})",
    "({} - {})",
    "({} * {})",
    "({} / (1 + abs({})))",
    "np.maximum({}, {})",
    "np.where({} > 1, {}, 0.5)",
]
expressions = st.recursive(
    leaves,
    lambda inner: (
        st.builds(str.format, st.sampled_from(UNARY), inner)
        | st.builds(str.format, st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=5,
).filter(lambda text: len(text) > 30)
endings = st.sampled_from(["", "", "", ".sum(-1)", ".max(0)", ".argmin(-1)", ".sum()"])


def check_expressions(name, split_k, drawn):
    dtype, chosen = loop_named(name)
    text = ", ".join(f"(0.125 * x + {expression}){ending}" for expression, ending in drawn)
    epilogue, a, b = eval(f"lambda x: ({text},)", dict(CAPTURED)), A.astype(dtype), B.astype(dtype)
    kw = {"epilogue": epilogue, "out_dtype": np.float32}
    assert_gemm_close(cn.gemm(a, b, config=replace(chosen, split_k=split_k), **kw), a, b, **kw)


@pytest.mark.parametrize(("name", "split_k"), [*((name, 1) for name in LOOPS), ("wgmma", 2)])
@settings(max_examples=4)
@given(drawn=st.lists(st.tuples(expressions, endings), min_size=1, max_size=3))
def test_drawn_expressions_equal_the_same_function_run_by_numpy(name, split_k, drawn):
    check_expressions(name, split_k, drawn)


@pytest.mark.sweep
@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize("name", LOOPS)
@settings(max_examples=25)
@given(drawn=st.lists(st.tuples(expressions, endings), min_size=1, max_size=3))
def test_many_drawn_expressions_equal_the_same_function_run_by_numpy(name, split_k, drawn):
    check_expressions(name, split_k, drawn)


def test_every_real_ufunc_agrees_with_numpy():
    names = [
        name for name in OPERATIONS if isinstance(getattr(np, name, None), np.ufunc) and "f" in OPERATIONS[name].domain
    ]
    y = normal(N, dtype=np.float32)
    function = lambda x: tuple(getattr(np, name)(*(x / 16, y)[: getattr(np, name).nin]) for name in names)
    with np.errstate(all="ignore"):
        results = cn.gemm(
            A, B, epilogue=function, out_dtype=np.float32, config=replace(LOOPS["pipelined"][1], split_k=2)
        )
        for name, got, want in zip(names, results, function(X), strict=True):
            cancels = 2.0**-24 * (name == "logaddexp")  # near 0 it is a difference of two numbers below 1
            assert_allclose(got, want, rtol=1e-6, atol=cancels, err_msg=name)


def test_integer_epilogues_never_pass_through_a_float():
    a, b, divisor = (
        np.full((4, 1041), 127, np.int8),
        np.full((1041, 4), 127, np.int8),
        np.array([7, -3, 0, 1], np.int32),
    )
    function = lambda x: (
        x + 2,
        x // divisor,
        x % divisor,
        (x >> 3) ^ 5,
        x.astype(np.int8),
        x.sum(),
        (x > 0) & (divisor != 0),
    )
    with np.errstate(all="ignore"):
        for got, want in zip(cn.gemm(a, b, epilogue=function), function(a.astype(np.int32) @ b), strict=True):
            assert_array_equal(got, want)


def test_nothing_is_in_double_precision_unless_an_array_is():
    a, scale = A.astype(np.int8), np.float64(0.3)
    assert ".f64" not in cn.plan(a, a.T, epilogue=lambda x: np.exp(x * scale / 7) + x / 3, out_dtype=np.float32).ptx
    assert "tanh.approx" not in cn.plan(A, B, epilogue=np.tanh, out_dtype=np.float32).ptx


@pytest.mark.parametrize("order", "CF")
def test_reductions_over_any_axes_match_numpy_and_keep_their_types(order):
    a, out = small_integers(3, M, K), np.empty((3, M, N), np.float32, order)

    def function(x):
        return (
            x,
            x.sum((0, 1)),
            x.min(-1, keepdims=True),
            x.argmax(1),
            x.argmax(),
            x.max(0),
            (x > 0).sum(-1),
            x.mean(-1),
        )

    for got, want in zip(
        cn.gemm(a, B, epilogue=function, out=(out, *[None] * 7)), function(a.astype(np.float32) @ B), strict=True
    ):
        assert_allclose(got, want, rtol=1e-7, strict=True)


def test_the_matrix_is_never_written_when_only_reductions_are_returned():
    a = normal(256, 16)
    plan = cn.plan(a, a.T, epilogue=lambda x: (cn.math.logsumexp(x, -1), x.sum(0)))
    assert_gemm_close(plan(a, a.T), a, a.T, plan=plan)
    assert plan.workspace_bytes <= 256 * 256 * 4 // 4


@pytest.mark.parametrize("split_k", [1, 2])
@pytest.mark.parametrize(
    "parts", [lambda x: (x[..., 0::2], x[..., 1::2]), lambda x: np.split(x, 2, -1)], ids=["pairs", "halves"]
)
def test_gated_columns_write_the_half_width_result(parts, split_k):
    bias, c, scale = small_integers(N), small_integers(M, N), small_integers(N // 2)
    function = lambda x: np.maximum(parts(x + bias)[0], 0) * parts(x)[1] * scale
    d = cn.gemm(A, B, c, epilogue=function, out_dtype=np.float32, config=cn.GemmConfig(split_k=split_k))
    assert_array_equal(d, function(X + c), strict=True)


@cn.device_function
def collatz_steps(x, limit):
    n, steps = int(abs(x)) + 1, 0
    while n != 1 and steps < limit:
        n, steps = n // 2 if n % 2 == 0 else 3 * n + 1, steps + 1
    return steps


def test_a_device_function_with_branches_and_loops_can_be_called():
    assert_array_equal(
        cn.gemm(A, B, epilogue=lambda x: collatz_steps(x, 30) + 0.5), np.vectorize(collatz_steps)(X, 30) + 0.5
    )


SCALE = 2.0


def scaled(x):
    return x * SCALE


def test_a_new_captured_value_is_never_stale_and_never_compiles(monkeypatch):
    holder, table, results = types.SimpleNamespace(), {}, []
    for value in 2.0, 3, -0.5:
        monkeypatch.setitem(globals(), "SCALE", value)
        holder.bias, table["shift"], before = np.full(N, value, np.float32), value, compile_count()
        function = lambda x, extra: scaled(x) * value + holder.bias + table["shift"] + extra + SCALE  # noqa: B023
        assert_array_equal(
            cn.gemm(A, B, epilogue=function, epilogue_args=(value,), out_dtype=np.float32), function(X, value)
        )
        results.append(compile_count() - before)
    assert results[1:] == [0, 0]


def test_a_plan_binds_what_was_captured_and_sees_changes_in_place():
    class Layer:
        def __call__(self, x, shift):
            return x * scale + self.bias + shift

    layer, scale, layer.bias = Layer(), 2, np.ones(N, np.float32)
    plan, first = cn.plan(A, B, epilogue=layer, epilogue_args=(1,), out_dtype=np.float32), layer.bias
    scale, layer.bias, first[:] = 5, np.zeros(N, np.float32), 7
    assert_array_equal(plan(A, B), 2 * X + 8)
    assert_array_equal(plan(A[:9], B, epilogue_args=(3,)), 2 * X[:9] + 10)


def test_arithmetic_on_captured_arrays_makes_no_temporary_and_other_work_on_them_is_done_first():
    rows, columns = small_integers(M, dtype=np.float32), small_integers(N, dtype=np.float32)
    traced = trace(lambda x: x * (rows[:, None] * columns), (M, N), dtypes.float32, out_dtype=dtypes.float32)
    assert [source.array.pointer for source in traced.sources[1:]] == [rows.ctypes.data, columns.ctypes.data]
    function = lambda x: x + (columns**2).sum() + np.sort(columns) + columns[[1] * N]
    assert_array_equal(cn.gemm(A, B, epilogue=function, out_dtype=np.float32), function(X))


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x if x > 0 else 0, "np.where"),
        (lambda x: max(x, 0), "np.maximum"),
        (lambda x: math.exp(x), "NumPy's other functions"),
        (lambda x: x - x.max(-1, keepdims=True), "fed back"),
        (lambda x: np.sort(x), "np.sort cannot be fused"),
        (lambda x: x @ B.T, "matrix product"),
        (lambda x: x[::-1], "view"),
        (lambda x: x[x > 0], "np.where"),
    ],
)
def test_what_cannot_be_fused_raises_with_the_users_line(function, words):
    with pytest.raises(cn.CompileError, match=words) as caught:
        cn.gemm(A, B, epilogue=function)
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}:")


def test_captured_shapes_must_broadcast():
    for shape in (N + 1,), (2, M, N):
        with pytest.raises(cn.ShapeError, match=str(N)):
            cn.gemm(A, B, epilogue=lambda x, y: x + y, epilogue_args=(np.ones(shape),))


@pytest.mark.parametrize("op_class", ["simt", "tensorop", "wgmma"])
@pytest.mark.parametrize("axis", [0, 1])
def test_packed_weights_are_dequantised_on_the_way_to_any_main_loop(op_class, axis):
    a, codes = small_integers(M, 96), small_integers(96, 64, dtype=np.int8, low=0, high=15)
    scales, zeros = small_integers(3, 64) / 4, small_integers(64, dtype=np.uint8, low=6, high=9)
    function = lambda w: ((w - zeros).reshape(3, 32, 64) * scales[:, None]).reshape(96, 64)
    b, chosen = cn.pack(codes, cn.uint4, axis=axis), cn.GemmConfig(op_class=op_class, split_k=1)
    plan = cn.plan(a, b, prologue_b=function, out_dtype=np.float32, config=chosen)
    assert_array_equal(plan(a, b), a.astype(np.float32) @ function(codes))
    assert plan.workspace_bytes == 0


def test_both_prologues_take_arguments_batches_and_odd_sizes():
    a, b = normal(2, 19, 35), small_integers(35, 21, dtype=np.int8)
    kw = {
        "prologue_a": lambda x, s: x * s,
        "prologue_a_args": (normal(2, 1, 35),),
        "prologue_b": np.multiply,
        "prologue_b_args": (normal(21),),
    }
    assert_gemm_close(cn.gemm(a, b, **kw), a, b, **kw)


@pytest.mark.parametrize(
    ("dtype", "axis", "extent", "group"),
    [
        (cn.uint4, 0, (16, 200, 328), 8),
        (cn.int4, 1, (9, 192, 256), 128),
        (np.int8, 0, (9, 70, 99), 3),
        (np.int8, 1, (20, 80, 160), 32),
    ],
    ids=str,
)
def test_hopper_dequantises_weights_of_either_layout_in_registers(dtype, axis, extent, group):
    (m, n, k), rng = extent, np.random.default_rng(0)
    x, codes = rng.integers(-2, 3, (2, m, k)).astype(np.float16), rng.integers(0, 16, (k, n)) - 8 * (dtype != cn.uint4)
    divisors, zeros = 2.0 ** rng.integers(0, 3, (k // group, n)).astype(np.float16), rng.integers(0, 3, n, np.int8)
    weights = codes.astype(dtype, "FC"[axis]) if dtype == np.int8 else cn.pack(codes, dtype, axis=axis)
    function = lambda w: (w - zeros) / np.repeat(divisors, group, axis=0)  # not a number past the end of K
    config = cn.GemmConfig(op_class="wgmma", swap_operands=True)
    plan = cn.plan(x, weights, prologue_b=function, out_dtype=np.float32, config=config)
    assert "MmaMixedInput" in plan.explain()
    np.testing.assert_array_equal(plan(x, weights), x.astype(float) @ function(codes))
