"""Runs a recipe on real arrays, by the path of `cn.gemm` and with its fast path."""

from dataclasses import replace
from functools import partial
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.autodiff.recipe import FIRST_ARGUMENT, Recipe, Values
from cutlass_numba.device.api import planner_for
from cutlass_numba.device.grouped import GroupedPlanner
from cutlass_numba.device.planner import Planner
from cutlass_numba.device.problem import NOTHING_FUSED, Arguments, Fusions
from cutlass_numba.runtime import Basis, Memo, Packed, as_array, current_options, default_backend_name, unpack
from cutlass_numba.runtime.repeat import Repeat


class _Multiplier(Planner):
    defers_to_frameworks = False


class _GroupedMultiplier(GroupedPlanner):
    defers_to_frameworks = False


class _NoProduct(Arguments):
    multiplies = False


class _Mapper(_Multiplier):
    """Its launch is that of a GEMM with nothing to multiply."""

    def arguments(
        self, a: Any, b: Any, c: Any, alpha: Any, beta: Any, out: Any, fusions: Fusions, offsets: Any = None
    ) -> Arguments:
        like = as_array(a, "a")
        depth = min(1, like.size)
        shapes = (*like.shape[:-1], depth), (depth, *like.shape[-1:])
        unread = replace(like, dtype=dtypes.int8, storage=None, groups=None)
        a, b = (replace(unread, shape=shape, strides=(0,) * len(shape)) for shape in shapes)
        readable = fusions._replace(epilogue_args=list(map(_readable, fusions.epilogue_args)))
        return _NoProduct(a, b, c, alpha, beta, out, self.settings, readable)


def _readable(x: Any) -> Any:
    """An epilogue cannot read an operand that is interleaved, or packed across its rows."""
    return unpack(x) if type(x) is Packed and as_array(x).groups else x


class _Shortcut:
    """A fast path, and where its arrays are among a recipe's values."""

    def __init__(self, values: Values, repeat: Repeat, arrays: list[Any], numbers: tuple) -> None:
        places = [[i for i, value in enumerate(values) if value is x] for x in arrays]
        self.repeat, self.numbers, self.is_whole = repeat, numbers, all(places)
        self.places = [found[0] for found in places if found]
        self.twins = {(found[0], other) for found in places for other in found[1:]}  # they may be two the next time

    def run(self, values: Values) -> Any:
        for first, second in self.twins:
            if values[first] is not values[second]:
                return None
        return self.repeat.run([*map(values.__getitem__, self.places)], self.numbers)


class Shortcuts(Memo[tuple, _Shortcut]):
    """The fast paths that last served one recipe with one set of numbers, by the options and the back end in force."""

    def __init__(self) -> None:
        super().__init__(4, Basis.KERNELS, Basis.TUNING)

    def learn(self, in_force: tuple, values: Values, repeat: Repeat, arrays: list[Any], numbers: tuple) -> None:
        if (shortcut := _Shortcut(values, repeat, arrays, numbers)).is_whole:
            self.pop(in_force, None)
            self.keep(in_force, shortcut)


def launch(
    recipe: Recipe, values: Values, shortcuts: Shortcuts | None = None, *, out: tuple | None = None, stream: Any = None
) -> tuple:
    """Its results. A packed one is given as its bytes."""
    backend, tell = recipe.settings.backend or default_backend_name(), None
    if shortcuts is not None:
        in_force = current_options(), backend
        shortcut = shortcuts.get(in_force)
        if shortcut and (made := shortcut.run(values)) is not None:
            return made if type(made) is tuple else (made,)
        tell = partial(shortcuts.learn, in_force, values)
    a, b, c, alpha, beta = values[:FIRST_ARGUMENT]
    fusions, settings = NOTHING_FUSED, recipe.settings
    if recipe.epilogue or recipe.prologue_a or recipe.prologue_b:
        of_epilogue, of_a, of_b = [list(values[span]) for span in recipe.spans]
        fusions = Fusions(recipe.epilogue, of_epilogue, recipe.prologue_a, of_a, recipe.prologue_b, of_b)
    kind: type[Planner] = _Multiplier if recipe.multiplies else _Mapper
    offsets = None
    if recipe.is_grouped:
        kind, offsets = _GroupedMultiplier, values[-1]
    planner = planner_for(kind, (*settings[:-1], backend))
    made = planner.run(a, a if b is None else b, c, alpha, beta, out, fusions, stream, offsets, tell=tell)
    return tuple([x.data if type(x) is Packed else x for x in (made if type(made) is tuple else (made,))])
