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
def _divided(a: Any, b: Any) -> tuple[Any, Any]:
    """NumPy's `divmod`, which gives 0 for an integer divided by 0."""
    if not is_float(dtype_of(a)):
        divisor = select(b == 0, 1, b)
        return select(b == 0, (0, 0), (a // divisor, a % divisor))
    rest = np.fmod(a, b)
    wraps = (rest != 0) & ((b < 0) != (rest < 0))
    quotient = select(b == 0, a / b, np.rint((a - rest) / b) - select(wraps, 1, 0))
    return quotient, select(wraps, rest + b, select(rest == 0, np.copysign(rest, b), rest))


@device_function
def _integer_power(base: Any, exponent: Any) -> Any:
    result = dtype_of(base).type(1)
    while exponent > 0:
        result = select(exponent & 1, result * base, result)
        base, exponent = base * base, exponent >> 1
    return result


@device_function
def _power(a: Any, b: Any) -> Any:
    return math.pow(a, b) if is_float(dtype_of(a)) else _integer_power(a, b)


@device_function
def _complex_power(a: Any, b: Any) -> Any:
    return select(a == 0, dtype_of(a).type(b == 0), complex_math.exp(b * complex_math.log(a)))


@device_function
def wrapped(x: Any, dtype: DType) -> Any:
    """NumPy's `astype`: a float is truncated on its way to an integer, and an integer wraps."""
    if not dtypes.is_integer(dtype):
        return convert(convert(x, dtype), widened(dtype))
    if is_float(dtype_of(x)) or is_complex(dtype_of(x)):
        return convert(convert(np.trunc(x.real), dtype), widened(dtype))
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
    **_ufuncs("maximum minimum fmax fmin floor ceil trunc sign fmod", "if"),
    **_ufuncs("bitwise_and bitwise_or bitwise_xor invert", "bi"),
    **_ufuncs("left_shift right_shift", "i"),
    **_ufuncs("equal not_equal", "bifc", "bool"),
    **_ufuncs("less less_equal greater greater_equal isnan isinf isfinite signbit", "if", "bool"),
    **_ufuncs("logical_and logical_or logical_xor logical_not", "b"),
    **_ufuncs("exp2 expm1 log2 log1p cbrt rint fabs hypot copysign nextafter", "f"),
    **_ufuncs("arcsin arccos arctan arctan2 arcsinh arccosh arctanh", "f"),
    **{
        name: Operation(getattr(np, name), "fc", on_complex=getattr(complex_math, name))
        for name in ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh")
    },
    **{
        name: Operation(getattr(activation, name), "f", takes_coarse=True)
        for name in ("sigmoid", "silu", "erf", "gelu", "gelu_tanh")
    },
    "relu": Operation(activation.relu, "if"),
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
}
ALIASES = {"radians": "deg2rad", "degrees": "rad2deg", "expit": "sigmoid"}
# What NumPy makes of arithmetic on booleans alone.
ON_BOOLEANS = {"add": "bitwise_or", "maximum": "bitwise_or", "multiply": "bitwise_and", "minimum": "bitwise_and"}


def _rank(kind: Any) -> int:
    if isinstance(kind, type):
        return (bool, int, float, complex).index(kind)
    return 3 if is_complex(kind) else 2 if is_float(kind) else int(kind != dtypes.boolean)


@functools.cache
def _working_type(name: str, arrays: frozenset[DType], numbers: frozenset[type]) -> DType:
    domain, rank = OPERATIONS[name].domain, max(map(_rank, arrays | numbers))
    if domain == "b":
        return dtypes.boolean
    letter = next((letter for letter in "bifc"[rank:] if letter in domain), None)
    if letter is None:
        raise CompileError(
            f"{name} is not defined for {('', '', 'floats', 'complex numbers')[rank]}; use astype or .real"
        )
    is_double = not arrays.isdisjoint((dtypes.float64, dtypes.complex128))
    if letter in "fc":
        return ((dtypes.float32, dtypes.float64), (dtypes.complex64, dtypes.complex128))[letter == "c"][is_double]
    if letter == "b":
        return dtypes.boolean
    common = np.result_type(*(widened(dtype) for dtype in arrays if dtype != dtypes.boolean), np.uint8)
    return dtypes.int64 if common.kind == "f" else widened(common)


def working_type(name: str, kinds: list[Any]) -> DType:
    """NumPy's promotion of types and classes of Python number, with nothing in double unless an array is."""
    numbers = frozenset([kind for kind in kinds if isinstance(kind, type)])
    return _working_type(name, frozenset([kind for kind in kinds if not isinstance(kind, type)]), numbers)


def result_type(name: str, working: DType) -> DType:
    gives = OPERATIONS[name].gives
    return dtypes.boolean if gives == "bool" else dtypes.REAL_PART.get(working, working) if gives == "real" else working
