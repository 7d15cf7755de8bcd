import numpy as np
import pytest

from cutlass_numba.arch import MMA_ATOMS, SCALAR_ATOMS, mma_atoms, scalar_atoms, wmma_atoms


def tables(atom):
    m, n, k = atom.shape
    yield atom.a_coord, atom.a_elements, (m, k)
    yield atom.b_coord, atom.b_elements, (k, n)
    yield atom.c_coord, atom.c_elements, (m, n)


def test_every_element_has_one_owner_but_voltas_operands_two():
    for atom in MMA_ATOMS + SCALAR_ATOMS:
        copies = 1 if atom.instruction_shape == atom.shape else 2
        for (coord, count, shape), owners in zip(tables(atom), (copies, copies, 1), strict=True):
            places = np.ravel_multi_index(coord(*np.indices((atom.threads, count))), shape)
            assert (np.bincount(places.ravel(), minlength=np.prod(shape)) == owners).all(), atom


def test_ownership_is_a_lanes_part_plus_an_elements_part():
    for atom in MMA_ATOMS + SCALAR_ATOMS:
        for coord, count, _ in tables(atom):
            lane, i = np.indices((atom.threads, count))
            assert np.array_equal(coord(lane, i), np.add(coord(lane, 0 * i), coord(0 * lane, i))), atom


def test_m16n8k16_is_owned_as_the_ptx_manual_says():
    atom = mma_atoms("float16", "float16", "float32", None, "sm_80")[0]
    assert atom.opcode == "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
    assert (atom.a_registers, atom.b_registers, atom.c_registers) == (4, 2, 4)
    lane = 4 * 3 + 1  # groupID 3, threadID_in_group 1
    assert [atom.a_coord(lane, i) for i in range(0, 8, 2)] == [(3, 2), (11, 2), (3, 10), (11, 10)]
    assert [atom.b_coord(lane, i) for i in range(4)] == [(2, 3), (3, 3), (10, 3), (11, 3)]
    assert [atom.c_coord(lane, i) for i in range(4)] == [(3, 2), (3, 3), (11, 2), (11, 3)]


@pytest.mark.parametrize(
    ("query", "shapes"),
    [
        (("float16", "float16", "float16", None, "sm_75"), [(16, 8, 8)] + [(8, 8, 4)] * 4),
        (("bfloat16", "bfloat16", "float32", None, "sm_75"), []),
        (("float32", "float32", "float32", None, "sm_90a"), []),
        (("float32", "float32", "float32", "tf32", "sm_80"), [(16, 8, 8), (16, 8, 4)]),
        (("float64", "float64", "float64", None, "sm_89"), [(8, 8, 4)]),
        (("float64", "float64", "float64", None, "sm_90"), [(16, 8, 16), (16, 8, 8), (16, 8, 4), (8, 8, 4)]),
        (("uint8", "int8", "int32", "saturate", "sm_80"), [(16, 8, 32), (16, 8, 16), (8, 8, 16)]),
        (("int4", "uint4", "int32", None, "sm_75"), [(8, 8, 32)]),
        (("uint1", "uint1", "int32", "xor_popc", "sm_75"), [(8, 8, 128)]),
        (("uint1", "uint1", "int32", "and_popc", "sm_75"), []),
        (("float8_e4m3fn", "float8_e5m2", "float32", None, "sm_86"), []),
        (("float8_e4m3fn", "float8_e5m2", "float32", None, "sm_89"), [(16, 8, 32), (16, 8, 16)]),
    ],
)
def test_a_generation_offers_its_shapes_with_the_largest_k_first(query, shapes):
    assert [atom.instruction_shape for atom in mma_atoms(*query)] == shapes


def test_the_other_tables_are_searched_by_type_too():
    assert [atom.shape for atom in scalar_atoms("int8", "uint8", "int32")] == [(1, 1, 4), (1, 1, 1)]
    assert [atom.opcode for atom in scalar_atoms("float32", "complex64", "complex64")] == ["fma.rn.f32"]
    found = wmma_atoms("uint8", "uint8", "int32", None, "sm_75")
    assert {atom.shape for atom in found} == {(16, 16, 16), (32, 8, 16), (8, 32, 16)}
    assert len({(atom.a_layout, atom.b_layout) for atom in found}) == 4
    assert wmma_atoms("int8", "uint8", "int32", None, "sm_90a") == ()
