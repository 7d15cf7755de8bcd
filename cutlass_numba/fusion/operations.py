"""The element-wise operations that can be fused: the type that each works in, and its device code."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import device_function, dtype_of, select
from cutlass_numba.dtypes import DType, is_complex, is_float, sizeof_bits
from cutlass_numba.errors import CompileError
from cutlass_numba.numeric import activation, convert, widened
from cutlass_numba.numeric import complex as complex_math
from cutlass_numba.numeric.random import random_bits


class Operation(NamedTuple):
    """`domain` has a letter for each kind of type that it works in: b, i, f or c. Others become the next one up.

    Its result has that type too, or if `gives` says so, is a "bool" or the type's "real" part.
    """

    function: Callable[..., Any]
    domain: str
    gives: str = "same"
    on_complex: Callable[..., Any] | None = None
    takes_coarse: bool = False


@device_function
def _log_add_exp(a: Any, b: Any) -> Any:
    return select(a == b, a + math.log(2), np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


@device_function
def _heaviside(x: Any, at_zero: Any) -> Any:
    return select(x == 0, at_zero, select(x != x, x, dtype_of(x).type(x > 0)))


@device_function
def _safe_divisor(b: Any) -> Any:
    """1 in place of the integers 0 and -1, by which the hardware's division is undefined or can overflow."""
    return select((b == 0) | (b == -1), 1, b)


@device_function
def _fmod(a: Any, b: Any) -> Any:
    """The remainder that has the sign of `a`."""
    if is_float(dtype_of(a)):
        return np.fmod(a, b)
    rest = a % _safe_divisor(b)
    return select((rest != 0) & ((a < 0) != (b < 0)), rest - b, rest)


@device_function
def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy's `divmod`, which gives 0 for an integer divided by 0."""
    if not is_float(dtype_of(a)):
        divisor = _safe_divisor(b)
        quotient = select(divisor == b, a // divisor, a * b)
        return quotient, a % divisor
    rest = np.fmod(a, b)
    wraps = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = select(b == 0, a / b, np.rint((a - rest) / b) - select(wraps, 1, 0))
    return quotient, select(wraps, rest + b, select(rest == 0, np.copysign(rest, b), rest))


@device_function
def _integer_power(base: Any, exponent: Any) -> Any:
    """A negative power is truncated, as in PyTorch."""
    vanishes = (exponent < 0) & (base != 1) & (base != -1)
    result = dtype_of(base).type(1)
    exponent = select(exponent < 0, exponent & 1, exponent)
    while exponent > 0:
        result = select(exponent & 1, result * base, result)
        base, exponent = base * base, exponent >> 1
    return select(vanishes, 0, result)


@device_function
def _power(a: Any, b: Any) -> Any:
    return math.pow(a, b) if is_float(dtype_of(a)) else _integer_power(a, b)


@device_function
def _complex_power(a: Any, b: Any) -> Any:
    return select(a == 0, dtype_of(a).type(b == 0), complex_math.exp(b * complex_math.log(a)))


@device_function
def _complex_rsqrt(x: Any) -> Any:
    return 1 / complex_math.sqrt(x)


@device_function
def _clamp(x: Any, low: Any, high: Any) -> Any:
    return np.minimum(np.maximum(x, low), high)


@device_function
def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return select(x * beta > threshold, x, np.log1p(np.exp(x * beta)) / beta)


@device_function
def _index(i: Any, extent: Any) -> Any:
    """A negative index counts from the end. One outside the axis stays, or becomes, negative."""
    return select(i < 0, i + extent, select(i < extent, i, -1))


@device_function
def _random_bits(seed: Any, row: Any, column: Any) -> Any:
    words = [(np.uint32(x), np.uint32(x >> 32)) for x in (seed, row)]
    return np.int64(random_bits(words[0], words[1], np.uint32(column)))


@device_function
def wrapped(x: Any, dtype: DType) -> Any:
    """NumPy's `astype`: a float is truncated on its way to an integer, and an integer wraps."""
    if not dtypes.is_integer(dtype):
        return convert(convert(x, dtype), widened(dtype))
    if is_float(dtype_of(x)) or is_complex(dtype_of(x)):
        x = convert(np.trunc(x.real), widened(dtype))  # past this type's range NumPy's result is undefined
    spare = sizeof_bits(widened(dtype)) - sizeof_bits(dtype)
    x = widened(dtype).type(x)
    return x << spare >> spare if dtype in dtypes.SIGNED else x & (1 << sizeof_bits(dtype)) - 1


def _ufuncs(names: str, domain: str, gives: str = "same") -> dict[str, Operation]:
    return {name: Operation(getattr(np, name), domain, gives) for name in names.split()}


def _device(function: Callable[..., Any], domain: str, gives: str = "same") -> Operation:
    return Operation(device_function(function), domain, gives)


OPERATIONS: dict[str, Operation] = {
    **_ufuncs("add subtract multiply negative positive square conjugate", "ifc"),
    **_ufuncs("divide reciprocal", "fc"),
    **_ufuncs("maximum minimum fmax fmin floor ceil trunc sign", "if"),
    **_ufuncs("bitwise_and bitwise_or bitwise_xor invert", "bi"),
    **_ufuncs("left_shift right_shift", "i"),
    **_ufuncs("equal not_equal", "bifc", "bool"),
    **_ufuncs("less less_equal greater greater_equal isnan isinf isfinite signbit", "if", "bool"),
    **_ufuncs("logical_and logical_or logical_xor logical_not", "b"),
    **_ufuncs("exp2 expm1 log2 log1p cbrt rint fabs hypot copysign nextafter", "f"),
    **_ufuncs("arcsin arccos arctan arctan2 arcsinh arccosh arctanh", "f"),
    **{
        name: Operation(getattr(np, name), "fc", on_complex=getattr(complex_math, name))
        for name in ("log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh")
    },
    **{
        name: Operation(getattr(activation, name), "f", takes_coarse=True)
        for name in ("sigmoid", "silu", "erf", "gelu", "gelu_tanh")
    },
    "exp": Operation(activation.exp, "fc", on_complex=complex_math.exp, takes_coarse=True),
    "gelu slope": Operation(activation.gelu_slope, "f", takes_coarse=True),
    "one plus erf": Operation(activation.one_plus_erf, "f", takes_coarse=True),
    "relu": Operation(activation.relu, "if"),
    "leaky_relu": _device(lambda x, slope: select(x > 0, x, x * slope), "f"),
    "elu": _device(lambda x, alpha: select(x > 0, x, alpha * np.expm1(x)), "f"),
    "softplus": Operation(_softplus, "f"),
    "mish": _device(lambda x: x * np.tanh(np.log1p(np.exp(x))), "f"),
    "log_sigmoid": _device(lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))), "f"),
    "hardsigmoid": _device(lambda x: _clamp(x + 3, 0, 6) / 6, "f"),
    "hardswish": _device(lambda x: x * _clamp(x + 3, 0, 6) / 6, "f"),
    "rsqrt": Operation(device_function(lambda x: 1 / np.sqrt(x)), "fc", on_complex=_complex_rsqrt),
    # These differ from `maximum`, `minimum`, `sqrt` and one another only in their gradients at corners.
    "clamp": Operation(_clamp, "if"),
    "hardtanh": Operation(_clamp, "if"),
    "clamp_min": Operation(np.maximum, "if"),
    "clamp_max": Operation(np.minimum, "if"),
    "root of squares": Operation(np.sqrt, "f"),
    "fmod": Operation(_fmod, "if"),
    "erfc": Operation(math.erfc, "f"),
    "tanh": Operation(activation.tanh, "fc", on_complex=complex_math.tanh, takes_coarse=True),
    "absolute": Operation(np.absolute, "ifc", "real", complex_math.abs),
    "real": Operation(complex_math.real, "ifc", "real"),
    "imag": Operation(complex_math.imag, "ifc", "real"),
    "angle": Operation(complex_math.arg, "fc", "real"),
    "power": Operation(_power, "ifc", on_complex=_complex_power),
    "logaddexp": Operation(_log_add_exp, "f"),
    "heaviside": Operation(_heaviside, "f"),
    "floor_divide": _device(lambda a, b: _divided(a, b)[0], "if"),
    "remainder": _device(lambda a, b: _divided(a, b)[1], "if"),
    "deg2rad": _device(lambda x: x * (math.pi / 180), "f"),
    "rad2deg": _device(lambda x: x * (180 / math.pi), "f"),
    "where": Operation(select, "bifc"),
    "unless zero": _device(lambda condition, x, y: select(condition != 0, x, y), "i"),
    "index": Operation(_index, "i"),
    "random bits": Operation(_random_bits, "i"),
}
ALIASES = {"radians": "deg2rad", "degrees": "rad2deg", "expit": "sigmoid"}
# What NumPy makes of arithmetic on booleans alone.
ON_BOOLEANS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}
ON_BOOLEANS |= {"fmax": "bitwise_or", "fmin": "bitwise_and", "clamp_min": "bitwise_or", "clamp_max": "bitwise_and"}
ON_BOOLEANS |= dict.fromkeys(("absolute", "floor", "ceil", "trunc"), "same")
# Steps that give their argument unchanged, and say how it is differentiated:
MARKS = (
    "detach",  # not at all
    "custom gradient",  # by an autograd.Function, whose rule a trace does not have
    "first of equals",  # the `max` or `min` that takes this in passes its gradient to one element, not to all equals
)


def rank(kind: DType | type) -> int:
    """0 to 3 for booleans, integers, floats and complex numbers."""
    if isinstance(kind, type):
        return (bool, int, float, complex).index(kind)
    return [kind == dtypes.boolean, dtypes.is_integer(kind), is_float(kind), is_complex(kind)].index(True)


@functools.cache
def _working_type(name: str, arrays: frozenset[DType], numbers: frozenset[type]) -> DType:
    domain, highest = OPERATIONS[name].domain, max(map(rank, arrays | numbers))
    if domain == "b":
        return dtypes.boolean
    letter = next((letter for letter in "bifc"[highest:] if letter in domain), None)
    if letter is None:
        raise CompileError(
            f"{name} is not defined for {('', '', 'floats', 'complex numbers')[highest]}; use astype or .real"
        )
    is_double = not arrays.isdisjoint((dtypes.float64, dtypes.complex128))
    if letter in "fc":
        return ((dtypes.float32, dtypes.float64), (dtypes.complex64, dtypes.complex128))[letter == "c"][is_double]
    if letter == "b":
        return dtypes.boolean
    common = np.result_type(*(widened(dtype) for dtype in arrays if dtype != dtypes.boolean), np.uint8)
    if common.kind != "f":
        return widened(common)
    # No integer type holds both uint64 and a signed one.
    if arrays.isdisjoint(dtypes.SIGNED):
        return dtypes.uint64
    return dtypes.float64 if "f" in domain else dtypes.int64


def working_type(name: str, kinds: list[Any]) -> DType:
    """NumPy's promotion of types and classes of Python number, with nothing in double unless an array is."""
    numbers = frozenset([kind for kind in kinds if isinstance(kind, type)])
    return _working_type(name, frozenset([kind for kind in kinds if not isinstance(kind, type)]), numbers)


def result_type(name: str, working: DType) -> DType:
    gives = OPERATIONS[name].gives
    return dtypes.boolean if gives == "bool" else dtypes.REAL_PART.get(working, working) if gives == "real" else working
