"""Copies listed rows of a matrix, and adds them back: what the gradient of a gathering GEMM needs beside its products.

Matrices are dense, with rows that are whole accesses of 16 bytes. A warp takes a strip of one access for each lane.
"""

from typing import Any

import numpy as np

from cutlass_numba.arch.memory import MAX_ACCESS_BYTES, global_load, global_store
from cutlass_numba.arch.warp import WARP_THREADS, lane_index
from cutlass_numba.compiler import DeviceInt, Fragment, cuda, device_function, pointer_to, rolled, select, unroll
from cutlass_numba.numeric import pack, unpack

WARPS = 8
STRIP_BYTES = WARP_THREADS * MAX_ACCESS_BYTES
ROWS_IN_FLIGHT = 8


@device_function
def _place(matrix: Any) -> tuple[DeviceInt, DeviceInt]:
    """This warp's number among its strip's, and this lane's first column. Strips are the grid's slower axis."""
    warp = np.int64(cuda.blockIdx.x) * WARPS + cuda.threadIdx.x // WARP_THREADS
    run = MAX_ACCESS_BYTES // pointer_to(matrix).dtype.itemsize
    return warp, (cuda.blockIdx.y * WARP_THREADS + lane_index()) * run


@device_function
def _load(matrix: Any, row: DeviceInt, column: DeviceInt) -> Fragment:
    """Zeros from outside the matrix."""
    is_inside = (row >= 0) & (row < matrix.shape[0]) & (column < matrix.shape[1])
    return global_load(pointer_to(matrix) + (row * matrix.shape[1] + column), MAX_ACCESS_BYTES, is_inside)


@device_function
def _store(matrix: Any, row: DeviceInt, column: DeviceInt, words: Fragment) -> None:
    is_inside = (row < matrix.shape[0]) & (column < matrix.shape[1])
    global_store(pointer_to(matrix) + (row * matrix.shape[1] + column), words, MAX_ACCESS_BYTES, is_inside)


def take_rows(matrix: Any, index: Any, result: Any) -> None:
    """`result = matrix[index]`, with `ROWS_IN_FLIGHT` rows for each warp.

    One strip of the matrix is finished before the next, so a row that is listed again is still in the L2 cache.
    """
    warp, column = _place(matrix)
    rows = [warp * ROWS_IN_FLIGHT + i for i in unroll(ROWS_IN_FLIGHT)]
    listed = [index[min(row, index.shape[0] - 1)] for row in rows]
    loads = [_load(matrix, select(i < 0, i + matrix.shape[0], i), column) for i in listed]
    for row, words in zip(rows, loads, strict=True):
        _store(result, row, column, words)


def sum_rows(matrix: Any, order: Any, starts: Any, result: Any) -> None:
    """`result[i] = matrix[order[starts[i] : starts[i + 1]]].sum(0)`, in float32 and in that order. A warp has one i."""
    row, column = _place(matrix)
    if row >= result.shape[0]:
        return
    dtype, end = pointer_to(matrix).dtype, starts[row + 1]
    total = Fragment(np.float32, MAX_ACCESS_BYTES // dtype.itemsize)
    for first in rolled(starts[row], end, ROWS_IN_FLIGHT):
        listed = [select(first + i < end, order[min(first + i, end - 1)], -1) for i in unroll(ROWS_IN_FLIGHT)]
        for words in [_load(matrix, i, column) for i in listed]:
            for e, value in enumerate(unpack(words, dtype, len(total))):
                total[e] += value
    _store(result, row, column, pack(total, dtype))
