"""The thread level of the multiply: an outer product in one thread's registers."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.compiler import Component, Fragment, device_function, fma
from cutlass_numba.dtypes import DType, is_float
from cutlass_numba.numeric import convert, unpack


def serpentine(rows: int, columns: int) -> tuple[tuple[int, int], ...]:
    """Every (row, column), turning round at the end of each row, so that neighbours always share an operand."""
    return tuple((i, columns - 1 - j if i % 2 else j) for i in range(rows) for j in range(columns))


@dataclass(frozen=True)
class Mma(Component):
    """C (m x n, row-major) += a column of A times a row of B. Override `multiply_add` for another semiring."""

    shape: tuple[int, int]
    a: DType
    b: DType
    accumulator: DType

    @device_function
    def multiply_add(self, a: Any, b: Any, c: Any) -> Any:
        return fma(a, b, c) if is_float(self.accumulator) else a * b + c

    @device_function
    def __call__(self, c: Fragment, a_words: Fragment, b_words: Fragment) -> None:
        m, n = self.shape
        a = [convert(x, self.accumulator) for x in unpack(a_words, self.a, m)]
        b = [convert(x, self.accumulator) for x in unpack(b_words, self.b, n)]
        for i, j in serpentine(m, n):
            c[i * n + j] = self.multiply_add(a[i], b[j], c[i * n + j])
