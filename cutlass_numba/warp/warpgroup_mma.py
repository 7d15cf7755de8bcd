"""The warpgroup level of the multiply: four warps and `wgmma`, which reads its operands from shared memory itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_numba.arch.wgmma import WGMMA_M, MatrixDescriptor, WgmmaAtom, wgmma_commit, wgmma_fence
from cutlass_numba.compiler import Component, Fragment, Pointer, device_function, unroll
from cutlass_numba.errors import ConfigError
from cutlass_numba.warp.accumulator import AccumulatorLayout

WARP_ROWS = 16  # of every instruction's 64


@dataclass(frozen=True)
class WarpgroupMma(Component):
    """Multiplies a warpgroup's `shape` (m, n, k)."""

    shape: tuple[int, int, int]
    atom: WgmmaAtom
    a: MatrixDescriptor
    b: MatrixDescriptor

    def __post_init__(self) -> None:
        if any(extent % step for extent, step in zip(self.shape, self.atom.shape, strict=True)):
            raise ConfigError(f"warp={self.shape} must be a multiple of the {self.atom.shape} that one wgmma does")
        if not self.b.k_major and self.atom.n % self.b.tile.panel_elements:
            raise ConfigError(
                f"where N is B's contiguous axis, wgmma's N of {self.atom.n} must be a multiple of the "
                f"{self.b.tile.panel_elements} elements in a swizzled line; use a wider warp tile"
            )

    @cached_property
    def corners(self) -> tuple[tuple[int, int], ...]:
        """The (row, column) at which each instruction's part of the tile starts."""
        return tuple((m, n) for m in range(0, self.shape[0], WGMMA_M) for n in range(0, self.shape[1], self.atom.n))

    @cached_property
    def layout(self) -> AccumulatorLayout:
        """That of one of the four warps."""
        atom = self.atom
        own = [atom.c_coord(0, i) for i in range(atom.c_elements)]
        steps = tuple((top + row, left + column) for top, left in self.corners for row, column in own)
        shape = self.shape[0] // WGMMA_M * WARP_ROWS, self.shape[1]
        return AccumulatorLayout(atom.accumulator, atom.c_dtype, shape, (8, 8), (WARP_ROWS, WGMMA_M), atom, steps)

    @device_function
    def multiply(self, registers: Fragment, a: Pointer, b: Pointer, accumulate: Any = True) -> None:
        """Starts the whole product as one group of instructions, for `wgmma_wait` to wait on."""
        count = self.atom.c_registers
        wgmma_fence()
        for k in unroll(0, self.shape[2], self.atom.shape[2]):
            for i, (m, n) in enumerate(self.corners):
                self.atom(registers[i * count : (i + 1) * count], self.a(a, m, k), self.b(b, n, k), k > 0 or accumulate)
        wgmma_commit()
