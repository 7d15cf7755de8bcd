"""The gradients of a formula's sources, as launches of other formulas."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.autodiff.recipe import Library, Tensor, mapped
from cutlass_numba.device.problem import Settings
from cutlass_numba.dtypes import DType
from cutlass_numba.fusion.derivatives import conjugate
from cutlass_numba.fusion.formula import Argument, Formula, formula_for
from cutlass_numba.fusion.graph import Node, apply, cast
from cutlass_numba.fusion.numpy_library import where
from cutlass_numba.fusion.program import Reducing
from cutlass_numba.fusion.pullback import Seed, Wanted, is_inexact, pullback, reading
from cutlass_numba.fusion.views import Shape
from cutlass_numba.numeric import widened

Axes = tuple[int, ...]

LARGE_SUM = 2**20  # elements: a smaller sum is not worth a compile and a second launch
SUMMED, JOINED = -1, -2  #: stand among the sources' numbers for two forms of the traced array's gradient


def broadcast_axes(own: Shape, whole: Shape) -> Axes:
    """Those, counted from the end, along which an array of the shape `own` is stretched."""
    return tuple([axis for axis in range(-len(whole), 0) if whole[axis] != 1 and (axis < -len(own) or own[axis] == 1)])


def summed_like(library: Library, gradient: Tensor, like: Tensor, repeats: Shape = ()) -> Tensor:
    """The gradient of `like`, from that of what repeating and broadcasting made of it."""
    shape, dtype = tuple(like.shape), library.dtype(like)
    for axis, repeat in enumerate(repeats, -len(repeats)):
        if repeat > 1:
            before, after = tuple(gradient.shape[:axis]), tuple(gradient.shape[axis:][1:])
            if missing := shape[axis] * repeat - gradient.shape[axis]:
                gradient = library.concatenate([gradient, library.zeros((*before, missing, *after), gradient)], axis)
            gradient = library.sum(gradient.reshape((*before, shape[axis], repeat, *after)), (axis,), dtype)
    if axes := broadcast_axes(shape, gradient.shape):
        gradient = library.sum(gradient, axes, dtype)
    return library.astype(gradient if gradient.shape == shape else gradient.reshape(shape), dtype)


def summed(library: Library, settings: Settings, gradient: Tensor, like: Tensor, repeats: Shape = ()) -> Tensor:
    """`summed_like`, with a large sum in our kernel: PyTorch's is slow down columns, and takes up to 130 MiB."""
    axes, size = broadcast_axes(tuple(like.shape), gradient.shape), prod(gradient.shape)
    if axes and type(size) is int and size >= LARGE_SUM:  # a symbolic size is left to its compiler
        formula, _ = formula_for(_wide_sum, (library.dtype(gradient),), axes)
        formula = formula if repeats else formula.rounding_to([library.dtype(like)])
        (gradient,) = mapped(library, settings, formula, gradient, [gradient])
    return summed_like(library, gradient, like, repeats)


def halves(x: Tensor | None) -> list[Tensor | None]:
    return [None, None] if x is None else [x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]]


def _wide_sum(axes: Axes, x: Node) -> tuple:
    return [], [("sum", cast("convert", x, widened(x.dtype)), axes)]


# How the gradient `g` of a reduction reaches the elements `x`. Each function gives the arguments of `Formula.of`.


def _reduce(name: str, axes: Axes, x: Node) -> tuple:
    return [], [(name, x, axes)]


def _softmax(x: Node, g: Node, total: Node) -> tuple:
    return ([(g * apply("exp", x - total), x.dtype)],)


def _to_one(x: Node, g: Node, position: Node, chosen: Node) -> tuple:
    return ([(where(apply("equal", position, chosen), g, 0), x.dtype)],)


def _count_equals(axes: Axes, x: Node, extreme: Node) -> tuple:
    return [], [("sum", cast("convert", apply("equal", x, extreme), x.dtype), axes)]


def _to_equals(x: Node, g: Node, extreme: Node, count: Node) -> tuple:
    return ([(g / count * apply("equal", x, extreme), x.dtype)],)


def _apart_from_zeros(x: Node) -> tuple[Node, Node, Node]:
    """The factor, or 1 for a zero; whether it is one; and a zero's own value, which second derivatives need."""
    is_zero = apply("equal", x, 0)
    return where(is_zero, 1, x), cast("convert", is_zero, dtypes.float32), where(is_zero, x, 0)


def _factors(axes: Axes, x: Node) -> tuple:
    return [], [(name, part, axes) for name, part in zip(("prod", "sum", "sum"), _apart_from_zeros(x), strict=True)]


def _to_factors(x: Node, g: Node, product: Node, count: Node, zeros: Node) -> tuple:
    factor, is_zero, zero = _apart_from_zeros(x)
    others = count - is_zero
    of_zeros = where(apply("equal", others, 0), 1, where(apply("equal", others, 1), zeros - zero, 0))
    return ([(g * conjugate(product / factor * of_zeros), x.dtype)],)


@lru_cache(maxsize=1024)
def _giving(formula: Formula, value: int, known: tuple[tuple[int, DType], ...]) -> tuple[Formula, tuple]:
    return Formula.of([(reading(formula, known)[value], formula.value_types[value])])


@lru_cache(maxsize=1024)
def _places(formula: Formula, table: int, known: tuple[tuple[int, DType], ...]) -> tuple[Formula, tuple]:
    """One more than the offset at which each element reads the table, or 0 if it reads nothing."""
    nodes = reading(formula, known)
    offset, is_inside = [nodes[i] for i in formula.loads[table]]
    return Formula.of([(where(is_inside, offset + 1, 0), dtypes.int64)])


class Stage:
    """A formula as it was run over `shape`. `value` gives its sources, and the values that were `saved`, by number."""

    def __init__(
        self,
        library: Library,
        settings: Settings,
        formula: Formula,
        shape: Shape,
        value: Callable[[int], Any],
        saved: Mapping[int, Tensor],
    ) -> None:
        self.library, self.settings, self.formula, self.shape = library, settings, formula, shape
        self.value, self.saved = value, saved
        self.known = tuple([(i, library.dtype(x)) for i, x in saved.items()])

    def _map(self, function: Callable[..., tuple], options: tuple, *arrays: Tensor) -> Sequence[Tensor]:
        formula, tags = formula_for(function, tuple(map(self.library.dtype, arrays)), *options)
        return mapped(self.library, self.settings, formula, arrays[0], [arrays[i] for i in tags])

    def _spread(self, g: Tensor, value: int, reduction: Reducing) -> Tensor:
        """The reduction is made again from these very elements, so that one of them is sure to equal a maximum."""
        name, axes, formula = reduction.name, reduction.axes, self.formula
        if (value, reduction.dtype) in self.known:
            x = self.saved[value]
        else:
            giving, tags = _giving(formula, value, self.known)
            (x,) = mapped(self.library, self.settings, giving, g, list(map(self.value, tags)))
        if name == "prod":
            return self._map(_to_factors, (), x, g, *self._map(_factors, (axes,), x))[0]
        if (
            value >= len(formula.sources)
            and formula.program.steps[value - len(formula.sources)][0] == "first of equals"
        ):
            lengths = [self.shape[axis] for axis in axes]  # several only for the two axes of blocks
            position = self.library.arange(prod(lengths), x).reshape((*lengths, *[1] * (-1 - axes[-1])))
            return self._map(_to_one, (), x, g, position, *self._map(_reduce, (f"arg{name}", axes), x))[0]
        (result,) = self._map(_reduce, (name, axes), x)
        if name == "logsumexp":
            return self._map(_softmax, (), x, g, result)[0]
        return self._map(_to_equals, (), x, g, result, *self._map(_count_equals, (axes,), x, result))[0]

    def _of_table(self, table: int, of_loads: Tensor) -> Tensor:
        library, like = self.library, self.value(table)
        formula, tags = _places(self.formula, table, self.known)
        (places,) = mapped(library, self.settings, formula, of_loads, list(map(self.value, tags)))
        sums = library.scatter_add(library.astype(of_loads, widened(library.dtype(like))), places, prod(like.shape) + 1)
        return library.astype(sums[1:].reshape(like.shape), library.dtype(like))

    def _seeds(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """The gradient of each of the program's results, over the whole shape."""
        formula, seeds = self.formula, list(gradients)
        for i, output in enumerate(formula.outputs):
            if output.width and (seed := seeds[i]) is not None:
                rest = self.library.zeros((*self.shape[:-1], self.shape[-1] - output.width), seed)
                seeds[i] = self.library.concatenate([seed, rest], -1)
        for i, reduction in enumerate(formula.reductions, len(formula.outputs)):
            if seeds[i] is not None:
                seeds[i] = self.library.broadcast_to(seeds[i], self.shape)
                if reduction.name != "sum" and reduction.axes:
                    seeds[i] = self._spread(seeds[i], formula.program.results[i], reduction)
        return seeds

    def gradients(
        self,
        of_results: Sequence[Tensor | None],
        arguments: Sequence[int],
        element_type: DType | None = None,
        sum_like: Tensor | None = None,
        joins: bool = False,
    ) -> dict[int, Tensor]:
        """Those of these arguments, and of the parts of the traced array if a type is given. Some may have none.

        With `sum_like`, the array has one part, and `SUMMED` has its gradient for `summed` to make like that.
        If it `joins`, the array has two halves, and `JOINED` has the whole gradient where one launch makes both.
        """
        library, formula, seeds = self.library, self.formula, self._seeds(of_results)
        parts = sorted(formula.elements, key=formula.elements.__getitem__)  # "first" before "second"
        wanted = [] if element_type is None else [Wanted(i, element_type) for i in parts]
        if sum_like is not None and (axes := broadcast_axes(tuple(sum_like.shape), self.shape)):
            wanted += [Wanted(x.source, library.dtype(sum_like), axes) for x in wanted]
        repeats = {i: x.repeats for i, x in enumerate(formula.sources) if isinstance(x, Argument)}
        for i in arguments:
            dtype = library.dtype(self.value(i))
            axes = () if i in formula.loads else broadcast_axes(self.value(i).shape, self.shape)
            is_summed_later = repeats[i] or i in formula.loads
            wanted += [Wanted(i, widened(dtype) if is_summed_later else dtype, axes)] * is_inexact(dtype)
        types = tuple([None if seed is None else library.dtype(seed) for seed in seeds])
        derived = pullback(formula, types, tuple(wanted), self.known)
        made: Sequence[Tensor] = ()
        found = {}
        if derived.formula is not None:
            args = [seeds[tag.result] if type(tag) is Seed else self.value(tag) for tag in derived.tags]
            joins = joins and element_type is not None and derived.starts_with_two_outputs
            run = replace(derived.formula, joins=True) if joins else derived.formula
            made = mapped(library, self.settings, run, next(x for x in seeds if x is not None), args)
            if joins:
                found[JOINED], made = made[0], [*halves(made[0]), *made[1:]]
        for (source, _, axes), tag in zip(wanted, derived.found, strict=True):
            if tag is not None:
                i = SUMMED if axes and source in formula.elements else source
                found[i] = (seeds if type(tag) is Seed else made)[tag.result]
                if i in formula.loads:
                    found[i] = self._of_table(i, found[i])
                elif i in arguments:
                    found[i] = summed(library, self.settings, found[i], self.value(i), repeats[i])
        return found
