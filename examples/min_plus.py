"""Shortest paths by a min-plus product: the library's main loop around a thread-level operation of one's own."""

import numpy as np

import cutlass_numba as cn


class MinPlus(cn.thread.Mma):
    zero = np.inf

    @cn.device_function
    def multiply_add(self, a, b, c):
        return min(a + b, c)


loop = cn.threadblock.main_loop(np.float32, (32, 64, 8), thread=MinPlus, alignment_bytes=4)


@cn.jit
def min_plus(a, b, d):
    row, column = cn.cuda.blockIdx.x * loop.shape[0], cn.cuda.blockIdx.y * loop.shape[1]
    loop.multiply(a, b, row, column).store(d, row, column)


rng, n = np.random.default_rng(0), 75
edges = np.where(rng.random((n, n)) < 0.1, rng.integers(1, 100, (n, n)), np.inf).astype(np.float32)
np.fill_diagonal(edges, 0)

two_hops = np.empty_like(edges)
min_plus[(-(-n // loop.shape[0]), -(-n // loop.shape[1])), loop.threads, 0, loop.shared_bytes](edges, edges, two_hops)

np.testing.assert_array_equal(two_hops, (edges[:, :, None] + edges).min(axis=1))
print("the shortest paths of up to two edges match NumPy")
