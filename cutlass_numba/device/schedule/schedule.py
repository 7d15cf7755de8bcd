"""The launches that solve a problem, and the workspace that they share."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from cutlass_numba.device.choice import Hierarchy
from cutlass_numba.device.problem import MAX_EXTENT, SECTOR_BYTES, WORKSPACE_SLOT, Arguments, Problem, Shape, View
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.errors import ShapeError
from cutlass_numba.quantized.calls import warn_of_repacks
from cutlass_numba.runtime import Backend, Geometry, Kernel, Launch, Template, contiguous_strides
from cutlass_numba.runtime.backends.staging import ALLOCATION_ALIGNMENT
from cutlass_numba.threadblock.storage import round_up

MULTIPLY = "multiply"


class Phase(NamedTuple):
    """One launch. `purpose` says in words what it does and why."""

    purpose: str
    template: Template
    launch: Launch


class Schedule(NamedTuple):
    """It holds no address, so it serves every call with the same `Arguments.key`. Only lists have many problems."""

    backend: Backend
    hierarchy: Hierarchy
    problems: Sequence[Problem]
    phases: tuple[Phase, ...]
    workspace_bytes: int

    @property
    def multiply(self) -> Phase | None:
        """There is none if there is nothing to multiply."""
        return next((phase for phase in self.phases if phase.purpose == MULTIPLY), None)

    def run(self, calls: Sequence[Arguments], stream: Any) -> list[Any]:
        """Takes the arguments of each problem, and gives the result of each."""
        multiply_adds = sum([prod(() if x.ends or x.k_ends else x.batch) * x.m * x.n * x.k for x in self.problems])
        self.backend.check_work(multiply_adds, self.hierarchy.family.scalar_multiply_adds(self.hierarchy.config))
        if calls[0].scalings:
            warn_of_repacks(calls[0].operands, [phase.purpose for phase in self.phases])
        with self.backend.call([array for arguments in calls for array in arguments.arrays], stream) as call:
            values = [call.workspace(self.workspace_bytes) if self.workspace_bytes else 0]
            made = [arguments.fill(call, values) for arguments in calls]
            for phase in self.phases:
                phase.launch.run(values, call.site)
        return [arguments.returned(call, own) for arguments, own in zip(calls, made, strict=True)]


class Draft:
    """A schedule that is being written."""

    def __init__(self, backend: Backend, hierarchy: Hierarchy, problems: Sequence[Problem]) -> None:
        self.backend, self.hierarchy, self.problems = backend, hierarchy, problems
        self.target = hierarchy.machine.target
        self.phases: list[Phase] = []
        self.workspace_bytes = 0

    def reserve(self, dtype: DType, strides: Shape, size_bytes: int) -> View:
        """A new array in the workspace."""
        view = View(WORKSPACE_SLOT, dtype, strides, offset_bytes=self.workspace_bytes)
        self.workspace_bytes += round_up(size_bytes, ALLOCATION_ALIGNMENT)
        return view

    def dense(self, dtype: DType, shape: Shape, line_bytes: int = SECTOR_BYTES) -> View:
        """One whose lines start at multiples of `line_bytes`."""
        bits = sizeof_bits(dtype)
        padded = (*shape[:-1], round_up(shape[-1], max(8, 8 * line_bytes // bits)))
        return self.reserve(dtype, contiguous_strides(padded), prod(padded) * bits // 8)

    def like_result(self, dtype: DType, problem: Problem) -> tuple[View, Shape]:
        """A dense array that is indexed as the outputs are, and its own shape. A stack's groups share their rows."""
        shape = (1, *problem.output_shape[1:]) if problem.ends else problem.output_shape
        view = self.dense(dtype, shape)
        return view._replace(strides=(0, *view.strides[1:])) if problem.ends else view, shape

    def geometry(self, template: Template, clusters: int, cluster: int = 1, early: bool = True) -> Geometry:
        """With `early`, its blocks may start before the launch ahead of it has ended."""
        if (blocks := clusters * cluster) > MAX_EXTENT:
            raise ShapeError(f"this GEMM takes {blocks} blocks, and a launch has at most {MAX_EXTENT}; split the batch")
        extents = (blocks, 1, 1), (template.threads, 1, 1), (cluster, 1, 1)
        return Geometry(*extents, template.shared_bytes, early and self.target.has_clusters)

    def resident_clusters(self, template: Template, kernel: Kernel, cluster: int = 1) -> int:
        return self.backend.max_active_clusters(kernel, self.geometry(template, 1, cluster, early=False))

    def add(self, purpose: str, template: Template, arguments: tuple, blocks: int) -> None:
        self.add_compiled(
            purpose, template, self.backend.kernel(template, arguments), arguments, self.geometry(template, blocks)
        )

    def add_compiled(
        self, purpose: str, template: Template, kernel: Kernel, arguments: tuple, geometry: Geometry
    ) -> None:
        self.phases.append(Phase(purpose, template, self.backend.prepare(kernel, geometry, arguments)))

    def finished(self) -> Schedule:
        return Schedule(self.backend, self.hierarchy, self.problems, tuple(self.phases), self.workspace_bytes)
