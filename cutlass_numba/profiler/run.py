"""Runs one case: plans it, verifies it, and times it or counts its work."""

from dataclasses import dataclass, field
from typing import Any

from cutlass_numba import emulator
from cutlass_numba.device import GemmConfig, plan
from cutlass_numba.errors import ConfigError, DTypeError, Error
from cutlass_numba.profiler import cublas, fills, verify
from cutlass_numba.profiler.ahead import plan_without_data
from cutlass_numba.profiler.case import Case
from cutlass_numba.runtime import Backend, timer


@dataclass
class Outcome:
    """`seconds` is by provider, and empty unless the case was timed on a GPU. `counts` is the emulator's."""

    case: Case
    disposition: str = "not_run"
    config: GemmConfig | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    counts: Any = None
    note: str = ""

    @property
    def ratio(self) -> float | None:
        """Our speed over cuBLAS's."""
        return self.seconds["cublas"] / self.seconds["cutlass"] if len(self.seconds) == 2 else None


def _cublas_result(case: Case, arrays: dict[str, Any], outcome: Outcome) -> tuple[Any, Any]:
    function = cublas.contestant(case) if hasattr(arrays["d"], "is_cuda") else None
    if function is None:
        outcome.note = (
            "PyTorch has no cuBLAS call for this" if fills.cuda_torch() else "timing cuBLAS needs PyTorch with CUDA"
        )
        return None, None
    result = arrays["d"].clone()
    try:
        function(arrays["a"], arrays["b"], arrays.get("c"), result)
    except (RuntimeError, ValueError) as error:
        outcome.note = f"cuBLAS refuses this: {str(error).splitlines()[0]}"
        return None, None
    return function, result


def _run(outcome: Outcome, flags: Any, backend: Backend) -> None:
    case, on_gpu = outcome.case, backend.name == "gpu"
    if flags.mode == "dry_run":
        outcome.config = plan_without_data(case, backend).config
        return
    arrays = fills.operands(case, flags.seed, flags.dist, on_gpu)
    a, b, c, d = map(arrays.get, "abcd")
    planned = plan(a, b, c, out=d, backend=backend.name, **case.options)
    outcome.config = planned.config
    verify.poison(d)
    if on_gpu:
        planned(a, b, c, out=d)
    else:
        with emulator.profile() as outcome.counts:
            planned(a, b, c, out=d)
    theirs, their_result = (
        _cublas_result(case, arrays, outcome) if on_gpu and "cublas" in flags.providers else (None, None)
    )
    if flags.verification_enabled:
        verify.verify(case, arrays, their_result, flags.epsilon, flags.nonzero_floor)
    outcome.disposition = "passed" if flags.verification_enabled else "not_verified"
    if on_gpu and flags.profiling_enabled:
        stream = None if hasattr(d, "is_cuda") else timer.timing_stream()
        contestants = {"cutlass": lambda a, b, c, d: planned(a, b, c, out=d, stream=stream), "cublas": theirs}
        chosen = {name: function for name, function in contestants.items() if function and name in flags.providers}
        how = {
            "calls": flags.profiling_iterations,
            "warmup": flags.warmup_iterations,
            "pause_seconds": flags.sleep_duration / 1e3,
        }
        outcome.seconds = timer.measure(chosen, timer.rotations(a, b, c, d), **how)


def run(case: Case, flags: Any, backend: Backend) -> Outcome:
    outcome = Outcome(case)
    try:
        _run(outcome, flags, backend)
    except AssertionError as error:
        outcome.disposition, outcome.note = "incorrect", str(error)
    except (ConfigError, DTypeError) as error:
        outcome.disposition, outcome.note = "failed" if outcome.config else "not_supported", str(error)
    except Error as error:
        outcome.disposition, outcome.note = "failed", str(error)
    return outcome
