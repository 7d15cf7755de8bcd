"""What a call computes, with no shapes and no arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeAlias

from cutlass_numba import dtypes
from cutlass_numba.device.problem import Result, Settings
from cutlass_numba.dtypes import DType
from cutlass_numba.fusion.formula import Formula
from cutlass_numba.fusion.views import Shape, broadcast_shapes
from cutlass_numba.runtime import Paired

Tensor: TypeAlias = Any  #: an array of the framework that is being served
Values: TypeAlias = Sequence[Any]  #: tensors, `Packed` ones, numbers and None

A, B, C, ALPHA, BETA, FIRST_ARGUMENT = range(6)


@dataclass(frozen=True)
class Recipe:
    """It is run on values: a, b, c, alpha and beta, and then the arguments of each formula in turn.

    Unless it `multiplies` there is only the epilogue, over the shape of `a`, which is not read. If it
    `is_grouped`, the offsets come last.
    """

    settings: Settings
    epilogue: Formula | None = None
    prologue_a: Formula | None = None
    prologue_b: Formula | None = None
    x_dtype: DType = dtypes.float32  # in which the epilogue sees the product
    product_dtype: DType = dtypes.float32  # that of the result, by default
    multiplies: bool = True
    is_grouped: bool = False

    @cached_property
    def _hash(self) -> int:
        return hash((self.settings, self.epilogue, self.prologue_a, self.prologue_b, self.multiplies))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def spans(self) -> list[slice]:
        """Where the arguments of the epilogue and of each prologue lie among the values."""
        spans, start = [], FIRST_ARGUMENT
        for formula in self.epilogue, self.prologue_a, self.prologue_b:
            spans.append(slice(start, start := start + len(formula.arguments if formula else ())))
        return spans

    @cached_property
    def tables(self) -> list[int]:
        """The positions of the values that are loaded from, and so are not broadcast."""
        formulas = filter(None, (self.epilogue, self.prologue_a, self.prologue_b))
        is_table = [i in formula.loads for formula in formulas for i in formula.arguments]
        return [position for position, x in enumerate(is_table, FIRST_ARGUMENT) if x]

    def shape(self, values: Values) -> Shape:
        """That of the product, or of a pair's two side by side. Stacked groups have no axis of their own."""
        if not self.multiplies:
            return tuple(values[A].shape)
        a, b = tuple(values[A].shape), tuple(values[B].shape)
        b = (*b[:-1], 2 * b[-1]) if type(values[B]) is Paired else b
        if self.is_grouped:
            return (a[0], b[2]) if len(b) == 3 else (values[-1].shape[0], a[0], b[1])
        return *(broadcast_shapes(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]), *a[-2:-1], *b[1:][-1:]

    def results(self, values: Values) -> list[Result]:
        if self.epilogue is None:
            return [Result(self.shape(values), self.settings.out_dtype)]
        return [Result(*result) for result in self.epilogue.results_for(self.shape(values))]


class Library(Protocol):
    """What a framework supplies. Its arrays also have `shape`, `ndim`, `mT`, `reshape` and indexing."""

    def run(self, recipe: Recipe, values: Values) -> Sequence[Tensor]:
        """The results, such that the framework can differentiate them. A packed one is given as its bytes."""

    def dtype(self, x: Tensor) -> DType: ...

    def astype(self, x: Tensor, dtype: DType) -> Tensor:
        """It drops an imaginary part if it must."""

    def sum(self, x: Tensor, axes: tuple[int, ...], dtype: DType) -> Tensor:
        """With no less precision than `dtype` has."""

    def broadcast_to(self, x: Tensor, shape: Shape) -> Tensor: ...

    def permuted(self, x: Tensor, order: Sequence[int]) -> Tensor: ...

    def concatenate(self, parts: Sequence[Tensor], axis: int) -> Tensor: ...

    def zeros(self, shape: Shape, like: Tensor) -> Tensor: ...

    def arange(self, count: int, like: Tensor) -> Tensor: ...

    def strided(self, flat: Tensor, offset: int, shape: Shape, strides: Shape) -> Tensor:
        """The elements of a vector that lie at `offset + sum(index * strides)`."""

    def take(self, matrix: Tensor, index: Tensor) -> Tensor:
        """`matrix[index]`, with zeros where the index is out of range."""

    def scatter_add(self, values: Tensor, places: Tensor, count: int) -> Tensor:
        """For each number below `count`, the sum of the `values` whose `places` have it. These may be rows."""

    def sum_rows(self, matrix: Tensor, places: Tensor, count: int) -> Tensor:
        """The same for rows, which are summed in float32 or wider. One whose place is -1 is dropped."""

    def is_column_major(self, x: Tensor) -> bool: ...


@lru_cache(maxsize=1024)
def _mapping(formula: Formula, arch: Any, backend: Any) -> Recipe:
    return Recipe(Settings(dtypes.float32, arch=arch, backend=backend), formula, multiplies=False)


def mapped(library: Library, settings: Settings, formula: Formula, like: Tensor, args: Values) -> Sequence[Tensor]:
    """Runs a formula that has only arguments, over the shape of `like`."""
    return library.run(_mapping(formula, settings.arch, settings.backend), [like, None, None, 1, 0, *args])
