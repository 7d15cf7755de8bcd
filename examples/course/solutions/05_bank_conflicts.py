"""Four words move each line on by four banks, and keep the 16-byte loads aligned, which one word does not."""

import runpy
from pathlib import Path

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))


@cn.device_function
def answer(coord):
    m, k = coord
    return k * (128 + 4) + m


lesson["check"](answer)
