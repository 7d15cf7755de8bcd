import operator
import pickle

import numpy as np
import pytest

from cutlass_numba.errors import ShapeError
from cutlass_numba.layout import BatchedGemmCoord, Coord, GemmCoord, GemmShape, MatrixCoord, Tensor4DCoord


@pytest.mark.parametrize("op", [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod])
@pytest.mark.parametrize("other", [GemmCoord(2, 3, 5), (2, 3, 5), [2, 3, 5], np.array([2, 3, 5]), 4, np.int32(4)])
def test_arithmetic_is_numpys_and_keeps_the_type(op, other):
    items = (7, -9, 11)
    result = op(GemmCoord(*items), other)
    assert type(result) is GemmCoord and result == tuple(op(np.array(items), np.array(other)))
    assert tuple(op(other, GemmCoord(*items))) == tuple(op(np.array(other), np.array(items)))


def test_items_have_cutlass_names_and_project_onto_the_operands():
    problem = BatchedGemmCoord(1, 2, k=3, batch=4)
    assert (problem.m, problem.n, problem.k, problem.batch) == problem == (1, 2, 3, 4)
    assert (problem.mk, problem.kn, problem.mn, problem.mnk) == ((1, 3), (3, 2), (1, 2), (1, 2, 3))
    assert (problem.mk.row, problem.mk.column, Tensor4DCoord(5, 6, 7, 8).w) == (1, 3, 7)


def test_a_shape_counts_tiles_and_elements():
    assert GemmShape(100, 64, 1).ceil_div((32, 32, 8)) == (4, 2, 1)
    assert (Coord(2, 3, 4).product(), np.sum(Coord(2, 3, 4)), Coord(2, 3, 4).dot((1, 0, -1))) == (24, 9, -2)
    assert -Coord(2, -3) == (-2, 3)


def test_items_may_be_arrays():
    rows = np.arange(-1, 4)
    assert MatrixCoord(3, 2).contains(MatrixCoord(rows, 0) + (0, 1)).tolist() == [False, True, True, True, False]  # noqa: RUF005


def test_a_coordinate_hashes_and_pickles_as_itself():
    copy = pickle.loads(pickle.dumps(MatrixCoord(1, 2)))
    assert repr(copy) == "MatrixCoord(1, 2)" and hash(copy) == hash((1, 2))


@pytest.mark.parametrize(
    "build",
    [
        lambda: MatrixCoord(1),
        lambda: MatrixCoord(1, 2, 3),
        lambda: MatrixCoord(1, row=2),
        lambda: MatrixCoord(1, 2) + GemmCoord(1, 2, 3),
        lambda: MatrixCoord(1, 2).contains((1,)),
    ],
)
def test_the_wrong_rank_is_refused(build):
    with pytest.raises(ShapeError, match="MatrixCoord"):
        build()
