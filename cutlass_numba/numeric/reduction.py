"""Reductions in device code, as a state that any two parts can be combined into."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.arch.extreme import EXTREMES, has_extremes
from cutlass_numba.arch.warp import shuffle_xor
from cutlass_numba.compiler import Component, device_function, select, unroll
from cutlass_numba.dtypes import DType, is_integer
from cutlass_numba.numeric.packing import pack, unpack

REDUCTIONS = ("sum", "prod", "max", "min", "argmax", "argmin", "logsumexp")


@dataclass(frozen=True)
class Reducer(Component):
    """One of `REDUCTIONS` over numbers of `dtype`. NaN spreads, and the first position wins a tie, as in NumPy.

    A state is a tuple of `state_dtypes`: the value so far, then a position or a sum of exponentials if it needs one.
    """

    name: str
    dtype: DType
    position_dtype: DType = dtypes.int32

    @property
    def finds_position(self) -> bool:
        return self.name.startswith("arg")

    @property
    def state_dtypes(self) -> tuple[DType, ...]:
        if self.finds_position:
            return self.dtype, self.position_dtype
        return (self.dtype,) * (2 if self.name == "logsumexp" else 1)

    @property
    def identity(self) -> tuple[Any, ...]:
        if self.name in ("sum", "prod"):
            return (self.dtype.type(self.name == "prod"),)
        ends = (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max) if is_integer(self.dtype) else (-math.inf, math.inf)
        values = ends[self.name.endswith("min")], np.iinfo(self.position_dtype).max if self.finds_position else 0
        return tuple(dtype.type(value) for dtype, value in zip(self.state_dtypes, values, strict=False))

    @device_function
    def of(self, value: Any, position: Any = 0) -> tuple:
        """The state for one number."""
        if self.finds_position:
            return value, self.position_dtype.type(position)
        return (value, self.dtype.type(1)) if self.name == "logsumexp" else (value,)

    @device_function
    def combine(self, a: tuple, b: tuple) -> tuple:
        if self.name in ("sum", "prod"):
            return (a[0] + b[0] if self.name == "sum" else a[0] * b[0],)
        if self.name == "logsumexp":
            high, low = select(b[0] > a[0], (b, a), (a, b))
            scale = select(low[0] == high[0], 1, np.exp(low[0] - high[0]))  # two infinities have no difference
            return high[0], high[1] + low[1] * scale
        if self.name in EXTREMES and has_extremes(self.dtype):
            return (EXTREMES[self.name](a[0], b[0]),)
        wins = (b[0] < a[0] if self.name.endswith("min") else b[0] > a[0]) | ((b[0] != b[0]) & (a[0] == a[0]))
        if self.finds_position:
            wins |= ((a[0] == b[0]) | ((a[0] != a[0]) & (b[0] != b[0]))) & (b[1] < a[1])
        return select(wins, b, a)

    @device_function
    def fold(self, states: Any) -> tuple:
        """Combines in pairs, so that rounding errors grow slowly and few steps depend on each other."""
        if len(states) == 1:
            return states[0]
        return self.combine(self.fold(states[: len(states) // 2]), self.fold(states[len(states) // 2 :]))

    @device_function
    def across_lanes(self, state: tuple, first: int, stop: int) -> tuple:
        """Combines the lanes of a warp that differ only in the bits from `first` up to `stop`, both powers of two."""
        for bit in unroll(first.bit_length() - 1, stop.bit_length() - 1):
            state = self.combine(state, self.swapped(state, 1 << bit))
        return state

    @device_function
    def swapped(self, state: tuple, mask: int) -> tuple:
        """The state of the lane whose index differs from this one's by `mask`."""
        words = [pack([x], dtype) for x, dtype in zip(state, self.state_dtypes, strict=True)]
        moved = [[shuffle_xor(word, mask) for word in fragment] for fragment in words]
        return tuple([unpack(x, dtype, 1)[0] for x, dtype in zip(moved, self.state_dtypes, strict=True)])

    @device_function
    def result(self, state: tuple) -> Any:
        if self.finds_position:
            return np.int64(state[1])
        return state[0] + np.log(state[1]) if self.name == "logsumexp" else state[0]
