"""One configuration for each main loop, with small tiles, which compile quickly."""

import numpy as np
import pytest

import cutlass_numba as cn
from cutlass_numba.runtime import select_backend
from cutlass_numba.runtime.backends.offline import OfflineBackend, placeholder
from cutlass_numba.target import HOPPER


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


def tma_operands(m, n, k, chosen):
    """The kernel's A and B on an H100, for K-contiguous float16. Nothing is compiled."""
    a, b = placeholder((m, k), (k, 1), np.float16, "a", 1 << 44), placeholder((k, n), (1, k), np.float16, "b", 2 << 44)
    backend, seen = OfflineBackend("H100", HOPPER, 132, 50 << 20), []
    backend.kernel, backend.prepare = lambda template, arguments: seen.append(arguments), lambda *_: None
    cn.plan(a, b, backend=backend, config=chosen)
    return seen[0][:2]
