"""A traced function as a value: it has no shapes and no arrays, so it can be compared, stored and differentiated."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.dtypes import DType
from cutlass_numba.fusion import graph
from cutlass_numba.fusion.graph import Node
from cutlass_numba.fusion.lowering import Lowering
from cutlass_numba.fusion.operations import OPERATIONS, result_type
from cutlass_numba.fusion.program import Finish, Output, Program, Reducing, Trace
from cutlass_numba.fusion.sources import Captured, Element, Number, Position, Reduced
from cutlass_numba.fusion.views import Shape, Strided
from cutlass_numba.runtime import as_array, is_array

_IDENTITY = Program((), (0,))
_NARROW = dtypes.float16, dtypes.bfloat16


class Argument(NamedTuple):
    """A number, or an array that is broadcast. Along its last axes, each element serves `repeats` places.

    A table is a vector, from which one step loads.
    """

    dtype: DType
    repeats: tuple[int, ...] = ()
    is_table: bool = False


class Tagged(NamedTuple):
    """An argument of a formula that is being built, and its builder's name for it."""

    tag: Hashable
    argument: Argument


def parameter(tag: Hashable, argument: Argument) -> Node:
    return Node("source", (), argument.dtype, detail=Tagged(tag, argument))


def reduced_type(reduction: Reducing) -> DType:
    return dtypes.int64 if reduction.name.startswith("arg") else reduction.dtype


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple([1 if axis in axes else n for axis, n in enumerate(shape, -len(shape))])


@dataclass(frozen=True)
class Formula:
    """It serves as an epilogue or a prologue, with one of their `args` for each `Argument` among its sources.

    Its results are the element-wise `outputs`, and then the `reductions`. These count their axes from the end, and
    keep them with a length of 1. Values are numbered as the program's are: the sources, and then the steps.
    """

    program: Program
    sources: tuple[Element | Argument | Number | Position, ...]
    outputs: tuple[Output, ...]
    reductions: tuple[Reducing, ...] = ()
    element_type: DType = dtypes.float32
    block: int = 0  # as a `Trace`'s. Its results and its arguments then have that axis more
    joins: bool = False  # as a `Trace`'s. It is for formulas that have only arguments
    rounded: tuple[DType, ...] = ()  # the type that each reduction is written in, unless all have their own

    @staticmethod
    def of(
        outputs: Sequence[tuple[Node, DType]], reductions: Sequence[tuple[str, Node, tuple[int, ...]]] = ()
    ) -> tuple["Formula", tuple[Any, ...]]:
        """From nodes whose leaves are parameters and numbers. It also gives the tag of each argument."""
        lowering = Lowering([node for node, _ in outputs] + [node for _, node, _ in reductions], (), (), [])
        formula = Formula(
            lowering.program(coarse=False),
            tuple([x.argument if type(x) is Tagged else x for x in lowering.sources]),
            tuple([Output((), dtype, None, node.dtype, None) for node, dtype in outputs]),
            tuple([Reducing(name, node.dtype, axes) for name, node, axes in reductions]),
        )
        return formula, tuple([x.tag for x in lowering.sources if type(x) is Tagged])

    @cached_property
    def _hash(self) -> int:
        return hash((self.program, self.sources, self.outputs, self.reductions, self.block))

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def arguments(self) -> tuple[int, ...]:
        """The number of each value that is an argument."""
        return tuple([i for i, source in enumerate(self.sources) if type(source) is Argument])

    @cached_property
    def elements(self) -> dict[int, str]:
        """Each value that is a part of the traced array, and which."""
        return {i: source.part for i, source in enumerate(self.sources) if type(source) is Element}

    @cached_property
    def loads(self) -> dict[int, tuple[int, ...]]:
        """For each table, the values that say where it is read, and whether."""
        return {step.arguments[0]: step.arguments[1:] for step in self.program.steps if step.name == "load"}

    @cached_property
    def value_types(self) -> list[DType]:
        sources = [self.element_type if isinstance(x, Element) else x.dtype for x in self.sources]
        return sources + [result_type(x.name, x.dtype) if x.name in OPERATIONS else x.dtype for x in self.program.steps]

    def shape_for(self, whole: Shape) -> Shape:
        """That of its elements, where the traced array has the shape `whole`. A gate halves the columns."""
        is_gate = any(part != "all" for part in self.elements.values())
        shape = (*whole[:-1], whole[-1] // 2) if is_gate else whole
        return (*shape[:-1], shape[-1] // self.block, self.block) if self.block else shape

    def results_for(self, whole: Shape) -> list[tuple[Shape, DType]]:
        shape = self.shape_for(whole)
        types = self.rounded or map(reduced_type, self.reductions)
        reduced = [(reduced_shape(shape, x.axes), dtype) for x, dtype in zip(self.reductions, types, strict=True)]
        outputs = [((*shape[:-1], x.width) if x.width else shape, x.dtype) for x in self.outputs]
        if self.joins:
            outputs[:2] = [((*shape[:-1], 2 * shape[-1]), self.outputs[0].dtype)]
        return outputs + reduced

    def nodes(self, known: Mapping[int, Node] | None = None) -> list[Node]:
        """One for each value. A source that is not `known` is a parameter, tagged with its number."""
        known, types = known or {}, self.value_types
        nodes: list[Node] = []
        for i, source in enumerate(self.sources):
            if isinstance(source, Number):
                nodes.append(Node("number", (), source.dtype, detail=source.value))
            elif isinstance(source, Position):
                nodes.append(Node("source", (), source.dtype, detail=source))
            else:
                argument = source if isinstance(source, Argument) else Argument(types[i])
                nodes.append(known[i] if i in known else parameter(i, argument))
        for i, step in enumerate(self.program.steps, len(nodes)):
            inputs = [nodes[j] for j in step.arguments]
            nodes.append(
                known[i] if i in known else graph.combined(step.name, types[i], inputs, step.dtype, step.detail)
            )
        return nodes

    def rounding_to(self, types: Sequence[DType]) -> "Formula":
        """With each reduction written in its one of `types` if that is a 16-bit float, which saves a launch."""
        pairs = zip(self.reductions, types, strict=True)
        rounded = tuple([x if x in _NARROW and own.dtype == dtypes.float32 else reduced_type(own) for own, x in pairs])
        return replace(self, rounded=rounded)

    def also_giving(self, values: Mapping[int, DType]) -> "Formula":
        """With these values as further element-wise outputs, in these types."""
        count, results = len(self.outputs), self.program.results
        added = [Output((), dtype, None, self.value_types[i], None) for i, dtype in values.items()]
        program = replace(self.program, results=(*results[:count], *values, *results[count:]))
        return replace(self, program=program, outputs=(*self.outputs, *added))

    @cached_property
    def transposed(self) -> "Formula":
        """For arguments whose last two axes have changed places. It must have no reductions and no gate."""

        def swapped(x: Any) -> Any:
            if isinstance(x, Position):
                return Position(tuple([{-1: -2, -2: -1}.get(axis, axis) for axis in x.axes]))
            if not isinstance(x, Argument) or not x.repeats:
                return x
            *batch, rows, columns = (1, 1, *x.repeats)[-max(2, len(x.repeats)) :]
            return x._replace(repeats=(*batch, columns, rows))

        return replace(self, sources=tuple(map(swapped, self.sources)))

    def __call__(self, whole: Shape, args: Sequence[Any]) -> Trace:
        """What tracing the original function would give, for a traced array of the shape `whole`."""
        shape, given = self.shape_for(whole), iter(args)
        sources = tuple([_bound(x, next(given), shape) if isinstance(x, Argument) else x for x in self.sources])
        results, arrays = self.results_for(whole), self.outputs[self.joins :]
        outputs = [output._replace(shape=own) for output, (own, _) in zip(arrays, results, strict=False)]
        for i, (own, dtype) in enumerate(results[len(outputs) :]):
            outputs.append(Output(own, dtype, Finish(_IDENTITY, (Reduced(i),)), dtype, None))
        reductions = tuple([x._replace(axes=tuple([axis + len(shape) for axis in x.axes])) for x in self.reductions])
        is_lasting = not any(type(x) is Captured and x.array.is_copy for x in sources)
        trace = Trace(self.program, sources, shape, tuple(outputs), reductions, len(outputs) > 1, is_lasting)
        return trace._replace(block=self.block, joins=self.joins)


def _bound(argument: Argument, value: Any, shape: Shape) -> Captured | Number:
    if not is_array(value):
        return Number(graph.number(graph.operand(value), argument.dtype).detail, argument.dtype)
    array = as_array(value, "an array in the fused function")
    if argument.is_table:  # a transposed formula is given it as a column
        return Captured.table(array, array.strides[int(np.argmax(array.shape))])
    view = Strided.of(array.shape, array.strides)
    for axis, repeat in enumerate(argument.repeats, -len(argument.repeats)):
        if repeat > 1:
            whole_groups = view.repeated(repeat, array.ndim + axis)
            view = whole_groups.indexed((..., slice(shape[axis]), *[slice(None)] * (-1 - axis)))
    axes = view.broadcast(shape).axes
    return Captured(array, 0, tuple([axis.stride for axis in axes]), tuple([axis.repeat for axis in axes]))


@lru_cache(maxsize=1024)
def formula_for(function: Callable[..., Any], types: tuple[DType, ...], *options: Any) -> tuple[Formula, tuple]:
    """`function` takes `options` and a node of each type, and gives the arguments of `Formula.of`."""
    return Formula.of(*function(*options, *[parameter(i, Argument(dtype)) for i, dtype in enumerate(types)]))
