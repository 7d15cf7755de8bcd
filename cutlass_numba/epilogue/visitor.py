"""What happens to each element of the result, apart from how the tile reaches memory."""

from dataclasses import dataclass, replace
from typing import Any

from cutlass_numba.compiler import Component, device_function, unroll
from cutlass_numba.epilogue.linear_combination import Convert
from cutlass_numba.transform.tensor import GlobalTensor, Patch


@dataclass(frozen=True)
class Product(Component):
    """A fused function's input that is the linear combination itself: column `part` of each group of columns."""

    part: int = 0


@dataclass(frozen=True)
class Visitor(Component):
    """Takes accumulators to outputs: `outputs = program(*inputs)`, where a `Product` is `operation(accumulator, c)`.

    An input is a `Product`, a `GlobalTensor` or a number. `extent` is the outputs' (rows, columns). Each of their
    columns comes from `parts` adjacent columns of the product, and `c` has a tensor for each of those, or none.

    The program's results beyond the outputs go to `reductions`, one each.

    Loading (`fetch`) is apart from computing (`apply`), so that an epilogue can start its loads early.
    """

    extent: tuple
    outputs: tuple
    operation: Convert
    c: tuple[GlobalTensor, ...] = ()
    program: Any = None
    inputs: tuple = (Product(),)
    parts: int = 1
    reductions: tuple = ()

    @property
    def tensors(self) -> tuple[GlobalTensor, ...]:
        """Everything that is read for each element."""
        return (*self.c, *[x for x in self.inputs if isinstance(x, GlobalTensor)])

    @device_function
    def loaded(self) -> "Visitor":
        """Reads scalars that are in device memory. Call it once, before the first tile."""
        return replace(self, operation=self.operation.loaded())

    @device_function
    def above(self, end_row: Any) -> "Visitor":
        """With only the rows before `end_row`, unless that is None."""
        return self if end_row is None else replace(self, extent=(end_row, self.extent[1]))

    @device_function
    def patch(self, batch: tuple, row: Any, column: Any, row_steps: tuple, column_steps: tuple, width: int) -> Patch:
        return Patch(batch, row, column, self.extent[0] - row, self.extent[1] - column, row_steps, column_steps, width)

    @device_function
    def fetch(self, patch: Patch) -> tuple:
        """Starts every load that the patch needs. `c` is not read where beta is 0."""
        operation: Any = self.operation
        c = [tensor.fetch(patch, operation.beta != 0) for tensor in self.c]
        return c, [x.fetch(patch) if isinstance(x, GlobalTensor) else None for x in self.inputs]

    @device_function
    def arranged(self, fetched: tuple) -> tuple:
        """An epilogue whose tensors may be `ReadByQuads` calls this between `fetch` and `apply`."""
        c = [tensor.arranged(loads) for tensor, loads in zip(self.c, fetched[0], strict=True)]
        pairs = zip(self.inputs, fetched[1], strict=True)
        return c, [x.arranged(loads) if isinstance(x, GlobalTensor) else None for x, loads in pairs]

    @device_function
    def inputs_at(self, fetched: tuple, patch: Patch, i: int, j: int, accumulators: Any) -> Any:
        """For each input, the numbers of run (i, j), given its `width * parts` accumulators."""
        columns = []
        for x, loads in zip(self.inputs, fetched[1], strict=True):
            if isinstance(x, Product):
                c = self.c[x.part].values(fetched[0][x.part], patch, i, j) if self.c else [None] * patch.width
                columns.append(
                    [self.operation(accumulators[e * self.parts + x.part], c[e]) for e in unroll(patch.width)]
                )
            else:
                columns.append(x.values(loads, patch, i, j) if isinstance(x, GlobalTensor) else [x] * patch.width)
        return columns

    @device_function
    def apply(self, fetched: tuple, patch: Patch, i: int, j: int, accumulators: Any) -> Any:
        """The same for each output."""
        columns = self.inputs_at(fetched, patch, i, j, accumulators)
        if self.program is None:
            return columns
        results = [self.program(*[column[e] for column in columns]) for e in unroll(patch.width)]
        return [[result[o] for result in results] for o in unroll(len(results[0]))]

    @device_function
    def visit(self, fetched: tuple, patch: Patch, i: int, j: int, accumulators: Any) -> Any:
        """Computes run (i, j) and writes it straight to global memory. Gives its numbers for each reduction."""
        return self.store(patch, i, j, self.apply(fetched, patch, i, j, accumulators))

    @device_function
    def visit_all(self, fetched: tuple, patch: Patch, runs: Any) -> Any:
        """`visit` for the whole patch. `runs` has (i, j, accumulators), row by row."""
        return [(i, j, self.visit(fetched, patch, i, j, accumulators)) for i, j, accumulators in runs]

    @device_function
    def store(self, patch: Patch, i: int, j: int, results: Any) -> Any:
        for output, values in zip(self.outputs, results, strict=False):
            output.store(patch, i, j, values)
        return results[len(self.outputs) :]
