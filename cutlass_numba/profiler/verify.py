"""Checks a case's result before it is timed."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from cutlass_numba.dtypes import is_integer
from cutlass_numba.errors import ConfigError
from cutlass_numba.numeric import widened
from cutlass_numba.profiler.case import Case
from cutlass_numba.runtime import Packed
from cutlass_numba.runtime.arrays.host import to_numpy
from cutlass_numba.testing import assert_gemm_close, reference_gemm

# Up to both of these NumPy checks every element. Bounding the error takes it many passes over the operands.
WHOLE_MULTIPLY_ADDS, WHOLE_OPERAND_ELEMENTS = 2**28, 2**23
SAMPLED_ELEMENTS = 2**19  # of each operand


def poison(d: Any) -> None:
    """Fills an output with what no kernel would leave."""
    d = d.data if isinstance(d, Packed) else d
    value = np.nan if "float" in str(d.dtype) or "complex" in str(d.dtype) else 0x5B
    d.fill_(value) if hasattr(d, "fill_") else d.fill(value)


def _spread(extent: int, count: int, rng: np.random.Generator) -> list[int]:
    """Both ends, and indices from all along."""
    return sorted({0, extent - 1, *rng.integers(0, extent, count).tolist()})


def _part(x: Any, *indices: Any) -> Any:
    x = np.asarray(x) if isinstance(x, Packed) else x
    raw = (
        x.view(x.new_empty(0, dtype=bool).byte().dtype) if "torch.float8" in str(x.dtype) else x
    )  # PyTorch cannot index fp8
    for axis, index in enumerate(indices[-x.ndim :]):
        raw = raw[(*[slice(None)] * axis, index)]
    return to_numpy(raw if raw.dtype == x.dtype else raw.view(x.dtype))


def _against_numpy(case: Case, arrays: dict[str, Any], epsilon: float | None, floor: float) -> None:
    everything: Any = slice(None)
    batch = rows = columns = everything
    depth = case.batch * case.k
    if case.m * case.n * depth > WHOLE_MULTIPLY_ADDS or (case.m + case.n) * depth > WHOLE_OPERAND_ELEMENTS:
        rng, count = np.random.default_rng(0), max(2, min(48, SAMPLED_ELEMENTS // case.k))
        batch, rows, columns = (
            _spread(n, most, rng) for n, most in ((case.batch, 2), (case.m, count), (case.n, count))
        )
    places = {"a": (rows, everything), "b": (everything, columns)}
    parts = {
        name: _part(x, batch, *places.get(name, (rows, columns))).astype(case.tensors[name].dtype)
        for name, x in arrays.items()
    }
    operands = parts["a"], parts["b"], parts.get("c")
    if epsilon is None:
        assert_gemm_close(parts["d"], *operands, out_dtype=case.d.dtype, **case.options)
        return
    want = reference_gemm(*operands, out_dtype=case.d.dtype, **case.options).astype(np.complex128)
    got = parts["d"].astype(np.complex128)
    with np.errstate(all="ignore"):
        error = np.where(got == want, 0, np.abs(got - want) / np.maximum(np.abs(want), floor))
    if not (error <= epsilon).all():
        raise AssertionError(f"the relative error reaches {error.max():.3g}, and --epsilon is {epsilon}")


def _against_cublas(case: Case, ours: Any, theirs: Any) -> None:
    """Every element, against a share of the result's typical size that a wrong or missing tile would exceed."""
    if is_integer(case.d.dtype):
        wrong = ours != theirs
    else:
        ours, theirs = (x if x.element_size() > 2 else x.float() for x in (ours, theirs))
        wrong = ~((ours - theirs).abs() <= 0.05 * (theirs.abs() + theirs.abs().mean())) & theirs.isfinite()
    if wrong.any():
        raise AssertionError(
            f"{int(wrong.sum()):,} elements differ from cuBLAS's, first at {wrong.nonzero()[0].tolist()}"
        )


def verify(case: Case, arrays: dict[str, Any], theirs: Any, epsilon: float | None, floor: float) -> None:
    """Raises `AssertionError`. NumPy checks a large result at a sample of places, and cuBLAS's result everywhere."""
    if theirs is not None:
        _against_cublas(case, arrays["d"], theirs)
    _against_numpy(case, arrays, epsilon, floor)


def save(case: Case, arrays: dict[str, Any]) -> Path:
    """The operands and the result, in a new .npz file in the current folder. Narrow types are widened."""
    paths = (Path(f"gemm_{case.m}x{case.n}x{case.k}_{number}.npz") for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    whole = {name: _part(x, slice(None)).astype(widened(case.tensors[name].dtype)) for name, x in arrays.items()}
    try:
        np.savez(path, allow_pickle=False, **whole)
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}") from None
    return path
