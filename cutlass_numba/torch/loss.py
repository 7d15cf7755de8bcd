"""A language model's last layer and its loss, a chunk of tokens at a time, by calls of `cn.gemm`.

A chunk's logits become their own gradient in place, and are multiplied into the gradients of `x` and `weight` while
they are there. So a mean or a sum takes three products in all, and its backward pass only scales what they gave.
"""

from collections.abc import Sequence
from math import inf, nan
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutlass_numba.device import gemm
from cutlass_numba.errors import ConfigError, DTypeError, ShapeError
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.runtime.arrays.adapters.torch import is_intercepted
from cutlass_numba.torch.layers import autocast_type

CHUNK_BYTES = 2**29
EFFICIENT_ROWS = 1024  # with fewer, adding to the weight's gradient is bound by memory
TILE_ROWS, LINE_ELEMENTS = 128, 64
MOST_ROUNDINGS = 16  # a bfloat16 sum of more chunks than this would lose more than a bit or two
_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _chunk_rows(tokens: int, row_bytes: int) -> int:
    """There are at least two chunks, and four where that costs no speed."""
    chunks = max(ceil_div(tokens * row_bytes, CHUNK_BYTES), 4 if tokens >= 4 * EFFICIENT_ROWS else 2)
    rows = max(1, ceil_div(tokens, chunks))
    return rows if rows < 2 * TILE_ROWS else ceil_div(rows, TILE_ROWS) * TILE_ROWS


def _mapped(array: Tensor, **kw: Any) -> Any:
    """A GEMM with nothing to multiply is its epilogue, applied to `beta * array`."""
    return gemm(array[:, :0], array[:0], array, **kw)


def _rounded_and_largest(logits: Any, dtype: torch.dtype) -> tuple:
    return (rounded := logits.to(dtype)), rounded.to(logits.dtype).amax(-1, keepdim=True)


def _rounded_and_logsumexp(logits: Any, dtype: torch.dtype) -> tuple:
    return (rounded := logits.to(dtype)), rounded.to(logits.dtype).logsumexp(-1, keepdim=True)


def _exponentials_and_sums(logits: Any, shifts: Any) -> tuple:
    return (exponentials := (logits - shifts).exp()), exponentials.sum(-1, keepdim=True)


def _scaled(product: Any, factors: Any) -> Any:
    return product * factors


def _chunk(x: Tensor, weight: Tensor, target: Tensor, padded: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's loss and sum of exponentials. `padded` is left with the logits' gradient times that sum."""
    logits, dtype = padded[:, : len(weight)], padded.dtype
    if logits.shape != padded.shape:
        padded[:, len(weight) :] = -inf
    # Any shift will do that keeps the exponentials in range. float16 must also hold their sum, so that is made 1.
    first = _rounded_and_logsumexp if dtype == torch.float16 else _rounded_and_largest
    _, shifts = gemm(x, weight.T, out=(logits, None), epilogue=first, epilogue_args=(dtype,))
    chosen = logits.gather(1, target) - shifts
    _, sums = _mapped(padded, out=(padded, None), epilogue=_exponentials_and_sums, epilogue_args=(shifts,))
    logits.scatter_(1, target, (chosen.exp() - sums).to(dtype))
    return sums.log() - chosen, sums


def _gradient_storage(x: Tensor, is_needed: bool, dtype: torch.dtype) -> Tensor:
    """float16 has too little range for a gradient that is still to be scaled."""
    is_narrow = x.dtype == dtype == torch.bfloat16
    return x.new_empty(x.shape if is_needed else 0, dtype=x.dtype if is_narrow else _wide(dtype))


@torch.library.custom_op("cutlass_numba::linear_cross_entropy", mutates_args=())
def _operator(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    shares: Tensor | None,
    ignore_index: int,
    reduction: str,
    dtype: torch.dtype,
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss. Then, for each of `x` and `weight` that `needs` it, the gradient of the sum of `shares * losses`."""
    words, is_ignored = len(weight), target == ignore_index
    is_stray = ((target < 0) | (target >= words)) & ~is_ignored
    if target.is_cpu and is_stray.any():
        raise ShapeError(
            f"the target {target[is_stray][0]} is not from 0 to {words - 1}, as weight has {words} rows; "
            f"to skip a token, give it ignore_index={ignore_index}"
        )
    losses = x.new_empty((len(x), 1), dtype=_wide(dtype))
    shares = torch.ones_like(losses) if shares is None else shares[:, None]
    shares = shares.masked_fill(is_ignored[:, None], 0).masked_fill_(is_stray[:, None], nan)
    of_x, of_weight = _gradient_storage(x, needs[0], dtype), _gradient_storage(weight, needs[1], dtype)
    x, weight, target = x.detach().to(dtype), weight.detach().to(dtype), target.clamp(0, words - 1)[:, None]

    pitch = ceil_div(words, LINE_ELEMENTS) * LINE_ELEMENTS
    rows = _chunk_rows(len(x), pitch * dtype.itemsize)
    scratch, starts = x.new_empty((rows, pitch)), range(0, len(x), rows)
    total = of_weight if len(starts) <= MOST_ROUNDINGS else torch.empty_like(of_weight, dtype=_wide(dtype))
    for start in starts:
        own, padded = slice(start, start + rows), scratch[: len(x) - start]
        losses[own], sums = _chunk(x[own], weight, target[own], padded)
        gradient, factors = padded[:, :words], shares[own] / sums
        if needs[0]:
            gemm(gradient, weight, out=of_x[own], epilogue=_scaled, epilogue_args=(factors,))
        if needs[1]:
            scaled = torch.mul(x[own], factors, out=torch.empty_like(x[own]))
            gemm(gradient.T, scaled, total, beta=1 if start else 0, out=total)
    if not starts:
        of_weight.zero_()
    elif total is not of_weight:
        of_weight.copy_(total)

    losses = losses[:, 0].masked_fill(is_ignored, 0).masked_fill_(is_stray, nan)
    if reduction != "none":
        losses = losses.sum() / (~is_ignored).sum() if reduction == "mean" else losses.sum()
    return losses, of_x, of_weight


@_operator.register_fake
def _on_fake_tensors(x: Tensor, weight: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    *_, reduction, dtype, needs = rest
    losses = x.new_empty(target.shape if reduction == "none" else (), dtype=_wide(dtype))
    return losses, _gradient_storage(x, needs[0], dtype), _gradient_storage(weight, needs[1], dtype)


@register_flop_formula(torch.ops.cutlass_numba.linear_cross_entropy)
def _flops(x: torch.Size, weight: torch.Size, *rest: Any, out_shape: Any = None) -> int:
    return 2 * x[0] * weight.numel() * (1 + sum(rest[-1]))


def _finished(gradient: Tensor, factor: Tensor, dtype: torch.dtype, may_overwrite: bool) -> Tensor:
    if is_intercepted([gradient, factor]):  # a compiler reuses the memory by itself
        return (gradient.to(factor.dtype) * factor).to(dtype)
    out = gradient if may_overwrite and gradient.dtype == dtype else None
    return _mapped(gradient, epilogue=_scaled, epilogue_args=(factor,), out=out, out_dtype=dtype)


class _Loss(torch.autograd.Function):
    """The operator's gradient. An eager call comes through this class, as `torch.func` cannot use the operator's."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        return _operator(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        x, weight, target, _, ctx.ignore_index, ctx.reduction, ctx.dtype, ctx.formed = inputs
        ctx.types = x.dtype, weight.dtype
        ctx.save_for_backward(target, *((x, weight) if ctx.reduction == "none" else output[1:]))
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, seed: Tensor | None, *of_gradients: Tensor | None) -> tuple:
        if any(x is not None for x in of_gradients):
            raise ConfigError("linear_cross_entropy has no second derivative; use linear and PyTorch's cross_entropy")
        needs, found = ctx.needs_input_grad[:2], [None] * len(ctx.needs_input_grad)
        if seed is None:
            return tuple(found)
        target, *gradients = ctx.saved_tensors
        if ctx.reduction == "none":  # each token's share is known only now, so the logits are made again
            factor = torch.cat([seed.abs(), seed.new_full((1,), torch.finfo(seed.dtype).tiny)]).amax()
            _, *gradients = _Loss.apply(*gradients, target, seed / factor, ctx.ignore_index, "sum", ctx.dtype, needs)
        elif ctx.reduction == "mean":
            factor = seed / (target != ctx.ignore_index).sum().clamp(min=1)
        else:
            factor = seed
        is_kept = torch.is_grad_enabled() or torch._C._autograd._get_current_graph_task_keep_graph()
        for i, is_needed in enumerate(needs):
            if is_needed:
                found[i] = _finished(gradients[i], factor, ctx.types[i], not is_kept)
        return tuple(found)


_operator.register_autograd(_Loss.backward, setup_context=_Loss.setup_context)


def _check(x: Tensor, weight: Tensor, target: Tensor, reduction: str) -> None:
    for name, given in ("x", x), ("weight", weight), ("target", target):
        if not isinstance(given, Tensor):
            raise DTypeError(f"{name} is a {type(given).__name__}, and linear_cross_entropy takes tensors; pass one")
    if reduction not in ("mean", "sum", "none"):
        raise ConfigError(f"reduction={reduction!r} must be 'mean', 'sum' or 'none'")
    if weight.ndim != 2 or not weight.shape[0] or x.shape[-1:] != weight.shape[1:] or target.shape != x.shape[:-1]:
        raise ShapeError(
            f"x, weight and target have the shapes {tuple(x.shape)}, {tuple(weight.shape)} and {tuple(target.shape)}; "
            "they must be (..., width), (words, width) with at least one word, and (...)"
        )
    if autocast_type(x) not in _FLOATS or autocast_type(x) != autocast_type(weight):
        raise DTypeError(
            f"x is {x.dtype} and weight is {weight.dtype}; they must be floats of one type of 16 bits or more, "
            "so convert one, or use autocast"
        )
    if target.is_floating_point() or target.is_complex() or target.dtype == torch.bool:
        raise DTypeError(f"target is {target.dtype}, and must hold the number of each token's word; pass integers")
    if not x.device == weight.device == target.device:
        raise ConfigError(f"x, weight and target are on {x.device}, {weight.device} and {target.device}; move them")


def linear_cross_entropy(
    x: Tensor, weight: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """`F.cross_entropy(F.linear(x, weight).float(), target)`, with its gradients, never holding all the logits.

    Args:
        x: (..., width). Under autocast it and `weight` are multiplied in autocast's type.
        weight: (words, width), as `torch.nn.Linear` stores it.
        target: (...), integers. One that is out of range is an error on the host, and gives NaN on a GPU.
        ignore_index: The target of a token that adds nothing, and that a mean does not count.
        reduction: `"mean"`, `"sum"`, or `"none"` for a loss in the shape of `target`.
    """
    _check(x, weight, target, reduction)
    is_formed_now = torch.is_grad_enabled() and reduction != "none"
    needs = [is_formed_now and x.requires_grad, is_formed_now and weight.requires_grad]
    tokens, words = x.reshape(target.numel(), x.shape[-1]), target.reshape(-1).long()
    run = _operator if torch.compiler.is_compiling() else _Loss.apply
    loss, _, _ = run(tokens, weight, words, None, ignore_index, reduction, autocast_type(x), needs)
    return loss.reshape(target.shape) if reduction == "none" else loss
