"""Inductor has taken the activations apart. Put together again, they need far fewer instructions."""

import math
from collections.abc import Callable

from cutlass_numba import dtypes
from cutlass_numba.fusion import graph
from cutlass_numba.fusion.formula import Argument, parameter
from cutlass_numba.fusion.graph import Node, apply
from cutlass_numba.numeric.activation import GELU_CUBIC, GELU_SCALE, NORMAL_PEAK, ROOT_HALF


def _cube(x: Node) -> Node:
    return graph.combined("literal power", x.dtype, [x], detail=3)


def _gelu_tanh(x: Node, cube: Node) -> Node:
    return x * 0.5 * (apply("tanh", (x + cube * GELU_CUBIC) * GELU_SCALE) + 1)


def _gelu_slope(x: Node) -> Node:
    return apply("one plus erf", x * ROOT_HALF) * 0.5 + x * (apply("exp", x * x * -0.5) * NORMAL_PEAK)


# Each operation, and how a graph spells it. A spelling may use the operations of others, which are found first.
_SPELLINGS: list[tuple[str, Callable[[Node], Node]]] = [
    ("one plus erf", lambda x: apply("erf", x) + 1),
    ("gelu", lambda x: x * 0.5 * apply("one plus erf", x * ROOT_HALF)),
    ("gelu slope", _gelu_slope),
    ("gelu_tanh", lambda x: _gelu_tanh(x, x * x * x)),
    ("gelu_tanh", lambda x: _gelu_tanh(x, _cube(x))),  # as GPT-2 writes it
    ("silu", lambda x: x / (apply("exp", -x) + 1)),
    ("silu", lambda x: x * apply("sigmoid", x)),
    ("sigmoid", lambda x: apply("reciprocal", apply("exp", -x) + 1)),
]
_UNKNOWN = parameter("x", Argument(dtypes.float32))
_PATTERNS = [(name, spelling(_UNKNOWN)) for name, spelling in _SPELLINGS]


def _unknowns(pattern: Node, x: Node) -> set[Node] | None:
    """What `x` has in the places of the pattern's unknown. None if they differ elsewhere."""
    if pattern is _UNKNOWN:
        return {x}
    if pattern.name != x.name or not dtypes.is_float(x.dtype):
        return None
    if x.name == "number":
        return set() if math.isclose(x.detail, pattern.detail, rel_tol=1e-15) else None
    orders = [x.arguments, x.arguments[::-1]] if x.name in ("add", "multiply") else [x.arguments]
    for arguments in orders if pattern.detail == x.detail else ():
        found = list(map(_unknowns, pattern.arguments, arguments))
        if None not in found and len(unknowns := set().union(*filter(None, found))) <= 1:
            return unknowns
    return None


def recomposed(x: Node) -> Node:
    for name, pattern in _PATTERNS:
        if (found := _unknowns(pattern, x)) and (whole := apply(name, *found)).dtype == x.dtype:
            return whole
    return x
