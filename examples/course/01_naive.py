# %% [markdown]
# # 1. One thread for each result
#
# `D = A @ B` is a dot product for every element of D, and none depends on another. So the first kernel gives each to
# a thread. Threads come in blocks, and the hardware runs them 32 at a time, as a *warp*.
#
# With no GPU, the kernel's PTX runs on an emulator, lane by lane. Either way you can count what it does.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
DTYPE, B_ORDER = np.float32, "C"

# %% [markdown]
# A matrix is a line of memory. In row-major order, neighbours in a row are adjacent, and those in a column are a whole
# row apart. The numbers are offsets; the colours matter from lesson 5 on.

# %%
picture = cn.viz.layout(cn.layout.RowMajor.packed((8, 16)), (8, 16))
print("Picture:", picture.save("01_naive.svg"))
picture


# %%
@cn.jit
def naive(a, b, d):
    row = cuda.blockIdx.x * 32 + cuda.threadIdx.x
    column = cuda.blockIdx.y * 8 + cuda.threadIdx.y
    if row < d.shape[0] and column < d.shape[1]:
        total = np.float32(0)
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, column]
        d[row, column] = total


def multiply(a, b, d):
    naive[(-(-d.shape[0] // 32), -(-d.shape[1] // 8)), (32, 8)](a, b, d)


# %% [markdown]
# Memory is read in *sectors* of 32 bytes, however few of them are wanted. The report counts them by line. Compare the
# total with the least that could serve: each sector of A, B and D once. The next three lessons close that gap.

# %%
rng = np.random.default_rng(0)
a, b, d = rng.standard_normal((3, 64, 64), DTYPE)
with cn.emulator.profile() as report:
    multiply(a, b, d)
cn.testing.assert_gemm_close(d, a, b)
print(report)
print(f"Sectors: {report.global_sectors:,}, where {3 * a.nbytes // 32:,} would do")

# %% [markdown]
# ## Exercise
#
# This kernel's blocks are a line of 256 threads, and it numbers the elements of D row by row. It works at 16 x 16, and
# fails at most other sizes. Read the error, and repair it.


# %%
@cn.jit
def exercise(a, b, d):
    row, column = divmod(cuda.blockIdx.x * 256 + cuda.threadIdx.x, d.shape[1])
    total = np.float32(0)
    for k in range(a.shape[1]):
        total += a[row, k] * b[k, column]
    d[row, column] = total


def check(kernel):
    try:
        with cn.options(backend="emulator"):
            for m, n, k in (16, 16, 16), (19, 30, 7), (1, 1, 1):
                a, b, d = (rng.standard_normal(shape, DTYPE) for shape in ((m, k), (k, n), (m, n)))
                kernel[-(-m * n // 256), 256](a, b, d)
                cn.testing.assert_gemm_close(d, a, b)
    except (AssertionError, cn.Error) as error:
        return print("Exercise: not yet:", error)
    print("Exercise: solved")


check(exercise)
