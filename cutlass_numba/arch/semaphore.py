"""A flag in global memory by which blocks take turns."""

from dataclasses import dataclass
from typing import Any

from cutlass_numba.compiler import Component, Pointer, cuda, device_function, inline_ptx

_fetch = inline_ptx("ld.acquire.gpu.global.b32 $0, [$1];", "=r,l", results="int32")
_publish = inline_ptx("st.release.gpu.global.b32 [$0], $1;", "l,r")


@dataclass(frozen=True)
class Semaphore(Component):
    """`lock` points to an int32. Every thread of a one-dimensional block calls each method.

    A block may wait only for blocks that are running or have finished, such as those with a lower index.
    """

    lock: Pointer

    @device_function
    def wait(self, status: Any = 0) -> None:
        """Waits until the flag has this value, and sees what was written before it was set."""
        if cuda.threadIdx.x == 0:
            while _fetch(self.lock) != status:
                pass
        cuda.syncthreads()

    @device_function
    def release(self, status: Any = 0) -> None:
        """Sets the flag, after everything that the block has written."""
        cuda.syncthreads()
        if cuda.threadIdx.x == 0:
            _publish(self.lock, status)
