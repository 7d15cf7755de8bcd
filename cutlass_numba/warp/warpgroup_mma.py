"""The warpgroup level of the multiply: four warps and `wgmma`, which reads its operands from shared memory itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from cutlass_numba.arch.warp import WARPGROUP_WARPS, warp_index
from cutlass_numba.arch.wgmma import WGMMA_M, MatrixDescriptor, WgmmaAtom, wgmma_commit, wgmma_fence
from cutlass_numba.compiler import Component, Fragment, Pointer, device_function, unroll
from cutlass_numba.errors import ConfigError
from cutlass_numba.warp.accumulator import AccumulatorLayout
from cutlass_numba.warp.multiplicand import GatherIterator

WARP_ROWS = 16  # of every instruction's 64


@dataclass(frozen=True)
class WarpgroupMma(Component):
    """Multiplies a warpgroup's `shape` (m, n, k).

    `gather` is for a tile of A in a layout that `wgmma` cannot read: each warp then loads its 16 rows to registers,
    and must wait for one product before it starts the next.
    """

    shape: tuple[int, int, int]
    atom: WgmmaAtom
    a: MatrixDescriptor
    b: MatrixDescriptor
    gather: GatherIterator | None = None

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
    def operand_a(self, a: Pointer, m: int, k: int) -> Any:
        if self.gather is None:
            return self.a(a, m, k)
        origin = self.gather.origin(warp_index() % WARPGROUP_WARPS * WARP_ROWS, 0)
        return self.gather.load(a.offset_bytes(self.a.distance_bytes(m, 0)), origin, k)

    @device_function
    def multiply(self, registers: Fragment, a: Pointer, b: Pointer, accumulate: Any = True) -> None:
        """Starts the whole product as one group of instructions, for `wgmma_wait` to wait on."""
        rows, steps = unroll(0, self.shape[0], WGMMA_M), unroll(0, self.shape[2], self.atom.shape[2])
        self.start(registers, [[self.operand_a(a, m, k) for m in rows] for k in steps], b, accumulate)

    @device_function
    def start(self, registers: Fragment, a: Any, b: Pointer, accumulate: Any = True) -> None:
        """As `multiply`, given a descriptor or four registers of A for each step along K and each 64 rows."""
        count = self.atom.c_registers
        wgmma_fence()
        for step, own in enumerate(a):
            for i, (m, n) in enumerate(self.corners):
                from_b = self.b(b, n, step * self.atom.shape[2])
                self.atom(registers[i * count : (i + 1) * count], own[m // WGMMA_M], from_b, step > 0 or accumulate)
        wgmma_commit()
