# %% [markdown]
# # 13. TMA: a machine for copying tiles
#
# In lesson 10, the threads do a clerk's work. For each tile, every one of them works out 16 addresses, swizzles them,
# and starts 16 little copies. With ragged sizes it would test each against the edges too. All that takes instructions
# and registers from the multiplying.
#
# The H100's generation, which is called Hopper, has a unit for this job: the **tensor memory accelerator**, or TMA.
# *One* thread tells it which tile is wanted, and it does what this NumPy does, in the background:
#
#     tile[:] = padded_with_zeros(a)[top : top + 128, first : first + 64]
#
# It finds the addresses, swizzles the tile, and gives zeros for whatever lies beyond an edge. It learns the array's
# shape and strides, and the tile's shape, from a **tensor map**, which you make on the host by
# `cn.tensor_map(array, box)` and pass in place of the array. The array's rows must start at multiples of 16 bytes.

# %%
import numpy as np

import cutlass_numba as cn

cuda, arch = cn.cuda, cn.arch
DTYPE, B_ORDER = np.float16, "F"

# %% [markdown]
# ## Knowing when it has landed
#
# The thread that asks for a tile is not the only one that wants it, so they all need something to wait on. An
# **mbarrier** is a barrier that lives in 8 bytes of shared memory. Unlike `syncthreads`, it lets you *arrive* without
# waiting and *wait* without arriving, and it can count bytes as well as threads.
#
# 1. `mbarrier_init(barrier, 1)` says that it needs one arrival. A `syncthreads` must follow, before others use it.
# 2. `mbarrier_expect_bytes(barrier, n)` is that arrival, and adds: "and also wait for n bytes".
# 3. `tma_load(destination, map, (column, row), barrier)` starts the copy, which counts its bytes on the barrier as they
#    land. Mind the order: TMA takes the column first.
# 4. `mbarrier_wait(barrier, 0)` waits until all of that has happened.
#
# Here one box of 4 x 8 is fetched from the corner of a 6 x 12 matrix, so that it hangs over two edges.


# %%
@cn.jit
def fetch_a_box(x, out):
    box = cn.shared_memory().cast(np.float32)
    landed = (box + 32).cast(np.uint64)
    if cuda.threadIdx.x == 0:
        arch.mbarrier_init(landed, 1)
        arch.fence_async_proxy()  # TMA reaches shared memory by a path of its own, and this lets it see the barrier
        arch.mbarrier_expect_bytes(landed, 32 * 4)  # the zeros count too
        arch.tma_load(box, x, (8, 3), landed)
    cuda.syncthreads()
    arch.mbarrier_wait(landed, 0)
    out[cuda.threadIdx.x // 8, cuda.threadIdx.x % 8] = box[cuda.threadIdx.x]


# %%
x, out = np.arange(1, 73, dtype=np.float32).reshape(6, 12), np.full((4, 8), np.nan, np.float32)
with cn.options(backend="emulator"):  # it is a Hopper, whatever GPU you have
    fetch_a_box[1, 32, 0, 32 * 4 + 8](cn.tensor_map(x, (4, 8)), out)
assert (out == np.pad(x, ((0, 1), (0, 4)))[3:7, 8:16]).all()

COPIED, NOT_COPIED = 9, 2  # colours
padded, colours = np.full((7, 16), "", object), np.full((7, 16), -1)
padded[:6, :12], colours[:6, :12], colours[3:6, 8:12] = x.astype(int), NOT_COPIED, COPIED
key = {COPIED: "copied", -1: "beyond the edge"}
grids = [
    cn.viz.Grid("Global memory: the box at column 8, row 3", colours, padded, key=key, boxes=[(3, 8, 4, 8)]),
    cn.viz.Grid("Shared memory, as the kernel found it", np.where(out > 0, COPIED, -1), out.astype(int)),
]
picture = cn.viz.Picture("One instruction copies a box, with zeros beyond the edges", grids, [(0, 0), (0, 1)])
print("Picture:", picture.save("13_tma.svg"))
picture

# %% [markdown]
# ## A ring that TMA fills
#
# Each stage gets an mbarrier, called `full`, which is used again on every lap of the ring. When an mbarrier has all its
# arrivals and bytes, it starts afresh, and flips one bit, its **phase**. So a wait names the phase that must be over: 0
# on the first lap, 1 on the second, 0 on the third. That is the 0 in step 4 above.
#
# `swizzle_bytes=128` asks TMA for the very swizzle that lesson 9's `ldmatrix` reads, so the multiplying is unchanged.

# %%
TILE, DEPTH, STAGES = 128, 64, 3
parts = cn.threadblock.main_loop(DTYPE, (TILE, TILE, DEPTH), layouts=("row", "column"), stages=STAGES)
STAGE_BYTES = parts.stage.stride_bytes


@cn.jit(max_threads=parts.threads)
def kernel(a, b_columns, d, steps):
    ring, top, left = cn.shared_memory(), cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    full = ring.offset_bytes(STAGES * STAGE_BYTES).cast(np.uint64)

    def start_copy(step):
        if cuda.threadIdx.x == 0 and step < steps:
            stage = step % STAGES
            to_a, to_b = parts.stage.buffers(ring.offset_bytes(stage * STAGE_BYTES))
            arch.mbarrier_expect_bytes(full + stage, STAGE_BYTES)
            arch.tma_load(to_a, a, (step * DEPTH, top), full + stage)
            arch.tma_load(to_b, b_columns, (step * DEPTH, left), full + stage)

    if cuda.threadIdx.x < STAGES:
        arch.mbarrier_init(full + cuda.threadIdx.x, 1)
        arch.fence_async_proxy()
    cuda.syncthreads()
    for step in cn.unroll(STAGES):
        start_copy(step)

    accumulator, origins = parts.zeros(), parts.lane_origins()
    for step in cn.rolled(steps):
        stage, phase = step % STAGES, step // STAGES % 2
        arch.mbarrier_wait(full + stage, phase)
        for k in cn.unroll(0, DEPTH, 16):
            parts.warp.multiply(accumulator.registers, *parts.read(ring.offset_bytes(stage * STAGE_BYTES), origins, k))
        cuda.syncthreads()  # everybody has left this stage, so it can be filled again
        start_copy(step + STAGES)
    accumulator.store(d, top, left)


def multiply(a, b, d):
    maps = [cn.tensor_map(operand, (TILE, DEPTH), swizzle_bytes=128) for operand in (a, b.T)]
    grid, steps = (cn.ceil_div(d.shape[1], TILE), cn.ceil_div(d.shape[0], TILE)), cn.ceil_div(a.shape[1], DEPTH)
    kernel[grid, parts.threads, 0, STAGES * (STAGE_BYTES + 8)](*maps, d, np.int32(steps))


# %% [markdown]
# The kernel has no guard on any load, and yet it takes ragged sizes. `with_cp_async` is lesson 10's kernel.


# %%
@cn.jit(max_threads=parts.threads)
def lesson_10(a, b, d):
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    parts.multiply(a, b, top, left).store(d, top, left)


def with_cp_async(a, b, d):
    lesson_10[(cn.ceil_div(d.shape[1], TILE), cn.ceil_div(d.shape[0], TILE)), parts.threads](a, b, d)


a, w = np.random.default_rng(0).standard_normal((2, 100, 1000)).astype(DTYPE)
for run in with_cp_async, multiply:
    d = np.full((100, 100), np.nan, np.float32)
    with cn.emulator.profile() as report:
        run(a, w.T, d)
    cn.testing.assert_gemm_close(d, a, w.T)
    copies = sum(count for name, count in report.instructions.items() if name.startswith("cp.async"))
    print(f"{run.__name__}: {report.instructions.total():,} instructions, of which {copies:,} are for copies")

# %%
(a, w), d = np.zeros((2, 4096, 4096), DTYPE), np.zeros((4096, 4096), np.float32)
before, after = (
    cn.emulator.estimate(lambda: with_cp_async(a, w.T, d)),
    cn.emulator.estimate(lambda: multiply(a, w.T, d)),
)
print("Before, cp.async:", before, "After, TMA:", after, sep="\n\n")

# %% [markdown]
# The copying has all but vanished from the threads' work, and the time has hardly moved. The copies were already
# hidden, and what remains is `ldmatrix` and `mma.sync`. TMA pays in full only with the instruction of the next lesson,
# which is too fast for threads to feed.
#
# ## Exercise
#
# A step of a heat simulation adds up the four neighbours of each element, with zeros beyond the edges:
#
#     p = np.pad(x, 1)
#     out = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
#
# Write it with one `tma_load` for each block, of a box that is a little larger than the block's tile. A box may start
# at a negative row or column, so no load needs a guard. `x` is float32, with any height, and a width that is a multiple
# of 4. The box's first column and its width must be multiples of 4 too, which is 16 bytes. Use no swizzle.


# %%
def my_neighbours(x, out):
    raise NotImplementedError


# %%
cn.course.check(my_neighbours)
