"""The thread level of the multiply: an outer product in one thread's registers."""

from dataclasses import dataclass
from typing import Any, ClassVar

from cutlass_numba import dtypes
from cutlass_numba.arch import hfma2, prmt, scalar_atoms
from cutlass_numba.compiler import Component, Fragment, device_function, fma, unroll
from cutlass_numba.dtypes import DType, is_complex
from cutlass_numba.numeric import convert, unpack

_BOTH_HALVES = 0x1010, 0x3232  # selectors that copy the low or the high half of a word to both


def serpentine(rows: int, columns: int) -> tuple[tuple[int, int], ...]:
    """Every (row, column), turning round at the end of each row, so that neighbours always share an operand."""
    return tuple((i, columns - 1 - j if i % 2 else j) for i in range(rows) for j in range(columns))


@dataclass(frozen=True)
class Mma(Component):
    """C (m x n, row-major) += a column of A times a row of B.

    For another semiring, override `multiply_add`, and `zero`: what a sum starts from, and what pads the operands.
    """

    shape: tuple[int, int]
    a: DType
    b: DType
    accumulator: DType

    k_step = 1
    zero: ClassVar[Any] = 0

    @property
    def register_dtype(self) -> DType:
        return self.accumulator

    @device_function
    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        if is_complex(self.accumulator):
            real = fma(-a.imag, b.imag, fma(a.real, b.real, c.real))
            return complex(real, fma(a.imag, b.real, fma(a.real, b.imag, c.imag)))
        return fma(a, b, c)

    @device_function
    def __call__(self, c: Fragment, a_words: Fragment, b_words: Fragment) -> None:
        m, n = self.shape
        a = [convert(x, self.accumulator) for x in unpack(a_words, self.a, m)]
        b = [convert(x, self.accumulator) for x in unpack(b_words, self.b, n)]
        for i, j in serpentine(m, n):
            c[i * n + j] = self.multiply_add(a[i], b[j], c[i * n + j])


@dataclass(frozen=True)
class MmaHalf2(Mma):
    """float16 into float16, two columns to an instruction and to a register of C."""

    @property
    def register_dtype(self) -> DType:
        return dtypes.uint32

    @device_function
    def __call__(self, c: Fragment, a_words: Fragment, b_words: Fragment) -> None:
        m, pairs = self.shape[0], self.shape[1] // 2
        a = [prmt(a_words[i // 2], 0, _BOTH_HALVES[i % 2]) for i in unroll(m)]
        for i, j in serpentine(m, pairs):
            c[i * pairs + j] = hfma2(a[i], b_words[j], c[i * pairs + j])


@dataclass(frozen=True)
class MmaDp4a(Mma):
    """Bytes into int32, four along K to an instruction. Each word of A and of B holds those four."""

    k_step = 4

    @device_function
    def __call__(self, c: Fragment, a_words: Fragment, b_words: Fragment) -> None:
        (m, n), atom = self.shape, scalar_atoms(self.a, self.b, self.accumulator)[0]
        for i, j in serpentine(m, n):
            atom(c[i * n + j : i * n + j + 1], a_words[i : i + 1], b_words[j : j + 1])
