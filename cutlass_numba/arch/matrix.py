"""`ldmatrix` and `stmatrix`: a warp moves one, two or four matrices of 8 rows by 16 bytes.

Lanes 8i to 8i + 7 give the addresses of the rows of matrix i. Register i of lane l holds word l % 4 of row l // 4,
which is what `mma.sync` wants. `transpose` takes each matrix as 8 x 8 elements of 16 bits and transposes it.
"""

from functools import cache
from typing import Any

import numpy as np

from cutlass_numba.compiler import Fragment, Pointer, device_function, inline_ptx
from cutlass_numba.errors import ConfigError


def _operands(name: str, count: int, transpose: bool, first: int) -> tuple[str, str]:
    if count not in (1, 2, 4):
        raise ConfigError(f"{name} moves 1, 2 or 4 matrices, not {count}")
    opcode = f"{name}.sync.aligned.m8n8.x{count}{'.trans' * transpose}.shared.b16"
    return opcode, "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


@cache
def _load(count: int, transpose: bool) -> Any:
    opcode, registers = _operands("ldmatrix", count, transpose, 0)
    return inline_ptx(f"{opcode} {registers}, [${count}];", "=r," * count + "r")


@cache
def _store(count: int, transpose: bool) -> Any:
    opcode, registers = _operands("stmatrix", count, transpose, 1)
    return inline_ptx(f"{opcode} [$0], {registers};", "r" + ",r" * count)


@device_function
def ldmatrix(row: Pointer, count: int = 4, transpose: bool = False) -> Fragment:
    """Loads `count` matrices from shared memory, one to a register."""
    words = Fragment(np.uint32, count)
    words[:] = _load(count, transpose)(row)
    return words


@device_function
def stmatrix(row: Pointer, words: Any, transpose: bool = False) -> None:
    """Stores one matrix for each of `words` (sm_90 and later)."""
    _store(len(words), transpose)(row, words)
