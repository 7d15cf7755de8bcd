"""The last launch of a fused reduction: combines the warps' states, always in the same order, into one output."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba.arch.barrier import allow_next_kernel, wait_for_previous_kernel
from cutlass_numba.arch.divide import unravel
from cutlass_numba.arch.memory import global_load, global_store
from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.compiler import Component, Pointer, cuda, device_function, rolled, select, shared_memory, unroll
from cutlass_numba.numeric import Reducer, pack, unpack
from cutlass_numba.transform.tensor import GlobalTensor

STATE_BYTES = 16  # the widest state: two numbers of 8 bytes, or one of 16


class States(NamedTuple):
    """For each part of `reducer`'s state, an array of `parts` rows with a column for each element of the output."""

    reducer: Reducer
    arrays: tuple[Pointer, ...]
    parts: Any


@dataclass(frozen=True)
class FinishReductions(Component):
    """A block makes `across` elements of the output, as `program(*inputs)`. Its other threads share their parts."""

    program: Any
    across: int
    loads_in_flight: int = 4

    threads = 256
    shared_bytes = threads * STATE_BYTES

    @device_function
    def reduced(self, states: States, index: Any, count: Any) -> Any:
        reducer, thread, sharers = states.reducer, cuda.threadIdx.x, self.threads // self.across
        state = reducer.identity
        for first in rolled(thread // self.across, states.parts, sharers * self.loads_in_flight):
            loaded = []
            for part in [first + i * sharers for i in unroll(self.loads_in_flight)]:
                inside, offset = (part < states.parts) & (index < count), np.int64(part) * count + index
                words = [global_load(array + offset, array.dtype.itemsize, inside) for array in states.arrays]
                values = [unpack(x, array.dtype, 1)[0] for x, array in zip(words, states.arrays, strict=True)]
                loaded.append(select(inside, tuple(values), reducer.identity))
            state = reducer.combine(state, reducer.fold(loaded))
        state = reducer.across_lanes(state, self.across, WARP_THREADS)

        def slot(thread: Any, i: int) -> Pointer:
            return shared_memory().offset_bytes(thread * STATE_BYTES + 8 * i).cast(reducer.state_dtypes[i])

        cuda.syncthreads()
        for i, value in enumerate(state):
            slot(thread, i)[0] = value
        cuda.syncthreads()
        warps = [thread % WARP_THREADS + start for start in unroll(0, self.threads, WARP_THREADS)]
        return reducer.result(reducer.fold([tuple([slot(t, i)[0] for i in unroll(len(state))]) for t in warps]))

    @device_function
    def __call__(self, count: Any, extents: tuple, inputs: tuple, output: GlobalTensor) -> None:
        """`extents` unravels a number below `count` into coordinates, of which there are at least two."""
        index = cuda.blockIdx.x * self.across + cuda.threadIdx.x % self.across
        coord, writes = unravel(index, extents), (index < count) & (cuda.threadIdx.x < self.across)
        allow_next_kernel()
        wait_for_previous_kernel()
        values = []
        for x in inputs:
            if isinstance(x, GlobalTensor):
                values.append(unpack(x.load(coord, 0, 0, 1, writes), x.dtype, 1)[0])
            else:
                values.append(self.reduced(x, index, count) if isinstance(x, States) else x)
        writes = output.guarded(writes, coord)
        global_store(output.at(coord), pack(self.program(*values), output.dtype), output.dtype.itemsize, writes)
