"""Takes the tensors and symbolic sizes out of a call's values, which leaves constants, and puts them back."""

from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import Any

import torch

from cutlass_numba.autodiff.recipe import Values
from cutlass_numba.autodiff.text import SIZE, TENSOR, Wrapper
from cutlass_numba.autodiff.wrappers import WRAPPERS, is_wrapper
from cutlass_numba.runtime.backends.values import picker


def _blanked(x: Any, tensors: list[torch.Tensor], sizes: list[torch.SymInt]) -> Any:
    if x is None or type(x) in (int, float):
        return x
    if isinstance(x, torch.Tensor):
        tensors.append(x)
        return TENSOR
    if isinstance(x, torch.SymInt):
        sizes.append(x)
        return SIZE
    if is_wrapper(x):
        fields = WRAPPERS[type(x).__name__].fields(x).items()
        return Wrapper(type(x).__name__, tuple([(name, _blanked(y, tensors, sizes)) for name, y in fields]))
    return x


def taken_apart(values: Values) -> tuple[tuple, list[torch.Tensor], list[torch.SymInt]]:
    tensors: list[torch.Tensor] = []
    sizes: list[torch.SymInt] = []
    return tuple([_blanked(x, tensors, sizes) for x in values]), tensors, sizes


def _filled(blanked: Sequence[Any], tensors: Iterator[torch.Tensor], sizes: Iterator[Any]) -> list[Any]:
    values = []
    for x in blanked:
        if type(x) is str and x in (TENSOR, SIZE):
            x = next(tensors if x == TENSOR else sizes)
        elif type(x) is Wrapper:
            names, fields = zip(*x.fields, strict=True)
            x = WRAPPERS[x.kind].made(**dict(zip(names, _filled(fields, tensors, sizes), strict=True)))
        values.append(x)
    return values


def filler(blanked: tuple, sizes: Sequence[Any]) -> Callable[[Sequence[torch.Tensor]], Values]:
    """A function that gives the values, from the tensors. It ignores any further ones."""
    if any(type(x) is Wrapper or x == SIZE for x in blanked):
        return lambda tensors: _filled(blanked, iter(tensors), iter(sizes))
    tensor_places = count(len(blanked))
    pick = picker([next(tensor_places) if x == TENSOR else i for i, x in enumerate(blanked)])
    return lambda tensors: pick((*blanked, *tensors))


def _tensor_count(blanked: Any) -> int:
    return sum([_tensor_count(x) for _, x in blanked.fields]) if type(blanked) is Wrapper else int(blanked == TENSOR)


def owners_in(blanked: tuple) -> list[int]:
    """For each tensor, the position of the value that it is or is in."""
    return [i for i, x in enumerate(blanked) for _ in range(_tensor_count(x))]
