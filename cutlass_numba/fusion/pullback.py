"""Differentiates a formula, which gives another; and finds the values that this one must be given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from cutlass_numba.dtypes import DType, is_complex, is_float
from cutlass_numba.errors import CompileError
from cutlass_numba.fusion import block_derivatives, graph
from cutlass_numba.fusion.derivatives import DERIVATIVES, Gradients, literal_power
from cutlass_numba.fusion.formula import Argument, Formula, Tagged, parameter
from cutlass_numba.fusion.graph import Node
from cutlass_numba.fusion.program import Step
from cutlass_numba.fusion.recording import CUSTOM_GRADIENT
from cutlass_numba.numeric import widened


class Seed(NamedTuple):
    """Tags the gradient of one of a program's results."""

    result: int


class Made(NamedTuple):
    """Tags one of a pullback's own results."""

    result: int


class Wanted(NamedTuple):
    """A source whose gradient is to be found, the type to write that in, and the axes to sum it over."""

    source: int
    dtype: DType
    axes: tuple[int, ...] = ()


class Pullback(NamedTuple):
    """`formula` takes the arrays that `tags` name: seeds, and values of the original formula by their numbers.

    `found` has a tag for each wanted gradient, or None. Where that is a seed, it is still to be summed.
    """

    formula: Formula | None
    tags: tuple[Any, ...]
    found: tuple[Seed | Made | None, ...]

    @property
    def starts_with_two_outputs(self) -> bool:
        """Whether the first two gradients are the formula's first two results."""
        return [type(x) is Made and x.result == i for i, x in enumerate(self.found[:2])] == [True, True]


def is_inexact(dtype: DType) -> bool:
    return is_float(dtype) or is_complex(dtype)


def _fitted(x: Node | float, dtype: DType) -> Node:
    """As the gradient of a value of this type."""
    if not isinstance(x, Node):
        return graph.number(x, widened(dtype))
    if is_complex(x.dtype) and not is_complex(dtype):
        x = graph.apply("real", x)
    return x if widened(x.dtype) == widened(dtype) else graph.cast("convert", x, widened(dtype))


def _following(formula: Formula, sources: Iterable[int], only_gradients: bool) -> set[int]:
    """These sources, and the values that are made from them."""
    found, types = set(sources), formula.value_types
    for i, step in enumerate(formula.program.steps, len(formula.sources)):
        has_gradient = step.name == "call" or (step.name != "detach" and is_inexact(types[i]))
        if not found.isdisjoint(step.arguments) and (has_gradient or not only_gradients):
            found.add(i)
    return found


def _through(step: Step, gradient: Node, inputs: list[Node]) -> Gradients:
    if step.name == "result":
        raise CompileError("a device function has no gradient; write it with NumPy's functions, or use torch.no_grad()")
    kept = int(step.name == "where")
    if step.name not in ("convert", "astype", "filled", "load"):
        inputs = inputs[:kept] + [_fitted(x, step.dtype) for x in inputs[kept:]]
    if step.name == "gather":
        return block_derivatives.of_gather(gradient, len(inputs), step.detail)
    if step.name == "across":
        return block_derivatives.of_across(gradient, inputs[0], step.detail[0], step.detail[2])
    if step.name == "literal power":
        return literal_power(gradient, inputs[0], step.detail)
    return DERIVATIVES[step.name](gradient, *inputs)


def _gradients(
    formula: Formula, nodes: list[Node], seeds: Mapping[int, Node], sources: Iterable[int]
) -> dict[int, Node]:
    """Those of `sources`, by their numbers. `seeds` has those of the program's results, by their positions."""
    is_active, types = _following(formula, sources, only_gradients=True), formula.value_types
    # Even if no gradient reaches the mark: a `detach` in the function's own forward pass would not stop its backward.
    if any(step.name == "custom gradient" and step.arguments[0] in is_active for step in formula.program.steps):
        raise CompileError(CUSTOM_GRADIENT)
    totals: dict[int, Node] = {}

    def add(value: int, gradient: Node | float | None) -> None:
        if gradient is not None and value in is_active:
            gradient = _fitted(gradient, types[value])
            totals[value] = totals[value] + gradient if value in totals else gradient

    for result, seed in seeds.items():
        add(formula.program.results[result], seed)
    for value, step in reversed(list(enumerate(formula.program.steps, len(formula.sources)))):
        if value in totals:
            gradients = _through(step, totals.pop(value), [nodes[i] for i in step.arguments])
            if not is_active.isdisjoint(step.arguments[len(gradients) :]):
                raise CompileError(f"the settings of {step.name} have no gradient; pass numbers, or detach them")
            for argument, gradient in zip(step.arguments, gradients, strict=False):
                add(argument, gradient)
    return totals


def _seeds(types: Sequence[DType | None]) -> dict[int, Node]:
    return {i: parameter(Seed(i), Argument(dtype)) for i, dtype in enumerate(types) if dtype is not None}


def reading(formula: Formula, known: Iterable[tuple[int, DType]]) -> list[Node]:
    """The formula's nodes, where the `known` values are read from arrays of these types."""
    return formula.nodes({i: parameter(i, Argument(dtype)) for i, dtype in known})


@lru_cache(maxsize=1024)
def pullback(
    formula: Formula, seeds: tuple[DType | None, ...], wanted: tuple[Wanted, ...], known: tuple[tuple[int, DType], ...]
) -> Pullback:
    """`seeds` has the type of the gradient of each of the program's results, or None for one that has none."""
    seed_nodes = _seeds(seeds)
    totals = _gradients(formula, reading(formula, known), seed_nodes, [x.source for x in wanted])
    tags: dict[Node | None, Seed | Made | None] = {node: Seed(i) for i, node in seed_nodes.items()} | {None: None}
    outputs, sums, found = list[tuple[Node, DType]](), list[tuple[str, Node, tuple[int, ...]]](), {}
    summed: list[Wanted] = []
    for x in sorted(wanted, key=lambda x: (bool(x.axes), -x.dtype.itemsize)):  # the widest type serves the others
        node = totals.get(x.source)
        is_cheap_sum = x.axes and outputs  # the launch is made anyway
        if node is None or (node in tags and not is_cheap_sum):
            found[x] = tags[node]
        elif x.axes:
            found[x] = Made(len(outputs) + len(sums))
            sums.append(("sum", graph.cast("convert", node, widened(node.dtype)), x.axes))
            summed.append(x)
        else:
            found[x] = tags[node] = Made(len(outputs))
            outputs.append((node, x.dtype))
    derived, arguments = Formula.of(outputs, sums) if outputs or sums else (None, ())
    derived = derived and derived.rounding_to([x.dtype for x in summed])
    if derived and formula.program.coarse and _may_be_coarse(derived, seeds):
        derived = replace(derived, program=replace(derived.program, coarse=True))
    return Pullback(derived, arguments, tuple([found[x] for x in wanted]))


def _may_be_coarse(derived: Formula, seeds: Sequence[DType | None]) -> bool:
    """Not with a `tanh`: its slope is `1 - tanh**2`, of which a coarse one would leave no bits far from 0."""
    types = [*[x for x in seeds if x is not None], *[x.dtype for x in derived.outputs]]
    return all(x.itemsize <= 2 for x in types) and all(step.name != "tanh" for step in derived.program.steps)


def values_to_save(formula: Formula, sources: Sequence[int]) -> list[int]:
    """What the gradients of `sources` need of the traced array: no more arrays than it has parts, as late as can be.

    For `gelu(x * 2 + bias)` that is the argument of `gelu`. It is what PyTorch saves, and has the sign that was used.
    """
    types, results = formula.value_types, formula.program.results
    opaque = reading(formula, enumerate(types))
    seeds = _seeds([types[i] if is_inexact(types[i]) else None for i in results])
    try:
        roots = list(_gradients(formula, opaque, seeds, sources).values())
    except CompileError:  # the gradient of that result may never be asked for
        return list(formula.elements)
    read: set[Any] = {node.detail.tag for node in graph.in_order(roots) if type(node.detail) is Tagged}
    read.update(*[formula.loads[i] for i in sources if i in formula.loads])
    for value, reduction in zip(results[len(formula.outputs) :], formula.reductions, strict=True):
        if reduction.name != "sum" and not reduction.name.startswith("arg"):
            read.add(value)
    from_elements = _following(formula, formula.elements, only_gradients=False)
    steps = dict(enumerate(formula.program.steps, len(formula.sources)))
    cut = read & from_elements
    while len(cut) > len(formula.elements) or any(i in steps and steps[i].name == "call" for i in cut):
        last = max(cut)
        cut = (cut - {last}) | (from_elements & set(steps[last].arguments))
    return sorted(cut)
