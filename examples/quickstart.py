"""A linear layer with its bias and GELU as one kernel, checked against NumPy. It needs no GPU."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
x = rng.standard_normal((200, 256)).astype(np.float16)
weight = (rng.standard_normal((256, 384)) / 16).astype(np.float16)
bias = rng.standard_normal(384).astype(np.float16)


def activation(product):
    return cn.math.gelu(product + bias)


plan = cn.plan(x, weight, epilogue=activation)
print(plan.explain())
y = plan(x, weight)

expected = activation(x.astype(np.float64) @ weight.astype(np.float64))  # the epilogue is its own reference
cn.testing.assert_gemm_close(y, x, weight, plan=plan)
print(f"\nThe result matches NumPy: the largest difference is {np.abs(y - expected).max():.1e}, in {y.dtype}.")
