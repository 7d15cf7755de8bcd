"""Checks a call's shapes and types, and states it as a `Problem`. This runs once for each set of strides."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.device.arithmetic import Arithmetic
from cutlass_numba.device.problem import (
    ALIGNMENT,
    FIRST_OUTPUT_SLOT,
    MAX_EXTENT,
    SLOT_A,
    SLOT_ALPHA,
    SLOT_B,
    SLOT_BETA,
    SLOT_C,
    Problem,
    Scalar,
    View,
)
from cutlass_numba.device.request import Request
from cutlass_numba.dtypes import DType, as_dtype
from cutlass_numba.epilogue.visitor import Product
from cutlass_numba.errors import CompileError, DTypeError, ShapeError
from cutlass_numba.fusion import Captured, Element
from cutlass_numba.runtime import Array
from cutlass_numba.runtime.array import contiguous_strides

Shape = tuple[int, ...]

_NUMBER_TYPES = {bool: dtypes.int32, int: dtypes.int32, float: dtypes.float32, complex: dtypes.complex64}
_GATES = {"all": (None, 0), "even": ("pairs", 0), "odd": ("pairs", 1), "first": ("halves", 0), "second": ("halves", 1)}


class Settings(NamedTuple):
    """The arguments of `gemm` that shape its arithmetic, and stay fixed in a plan."""

    out_dtype: Any = None
    accumulator: Any = None
    math: Any = None
    conj_a: bool = False
    conj_b: bool = False


class Result(NamedTuple):
    shape: Shape
    dtype: DType


def _broadcast_strides(array: Array, shape: Shape, own_axes: int = 0) -> tuple[int, ...]:
    """The strides that spread all but the last `own_axes` of `array` over `shape`."""
    count = max(0, array.ndim - own_axes)
    strides = [stride if n > 1 else 0 for n, stride in zip(array.shape[:count], array.strides, strict=False)]
    return (0,) * (len(shape) - count) + tuple(strides)


def _has_repeated_elements(array: Array) -> bool:
    axes = [(abs(stride), n) for stride, n in zip(array.strides, array.shape, strict=True) if n > 1]
    strides = [stride for stride, _ in axes]
    is_crowded = array.size > 1 + sum(stride * (n - 1) for stride, n in axes)
    return array.size > 0 and (0 in strides or len(set(strides)) < len(strides) or is_crowded)


class Statement:
    """`shape` is the product's, as `np.matmul` gives it, and `x_dtype` the type in which an epilogue sees it.

    A product with a vector is stated as one row, so that the last axis of `shape` is always the kernel's columns.
    """

    def __init__(self, request: Request, settings: Settings) -> None:
        a, b = request.a, request.b
        for array in (a, b):
            if array.ndim == 0:
                raise ShapeError(f"{array.name} is a scalar, but must have at least one axis; scale with alpha instead")
        k, b_rows = a.shape[-1], b.shape[-min(2, b.ndim)]
        if k != b_rows:
            raise ShapeError(
                f"a has shape {a.shape} and b {b.shape}, but a's {k} columns must match b's {b_rows} rows; "
                "transpose one of them if it is stored the other way round"
            )
        try:
            self.batch: Shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise ShapeError(
                f"a has shape {a.shape} and b {b.shape}, whose batch axes do not broadcast; each pair must be equal or hold a 1"
            ) from None
        self.shape: Shape = (*self.batch, *a.shape[-2:-1], *b.shape[1:][-1:])
        if max(k, prod(self.batch), *self.shape[-2:], 0) > MAX_EXTENT:
            raise ShapeError(
                f"a has shape {a.shape} and b {b.shape}, but no extent may pass {MAX_EXTENT}; split the work"
            )
        if (c := request.c) is not None:
            fits = c.ndim <= len(self.shape) and all(
                n in (1, full) for n, full in zip(c.shape[::-1], self.shape[::-1], strict=False)
            )
            if not fits:
                raise ShapeError(f"c has shape {c.shape}, which does not broadcast to the result's {self.shape}")

        self.settings = settings
        self.arithmetic = Arithmetic.of(a.dtype, b.dtype, settings.accumulator, settings.math)
        others = {"alpha": request.alpha} | ({} if c is None else {"beta": request.beta, "c": c})
        self.x_dtype = self.arithmetic.combined(
            {name: x.dtype if isinstance(x, Array) else _NUMBER_TYPES[type(x)] for name, x in others.items()}
        )
        self.out_dtype = self._out_dtype(request)
        self.jobs: dict[Any, Any] = {}  # what has been prepared for this statement, by its user

    def _out_dtype(self, request: Request) -> Any:
        """One type for every element-wise output, or a tuple with one for each output."""
        given, default = self.settings.out_dtype, self.arithmetic.default_output
        if not (isinstance(given, tuple) or request.has_tuple_out):
            return as_dtype(given) if given is not None else request.outs[0].dtype if request.outs else default
        outs = request.outs or (None,) * len(given)
        types = given if isinstance(given, tuple) else tuple(given if out is None else None for out in outs)
        if len(types) != len(outs):
            raise ShapeError(
                f"out has {len(outs)} arrays and out_dtype {len(types)} types; give one of each for every output"
            )
        return tuple(
            as_dtype(t) if t is not None else default if out is None else out.dtype
            for t, out in zip(types, outs, strict=True)
        )

    def results(self, request: Request, trace: Any) -> tuple[Result, ...]:
        """What the call returns, checked against `out`."""
        if trace is None:
            if isinstance(self.out_dtype, tuple) and len(self.out_dtype) != 1:
                raise ShapeError(
                    f"out or out_dtype has {len(self.out_dtype)} items, but there is one output without an epilogue"
                )
            results = [Result(self.shape, self.out_dtype[0] if isinstance(self.out_dtype, tuple) else self.out_dtype)]
        else:
            if any(output.reduction for output in trace.program.outputs):
                raise CompileError("a reduction cannot be fused into the epilogue; return the matrix and reduce that")
            results = [Result(trace.shape, output.dtype) for output in trace.program.outputs]
        if request.outs and len(request.outs) != len(results):
            raise ShapeError(
                f"out has {len(request.outs)} arrays for {len(results)} outputs; pass a tuple with one for each"
            )
        for out, result in zip(request.outs, results, strict=False):
            if out is None:
                continue
            if out.shape != result.shape:
                raise ShapeError(f"out has shape {out.shape}, but the result's is {result.shape}")
            if out.dtype != result.dtype:
                raise DTypeError(f"out is {out.dtype}, but the result is {result.dtype}; make out and out_dtype agree")
            if _has_repeated_elements(out):
                raise ShapeError(
                    f"out has strides {out.strides}, so some of its elements share memory; pass a plain array"
                )
        for result in results:
            if dtypes.is_complex(self.x_dtype) and trace is None and not dtypes.is_complex(result.dtype):
                raise DTypeError(
                    f"the result is complex, and {result.dtype} would drop its imaginary part; use epilogue=np.real"
                )
        return tuple(results)

    def _by_axis(self, values: tuple[int, ...], filler: int) -> tuple[int, ...]:
        """What is listed for the axes of `shape`, listed for (*batch, row, column)."""
        count = len(self.batch)
        return (*values[:count], *(filler,) * (count + 2 - len(values)), *values[count:])

    def _operand(self, array: Array, slot: int) -> View:
        across, along = (0, array.strides[0]) if array.ndim == 1 else array.strides[-2:][:: 1 if slot == SLOT_A else -1]
        strides = (*_broadcast_strides(array, self.batch, 2), across, along)
        return View(slot, array.dtype, strides, array.pointer % ALIGNMENT)

    def _scalar(self, value: Any, slot: int) -> Scalar:
        return Scalar(slot, value.dtype, True) if isinstance(value, Array) else Scalar(slot, self.x_dtype)

    def _input(self, source: Any, slot: int) -> Any:
        if isinstance(source, Element):
            return Product(_GATES[source.part][1])
        if not isinstance(source, Captured):
            return Scalar(slot, source.dtype)
        array, strides, repeats = source.array, self._by_axis(source.strides, 0), self._by_axis(source.repeats, 1)
        offset_bytes = source.offset * array.dtype.itemsize
        return View(
            slot, array.dtype, strides, array.pointer % ALIGNMENT, offset_bytes, repeats if max(repeats) > 1 else None
        )

    def _c(self, c: Array | None, gate: str | None) -> tuple[View, ...]:
        if c is None:
            return ()
        view = View(SLOT_C, c.dtype, self._by_axis(_broadcast_strides(c, self.shape), 0), c.pointer % ALIGNMENT)
        if gate is None:
            return (view,)
        step = view.strides[-1]
        if gate == "pairs":
            view = replace(view, strides=(*view.strides[:-1], 2 * step))
        return view, replace(
            view, offset_bytes=step * c.dtype.itemsize * (1 if gate == "pairs" else self.shape[-1] // 2)
        )

    def problem(self, request: Request, trace: Any, results: tuple[Result, ...], overlaps: bool) -> Problem:
        outputs = []
        for slot, (out, result) in enumerate(
            zip(request.outs or [None] * len(results), results, strict=True), FIRST_OUTPUT_SLOT
        ):
            strides, address = (contiguous_strides(result.shape), 0) if out is None else (out.strides, out.pointer)
            outputs.append(View(slot, result.dtype, self._by_axis(strides, 0), address % ALIGNMENT))
        sources = (Element("all"),) if trace is None else trace.sources
        gate = next((_GATES[source.part][0] for source in sources if isinstance(source, Element)), None)

        operands = [self._operand(request.a, SLOT_A), self._operand(request.b, SLOT_B)]
        conjugate = [
            bool(x) and dtypes.is_complex(self.arithmetic.a) for x in (self.settings.conj_a, self.settings.conj_b)
        ]
        arithmetic = self.arithmetic
        if request.b.ndim == 1:
            operands, conjugate = operands[::-1], conjugate[::-1]
            arithmetic = replace(arithmetic, a=arithmetic.b, b=arithmetic.a)
        m, n = self._by_axis(self.shape, 1)[-2:]
        return Problem(
            batch=self.batch,
            m=m,
            n=n,
            k=request.a.shape[-1] if isinstance(request.alpha, Array) or request.alpha else 0,
            arithmetic=arithmetic,
            a=operands[0],
            b=operands[1],
            conjugate=(conjugate[0], conjugate[1]),
            x_dtype=self.x_dtype,
            alpha=self._scalar(request.alpha, SLOT_ALPHA),
            beta=self._scalar(request.beta, SLOT_BETA),
            c=self._c(request.c, gate),
            outputs=tuple(outputs),
            program=None if trace is None else trace.program,
            inputs=tuple(self._input(x, slot) for slot, x in enumerate(sources, FIRST_OUTPUT_SLOT + len(outputs))),
            gate=gate,
            overlaps=overlaps,
        ).simplified
