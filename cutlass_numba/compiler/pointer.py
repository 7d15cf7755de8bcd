"""Typed addresses in global and shared memory."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cutlass_numba.compiler.component import Component
from cutlass_numba.compiler.fragment import Fragment
from cutlass_numba.compiler.state import device_only, state
from cutlass_numba.dtypes import SUB_BYTE, as_dtype, int32, int64, uint8
from cutlass_numba.errors import CompileError

ADDRESS_TYPES = {"global": int64, "shared": int32}


@dataclass(frozen=True)
class Pointer(Component):
    """The address of an element of type `dtype`: an int64 in global memory, an int32 in shared memory."""

    dtype: Any
    address: Any
    space: str = "global"

    def __post_init__(self) -> None:
        if self.space not in ADDRESS_TYPES:
            raise CompileError(f"a Pointer's space is 'global' or 'shared', got {self.space!r}")
        object.__setattr__(self, "dtype", as_dtype(self.dtype))
        object.__setattr__(self, "address", self._widened(self.address))

    def _widened(self, n: Any) -> Any:
        return n if state.emitter is None else state.emitter.as_address(n, ADDRESS_TYPES[self.space])

    def _bytes(self, elements: Any) -> Any:
        elements = self._widened(elements)
        if self.dtype in SUB_BYTE:
            return elements // (8 // SUB_BYTE[self.dtype])
        return elements * self.dtype.itemsize

    def offset_bytes(self, n: Any) -> "Pointer":
        return Pointer(self.dtype, self.address + self._widened(n), self.space)

    def __add__(self, elements: Any) -> "Pointer":
        return Pointer(self.dtype, self.address + self._bytes(elements), self.space)

    def __sub__(self, elements: Any) -> "Pointer":
        return Pointer(self.dtype, self.address - self._bytes(elements), self.space)

    def cast(self, dtype: Any) -> "Pointer":
        """The same address as a pointer to another type."""
        return Pointer(dtype, self.address, self.space)

    def __getitem__(self, index: Any) -> Any:
        return device_only("reading through a Pointer").load(self + index, 1)[0]

    def __setitem__(self, index: Any, value: Any) -> None:
        device_only("writing through a Pointer").store(self + index, (value,))

    __iter__ = None  # Python would otherwise iterate through __getitem__, for ever

    def load(self, count: int) -> Fragment:
        """Read `count` elements by one vector access per 16 bytes. The address must be aligned to that access."""
        return Fragment.of(self.dtype, device_only("Pointer.load").load(self, count))

    def store(self, values: Iterable[Any]) -> None:
        """Write `values` by one vector access per 16 bytes. The address must be aligned to that access."""
        device_only("Pointer.store").store(self, tuple(values))


def pointer_to(array: Any) -> Pointer:
    """The global pointer to the first element of a kernel's array argument."""
    return Pointer(*device_only("pointer_to").array_address(array))


def shared_memory() -> Pointer:
    """The start of the threadblock's dynamic shared memory, aligned to 1024 bytes."""
    return Pointer(uint8, device_only("shared_memory()").shared_address(), "shared")
