"""Components, their mutable fields, and device functions."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from cutlass_numba.compiler.numba_module import teach_numba
from cutlass_numba.compiler.state import RunTime, numba_type_of, state
from cutlass_numba.dtypes import as_dtype
from cutlass_numba.errors import CompileError

Function = TypeVar("Function", bound=Callable[..., Any])


class Component:
    """Base of dataclasses whose fields are compile-time constants.

    One that is built in device code, or passed as a kernel argument, may also hold run-time values.
    Only a field declared with `mutable` can be assigned to.
    """

    @property
    def _numba_type_(self) -> Any:
        return numba_type_of(self)


def device_function(function: Function) -> Function:
    """Mark a function or method to be inlined into device code. It stays callable from plain Python."""
    if not hasattr(function, "__code__"):
        raise CompileError(
            f"device_function needs a Python function, got {function!r}; put it below @property and @staticmethod"
        )
    function.is_device_function = True  # type: ignore[attr-defined]
    if not (function.__module__ or "").startswith("cutlass_numba."):
        teach_numba()
    return function


class MutableField:
    """The descriptor behind `mutable`. In device code the instance holds a one-element fragment for it."""

    def __init__(self, dtype: Any, default: Any) -> None:
        self.dtype, self.default = as_dtype(dtype), default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:  # this is how dataclasses ask a descriptor for the field's default
            if self.default is dataclasses.MISSING:
                raise AttributeError(self.name)
            return self.default
        held = vars(instance)[self.name]
        return held[0] if isinstance(held, RunTime) else held  # type: ignore[index]

    def __set__(self, instance: Any, value: Any) -> None:
        fields = vars(instance)
        if state.emitter is None:
            is_number = isinstance(value, (int, float, complex, np.generic))
            fields[self.name] = np.asarray(value).astype(self.dtype)[()] if is_number else value
            return
        if self.name not in fields:
            fields[self.name] = state.emitter.fragment(self.dtype, 1)
        elif not isinstance(fields[self.name], RunTime):
            raise CompileError(
                f"this {type(instance).__name__} was built outside the kernel, so its {self.name!r} is a constant; "
                "build it in device code"
            )
        fields[self.name][0] = value


def mutable(dtype: Any, default: Any = dataclasses.MISSING) -> Any:
    """Declare a field that is a register of type `dtype`: `stage: int = mutable(np.int32, 0)`."""
    return MutableField(dtype, default)
