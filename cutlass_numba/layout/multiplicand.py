"""CUTLASS's swizzled shared-memory layouts for tensor-core operands: three formulas under sixteen names.

Each moves whole vectors, so that both the threadblock's stores and a warp's loads reach all 32 banks. A formula
sends (contiguous, strided) to a line of storage and a position in it. The `ColumnMajor` and `RowMajor` forms only
say which axis of a matrix is the contiguous one.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from cutlass_numba.compiler import device_function
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.base import Layout, check_positive, widen
from cutlass_numba.layout.coord import Coord, Index, MatrixCoord, PitchLinearCoord, ceil_div

Pair = tuple[Index, Index]

VECTORS_ACROSS_BANKS = 8  # 32 banks of 4 bytes hold 8 vectors of 16


@dataclass(frozen=True)
class _Multiplicand(Layout):
    element_bits: int

    coord_type: ClassVar[type[Coord]] = PitchLinearCoord
    access_bits: ClassVar[int] = 128
    contiguous_axis: ClassVar[int] = 0
    stride_axis: ClassVar[int] = 0  # which of (contiguous, strided) runs along a line, and so sets the stride

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, element_bits=self.element_bits)
        if self.access_bits % self.element_bits:
            raise ConfigError(
                f"{type(self).__name__} moves vectors of {self.access_bits} bits, which element_bits="
                f"{self.element_bits} does not divide; use a power of two up to {self.access_bits}"
            )

    @property
    def elements_per_access(self) -> int:
        """The elements in a vector, which stay adjacent."""
        return self.access_bits // self.element_bits

    @property
    def tile(self) -> PitchLinearCoord:
        """The (contiguous, strided) block within which elements move. Storage comes in whole blocks."""
        return PitchLinearCoord(VECTORS_ACROSS_BANKS * self.elements_per_access, 4)

    @property
    def _strides_per_line(self) -> int:
        return 1

    def _place(self, contiguous: Index, strided: Index) -> Pair:
        """The (line, position) of an element."""
        raise NotImplementedError

    def _find(self, line: Index, position: Index) -> Pair:
        """The (contiguous, strided) of the element that `_place` puts there."""
        raise NotImplementedError

    @device_function
    def _contiguous_first(self, pair: Any) -> Pair:
        return pair[self.contiguous_axis], pair[1 - self.contiguous_axis]

    @device_function
    def _whole_tiles(self, extent: Any, axis: int) -> Index:
        return ceil_div(self._contiguous_first(extent)[axis], self.tile[axis]) * self.tile[axis]

    @device_function
    def __call__(self, coord: Any) -> Index:
        line, position = self._place(*self._contiguous_first(self._widened(coord)))
        return line * self._strides_per_line * self.stride[0] + position

    @device_function
    def inverse(self, offset: Index) -> Any:
        offset, pitch = widen(offset), widen(self.stride[0]) * self._strides_per_line
        return self.coord_type(*self._contiguous_first(self._find(offset // pitch, offset % pitch)))

    @device_function
    def capacity(self, extent: Any) -> Index:
        return self._whole_tiles(self._extent(extent), 1 - self.stride_axis) * self.stride[0]

    @device_function
    def _packed_stride(self, extent: Any) -> tuple[Index, ...]:
        return (self._whole_tiles(extent, self.stride_axis),)


class _VoltaCongruous(_Multiplicand):
    """In a block of 8 x 4 vectors, two bits of the vector's number choose its line, and the third its half of it."""

    line_shift: ClassVar[int]
    half_shift: ClassVar[int]

    @classmethod
    @device_function
    def packed(cls, extent: Any, element_bits: int) -> Self:
        """The layout that stores `extent`, rounded up to whole tiles, with no gaps."""
        return cls(0, element_bits)._packed_for(extent)

    @device_function
    def _place(self, contiguous: Index, strided: Index) -> Pair:
        width = self.elements_per_access
        vector = contiguous // width
        line, half = vector >> self.line_shift & 3, vector >> self.half_shift & 1
        slot = (vector & ~7) + 4 * half + (strided & 3 ^ line)
        return (strided & ~3) + line, slot * width + contiguous % width

    @device_function
    def _find(self, line: Index, position: Index) -> Pair:
        width = self.elements_per_access
        slot = position // width
        vector = (slot & ~7) + ((line & 3) << self.line_shift) + ((slot >> 2 & 1) << self.half_shift)
        return vector * width + position % width, line ^ (slot & 3)


class VoltaTensorOpMultiplicandCongruous(_VoltaCongruous):
    """Volta's A with M contiguous. By (vector, strided) of what each slot holds:

    line 0:  0,0  0,1  0,2  0,3  1,0  1,1  1,2  1,3
    line 1:  2,1  2,0  2,3  2,2  3,1  3,0  3,3  3,2    and so on for lines 2 and 3
    """

    line_shift, half_shift = 1, 0


class VoltaTensorOpMultiplicandBCongruous(_VoltaCongruous):
    """Volta's B with N contiguous. By (vector, strided) of what each slot holds:

    line 0:  0,0  0,1  0,2  0,3  4,0  4,1  4,2  4,3
    line 1:  1,1  1,0  1,3  1,2  5,1  5,0  5,3  5,2    and so on for lines 2 and 3
    """

    line_shift, half_shift = 0, 2


@dataclass(frozen=True)
class VoltaTensorOpMultiplicandCrosswise(_Multiplicand):
    """Volta's A or B with K contiguous. Each 64-bit vector of K has a line, which holds it for every strided index.

    Within each 16 of those, the slots are a 4 x 4 transpose with an XOR on top. `kblock`, the K of one stage, is
    there for iterators and moves no element.
    """

    kblock: int

    access_bits = 64
    stride_axis = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, kblock=self.kblock)

    @classmethod
    @device_function
    def packed(cls, extent: Any, element_bits: int, kblock: int) -> Self:
        """The layout that stores `extent`, rounded up to whole tiles, with no gaps."""
        return cls(0, element_bits, kblock)._packed_for(extent)

    @property
    def tile(self) -> PitchLinearCoord:
        return PitchLinearCoord(self.elements_per_access, 16)

    @property
    def _strides_per_line(self) -> int:
        return self.elements_per_access

    @device_function
    def _twist(self, line: Index, index: Index) -> Index:
        return (line >> 1 & 3) ^ (index >> 3 & 2)

    @device_function
    def _transpose(self, index: Index) -> Index:
        return (index & ~15) + 4 * (index & 3) + (index >> 2 & 3)

    @device_function
    def _place(self, contiguous: Index, strided: Index) -> Pair:
        width = self.elements_per_access
        line = contiguous // width
        slot = self._transpose(strided) ^ self._twist(line, strided)
        return line, slot * width + contiguous % width

    @device_function
    def _find(self, line: Index, position: Index) -> Pair:
        width = self.elements_per_access
        slot = position // width
        return line * width + position % width, self._transpose(slot ^ self._twist(line, slot))


@dataclass(frozen=True)
class TensorOpMultiplicand(_Multiplicand):
    """Turing's swizzle for `ldmatrix`: a vector's slot among the 8 that span the banks is XORed with its line.

    `crosswise` contiguous elements stay together. If they are narrower than the banks, successive strided indices
    share a line. With `crosswise` of 4 vectors, by (vector, strided) of what each slot holds:

        line 0:  0,0  1,0  2,0  3,0  0,1  1,1  2,1  3,1
        line 1:  1,2  0,2  3,2  2,2  1,3  0,3  3,3  2,3
    """

    crosswise: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, crosswise=self.crosswise)
        allowed = [vectors * self.elements_per_access for vectors in (1, 2, 4, VECTORS_ACROSS_BANKS)]
        if self._run not in allowed:
            raise ConfigError(
                f"{type(self).__name__} needs crosswise to be 1, 2, 4 or 8 vectors of 128 bits, but got "
                f"{self.crosswise} elements of {self.element_bits} bits; use one of {allowed}"
            )

    @classmethod
    @device_function
    def packed(cls, extent: Any, element_bits: int, crosswise: int) -> Self:
        """The layout that stores `extent`, rounded up to whole tiles, with no gaps."""
        return cls(0, element_bits, crosswise)._packed_for(extent)

    @property
    def _run(self) -> int:
        return self.crosswise

    @property
    def _strides_per_line(self) -> int:
        return VECTORS_ACROSS_BANKS * self.elements_per_access // self._run

    @property
    def tile(self) -> PitchLinearCoord:
        return PitchLinearCoord(self._run, self._strides_per_line)

    @property
    def _twist(self) -> tuple[int, int]:
        """(period, step): line i has its positions XORed with `i % period * step`."""
        return 8 if self._strides_per_line == 1 else 4, self.elements_per_access

    @device_function
    def _place(self, contiguous: Index, strided: Index) -> Pair:
        (run, sharing), (period, step) = self.tile, self._twist
        line = strided // sharing
        position = (contiguous // run * sharing + strided % sharing) * run + contiguous % run
        return line, position ^ (line % period * step)

    @device_function
    def _find(self, line: Index, position: Index) -> Pair:
        (run, sharing), (period, step) = self.tile, self._twist
        position = position ^ (line % period * step)
        return position // (run * sharing) * run + position % run, line * sharing + position // run % sharing


class TensorOpMultiplicandCrosswise(TensorOpMultiplicand):
    """Turing's A or B with K contiguous. `crosswise` is the K of one stage."""


class TensorOpMultiplicandCongruous(TensorOpMultiplicand):
    """Turing's A or B with M or N contiguous.

    `ldmatrix` cannot transpose 32-bit elements, so a warp loads those singly, 8 from each of 4 lines. Their swizzle
    therefore moves pairs of vectors, always spans the banks, and ignores `crosswise`.
    """

    @property
    def _run(self) -> int:
        return VECTORS_ACROSS_BANKS * self.elements_per_access if self.element_bits == 32 else self.crosswise

    @property
    def _twist(self) -> tuple[int, int]:
        return (4, 2 * self.elements_per_access) if self.element_bits == 32 else super()._twist


class _ColumnMajor(_Multiplicand):
    coord_type = MatrixCoord


class _RowMajor(_Multiplicand):
    coord_type = MatrixCoord
    contiguous_axis = 1


class ColumnMajorVoltaTensorOpMultiplicandCongruous(VoltaTensorOpMultiplicandCongruous, _ColumnMajor):
    """For a matrix whose columns are contiguous."""


class RowMajorVoltaTensorOpMultiplicandCongruous(VoltaTensorOpMultiplicandCongruous, _RowMajor):
    """For a matrix whose rows are contiguous."""


class ColumnMajorVoltaTensorOpMultiplicandBCongruous(VoltaTensorOpMultiplicandBCongruous, _ColumnMajor):
    """For a matrix whose columns are contiguous."""


class RowMajorVoltaTensorOpMultiplicandBCongruous(VoltaTensorOpMultiplicandBCongruous, _RowMajor):
    """For a matrix whose rows are contiguous."""


class ColumnMajorVoltaTensorOpMultiplicandCrosswise(VoltaTensorOpMultiplicandCrosswise, _ColumnMajor):
    """For a matrix whose columns are contiguous."""


class RowMajorVoltaTensorOpMultiplicandCrosswise(VoltaTensorOpMultiplicandCrosswise, _RowMajor):
    """For a matrix whose rows are contiguous."""


class ColumnMajorTensorOpMultiplicandCongruous(TensorOpMultiplicandCongruous, _ColumnMajor):
    """For a matrix whose columns are contiguous."""


class RowMajorTensorOpMultiplicandCongruous(TensorOpMultiplicandCongruous, _RowMajor):
    """For a matrix whose rows are contiguous."""


class ColumnMajorTensorOpMultiplicandCrosswise(TensorOpMultiplicandCrosswise, _ColumnMajor):
    """For a matrix whose columns are contiguous."""


class RowMajorTensorOpMultiplicandCrosswise(TensorOpMultiplicandCrosswise, _RowMajor):
    """For a matrix whose rows are contiguous."""
