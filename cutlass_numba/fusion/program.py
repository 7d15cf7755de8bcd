"""A traced function: its device code, and what that takes and gives."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass_numba.compiler import Component, device_function
from cutlass_numba.dtypes import DType, is_complex
from cutlass_numba.fusion.operations import MARKS, OPERATIONS, wrapped
from cutlass_numba.fusion.views import Shape
from cutlass_numba.numeric import convert, widened

CROSSING = "gather", "across"  # the steps that look along a block: see `frame`
NOWHERE = -1  # in a gather's table


class Step(NamedTuple):
    """One operation in `dtype`. Its arguments are numbered: the program's inputs, and then each step's result."""

    name: str
    dtype: DType
    arguments: tuple[int, ...]
    detail: Any = None


class Call(NamedTuple):
    """A user's device function. `arguments` has `...` for each that is traced; `digest` changes when its code does."""

    function: Any
    digest: str
    arguments: tuple[Any, ...]
    keywords: tuple[str, ...]  # the names of the last arguments

    @device_function
    def __call__(self, values: Any) -> tuple[Any, ...]:
        remaining = iter(values)
        given = [next(remaining) if x is ... else x for x in self.arguments]
        count = len(given) - len(self.keywords)
        result = self.function(*given[:count], **dict(zip(self.keywords, given[count:], strict=True)))
        return result if isinstance(result, tuple) else (result,)


@dataclass(frozen=True)
class Program(Component):
    """Takes one number for each source, and gives one for each of `results`. With `coarse`, 11 bits are enough."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]
    coarse: bool = False

    @property
    def crosses(self) -> bool:
        """Then it must be run on a whole block at once."""
        return any(step.name in CROSSING for step in self.steps)

    @device_function
    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = list(inputs)
        for step in self.steps:
            values.append(self.apply(step, [values[i] for i in step.arguments]))
        return tuple([values[i] for i in self.results])

    @device_function
    def apply(self, step: Step, arguments: Any) -> Any:
        name, dtype = step.name, step.dtype
        if name in MARKS or name == "filled":
            return arguments[0]
        if name == "load":
            return arguments[0].entry(*arguments[1:])
        if name == "call":
            return step.detail(arguments)
        if name in ("convert", "result"):
            return convert(
                convert(arguments[0] if name == "convert" else arguments[0][step.detail], dtype), widened(dtype)
            )
        if name == "astype":
            return wrapped(arguments[0], dtype)
        if name == "literal power":
            return convert(arguments[0], dtype) ** step.detail
        operation, kept = OPERATIONS[name], int(name == "where")
        arguments = arguments[:kept] + [convert(x, dtype) for x in arguments[kept:]]
        if is_complex(dtype) and operation.on_complex is not None:
            return operation.on_complex(*arguments)
        return operation.function(*arguments, self.coarse) if operation.takes_coarse else operation.function(*arguments)


class Finish(NamedTuple):
    """Makes one output from reductions, and from arrays and numbers that are indexed as that output is."""

    program: Program
    sources: tuple[Any, ...]


class Output(NamedTuple):
    shape: Shape
    dtype: DType
    finish: Finish | None  # None for an element-wise output
    own_dtype: DType  # what the function gave, before `out_dtype`
    cast_to: DType | None  # the type that it was last cast to, if that was the function's last operation
    width: int = 0  # of blocks: how many of each one's first places it has, unless it has them all
    order: tuple[
        int, ...
    ] = ()  # of blocks: the order of its axes in which they lie as the product's do, unless they do


class Reducing(NamedTuple):
    name: str
    dtype: DType
    axes: tuple[int, ...]


class Trace(NamedTuple):
    """`program` gives an element of each element-wise output, and then one for each of `reductions` to take in.

    `shape` is that of those elements. `is_lasting` says that another run of the function would give the same trace,
    on arrays of the same geometry and in the same gradient mode of PyTorch's.
    """

    program: Program
    sources: tuple[Any, ...]
    shape: Shape
    outputs: tuple[Output, ...]
    reductions: tuple[Reducing, ...]
    is_tuple: bool
    is_lasting: bool
    outside: tuple[str, ...] = ()  # in words, what the function did to real arrays, as no kernel could
    block: int = 0  # unless this is 0, `shape` has the product's last axis in blocks of this size
    joins: bool = False  # the program's first two results are the halves of the first output's last axis

    @property
    def all_sources(self) -> tuple[Any, ...]:
        return *self.sources, *(source for output in self.outputs if output.finish for source in output.finish.sources)
