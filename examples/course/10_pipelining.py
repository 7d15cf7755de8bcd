# %% [markdown]
# # 10. Pipelining
#
# Lesson 9's block does two things by turns: it waits for a tile, and then it multiplies it. While it waits, which takes
# hundreds of ticks, its tensor cores have nothing to do. Lesson 5's first cure, more warps, is nearly used up: the
# accumulators take so many registers that only a few blocks fit. That leaves the second cure, which is to ask early.
#
# A cook does not wait for one pan to boil before filling the next. Give the block room for several tiles, called
# **stages**, and use them in a **ring**: while the tile in one stage is multiplied, later tiles are on their way into
# the others. When a stage has been used, it is sent for the next tile that nobody has asked for yet. This is a
# **pipeline**.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
DTYPE, B_ORDER = np.float16, "F"
TILE, DEPTH, STAGES = 128, 64, 3

# %% [markdown]
# The picture shows what each stage is doing as time passes. It is a sketch, in which a copy takes as long as two
# multiplies.

# %%
COPYING, MULTIPLYING = 15, 19  # colours
COPY_TURNS = 2


def timeline(title, stages, turns=9):
    colours, labels = np.full((stages, turns), -1), np.full((stages, turns), "", object)
    free, idle = [0] * stages, 0  # the turns from which each stage, and the tensor cores, have nothing to do
    if stages > 1:
        free[-1] = COPY_TURNS  # the kernel starts on the last stage once the first tile is here
    for step in range(turns):
        start = free[step % stages]
        used = max(start + COPY_TURNS, idle)
        copy, use = slice(start, start + COPY_TURNS), slice(used, used + 1)
        free[step % stages] = idle = used + 1
        colours[step % stages, copy], labels[step % stages, copy] = COPYING, f"copy\ntile {step}"
        colours[step % stages, use], labels[step % stages, use] = MULTIPLYING, f"multiply\ntile {step}"
    key = {COPYING: "on its way from global memory", MULTIPLYING: "on the tensor cores"}
    names = [f"stage {stage}" for stage in range(stages)], []
    return cn.viz.Grid(title, colours, labels, axes=("", "time →"), key=key, names=names)


grids = [
    timeline("Before, one stage: the tensor cores wait for every copy", 1),
    timeline(f"After, a ring of {STAGES}: one tile is multiplied while others arrive", STAGES),
]
picture = cn.viz.Picture("A ring of stages lets copies and multiplies overlap", grids)
print("Picture:", picture.save("10_pipelining.svg"))
picture

# %% [markdown]
# ## Copies in the background
#
# An ordinary load lands in a register, and we have none to spare. `cp_async` copies 16 bytes from global memory
# straight into shared memory, and the thread goes on at once. It is *asynchronous*, so you must ask when it is done:
#
# - `cp_async_commit()` wraps the copies that this thread has started into a *group*. We make one group for each step.
# - `cp_async_wait(n)` waits until at most the latest `n` groups are unfinished.
# - That speaks only for this thread's copies. A barrier must follow, before anyone reads what the others copied.
#
# With 3 stages, two groups are under way when a step begins, and it needs the older. So 1 may stay unfinished: always
# the number of stages less 2.
#
# The warp level is the same as in lesson 9, so from now on we borrow it from the library. `parts.read` is the
# `ldmatrix`, `parts.warp.multiply` is the outer product of `mma.sync`, and `parts.zeros()` gives accumulators that know
# their places.

# %%
parts = cn.threadblock.main_loop(DTYPE, (TILE, TILE, DEPTH), layouts=("row", "column"), stages=1)
tile, STAGE_BYTES = parts.loader_a.tile, parts.stage.stride_bytes


@cn.device_function
def start_copy(a, b_columns, step, stage):
    line, k = cuda.threadIdx.x // 8, 8 * (cuda.threadIdx.x % 8)
    to_a, to_b = parts.stage.buffers(stage)
    if step < a.shape[1] // DEPTH:
        for operand, block, shared in (a, cuda.blockIdx.y, to_a), (b_columns, cuda.blockIdx.x, to_b):
            for done in cn.unroll(0, TILE, parts.threads // 8):
                source = cn.pointer_to(operand) + (block * TILE + done + line) * a.shape[1] + step * DEPTH + k
                cn.arch.cp_async(shared.offset_bytes(tile.offset_bytes(k, done + line)), source, 16, 16)
    cn.arch.cp_async_commit()  # past the end it is an empty group, which keeps the count right


@cn.jit(max_threads=parts.threads)
def pipelined(a, b_columns, d):
    ring, accumulator, origins = cn.shared_memory(), parts.zeros(), parts.lane_origins()
    for step in cn.unroll(STAGES - 1):
        start_copy(a, b_columns, step, ring.offset_bytes(step * STAGE_BYTES))
    for step in cn.rolled(np.int32(a.shape[1] // DEPTH)):
        cn.arch.cp_async_wait(STAGES - 2)
        cuda.syncthreads()  # this step's tile is here, and everybody has left the last one's stage
        ahead = step + STAGES - 1
        start_copy(a, b_columns, ahead, ring.offset_bytes(ahead % STAGES * STAGE_BYTES))
        for k in cn.unroll(0, DEPTH, 16):
            fragments = parts.read(ring.offset_bytes(step % STAGES * STAGE_BYTES), origins, k)
            parts.warp.multiply(accumulator.registers, *fragments)
    accumulator.store(d, cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE)


def multiply(a, b, d):
    pipelined[(d.shape[1] // TILE, d.shape[0] // TILE), parts.threads, 0, STAGES * STAGE_BYTES](a, b.T, d)


# %% [markdown]
# Once this cell has run, let one more group stay unfinished, and run it again. A GPU would usually get away with it.
# The emulator lands every copy as late as the rules allow, so it never does.

# %%
a, w = np.random.default_rng(0).standard_normal((2, TILE, 8 * DEPTH)).astype(DTYPE)
d = np.full((TILE, TILE), np.nan, np.float32)
with cn.options(backend="emulator"):
    multiply(a, w.T, d)
cn.testing.assert_gemm_close(d, a, w.T)

# %% [markdown]
# ## What it is worth
#
# `one_stage` is lesson 9's kernel, from the library's parts. The two kernels move the same bytes and do the same
# arithmetic, so no count could show the difference. It lies only in what overlaps. D has 128 tiles here, so each block
# has a multiprocessor to itself, and no other block can fill its gaps. The estimate calls that "too few blocks".


# %%
@cn.jit(max_threads=parts.threads)
def one_stage(a, b, d):
    top, left = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE
    parts.multiply(a, b, top, left).store(d, top, left)


a, w, d = np.zeros((1024, 2048), DTYPE), np.zeros((2048, 2048), DTYPE), np.zeros((1024, 2048), np.float32)
before = cn.emulator.estimate(lambda: one_stage[(16, 8), parts.threads, 0, STAGE_BYTES](a, w.T, d))
after = cn.emulator.estimate(lambda: multiply(a, w.T, d))
print("Before, one stage:", before, "After, a ring:", after, sep="\n\n")

# %% [markdown]
# The first picture was a sketch. This one is drawn from the two estimates: it follows one block of each kernel through
# time. Look for the gaps in the work of the tensor cores.

# %%
picture = cn.viz.timeline({"Before, one stage": before, "After, a ring": after})
print("Picture:", picture.save("10_timeline.svg"))
picture

# %% [markdown]
# ## Exercise
#
# A recurrent network computes `d = a @ b + c @ e` at every step. Write it as *one* pipeline, whose first steps take
# their tiles from `a` and `b`, and whose later steps take them from `c` and `e`. The ring should not run dry in
# between.
#
# `b` and `e` are stored by columns. M and N are multiples of 128. The two depths are multiples of 64, and may differ.
# You may use `parts` and `start_copy`, but mind that each step must commit exactly one group.


# %%
def my_two_products(a, b, c, e, d):
    raise NotImplementedError


# %%
cn.course.check(my_two_products)
