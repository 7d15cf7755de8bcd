"""What the microbenchmarks share."""

import numpy as np
from case import Operand

import cutlass_numba as cn

cuda = cn.cuda
SMS, KIB, MIB = 132, 1 << 10, 1 << 20
RESULTS = Operand((SMS * 2048,), np.int32)


def words(size_bytes, below=None):
    return Operand((size_bytes // 4,), np.int32, below)


@cn.device_function
def keep(out, value):
    """Uses a value, so that the work behind it stays."""
    out[cuda.grid(1) % (SMS * 2048)] = value
