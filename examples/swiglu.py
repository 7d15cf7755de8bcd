"""SwiGLU: one multiply by both projections, of which only the gated, half-width result is written."""

import numpy as np

import cutlass_numba as cn

rng = np.random.default_rng(0)
hidden = 80
x = rng.standard_normal((100, 64)).astype(np.float16)
gate_and_up = (rng.standard_normal((64, 2 * hidden)) / 8).astype(np.float16)  # side by side, as checkpoints have them


def swiglu(product):
    return cn.math.silu(product[..., :hidden]) * product[..., hidden:]


y = cn.gemm(x, gate_and_up, epilogue=swiglu)
cn.testing.assert_gemm_close(y, x, gate_and_up, epilogue=swiglu)

# Halves cost a pass over the weights on each call. Weights that are interleaved once need none.
interleaved = np.stack(np.split(gate_and_up, 2, axis=1), axis=-1).reshape(64, 2 * hidden)
y = cn.gemm(x, interleaved, epilogue=lambda product: cn.math.silu(product[..., 0::2]) * product[..., 1::2])
cn.testing.assert_gemm_close(y, x, gate_and_up, epilogue=swiglu)
print(f"SwiGLU of shape {y.shape} matches NumPy")
