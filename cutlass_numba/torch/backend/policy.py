"""Where our kernels may run, and where we expect them to win."""

import warnings
from collections.abc import Sequence
from math import prod

import torch

from cutlass_numba.runtime import default_backend_name
from cutlass_numba.torch.backend.cut import Cut
from cutlass_numba.torch.backend.nodes import hint, size_bytes
from cutlass_numba.torch.backend.product import Left, Product

# Time is counted in the bytes that an H100 moves meanwhile, at 3 TB/s.
_LAUNCH_BYTES = 6_000_000  # the 2 microseconds of a kernel that does nothing
_MULTIPLY_ADDS_PER_BYTE = {torch.bfloat16: 125, torch.float16: 125, "tf32": 60, torch.float32: 8, torch.float64: 10}
# The share of cuBLAS's time that our multiply may lose, by the GPU's generation. Only Hopper's is measured. Turing's
# and the data centre Blackwells' are left out: we have no pipelined loads for the one, and no tcgen05 for the others.
_RISKS = {8: 0.1, 9: 0.03, 12: 0.1}

#: A few seconds of the emulator, for all the products of a forward graph.
MOST_EMULATED_MULTIPLY_ADDS = 2**28
_TILE_ROWS = 64  # however few rows a product has, the emulator works through a whole tile


def _is_emulated() -> bool:
    return default_backend_name() == "emulator"


def is_too_large_to_emulate(products: Sequence[Product], is_backward: bool) -> bool:
    """A dynamic forward graph gets a guard, so that it is compiled again when its sizes pass the limit."""
    if not _is_emulated():
        return False
    work = sum(prod(x.frame[:-2]) * (x.frame[-2] + _TILE_ROWS) * x.frame[-1] * x.k for x in products)
    if is_backward:
        return hint(work) > 2 * MOST_EMULATED_MULTIPLY_ADDS
    if work <= MOST_EMULATED_MULTIPLY_ADDS:
        return False
    warnings.warn(
        "cutlass_numba leaves this graph to inductor, as its products are too large for the emulator; "
        "use a GPU, or pass options={'cutlass_numba.fuse_all': True} and wait",
        stacklevel=1,
    )
    return True


def check_device(product: Product) -> None:
    kind = product.device.type
    if kind not in ("cpu", "cuda") or (kind == "cuda" and torch.version.hip):
        raise Left(f"it is on {product.device}, which is neither an NVIDIA GPU nor the CPU")
    if kind == "cpu" and not _is_emulated():
        raise Left("it is on the CPU, and kernels run on the GPU here")


def _generation(product: Product) -> int:
    """The emulator chooses as an H100 would."""
    return 9 if _is_emulated() else torch.cuda.get_device_capability(product.device)[0]


def suits_a_pair(product: Product) -> bool:
    """Other kernels than these would first interleave the two B, in a pass of its own."""
    return _generation(product) == 9 and product.dtype.itemsize == 2


def check_gain(cut: Cut) -> None:
    product = cut.region.product
    generation = _generation(product)
    if generation not in _RISKS:
        raise Left("cuBLAS is likely to be faster on this GPU")
    arithmetic = hint(product.multiply_adds) / _MULTIPLY_ADDS_PER_BYTE[product.math or product.dtype]
    multiply = max(arithmetic, size_bytes(product.a) + size_bytes(product.b))
    gain = cut.saved_bytes + _LAUNCH_BYTES * cut.ends_the_work
    if gain <= 0:
        raise Left("inductor would still make a pass over the result, so no traffic is saved")
    if gain < _RISKS[generation] * multiply:
        raise Left(f"it would save only {gain / multiply:.1%} of the multiply's time")
