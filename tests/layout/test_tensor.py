import numpy as np
import pytest

from cutlass_numba import dtypes
from cutlass_numba.errors import DTypeError, ShapeError
from cutlass_numba.layout import ColumnMajor, PredicateVector, RowMajor, SubbyteReference, TensorRef, TensorView


@pytest.mark.parametrize(("order", "cls"), [("C", RowMajor), ("F", ColumnMajor)])
def test_a_view_reads_and_writes_the_array_that_it_is_over(order, cls):
    matrix = np.arange(35.0).reshape(5, 7).copy(order)
    view = TensorView(matrix, cls.packed((5, 7)), (5, 7))
    view[4, 1] = -1
    assert matrix[4, 1] == -1 and view[2, 3] == matrix[2, 3]
    np.testing.assert_array_equal(view.to_numpy(), matrix)
    np.testing.assert_array_equal(view.subview((3, 4), (1, 2)).subview((2, 2), (1, 1)).to_numpy(), matrix[2:4, 3:5])
    assert view.ref.add_coord_offset((1, 2))[1, 1] == matrix[2, 3]
    assert view.add_pointer_offset(0).ref.add_pointer_offset(3)[0, 0] == matrix.ravel(order)[3]
    assert (view.size, view.capacity, view.contains((4, 6)), view.contains((5, 0))) == (35, 35, True, False)


@pytest.mark.parametrize(("dtype", "low", "high"), [(dtypes.int4, -8, 8), (dtypes.uint4, 0, 16), (dtypes.uint1, 0, 2)])
def test_sub_byte_elements_are_packed_lowest_bits_first(dtype, low, high):
    bits, values = dtypes.sizeof_bits(dtype), np.random.default_rng(0).integers(low, high, (8, 5))
    expected = np.packbits(values.reshape(-1, 1) >> np.arange(bits) & 1, bitorder="little")
    storage = np.full_like(expected, 0xA5)
    view = TensorView(storage, RowMajor(5), (8, 5), dtype=dtype)
    view[tuple(np.indices((8, 5)))] = values
    np.testing.assert_array_equal(storage, expected)
    np.testing.assert_array_equal(view.to_numpy(), values)


def test_setting_one_sub_byte_element_keeps_its_neighbours_and_its_sign():
    storage = np.array([0x76543210], np.uint32)
    element = SubbyteReference(storage, "int4", 4) + 2 - 3
    element.set(-2)
    assert storage[0] == 0x7654E210 and element.get() == -2 and element.get() < (element + 1).get()


def test_numpys_own_int4_arrays_are_not_taken_as_packed():
    assert TensorRef(np.array([1, -2, 3, -4], dtypes.int4), RowMajor(2))[1, 1] == -4


def test_predicates_are_those_of_a_boolean_array():
    first, second = np.random.default_rng(0).random((2, 70)) < 0.5
    a, b = PredicateVector(70), PredicateVector(70, False)
    assert all(a) and b.is_zero()
    for i in range(70):
        a[i], b[i] = first[i], second[i]
    assert (list(a), list(a & b), list(a | b)) == (list(first), list(first & second), list(first | second))
    assert len(a.words) == 3 and not a.is_zero()
    a.clear()
    assert a.is_zero()


def test_unused_bits_do_not_count_as_predicates():
    predicates = PredicateVector(2)
    predicates[0] = predicates[1] = False
    assert predicates.is_zero()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: TensorView(np.zeros(11), RowMajor(4), (3, 4)), ShapeError, "offset 11.*11 elements"),
        (lambda: TensorView(np.zeros(5, "u1"), RowMajor(4), (3, 4), dtype="int4"), ShapeError, "10 elements"),
        (lambda: TensorView(np.zeros(12), RowMajor(4), (3, 4, 1)), ShapeError, "2 axes"),
        (lambda: TensorView(np.zeros(12), RowMajor(4), (3, -4)), ShapeError, "negative"),
        (lambda: TensorRef(np.zeros((4, 4))[:, :2], RowMajor(4)), ShapeError, "gaps"),
        (lambda: TensorRef(np.zeros(4), RowMajor), DTypeError, "needs a layout"),
        (lambda: TensorRef([1, 2], RowMajor(2)), DTypeError, "list"),
        (lambda: TensorRef(np.zeros(4), RowMajor(2), dtype="int8"), DTypeError, "int8"),
        (lambda: SubbyteReference(np.zeros(4, "u1"), "int8"), DTypeError, "int8"),
        (lambda: SubbyteReference(np.zeros(4, dtypes.int4), "int4"), DTypeError, "packed bytes"),
        (lambda: PredicateVector(0), ShapeError, "got 0"),
        (lambda: PredicateVector(4)[4], ShapeError, "no index 4"),
        (lambda: PredicateVector(4) & PredicateVector(5), ShapeError, "4 and of 5"),
    ],
)
def test_bad_arguments_are_refused_with_their_values(build, error, message):
    with pytest.raises(error, match=message):
        build()
