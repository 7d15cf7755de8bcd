# %% [markdown]
# # 10. Hopper: TMA and `wgmma`
#
# Hopper moves both halves of the main loop into hardware. With *TMA*, one thread asks for a whole tile, which arrives
# swizzled. With `wgmma`, a *warpgroup* of four warps multiplies straight from shared memory. Both run in the
# background, so the warps specialise: one produces tiles, and the others consume them.
#
# They meet at two *mbarriers* for each stage. `full` completes when the tile's bytes have landed, and `empty` when
# every consumer warp has let go. A barrier's *phase* flips each time that it completes, and a wait names the phase
# that must be over.

# %%
import numpy as np

import cutlass_numba as cn

cuda, arch = cn.cuda, cn.arch
DTYPE, B_ORDER = np.float16, "F"
M, N, DEPTH, STAGES, CONSUMERS = 128, 256, 64, 4, 8  # two warpgroups, each with 64 rows
atom = arch.WgmmaAtom(N, *map(np.dtype, (DTYPE, DTYPE, np.float32)))
tile_a, tile_b = cn.layout.SwizzledTile((DEPTH, M), 16), cn.layout.SwizzledTile((DEPTH, N), 16)
in_a, in_b = arch.MatrixDescriptor(tile_a, k_major=True), arch.MatrixDescriptor(tile_b, k_major=True)
STAGE_BYTES = tile_a.size_bytes + tile_b.size_bytes

# %% [markdown]
# This is the swizzle that TMA writes and `wgmma` reads, for the first eight lines of a tile.

# %%
picture = cn.viz.layout(tile_a, (DEPTH, 8))
print("Picture:", picture.save("10_tma_and_wgmma.svg"))
picture


# %%
@cn.device_function
def place_in_ring(step):
    """The stage of a step, and the phase of its barriers."""
    return step % STAGES, step // STAGES % 2


@cn.jit(max_threads=32 * (CONSUMERS + 1))
def kernel(a, b_columns, d, steps, place):
    ring, warp, top, left = cn.shared_memory(), arch.warp_index(), cuda.blockIdx.x * M, cuda.blockIdx.y * N
    full = ring.offset_bytes(STAGES * STAGE_BYTES).cast(np.uint64)
    empty = full + STAGES
    if cuda.threadIdx.x < STAGES:
        arch.mbarrier_init(full + cuda.threadIdx.x, 1)
        arch.mbarrier_init(empty + cuda.threadIdx.x, CONSUMERS)
        arch.fence_async_proxy()  # so that TMA sees them
    cuda.syncthreads()

    if warp == CONSUMERS:
        if arch.elect_one():
            for step in cn.rolled(steps):
                stage, phase = place(step)
                shared = ring.offset_bytes(stage * STAGE_BYTES)
                arch.mbarrier_wait(empty + stage, phase ^ 1)  # on the first lap this passes at once
                arch.mbarrier_expect_bytes(full + stage, STAGE_BYTES)
                arch.tma_load(shared, a, (step * DEPTH, top), full + stage)
                arch.tma_load(shared.offset_bytes(tile_a.size_bytes), b_columns, (step * DEPTH, left), full + stage)
    else:
        totals, first_row = cn.Fragment(np.float32, atom.c_registers), 64 * (warp // 4)
        for step in cn.rolled(steps):
            stage, phase = place(step)
            from_a = ring.offset_bytes(stage * STAGE_BYTES + in_a.distance_bytes(first_row, 0))
            from_b = ring.offset_bytes(stage * STAGE_BYTES + tile_a.size_bytes)
            arch.mbarrier_wait(full + stage, phase)
            arch.wgmma_fence()
            for k in cn.unroll(0, DEPTH, 16):
                atom(totals, in_a(from_a, 0, k), in_b(from_b, 0, k))
            arch.wgmma_commit()
            arch.wgmma_wait(0)
            arch.pin_registers(totals)  # the compiler must not use them before the wait
            if arch.elect_one():
                arch.mbarrier_arrive(empty + stage)
        for i in cn.unroll(len(totals)):
            row, column = atom.c_coord(cuda.threadIdx.x % 128, i)
            d[top + first_row + row, left + column] = totals[i]


def multiply(a, b, d, place=place_in_ring):
    maps = cn.tensor_map(a, (M, DEPTH), swizzle_bytes=128), cn.tensor_map(b.T, (N, DEPTH), swizzle_bytes=128)
    launch = kernel[(d.shape[0] // M, d.shape[1] // N), 32 * (CONSUMERS + 1), 0, STAGES * (STAGE_BYTES + 16)]
    launch(*maps, d, np.int32(a.shape[1] // DEPTH), place)


# %% [markdown]
# The emulator is a Hopper, whatever GPU you have. To reach cuBLAS's speed, the library adds three things to this
# kernel: blocks that stay for many tiles, pairs of blocks that share their loads, and TMA for the stores too.

# %%
rng = np.random.default_rng(0)
a, b = rng.standard_normal((M, 640)).astype(DTYPE), rng.standard_normal((N, 640)).astype(DTYPE).T
d = np.zeros((M, N), np.float32)
with cn.emulator.profile() as before:
    cn.gemm(a, b, config=cn.GemmConfig(op_class="tensorop", threadblock=(M, N, DEPTH), split_k=1))
with cn.emulator.profile() as after:
    multiply(a, b, d)
cn.testing.assert_gemm_close(d, a, b)
print(f"Instructions: {before.instructions.total():,} with mma.sync, {after.instructions.total():,} with wgmma")

# %% [markdown]
# ## Exercise
#
# Division is slow. `STAGES` is 4, so write the stage and the phase with shifts and masks alone. This attempt works for
# one lap of the ring. On a GPU it would then hang or read the wrong tile; here it gets an error.


# %%
@cn.device_function
def exercise(step):
    return step & 3, step >> 3


def check(place):
    d = np.zeros((M, N), np.float32)
    try:
        with cn.options(backend="emulator", arch="sm_90a"):
            multiply(a, b, d, place)
        cn.testing.assert_gemm_close(d, a, b)
    except (AssertionError, cn.Error) as error:
        return print("Exercise: not yet:", error)
    print("Exercise: solved")


check(exercise)
