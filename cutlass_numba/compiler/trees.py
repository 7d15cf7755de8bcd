"""Tuples, lists, dictionaries and components as trees, whose leaves are constants or run-time values."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from cutlass_numba.compiler.component import Component, MutableField
from cutlass_numba.compiler.state import RunTime

Function = TypeVar("Function", bound=Callable[..., Any])


def per_class(function: Function) -> Function:
    """`functools.cache`, typed so that it takes classes."""
    return cast(Function, functools.cache(function))


@per_class
def field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else ()


@per_class
def class_attributes(cls: type) -> dict[str, Any]:
    """What `cls` and its bases define, with descriptors left as they are."""
    return {name: item for base in reversed(cls.__mro__) for name, item in vars(base).items()}


@per_class
def mutable_fields(cls: type) -> dict[str, MutableField]:
    return {name: item for name, item in class_attributes(cls).items() if isinstance(item, MutableField)}


def parts(x: Any) -> tuple[Any, ...]:
    """The children of a node; a leaf has none. A mutable field appears as its storage."""
    if isinstance(x, (tuple, list)):
        return tuple(x)
    if isinstance(x, Component):
        held = x.__dict__
        return tuple([held[name] if name in held else getattr(x, name) for name in field_names(x.__class__)])
    return tuple(x.values()) if isinstance(x, dict) else ()


def with_parts(x: Any, items: Iterable[Any]) -> Any:
    """A node like `x` with other children. A component's checks are not run again."""
    if isinstance(x, tuple):
        return tuple.__new__(type(x), items)
    if isinstance(x, list):
        return list(items)
    if isinstance(x, dict):
        return dict(zip(x, items, strict=True))
    result, defined = object.__new__(type(x)), class_attributes(x.__class__)
    held = vars(result)
    held.update((k, v) for k, v in vars(x).items() if not isinstance(defined.get(k), functools.cached_property))
    for name, item in zip(field_names(x.__class__), items, strict=True):
        if name in held:
            held[name] = item
        else:
            object.__setattr__(result, name, item)
    return result


def is_constant(x: Any) -> bool:
    """Whether `x`, with all that it holds, is known at compile time."""
    if type(x) is int:
        return True
    return not isinstance(x, RunTime) and all(map(is_constant, parts(x)))


def describe(x: Any) -> str:
    """A short account of `x` for an error message."""
    if isinstance(x, (tuple, list)):
        items = [describe(item) for item in x[:8]] + ["..."] * (len(x) > 8)
        return ("({})" if isinstance(x, tuple) else "[{}]").format(", ".join(items))
    text = repr(x)
    return text if len(text) <= 80 else type(x).__name__
