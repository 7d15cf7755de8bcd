"""The small launches around a multiply: repacking, copying, clearing, and the ends of fused reductions."""

from dataclasses import replace
from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.divide import FastDivmod
from cutlass_numba.compiler import Parameter
from cutlass_numba.device.problem import MAX_EXTENT, Problem, ReducedOutput, Reduction, Scalar, Shape, View, spacing
from cutlass_numba.device.schedule import operands
from cutlass_numba.device.schedule.operands import int32, strided_argument
from cutlass_numba.device.schedule.schedule import Draft
from cutlass_numba.epilogue.reduction import PartialReduction
from cutlass_numba.errors import ShapeError
from cutlass_numba.kernel.finish_reductions import FinishReductions, States
from cutlass_numba.kernel.repack import Repack
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.numeric import Reducer
from cutlass_numba.runtime import ACCESS_ALIGNMENT, Memo, Template, contiguous_strides

LONGEST_RUN = 32  # elements that one thread of a copy gathers
FEW_RESULTS = 32  # below this, each result of a reduction gets a block of its own
MANY_PARTS = 128  # from here on, a thread would wait for memory several times to read its share of them

_templates: Memo[tuple, Template] = Memo(256)


def template(draft: Draft, component: Any, name: str) -> Template:
    key = component, name, draft.target
    return _templates.get(key) or _templates.keep(key, Template(*key))


def repack(draft: Draft, purpose: str, source: View, target: View, shape: Shape, conjugates: bool) -> None:
    """Copies into an array from `Draft.dense`, and fills the ends of its lines with zeros."""
    transposes = shape[-2] > 1 and abs(source.steps[-2]) == 1 and abs(source.steps[-1]) > 1
    run = 8 * ACCESS_ALIGNMENT // target.bits * (2 if transposes else 1)  # then each thread writes a whole sector
    _move(draft, purpose, Repack(min(run, LONGEST_RUN), transposes, conjugates), source, target, shape, shape[-1])


def copy(draft: Draft, source: View, target: View, shape: Shape) -> None:
    """Copies a result into an array with any strides. A thread writes one element, or the few that share a byte."""
    packed = [i for i, step in enumerate(target.steps) if step == 1 and shape[i] > 1 and target.bits < 8]
    axis = packed[0] if packed else len(shape) - 1

    def last(axes: tuple) -> tuple:
        return *axes[:axis], *axes[axis + 1 :], axes[axis]

    purpose = "pack the result" if target.bits < 8 else "copy the result into place, as it overlaps an input"
    kernel = Repack(spacing(target.dtype) if packed else 1)
    _move(draft, purpose, kernel, source.with_axes(last), target.with_axes(last), last(shape), shape[axis])


def clear(draft: Draft, purpose: str, target: View, shape: Shape) -> None:
    """Zeroes an array from `Draft.dense`."""
    _move(draft, purpose, Repack(8 * ACCESS_ALIGNMENT // target.bits), target, target, shape, 0)


def _move(draft: Draft, purpose: str, kernel: Repack, source: View, target: View, shape: Shape, columns: int) -> None:
    extents = (*shape[:-2], ceil_div(shape[-2], kernel.lines_together), ceil_div(shape[-1], kernel.run))
    threads = prod(extents) * kernel.lines_together
    if threads > MAX_EXTENT:
        raise ShapeError(f"an array of {shape} is too large to repack in one launch; pass an aligned copy")
    sizes = int32(prod(extents)), tuple(map(FastDivmod.parameter, extents[1:])), int32(shape[-2]), int32(columns)
    arguments = *sizes, strided_argument(source), strided_argument(target)
    draft.add(purpose, template(draft, kernel, "repack"), arguments, ceil_div(threads, kernel.threads))


def reserve_reduction(
    draft: Draft, problem: Problem, reduction: Reduction, block: tuple[int, int]
) -> tuple[PartialReduction, States]:
    """The two ends of a reduction for which each warp takes a `block` of (rows, columns) of the product."""
    is_reduced, shape = [stride != 0 for stride in reduction.position.strides], problem.output_shape
    blocks = (*problem.batch, ceil_div(problem.m, block[0]), ceil_div(problem.n, block[1]))
    counts = [n if reduces else 1 for n, reduces in zip(blocks, is_reduced, strict=True)]
    if max(prod(counts), reduction.results) > MAX_EXTENT:
        raise ShapeError(f"a reduction over a result of {shape} is too large for one launch; split the work")
    is_long = prod(n for n, reduces in zip(shape, is_reduced, strict=True) if reduces) > MAX_EXTENT
    reducer = Reducer(reduction.name, reduction.dtype, dtypes.int64 if is_long else dtypes.int32)
    steps = zip(contiguous_strides(counts), reduction.kept.strides, is_reduced, strict=True)
    strides = tuple(part * reduction.results if reduces else kept for part, kept, reduces in steps)
    views = [draft.reserve(x, strides, prod(counts) * reduction.results * x.itemsize) for x in reducer.state_dtypes]
    positions = [Parameter(reducer.position_dtype, stride) for stride in reduction.position.strides]
    tensors = tuple(map(operands.strided_argument, views))
    partial = PartialReduction(
        reducer, (is_reduced[-2], is_reduced[-1]), tensors, tuple(positions) * reducer.finds_position
    )
    return partial, States(reducer, tuple(map(operands.pointer, views)), int32(prod(counts)))


def finish_reductions(draft: Draft, reduced: ReducedOutput, states: list[States], output: View) -> None:
    """Adds the launch that makes one output, and writes it to `output`."""

    def argument(x: Any) -> Any:
        if isinstance(x, View):
            return operands.strided_argument(x)
        return operands.scalar_argument(x) if isinstance(x, Scalar) else states[x]

    count = prod(reduced.shape)
    kernel = FinishReductions(reduced.program, 1 if count < FEW_RESULTS else FEW_RESULTS)
    if any(x.parts.value >= MANY_PARTS for x in states):
        kernel = replace(kernel, loads_in_flight=16)
    extents = tuple(map(FastDivmod.parameter, reduced.shape[1:]))
    arguments = int32(count), extents, tuple(map(argument, reduced.inputs)), operands.strided_argument(output)
    each = template(draft, kernel, "finish_reductions")
    draft.add("combine the parts of a reduction", each, arguments, ceil_div(count, kernel.across))
