"""Puts our operator in the place of a product and its epilogue."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.node import map_arg

from cutlass_numba.autodiff.text import SIZE, TENSOR, Wrapper, as_text
from cutlass_numba.torch.backend import nodes
from cutlass_numba.torch.backend.cut import Input
from cutlass_numba.torch.backend.epilogue import Epilogue
from cutlass_numba.torch.backend.nodes import aten, value

_INHERITED = "stack_trace", "nn_module_stack", "fwd_nn_module_stack", "source_fn_stack", "custom"


class _Rewriter:
    def __init__(self, epilogue: Epilogue) -> None:
        self.epilogue, self.region, self.product = epilogue, epilogue.region, epilogue.region.product
        self.twin = epilogue.twin.product if epilogue.twin else None
        self.graph = self.product.node.graph

    def add(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        node = self.graph.call_function(function, args, kwargs)
        node.meta |= {key: x for key, x in self.product.node.meta.items() if key in _INHERITED}
        with detect_fake_mode(value(self.product.node)), torch._dispatch.python.enable_python_dispatcher():
            node.meta["val"] = function(*map_arg(args, value), **map_arg(kwargs, value))
        return node

    def size(self, axis: int) -> Node | int:
        """That of an axis of the frame, counted from the end."""
        operand = self.product.b if axis == -1 else self.product.a
        size = self.product.frame[axis]
        return size if isinstance(size, int) else self.add(aten.sym_size.int, operand, value(operand).ndim + axis)

    def in_frame(self, given: Input) -> Node:
        x, placement = given
        if placement is None:
            return x
        while value(x).ndim < len(placement.order):
            x = self.add(aten.unsqueeze.default, x, 0)
        marks = enumerate(placement.is_broadcast, -len(placement.is_broadcast))
        shape = [1 if is_broadcast else self.size(axis) for axis, is_broadcast in marks]
        return self.add(aten.reshape.default, self.add(aten.permute.default, x, list(placement.order)), shape)

    def call(self) -> Node:
        own, twin = self.product, self.twin
        b, c = ((twin.b, own.b), own.c and (twin.c, own.c)) if twin else (own.b, own.c)
        tensors: list[Node] = []
        sizes: list[Node] = []

        def blanked(x: Any) -> Any:
            if type(x) is tuple:
                return Wrapper("Paired", (("b0", blanked(x[0])), ("b1", blanked(x[1]))))
            if not isinstance(x, Node):
                return x
            is_tensor = isinstance(value(x), torch.Tensor)
            (tensors if is_tensor else sizes).append(x)
            return TENSOR if is_tensor else SIZE

        values = own.a, b, c, own.alpha, own.beta, *map(self.in_frame, self.epilogue.inputs)
        text = as_text(self.epilogue.recipe, tuple(map(blanked, values)))
        return self.add(torch.ops.cutlass_numba.gemm.default, tensors, sizes, text)

    def make_room(self) -> Node:
        """Brings what the kernel reads before, and the members after, the earliest place that it can have.

        Gives the node that follows that place.
        """
        region, read = self.region, [x.node for x in self.epilogue.inputs]
        last = region.last_before(read)
        early = [x for x in region.ancestry(read) if last < x]
        of_twin = [self.twin.node, *region.followers(self.twin.node, last)] if self.twin else []
        late = [x for x in sorted([*region.members, *region.reductions, *of_twin]) if not last < x]
        place = self.graph.call_function(operator.pos)
        for node in (*early, place, *late):
            last.append(node)
            last = node
        return place

    def as_member(self, x: Node, member: Node) -> Node:
        for view in self.region.members.get(member, ()):
            x = self.add(view.target, x, *view.args[1:], **view.kwargs)
        return x

    def as_reduction(self, x: Node, reduction: Node) -> Node:
        (name, axes), wanted = self.region.reductions[reduction], value(reduction)
        for axis in axes if name == "mean" else ():
            x = self.add(aten.div.Tensor, x, self.size(axis))
        x = self.add(aten.reshape.default, x, [n if isinstance(n, int) else -1 for n in wanted.shape])
        return x if value(x).dtype == wanted.dtype else self.add(nodes.CAST, x, wanted.dtype)

    def run(self) -> None:
        of_twin = nodes.reached([self.twin.node] if self.twin else [], lambda x: filter(nodes.is_movable, x.users))
        place = self.make_room()
        with self.graph.inserting_before(place):
            call = self.call()
        self.graph.erase_node(place)
        replaced = [*self.epilogue.outputs, *self.epilogue.reductions]
        for position, node in enumerate(replaced):
            with self.graph.inserting_before(node):
                x = self.add(operator.getitem, call, position)
                node.replace_all_uses_with(
                    (self.as_reduction if node in self.region.reductions else self.as_member)(x, node)
                )
        self.erase_unused(replaced, of_twin)

    def erase_unused(self, replaced: list[Node], of_twin: list[Node]) -> None:
        def is_ours(node: Node) -> bool:
            return node is self.product.node or node in replaced or nodes.is_movable(node)

        starts = [*self.region.members, *replaced, *of_twin]
        for node in reversed(nodes.reached(starts, lambda x: filter(is_ours, x.all_input_nodes))):
            if not node.users:
                self.graph.erase_node(node)


def rewrite(epilogue: Epilogue) -> None:
    _Rewriter(epilogue).run()
