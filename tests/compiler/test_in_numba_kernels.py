"""Ordinary `numba.cuda.jit` kernels: through `cn.jit` on either back end, and by Numba's own launcher on a GPU."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import cutlass_numba as cn

cuda = cn.cuda
prmt = cn.inline_ptx("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", pure=True)
loop = cn.threadblock.main_loop(np.float16, (32, 32, 32))
pytestmark = pytest.mark.filterwarnings("ignore:.*(under-utilization|Host array used)")


@pytest.fixture(params=["cn.jit", pytest.param("numba", marks=pytest.mark.gpu)])
def launcher(request):
    return cn.jit if request.param == "cn.jit" else lambda kernel: kernel


@cuda.jit(device=True)
def softened(x):
    return math.sqrt(abs(x)) + math.sin(x)


def test_shared_and_local_arrays_math_atomics_and_shuffles_run_unchanged(launcher):
    @cuda.jit
    def kernel(x, total, counts):
        i, partial, own = cuda.grid(1), cuda.shared.array(2, np.float64), cuda.local.array(4, np.float64)
        for j in range(4):
            own[(i + j) % 4] = softened(x[i, j])
        value = own[0] + own[1] + own[2] + own[3]
        for distance in (16, 8, 4, 2, 1):
            value += cuda.shfl_down_sync(0xFFFFFFFF, value, distance)
        if cuda.laneid == 0:
            partial[cuda.threadIdx.x // 32] = value
        positives = cuda.syncthreads_count(np.int32(x[i, 0] > 0))
        if cuda.threadIdx.x == 0:
            cuda.atomic.add(total, 0, partial[0] + partial[1])
            cuda.atomic.max(counts, 0, positives)

    x, total, counts = np.random.default_rng(0).normal(0, 50, (192, 4)), np.zeros(1), np.zeros(1, np.int32)
    launcher(kernel)[3, 64](x, total, counts)
    np.testing.assert_allclose(total, (np.sqrt(np.abs(x)) + np.sin(x)).sum(), rtol=1e-12)
    assert counts[0] == (x[:, 0] > 0).reshape(3, 64).sum(1).max()


def test_numbas_own_rules_keep_arithmetic_in_64_bits():
    def kernel(x, out):
        out[0] = x[0] * x[0]

    x, ours, numbas = np.array([100_000], np.int32), np.zeros(1, np.int64), np.zeros(1, np.int64)
    cn.jit(kernel)[1, 1](x, ours)
    cn.jit(cuda.jit(kernel))[1, 1](x, numbas)
    assert (ours[0], numbas[0]) == ((x * x)[0], 10**10)


def test_print_writes_each_threads_line_on_the_emulator(capsys):
    @cn.jit
    def kernel(x):
        print("thread", cuda.threadIdx.x, x[cuda.threadIdx.x])

    with cn.options(backend="emulator"):
        kernel[1, 2](np.array([1.5, -2], np.float32))
    assert capsys.readouterr().out == "thread 0 1.500000\nthread 1 -2.000000\n"


@dataclass(frozen=True)
class Shuffle(cn.Component):
    selector: int

    @cn.device_function
    def apply(self, words, flip=0):
        return prmt(words[0], words[1], self.selector) ^ flip


@cn.device_function
def doubled(x):
    return 2 * x


def test_components_fragments_and_device_functions_work_in_a_numba_kernel(launcher):
    even_bytes = Shuffle(0x6420)

    @cuda.jit
    def kernel(x, out):
        words = cn.Fragment(np.uint32, 2)
        for j in cn.unroll(2):
            words[j] = x[cuda.threadIdx.x, j]
        out[cuda.threadIdx.x] = doubled(even_bytes.apply(words, flip=1))

    x, out = np.random.default_rng(0).integers(0, 2**32, (8, 2), np.uint32), np.zeros(8, np.uint32)
    launcher(kernel)[1, 8](x, out)
    np.testing.assert_array_equal(out, (x.view(np.uint8)[:, ::2].copy().view(np.uint32)[:, 0] ^ 1) * 2)


def test_a_main_loop_works_in_a_numba_kernel(launcher):
    @cuda.jit
    def kernel(a, b, d):
        top = cuda.blockIdx.x * 32
        accumulator = loop.multiply(a, b, top, 0)
        for i in range(len(accumulator)):
            row, column = accumulator.coord(i)
            if top + row < d.shape[0]:
                d[top + row, column] = accumulator[i]

    rng = np.random.default_rng(0)
    a, b, d = (
        rng.normal(size=(50, 72)).astype(np.float16),
        rng.normal(size=(72, 32)).astype(np.float16),
        np.zeros((50, 32), np.float32),
    )
    launcher(kernel)[2, loop.threads, 0, loop.shared_bytes](a, b, d)
    cn.testing.assert_gemm_close(d, a, b)
