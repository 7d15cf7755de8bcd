"""The views, casts and sums that `autodiff` asks of a framework."""

from collections.abc import Sequence
from typing import Any

import torch

from cutlass_numba.autodiff.rows import scattered_rows
from cutlass_numba.dtypes import BY_NAME, DType
from cutlass_numba.errors import DTypeError
from cutlass_numba.fusion.views import Shape
from cutlass_numba.torch.rows import suits_kernels

_THEIRS = {dtype: getattr(torch, name) for name, dtype in BY_NAME.items() if hasattr(torch, name)}
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}


def torch_dtype(dtype: DType) -> torch.dtype:
    if dtype not in _THEIRS:
        raise DTypeError(f"PyTorch has no {dtype} tensors; choose another type for the result")
    return _THEIRS[dtype]


class Tensors:
    """All of `autodiff.Library` but `run`."""

    def dtype(self, x: Any) -> DType:
        return _OURS[x.dtype] if isinstance(x, torch.Tensor) else x.dtype

    def astype(self, x: torch.Tensor, dtype: DType) -> torch.Tensor:
        wanted = _THEIRS[dtype]
        return x if x.dtype == wanted else (x if wanted.is_complex else x.real).to(wanted)

    def sum(self, x: torch.Tensor, axes: tuple[int, ...], dtype: DType) -> torch.Tensor:
        is_kept = x.dtype == _THEIRS[dtype] and x.itemsize > 1  # a 16-bit sum is made in float32 anyway
        return x.sum(axes) if is_kept or x.itemsize >= 4 else x.sum(axes, dtype=torch.float32)

    def broadcast_to(self, x: torch.Tensor, shape: Shape) -> torch.Tensor:
        return x.expand(shape)

    def permuted(self, x: torch.Tensor, order: Sequence[int]) -> torch.Tensor:
        return x.permute(order)

    def concatenate(self, parts: Sequence[torch.Tensor], axis: int) -> torch.Tensor:
        return torch.cat(list(parts), axis)

    def zeros(self, shape: Shape, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros(shape, dtype=like.dtype, device=like.device)

    def arange(self, count: int, like: torch.Tensor) -> torch.Tensor:
        return torch.arange(count, device=like.device)

    def strided(self, flat: torch.Tensor, offset: int, shape: Shape, strides: Shape) -> torch.Tensor:
        """By windows, since `as_strided` would depend on how a compiler has laid the vector out."""
        if 0 in shape:
            return flat[:0].reshape(shape)
        flipped = [axis for axis, stride in enumerate(strides) if stride < 0]
        offset += sum([(shape[axis] - 1) * strides[axis] for axis in flipped])
        order = sorted([axis for axis, n in enumerate(shape) if n != 1], key=lambda axis: -abs(strides[axis]))
        span = 1 + sum([(shape[axis] - 1) * abs(strides[axis]) for axis in order])
        x = flat.narrow(0, offset, span)
        for axis in order:
            span -= (shape[axis] - 1) * abs(strides[axis])
            x = x.unfold(-1, span, abs(strides[axis]))
        x = x[..., 0].permute([order.index(axis) for axis in sorted(order)]).reshape(shape)
        return x.flip(flipped) if flipped else x

    def take(self, matrix: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        rows, index = matrix.shape[0], index.long()
        if suits_kernels(matrix):
            return torch.ops.cutlass_numba.take_rows.default(matrix, index)
        if rows == 0:
            return self.zeros((index.shape[0], matrix.shape[1]), matrix)
        is_inside = (index >= -rows) & (index < rows)
        return torch.where(is_inside[:, None], matrix[index * is_inside], self.zeros((), matrix))

    def scatter_add(self, values: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        return self.zeros((count, *values.shape[places.ndim :]), values).index_put((places,), values, accumulate=True)

    def sum_rows(self, matrix: torch.Tensor, places: torch.Tensor, count: int) -> torch.Tensor:
        if suits_kernels(matrix):
            return torch.ops.cutlass_numba.sum_rows.default(matrix, places, count)
        return scattered_rows(self, matrix, places, count)

    def is_column_major(self, x: torch.Tensor) -> bool:
        return x.stride(-2) == 1
