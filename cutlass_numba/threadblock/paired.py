"""Hopper's main loop for two B at once: each fills half of a stage's tile, so one `wgmma` makes both products.

    tile of B:      b0[j : j + h] | b1[j : j + h]
    accumulators:   column c of the first product and column c of the second lie in one thread, h columns apart

An epilogue sees those as the neighbouring columns 2c and 2c + 1 of one product.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from cutlass_numba.compiler import Component, DeviceInt, Pointer, device_function
from cutlass_numba.errors import ConfigError
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.transform.tma_loader import TmaLoader, TmaTensor
from cutlass_numba.warp.accumulator import AccumulatorLayout


@dataclass(frozen=True)
class PairedTmaTensor(TmaTensor):
    second: Any = None

    @device_function
    def batch_coord(self, batch: tuple) -> tuple:
        return TmaTensor(self.tensor_map, self.batch_steps).batch_coord(batch), self.second.batch_coord(batch)


@dataclass(frozen=True)
class PairedTmaLoader(TmaLoader):
    """Its `shape` and its origins count the lines of both."""

    def __post_init__(self) -> None:
        half = self.half.tile
        if half.panel_bytes != self.tile.panel_bytes or (self.k_major and half.panels > 1):
            raise ConfigError(f"a tile of {self.shape} {self.dtype} is not two tiles of half the lines, end to end")

    @cached_property
    def half(self) -> TmaLoader:
        return TmaLoader(self.dtype, (self.shape[0] // 2, self.shape[1]), self.k_major, self.sharers)

    @device_function
    def delivered_bytes(self, source: Any) -> DeviceInt:
        return self.half.delivered_bytes(source) + self.half.delivered_bytes(source.second)

    @device_function
    def clear_unloaded(self, source: Any, stage: Pointer, threads: int) -> None:
        self.half.clear_unloaded(source, stage, threads)
        self.half.clear_unloaded(source.second, stage.offset_bytes(self.half.tile.size_bytes), threads)

    @device_function
    def load(
        self, source: Any, origin: tuple, batch: tuple, stage: Pointer, barrier: Pointer, share: Any, ranks: Any
    ) -> None:
        own = origin[0] // 2, origin[1]
        self.half.load(source, own, batch[0], stage, barrier, share, ranks)
        self.half.load(
            source.second, own, batch[1], stage.offset_bytes(self.half.tile.size_bytes), barrier, share, ranks
        )


@dataclass(frozen=True)
class _DoubledLanes(Component):
    lanes: Any

    @device_function
    def c_coord(self, lane: DeviceInt, element: int) -> tuple[DeviceInt, DeviceInt]:
        row, column = self.lanes.c_coord(lane, element)
        return row, 2 * column


def interleaved(layout: AccumulatorLayout) -> AccumulatorLayout:
    """The same registers, with the columns of the two halves taken in turn."""
    half, (rows, columns) = layout.shape[1] // 2, layout.period
    steps = tuple((row, column % half * 2 + column // half) for row, column in layout.steps)
    return replace(layout, period=(rows, 2 * columns), lanes=_DoubledLanes(layout.lanes), steps=steps)


def first_half(layout: AccumulatorLayout) -> AccumulatorLayout:
    """Where a warp's results lie, if each is made from a column of both halves."""
    rows, half = layout.shape[0], layout.shape[1] // 2
    return replace(layout, shape=(rows, half), steps=tuple(step for step in layout.steps if step[1] < half))


def paired(loop: Any) -> MmaWarpSpecialized | None:
    """`loop`, loading two B. None unless it is Hopper's, and each warpgroup holds whole rows of a tile that halves."""
    if type(loop) is not MmaWarpSpecialized or type(loop.loader_b) is not TmaLoader or loop.warpgroups[1] > 1:
        return None
    b = loop.loader_b
    try:
        return replace(loop, loader_b=PairedTmaLoader(b.dtype, b.shape, b.k_major, b.sharers))
    except ConfigError:
        return None
