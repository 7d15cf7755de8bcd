"""The derivative of each operation. Where there is a choice, at corners and at large values, it is PyTorch's.

A rule takes the gradient of the result and the operation's arguments, and gives the gradient of each argument.
"""

import math
from collections.abc import Callable
from typing import Any

from cutlass_numba.dtypes import is_complex
from cutlass_numba.fusion.graph import Node, apply, combined
from cutlass_numba.fusion.numpy_library import where
from cutlass_numba.numeric.activation import GELU_CUBIC, GELU_SCALE, NORMAL_PEAK

#: None stops the gradient, where 0 sends zeros on. An argument past the end cannot be differentiated.
Gradients = tuple[Node | float | None, ...]
Derivative = Callable[..., Gradients]

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)


def conjugate(x: Node) -> Node:
    return apply("conjugate", x) if is_complex(x.dtype) else x


def _equal(x: Node, y: Any) -> Node:
    return apply("equal", x, y)


def _slope(slope: Callable[[Node], Node]) -> Derivative:
    """For a function of one argument, given its derivative."""
    return lambda g, x: (g * conjugate(slope(x)),)


def _run(run: Callable[[Node], Node]) -> Derivative:
    """The same, given one over its derivative."""
    return lambda g, x: (g / conjugate(run(x)),)


def _squared(name: str, x: Node) -> Node:
    return apply("square", apply(name, x))


def _sigmoid(x: Node) -> Node:
    y = apply("sigmoid", x)
    return (1 - y) * y


def _silu(x: Node) -> Node:
    y = apply("sigmoid", x)
    return y * (1 + x * (1 - y))


def _gelu_curvature(x: Node) -> Node:
    density = apply("exp", -0.5 * x * x) * NORMAL_PEAK
    return 2 * density - x * (x * density)


def _gelu_tanh(x: Node) -> Node:
    y = apply("sigmoid", x * (x * x * (2 * GELU_SCALE * GELU_CUBIC) + 2 * GELU_SCALE))
    return y + x * y * (1 - y) * (x * x * (6 * GELU_SCALE * GELU_CUBIC) + 2 * GELU_SCALE)


def _mish(x: Node) -> Node:
    y = apply("tanh", apply("softplus", x, 1, 20))
    return y + x * apply("sigmoid", x) * (1 - y * y)


def _elu(g: Node, x: Node, alpha: Node) -> Gradients:
    """The branch that is not taken stays finite, or its own derivative would be NaN."""
    return (where(x <= 0, g * alpha * apply("exp", where(x <= 0, x, 0)), g),)


def _absolute(g: Node, x: Node) -> Gradients:
    if is_complex(x.dtype):
        return (g * where(_equal(x, 0), 0, x / abs(x)),)
    return (g * where(apply("isnan", x), 0, apply("sign", x)),)


def _angle(g: Node, x: Node) -> Gradients:
    return (where(_equal(x, 0), 0, g * x * 1j / _squared("absolute", x)) if is_complex(x.dtype) else 0,)


def _maximum(g: Node, x: Node, y: Node) -> Gradients:
    shared = where(_equal(x, y), g * 0.5, g)
    return where(x < y, 0, shared), where(x > y, 0, shared)


def _either(g: Node, is_first: Node) -> Gradients:
    return where(is_first, g, 0), where(is_first, 0, g)


def _clamp(g: Node, x: Node, low: Node, high: Node) -> Gradients:
    inside, below, above = (x >= low) & (x <= high), (x < low) & (low < high), (x > high) | (high < low)
    return where(inside, g, 0), where(below, g, 0), where(above, g, 0)


def _power(g: Node, x: Node, y: Node) -> Gradients:
    of_base = where(_equal(y, 0), 0, g * conjugate(y * apply("power", x, y - 1)))
    is_flat = _equal(x, 0) & (apply("real", y) >= 0) & _equal(apply("imag", y), 0)
    return of_base, g * where(is_flat, 0, conjugate(apply("power", x, y) * apply("log", x)))


def literal_power(g: Node, x: Node, exponent: int) -> Gradients:
    if not exponent:
        return (0,)
    return (g * conjugate(exponent * combined("literal power", x.dtype, [x], detail=exponent - 1)),)


def _arctan2(g: Node, y: Node, x: Node) -> Gradients:
    squares = x * x + y * y
    scale = where(_equal(squares, 0), 0, 1 / squares)
    return g * x * scale, -g * y * scale


DERIVATIVES: dict[str, Derivative] = {
    **dict.fromkeys(("positive", "real", "convert", "astype", "first of equals"), lambda g, x: (g,)),
    **dict.fromkeys(("floor", "ceil", "trunc", "rint", "sign"), lambda g, x: (0,)),
    "detach": lambda g, x: (None,),
    "load": lambda g, table, offset, is_inside: (g, None, None),  # which is still to be added up at the offsets
    "filled": lambda g, x, like: (g, None),
    "where": lambda g, condition, x, y: (None, *_either(g, condition)),
    # Arithmetic
    "add": lambda g, x, y: (g, g),
    "subtract": lambda g, x, y: (g, -g),
    "multiply": lambda g, x, y: (g * conjugate(y), g * conjugate(x)),
    "divide": lambda g, x, y: (g / conjugate(y), -g * conjugate(x / y / y)),
    "floor_divide": lambda g, x, y: (None, None),
    "remainder": lambda g, x, y: (g, -g * apply("floor_divide", x, y)),
    "fmod": lambda g, x, y: (g, -g * apply("trunc", x / y)),
    "negative": lambda g, x: (-g,),
    "square": _slope(lambda x: 2 * x),
    "reciprocal": _slope(lambda x: -_squared("reciprocal", x)),
    "power": _power,
    "sqrt": _run(lambda x: 2 * apply("sqrt", x)),
    "rsqrt": _slope(lambda x: -0.5 * _squared("rsqrt", x) * apply("rsqrt", x)),
    "cbrt": _run(lambda x: 3 * _squared("cbrt", x)),
    "root of squares": lambda g, x: (where(_equal(x, 0), 0, g / (2 * apply("sqrt", where(_equal(x, 0), 1, x)))),),
    "hypot": lambda g, x, y: (g * (x / apply("hypot", x, y)), g * (y / apply("hypot", x, y))),
    "deg2rad": lambda g, x: (apply("deg2rad", g),),
    "rad2deg": lambda g, x: (apply("rad2deg", g),),
    # Signs, parts and choices
    "absolute": _absolute,
    "fabs": _absolute,
    "angle": _angle,
    "conjugate": lambda g, x: (conjugate(g),),
    "imag": lambda g, x: (g * 1j if is_complex(x.dtype) else None,),
    "copysign": lambda g, x, y: (g * where(_equal(x, 0), 0, apply("copysign", x, y) / x), 0),
    "nextafter": lambda g, x, y: (where(_equal(x, y), 0, g), 0),
    "heaviside": lambda g, x, at_zero: (None, where(_equal(x, 0), g, 0)),
    "maximum": _maximum,
    "minimum": lambda g, x, y: _maximum(g, y, x),
    "fmax": lambda g, x, y: _either(g, (x >= y) | apply("isnan", y)),
    "fmin": lambda g, x, y: _either(g, (x <= y) | apply("isnan", y)),
    "clamp": _clamp,
    "clamp_min": lambda g, x, low: (where(x >= low, g, 0), where(x < low, g, 0)),
    "clamp_max": lambda g, x, high: (where(x <= high, g, 0), where(x > high, g, 0)),
    # Exponentials and their kin
    "exp": _slope(lambda x: apply("exp", x)),
    "expm1": _slope(lambda x: apply("exp", x)),
    "exp2": _slope(lambda x: apply("exp2", x) * math.log(2)),
    "log": _run(lambda x: x),
    "log1p": _run(lambda x: x + 1),
    "log2": _run(lambda x: x * math.log(2)),
    "log10": _run(lambda x: x * math.log(10)),
    "logaddexp": lambda g, x, y: (g * apply("sigmoid", x - y), g * apply("sigmoid", y - x)),
    **dict.fromkeys(("erf", "one plus erf"), _slope(lambda x: apply("exp", -x * x) * _TWO_BY_ROOT_PI)),
    "erfc": _slope(lambda x: apply("exp", -x * x) * -_TWO_BY_ROOT_PI),
    "sin": _slope(lambda x: apply("cos", x)),
    "cos": _slope(lambda x: -apply("sin", x)),
    "tan": _slope(lambda x: 1 + _squared("tan", x)),
    "sinh": _slope(lambda x: apply("cosh", x)),
    "cosh": _slope(lambda x: apply("sinh", x)),
    "tanh": _slope(lambda x: 1 - _squared("tanh", x)),
    "arcsin": _slope(lambda x: apply("rsqrt", 1 - x * x)),
    "arccos": _slope(lambda x: -apply("rsqrt", 1 - x * x)),
    "arctan": _run(lambda x: x * x + 1),
    "arctan2": _arctan2,
    "arcsinh": _slope(lambda x: apply("rsqrt", x * x + 1)),
    "arccosh": _slope(lambda x: apply("rsqrt", x * x - 1)),
    "arctanh": _run(lambda x: 1 - x * x),
    # Activations
    "relu": lambda g, x: (where(x <= 0, 0, g),),
    "leaky_relu": lambda g, x, slope: (where(x > 0, g, g * slope), where(x > 0, 0, g * x)),
    "hardtanh": lambda g, x, low, high: (where((x <= low) | (x >= high), 0, g),),
    "hardsigmoid": lambda g, x: (where((x > -3) & (x < 3), g / 6, 0),),
    "hardswish": lambda g, x: (where(x <= -3, 0, where(x < 3, g * (x / 3 + 0.5), g)),),
    "softplus": lambda g, x, beta, threshold: (where(x * beta > threshold, g, g * apply("sigmoid", x * beta)),),
    "elu": _elu,
    "sigmoid": _slope(_sigmoid),
    "log_sigmoid": _slope(lambda x: apply("sigmoid", -x)),
    "silu": _slope(_silu),
    "gelu": _slope(lambda x: apply("gelu slope", x)),
    "gelu slope": _slope(_gelu_curvature),
    "gelu_tanh": _slope(_gelu_tanh),
    "mish": _slope(_mish),
}
