"""Gradients where rows are looked up: those of `Rows`, and of the arrays that differ from group to group of a stack.

Each is the gradient of a plain call on the rows that were looked up, which is then added back to their places.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.autodiff.recipe import FIRST_ARGUMENT, C, Library, Recipe, Tensor, Values
from cutlass_numba.autodiff.wrappers import is_wrapper
from cutlass_numba.errors import ConfigError
from cutlass_numba.fusion import Position
from cutlass_numba.fusion.formula import Argument
from cutlass_numba.fusion.views import Shape
from cutlass_numba.numeric import widened
from cutlass_numba.runtime import Paired, Rows

#: Gives the gradient of each of a recipe's values that needs one.
Backward = Callable[[Recipe, Values, Sequence[bool]], list[Any]]

_GROUP_AXIS = -3


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    """Of a value, or of both members of a pair."""
    return Paired(function(x.b0), function(x.b1)) if type(x) is Paired else function(x)


def _each_gradient(function: Callable[[Any, Any], Any], found: Any, x: Any) -> Any:
    """Of a value's gradient and the value, if it has one. A pair has one for each member."""
    if type(x) is Paired and found is not None:
        return _each_gradient(function, found[0], x.b0), _each_gradient(function, found[1], x.b1)
    return None if found is None else function(found, x)


def _gathered(library: Library, x: Any) -> Any:
    if type(x) is not Rows:
        return x
    if is_wrapper(x.array):
        raise ConfigError("a call on Rows of a packed or quantised array has no gradient; pass Rows of a tensor")
    return library.take(x.array, x.index)


def scattered_rows(library: Any, matrix: Tensor, places: Tensor, count: int) -> Tensor:
    """`Library.sum_rows`, by the library's `scatter_add`. Dropped rows go to one more, which is left out."""
    wide = library.astype(matrix, widened(library.dtype(matrix)))
    return library.scatter_add(wide, places + 1, count + 1)[1:]


def _added_back(library: Library, gradient: Tensor, x: Any) -> Any:
    """For `Rows`, the gradients of its array and its index. Rows out of range are dropped."""
    if type(x) is not Rows:
        return gradient
    rows, index = x.array.shape[0], library.astype(x.index, dtypes.int64)
    places = (index + rows * (index < 0) + 1) * ((index >= -rows) & (index < rows)) - 1
    return library.astype(library.sum_rows(gradient, places, rows), library.dtype(x.array)), None


def through_rows(library: Library, backward: Backward, recipe: Recipe, values: Values, needs: Sequence[bool]) -> list:
    """As `backward`, for values that may be `Rows`."""
    found = backward(recipe, [_each(partial(_gathered, library), x) for x in values], needs)
    return [_each_gradient(partial(_added_back, library), *pair) for pair in zip(found, values, strict=True)]


class _Stack:
    """States what an epilogue sees over (groups, rows, N) as arrays over (rows, N)."""

    def __init__(self, library: Library, offsets: Tensor, shape: Shape) -> None:
        self.library, self.offsets, self.shape = library, offsets, shape

    def rows(self) -> Tensor:
        return self.library.arange(self.shape[0], self.offsets)

    def groups(self) -> Tensor:
        """That of each row. Those past the last end are the last group's."""
        return (self.rows()[:, None] >= self.library.astype(self.offsets[:-1], dtypes.int64)).sum(1)

    def by_row(self, x: Tensor) -> Tensor | Rows:
        groups, rows, columns = x.shape
        if groups == 1:
            return x[0]
        index = self.groups() if rows == 1 else self.groups() * rows + self.rows()
        return Rows(x.reshape((groups * rows, columns)), index)

    def positions(self, source: Position) -> Tensor:
        of_group, of_row, of_column = source.strides((self.offsets.shape[0], *self.shape))
        first = (self.groups() * of_group + self.rows() * of_row)[:, None]
        return first + self.library.arange(self.shape[1], first) * of_column if -1 in source.axes else first


def _by_group(gradient: Any, x: Tensor) -> Tensor:
    """That of `x`, from that of what `_Stack.by_row` made of it."""
    return (gradient[0] if type(gradient) is tuple else gradient).reshape(x.shape)


def through_stack(library: Library, backward: Backward, recipe: Recipe, values: Values, needs: Sequence[bool]) -> list:
    """As `backward`, where the groups divide the rows. `backward` must take `Rows`."""
    formula, shape = recipe.epilogue, recipe.shape(values)
    stack = _Stack(library, values[-1], formula.shape_for(shape) if formula else shape)
    own, sources = list(values), list(formula.sources if formula else ())
    repeats = {C: ()} | dict(enumerate([x.repeats for x in sources if type(x) is Argument], FIRST_ARGUMENT))
    with_groups = [i for i in repeats if getattr(values[i], "ndim", 0) == 3]
    for i in with_groups:
        if values[i].shape[0] > 1 and len(repeats[i]) > 1:
            raise ConfigError("an array that differs by group has no gradient through a repeat; repeat it beforehand")
        own[i] = _each(stack.by_row, values[i])

    # A position that counts groups becomes one more argument. `origins` says where each value came from.
    origins: list[int | None] = list(range(len(values)))
    for number, source in enumerate(sources):
        if type(source) is Position and _GROUP_AXIS in source.axes:
            place = FIRST_ARGUMENT + sum([type(x) is Argument for x in sources[:number]])
            own.insert(place, stack.positions(source))
            origins.insert(place, None)
            sources[number] = Argument(dtypes.int64)
    if formula and None in origins:
        recipe = replace(recipe, epilogue=replace(formula, sources=tuple(sources)))

    made = backward(recipe, own, [i is not None and needs[i] for i in origins])
    found = [gradient for i, gradient in zip(origins, made, strict=True) if i is not None]
    for i in with_groups:
        found[i] = _each_gradient(_by_group, found[i], values[i])
    return found
