"""Python's built-in functions, `math` and NumPy's ufuncs, on run-time values."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_numba.compiler.specialiser.values import (
    BOOL,
    C128,
    F32,
    F64,
    I32,
    I64,
    PART,
    U32,
    Foreign,
    Range,
    Value,
    kind_of,
    promote,
)
from cutlass_numba.compiler.trees import describe
from cutlass_numba.errors import CompileError

Function = Callable[..., Any]  # takes the emitter first

_BINARY = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "true_divide": "truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "power": "pow",
    "left_shift": "lshift",
    "right_shift": "rshift",
    "bitwise_and": "and_",
    "bitwise_or": "or_",
    "bitwise_xor": "xor",
    "less": "lt",
    "less_equal": "le",
    "greater": "gt",
    "greater_equal": "ge",
    "equal": "eq",
    "not_equal": "ne",
}
_UNARY = {"negative": "neg", "positive": "pos", "invert": "invert", "absolute": "abs", "logical_not": "not_"}
# NumPy's name, and libdevice's where it differs
_LIBDEVICE = {
    **{name: name for name in "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh".split()},  # noqa: SIM905
    **{name: name for name in ("floor", "ceil", "trunc", "rint", "fabs", "hypot", "copysign", "nextafter")},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
}
_KEEPS_INTEGERS = ("floor", "ceil", "trunc")


def _float_function(name: str) -> Function:
    def function(emitter: Any, *args: Any) -> Any:
        kind, weak = promote(*map(kind_of, args))
        if kind.family in "biu" and name in _KEEPS_INTEGERS:
            return args[0]
        if kind.family in "cs":
            raise CompileError(f"{name} of a {kind} is not a built-in; see cutlass_numba.numeric")
        kind = kind if kind.family == "f" else F64 if kind.bits >= 32 else F32
        wide = F64 if kind is F64 else F32
        result = emitter.libdevice(name, wide, weak, *(emitter.cast(x, wide).ref for x in args))
        return result if wide is kind else emitter.cast(result, kind)

    return function


def _range(emitter: Any, *bounds: Any) -> Range:
    return emitter.range(bounds)


def _int(emitter: Any, x: Value) -> Value:
    kind = I64 if x.kind is U32 or x.kind.bits == 64 else I32
    return Value(kind, emitter.converted(x, kind), True)


def _rounded(name: str) -> Function:
    return lambda emitter, x: _int(emitter, x if x.kind.family in "biu" else _float_function(name)(emitter, x))


def _complex(emitter: Any, real: Any, imag: Any = 0) -> Value:
    kind = promote(kind_of(real), kind_of(imag))[0]
    if kind in PART:
        return real + imag * 1j
    part = F32 if kind is F32 else PART[C128]
    return emitter.make_complex(emitter.cast(real, part), emitter.cast(imag, part))


def _extreme(better: Any) -> Function:
    return lambda emitter, *args: emitter.extreme(better, args if len(args) > 1 else emitter.items(args[0]))


def _logical(op: Any, empty: bool) -> Function:
    return lambda emitter, items: functools.reduce(op, map(emitter.truth, emitter.items(items)), empty)


def _len(emitter: Any, x: Any) -> Any:
    return x.shape[0] if type(x) is Foreign else len(x)


def _reversed(emitter: Any, x: Any) -> Any:
    if type(x) is not Range:
        return reversed(x)
    last = x.start + (x.stop - x.start - (1 if x.step > 0 else -1)) // x.step * x.step
    return Range(last, x.start - x.step, -x.step, x.rolled)


def _fmod(emitter: Any, a: Any, b: Any) -> Any:
    if promote(kind_of(a), kind_of(b))[0].family == "f":
        return _float_function("fmod")(emitter, a, b)
    rest = abs(a) % abs(b)
    return emitter.choose(a < 0, -rest, rest)


def _ignoring_nan(better: Any) -> Function:
    def function(emitter: Any, a: Any, b: Any) -> Any:
        kind, weak = promote(kind_of(a), kind_of(b))
        if kind in (F32, F64):
            name = "fmax" if better is operator.gt else "fmin"
            return emitter.libdevice(name, kind, weak, emitter.operand(a, kind), emitter.operand(b, kind))
        return emitter.choose(better(b, a) | (a != a), b, a)

    return function


def _sign(emitter: Any, x: Value) -> Any:
    one = emitter.cast(1, x.kind)
    return emitter.choose(x > 0, one, emitter.choose(x < 0, -one, x))  # type: ignore[operator]


def _signbit(emitter: Any, x: Any) -> Any:
    return (x.view(f"i{x.kind.bits // 8}") if x.kind.family == "f" else x) < 0


def _is_infinite(emitter: Any, x: Any) -> Any:
    return abs(x) == math.inf if x.kind.family == "f" else False


def _is_finite(emitter: Any, x: Any) -> Any:
    return abs(x) < math.inf if x.kind.family == "f" else True


def _clip(emitter: Any, x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else emitter.call(np.maximum, (x, low), {})
    return x if high is None else emitter.call(np.minimum, (x, high), {})


def _operator(op: Any) -> Function:
    return lambda emitter, *args: emitter.operate(op, *args) if len(args) == 2 else emitter.operate_on(op, *args)


def _refuse_round(emitter: Any, x: Value, digits: Any = None) -> Any:
    if digits is not None:
        raise CompileError(f"round({describe(x)}, {digits}) is not supported; scale, round and scale back")
    return _rounded("rint")(emitter, x)


# These apply when an argument is known only at run time.
FUNCTIONS: dict[Any, Function] = {
    range: _range,
    len: _len,
    reversed: _reversed,
    bool: lambda emitter, x: emitter.truth(x),
    int: _int,
    float: lambda emitter, x: x if x.kind is F32 else Value(F64, emitter.converted(x, F64), True),
    complex: _complex,
    round: _refuse_round,
    pow: _operator(operator.pow),
    divmod: lambda emitter, a, b: (a // b, a % b),
    min: _extreme(operator.lt),
    max: _extreme(operator.gt),
    any: _logical(operator.or_, False),
    all: _logical(operator.and_, True),
    **{getattr(operator, name): _operator(getattr(operator, name)) for name in (*_BINARY.values(), *_UNARY.values())},
    **{getattr(np, name): _operator(getattr(operator, op)) for name, op in (_BINARY | _UNARY).items()},
    **{getattr(np, name): _float_function(symbol) for name, symbol in _LIBDEVICE.items()},
    **{
        getattr(math, name): _float_function(name)
        for name in (*_LIBDEVICE.values(), "erf", "erfc", "pow")
        if name != "rint"
    },
    **{getattr(math, name): _rounded(name) for name in _KEEPS_INTEGERS},
    **dict.fromkeys((math.isnan, np.isnan), lambda emitter, x: x != x),
    **dict.fromkeys((math.isinf, np.isinf), _is_infinite),
    **dict.fromkeys((math.isfinite, np.isfinite), _is_finite),
    math.prod: lambda emitter, items, start=1: functools.reduce(operator.mul, items, start),
    np.minimum: lambda emitter, *args: emitter.extreme(operator.lt, args, keep_nan=True),
    np.maximum: lambda emitter, *args: emitter.extreme(operator.gt, args, keep_nan=True),
    np.fmin: _ignoring_nan(operator.lt),
    np.fmax: _ignoring_nan(operator.gt),
    np.fmod: _fmod,
    np.sign: _sign,
    np.signbit: _signbit,
    np.square: lambda emitter, x: x * x,
    np.reciprocal: lambda emitter, x: emitter.cast(1 / x, x.kind),
    np.conjugate: lambda emitter, x: x.conjugate(),
    np.real: lambda emitter, x: x.real,
    np.imag: lambda emitter, x: x.imag,
    np.logical_and: lambda emitter, a, b: emitter.cast(a, BOOL) & emitter.cast(b, BOOL),
    np.logical_or: lambda emitter, a, b: emitter.cast(a, BOOL) | emitter.cast(b, BOOL),
    np.logical_xor: lambda emitter, a, b: emitter.cast(a, BOOL) ^ emitter.cast(b, BOOL),
    np.where: lambda emitter, condition, a, b: emitter.choose(condition, a, b),
    np.clip: _clip,
}
