"""States a call's `Arguments` as a `Problem`."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.device.problem import blocks
from cutlass_numba.device.problem.arguments import Arguments, Slots
from cutlass_numba.device.problem.problem import Problem, ReducedOutput, Reduction
from cutlass_numba.device.problem.scaling import quantized_views
from cutlass_numba.device.problem.signature import Result, Signature
from cutlass_numba.device.problem.view import NO_MEMORY, Fused, Gather, Group, Scalar, Shape, View, spacing, with_views
from cutlass_numba.dtypes import DType
from cutlass_numba.epilogue.visitor import Product
from cutlass_numba.errors import DTypeError, ShapeError
from cutlass_numba.fusion import Captured, Element, Number, Position, Trace
from cutlass_numba.runtime import ACCESS_ALIGNMENT, Array, contiguous_strides

# For each part of the product's columns that an epilogue can take: the gate, and its place among the gate's two.
_GATES = {"all": (None, 0), "even": ("pairs", 0), "odd": ("pairs", 1), "first": ("halves", 0), "second": ("halves", 1)}


def _moved(view: View, elements: int) -> View:
    if elements * view.bits % 8:
        raise ShapeError(f"a view of {view.name} starts in the middle of a byte of packed {view.dtype}; unpack it")
    return view._replace(offset_bytes=view.offset_bytes + elements * view.bits // 8)


def _captured(source: Captured, slot: int) -> View:
    array = source.array
    if array.groups is not None:
        raise DTypeError(f"{array.name} is interleaved, or packed across its rows; make it with cn.pack, or unpack it")
    scale = 1 if array.storage else spacing(array.dtype)
    groups = tuple([Group(size, 0) if size > 1 else None for size in source.repeats])
    strides = tuple([stride * scale for stride in source.strides])
    view = View(slot, array.dtype, strides, array.pointer % ACCESS_ALIGNMENT, name=array.name)
    return _moved(view._replace(groups=groups) if any(groups) else view, source.offset * scale)


def _inputs(sources: tuple[Any, ...], shape: Shape, slots: Iterator[int]) -> tuple[Any, ...]:
    return tuple([_input(source, shape, next(slots)) for source in sources])


def _input(source: Any, shape: Shape, slot: int) -> Any:
    """What a program takes for one source of its trace."""
    if type(source) is Captured:
        return Scalar(slot, source.array.dtype, True, *source.strides) if source.is_table else _captured(source, slot)
    if type(source) is Position:
        return View(NO_MEMORY, source.dtype, source.strides(shape))
    if type(source) is Number:
        return Scalar(slot, source.dtype)
    return Product(_GATES[source.part][1]) if type(source) is Element else source.number


def _as_result(view: View, signature: Signature) -> View:
    """From the last axes of the product, which a vector lacks some of, to (*batch, row, column)."""
    view, batch = view.padded(len(signature.shape)), len(signature.batch)
    missing = batch + 2 - len(signature.shape)
    return view.with_axes(lambda axes: (*axes[:batch], *(0,) * missing, *axes[batch:])) if missing else view


def _from_trace(view: View, epilogue: Trace, signature: Signature) -> View:
    return _as_result(blocks.joined(view, epilogue.shape) if epilogue.block else view, signature)


def _gathered(view: View, array: Any, slot_of: dict[Array, int]) -> View:
    """The `view` of a whole matrix, as the rows that `array` stands for."""
    if type(array) is not Array or array.selection is None:
        return view
    whole, index = array.selection
    return view.gathered(Gather(View.of(index, slot_of[index]), index.size, whole.shape[0]))


def _view(array: Array, slot_of: dict[Array, int]) -> View:
    return _gathered(View.of(array, slot_of[array]), array, slot_of)


def _with_prologue(view: View, prologue: Trace | None, rounded: DType, source_slots: Iterator[int]) -> View:
    if prologue is None:
        return view
    inputs = [None if type(x) is Product else x for x in _inputs(prologue.sources, prologue.shape, source_slots)]
    return view._replace(fused=Fused(prologue.program, tuple(inputs), rounded))


def _operands(arguments: Arguments, b: Array, slot_of: dict[Array, int], prologue_slot: int) -> tuple[View, View]:
    """The views of a and of `b`. The sources of their prologues start at `prologue_slot`."""
    signature, traces, source_slots = arguments.signature, arguments.traces, itertools.count(prologue_slot)
    views = [View.of(x, slot_of[x]) for x in (arguments.a, b)]
    if arguments.scalings:
        types = signature.arithmetic[:2] if signature.scale_k is None else (None, None)
        views = quantized_views((arguments.a, b), views, slot_of, types)
    each = zip(views, (arguments.a, b), (traces.prologue_a, traces.prologue_b), signature.operand_types, strict=True)
    first, second = [
        _with_prologue(_gathered(view, x, slot_of), own, dtype, source_slots) for view, x, own, dtype in each
    ]
    return first._replace(name="a"), second._replace(name=b.name if arguments.twin else "b")


def _scalar(value: Any, slot: int, dtype: DType) -> Scalar:
    return Scalar(slot, value.dtype, on_device=True) if type(value) is Array else Scalar(slot, dtype)


def _output(output: Array | Result, slot: int) -> View:
    if not isinstance(output, Result):
        return View.of(output, slot)
    return View(slot, output.dtype, contiguous_strides(_padded_lines(output)))


def _padded_lines(result: Result) -> Shape:
    """Each line of a packed result starts a byte."""
    if not result.is_packed:
        return result.shape
    return *result.shape[:-1], result.storage[0][-1] * spacing(result.dtype)


def _gated(c: View, gate: str | None, columns: int) -> tuple[View, ...]:
    """A view of C for each of the product's columns that make one of the outputs."""
    if gate is None:
        return (c,)
    if c.groups and not c.line_gather:
        raise DTypeError("an interleaved c cannot be split into gated columns; pass cn.unpack(c)")
    step = c.strides[-1]
    if gate == "halves":
        return c, _moved(c, step * (columns // 2))
    even = c._replace(strides=(*c.strides[:-1], 2 * step))
    return even, _moved(even, step)


def _reductions(epilogue: Trace, signature: Signature) -> Iterator[Reduction]:
    def numbering(counted: list[bool]) -> View:
        strides = iter(contiguous_strides(list(itertools.compress(epilogue.shape, counted))))
        return _from_trace(
            View(NO_MEMORY, dtypes.int64, tuple([next(strides) if x else 0 for x in counted])), epilogue, signature
        )

    for name, dtype, axes in epilogue.reductions:
        is_kept = [axis not in axes for axis in range(len(epilogue.shape))]
        results = prod(itertools.compress(epilogue.shape, is_kept))
        yield Reduction(name, dtype, numbering(is_kept), numbering([not kept for kept in is_kept]), results)


def _reduced_outputs(epilogue: Trace, views: list[View], source_slots: Iterator[int]) -> Iterator[ReducedOutput]:
    for view, output in zip(views, epilogue.outputs, strict=True):
        if output.finish is not None:
            inputs = with_views(_inputs(output.finish.sources, output.shape, source_slots), lambda x: x.padded(2))
            shape = (1,) * (2 - len(output.shape)) + output.shape
            yield ReducedOutput(output.finish.program, inputs, view.padded(2), shape)


def _with_blocks(problem: Problem, epilogue: Trace, views: list[View], signature: Signature) -> Problem:
    """`views` are those of the element-wise outputs, by their own axes. A gradient's block is its whole last axis."""
    program, outputs = epilogue.program, [output for output in epilogue.outputs if output.finish is None]
    if not epilogue.block:
        return problem._replace(block=problem.n) if program.crosses else problem
    pairs = zip(views, outputs, strict=True)
    views = [_as_result(blocks.output_view(*pair, epilogue.shape), signature) for pair in pairs]
    order = sorted(range(len(outputs)), key=lambda i: outputs[i].width > 0)
    return problem._replace(
        outputs=tuple([views[i] for i in order if not outputs[i].width]),
        narrow_outputs=tuple([views[i] for i in order if outputs[i].width]),
        narrow_widths=tuple([outputs[i].width for i in order if outputs[i].width]),
        program=replace(program, results=(*[program.results[i] for i in order], *program.results[len(order) :])),
        block=epilogue.block if program.crosses or any(output.width for output in outputs) else 0,
    )


def lower(arguments: Arguments, slots: Slots, is_grouped: bool = False) -> Problem:
    """A product with a vector is stated as one row, so that the product's last axis is always the kernel's columns."""
    signature, traces, settings = arguments.signature, arguments.traces, arguments.settings
    source_slots = itertools.count(slots.sources)  # taken in the order of `traces.sources`
    slot_of = {x: slot for slot, x in enumerate(arguments.inputs, slots.a) if type(x) is Array}
    outputs = [_gathered(_output(x, slot), x, slot_of) for slot, x in enumerate(arguments.outputs, slots.outputs)]
    inputs: tuple[Any, ...] = (Product(),)
    gate, reductions, reduced_outputs = None, list[Reduction](), list[ReducedOutput]()
    if epilogue := traces.epilogue:
        gate = next((_GATES[x.part][0] for x in epilogue.sources if type(x) is Element), None)
        inputs = with_views(
            _inputs(epilogue.sources, epilogue.shape, source_slots), lambda x: _from_trace(x, epilogue, signature)
        )
        reductions += _reductions(epilogue, signature)
        reduced_outputs += _reduced_outputs(epilogue, outputs, source_slots)
        outputs = [view for view, output in zip(outputs, epilogue.outputs, strict=True) if output.finish is None]
        if epilogue.joins:
            outputs[:1] = _gated(outputs[0], "halves", 2 * epilogue.shape[-1])

    twin, prologue_slot = arguments.twin, next(source_slots)
    a, b = _operands(arguments, arguments.b, slot_of, prologue_slot)
    if twin:
        second_a, second_b = _operands(arguments, twin.b, slot_of, prologue_slot)
        a, b = a._replace(twin=None if second_a == a else second_a), b._replace(twin=second_b)
    arithmetic, is_complex = signature.arithmetic, dtypes.is_complex(signature.arithmetic.a)
    conjugate = is_complex and bool(settings.conj_a), is_complex and bool(settings.conj_b)
    if arguments.b.ndim == 1:
        a, b = b, a
        arithmetic, conjugate = arithmetic.swapped, conjugate[::-1]
    else:
        b = b.transposed
    m, n = (1, 1, *signature.shape[len(signature.batch) :])[-2:]
    c: tuple[View, ...] = (_as_result(_view(arguments.c, slot_of), signature),) if arguments.c else ()
    if twin:
        c += (_as_result(_view(twin.c, slot_of), signature),) if twin.c else c
    elif c:
        c = _gated(c[0], gate, n)
    offsets = View.of(arguments.offsets, slots.offsets) if arguments.offsets else None
    problem = Problem(
        batch=signature.batch,
        m=m,
        n=n,
        k=arguments.a.shape[-1] if arguments.multiplies else 0,
        arithmetic=arithmetic,
        a=a.padded(len(signature.batch) + 2),
        b=b.padded(len(signature.batch) + 2),
        conjugate=conjugate,
        x_dtype=signature.x_dtype,
        alpha=_scalar(arguments.alpha, slots.alpha, signature.x_dtype),
        beta=_scalar(arguments.beta, slots.beta, signature.x_dtype),
        c=c,
        outputs=() if epilogue and epilogue.block else tuple([_as_result(view, signature) for view in outputs]),
        program=epilogue and epilogue.program,
        inputs=inputs,
        gate=gate,
        overlaps=arguments.overlaps,
        reductions=tuple(reductions),
        reduced_outputs=tuple(reduced_outputs),
        ends=offsets if arguments.is_stacked else None,
        is_grouped=is_grouped or arguments.offsets is not None,
        scale_k=signature.scale_k,
        k_ends=None if arguments.is_stacked else offsets,
    )
    problem = _with_blocks(problem, epilogue, outputs, signature) if epilogue else problem
    return problem if problem.is_grouped else problem.simplified
