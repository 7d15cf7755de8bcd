"""`autotune`: times the likeliest configurations on the GPU, and keeps the fastest."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.device.api import plan, split_keywords
from cutlass_numba.device.choice import Hierarchy, choose, hierarchies, tuning
from cutlass_numba.device.config import GemmConfig
from cutlass_numba.device.planner import Planner
from cutlass_numba.device.plans import Plan
from cutlass_numba.device.problem import Arguments
from cutlass_numba.device.progress import shown
from cutlass_numba.device.schedule import Schedule, build_schedule
from cutlass_numba.errors import ConfigError
from cutlass_numba.runtime import Array, DeviceArray, as_array, timer

CANDIDATES = 16


def _candidates(default: Schedule, given: GemmConfig) -> Iterator[Hierarchy]:
    """The model's best, stream-K, and then its best with each other tile."""
    (problem,), machine = default.problems, default.hierarchy.machine
    every = hierarchies(problem.form, problem.extent, given, machine, problem.alignments)
    ranked = list(itertools.islice(every, 16 * CANDIDATES))
    yield from (default.hierarchy, *ranked[: CANDIDATES // 2])
    if given.split_k is given.split_k_mode is None:
        with contextlib.suppress(ConfigError):
            yield choose(problem.form, problem.extent, replace(given, split_k_mode="stream_k"), machine)
    best = {hierarchy.config.threadblock: hierarchy for hierarchy in reversed(ranked)}
    yield from (hierarchy for hierarchy in ranked if best[hierarchy.config.threadblock] is hierarchy)


class _Copies:
    """Stands for a `Call`, and gives the addresses of copies in place of the caller's arrays."""

    def __init__(self, copies: dict[Array, Any], device: int) -> None:
        self.copies, self.device, self.kept = copies, device, list[DeviceArray]()

    def address(self, array: Array) -> int:
        return as_array(self.copies[array]).pointer

    write = address

    def empty(self, shape: tuple[int, ...], dtype: Any) -> tuple[Any, int]:
        self.kept.append(DeviceArray(shape, dtype, self.device))
        return self.kept[-1], self.kept[-1].pointer


def _run(schedule: Schedule, stream: int, values: list[Any]) -> None:
    for phase in schedule.phases:
        phase.launch.run(values, stream)


def _fastest(default: Schedule, arguments: Arguments, given: GemmConfig) -> Hierarchy:
    (problem,), backend, device = default.problems, default.backend, default.backend.device or 0
    found = list(dict.fromkeys(_candidates(default, given)))[:CANDIDATES]
    with ThreadPoolExecutor(min(len(found), os.cpu_count() or 1)) as pool:  # NVVM and ptxas run side by side
        compiling = pool.map(lambda hierarchy: build_schedule(problem, hierarchy, backend), found)
        schedules = list(shown(compiling, len(found)))

    calls: list[Any] = [
        _Copies(dict(zip(arguments.arrays, x, strict=True)), device) for x in timer.rotations(*arguments.arrays)
    ]
    _, workspace = calls[0].empty((max(schedule.workspace_bytes for schedule in schedules),), dtypes.uint8)
    operands = [([workspace],) for _ in calls]
    for call, (values,) in zip(calls, operands, strict=True):
        arguments.fill(call, values)
    contestants = {i: functools.partial(_run, x, timer.timing_stream(device)) for i, x in enumerate(schedules)}
    seconds = timer.measure(contestants, operands, rounds=5, device=device)
    return found[min(seconds, key=seconds.__getitem__)]


def autotune(a: Any, b: Any, c: Any = None, **kw: Any) -> Plan:
    """Takes `gemm`'s arguments, times configurations that agree with `config`, and returns the fastest as a `Plan`.

    It works on copies, so the caller's arrays are never written. The choice is stored for this model of GPU, and
    `gemm` and `plan` use it from then on for the same sizes, types and layouts. On the emulator it returns the default
    plan, and times and stores nothing.
    """
    every, settings, fusions = split_keywords("autotune", kw)
    planner = Planner(settings)
    arguments = planner.arguments(a, b, c, every["alpha"], every["beta"], every["out"], fusions)
    default, _ = planner.schedule(arguments)
    if default.backend.name != "gpu" or default.multiply is None:
        return plan(a, b, c, **kw)
    best = _fastest(default, arguments, planner.given)
    tuning.store(default.problems[0], best)
    return plan(a, b, c, **kw | {"config": best.config})
