import pickle
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cutlass_tables import table_rows
from support.layouts import PARAMETERS

from cutlass_numba import layout as layouts
from cutlass_numba.errors import ConfigError, ShapeError


def every_coord(extent):
    return tuple(np.indices(extent, np.int32).reshape(len(extent), -1))


@pytest.mark.parametrize("row", table_rows("layouts", "layout"))
def test_layout_reproduces_the_table_that_cutlass_computes(row):
    layout = getattr(layouts, row["layout"]).packed(row["extent"], **row["params"])
    coords = every_coord(row["extent"])
    assert list(layout.stride) == row["stride"]
    assert layout.capacity(row["extent"]) == row["capacity"]
    assert layout(coords).tolist() == row["offsets"]
    np.testing.assert_array_equal(layout.inverse(np.array(row["offsets"])), coords)


def test_every_exported_layout_has_parameters_under_test():
    exported = {getattr(layouts, name) for name in layouts.__all__}
    assert {cls for cls in exported if issubclass(cls, layouts.Layout)} == {layouts.Layout, *PARAMETERS}


@pytest.mark.parametrize("cls", PARAMETERS)
def test_packed_storage_of_any_extent_is_one_to_one_and_inverts(cls):
    rng = np.random.default_rng(0)
    for parameters in PARAMETERS[cls] * 3:
        extent = rng.integers(1, 70 if cls.rank == 2 else 9, cls.rank)
        layout, coords = cls.packed(extent, **parameters), every_coord(extent)
        offsets, storage = layout(coords), np.arange(layout.capacity(extent))
        assert offsets.min() >= 0 and offsets.max() < storage.size, (layout, extent)
        np.testing.assert_array_equal(layout.inverse(offsets), coords)
        np.testing.assert_array_equal(layout(layout.inverse(storage)), storage)


@pytest.mark.parametrize("cls", PARAMETERS)
def test_offsets_past_32_bits_are_right_for_32_bit_coordinates(cls):
    layout = cls.packed((1 << 20, 1 << 20) if cls.rank == 2 else (1 << 10,) * 4, **PARAMETERS[cls][0])
    last = (2**20 - 1,) * 2 if cls.rank == 2 else (2**10 - 1,) * 4
    offset = layout(last)
    assert type(offset) is int and offset > 2**39
    assert layout.inverse(offset) == last
    assert layout([np.array([item], np.int32) for item in last]).tolist() == [offset]
    assert layout(np.array(last, np.int32)) == offset


@pytest.mark.parametrize("cls", PARAMETERS)
def test_a_padded_stride_still_inverts(cls):
    extent = (40, 70) if cls.rank == 2 else (2, 3, 4, 5)
    packed = cls.packed(extent, **PARAMETERS[cls][0])
    slowest = cls.rank - 2
    padded = replace(packed, stride=[stride + 5 * (i == slowest) for i, stride in enumerate(packed.stride)])
    assert padded.capacity(extent) > packed.capacity(extent)
    np.testing.assert_array_equal(padded.inverse(padded(every_coord(extent))), every_coord(extent))


@settings(max_examples=25)
@given(*[st.integers(1, 5)] * 4)
def test_block_linear_layouts_are_the_dense_order_of_a_reshape(down, across, rows, columns):
    extent, storage = (down * rows, across * columns), np.arange(down * across * rows * columns)
    for cls, expected in (
        (layouts.RowMajorBlockLinear, storage.reshape(down, across, rows, columns).transpose(0, 2, 1, 3)),
        (layouts.ColumnMajorBlockLinear, storage.reshape(across, down, columns, rows).transpose(1, 3, 0, 2)),
    ):
        layout = cls.packed(extent, block_rows=rows, block_columns=columns)
        assert layout.capacity(extent) == storage.size
        np.testing.assert_array_equal(layout(every_coord(extent)), expected.ravel())


@pytest.mark.parametrize("bits", [1, 4, 8, 16])
@pytest.mark.parametrize("vectors", [2, 4, 8])
def test_ldmatrix_reads_a_crosswise_tile_from_all_banks(bits, vectors):
    width = 128 // bits
    layout = layouts.TensorOpMultiplicandCrosswise.packed((2 * vectors * width, 64), bits, vectors * width)
    vector, row = np.indices((2 * vectors, 64))
    slots = layout((vector * width, row)).reshape(-1, 8) // width % 8
    assert (np.sort(slots) == np.arange(8)).all()


def test_layouts_are_values():
    assert layouts.RowMajor(8) == layouts.RowMajor.packed((3, 8)) == pickle.loads(pickle.dumps(layouts.RowMajor([8])))
    assert len({layouts.RowMajor(8), layouts.RowMajor(np.int32(8)), layouts.ColumnMajor(8)}) == 2
    assert layouts.RowMajor.packed((0, 8)).capacity((0, 8)) == 0


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: layouts.RowMajor((1, 2)), ShapeError, r"1 integer stride.*\(1, 2\)"),
        (lambda: layouts.RowMajor(2.5), ShapeError, "2.5"),
        (lambda: layouts.RowMajor(4)((1, 2, 3)), ShapeError, "2 axes, but was given 3"),
        (lambda: layouts.TensorNHWC.packed((1, 2)), ShapeError, "4 axes, but was given 2"),
        (lambda: layouts.RowMajor.packed((4, -1)), ShapeError, "-1"),
        (lambda: layouts.RowMajor.packed((4, 1.5)), ShapeError, "1.5"),
        (lambda: layouts.RowMajorInterleaved.packed((4, 4), interleave=0), ConfigError, "interleave, but got 0"),
        (lambda: layouts.GeneralMatrix.packed((4, 4), interleave=0), ConfigError, "interleave, but got 0"),
        (lambda: layouts.RowMajorBlockLinear(4, 2, -2), ConfigError, "block_columns, but got -2"),
        (lambda: layouts.ContiguousMatrix.packed((4, 4), order="C"), ConfigError, "'C'.*'RowMajor'"),
        (lambda: layouts.VoltaTensorOpMultiplicandCongruous(64, 24), ConfigError, "element_bits=24"),
        (lambda: layouts.VoltaTensorOpMultiplicandCrosswise(64, 128, 32), ConfigError, "64 bits"),
        (lambda: layouts.TensorOpMultiplicand(128, 16, 128), ConfigError, r"128 elements.*\[8, 16, 32, 64\]"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(build, error, message):
    with pytest.raises(error, match=message):
        build()
