"""Kernels such as students write. The estimate is checked on these, and never fitted on them."""

import math

import numpy as np
from case import Operand, launch

import cutlass_numba as cn

cuda = cn.cuda
N, SIDE = 1 << 24, 4096
VECTOR, MATRIX, ROW = Operand((N,)), Operand((SIDE, SIDE)), Operand((SIDE,))
CASES = {}


@cn.jit
def copy(x, y, stride):
    y[cuda.grid(1)] = x[cuda.grid(1) * stride]


@cn.jit
def wide_copy(x, y):
    at = 16 * np.int64(cuda.grid(1))
    words = cn.arch.global_load(cn.pointer_to(x).offset_bytes(at), 16)
    cn.arch.global_store(cn.pointer_to(y).offset_bytes(at), words, 16)


@cn.jit
def saxpy(x, y):
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        y[i] = 2 * x[i] + y[i]


@cn.jit
def gather(x, index, y):
    y[cuda.grid(1)] = x[index[cuda.grid(1)]]


@cn.jit
def gelu(x, y):
    value = x[cuda.grid(1)]
    y[cuda.grid(1)] = value * (1 + math.tanh(0.7978845608 * (value + 0.044715 * value * value * value))) / 2


CASES["copy"] = launch(copy, N // 256, 256, VECTOR, VECTOR, then=(1,))
CASES["copy of bytes"] = launch(copy, N // 256, 256, Operand((N,), np.int8), Operand((N,), np.int8), then=(1,))
CASES["copy in blocks of 32"] = launch(copy, N // 32, 32, VECTOR, VECTOR, then=(1,))
CASES["copy of 16 bytes to a thread"] = launch(wide_copy, N // 1024, 256, VECTOR, VECTOR)
CASES["copy of every 4th"] = launch(copy, N // 1024, 256, VECTOR, Operand((N // 4,)), then=(4,))
CASES["copy of every 32nd"] = launch(copy, N // 8192, 256, VECTOR, Operand((N // 32,)), then=(32,))
CASES["small copy"] = launch(copy, 256, 256, Operand((1 << 16,)), Operand((1 << 16,)), then=(1,))
CASES["saxpy on a full grid"] = launch(saxpy, 132 * 8, 256, VECTOR, VECTOR)
CASES["saxpy on 16 blocks"] = launch(saxpy, 16, 256, Operand((N // 8,)), Operand((N // 8,)))
CASES["gelu"] = launch(gelu, N // 256, 256, VECTOR, VECTOR)
CASES["gather"] = launch(
    gather, N // 1024, 256, Operand((N // 8,)), Operand((N // 4,), np.int32, N // 8), Operand((N // 4,))
)
CASES["gather from a small table"] = launch(gather, N // 256, 256, ROW, Operand((N,), np.int32, SIDE), VECTOR)


@cn.jit
def transpose(x, y, reads_rows: cn.Constant):
    i, j = cuda.grid(2)
    if reads_rows:
        y[i, j] = x[j, i]
    else:
        y[j, i] = x[i, j]


@cn.jit
def tiled_transpose(x, y, padding: cn.Constant):
    tile = cuda.shared.array((32, 32 + padding), np.float32)
    i, j, top, left = cuda.threadIdx.y, cuda.threadIdx.x, 32 * cuda.blockIdx.y, 32 * cuda.blockIdx.x
    for down in cn.unroll(0, 32, 8):
        tile[i + down, j] = x[top + i + down, left + j]
    cuda.syncthreads()
    for down in cn.unroll(0, 32, 8):
        y[left + i + down, top + j] = tile[j, i + down]


for name, reads_rows in ("rows", True), ("columns", False):
    CASES[f"transpose that reads {name}"] = launch(transpose, (128, 512), (32, 8), MATRIX, MATRIX, then=(reads_rows,))
for name, padding in ("padded", 1), ("plain", 0):
    CASES[f"transpose by {name} tiles"] = launch(tiled_transpose, (128, 128), (32, 8), MATRIX, MATRIX, then=(padding,))


@cn.device_function
def across_warp(value, combine):
    for distance in 16, 8, 4, 2, 1:
        value = combine(value, cuda.shfl_xor_sync(0xFFFFFFFF, value, distance))
    return value


@cn.device_function
def add(x, y):
    return x + y


@cn.jit
def tree_sum(x, sums, interleaves: cn.Constant):
    shared, thread = cuda.shared.array(256, np.float32), cuda.threadIdx.x
    shared[thread] = x[cuda.grid(1)]
    for level in cn.unroll(8):
        cuda.syncthreads()
        distance = 1 << level if interleaves else 128 >> level
        if thread % (2 * distance) == 0 if interleaves else thread < distance:
            shared[thread] += shared[thread + distance]
    if thread == 0:
        sums[cuda.blockIdx.x] = shared[0]


@cn.jit
def shuffle_sum(x, total):
    own = np.float32(0)
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        own += x[i]
    own = across_warp(own, add)
    if cuda.threadIdx.x % 32 == 0:
        cuda.atomic.add(total, 0, own)


@cn.jit
def atomic_sum(x, total):
    cuda.atomic.add(total, 0, x[cuda.grid(1)])


@cn.jit
def line_sums(x, sums, of_rows: cn.Constant):
    line, total = cuda.grid(1), np.float32(0)
    for k in range(len(x)):
        total += x[line, k] if of_rows else x[k, line]
    sums[line] = total


@cn.jit
def matrix_vector(a, x, y):
    row, total = cuda.grid(1) // 32, np.float32(0)
    for k in range(cuda.threadIdx.x % 32, len(x), 32):
        total += a[row, k] * x[k]
    total = across_warp(total, add)
    if cuda.threadIdx.x % 32 == 0:
        y[row] = total


@cn.jit
def histogram(x, counts, in_shared: cn.Constant):
    own = cuda.shared.array(256, np.int32)
    own[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        cuda.atomic.add(own if in_shared else counts, x[i], 1)
    cuda.syncthreads()
    cuda.atomic.add(counts, cuda.threadIdx.x, own[cuda.threadIdx.x])


@cn.jit
def scan(x, y):
    shared, thread = cuda.shared.array((2, 1024), np.float32), cuda.threadIdx.x
    value = x[cuda.grid(1)]
    for level in cn.unroll(10):
        shared[level % 2, thread] = value
        cuda.syncthreads()
        if thread >= 1 << level:
            value += shared[level % 2, thread - (1 << level)]
    y[cuda.grid(1)] = value


for name, interleaves in ("an interleaved", True), ("a halving", False):
    CASES[f"sum by {name} tree"] = launch(tree_sum, N // 256, 256, VECTOR, Operand((N // 256,)), then=(interleaves,))
CASES["sum by atomics"] = launch(atomic_sum, 1024, 256, Operand((1 << 18,)), ROW)
CASES["sum by shuffles"] = launch(shuffle_sum, 132 * 4, 256, VECTOR, ROW)
for name, of_rows in ("row", True), ("column", False):
    CASES[f"sums, a thread to a {name}"] = launch(line_sums, SIDE // 128, 128, MATRIX, ROW, then=(of_rows,))
CASES["matrix times vector"] = launch(matrix_vector, SIDE // 8, 256, MATRIX, ROW, ROW)
CASES["scan"] = launch(scan, N // 1024, 1024, VECTOR, VECTOR)
for name, in_shared in ("global", False), ("shared", True):
    arrays = Operand((N // 4,), np.int32, 256), Operand((256,), np.int32)
    CASES[f"histogram in {name} memory"] = launch(histogram, 132 * 4, 256, *arrays, then=(in_shared,))


@cn.jit
def stencil(x, y, radius: cn.Constant):
    j, i = cuda.grid(2)
    if radius <= i < len(x) - radius and radius <= j < len(x) - radius:
        near = [
            x[i + down - radius, j + across - radius] for down, across in np.ndindex(2 * radius + 1, 2 * radius + 1)
        ]
        y[i, j] = sum(near) * (1 / len(near))


@cn.jit
def softmax(x, y):
    row, lane = divmod(cuda.grid(1), 32)
    top, total = np.float32(-np.inf), np.float32(0)
    for k in range(lane, x.shape[1], 32):
        top = max(top, x[row, k])
    top = across_warp(top, max)
    for k in range(lane, x.shape[1], 32):
        total += math.exp(x[row, k] - top)
    total = across_warp(total, add)
    for k in range(lane, x.shape[1], 32):
        y[row, k] = math.exp(x[row, k] - top) / total


@cn.jit
def layer_norm(x, y):
    row, lane = divmod(cuda.grid(1), 32)
    own = [x[row, lane + k] for k in cn.unroll(0, 1024, 32)]
    mean = across_warp(sum(own), add) / 1024
    scale = 1 / math.sqrt(across_warp(sum([(value - mean) ** 2 for value in own]), add) / 1024 + 1e-5)
    for k, value in enumerate(own):
        y[row, lane + 32 * k] = (value - mean) * scale


@cn.jit
def gravity(position, force):
    i, total = cuda.grid(1), position.dtype.type(0)
    own = [position[i, axis] for axis in cn.unroll(3)]
    for j in range(len(position)):
        total += 1 / math.sqrt(sum([(position[j, axis] - own[axis]) ** 2 for axis in cn.unroll(3)]) + 0.01)
    force[i] = total


@cn.jit
def mandelbrot(counts):
    j, i = cuda.grid(2)
    c = np.float32(j) / 1400 - 2, np.float32(i) / 1600 - 1.28
    x, y, turns = np.float32(0), np.float32(0), 0
    while turns < 256 and x * x + y * y < 4:
        x, y, turns = x * x - y * y + c[0], 2 * x * y + c[1], turns + 1
    counts[i, j] = turns


for radius in 1, 3:
    CASES[f"stencil of radius {radius}"] = launch(stencil, (128, 512), (32, 8), MATRIX, MATRIX, then=(radius,))
for rows, columns in (4096, 4096), (32768, 512):
    CASES[f"softmax of {rows} x {columns}"] = launch(softmax, rows // 8, 256, *[Operand((rows, columns))] * 2)
CASES["layer norm"] = launch(layer_norm, 2048, 256, *[Operand((16384, 1024))] * 2)
for dtype in np.float64, np.float32:
    arrays = Operand((16384, 3), dtype), Operand((16384,), dtype)
    CASES[f"gravity in {np.dtype(dtype)}"] = launch(gravity, 128, 128, *arrays, rotates=False)
CASES["Mandelbrot"] = launch(mandelbrot, (128, 512), (32, 8), MATRIX)
