"""Which parts of the libraries a fused function can use and still give the same trace every time."""

import abc
import builtins
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from cutlass_numba.fusion.makers import maker_of
from cutlass_numba.runtime.arrays.array import loaded_class

_PURE_MODULES = {"math", "cmath", "cutlass_numba.fusion.math", "cutlass_numba.torch.loss"}
# Of these, only some attributes are pure.
_MIXED_MODULES = {"cutlass_numba", "ml_dtypes", "numpy", "torch", "torch.nn", "torch.nn.functional", "torch.special"}
_BUILTINS = """abs all any bool complex divmod enumerate float int isinstance len list max min pow range reversed round
    slice sum tuple type zip AssertionError TypeError ValueError""".split()  # noqa: SIM905
_PURE_CLASSES = np.dtype, np.finfo, np.iinfo, np.ndarray, SimpleNamespace, abc.ABC
# The names that a `torch.nn.Module` shares with a tensor. Its other methods read what no survey lists.
_TENSOR_METHODS = {"forward", "to", "type", "float", "double", "half", "bfloat16", "cpu", "cuda"}

_kept: dict[int, Any] = {}  # a survey's key holds these by their addresses, which nothing else may take


def is_pure(x: Any, words: Iterable[str]) -> bool:
    """Whether this object of a library's gives what its arguments alone decide, if only `words` are asked of it."""
    if isinstance(x, ModuleType):
        attributes = [vars(x)[word] for word in words if word in vars(x)]
        is_mixed = x.__name__ in _MIXED_MODULES
        answer = x.__name__ in _PURE_MODULES or (is_mixed and all(y is x or is_pure(y, words) for y in attributes))
    elif x is loaded_class("torch.nn", "Module"):
        answer = not any(isinstance(vars(x).get(word), FunctionType) for word in set(words) - _TENSOR_METHODS)
    else:
        answer = _is_constant(x) or _is_seen_by_the_tracer(x) or getattr(x, "__module__", None) in _PURE_MODULES
    if answer:
        _kept[id(x)] = x
    return answer


def _is_constant(x: Any) -> bool:
    if x is None or isinstance(x, (float, np.dtype, loaded_class("torch", "dtype"))):
        return True
    known = *_PURE_CLASSES, loaded_class("torch", "Tensor"), *(vars(builtins)[name] for name in _BUILTINS)
    return any(x is y for y in known) or (isinstance(x, type) and issubclass(x, np.generic))


def _is_seen_by_the_tracer(x: Any) -> bool:
    """A function that hands itself to its array arguments. Those that read files, and most that make arrays, do not."""
    if isinstance(x, np.ufunc):
        return "vectorized" not in x.__name__  # which would call Python
    if type(x) is type(np.where):
        return True
    if maker_of(x):
        return True
    overrides = sys.modules.get("torch.overrides")
    return overrides is not None and callable(x) and x in overrides.get_testing_overrides()
