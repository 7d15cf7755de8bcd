"""CUTLASS's layouts of matrices and 4-D tensors. Each names an order of axes, and some a block."""

from dataclasses import dataclass
from typing import Any, Self

from cutlass_numba.compiler import device_function
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.base import BlockedLayout, check_positive
from cutlass_numba.layout.coord import Index, PitchLinearCoord, Tensor4DCoord

ROW, COLUMN = 0, 1
N, H, W, C = 0, 1, 2, 3
ORDERS = {"RowMajor": (COLUMN, ROW), "ColumnMajor": (ROW, COLUMN)}

Block = tuple[tuple[int, Index], ...]


@dataclass(frozen=True)
class _Plain(BlockedLayout):
    @classmethod
    @device_function
    def packed(cls, extent: Any) -> Self:
        """The layout that stores `extent` with no gaps."""
        return cls((0,) * cls.stride_rank)._packed_for(extent)


@dataclass(frozen=True)
class _Interleaved(BlockedLayout):
    interleave: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, interleave=self.interleave)

    @property
    @device_function
    def block(self) -> Block:
        return ((self.axes[-1], self.interleave),)

    @classmethod
    @device_function
    def packed(cls, extent: Any, interleave: int) -> Self:
        """The layout that stores `extent`, rounded up to whole groups of `interleave`, with no gaps."""
        return cls((0,) * cls.stride_rank, interleave)._packed_for(extent)


@dataclass(frozen=True)
class _BlockLinear(BlockedLayout):
    block_rows: int
    block_columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, block_rows=self.block_rows, block_columns=self.block_columns)

    @property
    @device_function
    def block(self) -> Block:
        sizes = (self.block_rows, self.block_columns)
        return tuple([(axis, sizes[axis]) for axis in self.axes])

    @classmethod
    @device_function
    def packed(cls, extent: Any, block_rows: int, block_columns: int) -> Self:
        """The layout that stores `extent`, rounded up to whole blocks, with no gaps."""
        return cls(0, block_rows, block_columns)._packed_for(extent)


@dataclass(frozen=True)
class _Ordered(BlockedLayout):
    order: str = "ColumnMajor"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.order, str) or self.order not in ORDERS:
            raise ConfigError(f"order={self.order!r} is not an order of a matrix; use 'RowMajor' or 'ColumnMajor'")

    @property
    def axes(self) -> tuple[int, ...]:
        return ORDERS[self.order]


class _Tensor4D(BlockedLayout):
    coord_type = Tensor4DCoord
    rank, stride_rank = 4, 3


class RowMajor(_Plain):
    """A matrix whose rows are contiguous, and `stride[0]` apart."""

    axes = (COLUMN, ROW)


class ColumnMajor(_Plain):
    """A matrix whose columns are contiguous, and `stride[0]` apart."""

    axes = (ROW, COLUMN)


class PitchLinear(_Plain):
    """(contiguous, strided) coordinates: either of the two above, for code that need not know which."""

    coord_type = PitchLinearCoord
    axes = (0, 1)


class RowMajorInterleaved(_Interleaved):
    """Groups of `interleave` rows, `stride[0]` apart, each stored column by column."""

    axes = (COLUMN, ROW)


class ColumnMajorInterleaved(_Interleaved):
    """Groups of `interleave` columns, `stride[0]` apart, each stored row by row."""

    axes = (ROW, COLUMN)


class RowMajorBlockLinear(_BlockLinear):
    """A row-major grid of row-major blocks. Rows of blocks are `stride[0]` apart."""

    axes = (COLUMN, ROW)


class ColumnMajorBlockLinear(_BlockLinear):
    """A column-major grid of column-major blocks. Columns of blocks are `stride[0]` apart."""

    axes = (ROW, COLUMN)


class ContiguousMatrix(_Ordered):
    """`RowMajor` or `ColumnMajor`, as `order` names."""

    @classmethod
    @device_function
    def packed(cls, extent: Any, order: str = "ColumnMajor") -> Self:
        """The layout that stores `extent` with no gaps."""
        return cls(0, order)._packed_for(extent)


class GeneralMatrix(_Ordered):
    """Either interleaved layout, as `order` names. `stride` is (distance between groups, interleave)."""

    stride_rank = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(self, interleave=self.stride[1])

    @property
    @device_function
    def block(self) -> Block:
        return ((self.axes[-1], self.stride[1]),)

    @classmethod
    @device_function
    def packed(cls, extent: Any, order: str = "ColumnMajor", interleave: Index = 1) -> Self:
        """The layout that stores `extent`, rounded up to whole groups of `interleave`, with no gaps."""
        return cls((0, interleave), order)._packed_for(extent)


class TensorNHWC(_Plain, _Tensor4D):
    """Channels are contiguous. `stride` has the distances along (w, h, n)."""

    axes = (C, W, H, N)


class TensorNCHW(_Plain, _Tensor4D):
    """Rows of an image are contiguous. `stride` has the distances along (h, c, n)."""

    axes = (W, H, C, N)


class TensorNCxHWx(_Interleaved, _Tensor4D):
    """NCHW over vectors of `interleave` channels. `stride` has the distances along (h, vector, n)."""

    axes = (W, H, C, N)

    @property
    @device_function
    def block(self) -> Block:
        return ((C, self.interleave),)


class TensorCxRSKx(_Interleaved, _Tensor4D):
    """Filters, over vectors of `interleave` channels. `stride` has the distances along (w, h, vector)."""

    axes = (N, W, H, C)
