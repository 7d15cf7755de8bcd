"""The thread map of an epilogue, which writes a row-major tile in several steps. Pairs are (row, column)."""

from dataclasses import dataclass, replace
from math import gcd, prod
from typing import NamedTuple, Self

from cutlass_numba.compiler import Component, device_function
from cutlass_numba.layout.coord import Index, MatrixCoord, MatrixShape
from cutlass_numba.transform.thread_map import (
    CONTIGUOUS,
    STRIDED,
    Digit,
    divide,
    positive_integers,
    significant,
    spread,
)

WARP_SIZE = 32
CACHE_LINE_BITS = 128 * 8


class OutputTileShape(NamedTuple):
    """Columns, then three nested levels of rows: rows in a group, groups in a cluster, and clusters."""

    column: int = 1
    row: int = 1
    group: int = 1
    cluster: int = 1


@device_function
def _row_and_column(number: Index, digits: tuple[Digit, ...]) -> MatrixCoord:
    column, row = spread(number, significant(digits))
    return MatrixCoord(row, column)


@dataclass(frozen=True)
class OutputTileThreadMap(Component):
    """Shares out an output tile so that each warp's access fills whole cache lines.

    The warps that multiplied hold rows that are far apart, and each hands over a few of them in a step. `shape` is
    what one step holds, and `count` how many steps pass along each level. For 2 warps along M that each hold 64 rows
    of 128 columns and hand over 8 at a time, `shape` is (128, 8, 2) and `count` is (1, 8):

        step 0: rows 0-7 and 64-71      step 1: rows 8-15 and 72-79      ...

    Access i of a thread starts at `step_offset(step) + initial_offset(thread) + iteration_offset(i)`.
    """

    shape: OutputTileShape
    count: OutputTileShape
    threads: int
    elements_per_access: int
    element_bits: int

    def __post_init__(self) -> None:
        for name in ("shape", "count"):
            levels = getattr(self, name)
            if isinstance(levels, tuple | list):
                levels = (*levels, *(1,) * (4 - len(levels)))
            object.__setattr__(self, name, OutputTileShape(*positive_integers(self, name, levels, 4)))
        for name in ("threads", "elements_per_access", "element_bits"):
            object.__setattr__(self, name, positive_integers(self, name, getattr(self, name)))
        _ = self.iterations  # worked out by `divide`, which refuses any remainder

    @property
    def tile(self) -> MatrixShape:
        """The extent that all the steps cover."""
        return MatrixShape(prod(self.shape[1:]) * prod(self.count[1:]), self.shape.column * self.count.column)

    @property
    def steps(self) -> int:
        return prod(self.count)

    @property
    def accesses(self) -> int:
        """How many accesses a thread makes in a step."""
        return prod(self.iterations)

    @property
    def compacted(self) -> Self:
        """The same accesses within one step whose rows are adjacent, as they are in shared memory."""
        return replace(self, count=OutputTileShape())

    @property
    def _pitch(self) -> OutputTileShape:
        """The elements between neighbours at each level."""
        group = self.shape.row * self.count.row
        return OutputTileShape(self.elements_per_access, 1, group, group * self.shape.group * self.count.group)

    @property
    def _warps(self) -> OutputTileShape:
        """Warps share out the outermost level first, which keeps each warp's rows together."""
        left = divide(self, self.threads, "threads", WARP_SIZE, "lanes in a warp")
        shares = []
        for size in reversed(self.shape[1:]):
            shares.append(gcd(left, size))
            left //= shares[-1]
        return OutputTileShape(left, *reversed(shares))

    @property
    def _share(self) -> OutputTileShape:
        """What one warp takes in a step, with the columns counted in accesses."""
        vectors = divide(self, self.shape.column, "columns", self.elements_per_access, "elements in an access")
        across = divide(self, vectors, "accesses in a row", self._warps.column, "warps that share a row")
        return OutputTileShape(across, *(self.shape[level] // self._warps[level] for level in (1, 2, 3)))

    @property
    def _lanes(self) -> MatrixShape:
        """How a warp's lanes stand: a cache line wide, or wider where it has too few rows for that."""
        cache_line = max(1, CACHE_LINE_BITS // (self.elements_per_access * self.element_bits))
        across = gcd(self._share.column, WARP_SIZE, 1 << (cache_line - 1).bit_length())
        down = gcd(WARP_SIZE // across, self._share.row)
        return MatrixShape(down, WARP_SIZE // down)

    @property
    def iterations(self) -> OutputTileShape:
        """How many accesses a thread makes along each level, in a step."""
        share, (down, across) = self._share, self._lanes
        columns = divide(self, share.column, "a warp's accesses in a row", across, "lanes along a row")
        return share._replace(column=columns, row=share.row // down)

    @property
    def delta(self) -> OutputTileShape:
        """The distance between a thread's accesses along each level: in columns for the first, else in rows."""
        pitch, warps, (down, across) = self._pitch, self._warps, self._lanes
        return OutputTileShape(across * pitch.column, down, warps.group * pitch.group, warps.cluster * pitch.cluster)

    @staticmethod
    def _by_level(radices: tuple[int, ...], steps: tuple[int, ...]) -> tuple[Digit, ...]:
        return tuple(map(Digit, (CONTIGUOUS, STRIDED, STRIDED, STRIDED), radices, steps))

    @property
    def _thread_digits(self) -> tuple[Digit, ...]:
        pitch, share = self._pitch, self._share
        warp_steps = pitch._replace(column=share.column * pitch.column, row=share.row)
        return self._by_level(self._lanes[::-1], pitch) + self._by_level(self._warps, warp_steps)

    @property
    def _step_digits(self) -> tuple[Digit, ...]:
        shape, pitch = self.shape, self._pitch
        return self._by_level(
            self.count, (shape.column, shape.row, shape.group * pitch.group, shape.cluster * pitch.cluster)
        )

    @device_function
    def initial_offset(self, thread: Index) -> MatrixCoord:
        """Where the first access of `thread` starts, in the first step."""
        return _row_and_column(thread, self._thread_digits)

    @device_function
    def iteration_offset(self, access: Index) -> MatrixCoord:
        """How far a thread's access is from its first of the step. Columns vary fastest, then rows, and so on."""
        return _row_and_column(access, self._by_level(self.iterations, self.delta))

    @device_function
    def step_offset(self, step: Index) -> MatrixCoord:
        """How far a step is from the first."""
        return _row_and_column(step, self._step_digits)
