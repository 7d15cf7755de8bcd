# %% [markdown]
# # 1. Threads and blocks
#
# This course starts from NumPy and ends with a matrix product, written by you, that is as fast as a library's. You need
# no GPU: an emulator runs your code just as a GPU would, tells you when it is wrong, and estimates how long an H100
# would take. Run each lesson as a script, or cell by cell as a notebook, and then do the exercise at its end.
#
# In NumPy you write `y = 2 * x + 1`, and a loop that you never see visits the elements one after another. On a GPU you
# write the *body* of that loop, which is called a **kernel**. The GPU then starts a **thread** for each element, many
# thousands at a time, and every thread runs the same kernel. The only thing that differs between them is a number that
# says which thread each one is, and from it the thread works out which element is its own.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda

# %% [markdown]
# ## Who am I?
#
# Threads are started in **blocks** of equal size, at most 1,024 threads each, and all the blocks together are the
# **grid**. A thread knows three numbers:
#
# - `cuda.threadIdx.x`, its place in its block;
# - `cuda.blockIdx.x`, its block's place in the grid;
# - `cuda.blockDim.x`, the size of a block.
#
# `@cn.jit` turns a function into a kernel, and `kernel[blocks, threads](arguments)` **launches** it. Here are 2 blocks
# of 3 threads. They all run at once, so a GPU may print their lines in any order.


# %%
@cn.jit
def hello():
    number = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    print(f"I am thread {cuda.threadIdx.x} of block {cuda.blockIdx.x}, so my number is {number}")


hello[2, 3]()

# %% [markdown]
# ## A thread for each element
#
# To cover 20 elements with blocks of 8 threads takes 3 blocks: `cn.ceil_div(20, 8)` divides and rounds up. That makes
# 24 threads, so the last 4 have no element, and must do nothing.

# %%
block, thread = np.divmod(np.arange(24)[None, :], 8)
element = 8 * block + thread
labels = np.where(element < 20, np.char.add("x[", np.char.add(element.astype(str), "]")), "none")
key = {8: "block 0", 9: "block 1", 10: "block 2", -1: "a thread with no element"}
grid = cn.viz.Grid(
    "The element of each thread: blockIdx.x * 8 + threadIdx.x",
    np.where(element < 20, 8 + block, -1),
    labels,
    axes=("", "threadIdx.x"),
    key=key,
    names=([], thread[0]),
)
picture = cn.viz.Picture("3 blocks of 8 threads cover 20 elements", [grid])
print("Picture:", picture.save("01_threads_and_blocks.svg"))
picture

# %% [markdown]
# A kernel returns nothing: it writes into an array that it is given. It is Python, but works on single numbers, as in
# `x[i]`, and not on whole arrays.


# %%
@cn.jit
def scale(x, y):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    if i < len(x):  # the guard, for the threads that are left over
        y[i] = 2 * x[i] + 1


def with_many_blocks(x, y):
    scale[cn.ceil_div(len(x), 256), 256](x, y)


# %%
x, y = np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
with_many_blocks(x, y)
assert (y == 2 * x + 1).all()

# %% [markdown]
# Without the guard, those threads would read and write whatever lies after the arrays. A GPU usually lets that pass in
# silence, and something else goes wrong much later. The emulator stops, and names the thread and the line.


# %%
@cn.jit
def unguarded(x, y):
    i = cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x
    y[i] = 2 * x[i] + 1


try:
    with cn.options(backend="emulator"):
        unguarded[4, 256](x, y)
except cn.emulator.MemoryAccessError as error:
    print("As expected:", error)

# %% [markdown]
# ## Why blocks?
#
# An H100 is really 132 small processors, called **multiprocessors**. A block runs on one of them from start to end, and
# whenever one has room, it takes another block from the grid. So blocks are the way in which work is shared out.
#
# This kernel gives the same result with one block, whose threads each take every 256th element.


# %%
@cn.jit
def scale_in_a_loop(x, y):
    for i in range(cuda.threadIdx.x, len(x), 256):
        y[i] = 2 * x[i] + 1


def with_one_block(x, y):
    scale_in_a_loop[1, 256](x, y)


# %% [markdown]
# `cn.emulator.estimate` says how long an H100 would take, and what holds the kernel back: its *bound*. It is a model
# and not a measurement: usually within a fifth of the truth, and seldom out by a factor of two. It computes no results,
# so it is quick even on large arrays, and zeros will do for their values. Later lessons explain the other things that
# it prints.

# %%
x, y = np.zeros((2, 1 << 20), np.float32)
before, after = cn.emulator.estimate(lambda: with_one_block(x, y)), cn.emulator.estimate(lambda: with_many_blocks(x, y))
print("Before, one block:", before, "After, a block for every 256 elements:", after, sep="\n\n")

# %% [markdown]
# One block leaves 131 multiprocessors idle. This is the first rule of speed: **give the GPU far more threads than seems
# sensible**. A million is quite ordinary.
#
# ## Exercise
#
# Write `out = x + bias`, where `x` is a matrix of any shape, and `bias` has a number for each column.
#
# Blocks and grids may have two axes. After `kernel[(4, 5), (32, 8)](...)`, `blockIdx.x` is in `range(4)` and
# `blockIdx.y` in `range(5)`, and `threadIdx.x` is in `range(32)` and `threadIdx.y` in `range(8)`. Use one axis for the
# rows and the other for the columns.
#
# `cn.course.check` tries your function on several shapes, and then holds its estimate against a budget. Keep the
# function's name, and let it do nothing but launch kernels. `cutlass-numba grade` does the same for this whole file.


# %%
@cn.jit
def add_bias(x, bias, out): ...  # find this thread's row and column; if they lie inside `out`, write that element


def my_add_bias(x, bias, out):
    raise NotImplementedError  # launch add_bias, with enough blocks to cover `out`


# %%
cn.course.check(my_add_bias)
