"""`cutlass-numba profile`."""

from typing import Any

from rich.console import Console
from rich.progress import track

from cutlass_numba.errors import ConfigError
from cutlass_numba.profiler import flags as profiler_flags
from cutlass_numba.profiler import report
from cutlass_numba.profiler.ahead import compile_ahead
from cutlass_numba.profiler.case import type_name
from cutlass_numba.profiler.run import run
from cutlass_numba.runtime import resolve_target, select_backend


def _enumerate(flags: Any) -> int:
    found = profiler_flags.operations(flags)
    for x in found:
        shapes = (
            f"{name} {'x'.join(map(str, getattr(x.config, name)))}" for name in ("threadblock", "warp", "instruction")
        )
        types = f"{type_name(x.dtype)} into {type_name(x.accumulator)}"
        print(f"{x.name:<44} {types}, {', '.join(shapes)}, from sm_{x.min_cc}")
    if not found:
        raise ConfigError("no kernel of the manifest fits these flags")
    return 0


def profile(flags: Any) -> int:
    """Gives the exit status: 1 if a result was wrong, a run failed, or nothing could be run."""
    if flags.mode == "enumerate":
        return _enumerate(flags)
    backend = select_backend(flags.backend)
    heading = f"{backend.device_name}: {backend.target.name}, {backend.multiprocessors} multiprocessors"
    if flags.device_info:
        print(f"{heading}, {backend.l2_bytes:,} bytes of L2 cache, {backend.target.shared_bytes:,} of shared memory")
        return 0
    if flags.plot and (flags.plot.suffix not in (".svg", ".png") or not flags.plot.parent.is_dir()):
        raise ConfigError(f"--plot={flags.plot} must end in .svg or .png, in a folder that exists")
    if flags.warmup_iterations < 0 or (flags.profiling_iterations or 1) < 1 or flags.sleep_duration < 0:
        raise ConfigError("--warmup-iterations, --profiling-iterations and --sleep-duration cannot be negative")
    flags.profiling_iterations = flags.profiling_iterations or None
    cases, console, outcomes = profiler_flags.cases(flags), Console(stderr=True), []
    table = report.CsvReport(flags.output, flags.tags, flags.append) if flags.output else None
    print(
        heading
        + (". Without a GPU, results are verified and work is counted, but nothing is timed." * (backend.name != "gpu"))
    )
    list(
        track(
            compile_ahead(cases, backend),
            "Compiling",
            len(cases),
            console=console,
            transient=True,
            disable=not console.is_terminal,
        )
    )
    for case in cases:
        outcomes.append(outcome := run(case, flags, backend))
        if flags.verbose or outcome.disposition in ("incorrect", "failed"):
            print(report.line(outcome), flush=True)
        if table:
            table.add(
                outcome,
                90 if outcome.config and outcome.config.op_class == "wgmma" else resolve_target(None, backend).sm,
            )
    if len(outcomes) > 1 and (summary := report.summary(outcomes)):
        print(f"\nSpeed over cuBLAS's:\n\n{summary}")
    if flags.plot:
        report.plot(outcomes, flags.plot, backend.device_name)
    dispositions = {outcome.disposition for outcome in outcomes}
    return int(bool(dispositions & {"incorrect", "failed"}) or dispositions == {"not_supported"})
