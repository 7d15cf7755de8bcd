"""Activation functions of one float32 or float64 in device code.

They are accurate to a few ulps. With `coarse`, a float32 keeps 11 bits, and a result below 2**-126 may be 0.
"""

import math
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.arch.approximate import fast_exp2, fast_tanh
from cutlass_numba.compiler import device_function, dtype_of, fma, inline_ptx, select, unroll

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715
ROOT_HALF, NORMAL_PEAK = math.sqrt(0.5), 1 / math.sqrt(2 * math.pi)

# log2(erfc(x)) / x as a polynomial, from its highest power. This minimax fit gives erfc to 1.2e-4 of itself from 0 to
# 2.3, and to 7e-4 up to 3.5, where it is 7e-7. It falls for ever, so a large x needs no clamp.
_LOG_ERFC = (-0.0017507596, 0.023013556, -0.13613553, -0.92793668, -1.6256859)

_reciprocal = inline_ptx("rcp.approx.f32 $0, $1;", "=f,f", pure=True)  # within one ulp
_flushed_reciprocal = inline_ptx("rcp.approx.ftz.f32 $0, $1;", "=f,f", pure=True)


def _is_single(x: Any) -> bool:
    return dtype_of(x) == dtypes.float32


@device_function
def relu(x: Any, coarse: bool = False) -> Any:
    """NaN stays NaN."""
    return select(x < 0, 0, x)


@device_function
def tanh(x: Any, coarse: bool = False) -> Any:
    return fast_tanh(x) if coarse and _is_single(x) else np.tanh(x)


@device_function
def exp(x: Any, coarse: bool = False) -> Any:
    return fast_exp2(x * math.log2(math.e)) if coarse and _is_single(x) else np.exp(x)


@device_function
def sigmoid(x: Any, coarse: bool = False) -> Any:
    if coarse and _is_single(x):
        return _flushed_reciprocal(1 + exp(-x, coarse))
    denominator = 1 + np.exp(-x)
    return _reciprocal(denominator) if _is_single(x) else 1 / denominator


@device_function
def silu(x: Any, coarse: bool = False) -> Any:
    if coarse and _is_single(x):
        half = 0.5 * x
        return fma(half, fast_tanh(half), half)
    return x * sigmoid(x)


@device_function
def erf(x: Any, coarse: bool = False) -> Any:
    return math.erf(x)


@device_function
def _tail(size: Any, scale: float, log2_factor: float) -> Any:
    """`2**log2_factor * erfc(scale * size)`, coarsely. Both constants are folded into the polynomial."""
    slope = _LOG_ERFC[0] * scale ** len(_LOG_ERFC)
    for i in unroll(1, len(_LOG_ERFC)):
        slope = fma(size, slope, _LOG_ERFC[i] * scale ** (len(_LOG_ERFC) - i))
    return fast_exp2(fma(size, slope, log2_factor))


@device_function
def one_plus_erf(x: Any, coarse: bool = False) -> Any:
    """Without the cancellation that the sum has for a negative `x`."""
    if not (coarse and _is_single(x)):
        return math.erfc(-x)
    tail = _tail(abs(x), 1.0, 0.0)
    return select(x < 0, tail, 2 - tail)


@device_function
def gelu(x: Any, coarse: bool = False) -> Any:
    if not (coarse and _is_single(x)):
        return 0.5 * x * math.erfc(-x * ROOT_HALF)
    tail = _tail(abs(x), ROOT_HALF, -1.0)
    return x * select(x < 0, tail, 1 - tail)


@device_function
def gelu_slope(x: Any, coarse: bool = False) -> Any:
    """Its values at `x` and `-x` add up to 1."""
    if not (coarse and _is_single(x)):
        return 0.5 * math.erfc(-x * ROOT_HALF) + x * (np.exp(-0.5 * x * x) * NORMAL_PEAK)
    density = fast_exp2(fma(x * x, -0.5 * math.log2(math.e), math.log2(NORMAL_PEAK)))
    lower = fma(-abs(x), density, _tail(abs(x), ROOT_HALF, -1.0))
    return select(x < 0, lower, 1 - lower)


@device_function
def gelu_tanh(x: Any, coarse: bool = False) -> Any:
    inner = x * fma(x * x, GELU_SCALE * GELU_CUBIC, GELU_SCALE)
    if coarse and _is_single(x):
        half = 0.5 * x
        return fma(half, fast_tanh(inner), half)
    return x * sigmoid(2 * inner)
