"""Tilings drawn from all that the search has on Hopper, each with a kind of fusion. Small integers keep it exact."""

import functools
import random
from dataclasses import replace

import numpy as np
import pytest
from support.arrays import small_integers

import cutlass_numba as cn
from cutlass_numba.device.choice import Machine, hierarchies
from cutlass_numba.device.problem import Arithmetic, Extent, Form
from cutlass_numba.target import HOPPER

pytestmark = pytest.mark.sweep
HALF = np.dtype(np.float16)


@functools.cache
def configs(k_major):
    form, machine = Form(Arithmetic.of(HALF, HALF, None, None), k_major, 2), Machine(HOPPER, HOPPER.shared_bytes, 132)
    ranked = hierarchies(form, Extent(1, 512, 512, 4096), cn.GemmConfig(op_class="wgmma"), machine)
    return sorted((x.config for x in ranked if x.config.split_k == 1), key=repr)


def matrix(rows, columns, is_row_major=True):
    return small_integers(rows, columns, dtype=HALF) if is_row_major else small_integers(columns, rows, dtype=HALF).T


def within_heads(y):
    heads = y.reshape(len(y), -1, 16)
    return (heads - heads.max(-1, keepdims=True)).reshape(y.shape)


EPILOGUES = {
    "bias": lambda y, other: np.maximum(y + other[0], 0),
    "matrix": lambda y, other: y * other,
    "rows": lambda y, other: y.max(axis=1),
    "columns": lambda y, other: y.sum(axis=0),
    "gate": lambda y, other: y[:, ::2] - 2 * y[:, 1::2],
    "heads": lambda y, other: within_heads(y),
}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kind", [*EPILOGUES, "paired", "gathered"])
def test_any_tiling_serves_any_fusion(kind, seed):
    rng = random.Random(f"{kind} {seed}")
    k_major = rng.choice([(True, True), (True, True), (True, False), (False, False)])
    takes_turns = [x for x in configs(k_major) if x.warp == x.threadblock and x.warp[0] * x.warp[1] >= 64 * 128]
    config = rng.choice(takes_turns if seed % 2 else configs(k_major))
    config = replace(config, stages=min(config.stages, 3), split_k=rng.choice([1, 1, 2]))
    m, n, k = rng.randrange(200, 520, 8), rng.randrange(256, 520, 64), rng.choice([72, 200])
    a, b, other = matrix(m, k, k_major[0]), matrix(k, n, not k_major[1]), matrix(m, n)
    product, kw = a.astype(np.float32) @ b.astype(np.float32), {"config": config, "out_dtype": np.float32}
    if kind == "paired":
        found, expected = cn.gemm(a, cn.Paired(b, -b), epilogue=lambda x, y: x - 2 * y, **kw), 3 * product
    elif kind == "gathered":
        index = np.arange(m, dtype=np.int32)[::-1].copy()
        found, expected = cn.gemm(cn.Rows(a, index), b, config=replace(config, cluster=(1, 1, 1))), product[index]
    else:
        found = cn.gemm(a, b, epilogue=EPILOGUES[kind], epilogue_args=(other,), **kw)
        expected = EPILOGUES[kind](product, other)
    np.testing.assert_array_equal(found, expected)
