"""Derives a whole main loop, with its shared layouts, loaders and warp iterators, from types and tile shapes."""

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

from cutlass_numba import dtypes
from cutlass_numba.arch.memory import MAX_ACCESS_BYTES
from cutlass_numba.arch.mma import MmaAtom, VoltaMmaAtom, mma_atoms
from cutlass_numba.arch.warp import WARP_THREADS
from cutlass_numba.arch.wgmma import WGMMA_M, MatrixDescriptor, WgmmaAtom, wgmma_k
from cutlass_numba.dtypes import DType, sizeof_bits
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.swizzle import PaddedTile, SwizzledTile
from cutlass_numba.target import Target
from cutlass_numba.thread.mma import Mma
from cutlass_numba.threadblock.mma import MmaBase, MmaMultistage, MmaPipelined, MmaSingleStage, warp_counts
from cutlass_numba.threadblock.mma_warp_specialized import MmaWarpSpecialized
from cutlass_numba.transform.loader import AsyncLoader, RegisterLoader, TileLoader, TransposingLoader
from cutlass_numba.transform.tma_loader import TmaLoader
from cutlass_numba.warp.mma_simt import MmaSimt, thread_shape
from cutlass_numba.warp.mma_tensor_op import MmaTensorOp
from cutlass_numba.warp.multiplicand import AtomIterator, GatherIterator, LdmatrixIterator
from cutlass_numba.warp.warpgroup_mma import WarpgroupMma

Shape = tuple[int, int, int]


@dataclass(frozen=True)
class DefaultMmaCore:
    """The usual parts for a multiply of `types` (A's, B's). `k_major` says for each whether K is contiguous."""

    op_class: str
    types: tuple[DType, DType]
    accumulator: DType
    k_major: tuple[bool, bool]
    threadblock: Shape
    warp: Shape
    instruction: Shape
    stages: int
    target: Target
    math: str | None = None
    cluster: tuple[int, int] = (1, 1)

    @cached_property
    def mainloop(self) -> Any:
        """Raises `ConfigError` if the shapes do not fit together."""
        build = {"simt": self._simt, "tensorop": self._tensor_op, "wgmma": self._wgmma}.get(self.op_class)
        if build is None:
            raise ConfigError(f"op_class={self.op_class!r} has no main loop; use 'simt', 'tensorop' or 'wgmma'")
        return build()

    @property
    def _threads(self) -> int:
        return WARP_THREADS * prod(warp_counts(self.threadblock, self.warp))

    @property
    def _instruction_math(self) -> str | None:
        return None if self.math == "fast_accum" else self.math

    @property
    def _promotes(self) -> bool:
        return self.types[0] in dtypes.FLOAT8 and self.accumulator == dtypes.float32 and self.math != "fast_accum"

    def _shape(self, axis: int) -> tuple[int, int]:
        return self.threadblock[axis], self.threadblock[2]

    def _loader(self, axis: int, tile: Any, k_major: bool, lines: int = 1) -> TileLoader:
        """A loader into `tile`, whose contiguous axis is K if `k_major`."""
        common = self.types[axis], self._shape(axis), self.k_major[axis], self._threads, tile
        contiguous = self._shape(axis)[self.k_major[axis]]
        if contiguous * sizeof_bits(self.types[axis]) % 32:
            raise ConfigError(f"threadblock={self.threadblock} must span a multiple of 4 bytes of {self.types[axis]}")
        if k_major != self.k_major[axis]:
            return TransposingLoader(*common, lines)
        return (AsyncLoader if self.stages > 2 and self.target.has_cp_async else RegisterLoader)(*common)

    def _loop(self, loaders: list[TileLoader], warp: Any) -> MmaBase:
        loop = {1: MmaSingleStage, 2: MmaPipelined}.get(self.stages, MmaMultistage)
        return loop(loaders[0], loaders[1], warp, self.stages)

    def _simt(self) -> MmaBase:
        if self.instruction != (1, 1, 1):
            raise ConfigError(
                f"op_class='simt' has no instruction={self.instruction} for {self.types[0]}; use (1, 1, 1)"
            )
        if self.math not in (None, "tf32", "fast_accum"):
            raise ConfigError(f"math={self.math!r} needs tensor cores; leave op_class out or use 'tensorop'")
        tiles = []
        for axis, dtype in enumerate(self.types):
            padding = MAX_ACCESS_BYTES // dtype.itemsize if self.k_major[axis] else 0  # spreads transposed stores
            tiles.append(PaddedTile(self._shape(axis), sizeof_bits(dtype), padding))
        thread = Mma(thread_shape(self.warp[:2]), *self.types, self.accumulator)
        loaders = [self._loader(axis, tile, False) for axis, tile in enumerate(tiles)]
        return self._loop(loaders, MmaSimt(self.warp, thread, *tiles))

    def _atom(self) -> MmaAtom:
        atoms = mma_atoms(*self.types, self.accumulator, self._instruction_math, self.target)
        layouts = "row" if self.k_major[0] else "col", "col" if self.k_major[1] else "row"
        for atom in atoms:
            if atom.instruction_shape == self.instruction and (atom.layouts == layouts or type(atom) is MmaAtom):
                return atom
        shapes = sorted({atom.instruction_shape for atom in atoms})
        raise ConfigError(
            f"{self.target.name} has no mma.sync of instruction={self.instruction} for {self.types[0]} by "
            f"{self.types[1]} into {self.accumulator} with math={self.math!r}; "
            + (f"use one of {shapes}" if shapes else "leave op_class out")
        )

    def _multiplicand(self, axis: int, atom: MmaAtom) -> tuple[TileLoader, AtomIterator]:
        (mn, k), bits = self._shape(axis), sizeof_bits(self.types[axis])
        k_major = self.k_major[axis] or bits <= 8  # ldmatrix transposes only 16-bit elements
        by_matrices = not isinstance(atom, VoltaMmaAtom) and (bits <= 16 or (bits == 32 and k_major))
        tile = SwizzledTile((k, mn) if k_major else (mn, k), bits, 16 if by_matrices or bits < 32 else 32)
        part = self.warp[2] if k_major else self.warp[axis]
        if part % tile.panel_elements and tile.panel_elements % part:
            raise ConfigError(
                f"warp={self.warp} takes {part} elements of a swizzled line of {tile.panel_elements}; use a power of two"
            )
        lines = 4
        while lines < min(16, k & -k) and mn // 4 * k // lines >= 2 * self._threads:
            lines *= 2
        iterator = (LdmatrixIterator if by_matrices else GatherIterator)(tile, k_major, self.warp[axis], atom, axis)
        return self._loader(axis, tile, k_major, lines), iterator

    def _tensor_op(self) -> MmaBase:
        atom = self._atom()
        if any(extent % step for extent, step in zip(self.warp, atom.shape, strict=True)):
            raise ConfigError(f"warp={self.warp} must be a multiple of the {atom.shape} that one instruction does")
        (loader_a, a), (loader_b, b) = self._multiplicand(0, atom), self._multiplicand(1, atom)
        return self._loop([loader_a, loader_b], MmaTensorOp(self.warp, atom, a, b, self._promotes))

    def _wgmma(self) -> MmaWarpSpecialized:
        if not self.target.has_wgmma:
            raise ConfigError(f"op_class='wgmma' needs sm_90a, not {self.target.name}; use 'tensorop'")
        atom = WgmmaAtom(self.instruction[1], *self.types, self.accumulator, self._instruction_math, *self.k_major)
        if atom.shape != self.instruction:
            raise ConfigError(
                f"wgmma on {self.types[0]} has no instruction={self.instruction}; "
                f"use ({WGMMA_M}, n, {wgmma_k(self.types[0])})"
            )
        if any(extent % step for extent, step in zip(self.threadblock, atom.shape, strict=True)):
            raise ConfigError(
                f"threadblock={self.threadblock} must be a multiple of the {atom.shape} that one wgmma does"
            )
        a, b = (TmaLoader(self.types[i], self._shape(i), self.k_major[i], self.cluster[1 - i]) for i in (0, 1))
        warpgroup = WarpgroupMma(
            self.warp, atom, MatrixDescriptor(a.tile, a.k_major), MatrixDescriptor(b.tile, b.k_major)
        )
        return MmaWarpSpecialized(a, b, warpgroup, self.stages, self._promotes)
