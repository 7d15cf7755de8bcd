"""The views, element-wise work and reductions that follow a product, and that one kernel could do with it."""

import heapq
from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch.fx import Node

from cutlass_numba.torch.backend import nodes, steps
from cutlass_numba.torch.backend.frame import Placement, frame_axes, has_same_layout, memory_order
from cutlass_numba.torch.backend.nodes import aten, value
from cutlass_numba.torch.backend.product import Product

_REDUCTIONS = {aten.sum.default: "sum", aten.sum.dim_IntList: "sum", aten.mean.default: "mean", aten.mean.dim: "mean"}
_REDUCTIONS |= {aten.amax.default: "max", aten.amin.default: "min", aten.max.default: "max", aten.min.default: "min"}
_REDUCTIONS |= {aten.argmax.default: "argmax", aten.argmin.default: "argmin"}


class Reduction(NamedTuple):
    name: str
    axes: tuple[int, ...]  # of the frame, counted from the end


def unexpanded(node: Node) -> Node:
    """An argument of an element-wise operation, which would broadcast it anyway."""
    while node.target is aten.expand.default:
        node = node.args[0]
    return node


def _feeds_back(reduction: Node) -> bool:
    """Whether its result is spread over elements again, as in a norm. Inductor does both with one read."""

    def small_readers(node: Node) -> list[Node]:
        is_small = nodes.elements(node) <= nodes.elements(reduction)
        return [x for x in nodes.readers(node) if is_small and nodes.is_pointwise(x)]

    return any(nodes.elements(x) > nodes.elements(reduction) for x in nodes.reached([reduction], small_readers))


def stream_of(node: Node) -> int | None:
    return node.meta.get("custom", {}).get("stream")


class Region:
    """The kernel must run after all that it reads, and before the first node outside it that needs a result.

    A node joins only if there is still such a place in the graph as it stands. So no cycle can form, and nothing with
    an effect changes its place. `span` has the barriers on either side of the product.
    """

    def __init__(self, product: Product, span: tuple[Node | None, Node | None]) -> None:
        self.product = product
        self._start, self._end = span
        #: For each member, the views that lead to its shape from the product's.
        self.members: dict[Node, tuple[Node, ...]] = {product.node: ()}
        self.reductions: dict[Node, Reduction] = {}
        self.first_outsider: Node | None = None
        pending, seen = sorted(product.node.users), set(product.node.users)
        while pending:
            node = heapq.heappop(pending)
            if not (self.is_within_span(node) and self._join(node)):
                self.first_outsider = self.first_outsider or node
            elif node in self.members:
                for user in node.users.keys() - seen:
                    seen.add(user)
                    heapq.heappush(pending, user)

    def is_within_span(self, node: Node) -> bool:
        return (self._start is None or self._start < node) and (self._end is None or node < self._end)

    def sources(self, node: Node) -> list[Node]:
        """The members that are not views, and that it reads."""
        return [nodes.base_of(x) for x in node.all_input_nodes if x in self.members]

    def ancestry(self, arguments: list[Node]) -> list[Node]:
        """They, and what they are made from by nodes after the product that could as well run before it."""
        return nodes.reached(arguments, lambda x: x.all_input_nodes if self.can_be_hoisted(x) else ())

    def can_be_hoisted(self, node: Node) -> bool:
        return self.product.node < node and nodes.is_movable(node)

    def last_before(self, arguments: list[Node]) -> Node:
        """The last node that must come before a kernel which reads these."""
        return max([self.product.node, *[x for x in self.ancestry(arguments) if not self.can_be_hoisted(x)]])

    def followers(self, node: Node, last: Node) -> list[Node]:
        """The nodes outside the region that are made from `node`, as far as `last`."""

        def users(x: Node) -> list[Node]:
            return [y for y in x.users if not (last < y or y in self.members or y in self.reductions)]

        return nodes.reached(users(node), users)

    def placement(self, argument: Node, beside: Node) -> Placement | None:
        if not nodes.is_plain_tensor(argument) or value(argument).device != self.product.device:
            return None
        return Placement.of(self.product.frame, value(argument), value(beside))

    def can_read(self, argument: Node, beside: Node) -> bool:
        argument = unexpanded(argument)
        is_number = nodes.constant(argument) is not None or isinstance(value(argument), torch.SymInt)
        return is_number or self.placement(argument, beside) is not None

    def _is_ready(self, arguments: list[Node]) -> bool:
        needed = self.ancestry(arguments)
        if any(x in self.members or x in self.reductions for x in needed):
            return False
        return self.first_outsider is None or all(x < self.first_outsider or self.can_be_hoisted(x) for x in needed)

    def _join(self, node: Node) -> bool:
        if not nodes.is_plain_tensor(node) or stream_of(node) != stream_of(self.product.node):
            return False
        inside = [x for x in node.all_input_nodes if x in self.members]
        outside = [x for x in node.all_input_nodes if x not in self.members]
        if node.target in _REDUCTIONS:
            return self._join_reduction(node)
        if nodes.is_whole_view(node) and node.args[0] in self.members:
            self.members[node] = (*self.members[node.args[0]], node)
            return True
        if not (steps.can_fuse(node) and all(has_same_layout(value(node), value(x)) for x in inside)):
            return False
        if not (all(self.can_read(x, node) for x in outside) and self._is_ready(outside)):
            return False
        self.members[node] = self.members[inside[0]]
        return True

    def _join_reduction(self, node: Node) -> bool:
        name, x, result = _REDUCTIONS[node.target], value(node.args[0]), value(node)
        given = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
        axes = {axis % max(1, x.ndim) for axis in ([given] if isinstance(given, int) else given or range(x.ndim))}
        marks = frame_axes(self.product.frame, x, axes)
        if marks is None or not any(marks) or not x.is_floating_point() or _feeds_back(node):
            return False
        # A maximum's gradient looks for the element that equals it, and inductor may compute that again, to other bits.
        ancestors = nodes.reached(self.sources(node), self.sources)
        if name in ("max", "min") and any(x.target is not nodes.CAST for x in ancestors[1:]):
            return False
        # The kernel counts its results, and an argmax's positions, in the order of memory.
        long_axes = [axis for axis in memory_order(x) if not nodes.are_equal(x.shape[axis], 1)]
        counted = [[axis for axis in long_axes if axis not in axes]]
        if name.startswith("arg"):
            counted.append([axis for axis in long_axes if axis in axes])
        elif not result.is_floating_point():
            return False
        if any(order != sorted(order) for order in counted) or not is_row_major(result):
            return False
        if sum(not isinstance(n, int) for n in result.shape) > 1:  # a reshape can infer only one size
            return False
        self.reductions[node] = Reduction(name, tuple([axis for axis in range(-len(marks), 0) if marks[axis]]))
        return True


def is_row_major(x: torch.Tensor, order: Sequence[int] = ()) -> bool:
    """With its axes in that `order`, if one is given."""
    axes = [axis for axis in order or range(x.ndim) if not nodes.are_equal(x.shape[axis], 1)]
    sizes = [x.shape[axis] for axis in axes]
    return all(nodes.are_equal(x.stride(axis), prod(sizes[i + 1 :])) for i, axis in enumerate(axes))
