"""What the 32 lanes of a warp do together."""

from typing import Any

import numpy as np

from cutlass_numba.compiler import cuda, device_function, inline_ptx

WARP_THREADS = 32
WARPGROUP_WARPS = 4

syncwarp = inline_ptx("bar.warp.sync 0xffffffff;", "")
shuffle = inline_ptx("shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r")  # (word, source lane)
shuffle_xor = inline_ptx("shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;", "=r,r,r")  # (word, lane mask)
_elect = inline_ptx("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 $0, 1, 0, p; }", "=r")


@device_function
def lane_index() -> Any:
    """This thread's place in its warp, for a one-dimensional block."""
    return cuda.threadIdx.x % WARP_THREADS


@device_function
def warp_index() -> Any:
    """This warp's place in a one-dimensional block. The shuffle tells the assembler that all its lanes agree."""
    return np.int32(shuffle(cuda.threadIdx.x // WARP_THREADS, 0))


@device_function
def elect_one() -> Any:
    """True in one lane of the warp, the same one each time (sm_90 and later)."""
    return _elect() != 0
