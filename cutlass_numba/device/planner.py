"""Keeps the schedules of calls that have the same settings, and runs the right one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from cutlass_numba.device.choice import Hierarchy, Machine, invariance, tuning
from cutlass_numba.device.choice.serving import choose_for
from cutlass_numba.device.config import given_config
from cutlass_numba.device.problem import NOTHING_FUSED, Arguments, Fusions, Problem, lower
from cutlass_numba.device.problem.problem import Extent, Form
from cutlass_numba.device.problem.signature import NUMBER_TYPES, Settings
from cutlass_numba.device.repeat import repeat_of
from cutlass_numba.device.schedule import Schedule, build_schedule
from cutlass_numba.fusion.probes import passed_numbers
from cutlass_numba.fusion.survey import NOTHING, UNKNOWN, Survey, survey_of
from cutlass_numba.gradients import RECORDERS
from cutlass_numba.quantized.operand import as_operand, plain_part
from cutlass_numba.runtime import Backend, Memo, current_options, resolve_target, select_backend, stream_block
from cutlass_numba.runtime.arrays.adapters import framework_of
from cutlass_numba.runtime.paired import Paired, unpaired
from cutlass_numba.runtime.repeat import Repeat, Repeats

MAX_SCHEDULES = 1024

Listener = Callable[[Repeat, list[Any], tuple], None]  #: takes a fast path, and the arrays and numbers that it ran on


class Planner:
    """The one path from a call to its launches. `cn.gemm` has one for each set of options, and a `Plan` its own."""

    usual_fusions, usual_survey = NOTHING_FUSED, NOTHING  # these never change, so no call needs to survey them
    defers_to_frameworks = True  # a call that one is recording becomes its operator

    def __init__(self, settings: Settings) -> None:
        self.settings, self.given = settings, given_config(settings.config)
        self.is_invariant = bool(current_options().batch_invariant)
        if self.is_invariant:
            self.given = invariance.undivided(self.given)
        self.pinned_settings = settings  # those with which `cn.gemm` would launch the same kernels
        self._machines: Memo[Backend, Machine] = Memo(64)
        self._is_tuned = tuning.has_choices()
        self.schedules: Memo[tuple, Schedule] = Memo(MAX_SCHEDULES)
        self._repeats = Repeats(MAX_SCHEDULES)
        self._last_numbers: Memo[tuple, list] = Memo(MAX_SCHEDULES)

    def run(
        self,
        a: Any,
        b: Any,
        c: Any,
        alpha: Any,
        beta: Any,
        out: Any,
        fusions: Fusions,
        stream: Any,
        offsets: Any = None,
        *,
        tell: Listener | None = None,
    ) -> Any:
        """Takes the fast path, if a call like this one has made it, and then calls `tell`."""
        if stream is not None and (block := stream_block(as_operand(a, "a"), stream)):
            with block:
                return self.run(a, b, c, alpha, beta, out, fusions, None, offsets)
        survey = self.usual_survey if fusions is self.usual_fusions else survey_of(fusions)
        arrays = [a, b] if c is None else [a, b, c]
        kinds: tuple = type(c), type(alpha), type(beta), survey.key
        if out is not None:
            outs = out if type(out) is tuple else (out,)
            kinds += type(out), *map(type, outs)
            arrays += [x for x in outs if x is not None]
        arrays += survey.arrays
        if offsets is not None:
            arrays.append(offsets)
        if type(b) is Paired:
            arrays, kinds = unpaired(arrays), (*kinds, Paired)
        key = getattr(a, "shape", None), getattr(b, "shape", None), kinds
        try:
            repeats = self._repeats.get(key, ())
        except TypeError:  # a symbolic size has no hash
            repeats = ()
        for repeat in repeats:
            if alpha and (result := repeat.run(arrays, (alpha, beta, *survey.numbers))) is not None:
                if tell is not None:
                    tell(repeat, arrays, (alpha, beta, *survey.numbers))
                return result

        given = (a, b, c, alpha, beta) if offsets is None else (a, b, c, alpha, beta, offsets)
        framework, seen = framework_of(plain_part(a)), [*map(plain_part, unpaired(given))]
        if self.defers_to_frameworks and framework and framework.records(seen + [*survey.arrays] * (out is None)):
            return RECORDERS[framework.name](self, given, out, fusions, survey)
        arguments = self.arguments(a, b, c, alpha, beta, out, fusions, offsets)
        for array in arguments.arrays:
            if array.needs_gradient:  # one that no survey could find
                return RECORDERS[array.framework.name](self, given, out, fusions, UNKNOWN)
        schedule, is_known = self.schedule(arguments)
        (result,) = schedule.run((arguments,), stream)
        # A shape that comes only once is not worth it.
        if is_known and survey is not UNKNOWN and type(alpha) in NUMBER_TYPES and type(beta) in NUMBER_TYPES and alpha:
            self._learn(key, schedule, arguments, survey)
        return result

    def _learn(self, key: tuple, schedule: Schedule, arguments: Arguments, survey: Survey) -> None:
        fusions = arguments.fusions
        # A function that changes what it reads, such as a counter, must go on being run.
        if survey is not self.usual_survey and not (survey.is_pure() and survey.equals(survey_of(fusions))):
            return

        before = self._last_numbers.pop(key, survey.numbers)
        self._last_numbers.keep(key, survey.numbers)
        changed = [i for i, number in enumerate(survey.numbers) if number != before[i]]
        passed = passed_numbers(survey.numbers, changed, arguments.traces, lambda x: arguments.traced(x(fusions))[1])
        if repeat := repeat_of(schedule, arguments, survey, passed):
            self._repeats.add(key, repeat)

    def arguments(
        self, a: Any, b: Any, c: Any, alpha: Any, beta: Any, out: Any, fusions: Fusions, offsets: Any = None
    ) -> Arguments:
        return Arguments(a, b, c, alpha, beta, out, self.settings, fusions, offsets)

    def schedule(self, arguments: Arguments) -> tuple[Schedule, bool]:
        """The schedule for a call, and whether an earlier call had it too."""
        backend = select_backend(self.settings.backend, arguments.arrays)
        key = backend, arguments.key
        if schedule := self.schedules.get(key):
            return schedule, True
        arguments.warn_if_rounded()
        return self.schedules.keep(key, self.build(lower(arguments, arguments.slots()), backend)), False

    def build(self, problem: Problem, backend: Backend) -> Schedule:
        return build_schedule(problem, self.hierarchy(problem, backend), backend)

    def hierarchy(self, problem: Problem, backend: Backend) -> Hierarchy:
        """The tuned choice, or else the cost model's."""
        machine = self.machine(backend)
        is_tuned = self._is_tuned and machine.model is not None and not self.is_invariant
        tuned = tuning.stored_hierarchy(problem, self.given, machine) if is_tuned else None
        return tuned or self.modelled(problem, problem.form, problem.extent, backend)

    def modelled(self, problem: Problem, form: Form, extent: Extent, backend: Backend, **fields: Any) -> Hierarchy:
        """The cost model's choice for `problem`, taken as one of this form and these sizes.

        The `fields` fill in what the caller's configuration leaves open.
        """
        added = {name: x for name, x in fields.items() if getattr(self.given, name) is None}
        given = replace(self.given, **added) if added else self.given
        hierarchy = choose_for(problem, form, extent, given, self.machine(backend))
        return invariance.checked(problem, hierarchy) if self.is_invariant else hierarchy

    def machine(self, backend: Backend) -> Machine:
        if (machine := self._machines.get(backend)) is None:
            target = replace(resolve_target(self.settings.arch, backend), contracts=not self.is_invariant)
            machine = self._machines.keep(backend, Machine.of(backend, target))
        return machine
