"""Loads and stores of 1 to 16 bytes, as raw words: guarded for global memory, plain for shared memory."""

from functools import cache
from typing import Any

import numpy as np

from cutlass_numba.compiler import Fragment, Pointer, device_function, inline_ptx, rolled, unroll

MAX_ACCESS_BYTES = 16
_SUFFIXES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}


def words_in(size_bytes: int) -> int:
    """How many 32-bit registers hold that many bytes."""
    return -(-size_bytes // 4)


def _vector(first: int, count: int) -> str:
    names = ", ".join(f"${first + i}" for i in range(count))
    return f"{{{names}}}" if count > 1 else names


@cache
def _guarded_load(size_bytes: int, cache_operator: str) -> Any:
    count = words_in(size_bytes)
    load = f"@p ld.global{cache_operator}.{_SUFFIXES[size_bytes]} {_vector(0, count)}, [${count}];"
    return inline_ptx(f"{{ .reg .pred p; setp.ne.b32 p, ${count + 1}, 0; {load} }}", "+r," * count + "l,r")


@cache
def _guarded_store(size_bytes: int) -> Any:
    count = words_in(size_bytes)
    store = f"@p st.global.{_SUFFIXES[size_bytes]} [$0], {_vector(2, count)};"
    return inline_ptx(f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; {store} }}", "l,r" + ",r" * count)


@cache
def _shared_load(size_bytes: int, space: str) -> Any:
    count = words_in(size_bytes)
    return inline_ptx(f"ld.{space}.{_SUFFIXES[size_bytes]} {_vector(0, count)}, [${count}];", "=r," * count + "r")


@cache
def _shared_store(size_bytes: int) -> Any:
    count = words_in(size_bytes)
    return inline_ptx(f"st.shared.{_SUFFIXES[size_bytes]} [$0], {_vector(1, count)};", "r" + ",r" * count)


def _pieces(size_bytes: int) -> tuple[tuple[int, int, slice], ...]:
    """The (offset, size, words) of each instruction that an access of `size_bytes` takes."""
    size = min(size_bytes, MAX_ACCESS_BYTES)
    return tuple((at, size, slice(at // 4, at // 4 + words_in(size))) for at in range(0, size_bytes, size))


@device_function
def global_load(pointer: Pointer, size_bytes: int, guard: Any = True, *, bypass_l1: bool = False) -> Fragment:
    """The bytes at `pointer`, which is aligned to them, or zeros where `guard` is false."""
    words = Fragment(np.uint32, words_in(size_bytes))
    for at, size, part in _pieces(size_bytes):
        _guarded_load(size, ".cg" if bypass_l1 else "")(words[part], pointer.offset_bytes(at), guard)
    return words


@device_function
def global_store(pointer: Pointer, words: Any, size_bytes: int, guard: Any = True) -> None:
    """Writes the first `size_bytes` of `words` where `guard` is true."""
    for at, size, part in _pieces(size_bytes):
        _guarded_store(size)(pointer.offset_bytes(at), guard, words[part])


@device_function
def shared_load(pointer: Pointer, size_bytes: int, *, remote: bool = False) -> Fragment:
    """The bytes at `pointer`. A `remote` one comes from `map_to_rank`, and may be in another block of the cluster."""
    words = Fragment(np.uint32, words_in(size_bytes))
    for at, size, part in _pieces(size_bytes):
        words[part] = _shared_load(size, "shared::cluster" if remote else "shared")(pointer.offset_bytes(at))
    return words


@device_function
def shared_store(pointer: Pointer, words: Any, size_bytes: int) -> None:
    """Writes the first `size_bytes` of `words`."""
    for at, size, part in _pieces(size_bytes):
        _shared_store(size)(pointer.offset_bytes(at), words[part])


@device_function
def global_load_partial(pointer: Pointer, size_bytes: int, valid_bytes: Any) -> Fragment:
    """As `global_load`, byte by byte: touches the first `valid_bytes` only, and gives zeros for the rest."""
    words = Fragment(np.uint32, words_in(size_bytes))
    for done in rolled(valid_bytes):
        carry = global_load(pointer.offset_bytes(valid_bytes - 1 - done), 1)[0]
        for i in unroll(len(words)):
            words[i], carry = (words[i] << 8) | carry, words[i] >> 24
    return words


@device_function
def concatenate(pieces: Any, size_bytes: int) -> Fragment:
    """Packs the results of loads of `size_bytes` each, first piece lowest."""
    words = Fragment(np.uint32, words_in(size_bytes * len(pieces)))
    for i, piece in enumerate(pieces):
        for j in unroll(len(piece)):
            words[i * size_bytes // 4 + j] |= piece[j] << (8 * (i * size_bytes % 4))
    return words


prefetch_l2 = inline_ptx("prefetch.global.L2 [$0];", "l")
