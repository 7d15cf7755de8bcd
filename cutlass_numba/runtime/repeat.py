"""The fast path: a call's launches again, on arrays that differ from that call's only in their addresses."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count
from operator import call
from typing import Any, NamedTuple

from cutlass_numba.runtime.arrays.array import ACCESS_ALIGNMENT, Array, Watch
from cutlass_numba.runtime.backends.base import Backend, Launch
from cutlass_numba.runtime.backends.values import picker
from cutlass_numba.runtime.caching.memo import Memo
from cutlass_numba.runtime.packed import watch_packed

MAX_FOR_EACH_KEY = 16


class ArrayAt(NamedTuple):
    """Stands for one of a call's arrays, or of those that it makes, which are numbered after them."""

    position: int


class NumberAt(NamedTuple):
    """Stands for one of a call's numbers."""

    position: int


class Clash(NamedTuple):
    """Two arrays share memory if the first one's address less the second one's is among `distances`."""

    first: int
    second: int
    distances: range
    may_coincide: bool  # they may be the very same view

    @staticmethod
    def of(arrays: Sequence[Array], first: int, second: int, may_coincide: bool) -> "Clash":
        (low, high), (other_low, other_high) = arrays[first].span, arrays[second].span
        distance = arrays[first].pointer - arrays[second].pointer
        distances = range(distance + other_low - high + 1, distance + other_high - low)
        return Clash(first, second, distances, may_coincide)

    def occurs(self, addresses: Sequence[int]) -> bool:
        distance = addresses[self.first] - addresses[self.second]
        return distance in self.distances and not (self.may_coincide and distance == 0)


def _watch(array: Array) -> Watch | None:
    return array.framework.watch(array) if array.storage is None else watch_packed(array)


def _nowhere(_: Any) -> int:
    """The address of an empty array, through which nothing is read."""
    return ACCESS_ALIGNMENT


def can_repeat(backend: Backend, arrays: Sequence[Array], unread: Sequence[Array] = ()) -> bool:
    """Whether a call on these needs nothing but its launches, and arrays like them can be told at a glance.

    Only those that are `unread` may be empty.
    """
    return bool(arrays) and all(
        (x.framework is arrays[0].framework and x.device == backend.device and (x.size > 0 or x in unread))
        and not (x.is_copy or x.needs_gradient or x.pointer % ACCESS_ALIGNMENT or _watch(x) is None)
        for x in arrays
    )


class Repeat:
    """Made from a call that has run on `arrays`, of which it keeps none. `slots` has stand-ins and constants."""

    clashes: Sequence[Clash] = ()
    written: Sequence[int] = ()  # the arrays whose framework must be told that they change
    condition: Callable[[Sequence[Any]], bool] | None = None  # of the numbers
    checks: Sequence[tuple[int, Callable[[Any], None]]] = ()  # each raises if the array at its position has bad values
    result: Callable[[list[Any]], Any] = tuple  # from the arrays, and then those that were made

    def __init__(
        self, backend: Backend, launches: list[Launch], arrays: list[Array], slots: list[Any], made: Sequence[Any] = ()
    ) -> None:
        """`made` has the shape and type of each array that a call makes."""
        like, watches = (
            replace(arrays[0], source=None, owner=None, storage=None, scaling=None),
            list(filter(None, map(_watch, arrays))),
        )
        self.launches, self.is_current, self.mark_written = launches, backend.is_current, like.framework.mark_written
        self.writable = [i for i, array in enumerate(arrays) if array.writable]  # those that a kernel may change
        self.site = backend.site_finder(like, len(arrays))
        self.is_unrecorded = like.framework.launches_directly
        self.guards = [watch.guard for watch in watches]
        self.makers = [like.framework.allocator(shape, dtype, like) for shape, dtype in made]
        self.locators = [watch.locator if x.size else _nowhere for watch, x in zip(watches, arrays, strict=True)]
        self.locators += [like.framework.address_of] * len(made)
        # The slots are filled from the addresses, then the constants, and then the numbers.
        self.constants = [slot for slot in slots if not isinstance(slot, ArrayAt | NumberAt)]
        starts, places = {ArrayAt: 0, NumberAt: len(self.locators) + len(self.constants)}, count(len(self.locators))
        self.fill = picker([starts[type(x)] + x.position if type(x) in starts else next(places) for x in slots])

    def run(self, arrays: list[Any], numbers: Sequence[Any], stream: Any = None) -> Any:
        """The result, or None if this call must go the long way. Nothing has then been launched."""
        if not (all(map(call, self.guards, arrays)) and self.is_current() and self.is_unrecorded()):
            return None
        if self.condition is not None and not self.condition(numbers):
            return None
        for position, check in self.checks:
            check(arrays[position])
        everything = [*arrays, *map(call, self.makers)]
        values = [*map(call, self.locators, everything)]
        for address in values:
            if address % ACCESS_ALIGNMENT or not address:  # 0: its memory has been given back
                return None
        for clash in self.clashes:
            if clash.occurs(values):
                return None
        for position in self.written:
            self.mark_written(arrays[position])
        values += self.constants
        values += numbers
        site, filled = self.site(everything, self.writable, stream), self.fill(values)
        for launch in self.launches:
            launch.run(filled, site)
        return self.result(everything)


class Repeats(Memo[tuple, tuple[Repeat, ...]]):
    """By a key that holds everything about a call but what a `Repeat` checks for itself. The newest comes first."""

    def add(self, key: tuple, repeat: Repeat) -> None:
        self.keep(key, (repeat, *self.pop(key, ()))[:MAX_FOR_EACH_KEY])
