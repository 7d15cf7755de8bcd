"""A launch that can be timed on a GPU and estimated without one."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Operand:
    """An array. It holds random numbers, or if `below` is given, random integers from 0 up to that."""

    shape: tuple[int, ...]
    dtype: object = np.float32
    below: int | None = None
    order: str = "C"

    @property
    def stored_shape(self):
        return self.shape[::-1] if self.order == "F" else self.shape

    def on_host(self):
        """Only indices change an estimate, so other arrays are left as zeros, which cost nothing to make."""
        if self.below in (None, 1):
            return np.zeros(self.shape, self.dtype, self.order)
        return np.random.default_rng(0).integers(self.below, size=self.shape, dtype=self.dtype)

    def on_gpu(self):
        import torch

        dtype = getattr(torch, np.dtype(self.dtype).name)
        if self.below is None:
            values = torch.randn(self.stored_shape, device="cuda") * (1 if dtype.is_floating_point else 40)
        else:
            values = torch.randint(self.below, self.stored_shape, device="cuda")
        return values.to(dtype).T if self.order == "F" else values.to(dtype)


@dataclass(frozen=True)
class Given:
    """An operand whose values are at hand."""

    array: np.ndarray

    def on_host(self):
        return self.array

    def on_gpu(self):
        import torch

        return torch.from_numpy(self.array).cuda()


@dataclass(frozen=True)
class Case:
    """`run(*arrays)` launches it. Unless it `rotates`, its arrays stay in the cache from one call to the next."""

    run: Callable
    operands: tuple[Operand, ...]
    rotates: bool = True


def launch(kernel, grid, block, *operands, shared_bytes=0, then=(), rotates=True):
    """The case that launches `kernel` on the operands, and `then` on these other arguments."""
    return Case(lambda *arrays: kernel[grid, block, 0, shared_bytes](*arrays, *then), operands, rotates)
