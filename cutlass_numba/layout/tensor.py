"""Storage together with a layout."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

import numpy as np

from cutlass_numba import dtypes
from cutlass_numba.compiler import Component, Pointer, device_function, is_constant, pointer_to
from cutlass_numba.dtypes import as_dtype, sizeof_bits
from cutlass_numba.errors import DTypeError, ShapeError
from cutlass_numba.layout.base import Layout, widen
from cutlass_numba.layout.coord import Index, check_rank
from cutlass_numba.layout.subbyte import SubbyteReference, in_memory_order


@dataclass(frozen=True, eq=False)
class TensorRef(Component):
    """Reads and writes `data` by coordinate: `ref[row, column]`.

    `data` is a Pointer, a kernel's array or a NumPy array; one of several axes must be contiguous, and is taken in
    the order of memory. `origin` is the offset of coordinate 0. `dtype` is that of `data`, unless it names a sub-byte
    type that is packed into it, whose elements are read as int32.
    """

    data: Any
    layout: Layout
    _: KW_ONLY
    origin: Index = 0
    dtype: Any = None

    def __post_init__(self) -> None:
        name = type(self).__name__
        if not isinstance(self.layout, Layout):
            raise DTypeError(f"{name} needs a layout, such as RowMajor.packed(extent), but got {self.layout!r}")
        if not hasattr(self.data, "dtype"):
            raise DTypeError(f"{name} needs a Pointer or an array, but got a {type(self.data).__name__}")
        if isinstance(self.data, np.ndarray):
            object.__setattr__(self, "data", in_memory_order(self.data))
        stored = as_dtype(self.data.dtype)
        object.__setattr__(self, "dtype", stored if self.dtype is None else as_dtype(self.dtype))
        if self.dtype != stored and self.dtype not in dtypes.SUB_BYTE:
            raise DTypeError(f"dtype={self.dtype} is neither that of the data, {stored}, nor sub-byte; leave it out")

    @property
    @device_function
    def stride(self) -> Any:
        return self.layout.stride

    @property
    @device_function
    def _is_packed(self) -> bool:
        """NumPy's own sub-byte arrays spend a byte on each element."""
        return self.dtype in dtypes.SUB_BYTE and (isinstance(self.data, Pointer) or self.data.dtype != self.dtype)

    @device_function
    def _flat(self) -> Any:
        return self.data if isinstance(self.data, Pointer) or self.data.ndim == 1 else pointer_to(self.data)

    @device_function
    def offset(self, coord: Any) -> Index:
        """How many elements into `data` the one at `coord` is."""
        return self.layout(coord) + widen(self.origin)

    @device_function
    def __getitem__(self, coord: Any) -> Any:
        if self._is_packed:
            return SubbyteReference(self.data, self.dtype, self.offset(coord)).get()
        return self._flat()[self.offset(coord)]

    @device_function
    def __setitem__(self, coord: Any, value: Any) -> None:
        if self._is_packed:
            SubbyteReference(self.data, self.dtype, self.offset(coord)).set(value)
        else:
            self._flat()[self.offset(coord)] = value

    @device_function
    def add_pointer_offset(self, elements: Index) -> Self:
        """A copy that starts `elements` further on."""
        return replace(self, origin=widen(self.origin) + elements)

    @device_function
    def add_coord_offset(self, coord: Any) -> Self:
        """A copy that starts at `coord`, which must be a whole number of the layout's blocks or swizzle periods."""
        return replace(self, origin=self.offset(coord))


@dataclass(frozen=True, eq=False)
class TensorView(TensorRef):
    """A `TensorRef` that knows its extent. Over a NumPy array, it checks that the array is large enough."""

    extent: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        check_rank(type(self.layout).__name__, self.layout.rank, len(self.extent))
        object.__setattr__(self, "extent", self.layout.coord_type(*self.extent))
        if isinstance(self.data, np.ndarray) and is_constant((self.layout, self.extent, self.origin)):
            self._check_storage()

    def _check_storage(self) -> None:
        held = self.data.nbytes * 8 // sizeof_bits(self.dtype) if self._is_packed else self.data.size
        if min(self.extent) < 0:
            raise ShapeError(f"the extent {tuple(self.extent)} has a negative item; use 0 for an empty view")
        if self.size and not 0 <= (last := self.offset(self.extent - 1)) < held:
            raise ShapeError(
                f"a view of extent {tuple(self.extent)} through {self.layout} reaches offset {last}, but its data "
                f"has {held} elements; allocate layout.capacity(extent)"
            )

    @property
    @device_function
    def size(self) -> Index:
        """The number of elements."""
        return self.extent._make([widen(item) for item in self.extent]).product()

    @property
    @device_function
    def capacity(self) -> Index:
        """How many elements of storage the view needs."""
        return self.layout.capacity(self.extent)

    @property
    @device_function
    def ref(self) -> TensorRef:
        return TensorRef(self.data, self.layout, origin=self.origin, dtype=self.dtype)

    @device_function
    def contains(self, coord: Any) -> Any:
        return self.extent.contains(coord)

    @device_function
    def subview(self, extent: Any, location: Any) -> Self:
        """The view of `extent` that starts at `location`, under the rule of `add_coord_offset`."""
        return replace(self, origin=self.offset(location), extent=extent)

    def to_numpy(self) -> np.ndarray[Any, Any]:
        """A copy of the elements, with the extent as its shape."""
        return np.asarray(self[tuple(np.indices(self.extent))])
