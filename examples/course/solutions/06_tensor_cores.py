"""Four lanes share a row, two columns each, and the last two elements lie eight rows lower."""

import runpy
from pathlib import Path

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))


@cn.device_function
def answer(lane, e):
    return lane // 4 + 8 * (e // 2), 2 * (lane % 4) + e % 2


lesson["check"](answer)
