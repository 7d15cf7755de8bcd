"""CUTLASS's functions of a complex number, for one scalar in device code or in plain Python.

Each keeps the precision of its argument, and has NumPy's branch cuts.
"""

import builtins
import math
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import device_function, dtype_of, select

__all__ = [
    "abs",
    "arg",
    "conj",
    "cos",
    "cosh",
    "exp",
    "from_real",
    "imag",
    "log",
    "log10",
    "norm",
    "norm_accumulate",
    "polar",
    "proj",
    "real",
    "sin",
    "sinh",
    "sqrt",
    "tan",
    "tanh",
]


@device_function
def _made(real: Any, imag: Any) -> Any:
    return (np.complex64 if dtype_of(real) == dtypes.float32 else np.complex128)(complex(real, imag))


@device_function
def _scaled(factor: Any, x: Any) -> Any:
    """A zero stays zero, even where the factor has overflowed."""
    return select(x == 0, x, factor * x)


@device_function
def real(z: Any) -> Any:
    return z.real


@device_function
def imag(z: Any) -> Any:
    return z.imag


@device_function
def conj(z: Any) -> Any:
    return z.conjugate()


@device_function
def abs(z: Any) -> Any:
    """The magnitude, with no overflow on the way."""
    return np.hypot(z.real, z.imag)


@device_function
def arg(z: Any) -> Any:
    """The phase, from -pi to pi."""
    return np.arctan2(z.imag, z.real)


@device_function
def norm(z: Any) -> Any:
    """The square of the magnitude."""
    return z.real * z.real + z.imag * z.imag


@device_function
def norm_accumulate(z: Any, total: Any) -> Any:
    return total + norm(z)


@device_function
def from_real(x: Any) -> Any:
    return _made(x * 1.0, dtype_of(x * 1.0).type(0))


@device_function
def polar(magnitude: Any, phase: Any = 0) -> Any:
    phase = dtype_of(magnitude * 1.0).type(phase)
    return _made(magnitude * np.cos(phase), _scaled(magnitude, np.sin(phase)))


@device_function
def proj(z: Any) -> Any:
    """The projection onto the Riemann sphere: every infinity becomes the same one."""
    is_infinite, part = np.isinf(z.real) | np.isinf(z.imag), dtype_of(z.real).type
    return _made(select(is_infinite, part(math.inf), z.real), select(is_infinite, np.copysign(part(0), z.imag), z.imag))


@device_function
def exp(z: Any) -> Any:
    return polar(np.exp(z.real), z.imag)


@device_function
def log(z: Any) -> Any:
    x, y = builtins.abs(z.real), builtins.abs(z.imag)
    large, small = max(x, y), min(x, y)
    near_one = 0.5 * np.log1p((large - 1) * (large + 1) + small * small)
    return _made(select((large > 0.7) & (large < 1.5), near_one, np.log(abs(z))), arg(z))


@device_function
def log10(z: Any) -> Any:
    natural = log(z)
    return _made(natural.real / math.log(10), natural.imag / math.log(10))


@device_function
def sqrt(z: Any) -> Any:
    """The root whose real part is not negative."""
    large = select(np.isinf(z.imag), builtins.abs(z.imag), np.sqrt(0.5 * builtins.abs(z.real) + 0.5 * abs(z)))
    small = select((large == 0) | np.isinf(z.imag), large, 0.5 * builtins.abs(z.imag) / large)
    is_left = z.real < 0
    return _made(select(is_left, small, large), np.copysign(select(is_left, large, small), z.imag))


@device_function
def sinh(z: Any) -> Any:
    return _made(np.sinh(z.real) * np.cos(z.imag), _scaled(np.cosh(z.real), np.sin(z.imag)))


@device_function
def cosh(z: Any) -> Any:
    return _made(np.cosh(z.real) * np.cos(z.imag), _scaled(np.sinh(z.real), np.sin(z.imag)))


@device_function
def tanh(z: Any) -> Any:
    """Kahan's form, which does not overflow."""
    along, across = np.tanh(z.real), np.tan(z.imag)
    inverse, denominator = 1 / np.cosh(z.real), 1 + along * along * across * across
    return _made(along * (1 + across * across) / denominator, across * inverse * inverse / denominator)


@device_function
def sin(z: Any) -> Any:
    turned = sinh(_made(-z.imag, z.real))
    return _made(turned.imag, -turned.real)


@device_function
def cos(z: Any) -> Any:
    return cosh(_made(-z.imag, z.real))


@device_function
def tan(z: Any) -> Any:
    turned = tanh(_made(-z.imag, z.real))
    return _made(turned.imag, -turned.real)
