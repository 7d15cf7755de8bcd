"""One configuration for each main loop, with small tiles, which compile quickly."""

import numpy as np
import pytest

import cutlass_numba as cn
from cutlass_numba.runtime import select_backend


def config(op_class, threadblock, **fields):
    return cn.GemmConfig(op_class=op_class, threadblock=threadblock, **{"split_k": 1, "cluster": (1, 1, 1), **fields})


LOOPS = {
    "simt": (np.float32, config("simt", (32, 32, 8))),
    "multistage": (cn.bfloat16, config("tensorop", (64, 64, 32), stages=3)),
    "pipelined": (np.float16, config("tensorop", (64, 32, 32), stages=2)),
    "int8": (np.int8, config("tensorop", (64, 64, 64), stages=3)),
    "wgmma": (np.float16, config("wgmma", (64, 64, 64), stages=3, cluster=(2, 1, 1))),
}


def loop_named(name):
    if name == "wgmma" and not select_backend().target.has_wgmma:
        pytest.skip("needs a Hopper GPU, or the emulator")
    return LOOPS[name]
