"""The prologue of a quantised operand. Every format is this one program, with other types in its fields."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.arch.memory import global_load
from cutlass_numba.arch.paired import MULTIPLY_PAIRS, SUBTRACT_PAIRS, mask_and_flip
from cutlass_numba.arch.warp import lane_index, shuffle
from cutlass_numba.compiler import Component, DeviceFloat, DeviceInt, Pointer, bitcast, device_function, select
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.numeric import pack, unpack
from cutlass_numba.numeric.formats import integer_range
from cutlass_numba.transform.prologue import Prologue

# From these numbers on, neighbours are 1 apart, so an integer in the lowest bits is simply added.
_UNIT_SPACING = {dtypes.float16: 1024, dtypes.bfloat16: 128}
# The types of scale whose every value a 16-bit type has.
_HELD_SCALES = {
    dtypes.float16: (dtypes.float16, *dtypes.FLOAT8),
    dtypes.bfloat16: (dtypes.bfloat16, *dtypes.FLOAT8, dtypes.float8_e8m0fnu),
}
# For each type of code, the types of zero that leave a difference of at most 256, which bfloat16 holds.
_HELD_ZEROS = {
    dtypes.uint4: (dtypes.uint4, dtypes.int4, dtypes.int8, dtypes.uint8),
    dtypes.int4: (dtypes.uint4, dtypes.int4, dtypes.int8),
}
_BOTH_HALVES = 0x10001
_SPREAD = 0x1001  # a byte times this has its two codes at the bottom of the two halves
# With its three lower bits this far up, a code of fp4 is a 16-bit float that lacks only this factor.
_FP4_PLACES = {dtypes.float16: (9, 2.0**14), dtypes.bfloat16: (6, 2.0**126)}
_FP4_SIGN_PLACE = 12


@dataclass(frozen=True)
class Dequantize(Component):
    """`(table[code], or code - zero) * scale` in float32. It takes the code, the scale, and any zero or table.

    `zeros` is the type of an array of them; without one, every zero is `zero`. `entries` is the length of any table.
    """

    codes: DType
    scales: DType
    zeros: DType | None = None
    zero: int = 0
    entries: int = 0

    @device_function
    def entry(self, table: Pointer, code: DeviceInt) -> DeviceFloat:
        """NaN, for a code past the table's end."""
        is_listed = self.entries >= 2 ** sizeof_bits(self.codes) or code < self.entries
        value = unpack(global_load(table + code, table.dtype.itemsize, is_listed), table.dtype, 1)[0]
        return select(is_listed, np.float32(value), np.float32(np.nan))

    @device_function
    def level(self, code: Any, table: Pointer | None) -> DeviceFloat:
        """What a code stands for, apart from the arrays that change from block to block."""
        if self.entries and table is not None:
            return self.entry(table, code)
        return np.float32(code) - np.float32(self.zero) if self.zero else np.float32(code)

    @device_function
    def scaled(self, level: DeviceFloat, scale: DeviceFloat, zero: Any = None) -> DeviceFloat:
        if self.zeros is not None:
            level = level - np.float32(zero)
        return level * np.float32(scale)

    @device_function
    def __call__(self, code: Any, scale: DeviceFloat, extra: Any = None) -> tuple[DeviceFloat]:
        return (self.scaled(self.level(code, extra), scale, extra),)

    def is_exact_in_pairs(self, dtype: DType) -> bool:
        """Whether arithmetic in that 16-bit type rounds only the last product, and so gives what float32 gives."""
        if self.entries or self.scales not in _HELD_SCALES[dtype]:
            return False
        if self.codes == dtypes.float4_e2m1fn:
            return self.zeros is None and not self.zero
        return abs(self.zero) <= 16 if self.zeros is None else self.zeros in _HELD_ZEROS[self.codes]


@dataclass(frozen=True)
class NibblePrologue(Prologue):
    """For a `Dequantize` of 4-bit codes. It has two ways to turn a byte into a register of `wgmma`, with the same bits.

    Where that is exact, both codes go into the halves of one word, and the rest is paired arithmetic. Otherwise each
    lane holds the `level` of one code, and a shuffle looks it up: so any table of 16 costs the same.
    """

    level: DeviceFloat = None

    @property
    def shuffles(self) -> bool:
        return self.level is not None

    @device_function
    def for_whole_warps(self, dtype: DType) -> "NibblePrologue":
        if self.program.is_exact_in_pairs(dtype):
            return self
        code = unpack([lane_index()], self.program.codes, 1)[0]
        return replace(self, level=self.program.level(code, self.inputs[-1]))

    @device_function
    def pair(self, stored: DeviceInt, columns: Any, types: tuple[DType, DType]) -> DeviceInt:
        if not self.shuffles:
            is_float = self.program.codes == dtypes.float4_e2m1fn
            levels = _fp4_levels(stored, types[1]) if is_float else self.integer_levels(stored, columns, types[1])
            return MULTIPLY_PAIRS[types[1]](levels, pack(columns[1], types[1])[0])
        # A shuffle reads 5 bits of its index. Lanes 16 to 31 repeat the levels, so the fifth needs no mask.
        values = []
        for e, code in enumerate((stored, stored >> 4)):
            level = bitcast(shuffle(bitcast(self.level, np.uint32), code), np.float32)
            values.append(self.program.scaled(level, *[column[e] for column in columns[1:]]))
        return pack(values, types[1])[0]

    @device_function
    def integer_levels(self, stored: DeviceInt, columns: Any, dtype: DType) -> DeviceInt:
        # Flipping the top bit of a signed code adds 8 to it.
        bias = _UNIT_SPACING[dtype] + 8 * (self.program.codes == dtypes.int4)
        biased = mask_and_flip(stored * _SPREAD, 0xF * _BOTH_HALVES, _twice(bias, dtype))
        subtract = SUBTRACT_PAIRS[dtype]
        if self.program.zeros is None:
            return subtract(biased, _twice(bias + self.program.zero, dtype))
        if bias + integer_range(self.program.zeros)[1] <= 2 * _UNIT_SPACING[dtype]:
            return subtract(biased, pack([bias + zero for zero in columns[2]], dtype)[0])
        return subtract(subtract(biased, _twice(bias, dtype)), pack(columns[2], dtype)[0])


@device_function
def _fp4_levels(stored: DeviceInt, dtype: DType) -> DeviceInt:
    place, factor = _FP4_PLACES[dtype]
    signs = stored * (_SPREAD << _FP4_SIGN_PLACE) & np.uint32(0x8000 * _BOTH_HALVES)
    tiny = mask_and_flip(stored * (_SPREAD << place), (7 << place) * _BOTH_HALVES, signs)
    return MULTIPLY_PAIRS[dtype](tiny, _twice(factor, dtype))


def _twice(number: float, dtype: DType) -> int:
    """The word that holds it in both halves."""
    return int(np.array(number, dtype).view(np.uint16)) * _BOTH_HALVES


def prologue_of(program: Any, inputs: tuple, rounded: DType, conjugates: bool) -> Prologue:
    """The quickest kind that runs this program."""
    is_nibbles = isinstance(program, Dequantize) and sizeof_bits(program.codes) == 4
    return (NibblePrologue if is_nibbles else Prologue)(program, inputs, rounded, conjugates)
