"""A GEMM as the kernels see it: extents and strides, with a numbered slot in place of every address and number."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from cutlass_numba.device.arithmetic import Arithmetic
from cutlass_numba.dtypes import DType

ALIGNMENT = 16  # bytes: the widest access, and what TMA asks of every address and stride
MAX_EXTENT = 2**31 - 2**16  # indices have 32 bits, and a tile may reach past the end

# The values that each call fills in. The outputs' addresses follow, and then the fused function's inputs.
SLOT_A, SLOT_B, SLOT_C, SLOT_ALPHA, SLOT_BETA, SLOT_WORKSPACE, FIRST_OUTPUT_SLOT = range(7)


@dataclass(frozen=True)
class View:
    """An array indexed by (*batch, row, column), whose first element lies `offset_bytes` past its slot's address.

    `misalignment` is that address modulo 16. Along an axis with `repeats` above 1, each element serves that many.
    """

    slot: int
    dtype: DType
    strides: tuple[int, ...]
    misalignment: int = 0
    offset_bytes: int = 0
    repeats: tuple[int, ...] | None = None

    def with_axes(self, change: Callable[[tuple[int, ...]], tuple[int, ...]]) -> "View":
        """With the same selection or reordering applied to everything that is listed by axis."""
        return replace(self, strides=change(self.strides), repeats=self.repeats and change(self.repeats))

    @property
    def transposed(self) -> "View":
        return self.with_axes(lambda axes: (*axes[:-2], axes[-1], axes[-2]))

    def is_aligned(self, shape: tuple[int, ...], size_bytes: int) -> bool:
        """Whether rows are contiguous, and each starts at a multiple of `size_bytes`."""
        if (self.strides[-1] != 1 and shape[-1] > 1) or (self.repeats and self.repeats[-1] > 1):
            return False
        steps = [stride * self.dtype.itemsize for stride, n in zip(self.strides[:-1], shape[:-1], strict=True) if n > 1]
        return not any(step % min(size_bytes, ALIGNMENT) for step in (self.misalignment + self.offset_bytes, *steps))


@dataclass(frozen=True)
class Scalar:
    """A number in a slot or, if `on_device`, its address there."""

    slot: int
    dtype: DType
    on_device: bool = False


@dataclass(frozen=True)
class Problem:
    """outputs = program(*inputs), over the product of `a` (*batch, m, k) and the transpose of `b` (*batch, n, k).

    With a `gate`, "pairs" or "halves", two columns of the product make one of the outputs. `c` then has a view for
    each of the two. With `overlaps`, an output shares memory with something that is still to be read.
    """

    batch: tuple[int, ...]
    m: int
    n: int
    k: int
    arithmetic: Arithmetic
    a: View
    b: View
    conjugate: tuple[bool, bool]
    x_dtype: DType
    alpha: Scalar
    beta: Scalar
    c: tuple[View, ...]
    outputs: tuple[View, ...]
    program: Any
    inputs: tuple[Any, ...]
    gate: str | None = None
    overlaps: bool = False

    @property
    def parts(self) -> int:
        return 1 if self.gate is None else 2

    @property
    def output_shape(self) -> tuple[int, ...]:
        return *self.batch, self.m, self.n // self.parts

    @property
    def is_empty(self) -> bool:
        return prod(self.output_shape) == 0

    @property
    def result_views(self) -> tuple[View, ...]:
        """Every array that is indexed as the result is."""
        return *self.outputs, *self.c, *(x for x in self.inputs if isinstance(x, View))

    def with_result_views(self, change: Callable[[View], View]) -> "Problem":
        inputs = tuple(change(x) if isinstance(x, View) else x for x in self.inputs)
        return replace(self, outputs=tuple(map(change, self.outputs)), c=tuple(map(change, self.c)), inputs=inputs)

    @property
    def is_column_major(self) -> bool:
        """Whether the result is better written by its transpose's rows."""
        row_stride, column_stride = self.outputs[0].strides[-2:]
        return self.gate is None and self.m > 1 and self.n > 1 and abs(row_stride) < abs(column_stride)

    @property
    def transposed(self) -> "Problem":
        """The same work, stated for the transposed result: A and B change places."""
        arithmetic = replace(self.arithmetic, a=self.arithmetic.b, b=self.arithmetic.a)
        swapped = replace(
            self, m=self.n, n=self.m, a=self.b, b=self.a, conjugate=(self.conjugate[1], self.conjugate[0])
        )
        return replace(swapped, arithmetic=arithmetic).with_result_views(lambda view: view.transposed)

    def _without_axis(self, axis: int) -> "Problem":
        def drop(view: View) -> View:
            return view.with_axes(lambda axes: axes[:axis] + axes[axis + 1 :])

        batch = self.batch[:axis] + self.batch[axis + 1 :]
        return replace(self, batch=batch, a=drop(self.a), b=drop(self.b)).with_result_views(drop)

    @property
    def simplified(self) -> "Problem":
        """With as few batch axes as the strides allow. One that B does not vary along may become more rows of A."""
        for axis in reversed(range(len(self.batch))):
            if self.batch[axis] == 1:
                return self._without_axis(axis).simplified
        for axis in reversed(range(len(self.batch))):
            is_last = axis == len(self.batch) - 1
            inner = self.m if is_last else self.batch[axis + 1]
            views = (self.a, *self.result_views, *(() if is_last else (self.b,)))
            repeats = any(view.repeats and max(view.repeats[axis : axis + 2]) > 1 for view in views)
            if repeats or (is_last and self.b.strides[axis]) or inner * self.batch[axis] >= MAX_EXTENT:
                continue
            if inner == 1:  # a single row, whose stride means nothing: the batch's takes its place

                def lift(view: View) -> View:
                    return replace(view, strides=(*view.strides[:-2], view.strides[-3], view.strides[-1]))

                lifted = replace(self, a=lift(self.a), m=self.batch[axis]).with_result_views(lift)
                return lifted._without_axis(axis).simplified
            if all(view.strides[axis] == inner * view.strides[axis + 1] for view in views):
                merged = inner * self.batch[axis]
                batch = self.batch if is_last else (*self.batch[: axis + 1], merged, *self.batch[axis + 2 :])
                return replace(self, batch=batch, m=merged if is_last else self.m)._without_axis(axis).simplified
        return self
