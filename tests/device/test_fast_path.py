"""A repeated call skips the long path, and still sees everything that can differ from the call before."""

import functools
import gc
import random
import types
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.arrays import small_integers
from support.paths import misaligned, repeats, warmed

import cutlass_numba as cn

A, B, BIAS = small_integers(16, 16), small_integers(16, 16, seed=1), small_integers(16, seed=2)
PRODUCT = A.astype(float) @ B
GAIN = 2.0


@pytest.fixture
def served():
    with repeats() as found:
        yield found


@pytest.mark.parametrize("planned", [False, True])
def test_other_arrays_and_scalars_of_the_same_kind_take_the_fast_path(served, planned):
    call = cn.plan(A, B, BIAS) if planned else cn.gemm
    warmed(lambda: call(A, B, BIAS, alpha=2.0, beta=1.0), served)
    before = len(served)
    assert_array_equal(call(B, A, -BIAS, alpha=0.5, beta=3.0), 0.5 * (B.astype(float) @ A) - 3 * BIAS)
    assert len(served) == before + 1


def test_an_epilogue_with_nothing_to_multiply_takes_the_fast_path(served):
    warmed(lambda: cn.gemm(A[:, :0], B[:0], A, epilogue=np.negative), served)
    before = len(served)
    assert_array_equal(cn.gemm(A[:, :0], B[:0], B, epilogue=np.negative), -B)
    assert len(served) == before + 1


def test_whatever_changes_the_kernel_leaves_the_fast_path(served):
    warmed(lambda: cn.gemm(A, B, BIAS), served)
    nan = np.full_like(A, np.nan)
    for _ in range(3):
        assert_array_equal(cn.gemm(A, B.T, BIAS), A @ B.T + BIAS)
        assert_array_equal(cn.gemm(misaligned(A), B, BIAS), PRODUCT + BIAS)
        assert_array_equal(cn.gemm(A, B, BIAS[:, None]), PRODUCT + BIAS[:, None])
        assert_array_equal(cn.gemm(nan, B, BIAS, alpha=0), np.broadcast_to(BIAS, A.shape))
        assert_array_equal(cn.gemm(A, B), PRODUCT)
    with pytest.raises(cn.ShapeError, match="c has shape"):
        cn.gemm(A, B, BIAS[:3])


def test_an_integer_alpha_is_still_held_to_the_accumulators_range(served):
    a = np.ones((16, 16), np.int8)
    warmed(lambda: cn.gemm(a, a, alpha=2), served)
    with pytest.raises(cn.DTypeError, match="range"):
        cn.gemm(a, a, alpha=2**31)


def test_the_workspace_and_several_results_are_made_anew(served):
    call = functools.partial(cn.gemm, epilogue=lambda x: (x, x.sum(-1)), out_dtype=np.float32)
    warmed(lambda: call(A, B), served)
    first, second = call(A, B), call(B, A)
    assert_array_equal(first[1], PRODUCT.sum(-1))
    assert_array_equal(second[0], B.astype(float) @ A)
    assert_array_equal(first[0], PRODUCT)


def test_packed_operands_take_the_fast_path_unless_their_packing_differs(served):
    codes, a = small_integers(32, 16, dtype=np.int8), small_integers(16, 32, dtype=np.int8)
    left, right = cn.pack(a, cn.int4), cn.pack(codes, cn.int4, axis=0)
    warmed(lambda: cn.gemm(left, right), served)
    assert_array_equal(cn.gemm(left, cn.pack(-codes, cn.int4, axis=0)), a.astype(int) @ -codes)
    assert_array_equal(cn.gemm(left, cn.Packed(right.data, cn.uint4, 0, 32)), a.astype(int) @ (codes & 15))


def test_an_out_that_comes_to_overlap_an_input_is_noticed(served):
    """Large enough for several tiles, so that one block would overwrite what another has yet to read."""
    config, size = cn.GemmConfig(op_class="tensorop", threadblock=(32, 32, 32)), 160
    x, y, c, out = (small_integers(size, size, seed=seed) for seed in range(4))
    expected = x.astype(float) @ y + c
    warmed(lambda: cn.gemm(x, y, c, out=out, config=config), served)
    for name in "abc":
        given = {"a": x.copy(), "b": y.copy(), "c": c.copy()}
        assert_array_equal(cn.gemm(**given, out=given[name], config=config), expected)
    both = np.concatenate([c, c[:8]])
    assert_array_equal(cn.gemm(x, y, both[:size], out=both[8:], config=config), expected)
    out.flags.writeable = False
    with pytest.raises(cn.ShapeError, match="read-only"):
        cn.gemm(x, y, c, out=out, config=config)


def test_the_fast_path_keeps_no_array_alive(served):
    a, bias = A.copy(), BIAS.copy()
    warmed(lambda: cn.gemm(a, B, epilogue=lambda x, bias: x + bias, epilogue_args=(bias,)), served)
    watched = weakref.ref(a), weakref.ref(bias)
    a = bias = None
    gc.collect()
    assert [reference() for reference in watched] == [None, None]


def test_a_plan_takes_new_arrays_and_numbers_as_arguments_on_the_fast_path(served):
    plan = cn.plan(A, B, epilogue=lambda x, bias, scale: x * scale + bias, epilogue_args=(BIAS, 2.0))
    scales = iter([3.0, 4.0, 5.0, 6.0])
    warmed(lambda: plan(A, B, epilogue_args=(BIAS.copy(), next(scales))), served, times=4)
    before = len(served)
    assert_array_equal(plan(A, B, epilogue_args=(-BIAS, -0.5)), PRODUCT * -0.5 - BIAS)
    assert len(served) == before + 1
    assert_array_equal(plan(A, B), PRODUCT * 2 + BIAS)


def test_two_arguments_that_were_once_one_array_are_told_apart(served):
    call = functools.partial(cn.gemm, A, B, epilogue=lambda x, p, q: x * p + q)
    warmed(lambda: call(epilogue_args=(BIAS, BIAS)), served)
    assert_array_equal(call(epilogue_args=(BIAS, -BIAS)), PRODUCT * BIAS - BIAS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * s if s < 7 else x * 1.0,
        lambda x, s: x * (s + 1),
        lambda x, s: x * min(s, 7.0),
        lambda x, s: x * (s if s != 8 else 1.0),
        lambda x, s: x * np.float32(s),
    ],
)
def test_a_number_that_a_function_looks_at_is_never_passed_straight_on(served, function):
    for scale in 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 9.0:
        assert_array_equal(cn.gemm(A, B, epilogue=function, epilogue_args=(scale,)), function(PRODUCT, scale))


class Scaled:
    shared = 2.0

    def __init__(self):
        self.scale, self.inner = 2.0, types.SimpleNamespace(scale=2.0)

    @property
    def derived(self):
        return self.inner.scale

    def __call__(self, x):
        return x * self.scale


def helper(x):
    return x * GAIN


def in_a_closure():
    scale = 2.0

    def change():
        nonlocal scale
        scale = 3.0

    return lambda x: x * scale, change


def on_an_object(function, owner=lambda held: held, name="scale"):
    held = Scaled()
    return function(held), lambda: setattr(owner(held), name, 3.0)


def in_a_container(held, key):
    return lambda x: x * held[key], lambda: held.__setitem__(key, 3.0)


class Stack(list):
    pass


class Configured(type):
    @property
    def scale(cls):
        return GAIN


class Dynamic(metaclass=Configured):
    pass


@functools.wraps(cn.math.relu)
def disguised(x):
    return x * GAIN


def in_a_default():
    function = lambda x, scale=2.0: x * scale
    return function, lambda: setattr(function, "__defaults__", (3.0,))


HIDING_PLACES = {
    "closure": in_a_closure,
    "global of a helper": lambda: (lambda x: helper(x), lambda: globals().update(GAIN=3.0)),
    "attribute": lambda: on_an_object(lambda held: lambda x: x * held.scale),
    "callable object": lambda: on_an_object(lambda held: held),
    "method": lambda: on_an_object(lambda held: held.__call__),
    "property": lambda: on_an_object(lambda held: lambda x: x * held.derived, lambda held: held.inner),
    "class": lambda: on_an_object(lambda held: lambda x: x * held.shared, type, "shared"),
    "partial": lambda: on_an_object(lambda held: functools.partial(lambda own, x: x * own.scale, held)),
    "list": lambda: in_a_container([2.0], 0),
    "dictionary": lambda: in_a_container({"scale": 2.0}, "scale"),
    "default": in_a_default,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_value_that_changes_is_seen_wherever_the_function_finds_it(served, place, monkeypatch):
    monkeypatch.setitem(globals(), "GAIN", 2.0)
    monkeypatch.setattr(Scaled, "shared", 2.0)
    function, change = HIDING_PLACES[place]()
    warmed(lambda: cn.gemm(A, B, epilogue=function), served)
    change()
    assert_array_equal(cn.gemm(A, B, epilogue=function), 3 * PRODUCT)


@pytest.mark.parametrize(
    "function", [lambda x, held: x * held[0], lambda x, held: x * Dynamic.scale, lambda x, held: disguised(x)]
)
def test_a_value_that_changes_is_seen_behind_a_builtin_base_a_metaclass_or_a_borrowed_name(
    served, function, monkeypatch
):
    held = Stack([2.0])
    for value in 2.0, 2.0, 2.0, 3.0:
        held[0] = value
        monkeypatch.setitem(globals(), "GAIN", value)
        assert_array_equal(cn.gemm(A, B, epilogue=function, epilogue_args=(held,)), value * PRODUCT)


def test_a_captured_array_is_read_anew_whether_the_kernel_or_the_host_reads_it(served):
    scale = np.ones(16, np.float16)
    for function in (lambda x: x * scale), (lambda x: x * float(scale[0])), (lambda x: x * np.sort(scale)):
        for value in range(1, 6):
            scale[:] = value
            assert_array_equal(cn.gemm(A, B, epilogue=function), value * PRODUCT)


def test_a_function_with_a_state_of_its_own_is_run_every_time(served, tmp_path):
    counter, log, path = iter(range(1, 100)), [], tmp_path / "scale"

    def logged(x):
        log.append(None)
        return x * len(log)

    def imported(x):
        import random

        return x * random.randint(1, 9)

    drawing = (lambda x: x * random.randint(1, 9)), (lambda x: x * np.random.randint(1, 10)), imported
    for function in (lambda x: x * next(counter)), logged, (lambda x: x * float(np.loadtxt(path))), *drawing:
        results = set()
        for value in range(8):
            random.seed(value), np.random.seed(value), path.write_text(str(value))
            results.add(cn.gemm(A, B, epilogue=function).tobytes())
        assert len(results) > 3 and not served


def test_a_kernel_of_ones_own_takes_the_fast_path_and_sees_its_arguments_and_globals_change(served, monkeypatch):
    @cn.jit
    def fill(out, pair):
        for i in range(out.shape[0]):
            out[i] = pair[0][i] * pair[1] * GAIN

    x, out = np.arange(8.0), np.zeros(8)
    warmed(lambda: fill[1, 1](out, (x, 1.0)), served)
    before = len(served)
    fill[1, 1](out, (-x, 0.5))
    assert out.tolist() == (-x).tolist() and len(served) == before + 1
    fill[1, 1](out[:4], (x[::2], 1.0))
    assert out.tolist() == [0, 4, 8, 12, -4, -5, -6, -7]
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    fill[1, 1](out, (x, 1.0))
    assert out.tolist() == (3 * x).tolist()
