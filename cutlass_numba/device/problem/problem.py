"""A GEMM as the kernels see it, with no addresses."""

from collections.abc import Callable
from math import gcd, prod
from typing import Any, NamedTuple

from cutlass_numba.device.problem.arithmetic import Arithmetic
from cutlass_numba.device.problem.signature import MAX_EXTENT
from cutlass_numba.device.problem.view import Scalar, Shape, View, with_views
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.epilogue.visitor import Product
from cutlass_numba.runtime import ACCESS_ALIGNMENT

SCALED_SQUARE = 128  # the usual side of a block of weights that share a scale
LINE_BYTES, SECTOR_BYTES = 128, 32  # of the L2 cache


class Reduction(NamedTuple):
    """`kept` numbers the `results`, and `position` the elements that make up one. Only their strides matter."""

    name: str
    dtype: DType
    kept: View
    position: View
    results: int


class ReducedOutput(NamedTuple):
    """output = program(*inputs). An input is a `View` indexed as `output` is, a `Scalar`, or a reduction's number."""

    program: Any
    inputs: tuple[Any, ...]
    output: View
    shape: Shape


class Extent(NamedTuple):
    """A problem's sizes, each at least 1."""

    batch: int
    m: int
    n: int
    k: int


class Alignments(NamedTuple):
    """What the pitch of each array's lines is a multiple of, in bytes, as the multiply will find them."""

    a: int = LINE_BYTES
    b: int = LINE_BYTES
    output: int = LINE_BYTES


class Form(NamedTuple):
    """All that the choice of a kernel needs to know of a problem, apart from its sizes. The pairs are for A and B."""

    arithmetic: Arithmetic
    k_major: tuple[bool, bool]
    output_bytes: int  # of one element
    is_column_major: bool = False
    is_output_aligned: bool = True
    stored: tuple[DType | None, DType | None] = (None, None)  # the types that prologues start from
    is_interleaved: bool = False
    scale_k: int | None = None  # as in `Problem`
    is_light: bool = True  # likewise
    gathers: tuple[bool, bool] = (False, False)  # whether the loads look up each line of K
    scales_each_line: tuple[bool, bool] = (False, False)  # whether scales differ within a `SCALED_SQUARE`
    is_stacked: bool = False  # the batch is of groups that divide the rows anywhere, and M is their mean

    @property
    def bits(self) -> int:
        """Of an element that is multiplied."""
        return sizeof_bits(self.arithmetic.a)

    @property
    def partial_bytes(self) -> int:
        """Of one accumulator, in a register or as a partial sum."""
        return max(4, self.arithmetic.accumulator.itemsize)

    @property
    def has_prologue(self) -> bool:
        return any(dtype is not None for dtype in self.stored)

    @property
    def transposed(self) -> "Form":
        return self._replace(
            arithmetic=self.arithmetic.swapped,
            k_major=self.k_major[::-1],
            stored=self.stored[::-1],
            gathers=self.gathers[::-1],
            scales_each_line=self.scales_each_line[::-1],
            is_column_major=not self.is_column_major,
        )


def _is_k_major(view: View, mn: int, k: int) -> bool:
    """Whether K is the operand's contiguous axis, or would be the better one to repack it to."""
    across, along = view.steps[-2:]
    if mn <= 1 or k <= 1:
        return k > 1 or mn <= 1 or across != 1
    return along == 1 or across != 1


def _alignment(view: View) -> int:
    """An operand that a kernel cannot read where it lies is repacked to whole lines."""
    own = gcd(max(view.strides[-2:]) * view.bits // 8, LINE_BYTES)
    return LINE_BYTES if own < ACCESS_ALIGNMENT else own


def _is_gathered(view: View, k: int) -> bool:
    """Whether the operand is lines of K that the loads could take from where they lie."""
    shape = *(1,) * (len(view.strides) - 1), k
    return view.line_gather is not None and k > 1 and view.is_aligned(shape, 8 * ACCESS_ALIGNMENT // view.bits)


def _scales_each_line(view: View, is_alternated: bool = False) -> bool:
    if view.scales is None or not (view.scales.strides[-2] or view.scales.steps[-2]):
        return False
    group = view.scales.groups[-2] if view.scales.groups else None
    return is_alternated or group is None or not group.is_repeat or group.size % SCALED_SQUARE != 0


class Problem(NamedTuple):
    """outputs = program(*inputs), over the product of `a` (*batch, m, k) and the transpose of `b` (*batch, n, k).

    The program's further results go to `reductions`, from which `reduced_outputs` are made.
    """

    batch: Shape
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
    c: tuple[View, ...]  # one for each part, or none
    outputs: tuple[View, ...]
    program: Any
    inputs: tuple[Any, ...]
    gate: str | None  # "pairs" or "halves": two columns of the product make one of the outputs
    overlaps: bool  # an output shares memory with something that is still to be read
    reductions: tuple[Reduction, ...]
    reduced_outputs: tuple[ReducedOutput, ...]
    ends: View | None  # the row at which each group of a stack ends; the batch is then the groups
    is_grouped: bool  # then its rows stay the kernel's rows
    scale_k: int | None = None  # with scales on the accumulator: the K that shares them, or 0 for all of it
    k_ends: View | None = None  # as `ends`, for groups that divide K
    block: int = 0  # of the outputs' columns, which the program must be given at once; 0 if it is element-wise
    narrow_outputs: tuple[View, ...] = ()  # the program's next results, which have fewer columns for each block:
    narrow_widths: Shape = ()  # so many

    @property
    def parts(self) -> int:
        return 1 if self.gate is None else 2

    @property
    def b_halves(self) -> tuple[View, View] | None:
        """The B of each part, if they are two plain matrices that a main loop might load side by side."""
        a, b = self.a, self.b
        if self.gate != "halves" or a.fused or a.scales or b.fused or b.scales or b.groups or b.bits < 8 or self.k_ends:
            return None
        half_bytes = self.n // 2 * b.strides[-2] * b.bits // 8
        return b._replace(twin=None), b.twin or b._replace(offset_bytes=b.offset_bytes + half_bytes)

    @property
    def output_shape(self) -> Shape:
        return *self.batch, self.m, self.n // self.parts

    @property
    def is_empty(self) -> bool:
        return 0 in self.output_shape

    @property
    def is_column_major(self) -> bool:
        """Whether the result is better written by its transpose's rows."""
        if self.gate or self.block or self.is_grouped or not self.outputs or min(self.m, self.n) <= 1:
            return False
        row_step, column_step = self.outputs[0].steps[-2:]
        return abs(row_step) < abs(column_step)

    @property
    def is_light(self) -> bool:
        """Whether the epilogue is element-wise and reads no matrix, so that lanes may as well lie down its columns."""
        reads_matrix = any([type(x) is View and all(x.steps[-2:]) for x in (*self.c, *self.inputs)])
        return not (reads_matrix or self.reductions or self.gate or self.block)

    @property
    def extent(self) -> Extent:
        return Extent(max(1, prod(self.batch)), max(1, self.m), max(1, self.n), max(1, self.k))

    @property
    def alignments(self) -> Alignments:
        return Alignments(*map(_alignment, (self.a, self.b, *self.outputs[:1])))

    @property
    def form(self) -> Form:
        a, b, is_column_major = self.a, self.b, self.is_column_major
        upright = self.transposed if is_column_major else self
        shape = upright.output_shape
        runs = [(view, ACCESS_ALIGNMENT // view.dtype.itemsize) for view in upright.outputs]
        is_alternated = self.gate == "halves" and not (b.twin or self.b_halves)  # by a repack, line by line
        return Form(
            arithmetic=self.arithmetic if self.scale_k is None else self.arithmetic.of_codes,
            k_major=(_is_k_major(a, self.m, self.k), is_alternated or _is_k_major(b, self.n, self.k)),
            output_bytes=sum([view.dtype.itemsize for view in self.outputs]),
            is_column_major=is_column_major,
            is_output_aligned=all([shape[-1] % run == 0 and view.is_aligned(shape, run) for view, run in runs]),
            stored=(a.dtype if a.fused else None, b.dtype if b.fused else None),
            is_interleaved=any([x.last_group.size * x.bits >= 8 * ACCESS_ALIGNMENT for x in (a, b) if x.last_group]),
            scale_k=self.scale_k,
            is_light=self.is_light,
            gathers=(_is_gathered(a, self.k), self.gate != "halves" and _is_gathered(b, self.k)),
            scales_each_line=(_scales_each_line(a), _scales_each_line(b, is_alternated)),
        )

    def narrowed(self, width: int) -> "Problem":
        """With the `output_shape` of a narrow output."""
        return self._replace(n=self.n // self.block * width)

    def plain(self, output: View) -> "Problem":
        """With no epilogue, and an `output` that nothing else touches."""
        unfused = self._replace(program=None, inputs=(Product(),), reductions=(), reduced_outputs=())
        return unfused._replace(outputs=(output,), overlaps=False, block=0, narrow_outputs=(), narrow_widths=())

    def _with_result_views(self, change: Callable[[View], View]) -> "Problem":
        return self._replace(
            outputs=with_views(self.outputs, change),
            narrow_outputs=with_views(self.narrow_outputs, change),
            c=with_views(self.c, change),
            inputs=with_views(self.inputs, change),
            reductions=tuple([x._replace(kept=change(x.kept), position=change(x.position)) for x in self.reductions]),
        )

    @property
    def transposed(self) -> "Problem":
        """The same work, stated for the transposed result: A and B change places."""
        swapped = self._replace(
            m=self.n, n=self.m, a=self.b, b=self.a, conjugate=self.conjugate[::-1], arithmetic=self.arithmetic.swapped
        )
        return swapped._with_result_views(lambda view: view.transposed)

    def _without_axis(self, axis: int) -> "Problem":
        def drop(view: View) -> View:
            return view.with_axes(lambda axes: axes[:axis] + axes[axis + 1 :])

        batch = self.batch[:axis] + self.batch[axis + 1 :]
        return self._replace(batch=batch, a=drop(self.a), b=drop(self.b))._with_result_views(drop)

    def _merged(self, axis: int) -> "Problem | None":
        """With this batch axis folded into the next one or, if it is the last, into the rows. None if it cannot be."""
        is_last = axis == len(self.batch) - 1
        inner = self.m if is_last else self.batch[axis + 1]
        merged = inner * self.batch[axis]
        numberings = [view for reduction in self.reductions for view in (reduction.kept, reduction.position)]
        views = [
            *self.a.family(),
            *self.outputs,
            *self.narrow_outputs,
            *self.c,
            *numberings,
            *(x for x in self.inputs if isinstance(x, View)),
        ]
        if not is_last:
            views += self.b.family()
        elif any(view.strides[axis] or view.steps[axis] for view in self.b.family()):
            return None
        if merged >= MAX_EXTENT or any(view.groups and any(view.groups[axis : axis + 2]) for view in views):
            return None
        if inner == 1:  # a single row, whose stride means nothing: the batch's takes its place

            def lift(view: View) -> View:
                return view.with_axes(lambda axes: (*axes[:-2], axes[-3], axes[-1]))

            return self._replace(a=lift(self.a), m=merged)._with_result_views(lift)._without_axis(axis)
        if any(view.strides[axis] != inner * view.strides[axis + 1] for view in views):
            return None
        if is_last:
            return self._replace(m=merged)._without_axis(axis)
        return self._replace(batch=(*self.batch[: axis + 1], merged, *self.batch[axis + 2 :]))._without_axis(axis)

    @property
    def simplified(self) -> "Problem":
        """With as few batch axes as the strides allow."""
        if 1 in self.batch:
            return self._without_axis(self.batch.index(1)).simplified
        for axis in reversed(range(len(self.batch))):
            if merged := self._merged(axis):
                return merged.simplified
        return self
