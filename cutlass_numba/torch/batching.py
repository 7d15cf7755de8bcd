"""A recipe under `torch.vmap`: the mapped axis becomes the first of the batch, or failing that a loop."""

from collections.abc import Sequence
from typing import Any

import torch

from cutlass_numba.autodiff import Library, Recipe
from cutlass_numba.autodiff.recipe import ALPHA, BETA, A, B, Values


def _ranks(recipe: Recipe, one: Values, is_mapped: Sequence[bool]) -> list[int] | None:
    """How many axes each value needs after the mapped one. None if a batch cannot stand for that."""
    own = [[side, *range(len(one))[recipe.spans[1 + side]]] for side in (A, B)]
    ranks = [len(recipe.shape(one))] * len(one)
    maps_b = any(is_mapped[i] for i in own[B])
    if is_mapped[ALPHA] or is_mapped[BETA] or not all(isinstance(x, torch.Tensor) for x in one[: 1 + maps_b]):
        return None
    if recipe.is_grouped or any(is_mapped[i] for i in recipe.tables) or (recipe.epilogue and recipe.epilogue.block):
        return None
    if recipe.multiplies and not maps_b and one[B].ndim <= 2:
        for i in own[A]:
            ranks[i] = one[A].ndim
    elif recipe.multiplies and min(one[A].ndim, one[B].ndim) < 2:
        return None
    return ranks


def batched(
    library: Library, call: Any, tensors: Sequence[torch.Tensor], axes: Sequence[int | None], count: int
) -> tuple:
    """The results, with the mapped axis first. `axes` says where each tensor has it."""
    recipe, pairs = call.recipe, list(zip(tensors, axes, strict=True))

    def values_at(index: int) -> Values:
        return call.values([x if axis is None else x.select(axis, index) for x, axis in pairs])

    one = values_at(0)
    is_mapped = [axis is not None for axis in call.spread(axes, None)]
    ranks = _ranks(recipe, one, is_mapped)
    if ranks is None or sum(is_mapped) < len(axes) - list(axes).count(None):  # the second for the bytes of a Packed
        each = [library.run(recipe, values_at(index)) for index in range(count)]
        return tuple(map(torch.stack, zip(*each, strict=True)))
    values = list(call.values([x if axis is None else x.movedim(axis, 0) for x, axis in pairs]))
    stretched = {A} | ({B} if any(is_mapped[recipe.spans[2]]) else set())  # so that the product has the axis
    for i, x in enumerate(values):
        if is_mapped[i] or i in stretched:
            x = x if is_mapped[i] else x.expand(count, *x.shape)
            values[i] = x[(slice(None), *[None] * (ranks[i] + 1 - x.ndim))]
    return tuple(library.run(recipe, values))
