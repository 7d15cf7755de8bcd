from contextlib import suppress
from itertools import product

import numpy as np
import pytest
from support.cutlass_tables import table_rows

from cutlass_numba import transform
from cutlass_numba.errors import ConfigError
from cutlass_numba.transform import (
    OutputTileThreadMap,
    PitchLinear2DThreadTileStripminedThreadMap,
    PitchLinearStripminedThreadMap,
    PitchLinearTilePolicyStripminedThreadContiguous,
    PitchLinearTilePolicyStripminedThreadStrided,
    PitchLinearWarpRakedThreadMap,
    PitchLinearWarpStripedThreadMap,
    TransposePitchLinearThreadMap,
    TransposePitchLinearThreadMap2DThreadTile,
    TransposePitchLinearThreadMapSimt,
)


def from_table(row):
    params = {name: from_table(value) if name == "base" else value for name, value in row["params"].items()}
    return getattr(transform, row["map"])(**params)


def elements(thread_map):
    """Each thread's elements, as (2, threads, accesses, elements of an access)."""
    starts = np.array(thread_map.initial_offset(np.arange(thread_map.threads)))
    moves = np.indices(thread_map.iterations).reshape(2, -1) * np.array(thread_map.delta)[:, None]
    inside = np.indices(thread_map.access_shape).reshape(2, -1)
    return starts[:, :, None, None] + moves[:, None, :, None] + inside[:, None, None, :]


def assert_covers_once(coords, tile, thread_map):
    counts = np.bincount(np.ravel_multi_index(tuple(coords), tile).ravel(), minlength=np.prod(tile))
    assert (counts == 1).all(), thread_map


def accepted(cls, *choices):
    maps = []
    for arguments in product(*choices):
        with suppress(ConfigError):
            maps.append(cls(*arguments))
    assert len(maps) >= 20
    return maps


@pytest.mark.parametrize("row", table_rows("thread_maps", "map"))
def test_thread_map_reproduces_the_table_that_cutlass_computes(row):
    thread_map = from_table(row)
    for name in ("tile", "access_shape", "iterations", "delta"):
        assert list(getattr(thread_map, name)) == row[name], name
    assert [list(thread_map.initial_offset(t)) for t in range(thread_map.threads)] == row["initial_offset"]


SHAPES = list(product((4, 24, 64, 256), (1, 4, 12, 16, 32, 96)))
THREADS = (1, 32, 96, 128, 256)
WIDTHS = (1, 3, 4)
ARRANGEMENTS = ((8, 4), (4, 8), (32, 1))
CHOICES = {
    PitchLinearStripminedThreadMap: (SHAPES, THREADS, WIDTHS),
    PitchLinearTilePolicyStripminedThreadContiguous: (SHAPES, THREADS, WIDTHS),
    PitchLinearTilePolicyStripminedThreadStrided: (SHAPES, THREADS, WIDTHS),
    PitchLinear2DThreadTileStripminedThreadMap: (SHAPES, THREADS, ((4, 4), (2, 8))),
    PitchLinearWarpRakedThreadMap: (SHAPES, THREADS, ARRANGEMENTS, WIDTHS),
    PitchLinearWarpStripedThreadMap: (SHAPES, THREADS, ARRANGEMENTS, WIDTHS),
}


@pytest.mark.parametrize("cls", CHOICES)
def test_a_map_that_can_be_built_covers_its_tile_once(cls):
    for thread_map in accepted(cls, *CHOICES[cls]):
        assert_covers_once(elements(thread_map), thread_map.shape, thread_map)


@pytest.mark.parametrize(
    ("cls", "base"),
    [
        (TransposePitchLinearThreadMapSimt, PitchLinearStripminedThreadMap),
        (TransposePitchLinearThreadMap2DThreadTile, PitchLinear2DThreadTileStripminedThreadMap),
    ],
)
def test_a_transposed_map_gives_each_thread_the_transpose_of_its_elements(cls, base):
    for thread_map in accepted(cls, accepted(base, *CHOICES[base])):
        before, after = (
            np.sort(np.ravel_multi_index(tuple(coords), thread_map.tile).reshape(thread_map.threads, -1))
            for coords in (elements(thread_map.base)[::-1], elements(thread_map))
        )
        np.testing.assert_array_equal(after, before)


def test_a_map_with_transposed_warps_covers_its_tile_once():
    bases = accepted(PitchLinearWarpRakedThreadMap, *CHOICES[PitchLinearWarpRakedThreadMap])
    for thread_map in accepted(TransposePitchLinearThreadMap, bases, [(2, 16)]):
        assert_covers_once(elements(thread_map), thread_map.tile, thread_map)


def output_starts(thread_map):
    """Where each access starts, as (2, steps, threads, accesses)."""
    step, thread, access = np.indices((thread_map.steps, thread_map.threads, thread_map.accesses), sparse=True)
    return np.array(
        thread_map.step_offset(step) + thread_map.initial_offset(thread) + thread_map.iteration_offset(access)
    )


def test_an_output_map_covers_its_tile_once_and_compacts_in_the_same_order():
    shapes = list(product((32, 96, 256), (1, 8), (1, 3, 4), (1, 2)))
    for thread_map in accepted(OutputTileThreadMap, shapes, [(1, 4), (2, 2, 3, 2)], (32, 96, 256), (1, 8), [16]):
        starts = output_starts(thread_map)
        inside = np.indices((1, thread_map.elements_per_access)).reshape(2, 1, 1, 1, -1)
        assert_covers_once(starts[..., None] + inside, thread_map.tile, thread_map)
        rows, columns = starts[:, 0]
        compacted = np.searchsorted(np.unique(rows), rows), columns
        np.testing.assert_array_equal(output_starts(thread_map.compacted)[:, 0], compacted)


def test_an_output_step_takes_a_few_rows_of_each_warp_in_whole_cache_lines():
    thread_map = OutputTileThreadMap((128, 8, 2), (1, 8), threads=128, elements_per_access=8, element_bits=16)
    rows, columns = output_starts(thread_map)
    assert np.unique(rows[1]).tolist() == [*range(8, 16), *range(72, 80)]
    cache_lines = (rows * 128 + columns)[0, :32, 0] * 2 // 128
    assert np.unique(cache_lines).size == 32 * 16 // 128


RAKED = PitchLinearWarpRakedThreadMap((64, 32), 128, (8, 4), 8)


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (PitchLinearStripminedThreadMap, ((100, 8), 32, 8), r"100 \(.*8 \("),
        (PitchLinearStripminedThreadMap, ((96, 8), 64, 1), r"96 \(.*64 \("),
        (PitchLinearStripminedThreadMap, ((24, 8), 32, 1), r"32 \(.*24 \("),
        (PitchLinearStripminedThreadMap, ((8, 4), 64, 1), r"4 \(.*8 \("),
        (PitchLinearStripminedThreadMap, ((8, 4), 0, 1), "threads, but got 0"),
        (PitchLinearStripminedThreadMap, ((8, 4, 2), 32, 1), r"shape, but got \(8, 4, 2\)"),
        (PitchLinearTilePolicyStripminedThreadStrided, ((8, 48), 32, 1), r"48 \(.*32 \("),
        (PitchLinearWarpRakedThreadMap, ((64, 32), 48, (8, 4), 8), r"48 \(.*32 \("),
        (PitchLinearWarpStripedThreadMap, ((64, 4), 128, (8, 4), 8), r"1 \(.*4 \("),
        (TransposePitchLinearThreadMap, (RAKED, (2, 8)), "16 lanes"),
        (TransposePitchLinearThreadMap, (None, (2, 16)), "PitchLinearWarpRakedThreadMap for base"),
        (TransposePitchLinearThreadMapSimt, (RAKED,), r"\(8, 1\)"),
        (OutputTileThreadMap, ((128, 8), (1, 8), 48, 8, 16), r"48 \(.*32 \("),
        (OutputTileThreadMap, ((32, 2), (1, 8), 32, 8, 16), r"4 \(.*16 \("),
        (OutputTileThreadMap, ((128, 0), (1, 8), 32, 8, 16), "positive integers for shape"),
    ],
)
def test_parameters_that_cannot_cover_the_tile_are_refused_with_the_figures(cls, arguments, message):
    with pytest.raises(ConfigError, match=message):
        cls(*arguments)
