"""Output operations: what an accumulator becomes before any fused function sees it."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass_numba.compiler import Component, Pointer, device_function, select
from cutlass_numba.dtypes import DType, int8
from cutlass_numba.numeric import convert


@dataclass(frozen=True)
class Convert(Component):
    """The accumulator itself, as `dtype`."""

    dtype: DType

    @device_function
    def loaded(self) -> Any:
        """This operation with any scalars that it has in device memory read."""
        return self

    @device_function
    def __call__(self, accumulator: Any, source: Any = None) -> Any:
        return convert(accumulator, self.dtype)


@dataclass(frozen=True)
class LinearCombination(Convert):
    """alpha * accumulator + beta * source, in `dtype`. Each scalar is a number, or a `Pointer` to one.

    With `check_alpha`, an `alpha` of 0 drops the accumulator even where it is not finite.
    """

    alpha: Any = 1
    beta: Any = 0
    check_alpha: bool = False

    @device_function
    def loaded(self) -> Any:
        scalars = [convert(x[0], self.dtype) if isinstance(x, Pointer) else x for x in (self.alpha, self.beta)]
        return replace(self, alpha=scalars[0], beta=scalars[1], check_alpha=isinstance(self.alpha, Pointer))

    @device_function
    def combine(self, accumulator: Any, source: Any) -> Any:
        x = self.alpha * convert(accumulator, self.dtype)
        if self.check_alpha:
            x = select(self.alpha == 0, self.dtype.type(0), x)
        return x if source is None else x + self.beta * convert(source, self.dtype)

    @device_function
    def __call__(self, accumulator: Any, source: Any = None) -> Any:
        return self.combine(accumulator, source)


@dataclass(frozen=True)
class LinearCombinationRelu(LinearCombination):
    """`LinearCombination`, with negative results replaced by 0. NaN stays NaN."""

    @device_function
    def __call__(self, accumulator: Any, source: Any = None) -> Any:
        x = self.combine(accumulator, source)
        return select(x < 0, self.dtype.type(0), x)


@dataclass(frozen=True)
class LinearCombinationClamp(LinearCombination):
    """`LinearCombination`, rounded to the integer type `clamped` and held within its range."""

    clamped: DType = int8

    @device_function
    def __call__(self, accumulator: Any, source: Any = None) -> Any:
        return convert(self.combine(accumulator, source), self.clamped)
