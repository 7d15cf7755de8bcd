# %% [markdown]
# # 9. Tensor cores
#
# Lesson 8's kernel is within about a factor of two of the flat roof, so no rearranging can gain much more. To go faster
# we need a higher roof.
#
# A **tensor core** is a circuit that does nothing but multiply small matrices. On 16-bit floats, an H100's tensor cores
# have some fifteen times the peak of its ordinary arithmetic. The inputs lose precision, as float16 keeps only about
# three decimal digits, but the sums are still kept in float32. For neural networks, that is a good bargain.
#
# The instruction is `mma.sync`, for matrix multiply-accumulate. It does `C += A @ B`, where A is 16 x 16 and B is
# 16 x 8: 2,048 multiply-adds at once. No thread has enough registers for that, so the 32 lanes of a warp run it
# *together*, and each holds a few elements of each matrix. This is the *warp* level of the hierarchy.

# %%
import numpy as np

import cutlass_numba as cn

cuda = cn.cuda
DTYPE, B_ORDER = np.float16, "F"  # B is now stored by columns, for a reason that comes below
atom = next(x for x in cn.arch.mma_atoms(DTYPE, DTYPE, np.float32, None, "sm_80") if x.shape == (16, 8, 16))

# %% [markdown]
# ## Who holds what
#
# The hardware fixes which lane holds which element. An **atom** is the library's name for one instruction together with
# that pattern. No lane holds a whole row. Follow lane 5, which the picture calls T5: it has 8 elements of A, 4 of B and
# 4 of C.

# %%
picture = cn.viz.fragment(atom)
print("Picture:", picture.save("09_tensor_cores.svg"))
picture

# %% [markdown]
# You need not learn the pattern: `atom.a_coord(lane, e)` is the (row, column) of a lane's element `e`, and so for B and
# C. Here is one instruction, on its own. A register has 32 bits, so `pack` puts two float16 in each.


# %%
@cn.jit
def one_instruction(a, b, d):
    lane = cuda.threadIdx.x
    from_a = cn.numeric.pack([a[atom.a_coord(lane, e)] for e in cn.unroll(8)], DTYPE)
    from_b = cn.numeric.pack([b[atom.b_coord(lane, e)] for e in cn.unroll(4)], DTYPE)
    totals = cn.Fragment(np.float32, 4)
    atom(totals, from_a, from_b)
    if lane == 5:
        print(f"Lane 5 holds {totals:.0f}")
    for e in cn.unroll(4):
        d[atom.c_coord(lane, e)] = totals[e]


# %% [markdown]
# A is the identity, and B has `10 * row + column` in each element, so each result tells you its own place. Find lane
# 5's four in the picture of C.

# %%
b, d = np.add.outer(10 * np.arange(16), np.arange(8)).astype(DTYPE), np.zeros((16, 8), np.float32)
with cn.options(backend="emulator"):
    one_instruction[1, 32](np.eye(16, dtype=DTYPE), b, d)
assert (d == b).all()

# %% [markdown]
# ## Feeding them
#
# Twelve little loads for one instruction would leave the tensor cores idle. So there is a load to match, `ldmatrix`.
# Each lane names one line of 16 bytes in shared memory, and the hardware deals the pieces out to the lanes. It loads
# four matrices of 8 x 8, which together are just the pattern of A.

# %%
picture = cn.viz.fragment(cn.arch.ldmatrix)
print("Picture:", picture.save("09_ldmatrix.svg"))
picture

# %% [markdown]
# The whole kernel has nothing else that is new:
#
# - A block copies tiles to shared memory, as in lesson 6, but 16 bytes at a time.
# - `ldmatrix` reads down a column of lines, so the tiles are swizzled, as in lesson 8.
# - Each warp keeps 64 x 64 results in registers, and does an outer product, as in lesson 7. Its items are now little
#   matrices: 4 of A and 8 of B make 32 `mma.sync`.
#
# From here on B is stored by columns, as `w.T` is for an ordinary array `w`. Then K runs along memory in both operands,
# and one piece of code can load either.

# %%
TILE, DEPTH, THREADS = 128, 64, 128  # 2 x 2 warps, each with 64 x 64 results
tile = cn.layout.SwizzledTile((DEPTH, TILE), 16)  # a layout for 128 lines of 64 elements of 16 bits


@cn.device_function
def copy(operand, first_line, first_k, shared):
    """The block copies a tile, 16 bytes to an access."""
    line, k = cuda.threadIdx.x // 8, 8 * (cuda.threadIdx.x % 8)
    for done in cn.unroll(0, TILE, THREADS // 8):
        source = cn.pointer_to(operand) + (first_line + done + line) * operand.shape[1] + first_k + k
        destination = shared.offset_bytes(tile.offset_bytes(k, done + line))
        cn.arch.shared_store(destination, cn.arch.global_load(source, 16), 16)


@cn.device_function
def load_16x16(shared, first_line, k):
    """Four matrices of 8 x 8: upper left, lower left, upper right, lower right."""
    lane = cn.arch.lane_index()
    return cn.arch.ldmatrix(shared.offset_bytes(tile.offset_bytes(k + 8 * (lane // 16), first_line + lane % 16)))


@cn.jit(max_threads=THREADS)
def kernel(a, b_columns, d):
    tile_a, tile_b = cn.shared_memory(), cn.shared_memory().offset_bytes(tile.size_bytes)
    top, left, warp = cuda.blockIdx.y * TILE, cuda.blockIdx.x * TILE, cuda.threadIdx.x // 32
    m, n = 64 * (warp % 2), 64 * (warp // 2)
    totals = [[cn.Fragment(np.float32, 4) for _ in cn.unroll(8)] for _ in cn.unroll(4)]
    for first in cn.rolled(0, a.shape[1], DEPTH):
        copy(a, top, first, tile_a)
        copy(b_columns, left, first, tile_b)
        cuda.syncthreads()
        for k in cn.unroll(0, DEPTH, 16):
            from_a = [load_16x16(tile_a, m + 16 * i, k) for i in cn.unroll(4)]
            from_b = [load_16x16(tile_b, n + 16 * j, k) for j in cn.unroll(4)]  # two atoms' worth each
            for i, j in np.ndindex(4, 8):
                atom(totals[i][j], from_a[i], from_b[j // 2][j % 2 :: 2])
        cuda.syncthreads()
    for i, j, e in np.ndindex(4, 8, 4):
        row, column = atom.c_coord(cn.arch.lane_index(), e)
        d[top + m + 16 * i + row, left + n + 8 * j + column] = totals[i][j][e]


def multiply(a, b, d):
    kernel[(d.shape[1] // TILE, d.shape[0] // TILE), THREADS, 0, 2 * tile.size_bytes](a, b.T, d)


# %%
a, w = np.random.default_rng(0).standard_normal((2, 128, 128)).astype(DTYPE)
d = np.full((128, 128), np.nan, np.float32)
with cn.emulator.profile() as report:
    multiply(a, w.T, d)
cn.testing.assert_gemm_close(d, a, w.T)
print(f"Bank conflicts: {report.bank_conflicts}")

# %% [markdown]
# For comparison, take the library's own kernel without tensor cores, which it calls `"simt"`.

# %%
(a, w), d = np.zeros((2, 4096, 4096), DTYPE), np.zeros((4096, 4096), np.float32)
before = cn.emulator.estimate(lambda: cn.gemm(a, w.T, out=d, config=cn.GemmConfig(op_class="simt")))
after = cn.emulator.estimate(lambda: multiply(a, w.T, d))
print("Before, ordinary arithmetic:", before, "After, tensor cores:", after, sep="\n\n")

# %% [markdown]
# That is a large gain, and yet the tensor cores are idle half of the time. With arithmetic this fast, all the remaining
# lessons are about keeping it fed.
#
# ## Exercise
#
# Multiply a stack of small matrices, `d = a @ b`, where `a` is (count, 16, K), `b` is (count, K, 8) and `d` is
# (count, 16, 8). K is a multiple of 16, and the count may be anything.
#
# Give each product to one warp, which walks along K with `atom`. Nothing is used twice, so shared memory has nothing to
# offer: load as `one_instruction` does. All 32 lanes must run an `mma.sync`, so a guard may turn away only whole warps.


# %%
def my_small_products(a, b, d):
    raise NotImplementedError


# %%
cn.course.check(my_small_products)
