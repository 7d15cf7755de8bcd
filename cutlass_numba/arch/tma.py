"""The tensor memory accelerator: one thread copies a box of a tensor to or from shared memory (sm_90 and later).

Coordinates are innermost first. A load fills what lies outside the tensor with zeros, and a store drops it.
"""

from functools import cache
from typing import Any

import numpy as np

from cutlass_numba.arch.instruction import instruction
from cutlass_numba.compiler import DeviceBool, DeviceInt, Pointer, device_function, inline_ptx, launch_requests, select
from cutlass_numba.compiler.needs import Delivery

MAX_BOX_EXTENT = 256
_evict_first = inline_ptx("createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", "=l", pure=True)
# This is what a load with no hint does. Asking for `evict_normal` slows loads that many blocks share by up to a third.
_evict_unchanged = inline_ptx("createpolicy.fractional.L2::evict_unchanged.b64 $0, 1.0;", "=l", pure=True)


def _box(descriptor: int, rank: int) -> str:
    return f"[${descriptor}, {{{', '.join(f'${descriptor + 1 + i}' for i in range(rank))}}}]"


@cache
def _load(rank: int, multicast: bool, hinted: bool) -> Any:
    opcode = f"cp.async.bulk.tensor.{rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands, constraints = f"[$0], {_box(2, rank)}, [$1]", "r,r,l" + ",r" * rank
    for modifier, constraint, is_given in ("multicast::cluster", "h", multicast), ("L2::cache_hint", "l", hinted):
        if is_given:
            opcode, operands = f"{opcode}.{modifier}", f"{operands}, ${constraints.count(',') + 1}"
            constraints += f",{constraint}"
    return inline_ptx(f"{opcode} {operands};", constraints)


@cache
def _store(rank: int) -> Any:
    opcode = f"cp.async.bulk.tensor.{rank}d.global.shared::cta.bulk_group"
    return inline_ptx(f"{opcode} {_box(1, rank)}, [$0];", "r,l" + ",r" * rank)


def _note_delivery(tensor_map: Any, destination: Pointer) -> None:
    """So that the launch can compare the map with the way in which `wgmma` reads that place."""
    requests = launch_requests()
    parameter, offset_bytes = requests.parameter_of(tensor_map), requests.first_offset_bytes(destination)
    if parameter is not None and offset_bytes is not None:
        requests.needs.add("deliveries", Delivery(parameter, offset_bytes))


@device_function
def tma_load(
    destination: Pointer,
    tensor_map: Any,
    coord: tuple,
    barrier: Pointer,
    ranks: DeviceInt = None,
    *,
    evicts_first: DeviceBool = None,
) -> None:
    """Starts a load that counts its bytes on `barrier`; with the bit mask `ranks`, in each of those blocks.

    Where `evicts_first` is true, the L2 cache drops these lines before any others.
    """
    _note_delivery(tensor_map, destination)
    mask = () if ranks is None else (np.uint16(ranks),)
    policy = () if evicts_first is None else (select(evicts_first, _evict_first(), _evict_unchanged()),)
    _load(len(coord), ranks is not None, evicts_first is not None)(
        destination, barrier, tensor_map, coord, *mask, *policy
    )


@device_function
def tma_store(tensor_map: Any, coord: tuple, source: Pointer) -> None:
    """Starts a store. Whoever wrote `source` must have passed `fence_async_proxy` and then a barrier."""
    _store(len(coord))(source, tensor_map, coord)


@instruction("cp.async.bulk.commit_group;")
def tma_store_commit() -> None:
    """Makes one group of the stores that this thread has started since its last commit."""


@instruction("cp.async.bulk.wait_group.read $0;", "n")
def tma_store_wait_read(pending: int) -> None:
    """Waits until no more than `pending` of this thread's groups of stores may still be reading shared memory."""


@instruction("cp.async.bulk.wait_group $0;", "n")
def tma_store_wait(pending: int) -> None:
    """Waits until no more than `pending` of this thread's groups of stores have yet to reach global memory."""


@instruction("fence.proxy.async.shared::cta;")
def fence_async_proxy() -> None:
    """Lets TMA and `wgmma` see what ordinary stores have put in shared memory. They take another path to it."""


prefetch_tensor_map = inline_ptx("prefetch.tensormap [$0];", "l")
fence_async_proxy_global = inline_ptx("fence.proxy.async.global;", "")
# The reader's half of `fence_async_proxy`, which costs nothing. It is for a tile whose `cp.async` copies an mbarrier
# has counted, and which has therefore landed: the writer's half would wait for later copies too.
acquire_for_async_proxy = inline_ptx("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;", "")
