"""Line information: each instruction's line of Python, and the chain of calls that it was inlined through."""

import os
from types import CodeType
from typing import Any

from llvmlite import ir


class Lines:
    def __init__(self, function: ir.Function, outermost: Any) -> None:
        self.module, self.outermost = function.module, outermost
        self.kernel = dict(function.metadata["dbg"].operands)
        self._scopes: dict[tuple[CodeType, str], Any] = {}
        self._locations: dict[tuple[int, int, int], Any] = {}

    def _scope(self, code: CodeType) -> Any:
        if (code, code.co_filename) not in self._scopes:
            directory, name = os.path.split(os.path.abspath(code.co_filename))
            file = self.module.add_debug_info("DIFile", {"directory": directory, "filename": name})
            fields = {"name": code.co_qualname, "linkageName": code.co_name.strip("<>"), "scope": file, "file": file}
            fields |= {"line": code.co_firstlineno, "type": self.kernel["type"], "unit": self.kernel["unit"]}
            scope = self.module.add_debug_info("DISubprogram", {**fields, "isDefinition": True}, is_distinct=True)
            self._scopes[code, code.co_filename] = scope
        return self._scopes[code, code.co_filename]

    def location(self, calls: list[tuple[CodeType, int]]) -> Any:
        """The place of the last of `calls`, each of which is made by the one before."""
        location = self.outermost
        for code, line in calls:
            key = id(location), id(code), line
            if key not in self._locations:
                fields = [("line", max(line, 0)), ("column", 1), ("scope", self._scope(code)), ("inlinedAt", location)]
                # add_debug_info would hash the whole chain
                self._locations[key] = ir.DIValue(
                    self.module, False, "DILocation", fields, str(len(self.module.metadata))
                )
            location = self._locations[key]
        return location
