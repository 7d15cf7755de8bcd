"""With two buffers, the next step's barrier lies between a tile's last read and its overwriting."""

import runpy
from pathlib import Path

import numpy as np

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
cuda = cn.cuda


@cn.jit
def answer(a, b, d):
    tile_a, tile_b = cuda.shared.array((2, 16, 16), np.float32), cuda.shared.array((2, 16, 16), np.float32)
    i, j = cuda.threadIdx.y, cuda.threadIdx.x
    row, column = cuda.blockIdx.y * 16 + i, cuda.blockIdx.x * 16 + j
    total = np.float32(0)
    for step in range(a.shape[1] // 16):
        own = step % 2
        tile_a[own, i, j], tile_b[own, i, j] = a[row, 16 * step + j], b[16 * step + i, column]
        cuda.syncthreads()
        for k in cn.unroll(16):
            total += tile_a[own, i, k] * tile_b[own, k, j]
    d[row, column] = total


lesson["check"](answer)
