"""Runs recipes with PyTorch's own functions in place of kernels, so that thousands can be checked with no compile.

It computes values only. Every gradient still comes from the library's derivation, as further recipes.
"""

import math
from unittest import mock

import torch
from torch.nn import functional

from cutlass_numba import dtypes
from cutlass_numba.fusion import Element, Number, Position
from cutlass_numba.fusion.operations import MARKS
from cutlass_numba.fusion.program import CROSSING
from cutlass_numba.numeric import widened
from cutlass_numba.numeric.formats import integer_range
from cutlass_numba.numeric.random import WORD, random_bits
from cutlass_numba.runtime import Rows
from cutlass_numba.runtime.paired import members
from cutlass_numba.torch.tensors import torch_dtype

FUNCTIONS = {
    **{name: getattr(functional, name) for name in ("silu", "gelu", "mish", "hardsigmoid", "hardswish")},
    "conjugate": torch.conj,
    "equal": torch.eq,
    "power": torch.pow,
    "invert": torch.bitwise_not,
    "rint": torch.round,
    "fabs": torch.abs,
    "left_shift": torch.bitwise_left_shift,
    "right_shift": torch.bitwise_right_shift,
    "cbrt": lambda x: x.sign() * x.abs() ** (1 / 3),
    "imag": lambda x: x.imag if x.is_complex() else torch.zeros_like(x),
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu slope": lambda x: torch.ops.aten.gelu_backward(torch.ones_like(x), x),
    "one plus erf": lambda x: torch.erfc(-x),
    "log_sigmoid": functional.logsigmoid,
    "root of squares": torch.sqrt,
    "elu": lambda x, alpha: functional.elu(x, alpha.item()),
    "leaky_relu": lambda x, slope: torch.where(x > 0, x, x * slope),
    "softplus": lambda x, beta, threshold: functional.softplus(x, beta.item(), threshold.item()),
    "hardtanh": torch.clamp,
    "unless zero": lambda condition, x, y: torch.where(condition != 0, x, y),
    "index": lambda i, n: torch.where(i < 0, i + n, torch.where(i < n, i, -1)),
    "random bits": lambda seed, row, column: random_bits((seed & WORD, seed >> 32 & WORD), (row, 0), column),
}
REDUCTIONS = {"max": torch.amax, "min": torch.amin}


def converted(x, dtype):
    return (x if dtypes.is_complex(dtype) else x.real).to(torch_dtype(widened(dtype)))


def stepped(step, arguments):
    name, dtype = step.name, step.dtype
    if name in (*MARKS, "filled"):
        return arguments[0]
    if name == "load":
        return arguments[0].reshape(-1)[arguments[1] * arguments[2]]
    if name == "gather":
        whole = [converted(x, dtype) for x in (*arguments, torch.zeros_like(arguments[0]))]
        return torch.cat(whole, -1)[..., list(step.detail)]
    if name == "across":
        return (REDUCTIONS.get(step.detail[0]) or getattr(torch, step.detail[0]))(arguments[0], -1, keepdim=True)
    if name == "astype" and dtype == dtypes.int64:
        return arguments[0].to(torch.int64)
    if name in ("convert", "astype"):
        x = arguments[0] if dtypes.is_complex(dtype) else arguments[0].real
        if dtypes.is_integer(dtype) and (x.is_floating_point() or name == "convert"):
            x = x.double().nan_to_num()
            saturated = dtype if name == "convert" else widened(dtype)  # `astype` wraps from there
            x = (x.round() if name == "convert" else x).clamp(*integer_range(saturated)).to(torch_dtype(widened(dtype)))
        return converted(x.to(torch_dtype(dtype)), dtype)
    if name == "literal power":
        return converted(arguments[0], dtype) ** step.detail
    kept = int(name == "where")
    function = FUNCTIONS.get(name) or getattr(torch, name)
    return function(*arguments[:kept], *[converted(x, dtype) for x in arguments[kept:]])


def evaluated(formula, x, args):
    shape, given, values = formula.shape_for(tuple(x.shape)), iter(args), []
    half = x.shape[-1] // 2 if shape else 0
    columns = {"even": slice(0, None, 2), "odd": slice(1, None, 2), "first": slice(half), "second": slice(half, None)}
    for source in formula.sources:
        if type(source) is Element:
            values.append((x if source.part == "all" else x[..., columns[source.part]]).reshape(shape))
            continue
        if type(source) is Position:
            values.append(torch.arange(math.prod(shape)).as_strided(shape, source.strides(shape)))
            continue
        value = source.value if type(source) is Number else next(given)
        value = value if torch.is_tensor(value) else torch.tensor(value, dtype=torch_dtype(source.dtype))
        repeats = getattr(source, "repeats", ())
        for axis, repeat in enumerate(repeats, -len(repeats)):
            value = value.repeat_interleave(repeat, axis).narrow(axis, 0, shape[axis]) if repeat > 1 else value
        values.append(value)
    for step in formula.program.steps:
        values.append(
            stepped(step, [values[i].expand(shape) if step.name in CROSSING else values[i] for i in step.arguments])
        )
    results = [values[i].expand(shape) for i in formula.program.results]
    for i, output in enumerate(formula.outputs):
        results[i] = results[i][..., : output.width] if output.width else results[i]
    for i, (name, _, axes) in enumerate(formula.reductions, len(formula.outputs)):
        last = results[i].movedim(axes, tuple(range(-len(axes), 0)))
        results[i] = (REDUCTIONS.get(name) or getattr(torch, name))(
            last.reshape(*last.shape[: last.ndim - len(axes)], -1), -1
        )
    if formula.joins:
        results[:2] = [torch.cat(results[:2], -1)]
    return [x.reshape(own) for x, (own, _) in zip(results, formula.results_for(tuple(x.shape)), strict=True)]


def _taken(array, index):
    inside = (index >= -len(array)) & (index < len(array))
    return array[index * inside] * inside[:, None]


def _masks(a, b, offsets):
    """For each group, the elements of `a` that are its own."""
    places = torch.arange(a.shape[b.ndim == 2])
    masks = torch.searchsorted(offsets.contiguous(), places, right=True) == torch.arange(len(offsets))[:, None]
    return masks[:, None, :] if b.ndim == 2 else masks[:, :, None]


def product(recipe, values):
    values = [_taken(x.array, x.index) if type(x) is Rows else x for x in values]
    x, _, c, alpha, beta = values[:5]
    if recipe.multiplies:
        operands = []
        for x, prologue, span, conjugates in zip(
            values, (recipe.prologue_a, recipe.prologue_b), recipe.spans[1:], recipe.settings[3:5], strict=False
        ):
            x = converted(evaluated(prologue, x, values[span])[0] if prologue else x, recipe.x_dtype)
            operands.append(x.conj() if conjugates else x)
        alpha, beta = (x.reshape(()) if torch.is_tensor(x) else x for x in (alpha, beta))
        if recipe.is_grouped:
            operands[0] = operands[0] * _masks(*operands, values[-1])
        x = alpha * (operands[0] @ operands[1]) + (0 if c is None or beta == 0 else beta * c)
    return x


def launch(recipe, values, shortcuts=None):
    each = [product(recipe, [members(x)[-i] for x in values]) for i in range(len(members(values[1])))]
    x = torch.cat(each, -1) if len(each) > 1 else each[0]
    made = evaluated(recipe.epilogue, x, values[recipe.spans[0]]) if recipe.epilogue else [x]
    if recipe.is_grouped and values[1].ndim == 3:
        rows = torch.arange(values[0].shape[0])
        made = [x[torch.searchsorted(values[-1][:-1].contiguous(), rows, right=True), rows] for x in made]
    types = [torch_dtype(result.dtype) for result in recipe.results(values)]
    return tuple(torch.empty(x.shape, dtype=dtype).copy_(x) for x, dtype in zip(made, types, strict=True))


def interpreting():
    """Within this, a call that PyTorch records launches no kernel."""
    return mock.patch("cutlass_numba.torch.operator.launch", launch)
