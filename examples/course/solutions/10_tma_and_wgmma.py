"""The phase is the lowest bit of the lap."""

import runpy
from pathlib import Path

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))


@cn.device_function
def answer(step):
    return step & 3, step >> 2 & 1


lesson["check"](answer)
