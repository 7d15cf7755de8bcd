"""The operands of a case: filled, laid out and placed where the kernel runs."""

import argparse
import functools
import importlib.util
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.dtypes import SUB_BYTE, is_complex, is_integer
from cutlass_numba.numeric import convert
from cutlass_numba.numeric.formats import integer_range
from cutlass_numba.profiler.case import Case, Tensor
from cutlass_numba.runtime import pack

_PARAMETERS: dict[str, dict[str, float]] = {
    "uniform": {"min": -1, "max": 1},
    "gaussian": {"mean": 0, "stddev": 1},
    "sequential": {"start": 0, "delta": 1},
    "identity": {},
}


class Distribution(NamedTuple):
    name: str
    parameters: tuple[float, ...]

    @staticmethod
    def parse(text: str) -> "Distribution":
        name, *pairs = text.split(",")
        try:
            given = {key: float(value) for key, value in (pair.split(":") for pair in pairs)}
            if given.keys() - _PARAMETERS[name].keys():
                raise KeyError(name)
        except (KeyError, ValueError):
            forms = " or ".join(",".join([n, *(f"{key}:X" for key in keys)]) for n, keys in _PARAMETERS.items())
            raise argparse.ArgumentTypeError(f"{text!r} is not {forms}") from None
        return Distribution(name, tuple((_PARAMETERS[name] | given).values()))

    def sample(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        if self.name == "identity":
            return np.broadcast_to(np.eye(*shape[-2:]), shape)  # type: ignore[call-overload]
        if self.name == "sequential":
            return self.parameters[0] + self.parameters[1] * np.arange(np.prod(shape)).reshape(shape)
        return (rng.uniform if self.name == "uniform" else rng.normal)(*self.parameters, size=shape)  # type: ignore[call-overload]


@functools.cache
def cuda_torch() -> Any:
    """PyTorch, through which cuBLAS is called, if it is installed and sees a GPU."""
    torch = importlib.util.find_spec("torch") and importlib.import_module("torch")
    return torch if torch and torch.cuda.is_available() else None


def _in_layout(x: Any, tensor: Tensor) -> Any:
    """`x` was made with its last two axes in the order of memory."""
    return x.swapaxes(-1, -2) if tensor.layout == "column" else x


def _stored_shape(case: Case, name: str) -> tuple[int, ...]:
    *batch, rows, columns = case.shape(name)
    return (*batch, columns, rows) if case.tensors[name].layout == "column" else (*batch, rows, columns)


def _on_host(case: Case, name: str, rng: np.random.Generator, distribution: Distribution | None) -> Any:
    tensor, shape = case.tensors[name], _stored_shape(case, name)
    if distribution is None and is_integer(tensor.dtype):
        low, high = integer_range(tensor.dtype)
        values: Any = rng.integers(max(low, -128), min(high, 255), shape, np.int16, endpoint=True)
    else:
        draw = functools.partial((distribution or Distribution("gaussian", (0, 1))).sample, rng, shape)
        is_random = distribution is None or distribution.name in ("uniform", "gaussian")
        values = draw() + 1j * draw() if is_complex(tensor.dtype) and is_random else draw()
    values = _in_layout(np.ascontiguousarray(convert(values, tensor.dtype)), tensor)
    return (
        pack(values, tensor.dtype, axis=-2 if tensor.layout == "column" else -1) if tensor.dtype in SUB_BYTE else values
    )


def _on_gpu(case: Case, name: str, torch: Any) -> Any:
    tensor, shape = case.tensors[name], _stored_shape(case, name)
    dtype = getattr(torch, tensor.dtype.name)
    if is_integer(tensor.dtype):
        low, high = integer_range(tensor.dtype)
        return _in_layout(torch.randint(max(low, -128), min(high, 255) + 1, shape, dtype=dtype, device="cuda"), tensor)
    drawn = torch.randn(shape, dtype=torch.float16 if tensor.dtype in dtypes.FLOAT8 else dtype, device="cuda")
    return _in_layout(drawn.to(dtype), tensor)


def operands(case: Case, seed: int, distribution: Distribution | None, on_gpu: bool) -> dict[str, Any]:
    """By name. The data is random unless `distribution` says otherwise, as zeros would run faster."""
    torch, rng = cuda_torch() if on_gpu else None, np.random.default_rng(seed)
    if not torch or any(x.dtype in SUB_BYTE or x.dtype == dtypes.complex32 for x in case.tensors.values()):
        return {name: _on_host(case, name, rng, distribution) for name in case.tensors}
    if distribution is None:
        torch.manual_seed(seed)
        return {name: _on_gpu(case, name, torch) for name in case.tensors}
    arrays = {}
    for name, tensor in case.tensors.items():
        stored = np.ascontiguousarray(_in_layout(_on_host(case, name, rng, distribution), tensor))
        arrays[name] = _in_layout(
            torch.from_numpy(stored.view(np.uint8)).cuda().view(getattr(torch, tensor.dtype.name)), tensor
        )
    return arrays
