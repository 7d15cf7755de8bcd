"""Gives a fused function bounded arrays in place of those that it has captured.

Work on captured arrays alone, such as `row_scale[:, None] * column_scale`, is done on the device in at least single
precision. Left to their own framework, two float16 arrays would give a float16 product.
"""

import contextlib
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from cutlass_numba.testing.bounded import Bounded
from cutlass_numba.testing.host import holds_elements

_LIBRARIES = ("cutlass_numba", "numpy", "ml_dtypes", "builtins", "scipy")


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_library(x: Any) -> bool:
    return str(getattr(x, "__module__", None) or "builtins").partition(".")[0] in _LIBRARIES


class _Holder:
    """Stands for an object whose attributes may be arrays."""

    def __init__(self, target: Any, seen: dict[int, Any]) -> None:
        self.__target, self.__seen = target, seen

    def __getattr__(self, name: str) -> Any:
        return with_bounds(getattr(self.__target, name), self.__seen)

    def __getitem__(self, key: Any) -> Any:
        return with_bounds(self.__target[key], self.__seen)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__getattr__("__call__")(*args, **kwargs)


def with_bounds(x: Any, seen: dict[int, Any] | None = None) -> Any:
    """`x`, with a `Bounded` for every array that it is, holds or has captured."""
    seen = {} if seen is None else seen
    if isinstance(x, Bounded | _Holder | type | ModuleType):
        return x
    if holds_elements(x):
        return Bounded.of(x)
    if isinstance(x, tuple | list):
        items = [with_bounds(item, seen) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    if isinstance(x, dict):
        return {key: with_bounds(item, seen) for key, item in x.items()}
    if isinstance(x, partial):
        return partial(with_bounds(x.func, seen), *with_bounds(x.args, seen), **with_bounds(x.keywords, seen))
    if isinstance(x, MethodType):
        return MethodType(with_bounds(x.__func__, seen), with_bounds(x.__self__, seen))
    if isinstance(x, FunctionType):
        return x if _is_library(x) else seen.get(id(x)) or _function_with_bounds(x, seen)
    holds_arrays = any(holds_elements(item) or isinstance(item, dict) for item in getattr(x, "__dict__", {}).values())
    return _Holder(x, seen) if holds_arrays and not _is_library(type(x)) else x


def _function_with_bounds(function: FunctionType, seen: dict[int, Any]) -> FunctionType:
    scope, cells = dict(function.__globals__), tuple(CellType() for _ in function.__closure__ or ())
    copy = seen[id(function)] = FunctionType(function.__code__, scope, function.__name__, None, cells)
    for name in _names(function.__code__) & scope.keys():
        scope[name] = with_bounds(scope[name], seen)
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # a variable that has no value yet
            cell.cell_contents = with_bounds(original.cell_contents, seen)
    copy.__defaults__ = with_bounds(function.__defaults__, seen)
    copy.__kwdefaults__ = with_bounds(function.__kwdefaults__, seen)
    return copy
