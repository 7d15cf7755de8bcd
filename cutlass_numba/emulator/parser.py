"""PTX text to a `Module`. Operands stay as text until the linker knows their scope."""

import math
import re

from cutlass_numba.emulator.errors import ParseError
from cutlass_numba.emulator.syntax import BITS, Function, Location, Module, Statement, Variable

NAME = r"[A-Za-z_$%][\w$]*"
_COUNT = r"\d{1,10}"
_COMMENT = re.compile(r'"[^"\n]*"|//[^\n]*|/\*.*?\*/', re.S)
_SPACE = re.compile(r"\s*")
_FILE = re.compile(rf'^\s*\.file\s+({_COUNT})\s+"([^"\n]*)"', re.M)
_HEADER = re.compile(
    r'\.(?:version\s+\d+\.\d+|target\s+\w+(?:\s*,\s*\w+)*|address_size\s+64|file\s+\d+\s+"[^\n]*|pragma\s[^;]*;'
    r"|section\s+[\w.]+\s*\{[^}]*\})"
)
_FUNCTION = re.compile(
    rf"(?:\.(?:visible|extern|weak)\s+)*\.(entry|func)\s*(?:\(([^()]*)\)\s*)?({NAME})\s*(?:\(([^()]*)\))?"
    r'((?:\s*\.pragma\s*"[^"]*"\s*;|\s*\.[a-z_]+\b[\d\s,]*+)*+)\s*([{;])'
)
_DIRECTIVE = re.compile(r"\.(\w+)([\d\s,]*)")
_VARIABLE = re.compile(r"(?:\.(?:visible|extern|weak|common)\s+)*(\.(?:global|const|shared|local|param)\b[^;]*);")
_DECLARATION = re.compile(
    rf"\s*\.(\w+)((?:\s*\.align\s+{_COUNT}|\s*\.attribute\s*\([^)]*\)|\s*\.\w++)+)\s+([^=]+?)\s*(?:=(.*))?", re.S
)
_DECLARATOR = re.compile(rf"\s*({NAME})\s*((?:\[\s*(?:{_COUNT})?\s*\]\s*)*)")
_REGISTERS = re.compile(rf"\s*({NAME})\s*(?:<\s*({_COUNT})\s*>)?\s*")
_STATEMENT = re.compile(
    rf"(?P<label>{NAME})\s*:(?!:)"
    rf"|(?:@\s*(?P<guard>!?\s*{NAME})\s+)?(?P<opcode>[a-z][\w.:]*+)(?P<operands>[^;]*);"
    rf"|\.loc\s+(?P<at>{_COUNT}\s+{_COUNT}\s+{_COUNT})"
    rf"(?:\s*,\s*function_name[^,\n]*,\s*inlined_at\s+(?P<caller>{_COUNT}\s+{_COUNT}\s+{_COUNT}))?"
    r"|(?P<brace>[{}])"
    r"|\.reg\s*\.(?P<type>\w+)(?P<registers>[^;]*);"
    r"|\.branchtargets\s(?P<targets>[^;]*);"
    r"|\.(?:pragma|callprototype)\s[^;]*;|;"
)


def parse(text: str) -> Module:
    """The functions and variables that `text` declares."""
    return _Parser(text).module()


def _blank(match: re.Match[str]) -> str:
    found = match[0]
    return found if found[0] == '"' else " " + "\n" * found.count("\n")


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = _COMMENT.sub(_blank, text)
        self.files = {int(number): path.replace("\\\\", "\\") for number, path in _FILE.findall(self.text)}
        self.position = 0
        self.line = 1

    def skip_to(self, position: int) -> None:
        """Move to the first character at or after `position` that is not a space."""
        spaces = _SPACE.match(self.text, position)
        assert spaces is not None
        self.line += self.text.count("\n", self.position, spaces.end())
        self.position = spaces.end()

    def unexpected(self, wanted: str) -> ParseError:
        found = self.text[self.position : self.position + 60].partition("\n")[0]
        return ParseError(f"expected {wanted}, found {repr(found) if found else 'the end of the text'}", self.line)

    def module(self) -> Module:
        module = Module()
        self.skip_to(0)
        while self.position < len(self.text):
            if match := _HEADER.match(self.text, self.position):
                self.skip_to(match.end())
            elif match := _FUNCTION.match(self.text, self.position):
                function = self.function(match)
                if function.body is not None or function.name not in module.functions:
                    module.functions[function.name] = function
            elif match := _VARIABLE.match(self.text, self.position):
                module.variables.update({variable.name: variable for variable in self.variables(match[1])})
                self.skip_to(match.end())
            else:
                raise self.unexpected("a directive, a variable or a function")
        return module

    def function(self, match: re.Match[str]) -> Function:
        kind, results, name, parameters, directives, end = match.groups()
        lists = [
            [variable for text in group.split(",") for variable in self.variables(text)] if group.strip() else []
            for group in (results or "", parameters or "")
        ]
        values = {key: tuple(map(int, re.findall(_COUNT, numbers))) for key, numbers in _DIRECTIVE.findall(directives)}
        function = Function(name, kind == "entry", self.line, lists[0], lists[1], values)
        self.skip_to(match.end())
        if end == "{":
            function.body = self.body()
        return function

    def variables(self, text: str) -> list[Variable]:
        match = _DECLARATION.fullmatch(text)
        # What follows .ptr describes the memory pointed to, not the parameter.
        words = match[2].partition(".ptr")[0].replace(".", " ").split() if match else []
        types = [word for word in words if word in BITS]
        if match is None or len(types) != 1:
            raise ParseError(f"{text.strip()[:60]!r} is not a declaration like '.shared .b32 name[8]'", self.line)
        width = next((count for count in (4, 2) if f"v{count}" in words), 1)
        element = max(BITS[types[0]] // 8, 1) * width
        aligned = re.search(rf"\.align\s+({_COUNT})", match[2].partition(".ptr")[0])
        alignment = int(aligned[1]) if aligned else element
        if alignment.bit_count() != 1 or alignment > 1 << 16:
            raise ParseError(f".align {alignment} is not a power of two up to 65536", self.line)
        values = [value.strip() for value in re.sub("[{}]", "", match[4]).split(",")] if match[4] else []
        variables = []
        for declarator in match[3].split(","):
            if not (named := _DECLARATOR.fullmatch(declarator)):
                raise ParseError(f"{declarator.strip()[:60]!r} is not the name of a variable", self.line)
            extents = [int(extent or len(values)) for extent in re.findall(r"\[\s*(\d*)", named[2])]
            size = element * math.prod(extents) or None
            variables.append(Variable(named[1], match[1], types[0], size, alignment, self.line, bool(extents), values))
        return variables

    def body(self) -> list[Statement]:
        statements: list[Statement] = []
        seen: dict[tuple[int, ...], Location] = {}
        location = None
        depth = 1
        while depth:
            line = self.line
            match = _STATEMENT.match(self.text, self.position)
            if match is None:
                if not (match := _VARIABLE.match(self.text, self.position)):
                    raise self.unexpected("an instruction that ends with ';', a label, a declaration or '}'")
                statements += [Statement("variable", line, v.name, v) for v in self.variables(match[1])]
            elif opcode := match["opcode"]:
                statements.append(Statement("instruction", line, opcode, match["operands"], match["guard"], location))
            elif match["at"]:
                at, caller = (tuple(map(int, (match[group] or "").split())) for group in ("at", "caller"))
                outer = (seen.get(caller) or Location(self.files.get(caller[0], "?"), caller[1])) if caller else None
                location = seen[at] = Location(self.files.get(at[0], "?"), at[1], outer)
            elif match["label"]:
                statements.append(Statement("label", line, match["label"]))
            elif match["brace"]:
                depth += 1 if match["brace"] == "{" else -1
                statements.append(Statement(match["brace"], line))
            elif match["type"]:
                statements += self.registers(match["type"], match["registers"])
            elif match["targets"]:
                if not statements or statements[-1].kind != "label":
                    raise ParseError(".branchtargets needs a label before it", line)
                statements[-1] = Statement("targets", line, statements[-1].name, match["targets"])
            self.skip_to(match.end())
        return statements[:-1]

    def registers(self, type_name: str, names: str) -> list[Statement]:
        matches = [_REGISTERS.fullmatch(name) for name in names.split(",")]
        bits = 128 if type_name == "b128" else BITS.get(type_name)
        if bits is None or not all(matches):
            raise self.unexpected("registers like '.reg .b32 %r<8>;'")
        return [Statement("reg", self.line, m[1], (bits, m[2] and int(m[2]))) for m in matches if m]
