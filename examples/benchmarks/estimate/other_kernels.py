"""More kernels such as students write. They were written after the model's faults on `kernels.py` had been seen."""

import math

import numpy as np
from case import Operand, launch
from kernels import across_warp, add, copy, gather, line_sums, matrix_vector, tiled_transpose, transpose

import cutlass_numba as cn

cuda = cn.cuda
N = 3 << 23
VECTOR, MATRIX, ONE = Operand((N,)), Operand((3072, 8192)), Operand((1,))
CASES = {}


@cn.jit
def triad(x, y, z):
    if (i := cuda.grid(1)) < len(z):
        z[i] = x[i] + 3 * y[i]


@cn.jit
def fill(x, stride):
    x[cuda.grid(1) * stride] = 1


@cn.jit
def copy_in_chunks(x, y, length):
    first = cuda.grid(1) * length
    for i in range(first, first + length):
        y[i] = x[i]


@cn.jit
def split_fields(records, fields):
    i = cuda.grid(1)
    for field in cn.unroll(3):
        fields[field, i] = records[i, field]


@cn.jit
def scatter(x, index, y):
    y[index[cuda.grid(1)]] = x[cuda.grid(1)]


@cn.jit
def scatter_add(x, index, y):
    cuda.atomic.add(y, index[cuda.grid(1)], x[cuda.grid(1)])


@cn.jit
def embed(table, index, y):
    for column in range(cuda.threadIdx.x, table.shape[1], cuda.blockDim.x):
        y[cuda.blockIdx.x, column] = table[index[cuda.blockIdx.x], column]


@cn.jit
def waves(x, y):
    value = x[cuda.grid(1)]
    y[cuda.grid(1)] = math.sin(value) * math.log(1 + value * value) / (2 + math.cos(value))


@cn.jit
def outer_sum(u, v, y):
    row, column = divmod(cuda.grid(1), len(v))
    y[row, column] = u[row] + v[column]


for dtype in np.float16, np.float32, np.float64:
    CASES[f"triad in {np.dtype(dtype)}"] = launch(triad, N // 512, 512, *[Operand((N,), dtype)] * 3)
CASES["small triad"] = launch(triad, 1172, 256, *[Operand((300_000,))] * 3)
for stride in 1, 2, 16:
    CASES[f"fill with a stride of {stride}"] = launch(fill, N // 256 // stride, 256, VECTOR, then=(stride,))
for stride in 2, 8:
    CASES[f"copy with a stride of {stride}"] = launch(
        copy, N // 128 // stride, 128, VECTOR, Operand((N // stride,)), then=(stride,)
    )
for length in 4, 64:
    CASES[f"copy of {length} neighbours to a thread"] = launch(
        copy_in_chunks, N // 256 // length, 256, VECTOR, VECTOR, then=(length,)
    )
CASES["records into fields"] = launch(split_fields, N // 768, 256, Operand((N // 3, 3)), Operand((3, N // 3)))
SOME = Operand((N // 4,))
CASES["gather from a large table"] = launch(gather, N // 1024, 256, VECTOR, Operand((N // 4,), np.int32, N), SOME)
CASES["scatter"] = launch(scatter, N // 1024, 256, SOME, Operand((N // 4,), np.int32, N), VECTOR)
for bins in 100, 100_000:
    arrays = SOME, Operand((N // 4,), np.int32, bins), Operand((bins,))
    CASES[f"sums by key, in {bins:,} bins"] = launch(scatter_add, N // 1024, 256, *arrays)
CASES["embedding"] = launch(
    embed, 16384, 256, Operand((50_000, 768)), Operand((16384,), np.int32, 50_000), Operand((16384, 768))
)
for dtype in np.float32, np.float64:
    CASES[f"sines in {np.dtype(dtype)}"] = launch(waves, N // 1024, 256, *[Operand((N // 4,), dtype)] * 2)
CASES["outer sum"] = launch(outer_sum, N // 256, 256, Operand((3072,)), Operand((8192,)), MATRIX)
for dtype, side in (np.float64, 2048), (np.float16, 6144):
    square = Operand((side, side), dtype)
    CASES[f"transpose of {np.dtype(dtype)}"] = launch(
        transpose, (side // 16, side // 16), (16, 16), square, square, then=(True,)
    )
for padding in 0, 2:
    square = Operand((6144, 6144))
    CASES[f"large transpose, padded by {padding}"] = launch(
        tiled_transpose, (192, 192), (32, 8), square, square, then=(padding,)
    )


@cn.device_function
def across_block(value):
    parts, (warp, lane) = cuda.shared.array(32, np.float32), divmod(cuda.threadIdx.x, 32)
    value = across_warp(value, add)
    if lane == 0:
        parts[warp] = value
    cuda.syncthreads()
    return across_warp(parts[lane] if lane < cuda.blockDim.x // 32 else np.float32(0), add)


@cn.jit
def dot(x, y, total):
    own = np.float32(0)
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        own += x[i] * y[i]
    own = across_block(own)
    if cuda.threadIdx.x == 0:
        cuda.atomic.add(total, 0, own)


@cn.jit
def sum_in_shared(x, sums):
    total = cuda.shared.array(8, np.float32)
    if cuda.threadIdx.x < 8:
        total[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    cuda.atomic.add(total, cuda.threadIdx.x % 8, x[cuda.grid(1)])
    cuda.syncthreads()
    if cuda.threadIdx.x < 8:
        sums[cuda.blockIdx.x, cuda.threadIdx.x] = total[cuda.threadIdx.x]


@cn.jit
def rms_norm(x, y):
    row, total = cuda.blockIdx.x, np.float32(0)
    for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        total += x[row, k] * x[row, k]
    scale = 1 / math.sqrt(across_block(total) / np.float32(x.shape[1]) + 1e-6)
    for k in range(cuda.threadIdx.x, x.shape[1], cuda.blockDim.x):
        y[row, k] = x[row, k] * scale


@cn.jit
def row_maxima(x, out):
    row, top = cuda.grid(1), np.float32(-np.inf)
    for k in range(x.shape[1]):
        top = max(top, x[row, k])
    out[row] = top


@cn.jit
def running_sums(x, y):
    column, total = cuda.grid(1), np.float32(0)
    for row in range(len(x)):
        total += x[row, column]
        y[row, column] = total


@cn.jit
def bitonic_sort(x, y):
    shared, thread = cuda.shared.array(512, np.float32), cuda.threadIdx.x
    shared[thread] = x[cuda.grid(1)]
    for size in cn.unroll(1, 10):
        for level in cn.unroll(size - 1, -1, -1):
            cuda.syncthreads()
            own, other = shared[thread], shared[thread ^ 1 << level]
            cuda.syncthreads()
            shared[thread] = min(own, other) if (thread >> size ^ thread >> level) & 1 == 0 else max(own, other)
    y[cuda.grid(1)] = shared[thread]


for blocks, threads in (132, 128), (1024, 256), (N // 512, 512):
    CASES[f"dot product on {blocks} blocks"] = launch(dot, blocks, threads, VECTOR, VECTOR, ONE)
CASES["sum by shared atomics"] = launch(sum_in_shared, N // 1024, 256, SOME, Operand((N // 1024, 8)))
CASES["RMS norm"] = launch(rms_norm, 3072, 512, MATRIX, MATRIX)
CASES["maxima of short rows"] = launch(row_maxima, 1536, 256, Operand((N // 64, 64)), Operand((N // 64,)))
CASES["maxima of long rows"] = launch(row_maxima, 192, 128, Operand((N // 1024, 1024)), Operand((N // 1024,)))
CASES["sums of the columns of a small matrix"] = launch(
    line_sums, 16, 64, Operand((1024, 1024)), Operand((1024,)), then=(False,)
)
CASES["wide matrix times vector"] = launch(matrix_vector, 768, 128, MATRIX, Operand((8192,)), Operand((3072,)))
CASES["running sums"] = launch(running_sums, 256, 128, *[Operand((768, 32768))] * 2)
CASES["bitonic sort"] = launch(bitonic_sort, N // 2048, 512, SOME, SOME)


@cn.jit
def convolve(x, taps, y):
    i, total = cuda.grid(1), np.float32(0)
    for k in range(len(taps)):
        total += x[i + k] * taps[k]
    y[i] = total


@cn.jit
def laplace(x, y):
    k, j, i = cuda.grid(3)
    if 0 < i < x.shape[0] - 1 and 0 < j < x.shape[1] - 1 and 0 < k < x.shape[2] - 1:
        near = x[i - 1, j, k] + x[i + 1, j, k] + x[i, j - 1, k] + x[i, j + 1, k] + x[i, j, k - 1] + x[i, j, k + 1]
        y[i, j, k] = near - 6 * x[i, j, k]


@cn.jit
def pool(x, y):
    j, i = cuda.grid(2)
    y[i, j] = max(max(x[2 * i, 2 * j], x[2 * i, 2 * j + 1]), max(x[2 * i + 1, 2 * j], x[2 * i + 1, 2 * j + 1]))


@cn.jit
def plain_product(a, b, d):
    column, row = cuda.grid(2)
    total = d.dtype.type(0)
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    d[row, column] = total


@cn.jit
def sparse_product(values, columns, x, y):
    row, total = cuda.grid(1), np.float32(0)
    for k in range(len(values)):
        total += values[k, row] * x[columns[k, row]]
    y[row] = total


@cn.jit
def collatz(counts):
    value, steps = np.int64(cuda.grid(1) + 1), 0
    while value != 1:
        value, steps = 3 * value + 1 if value % 2 else value // 2, steps + 1
    counts[cuda.grid(1)] = steps


CASES["convolution with 33 taps"] = launch(convolve, N // 1024, 256, Operand((N // 4 + 32,)), Operand((33,)), SOME)
CASES["Laplacian in three dimensions"] = launch(laplace, (10, 80, 160), (32, 4, 2), *[Operand((320, 320, 320))] * 2)
CASES["pooling"] = launch(pool, (128, 192), (32, 8), MATRIX, Operand((1536, 4096)))
for dtype, side in (np.float32, 1536), (np.float64, 768):
    CASES[f"plain product in {np.dtype(dtype)}"] = launch(
        plain_product, (side // 16, side // 16), (16, 16), *[Operand((side, side), dtype)] * 3
    )
ROWS = 1 << 19
CASES["sparse matrix times vector"] = launch(
    sparse_product, ROWS // 256, 256, Operand((16, ROWS)), Operand((16, ROWS), np.int32, ROWS), *[Operand((ROWS,))] * 2
)
CASES["Collatz"] = launch(collatz, 8192, 128, Operand((1 << 20,), np.int32))
