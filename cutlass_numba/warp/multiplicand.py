"""How a warp reads its operands from shared memory: one fragment for each step along K.

Coordinates here are (M or N, K), for A and B alike. `origin` is worked out once, and `load` then costs little more
than its loads.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.arch.matrix import ldmatrix
from cutlass_numba.arch.memory import concatenate, shared_load
from cutlass_numba.arch.mma import MmaAtom
from cutlass_numba.arch.warp import lane_index
from cutlass_numba.compiler import Component, Fragment, Pointer, device_function, unroll
from cutlass_numba.layout.swizzle import SharedTile, SwizzledTile


@dataclass(frozen=True)
class MultiplicandIterator(Component):
    """Reads `extent` rows of A, or columns of B, from `tile`, whose contiguous axis is K if `k_major`."""

    tile: SharedTile
    k_major: bool
    extent: int

    @device_function
    def offset_bytes(self, mn: Any, k: Any) -> Any:
        return self.tile.offset_bytes(k, mn) if self.k_major else self.tile.offset_bytes(mn, k)

    @device_function
    def address(self, stage: Pointer, origin: Any, mn: int, k: int) -> Pointer:
        step = (k, mn) if self.k_major else (mn, k)
        if isinstance(self.tile, SwizzledTile):  # with the constant last, no register is spent on each load's offset
            flipped, added = self.tile.step_terms(*step)
            return stage.offset_bytes(origin ^ flipped).offset_bytes(added)
        return stage.offset_bytes(self.tile.step(origin, *step))

    def origin(self, mn: Any, k: Any) -> Any:
        """This lane's offset in the tile, for a warp whose part of it starts at (mn, k)."""
        raise NotImplementedError

    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        """The lane's registers for the step that starts `k` into the warp's part."""
        raise NotImplementedError


@dataclass(frozen=True)
class SimtIterator(MultiplicandIterator):
    """Reads runs of `run` elements along M or N. The lanes along that axis take turns, a run each.

    From a tile whose contiguous axis is K, a run is one word along K.
    """

    lanes: Any
    axis: int
    run: int

    @device_function
    def origin(self, mn: Any, k: Any) -> Any:
        return self.offset_bytes(mn + self.lanes.c_coord(lane_index(), 0)[self.axis], k)

    @device_function
    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        size_bytes, period = (
            4 if self.k_major else self.run * self.tile.element_bits // 8,
            self.run * self.lanes.shape[self.axis],
        )
        runs = [shared_load(self.address(stage, origin, mn, k), size_bytes) for mn in unroll(0, self.extent, period)]
        return concatenate(runs, size_bytes)


@dataclass(frozen=True)
class AtomIterator(MultiplicandIterator):
    """Reads the registers of `atom`'s operand A (`axis` 0) or B (`axis` 1), for a row or a column of atoms."""

    atom: MmaAtom
    axis: int

    @device_function
    def coord(self, lane: Any, i: Any) -> tuple[Any, Any]:
        if self.axis == 0:
            return self.atom.a_coord(lane, i)
        k, n = self.atom.b_coord(lane, i)
        return n, k

    @cached_property
    def steps(self) -> tuple[tuple[int, int], ...]:
        """Where each element of a lane lies, from its first."""
        own = [self.coord(0, i) for i in range((self.atom.a_elements, self.atom.b_elements)[self.axis])]
        return tuple((first + mn, k) for first in range(0, self.extent, self.atom.shape[self.axis]) for mn, k in own)


@dataclass(frozen=True)
class LdmatrixIterator(AtomIterator):
    """Reads by `ldmatrix`, up to four registers at once. Unless K is contiguous, elements must have 16 bits."""

    @cached_property
    def matrices(self) -> tuple[tuple[int, int], ...]:
        """Where the 8 x 16-byte matrix behind each register starts."""
        return self.steps[:: self.atom.elements_per_register]

    @property
    def group(self) -> int:
        count = len(self.matrices)
        return min(4, count & -count)

    @device_function
    def origin(self, mn: Any, k: Any) -> Any:
        lane = lane_index()
        mn, k = (mn + lane % 8, k) if self.k_major else (mn, k + lane % 8)
        for bit in unroll(self.group // 2):  # lanes 8i to 8i + 7 address matrix i
            chosen, step = (lane >> (3 + bit)) & 1, self.matrices[1 << bit]
            mn, k = mn + chosen * step[0], k + chosen * step[1]
        return self.offset_bytes(mn, k)

    @device_function
    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        words = Fragment(np.uint32, len(self.matrices))
        for i in unroll(0, len(words), self.group):
            row = self.address(stage, origin, self.matrices[i][0], k + self.matrices[i][1])
            words[i : i + self.group] = ldmatrix(row, self.group, transpose=not self.k_major)
        return words


@dataclass(frozen=True)
class GatherIterator(AtomIterator):
    """Reads element by element, which serves any atom and any tile of whole bytes."""

    @device_function
    def origin(self, mn: Any, k: Any) -> Any:
        own = self.coord(lane_index(), 0)
        return self.offset_bytes(mn + own[0], k + own[1])

    @device_function
    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        places = [self.address(stage, origin, step[0], k + step[1]) for step in self.steps]
        if self.atom.a_dtype == dtypes.float64:
            return Fragment.of(np.float64, [place.cast(np.float64)[0] for place in places])
        size_bytes = self.tile.element_bits // 8
        return concatenate([shared_load(place, size_bytes) for place in places], size_bytes)


@dataclass(frozen=True)
class VoltaIterator(GatherIterator):
    """Reads each atom's four elements at once, as they are neighbours in all of Volta's layouts."""

    @device_function
    def load(self, stage: Pointer, origin: Any, k: int) -> Fragment:
        places = [self.address(stage, origin, step[0], k + step[1]) for step in self.steps[:: self.atom.a_elements]]
        return concatenate([shared_load(place, 8) for place in places], 8)
