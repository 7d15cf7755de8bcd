"""A warp of 2 x 16 takes 2 sectors of A and 2 of B in each step."""

import runpy
from pathlib import Path

import cutlass_numba as cn

lesson = runpy.run_path(str(Path(__file__).parents[1] / Path(__file__).name))


@cn.device_function
def answer(thread):
    warp, lane = divmod(thread, 32)
    return warp // 2 * 2 + lane // 16, warp % 2 * 16 + lane % 16


lesson["check"](answer)
