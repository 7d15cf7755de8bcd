"""The rates and latencies of arithmetic and of tensor cores."""

import numpy as np
from case import Operand, launch

import cutlass_numba as cn
from micro.common import KIB, RESULTS, SMS, keep

cuda, arch = cn.cuda, cn.arch
CASES = {}


@cn.jit
def arithmetic(x, out, instruction, chains: cn.Constant):
    values = cn.Fragment.of(x.dtype, [x[cuda.threadIdx.x + 32 * i] for i in cn.unroll(chains)])
    for _ in cn.rolled(128):
        for i in cn.unroll(64):
            values[i % chains] = instruction(values[i % chains], values[(i + 1) % chains])
    keep(out, np.int32(sum(values)))


TYPES = {"f": np.float32, "d": np.float64, "r": np.int32, "l": np.int64}
INSTRUCTIONS = {
    "fma.f32": ("f", "fma.rn.f32 $0, $1, $2, $2;"),
    "fma.f64": ("d", "fma.rn.f64 $0, $1, $2, $2;"),
    "fma.f16x2": ("r", "fma.rn.f16x2 $0, $1, $2, $2;"),
    "mad.s32": ("r", "mad.lo.s32 $0, $1, $2, $2;"),
    "add.s32": ("r", "add.s32 $0, $1, $2;"),
    "prmt": ("r", "prmt.b32 $0, $1, $2, $2;"),
    "ex2": ("f", "ex2.approx.ftz.f32 $0, $1;"),
    "cvt.f32.s32": ("r", "cvt.rn.f32.s32 $0, $1;"),
    "cvt.f16x2.f32": ("r", "cvt.rn.f16x2.f32 $0, $1, $2;"),
    "sqrt.f32": ("f", "abs.f32 $0, $1; sqrt.rn.f32 $0, $0;"),
    "div.f32": ("f", "div.rn.f32 $0, 0f40400000, $1;"),
    "div.f64": ("d", "div.rn.f64 $0, 0d4008000000000000, $1;"),
    "div.s32": ("r", "div.s32 $0, $1, $2;"),
    "div.s64": ("l", "{ .reg .b64 t; and.b64 t, $1, 255; or.b64 t, t, 1; div.s64 $0, 1000003, t; }"),
    "shfl": ("r", "shfl.sync.bfly.b32 $0, $1, 1, 31, -1;"),
}
for name, (letter, text) in INSTRUCTIONS.items():
    instruction = cn.inline_ptx(text, f"={letter},{letter},{letter}", results=TYPES[letter])
    arrays = Operand((1024,), TYPES[letter]), RESULTS
    CASES[f"rate of {name}"] = launch(arithmetic, SMS * 4, 256, *arrays, then=(instruction, 8), rotates=False)
    if name in ("fma.f32", "fma.f64", "ex2", "shfl", "sqrt.f32", "div.f32", "div.f64", "div.s32", "div.s64"):
        CASES[f"latency of {name}"] = launch(arithmetic, 1, 32, *arrays, then=(instruction, 1), rotates=False)


@cn.jit
def short_loop(x, out, trips):
    value = x[cuda.threadIdx.x]
    for _ in cn.rolled(trips):
        value *= value
    keep(out, np.int32(value))


for name, blocks, threads in ("latency", 1, 32), ("rate", SMS * 8, 256):
    arrays = Operand((1024,)), RESULTS
    CASES[f"{name} of a loop"] = launch(short_loop, blocks, threads, *arrays, then=(np.int32(4096),), rotates=False)


fma = cn.inline_ptx("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", results=np.float32)


@cn.device_function
def outer_products(x, out):
    """Every multiply-add reads three different registers."""
    u, v = [[x[cuda.threadIdx.x + first + 32 * i] for i in cn.unroll(8)] for first in (0, 256)]
    totals = cn.Fragment(np.float32, 64)
    for _ in cn.rolled(64):
        for i in cn.unroll(256):
            totals[i % 64] = fma(u[(i + i // 64) % 8], v[i // 8 % 8], totals[i % 64])
    keep(out, np.int32(sum(totals)))


for name, min_blocks in ("on three registers", None), ("with spills", 4):
    kernel = cn.jit(outer_products, max_threads=256, min_blocks=min_blocks)
    CASES[f"rate of fma.f32 {name}"] = launch(kernel, SMS * 2, 256, Operand((1024,)), RESULTS, rotates=False)


@cn.jit(min_blocks=2, max_threads=256)
def fed_products(x, out, width: cn.Constant):
    """The same, on numbers that come from shared memory, `width` to a load."""
    shared, totals = cn.shared_memory().cast(np.float32), cn.Fragment(np.float32, 64)
    for at in cn.unroll(0, 1024, 256):
        shared[at + cuda.threadIdx.x] = x[at + cuda.threadIdx.x]
    cuda.syncthreads()
    for trip in cn.rolled(np.int32(128)):
        source = shared + (cuda.threadIdx.x % 8 * width + trip % 4 * 4)
        for k in cn.unroll(0, 512, 128):
            loaded = [value for at in cn.unroll(k, k + 128, 8 * width) for value in (source + at).load(width)]
            for i in cn.unroll(64):
                totals[i] = fma(loaded[i % 8], loaded[8 + i // 8], totals[i])
    keep(out, np.int32(sum(totals)))


for width in 1, 4:
    CASES[f"rate of fma.f32 beside loads of {4 * width} bytes"] = launch(
        fed_products, SMS * 2, 256, Operand((1024,)), RESULTS, shared_bytes=4 * KIB, then=(width,), rotates=False
    )


@cn.jit
def mma(x, out, atom, chains: cn.Constant):
    source = cn.pointer_to(x).cast(atom.a_dtype) + 16 * cuda.threadIdx.x
    a = [cn.Fragment.of(atom.a_dtype, [source[i + j] for i in cn.unroll(atom.a_registers)]) for j in cn.unroll(4)]
    b = [cn.Fragment.of(atom.b_dtype, [source[i + j] for i in cn.unroll(atom.b_registers)]) for j in cn.unroll(8, 12)]
    totals = [cn.Fragment(atom.c_dtype, atom.c_registers) for _ in cn.unroll(chains)]
    for _ in cn.rolled(256):
        for i in cn.unroll(16):
            atom(totals[i % chains], a[i % 4], b[i // 4])
    keep(out, np.int32(sum([total[0] for total in totals])))


MULTIPLIED = {
    "f16": (np.float16, np.float32, None),
    "tf32": (np.float32, np.float32, "tf32"),
    "s8": (np.int8, np.int32, None),
    "e4m3": (cn.float8_e4m3fn, np.float32, None),
    "f64": (np.float64, np.float64, None),
}
for name, (dtype, accumulator, math) in MULTIPLIED.items():
    arrays = Operand((64 * KIB,), dtype), RESULTS
    atoms = sorted(arch.mma_atoms(dtype, dtype, accumulator, math, "sm_90a"), key=lambda atom: np.prod(atom.shape))
    CASES[f"rate of mma {name}"] = launch(mma, SMS, 256, *arrays, then=(atoms[-1], 16), rotates=False)
    if name == "f64":
        CASES["rate of the smallest mma f64"] = launch(mma, SMS, 256, *arrays, then=(atoms[0], 16), rotates=False)
    if name == "f16":
        CASES["rate of mma from one warp"] = launch(mma, SMS, 128, *arrays, then=(atoms[-1], 16), rotates=False)
        CASES["latency of mma"] = launch(mma, 1, 32, *arrays, then=(atoms[-1], 1), rotates=False)


@cn.jit(max_threads=256)
def wgmma(x, out, atom, descriptor, in_a_group: cn.Constant, unfinished: cn.Constant):
    shared, totals = cn.shared_memory(), cn.Fragment(atom.c_dtype, atom.c_registers)
    for at in range(16 * cuda.threadIdx.x, 64 * KIB, 16 * cuda.blockDim.x):
        arch.shared_store(shared.offset_bytes(at), arch.global_load(cn.pointer_to(x).offset_bytes(at), 16), 16)
    arch.fence_async_proxy()
    cuda.syncthreads()
    from_a = shared.offset_bytes(32 * KIB + arch.warp_index() // 4 * 8 * KIB)
    for _ in cn.rolled(256):
        arch.wgmma_fence()
        for k in cn.unroll(0, in_a_group * atom.shape[2], atom.shape[2]):
            atom(totals, descriptor(from_a, 0, k), descriptor(shared, 0, k))
        arch.wgmma_commit()
        arch.wgmma_wait(unfinished)
        arch.pin_registers(totals)
    arch.wgmma_wait(0)
    arch.pin_registers(totals)
    keep(out, np.int32(totals[0]))


def wgmma_case(name, n, blocks=SMS, threads=256, in_a_group=4, unfinished=1):
    dtype, accumulator = map(np.dtype, MULTIPLIED[name][:2])
    tile = cn.layout.SwizzledTile((128 // dtype.itemsize, 256), 8 * dtype.itemsize)
    atom = arch.WgmmaAtom(n, dtype, dtype, accumulator, math=MULTIPLIED[name][2])
    then = atom, arch.MatrixDescriptor(tile, k_major=True), in_a_group, unfinished
    arrays = Operand((64 * KIB,), dtype), RESULTS
    return launch(wgmma, blocks, threads, *arrays, shared_bytes=64 * KIB, then=then, rotates=False)


for name in "f16", "tf32", "s8", "e4m3":
    CASES[f"rate of wgmma {name}"] = wgmma_case(name, 256)
for n in 16, 64, 128:
    CASES[f"rate of wgmma with n={n}"] = wgmma_case("f16", n)
CASES["rate of wgmma on one multiprocessor"] = wgmma_case("f16", 256, blocks=1)
CASES["rate of wgmma from one warpgroup"] = wgmma_case("f16", 128, threads=128)
CASES["latency of wgmma"] = wgmma_case("f16", 64, blocks=1, threads=128, in_a_group=1, unfinished=0)
