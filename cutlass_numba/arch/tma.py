"""The tensor memory accelerator: one thread copies a box of a tensor to or from shared memory (sm_90 and later).

Coordinates are innermost first. A load fills what lies outside the tensor with zeros, and a store drops it.
"""

from functools import cache
from typing import Any

import numpy as np

from cutlass_numba.compiler import Pointer, device_function, inline_ptx

MAX_BOX_EXTENT = 256


def _box(descriptor: int, rank: int) -> str:
    return f"[${descriptor}, {{{', '.join(f'${descriptor + 1 + i}' for i in range(rank))}}}]"


@cache
def _load(rank: int, multicast: bool) -> Any:
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands, constraints = f"[$0], {_box(2, rank)}, [$1]", "r,r,l" + ",r" * rank
    if multicast:
        return inline_ptx(f"{opcode}.multicast::cluster {operands}, ${rank + 3};", constraints + ",h")
    return inline_ptx(f"{opcode} {operands};", constraints)


@cache
def _store(rank: int) -> Any:
    opcode = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    return inline_ptx(f"{opcode} {_box(1, rank)}, [$0];", "r,l" + ",r" * rank)


@device_function
def tma_load(destination: Pointer, tensor_map: Any, coord: tuple, barrier: Pointer, ranks: Any = None) -> None:
    """Starts a load that counts its bytes on `barrier`; with the bit mask `ranks`, in each of those blocks."""
    if ranks is None:
        _load(len(coord), False)(destination, barrier, tensor_map, coord)
    else:
        _load(len(coord), True)(destination, barrier, tensor_map, coord, np.uint16(ranks))


@device_function
def tma_store(tensor_map: Any, coord: tuple, source: Pointer) -> None:
    """Starts a store. Whoever wrote `source` must have passed `fence_async_proxy` and then a barrier."""
    _store(len(coord))(source, tensor_map, coord)


tma_store_commit = inline_ptx("cp.async.bulk.commit_group;", "")
tma_store_wait_read = inline_ptx("cp.async.bulk.wait_group.read $0;", "n")  # until that many may still be reading
prefetch_tensor_map = inline_ptx("prefetch.tensormap [$0];", "l")
fence_async_proxy = inline_ptx("fence.proxy.async.shared::cta;", "")
