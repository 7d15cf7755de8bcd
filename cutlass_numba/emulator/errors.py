"""What the emulator raises."""

from cutlass_numba.errors import Error


class EmulatorError(Error):
    """Base of the faults that the emulator finds in a kernel."""


class RaceError(EmulatorError):
    """Two accesses that nothing orders, a missing wait or fence, or a read of shared memory that nothing wrote."""


class MemoryAccessError(EmulatorError):
    """An access that is out of bounds, misaligned, or a store to read-only memory."""


class DeadlockError(EmulatorError):
    """Threads that wait for ever, or that do not all reach a barrier or a warp-wide instruction."""


class LimitError(EmulatorError):
    """A launch that needs more instructions than it is allowed."""


class TrapError(EmulatorError):
    """The kernel executed `trap`, or an assertion in it failed."""


class ParseError(EmulatorError):
    """Text that is not valid PTX. `line` counts from 1."""

    def __init__(self, cause: str, line: int) -> None:
        super().__init__(cause, line)
        self.line = line

    def __str__(self) -> str:
        return f"line {self.line} of the PTX: {self.args[0]}"


class UnsupportedInstruction(ParseError):
    """An instruction, or a form of one, that the emulator does not know."""
