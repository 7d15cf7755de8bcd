"""Guards, one bit each."""

import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cutlass_numba.compiler import Component, Fragment, device_function, is_constant, select, unroll
from cutlass_numba.errors import ShapeError
from cutlass_numba.layout.coord import Index, ceil_div

WORD_BITS = 32


def _check_index(index: int, count: int) -> None:
    if not 0 <= index < count:
        raise ShapeError(f"a PredicateVector of {count} has no index {index}; use 0 to {count - 1}")


@dataclass(frozen=True, eq=False)
class PredicateVector(Component):
    """`PredicateVector(count)`: that many booleans, all true at first, packed 32 to a register.

    It stays in registers even under a run-time index.
    """

    count: int
    words: Fragment

    def __init__(self, count: int, value: Any = True) -> None:
        if not isinstance(count, int | np.integer) or count < 1:
            raise ShapeError(f"a PredicateVector needs a positive compile-time count, but got {count!r}")
        object.__setattr__(self, "count", int(count))
        object.__setattr__(self, "words", Fragment(np.uint32, ceil_div(self.count, WORD_BITS)))
        self.fill(value)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Any:
        return iter([self[index] for index in range(self.count)])

    @device_function
    def fill(self, value: Any = True) -> None:
        """Sets every predicate to `value`."""
        for word in unroll(len(self.words)):
            used = min(WORD_BITS, self.count - WORD_BITS * word)
            self.words[word] = select(value, np.uint32(2**used - 1), np.uint32(0))

    @device_function
    def clear(self) -> None:
        self.fill(False)

    @device_function
    def _bit(self, index: Index, word: int) -> Any:
        """The bit of `word` that is predicate `index`, or 0 if that is in another word."""
        if is_constant(index):
            _check_index(index, self.count)
        return select(index // WORD_BITS == word, np.uint32(1) << np.uint32(index % WORD_BITS), np.uint32(0))

    @device_function
    def __getitem__(self, index: Index) -> Any:
        found = np.uint32(0)
        for word in unroll(len(self.words)):
            found = found | self.words[word] & self._bit(index, word)
        return found != 0

    @device_function
    def __setitem__(self, index: Index, value: Any) -> None:
        for word in unroll(len(self.words)):
            bit = self._bit(index, word)
            self.words[word] = select(value, self.words[word] | bit, self.words[word] & ~bit)

    @device_function
    def is_zero(self) -> Any:
        """Whether every predicate is false."""
        found = np.uint32(0)
        for word in unroll(len(self.words)):
            found = found | self.words[word]
        return found == 0

    @device_function
    def _combine(self, function: Any, other: "PredicateVector") -> "PredicateVector":
        _check_counts(self.count, other.count)
        result = PredicateVector(self.count)
        for word in unroll(len(self.words)):
            result.words[word] = function(self.words[word], other.words[word])
        return result

    @device_function
    def __and__(self, other: "PredicateVector") -> "PredicateVector":
        return self._combine(operator.and_, other)

    @device_function
    def __or__(self, other: "PredicateVector") -> "PredicateVector":
        return self._combine(operator.or_, other)


def _check_counts(count: int, other: int) -> None:
    if count != other:
        raise ShapeError(f"cannot combine PredicateVectors of {count} and of {other}; give them the same count")
