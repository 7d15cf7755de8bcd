"""The simplest path to memory: each thread writes the elements that it holds."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.compiler import Pointer, device_function
from cutlass_numba.epilogue.base import EpilogueBase, Place
from cutlass_numba.epilogue.visitor import Visitor
from cutlass_numba.warp.accumulator import Accumulator


@dataclass(frozen=True)
class DirectEpilogue(EpilogueBase):
    """Needs no shared memory and no barrier, but writes in pieces as short as a few lanes' runs.

    `width` is the longest run that every array is aligned for.
    """

    width: int = 1

    @property
    def steps(self) -> tuple[tuple, tuple]:
        last_row = self.layout.row_of(self.layout.shape[0] - 1)
        return self.steps_in((0, 0), (last_row + 1, self.layout.shape[1]), min(self.width, self.run))

    @device_function
    def store(self, shared: Pointer, accumulator: Accumulator, visitor: Visitor, place: Place, begun: Any) -> None:
        (rows, columns), lane, width = self.steps, self.layout.lane_origin(), min(self.width, self.run)
        for down in rows:
            patch = visitor.patch(place.batch, place.row + lane[0], place.column + lane[1], (down,), columns, width)
            fetched = visitor.fetch(patch)
            for j, across in enumerate(columns):
                visitor.visit(fetched, patch, 0, j, self.run_at(accumulator, down, across, width))
