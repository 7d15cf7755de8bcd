"""Random operands for one multiply-accumulate instruction, with NumPy's result and the error that is allowed."""

from typing import NamedTuple

import ml_dtypes
import numpy as np

from cutlass_numba import dtypes

TRIALS = 4


class Product(NamedTuple):
    a: np.ndarray
    b: np.ndarray
    c: np.ndarray
    expected: np.ndarray
    bound: np.ndarray


def random_bits(rng, shape, dtype):
    if dtype in dtypes.SUB_BYTE:
        return rng.integers(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1, shape).astype(dtype)
    return rng.integers(0, 256, (*shape, np.dtype(dtype).itemsize), np.uint8).view(dtype)[..., 0]


def to_bytes(values):
    """The last axis as it lies in memory or in registers: packed, lowest bits first."""
    if values.dtype not in dtypes.SUB_BYTE:
        return np.ascontiguousarray(values).view(np.uint8)
    bits = values.astype(np.int8)[..., None] >> np.arange(dtypes.sizeof_bits(values.dtype)) & 1
    return np.packbits(bits.reshape(*values.shape[:-1], -1), axis=-1, bitorder="little")


def _random_floats(rng, shape, dtype):
    """Random signs and mantissas. Exponents are near 0, or one large term would hide a wrong small one."""
    if dtypes.is_complex(dtype):
        return _random_floats(rng, (*shape, 2), np.finfo(dtype).dtype).view(dtype)[..., 0]
    values = rng.choice([-1, 1], shape) * (1 + rng.random(shape)) * 2.0 ** rng.integers(-2, 2, shape)
    values[0] = rng.integers(-3, 4, shape[1:])
    return values.astype(dtype)


def _float_product(rng, atom, shapes):
    """Trial 0 has small integers, and must be exact. In the others, with S the sum of the terms' magnitudes, the error
    is at most S * ((k + 1) * eps of the adder + 2 * eps of the accumulator). Tensor cores truncate, hence eps and not
    eps / 2. The adder has float32's bits or the accumulator's if more, but only 13 of mantissa for fp8.
    """
    a, b, c = map(_random_floats, [rng] * 3, shapes, (atom.a, atom.b, atom.accumulator))
    x, y = ((v.view(np.uint32) & 0xFFFFE000).view(np.float32) if atom.math == "tf32" else v for v in (a, b))
    wide = np.complex128 if dtypes.is_complex(atom.accumulator) else np.float64
    x, y, z = x.astype(wide), y.astype(wide), c.astype(wide)
    eps = float(ml_dtypes.finfo(atom.accumulator).eps)
    adder = 2.0**-13 if atom.a in dtypes.FLOAT8 else min(eps, 2.0**-23)
    bound = (abs(x) @ abs(y) + abs(z)) * ((atom.shape[2] + 1) * adder + 2 * eps)
    bound[0] = 0
    return Product(a, b, c, x @ y + z, bound)


def _integer_product(rng, atom, shapes):
    """Random bits, and exact. In trial 0 the accumulators start near their limits, to overflow."""
    a, b, c = map(random_bits, [rng] * 3, shapes, (atom.a, atom.b, atom.accumulator))
    limits = np.iinfo(atom.accumulator)
    margin = rng.integers(0, 50, c[0].shape)
    c[0] = np.where(c[0] < 0, limits.min + margin, limits.max - margin)
    if atom.math == "saturate":
        # PTX leaves open whether partial sums are clamped too. With one sign along K, that makes no difference.
        for matrix, first in ((a[0], np.s_[..., :1]), (b[0], np.s_[..., :1, :])):
            values = matrix.astype(np.int64)
            matrix[...] = np.where((values < 0) == (values[first] < 0), values, ~values)
        c[1:] //= 2
    x, y = a.astype(np.int64), b.astype(np.int64)
    total = c + ((x[..., None] ^ y[..., None, :, :]).sum(-2) if atom.math == "xor_popc" else x @ y)
    expected = (np.clip(total, limits.min, limits.max) if atom.math == "saturate" else total).astype(atom.accumulator)
    return Product(a, b, c, expected, np.zeros(c.shape))


def random_product(rng, atom, *copies):
    """Matrices for `atom`, with leading axes (TRIALS, *copies)."""
    m, n, k = atom.shape
    shapes = [(TRIALS, *copies, *shape) for shape in ((m, k), (k, n), (m, n))]
    return (_integer_product if dtypes.is_integer(atom.accumulator) else _float_product)(rng, atom, shapes)
