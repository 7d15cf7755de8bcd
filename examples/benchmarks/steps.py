"""What the benchmarks of training share: how a step is verified, timed and profiled.

Without a GPU, they verify far smaller layers on the emulator, and time nothing.
"""

import argparse
import functools
import statistics
import time

import torch

import cutlass_numba.torch
from cutlass_numba.runtime.timer import measure

DEVICE, SHRINK = ("cuda", 1) if torch.cuda.is_available() else ("cpu", 64)
PLACE = {"device": DEVICE, "dtype": torch.bfloat16}

compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)


def forward(model, x, seed):
    with torch.no_grad():
        return (model(x),)


def both_ways(model, x, seed):
    y = model(x)
    return y.detach(), *torch.autograd.grad(y, (x, *model.parameters()), seed)


def verify(name, step, want, tolerance=2**-7):
    """A few roundings to bfloat16 leave a relative error of about 2**-8."""
    for _ in range(5):  # the last takes every fast path
        for got, exact in zip(step(), want, strict=True):
            assert (got - exact).norm() < tolerance * exact.norm(), name


def peak_mebibytes(step):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def host_seconds(steps, rounds):
    """The time to queue one step, with the GPU idle."""
    times = {name: [] for name in steps}
    for name, step in [*steps.items()] * rounds:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        times[name].append(time.perf_counter() - start)
    return {name: statistics.median(own) for name, own in times.items()}


def print_times(title, steps):
    """Speeds are over the first step's."""
    peaks, seconds = {name: peak_mebibytes(step) for name, step in steps.items()}, measure(steps, rounds=11)
    first = next(iter(seconds.values()))
    host = host_seconds(steps, rounds=100 if first < 1e-3 else 5)
    print(f"\n| {title} | GPU, us | Speed | Host, us | Peak, MiB |\n|---|---|---|---|---|")
    for name, own in seconds.items():
        print(f"| {name} | {1e6 * own:.1f} | {first / own:.3f} | {1e6 * host[name]:.0f} | {peaks[name]:.0f} |")


def print_kernels(title, steps):
    for name, step in steps.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        print(f"\n{title}, {name}:")
        for event in profile.events():
            if event.device_type == torch.autograd.DeviceType.CUDA:
                print(f"{event.device_time:9.1f} us  {event.name[:90]}")


def main(description, jobs):
    """Each job takes a number of tokens, and gives a title and its steps, verified."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--profile", action="store_true", help="also list the kernels of one step, with their times")
    options, timed = parser.parse_args(), {}
    for name in options.jobs:
        torch.manual_seed(0)
        with cutlass_numba.torch.report() as decisions:
            title, steps = jobs[name](options.tokens // SHRINK)
        print(f"\n{title}: verified\n{decisions}", flush=True)
        if DEVICE == "cuda":
            print_times(torch.cuda.get_device_name(), steps)
            timed[title] = steps
    for title, steps in timed.items() if options.profile else ():  # last, as the profiler slows all later launches
        print_kernels(title, steps)
