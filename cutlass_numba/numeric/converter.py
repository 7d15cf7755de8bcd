"""CUTLASS's converter, with its two ways of rounding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import Component, bitcast, device_function, dtype_of, select
from cutlass_numba.dtypes import as_dtype, is_float, is_integer
from cutlass_numba.errors import ConfigError
from cutlass_numba.numeric.conversion import UNSIGNED_OF_BYTES, convert


@dataclass(frozen=True)
class NumericConverter(Component):
    """Converts one real number to `dtype`, rounding to "nearest" or "toward_zero". It clamps as `convert` does."""

    dtype: Any
    round_style: str = "nearest"

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.round_style not in ("nearest", "toward_zero"):
            raise ConfigError(f"round_style={self.round_style!r} must be 'nearest' or 'toward_zero'")

    @device_function
    def __call__(self, x: Any) -> Any:
        if self.round_style == "nearest" or dtypes.is_complex(self.dtype):
            return convert(x, self.dtype)
        if is_integer(self.dtype):
            return convert(np.trunc(convert(x, np.float64)) if is_float(dtype_of(x)) else x, self.dtype)
        nearest = convert(x, self.dtype)
        bits = bitcast(nearest, UNSIGNED_OF_BYTES[self.dtype.itemsize])
        overshoots = abs(convert(nearest, np.float64)) > abs(convert(x, np.float64))
        return bitcast(bits - select(overshoots, dtype_of(bits).type(1), dtype_of(bits).type(0)), self.dtype)
