# %% [markdown]
# # 5. Latency and occupancy
#
# Device memory delivers a great many bytes in a second, but any one load takes about half a microsecond, or several
# hundred ticks of the clock. That delay is its **latency**. A thread that has asked for a number carries on until it
# needs it, and then its warp must stop.
#
# A GPU does not try to shorten the wait. It *hides* it. A multiprocessor holds up to 64 warps at once, and at every
# tick it runs whichever of them are ready. While one waits, the others ask for their own numbers, and so the waits
# overlap.
#
# How much must overlap? To receive 3.35 TB/s when each answer takes 0.5 µs, there must always be 3.35e12 * 0.5e-6 bytes
# on their way. That is 1.7 MB, or 13 KB for each of the 132 multiprocessors. A warp that loads one float in each lane
# has asked for just 128 bytes.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
THREADS = 128

# %% [markdown]
# ## Occupancy
#
# The share of those 64 places that a kernel fills is its **occupancy**. Blocks move in whole, and keep what they take
# until they end, so whichever of these runs out first sets it:
#
# | A multiprocessor of the H100 has | A block takes |
# |---|---|
# | 64 warps, in at most 32 blocks | a warp for every 32 threads |
# | 65,536 registers | as many for each thread as the compiler chose, up to 255 |
# | 228 KiB of *shared memory*, a scratch space that lesson 6 will use | what the kernel or its launch asks for |
#
# A block of 1,024 threads fits only if each takes at most 64 registers. That is what `max_threads` in lesson 3 was for:
# it tells the compiler how many threads must fit.
#
# The kernel below doubles an array. The fourth number in a launch's brackets asks for bytes of shared memory. This
# kernel uses none, but asking for some lets us lower its occupancy and change nothing else.


# %%
@cn.jit
def double(x, y, count: cn.Constant):
    """Each thread takes `count` elements, and asks for all of them before it uses any."""
    first = cuda.blockIdx.x * THREADS * count + cuda.threadIdx.x
    values = [x[first + THREADS * i] for i in cn.unroll(count)]
    for i in cn.unroll(count):
        y[first + THREADS * i] = 2 * values[i]


def run(x, y, count, shared_bytes):
    double[len(x) // (THREADS * count), THREADS, 0, shared_bytes](x, y, count)


# %%
x = np.arange(4096, dtype=np.float32)
for count in 1, 16:
    y = np.zeros_like(x)
    run(x, y, count, 0)
    assert (y == 2 * x).all()

# %%
x, y = np.zeros((2, 1 << 24), np.float32)
before = cn.emulator.estimate(lambda: run(x, y, 1, 100_000))
after = cn.emulator.estimate(lambda: run(x, y, 1, 0))
print("Before, 100 KB for each block:", before, "After, none:", after, sep="\n\n")


# %%
def places(name, estimate):
    blocks, warps = estimate.longest.resident_blocks, THREADS // 32
    block = np.arange(64).reshape(16, 4).T // warps
    labels = np.where(block < blocks, block.astype(str), "")
    title = f"{name}: {blocks} blocks of {warps} warps, an occupancy of {estimate.occupancy:.0%}"
    key = {-1: "no warp"} if blocks * warps < 64 else None
    return cn.viz.Grid(title, np.where(block < blocks, 8 + block % 8, -1), labels, ("", ""), key=key, names=([], []))


grids = [places("Before", before), places("After", after)]
picture = cn.viz.Picture("The 64 places for warps on a multiprocessor, and the block that has each", grids)
print("Picture:", picture.save("05_occupancy.svg"))
picture

# %% [markdown]
# ## The other way
#
# With two blocks, only 8 * 128 bytes are on their way, where 13 KB are needed. More warps are one cure, though even
# all 64 make only 8 KB. The other is for each warp to ask for more at a time. A load does not stop a thread; only the
# *use* of its result does. So a thread that starts 16 loads and then uses them waits once, and not 16 times.

# %%
patient = cn.emulator.estimate(lambda: run(x, y, 16, 100_000))
print("100 KB for each block, and 16 loads at a time:", patient, sep="\n\n")

# %% [markdown]
# The occupancy is as low as before, and the kernel is fast. So occupancy is a means, and not a goal. The fourth rule of
# speed is: **keep enough work in flight**, by many warps or by many loads in each. The fastest kernels of this course
# spend nearly all of a multiprocessor's registers and shared memory on one block, and rely on the second way.
#
# ## Exercise
#
# Reverse an array of any length, `out = x[::-1]`, with at most `cn.multiprocessors()` blocks: one for each
# multiprocessor. Each thread must therefore loop over many elements. `cuda.gridDim.x` is the number of blocks.
#
# Even the largest block fills only half the places, so you will need both cures. The compiler will not move a load
# above an earlier store, since for all it knows the two arrays overlap: you must put the loads first yourself. To guard
# one, write `x[i] if i < len(x) else np.float32(0)`.


# %%
def my_reverse(x, out):
    raise NotImplementedError


# %%
cn.course.check(my_reverse)
