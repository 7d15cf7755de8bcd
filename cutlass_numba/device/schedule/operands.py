"""Whether a main loop can read an operand where it lies, and the kernel arguments that describe arrays."""

import functools
from dataclasses import replace
from math import gcd
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.divide import FastDivmod
from cutlass_numba.compiler import Parameter, Pointer, TensorMapParameter
from cutlass_numba.device.problem import MAX_EXTENT, Group, Scalar, Shape, View, spacing
from cutlass_numba.device.problem.view import NO_MEMORY, Gather, Halves, Lookup
from cutlass_numba.dtypes import DType
from cutlass_numba.epilogue.blocks import InBlocks
from cutlass_numba.epilogue.quads import ACCESS, ReadByQuads
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.layout.swizzle import SwizzledTile
from cutlass_numba.runtime import ACCESS_ALIGNMENT, Slot, TensorMap
from cutlass_numba.threadblock.block_scales import Scales
from cutlass_numba.threadblock.mma_mixed_input import PAIR_PERIOD
from cutlass_numba.threadblock.storage import round_up
from cutlass_numba.transform import GlobalOperand, GlobalTensor
from cutlass_numba.transform.dequantize import prologue_of
from cutlass_numba.transform.gather import GatherLoader
from cutlass_numba.transform.indexing import Positions, Table
from cutlass_numba.transform.prologue import Prologue
from cutlass_numba.transform.rowwise import RowwiseOutput
from cutlass_numba.transform.tensor import Alternating, Listed, Selected
from cutlass_numba.transform.tma_loader import TmaLoader, TmaTensor, TransformedTmaTensor

MAX_TMA_STRIDE_BYTES = 2**40
_BY_SIZE = {1: dtypes.uint8, 2: dtypes.uint16, 4: dtypes.uint32, 8: dtypes.uint64}  # TMA only moves the bits
_kept = functools.lru_cache(maxsize=256)  # for what stays as it is when M changes


@functools.lru_cache(maxsize=1024)
def int32(value: int) -> Parameter:
    return Parameter(dtypes.int32, value)


def int64(value: int) -> Parameter:
    return Parameter(dtypes.int64, value)


def _pitch_bytes(view: View, shape: Shape) -> int:
    if shape[-2] > 1 or view.line_gather:
        return view.strides[-2] * view.bits // 8
    return round_up(shape[-1] * view.bits, 8 * ACCESS_ALIGNMENT) // 8


def _batch_axis(view: View, shape: Shape) -> tuple[int, int, list[int]]:
    """One axis that every batch index lands on: its extent, its stride in bytes, and the steps along it."""
    if len(shape) == 2:
        return 1, ACCESS_ALIGNMENT, []
    strides = [stride * view.bits // 8 for stride in view.strides[:-2]]
    unit = gcd(*strides) or ACCESS_ALIGNMENT
    steps = [stride // unit for stride in strides]
    return 1 + sum(step * (n - 1) for step, n in zip(steps, shape[:-2], strict=True)), unit, steps


def obstacle(view: View, shape: Shape, loader: Any = None) -> str | None:
    """Why `loader`, by default TMA, cannot move lines along the last axis 16 bytes at a time, if it cannot."""
    return _obstacle(view, (*shape[:-2], min(shape[-2], 2), shape[-1]), loader)  # more lines than two change nothing


@_kept
def _obstacle(view: View, shape: Shape, loader: Any) -> str | None:
    by_tma = loader is None or isinstance(loader, TmaLoader)
    looks_up = view.line_gather and not by_tma and loader.k_major
    *others, group = (None,) if looks_up else view.groups or (None,)
    if any(own and own.remaps for own in (*others, group)):
        return "its elements are wanted in another order"
    if view.steps[-1] != 1 and shape[-1] > 1:
        return f"its elements are {view.steps[-1]} apart along the axis that must be contiguous"
    if any(others) or (group and (by_tma or not loader.follows_groups_of(group.size))):
        return "it is interleaved in a way that the loads cannot follow"
    if not view.is_aligned(shape, 8 * ACCESS_ALIGNMENT // view.bits):
        return f"its lines do not all start at multiples of {ACCESS_ALIGNMENT} bytes"
    if shape[-1] * view.bits % 8:
        return "its lines end in the middle of a byte"
    if by_tma:
        pitch_bytes, (extent, unit, steps) = _pitch_bytes(view, shape), _batch_axis(view, shape)
        if pitch_bytes < shape[-1] * view.bits // 8 or min(steps, default=0) < 0:
            return "TMA cannot follow lines that run backwards or overlap"
        if max(pitch_bytes, unit) >= MAX_TMA_STRIDE_BYTES or extent > MAX_EXTENT:
            return "its strides are beyond TMA's range"
    return None


def pointer(view: View | Scalar, dtype: DType | None = None) -> Pointer:
    offset_bytes = view.offset_bytes if isinstance(view, View) else 0
    return Pointer(view.dtype if dtype is None else dtype, Parameter(dtypes.int64, Slot(view.slot, offset_bytes)))


@_kept
def scalar_argument(scalar: Scalar) -> Any:
    if scalar.stride is not None:
        return Table(pointer(scalar), 1 if scalar.stride == 1 else int64(scalar.stride))
    return pointer(scalar) if scalar.on_device else Parameter(scalar.dtype, Slot(scalar.slot))


def loaded_argument(
    loader: Any, view: View, own_shape: Shape, shape: Shape, conjugates: bool, is_streamed: bool
) -> Any:
    """For a main loop's `loader`. The last axis is the contiguous one; `own_shape` has 1 where the batch broadcasts."""
    if isinstance(loader, TmaLoader):
        stored = _tma_operand(loader, view, own_shape, is_streamed)
        if not view.fused:
            return stored
        if not loader.k_major:  # a prologue on wgmma's registers sees (*batch, M or N, K), however that is stored
            view, shape = view.transposed, (*shape[:-2], shape[-1], shape[-2])
        fused: Any = view.fused
        spans = tuple([_span(x, loader.shape[1]) for x in fused.inputs])
        inputs = [_in_spans(x, shape, span, loader.shape[1]) for x, span in zip(fused.inputs, spans, strict=True)]
        prologue: Prologue | None = prologue_of(fused.program, tuple(inputs), fused.rounded, False)
        return TransformedTmaTensor(
            **vars(stored), extent=tuple(map(int32, shape[-2:])), prologue=prologue, spans=spans
        )
    strides_bytes = [int64(stride * view.bits // 8) for stride in view.strides]
    group = view.last_group and (view.last_group.size, strides_bytes[-1])
    prologue = _prologue(view, shape, loader.block[0], conjugates) if view.fused else None
    pitch_bytes = int64(_pitch_bytes(view, shape))
    operand = GlobalOperand(pointer(view, dtypes.uint8), pitch_bytes, tuple(strides_bytes[:-2]), group, prologue)
    extent = tuple(map(int32, shape[-2:])) if isinstance(loader, GatherLoader) else ()
    return replace(operand, lines=view.line_gather and _remap_argument(view.line_gather), extent=extent)


def with_moving_start(view: View, shape: Shape, loader: Any) -> tuple[View, Shape]:
    """For groups that divide K, along which lines lie. TMA gets a batch whose i-th matrix starts at line i."""
    if not isinstance(loader, TmaLoader):
        return view, shape
    return view._replace(strides=(view.strides[1], *view.strides[1:])), (shape[1], *shape[1:])


def _source(x: Any, shape: Shape, run: int) -> Any:
    return tensor_argument(x, shape, run, is_source=True) if isinstance(x, View) else x and scalar_argument(x)


def _prologue(view: Any, shape: Shape, run: int, conjugates: bool) -> Prologue:
    inputs = [_source(x, shape, run) for x in view.fused.inputs]
    return Prologue(view.fused.program, tuple(inputs), view.fused.rounded, conjugates)


def _span(source: Any, tile_k: int) -> int:
    if not isinstance(source, View):
        return 1
    if (group := source.last_group) is None and source.strides[-1] == 0:
        return tile_k
    span = gcd(group.size, tile_k) if group and group.is_repeat else 1
    return span if span % PAIR_PERIOD == 0 else 1


def _in_spans(x: Any, shape: Shape, span: int, tile_k: int) -> Any:
    """A prologue's input with an element for each `span` of K, so that a tile's are one run, and often one load."""
    if span == 1:
        return _source(x, shape, 1)
    size = x.last_group.size // span if x.last_group else 1
    groups = (*(x.groups or [None] * len(shape))[:-1], Group(size, 0) if size > 1 else None)
    run = tile_k // span
    view, shape = x._replace(groups=groups if any(groups) else None), (*shape[:-1], ceil_div(shape[-1], span))
    return _source(view, shape, run) if run.bit_count() == 1 else strided_argument(view)


def scales_argument(view: View | None, shape: Shape, tile: tuple[int, int], varies: bool) -> Scales:
    """For an operand of (*batch, line, K) whose tiles start at multiples of `tile`, (lines, K)."""
    lines, depth = tile
    group = view.groups[-2] if view and view.groups else None
    is_uniform = lines > 1 and group is not None and group.is_repeat and group.size % lines == 0
    extent = int32(shape[-2]), int32(ceil_div(shape[-1], depth))
    return Scales(view and _in_spans(view, shape, depth, depth), extent, is_uniform, varies)


@_kept
def _tma_operand(loader: TmaLoader, view: View, shape: Shape, is_streamed: bool) -> TmaTensor:
    is_tf32 = loader.dtype == dtypes.float32  # wgmma reads float32 in no other way, and would truncate it
    box, lines = loader.box, None
    if loader.can_clip:
        box = box[0], min(box[1], shape[-2])
        lines = int32(box[1])
    tensor_map, steps = _tensor_map(view, shape, box, loader.tile, is_tf32)
    return TmaTensor(tensor_map, steps, evicts_first=Parameter(dtypes.boolean, is_streamed), lines=lines)


def _tensor_map(
    view: View, shape: Shape, box: tuple[int, int], tile: SwizzledTile, is_tf32: bool = False
) -> tuple[TensorMapParameter, tuple]:
    """With a `TmaTensor`'s `batch_steps`. TMA moves a `box` at a time, whose first side is along the last axis."""
    each = spacing(view.dtype)  # TMA moves narrower elements as bytes
    extents, strides, steps = [ceil_div(shape[-1], each), shape[-2]], [_pitch_bytes(view, shape)], list[int]()
    if len(shape) > 2:
        extent, unit, steps = _batch_axis(view, shape)
        extents, strides = [*extents, extent], [*strides, unit]
    address, dtype = Slot(view.slot, view.offset_bytes), view.dtype if is_tf32 else _BY_SIZE[view.dtype.itemsize]
    sides = (box[0] // each, box[1], 1)[: len(extents)]
    tensor_map = TensorMap(dtype, address, tuple(extents), tuple(strides), sides, tile.swizzle_bytes, is_tf32)
    return TensorMapParameter(tensor_map), tuple(map(int32, steps))


def leaves_in_slabs(view: View, shape: Shape) -> bool:
    """Whether an output can be written 16 bytes at a time: by TMA or, if its rows are scattered, by lanes."""
    if shape[-1] * view.dtype.itemsize % ACCESS_ALIGNMENT:
        return False
    if view.line_gather:
        return view.is_aligned(shape, ACCESS_ALIGNMENT // view.dtype.itemsize)
    return obstacle(view, shape) is None


def slab_argument(view: View, shape: Shape, tile: SwizzledTile, is_ragged: bool) -> TmaTensor | RowwiseOutput:
    """For an output that leaves in slabs of `tile`. If it `is_ragged`, a group may end in the middle of one."""
    whole = None if view.line_gather else TmaTensor(*_tensor_map(view, shape, tile.shape, tile))
    if whole and not is_ragged:
        return whole
    return RowwiseOutput(tensor_argument(view, shape, ACCESS_ALIGNMENT // view.dtype.itemsize), whole)


def tensor_argument(view: View, shape: Shape, width: int, *, is_source: bool = False) -> GlobalTensor:
    """For a kernel that takes runs of `width`. A source's rows and columns may be known to broadcast."""
    general = strided_argument(view)
    if view.slot == NO_MEMORY:
        return general
    strides, groups = list(general.strides), list[Any](general.groups or [None] * len(shape))
    last = view.last_group
    if shape[-1] % width == 0 and view.is_aligned(shape, width):
        if last:
            groups[-1] = groups[-1][0], 1
        else:
            strides[-1] = 1
    for axis in (-2, -1):
        if is_source and view.strides[axis] == 0 and groups[axis] is None:
            strides[axis] = 0
    is_uniform = last is not None and last.is_repeat and last.size % width == 0
    return GlobalTensor(general.data, tuple(strides), tuple(groups) if view.groups else None, is_uniform)


def _remap_argument(x: Lookup | Halves | Gather) -> Any:
    if isinstance(x, Gather):
        return Selected(pointer(x.indices), int32(x.count - 1), int64(x.indices.strides[0]), int32(x.rows))
    if isinstance(x, Lookup):
        return Listed(pointer(Scalar(x.slot, dtypes.int32)), int32(x.count - 1))
    return Alternating(int32(x.half))


def in_blocks(tensor: GlobalTensor, view: View, block: int) -> GlobalTensor:
    """The argument for `view`, in a kernel whose patches are one `block` wide."""
    *others, last = view.groups or (None,)
    if not last or last.size != block or last.remaps or any(others) or view.bits < 8 or view.slot == NO_MEMORY:
        return tensor
    return InBlocks(tensor.data, tensor.strides, tensor.groups, tensor.is_uniform)


def read_by_quads(tensor: GlobalTensor, view: View, shape: Shape) -> GlobalTensor:
    """The argument for `view`, in an epilogue that `reads_by_quads`."""
    if type(tensor) is not GlobalTensor or view.bits != 16 or view.groups or tensor.has_stride(-2, 0):
        return tensor
    is_whole = tensor.has_stride(-1, 1) and shape[-1] % ACCESS == 0 and view.is_aligned(shape, ACCESS)
    return ReadByQuads(tensor.data, tensor.strides) if is_whole else tensor


def _group_argument(group: Group) -> tuple:
    return FastDivmod.parameter(group.size), group.inner and int64(group.inner), *map(_remap_argument, group.remaps)


def strided_argument(view: View) -> GlobalTensor:
    """With every stride a run-time value, so that one kernel serves them all."""
    groups = [group and _group_argument(group) for group in view.groups or ()]
    if view.slot == NO_MEMORY:
        strides = [stride if stride in (0, 1) and not groups else int64(stride) for stride in view.strides]
        return Positions(Pointer(view.dtype, int64(0)), tuple(strides), tuple(groups) or None)
    return GlobalTensor(pointer(view), tuple(map(int64, view.strides)), tuple(groups) or None)
