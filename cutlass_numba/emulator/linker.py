"""Turns one kernel into a flat list of instructions: resolves names by scope, places variables, inlines calls."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from cutlass_numba.emulator.errors import ParseError, UnsupportedInstruction
from cutlass_numba.emulator.parser import NAME
from cutlass_numba.emulator.special import SPECIAL_REGISTERS
from cutlass_numba.emulator.syntax import (
    BITS,
    Address,
    FloatBits,
    Function,
    Instruction,
    Label,
    Location,
    Module,
    Negated,
    Register,
    Special,
    Statement,
    Variable,
)

SYSTEM_CALLS = ("vprintf", "__assertfail")
_MOST_INSTRUCTIONS = 2_000_000
_MOST_BYTES = {"shared": 227 << 10, "local": 512 << 10, "param": 32 << 10, "const": 64 << 10, "global": 1 << 30}
_GRID_BARRIER_BYTES = 8
# The system's shared memory, in which cooperative groups of several warps meet. Its barriers start as zeros.
_RESERVED = Variable("%reserved_smem_offset_1", "shared", "b8", 288, 16, 0)
_RESERVED_BARRIER_BYTES = 32
_OPERAND = re.compile(r"\s*(\{[^{}]*\}|\[[^\[\]]*\]|\([^()]*\)|[^,{}\[\]()]+)\s*(?:,(?=.)|\Z)", re.S)
_SUM = re.compile(rf"({NAME})\s*(?:\+|(?=-))\s*(.+)")
_SELECTED = re.compile(rf"({NAME})\.(b[0-7]{{1,4}}|h[0-3]{{1,2}})")
_INTEGER = re.compile(r"(-?)\s*(0[xX][\da-fA-F]{1,16}|0[bB][01]{1,64}|0[0-7]{0,22}|[1-9]\d{0,19})U?")
_HEX_FLOAT = re.compile(r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})")
_FLOAT = re.compile(r"-?(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?")


@dataclass
class Linked:
    """A kernel with nothing left to look up. `sizes` has the bytes used in each space."""

    function: Function
    code: list[Instruction | Label] = field(default_factory=list)
    parameters: list[Variable] = field(default_factory=list)
    initialized: list[tuple[Variable, list[Any]]] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_MOST_BYTES, 0))
    dynamic_offset: int = 0


@dataclass
class _Scope:
    parent: "_Scope | None"
    names: dict[str, Any] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # %r<8>: prefix -> bits, count
    operands: dict[str, Any] = field(default_factory=dict)

    def find(self, name: str) -> Any:
        if name in self.names:
            return self.names[name]
        for split in range(len(name.rstrip("0123456789")), len(name)):
            bits, count = self.ranges.get(name[:split], (0, 0))
            if len(name) - split < 11 and int(name[split:]) < count:
                return self.names.setdefault(name, _register(name, bits))
        return self.parent.find(name) if self.parent else None


def _register(name: str, bits: int) -> Register | tuple[Register, Register]:
    return (Register(name, 64), Register(name, 64)) if bits == 128 else Register(name, bits)


def number(text: str) -> int | float | FloatBits | None:
    """The value of a literal, or None where `text` is not one."""
    if match := _INTEGER.fullmatch(text):
        digits = match[2]
        value = int(digits, 8 if digits[0] == "0" and digits.isdigit() else 0)
        return -value if match[1] else value
    if match := _HEX_FLOAT.fullmatch(text):
        return FloatBits(int(text[2:], 16), 32 if match[1] else 64)
    return float(text) if _FLOAT.fullmatch(text) else None


def link(module: Module, kernel: Function) -> Linked:
    """`kernel` and everything that it uses from `module`."""
    return _Linker(module, kernel).run()


def _addressed_functions(module: Module) -> list[Function]:
    defined = [function for function in module.functions.values() if function.body is not None]
    moves = [statement for function in defined for statement in function.body or () if statement.name[:4] == "mov."]
    names = {statement.detail.rpartition(",")[2].strip() for statement in moves}
    names.update(text for variable in module.variables.values() for text in variable.initializer)
    return [function for function in defined if function.name in names and not function.is_kernel]


class _Linker:
    def __init__(self, module: Module, kernel: Function) -> None:
        self.module = module
        self.linked = Linked(kernel)
        self.dynamic: list[Variable] = []
        self.placed: dict[Variable, Variable] = {}
        self.calls: list[str] = []
        self.linked.sizes["global"] = _GRID_BARRIER_BYTES
        self.line = kernel.line

    def run(self) -> Linked:
        linked = self.linked
        linked.parameters = [self.place(parameter, "param") for parameter in linked.function.parameters]
        self.inline(linked.function, linked.parameters, None, None)
        if _RESERVED in self.placed:
            linked.code[:0] = self.clearing(self.placed[_RESERVED])
        alignment = max([16, *(variable.alignment for variable in self.dynamic)])
        linked.dynamic_offset = linked.sizes["shared"] + -linked.sizes["shared"] % alignment
        for variable in self.dynamic:
            variable.offset = linked.dynamic_offset
        return linked

    def clearing(self, reserved: Variable) -> list[Instruction]:
        line = self.linked.function.line
        places = [Address(reserved, offset) for offset in range(0, _RESERVED_BARRIER_BYTES, 8)]
        stores = [Instruction("st.shared.b64", (place, 0), None, line, None) for place in places]
        return [*stores, Instruction("bar.sync", (0,), None, line, None)]

    def place(self, declared: Variable, space: str) -> Variable:
        """Give a variable its memory. Every inlined copy of a function shares it, as no two are active at once."""
        if declared in self.placed:
            return self.placed[declared]
        if space not in _MOST_BYTES:
            raise ParseError(f"{declared.name} cannot be declared in the .{space} space here", declared.line)
        variable = self.placed[declared] = replace(declared, space=space)
        if variable.size is None and space == "shared":
            self.dynamic.append(variable)
            return variable
        sizes = self.linked.sizes
        variable.offset = sizes[space] + -sizes[space] % variable.alignment
        sizes[space] = variable.offset + (variable.size or 0)
        if sizes[space] > _MOST_BYTES[space]:
            cause = f"{variable.name} takes the .{space} space to {sizes[space]} bytes, past {_MOST_BYTES[space]}"
            raise ParseError(cause, variable.line)
        if variable.initializer:
            texts = [re.sub(r"generic\((.*)\)", r"\1", text) for text in variable.initializer]
            if space not in ("global", "const") or len(texts) * BITS[variable.type] > 8 * (variable.size or 0):
                raise ParseError(f"{variable.name} cannot hold its {len(texts)} initial values", variable.line)
            values = [self.as_value(self.operand(text, _Scope(None))) for text in texts]
            if not all(isinstance(value, int | float | FloatBits | Variable | Address) for value in values):
                raise ParseError(f"the initial values of {variable.name} must be numbers or addresses", variable.line)
            self.linked.initialized.append((variable, values))
        return variable

    def inline(self, function: Function, arguments: list[Any], end: Label | None, at: Location | None) -> None:
        """Append a copy of `function`, whose `ret` goes to `end`. Code with no line gets that of its call, `at`."""
        formals = [*function.results, *function.parameters]
        scope = _Scope(None, {formal.name: argument for formal, argument in zip(formals, arguments, strict=True)})
        self.calls.append(function.name)
        code = self.linked.code
        for statement, inner in self.scopes(function.body or [], scope):
            self.line = statement.line
            if statement.kind == "label":
                code.append(inner.names[statement.name])
                continue
            guard = self.operand(statement.guard, inner) if statement.guard else None
            if statement.guard and getattr(guard.register if isinstance(guard, Negated) else guard, "bits", 0) != 1:
                raise ParseError(f"the guard @{statement.guard} is not a predicate register", self.line)
            operands = self.operands(statement.detail, inner)
            instruction = Instruction(statement.name, operands, guard, statement.line, statement.location or at)
            if instruction.name == "call":
                self.call(instruction)
            elif instruction.name == "ret" and end is not None:
                code.append(replace(instruction, opcode="bra.uni", operands=(end,)))
            elif instruction.name == "mov" and Function in map(type, operands):
                code.append(replace(instruction, operands=tuple(map(self.as_value, operands))))
            else:
                code.append(instruction)
        self.calls.pop()

    def scopes(self, body: list[Statement], scope: _Scope) -> list[tuple[Statement, _Scope]]:
        """Declare every name first, since a label may be used before it is defined."""
        scoped, tables = [], []
        for statement in body:
            kind, name = statement.kind, statement.name
            if kind == "instruction":
                scoped.append((statement, scope))
            elif kind == "{":
                scope = _Scope(scope)
            elif kind == "}":
                scope = scope.parent or scope
            elif kind == "label":
                if name in scope.names:
                    raise ParseError(f"{name} is defined twice in one scope", statement.line)
                scope.names[name] = Label(name)
                scoped.append((statement, scope))
            elif kind == "targets":
                tables.append((statement, scope))
            elif kind == "variable":
                # The arguments of a call belong to the thread, as its local memory does.
                space = statement.detail.space
                scope.names[name] = self.place(statement.detail, "local" if space == "param" else space)
            elif statement.detail[1] is None:
                scope.names[name] = _register(name, statement.detail[0])
            else:
                scope.ranges[name] = statement.detail
        for statement, scope in tables:
            self.line = statement.line
            scope.names[statement.name] = self.operands(statement.detail, scope)
        return scoped

    def as_value(self, operand: Any) -> Any:
        """A function's address is its place in the module, counted from 1."""
        return 1 + list(self.module.functions).index(operand.name) if isinstance(operand, Function) else operand

    def call(self, instruction: Instruction) -> None:
        callee = next((operand for operand in instruction.operands if not isinstance(operand, tuple)), None)
        arguments = [item for operand in instruction.operands if isinstance(operand, tuple) for item in operand]
        if isinstance(callee, Function):
            self.call_by_name(instruction, callee, arguments)
        elif isinstance(callee, Register):
            self.call_by_address(instruction, callee, arguments)
        else:
            raise ParseError("a call needs a function, or a register that holds its address", self.line)

    def call_by_address(self, instruction: Instruction, address: Register, arguments: list[Any]) -> None:
        """Tries each function that has such parameters and whose address is taken somewhere, and traps on no match."""
        code, end, is_it = self.linked.code, Label("call"), Register("is_callee", 1)
        self.skip_unless_guard(instruction, end)
        sizes = [getattr(argument, "size", None) for argument in arguments]
        for callee in _addressed_functions(self.module):
            if [formal.size for formal in (*callee.results, *callee.parameters)] == sizes:
                test = is_it, address, self.as_value(callee)
                code.append(replace(instruction, opcode="setp.eq.b64", operands=test, guard=None))
                self.call_by_name(replace(instruction, guard=is_it), callee, arguments)
                code.append(replace(instruction, opcode="bra", operands=(end,), guard=is_it))
        code += [replace(instruction, opcode="trap", operands=(), guard=None), end]

    def skip_unless_guard(self, instruction: Instruction, end: Label) -> None:
        if guard := instruction.guard:
            skip = guard.register if isinstance(guard, Negated) else Negated(guard)
            self.linked.code.append(replace(instruction, opcode="bra", operands=(end,), guard=skip))

    def call_by_name(self, instruction: Instruction, callee: Function, arguments: list[Any]) -> None:
        code = self.linked.code
        if len(arguments) != len(callee.results) + len(callee.parameters):
            raise ParseError(f"the call does not match the parameters of {callee.name}", self.line)
        if callee.body is None and callee.name in SYSTEM_CALLS:
            code.append(replace(instruction, opcode=f"call.{callee.name}", operands=tuple(arguments)))
            return
        if callee.body is None:
            raise UnsupportedInstruction(f"{callee.name} is called, but this PTX does not define it", self.line)
        if callee.name in self.calls or len(code) > _MOST_INSTRUCTIONS:
            raise UnsupportedInstruction(f"{callee.name} is recursive or too large to inline; use a loop", self.line)
        end = Label(callee.name)
        self.skip_unless_guard(instruction, end)
        self.inline(callee, arguments, end, instruction.location)
        code.append(end)

    def operands(self, text: str, scope: _Scope) -> tuple[Any, ...]:
        text = text.strip()
        if not text:
            return ()
        if "[" in text or "{" in text or "(" in text:
            pieces, position = [], 0
            while position < len(text):
                if not (match := _OPERAND.match(text, position)):
                    raise ParseError(f"cannot read the operands {text[:60]!r}; is a ';' missing?", self.line)
                pieces.append(match[1])
                position = match.end()
        else:
            pieces = text.split(",")
        return tuple([self.operand(piece, scope) for piece in pieces])

    def operand(self, text: str, scope: _Scope) -> Any:
        text = text.strip()
        if text not in scope.operands:
            scope.operands[text] = scope.find(text) or self.compound(text, scope)
        return scope.operands[text]

    def compound(self, text: str, scope: _Scope) -> Any:
        """An operand that is not simply a name from the function's scopes."""
        ends = text[:1] + text[-1:]
        if ends in ("{}", "()"):
            return self.operands(text[1:-1], scope)
        if ends == "[]" and (inside := self.operands(text[1:-1], scope)):
            address = inside[0] if isinstance(inside[0], Address) else Address(inside[0])
            if len(inside) == 2 and isinstance(inside[1], tuple):
                return replace(address, coordinates=inside[1])
            if len(inside) == 1:
                return address
        if (value := number(text)) is not None:
            return value
        if text == "_":
            return None
        if text == "WARP_SZ":
            return 32
        if text == _RESERVED.name:
            return self.place(_RESERVED, "shared")
        if text in SPECIAL_REGISTERS:
            return Special(text)
        if text in self.module.variables:
            return self.place(self.module.variables[text], self.module.variables[text].space)
        if text in self.module.functions:
            return self.module.functions[text]
        if text.count("|") == 1:
            return tuple(self.operand(half, scope) for half in text.split("|"))
        if text.startswith("!") and isinstance(register := scope.find(text[1:].strip()), Register):
            return Negated(register)
        if match := _SELECTED.fullmatch(text):
            return self.operand(match[1], scope), match[2]
        if (match := _SUM.fullmatch(text)) and isinstance(offset := number(match[2]), int):
            return Address(self.operand(match[1], scope), offset)
        raise ParseError(f"{text[:60]!r} is not a number or a declared register, variable or label", self.line)
