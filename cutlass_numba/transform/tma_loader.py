"""The tile loader for TMA: one thread copies a whole tile, and the blocks of a cluster share the work."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, shared_store
from cutlass_numba.arch.tma import MAX_BOX_EXTENT, tma_load
from cutlass_numba.compiler import (
    Component,
    DeviceInt,
    Pointer,
    cuda,
    device_function,
    launch_needs,
    launch_requests,
    rolled,
    unroll,
)
from cutlass_numba.compiler.needs import Box
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.swizzle import SwizzledTile


@dataclass(frozen=True)
class TmaTensor(Component):
    """A tensor map over (contiguous, strided) or, with a batch, over a third axis too.

    However many axes the batch has, they share that third one: a step along each is a whole number of its steps.
    """

    tensor_map: Any
    batch_steps: tuple = ()
    scales: Any = field(default=None, kw_only=True)  # of a quantised operand whose codes are multiplied
    evicts_first: Any = field(default=None, kw_only=True)  # as in `tma_load`
    lines: DeviceInt = field(default=None, kw_only=True)  # of the map's box, if the loader `can_clip`

    @device_function
    def batch_coord(self, batch: tuple) -> tuple:
        """What follows the first two coordinates, for the matrix at the index `batch`."""
        return (sum([batch[axis] * self.batch_steps[axis] for axis in unroll(len(batch))]),) if batch else ()


@dataclass(frozen=True)
class TransformedTmaTensor(TmaTensor):
    """One of `extent` (M, K) with a `prologue`, whose arrays are indexed by (*batch, M, K).

    `spans` says for each input along how many elements of K it is known to stay the same: 1, or a multiple of 8.
    Its last axis counts those spans.
    """

    extent: tuple = ()
    prologue: Any = None
    spans: tuple[int, ...] = ()


@dataclass(frozen=True)
class TmaLoader(Component):
    """Loads a tile of `shape` (M or N, K). Each of the `sharers` blocks that need it loads a part for all of them."""

    dtype: DType
    shape: tuple[int, int]
    k_major: bool
    sharers: int = 1

    def __post_init__(self) -> None:
        if self.part[1] % 8 or self.tile.panel_bytes < 16:
            raise ConfigError(
                f"TMA cannot share a tile of {self.shape} {self.dtype} among {self.sharers} blocks: "
                "each part must have a multiple of 8 lines of at least 16 bytes; use a smaller cluster or a larger tile"
            )

    @cached_property
    def tile(self) -> SwizzledTile:
        mn, k = self.shape
        return SwizzledTile((k, mn) if self.k_major else (mn, k), sizeof_bits(self.dtype))

    @property
    def shares_by_panels(self) -> bool:
        return self.tile.panels % self.sharers == 0

    @property
    def part(self) -> tuple[int, int]:
        """The (contiguous, strided) elements that one block loads."""
        contiguous, strided = self.tile.shape
        if self.shares_by_panels:
            return contiguous // self.sharers, strided
        return contiguous, strided // self.sharers if strided % self.sharers == 0 else 1

    @cached_property
    def box(self) -> tuple[int, int]:
        """The (contiguous, strided) elements that one instruction loads."""
        lines = max(n for n in range(8, MAX_BOX_EXTENT + 1, 8) if self.part[1] % n == 0)
        return self.tile.panel_elements, lines

    @property
    def can_clip(self) -> bool:
        """Whether a map's box may have fewer lines than `box`, for an operand that has no more.

        TMA takes longer over a line of zeros than over a real one, so such lines are better cleared once.
        """
        return self.k_major and self.box[1] == self.shape[0]

    @device_function
    def delivered_bytes(self, source: TmaTensor) -> DeviceInt:
        """Those that one tile counts on its barrier."""
        return self.tile.size_bytes if source.lines is None else source.lines * (self.tile.size_bytes // self.shape[0])

    @device_function
    def clear_unloaded(self, source: TmaTensor, stage: Pointer, threads: int) -> None:
        """The block's first `threads` write zeros to the lines that a clipped box leaves out."""
        if source.lines is not None:
            first = source.lines * self.tile.panel_bytes + cuda.threadIdx.x * MAX_ACCESS_BYTES
            for offset in rolled(first, self.shape[0] * self.tile.panel_bytes, threads * MAX_ACCESS_BYTES):
                for k in unroll(0, self.shape[1], self.tile.panel_elements):
                    panel = stage.offset_bytes(self.tile.unswizzled_bytes(k, 0))
                    shared_store(panel.offset_bytes(offset), [np.uint32(0)] * 4, MAX_ACCESS_BYTES)

    def _note_box(self, source: TmaTensor) -> None:
        """So that the launch can compare it with the box of a tensor map that the caller made."""
        if (parameter := launch_requests().parameter_of(source.tensor_map)) is not None:
            launch_needs().add("boxes", Box(parameter, self.tile.panel_bytes, self.box[1], self.tile.swizzle_bytes))

    @device_function
    def load(
        self, source: TmaTensor, origin: tuple, batch: tuple, stage: Pointer, barrier: Pointer, share: Any, ranks: Any
    ) -> None:
        """Starts part `share` of the tile at `origin`, (M or N, K), for the blocks in the bit mask `ranks`."""
        self._note_box(source)
        first = (origin[1], origin[0]) if self.k_major else origin
        own = (share * self.part[0], 0) if self.shares_by_panels else (0, share * self.part[1])
        spacing = max(1, 8 // self.tile.element_bits)  # TMA counts narrower elements in bytes
        stage = stage.offset_bytes(self.tile.unswizzled_bytes(own[0], own[1]))
        for contiguous in unroll(0, self.part[0], self.box[0]):
            for strided in unroll(0, self.part[1], self.box[1]):
                destination = stage.offset_bytes(self.tile.unswizzled_bytes(contiguous, strided))
                coord = ((first[0] + own[0] + contiguous) // spacing, first[1] + own[1] + strided, *batch)
                mask = ranks if self.sharers > 1 else None
                tma_load(destination, source.tensor_map, coord, barrier, mask, evicts_first=source.evicts_first)
