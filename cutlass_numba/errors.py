"""The exceptions that the library raises. The emulator adds its own, under the same base."""

import linecache


class Error(Exception):
    """Base of every error that cutlass_numba raises."""


class ShapeError(Error, ValueError):
    """Arrays whose shapes or strides do not fit the call."""


class ConfigError(Error, ValueError):
    """A configuration or option that cannot be honoured."""


class DTypeError(Error, TypeError):
    """An element type, or a kind of array, that is not supported."""


class BackendError(Error):
    """The GPU, its driver or a compiler is missing or has failed."""


class CompileError(Error):
    """Device code that cannot be compiled. `trace` holds (file, line, function), innermost first."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.trace: list[tuple[str, int, str]] = []

    def __str__(self) -> str:
        if not self.trace:
            return str(self.args[0])
        (file, line, name), *callers = self.trace
        lines = [f"{file}:{line}: in {name}: {self.args[0]}"]
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
        return "\n".join(lines + [f"  called from {f}:{n} in {caller}" for f, n, caller in dict.fromkeys(callers)])
