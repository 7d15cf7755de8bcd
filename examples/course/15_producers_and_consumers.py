# %% [markdown]
# # 15. Producers, consumers, and blocks that stay
#
# Lesson 14's tensor cores still stop at two kinds of moment.
#
# **At every step,** all the warps meet at a barrier, so that one thread can order the next tile. Each warpgroup waits
# for the other, when it could be starting its next product. The cure is **warp specialisation**: warps of one block run
# different code. One extra warp, the **producer**, does nothing but order tiles. The others, the **consumers**, do
# nothing but multiply. Nobody waits, unless the ring is really full or really empty.
#
# **At every tile,** the block stores its results and ends. Only then can the next block start, and it begins with an
# empty ring, and a wait for memory. One block fills the multiprocessor, so there is no other to hide that. The cure is
# a **persistent** kernel: launch just one block for each multiprocessor, and let it loop over many tiles. Its producer
# then runs ahead into the next tile, while the consumers are still storing this one.

# %%
import numpy as np

import cutlass_numba as cn

cuda, arch = cn.cuda, cn.arch
DTYPE, B_ORDER = np.float16, "F"
M, N, DEPTH, STAGES, CONSUMERS = 128, 256, 64, 4, 8  # the consumers are 8 warps: two warpgroups, each with 64 rows
atom = arch.WgmmaAtom(N, *map(np.dtype, (DTYPE, DTYPE, np.float32)))
tile_a, tile_b = cn.layout.SwizzledTile((DEPTH, M), 16), cn.layout.SwizzledTile((DEPTH, N), 16)
in_a, in_b = arch.MatrixDescriptor(tile_a, k_major=True), arch.MatrixDescriptor(tile_b, k_major=True)
STAGE_BYTES = tile_a.size_bytes + tile_b.size_bytes

# %% [markdown]
# ## Two barriers for each stage
#
# If you have used Python's `queue.Queue(maxsize=4)` between two threads, this is the same thing. `get` waits until
# there is an item, and `put` waits until there is room. Each of the two waits is an mbarrier:
#
# | Barrier | Completes when | Who waits for it |
# |---|---|---|
# | `full` | the tile's bytes have landed | the consumers, before they multiply |
# | `empty` | all 8 consumer warps have arrived, to say that they are done | the producer, before it refills the stage |
#
# Both sides count their steps, and the count runs on from one tile of D to the next. Each step takes the next stage,
# and each lap flips the phase. The producer waits for the *previous* lap's phase of `empty`, `phase ^ 1`, which a new
# barrier treats as over.


# %%
@cn.device_function
def place_in_ring(step):
    """The stage of a step, and the phase of its barriers."""
    return step % STAGES, step // STAGES % 2


# %% [markdown]
# The picture stops the ring while the consumers multiply step 5. The producer is three steps ahead, and can go no
# further: step 9 needs the stage that they are reading.

# %%
FILLING, FULL, IN_USE, OTHER = 15, 9, 19, 2  # colours
CLOCKWISE = [((0, 0), "→"), ((0, 1), "↓"), ((1, 1), "←"), ((1, 0), "↑")]
moment = {
    5: (IN_USE, "the consumers multiply it,\nthen arrive at the barrier 'empty'"),
    6: (FULL, "the barrier 'full' has completed:\nit is ready for the consumers"),
    7: (FULL, "the barrier 'full' has completed:\nit is ready for the consumers"),
    8: (FILLING, "TMA is filling it,\nand the barrier 'full' counts the bytes"),
}
states, notes = np.full((2, 2), -1), np.full((2, 2), "", object)
colours, phases = np.full((STAGES, 12), -1), np.full((STAGES, 12), "", object)
for step in range(12):
    stage, phase = place_in_ring(step)
    colours[stage, step], phases[stage, step] = OTHER, f"phase\n{phase}"
    if step in moment:
        (corner, arrow), (colour, note) = CLOCKWISE[stage], moment[step]
        states[corner] = colours[stage, step] = colour
        notes[corner] = f"STAGE {stage} holds step {step}\n\n{note}\n\n{arrow} next is stage {(stage + 1) % STAGES}"
key = {IN_USE: "being multiplied", FULL: "full", FILLING: "being filled", OTHER: "done, or yet to come"}
names = [f"stage {stage}" for stage in range(STAGES)], range(12)
grids = [
    cn.viz.Grid("The ring in shared memory, at one moment", states, notes, axes=("", ""), names=([], [])),
    cn.viz.Grid(
        "Each step's stage, and the phase that the consumers wait for",
        colours,
        phases,
        ("", "step"),
        key=key,
        names=names,
    ),
]
picture = cn.viz.Picture("The consumers follow the producer round a ring", grids)
print("Picture:", picture.save("15_producers_and_consumers.svg"))
picture

# %% [markdown]
# ## The kernel
#
# The producer and the consumers walk through the same tiles in the same order, and never speak except through the
# barriers. Block 0 takes the tiles 0, 132, 264 ..., and block 1 takes 1, 133, 265 ... A branch costs nothing here, as
# all the lanes of a warp go the same way. `elect_one()` is true in one lane of a warp.


# %%
@cn.device_function
def produce(a, b_columns, top, left, first_step, steps, ring, full, empty):
    for step in cn.rolled(steps):
        stage, phase = place_in_ring(first_step + step)
        shared = ring.offset_bytes(stage * STAGE_BYTES)
        arch.mbarrier_wait(empty + stage, phase ^ 1)
        arch.mbarrier_expect_bytes(full + stage, STAGE_BYTES)
        arch.tma_load(shared, a, (step * DEPTH, top), full + stage)
        arch.tma_load(shared.offset_bytes(tile_a.size_bytes), b_columns, (step * DEPTH, left), full + stage)


@cn.device_function
def consume(d, top, left, first_step, steps, ring, full, empty):
    totals, first_row = cn.Fragment(np.float32, atom.c_registers), 64 * (arch.warp_index() // 4)
    for step in cn.rolled(steps):
        stage, phase = place_in_ring(first_step + step)
        from_a = ring.offset_bytes(stage * STAGE_BYTES + in_a.distance_bytes(first_row, 0))
        from_b = ring.offset_bytes(stage * STAGE_BYTES + tile_a.size_bytes)
        arch.mbarrier_wait(full + stage, phase)
        arch.wgmma_fence()
        for k in cn.unroll(0, DEPTH, 16):
            atom(totals, in_a(from_a, 0, k), in_b(from_b, 0, k))
        arch.wgmma_commit()
        arch.wgmma_wait(0)
        arch.pin_registers(totals)
        if arch.elect_one():
            arch.mbarrier_arrive(empty + stage)
    for i in cn.unroll(0, len(totals), 2):
        row, column = atom.c_coord(cuda.threadIdx.x % 128, i)
        (cn.pointer_to(d) + (top + first_row + row) * d.shape[1] + left + column).store(totals[i : i + 2])


@cn.jit(max_threads=32 * (CONSUMERS + 1))
def kernel(a, b_columns, d, steps):
    ring = cn.shared_memory()
    full = ring.offset_bytes(STAGES * STAGE_BYTES).cast(np.uint64)
    empty = full + STAGES
    if cuda.threadIdx.x < STAGES:
        arch.mbarrier_init(full + cuda.threadIdx.x, 1)
        arch.mbarrier_init(empty + cuda.threadIdx.x, CONSUMERS)
        arch.fence_async_proxy()
    cuda.syncthreads()  # the last time that all the warps meet

    down, across = np.int32(d.shape[0] // M), np.int32(d.shape[1] // N)
    first_step = np.int32(0)
    for tile in cn.rolled(cuda.blockIdx.x, down * across, cuda.gridDim.x):
        top, left = tile % down * M, tile // down * N
        if arch.warp_index() < CONSUMERS:
            consume(d, top, left, first_step, steps, ring, full, empty)
        elif arch.elect_one():
            produce(a, b_columns, top, left, first_step, steps, ring, full, empty)
        first_step += steps


def multiply(a, b, d, blocks=None):
    maps = cn.tensor_map(a, (M, DEPTH), swizzle_bytes=128), cn.tensor_map(b.T, (N, DEPTH), swizzle_bytes=128)
    launch = kernel[blocks or cn.multiprocessors(), 32 * (CONSUMERS + 1), 0, STAGES * (STAGE_BYTES + 16)]
    launch(*maps, d, np.int32(cn.ceil_div(a.shape[1], DEPTH)))


# %% [markdown]
# Test a persistent kernel with fewer blocks than tiles, and with a number of steps that the ring does not divide. A
# mistake in the phases would hang a GPU. The emulator tells you who waits for what.

# %%
rng = np.random.default_rng(0)
a, w = rng.standard_normal((3 * M, 5 * DEPTH)).astype(DTYPE), rng.standard_normal((N, 5 * DEPTH)).astype(DTYPE)
d = np.full((3 * M, N), np.nan, np.float32)
with cn.emulator.profile():
    multiply(a, w.T, d, blocks=2)
cn.testing.assert_gemm_close(d, a, w.T)

# %% [markdown]
# ## What it is worth
#
# Launched with a block for each tile, the same kernel is not persistent. The start of a tile matters most when tiles
# are short, so take a short K.

# %%
(a, w), d = np.zeros((2, 4096, 512), DTYPE), np.zeros((4096, 4096), np.float32)
before = cn.emulator.estimate(lambda: multiply(a, w.T, d, blocks=(4096 // M) * (4096 // N)))
after = cn.emulator.estimate(lambda: multiply(a, w.T, d))
print("Before, a block for each tile:", before, "After, a block for each multiprocessor:", after, sep="\n\n")

# %% [markdown]
# The gain is small, as the next limit is close behind: these consumers store a few bytes at a time, which crowds L2.
# Lesson 16 leaves that to TMA.
#
# In the timeline, find the producer, warp 8, which mostly waits for room. Then find the end of a tile: the persistent
# block's copies go on while its consumers store.

# %%
picture = cn.viz.timeline({"Before, a block for each tile": before, "After, persistent": after})
print("Picture:", picture.save("15_timeline.svg"))
picture

# %% [markdown]
# ## Exercise
#
# Multiply a stack of matrices, `d[i] = a[i] @ w[i].T`, in one launch of at most `cn.multiprocessors()` blocks. `a` is
# (count, M, K) and `w` is (count, N, K). M is a multiple of 128, N of 256, and K of 8. A tensor map of
# `a.reshape(-1, K)` reaches every matrix of the stack.
#
# Then make one more improvement. A consumer here waits for each step's products before it starts the next. With
# `wgmma_wait(1)`, one step may still be running while the next is started. But then which stage may go back to the
# producer after the wait? And what is left to do after the last step? Write your own `consume`, and let the emulator
# judge it.


# %%
def my_stacked_products(a, w, d):
    raise NotImplementedError


# %%
cn.course.check(my_stacked_products)
