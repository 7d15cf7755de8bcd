"""The operator `cutlass_numba::gemm`, which runs a recipe, and its rules for autograd, `vmap` and fake tensors.

Its gradients are calls of itself. A call that nothing is recording skips the dispatcher, and is the same launch.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from cutlass_numba.autodiff import Library, Recipe, Shortcuts, backward, launch, saving
from cutlass_numba.autodiff.recipe import A, Values
from cutlass_numba.autodiff.text import TENSOR, Wrapper, as_text, from_text
from cutlass_numba.errors import ConfigError
from cutlass_numba.runtime import current_options, options
from cutlass_numba.runtime.arrays.adapters.torch import is_in_forward_mode, is_intercepted
from cutlass_numba.torch.batching import batched
from cutlass_numba.torch.blanks import filler, owners_in, taken_apart
from cutlass_numba.torch.tape import Tapes
from cutlass_numba.torch.tensors import Tensors, torch_dtype

_registry = torch.library.Library("cutlass_numba", "DEF")
_registry.define("gemm(Tensor[] tensors, SymInt[] sizes, str call) -> Tensor[]", tags=(torch.Tag.pt2_compliant_tag,))


def _has_gradients(blanked: Any) -> bool:
    """Whether all the tensors of a value can be given one."""
    if type(blanked) is not Wrapper:
        return True
    return blanked.kind in ("Paired", "Rows") and all(x == TENSOR for _, x in blanked.fields)


class _Call:
    """A recipe and its values, but for the tensors, which autograd must be the one to keep."""

    saved = range(0)  # the results that are there for the gradient

    def __init__(self, recipe: Recipe, blanked: tuple, sizes: Sequence[Any]) -> None:
        self.recipe, self.blanked, self.sizes = recipe, blanked, sizes
        self.owners = owners_in(blanked)
        self.values = filler(blanked, sizes)

    @staticmethod
    def of(recipe: Recipe, values: Values) -> tuple["_Call", list[torch.Tensor]]:
        blanked, tensors, sizes = taken_apart(values)
        return _Call(recipe, blanked, sizes), tensors

    @cached_property
    def shortcuts(self) -> Shortcuts:
        return Shortcuts()

    @cached_property
    def backward_tapes(self) -> Tapes:
        return Tapes(TORCH, bound)

    def spread(self, items: Sequence[Any], absent: Any) -> list[Any]:
        """From one item for each tensor to one for each value. Those of the tensors inside a wrapper are left out."""
        spread = [absent] * len(self.blanked)
        for owner, item in zip(self.owners, items, strict=True):
            if self.blanked[owner] == TENSOR:
                spread[owner] = item
        return spread

    def needed(self, needs: Sequence[bool]) -> tuple[bool, ...]:
        """For each value, whether one of its tensors needs a gradient."""
        owners = {owner for owner, is_needed in zip(self.owners, needs, strict=True) if is_needed}
        return tuple([i in owners and _has_gradients(x) for i, x in enumerate(self.blanked)])

    def gathered(self, found: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        """From the gradient of each value to that of each tensor. A wrapper's is a tuple."""
        each = [
            found[i][n - self.owners.index(i)] if type(found[i]) is tuple and needs[n] else found[i]
            for n, i in enumerate(self.owners)
        ]
        return [x if is_needed else None for x, is_needed in zip(each, needs, strict=True)]

    def check_gradients(self, needs: Sequence[bool]) -> None:
        for owner, is_needed in zip(self.owners, needs, strict=True):
            if is_needed and not _has_gradients(wrapper := self.blanked[owner]):
                raise ConfigError(
                    f"the arrays inside a {wrapper.kind} get no gradient, and one needs it; detach that, "
                    "or write the operand as a prologue"
                )

    def dispatched(self, *tensors: torch.Tensor) -> tuple:
        return tuple(torch.ops.cutlass_numba.gemm.default(tensors, self.sizes, as_text(self.recipe, self.blanked)))

    def launched(self, *tensors: torch.Tensor) -> tuple:
        return launch(self.recipe, self.values(tensors), self.shortcuts)

    def unrecorded(self, *tensors: torch.Tensor) -> tuple:
        if not is_intercepted(tensors):
            return self.launched(*tensors)
        with torch._C._AutoDispatchBelowAutograd():
            return self.dispatched(*tensors)

    def prepare(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Makes the recipe also give what the gradients of these will need. False if they have none."""
        needs = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        self.check_gradients(needs)
        if is_in_forward_mode():  # any may have a tangent
            needs = [True] * len(tensors)
        if any(needs):
            self.recipe, self.saved = saving(self.recipe, self.needed(needs))
        return any(needs)

    def recorded(self, function: type[torch.autograd.Function], *tensors: torch.Tensor) -> tuple:
        results = function.apply(self, *tensors)
        return results[: self.saved.start] + results[self.saved.stop :]

    def gradients(
        self, needs: Sequence[bool], is_seeded: Sequence[bool], library: Library, tensors: Sequence[torch.Tensor]
    ) -> list[torch.Tensor | None]:
        """`tensors` are the call's, those that it saved, and the gradient of each result that `is_seeded`."""
        self.check_gradients(needs)
        rest = iter(tensors[len(needs) :])
        saved = {i: next(rest) for i in self.saved}
        seeds = [next(rest) if is_given else None for is_given in is_seeded]
        found = backward(library, self.recipe, self.values(tensors), saved, seeds, self.needed(needs))
        return self.gathered(found, needs)


def _is_unrecorded(tensors: Sequence[torch.Tensor]) -> bool:
    return not (torch.is_grad_enabled() or is_in_forward_mode() or is_intercepted(tensors))


def _remember(ctx: Any, call: _Call, tensors: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
    ctx.call, ctx.options = call, current_options()
    kept = *tensors, *[results[i] for i in call.saved]
    ctx.save_for_backward(*kept)
    if is_in_forward_mode():
        ctx.save_for_forward(*kept)
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, kept: list[torch.Tensor], seeds: Values, needs: tuple[bool, ...]) -> list[Any]:
    """It takes over the list of what was `kept`."""
    if ctx.options != current_options():  # the caller's block has ended, and on a GPU this is another thread
        with options(**ctx.options._asdict()):
            return _differentiated(ctx.call, kept, seeds, needs)
    return _differentiated(ctx.call, kept, seeds, needs)


def _differentiated(call: _Call, tensors: list[torch.Tensor], seeds: Values, needs: tuple[bool, ...]) -> list[Any]:
    is_seeded = tuple([x is not None for x in seeds])
    tensors += [x for x in seeds if x is not None]
    if not _is_unrecorded(tensors):
        return call.gradients(needs, is_seeded, TORCH, tensors)
    return call.backward_tapes.run(partial(call.gradients, needs, is_seeded), (needs, is_seeded), tensors)


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: torch.Tensor) -> tuple:
        results = call.unrecorded(*tensors)
        _remember(ctx, call, tensors, results)
        return results

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple:
        kept = list(ctx.saved_tensors)
        ctx.maybe_clear_saved_tensors()  # unless the graph is retained, each is then freed after its last use
        return None, *_gradients(ctx, kept, seeds, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple:
        """The backward pass is linear in its seeds, and its transpose is the forward derivative."""
        kept = [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
        needs = tuple([x is not None for x in tangents])
        results = ctx.call.recipe.results(ctx.call.values(kept))
        zeros = [
            torch.zeros((), dtype=torch_dtype(x.storage[1]), device=kept[0].device).expand(x.shape) for x in results
        ]
        inexact = [i for i, x in enumerate(zeros) if x.is_floating_point() or x.is_complex()]

        def transposed(seeds: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
            found = _gradients(ctx, list(kept), list(map(seeds.get, range(len(zeros)))), needs)
            return {i: x for i, x in enumerate(found) if x is not None} | {-1: seeds[inexact[0]]}

        if not inexact:
            return (None,) * len(zeros)
        with forward_ad._set_fwd_grad_enabled(True):  # for the transforms around this one
            found, transpose = torch.func.vjp(transposed, {i: zeros[i] for i in inexact})
            (made,) = transpose({i: tangents[i] if i >= 0 else x for i, x in found.items()})
        return tuple([made[i].contiguous() if i in made else None for i in range(len(zeros))])


class _Transformed(_Recorded):
    """The form that `torch.func` needs, which takes longer to call."""

    @staticmethod
    def forward(call: _Call, *tensors: torch.Tensor) -> tuple:  # type: ignore[override]
        return call.unrecorded(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: tuple) -> None:
        _remember(ctx, inputs[0], inputs[1:], output)

    @staticmethod
    def vmap(info: Any, in_dims: tuple, call: _Call, *tensors: torch.Tensor) -> tuple:
        results = batched(TORCH, call, tensors, in_dims[1:], info.batch_size)
        return results, (0,) * len(results)


def bound(recipe: Recipe, values: Values) -> tuple[Callable[..., tuple], list[torch.Tensor]]:
    """A function that runs the recipe as PyTorch's present state asks, and the tensors to give it."""
    call, tensors = _Call.of(recipe, values)
    if torch._C._are_functorch_transforms_active():
        call.prepare(tensors)
        return partial(call.recorded, _Transformed), tensors
    if is_intercepted(tensors):
        return call.dispatched, tensors
    return partial(call.recorded, _Recorded) if call.prepare(tensors) else call.launched, tensors


class _Torch(Tensors):
    def run(self, recipe: Recipe, values: Values) -> Sequence[torch.Tensor]:
        function, tensors = bound(recipe, values)
        return function(*tensors)


TORCH = _Torch()


@lru_cache(maxsize=1024)
def _in_graph(text: str, sizes: tuple[int, ...], *shapes: torch.Size) -> _Call:
    """Layers of different shapes can have one text, and each needs its own shortcuts."""
    return _Call(*from_text(text), sizes)


def _on_real_tensors(tensors: list[torch.Tensor], sizes: list[int], text: str) -> list[torch.Tensor]:
    call = _in_graph(text, tuple(sizes), *[x.shape for x in tensors])
    with torch.no_grad():
        return list(call.launched(*tensors))


def _with_autograd(tensors: list[torch.Tensor], sizes: list[int], text: str) -> list[torch.Tensor]:
    if _is_unrecorded(tensors):  # as in a compiled graph
        return list(_in_graph(text, tuple(sizes), *[x.shape for x in tensors]).launched(*tensors))
    call = _Call(*from_text(text), sizes)
    return list(call.recorded(_Recorded, *tensors) if call.prepare(tensors) else call.unrecorded(*tensors))


_registry.impl("gemm", _on_real_tensors, "CompositeExplicitAutograd")
_registry.impl("gemm", _with_autograd, "Autograd")


@torch.library.register_fake("cutlass_numba::gemm", lib=_registry)
def _on_fake_tensors(tensors: list[torch.Tensor], sizes: list[int], text: str) -> list[torch.Tensor]:
    call = _Call(*from_text(text), sizes)
    stored = [result.storage for result in call.recipe.results(call.values(tensors))]
    return [tensors[0].new_empty(shape, dtype=torch_dtype(dtype)) for shape, dtype in stored]


@register_flop_formula(torch.ops.cutlass_numba.gemm, get_raw=True)
def _flops(tensors: list[torch.Tensor], sizes: list[int], text: str, out_val: Any = None) -> int:
    call = _Call(*from_text(text), sizes)
    values = call.values(tensors)
    shape = call.recipe.shape(values)[-2 if call.recipe.is_grouped else 0 :]  # groups share out the rows, or K
    return 2 * prod(shape) * values[A].shape[-1] if call.recipe.multiplies else 0
