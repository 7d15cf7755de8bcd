"""The last block has more threads than there are elements left."""

import runpy
from pathlib import Path

import numpy as np

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))
cuda = cn.cuda


@cn.jit
def answer(a, b, d):
    row, column = divmod(cuda.blockIdx.x * 256 + cuda.threadIdx.x, d.shape[1])
    if row < d.shape[0]:
        total = np.float32(0)
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, column]
        d[row, column] = total


lesson["check"](answer)
