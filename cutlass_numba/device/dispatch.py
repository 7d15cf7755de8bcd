"""Finds or prepares the launches for a call, and makes them."""

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.device import operands
from cutlass_numba.device.assembly import Hierarchy, Machine
from cutlass_numba.device.choice import choose
from cutlass_numba.device.config import GemmConfig
from cutlass_numba.device.cost import Workload
from cutlass_numba.device.problem import ALIGNMENT, Problem
from cutlass_numba.device.request import Request, overlaps
from cutlass_numba.device.schedule import Schedule
from cutlass_numba.device.statement import Result, Settings, Statement
from cutlass_numba.errors import ConfigError, DTypeError
from cutlass_numba.fusion import Captured, Element, trace
from cutlass_numba.runtime import Array, current_options
from cutlass_numba.target import Target

MAX_STATEMENTS = 1024


def workload(problem: Problem) -> Workload:
    m, n, k = (max(1, extent) for extent in (problem.m, problem.n, problem.k))
    k_major = operands.is_k_major(problem.a, m, k), problem.gate == "halves" or operands.is_k_major(problem.b, n, k)
    upright = problem.transposed if problem.is_column_major else problem
    output, shape = upright.outputs[0], upright.output_shape
    is_aligned = output.is_aligned(shape, ALIGNMENT) and shape[-1] * output.dtype.itemsize % ALIGNMENT == 0
    batch, size = max(1, prod(problem.batch)), output.dtype.itemsize
    return Workload(batch, m, n, k, problem.arithmetic, k_major, size, problem.is_column_major, is_aligned)


def machine_of(backend: Any, target: Target) -> Machine:
    shared_bytes = min(target.shared_bytes, backend.target.shared_bytes)
    return Machine(target, shared_bytes, backend.multiprocessors)


def default_hierarchy(problem: Problem, config: GemmConfig | None, machine: Machine) -> Hierarchy:
    if config is not None and not isinstance(config, GemmConfig):
        raise ConfigError(f"config={config!r} must be a cn.GemmConfig")
    return choose(workload(problem), config or GemmConfig(), machine)


class Job(NamedTuple):
    """A schedule, with what each call of it needs close at hand."""

    schedule: Schedule
    results: tuple[Result, ...]
    launches: tuple
    integer_range: range | None  # of alpha and beta, where they must be integers
    emulator_work: int  # the least that the emulator would count


class Dispatcher:
    """Serves calls that have the same settings and back end. `hierarchy_for` chooses the kernel for a new problem."""

    def __init__(self, settings: Settings, backend: Any, hierarchy_for: Callable[[Problem], Hierarchy]) -> None:
        self.settings, self.backend, self.hierarchy_for = settings, backend, hierarchy_for
        self.statements: dict[tuple, Statement] = {}

    def statement(self, request: Request) -> Statement:
        statement = self.statements.get(request.key)
        if statement is None:
            if len(self.statements) >= MAX_STATEMENTS:
                self.statements = {}
            statement = self.statements[request.key] = Statement(request, self.settings)
        return statement

    @staticmethod
    def trace(statement: Statement, epilogue: Any, args: Any) -> Any:
        if epilogue is None:
            if args:
                raise ConfigError("epilogue_args were given without an epilogue; pass the function that takes them")
            return None
        if not callable(epilogue) or not isinstance(args, tuple | list):
            raise ConfigError(
                f"epilogue must be a function and epilogue_args a tuple, not a {type(epilogue).__name__} and a {type(args).__name__}"
            )
        return trace(epilogue, statement.shape, statement.x_dtype, tuple(args), out_dtype=statement.out_dtype)

    def job(self, request: Request, statement: Statement, traced: Any) -> Job:
        """Also adds the arrays that the fused function reads to the request's."""
        key: Any = False
        if request.outs or traced is not None:
            sources = () if traced is None else traced.sources
            captured = [source for source in sources if isinstance(source, Captured)]
            request.arrays += [source.array for source in captured]
            key = bool(request.outs) and _overlaps(request, captured, traced is None or traced.shape == statement.shape)
            if traced is not None:
                key = key, traced.program, *map(_source_key, sources)
        job = statement.jobs.get(key)
        if job is None:
            results = statement.results(request, traced)
            problem = statement.problem(request, traced, results, key[0] if isinstance(key, tuple) else key)
            if len(statement.jobs) >= MAX_STATEMENTS:
                statement.jobs = {}
            job = statement.jobs[key] = self._prepare(problem, results)
        return job

    def _prepare(self, problem: Problem, results: tuple[Result, ...]) -> Job:
        hierarchy, integer_range, work = self.hierarchy_for(problem), None, 0
        if dtypes.is_integer(problem.x_dtype):
            limits = np.iinfo(problem.x_dtype)
            integer_range = range(limits.min, limits.max + 1)
        if self.backend.name == "emulator":
            work = _check_emulator_work(_emulator_work(problem, hierarchy))
        schedule = Schedule(problem, hierarchy, self.backend)
        return Job(schedule, results, tuple(step.launch for step in schedule.steps), integer_range, work)

    def run(self, request: Request, statement: Statement, traced: Any, stream: Any) -> Any:
        schedule, results, launches, integer_range, emulator_work = self.job(request, statement, traced)
        alpha, beta, c = request.alpha, request.beta, request.c
        if integer_range is not None:
            _check_integers(integer_range, alpha=alpha, beta=beta)
        if emulator_work:
            _check_emulator_work(emulator_work)
        for array in request.arrays:
            if array.device is None and array.masked:
                raise DTypeError(f"{array.name} is a masked array, and a kernel would ignore its mask; use .filled(0)")

        with self.backend.call(request.arrays, stream) as call:
            read = call.read
            values = [
                read(request.a),
                read(request.b),
                0 if c is None else read(c),
                read(alpha) if type(alpha) is Array else alpha,
                read(beta) if type(beta) is Array else beta,
                call.workspace(schedule.workspace_bytes) if schedule.workspace_bytes else 0,
            ]
            returned, outs = [], request.outs
            for i, (shape, dtype) in enumerate(results):
                result, address = (None, call.write(outs[i])) if outs and outs[i] else call.empty(shape, dtype)
                returned.append(result)
                values.append(address)
            if traced is not None:
                values += [read(x.array) if type(x) is Captured else getattr(x, "value", 0) for x in traced.sources]
            filled = tuple(values)
            for launch in launches:
                call.launch(launch, filled)
        if traced is not None and traced.is_tuple:
            return tuple([outs[i].source if x is None else call.export(x) for i, x in enumerate(returned)])
        return outs[0].source if returned[0] is None else call.export(returned[0])


def _source_key(source: Any) -> Any:
    if isinstance(source, Captured):
        return source.array.dtype, source.array.pointer % ALIGNMENT, source.offset, source.strides, source.repeats
    return source.part if isinstance(source, Element) else source.dtype


def _overlaps(request: Request, captured: list[Captured], is_full_width: bool) -> bool:
    reads = [request.a, request.b, *(x for x in (request.alpha, request.beta) if isinstance(x, Array))]
    in_step = [] if request.c is None else [request.c]
    for source in captured:
        array = source.array
        is_itself = (source.offset, source.strides) == (0, array.strides) and max(source.repeats, default=1) == 1
        (in_step if is_itself else reads).append(array)
    return overlaps(request.outs, reads, in_step) if is_full_width else overlaps(request.outs, reads + in_step, [])


def _check_integers(allowed: range, **scalars: Any) -> None:
    for name, value in scalars.items():
        if isinstance(value, int) and value not in allowed:
            raise DTypeError(
                f"{name}={value} is outside the accumulator's range of {allowed.start} to {allowed.stop - 1}; "
                "pass a float, or a wider accumulator"
            )


def _emulator_work(problem: Problem, hierarchy: Hierarchy) -> int:
    from cutlass_numba.emulator import MULTIPLY_ADDS_PER_INSTRUCTION

    each = (
        32 * prod(hierarchy.config.instruction)
        if hierarchy.config.op_class == "simt"
        else MULTIPLY_ADDS_PER_INSTRUCTION
    )
    return prod(problem.batch) * problem.m * problem.n * problem.k // each


def _check_emulator_work(work: int) -> int:
    from cutlass_numba.emulator import DEFAULT_MAX_INSTRUCTIONS, LimitError

    limit = current_options().max_instructions or DEFAULT_MAX_INSTRUCTIONS
    if work > limit:
        raise LimitError(
            f"this GEMM needs at least {work:,} warp instructions on the emulator, whose limit is {limit:,}"
            + " (about ten minutes' work)" * (limit == DEFAULT_MAX_INSTRUCTIONS)
            + ". Use a smaller problem or a GPU, or lift the limit: `with cn.options(max_instructions=...)`"
        )
    return work
