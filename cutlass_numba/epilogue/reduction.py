"""Reductions in an epilogue. A warp reduces its block of the result, and leaves the state for `FinishReductions`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba.arch.memory import global_store
from cutlass_numba.arch.warp import WARP_THREADS, lane_index, shuffle
from cutlass_numba.compiler import Component, device_function, select, unroll
from cutlass_numba.numeric import Reducer, pack
from cutlass_numba.transform.tensor import GlobalTensor, Patch


@dataclass(frozen=True)
class PartialReduction(Component):
    """`reduces` says whether the rows, and whether the columns, are among the axes that are reduced.

    `states` has a tensor for each part of the state, indexed by (*batch, row, column); along a reduced axis, the index
    counts warps' blocks. `position_strides` give an element's position among those that it is reduced with.
    """

    reducer: Reducer
    reduces: tuple[bool, bool]
    states: tuple[GlobalTensor, ...]
    position_strides: tuple = ()

    @device_function
    def state_of(self, value: Any, patch: Patch, down: int, across: int) -> tuple:
        coord = (*patch.batch, patch.row + down, patch.column + across)
        position = sum([coord[axis] * stride for axis, stride in enumerate(self.position_strides)])
        # What lies outside along an axis that is kept has a state of its own, which is never written.
        in_rows = down < patch.rows_left if self.reduces[0] else True
        in_columns = across < patch.columns_left if self.reduces[1] else True
        return select(in_rows & in_columns, self.reducer.of(value, position), self.reducer.identity)

    @device_function
    def halved(self, held: Any, mask: int) -> Any:
        """Two lanes hold states for the same places. Each takes on half of them, so one shuffle serves two states."""
        is_upper, half, kept = lane_index() & mask != 0, len(held) // 2, []
        for lower, upper in zip(held[:half], held[half:], strict=True):
            (place, own), (_, given) = select(is_upper, (upper, lower), (lower, upper))
            kept.append((place, self.reducer.combine(own, self.reducer.swapped(given, mask))))
        return kept

    @device_function
    def visit(self, patch: Patch, runs: Any, lanes_across: int, block: tuple) -> None:
        """`runs` has (i, j, values) for each of the patch's. `block` is the index of the warp's block."""
        by_rows, by_columns = self.reduces
        together: dict[tuple[int, int], list] = {}
        for i, j, values in runs:
            for e in unroll(patch.width):
                down, across = patch.row_steps[i], patch.column_steps[j] + e
                key = patch.row_steps[0] if by_rows else down, patch.column_steps[0] if by_columns else across
                together.setdefault(key, []).append(self.state_of(values[e], patch, down, across))
        first, stop = 1 if by_columns else lanes_across, WARP_THREADS if by_rows else lanes_across
        # A block has a state if its first element is in the matrix, though the lane that writes it may have none there.
        leader = lane_index() & ~(stop - first)
        rows_left = np.int32(shuffle(patch.rows_left, leader)) if by_rows else patch.rows_left
        columns_left = np.int32(shuffle(patch.columns_left, leader)) if by_columns else patch.columns_left
        top, left = patch.row_steps[0], patch.column_steps[0]
        held = [((i - top, j - left), self.reducer.fold(states)) for (i, j), states in together.items()]
        for _ in unroll(first.bit_length(), stop.bit_length()):
            if len(held) % 2 == 0:
                held = self.halved(held, first)
                first *= 2
        writes = lane_index() & (stop - first) == 0
        for (i, j), own in held:
            down, across = top + i, left + j
            state = self.reducer.across_lanes(own, first, stop)
            row, column = block[0] if by_rows else patch.row + down, block[1] if by_columns else patch.column + across
            inside = writes & (down < rows_left) & (across < columns_left)
            for tensor, value in zip(self.states, state, strict=True):
                place = tensor.at((*patch.batch, row, column))
                global_store(place, pack([value], tensor.dtype), tensor.dtype.itemsize, inside)
