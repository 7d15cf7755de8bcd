"""How long importing, compiling and emulating take. Each figure comes from a new process, and needs no GPU."""

import os
import subprocess
import sys
import tempfile

IMPORT = "import numpy, time; start = time.perf_counter(); import cutlass_numba; print(time.perf_counter() - start)"
RUN = """
import sys, time, numpy as np, cutlass_numba as cn
from cutlass_numba.runtime import compile_count
dtype, arch, op_class = sys.argv[1:]
a = np.random.default_rng(0).integers(-3, 4, (256, 256)).astype(dtype)
start = time.perf_counter()
plan = cn.plan(a, a, arch=arch, config=cn.GemmConfig(op_class=op_class), backend="emulator")
plan.resources  # assembles it
planned, runs = time.perf_counter(), []
for _ in range(4):
    before = time.perf_counter()
    plan(a, a)
    runs.append(time.perf_counter() - before)
print(planned - start, compile_count(), sorted(runs[1:])[1])
"""
LOOPS = {
    "SIMT, float32": ("float32", "sm_90a", "simt"),
    "mma.sync, multistage": ("float16", "sm_80", "tensorop"),
    "mma.sync, two stages": ("float16", "sm_75", "tensorop"),
    "mma.sync, int8 with prmt": ("int8", "sm_80", "tensorop"),
    "wgmma": ("float16", "sm_90a", "wgmma"),
}


def figures(code, *arguments, **variables):
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments], env=os.environ | variables, stdout=subprocess.PIPE, check=True
    )
    return list(map(float, done.stdout.split()))


print(f"import cutlass_numba, after NumPy: {1e3 * figures(IMPORT)[0]:.1f} ms\n")
print("| Main loop | Cold compile, s | Plan in a later process, s | Its compiles | Emulated 256^3, s |")
print("|---|---|---|---|---|")
for name, arguments in LOOPS.items():
    with tempfile.TemporaryDirectory() as folder:
        cold, later = (figures(RUN, *arguments, CUTLASS_NUMBA_CACHE_DIR=folder) for _ in range(2))
    print(f"| {name} | {cold[0]:.1f} | {later[0]:.2f} | {later[1]:.0f} | {later[2]:.2f} |")
