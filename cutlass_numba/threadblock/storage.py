"""The one allocator of a threadblock's shared memory."""

from dataclasses import dataclass

from cutlass_numba.compiler import Component, Pointer, device_function

SWIZZLE_ALIGNMENT = 1024  # TMA and wgmma swizzle by the bits of the address, and the pattern repeats after this


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


@dataclass(frozen=True)
class SharedStorage(Component):
    """Buffers of `sizes_bytes`, one after another, each at a multiple of `alignment`."""

    sizes_bytes: tuple[int, ...]
    alignment: int = 128

    def offset_bytes(self, index: int) -> int:
        return sum(round_up(size, self.alignment) for size in self.sizes_bytes[:index])

    @property
    def size_bytes(self) -> int:
        """Up to the end of the last buffer."""
        return self.offset_bytes(len(self.sizes_bytes) - 1) + self.sizes_bytes[-1]

    @property
    def stride_bytes(self) -> int:
        """From one copy of all the buffers to the next."""
        return self.offset_bytes(len(self.sizes_bytes))

    @device_function
    def buffers(self, base: Pointer) -> tuple:
        """A pointer to each buffer."""
        return tuple([base.offset_bytes(self.offset_bytes(i)) for i, _ in enumerate(self.sizes_bytes)])
