"""One element-wise aten node as a step of a formula, by the tracer's table of PyTorch's functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from cutlass_numba import dtypes
from cutlass_numba.dtypes import DType
from cutlass_numba.errors import Error
from cutlass_numba.fusion import graph, torch_library
from cutlass_numba.fusion.formula import Argument, parameter
from cutlass_numba.fusion.graph import Node
from cutlass_numba.numeric import widened
from cutlass_numba.torch.backend.activations import recomposed
from cutlass_numba.torch.backend.nodes import is_plain_tensor, is_pointwise, name_of, value
from cutlass_numba.torch.tensors import Tensors

_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_STAIRCASES = {"floor", "ceil", "round", "trunc", "sign", "remainder", "fmod", "floor_divide", "heaviside"}


def _power(x: Any, exponent: Any) -> Node:
    """A graph's numbers never change, so a small power is a few multiplications."""
    if type(exponent) in (int, float) and exponent in range(9) and dtypes.is_float(x.dtype):
        return graph.combined("literal power", widened(x.dtype), [x], detail=int(exponent))
    return torch_library.FUNCTIONS["pow"].record(x, exponent)


# What only graphs have. Each result is cast to its node's type afterwards.
_RULES: dict[str, Callable[..., Any]] = {name: rule.record for name, rule in torch_library.FUNCTIONS.items()} | {
    "convert_element_type": lambda x, dtype: x,
    "clone": lambda x, memory_format=None: x,
    "fma": lambda x, y, z: x * y + z,
    "pow": _power,
}


def type_of(node: fx.Node) -> DType:
    return dtypes.int64 if isinstance(value(node), torch.SymInt) else Tensors().dtype(value(node))


def is_discontinuous(node: fx.Node) -> bool:
    """Whether the last bit of an argument can change its result by much more."""
    is_smooth_type = value(node).is_floating_point() and value(node).itemsize > 1
    return not is_smooth_type or name_of(node) in _STAIRCASES or node.kwargs.get("rounding_mode") is not None


def step(node: fx.Node, argument: Callable[[fx.Node], Node]) -> Node:
    """What it computes, before any rounding to its type."""
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), argument)
    if name_of(node) in _COMPARISONS:  # PyTorch first rounds both sides to one type, even a number or an integer
        common = torch.result_type(*fx.node.map_arg(node.args, value))
        args = [graph.typed(x, dtypes.as_dtype(common)) for x in args]
    return recomposed(graph.node_of(_RULES[name_of(node)](*args, **kwargs)))


def can_fuse(node: fx.Node) -> bool:
    if not (is_pointwise(node) and is_plain_tensor(node) and name_of(node) in _RULES):
        return False
    if node.target.namespace not in ("aten", "prims") or (node.target.namespace == "prims") != _is_primitive(node):
        return False
    try:
        types = {x: type_of(x) for x in (node, *node.all_input_nodes)}
        step(node, lambda x: parameter(x, Argument(types[x])))
    except (Error, TypeError, KeyError, AttributeError):  # a type, an option or a kind of argument that has no rule
        return False
    return not any(map(dtypes.is_complex, types.values()))


def _is_primitive(node: fx.Node) -> bool:
    return name_of(node) in ("convert_element_type", "fma")
