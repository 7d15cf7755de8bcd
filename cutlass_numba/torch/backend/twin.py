"""An earlier product of the same A that an epilogue reads, as a gated MLP's does. One kernel can make both."""

from typing import Any, NamedTuple

from torch.fx import Node

from cutlass_numba.torch.backend import nodes
from cutlass_numba.torch.backend.cut import Cut, Input
from cutlass_numba.torch.backend.frame import has_same_layout
from cutlass_numba.torch.backend.nodes import value
from cutlass_numba.torch.backend.product import Product
from cutlass_numba.torch.backend.region import Region, is_row_major, stream_of


class Twin(NamedTuple):
    """`inputs` are those of the cut that it stands for. Unless it `is_stored`, nothing else needs it."""

    product: Product
    inputs: set[Input]
    is_stored: bool


def twin_of(cut: Cut) -> Twin | None:
    own = cut.region.product
    for node in sorted({nodes.base_of(x.node) for x in cut.inputs}, reverse=True):
        if node.target is own.node.target and node < own.node and _multiplies_alike(node, cut.region):
            inputs = {x for x in cut.inputs if nodes.base_of(x.node) is node and _is_in_step(x)}
            if inputs and _can_wait(node, cut, cut.inputs - inputs):
                return Twin(Product.of(node), inputs, _is_needed(node, cut))
    return None


def _is_same(first: Any, second: Any, region: Region) -> bool:
    """Each layer makes its own view or cast of an input that they share."""
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(_is_same(x, y, region) for x, y in zip(first, second, strict=True))
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return repr(first) == repr(second)  # which tells 1 from 1.0, and 0.0 from -0.0
    is_alike = nodes.is_movable(first) and (first.target, first.kwargs) == (second.target, second.kwargs)
    return is_alike and all(map(region.is_within_span, (first, second))) and _is_same(first.args, second.args, region)


def _multiplies_alike(node: Node, region: Region) -> bool:
    own = region.product
    if node.kwargs != own.node.kwargs or stream_of(node) != stream_of(own.node):
        return False
    pairs = list(zip(node.args, own.node.args, strict=True))
    is_alike = all(nodes.is_plain_tensor(x) and has_same_layout(value(x), value(y)) for x, y in pairs)
    return is_alike and value(node).dtype == own.dtype and _is_same(node.args[-2], own.a, region)


def _is_in_step(given: Input) -> bool:
    """Whether the epilogue reads each of a product's elements at that element's own place."""
    node, placement = given
    if placement is None or any(placement.is_broadcast) or value(node).ndim != len(placement.order):
        return False
    is_in_order = is_row_major(value(node), placement.order)
    while nodes.is_whole_view(node):
        node = node.args[0]
    return is_in_order and not nodes.is_view(node) and is_row_major(value(node))


def _can_wait(node: Node, cut: Cut, others: set[Input]) -> bool:
    """Whether the kernel reads nothing else that is made from it, and all that does use it can follow the kernel."""
    region = cut.region
    read = [*region.product.node.args, *[x.node for x in others]]
    if not region.is_within_span(node) or node in nodes.reached(read, lambda x: x.all_input_nodes if node < x else ()):
        return False
    return all(map(nodes.is_movable, region.followers(node, region.last_before([x.node for x in others]))))


def _is_needed(node: Node, cut: Cut) -> bool:
    replaced = {*cut.outputs, *cut.region.reductions}

    def users(x: Node) -> list[Node]:
        return [user for user in x.users if user not in replaced] if x is node or nodes.is_movable(x) else []

    return not all(x is node or nodes.is_movable(x) for x in nodes.reached([node], users))
