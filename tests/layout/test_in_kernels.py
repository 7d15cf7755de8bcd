"""The index code that the other tests check in plain Python gives the same in a kernel, on run-time values."""

from dataclasses import replace

import numpy as np
import pytest
from support.layouts import PARAMETERS

from cutlass_numba import dtypes
from cutlass_numba.arch import MMA_ATOMS
from cutlass_numba.compiler import cuda, device_function, pointer_to, shared_memory
from cutlass_numba.layout import (
    ColumnMajor,
    GemmCoord,
    GeneralMatrix,
    MatrixCoord,
    PredicateVector,
    RowMajor,
    RowMajorTensorOpMultiplicandCrosswise,
    SubbyteReference,
    TensorRef,
    TensorView,
)
from cutlass_numba.runtime import jit
from cutlass_numba.transform import (
    OutputTileThreadMap,
    PitchLinearStripminedThreadMap,
    PitchLinearWarpRakedThreadMap,
    TransposePitchLinearThreadMap,
)


def assert_same_in_a_kernel(function, inputs):
    """`function` takes one row of `inputs` as a tuple, and gives a list of integers. Returns the kernel's PTX."""
    count = inputs.shape[1]

    @jit
    def kernel(inputs, out):
        thread = cuda.threadIdx.x
        for i, value in enumerate(function(tuple([inputs[thread, j] for j in range(count)]))):
            out[thread, i] = value

    expected = np.array([function(tuple(row)) for row in inputs.tolist()], np.int64)
    out = np.full_like(expected, -1)
    kernel[1, len(inputs)](inputs, out)
    np.testing.assert_array_equal(out, expected)
    return kernel.ptx(inputs, out)


def test_every_layout_runs_in_a_kernel_with_run_time_extents_and_64_bit_offsets():
    cases = tuple((cls, tuple(variants[0].values())) for cls, variants in PARAMETERS.items())

    @device_function
    def function(row):
        results = []
        for cls, parameters in cases:
            extent, coord = (row[:2], row[6:8]) if cls.rank == 2 else (row[2:6], row[8:])
            layout = cls.packed(extent, *parameters)
            offset = layout(coord)
            results += [offset, layout.capacity(extent), *layout.stride, *layout.inverse(offset)]
        return results

    rng = np.random.default_rng(0)
    extents = rng.integers(1, [2**20] * 2 + [2**10] * 4, (16, 6))
    assert_same_in_a_kernel(function, np.hstack([extents, rng.integers(0, extents)]).astype(np.int32))


def test_32_bit_strides_and_coordinates_give_64_bit_offsets():
    constant = RowMajor(2**30)

    @device_function
    def function(row):
        general = GeneralMatrix((row[0], row[2]), "RowMajor")
        return [
            RowMajor(row[0])((7, 1)),
            constant(row[1:]),
            replace(constant, stride=row[0])(row[1:]),
            general(row[1:]),
        ]

    assert_same_in_a_kernel(function, np.array([[2**30, 9, 3], [2**31 - 1, 2**20, 4]], np.int32))


def test_coordinates_thread_maps_and_ownership_run_in_a_kernel():
    raked = PitchLinearWarpRakedThreadMap((2048, 2), 64, (32, 1), 16)
    maps = (PitchLinearStripminedThreadMap((32, 64), 64, 8), raked, TransposePitchLinearThreadMap(raked, (2, 16)))
    output = OutputTileThreadMap((64, 8, 2), (1, 8), 64, 4, 32)
    atoms = (MMA_ATOMS[0], MMA_ATOMS[-1])

    @device_function
    def function(row):
        thread, step = row
        problem = GemmCoord(thread, 5, k=step) * 3 + (1, 2, 3) - 2 * GemmCoord(step, step, 1)
        results = [*problem, *(problem.mk // 4), *(-problem.kn % (3, 5)), *problem.mn.ceil_div((8, 2)), problem.n]
        results += [problem.product(), problem.dot(problem), MatrixCoord(30, 4).contains(row), *(7 - problem)]
        for thread_map in maps:
            results += [*thread_map.initial_offset(thread)]
        results += [*(output.step_offset(step) + output.initial_offset(thread) + output.iteration_offset(1))]
        for atom in atoms:
            results += [*atom.a_coord(thread % 32, 3), *atom.b_coord(thread % 32, step % 4), *atom.c_coord(5, step % 4)]
        return results

    assert_same_in_a_kernel(function, np.stack([np.arange(64), np.arange(64) % 8], axis=1).astype(np.int32))


def test_predicates_stay_in_registers_under_run_time_indices():
    @device_function
    def function(row):
        guards, chosen = PredicateVector(40), PredicateVector(40, False)
        for i in range(row[0]):
            guards[i] = i % 3 == 0
        chosen[row[1]] = True
        return [guards[row[1]], guards[39], (guards & chosen).is_zero(), *(guards | chosen).words]

    ptx = assert_same_in_a_kernel(function, np.random.default_rng(0).integers(0, 40, (32, 2), np.int32))
    assert ".local" not in ptx


def test_views_transpose_a_ragged_matrix_through_swizzled_shared_memory():
    @jit
    def kernel(source, target):
        extent = MatrixCoord(*source.shape)
        matrix = TensorView(source, RowMajor.packed(extent), extent)
        swizzled = RowMajorTensorOpMultiplicandCrosswise.packed((16, 32), element_bits=16, crosswise=32)
        tile = TensorRef(shared_memory().cast(np.int16), swizzled)
        here = MatrixCoord(cuda.threadIdx.y, cuda.threadIdx.x)
        tile[here] = matrix[here] if matrix.contains(here) else 0
        cuda.syncthreads()
        corner = TensorView(pointer_to(target), ColumnMajor(20), (20, 40)).subview((16, 32), (2, 3))
        corner[15 - here.row, here.column] = tile[15 - here.row, here.column]

    source, target = np.arange(13 * 30, dtype=np.int16).reshape(13, 30), np.full(800, -1, np.int16)
    kernel[1, (32, 16), 0, 1024](source, target)
    expected = np.pad(np.pad(source, [(0, 3), (0, 2)]), [(2, 2), (3, 5)], constant_values=-1)
    np.testing.assert_array_equal(target.reshape(40, 20).T, expected)


@pytest.mark.parametrize(("dtype", "low", "high"), [(dtypes.int4, -8, 8), (dtypes.uint1, 0, 2)])
def test_threads_write_neighbouring_sub_byte_elements_at_once(dtype, low, high):
    @jit
    def kernel(values, packed, out):
        thread = cuda.threadIdx.x
        SubbyteReference(shared_memory(), dtype, thread).set(values[thread])
        cuda.syncthreads()
        matrix = TensorRef(packed, RowMajor(8), dtype=dtype)
        matrix[thread // 8, thread % 8] = (SubbyteReference(shared_memory(), dtype) + thread).get()
        cuda.syncthreads()
        out[thread] = matrix[7 - thread // 8, 7 - thread % 8]

    bits, values = dtypes.sizeof_bits(dtype), np.random.default_rng(0).integers(low, high, 64, np.int32)
    packed, out = np.full(8 * bits, 0xA5, np.uint8), np.zeros(64, np.int32)
    kernel[1, 64, 0, 32](values, packed, out)
    np.testing.assert_array_equal(packed, np.packbits(values[:, None] >> np.arange(bits) & 1, bitorder="little"))
    np.testing.assert_array_equal(out, values[::-1])
