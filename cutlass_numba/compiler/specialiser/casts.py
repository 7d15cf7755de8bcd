"""Constants, and conversions between types of number."""

import struct
from typing import Any

import numpy as np

from cutlass_numba.compiler.specialiser.code import Code, Storage
from cutlass_numba.compiler.specialiser.values import (
    BF16,
    BOOL,
    C64,
    C128,
    F16,
    F32,
    F64,
    I32,
    KINDS,
    PART,
    U32,
    UNSIGNED,
    Kind,
    Value,
    is_number,
    kind_of,
)
from cutlass_numba.compiler.trees import describe
from cutlass_numba.dtypes import DType
from cutlass_numba.errors import CompileError


def literal(x: Any, kind: Kind) -> str:
    """LLVM's spelling of the number `x` as a `kind`. Integers wrap."""
    if kind.family in "iu":
        half = 1 << kind.bits - 1
        return str((int(x) + half) % (2 * half) - half)
    if kind is BOOL:
        return "true" if x else "false"
    if kind in PART:
        part, x = PART[kind], complex(x)
        return f"{{{part.llvm} {literal(x.real, part)}, {part.llvm} {literal(x.imag, part)}}}"
    rounded = np.asarray(float(x) if isinstance(x, int) else x).astype(kind.dtype)
    if kind.bits <= 16:
        return literal(rounded.view(f"u{kind.bits // 8}"), UNSIGNED[kind.bits])
    return "0x" + struct.pack(">d", float(rounded)).hex().upper()


class Casts(Code):
    """Conversions as NumPy's `astype` does them."""

    def cast(self, x: Any, to: Kind) -> Value:
        if type(x) is Value:
            return x if x.kind is to and not x.weak else Value(to, self.converted(x, to))
        if not is_number(x):
            raise CompileError(f"expected a number of type {to}, got {describe(x)}")
        if to not in PART and kind_of(x)[0] in PART:
            raise CompileError(f"{x!r} would lose its imaginary part as {to}; take .real")
        return Value(to, literal(x, to))

    def operand(self, x: Any, to: Kind) -> str:
        """An implicit conversion: as in NumPy, a Python int must fit."""
        if type(x) is Value:
            return x.ref if x.kind is to else self.converted(x, to)
        if isinstance(x, int) and to.family in "iu" and int(x) not in to.bounds:
            raise CompileError(f"the Python integer {x} is out of bounds for {to}; cast one of the operands")
        return self.cast(x, to).ref

    def converted(self, x: Value, to: Kind) -> str:
        source = x.kind
        if source is to:
            return x.ref
        if "s" in (source.family, to.family):
            raise CompileError(
                f"cannot cast {source} to {to}: one is for storage alone; use numeric.convert or bitcast"
            )
        if source in PART or to in PART:
            return self._complex_converted(x, to)
        if source is F16 or source is BF16:
            return self.converted(self._from_half(x), to)
        if to is F16 or to is BF16:
            return self._to_half(x, to)
        if to is BOOL:
            test = (
                f"fcmp une {source.llvm} {x.ref}, 0.0" if source.family == "f" else f"icmp ne {source.llvm} {x.ref}, 0"
            )
            return self.pure(test)
        if source.family == "f":
            if to.family == "f":
                op = "fpext" if to.bits > source.bits else "fptrunc"
            elif to.bits < 32:  # NumPy goes through int32, so that these wrap
                return self.converted(self.cast(x, I32), to)
            else:
                op = "fptosi" if to.family == "i" else "fptoui"
        elif to.family == "f":
            op = "sitofp" if source.family == "i" else "uitofp"
        elif to.bits == source.bits:
            return x.ref
        else:
            op = "trunc" if to.bits < source.bits else "sext" if source.family == "i" else "zext"
        return self.pure(f"{op} {source.llvm} {x.ref} to {to.llvm}")

    def _from_half(self, x: Value) -> Value:
        if x.kind is F16:
            return Value(F32, self.pure(f'call float asm "cvt.f32.f16 $0, $1;", "=f,h"(i16 {x.ref}) readnone'))
        word = self.pure(f"zext i16 {x.ref} to i32")
        return self.reinterpret(Value(U32, self.pure(f"shl i32 {word}, 16")), F32)

    def _to_half(self, x: Value, to: Kind) -> str:
        if to is F16 and x.kind is F64:  # by way of float32 it would round twice
            return self.pure(f'call i16 asm "cvt.rn.f16.f64 $0, $1;", "=h,d"(double {x.ref}) readnone')
        x = self.cast(x, F32)
        if to is F16 or self.target.sm >= 80:
            name = "f16" if to is F16 else "bf16"
            return self.pure(f'call i16 asm "cvt.rn.{name}.f32 $0, $1;", "=h,f"(float {x.ref}) readnone')
        # Turing has no bfloat16: round to nearest even on the bits, and give NaN the pattern that cvt would.
        bits: Any = self.reinterpret(x, U32)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        is_nan = self.pure(f"fcmp uno float {x.ref}, 0.0")
        word = self.pure(f"select i1 {is_nan}, i32 32767, i32 {rounded.ref}")
        return self.pure(f"trunc i32 {word} to i16")

    def _complex_converted(self, x: Value, to: Kind) -> str:
        real, imag = self.complex_parts(x)
        if to in PART:
            return self.make_complex(self.cast(real, PART[to]), self.cast(imag, PART[to])).ref
        if to is BOOL:
            return self.pure(f"or i1 {self.converted(real, BOOL)}, {self.converted(imag, BOOL)}")
        raise CompileError(f"{x.kind} would lose its imaginary part as {to}; take .real")

    def complex_parts(self, x: Value) -> tuple[Value, Value]:
        if x.kind not in PART:
            return x, Value(x.kind, literal(0, x.kind), x.weak)
        real, imag = (self.pure(f"extractvalue {x.kind.llvm} {x.ref}, {i}") for i in range(2))
        return Value(PART[x.kind], real, x.weak), Value(PART[x.kind], imag, x.weak)

    def make_complex(self, real: Value, imag: Value) -> Value:
        """The complex number with these parts, which are both float32 or both float64."""
        kind, ref = C64 if real.kind is F32 else C128, "undef"
        for i, part in enumerate((real, imag)):
            ref = self.pure(f"insertvalue {kind.llvm} {ref}, {part.kind.llvm} {part.ref}, {i}")
        self.path.computed.update({f"extractvalue {kind.llvm} {ref}, {i}": x.ref for i, x in enumerate((real, imag))})
        return Value(kind, ref, real.weak and imag.weak)

    def reinterpret(self, x: Value, to: Kind) -> Value:
        """The bits of `x` as a type that takes as many bytes."""
        if x.kind.llvm == to.llvm:
            return Value(to, x.ref)
        if x.kind is BOOL:
            return Value(to, self.pure(f"zext i1 {x.ref} to i8"))
        if to is BOOL:
            return Value(to, self.pure(f"icmp ne i8 {x.ref}, 0"))
        if x.kind is C64:
            pair = self.vector([part.ref for part in self.complex_parts(x)], "float")
            return Value(to, self.pure(f"bitcast <2 x float> {pair} to {to.llvm}"))
        if to is C64:
            pair = self.pure(f"bitcast {x.kind.llvm} {x.ref} to <2 x float>")
            real, imag = (Value(F32, self.pure(f"extractelement <2 x float> {pair}, i32 {i}")) for i in range(2))
            return self.make_complex(real, imag)
        return Value(to, self.pure(f"bitcast {x.kind.llvm} {x.ref} to {to.llvm}"))

    def bitcast(self, x: Value, dtype: DType) -> Value:
        if x.dtype.itemsize != dtype.itemsize:
            raise CompileError(f"bitcast needs equal widths, got {x.dtype} and {dtype}; cast the value first")
        return self.reinterpret(x, KINDS[dtype])

    def vector(self, refs: list[str], llvm: str) -> str:
        result = "undef"
        for i, ref in enumerate(refs):
            result = self.pure(f"insertelement <{len(refs)} x {llvm}> {result}, {llvm} {ref}, i32 {i}")
        return result

    def allocate(self, dtype: DType, count: int) -> Storage:
        kind = KINDS[dtype]
        storage = self.new_storage(kind, count)
        self.fill(storage, [self.cast(0, kind)] * count)
        return storage

    def write(self, storage: Storage, position: int | Value, x: Any) -> None:
        if not (type(x) is Value and x.kind is storage.kind and not x.weak):
            x = Value(storage.kind, self.operand(x, storage.kind))
        self.assign(storage, position, x)
