"""`cp.async`: copies from global to shared memory that pass through no register (sm_80 and later)."""

from functools import cache
from typing import Any

from cutlass_numba.compiler import Pointer, device_function, inline_ptx

CP_ASYNC_SIZES = (4, 8, 16)


@cache
def _copy(size_bytes: int) -> Any:
    level = "cg" if size_bytes == 16 else "ca"  # only a copy of 16 bytes may bypass L1
    return inline_ptx(f"cp.async.{level}.shared.global [$0], [$1], {size_bytes}, $2;", "r,l,r")


@device_function
def cp_async(destination: Pointer, source: Pointer, size_bytes: int, valid_bytes: Any) -> None:
    """Starts a copy of `size_bytes` that reads the first `valid_bytes` and writes zeros for the rest."""
    _copy(size_bytes)(destination, source, valid_bytes)


cp_async_commit = inline_ptx("cp.async.commit_group;", "")
cp_async_wait = inline_ptx("cp.async.wait_group $0;", "n")  # until at most that many groups are pending
