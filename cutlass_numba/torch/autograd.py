"""Takes over a call of `cn.gemm` that PyTorch is recording: traces it, once, and gives it to the operator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from cutlass_numba import dtypes
from cutlass_numba.autodiff import Library, Outline
from cutlass_numba.autodiff.recipe import ALPHA, BETA
from cutlass_numba.device.planner import MAX_SCHEDULES, Planner
from cutlass_numba.device.problem import Fusions, Settings
from cutlass_numba.errors import ConfigError
from cutlass_numba.fusion.survey import NOTHING, UNKNOWN, Survey, survey_of
from cutlass_numba.quantized import Quantized
from cutlass_numba.quantized.operand import plain_part
from cutlass_numba.runtime import Array, Backend, Memo, Packed, Paired, Rows, as_array, default_backend_name
from cutlass_numba.runtime.arrays.adapters.torch import is_in_forward_mode, is_intercepted
from cutlass_numba.runtime.arrays.array import outlining
from cutlass_numba.runtime.arrays.host import to_numpy
from cutlass_numba.target import target_named
from cutlass_numba.torch.blanks import filler, taken_apart
from cutlass_numba.torch.operator import TORCH, bound
from cutlass_numba.torch.tape import Tapes
from cutlass_numba.torch.tensors import torch_dtype

_NUMBERS = (int, float, complex, bool, type(None))


class _Site:
    """What is kept of a call, for those that would be traced alike. `captured` are places among a survey's arrays."""

    def __init__(self, outline: Outline, captured: list[int]) -> None:
        self.outline, self.captured, self.tapes = outline, captured, Tapes(TORCH, bound)

    def run(self, operands: list[Any], surveyed: list[Any]) -> Any:
        blanked, tensors, _ = taken_apart([*operands, *[surveyed[i] for i in self.captured]])
        return self.tapes.run(partial(self._outlined, blanked), blanked, tensors)

    def _outlined(self, blanked: tuple, library: Library, tensors: Sequence[torch.Tensor]) -> Any:
        values, count = filler(blanked, ())(tensors), len(blanked) - len(self.captured)
        return self.outline.run(library, values[:count], values[count:])


_sites: WeakKeyDictionary[Planner, Memo[tuple, _Site]] = WeakKeyDictionary()  # a plan's keys hold its arrays


def _traits(x: Any) -> Any:
    """All of an operand or a captured array that a trace can depend on. None for one that is traced every time."""
    if isinstance(x, torch.Tensor):
        return type(x), x.shape, x.dtype, x.device
    if type(x) is Packed and isinstance(x.data, torch.Tensor):
        return x.dtype, x.shape
    if type(x) is Rows:
        both = _traits(x.array), _traits(x.index)
        return None if None in both else both
    if type(x) is Quantized:
        return Quantized, x.shape, x._format, x._parts.codes.dtype
    if type(x) is Paired:
        return None if None in (both := (_traits(x.b0), _traits(x.b1))) else both
    return type(x) if type(x) in _NUMBERS else None


def _as_tensor(x: Any, device: torch.device) -> Any:
    """One of the inputs of `Arguments`."""
    x = x.source if type(x) is Array else x
    if isinstance(x, (torch.Tensor, Quantized, *_NUMBERS)):
        return x
    if type(x) is Paired:
        return Paired(_as_tensor(x.b0, device), _as_tensor(x.b1, device))
    if type(x) is Rows:
        return Rows(_as_tensor(x.array, device), _as_tensor(x.index, device))
    if type(x) is Packed:
        return replace(x, data=_as_tensor(x.data, device))
    array = as_array(x)
    if array.device is not None and hasattr(x, "__dlpack__"):
        return torch.from_dlpack(x)
    values = np.array(to_numpy(x), array.dtype, order="C")
    if values.dtype not in (dtypes.bfloat16, *dtypes.FLOAT8):
        return torch.from_numpy(values).to(device)
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_dtype(array.dtype)).to(device)


def _portable(planner: Planner) -> Settings:
    """The back end is left out if it is the default, so that a stored graph runs wherever it is opened."""
    settings = planner.pinned_settings
    backend = settings.backend.name if isinstance(settings.backend, Backend) else settings.backend
    return settings._replace(
        accumulator=None if settings.accumulator is None else dtypes.as_dtype(settings.accumulator),
        conj_a=bool(settings.conj_a),
        conj_b=bool(settings.conj_b),
        arch=settings.arch and target_named(settings.arch).name,
        backend=None if backend == default_backend_name() else backend,
    )


def _written(out: Any, result: Any) -> Any:
    if isinstance(out, tuple):
        results = result if isinstance(result, tuple) else (result,)
        written = tuple(map(_written, out, results))
        return written if isinstance(result, tuple) else written[0]
    if out is None:
        return result
    if isinstance(result, tuple):
        return (_written(out, result[0]),)
    if not isinstance(out, torch.Tensor):
        raise ConfigError(f"out is a {type(out).__name__}, and PyTorch is recording this call; use its result")
    return out.copy_(result)


def recorded(planner: Planner, given: tuple, out: Any, fusions: Fusions, survey: Survey) -> Any:
    """`given` has a, b, c, alpha, beta and any offsets."""
    like = plain_part(given[0])
    if not isinstance(like, torch.Tensor):
        raise ConfigError("an argument needs a gradient, so the result must be a tensor; pass a as one, or detach it")
    operands = list(given)
    for i in ALPHA, BETA:
        if isinstance(x := operands[i], torch.Tensor) and x.is_cpu and not like.is_cpu:
            operands[i] = x.to(like.device) if x.requires_grad or is_intercepted([x]) else x.item()

    key: tuple = ()
    inputs = *operands, *survey.arrays
    if out is None and survey is not UNKNOWN and not (is_in_forward_mode() or is_intercepted((like, *inputs))):
        traits = tuple(map(_traits, inputs))
        key = () if None in traits else (traits, survey.key, *survey.numbers)
        if (sites := _sites.get(planner)) and (site := sites.get(key)):
            return site.run(operands, survey.arrays)

    with outlining():
        a, b, c, alpha, beta, *offsets = operands
        arguments = planner.arguments(a, b, c, alpha, beta, out, fusions, *offsets)
    if out is not None and any(array.needs_gradient for array in arguments.arrays):
        raise ConfigError(
            "out= cannot be differentiated, and an argument needs a gradient; drop it, or use torch.no_grad()"
        )
    arguments.warn_if_rounded()
    outline, captured = Outline(arguments, _portable(planner)), arguments.traces.captured
    surveyed = {id(x): i for i, x in enumerate(survey.arrays)}
    is_listed = arguments.traces.is_lasting and all(id(x.source) in surveyed for x in captured)
    if key and is_listed and survey.is_pure() and (survey is NOTHING or survey.equals(survey_of(fusions))):
        site = _Site(outline, [surveyed[id(x.source)] for x in captured])
        return _sites.setdefault(planner, Memo(MAX_SCHEDULES)).keep(key, site).run(operands, survey.arrays)
    described = zip(operands, arguments.inputs, strict=False)
    operands = [_as_tensor(x if type(x) in (Quantized, Paired) else own, like.device) for x, own in described]
    return _written(out, outline.run(TORCH, operands, [_as_tensor(x, like.device) for x in captured]))
