"""Operators on run-time numbers, by NumPy 2's rules."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from cutlass_numba.compiler.specialiser.casts import Casts, literal
from cutlass_numba.compiler.specialiser.values import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    I32,
    I64,
    PART,
    U16,
    U64,
    Kind,
    Value,
    common_kind,
    kind_of,
    promote,
)
from cutlass_numba.errors import CompileError

Operator = Callable[..., Any]
COMPARISONS: dict[Operator, str] = {getattr(operator, name): name for name in ("lt", "le", "gt", "ge", "eq", "ne")}
BITWISE: dict[Operator, str] = {operator.and_: "and", operator.or_: "or", operator.xor: "xor"}
INTEGER: dict[Operator, str] = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", **BITWISE}
FLOAT: dict[Operator, str] = {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}
SHIFTS = (operator.lshift, operator.rshift)
IDENTITY = {"add": "0", "sub": "0", "mul": "1", "and": "-1", "or": "0", "xor": "0"}
LLVM_FLOATS = {F32: ir.FloatType(), F64: ir.DoubleType()}


class Arithmetic(Casts):
    """Every method takes numbers, of which at least one is known only at run time."""

    def numba_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def binary(self, op: Operator, a: Any, b: Any) -> Any:
        if type(a) is Value and type(b) is int and a.kind is I32 and -(2**31) <= b < 2**31:  # the commonest case
            kind, weak = I32, a.weak
        else:
            if op in COMPARISONS and (result := self._compare_integers(op, a, b)) is not None:
                return result
            kind, weak = common_kind(a, b)
        if kind is BOOL:
            if op in BITWISE:
                return Value(BOOL, self.pure(f"{BITWISE[op]} i1 {self.operand(a, BOOL)}, {self.operand(b, BOOL)}"))
            kind = I32
        if op is operator.pow and type(b) is int and 0 <= b <= (8 if kind.family == "f" else 64) and kind.bits != 16:
            return self._power(Value(kind, self.operand(a, kind), weak), b)
        if kind.family in "iu":
            if op is not operator.truediv:
                return self._integer(op, self.operand(a, kind), self.operand(b, kind), kind, weak, b)
            kind = F64
        if kind.family == "s":
            raise CompileError(f"{kind} is for storage alone; convert it to a wider type first")
        if op in BITWISE or op in SHIFTS:
            raise CompileError(f"{op.__name__.strip('_')} needs integers, got {a!r} and {b!r}; cast or bitcast them")
        if kind is F16 or kind is BF16:  # as NumPy does: compute in float32, and round once
            wide = self.binary(op, self.cast(self.cast(a, kind), F32), self.cast(self.cast(b, kind), F32))
            return wide if op in COMPARISONS else self.cast(wide, kind)
        x, y = self.operand(a, kind), self.operand(b, kind)
        if kind in PART:
            return self._complex(op, Value(kind, x, weak), Value(kind, y, weak))
        if op in FLOAT:
            return Value(kind, self.pure(f"{FLOAT[op]} {kind.llvm} {x}, {y}"), weak)
        if op in COMPARISONS:
            test = "une" if op is operator.ne else "o" + COMPARISONS[op]
            return Value(BOOL, self.pure(f"fcmp {test} {kind.llvm} {x}, {y}"))
        return self._by_numba(op, Value(kind, x, weak), Value(kind, y, weak))

    def _by_numba(self, op: Operator, x: Value, y: Value) -> Value:
        return Value(x.kind, self.converted(self.numba_call(op, (x, y), {}), x.kind), x.weak)

    def _power(self, x: Value, exponent: int) -> Value:
        if exponent < 2:
            return x if exponent else Value(x.kind, literal(1, x.kind), x.weak)
        root = self._power(x, exponent // 2)
        square = self.binary(operator.mul, root, root)
        return self.binary(operator.mul, square, x) if exponent % 2 else square

    def _compare_integers(self, op: Operator, a: Any, b: Any) -> Any:
        """NumPy compares integers by value, whatever their types. None if ordinary promotion does that too."""
        (first, first_weak), (second, second_weak) = kind_of(a), kind_of(b)
        if first.family not in "iu" or second.family not in "iu":
            return None
        if isinstance(a, int):
            return None if int(a) in second.bounds else op(a, 0)
        if isinstance(b, int):
            return None if int(b) in first.bounds else op(0, b)
        if U64 in (first, second) and first.family != second.family:
            signed = self.cast(a if first.family == "i" else b, I64)
            if_negative = op(-1, 0) if first.family == "i" else op(0, -1)
            as_unsigned = self.binary(op, self.cast(a, U64), self.cast(b, U64))
            return self.choose(self.binary(operator.lt, signed, 0), if_negative, as_unsigned)
        if first_weak != second_weak and first is not second:
            return self.binary(op, self.cast(a, first), self.cast(b, second))
        return None

    def _integer(self, op: Operator, x: str, y: str, kind: Kind, weak: bool, right: Any) -> Value:
        llvm = kind.llvm
        if name := INTEGER.get(op):
            if y == IDENTITY[name]:
                return Value(kind, x, weak)
            if x == IDENTITY[name] and name != "sub":
                return Value(kind, y, weak)
            if name in ("mul", "and") and "0" in (x, y):
                return Value(kind, "0", weak)
            return Value(kind, self.pure(f"{name} {llvm} {x}, {y}"), weak)
        if name := COMPARISONS.get(op):
            sign = "" if name in ("eq", "ne") else "s" if kind.family == "i" else "u"
            return Value(BOOL, self.pure(f"icmp {sign}{name} {llvm} {x}, {y}"))
        constant = None if type(right) is Value else int(right)
        if op in SHIFTS:
            return Value(kind, self._shift(op, x, y, kind, constant), weak)
        if op is operator.floordiv or op is operator.mod:
            return Value(kind, self._divide(op is operator.mod, x, y, kind, constant), weak)
        return self._by_numba(op, Value(kind, x, weak), Value(kind, y, weak))

    def _shift(self, op: Operator, x: str, y: str, kind: Kind, count: int | None) -> str:
        """A count of the width or more shifts every bit out, in NumPy and in PTX; in LLVM it is undefined."""
        llvm, top = kind.llvm, kind.bits - 1
        name = "shl" if op is operator.lshift else "ashr" if kind.family == "i" else "lshr"
        if count is not None and 0 <= count <= top:
            return self.pure(f"{name} {llvm} {x}, {y}") if count else x
        fits = self.pure(f"icmp ule {llvm} {y}, {top}")
        if name == "ashr":
            clamped = self.pure(f"select i1 {fits}, {llvm} {y}, {llvm} {top}")
            return self.pure(f"ashr {llvm} {x}, {clamped}")
        shifted = self.pure(f"{name} {llvm} {x}, {y}")
        return self.pure(f"select i1 {fits}, {llvm} {shifted}, {llvm} 0")

    def _divide(self, remainder: bool, x: str, y: str, kind: Kind, divisor: int | None) -> str:
        """Python's flooring quotient or remainder, by the cheapest means that the divisor allows."""
        llvm, top = kind.llvm, kind.bits - 1

        def emit(name: str, left: str, right: object) -> str:
            return self.pure(f"{name} {llvm} {left}, {right}")

        if divisor == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
        if divisor == 1:
            return "0" if remainder else x
        if divisor is not None and divisor > 0 and divisor.bit_count() == 1:
            if remainder:
                return emit("and", x, divisor - 1)
            return emit("ashr" if kind.family == "i" else "lshr", x, divisor.bit_length() - 1)
        if kind.family == "u":
            return emit("urem" if remainder else "udiv", x, y)
        if divisor is not None and divisor > 0:
            sign = emit("ashr", x, top)
            quotient = emit("xor", emit("udiv", emit("xor", x, sign), y), sign)
        else:
            truncated = emit("sdiv", x, y)
            inexact = emit("icmp ne", emit("mul", truncated, y), x)
            opposite = emit("ashr", emit("xor", x, y), top)
            quotient = emit("add", truncated, self.pure(f"select i1 {inexact}, {llvm} {opposite}, {llvm} 0"))
        return emit("sub", x, emit("mul", quotient, y)) if remainder else quotient

    def _complex(self, op: Operator, x: Value, y: Value) -> Value:
        parts: Any = *self.complex_parts(x), *self.complex_parts(y)
        a, b, c, d = parts
        if op is operator.add or op is operator.sub:
            return self.make_complex(op(a, c), op(b, d))
        if op is operator.mul:
            return self.make_complex(a * c - b * d, a * d + b * c)
        if op is operator.eq or op is operator.ne:
            return op(a, c) & op(b, d) if op is operator.eq else op(a, c) | op(b, d)
        if op is operator.truediv:  # Smith's method, which does not overflow on the way
            swap = abs(c) < abs(d)
            a, b, c, d = (self.choose(swap, p, q) for p, q in ((b, a), (-a, b), (d, c), (-c, d)))
            ratio = d / c
            scale = c + d * ratio
            return self.make_complex((a + b * ratio) / scale, (b - a * ratio) / scale)
        if op is operator.pow:
            return self._by_numba(op, x, y)
        raise CompileError(f"{op.__name__} is not defined for {x.kind}; use .real, .imag or abs")

    def unary(self, op: Operator, x: Value) -> Value:
        kind = x.kind
        if op is operator.not_ or (op is operator.invert and kind is BOOL):
            return Value(BOOL, self.pure(f"xor i1 {self.converted(x, BOOL)}, true"))
        if op is operator.pos:
            return x
        if kind.family in "iub":
            if op is operator.invert:
                return Value(kind, self.pure(f"xor {kind.llvm} {x.ref}, -1"), x.weak)
            negated = self.binary(operator.sub, 0, x)
            return negated if op is operator.neg else self.choose(self.binary(operator.lt, x, 0), negated, x)
        if op is operator.invert or kind.family == "s":
            raise CompileError(f"{op.__name__} is not defined for {kind}; cast or bitcast it")
        if kind in PART:
            if op is operator.neg:
                return self.make_complex(*(self.unary(op, part) for part in self.complex_parts(x)))
            return self.numba_call(abs, (x,), {})
        if kind.bits == 16:
            bits: Any = self.reinterpret(x, U16)
            return self.reinterpret(bits ^ 0x8000 if op is operator.neg else bits & 0x7FFF, kind)
        if op is operator.neg:
            return Value(kind, self.pure(f"fsub {kind.llvm} -0.0, {x.ref}"), x.weak)
        return self.libdevice("fabs", kind, x.weak, x.ref)

    def libdevice(self, name: str, kind: Kind, weak: bool, *refs: str) -> Value:
        llvm = LLVM_FLOATS[kind]
        function = self.declare(f"__nv_{name}{'f' * (kind is F32)}", llvm, [llvm] * len(refs))
        arguments = ", ".join(f"{kind.llvm} {ref}" for ref in refs)
        return Value(kind, self.pure(f"call {kind.llvm} {function}({arguments})"), weak)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        kind, weak = promote(kind_of(a), kind_of(b), kind_of(c))
        if kind.family != "f":
            return a * b + c
        if kind.bits == 16:
            operands = [self.cast(x, kind) for x in (a, b, c)]
            if kind is BF16 and self.target.sm < 80:
                return self.cast(self.fma(*(self.cast(x, F32) for x in operands)), kind)
            name, arguments = "f16" if kind is F16 else "bf16", ", ".join(f"i16 {x.ref}" for x in operands)
            return Value(
                kind, self.pure(f'call i16 asm "fma.rn.{name} $0, $1, $2, $3;", "=h,h,h,h"({arguments}) readnone')
            )
        llvm = LLVM_FLOATS[kind]
        function = self.declare(f"llvm.fma.f{kind.bits}", llvm, [llvm] * 3)
        arguments = ", ".join(f"{kind.llvm} {self.operand(x, kind)}" for x in (a, b, c))
        return Value(kind, self.pure(f"call {kind.llvm} {function}({arguments})"), weak)

    def choose(self, condition: Any, a: Any, b: Any) -> Any:
        """One of two numbers, with no branch."""
        if type(condition) is not Value:
            return a if condition else b
        kind, weak = common_kind(a, b)
        test, x, y = self.converted(condition, BOOL), self.operand(a, kind), self.operand(b, kind)
        return Value(kind, self.pure(f"select i1 {test}, {kind.llvm} {x}, {kind.llvm} {y}"), weak)

    def extreme(self, better: Operator, items: tuple[Any, ...], keep_nan: bool = False) -> Any:
        """Python's `min` or `max`; with `keep_nan`, NumPy's `minimum` or `maximum`."""

        def pick(a: Any, b: Any) -> Any:
            wins = better(b, a)
            if keep_nan and kind_of(b)[0].family == "f":
                wins = wins | np.not_equal(b, b)
            return self.choose(wins, b, a)

        return functools.reduce(pick, items)
