"""The pass that inductor runs on each forward, backward and inference graph."""

import bisect
import contextlib
from dataclasses import dataclass
from typing import Any

from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from cutlass_numba.runtime import default_backend_name
from cutlass_numba.runtime.caching import sources
from cutlass_numba.torch.backend import policy, reports
from cutlass_numba.torch.backend.cut import Cut
from cutlass_numba.torch.backend.epilogue import Epilogue
from cutlass_numba.torch.backend.nodes import is_barrier
from cutlass_numba.torch.backend.product import Left, Product, description, is_product, module_of
from cutlass_numba.torch.backend.region import Region
from cutlass_numba.torch.backend.rewrite import rewrite
from cutlass_numba.torch.backend.twin import twin_of


class _Pass:
    def __init__(self, graph: Graph, fuses_all: bool) -> None:
        self.fuses_all = fuses_all
        self.found = list(filter(is_product, graph.nodes))
        self.barriers = list(filter(is_barrier, graph.nodes))
        self.is_backward = any(x.name.startswith("tangents") for x in graph.find_nodes(op="placeholder"))
        products = []
        for node in self.found:
            with contextlib.suppress(Left):
                products.append(Product.of(node))
        self.is_too_large = not fuses_all and policy.is_too_large_to_emulate(products, self.is_backward)

    def run(self) -> list[reports.Decision]:
        """From the last product back, so that work on two products goes to the later one."""
        graph = "backward" if self.is_backward else "forward"
        decisions = {x: reports.Decision(graph, module_of(x), description(x), (), "") for x in self.found}
        for node in reversed(self.found):
            if decisions[node].fused:  # as a twin
                continue
            try:
                epilogue = self.epilogue(Product.of(node))
            except Left as reason:
                decisions[node] = decisions[node]._replace(reason=str(reason))
                continue
            rewrite(epilogue)
            for x in (node, epilogue.twin.product.node) if epilogue.twin else (node,):
                decisions[x] = decisions[x]._replace(fused=tuple(epilogue.operations or ["cast"]))
        return list(decisions.values())

    def epilogue(self, product: Product) -> Epilogue:
        policy.check_device(product)
        if self.is_too_large:
            raise Left("the graph is too large for the emulator")
        position, bounds = bisect.bisect(self.barriers, product.node), [None, *self.barriers, None]
        cut = Cut(Region(product, (bounds[position], bounds[position + 1])))
        if not self.fuses_all:
            policy.check_gain(cut)
        return Epilogue(cut, twin_of(cut) if self.fuses_all or policy.suits_a_pair(product) else None)


@dataclass(frozen=True)
class Fuser(CustomGraphPass):
    """`earlier` is what the user had in this place of inductor's: None, a pass, or a list of them."""

    fuses_all: bool = False
    earlier: Any = None

    @property
    def earlier_passes(self) -> list[Any]:
        return list(self.earlier) if isinstance(self.earlier, list | tuple) else [self.earlier] * bool(self.earlier)

    def __call__(self, graph: Graph) -> None:
        for earlier in self.earlier_passes:
            earlier(graph)
        reports.record(_Pass(graph, self.fuses_all).run())

    def uuid(self) -> tuple | None:
        """Inductor adds it to the keys of its caches. With None it uses none, as a report needs."""
        parts = [sources.digest(), *[isinstance(x, CustomGraphPass) and x.uuid() for x in self.earlier_passes]]
        if reports.is_wanted() or not all(parts):
            return None
        return *parts, self.fuses_all, default_backend_name()
