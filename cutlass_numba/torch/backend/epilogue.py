"""The work that a cut keeps, as a recipe for our operator."""

from dataclasses import replace

from torch import fx
from torch._inductor import config

from cutlass_numba.autodiff import Recipe
from cutlass_numba.device.problem import Settings
from cutlass_numba.dtypes import is_float
from cutlass_numba.fusion import Element, formula, graph
from cutlass_numba.fusion.formula import Formula, parameter
from cutlass_numba.fusion.graph import Node
from cutlass_numba.numeric import widened
from cutlass_numba.torch.backend import nodes, steps
from cutlass_numba.torch.backend.cut import Argument, Cut, Input
from cutlass_numba.torch.backend.region import unexpanded
from cutlass_numba.torch.backend.steps import type_of
from cutlass_numba.torch.backend.twin import Twin


class Epilogue:
    """The recipe's results are for `outputs` and then `reductions`, and its arguments are the `inputs`.

    With a `twin`, B is a pair of which that has the first, and it comes last among the `outputs` if it is stored.

    As in inductor's kernels, values of the product's 16-bit type stay in float32 between operations. But those that
    lead to a comparison or the like are rounded as eager PyTorch rounds them, so that it falls the same way.
    """

    def __init__(self, cut: Cut, twin: Twin | None = None) -> None:
        self.cut, self.region, self.twin = cut, cut.region, twin
        self.outputs, self.reductions = sorted(cut.outputs), sorted(cut.region.reductions)
        self._dtype = type_of(self.region.product.node)
        self._parameters: dict[Input, Node] = {}
        self._elements: dict[str, Node] = {}
        self._made: dict[tuple[Argument, bool], Node] = {}
        #: The names of the operations that it does.
        self.operations: dict[str, None] = {}
        jumps = [x for x in cut.kept if steps.is_discontinuous(x) or config.emulate_precision_casts]
        self._exact = set(nodes.reached(jumps, self.region.sources))

        self._values: dict[fx.Node, Node] = {}
        for member in cut.kept:
            if member in self.region.members:
                self._values[member] = self._member(member)
        if twin and twin.is_stored:
            self.outputs.append(twin.product.node)
            self._values[twin.product.node] = self._element("first", is_exact=False)
        outputs = [(self._values[x], type_of(x)) for x in self.outputs]
        stated, self.inputs = Formula.of(outputs, list(map(self._reduction, self.reductions)))
        self.recipe = self._recipe(stated)

    def _recipe(self, stated: Formula) -> Recipe:
        results = [*self.outputs, *[x.args[0] for x in self.reductions]]
        is_narrow = all(is_float(type_of(x)) and type_of(x).itemsize <= 2 for x in results)
        program = replace(stated.program, coarse=is_narrow and not self._exact)
        stated = replace(stated, program=program, element_type=widened(self._dtype))
        means = [x for x in self.reductions if self.region.reductions[x].name == "mean"]  # still to be divided
        stated = stated.rounding_to([widened(type_of(x)) if x in means else type_of(x) for x in self.reductions])
        settings = Settings(self._dtype, math=self.region.product.math)
        return Recipe(settings, stated, x_dtype=widened(self._dtype), product_dtype=self._dtype)

    def _reduction(self, node: fx.Node) -> tuple[str, Node, tuple[int, ...]]:
        name, axes = self.region.reductions[node]
        self.operations[name] = None
        (source,) = self.region.sources(node)
        dtype = widened(type_of(source if name.startswith("arg") else node))
        return "sum" if name == "mean" else name, graph.cast("convert", self._values[source], dtype), axes

    def _member(self, member: fx.Node) -> Node:
        if member is self.region.product.node:
            return self._element("second" if self.twin else "all", member in self._exact)
        return self._computed(member, member, member in self._exact)

    def _element(self, part: str, is_exact: bool) -> Node:
        if part not in self._elements:
            self._elements[part] = Node("source", (), widened(self._dtype), detail=Element(part))
        return self._rounded(self._elements[part], self.region.product.node, is_exact)

    def _rounded(self, x: Node, node: fx.Node, is_exact: bool) -> Node:
        dtype = type_of(node)
        return graph.cast("astype", x, widened(dtype) if dtype == self._dtype and not is_exact else dtype)

    def _computed(self, node: fx.Node, beside: fx.Node, is_exact: bool) -> Node:
        is_exact = is_exact or steps.is_discontinuous(node)

        def operand(x: fx.Node) -> Node:
            if x in self.region.members:
                return self._values[nodes.base_of(x)]
            return self._argument(Argument(unexpanded(x), beside), is_exact)

        x = steps.step(node, operand)
        if node.target is not nodes.CAST:
            self.operations[nodes.name_of(node)] = None
        return self._rounded(x, node, is_exact)

    def _argument(self, argument: Argument, is_exact: bool) -> Node:
        node = argument.node
        if (fill := nodes.constant(node)) is not None:
            return graph.typed(fill, type_of(node))
        if not self.cut.is_redone(argument):
            given = self.cut.input_for(argument)
            if self.twin and given in self.twin.inputs:
                return self._element("first", is_exact)
            return self._parameters.setdefault(given, parameter(given, formula.Argument(type_of(node))))
        if (argument, is_exact) not in self._made:
            self._made[argument, is_exact] = self._computed(*argument, is_exact)
        return self._made[argument, is_exact]
