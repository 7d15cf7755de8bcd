"""WMMA: a warp loads, multiplies and stores whole matrices, in fragments whose order of elements is unspecified.

The order differs between generations, so these atoms have no ownership tables. An accumulator gets its rows and
columns by `store`, usually to shared memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.mma import CONSTRAINTS, Atom, Shape, matching, operand_lists
from cutlass_numba.compiler import Fragment, Pointer, device_function, inline_ptx, is_constant
from cutlass_numba.dtypes import DType, ptx_name, sizeof_bits
from cutlass_numba.errors import ConfigError
from cutlass_numba.target import Target

LAYOUTS = ("row", "col")
_STRIDE_UNIT_BITS = 128


@dataclass(frozen=True)
class WmmaAtom(Atom):
    """One shape and type of `wmma.mma`, with its loads and its store.

    A matrix starts at a multiple of 32 bytes, in global or shared memory. Its `stride`, in elements, is the distance
    between rows if its layout is "row" and between columns if "col", and is a multiple of 16 bytes.
    """

    a_layout: str = "row"
    b_layout: str = "col"

    @property
    def a_elements(self) -> int:
        """Fragments of float16 have 16 elements whatever the shape, so lanes hold copies."""
        return 16 if self.a == dtypes.float16 else super().a_elements

    @property
    def b_elements(self) -> int:
        return 16 if self.b == dtypes.float16 else super().b_elements

    @property
    def opcode(self) -> str:
        a, b, c = *self.operand_names, ptx_name(self.accumulator)
        popcount = self.math.split("_") if self.math in ("xor_popc", "and_popc") else []
        types = [c, c] if self.a == dtypes.float16 else [c, a, b, c]
        saturate = ["satfinite"] if self.math == "saturate" else []
        layouts = self.a_layout, self.b_layout
        return ".".join(["wmma.mma", *popcount, "sync.aligned", *layouts, self.shape_name, *types, *saturate])

    def _move(self, matrix: str, layout: str, space: str) -> Any:
        """The load of matrix "a", "b" or "c", or the store of "d". Operands: registers, address, stride."""
        if layout not in LAYOUTS:
            raise ConfigError(f"layout={layout!r} is not a layout of WMMA; use 'row' or 'col'")
        c = (ptx_name(self.accumulator), self.c_dtype, self.c_registers)
        a = (self.operand_names[0], self.a_dtype, self.a_registers)
        b = (self.operand_names[1], self.b_dtype, self.b_registers)
        name, dtype, count = {"a": a, "b": b, "c": c, "d": c}[matrix]
        suffix = f"{matrix}.sync.aligned.{layout}.{self.shape_name}.{space}.{name}"
        (registers,), address, stride = operand_lists(count), f"[${count}]", f"${count + 1}"
        inputs = "r,r" if space == "shared" else "l,r"
        if matrix == "d":
            text = f"wmma.store.{suffix} {address}, {registers}, {stride};"
            return inline_ptx(text, f"{CONSTRAINTS[dtype]}," * count + inputs)
        text = f"wmma.load.{suffix} {registers}, {address}, {stride};"
        return inline_ptx(text, f"={CONSTRAINTS[dtype]}," * count + inputs, results=dtype)

    @device_function
    def _load(self, matrix: str, layout: str, pointer: Pointer, stride: Any, into: Fragment) -> Fragment:
        if is_constant(stride):
            _check_stride(stride, self.accumulator if matrix == "c" else self.a)
        into[:] = self._move(matrix, layout, pointer.space)(pointer, stride)
        return into

    @device_function
    def load_a(self, pointer: Pointer, stride: Any) -> Fragment:
        """Loads the m x k matrix at `pointer`, in `a_layout`."""
        return self._load("a", self.a_layout, pointer, stride, Fragment(self.a_dtype, self.a_registers))

    @device_function
    def load_b(self, pointer: Pointer, stride: Any) -> Fragment:
        """Loads the k x n matrix at `pointer`, in `b_layout`."""
        return self._load("b", self.b_layout, pointer, stride, Fragment(self.b_dtype, self.b_registers))

    @device_function
    def load_c(self, pointer: Pointer, stride: Any, layout: str = "row") -> Fragment:
        """Loads an m x n accumulator. A new `Fragment(c_dtype, c_registers)` is one of zeros."""
        return self._load("c", layout, pointer, stride, Fragment(self.c_dtype, self.c_registers))

    @device_function
    def store(self, pointer: Pointer, stride: Any, c: Any, layout: str = "row") -> None:
        """Stores the accumulator `c` as an m x n matrix."""
        if is_constant(stride):
            _check_stride(stride, self.accumulator)
        self._move("d", layout, pointer.space)(c, pointer, stride)


def _check_stride(stride: int, dtype: DType) -> None:
    unit = _STRIDE_UNIT_BITS // sizeof_bits(dtype)
    if stride % unit:
        raise ConfigError(f"WMMA's stride must be a multiple of 16 bytes, not {stride} of {dtype}; pad it to {unit}")


_K16 = ((16, 16, 16), (32, 8, 16), (8, 32, 16))

# Operand types (A and B take the same one), accumulators, kinds of math, shapes, and the first generation.
_FAMILIES: tuple[tuple[tuple[DType, ...], tuple[DType, ...], tuple[str | None, ...], tuple[Shape, ...], int], ...] = (
    ((dtypes.float16,), (dtypes.float32, dtypes.float16), (None,), _K16, 70),
    ((dtypes.int8, dtypes.uint8), (dtypes.int32,), (None, "saturate"), _K16, 72),
    ((dtypes.int4, dtypes.uint4), (dtypes.int32,), (None, "saturate"), ((8, 8, 32),), 75),
    ((dtypes.uint1,), (dtypes.int32,), ("xor_popc",), ((8, 8, 128),), 75),
    ((dtypes.uint1,), (dtypes.int32,), ("and_popc",), ((8, 8, 128),), 80),
    ((dtypes.bfloat16,), (dtypes.float32,), (None,), _K16, 80),
    ((dtypes.float32,), (dtypes.float32,), ("tf32",), ((16, 16, 8),), 80),
    ((dtypes.float64,), (dtypes.float64,), (None,), ((8, 8, 4),), 80),
)


def _rows() -> Iterator[WmmaAtom]:
    for operands, accumulators, maths, shapes, min_sm in _FAMILIES:
        for operand, accumulator, math, shape in product(operands, accumulators, maths, shapes):
            # Sub-byte operands must have K contiguous.
            layouts = [("row", "col")] if operand in dtypes.SUB_BYTE else product(LAYOUTS, LAYOUTS[::-1])
            for a_layout, b_layout in layouts:
                yield WmmaAtom(shape, operand, operand, accumulator, math, min_sm, a_layout, b_layout)


WMMA_ATOMS = tuple(_rows())


def wmma_atoms(a: Any, b: Any, accumulator: Any, math: str | None, target: Target | str) -> tuple[WmmaAtom, ...]:
    """The WMMA atoms that `target` has for these types, in every shape and layout; empty if there are none."""
    return matching(WMMA_ATOMS, a, b, accumulator, math, target)
