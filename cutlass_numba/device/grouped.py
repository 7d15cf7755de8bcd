"""`grouped_gemm`: many products of different sizes in one launch."""

import contextlib
from dataclasses import replace
from typing import Any

from cutlass_numba.device.api import gemm, planner_for, split_keywords
from cutlass_numba.device.choice import Hierarchy
from cutlass_numba.device.planner import Planner
from cutlass_numba.device.problem import WORKSPACE_SLOT, Arguments, Problem, Settings, View, lower
from cutlass_numba.device.schedule import Schedule, listed_schedule, offsets_schedule
from cutlass_numba.errors import ConfigError, DTypeError, ShapeError
from cutlass_numba.layout.coord import ceil_div
from cutlass_numba.quantized.operand import as_operand, plain_part
from cutlass_numba.runtime import Array, Backend, default_backend_name, select_backend, stream_block
from cutlass_numba.runtime.arrays.adapters import framework_of
from cutlass_numba.runtime.arrays.array import outlining
from cutlass_numba.runtime.paired import members, unpaired
from cutlass_numba.threadblock.mma_mixed_input import MmaMixedInput

_FIXED: dict[str, Any] = {"split_k": 1, "split_k_mode": "parallel", "swap_operands": False}
_NO_CLUSTER = 1, 1, 1


def _as_one_group(problem: Problem) -> Problem:
    """A stack with nothing to multiply runs its epilogue alone, in a kernel that does not read the offsets."""
    if not problem.is_empty and any(type(x) is View and x.strides[0] for x in (*problem.c, *problem.inputs)):
        raise ShapeError("where K or alpha is 0, a stack's c and epilogue cannot differ by group; pass lists")
    return problem._replace(batch=(1,))


class GroupedPlanner(Planner):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        for name, value in _FIXED.items():
            if getattr(self.given, name) not in (None, value):
                raise ConfigError(f"a grouped GEMM cannot have {name}={getattr(self.given, name)!r}; leave it out")
        self.given = replace(self.given, **_FIXED)

    def check_cluster(self, axes: str, divided: str) -> None:
        """A cluster may span only these `axes`."""
        if any(n > 1 and axis not in axes for axis, n in zip("MNK", self.given.cluster or _NO_CLUSTER, strict=True)):
            raise ConfigError(f"a grouped GEMM of {divided} cannot have cluster={self.given.cluster!r}; leave it out")

    def build(self, problem: Problem, backend: Backend) -> Schedule:
        if problem.ends and problem.k == 0:
            problem = _as_one_group(problem)
        hierarchy = self.for_rows(problem, backend) if problem.ends else self.for_k(problem, backend)
        return offsets_schedule(problem, hierarchy, backend)

    def for_rows(self, problem: Problem, backend: Backend) -> Hierarchy:
        """A group may start at any row, so M cannot be the axis along which loads are 16 bytes wide."""
        self.check_cluster("N", "stacked rows")
        form, extent = problem.form, problem.extent
        form = form._replace(k_major=(True, form.k_major[1]), is_stacked=True)
        return self.modelled(problem, form, extent._replace(m=ceil_div(extent.m, extent.batch)), backend)

    def for_k(self, problem: Problem, backend: Backend) -> Hierarchy:
        """A group may start at any element of K, so K cannot be the axis along which loads are 16 bytes wide."""
        self.check_cluster("MN", "parts of K")
        if problem.scale_k:
            raise ConfigError(
                "groups cannot divide the K of 8-bit codes whose scales vary along it; pass .dequantize()"
            )
        form, extent = problem.form._replace(k_major=(False, False), gathers=(False, False)), problem.extent
        extent = extent._replace(k=ceil_div(extent.k, extent.batch))
        for fields in {}, {"op_class": "tensorop"}:
            hierarchy = self.modelled(problem, form, extent, backend, **fields)
            if not any(hierarchy.form.k_major) and not isinstance(hierarchy.mainloop, MmaMixedInput):
                return hierarchy
        if form.bits < 8:
            raise DTypeError(f"groups cannot divide a K of {form.arithmetic.a}, whose elements share bytes; use int8")
        raise ConfigError(f"with these operands, groups cannot divide K under {self.settings.config}; leave config out")

    def listed(self, calls: list[Arguments]) -> Schedule:
        self.check_cluster("", "lists")
        backend = select_backend(self.settings.backend, [array for arguments in calls for array in arguments.arrays])
        key = backend, tuple([arguments.key for arguments in calls])
        if schedule := self.schedules.get(key):
            return schedule
        calls[0].warn_if_rounded()
        problems, first_slot = [], WORKSPACE_SLOT + 1
        for arguments in calls:
            problems.append(lower(arguments, arguments.slots(first_slot), is_grouped=True))
            first_slot = arguments.slots(first_slot).end
        if len({(bool(x.a.fused), bool(x.b.fused), x.scale_k, x.arithmetic) for x in problems}) > 1:
            raise DTypeError("the groups are not all quantised in the same way; give each kind a call of its own")
        largest = max(problems, key=lambda problem: problem.m * problem.n * problem.k)
        extent = largest.extent._replace(batch=len(calls))
        hierarchy = self.modelled(largest, largest.form, extent, backend, cluster=_NO_CLUSTER)
        return self.schedules.keep(key, listed_schedule(problems, hierarchy, backend))


def _listed_groups(a: Any, b: Any, c: Any, out: Any) -> list[tuple]:
    if not isinstance(a, list | tuple):
        raise ShapeError("without offsets, a and b must be lists of matrices; for a batch of one size use cn.gemm")
    lists = {"a": a, "b": b, "c": [None] * len(a) if c is None else c, "out": [None] * len(a) if out is None else out}
    for name, items in lists.items():
        if not isinstance(items, list | tuple) or len(items) != len(a):
            raise ShapeError(f"{name} must be a list with an item for each of a's {len(a)} matrices")
    with outlining():
        operands = [(as_operand(x, "a"), as_operand(members(y)[0], "b")) for x, y in zip(a, b, strict=True)]
    for i, (x, y) in enumerate(operands):
        if (x.ndim, y.ndim) != (2, 2):
            raise ShapeError(f"group {i} has shapes {x.shape} and {y.shape}, but must be two matrices")
        if (x.dtype, y.dtype) != (operands[0][0].dtype, operands[0][1].dtype):
            raise DTypeError(f"group {i} is {x.dtype} by {y.dtype}, unlike group 0; convert it")
    return list(zip(*lists.values(), strict=True))


def _note_overlaps(calls: list[Arguments]) -> None:
    """A group's `out` must not change what another group is still to read."""
    for arguments in calls:
        for out in filter(None, arguments.outs):
            reads = (x for other in calls if other is not arguments for x in other.inputs if type(x) is Array)
            arguments.overlaps |= any(map(out.may_overlap, reads))


def grouped_gemm(a: Any, b: Any, *, offsets: Any = None, **kw: Any) -> Any:
    """Multiplies many pairs of matrices, of different sizes, in one launch. It takes `gemm`'s keywords.

    Args:
        a, b: Two lists of matrices, which give a list of results; `c` and `out` are then lists too. Or, with
            `offsets`, an `a` of (rows, K) and a `b` of (groups, K, N), which give one result of (rows, N). Or, with
            `offsets`, an `a` of (M, K) and a `b` of (K, N), which give (groups, M, N): a sum over each part of K.
        offsets: The row of `a`, or the place along K, at which each group ends. On a GPU the host never reads it.
            Rows past the last end have a product of zero. An epilogue sees a shape of (groups, rows, N), so it
            can broadcast an array of (groups, 1, N) for each group.
    """
    kw, settings, fusions = split_keywords("grouped_gemm", kw)
    planner = planner_for(GroupedPlanner, (*settings[:-1], settings.backend or default_backend_name()))
    alpha, beta, stream = kw["alpha"], kw["beta"], kw["stream"]
    if offsets is not None:
        return planner.run(a, b, kw["c"], alpha, beta, kw["out"], fusions, stream, offsets)
    groups = _listed_groups(a, b, kw["c"], kw["out"])
    if not groups:
        return []
    plain = [plain_part(x) for group in groups for x in unpaired(group)]
    framework = framework_of(plain[0])
    if not (framework and kw["out"] is None and framework.records(plain)):
        with (stream is not None and stream_block(as_operand(a[0], "a"), stream)) or contextlib.nullcontext():
            calls = [Arguments(x, y, c, alpha, beta, out, planner.settings, fusions) for x, y, c, out in groups]
            if not any(array.needs_gradient for arguments in calls for array in arguments.arrays):
                _note_overlaps(calls)
                return planner.listed(calls).run(calls, stream)
    if kw["out"] is not None:
        raise ConfigError("out= cannot be differentiated, and an argument needs a gradient; drop it")
    return [gemm(x, y, **kw | {"c": c}) for x, y, c, _ in groups]  # the framework records each
