"""The end of a transformer's MLP: a bias, GELU and the residual, in the kernel that multiplies."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
x, residual = (rng.standard_normal(shape).astype(cn.bfloat16) for shape in ((100, 96), (100, 136)))
weight = (rng.standard_normal((96, 136)) / 10).astype(cn.bfloat16)
bias = rng.standard_normal(136).astype(cn.bfloat16)


def block(product, residual):
    return cn.math.gelu(product + bias, approximate="tanh") + residual


y = cn.gemm(x, weight, epilogue=block, epilogue_args=(residual,))

cn.testing.assert_gemm_close(y, x, weight, epilogue=block, epilogue_args=(residual,))
print("bias + GELU + residual matches NumPy")
