"""The gradient of a recipe: through the epilogue to the product, and from there by one product to each operand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any, NamedTuple

from cutlass_numba import dtypes
from cutlass_numba.autodiff.elementwise import JOINED, SUMMED, Stage, broadcast_axes, halves, summed, summed_like
from cutlass_numba.autodiff.recipe import ALPHA, BETA, FIRST_ARGUMENT, A, B, C, Library, Recipe, Tensor, Values
from cutlass_numba.autodiff.rows import through_rows, through_stack
from cutlass_numba.autodiff.wrappers import as_matrix, is_wrapper, transposed
from cutlass_numba.device.problem import Settings
from cutlass_numba.dtypes import DType, is_complex, is_float
from cutlass_numba.fusion.derivatives import conjugate
from cutlass_numba.fusion.formula import Argument, Formula, parameter
from cutlass_numba.fusion.pullback import is_inexact, values_to_save
from cutlass_numba.runtime import Paired

_COLUMNS = {"all": slice(None), "even": slice(0, None, 2), "odd": slice(1, None, 2)}


def _wide_type(recipe: Recipe) -> DType:
    return recipe.x_dtype if is_inexact(recipe.x_dtype) else dtypes.float32


def _operand_type(recipe: Recipe) -> DType:
    """That in which the product's gradient is multiplied."""
    return recipe.product_dtype if is_inexact(recipe.product_dtype) else dtypes.float32


def _stored_type(recipe: Recipe) -> DType:
    """That of the product's gradient, and of what is saved: 16 bits if the operands and the outputs have no more."""
    outputs = recipe.epilogue.outputs if recipe.epilogue else ()
    is_narrow = all(x.dtype.itemsize <= 2 for x in outputs if is_inexact(x.dtype))
    return _operand_type(recipe) if is_narrow and _operand_type(recipe).itemsize == 2 else _wide_type(recipe)


@lru_cache(maxsize=1024)
def saving(recipe: Recipe, needs: tuple[bool, ...]) -> tuple[Recipe, range]:
    """A recipe that also gives what the gradients of these values need of the product, and which results those are."""
    formula = recipe.epilogue
    if formula is None or not formula.elements:
        return recipe, range(0)
    own = recipe.spans[0]
    sources = [i for i, is_needed in zip(formula.arguments, needs[own], strict=True) if is_needed]
    if any(needs[:FIRST_ARGUMENT] + needs[own.stop :]):
        sources += formula.elements
    types = {i: formula.value_types[i] for i in values_to_save(formula, sources)}
    # Rounding could change which element is the largest, and a logsumexp's gradient is exponential in the error.
    if all(x.name == "sum" or x.name.startswith("arg") for x in formula.reductions):
        stored = _stored_type(recipe)
        types |= {i: stored for i, dtype in types.items() if dtype == dtypes.float32 and is_float(stored)}
    first = len(formula.outputs)
    return replace(recipe, epilogue=formula.also_giving(types)), range(first, first + len(types))


class _Factor(NamedTuple):
    """An operand, and what is done to it on its way to the multiply."""

    array: Any
    is_conjugated: bool = False
    prologue: Formula | None = None
    args: Values = ()

    @property
    def transposed(self) -> "_Factor":
        prologue = self.prologue and self.prologue.transposed
        return _Factor(transposed(self.array), self.is_conjugated, prologue, list(map(transposed, self.args)))


@lru_cache(maxsize=1024)
def _multiplying(forward: Recipe, dtype: DType, *operands: Any) -> Recipe:
    """A configuration suits one shape and the gradients have others, so that is the one setting which is not kept."""
    (conj_a, prologue_a), (conj_b, prologue_b) = operands
    given, wide, narrow = forward.settings, _wide_type(forward), _operand_type(forward)
    accumulator = wide if given.accumulator is not None else None
    math = given.math if given.math == "tf32" else None  # the others are for types that no gradient has
    settings = Settings(dtype, accumulator, math, conj_a, conj_b, None, given.arch, given.backend)
    return Recipe(settings, None, prologue_a, prologue_b, wide, narrow, is_grouped=forward.is_grouped)


@lru_cache(maxsize=1024)
def _scaling(prologue: Formula | None, is_conjugated: bool, dtype: DType, scale: DType) -> tuple[Formula, tuple]:
    """A scale times what an operand becomes. Tags count from the scale, through the operand, to the arguments."""
    x = parameter(1, Argument(dtype))
    if prologue is not None:
        arguments = {i: parameter(tag, prologue.sources[i]) for tag, i in enumerate(prologue.arguments, 2)}  # type: ignore[arg-type]
        x = prologue.nodes(dict.fromkeys(prologue.elements, x) | arguments)[prologue.program.results[0]]
    scaled = parameter(0, Argument(scale)) * (conjugate(x) if is_conjugated else x)
    return Formula.of([(scaled, scaled.dtype)])


def _member(values: Values, i: int) -> list[Any]:
    """Those of one of a pair's two products."""
    return [(x.b0, x.b1)[i] if type(x) is Paired else x for x in values]


class _Backward:
    def __init__(self, library: Library, recipe: Recipe, values: Values, needs: Sequence[bool]) -> None:
        self.library, self.recipe, self.values, self.needs = library, recipe, values, needs
        self.shape = recipe.shape(values)
        self.found: list[Any] = [None] * len(values)
        self.onto: Tensor | None = None  # a part of a's gradient that is still to be added
        self.of_c: Tensor | None = None  # the product's gradient, as far as the epilogue's launch has summed it for c

    @property
    def is_c_added(self) -> bool:
        """Whether c needs a gradient, and that is the sum of the product's."""
        return self.needs[C] and type(self.values[BETA]) in (int, float) and self.values[BETA] == 1

    @cached_property
    def product(self) -> Tensor:
        """For a gradient that the forward pass could not foresee, as under nested transforms."""
        recipe = self.recipe
        plain = replace(recipe, epilogue=None, settings=recipe.settings._replace(out_dtype=recipe.x_dtype))
        values = [*self.values[:FIRST_ARGUMENT], *self.values[recipe.spans[0].stop :]]
        if type(values[B]) is Paired:
            return self.library.concatenate([self.library.run(plain, _member(values, i))[0] for i in (0, 1)], -1)
        return self.library.run(plain, values)[0]

    def through_epilogue(self, formula: Formula, saved: Mapping[int, Tensor], seeds: Values) -> dict[str, Tensor]:
        """Finds the gradients of its arguments, and gives those of the product's parts."""
        own, half = self.recipe.spans[0], self.shape[-1] // 2 if self.shape else 0
        positions = dict(zip(formula.arguments, range(own.start, own.stop), strict=True))
        shape = formula.shape_for(self.shape)

        def value(i: int) -> Any:
            if i in saved or i in positions:
                return saved[i] if i in saved else self.values[positions[i]]
            columns = _COLUMNS | {"first": slice(half), "second": slice(half, None)}
            part = self.product[..., columns[formula.elements[i]]] if self.shape else self.product
            return part.reshape(shape) if formula.block else part

        stage = Stage(self.library, self.recipe.settings, formula, shape, value, saved)
        reaches_product = any(self.needs[:FIRST_ARGUMENT]) or any(self.needs[own.stop :])
        needed = [i for i, position in positions.items() if self.needs[position]]
        names = set() if formula.block else set(formula.elements.values())
        c = self.values[C] if self.is_c_added and names == {"all"} else None
        joins = names == {"first", "second"} and type(self.values[B]) is not Paired
        found = stage.gradients(seeds, needed, _stored_type(self.recipe) if reaches_product else None, c, joins)
        self.of_c = found.get(SUMMED)
        for i in needed:
            self.found[positions[i]] = found.get(i)
        if JOINED in found:
            return {"all": found[JOINED]}
        parts = {part: found[i] for i, part in formula.elements.items() if i in found}
        return {
            part: x.reshape((*shape[:-2], shape[-2] * shape[-1])) if formula.block else x for part, x in parts.items()
        }

    def joined(self, parts: dict[str, Tensor]) -> Tensor | None:
        if not parts or "all" in parts:
            return parts.get("all")
        like, is_halves = next(iter(parts.values())), "first" in parts or "second" in parts
        names = ("first", "second") if is_halves else ("even", "odd")
        both = [parts[name] if name in parts else self.library.zeros(like.shape, like) for name in names]
        return self.library.concatenate(both if is_halves else [x[..., None] for x in both], -1).reshape(self.shape)

    def through_scaling(self, gradient: Tensor, factor: _Factor, positions: Sequence[int], scales: bool) -> None:
        """`positions` are those of the scale, the operand and its prologue's arguments. Only one operand `scales`."""
        library, scale = self.library, self.values[positions[0]]
        is_array = hasattr(scale, "shape")
        given = [scale.reshape(()) if is_array else scale, factor.array, *factor.args]
        types = library.dtype(factor.array), library.dtype(scale) if is_array else _wide_type(self.recipe)
        formula, tags = _scaling(factor.prologue, factor.is_conjugated, *types)
        tag_of = dict(zip(formula.arguments, tags, strict=True))
        needed = [i for i, tag in tag_of.items() if self.needs[positions[tag]] and (scales or tag > 0)]
        stage = Stage(library, self.recipe.settings, formula, tuple(gradient.shape), lambda i: given[tag_of[i]], {})
        for i, found in stage.gradients([gradient], needed).items():
            position = positions[tag_of[i]]
            self.found[position] = found.reshape(self.values[position].shape)

    def factor(self, side: int) -> _Factor:
        recipe = self.recipe
        is_conjugated = (recipe.settings.conj_a, recipe.settings.conj_b)[side]
        prologue = (recipe.prologue_a, recipe.prologue_b)[side]
        return _Factor(self.values[side], bool(is_conjugated), prologue, self.values[recipe.spans[1 + side]])

    def multiply(self, left: _Factor, right: _Factor, alpha: Any, dtype: DType, onto: Tensor | None = None) -> Tensor:
        operands = [(x.is_conjugated and is_complex(self.recipe.x_dtype), x.prologue) for x in (left, right)]
        recipe = _multiplying(self.recipe, dtype, *operands)
        values = [left.array, right.array, onto, alpha, int(onto is not None), *left.args, *right.args]
        return self.library.run(recipe, [*values, self.values[-1]] if recipe.is_grouped else values)[0]

    def to_operand(self, side: int, gradient: Tensor, scales: bool) -> None:
        """`gradient` is the product's, with both of its matrix axes."""
        library, own, other = self.library, self.factor(side), self.factor(1 - side)
        is_vector = other.array.ndim == 1
        other = other._replace(array=as_matrix(other.array), is_conjugated=not other.is_conjugated)
        divides_k = self.recipe.is_grouped and gradient.ndim == 3  # then each operand's gradient is a stack
        has_batch = own.array.ndim <= 2 < gradient.ndim and not divides_k
        if side == B and has_batch and not other.prologue and not is_wrapper(other.array):
            rows = prod(gradient.shape[:-1])  # the product itself then sums over the batch
            gradient = gradient.reshape((rows, gradient.shape[-1]))
            other = other._replace(array=other.array.reshape((rows, other.array.shape[-1])))
        is_direct = not (own.prologue or scales or is_complex(self.recipe.x_dtype))
        is_summed = not divides_k and bool(broadcast_axes(own.array.shape[:-2], gradient.shape[:-2]))
        dtype = library.dtype(own.array) if is_direct and not is_summed else _wide_type(self.recipe)
        alpha = self.values[ALPHA] if is_direct else 1
        if divides_k and side == A:
            total = self.multiply(other, _Factor(gradient.mT), alpha, dtype).mT
        elif side == A:
            onto, self.onto = (self.onto, None) if is_direct and not is_summed else (None, self.onto)
            total = self.multiply(_Factor(gradient), other if is_vector else other.transposed, alpha, dtype, onto)
        elif own.array.ndim == 1:
            total = self.multiply(_Factor(gradient.mT), other, alpha, dtype)
        elif is_direct and not divides_k and library.is_column_major(own.array):  # as a layer's weight is
            total = self.multiply(_Factor(gradient.mT), other, alpha, dtype).mT
        else:
            total = self.multiply(other.transposed, _Factor(gradient), alpha, dtype)
        if is_direct:
            self.found[side] = summed_like(library, total, own.array)
        else:
            arguments = range(len(self.values))[self.recipe.spans[1 + side]]
            self.through_scaling(total, own, (ALPHA, side, *arguments), scales)

    def through_product(self, gradient: Tensor) -> None:
        library, needs, values = self.library, self.needs, self.values
        if self.is_c_added:
            of_c = gradient if self.of_c is None else self.of_c
            self.found[C] = summed(library, self.recipe.settings, of_c, values[C])
        elif values[C] is not None and (needs[C] or needs[BETA]):
            self.through_scaling(gradient, _Factor(values[C]), (BETA, C), scales=True)
        sides = [side for side in (A, B) if needs[side] or any(needs[self.recipe.spans[1 + side]])]
        if needs[ALPHA] and not sides:
            sides = [B if is_wrapper(values[A]) else A]
        if sides:
            gradient = library.astype(gradient, _operand_type(self.recipe))
            gradient = gradient[..., None] if values[B].ndim == 1 else gradient
            gradient = gradient[..., None, :] if values[A].ndim == 1 else gradient
        for side in sides:
            self.to_operand(side, gradient, scales=needs[ALPHA] and side == sides[0])

    def through_pair(self, gradients: Sequence[Tensor | None]) -> None:
        """Each product is differentiated alone. The second's multiply adds the first's share of a's gradient."""
        each = [_Backward(self.library, self.recipe, _member(self.values, i), self.needs) for i in (0, 1)]
        for own, gradient in zip(each, gradients, strict=True):
            own.onto = self.found[A]
            if gradient is not None:
                own.through_product(gradient)
            own.found[A], self.found[A] = None, _total(own.found[A], own.onto)
        for i, x in enumerate(self.values):
            both = each[0].found[i], each[1].found[i]
            self.found[i] = both if type(x) is Paired else _total(self.found[i], *both)


def _total(*terms: Tensor | None) -> Tensor | None:
    given = [x for x in terms if x is not None]
    return sum(given[1:], given[0]) if given else None


def backward(
    library: Library, recipe: Recipe, values: Values, saved: Mapping[int, Tensor], seeds: Values, needs: Sequence[bool]
) -> list[Tensor | None]:
    """The gradient of each value that `needs` one, by PyTorch's convention for complex numbers. None is none at all.

    `seeds` has the gradient of each result, or None. `saved` has some of the results, by their positions.
    A `Paired` gets a tuple, with that of each of its two.
    """
    steps = partial(through_rows, library, partial(_plain_backward, library, saved, seeds))
    if recipe.is_grouped and values[B].ndim == 3:
        steps = partial(through_stack, library, steps)
    return steps(recipe, values, needs)


def _plain_backward(
    library: Library, saved: Mapping[int, Tensor], seeds: Values, recipe: Recipe, values: Values, needs: Sequence[bool]
) -> list[Tensor | None]:
    work = _Backward(library, recipe, values, needs if recipe.multiplies else [False, *needs[1:]])
    gradient = seeds[0]
    if recipe.epilogue is not None and any(seed is not None for seed in seeds):
        results = recipe.epilogue.program.results
        seeds = [*halves(seeds[0]), *seeds[1:]] if recipe.epilogue.joins else seeds
        parts = work.through_epilogue(recipe.epilogue, {results[i]: x for i, x in saved.items()}, seeds)
        if type(values[B]) is Paired:
            work.through_pair([parts.get("first"), parts.get("second")])
            return work.found
        gradient = work.joined(parts)
    if gradient is not None:
        work.through_product(gradient)
    return work.found
