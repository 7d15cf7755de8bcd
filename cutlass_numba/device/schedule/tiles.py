"""Launches a multiply: deals its tiles, and any slices of K, to blocks."""

from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from cutlass_numba import dtypes
from cutlass_numba.arch import FastDivmod
from cutlass_numba.device.problem import MAX_EXTENT, Shape
from cutlass_numba.device.schedule import passes
from cutlass_numba.device.schedule.operands import pointer
from cutlass_numba.device.schedule.schedule import MULTIPLY, Draft
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.errors import ShapeError
from cutlass_numba.kernel.fixup import ParallelSplit, SerialSplit, Unsplit
from cutlass_numba.kernel.scheduler import StreamKScheduler, TileGrid, TileScheduler
from cutlass_numba.runtime import Template

BRIEF_MULTIPLY = 2**25  # multiply-adds: up to here, a launch's own cost matters more than where its blocks land


class Multiply(NamedTuple):
    """A multiply that lacks only its scheduler."""

    template: Template
    operands: tuple  # the arguments that come before that
    visitor: Visitor
    batch: Shape
    extent: tuple[int, int, int]  # in the kernel's order of M and N
    splits: int
    refined: Callable[[Any], Any] = lambda scheduler: scheduler  # makes the kernel's scheduler from the usual one

    def arguments(self, scheduler: Any, split: Any) -> tuple:
        return *self.operands, self.refined(scheduler), split, self.visitor


def _serial_split(draft: Draft, blocks: int, tiles: int, slots: int) -> SerialSplit:
    """With a counter for each warp of the `tiles` that are cut, and room for `slots` clusters' partial sums."""
    layout, warps = draft.hierarchy.layout, draft.hierarchy.warps // draft.hierarchy.teams
    shape = 1, tiles * blocks * warps
    counters = draft.dense(dtypes.uint32, shape)
    if tiles:
        passes.clear(draft, "clear the counters of finished slices", counters, shape)
    partials = draft.reserve(dtypes.uint32, (), slots * blocks * warps * SerialSplit.slot_bytes(layout))
    return SerialSplit(layout, warps, blocks, pointer(counters), pointer(partials))


def launch_tiles(draft: Draft, multiply: Multiply) -> None:
    config, family, template, splits = (
        draft.hierarchy.config,
        draft.hierarchy.family,
        multiply.template,
        multiply.splits,
    )
    grid = TileGrid.of(config.threadblock, config.cluster, multiply.batch, multiply.extent, config.swizzle)
    rows, columns, k_tiles = TileGrid.counts(config.threadblock, config.cluster, multiply.extent)
    tiles, streams = prod(multiply.batch) * rows * columns, config.split_k_mode == "stream_k"
    if tiles * (k_tiles if streams else splits) > MAX_EXTENT:
        raise ShapeError(f"this GEMM has {tiles} tiles, too many to number in 32 bits; split the batch")

    scheduler: Any
    split: Any = ParallelSplit() if splits > 1 else Unsplit()
    if streams:
        sample = StreamKScheduler.of(grid, tiles, k_tiles, 1), _serial_split(draft, grid.blocks, 0, 0)
        kernel = draft.backend.kernel(template, multiply.arguments(*sample))
        resident = draft.resident_clusters(template, kernel, grid.blocks)
        streamed, _, workers = StreamKScheduler.split(tiles, k_tiles, resident)
        scheduler = StreamKScheduler.of(grid, tiles, k_tiles, resident)
        split = _serial_split(draft, grid.blocks, streamed, streamed + workers)
    else:
        if splits > 1 and config.split_k_mode == "serial":
            split = _serial_split(draft, grid.blocks, tiles, tiles * splits)
        workers, is_persistent = tiles * splits, family.fills_a_multiprocessor and config.cluster[2] == 1
        scheduler = TileScheduler.of(grid, tiles, k_tiles, splits, workers if is_persistent else None)
        kernel = draft.backend.kernel(template, multiply.arguments(scheduler, split))
        if is_persistent and (resident := draft.resident_clusters(template, kernel, grid.blocks)) < workers:
            workers, scheduler = resident, replace(scheduler, workers=FastDivmod.parameter(resident))

    # Blocks that start early crowd onto whichever multiprocessors come free first, unless each fills one.
    early = family.fills_a_multiprocessor or prod(multiply.batch) * prod(multiply.extent) <= BRIEF_MULTIPLY
    geometry = draft.geometry(template, workers, grid.blocks, early)
    draft.add_compiled(MULTIPLY, template, kernel, multiply.arguments(scheduler, split), geometry)
