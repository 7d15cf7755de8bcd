"""Times the cases on a GPU, and adds to a JSON file those that it lacks. It needs PyTorch, and compiles on every core.

python examples/benchmarks/estimate/measure.py h100.json
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import threading
import time
from pathlib import Path

import torch

FORMAT = 1
STARTED = time.monotonic()


def attempt(name, function, case):
    try:
        return function(case, [operand.on_gpu() for operand in case.operands])
    except Exception as error:  # one case must not cost the others their results
        print(f"{name} failed: {error!r:.300}", flush=True)
        return None


def is_broken():
    """After a fault on the GPU, every later launch of this process would fail."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def compiled(case, arrays):
    case.run(*arrays)
    torch.cuda.synchronize()
    return True


def timed(case, arrays):
    from cutlass_numba.runtime.timer import measure, rotations

    return measure({"it": case.run}, rotations(*arrays) if case.rotates else [arrays], rounds=3)["it"]


def record(path, name, seconds):
    results = json.loads(path.read_text())
    results["device"] = torch.cuda.get_device_name()
    results["seconds"][name] = float(f"{seconds:.4g}")
    path.with_suffix(".new").write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    path.with_suffix(".new").replace(path)


def work(options, done, taken, all_compiled, all_timed, gpu):
    """Compiles cases until none is left, or time is up. Then it times its own, with the GPU to itself."""
    from suite import GROUPS, cases_of  # which may start CUDA, and that must follow the fork

    cases = [(name, case) for name, case in cases_of(*reversed(GROUPS)).items() if name not in done]
    own, deadline = [], STARTED + options.compile_seconds
    while time.monotonic() < deadline and not is_broken():
        with taken.get_lock():
            position, taken.value = taken.value, taken.value + 1
        if position >= len(cases):
            break
        if attempt(cases[position][0], compiled, cases[position][1]):
            own.append(cases[position])
    with contextlib.suppress(threading.BrokenBarrierError):
        all_compiled.wait(max(deadline - time.monotonic(), 0) + 4)
    with gpu:
        print(f"{time.monotonic() - STARTED:.1f} s: timing {len(own)} of {len(cases)} cases", flush=True)
        for name, case in own:
            if seconds := attempt(name, timed, case):
                record(options.output, name, seconds)
    with contextlib.suppress(threading.BrokenBarrierError):
        all_timed.wait(120)  # a process that ends would disturb the others' timings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--compile-seconds", type=float, default=600, help="after this, no more cases are compiled")
    options = parser.parse_args()
    if not options.output.exists():
        options.output.write_text(json.dumps({"format": FORMAT, "seconds": {}}))
    done = json.loads(options.output.read_text())["seconds"]
    context, count = multiprocessing.get_context("fork"), min(len(os.sched_getaffinity(0)), 16)
    shared = options, done, context.Value("i", 0), context.Barrier(count), context.Barrier(count), context.Lock()
    workers = [context.Process(target=work, args=shared) for _ in range(count)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
