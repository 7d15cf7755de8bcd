"""Thread maps: which thread touches which elements of a tile. Pairs are (contiguous, strided).

Every map reads a thread's number as mixed-radix digits, each of which moves it by a fixed step. Access (i, j) of
thread t then starts at `initial_offset(t) + (i, j) * delta` and spans `access_shape`.
"""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cutlass_numba.compiler import Component, device_function
from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.coord import Index, PitchLinearCoord, PitchLinearShape

Pair = tuple[int, int]

CONTIGUOUS, STRIDED = 0, 1


class Digit(NamedTuple):
    """One digit of a number: it takes `radix` values, and each moves `step` elements along `axis`."""

    axis: int
    radix: int
    step: int


def significant(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    return tuple(digit for digit in digits if digit.radix != 1)


@device_function
def spread(number: Index, digits: tuple[Digit, ...]) -> PitchLinearCoord:
    """Where `number` leads, read as `digits` with the lowest first. It must be less than their product."""
    offset = [0 * number, 0 * number]
    for position, (axis, radix, step) in enumerate(digits):
        offset[axis] = offset[axis] + (number if position == len(digits) - 1 else number % radix) * step
        number = number // radix
    return PitchLinearCoord(offset[0], offset[1])


def positive_integers(owner: Any, name: str, value: Any, count: int | None = None) -> Any:
    """`value` as an int, or as a tuple of `count` of them."""
    items = tuple(value) if count and isinstance(value, Iterable) else (value,)
    if len(items) != (count or 1) or not all(isinstance(item, int | np.integer) and item > 0 for item in items):
        wanted = f"{count} positive integers" if count else "a positive integer"
        raise ConfigError(f"{type(owner).__name__} needs {wanted} for {name}, but got {value!r}")
    return tuple(map(int, items)) if count else int(value)


def divide(owner: Any, total: int, total_name: str, part: int, part_name: str) -> int:
    """`total // part`. A remainder would be a gap in the tile of `owner`, or an overlap."""
    if total % part:
        raise ConfigError(
            f"{owner} cannot cover its tile exactly once: {total} ({total_name}) is not a multiple of "
            f"{part} ({part_name}); change one of them"
        )
    return total // part


class ThreadMap(Component):
    """What every pitch-linear thread map offers. One that would not cover its tile exactly once cannot be built."""

    def __post_init__(self) -> None:
        for field in fields(self):  # type: ignore[arg-type]
            value = getattr(self, field.name)
            if field.type is Pair:
                value = PitchLinearShape(*positive_integers(self, field.name, value, 2))
            elif field.type is int:
                value = positive_integers(self, field.name, value)
            elif isinstance(field.type, type) and not isinstance(value, field.type):
                wanted = field.type.__name__
                raise ConfigError(f"{type(self).__name__} needs a {wanted} for {field.name}, but got {value!r}")
            object.__setattr__(self, field.name, value)
        _ = self.iterations  # worked out by `divide`, which refuses any remainder

    @property
    def tile(self) -> PitchLinearShape:
        """The extent that the threads cover between them."""
        raise NotImplementedError

    @property
    def access_shape(self) -> PitchLinearShape:
        """The extent of one access."""
        raise NotImplementedError

    @property
    def iterations(self) -> PitchLinearShape:
        """How many accesses a thread makes along each axis."""
        raise NotImplementedError

    @property
    def delta(self) -> PitchLinearShape:
        """The distance between a thread's accesses along each axis, in elements."""
        raise NotImplementedError

    @property
    def digits(self) -> tuple[Digit, ...]:
        """The digits of a thread's number, lowest first."""
        raise NotImplementedError

    @property
    def _accesses(self) -> PitchLinearShape:
        """The tile, counted in accesses."""
        return PitchLinearShape(
            divide(self, self.tile[0], "the contiguous extent", self.access_shape[0], "the width of an access"),
            divide(self, self.tile[1], "the strided extent", self.access_shape[1], "the height of an access"),
        )

    @device_function
    def initial_offset(self, thread: Index) -> PitchLinearCoord:
        """Where the first access of `thread` starts."""
        return spread(thread, significant(self.digits))


@dataclass(frozen=True)
class TileThreadMap(ThreadMap):
    """A map of `threads` threads over a tile of `shape`."""

    shape: Pair
    threads: int

    @property
    def tile(self) -> PitchLinearShape:
        return PitchLinearShape(*self.shape)


class _Stripmined(TileThreadMap):
    @property
    def _arrangement(self) -> Pair:
        """How many threads stand along each axis."""
        across = min(self.threads, self._accesses[0])
        return across, divide(self, self.threads, "threads", across, "accesses in a line")

    @property
    def iterations(self) -> PitchLinearShape:
        across, down = self._arrangement
        return PitchLinearShape(
            divide(self, self._accesses[0], "accesses in a line", across, "threads"),
            divide(self, self._accesses[1], "lines of accesses", down, "lines that the threads take at once"),
        )

    @property
    def digits(self) -> tuple[Digit, ...]:
        (across, down), (width, height) = self._arrangement, self.access_shape
        return Digit(CONTIGUOUS, across, width), Digit(STRIDED, down, height)


@dataclass(frozen=True)
class PitchLinearStripminedThreadMap(_Stripmined):
    """Successive threads take successive accesses of a line, and then of the next line.

    0 1 2 3
    4 5 6 7     8 threads, with iterations (1, 2)
    0 1 2 3
    4 5 6 7
    """

    elements_per_access: int = 1

    @property
    def access_shape(self) -> PitchLinearShape:
        return PitchLinearShape(self.elements_per_access, 1)

    @property
    def delta(self) -> PitchLinearShape:
        across, down = self._arrangement
        return PitchLinearShape(across * self.elements_per_access if self.iterations[0] > 1 else 1, down)


@dataclass(frozen=True)
class PitchLinear2DThreadTileStripminedThreadMap(_Stripmined):
    """Strip-mined, but an access is a 2-D block, such as the 4 x 4 bytes that `prmt` transposes."""

    thread_tile: Pair = (4, 4)

    @property
    def elements_per_access(self) -> int:
        return self.thread_tile[0]

    @property
    def access_shape(self) -> PitchLinearShape:
        return PitchLinearShape(*self.thread_tile)

    @property
    def delta(self) -> PitchLinearShape:
        across, down = self.access_shape * self._arrangement
        is_one_long_line = self.iterations[0] > 1 and self.iterations[1] == 1
        return PitchLinearShape(across, 1 if is_one_long_line else down)  # a delta that is never taken is CUTLASS's


@dataclass(frozen=True)
class _Slabs(TileThreadMap):
    """Cuts the tile along `axis` into one slab for each thread."""

    elements_per_access: int = 1

    axis: ClassVar[int]

    @property
    def access_shape(self) -> PitchLinearShape:
        return PitchLinearShape(self.elements_per_access, 1)

    @property
    def iterations(self) -> PitchLinearShape:
        counts = list(self._accesses)
        counts[self.axis] = divide(self, counts[self.axis], "accesses to share out", self.threads, "threads")
        return PitchLinearShape(*counts)

    @property
    def delta(self) -> PitchLinearShape:
        return PitchLinearShape(self.elements_per_access if self.iterations[0] > 1 else 1, 1)

    @property
    def digits(self) -> tuple[Digit, ...]:
        return (Digit(self.axis, self.threads, self.shape[self.axis] // self.threads),)


class PitchLinearTilePolicyStripminedThreadContiguous(_Slabs):
    """Each thread takes one run of every line."""

    axis = CONTIGUOUS


class PitchLinearTilePolicyStripminedThreadStrided(_Slabs):
    """Each thread takes whole lines, which are adjacent."""

    axis = STRIDED


@dataclass(frozen=True)
class _Transposed(ThreadMap):
    """Gives each thread the same elements as `base` does, in the transposed tile."""

    base: TileThreadMap

    @property
    def threads(self) -> int:
        return self.base.threads

    @property
    def elements_per_access(self) -> int:
        return int(self.access_shape[0])

    @property
    def tile(self) -> PitchLinearShape:
        return PitchLinearShape(*reversed(self.base.tile))

    @property
    def access_shape(self) -> PitchLinearShape:
        return PitchLinearShape(*reversed(self.base.access_shape))

    @property
    def iterations(self) -> PitchLinearShape:
        return PitchLinearShape(*reversed(self.base.iterations))

    @property
    def delta(self) -> PitchLinearShape:
        return PitchLinearShape(*reversed(self.base.delta))

    @property
    def digits(self) -> tuple[Digit, ...]:
        return tuple(digit._replace(axis=1 - digit.axis) for digit in self.base.digits)


class TransposePitchLinearThreadMapSimt(_Transposed):
    """Stores transposed, one element at a time, what `base` has loaded."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.base.access_shape != (1, 1):
            raise ConfigError(
                f"{type(self).__name__} transposes single elements, but its base has accesses of "
                f"{tuple(self.base.access_shape)}; use elements_per_access=1, or a map with a 2-D thread tile"
            )


class TransposePitchLinearThreadMap2DThreadTile(_Transposed):
    """Stores transposed the blocks that `base` has loaded. The thread transposes each block in its registers."""
