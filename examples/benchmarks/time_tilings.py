"""Times many tilings of many problems on this GPU, beside cuBLAS, for `fit_cost_model.py`.

python examples/benchmarks/random_suite.py --seed 100 --count 24 > suite.json
python examples/benchmarks/time_tilings.py suite.json timings.csv --compile-seconds 60

Kernels take longer to compile than to time. So a few of each problem's likely tilings are compiled, on every core, and
each problem is then timed with all the compiled kernels that might suit it.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import os
import random
import time
from dataclasses import replace

import cutlass_numba as cn
from cutlass_numba.device.choice import Machine, hierarchies
from cutlass_numba.device.planner import Planner
from cutlass_numba.device.problem import NOTHING_FUSED, Settings, lower
from cutlass_numba.device.schedule import build_schedule
from cutlass_numba.runtime import select_backend
from cutlass_numba.runtime.backends.offline import OfflineBackend, placeholder

PROBLEM_FIELDS = "gpu", "group", "dtype", "math", "a", "b", "m", "n", "k"
SHAPE_FIELDS = "tile_m", "tile_n", "tile_k", "warp_m", "warp_n", "down", "across", "deep"
TILING_FIELDS = "op_class", "swapped", *SHAPE_FIELDS, "stages", "split_k"
CIRCLES = 1, 4, 20, 60, 200  # how many of the best a tiling is drawn from, in each round of compiles
POOL_BYTES = 2**31  # of random operands, which calls go round so that nothing is in the cache


def strides(rows, columns, layout):
    return (columns, 1) if layout == "row" else (1, rows)


def kernel_of(hierarchy):
    """Equal where one compiled kernel serves."""
    return repr((hierarchy.form, replace(hierarchy.config, split_k=min(2, hierarchy.config.split_k))))


class Case:
    """One problem, with no data."""

    def __init__(self, record, backend):
        self.record = {"gpu": backend.device_name, "a": "row", "b": "row", "math": None} | record
        self.backend, self.machine = backend, Machine.of(backend, backend.target)
        m, n, k = self.sizes = [record[side] for side in "mnk"]
        self.strides = strides(m, k, self.record["a"]), strides(k, n, self.record["b"])
        a = placeholder((m, k), self.strides[0], record["dtype"], "a", 1 << 44)
        b = placeholder((k, n), self.strides[1], record["dtype"], "b", 2 << 44)
        planner = Planner(Settings(math=self.record["math"], backend=backend))
        self.arguments = planner.arguments(a, b, None, 1, 1, None, NOTHING_FUSED)
        self.problem = lower(self.arguments, self.arguments.slots())

    def best(self, count):
        problem = self.problem
        ranked = hierarchies(problem.form, problem.extent, cn.GemmConfig(), self.machine, problem.alignments)
        return list(itertools.islice(ranked, count))

    def row(self, config, seconds):
        """cuBLAS has no `config`."""
        tiling = "cublas", *[0] * (len(TILING_FIELDS) - 1)
        if config is not None:
            shapes = *config.threadblock, *config.warp[:2], *config.cluster
            tiling = config.op_class, int(config.swap_operands), *shapes, config.stages, config.split_k
        return [*map(self.record.get, PROBLEM_FIELDS), *tiling, f"{seconds * 1e6:.3f}"]


def compile_some(records, properties, deadline, compiled):
    rng, backend = random.Random(0), OfflineBackend(*properties)
    cases = [Case(record, backend) for record in records]
    for circle, case in itertools.product(CIRCLES * 4, cases):
        if time.time() > deadline:
            return
        known = compiled.copy()
        if others := [x for x in case.best(circle) if kernel_of(x) not in known]:
            hierarchy = rng.choice(others)
            compiled[kernel_of(hierarchy)] = True
            build_schedule(case.problem, hierarchy, backend)


class Bench:
    def __init__(self, torch):
        self.torch, self.pools = torch, {}
        self.results = torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")
        self.workspace = torch.empty(POOL_BYTES, dtype=torch.uint8, device="cuda")
        self.one = torch.ones((), device="cuda")

    def pool(self, name):
        if name not in self.pools:
            dtype = getattr(self.torch, name)
            drawn = dtype if dtype.itemsize > 1 else self.torch.bfloat16
            values = self.torch.randn(POOL_BYTES // dtype.itemsize, device="cuda", dtype=drawn)
            self.pools[name] = (values * (30 if name == "int8" else 1)).to(dtype)
        return self.pools[name]

    def operands(self, case):
        """Sets of a, b and d, which together are twice the L2 cache unless they are very small."""
        (m, n, k), pool = case.sizes, self.pool(case.record["dtype"])
        results = self.results.view(getattr(self.torch, str(case.problem.outputs[0].dtype)))
        a_size, b_size, d_size = (-(-size // 512) * 512 for size in (m * k, k * n, m * n))
        count = 2 * case.backend.l2_bytes // ((a_size + b_size + d_size) * pool.itemsize) + 1
        return [
            (
                pool.as_strided((m, k), case.strides[0], i * (a_size + b_size)),
                pool.as_strided((k, n), case.strides[1], i * (a_size + b_size) + a_size),
                results.as_strided((m, n), (n, 1), i * d_size),
            )
            for i in range(min(count, 256))
        ]

    def ours(self, case, hierarchy):
        schedule, stream = build_schedule(case.problem, hierarchy, case.backend), cn.timer.timing_stream()
        slots, workspace = case.arguments.slots(), self.workspace.data_ptr()

        def run(a, b, d):
            values = [workspace, *case.arguments.inputs, d.data_ptr()]
            values[slots.a], values[slots.b] = a.data_ptr(), b.data_ptr()
            for phase in schedule.phases:
                phase.launch.run(values, stream)

        return run

    def cublas(self, a, b, d):
        if a.dtype == self.torch.int8:
            return self.torch._int_mm(a, b, out=d)
        if a.itemsize == 1:
            return self.torch._scaled_mm(a, b, self.one, self.one, out_dtype=d.dtype, out=d)
        return self.torch.mm(a, b, out=d)

    def check(self, contestants, a, b, d):
        """Some rows of each one's result, the last among them, must be near those of a product in double."""
        torch = self.torch
        wide = torch.complex128 if a.is_complex() else torch.float64
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.ExternalStream(cn.timer.timing_stream())):
            rows = torch.linspace(0, len(a) - 1, 24, device="cuda").round().long()
            expected = a.to(wide)[rows] @ b.to(wide)
            for config, run in contestants.items():
                d.fill_(99)
                run(a, b, d)
                assert (d[rows].to(wide) - expected).abs().max() <= expected.abs().max() / 100, config

    def race(self, case, likely):
        contestants, operands = {x.config: self.ours(case, x) for x in likely}, self.operands(case)
        self.check(contestants, *operands[0])
        self.torch.backends.cuda.matmul.allow_tf32 = case.record["math"] == "tf32"
        calls = max(2, min(16, int(2e11 / (case.problem.m * case.problem.n * case.problem.k))))
        # Rounds go back and forth, so in an even number a falling clock slows all alike.
        seconds = cn.timer.measure(contestants | {None: self.cublas}, operands, rounds=4, calls=calls)
        return [case.row(*item) for item in seconds.items()]


def some_of(ranked, count):
    """The best two thirds of `count`, and others at random, since the model may be wrong about them."""
    best, others = ranked[: count * 2 // 3], ranked[count * 2 // 3 :]
    return best + random.sample(others, min(len(others), count - len(best)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=argparse.FileType())
    parser.add_argument("output")
    parser.add_argument("--compile-seconds", type=float, default=120)
    parser.add_argument("--most", type=int, default=24, help="tilings for each problem")
    flags = parser.parse_args()
    records, deadline = json.load(flags.suite)["records"], time.time() + flags.compile_seconds

    backend, context = select_backend("gpu", ()), multiprocessing.get_context("spawn")
    properties = backend.device_name, backend.target, backend.multiprocessors, backend.l2_bytes
    compiled, cores = context.Manager().dict(), os.cpu_count()
    shares = [(records[i::cores], properties, deadline, compiled) for i in range(cores)]
    workers = [context.Process(target=compile_some, args=share) for share in shares]
    for worker in workers:
        worker.start()

    import torch

    bench, cases = Bench(torch), [Case(record, backend) for record in records]
    candidates = [case.best(2 * max(CIRCLES)) for case in cases]
    for worker in workers:
        worker.join()
    compiled = compiled.copy()
    with open(flags.output, "w", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow([*PROBLEM_FIELDS, *TILING_FIELDS, "us"])
        for case, own in zip(cases, candidates, strict=True):
            writer.writerows(bench.race(case, some_of([x for x in own if kernel_of(x) in compiled], flags.most)))


if __name__ == "__main__":
    main()
