"""Arrays and numbers as the kernels see them: strides, with a numbered slot in place of every address and value."""

from collections.abc import Callable, Iterator
from math import gcd
from typing import Any, NamedTuple

from cutlass_numba.dtypes import BITS, DType
from cutlass_numba.runtime import ACCESS_ALIGNMENT, Array

Shape = tuple[int, ...]

NO_MEMORY = -1  #: the slot of a view whose elements are their own offsets


class Lookup(NamedTuple):
    """Index i stands for the i-th of the `count` int32 in a slot."""

    slot: int
    count: int  # type: ignore[assignment]


class Halves(NamedTuple):
    """Indices stand for those below `half` and those from there on, in turn."""

    half: int


class Gather(NamedTuple):
    """Index i stands for the i-th of the `count` in `indices`: one of that many `rows`, or else none at all."""

    indices: "View"
    count: int  # type: ignore[assignment]
    rows: int


class Group(NamedTuple):
    """Index i along an axis lies `i // size * stride + i % size * inner` along. A repeat has an `inner` of 0."""

    size: int
    inner: int
    remaps: tuple[Lookup | Halves | Gather, ...] = ()  # what becomes of the index before that

    @property
    def is_repeat(self) -> bool:
        """Whether each `size` neighbours are one element."""
        return self.inner == 0 and not self.remaps


class Fused(NamedTuple):
    """A prologue. Each input is a `View` indexed as the operand is, a `Scalar`, or None for the operand's element."""

    program: Any
    inputs: tuple[Any, ...]
    rounded: DType


class View(NamedTuple):
    """An array indexed by (*batch, row, column), whose first element lies `offset_bytes` past its slot's address.

    `misalignment` is that address modulo 16. Strides count elements, also of types narrower than a byte.
    """

    slot: int
    dtype: DType
    strides: tuple[int, ...]
    misalignment: int = 0
    offset_bytes: int = 0
    groups: tuple[Group | None, ...] | None = None
    fused: Fused | None = None
    name: str = ""
    scales: "View | None" = None  # of codes that are multiplied as they are; indexed as this view is
    twin: "View | None" = None  # what stands in its place in the second product of a pair

    @staticmethod
    def of(array: Array, slot: int) -> "View":
        """Indexed by the array's own axes. Of `Rows`, it is the whole matrix."""
        array = array.selection.whole if array.selection else array
        scale = 1 if array.storage else spacing(array.dtype)
        strides = tuple([stride * scale if n > 1 else 0 for n, stride in zip(array.shape, array.strides, strict=True)])
        axis, size = array.groups or (None, 0)
        groups = tuple([Group(size, 1) if i == axis else None for i in range(array.ndim)]) if size else None
        return View(slot, array.dtype, strides, array.pointer % ACCESS_ALIGNMENT, 0, groups, name=array.name)

    @property
    def bits(self) -> int:
        return BITS[self.dtype]

    @property
    def steps(self) -> tuple[int, ...]:
        """How far apart neighbours lie along each axis."""
        if not self.groups:
            return self.strides
        return tuple(
            [group.inner if group else stride for stride, group in zip(self.strides, self.groups, strict=True)]
        )

    @property
    def last_group(self) -> Group | None:
        return self.groups[-1] if self.groups else None

    def family(self) -> Iterator["View"]:
        """This view, its scales, those that its prologue reads, and the same of its twin."""
        yield from filter(None, (self, self.scales))
        yield from (x for x in (self.fused.inputs if self.fused else ()) if isinstance(x, View))
        yield from self.twin.family() if self.twin else ()

    def with_axes(self, change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> "View":
        """With the same selection or reordering applied to everything that is listed by axis. 0 makes a new axis."""
        view = self._replace(strides=change(self.strides))
        if self.groups:
            groups = tuple([group or None for group in change(self.groups)])
            view = view._replace(groups=groups if any(groups) else None)
        return view.with_family(lambda x: x.with_axes(change)) if self.fused or self.scales or self.twin else view

    def with_family(self, change: Callable[["View"], "View"]) -> "View":
        """With a change to each of its `family` but itself."""
        fused = self.fused and self.fused._replace(inputs=with_views(self.fused.inputs, change))
        return self._replace(
            fused=fused, scales=self.scales and change(self.scales), twin=self.twin and change(self.twin)
        )

    def remapped(self, axis: int, remap: Lookup | Halves) -> "View":
        """With its whole family in another order along `axis`."""
        view, groups = (
            self.with_family(lambda x: x.remapped(axis, remap)),
            list(self.groups or [None] * len(self.strides)),
        )
        if not self.strides[axis] and not self.steps[axis]:
            return view
        group = groups[axis] or Group(1, 0)
        groups[axis] = group._replace(remaps=(remap, *group.remaps))
        return view._replace(groups=tuple(groups))

    def gathered(self, gather: Gather) -> "View":
        """Some rows of a matrix, and of its whole family."""
        rows, columns = self.groups or (None, None)
        rows = rows or Group(1, self.strides[0])
        view = self.with_family(lambda x: x.gathered(gather))
        return view._replace(groups=(rows._replace(remaps=(gather, *rows.remaps)), columns))

    @property
    def line_gather(self) -> Gather | None:
        """That of its rows, if it is all that sets them apart from a plain array's."""
        *batch, rows, columns = self.groups or (None, None)
        if any(batch) or columns or not rows or rows.size > 1 or len(rows.remaps) != 1:
            return None
        return rows.remaps[0] if isinstance(rows.remaps[0], Gather) else None

    def padded(self, count: int) -> "View":
        """With new axes in front, up to `count`."""
        missing = count - len(self.strides)
        return self.with_axes(lambda axes: (0,) * missing + axes) if missing > 0 else self

    @property
    def transposed(self) -> "View":
        return self.with_axes(lambda axes: (*axes[:-2], axes[-1], axes[-2]))

    def is_aligned(self, shape: Shape, run: int) -> bool:
        """Whether rows are made of contiguous runs of that many elements, each aligned to its size or to 16 bytes."""
        group, steps, bits = self.last_group, self.steps, self.bits
        if (steps[-1] != 1 and shape[-1] > 1) or (group and (group.size % run or group.remaps)):
            return False
        jump = self.strides[-1] if group else 0  # every row or group starts at a multiple of this
        groups = self.groups or (None,) * len(shape)
        for extent, stride, step, own in zip(shape[:-1], self.strides, steps, groups, strict=False):
            if extent > 1 or (own and own.remaps):
                jump = gcd(jump, stride, step)
        start_bits = gcd(8 * (self.misalignment + self.offset_bytes), jump * bits)
        return start_bits % max(8, min(run * bits, 8 * ACCESS_ALIGNMENT)) == 0


class Scalar(NamedTuple):
    """A number in a slot or, if `on_device`, its address there. With a `stride`, that is a table's."""

    slot: int
    dtype: DType
    on_device: bool = False
    stride: int | None = None


def spacing(dtype: DType) -> int:
    """How many elements' room one takes in a plain array, which gives each at least a byte."""
    return 8 * dtype.itemsize // BITS[dtype]


def with_views(inputs: tuple[Any, ...], change: Callable[[View], View]) -> tuple[Any, ...]:
    return tuple([change(x) if isinstance(x, View) else x for x in inputs])
