"""An int8 layer: scales by row and by column, a bias and ReLU, and then rounding back to int8."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
x, weight = rng.integers(-128, 128, (90, 128), np.int8), rng.integers(-128, 128, (72, 128), np.int8)
row_scale, column_scale = (rng.uniform(0.01, 0.02, n).astype(np.float32) for n in (90, 72))
bias, output_scale = rng.standard_normal(72).astype(np.float32), 0.25


def requantise(total):
    return np.maximum(total * (row_scale[:, None] * column_scale) + bias, 0) / output_scale


y = cn.gemm(x, weight.T, epilogue=requantise, out_dtype=np.int8)  # rounds to nearest even, and saturates

cn.testing.assert_gemm_close(y, x, weight.T, epilogue=requantise, out_dtype=np.int8)
print(f"the int8 result matches NumPy; {np.count_nonzero(y == 127)} elements saturated")
