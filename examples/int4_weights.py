"""4-bit weights with a scale and a zero point for each group of 32, dequantised on the way to the multiply."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
k, n, group = 256, 96, 32
x = rng.standard_normal((16, k)).astype(np.float16)
codes = rng.integers(0, 16, (k, n))
scales, zeros = (
    rng.uniform(0.01, 0.1, (k // group, n)).astype(np.float16),
    rng.integers(6, 10, (k // group, n), np.uint8),
)
weight = cn.pack(codes, cn.uint4, axis=0)  # two to a byte, along K


def dequantise(w):
    return (w - np.repeat(zeros, group, axis=0)) * np.repeat(scales, group, axis=0)


y = cn.gemm(x, weight, prologue_b=dequantise)

cn.testing.assert_gemm_close(y, x, dequantise(codes).astype(np.float16))
print(f"the product with {weight.data.nbytes:,} bytes of weights matches NumPy")
