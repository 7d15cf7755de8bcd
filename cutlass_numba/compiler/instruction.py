"""Inline PTX, the one primitive under every instruction family."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from cutlass_numba.compiler.state import device_only, numba_type_of
from cutlass_numba.dtypes import DType, as_dtype, float32, float64, uint16, uint32, uint64
from cutlass_numba.errors import CompileError

REGISTER_TYPES = {"h": uint16, "r": uint32, "l": uint64, "f": float32, "d": float64}


@dataclass(frozen=True)
class InlinePtx:
    """PTX text that device code calls like a function. See `inline_ptx`."""

    text: str
    constraints: tuple[str, ...]
    pure: bool
    results: tuple[DType, ...]

    def __call__(self, *operands: Any) -> Any:
        return device_only("inline PTX").inline_ptx(self, operands)

    @property
    def _numba_type_(self) -> Any:
        return numba_type_of(self)


def inline_ptx(text: str, constraints: str = "", pure: bool = False, results: Any = None) -> InlinePtx:
    """An instruction for device code. In `text`, `$i` is the operand of the i-th constraint.

    A constraint is `h`, `r` or `l` (16, 32 or 64 bits), `f` or `d` (float32 or float64) or `n` (a compile-time
    integer). `=` before it marks an output, and `+` an element of a fragment that is updated in place; these come
    before the inputs. The call takes the `+` operands and then the inputs, with fragments and tuples flattened, and
    returns the one output or a tuple of them, typed by `results` (one type for all, or one each) if it is given.

    An instruction that is not `pure` is never removed, duplicated, or moved past a branch or a memory access.
    """
    return _checked(text, constraints, bool(pure), tuple(results) if isinstance(results, list) else results)


@functools.lru_cache(maxsize=4096)
def _checked(text: str, constraints: str, pure: bool, results: Any) -> InlinePtx:
    items = tuple(item.strip() for item in constraints.split(",")) if constraints.strip() else ()
    for item in items:
        if not re.fullmatch(r"[=+]?[hrlfd]|n", item):
            raise CompileError(f"{item!r} is not a constraint; use h, r, l, f, d or n, with = or + before an output")
    written = [item[0] in "=+" for item in items]
    if written != sorted(written, reverse=True):
        raise CompileError(f"the constraints {constraints!r} must list the = and + operands before the inputs")
    for number in re.findall(r"\$\{?(\d+)", text.replace("$$", "")):
        if int(number) >= len(items):
            raise CompileError(f"{text!r} uses ${number}, but {constraints!r} has only {len(items)} operands")
    registers = [REGISTER_TYPES[item[1]] for item in items if item[0] == "="]
    if results is None:
        return InlinePtx(text, items, pure, tuple(registers))
    dtypes = tuple(map(as_dtype, results)) if isinstance(results, tuple) else (as_dtype(results),) * len(registers)
    if len(dtypes) != len(registers):
        raise CompileError(f"results gives {len(dtypes)} types, but {constraints!r} has {len(registers)} outputs")
    for dtype, register in zip(dtypes, registers, strict=True):
        if dtype.itemsize > register.itemsize:
            raise CompileError(f"a {dtype} result does not fit a {8 * register.itemsize}-bit register; use a wider one")
    return InlinePtx(text, items, pure, dtypes)
