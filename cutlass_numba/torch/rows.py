"""The operators `cutlass_numba::take_rows` and `sum_rows`, for the gradient of a call on `Rows`.

PyTorch's own sum of rows is a float32 copy and a slow kernel or, under inductor, atomics that add in any order.
"""

import torch
from torch import Tensor

from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.kernel import rows
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.runtime import ACCESS_ALIGNMENT, jit
from cutlass_numba.runtime.arrays.adapters.torch import is_in_forward_mode

_THREADS = rows.WARPS * WARP_THREADS
_ROW_BYTES = range(rows.STRIP_BYTES // 2, 2**16 * rows.STRIP_BYTES - ACCESS_ALIGNMENT, ACCESS_ALIGNMENT)
_take_rows, _sum_rows = jit(rows.take_rows), jit(rows.sum_rows)

_registry = torch.library.Library("cutlass_numba", "FRAGMENT")
_registry.define("take_rows(Tensor matrix, Tensor index) -> Tensor")
_registry.define("sum_rows(Tensor matrix, Tensor places, SymInt count) -> Tensor")


def suits_kernels(matrix: Tensor) -> bool:
    """The operators have no gradient of their own, and short rows would leave most lanes idle."""
    if torch.is_grad_enabled() or is_in_forward_mode() or torch._C._are_functorch_transforms_active():
        return False
    is_summed_in_single = matrix.dtype in (torch.float16, torch.bfloat16, torch.float32)
    return is_summed_in_single and type(matrix.shape[1]) is int and matrix.shape[1] * matrix.itemsize in _ROW_BYTES


def _dense(matrix: Tensor) -> Tensor:
    if matrix.is_contiguous() and matrix.data_ptr() % ACCESS_ALIGNMENT == 0:
        return matrix.detach()
    return matrix.detach().clone(memory_format=torch.contiguous_format)


def _grid(warps: int, matrix: Tensor) -> tuple[int, int]:
    return ceil_div(warps, rows.WARPS), ceil_div(matrix.shape[1] * matrix.itemsize, rows.STRIP_BYTES)


def _taken(matrix: Tensor, index: Tensor) -> Tensor:
    if not len(matrix) or not len(index):
        return matrix.new_zeros((len(index), matrix.shape[1]))
    result = matrix.new_empty((len(index), matrix.shape[1]))
    grid = _grid(ceil_div(len(index), rows.ROWS_IN_FLIGHT), matrix)
    _take_rows[grid, _THREADS](_dense(matrix), index.to(matrix.device).contiguous(), result)
    return result


def _summed(matrix: Tensor, places: Tensor, count: int) -> Tensor:
    if not len(matrix) or not count:
        return matrix.new_zeros((count, matrix.shape[1]))
    keys = torch.int16 if count < 2**15 else torch.int32  # a sort makes a pass for each of their bytes
    in_order, order = places.to(matrix.device, keys).sort(stable=True)
    starts = torch.searchsorted(in_order, torch.arange(count + 1, dtype=keys, device=matrix.device))
    result = matrix.new_empty((count, matrix.shape[1]))
    _sum_rows[_grid(count, matrix), _THREADS](_dense(matrix), order, starts, result)
    return result


_registry.impl("take_rows", _taken, "CompositeExplicitAutograd")
_registry.impl("sum_rows", _summed, "CompositeExplicitAutograd")


@torch.library.register_fake("cutlass_numba::take_rows", lib=_registry)
def _taken_from_fake(matrix: Tensor, index: Tensor) -> Tensor:
    return matrix.new_empty((index.shape[0], matrix.shape[1]))


@torch.library.register_fake("cutlass_numba::sum_rows", lib=_registry)
def _summed_from_fake(matrix: Tensor, places: Tensor, count: int) -> Tensor:
    return matrix.new_empty((count, matrix.shape[1]))
