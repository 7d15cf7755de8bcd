"""Loads of a 16-bit matrix for an epilogue on `wgmma`'s registers, where a lane holds two columns in every eight.

Each of a quad's four lanes reads eight columns at once, and the quad then transposes its words:

    columns    0..7      8..15     16..23    24..31
    read by    0 0 0 0   1 1 1 1   2 2 2 2   3 3 3 3
    held by    0 1 2 3   0 1 2 3   0 1 2 3   0 1 2 3

That takes a quarter of the loads, and each uses all of the sectors that it touches.
"""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.arch.warp import lane_index, shuffle_xor
from cutlass_numba.compiler import device_function, select, unroll
from cutlass_numba.transform.tensor import GlobalTensor, Patch
from cutlass_numba.warp.tiles.slab import RUN

QUAD = 4  # lanes that hold neighbouring pairs of one row
ACCESS = QUAD * RUN  # elements


@dataclass(frozen=True)
class ReadByQuads(GlobalTensor):
    """Its rows are whole, aligned accesses, and a patch is a multiple of `QUAD` accesses wide."""

    @device_function
    def fetch(self, patch: Patch, wanted: Any = True) -> Any:
        shift = lane_index() % QUAD * (ACCESS - RUN)
        corner, columns_left = (*patch.batch, patch.row, patch.column + shift), patch.columns_left - shift
        return [
            self.load(corner, down, across, ACCESS, wanted & (down < patch.rows_left) & (across < columns_left))
            for down in patch.row_steps
            for across in patch.column_steps[::QUAD]
        ]

    @device_function
    def arranged(self, fetched: Any) -> Any:
        return [[[word]] for words in fetched for word in _transposed(words)]


@device_function
def _transposed(given: Any) -> Any:
    """Word i of the quad's lane j becomes word j of its lane i."""
    words = [given[i] for i in unroll(QUAD)]
    for bit, lowers in (1, (0, 2)), (2, (0, 1)):
        is_upper = lane_index() & bit != 0
        for i in lowers:
            other = shuffle_xor(select(is_upper, words[i], words[i + bit]), bit)
            words[i], words[i + bit] = select(is_upper, (other, words[i + bit]), (words[i], other))
    return words
