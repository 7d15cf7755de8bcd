"""Loads a small array, such as an operand's scales, several tiles of K before a main loop needs it."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_numba.arch.warp import lane_index, shuffle_xor
from cutlass_numba.compiler import Component, DeviceInt, Fragment, device_function
from cutlass_numba.transform.tensor import GlobalTensor, Patch

ROUND_TILES = 4  # one for each lane of a team

Fetched = list[list[Fragment]]  # as `GlobalTensor.fetch` gives it


@dataclass(frozen=True)
class Team(Component):
    """That many `lanes` of a warp, `spacing` apart, which want the same elements. Both are powers of two."""

    lanes: int = 1
    spacing: int = 1

    @device_function
    def member(self) -> DeviceInt:
        return lane_index() // self.spacing % self.lanes if self.lanes > 1 else 0


SAME_ROWS = Team(ROUND_TILES, 1)  # of a tensor core's fragment
SAME_COLUMNS = Team(ROUND_TILES, 4)


@dataclass(frozen=True)
class Lookahead(Component):
    """A lane's `patch` of tile 0, which moves `columns` on for each tile of K. The loop starts at the tile `first`.

    A load can take longer than a tile does. So each lane of a `team` loads for a different tile, a whole round ahead,
    and hands the others its words when that tile comes:

        tile      0    1    2    3    4    5
        lane 0    *    .    .    .    *    .      * gives from `held`
        lane 1    .    *    .    .    .    *
        loads     4 to 7              8 to 11     into `coming`

    Rounds must be an outer loop. Were they a branch, ptxas would move each word as soon as it was asked for, and so
    wait for it. A lane that is alone loads one tile ahead, and needs no rounds.
    """

    tensor: GlobalTensor
    patch: Patch
    columns: int
    team: Team
    first: DeviceInt
    held: Fetched
    coming: Fetched

    @staticmethod
    @device_function
    def of(tensor: GlobalTensor, patch: Patch, columns: int, team: Team, first: DeviceInt) -> "Lookahead":
        """The first round is then on its way."""
        coming = tensor.fetch(_moved(patch, (first + team.member()) * columns))
        held = [[Fragment(words.dtype, len(words)) for words in run] for run in coming]
        return Lookahead(tensor, patch, columns, team, first, held, coming)

    @device_function
    def take(self, k_tile: DeviceInt) -> Fetched:
        """That tile's patch. The whole warp calls this, for one tile after another."""
        if self.team.lanes == 1:
            self.load_after(k_tile)
            return self.held
        apart = ((k_tile - self.first) % self.team.lanes ^ self.team.member()) * self.team.spacing
        return [[Fragment.of(x.dtype, [shuffle_xor(word, apart) for word in x]) for x in run] for run in self.held]

    @device_function
    def load_after(self, k_tile: DeviceInt) -> None:
        following = _moved(self.patch, (k_tile + self.team.lanes + self.team.member()) * self.columns)
        _assign(self.held, self.coming)
        _assign(self.coming, self.tensor.fetch(following))


@device_function
def begin_round(lookaheads: Sequence[Lookahead | None], k_tile: DeviceInt) -> None:
    """Comes before a loop's first tile, and again after each `ROUND_TILES`."""
    for ahead in lookaheads:
        if ahead is not None and ahead.team.lanes > 1:
            ahead.load_after(k_tile)


@device_function
def _moved(patch: Patch, columns: DeviceInt) -> Patch:
    return patch._replace(column=patch.column + columns, columns_left=patch.columns_left - columns)


@device_function
def _assign(target: Fetched, source: Fetched) -> None:
    for own_run, run in zip(target, source, strict=True):
        for own, words in zip(own_run, run, strict=True):
            own[:] = words
