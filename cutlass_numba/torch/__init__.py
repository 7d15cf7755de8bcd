"""GEMMs for PyTorch, with gradients, autocast and `torch.compile`."""

from cutlass_numba.torch.layers import Linear, gemm, linear

__all__ = ["Linear", "gemm", "linear"]
