# %% [markdown]
# # 3. Coalescing
#
# In NumPy, walking along a row is faster than walking down a column, because what you need *next* is nearby. On a GPU
# what matters is what the 32 lanes of a warp need *at the same moment*.
#
# When a warp loads, the memory system looks at its 32 addresses, and fetches each sector of 32 bytes that any of them
# touches. If the lanes read 32 neighbouring floats, that is 4 sectors, and every byte is used: the load is
# **coalesced**. If they read down a column, it is 32 sectors, and seven eighths of the bytes are thrown away. If they
# all read the same float, it is 1 sector.
#
# So to judge a line of a kernel, hold the loop still, and ask how the address changes from one lane to the next. In
# this lesson nothing in the arithmetic changes: only which thread has which element.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
DTYPE, B_ORDER = np.float32, "C"
TILE = 32

# %% [markdown]
# ## Thread maps
#
# The part of D that one block computes is its **tile**, and a **thread map** says which thread has which element of it.
# Here are two maps for a tile of 32 x 32, each giving a (row, column). Threads 0 to 31 are the first warp.
#
# The kernel takes the map as an argument. A function is fixed when the kernel is compiled, so each map gets a kernel of
# its own, and the call costs nothing.


# %%
@cn.device_function
def down_a_column(thread):
    return thread % TILE, thread // TILE


@cn.device_function
def along_a_row(thread):
    return thread // TILE, thread % TILE


@cn.jit(max_threads=TILE * TILE)  # a promise to the compiler, which lesson 5 explains
def kernel(a, b, d, place):
    down, across = place(cuda.threadIdx.x)
    row, column = cuda.blockIdx.y * TILE + down, cuda.blockIdx.x * TILE + across
    if row < d.shape[0] and column < d.shape[1]:
        total = np.float32(0)
        for k in range(a.shape[1]):
            total += a[row, k] * b[k, column]
        d[row, column] = total


def multiply(a, b, d, place=along_a_row):
    kernel[(cn.ceil_div(d.shape[1], TILE), cn.ceil_div(d.shape[0], TILE)), TILE * TILE](a, b, d, place)


# %% [markdown]
# Work it out before you look. Down a column, the lanes differ in `row`, so `a[row, k]` takes 32 sectors and
# `b[k, column]` takes 1. Along a row they differ in `column`, so A takes 1 and B takes 4. The picture shows the first
# warp at k = 2, in a corner of each matrix. Each black box is a sector.

# %%
matrix, grids = np.empty((64, 64), DTYPE), []
for name, place in ("Before, down a column", down_a_column), ("After, along a row", along_a_row):
    rows, columns = place(np.arange(32))
    grids += cn.viz.sectors(matrix[: max(4, rows.max() + 1), :16], (rows, 2), f"{name}: a[row, k]").grids
    grids += cn.viz.sectors(matrix[:4, :32], (2, columns), f"{name}: b[k, column]").grids
picture = cn.viz.Picture("Along a row, a step of K takes 5 sectors in place of 33", grids, np.ndindex(2, 2))
print("Picture:", picture.save("03_coalescing.svg"))
picture

# %%
a, b = np.random.default_rng(0).standard_normal((2, 64, 64), DTYPE)
for place in down_a_column, along_a_row:
    d = np.full((64, 64), np.nan, DTYPE)
    with cn.emulator.profile() as report:
        multiply(a, b, d, place)
    cn.testing.assert_gemm_close(d, a, b)
    print(f"Sectors, {place.__name__}: {report.global_sectors:,}")

# %% [markdown]
# ## What it is worth
#
# Between a thread and the GPU's main memory, which is called **device memory** or **global memory**, lie two caches.
# Each multiprocessor has a small **L1**, and all of them share an **L2** of 50 MB. The wasted part of a sector is often
# wanted a moment later, and is then found in L1. But L1 too serves only a few sectors at a time, so a scattered load
# keeps it busy many times as long.

# %%
a, b, d = np.zeros((3, 1024, 1024), DTYPE)
before = cn.emulator.estimate(lambda: multiply(a, b, d, down_a_column))
after = cn.emulator.estimate(lambda: multiply(a, b, d, along_a_row))
print("Before, down a column:", before, "After, along a row:", after, sep="\n\n")

# %% [markdown]
# The second rule of speed: **neighbouring lanes should touch neighbouring addresses**. For NumPy's usual order, that
# means that `threadIdx.x` belongs in the last index. What remains is mostly waiting for each load, which the estimate
# calls *latency*, and lesson 5 explains.
#
# `cn.viz.accesses` draws the loads and stores of any kernel that you have estimated. Use it on your own.

# %%
picture = cn.viz.accesses(after, line="total +=")
print("Picture:", picture.save("03_accesses.svg"))
picture

# %% [markdown]
# ## Exercise
#
# Multiply a matrix by a vector, `y = a @ x`, for any shape. A thread for each row is right, but its lanes read down a
# column, and it will miss the budget. Try it, and read what the grader says.
#
# Then give each row to a whole warp. Lane 0 takes the columns 0, 32, 64 ..., lane 1 takes 1, 33, 65 ..., and each ends
# with a part of the sum. Lanes can read each other's variables by a **shuffle**, which all 32 must run together. These
# two lines leave the whole sum in lane 0:
#
#     for distance in 16, 8, 4, 2, 1:
#         total += cuda.shfl_down_sync(0xFFFFFFFF, total, distance)


# %%
def my_matrix_times_vector(a, x, y):
    raise NotImplementedError


# %%
cn.course.check(my_matrix_times_vector)
