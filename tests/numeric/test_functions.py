import cmath
import math

import numpy as np
import pytest
from support.arrays import normal

import cutlass_numba as cn
from cutlass_numba.numeric import NumericConverter, activation, convert
from cutlass_numba.numeric import complex as complex_math

cuda = cn.cuda
REFERENCES = {
    name: getattr(np, name)
    for name in (
        "real",
        "imag",
        "abs",
        "conj",
        "exp",
        "log",
        "log10",
        "sqrt",
        "sin",
        "cos",
        "tan",
        "sinh",
        "cosh",
        "tanh",
    )
}
REFERENCES |= {"arg": np.angle, "norm": lambda z: abs(z) ** 2, "proj": lambda z: z}


def each(functions, x, dtypes):
    @cn.jit
    def kernel(x, outs):
        i = cuda.grid(1)
        for function, out in zip(functions, outs, strict=True):
            out[i] = function(x[i])

    outs = tuple(np.zeros(len(x), dtype) for dtype in dtypes)
    kernel[len(x) // 32, 32](x, outs)
    return outs


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_agree_with_numpy_on_the_device_and_the_host(dtype):
    z = 2 * normal(64, dtype=dtype)
    z[:4] = [complex(-4, 0), complex(-4, -0.0), 1 + 1e-4j, 3j]
    functions = tuple(getattr(complex_math, name) for name in REFERENCES)
    for name, function, got in zip(REFERENCES, functions, each(functions, z, [dtype] * len(functions)), strict=True):
        want, bound = REFERENCES[name](z.astype(np.complex128)), 8 * np.finfo(dtype).eps
        np.testing.assert_allclose(got, want, rtol=bound, err_msg=name)
        np.testing.assert_allclose(list(map(function, z)), want, rtol=bound, err_msg=name)


def test_coarse_activations_keep_eleven_bits_in_their_tails_too():
    x = np.float32([*np.linspace(-4, 12, 1020), -1e30, 1e30, np.inf, np.nan])
    wide = x.astype(np.float64)
    with np.errstate(over="ignore"):
        wanted = {
            lambda x: activation.gelu(x, True): wide / 2 * np.vectorize(math.erfc)(-wide / math.sqrt(2)),
            lambda x: activation.sigmoid(5 * x, True): 1 / (1 + np.exp(-5 * wide)),
            lambda x: activation.exp(7 * x, True): np.exp(7 * wide),
        }
    functions = tuple(map(cn.device_function, wanted))
    for got, want in zip(each(functions, x, [np.float32] * 3), wanted.values(), strict=True):
        np.testing.assert_allclose(got, want, rtol=2**-11)


def test_the_slope_of_gelu_is_accurate_beside_its_two_terms_which_cancel_at_one_place():
    x = np.float32([*np.linspace(-4, 12, 1020), -1e30, 1e30, np.inf, np.nan])
    wide = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        terms = np.vectorize(math.erfc)(-wide / math.sqrt(2)) / 2, wide * np.exp(-(wide**2) / 2) / math.sqrt(2 * np.pi)
    functions = cn.device_function(lambda x: activation.gelu_slope(x, True)), activation.gelu_slope
    for got, bound in zip(each(functions, x, [np.float32] * 2), (2**-11, 2**-19), strict=True):
        assert (abs(got - sum(terms)) <= bound * sum(map(abs, terms)))[:-2].all()
        assert np.isnan(got[-2:]).all()


def test_polar_and_proj_follow_c99():
    assert cmath.isclose(complex_math.polar(2.0, 0.5), cmath.rect(2, 0.5))
    assert repr(complex(complex_math.proj(complex(np.nan, -np.inf)))) == "(inf-0j)"


def test_every_float16_converts_to_each_narrower_type_as_numpy_rounds_and_saturates():
    x, types = (
        np.arange(2**16, dtype=np.uint16).view(np.float16),
        (cn.float8_e4m3fn, cn.float8_e5m2, np.int8, np.uint8, cn.bfloat16),
    )
    limits = (-448, 448), (-57344, 57344), (-128, 127), (0, 255), (-np.inf, np.inf)
    functions = tuple(map(NumericConverter, types))
    with np.errstate(invalid="ignore"):
        for dtype, ends, got in zip(types, limits, each(functions, x, types), strict=True):
            want = x.astype(np.float32).clip(*ends)
            want = (np.rint(np.nan_to_num(want)) if np.dtype(dtype).kind in "iu" else want).astype(dtype)
            np.testing.assert_array_equal(got.astype(np.float32), want.astype(np.float32), err_msg=str(dtype))
            np.testing.assert_array_equal(convert(x, dtype).astype(np.float32), want.astype(np.float32))
    with cn.options(backend="emulator"):
        emulated = each(functions, x, types)
    assert [y.tobytes() for y in emulated] == [y.tobytes() for y in each(functions, x, types)]


def test_rounding_toward_zero_never_grows_a_magnitude():
    x = np.resize(np.array([1 + 2**-10 - 2**-20, -2.7, 1e6, 0.5], np.float32), 32)
    halves, integers = each(
        (NumericConverter(np.float16, "toward_zero"), NumericConverter(np.int8, "toward_zero")),
        x,
        (np.float16, np.int8),
    )
    assert (halves[:4].tolist(), integers[:4].tolist()) == ([1, -2.69921875, 65504, 0.5], [1, -2, 127, 0])


def test_blocks_take_turns_by_a_semaphore():
    @cn.jit
    def kernel(lock, digits):
        semaphore, block = cn.arch.Semaphore(cn.pointer_to(lock)), cuda.blockIdx.x
        semaphore.wait(3 - block)
        digits[cuda.threadIdx.x] = 10 * digits[cuda.threadIdx.x] + block + 1
        semaphore.release(4 - block)

    digits = np.zeros(64, np.int32)
    kernel[4, 64](np.zeros(1, np.int32), digits)
    assert (digits == 4321).all()
