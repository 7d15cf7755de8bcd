"""The emulator's counts beside Nsight Compute's, kernel by kernel. It needs a GPU and `ncu`."""

import csv
import subprocess
import sys

import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
METRICS = {
    "instructions": ["smsp__inst_executed.sum"],
    "conflicts": [f"l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_{op}.sum" for op in ("ld", "st")],
    "sectors": [f"l1tex__t_sectors_pipe_lsu_mem_global_op_{op}.sum" for op in ("ld", "st")],
}


def aligned(shape, dtype):
    """As an allocation on a GPU is."""
    raw = np.zeros(np.prod(shape) * np.dtype(dtype).itemsize + 256, np.uint8)
    return raw[-raw.ctypes.data % 256 :][: raw.size - 256].view(dtype).reshape(shape)


def transpose(padding, dtype):
    @cn.jit
    def kernel(x, y):
        tile, i, j = cuda.shared.array((32, 32 + padding), dtype), cuda.threadIdx.y, cuda.threadIdx.x
        tile[i, j] = x[i, j]
        cuda.syncthreads()
        y[i, j] = tile[j, i]

    return lambda: kernel[1, (32, 32)](aligned((32, 32), dtype), aligned((32, 32), dtype))


def copy(stride):
    @cn.jit
    def kernel(x, y):
        y[cuda.threadIdx.x] = x[cuda.threadIdx.x * stride]

    return lambda: kernel[1, 256](aligned(256 * stride, np.float32), aligned(256, np.float32))


def gemm(dtype, op_class, k):
    config, a = cn.GemmConfig(op_class=op_class, threadblock=(64, 64, k), stages=2, split_k=1), aligned((64, 64), dtype)
    return lambda: cn.gemm(a, a, config=config)


KERNELS = {
    "transpose, float32": transpose(0, np.float32),
    "transpose, float32, padded": transpose(1, np.float32),
    "transpose, float64": transpose(0, np.float64),
    "transpose, float32, padded by 2": transpose(2, np.float32),
    "copy": copy(1),
    "copy, stride 5": copy(5),
    "GEMM, SIMT": gemm(np.float32, "simt", 16),
    "GEMM, mma.sync": gemm(np.float16, "tensorop", 32),
}

if sys.argv[1:]:  # under ncu
    for run in KERNELS.values():
        run()
    sys.exit()

names = ",".join(name for group in METRICS.values() for name in group)
command = [
    "ncu",
    "--clock-control",
    "none",
    "--csv",
    "--page",
    "raw",
    "--metrics",
    names,
    sys.executable,
    __file__,
    "run",
]
lines = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.splitlines()
rows = list(csv.DictReader(line for line in lines if line.startswith('"')))[1:]
print(
    "| Kernel | Instructions: PTX | SASS | Conflicts: emulator | ncu | Sectors: emulator | ncu |\n" + "|---" * 7 + "|"
)
for (name, run), row in zip(KERNELS.items(), rows, strict=True):
    with cn.emulator.profile() as report:
        run()
    ours = report.instructions.total(), report.bank_conflicts, report.global_sectors
    theirs = [sum(int(row[metric].replace(",", "")) for metric in group) for group in METRICS.values()]
    print(f"| {name} | " + " | ".join(f"{x:,} | {y:,}" for x, y in zip(ours, theirs, strict=True)) + " |")
