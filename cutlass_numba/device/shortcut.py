"""Repeats a plain product on GPU arrays like those of an earlier call, with the least work on the host."""

from typing import Any, NamedTuple

from cutlass_numba import dtypes
from cutlass_numba.device.dispatch import MAX_STATEMENTS, Dispatcher
from cutlass_numba.device.request import Request
from cutlass_numba.device.statement import Statement
from cutlass_numba.runtime import Array
from cutlass_numba.runtime.staging import ALIGNMENT


class _Repeat(NamedTuple):
    backend: Any
    like: Array  # stands for the operands, and keeps no memory alive but an empty array's
    launches: tuple
    storage: tuple  # the result's shape and type
    workspace_bytes: int
    scalars: tuple
    sizes_bytes: tuple  # of a, b and out


class Shortcuts:
    """`context` is whatever else decides what a call does; calls with equal ones must agree but for their arrays."""

    def __init__(self) -> None:
        self.frameworks: dict[type, Any] = {}
        self.repeats: dict[tuple, _Repeat] = {}

    def run(self, context: Any, a: Any, b: Any, out: Any) -> Any:
        """The result, or None if the call must go the long way."""
        framework = self.frameworks.get(type(a))
        if framework is None or self.frameworks.get(type(b)) != framework:
            return None
        key_out: Any
        (at_a, key_a), (at_b, key_b), address, key_out = framework.glance(a), framework.glance(b), 0, False
        if out is not None:
            address, key_out = framework.glance(out) if self.frameworks.get(type(out)) == framework else (0, None)
        repeat = self.repeats.get((context, key_a, key_b, key_out))
        if repeat is None:
            return None
        backend, like, launches, storage, workspace_bytes, scalars, (in_a, in_b, in_out) = repeat
        if not backend.is_current():
            return None
        stream, workspace = framework.current_stream(like), 0
        if out is None:
            out, address = framework.empty(*storage, like, stream)
            if address % ALIGNMENT:
                return None
        elif -in_out < address - at_a < in_a or -in_out < address - at_b < in_b:
            return None
        else:
            framework.mark_written(out)
        if workspace_bytes:
            _alive, workspace = framework.empty((workspace_bytes,), dtypes.uint8, like, stream)
        values = at_a, at_b, 0, *scalars, workspace, address
        for launch in launches:
            launch.run(values, stream)
        return out

    def learn(self, context: Any, dispatcher: Dispatcher, request: Request, statement: Statement) -> None:
        """From a call with no `c`, fusion or stream, which has just run, if it is one that `run` could repeat."""
        arrays, framework = request.arrays, request.a.framework
        if dispatcher.backend.name != "gpu" or request.has_tuple_out or len(arrays) != 2 + len(request.outs):
            return
        for x in request.a, request.b, *request.outs:
            if x.framework is not framework or x.device is None or x.storage or x.needs_gradient or x.is_copy:
                return
        keys = [framework.glance(x.source)[1] for x in arrays]
        if None in keys or any(x.may_overlap(out) for x in arrays[:2] for out in request.outs):
            return
        job = dispatcher.job(request, statement, None)
        (result,) = job.results
        if result.storage[1] is not result.dtype:
            return
        sizes = [x.span[1] - x.pointer for x in arrays]
        like = framework.describe(framework.empty((0,), dtypes.uint8, request.a, 0)[0], "a")
        scalars, workspace_bytes = (request.alpha, request.beta), job.schedule.workspace_bytes
        repeat = _Repeat(
            dispatcher.backend, like, job.launches, result.storage, workspace_bytes, scalars, (*sizes, 0)[:3]
        )
        if len(self.repeats) >= MAX_STATEMENTS:
            self.repeats = {}
        self.frameworks |= {type(x.source): framework for x in arrays}
        self.repeats[(context, *keys, False)[:4]] = repeat
