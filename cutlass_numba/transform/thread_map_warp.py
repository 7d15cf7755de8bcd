"""Thread maps in which each warp's access is a rectangle, chosen to suit a swizzle in shared memory."""

from dataclasses import dataclass

from cutlass_numba.errors import ConfigError
from cutlass_numba.layout.coord import PitchLinearShape
from cutlass_numba.transform.thread_map import CONTIGUOUS, STRIDED, Digit, Pair, ThreadMap, TileThreadMap, divide


def _lane_digits(arrangement: Pair, elements_per_access: int) -> tuple[Digit, Digit]:
    return Digit(CONTIGUOUS, arrangement[0], elements_per_access), Digit(STRIDED, arrangement[1], 1)


@dataclass(frozen=True)
class _WarpThreadMap(TileThreadMap):
    warp_arrangement: Pair
    elements_per_access: int = 1

    @property
    def access_shape(self) -> PitchLinearShape:
        return PitchLinearShape(self.elements_per_access, 1)

    @property
    def _rectangle(self) -> PitchLinearShape:
        """The extent of one access by a whole warp."""
        return self.access_shape * self.warp_arrangement

    @property
    def _rectangles(self) -> Pair:
        return (
            divide(self, self._accesses[0], "accesses in a line", self.warp_arrangement[0], "lanes along a line"),
            divide(self, self._accesses[1], "lines", self.warp_arrangement[1], "lines that a warp takes at once"),
        )

    @property
    def _warp_count(self) -> int:
        return divide(self, self.threads, "threads", self.warp_arrangement[0] * self.warp_arrangement[1], "lanes")

    @property
    def warps(self) -> Pair:
        """How many warps stand along each axis. They share out the strided one first."""
        down = min(self._warp_count, self._rectangles[1])
        return divide(self, self._warp_count, "warps", down, "warp accesses along the strided axis"), down

    @property
    def iterations(self) -> PitchLinearShape:
        (across, down), warps = self._rectangles, self.warps
        return PitchLinearShape(
            divide(self, across, "warp accesses along a line", warps[0], "warps along it"),
            divide(self, down, "warp accesses along the strided axis", warps[1], "warps along it"),
        )

    def _digits(self, warp_steps: tuple[int, ...]) -> tuple[Digit, ...]:
        warps = (Digit(axis, self.warps[axis], warp_steps[axis]) for axis in (CONTIGUOUS, STRIDED))
        return *_lane_digits(self.warp_arrangement, self.elements_per_access), *warps


class PitchLinearWarpRakedThreadMap(_WarpThreadMap):
    """Each warp rakes one block of the tile. `warp_arrangement` is how its lanes stand within one access."""

    @property
    def delta(self) -> PitchLinearShape:
        return self._rectangle

    @property
    def digits(self) -> tuple[Digit, ...]:
        return self._digits(self._rectangle * self.iterations)


class PitchLinearWarpStripedThreadMap(_WarpThreadMap):
    """Warps rake along the contiguous axis, but take turns along the strided one."""

    @property
    def warps(self) -> Pair:
        # CUTLASS has its own split for more warps than lines of rectangles, which covers the tile only in this case.
        (across, down), count = self._rectangles, self._warp_count
        if across == count > down and count % down == 0 and down % (count // down) == 0:
            return down, count // down
        return super().warps

    @property
    def delta(self) -> PitchLinearShape:
        return self._rectangle * (1, self.warps[1])

    @property
    def digits(self) -> tuple[Digit, ...]:
        return self._digits(self._rectangle * (self.iterations[0], 1))


@dataclass(frozen=True)
class TransposePitchLinearThreadMap(ThreadMap):
    """Transposes the warps and iterations of `base`, and rearranges the lanes, but leaves each vector whole.

    An interleaved operand is loaded as a few long lines by `base`, and stored crosswise by this map.
    """

    base: PitchLinearWarpRakedThreadMap
    warp_arrangement: Pair

    def __post_init__(self) -> None:
        super().__post_init__()
        lanes, base_lanes = (across * down for across, down in (self.warp_arrangement, self.base.warp_arrangement))
        if lanes != base_lanes:
            raise ConfigError(
                f"warp_arrangement={tuple(self.warp_arrangement)} has {lanes} lanes, but a warp of the base map has "
                f"{base_lanes}; use two factors of {base_lanes}"
            )

    @property
    def threads(self) -> int:
        return self.base.threads

    @property
    def elements_per_access(self) -> int:
        return self.base.elements_per_access

    @property
    def tile(self) -> PitchLinearShape:
        return self.delta * self.iterations * self.base.warps[::-1]

    @property
    def access_shape(self) -> PitchLinearShape:
        return self.base.access_shape

    @property
    def iterations(self) -> PitchLinearShape:
        return PitchLinearShape(*reversed(self.base.iterations))

    @property
    def delta(self) -> PitchLinearShape:
        return self.access_shape * self.warp_arrangement

    @property
    def digits(self) -> tuple[Digit, ...]:
        (down, across), (width, height) = self.base.warps, self.delta * self.iterations
        lanes = _lane_digits(self.warp_arrangement, self.elements_per_access)
        return *lanes, Digit(STRIDED, down, height), Digit(CONTIGUOUS, across, width)
