"""The fast path of a training step: the views, casts and launches that a pass came to, without deciding on them again.

Which of those a call needs follows from its tensors' shapes, strides and types, and never from their values.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import count
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from cutlass_numba.autodiff import Library, Recipe
from cutlass_numba.autodiff.recipe import Values
from cutlass_numba.runtime import Memo
from cutlass_numba.runtime.backends.values import picker
from cutlass_numba.torch.tensors import Tensors

#: Work on tensors, by a library. It gives a tensor, or a sequence of tensors and None.
Pass = Callable[[Library, Sequence[torch.Tensor]], Any]
#: Gives the tensors among a recipe's values, and a function that runs it on others like them.
Binder = Callable[[Recipe, Values], tuple[Callable[..., tuple], list[torch.Tensor]]]

_CONSTANTS = (NoneType, EllipsisType, int, float, str, slice, torch.Size, torch.dtype, torch.device)
_FACTS = "__get__", "__len__", "dim", "size", "stride", "numel"  # they give no tensor, and read no element
_MOST_TAPES = 16


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: Callable[[list[Any]], Sequence[Any]]  # picks them from the slots
    results: int | slice  # the slots that they go to
    spent: list[int]  # the slots that no later step reads


class _Tape(NamedTuple):
    """The slots hold the inputs, and then the `others`: constants, and None for what the steps make."""

    steps: list[_Step]
    others: list[Any]
    result: int

    def play(self, slots: list[Any]) -> Any:
        slots += self.others
        for function, arguments, results, spent in self.steps:
            slots[results] = function(*arguments(slots))
            for slot in spent:
                slots[slot] = None
        return slots[self.result]


def _gathered(kind: type, *items: Any) -> Any:
    return kind(items)


class _Recorder(TorchFunctionMode, Tensors):
    """Notes each of PyTorch's functions that gives a tensor. As a library, it notes each recipe as one step."""

    def __init__(self, bind: Binder, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.bind = bind
        self.slots: list[Any] = []
        self.slot_of = WeakIdKeyDictionary()
        self.steps: list[tuple[Callable[..., Any], list[int], int | slice]] = []
        self.is_whole = True  # nothing was used that a tape could not find again
        self._made(inputs)

    def _added(self, constant: Any) -> int:
        self.slots.append(constant)
        return len(self.slots) - 1

    def _made(self, tensors: Sequence[torch.Tensor]) -> slice:
        for x in tensors:
            self.slot_of[x] = self._added(None)
        return slice(len(self.slots) - len(tensors), len(self.slots))

    def _slot(self, x: Any) -> int:
        if isinstance(x, torch.Tensor) and x in self.slot_of:
            return self.slot_of[x]
        if type(x) in (list, tuple):
            items = list(map(self._slot, x))
            self.steps.append((partial(_gathered, type(x)), items, slot := self._added(None)))
            return slot
        self.is_whole &= isinstance(x, _CONSTANTS)
        return self._added(x)

    def _noted(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        result = function(*args)
        if isinstance(result, torch.Tensor):
            self.steps.append((function, list(map(self._slot, args)), self._made([result]).start))
        elif type(result) is tuple and result and isinstance(result[0], torch.Tensor):
            self.steps.append((function, list(map(self._slot, args)), self._made(result)))
        else:
            self.is_whole &= getattr(function, "__name__", None) in _FACTS
        return result

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if not kwargs:
            return self._noted(function, args)
        self.is_whole &= all(isinstance(x, _CONSTANTS) for x in kwargs.values())
        return self._noted(partial(function, **kwargs), args)

    def run(self, recipe: Recipe, values: Values) -> Sequence[torch.Tensor]:
        with torch._C.DisableTorchFunction():
            return self._noted(*self.bind(recipe, values))

    def tape(self, input_count: int, result: Any) -> _Tape:
        final = self._slot(result)
        steps, is_read_later = [], {final}
        for function, arguments, results in reversed(self.steps):
            steps.append(_Step(function, picker(arguments), results, list(set(arguments) - is_read_later)))
            is_read_later.update(arguments)
        return _Tape(steps[::-1], self.slots[input_count:], final)


class Tapes:
    """Those of one pass. A pass is taped the second time that it meets tensors of one kind."""

    def __init__(self, library: Library, bind: Binder) -> None:
        self._library, self._bind = library, bind
        self._tapes: Memo[tuple, _Tape] = Memo(_MOST_TAPES)
        self._meetings: Memo[tuple, Iterator[int]] = Memo(_MOST_TAPES)

    def run(self, work: Pass, constants: Hashable, tensors: list[torch.Tensor]) -> Any:
        """`constants` are all else that `work` depends on. It takes over the list, to free each tensor early."""
        key = constants, torch.is_grad_enabled(), *[(x.shape, x.stride(), x.dtype, x.requires_grad) for x in tensors]
        if (tape := self._tapes.get(key)) is not None:
            return tape.play(tensors)
        if next(self._meetings.keep(key, count(1))) != 2:
            return work(self._library, tensors)
        # A tensor that is given twice may be two tensors the next time.
        tensors = [x[...] if any(x is y for y in tensors[:i]) else x for i, x in enumerate(tensors)]
        with _Recorder(self._bind, tensors) as recorder:
            result = work(recorder, tensors)
        tape = recorder.tape(len(tensors), result)
        if recorder.is_whole:
            self._tapes.keep(key, tape)
            self._meetings.pop(key, None)
        return result
