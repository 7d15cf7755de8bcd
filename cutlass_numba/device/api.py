"""`gemm` and `plan`: the two front doors."""

from functools import partial
from typing import Any

from cutlass_numba.device.config import GemmConfig
from cutlass_numba.device.dispatch import Dispatcher, default_hierarchy, machine_of
from cutlass_numba.device.planned import Plan
from cutlass_numba.device.request import Request
from cutlass_numba.device.statement import Settings, Statement
from cutlass_numba.errors import ConfigError
from cutlass_numba.fusion import capture
from cutlass_numba.runtime import resolve_target, select_backend

MAX_DISPATCHERS = 256
_dispatchers: dict[tuple, Dispatcher] = {}


def _new_dispatcher(key: tuple) -> Dispatcher:
    *settings, config, backend, target = key
    if len(_dispatchers) >= MAX_DISPATCHERS:
        _dispatchers.clear()
    chooser = partial(default_hierarchy, config=config, machine=machine_of(backend, target))
    return _dispatchers.setdefault(key, Dispatcher(Settings(*settings), backend, chooser))


def gemm(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    accumulator: Any = None,
    math: str | None = None,
    conj_a: bool = False,
    conj_b: bool = False,
    epilogue: Any = None,
    epilogue_args: Any = (),
    config: GemmConfig | None = None,
    arch: str | None = None,
    backend: str | None = None,
    stream: Any = None,
) -> Any:
    """Returns `epilogue(alpha * a @ b + beta * c, *epilogue_args)`, as the same kind of array as the inputs.

    Args:
        a, b: Shapes and batches as for `np.matmul`. Layouts are read from the strides, and any strides work.
        c: Broadcast to the result. It is not read when `beta` is 0, as `a` and `b` are not when `alpha` is 0.
        alpha, beta: Numbers, or arrays of one element that are read on the device.
        out: Where to write the result, which may overlap any input. A tuple, for an epilogue that returns one.
        out_dtype: By default `out`'s type, else the inputs' float type, int32 for bytes, and bfloat16 for fp8.
        accumulator: By default float32 for floats of up to 32 bits, int32 for narrow integers, else the inputs' type.
        math: None keeps full precision. Else `"tf32"`, `"fast_accum"` (fp8) or `"saturate"` (narrow integers).
        conj_a, conj_b: Whether to conjugate that operand first.
        epilogue: A NumPy function of the result. It is traced on every call, and runs inside the kernel.
        epilogue_args: Its further arguments.
        config: A `GemmConfig`. What it leaves open is chosen by a cost model.
        arch: Use no instruction newer than this generation's, such as `"sm_80"`.
        backend: `"gpu"` or `"emulator"`. By default `CUTLASS_NUMBA_BACKEND`, else the GPU if there is one.
        stream: By default the current stream of the arrays' framework.
    """
    request = Request(a, b, c, alpha, beta, out)
    chosen = select_backend(backend, request.arrays)
    key = (out_dtype, accumulator, math, conj_a, conj_b, config, chosen, resolve_target(arch, chosen))
    try:
        dispatcher = _dispatchers.get(key) or _new_dispatcher(key)
    except TypeError:
        raise ConfigError(
            f"out_dtype={out_dtype!r}, accumulator={accumulator!r}, math={math!r} and config={config!r} "
            "must be types (a tuple of them, for several outputs), a string and a cn.GemmConfig"
        ) from None
    statement = dispatcher.statement(request)
    return dispatcher.run(request, statement, dispatcher.trace(statement, epilogue, epilogue_args), stream)


def plan(
    a: Any,
    b: Any,
    c: Any = None,
    *,
    alpha: Any = 1,
    beta: Any = 1,
    out: Any = None,
    out_dtype: Any = None,
    accumulator: Any = None,
    math: str | None = None,
    conj_a: bool = False,
    conj_b: bool = False,
    epilogue: Any = None,
    epilogue_args: Any = (),
    config: GemmConfig | None = None,
    arch: str | None = None,
    backend: str | None = None,
    stream: Any = None,
) -> Plan:
    """Takes `gemm`'s arguments, chooses and compiles the kernels, and returns them as a `Plan`. It launches nothing."""
    request = Request(a, b, c, alpha, beta, out)
    chosen = select_backend(backend, request.arrays)
    settings = Settings(out_dtype, accumulator, math, conj_a, conj_b)
    fusion = capture(epilogue) if callable(epilogue) else epilogue, epilogue_args
    statement = Statement(request, settings)
    traced = Dispatcher.trace(statement, *fusion)
    problem = statement.problem(request, traced, statement.results(request, traced), overlaps=False)
    hierarchy = default_hierarchy(problem, config, machine_of(chosen, resolve_target(arch, chosen)))
    return Plan(request, settings, chosen, hierarchy, (alpha, beta), fusion)
