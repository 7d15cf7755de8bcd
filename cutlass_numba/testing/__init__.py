"""Tests any GEMM against NumPy: the library's, or your own. All but the two comparisons need Hypothesis."""

from importlib import import_module
from typing import Any

from cutlass_numba.testing.compare import assert_gemm_close
from cutlass_numba.testing.reference import reference_gemm

_WITH_HYPOTHESIS = {
    "check_kernel": "check",
    **dict.fromkeys(("configs", "extents", "operands", "problems"), "strategies"),
}

__all__ = ["assert_gemm_close", "reference_gemm", *_WITH_HYPOTHESIS]


def __getattr__(name: str) -> Any:
    if name not in _WITH_HYPOTHESIS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        import_module("hypothesis")
    except ImportError:
        raise ImportError(f"cn.testing.{name} needs Hypothesis; pip install 'cutlass_numba[testing]'") from None
    return getattr(import_module(f"{__name__}.{_WITH_HYPOTHESIS[name]}"), name)
